//! The target of the dummy batches that work around [`DriverWorkarounds::RETAINS_BATCH_MEMORY`].
//!
//! Each zink queue cycles through a few batch states. A batch state frees the memory of its last
//! commands only when a later flush finds it complete, and reuses it. Until then, Vulkan requires
//! imported pages to stay mapped.

use opencl_sys::cl_context;

use super::DriverWorkarounds;
use crate::error::Result;
use crate::opencl::{Event, MemObject, Queue};

/// Twice the number of batch states that a queue starts with.
const BATCH_COUNT: usize = 8;
const PATTERN: [u8; 4] = [0; 4];

pub(crate) struct ScratchBuffer(MemObject);

impl ScratchBuffer {
    /// Returns `None` unless the driver needs the workaround.
    ///
    /// # Safety
    /// `context` is valid.
    pub(crate) unsafe fn create(
        context: cl_context,
        workarounds: DriverWorkarounds,
    ) -> Result<Option<Self>> {
        // SAFETY: `context` is valid, and the pointer to the initial contents is null.
        let allocate = || unsafe {
            MemObject::allocate_driver_memory(context, PATTERN.len(), std::ptr::null())
        };
        let is_needed = workarounds.contains(DriverWorkarounds::RETAINS_BATCH_MEMORY);
        Ok(is_needed.then(allocate).transpose()?.map(Self))
    }

    /// Flushes a fill for each batch state of `queue`, and returns the event of the last fill.
    /// This recycles only the batches that are complete when the fills start.
    pub(crate) fn run_batches(&self, queue: &Queue) -> Result<Event> {
        let run_batch = || {
            // SAFETY: the handle is live, and nothing reads its bytes.
            let event =
                unsafe { queue.enqueue_fill(self.0.as_raw(), &PATTERN, 0..PATTERN.len(), &[]) }?;
            queue.flush().map(|()| event)
        };
        (1..BATCH_COUNT).try_for_each(|_| run_batch().map(drop))?;
        run_batch()
    }
}
