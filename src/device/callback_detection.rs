//! Detects whether the current thread is inside a driver callback, where a wait for the driver
//! deadlocks. OpenCL has no query for that, so this module searches the call stack for the driver.

use std::ffi::c_void;

use opencl_sys::*;

use super::DeviceInfo;

impl DeviceInfo {
    pub(crate) fn is_driver_on_call_stack(&self) -> bool {
        let Some(driver) = self.find_driver_function().and_then(find_module) else {
            return false;
        };
        let mut is_found = false;
        backtrace::trace(|frame| {
            is_found = find_module(frame.ip()) == Some(driver);
            !is_found
        });
        is_found
    }

    /// Returns the address of a function that every installable driver has, and that loaders do not
    /// wrap.
    fn find_driver_function(&self) -> Option<*mut c_void> {
        let name = c"clIcdGetPlatformIDsKHR".as_ptr();
        // SAFETY: the device is valid, and `name` is a C string.
        unsafe {
            let platform: usize =
                query!(clGetDeviceInfo(self.device.id(), CL_DEVICE_PLATFORM)).ok()?;
            raw_call!(clGetExtensionFunctionAddressForPlatform(
                platform as _,
                name
            ))
        }
    }
}

/// Returns the base address of the shared library or executable that contains `address`.
#[cfg(unix)]
fn find_module(address: *mut c_void) -> Option<*mut c_void> {
    // SAFETY: `Dl_info` contains only pointers, for which zero is valid, and `dladdr` accepts any
    // address.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0).then_some(info.dli_fbase)
    }
}

#[cfg(windows)]
fn find_module(address: *mut c_void) -> Option<*mut c_void> {
    use windows_sys::Win32::System::LibraryLoader::*;

    let flags =
        GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
    let mut module = std::ptr::null_mut();
    // SAFETY: with these flags the call accepts any address, and takes no reference.
    let is_found = unsafe { GetModuleHandleExW(flags, address.cast(), &mut module) } != 0;
    (is_found && !address.is_null()).then_some(module)
}
