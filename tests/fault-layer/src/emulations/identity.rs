//! Overrides the device's properties with those of a GPU.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::OnceLock;

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

pub(super) struct Identity {
    vendor: &'static CStr,
    name: &'static CStr,
    has_unified_memory: bool,
    /// Appended to the real driver's version.
    version_suffix: &'static str,
    memory_bytes: Option<u64>,
    /// Replaces the real platform's name, which also disables the real driver's workarounds.
    platform_name: Option<&'static CStr>,
}

static IDENTITY: OnceLock<Identity> = OnceLock::new();

impl Identity {
    pub(super) const MALI: Self = Self {
        vendor: c"ARM",
        name: c"Mali (emulated)",
        has_unified_memory: true,
        version_suffix: "",
        memory_bytes: None,
        platform_name: None,
    };

    pub(super) const ROCM_CARD: Self = Self {
        vendor: c"Advanced Micro Devices, Inc.",
        name: c"Radeon card (emulated)",
        has_unified_memory: false,
        version_suffix: " (HSA1.1,LC)",
        memory_bytes: None,
        platform_name: None,
    };

    pub(super) const ROCM_APU: Self = Self {
        name: c"gfx90c:xnack- (emulated)",
        memory_bytes: Some(64 << 20),
        ..Self::ROCM_CARD
    };

    pub(super) const PAL: Self = Self {
        name: c"gfx1035 (emulated)",
        has_unified_memory: true,
        version_suffix: " (PAL,LC)",
        ..Self::ROCM_CARD
    };

    pub(super) const CUDA: Self = Self {
        vendor: c"NVIDIA Corporation",
        name: c"Orin (emulated)",
        ..Self::MALI
    };

    pub(super) const NVIDIA: Self = Self {
        platform_name: Some(c"NVIDIA CUDA"),
        ..Self::CUDA
    };

    pub(super) fn install_hooks(self, table: &mut cl_icd_dispatch) {
        IDENTITY.get_or_init(|| self);
        table.clGetDeviceInfo = Some(get_device_info);
        table.clGetPlatformInfo = Some(get_platform_info);
    }
}

unsafe extern "C" fn get_platform_info(
    platform: cl_platform_id,
    property: cl_platform_info,
    size: usize,
    value: *mut c_void,
    size_out: *mut usize,
) -> cl_int {
    // SAFETY: `platform` is valid, and `value` and `size_out` are null or writable.
    unsafe {
        match (property, IDENTITY.wait().platform_name) {
            (CL_PLATFORM_NAME, Some(name)) => {
                write_property(name.to_bytes_with_nul(), size, value, size_out)
            }
            _ => call_driver!(clGetPlatformInfo(platform, property, size, value, size_out)),
        }
    }
}

unsafe extern "C" fn get_device_info(
    device: cl_device_id,
    property: cl_device_info,
    size: usize,
    value: *mut c_void,
    size_out: *mut usize,
) -> cl_int {
    let identity = IDENTITY.wait();
    let query_text = || {
        let mut text = [0u8; 256];
        // SAFETY: `device` is valid, and `text` has `text.len()` writable bytes.
        unsafe {
            call_driver!(clGetDeviceInfo(
                device,
                property,
                text.len(),
                text.as_mut_ptr().cast(),
                ptr::null_mut()
            ))
        };
        CStr::from_bytes_until_nul(&text)
            .unwrap()
            .to_bytes()
            .to_vec()
    };
    let value_bytes: &[u8] = match property {
        CL_DRIVER_VERSION => &[&query_text(), identity.version_suffix.as_bytes(), b"\0"].concat(),
        CL_DEVICE_GLOBAL_MEM_SIZE if let Some(bytes) = identity.memory_bytes => {
            &bytes.to_ne_bytes()[..]
        }
        CL_DEVICE_VENDOR => identity.vendor.to_bytes_with_nul(),
        // The real driver's workarounds still have to apply.
        CL_DEVICE_NAME if query_text().starts_with(b"zink") => {
            &[b"zink ", identity.name.to_bytes_with_nul()].concat()
        }
        CL_DEVICE_NAME => identity.name.to_bytes_with_nul(),
        CL_DEVICE_TYPE => &CL_DEVICE_TYPE_GPU.to_ne_bytes(),
        CL_DEVICE_HOST_UNIFIED_MEMORY => &u32::from(identity.has_unified_memory).to_ne_bytes(),
        _ => {
            // SAFETY: `device` is valid, and `value` and `size_out` are null or writable.
            return unsafe {
                call_driver!(clGetDeviceInfo(device, property, size, value, size_out))
            };
        }
    };
    // SAFETY: `value` and `size_out` are null or writable.
    unsafe { write_property(value_bytes, size, value, size_out) }
}

/// # Safety
/// `value` is null or has `size` writable bytes, and `size_out` is null or writable.
unsafe fn write_property(
    value_bytes: &[u8],
    size: usize,
    value: *mut c_void,
    size_out: *mut usize,
) -> cl_int {
    if !value.is_null() && size < value_bytes.len() {
        return CL_INVALID_VALUE;
    }
    // SAFETY: each pointer is null or writable, and `size` is at least `value_bytes.len()`.
    unsafe {
        if !value.is_null() {
            value
                .cast::<u8>()
                .copy_from(value_bytes.as_ptr(), value_bytes.len());
        }
        if !size_out.is_null() {
            *size_out = value_bytes.len();
        }
    }
    CL_SUCCESS
}
