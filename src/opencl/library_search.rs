//! Finds the OpenCL library on systems without `libOpenCL.so.1`, such as Android.

use std::ffi::{CString, c_char};
use std::sync::Once;

/// This environment variable is the only way to make cl3 try other library names.
const PATH_VARIABLE: &str = "OPENCL_DYLIB_PATH";
const FALLBACK_NAMES: &str = "libOpenCL.so;libGLES_mali.so;libmali.so";

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Makes cl3 try `FALLBACK_NAMES`, and must precede cl3's first call. It has no effect if the user
/// has set `PATH_VARIABLE`, or if `libOpenCL.so.1` loads.
pub(crate) fn add_fallback_library_names() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: the name is a C string, and cl3 runs the same library's initialisers next anyway.
        let can_load =
            || !unsafe { libc::dlopen(c"libOpenCL.so.1".as_ptr(), libc::RTLD_LAZY) }.is_null();
        if std::env::var_os(PATH_VARIABLE).is_none() && !can_load() {
            add_environment_variable(
                CString::new(format!("{PATH_VARIABLE}={FALLBACK_NAMES}")).unwrap_or_default(),
            );
        }
    });
}

/// Adds `entry` to the environment. Unlike `setenv`, this leaves the old list intact for threads
/// that are reading it.
fn add_environment_variable(entry: CString) {
    // SAFETY: `environ` is null or a list that ends in null. The new list is never freed.
    unsafe {
        let (old_list, mut list) = (environ, vec![entry.into_raw()]);
        let entries = (0..).map_while(|index| (!old_list.is_null()).then(|| *old_list.add(index)));
        list.extend(entries.take_while(|entry| !entry.is_null()));
        list.push(std::ptr::null_mut());
        std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
        environ = list.leak().as_mut_ptr();
    }
}
