//! Turns errors and panics into OpenCL's status codes, and keeps each thread's last message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{self, AssertUnwindSafe};

use clarena::Error;
use clarena::internals::format_binding_error;
use opencl_sys::*;

pub(crate) type ApiResult<T> = Result<T, ApiError>;

pub(crate) struct ApiError {
    status: cl_int,
    message: String,
}

thread_local! {
    static LAST_MESSAGE: RefCell<CString> = RefCell::default();
}

impl ApiError {
    pub(crate) fn new(status: cl_int, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { status, message }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Driver { code, .. } => code,
            Error::ExceedsMaxAllocation { .. } => CL_INVALID_BUFFER_SIZE,
            Error::ExceedsHostMemory { .. } | Error::Os { .. } => CL_OUT_OF_HOST_MEMORY,
            _ if error.is_memory_shortage() => CL_MEM_OBJECT_ALLOCATION_FAILURE,
            Error::ForeignContext { .. } => CL_INVALID_CONTEXT,
            Error::DeviceFailed(_) => CL_OUT_OF_RESOURCES,
            _ => CL_INVALID_OPERATION,
        };
        Self::new(status, format_binding_error(error))
    }
}

pub(crate) fn check_not_null<T>(pointer: *mut T, parameter: &str, status: cl_int) -> ApiResult<()> {
    (!pointer.is_null()).ok_or_else(|| ApiError::new(status, format!("{parameter} is NULL")))
}

pub(crate) fn return_status(call: impl FnOnce() -> ApiResult<()>) -> cl_int {
    catch_errors(call).err().unwrap_or(CL_SUCCESS)
}

pub(crate) fn return_handle<T>(
    errcode_ret: Option<&mut cl_int>,
    call: impl FnOnce() -> ApiResult<*mut T>,
) -> *mut T {
    let result = catch_errors(call);
    if let Some(status) = errcode_ret {
        *status = result.err().unwrap_or(CL_SUCCESS);
    }
    result.unwrap_or_default()
}

pub(crate) fn get_last_message() -> *const c_char {
    // A C++ static destructor can call this after the thread-local is destroyed.
    (LAST_MESSAGE.try_with(|message| message.borrow().as_ptr())).unwrap_or(c"".as_ptr())
}

fn catch_errors<T>(call: impl FnOnce() -> ApiResult<T>) -> Result<T, cl_int> {
    let result = panic::catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| {
        let message = "clarena panicked, which is a bug: stderr has the details";
        Err(ApiError::new(CL_OUT_OF_RESOURCES, message))
    });
    result.map_err(|error| {
        let message = CString::new(error.message).unwrap_or_default();
        let _ = LAST_MESSAGE.try_with(|last| last.replace(message));
        error.status
    })
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn converts_a_panic_to_a_status() {
        assert_eq!(return_status(|| panic!()), CL_OUT_OF_RESOURCES);
        // SAFETY: the message stays valid until this thread's next failure.
        let message = unsafe { CStr::from_ptr(get_last_message()) };
        assert!(message.to_str().unwrap().contains("panicked"));
    }
}
