//! Events: their status, waits and profiling times.

use opencl_sys::*;

use crate::error::Result;

owned_handle!(
    /// One reference to a `cl_event`.
    Event,
    clReleaseEvent
);

impl Event {
    /// # Safety
    /// The caller owns a reference to `raw`, and transfers it to the new value.
    pub(super) unsafe fn from_raw(raw: cl_event) -> Self {
        Self(raw)
    }

    /// # Safety
    /// `raw` is valid.
    pub(crate) unsafe fn retain(raw: cl_event) -> Result<Self> {
        // SAFETY: `raw` is valid, and the new value owns the new reference.
        unsafe { call!(clRetainEvent(raw)).map(|()| Self(raw)) }
    }

    /// Flushes the event's queue, and blocks until its command completes or fails.
    pub(crate) fn wait(&self) -> Result<()> {
        // SAFETY: `self` owns a reference to the event.
        unsafe { call!(clWaitForEvents(1, &self.0)) }
    }

    /// Waits for several events of one context in one call. Fails if any of their commands has
    /// failed.
    pub(crate) fn wait_all<'a>(events: impl Iterator<Item = &'a Self>) -> Result<()> {
        let events: smallvec::SmallVec<_, 256> = events.map(Self::as_raw).collect();
        // SAFETY: each event is borrowed, and so valid.
        unsafe { call!(clWaitForEvents(events.len() as cl_uint, events.as_ptr())) }
    }

    /// Returns the timestamp `property`, in nanoseconds of the device's clock.
    pub(crate) fn query_profiling_time(&self, property: cl_profiling_info) -> Result<u64> {
        // SAFETY: `self` owns a reference to the event.
        unsafe { query!(clGetEventProfilingInfo(self.0, property)) }
    }
}

/// # Safety
/// `event` is valid.
pub(crate) unsafe fn query_event_status(event: cl_event) -> Result<cl_int> {
    // SAFETY: `event` is valid.
    unsafe { query!(clGetEventInfo(event, CL_EVENT_COMMAND_EXECUTION_STATUS)) }
}

/// # Safety
/// `event` is valid.
pub(crate) unsafe fn query_event_context(event: cl_event) -> Result<cl_context> {
    // SAFETY: `event` is valid.
    unsafe { query!(clGetEventInfo(event, CL_EVENT_CONTEXT)) }.map(|id: usize| id as _)
}

/// Returns whether `code` is one that drivers return from any call after a device reset or fault.
pub(crate) fn is_device_failure(code: cl_int) -> bool {
    /// NVIDIA's code for an illegal address.
    const ILLEGAL_ACCESS: cl_int = -9999;
    matches!(
        code,
        CL_OUT_OF_RESOURCES
            | CL_MEM_OBJECT_ALLOCATION_FAILURE
            | CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST
            | CL_INVALID_COMMAND_QUEUE
            | ILLEGAL_ACCESS
    )
}
