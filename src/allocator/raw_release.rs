//! The parts of the free path that are specific to raw buffers.
//!
//! A deferred raw buffer waits in turn for other references (`find_retention_blocker`), for its
//! commands (`poll_raw_commands`), and for its destruction (`get_destruction_blocker`).

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::deferred_frees::{Blocker, DeferredFree};
use super::state::{Disposition, Usage};
use super::{AllocationHandle, Allocator, PollMode};
use crate::device::DriverWorkarounds;
use crate::sync::{Allocation, AllocationState, FenceList, ReleasePolicy, WorkStatus};
use crate::wait::{DRIVER_TIMEOUT, wait_until};

/// A marker is enqueued after the release of this many bytes, or of the capacity divided by
/// [`MAX_UNMARKED_DIVISOR`] if that is less. This bounds the memory that has to wait for commands
/// enqueued after its release.
const MAX_UNMARKED_BYTES: usize = 16 << 20;
const MAX_UNMARKED_DIVISOR: usize = 16;

/// How long an idle queue may take to complete a marker, or the driver to destroy an idle buffer.
const MARKER_LATENCY: Duration = Duration::from_millis(5);

/// How long a driver may keep the references of completed commands.
const REFERENCE_LATENCY: Duration = Duration::from_millis(100);

/// Returns the blocker of a released raw buffer that the driver has not destroyed yet. A slow
/// destruction may be waiting for commands or images that the arena does not track.
pub(super) fn get_destruction_blocker(entry: &DeferredFree, previous: Blocker) -> Blocker {
    let is_slow = entry
        .blocked_since
        .is_some_and(|since| since.elapsed() > MARKER_LATENCY);
    if is_slow || previous == Blocker::Device {
        Blocker::Device
    } else {
        Blocker::Driver
    }
}

impl Allocator {
    #[inline(never)]
    pub(super) fn deallocate_raw(&self, handle: &AllocationHandle) -> Disposition {
        let (allocation, mut state) = (&handle.allocation, handle.allocation.lock());
        let is_retained = self.is_retained(allocation, &mut state);
        state.record_raw_release(&self.context.main_queue, is_retained);
        let is_deferred = is_retained || !state.get_raw_use().is_cacheable();
        let disposition = self.recycle_allocation(allocation, &mut state, |usage, retired| {
            let status = if is_deferred {
                WorkStatus::Unordered
            } else {
                usage.status
            };
            self.lock_state()
                .deallocate(handle, Usage { status, ..usage }, retired)
        });
        drop(state);
        self.record_raw_release_bytes(allocation.get_allocated_range().bytes);
        disposition
    }

    /// Returns the blocker of a deferred raw buffer that other code still retains.
    pub(super) fn find_retention_blocker(
        &self,
        entry: &mut DeferredFree,
        allocation: &Allocation,
        state: &mut AllocationState,
        mode: PollMode,
    ) -> Option<Blocker> {
        let queue = &self.context.main_queue;
        entry.is_cacheable &= state.get_raw_use().is_cacheable() && mode != PollMode::Shutdown;
        if !state.get_raw_use().was_retained {
            return None;
        } else if mode == PollMode::Shutdown || !self.is_retained(allocation, state) {
            state.record_raw_release(queue, false);
            return None;
        }
        // A marker is expensive, so only a pass over all entries enqueues one.
        if mode != PollMode::All || state.track_raw_release(queue).is_err() || state.is_busy() {
            return Some(Blocker::Device);
        }
        // The buffer is idle, so a lasting reference is the user's, and no request may wait for it.
        let idle_duration = state
            .get_raw_use()
            .idle_time
            .get_or_insert_with(Instant::now)
            .elapsed();
        let is_quarantined = idle_duration > REFERENCE_LATENCY
            || self.uses_map_count(state) && self.is_retained(allocation, state);
        Some(if is_quarantined {
            Blocker::TimedOut
        } else {
            Blocker::Device
        })
    }

    /// Frees the quarantined memory that has become unblocked, before a request fails.
    pub(super) fn recheck_quarantined(&self) {
        let state = self.lock_state();
        let has_raw = state
            .deferred_frees
            .iter(Blocker::TimedOut)
            .any(|entry| entry.is_raw);
        let has_quarantined = state.deferred_frees.get_quarantined_bytes() > 0;
        drop(state);
        // The unmap that releases a reference may still be in the queue.
        if has_raw && let Ok(marker) = self.context.main_queue.enqueue_marker(FenceList::new()) {
            wait_until(DRIVER_TIMEOUT, || !matches!(marker.poll(), Ok(false)));
        }
        if has_quarantined {
            self.process_deferred_frees(PollMode::All);
        }
    }

    /// Returns the blocker of a raw buffer that is to be destroyed, if it may have commands in
    /// flight.
    pub(super) fn poll_raw_commands(&self, state: &mut AllocationState) -> Option<Blocker> {
        if state.track_raw_release(&self.context.main_queue).is_err() {
            return Some(Blocker::Driver);
        }
        // A new marker counts as `Driver`, so that a request waits for it before it evicts more.
        let is_new = state
            .get_raw_use()
            .fence_time
            .is_some_and(|time| time.elapsed() < MARKER_LATENCY);
        state.is_busy().then_some(if is_new {
            Blocker::Driver
        } else {
            Blocker::Device
        })
    }

    /// Evicts all cached allocations. Only a marker shows that a raw buffer is idle, so this waits
    /// up to `DRIVER_TIMEOUT` for raw buffers.
    pub(super) fn empty_cache(&self) {
        wait_until(DRIVER_TIMEOUT, || {
            self.lock_state().evict_cached(|_| true);
            self.process_deferred_frees(PollMode::All);
            let state = self.lock_state();
            let deferred = (state.deferred_frees.iter_pending(0))
                .filter_map(|entry| entry.allocation.as_ref());
            let cached = state.cache.iter().map(|entry| &entry.handle.allocation);
            !deferred.chain(cached).any(|allocation| allocation.is_raw())
        });
    }

    /// Returns whether other code may still hold the buffer, as far as its `ReleasePolicy` checks.
    fn is_retained(&self, allocation: &Allocation, state: &mut AllocationState) -> bool {
        let uses_map_count = self.uses_map_count(state);
        let (policy, has_derived_objects) = (
            state.get_raw_use().policy,
            state.get_raw_use().has_derived_objects,
        );
        let Ok((handle, _)) = state.get_handle_and_mapping() else {
            return false;
        };
        if uses_map_count {
            return !matches!(handle.query_map_count(), Ok(0));
        }
        let has_other_references = || {
            // A dedicated segment is the same `cl_mem`, and holds a second reference.
            let is_pooled = self
                .lock_state()
                .suballocator
                .is_pooled(allocation.get_allocated_range().address);
            let own_count = 1 + u32::from(!is_pooled);
            !handle
                .query_reference_count()
                .is_ok_and(|count| count <= own_count)
        };
        match policy {
            ReleasePolicy::AfterDestruction => false,
            ReleasePolicy::AfterQueues => has_derived_objects && has_other_references(),
            ReleasePolicy::AfterUnmap | ReleasePolicy::AfterReferences => has_other_references(),
        }
    }

    fn uses_map_count(&self, state: &mut AllocationState) -> bool {
        state.get_raw_use().policy == ReleasePolicy::AfterUnmap
            && !state.get_raw_use().has_derived_objects
            && !self
                .context
                .main_queue
                .needs_workaround(DriverWorkarounds::HIDES_MAP_COUNT)
    }

    fn record_raw_release_bytes(&self, bytes: usize) {
        let (queue, unmarked_bytes) = (&self.context.main_queue, &self.unmarked_bytes);
        let max_bytes = MAX_UNMARKED_BYTES.min(self.limit.bytes / MAX_UNMARKED_DIVISOR);
        if unmarked_bytes
            .fetch_add(bytes, Relaxed)
            .saturating_add(bytes)
            >= max_bytes
        {
            unmarked_bytes.store(0, Relaxed);
            // If the marker cannot be enqueued, the eviction enqueues another.
            let _ = queue.enqueue_marker(FenceList::new());
            self.context.record_submission(queue);
        }
    }
}
