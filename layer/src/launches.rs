//! Hooks that check launches, with guards on.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Mutex, MutexGuard};

use clarena::Error;
use clarena::internals::ConstantCheck;
use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use crate::abi::{catch_panic_status, install_hook};
use crate::handle_table::HandleTable;
use crate::{get_layer, lock, user_events};

struct Kernel {
    /// `None` if the query of the kernel's signature failed.
    constant_check: Option<ConstantCheck>,
    /// By index, each argument that has the size of a `cl_mem`, or 0.
    handles: BTreeMap<usize, usize>,
}

static KERNELS: Mutex<HandleTable<Kernel>> = Mutex::new(HandleTable::new());

pub(crate) fn install_hooks(table: &mut cl_icd_dispatch) {
    install_hook(&mut table.clSetKernelArg, set_argument);
    install_hook(&mut table.clSetKernelArgSVMPointer, set_svm_argument);
    install_hook(&mut table.clRetainKernel, retain_kernel);
    install_hook(&mut table.clReleaseKernel, release_kernel);
    install_hook(&mut table.clEnqueueNDRangeKernel, enqueue_nd_range);
    install_hook(&mut table.clEnqueueTask, enqueue_task);
}

/// Locks the table, and adds `kernel` on its first use: no hook sees its creation.
///
/// # Safety
/// `kernel` is valid.
unsafe fn track_kernel(kernel: cl_kernel) -> MutexGuard<'static, HandleTable<Kernel>> {
    let mut kernels = lock(&KERNELS);
    if kernels.get(kernel).is_none() {
        // SAFETY: `kernel` is valid.
        let constant_check = unsafe { ConstantCheck::new(kernel) }.ok();
        let handles = BTreeMap::new();
        kernels.insert(
            kernel,
            Kernel {
                constant_check,
                handles,
            },
        );
    }
    kernels
}

/// # Safety
/// `kernel` is valid, and `handle` is null or an argument that the driver has accepted at `index`.
unsafe fn record_argument(kernel: cl_kernel, index: cl_uint, handle: cl_mem) {
    // SAFETY: the driver has accepted `kernel`, and `handle` unless it is null.
    unsafe {
        if let Some(entry) = track_kernel(kernel).get_mut(kernel) {
            if let Some(constant_check) = &mut entry.constant_check {
                constant_check.record_argument(index as usize, handle);
            }
            entry.handles.insert(index as usize, handle as usize);
        }
    }
}

unsafe extern "system" fn set_argument(
    kernel: cl_kernel,
    index: cl_uint,
    size: usize,
    value: *const c_void,
) -> cl_int {
    // SAFETY: the application's arguments are valid for `clSetKernelArg`, and `value` is read only
    // after the driver has accepted it.
    catch_panic_status(|| unsafe {
        let status = call_next!(clSetKernelArg(kernel, index, size, value));
        if status == CL_SUCCESS {
            let handle = if size == size_of::<cl_mem>() && !value.is_null() {
                value.cast::<cl_mem>().read_unaligned()
            } else {
                ptr::null_mut()
            };
            record_argument(kernel, index, handle);
        }
        status
    })
}

unsafe extern "system" fn set_svm_argument(
    kernel: cl_kernel,
    index: cl_uint,
    pointer: *const c_void,
) -> cl_int {
    // SAFETY: the application's arguments are valid for `clSetKernelArgSVMPointer`.
    catch_panic_status(|| unsafe {
        let status = call_next!(clSetKernelArgSVMPointer(kernel, index, pointer));
        if status == CL_SUCCESS {
            record_argument(kernel, index, ptr::null_mut());
        }
        status
    })
}

unsafe extern "system" fn retain_kernel(kernel: cl_kernel) -> cl_int {
    // SAFETY: the application passes a valid `kernel`.
    catch_panic_status(|| unsafe {
        let status = call_next!(clRetainKernel(kernel));
        if status == CL_SUCCESS {
            track_kernel(kernel).add_reference(kernel);
        }
        status
    })
}

unsafe extern "system" fn release_kernel(kernel: cl_kernel) -> cl_int {
    catch_panic_status(|| {
        lock(&KERNELS).release_reference(kernel);
        // SAFETY: the application passes a valid `kernel`, and owns the reference.
        unsafe { call_next!(clReleaseKernel(kernel)) }
    })
}

unsafe extern "system" fn enqueue_nd_range(
    queue: cl_command_queue,
    kernel: cl_kernel,
    dimensions: cl_uint,
    offset: *const usize,
    global: *const usize,
    local: *const usize,
    wait_count: cl_uint,
    wait_list: *const cl_event,
    event: *mut cl_event,
) -> cl_int {
    // SAFETY: the application's arguments are valid for `clEnqueueNDRangeKernel`.
    catch_panic_status(|| unsafe {
        enqueue_checked(queue, kernel, event, |event| {
            call_next!(clEnqueueNDRangeKernel(
                queue, kernel, dimensions, offset, global, local, wait_count, wait_list, event
            ))
        })
    })
}

unsafe extern "system" fn enqueue_task(
    queue: cl_command_queue,
    kernel: cl_kernel,
    wait_count: cl_uint,
    wait_list: *const cl_event,
    event: *mut cl_event,
) -> cl_int {
    // SAFETY: the application's arguments are valid for `clEnqueueTask`.
    catch_panic_status(|| unsafe {
        enqueue_checked(queue, kernel, event, |event| {
            call_next!(clEnqueueTask(queue, kernel, wait_count, wait_list, event))
        })
    })
}

/// Checks the `__constant` arguments, enqueues the kernel, waits for it and checks the red zones.
///
/// # Safety
/// `queue` is valid, and `event_out` is null or writable.
unsafe fn enqueue_checked(
    queue: cl_command_queue,
    kernel: cl_kernel,
    event_out: *mut cl_event,
    enqueue: impl FnOnce(*mut cl_event) -> cl_int,
) -> cl_int {
    // The specification has no error code for either check, and this one is the closest.
    let report_error = |error: Error| {
        log::error!("{error}");
        CL_OUT_OF_RESOURCES
    };
    let (mut kernel_name, mut objects) = (None, Vec::new());
    if let Some(entry) = lock(&KERNELS).get(kernel) {
        if let Some(constant_check) = &entry.constant_check {
            // SAFETY: `queue` is valid.
            if let Err(error @ Error::Launch { .. }) = unsafe { constant_check.check_limits(queue) }
            {
                return report_error(error);
            }
            kernel_name = Some(constant_check.get_kernel_name().to_owned());
        }
        let handles = entry.handles.values();
        objects.extend(handles.filter_map(|&handle| get_layer().objects.get(handle as cl_mem)));
    }
    let can_check = !objects.is_empty() && !user_events::has_incomplete_events();
    let Some(kernel_name) = kernel_name.filter(|_| can_check) else {
        for object in &objects {
            object.buffer.record_unchecked_launch();
        }
        return enqueue(event_out);
    };

    let mut event = ptr::null_mut();
    let mut status = enqueue(&mut event);
    if status != CL_SUCCESS {
        return status;
    }
    // SAFETY: `event` is valid, and its reference is either released or returned through
    // `event_out`, which is null or writable.
    unsafe {
        call_next!(clWaitForEvents(1, &event));
        for error in objects
            .iter()
            .filter_map(|object| object.buffer.check_red_zones(&kernel_name).err())
        {
            status = report_error(error);
        }
        match event_out.as_mut().filter(|_| status == CL_SUCCESS) {
            Some(event_out) => *event_out = event,
            None => _ = call_next!(clReleaseEvent(event)),
        }
    }
    status
}
