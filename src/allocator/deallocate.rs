//! The free path. In a pooled segment the range is free immediately, unless one of the user's
//! queues still uses it. Every other free is deferred.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::deferred_frees::{Blocker, DeferredFree};
use super::state::{Disposition, Usage};
use super::{AllocationHandle, Allocator};
use crate::device::DriverWorkarounds;
use crate::sync::{Access, Accessor, Allocation, AllocationState, QueueIndices, WorkStatus};

impl Allocator {
    /// Frees `handle` without blocking. The caller must not use `handle` again.
    #[inline(always)]
    pub(crate) fn deallocate(self: &Arc<Self>, handle: &AllocationHandle) {
        let allocation = &handle.allocation;
        self.trace_free(allocation);
        if allocation.is_import() {
            return self.deallocate_import(handle);
        }
        let disposition = if allocation.is_raw() {
            self.deallocate_raw(handle)
        } else if allocation.is_used.load(Relaxed) {
            self.deallocate_used(handle)
        } else {
            let usage = Usage {
                is_host_buffer: false,
                is_mapped: false,
                status: WorkStatus::Ordered(QueueIndices::default()),
            };
            self.lock_state()
                .deallocate(handle, usage, QueueIndices::default())
        };
        // The worker continues the free, since releasing a segment makes some drivers wait for
        // kernels.
        if disposition == Disposition::Blocked {
            self.start_worker(false);
        }
    }

    fn deallocate_used(&self, handle: &AllocationHandle) -> Disposition {
        let (allocation, mut state) = (&handle.allocation, handle.allocation.lock());
        let is_host_buffer =
            state.flags.first_accessor.take() == Some(Accessor::Host) || state.mapping.is_mapped();
        state.flags.may_have_host_reader = false;
        if let Some(handles) = &mut state.handles {
            handles.release_excess_handles(allocation.is_zero_copy(&self.context.rules));
        }
        if state.mapping.was_mapped
            && (self.context.main_queue).needs_workaround(DriverWorkarounds::SCANS_MAPPED_OBJECTS)
        {
            let retired_index = self.context.main_queue.get_retired_index();
            let evicted = (self.lock_state().sub_buffers).record_mapped(allocation, retired_index);
            drop(evicted);
        }
        self.recycle_allocation(allocation, &mut state, |usage, retired| {
            self.lock_state().deallocate(
                handle,
                Usage {
                    is_host_buffer,
                    ..usage
                },
                retired,
            )
        })
    }

    #[cold]
    fn deallocate_import(self: &Arc<Self>, handle: &AllocationHandle) {
        let mut state = handle.allocation.lock();
        let _ = (state.mapping.hazards).end_conflicting_loans(Access::WRITE_ALL);
        let fences = (self.context.batch_recycler).recycle_after_import(&handle.allocation);
        let has_recycling_failed = fences.iter().any(Result::is_err);
        (fences.into_iter().flatten()).for_each(|fence| state.mapping.inherit_fence(fence));
        drop(state);
        if has_recycling_failed {
            self.leak_owner_if_imported(&handle.allocation);
        }
        let entry = DeferredFree::new(handle.get_suballocation(), Some(&handle.allocation));
        self.lock_state().defer_free(entry, Blocker::Device, true);
        self.start_worker(true);
    }

    /// Calls `decide`, and calls it again after an unmap if it returns `NeedsUnmap`. `state` stays
    /// locked throughout, so that a thread that destroys the segment finds the commands either in
    /// `state` or in `FreeRangeFences`.
    #[inline(always)]
    pub(super) fn recycle_allocation(
        &self,
        allocation: &Allocation,
        state: &mut AllocationState,
        mut decide: impl FnMut(Usage, QueueIndices) -> Disposition,
    ) -> Disposition {
        // If a loan's marker cannot be enqueued, the status stays `Unordered`.
        let _ = state
            .mapping
            .hazards
            .end_conflicting_loans(Access::WRITE_ALL);
        let mut status = state.mapping.hazards.get_status(&self.context);
        loop {
            let is_mapped = state.mapping.is_mapped();
            let usage = Usage {
                is_host_buffer: false,
                is_mapped,
                status,
            };
            match decide(usage, self.context.get_retired_indices()) {
                Disposition::NeedsUnmap => {
                    let unmapped = state.unmap(&self.context);
                    status = unmapped.map_or(WorkStatus::Unordered, |()| {
                        state.mapping.hazards.get_status(&self.context)
                    });
                }
                Disposition::Freed => {
                    state.reset(allocation);
                    return Disposition::Freed;
                }
                disposition => return disposition,
            }
        }
    }
}
