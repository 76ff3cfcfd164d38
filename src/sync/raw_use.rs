//! Orders the reuse of a raw buffer after its commands, which the library does not track.
//!
//! A release only records the main queue's position, since a marker costs as much as a launch. Any
//! later command of the library's serves as the fence for that position. Each other queue gets a
//! marker.

use std::sync::Arc;
use std::time::Instant;

use super::{Access, Allocation, AllocationState, DeviceContext, ExternalUse, Timeline};
use crate::error::Result;

/// Determines when the memory of a dropped [`RawBuffer`](crate::RawBuffer) may be reused.
///
/// The drop itself never blocks. Pass the policy to [`Arena::alloc_raw`](crate::Arena::alloc_raw).
///
/// ```
/// use clarena::{Arena, ReleasePolicy};
///
/// let arena = Arena::new(1 << 20)?;
/// // Another library may call `clRetainMemObject` on this buffer's handle.
/// let buffer = arena.alloc_raw(4096, ReleasePolicy::AfterReferences)?;
/// drop(buffer);
/// # Ok::<(), clarena::Error>(())
/// ```
#[doc(alias = "clReleaseMemObject")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReleasePolicy {
    /// Reuse is ordered after the commands that were enqueued before the drop, on the arena's queue
    /// and on the [recorded queues](crate::RawBuffer::record_queue).
    #[default]
    AfterQueues,
    /// Reuse also waits until every mapping is unmapped. Use this policy if a mapped pointer may
    /// outlive the buffer. On a driver that does not count mappings, such as rusticl, it behaves as
    /// [`AfterReferences`](Self::AfterReferences).
    AfterUnmap,
    /// Reuse waits for the queues, and until `CL_MEM_REFERENCE_COUNT` shows no other reference. Use
    /// this policy if other code may retain the handle. Many drivers count pending commands as
    /// references, so a busy buffer is not reused. Intel's GPU driver does not count sub-buffers
    /// and images.
    AfterReferences,
    /// Reuse waits until the driver has destroyed the `cl_mem`. Use this policy if the handle is
    /// used on unknown queues. Each allocation then creates a new `cl_mem`. A retained buffer is
    /// indistinguishable from a busy one, so a request that needs its memory waits up to the
    /// [wait limit](crate::Builder::wait_limit).
    AfterDestruction,
}

#[derive(Default)]
pub(crate) struct RawUse {
    pub(crate) policy: ReleasePolicy,
    pub(crate) has_derived_objects: bool,
    /// The recorded queues. They are kept until no more commands can be enqueued on the buffer.
    queues: Vec<Arc<Timeline>>,
    /// Whether other code had the buffer at its release, and so may enqueue more commands.
    pub(crate) was_retained: bool,
    /// The main queue's position at the last release, if that queue is in-order.
    position: Option<u64>,
    /// The time at which a fence after `position` was added to the hazard tracker.
    pub(crate) fence_time: Option<Instant>,
    /// The time at which the buffer was first seen with other references, but no commands.
    pub(crate) idle_time: Option<Instant>,
}

impl RawUse {
    pub(crate) fn begin_use(&mut self, policy: ReleasePolicy) {
        (self.policy, self.has_derived_objects) = (policy, false);
    }

    pub(crate) fn is_cacheable(&self) -> bool {
        self.policy != ReleasePolicy::AfterDestruction && !self.has_derived_objects
    }
}

impl Allocation {
    /// Orders `timeline` after the previous owner's commands, and makes the release wait for
    /// `timeline`.
    pub(crate) fn record_queue(
        &self,
        context: &DeviceContext,
        timeline: &Arc<Timeline>,
    ) -> Result<()> {
        let mut state = self.lock();
        let is_recorded = state
            .get_raw_use()
            .queues
            .iter()
            .any(|recorded| Arc::ptr_eq(recorded, timeline));
        if is_recorded || timeline.is_ordered_after(&context.main_queue) {
            return Ok(());
        }
        let position = state.get_raw_use().position;
        drop(state);
        if let Some(position) = position {
            let fence = context.main_queue.get_fence_after(position)?;
            timeline.order_after(fence.into_iter().collect())?;
        }
        self.lock().get_raw_use().queues.push(Arc::clone(timeline));
        Ok(())
    }
}

impl AllocationState {
    pub(crate) fn get_raw_use(&mut self) -> &mut RawUse {
        self.raw.get_or_insert_default()
    }

    /// Records the current end of each queue that uses a raw buffer. If the buffer `is_retained`,
    /// call this again once its other references are released.
    pub(crate) fn record_raw_release(&mut self, main_queue: &Timeline, is_retained: bool) {
        let (raw, hazards) = (self.raw.get_or_insert_default(), &mut self.mapping.hazards);
        let has_position =
            main_queue.queue.is_in_order() && raw.policy != ReleasePolicy::AfterDestruction;
        raw.position = has_position.then(|| main_queue.get_position());
        (raw.was_retained, raw.fence_time, raw.idle_time) = (is_retained, None, None);
        // A failure stays in the tracker, as does a loan whose marker cannot be enqueued.
        let _ = hazards.prune_completed();
        for timeline in &raw.queues {
            hazards.record_loan(ExternalUse::for_raw_buffer(timeline), hazards.version);
        }
        let _ = hazards.end_conflicting_loans(Access::WRITE_ALL);
        if !is_retained {
            raw.queues.clear();
        }
    }

    /// Makes the hazard tracker cover the main queue's commands on a released raw buffer.
    pub(crate) fn track_raw_release(&mut self, main_queue: &Arc<Timeline>) -> Result<()> {
        if let RawUse {
            position: Some(position),
            fence_time: None,
            ..
        } = *self.get_raw_use()
        {
            if let Some(fence) = main_queue.get_fence_after(position)? {
                self.mapping.inherit_fence(fence);
            }
            self.get_raw_use().fence_time = Some(Instant::now());
        }
        Ok(())
    }
}
