//! Tracks the application's queues, to defer a buffer's free until their commands are complete.
//!
//! The destructor callback is not sufficient: rusticl calls it when the buffer's kernel is submitted.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex, Weak};

use clarena::internals::{DriverWorkarounds, PooledBuffer, query_workarounds};
use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use crate::abi::{catch_panic_object, catch_panic_status, install_hook};
use crate::handle_table::HandleTable;
use crate::{get_layer, lock, user_events};

/// The buffers that are freed when a marker completes.
type DeferredFrees = Mutex<Vec<Arc<PooledBuffer>>>;

struct Queues {
    /// The context of each queue that the application references.
    live: HandleTable<usize>,
    /// For each released queue, which may have commands in flight: its context, and the frees that
    /// wait for its last marker.
    released: Vec<(usize, Weak<DeferredFrees>)>,
}

static QUEUES: Mutex<Queues> = Mutex::new(Queues {
    live: HandleTable::new(),
    released: Vec::new(),
});

pub(crate) fn install_hooks(table: &mut cl_icd_dispatch) {
    install_hook(&mut table.clCreateCommandQueue, create_queue);
    install_hook(
        &mut table.clCreateCommandQueueWithProperties,
        create_queue_with_properties,
    );
    install_hook(&mut table.clRetainCommandQueue, retain_queue);
    install_hook(&mut table.clReleaseCommandQueue, release_queue);
}

/// Keeps `buffer` until the commands now in the queues of `context` are complete. Does not block.
pub(crate) fn defer_free(context: usize, buffer: Arc<PooledBuffer>) {
    // A marker would wait for the user event, whether or not its queue has used the buffer.
    if user_events::has_incomplete_events() && buffer.try_release_to_driver() {
        return;
    }
    let queues = lock(&QUEUES);
    let released_queue_frees: Vec<_> = (queues.released.iter())
        .filter(|(queue_context, _)| *queue_context == context)
        .filter_map(|(_, frees)| frees.upgrade())
        .collect();
    let live_queues: Vec<_> = (queues.live.iter())
        .filter(|&(_, &queue_context)| queue_context == context)
        .map(|(queue, _)| queue)
        .collect();
    // SAFETY: a queue is valid while it is in the locked table, and is retained before the unlock.
    unsafe {
        for &queue in &live_queues {
            call_next!(clRetainCommandQueue(queue));
        }
        drop(queues);
        for queue in live_queues {
            free_after_marker(queue, Arc::new(Mutex::new(vec![Arc::clone(&buffer)])));
            call_next!(clReleaseCommandQueue(queue));
        }
    }
    for frees in &released_queue_frees {
        lock(frees).push(Arc::clone(&buffer));
    }
}

/// Enqueues a marker that drops `frees` on completion. If the driver fails, `frees` is leaked.
///
/// # Safety
/// `queue` is valid.
unsafe fn free_after_marker(queue: cl_command_queue, frees: Arc<DeferredFrees>) {
    extern "C" fn handle_completion(marker: cl_event, _: cl_int, frees: *mut c_void) {
        // SAFETY: this callback owns one reference to `marker` and the `Arc` from `into_raw`, and the
        // driver calls it once.
        catch_panic_status(|| unsafe {
            drop(Arc::from_raw(frees.cast::<DeferredFrees>()));
            call_next!(clReleaseEvent(marker))
        });
    }
    let (mut marker, frees) = (ptr::null_mut(), Arc::into_raw(frees).cast_mut().cast());
    // SAFETY: `queue` is valid, and `marker` is used only if the enqueue succeeds.
    unsafe {
        if call_next!(clEnqueueMarkerWithWaitList(
            queue,
            0,
            ptr::null(),
            &mut marker
        )) != CL_SUCCESS
            || call_next!(clSetEventCallback(
                marker,
                CL_COMPLETE,
                Some(handle_completion),
                frees
            )) != CL_SUCCESS
        {
            return log::warn!(
                "leaking a released buffer: clEnqueueMarkerWithWaitList or clSetEventCallback failed"
            );
        }
        // Some drivers execute the queue during a flush, which would block on an incomplete user event.
        if !user_events::has_incomplete_events() {
            call_next!(clFlush(queue));
        }
    }
}

/// # Safety
/// `queue` is null or new, and on `device`.
pub(crate) unsafe fn record_queue(
    queue: cl_command_queue,
    context: cl_context,
    device: cl_device_id,
) -> cl_command_queue {
    if queue.is_null() || get_layer().pool.is_forked_child() {
        return queue;
    }
    // SAFETY: `queue` is valid, and the type is that of the property.
    let properties: cl_command_queue_properties =
        unsafe { query_info!(clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES)) };
    // A driver that crashes on markers needs none: it keeps buffers until their commands complete.
    let crashes_on_markers =
        |flags: DriverWorkarounds| flags.contains(DriverWorkarounds::CRASHES_ON_MARKERS);
    let has_marker_crash = properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0
        // SAFETY: the queue keeps `device` valid.
        && unsafe { query_workarounds(device) }.is_some_and(crashes_on_markers);
    if !has_marker_crash && properties & CL_QUEUE_ON_DEVICE == 0 {
        lock(&QUEUES).live.insert(queue, context as usize);
    }
    queue
}

unsafe extern "system" fn create_queue(
    context: cl_context,
    device: cl_device_id,
    properties: cl_command_queue_properties,
    status: *mut cl_int,
) -> cl_command_queue {
    // SAFETY: the application's arguments are valid for `clCreateCommandQueue`.
    unsafe {
        catch_panic_object(status, |status| {
            let queue = call_next!(clCreateCommandQueue(context, device, properties, status));
            record_queue(queue, context, device)
        })
    }
}

unsafe extern "system" fn create_queue_with_properties(
    context: cl_context,
    device: cl_device_id,
    properties: *const cl_queue_properties,
    status: *mut cl_int,
) -> cl_command_queue {
    // SAFETY: the application's arguments are valid for `clCreateCommandQueueWithProperties`.
    unsafe {
        catch_panic_object(status, |status| {
            let queue = call_next!(clCreateCommandQueueWithProperties(
                context, device, properties, status
            ));
            record_queue(queue, context, device)
        })
    }
}

unsafe extern "system" fn retain_queue(queue: cl_command_queue) -> cl_int {
    if !get_layer().pool.is_forked_child() {
        lock(&QUEUES).live.add_reference(queue);
    }
    // SAFETY: the application passes a valid `queue`.
    catch_panic_status(|| unsafe { call_next!(clRetainCommandQueue(queue)) })
}

unsafe extern "system" fn release_queue(queue: cl_command_queue) -> cl_int {
    // SAFETY: the application's reference keeps `queue` valid until the last call.
    catch_panic_status(|| unsafe {
        if !get_layer().pool.is_forked_child()
            && let Some(frees) = release_reference(queue)
        {
            free_after_marker(queue, frees);
        }
        call_next!(clReleaseCommandQueue(queue))
    })
}

/// At the application's last reference, returns the list for the queue's last marker. Returns
/// `None` if no pooled buffer is live, since no later free can depend on this queue.
fn release_reference(queue: cl_command_queue) -> Option<Arc<DeferredFrees>> {
    let queues = &mut *lock(&QUEUES);
    let context = queues.live.release_reference(queue)?;
    queues
        .released
        .retain(|(_, frees)| frees.strong_count() > 0);
    (!get_layer().objects.is_empty()).then(|| {
        let frees = Arc::default();
        queues.released.push((context, Arc::downgrade(&frees)));
        frees
    })
}
