//! Orders a queue's commands on rusticl, which submits a batch without waiting for the previous one.

use super::Timeline;
use crate::device::DriverWorkarounds;
use crate::error::Result;
use crate::opencl::{Queue, query_queue_context};

impl Timeline {
    /// Keeps rusticl from starting later commands until the earlier ones are complete, whichever
    /// buffers they use. The caller does not wait.
    pub(crate) fn end_batch(&self) -> Result<()> {
        if !self.is_idle() && self.needs_workaround(DriverWorkarounds::OVERLAPS_BATCHES) {
            return self.enqueue_host_barrier();
        }
        self.flush()
    }

    /// Makes the driver's thread wait for the earlier commands, which it does only for an event of
    /// another queue.
    pub(super) fn enqueue_host_barrier(&self) -> Result<()> {
        let (queue, marker_queue) = (&self.queue, self.get_or_create_marker_queue()?);
        // SAFETY: each event outlives the call whose wait list it is in.
        unsafe {
            let source_marker = queue.enqueue_marker(&[])?;
            self.flush()?;
            let cross_queue_marker = marker_queue.enqueue_marker(&[source_marker.as_raw()])?;
            marker_queue.flush()?;
            queue
                .enqueue_barrier(&[cross_queue_marker.as_raw()])
                .map(drop)
        }
    }

    pub(super) fn get_or_create_marker_queue(&self) -> Result<&Queue> {
        if let Some(queue) = self.marker_queue.get() {
            return Ok(queue);
        }
        // SAFETY: the timeline's queue is retained, and keeps its context and its device valid.
        let queue = unsafe {
            let context = query_queue_context(self.queue.as_raw())?;
            Queue::create(context, self.queue.get_device(), 0)
        }?;
        Ok(self.marker_queue.get_or_init(|| queue))
    }
}
