//! Hooks that make a CPU driver start and complete commands as a [`Schedule`] says.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::{mem, slice};

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use super::scheduler::{Event, Events, Schedule, lock_scheduler};

static SCHEDULE: OnceLock<Schedule> = OnceLock::new();

fn get_schedule() -> Schedule {
    *SCHEDULE.wait()
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum CommandKind {
    /// A kernel, a fill or a copy.
    Engine,
    /// A map, an unmap or a transfer, which a zero-copy driver does on the host.
    Host { is_blocking: bool },
    /// A marker or a barrier.
    Synchronisation,
}

/// Hooks functions whose arguments are the queue, those named, the wait list, the event and those
/// after the semicolon. Argument types are inferred from the table's entries.
macro_rules! hook_commands {
    ($table:ident: $($name:ident($($head:ident)*; $($tail:ident)*) $kind:expr;)*) => {$({
        #[allow(non_camel_case_types, reason = "each argument names its own type")]
        unsafe extern "C" fn hook<$($head: Copy,)* $($tail: Copy,)* Output>(
            queue: cl_command_queue,
            $($head: $head,)*
            count: cl_uint,
            wait_list: *const cl_event,
            event: *mut cl_event,
            $($tail: $tail,)*
        ) -> Output {
            // SAFETY: the hook has the type of the entry that it replaces, `queue` is live,
            // `wait_list` has `count` valid events, and `event` is null or writable.
            unsafe {
                let next: extern "C" fn(cl_command_queue, $($head,)* cl_uint, *const cl_event, *mut cl_event, $($tail),*) -> Output =
                    mem::transmute(super::get_driver_table().$name);
                let dependencies = retain_events(count, wait_list);
                enqueue_command(queue, $kind, dependencies, event, |count, wait_list, event| {
                    next(queue, $($head,)* count, wait_list, event, $($tail),*)
                })
            }
        }
        $table.$name = Some(hook);
    })*};
}

/// # Safety
/// `blocking` is a `cl_bool`.
unsafe fn classify_transfer<T>(blocking: T) -> CommandKind {
    // SAFETY: `T` is `cl_bool`.
    let is_blocking = unsafe { mem::transmute_copy::<T, cl_bool>(&blocking) } != CL_FALSE;
    CommandKind::Host { is_blocking }
}

pub(super) fn install_hooks(table: &mut cl_icd_dispatch, schedule: Schedule) {
    use CommandKind::*;
    SCHEDULE.get_or_init(|| schedule);
    hook_commands! { table:
        clEnqueueNDRangeKernel(a b c d e;) Engine;
        clEnqueueFillBuffer(a b c d e;) Engine;
        clEnqueueCopyBuffer(a b c d e;) Engine;
        clEnqueueReadBuffer(a blocking c d e;) classify_transfer(blocking);
        clEnqueueWriteBuffer(a blocking c d e;) classify_transfer(blocking);
        clEnqueueMapBuffer(a blocking c d e; status) classify_transfer(blocking);
        clEnqueueMapImage(a blocking c d e f g; status) classify_transfer(blocking);
        clEnqueueUnmapMemObject(a b;) Host { is_blocking: false };
        clEnqueueMarkerWithWaitList(;) Synchronisation;
        clEnqueueBarrierWithWaitList(;) Synchronisation;
    }
    table.clFlush = Some(flush_queue);
    table.clFinish = Some(finish_queue);
    table.clReleaseCommandQueue = Some(release_queue);
    table.clWaitForEvents = Some(wait_for_events);
    table.clGetEventInfo = Some(get_event_info);
}

/// # Safety
/// `events` has `count` valid events.
unsafe fn retain_events(count: cl_uint, events: *const cl_event) -> Events {
    if events.is_null() {
        return Vec::new();
    }
    // SAFETY: the list has `count` valid events.
    unsafe {
        slice::from_raw_parts(events, count as usize)
            .iter()
            .map(|&raw| Event::retain(raw))
            .collect()
    }
}

/// # Safety
/// `queue` is valid, and `T` is the type of `property`.
unsafe fn query_queue<T: Default>(queue: cl_command_queue, property: cl_command_queue_info) -> T {
    let mut value = T::default();
    let (size, address) = (size_of::<T>(), (&raw mut value).cast());
    // SAFETY: `queue` is valid, and `address` has `size` bytes.
    unsafe {
        call_driver!(clGetCommandQueueInfo(
            queue,
            property,
            size,
            address,
            null_mut()
        ))
    };
    value
}

/// Runs `call` with the wait list that the schedule requires.
///
/// # Safety
/// `queue` is valid, and `event_out` is null or writable.
unsafe fn enqueue_command<Output>(
    queue: cl_command_queue,
    kind: CommandKind,
    mut dependencies: Events,
    event_out: *mut cl_event,
    call: impl FnOnce(cl_uint, *const cl_event, *mut cl_event) -> Output,
) -> Output {
    let (schedule, queue_key) = (get_schedule(), queue as usize);
    // SAFETY: `queue` is valid.
    let (context, properties): (usize, cl_command_queue_properties) = unsafe {
        (
            query_queue(queue, CL_QUEUE_CONTEXT),
            query_queue(queue, CL_QUEUE_PROPERTIES),
        )
    };
    let is_blocking = kind == CommandKind::Host { is_blocking: true };
    if is_blocking {
        start_batch(queue_key);
    }

    let mut scheduler = lock_scheduler();
    let blockers = scheduler.find_blockers(queue_key, &dependencies);
    let uses_engine =
        schedule == Schedule::SingleEngine && kind == CommandKind::Engine && blockers.is_empty();
    // Given a wait list, a marker or a barrier would no longer wait for all earlier commands.
    let accepts_wait_list = kind != CommandKind::Synchronisation || !dependencies.is_empty();
    if uses_engine {
        dependencies.extend(scheduler.get_engine_tail(context));
    } else if schedule == Schedule::DeferredStart && accepts_wait_list && !is_blocking {
        dependencies.push(scheduler.get_start_event(queue_key, context));
    }
    drop(scheduler);

    let wait_list: Vec<_> = dependencies.iter().map(|event| event.as_raw()).collect();
    let mut raw = null_mut();
    let result = call(
        wait_list.len() as cl_uint,
        wait_list.first().map_or(null(), |_| wait_list.as_ptr()),
        &mut raw,
    );
    if raw.is_null() {
        return result;
    }
    // SAFETY: `raw` is a new reference, which `event_out` owns if it is not null.
    let event = unsafe {
        match event_out.as_mut() {
            Some(event_out) => {
                *event_out = raw;
                Event::retain(raw)
            }
            None => Event::from_raw(raw),
        }
    };
    let mut scheduler = lock_scheduler();
    if uses_engine {
        scheduler.set_engine_tail(context, event.clone());
    }
    let starts_batch = schedule != Schedule::BatchedCompletion
        || !blockers.is_empty()
        || properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0;
    scheduler.record_command(queue_key, event, blockers, starts_batch);
    drop(scheduler);
    if is_blocking {
        start_batch(queue_key);
    }
    result
}

fn start_batch(queue: usize) {
    let start_event = lock_scheduler().flush_queue(queue);
    if let Some(event) = start_event {
        // SAFETY: this is a live user event, which only this call completes.
        unsafe { call_driver!(clSetUserEventStatus(event.as_raw(), CL_COMPLETE)) };
    }
}

unsafe extern "C" fn flush_queue(queue: cl_command_queue) -> cl_int {
    start_batch(queue as usize);
    // SAFETY: `queue` is live.
    unsafe { call_driver!(clFlush(queue)) }
}

unsafe extern "C" fn finish_queue(queue: cl_command_queue) -> cl_int {
    start_batch(queue as usize);
    // SAFETY: `queue` is live.
    let status = unsafe { call_driver!(clFinish(queue)) };
    start_batch(queue as usize);
    status
}

unsafe extern "C" fn release_queue(queue: cl_command_queue) -> cl_int {
    start_batch(queue as usize);
    // SAFETY: `queue` is live.
    unsafe { call_driver!(clReleaseCommandQueue(queue)) }
}

unsafe extern "C" fn wait_for_events(count: cl_uint, raw_events: *const cl_event) -> cl_int {
    // SAFETY: `raw_events` has `count` valid events.
    let events = unsafe { retain_events(count, raw_events) };
    for event in &events {
        start_batch(event.query_queue());
        let batch = lock_scheduler().list_batch(event);
        for member in batch {
            // SAFETY: the event is live.
            unsafe { call_driver!(clWaitForEvents(1, &member.as_raw())) };
        }
    }
    // SAFETY: `raw_events` has `count` valid events.
    let status = unsafe { call_driver!(clWaitForEvents(count, raw_events)) };
    events
        .iter()
        .for_each(|event| start_batch(event.query_queue()));
    status
}

unsafe extern "C" fn get_event_info(
    raw: cl_event,
    property: cl_event_info,
    size: usize,
    value: *mut c_void,
    size_out: *mut usize,
) -> cl_int {
    // SAFETY: `raw` is live. After a successful status query, a non-null `value` points to a
    // `cl_int`.
    unsafe {
        let status = call_driver!(clGetEventInfo(raw, property, size, value, size_out));
        if status != CL_SUCCESS || property != CL_EVENT_COMMAND_EXECUTION_STATUS || value.is_null()
        {
            return status;
        }
        let (event, value) = (Event::retain(raw), &mut *value.cast::<cl_int>());
        if get_schedule() == Schedule::BatchedCompletion {
            start_batch(event.query_queue());
        }
        let is_hidden = matches!(
            get_schedule(),
            Schedule::LazyCompletion | Schedule::BatchedCompletion
        ) && lock_scheduler().is_tracked(&event);
        if is_hidden && *value == CL_COMPLETE {
            *value = CL_RUNNING;
        }
        status
    }
}
