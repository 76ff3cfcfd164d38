//! A device and the limits that it reports.

use opencl_sys::*;
use opencl3::device::Device;

use super::{DriverWorkarounds, Sharing, zero_copy_probe};
use crate::error::{Error, Result};
use crate::host::{self, Backing};
use crate::opencl::ImageLimits;

/// An OpenCL device and the limits that it reports. All sizes are in bytes.
///
/// [`devices`](crate::devices) lists all devices, and [`default_device`](crate::default_device)
/// returns the one that a new arena uses.
///
/// ```
/// let device = clarena::default_device()?;
/// println!("{} ({})", device.name, device.driver);
/// println!("zero-copy: {}", device.is_zero_copy());
/// println!("recommended capacity: {} bytes", device.recommended_capacity());
/// # Ok::<(), clarena::Error>(())
/// ```
#[doc(alias = "clGetDeviceInfo", alias = "cl_device_id")]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The `opencl3` handle, for queries that this type does not cover.
    pub device: Device,
    /// The device's name (`CL_DEVICE_NAME`).
    pub name: String,
    /// The platform's name, followed by the driver's version.
    pub driver: String,
    /// Whether the device is a GPU.
    pub is_gpu: bool,
    /// Whether the device runs kernels on the host's processor, in this process.
    pub is_cpu: bool,
    /// Whether the device is a discrete GPU with dedicated memory. Such a GPU accesses shared host
    /// memory over the bus.
    pub is_discrete: bool,
    /// The size of the global memory (`CL_DEVICE_GLOBAL_MEM_SIZE`).
    pub memory: usize,
    /// The maximum size of one buffer (`CL_DEVICE_MAX_MEM_ALLOC_SIZE`).
    pub max_allocation: usize,
    /// The required alignment of a sub-buffer's offset (`CL_DEVICE_MEM_BASE_ADDR_ALIGN`), in bytes.
    pub alignment: usize,
    /// The maximum size of a `__constant` buffer (`CL_DEVICE_MAX_CONSTANT_BUFFER_SIZE`).
    pub max_constant_bytes: usize,
    /// The maximum number of `__constant` parameters of a kernel (`CL_DEVICE_MAX_CONSTANT_ARGS`).
    pub max_constant_count: usize,
    /// The size of a work-group's `__local` memory (`CL_DEVICE_LOCAL_MEM_SIZE`).
    pub local_memory: usize,
    pub(crate) vendor: String,
    pub(crate) images: ImageLimits,
    pub(crate) max_parameter_bytes: usize,
    pub(crate) max_work_items: [usize; 3],
    pub(crate) pointer_bytes: usize,
}

/// A device can report sizes that overflow the `usize` of a 32-bit process.
pub(super) fn clamp_to_usize(bytes: u64) -> usize {
    usize::try_from(bytes).unwrap_or(usize::MAX)
}

impl DeviceInfo {
    /// # Safety
    /// `id` is valid.
    pub(crate) unsafe fn query(id: cl_device_id) -> Result<Self> {
        // SAFETY: `id` is a valid device, and so is its platform. Each result has its property's
        // type.
        unsafe {
            let platform: usize = query!(clGetDeviceInfo(id, CL_DEVICE_PLATFORM))?;
            let platform: String = query!(clGetPlatformInfo(platform as _, CL_PLATFORM_NAME))?;
            let version: String = query!(clGetDeviceInfo(id, CL_DRIVER_VERSION))?;
            let device_type: u64 = query!(clGetDeviceInfo(id, CL_DEVICE_TYPE))?;
            let alignment_bits: u32 = query!(clGetDeviceInfo(id, CL_DEVICE_MEM_BASE_ADDR_ALIGN))?;
            let max_constant_count: u32 = query!(clGetDeviceInfo(id, CL_DEVICE_MAX_CONSTANT_ARGS))?;
            let address_bits: u32 = query!(clGetDeviceInfo(id, CL_DEVICE_ADDRESS_BITS))?;
            let max_work_items: Vec<usize> =
                query!(clGetDeviceInfo(id, CL_DEVICE_MAX_WORK_ITEM_SIZES))?;
            let query_size = |property| query!(clGetDeviceInfo(id, property)).map(clamp_to_usize);
            // A simulator reports every device type at once.
            let has_only_type =
                |expected| device_type & (CL_DEVICE_TYPE_GPU | CL_DEVICE_TYPE_CPU) == expected;
            let unified_memory: u32 = query!(clGetDeviceInfo(id, CL_DEVICE_HOST_UNIFIED_MEMORY))?;
            let mut info = Self {
                device: Device::new(id),
                is_discrete: has_only_type(CL_DEVICE_TYPE_GPU) && unified_memory == 0,
                name: query!(clGetDeviceInfo(id, CL_DEVICE_NAME))?,
                images: ImageLimits::query(id)?,
                vendor: query!(clGetDeviceInfo(id, CL_DEVICE_VENDOR))?,
                driver: format!("{platform} {version}"),
                is_gpu: has_only_type(CL_DEVICE_TYPE_GPU),
                is_cpu: has_only_type(CL_DEVICE_TYPE_CPU),
                memory: query_size(CL_DEVICE_GLOBAL_MEM_SIZE)?,
                max_allocation: query_size(CL_DEVICE_MAX_MEM_ALLOC_SIZE)?,
                max_constant_bytes: query_size(CL_DEVICE_MAX_CONSTANT_BUFFER_SIZE)?,
                max_constant_count: max_constant_count as usize,
                local_memory: query_size(CL_DEVICE_LOCAL_MEM_SIZE)?,
                max_parameter_bytes: query!(clGetDeviceInfo(id, CL_DEVICE_MAX_PARAMETER_SIZE))?,
                max_work_items: std::array::from_fn(|axis| {
                    max_work_items.get(axis).copied().unwrap_or(1)
                }),
                pointer_bytes: address_bits as usize / 8,
                alignment: (alignment_bits as usize / 8).next_power_of_two(),
            };
            info.is_discrete &= !info.needs_workaround(DriverWorkarounds::HIDES_UNIFIED_MEMORY);
            if info.needs_workaround(DriverWorkarounds::CRASHES_ON_BUFFER_IMAGES) {
                info.images.disable_image_from_buffer();
            }
            Ok(info)
        }
    }

    /// Returns whether an arena from [`Arena::new`](crate::Arena::new) is zero-copy on this device,
    /// and the evidence for that. The first call for a device runs a probe, whose result is cached.
    ///
    /// # Errors
    /// - [`Error::Os`] if the probe's host memory cannot be mapped.
    /// - [`Error::Driver`] if one of the probe's OpenCL calls fails.
    pub fn sharing(&self) -> Result<Sharing> {
        self.sharing_on(self.get_default_backing().unwrap_or(Backing::Reserved))
    }

    /// Returns whether an arena with this `backing` is zero-copy on this device, and the evidence
    /// for that.
    ///
    /// # Errors
    /// Returns [`Error::Os`] or [`Error::Driver`] if the probe fails, as [`sharing`](Self::sharing)
    /// does.
    pub fn sharing_on(&self, backing: Backing) -> Result<Sharing> {
        match backing {
            Backing::Driver => zero_copy_probe::infer_driver_memory_sharing(self),
            Backing::Reserved | Backing::Heap => zero_copy_probe::get_host_memory_sharing(self),
        }
    }

    /// Returns a capacity in bytes that fits in the device's memory, and that leaves half of the
    /// host's free memory to the rest of the system. In a 32-bit process, it also leaves a quarter
    /// of the largest unmapped address range.
    pub fn recommended_capacity(&self) -> usize {
        let bytes = host::query_host_free_bytes().map_or(self.memory / 2, |free| {
            self.get_memory_limit().unwrap_or(usize::MAX).min(free / 2)
        });
        let bytes = host::query_largest_address_gap().map_or(bytes, |gap| bytes.min(gap / 4 * 3));
        bytes - bytes % (1 << 20)
    }

    /// Returns whether the device accesses an arena's memory without copying it. The result is
    /// `false` if the probe in [`sharing`](Self::sharing) fails.
    pub fn is_zero_copy(&self) -> bool {
        self.sharing().is_ok_and(Sharing::is_zero_copy)
    }

    pub(crate) fn is_zero_copy_for_host_memory(&self) -> bool {
        zero_copy_probe::get_host_memory_sharing(self).is_ok_and(Sharing::is_zero_copy)
    }

    /// Returns the backing that the driver needs for zero-copy, or `None` if it has no preference.
    pub(crate) fn get_default_backing(&self) -> Option<Backing> {
        (self.needs_workaround(DriverWorkarounds::NEEDS_DRIVER_MEMORY)).then_some(Backing::Driver)
    }

    /// Fails if a `CL_MEM_USE_HOST_PTR` buffer would lose writes on this driver.
    pub(crate) fn check_host_pointers(&self) -> Result<()> {
        let is_safe = !self.needs_workaround(DriverWorkarounds::OVERWRITES_HOST_POINTERS);
        is_safe.ok_or_else(|| Error::DriverBug {
            device: self.name.clone(),
            feature: "host pointers, where it loses writes",
            advice: "keep the default backing, and use `from_slice` or `load_file` instead of an import",
        })
    }

    /// Returns the device's limit on an arena's capacity, or `None` if only host memory limits it.
    pub(crate) fn get_memory_limit(&self) -> Option<usize> {
        (!self.needs_workaround(DriverWorkarounds::REPORTS_CARVE_OUT)).then_some(self.memory)
    }

    pub(crate) fn needs_workaround(&self, workarounds: DriverWorkarounds) -> bool {
        self.get_workarounds().intersects(workarounds)
    }
}
