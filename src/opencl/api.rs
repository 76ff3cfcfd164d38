//! Raw OpenCL calls, with their status turned into [`Error`].
//!
//! opencl3's wrappers panic when a release fails and create an event for every command, so the
//! library calls the entry points that cl3 loaded.

use std::ffi::c_void;
use std::ptr;

use bytemuck::Pod;
use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::{CL_SUCCESS, cl_int};
use opencl3::error_codes::DLOPEN_FUNCTION_NOT_AVAILABLE;

use crate::error::{Error, Result};

/// Calls an entry point. Evaluates to `None` if the library does not export it.
macro_rules! raw_call {
    ($name:ident($($arg:expr),*)) => {
        match $crate::opencl::api::get_next_layer() {
            Some(table) => table.$name.map(|function| function($($arg),*)),
            None => $crate::opencl::api::get_library().and_then(|library| library.$name($($arg),*)),
        }
    };
}

/// Calls a function that returns a status.
macro_rules! call {
    ($name:ident($($arg:expr),* $(,)?)) => {
        $crate::opencl::api::check_status(stringify!($name), raw_call!($name($($arg),*)))
    };
}

/// Calls a function that returns a pointer. Omit its last argument, the status.
macro_rules! create {
    ($name:ident($($arg:expr),* $(,)?)) => {
        $crate::opencl::api::create_object(stringify!($name), |status| {
            raw_call!($name($($arg,)* status))
        })
    };
}

/// Calls a `clGet…Info` function. Omit its last three arguments.
macro_rules! query {
    ($name:ident($($arg:expr),*)) => {
        $crate::opencl::api::InfoValue::query_info(|size, value, size_out| {
            call!($name($($arg,)* size, value, size_out))
        })
    };
}

/// Defines a type that owns one reference to an OpenCL object.
macro_rules! owned_handle {
    ($(#[$doc:meta])* $name:ident, $release:ident) => {
        $(#[$doc])*
        pub(crate) struct $name(*mut std::ffi::c_void);

        // SAFETY: the specification makes every call on these objects thread-safe.
        unsafe impl Send for $name {}
        // SAFETY: the specification allows concurrent calls on these objects.
        unsafe impl Sync for $name {}

        impl $name {
            #[inline]
            pub(crate) fn as_raw(&self) -> *mut std::ffi::c_void {
                self.0
            }
        }

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: this value owns the reference.
                if let Err(error) = unsafe { call!($release(self.0)) } {
                    log::error!("{error}");
                }
            }
        }
    };
}

#[cfg(feature = "layer")]
static NEXT_LAYER: std::sync::OnceLock<&'static cl_icd_dispatch> = std::sync::OnceLock::new();

/// Routes every later call through `table`, because inside a layer a call to the loader would
/// re-enter the layer. Returns a table that is callable with its declared calling convention, which
/// `table` is not on 32-bit Windows.
///
/// # Safety
/// Each entry of `table` is null or the OpenCL function of its name.
#[cfg(feature = "layer")]
pub unsafe fn set_next_layer(table: cl_icd_dispatch) -> &'static cl_icd_dispatch {
    #[cfg(all(windows, target_arch = "x86"))]
    let table = super::stdcall::adapt_dispatch(table);
    NEXT_LAYER.get_or_init(|| Box::leak(Box::new(table)))
}

#[inline(always)]
pub(crate) fn get_next_layer() -> Option<&'static cl_icd_dispatch> {
    #[cfg(feature = "layer")]
    return NEXT_LAYER.get().copied();
    #[cfg(not(feature = "layer"))]
    None
}

/// # Safety
/// cl3 declares the entry points as safe. Call them only as the specification allows.
#[inline(always)]
pub(crate) unsafe fn get_library() -> Option<&'static cl3::OpenClRuntime> {
    cl3::load_library().as_ref().ok()
}

#[inline(always)]
pub(crate) fn check_status(call: &'static str, status: Option<cl_int>) -> Result<()> {
    match status.unwrap_or(DLOPEN_FUNCTION_NOT_AVAILABLE) {
        CL_SUCCESS => Ok(()),
        code => {
            std::hint::cold_path();
            Err(Error::Driver { call, code })
        }
    }
}

pub(crate) fn create_object(
    call: &'static str,
    create: impl FnOnce(*mut cl_int) -> Option<*mut c_void>,
) -> Result<*mut c_void> {
    let mut status = CL_SUCCESS;
    let object = create(&mut status);
    check_status(call, object.map(|_| status))?;
    Ok(object.unwrap_or(ptr::null_mut()))
}

/// A value that a `clGet…Info` function can return. Query handles as `usize`.
pub(crate) trait InfoValue: Sized {
    fn query_info(get_info: impl Fn(usize, *mut c_void, *mut usize) -> Result<()>) -> Result<Self>;
}

macro_rules! impl_scalar_info_values {
    ($($scalar:ty),*) => {$(
        impl InfoValue for $scalar {
            fn query_info(
                get_info: impl Fn(usize, *mut c_void, *mut usize) -> Result<()>,
            ) -> Result<Self> {
                let mut value = Self::default();
                get_info(size_of::<Self>(), (&raw mut value).cast(), ptr::null_mut())?;
                Ok(value)
            }
        }
    )*};
}
impl_scalar_info_values!(i32, u32, u64, usize, [usize; 3]);

impl<T: Pod> InfoValue for Vec<T> {
    fn query_info(get_info: impl Fn(usize, *mut c_void, *mut usize) -> Result<()>) -> Result<Self> {
        let mut size = 0;
        get_info(0, ptr::null_mut(), &mut size)?;
        let mut values = vec![T::zeroed(); size.div_ceil(size_of::<T>())];
        if size > 0 {
            get_info(size, values.as_mut_ptr().cast(), ptr::null_mut())?;
        }
        Ok(values)
    }
}

impl InfoValue for String {
    fn query_info(get_info: impl Fn(usize, *mut c_void, *mut usize) -> Result<()>) -> Result<Self> {
        let bytes = Vec::<u8>::query_info(get_info)?;
        let text = String::from_utf8_lossy(&bytes);
        Ok(text.trim_end_matches('\0').trim().to_owned())
    }
}
