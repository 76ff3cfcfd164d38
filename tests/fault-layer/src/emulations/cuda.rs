//! PoCL's CUDA device without its queue threads: a long fill pattern aborts the process, and an
//! event stays submitted until it is waited for.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::slice;
use std::sync::Mutex;

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

/// Retained, so that no other event gets the same handle.
static AWAITED_EVENTS: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

pub(super) fn install_hooks(table: &mut cl_icd_dispatch) {
    table.clEnqueueFillBuffer = Some(enqueue_fill_buffer);
    table.clWaitForEvents = Some(wait_for_events);
    table.clGetEventInfo = Some(get_event_info);
}

unsafe extern "C" fn enqueue_fill_buffer(
    queue: cl_command_queue,
    mem: cl_mem,
    pattern: *const c_void,
    pattern_bytes: usize,
    offset: usize,
    bytes: usize,
    wait_count: cl_uint,
    wait_list: *const cl_event,
    event: *mut cl_event,
) -> cl_int {
    assert!(
        pattern_bytes <= 4,
        "pattern_bytes is {pattern_bytes}, but the emulated driver aborts above 4"
    );
    // SAFETY: the handles are live, `pattern` has `pattern_bytes` bytes, and `wait_list` has
    // `wait_count` events.
    unsafe {
        call_driver!(clEnqueueFillBuffer(
            queue,
            mem,
            pattern,
            pattern_bytes,
            offset,
            bytes,
            wait_count,
            wait_list,
            event
        ))
    }
}

unsafe extern "C" fn wait_for_events(count: cl_uint, events: *const cl_event) -> cl_int {
    // SAFETY: `events` has `count` valid events.
    unsafe {
        let status = call_driver!(clWaitForEvents(count, events));
        for &event in slice::from_raw_parts(events, count as usize) {
            if AWAITED_EVENTS.lock().unwrap().insert(event as usize) {
                call_driver!(clRetainEvent(event));
            }
        }
        status
    }
}

unsafe extern "C" fn get_event_info(
    event: cl_event,
    property: cl_event_info,
    size: usize,
    value: *mut c_void,
    size_out: *mut usize,
) -> cl_int {
    let is_awaited = AWAITED_EVENTS.lock().unwrap().contains(&(event as usize));
    // SAFETY: `event` is live, and for a status query a non-null `value` points to a `cl_int`.
    unsafe {
        let status = call_driver!(clGetEventInfo(event, property, size, value, size_out));
        if property == CL_EVENT_COMMAND_EXECUTION_STATUS && !is_awaited && !value.is_null() {
            *value.cast() = CL_SUBMITTED;
        }
        status
    }
}
