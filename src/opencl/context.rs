//! Creates and retains the contexts and queues that the public API exposes as opencl3 types.

use opencl_sys::*;
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;

use crate::error::Result;

/// # Safety
/// `raw` is valid.
pub(crate) unsafe fn retain_context(raw: cl_context) -> Result<Context> {
    // SAFETY: `raw` is valid, and the new value owns the new reference.
    unsafe {
        let ids = query_context_devices(raw)?;
        let devices: Vec<_> = ids.into_iter().map(|id| id as _).collect();
        call!(clRetainContext(raw)).map(|()| Context::new(raw, &devices))
    }
}

/// Creates an in-order queue. opencl3's constructor leaks the queue if a query fails.
///
/// # Safety
/// `device` belongs to `context`.
pub(crate) unsafe fn create_queue(context: &Context, device: cl_device_id) -> Result<CommandQueue> {
    // SAFETY: the context is borrowed, and keeps `device` valid.
    unsafe {
        let dimensions = query!(clGetDeviceInfo(device, CL_DEVICE_MAX_WORK_ITEM_DIMENSIONS))?;
        let raw = create!(clCreateCommandQueue(context.get(), device, 0))?;
        Ok(CommandQueue::new(raw, dimensions))
    }
}

/// # Safety
/// `raw` is valid.
pub(crate) unsafe fn retain_queue(raw: cl_command_queue) -> Result<CommandQueue> {
    // SAFETY: `raw` is valid, and the new value owns the new reference.
    unsafe {
        let device = query_queue_device(raw)?;
        let dimensions = query!(clGetDeviceInfo(device, CL_DEVICE_MAX_WORK_ITEM_DIMENSIONS))?;
        call!(clRetainCommandQueue(raw)).map(|()| CommandQueue::new(raw, dimensions))
    }
}

/// # Safety
/// `context` is valid.
pub(crate) unsafe fn query_context_devices(context: cl_context) -> Result<Vec<usize>> {
    // SAFETY: `context` is valid.
    unsafe { query!(clGetContextInfo(context, CL_CONTEXT_DEVICES)) }
}

/// # Safety
/// `queue` is valid.
pub(crate) unsafe fn query_queue_context(queue: cl_command_queue) -> Result<cl_context> {
    // SAFETY: `queue` is valid.
    unsafe { query!(clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT)) }.map(|id: usize| id as _)
}

/// # Safety
/// `queue` is valid.
pub(crate) unsafe fn query_queue_device(queue: cl_command_queue) -> Result<cl_device_id> {
    // SAFETY: `queue` is valid.
    unsafe { query!(clGetCommandQueueInfo(queue, CL_QUEUE_DEVICE)) }.map(|id: usize| id as _)
}
