//! Detects whether a device accesses host memory without copying it.
//!
//! A probe is necessary because drivers that keep a copy can also report
//! `CL_DEVICE_HOST_UNIFIED_MEMORY`, and return the host pointer from a map.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_void};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, mem, ptr};

use memmap2::{MmapMut, MmapRaw};
use opencl_sys::*;

use super::{DeviceInfo, DriverWorkarounds, ScratchBuffer};
use crate::error::{Error, Result};
use crate::host::{Backing, HostRange};
use crate::opencl::{DestructionTracker, MemObject, Queue, poll_destructions};
use crate::wait::{lock, wait_until};

/// Whether a device accesses the same physical memory as the host, and the evidence for that.
///
/// [`DeviceInfo::sharing`] returns this value, and `Display` prints the evidence. The
/// [drivers chapter](crate::manual::drivers) of the manual describes the probe.
///
/// ```
/// let sharing = clarena::default_device()?.sharing()?;
/// println!("zero-copy: {} ({sharing})", sharing.is_zero_copy());
/// # Ok::<(), clarena::Error>(())
/// ```
#[doc(alias = "zero_copy", alias = "CL_DEVICE_HOST_UNIFIED_MEMORY")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharing {
    /// The driver's diagnostics report that it shares host memory.
    ReportedShared,
    /// The driver's diagnostics report that it copies host memory.
    ReportedCopied,
    /// A write by the device was visible in host memory without a map.
    SeenShared,
    /// A write by the device was not visible in host memory without a map.
    SeenCopied,
    /// The [driver backing](crate::Backing::Driver) is assumed to be zero-copy, because the drivers
    /// of Mali, Adreno and PoCL's CUDA device are designed to share the memory that they allocate.
    SharedByDesign,
    /// The driver backing is assumed to be zero-copy, because the device shares host memory and has
    /// no dedicated memory.
    InferredShared,
    /// The backing is assumed to be copied, because the device has dedicated memory or copies host
    /// memory, or because its driver's maps copy.
    InferredCopied,
}

impl Sharing {
    /// Returns whether the device accesses the memory without copying it.
    pub fn is_zero_copy(self) -> bool {
        !matches!(
            self,
            Self::ReportedCopied | Self::SeenCopied | Self::InferredCopied
        )
    }
}

impl fmt::Display for Sharing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ReportedShared => "the driver's diagnostics report shared memory",
            Self::ReportedCopied => "the driver's diagnostics report a copy",
            Self::SeenShared => "a fill on the device was visible in host memory without a map",
            Self::SeenCopied => "a fill on the device was not visible in host memory without a map",
            Self::SharedByDesign => {
                "this driver is designed to share the memory that it allocates; this is not verified"
            }
            Self::InferredShared => {
                "the device shares host memory and has no dedicated memory; this is inferred"
            }
            Self::InferredCopied => {
                "the device has dedicated memory, or its driver's maps copy; this is inferred"
            }
        })
    }
}

owned_handle!(ProbeContext, clReleaseContext);

/// Large enough that no driver treats it as a special small case.
const PROBE_BYTES: usize = 1 << 18;
const PATTERN: u8 = 0xA5;

/// The result of Intel's diagnostics for the latest probe. Probes run one at a time.
static REPORTED_SHARING: Mutex<Option<Sharing>> = Mutex::new(None);

/// Driver memory cannot be probed, because the host may have no access to it between maps.
pub(super) fn infer_driver_memory_sharing(info: &DeviceInfo) -> Result<Sharing> {
    if info.get_default_backing() == Some(Backing::Driver) {
        return Ok(Sharing::SharedByDesign);
    }
    let is_shared = get_host_memory_sharing(info)?.is_zero_copy()
        && !info.is_discrete
        && !info.needs_workaround(DriverWorkarounds::COPIES_DRIVER_MEMORY);
    Ok(if is_shared {
        Sharing::InferredShared
    } else {
        Sharing::InferredCopied
    })
}

pub(super) fn get_host_memory_sharing(info: &DeviceInfo) -> Result<Sharing> {
    static SHARING_BY_DEVICE: Mutex<BTreeMap<usize, Sharing>> = Mutex::new(BTreeMap::new());
    let mut cache = lock(&SHARING_BY_DEVICE);
    if let Some(&sharing) = cache.get(&(info.device.id() as usize)) {
        return Ok(sharing);
    }
    let sharing = if info.needs_workaround(DriverWorkarounds::OVERWRITES_HOST_POINTERS) {
        Sharing::InferredCopied
    } else {
        probe_host_memory(info)?
    };
    cache.insert(info.device.id() as usize, sharing);
    Ok(sharing)
}

/// Returns whether a device write to `byte` is visible to the host without a map. The value of
/// `byte` is preserved.
///
/// # Safety
/// `byte` is writable, and is at `offset` in `buffer`. Nothing else accesses it during the call.
pub(crate) unsafe fn is_byte_shared(
    queue: &Queue,
    buffer: &MemObject,
    offset: usize,
    byte: *mut u8,
) -> Result<bool> {
    // SAFETY: only this function and its fill, which it waits for, access the byte.
    unsafe {
        let value = byte.read_volatile();
        byte.write_volatile(!value);
        let fill = queue.enqueue_fill(buffer.as_raw(), &[value], offset..offset + 1, &[]);
        let result = fill.and_then(|fill| fill.wait());
        let is_shared = byte.read_volatile() == value;
        byte.write_volatile(value);
        result.map(|()| is_shared)
    }
}

fn probe_host_memory(info: &DeviceInfo) -> Result<Sharing> {
    let pages = MmapMut::map_anon(PROBE_BYTES).map_err(|cause| Error::Os {
        action: "map",
        bytes: PROBE_BYTES,
        cause,
    })?;
    let pages = Arc::new(MmapRaw::from(pages));
    let range = HostRange {
        address: pages.as_mut_ptr() as usize,
        bytes: PROBE_BYTES,
    };
    let context = create_probe_context(info.device.id())?;
    lock(&REPORTED_SHARING).take();
    // SAFETY: `pages` outlives `buffer`, and `tracker` keeps it mapped until the driver destroys
    // the buffer.
    let buffer =
        unsafe { MemObject::wrap_host_memory(context.as_raw(), range, CL_MEM_READ_WRITE) }?;
    let tracker = DestructionTracker::new(Arc::clone(&pages));
    tracker.add(&buffer, info.get_workarounds().get_destruction_signal())?;

    let reported = lock(&REPORTED_SHARING).take();
    let sharing = reported.map_or_else(|| probe_with_fill(&context, info, &buffer, &pages), Ok);

    // Some drivers run the destructor callback on their own thread, so keep the context alive until
    // then.
    drop(buffer);
    wait_until(Duration::from_secs(1), || {
        poll_destructions();
        tracker.are_all_destroyed()
    });
    sharing
}

/// The probe needs a separate context, because diagnostics can only be enabled at context creation.
fn create_probe_context(device: cl_device_id) -> Result<ProbeContext> {
    const SHOW_DIAGNOSTICS_INTEL: cl_context_properties = 0x4106;
    const ALL_LEVELS: cl_context_properties = 7;

    extern "C" fn record_diagnostic(
        text: *const c_char,
        _: *const c_void,
        _: usize,
        _: *mut c_void,
    ) {
        // SAFETY: the driver passes a C string that lives through the call.
        let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
        if text.contains("meets alignment restrictions") {
            *lock(&REPORTED_SHARING) = Some(Sharing::ReportedShared);
        } else if text.contains("meet alignment restrictions") {
            *lock(&REPORTED_SHARING) = Some(Sharing::ReportedCopied);
        }
    }

    // SAFETY: the device is valid, the property list ends in 0, and `record_diagnostic` uses no
    // user data.
    unsafe {
        let extensions: String = query!(clGetDeviceInfo(device, CL_DEVICE_EXTENSIONS))?;
        let diagnostics = [SHOW_DIAGNOSTICS_INTEL, ALL_LEVELS, 0];
        let properties = if extensions.contains("cl_intel_driver_diagnostics") {
            diagnostics.as_ptr()
        } else {
            ptr::null()
        };
        create!(clCreateContext(
            properties,
            1,
            &device,
            Some(record_diagnostic),
            ptr::null_mut()
        ))
        .map(ProbeContext)
    }
}

fn probe_with_fill(
    context: &ProbeContext,
    info: &DeviceInfo,
    buffer: &MemObject,
    pages: &Arc<MmapRaw>,
) -> Result<Sharing> {
    // SAFETY: the context has the device, and only this function uses the buffer. Its pages are
    // read after the fill has completed.
    let contents = unsafe {
        let queue = Queue::create(context.as_raw(), info.device.id(), 0)?;
        let fill = queue.enqueue_fill(buffer.as_raw(), &[PATTERN; 4], 0..pages.len(), &[])?;
        let recycle_batches = || {
            let scratch = ScratchBuffer::create(context.as_raw(), info.get_workarounds())?;
            scratch.map_or(Ok(()), |scratch| scratch.run_batches(&queue)?.wait())
        };
        // After an error the fill may still run, and rusticl destroys a buffer before its commands
        // have completed, so the pages are leaked.
        (fill.wait().and_then(|()| recycle_batches()))
            .inspect_err(|_| mem::forget(Arc::clone(pages)))?;
        std::slice::from_raw_parts(pages.as_ptr(), pages.len())
    };
    let is_shared = contents.iter().all(|&byte| byte == PATTERN);
    Ok(if is_shared {
        Sharing::SeenShared
    } else {
        Sharing::SeenCopied
    })
}
