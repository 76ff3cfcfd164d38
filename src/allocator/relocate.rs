//! Relocates a new buffer from a busy range when the host is the first to write it.
//!
//! A request gets the first fit even if the main queue still uses it. That does not delay a kernel,
//! but the host would have to wait. An unused buffer has no contents and no exposed address, so it
//! can move to an idle range instead.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::growth::predict_grown_bytes;
use super::request::Request;
use super::reuse_policy::ReusePolicy;
use super::state::AllocatorState;
use super::{AllocationHandle, Allocator, Suballocation};
use crate::device::SizeClass;
use crate::host::{CommitLimit, get_page_size};
use crate::sync::{Allocation, QueueIndices};
use crate::wait::wait_until;

/// How long a relocation waits for a busy range to become idle.
#[derive(Clone, Copy)]
enum IdleTimeout {
    /// Used if a relocation would fragment the arena, or make it grow.
    Short,
    /// Used if the arena would grow past its target. The wait is repeated while commands complete.
    Long,
}

impl IdleTimeout {
    fn get_duration(self) -> Duration {
        match self {
            Self::Short => Duration::from_millis(25),
            Self::Long => Duration::from_secs(1),
        }
    }
}

impl Allocator {
    /// Moves the unused `handle` from a busy range to an idle one. Leaves it unchanged if there is
    /// no idle range.
    pub(crate) fn move_to_idle_range(&self, handle: &mut AllocationHandle) {
        let old = &handle.allocation;
        let retired = self.context.get_retired_indices();
        let mut state = self.lock_state();
        let Some(busy_index) = state.find_busy_index(old, retired) else {
            return;
        };
        let descriptor = old.get_descriptor();
        let class = self.context.rules.get_size_class(descriptor);
        let mut request = Request::new(descriptor, class, handle.call_site);
        (request.replaced, request.existing_bytes) =
            (Some(handle.clone_handle()), old.get_allocated_range().bytes);
        let cached = state.take_cached_allocation(&mut request, retired);
        let allows_skipping = state.allows_skipping();
        drop(state);
        if cached.is_none()
            && self.wait_for_range(busy_index, (!allows_skipping).then_some(IdleTimeout::Short))
        {
            return;
        }
        let is_forced = cached.is_none() && !allows_skipping;
        let new = cached.or_else(|| self.allocate_idle(&mut request, CommitLimit::WithinCapacity));
        if is_forced && new.is_some() {
            let mut state = self.lock_state();
            let peak_bytes = state.call_sites.get_peak_bytes();
            state.reuse_policy.record_forced_relocation(peak_bytes);
        }
        if let Some(new) = new.or_else(|| self.grow_for_idle_range(&mut request, busy_index)) {
            if let Some(recorder) = &self.recorder {
                recorder.record_move(Arc::as_ptr(old).addr(), Arc::as_ptr(&new.allocation).addr());
            }
            *handle = new;
        }
    }

    /// Returns whether the main queue has retired `busy_index`, now or within `timeout`.
    fn wait_for_range(&self, busy_index: u64, timeout: Option<IdleTimeout>) -> bool {
        let queue = &self.context.main_queue;
        let is_idle = || {
            queue.poll();
            queue.get_retired_index() >= busy_index
        };
        let Some(timeout) = timeout else {
            return is_idle();
        };
        // One blocked command must not delay every request.
        let stalled_index = &self.stalled_indices[timeout as usize];
        while !is_idle() {
            let start_index = queue.get_retired_index();
            if stalled_index.load(Relaxed) == start_index {
                return false;
            } else if !wait_until(timeout.get_duration(), is_idle) {
                let index = match timeout {
                    IdleTimeout::Short => queue.get_retired_index(),
                    IdleTimeout::Long => start_index,
                };
                stalled_index.store(index, Relaxed);
            }
        }
        true
    }

    /// Grows the arena for `request`, but only if the wait for `busy_index` times out.
    fn grow_for_idle_range(
        &self,
        request: &mut Request,
        busy_index: u64,
    ) -> Option<AllocationHandle> {
        if !self.pages.is_growing() {
            return None;
        }
        let bytes = predict_grown_bytes(
            self.pages.get_resident_bytes(),
            request.class.get_page_range_bytes(),
        );
        let exceeds_target = self.lock_state().exceeds_growth_target(bytes);
        let timeout = if exceeds_target {
            IdleTimeout::Long
        } else {
            IdleTimeout::Short
        };
        if self.wait_for_range(busy_index, Some(timeout)) {
            return None;
        }
        self.grow_arena(request, false).ok()?;
        self.allocate_idle(request, CommitLimit::AfterDecommit)
    }

    fn allocate_idle(&self, request: &mut Request, limit: CommitLimit) -> Option<AllocationHandle> {
        self.lock_state().reserve_budget(request);
        // If the OS fails to commit pages, the buffer keeps its busy range.
        let handle = self.allocate_within_limit(request, limit);
        self.lock_state().cancel_request(request);
        handle.ok()?
    }
}

impl AllocatorState {
    /// Returns the index of the last command in flight that an earlier buffer has on the range of
    /// `allocation`.
    pub(super) fn find_busy_index(
        &mut self,
        allocation: &Allocation,
        retired: QueueIndices,
    ) -> Option<u64> {
        let busy = self
            .range_fences
            .find_busy_extent(allocation.get_allocated_range(), retired);
        let index = busy
            .map_or(0, |(last_index, _)| last_index)
            .max(allocation.last_index.load(Relaxed));
        (index > retired.main).then_some(index)
    }

    /// Allocates the first fit among the idle ranges. Each busy range is skipped once, and stays in
    /// `skipped_ranges` until its commands complete.
    pub(super) fn allocate_idle(
        &mut self,
        class: SizeClass,
        retired: QueueIndices,
    ) -> Option<Suballocation> {
        loop {
            let chunk = self.suballocator.allocate_chunk(class);
            let pages = SizeClass::Pages(class.get_page_range_bytes());
            let mut candidate = chunk.or_else(|| self.suballocator.allocate(pages))?;
            let Some((last_index, busy_end)) =
                self.range_fences.find_busy_extent(candidate.range, retired)
            else {
                if chunk.is_none() {
                    self.suballocator.set_charged(candidate, false);
                    candidate = self.suballocator.allocate_from_pages(candidate, class);
                }
                return Some(candidate);
            };
            self.suballocator.set_charged(candidate, false);
            // Part of the busy range may have been reallocated, so the resize retries with fewer
            // pages.
            let mut page_count = (busy_end - candidate.range.address).div_ceil(get_page_size());
            while chunk.is_none() && page_count > 0 {
                match self
                    .suballocator
                    .resize(candidate.range, page_count * get_page_size())
                {
                    Some(resized) => (candidate, page_count) = (resized, 0),
                    None => page_count /= 2,
                }
            }
            self.skip_range(candidate, last_index);
        }
    }

    /// Frees or caches the range of an unused allocation that a relocation has replaced.
    pub(super) fn free_replaced(&mut self, old: AllocationHandle, retired: QueueIndices) {
        let (allocation, suballocation) = (&old.allocation, old.get_suballocation());
        let is_pooled = self.is_pooled(allocation);
        self.suballocator.set_charged(suballocation, false);
        self.reuse_policy.record_relocation();
        // Both allocations belong to one request, which must be counted once.
        self.hit_count = self.hit_count.saturating_sub(1);
        if is_pooled && !allocation.is_used.load(Relaxed) {
            let last_index = self.find_busy_index(allocation, retired).unwrap_or(0);
            self.skip_range(suballocation, last_index);
        } else {
            let call_site = self.call_sites.get_unlabelled(old.call_site);
            self.cache
                .insert(AllocationHandle { call_site, ..old }, is_pooled, false);
        }
    }

    /// Frees the skipped ranges whose last submission index is at most `index`.
    pub(super) fn free_skipped_ranges(&mut self, index: u64) {
        while let Some(&Reverse((last_index, suballocation))) = self.skipped_ranges.peek()
            && last_index <= index
        {
            self.skipped_ranges.pop();
            self.skipped_bytes -= suballocation.range.bytes;
            self.suballocator.set_charged(suballocation, true);
            self.free_range(suballocation);
        }
    }

    fn skip_range(&mut self, uncharged: Suballocation, last_index: u64) {
        self.reuse_policy.record_displacement();
        self.skipped_bytes += uncharged.range.bytes;
        self.skipped_ranges.push(Reverse((last_index, uncharged)));
    }

    /// Returns whether a buffer leaves a busy range without waiting for the device.
    fn allows_skipping(&self) -> bool {
        let peak_bytes = self.call_sites.get_peak_bytes();
        self.reuse_policy.allows_skipping(peak_bytes)
            && self.skipped_bytes + self.cache.bytes <= ReusePolicy::get_budget(peak_bytes)
    }
}
