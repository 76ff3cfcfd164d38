//! Keeps libraries loaded when the application or the loader closes them. Drivers still have the
//! layer's callbacks then, and those call the loader and the other layers.

use std::ffi::c_void;

/// Does nothing unless `address` is in a library.
#[cfg(unix)]
pub(crate) fn pin_library(address: *const c_void) {
    let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
    // SAFETY: `Dl_info` is plain data, and `dladdr` fills it with a C string that outlives the call.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(address, &mut info) != 0 {
            libc::dlopen(info.dli_fname, flags);
        }
    }
}

/// Does nothing unless `address` is in a library.
#[cfg(windows)]
pub(crate) fn pin_library(address: *const c_void) {
    use windows_sys::Win32::System::LibraryLoader::*;
    let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
    // SAFETY: with these flags the second argument is any address, and is not dereferenced.
    unsafe { GetModuleHandleExW(flags, address.cast(), &mut std::ptr::null_mut()) };
}
