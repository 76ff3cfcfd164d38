//! The C boundary: calling conventions, panic barriers and `clGet…Info` values.

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::{mem, ptr};

use opencl_sys::{CL_INVALID_VALUE, CL_OUT_OF_HOST_MEMORY, CL_SUCCESS, cl_int};

/// A function type as opencl-sys declares it, with `extern "C"`. OpenCL's functions are
/// `extern "system"`, which differs on 32-bit Windows.
pub(crate) trait DeclaredFunction {
    type SystemFunction;

    fn from_system(function: Self::SystemFunction) -> Self;
}

macro_rules! impl_declared_function {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<R, $first, $($rest),*> DeclaredFunction for unsafe extern "C" fn($first, $($rest),*) -> R {
            type SystemFunction = unsafe extern "system" fn($first, $($rest),*) -> R;

            fn from_system(function: Self::SystemFunction) -> Self {
                // SAFETY: both types are function pointers. Only the loader calls the result, and it
                // uses the system convention.
                unsafe { mem::transmute(function) }
            }
        }
        impl_declared_function!($($rest)*);
    };
}
impl_declared_function!(A B C D E F G H I J);

/// Stores `hook` in `entry` of the layer's dispatch table.
pub(crate) fn install_hook<F: DeclaredFunction>(entry: &mut Option<F>, hook: F::SystemFunction) {
    *entry = Some(F::from_system(hook));
}

/// Calls `hook`, and converts a panic to `CL_OUT_OF_HOST_MEMORY` so that it cannot unwind into C.
pub(crate) fn catch_panic_status(hook: impl FnOnce() -> cl_int) -> cl_int {
    panic::catch_unwind(AssertUnwindSafe(hook)).unwrap_or(CL_OUT_OF_HOST_MEMORY)
}

/// Like [`catch_panic_status`], for a `hook` that returns an object and sets a status.
///
/// # Safety
/// `status_out` is null or writable.
pub(crate) unsafe fn catch_panic_object(
    status_out: *mut cl_int,
    hook: impl FnOnce(&mut cl_int) -> *mut c_void,
) -> *mut c_void {
    let mut object = ptr::null_mut();
    let status = catch_panic_status(|| {
        let mut status = CL_SUCCESS;
        object = hook(&mut status);
        status
    });
    // SAFETY: `status_out` is null or writable.
    if let Some(status_out) = unsafe { status_out.as_mut() } {
        *status_out = status;
    }
    object
}

/// Returns the value that `query` writes, or the default if it fails.
pub(crate) fn read_info_value<T: Default>(query: impl FnOnce(usize, *mut c_void) -> cl_int) -> T {
    let mut value = T::default();
    query(size_of::<T>(), (&raw mut value).cast());
    value
}

/// Writes `bytes` as the result of a `clGet…Info` call.
///
/// # Safety
/// `value` is null or writable for `size` bytes, and `size_out` is null or writable.
pub(crate) unsafe fn write_info_value(
    bytes: &[u8],
    size: usize,
    value: *mut c_void,
    size_out: *mut usize,
) -> cl_int {
    if !value.is_null() && size < bytes.len() {
        return CL_INVALID_VALUE;
    }
    // SAFETY: both pointers are null or writable, and `bytes` fits in `value`.
    unsafe {
        if !value.is_null() {
            value.copy_from_nonoverlapping(bytes.as_ptr().cast(), bytes.len());
        }
        if !size_out.is_null() {
            *size_out = bytes.len();
        }
    }
    CL_SUCCESS
}
