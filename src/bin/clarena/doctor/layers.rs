//! Checks whether the layers in `OPENCL_LAYERS` load. A loader silently skips an invalid one.

use std::env;
use std::path::{Path, PathBuf};

use serde::Serialize;

#[derive(Serialize)]
pub struct Layer {
    pub path: String,
    pub status: Status,
    /// The dynamic linker's error message.
    pub error: Option<String>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(not(unix), expect(dead_code))]
pub enum Status {
    Loaded,
    Missing,
    NotALibrary,
    NotALayer,
    Skipped,
    #[cfg(not(unix))]
    Unchecked,
}

/// Call this before the loader initialises: ocl-icd truncates the variable at its first colon.
pub fn list_configured_paths() -> Vec<PathBuf> {
    let list = env::var_os("OPENCL_LAYERS").unwrap_or_default();
    env::split_paths(&list)
        .filter(|path| !path.as_os_str().is_empty())
        .collect()
}

/// Call this after the loader has initialised. It keeps open the layers that it has accepted.
pub fn inspect_layer(path: &Path) -> Layer {
    let (status, error) = query_status(path);
    Layer {
        path: path.display().to_string(),
        status,
        error,
    }
}

#[cfg(unix)]
fn query_status(path: &Path) -> (Status, Option<String>) {
    use std::ffi::{CStr, CString};
    use std::os::unix::ffi::OsStrExt;
    use std::{mem, ptr};

    use opencl_sys::cl_layer::{CL_LAYER_API_VERSION, CL_LAYER_API_VERSION_100};

    type GetInfo = unsafe extern "C" fn(u32, usize, *mut u32, *mut usize) -> i32;

    let name =
        CString::new(path.as_os_str().as_bytes()).expect("an environment variable contains no NUL");
    // SAFETY: the strings are NUL-terminated, the handle is open until its last use, and `GetInfo`
    // has the signature that `cl_loader_layers` specifies. `OPENCL_LAYERS` already makes every
    // OpenCL program run this library's code.
    unsafe {
        let loaded_library = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let library = if loaded_library.is_null() {
            libc::dlopen(name.as_ptr(), libc::RTLD_LAZY)
        } else {
            loaded_library
        };
        if library.is_null() {
            let error = CStr::from_ptr(libc::dlerror()).to_string_lossy();
            // A name without a slash is searched for. If a file is found, the error starts with its
            // full path instead of the name.
            let is_missing = if name.as_bytes().contains(&b'/') {
                !path.exists()
            } else {
                error.starts_with(&format!("{}:", path.display()))
            };
            let status = if is_missing {
                Status::Missing
            } else {
                Status::NotALibrary
            };
            return (status, Some(error.into_owned()));
        }
        let has_symbol = |symbol: &CStr| !libc::dlsym(library, symbol.as_ptr()).is_null();
        let has_init_function =
            has_symbol(c"clInitLayer") || has_symbol(c"clInitLayerWithProperties");
        let get_info: Option<GetInfo> =
            mem::transmute(libc::dlsym(library, c"clGetLayerInfo".as_ptr()));
        let status = match get_info {
            Some(get_info) if has_init_function => {
                // ocl-icd keeps open a layer that it rejects for its version.
                let mut version = 0;
                get_info(
                    CL_LAYER_API_VERSION,
                    size_of_val(&version),
                    &mut version,
                    ptr::null_mut(),
                );
                if !loaded_library.is_null() && version == CL_LAYER_API_VERSION_100 {
                    Status::Loaded
                } else {
                    Status::Skipped
                }
            }
            _ => Status::NotALayer,
        };
        libc::dlclose(library);
        (status, None)
    }
}

#[cfg(not(unix))]
fn query_status(_: &Path) -> (Status, Option<String>) {
    (Status::Unchecked, None)
}
