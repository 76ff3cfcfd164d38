//! Tracks the application's incomplete user events. While there is one, waiting for a kernel
//! could deadlock, and on some drivers so could a flush.

use std::sync::Mutex;

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use crate::abi::{catch_panic_object, catch_panic_status, install_hook};
use crate::handle_table::HandleTable;
use crate::lock;

/// An event is also removed at its last release, since its status cannot be set after that.
static INCOMPLETE_EVENTS: Mutex<HandleTable<()>> = Mutex::new(HandleTable::new());

pub(crate) fn install_hooks(table: &mut cl_icd_dispatch) {
    install_hook(&mut table.clCreateUserEvent, create_user_event);
    install_hook(&mut table.clSetUserEventStatus, set_user_event_status);
    install_hook(&mut table.clRetainEvent, retain_event);
    install_hook(&mut table.clReleaseEvent, release_event);
}

pub(crate) fn has_incomplete_events() -> bool {
    !lock(&INCOMPLETE_EVENTS).is_empty()
}

unsafe extern "system" fn create_user_event(context: cl_context, status: *mut cl_int) -> cl_event {
    // SAFETY: the application's arguments are valid for `clCreateUserEvent`.
    let event = unsafe {
        catch_panic_object(status, |status| {
            call_next!(clCreateUserEvent(context, status))
        })
    };
    if !event.is_null() {
        lock(&INCOMPLETE_EVENTS).insert(event, ());
    }
    event
}

unsafe extern "system" fn set_user_event_status(
    event: cl_event,
    execution_status: cl_int,
) -> cl_int {
    // SAFETY: the application's arguments are valid for `clSetUserEventStatus`.
    let status =
        catch_panic_status(|| unsafe { call_next!(clSetUserEventStatus(event, execution_status)) });
    if status == CL_SUCCESS {
        lock(&INCOMPLETE_EVENTS).remove(event);
    }
    status
}

unsafe extern "system" fn retain_event(event: cl_event) -> cl_int {
    lock(&INCOMPLETE_EVENTS).add_reference(event);
    // SAFETY: the application passes a valid `event`.
    catch_panic_status(|| unsafe { call_next!(clRetainEvent(event)) })
}

unsafe extern "system" fn release_event(event: cl_event) -> cl_int {
    lock(&INCOMPLETE_EVENTS).release_reference(event);
    // SAFETY: the application passes a valid `event`, and owns the reference.
    catch_panic_status(|| unsafe { call_next!(clReleaseEvent(event)) })
}
