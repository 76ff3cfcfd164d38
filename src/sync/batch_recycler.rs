//! Makes a driver with [`DriverWorkarounds::RETAINS_BATCH_MEMORY`] release host pages before they
//! are unmapped, by running dummy batches on the queues that have used them.
//!
//! After a command has failed, rusticl runs no other on that queue. The pages that the queue has
//! used then stay imported, and must never be unmapped.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use opencl_sys::cl_context;
use rustc_hash::FxHashMap;

use super::{Allocation, Command, Fence, Timeline};
use crate::device::{DriverWorkarounds, ScratchBuffer};
use crate::error::Result;
use crate::wait::lock;

pub(crate) struct BatchRecycler {
    /// `None` if the driver does not need the workaround.
    scratch: Option<ScratchBuffer>,
    /// The timelines that each live import has been used on, by its address.
    import_uses: Mutex<FxHashMap<usize, Vec<Arc<Timeline>>>>,
}

impl BatchRecycler {
    /// # Safety
    /// `context` is valid.
    pub(super) unsafe fn new(context: cl_context, workarounds: DriverWorkarounds) -> Result<Self> {
        Ok(Self {
            // SAFETY: `context` is valid.
            scratch: unsafe { ScratchBuffer::create(context, workarounds) }?,
            import_uses: Mutex::default(),
        })
    }

    #[inline(never)]
    pub(crate) fn record_import_use(&self, import: &Allocation, timeline: &Arc<Timeline>) {
        if self.scratch.is_some() {
            // Creating a queue can wait for a running kernel, which the import's drop must not do.
            // After a failure, the drop tries again.
            let _ = timeline.get_or_create_marker_queue();
            let mut import_uses = lock(&self.import_uses);
            let timelines = import_uses
                .entry(import.get_allocated_range().address)
                .or_default();
            if !timelines
                .iter()
                .any(|recorded| Arc::ptr_eq(recorded, timeline))
            {
                timelines.push(Arc::clone(timeline));
            }
        }
    }

    /// Returns the commands that must succeed before a dropped `import` is unmapped.
    pub(crate) fn recycle_after_import(&self, import: &Allocation) -> Vec<Result<Arc<Fence>>> {
        let timelines = lock(&self.import_uses).remove(&import.get_allocated_range().address);
        self.recycle(&timelines.unwrap_or_default())
    }

    /// Enqueues dummy batches on those of `timelines` that need them, and returns the last fence
    /// of each.
    pub(super) fn recycle(&self, timelines: &[Arc<Timeline>]) -> Vec<Result<Arc<Fence>>> {
        let recycle_timeline = |timeline: &Arc<Timeline>| {
            let scratch = self.scratch.as_ref().filter(|_| !timeline.is_map_queue)?;
            let enqueue = || {
                timeline.enqueue(Command::default(), |queue, _| {
                    if !timeline.is_idle() {
                        timeline.enqueue_host_barrier()?;
                    }
                    scratch.run_batches(queue)
                })
            };
            // A failure is retried here, since it would leak the pages.
            let result = enqueue().or_else(|_| enqueue());
            match &result {
                Ok(fence) => timeline.recycled_index.store(fence.index, Relaxed),
                Err(error) => {
                    log::warn!("failed to recycle a queue's batches: {error}");
                    timeline.has_failed.store(true, Relaxed);
                }
            }
            Some(result)
        };
        timelines.iter().filter_map(recycle_timeline).collect()
    }
}
