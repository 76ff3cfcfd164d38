//! Hooks on the extension functions that create queues. The loader returns the driver's own
//! pointers for those, so its dispatch table never sees them.

use std::ffi::{CStr, c_char, c_void};
use std::{mem, ptr};

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use crate::abi::{catch_panic_object, install_hook};
use crate::queues;

const WITH_PROPERTIES: &CStr = c"clCreateCommandQueueWithPropertiesKHR";
const WITH_COUNTERS: &CStr = c"clCreatePerfCountersCommandQueueINTEL";

type CreateWithProperties = unsafe extern "system" fn(
    cl_context,
    cl_device_id,
    *const c_void,
    *mut cl_int,
) -> cl_command_queue;
type CreateWithCounters = unsafe extern "system" fn(
    cl_context,
    cl_device_id,
    u64,
    cl_uint,
    *mut cl_int,
) -> cl_command_queue;

pub(crate) fn install_hooks(table: &mut cl_icd_dispatch) {
    install_hook(&mut table.clGetExtensionFunctionAddress, get_address);
    install_hook(
        &mut table.clGetExtensionFunctionAddressForPlatform,
        get_platform_address,
    );
}

unsafe extern "system" fn get_address(name: *const c_char) -> *mut c_void {
    // SAFETY: `name` is a C string if the loader returns a function for it.
    unsafe { substitute_hook(name, call_next!(clGetExtensionFunctionAddress(name))) }
}

unsafe extern "system" fn get_platform_address(
    platform: cl_platform_id,
    name: *const c_char,
) -> *mut c_void {
    // SAFETY: the application passes a valid `platform`, and `name` is a C string if the loader
    // returns a function for it.
    unsafe {
        substitute_hook(
            name,
            call_next!(clGetExtensionFunctionAddressForPlatform(platform, name)),
        )
    }
}

/// # Safety
/// `name` is a C string unless `function` is null.
unsafe fn substitute_hook(name: *const c_char, function: *mut c_void) -> *mut c_void {
    // SAFETY: `name` is a C string.
    match (!function.is_null()).then(|| unsafe { CStr::from_ptr(name) }) {
        Some(name) if name == WITH_PROPERTIES => {
            create_with_properties as CreateWithProperties as _
        }
        Some(name) if name == WITH_COUNTERS => create_with_counters as CreateWithCounters as _,
        _ => function,
    }
}

/// Passes the driver's function `name` to `create`, and records the queue that it returns.
///
/// # Safety
/// `context` and `device` are valid, and `status` is null or writable.
unsafe fn create_queue(
    name: &CStr,
    (context, device): (cl_context, cl_device_id),
    status: *mut cl_int,
    create: impl FnOnce(*mut c_void, &mut cl_int) -> cl_command_queue,
) -> cl_command_queue {
    // SAFETY: the loader checks `device`, `status` is null or writable, and the queue is null or new.
    unsafe {
        catch_panic_object(status, |status| {
            let platform: usize = query_info!(clGetDeviceInfo(device, CL_DEVICE_PLATFORM));
            let function = call_next!(clGetExtensionFunctionAddressForPlatform(
                platform as _,
                name.as_ptr()
            ));
            if platform == 0 || function.is_null() {
                *status = CL_INVALID_DEVICE;
                return ptr::null_mut();
            }
            queues::record_queue(create(function, status), context, device)
        })
    }
}

unsafe extern "system" fn create_with_properties(
    context: cl_context,
    device: cl_device_id,
    properties: *const c_void,
    status: *mut cl_int,
) -> cl_command_queue {
    // SAFETY: the application's arguments are valid for the extension function, which has this type.
    unsafe {
        create_queue(
            WITH_PROPERTIES,
            (context, device),
            status,
            |function, status| {
                mem::transmute::<*mut c_void, CreateWithProperties>(function)(
                    context, device, properties, status,
                )
            },
        )
    }
}

unsafe extern "system" fn create_with_counters(
    context: cl_context,
    device: cl_device_id,
    properties: u64,
    configuration: cl_uint,
    status: *mut cl_int,
) -> cl_command_queue {
    // SAFETY: the application's arguments are valid for the extension function, which has this type.
    unsafe {
        create_queue(
            WITH_COUNTERS,
            (context, device),
            status,
            |function, status| {
                let create = mem::transmute::<*mut c_void, CreateWithCounters>(function);
                create(context, device, properties, configuration, status)
            },
        )
    }
}
