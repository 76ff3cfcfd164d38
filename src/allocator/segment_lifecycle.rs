//! Creates pooled segments over free pages, and destroys them while keeping their live allocations.

use std::mem::DropGuard;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use super::Allocator;
use super::segment::{Segment, SegmentKind, SegmentTracker};
use super::segment_table::SegmentState;
use crate::error::{Error, Result};
use crate::host::{CommitLimit, HostRange};
use crate::opencl::poll_destructions;
use crate::sync::{Allocation, FenceList};
use crate::wait::{DRIVER_TIMEOUT, lock, wait_until, wait_until_zero};

/// A free range gets a pooled segment if it has at least the resident bytes divided by this.
const MAX_POOLED_RANGE_COUNT: usize = 16;

/// Released sub-buffers count as retained by other code once the driver has destroyed none of them
/// for this long.
const SUB_BUFFER_DESTRUCTION_TIMEOUT: Duration = Duration::from_millis(100);

type LifecycleGuard<'a> = MutexGuard<'a, ()>;

impl Allocator {
    /// Coalesces the free pages, and covers them with as few pooled segments as possible.
    #[cold]
    pub(super) fn rebuild_segments(&self) {
        let mut state = self.lock_state();
        let used_bytes = state.suballocator.get_used_bytes();
        state.rebuild_policy.record_rebuild(used_bytes);
        state.free_skipped_ranges(u64::MAX);
        state.evict_cached(|entry| entry.handle.allocation.is_sub_buffer());
        drop(state);
        self.wait_for_deferred_frees();
        let lifecycle = lock(&self.lifecycle_lock);
        if self.pages.get_free_resident_bytes() == 0
            && self.lock_state().suballocator.list_segments().len() <= 1
        {
            return;
        }
        self.destroy_empty_segments(&lifecycle);
        // First-fit would soon move the pages back to the start anyway.
        if self.pages.get_allocated_bytes() == 0
            && let Ok(Some(pages)) = self
                .pages
                .allocate_pages(self.pages.get_resident_bytes(), CommitLimit::AfterDecommit)
        {
            self.pages.free_pages(pages);
        }
        self.pool_free_pages(&lifecycle);
    }

    pub(super) fn pool_free_pages(&self, lifecycle: &LifecycleGuard) {
        let min_bytes = self.pages.get_resident_bytes() / MAX_POOLED_RANGE_COUNT;
        for pages in self
            .pages
            .allocate_free_resident(min_bytes, self.context.rules.max_pooled_segment_bytes)
        {
            self.create_pooled_segment(lifecycle, pages);
        }
    }

    /// Does nothing if the page allocator cannot allocate `bytes` within `limit`.
    pub(super) fn add_pooled_segment(&self, bytes: usize, limit: CommitLimit) {
        if let Ok(Some(pages)) = self.pages.allocate_splittable(bytes, limit) {
            self.create_pooled_segment(&lock(&self.lifecycle_lock), pages);
        }
    }

    /// Destroys a pooled segment, unless a buffer in it is busy, lent or retained. Returns whether
    /// its free ranges have returned to the page allocator. Its live buffers get dedicated segments
    /// on demand.
    pub(super) fn destroy_segment(&self, segment: HostRange) -> bool {
        self.try_destroy_segment(&lock(&self.lifecycle_lock), segment)
    }

    /// Like [`Self::destroy_segment`], for a segment that a loop keeps busy. Blocks new launches
    /// for up to `timeout`, while the commands in flight complete.
    pub(super) fn drain_and_destroy(&self, segment: HostRange, timeout: Duration) -> bool {
        let lifecycle = lock(&self.lifecycle_lock);
        let _drain = self.begin_drain(&lifecycle);
        wait_until(timeout, || self.poll_is_idle(segment));
        self.try_destroy_segment(&lifecycle, segment)
    }

    /// Destroys the empty segments that are idle, and returns their total bytes.
    pub(super) fn destroy_empty_segments(&self, lifecycle: &LifecycleGuard) -> usize {
        let mut segments = self.lock_state().suballocator.list_empty_segments();
        segments.retain(|&segment| self.try_destroy_segment(lifecycle, segment));
        segments.iter().map(|segment| segment.bytes).sum()
    }

    /// Releases the dedicated segment at `range`, unless it is already released. With a
    /// `recycle_timeout`, first makes the driver unpin the pages, which it might otherwise keep
    /// pinned while the program is idle.
    pub(super) fn release_dedicated_segment(
        &self,
        range: HostRange,
        recycle_timeout: Option<Duration>,
    ) {
        let segment = self
            .lock_segments()
            .set_state(range, false, SegmentState::Destroying);
        if let (Some(SegmentState::Active(_)), Some(timeout)) = (&segment, recycle_timeout) {
            self.context.recycle_idle_batches(timeout);
        }
    }

    /// Releases the segment of an allocation without handles, and waits for its destruction.
    pub(super) fn destroy_dedicated_segment(
        &self,
        range: HostRange,
        timeout: Duration,
    ) -> Result<()> {
        self.release_dedicated_segment(range, Some(DRIVER_TIMEOUT));
        wait_until(timeout, || self.remove_if_destroyed(range)).ok_or(Error::from_timeout(
            range.bytes,
            range.bytes,
            timeout,
        ))
    }

    /// Makes launches wait for `lifecycle_lock`, until the returned guard is dropped.
    pub(super) fn begin_drain(&self, _: &LifecycleGuard) -> impl Sized + use<'_> {
        self.is_draining.store(true, Release);
        DropGuard::new(&self.is_draining, |flag| flag.store(false, Release))
    }

    /// Replaces the adjacent idle `segments` with one segment, which also covers the `extension`
    /// after them. Their buffers keep their addresses, and get new handles on demand. Returns
    /// whether the segments were merged.
    pub(super) fn merge_segments(
        &self,
        _: &LifecycleGuard,
        segments: &[HostRange],
        extension: Option<HostRange>,
    ) -> bool {
        let (Some(first), Some(last)) = (segments.first(), extension.as_ref().or(segments.last()))
        else {
            return false;
        };
        if extension.is_none() && self.context.rules.may_copy_segments() {
            return false;
        }
        let range = HostRange::from(first.address..last.end());
        let closed: Vec<_> = segments
            .iter()
            .map_while(|&old_segment| self.try_close_segment(old_segment))
            .collect();
        if closed.len() < segments.len() {
            closed
                .into_iter()
                .for_each(|segment| self.reopen_segment(segment));
            return false;
        }
        let set_states = |state: SegmentState| {
            let set_state = |&old_segment| {
                self.lock_segments()
                    .set_state(old_segment, true, state.clone())
            };
            segments.iter().map(set_state).for_each(drop);
        };
        set_states(SegmentState::Creating);
        drop(closed);
        let are_destroyed = wait_until(DRIVER_TIMEOUT, || {
            poll_destructions();
            segments
                .iter()
                .all(|&old_segment| self.lock_segments().is_destroyed_by_driver(old_segment))
        });
        // SAFETY: all of `range` is allocated, and is freed only after the segment's destruction.
        // No buffer lies in the extension yet.
        let create = || unsafe { self.wrap_pooled_range(range, extension) };
        let Some(Ok((segment, tracker))) = are_destroyed.then(create) else {
            set_states(SegmentState::Destroying);
            self.remove_destroyed_segments();
            return false;
        };
        let mut table = self.lock_segments();
        let trackers = table.replace(segment, tracker);
        self.lock_state().suballocator.merge_segments(range);
        drop((table, trackers));
        true
    }

    /// Must be called before each command, while the caller has no buffer locked or bound.
    #[inline(always)]
    pub(crate) fn wait_for_drain(&self) {
        if self.is_draining.load(Acquire) {
            drop(lock(&self.lifecycle_lock));
        }
    }

    pub(super) fn poll_is_idle(&self, segment: HostRange) -> bool {
        self.list_busy_fences(segment)
            .is_some_and(|fences| fences.is_empty())
    }

    /// Polls the queues, and returns the user's commands in flight on `segment`. Returns `None` if
    /// the segment is not active, or a buffer in it is lent, bound or known to be retained.
    pub(super) fn list_busy_fences(&self, segment: HostRange) -> Option<FenceList> {
        let Some(SegmentState::Active(active)) = self.lock_segments().get_state(segment.address)
        else {
            return None;
        };
        poll_destructions();
        if !lock(active.pooled.as_ref()?).retained.are_all_destroyed() {
            return None;
        }
        drop(active);
        self.context.poll_all();
        let allocations = self.lock_state().sub_buffers.list_allocations(segment);
        let mut polled = Vec::new();
        let mut fences = FenceList::from_iter(
            self.context
                .main_queue
                .find_last_in_flight(self.find_busy_index(segment)),
        );
        for allocation in allocations {
            let state = allocation.lock();
            let hazards = &state.mapping.hazards;
            hazards.poll(&mut polled);
            if state.bound_command_count > 0 || hazards.is_lent() {
                return None;
            } else if state.is_busy() {
                fences.extend(hazards.iter_fences().cloned());
            }
        }
        Some(fences)
    }

    /// Decommits idle free ranges of `segment`, up to the overcommitted bytes, and keeps the
    /// segment. The device must neither pin nor copy pages.
    pub(super) fn decommit_free_ranges(&self, segment: HostRange) {
        let _lifecycle = lock(&self.lifecycle_lock);
        let mut remaining_bytes = self.pages.get_overcommit_bytes();
        let retired = self.context.get_retired_indices();
        let (mut ranges, mut state) = (Vec::new(), self.lock_state());
        for mut range in state
            .suballocator
            .list_free_ranges(segment)
            .into_iter()
            .rev()
        {
            let busy_end = state
                .range_fences
                .find_busy_extent(range, retired)
                .map_or(0, |(_, end)| end);
            let start = range
                .address
                .max(busy_end)
                .max(range.end().saturating_sub(remaining_bytes));
            range = (start
                .next_multiple_of(crate::host::get_page_size())
                .min(range.end())..range.end())
                .into();
            if state.suballocator.allocate_at(range).is_some() {
                remaining_bytes -= range.bytes;
                ranges.push(range);
            }
        }
        drop(state);
        let (decommitted, failed) = ranges.split_at(self.pages.decommit_allocated(&ranges));
        let suballocator = &mut self.lock_state().suballocator;
        decommitted
            .iter()
            .for_each(|&range| suballocator.record_decommitted(range));
        for &range in failed {
            suballocator.set_charged(range.into(), true);
            suballocator.free(range.into());
        }
    }

    /// Removes the pooled segments that the driver has destroyed, and returns their free ranges to
    /// the page allocator.
    pub(super) fn remove_destroyed_segments(&self) {
        poll_destructions();
        let segments = self.lock_state().suballocator.list_segments();
        for (segment, _) in segments {
            // The table stays locked, so that no other segment is created over this range
            // meanwhile.
            let mut table = self.lock_segments();
            let Some(tracker) = table.remove_if_destroyed(segment, true) else {
                continue;
            };
            let mut state = self.lock_state();
            let allocations = state.sub_buffers.remove_segment(segment);
            let [free, decommitted] = state
                .suballocator
                .remove_segment(segment)
                .unwrap_or_default();
            drop((state, table, allocations, tracker));
            free.into_iter()
                .for_each(|range| self.pages.free_pages(range));
            decommitted
                .into_iter()
                .for_each(|range| self.pages.free_decommitted(range));
            self.pages.trim_overcommit();
        }
    }

    /// Removes the dedicated segment at `range` if the driver has destroyed it. Returns whether no
    /// segment covers `range` now.
    pub(super) fn remove_if_destroyed(&self, range: HostRange) -> bool {
        poll_destructions();
        let mut table = self.lock_segments();
        let tracker = table.remove_if_destroyed(range, false);
        let is_covered = table.overlaps(range);
        drop((table, tracker));
        !is_covered
    }

    /// Returns `false` and frees `pages` if the creation fails. Buffers then get dedicated
    /// segments.
    pub(super) fn create_pooled_segment(&self, _: &LifecycleGuard, pages: HostRange) -> bool {
        // SAFETY: `pages` is allocated and unused, and is freed only after the segment's
        // destruction.
        match unsafe { self.wrap_pooled_range(pages, Some(pages)) } {
            Ok((segment, tracker)) => {
                self.lock_segments().insert(segment, tracker);
                self.lock_state().suballocator.add_segment(pages);
                true
            }
            Err(error) => {
                log::info!(
                    "failed to create a pooled segment of {} bytes: {error}",
                    pages.bytes
                );
                self.pages.free_pages(pages);
                false
            }
        }
    }

    /// Creates a pooled segment over `range`. Fails if the driver copies it.
    ///
    /// # Safety
    /// `range` is allocated, and is freed only after the segment's destruction. `unused` is a part
    /// of it that nothing accesses.
    unsafe fn wrap_pooled_range(
        &self,
        range: HostRange,
        unused: Option<HostRange>,
    ) -> Result<(Segment, SegmentTracker)> {
        // SAFETY: `range` outlives the segment, and nothing accesses `unused`.
        unsafe {
            let (mut segment, tracker) =
                Segment::create(&self.context, &self.pages, range, SegmentKind::Pooled)?;
            segment.probe_zero_copy(&self.context, unused.map(|pages| pages.address))?;
            Ok((segment, tracker))
        }
    }

    fn find_busy_index(&self, segment: HostRange) -> u64 {
        let retired = self.context.get_retired_indices();
        self.lock_state()
            .range_fences
            .find_busy_extent(segment, retired)
            .map_or(0, |(last_index, _)| last_index)
    }

    fn try_destroy_segment(&self, _: &LifecycleGuard, range: HostRange) -> bool {
        let is_removed = || {
            self.remove_destroyed_segments();
            !self.lock_state().suballocator.is_pooled(range.address)
        };
        if !matches!(
            self.lock_segments().get_state(range.address),
            Some(SegmentState::Active(_))
        ) {
            return is_removed();
        }
        let Some(segment) = self.try_close_segment(range) else {
            return false;
        };
        self.lock_segments()
            .set_state(range, true, SegmentState::Destroying);
        drop(segment);
        wait_until(DRIVER_TIMEOUT, is_removed)
    }

    /// Releases the handles of all buffers in the idle segment at `range`, and prevents new ones.
    fn try_close_segment(&self, range: HostRange) -> Option<Arc<Segment>> {
        let segment_state = self.lock_segments().get_state(range.address);
        let Some(SegmentState::Active(segment)) = segment_state else {
            return None;
        };
        if segment.range != range || !self.poll_is_idle(range) {
            return None;
        }
        let mut state = self.lock_state();
        state.free_skipped_ranges(u64::MAX);
        // Only host memory keeps its contents without a segment.
        if !self.context.rules.is_host_memory
            && !state.suballocator.list_empty_segments().contains(&range)
        {
            return None;
        }
        state.suballocator.set_open(range, false);
        drop(state);
        self.lock_segments()
            .set_state(range, true, SegmentState::Closed(Arc::clone(&segment)));
        let allocations = self.lock_state().sub_buffers.list_allocations(range);
        if !matches!(self.release_sub_buffers(&segment, &allocations), Ok(true)) {
            self.reopen_segment(segment);
            return None;
        }
        Some(segment)
    }

    fn reopen_segment(&self, segment: Arc<Segment>) {
        let range = segment.range;
        self.lock_segments()
            .set_state(range, true, SegmentState::Active(segment));
        self.lock_state().suballocator.set_open(range, true);
    }

    /// Returns whether the driver has destroyed all sub-buffers, and the host has all their bytes.
    /// If not, buffers that lost their handles get new ones when they are next used.
    fn release_sub_buffers(
        &self,
        segment: &Segment,
        allocations: &[Arc<Allocation>],
    ) -> Result<bool> {
        let are_detached = allocations.iter().all(|allocation| {
            let mut state = allocation.lock();
            let is_unmapped = !state.is_busy() && state.unmap(&self.context).is_ok();
            if is_unmapped {
                drop(state.detach());
            }
            is_unmapped
        });
        // A buffer may have been used by a launch and dropped since the segment was found idle.
        let is_idle = are_detached && self.find_busy_index(segment.range) == 0;
        let readback = (is_idle && self.context.rules.is_host_memory)
            .then(|| segment.read_back(&self.context));
        // Waits even after a failure, since the detached buffers no longer track their unmaps.
        let queue = &self.context.map_queue;
        let timeout = self.wait_timeout.max(DRIVER_TIMEOUT);
        let last_index = queue
            .find_last_in_flight(u64::MAX)
            .map_or(0, |fence| fence.index);
        let is_drained = wait_until(timeout, || {
            queue.poll();
            queue.get_retired_index() >= last_index
        });
        is_drained.ok_or(Error::from_timeout(0, 0, timeout))?;
        if let Some((fence, _sub_buffer)) = readback.transpose()? {
            fence.is_complete()?;
        }
        let Some(pooled) = segment.pooled.as_deref().filter(|_| is_idle) else {
            return Ok(false);
        };
        self.context.recycle_idle_batches(DRIVER_TIMEOUT);
        let are_destroyed = wait_until_zero(SUB_BUFFER_DESTRUCTION_TIMEOUT, || {
            // On Intel's CPU runtime, an event keeps its buffer alive.
            self.context.poll_all();
            poll_destructions();
            lock(pooled).sub_buffers.count_remaining()
        });
        if !are_destroyed {
            let pooled = &mut *lock(pooled);
            pooled.retained = std::mem::take(&mut pooled.sub_buffers);
        }
        Ok(are_destroyed)
    }
}
