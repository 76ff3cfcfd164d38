//! The state that the allocator's lock guards. Nothing here calls the driver or the OS, or drops an
//! OpenCL handle.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rangemap::RangeSet;
use rustc_hash::FxHashMap;

use super::allocation_cache::AllocationCache;
use super::call_sites::{CallSiteId, CallSites};
use super::deferred_frees::{Blocker, DeferredFree, DeferredFreeQueue};
use super::miss_cost::MissCost;
use super::range_fences::FreeRangeFences;
use super::rebuild_policy::SegmentRebuildPolicy;
use super::request::Request;
use super::reuse_policy::ReusePolicy;
use super::sub_buffer_cache::SubBufferCache;
use super::{Suballocation, Suballocator};
use crate::device::{AllocationDescriptor, LayoutRules, SizeClass};
use crate::host::{HostRange, get_page_size};
use crate::report::Stats;
use crate::sync::{Allocation, Inheritance, Origin, QueueIndices, WorkStatus};

/// Owns an allocation's range. It cannot be copied, so the range is freed once.
pub(crate) struct AllocationHandle {
    pub(crate) allocation: Arc<Allocation>,
    pub(super) index_hint: u32,
    pub(super) call_site: CallSiteId,
}

impl AllocationHandle {
    #[inline(always)]
    pub(super) fn new(
        allocation: Arc<Allocation>,
        suballocation: Suballocation,
        call_site: CallSiteId,
    ) -> Self {
        let index_hint = suballocation.index_hint as u32;
        Self {
            allocation,
            index_hint,
            call_site,
        }
    }

    /// Returns a second handle. The range must be freed through only one of the two.
    pub(super) fn clone_handle(&self) -> Self {
        let allocation = Arc::clone(&self.allocation);
        Self {
            allocation,
            ..*self
        }
    }

    #[inline(always)]
    pub(crate) fn get_suballocation(&self) -> Suballocation {
        let (range, index_hint) = (
            self.allocation.get_allocated_range(),
            self.index_hint as usize,
        );
        Suballocation { range, index_hint }
    }
}

/// How a buffer that is being freed was used.
#[derive(Clone, Copy)]
pub(super) struct Usage {
    /// The host accessed the buffer first, or has it mapped, so the next buffer of its size is
    /// likely to need a map.
    pub(super) is_host_buffer: bool,
    pub(super) is_mapped: bool,
    pub(super) status: WorkStatus,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Disposition {
    /// The range is free, and `FreeRangeFences` has the indices of its commands.
    Freed,
    Cached,
    /// The allocation can be freed once it is unmapped. The state is unchanged.
    NeedsUnmap,
    /// The free has to wait for the device or the driver. The state is unchanged.
    Blocked,
}

pub(super) struct AllocatorState {
    pub(super) rules: LayoutRules,
    pub(super) suballocator: Suballocator,
    pub(super) call_sites: CallSites,
    pub(super) sub_buffers: SubBufferCache,
    pub(super) range_fences: FreeRangeFences,
    /// Busy free ranges that relocations have skipped, ordered by their last submission index.
    pub(super) skipped_ranges: BinaryHeap<Reverse<(u64, Suballocation)>>,
    pub(super) skipped_bytes: usize,
    pub(super) cache: AllocationCache,
    pub(super) reuse_policy: ReusePolicy,
    pub(super) miss_cost: MissCost,
    pub(super) rebuild_policy: SegmentRebuildPolicy,
    pub(super) deferred_frees: DeferredFreeQueue,
    /// Separate from `deferred_frees`, since no request waits for an import.
    pub(super) deferred_imports: DeferredFreeQueue,
    /// The vectors whose spare capacity can be reclaimed, by the address of their `Allocation`.
    pub(super) vectors: FxHashMap<usize, AllocationHandle>,
    /// The tickets of blocked requests.
    pub(super) wait_queue: BTreeSet<u64>,
    /// The last sequence number given to a ticket or a deferred free.
    pub(super) last_sequence: u64,
    /// The sequence number of the oldest deferred free that the device blocked when a request last
    /// grew the arena past its target. While it is still the oldest, raw requests do not wait.
    pub(super) stalled_free_sequence: Option<u64>,
    pub(super) hit_count: u64,
    miss_count: u64,
}

impl AllocatorState {
    pub(super) fn new(
        capacity_bytes: usize,
        rules: LayoutRules,
        reuse_policy: ReusePolicy,
    ) -> Self {
        Self {
            rules,
            suballocator: Suballocator::new(capacity_bytes),
            call_sites: Default::default(),
            sub_buffers: Default::default(),
            range_fences: Default::default(),
            skipped_ranges: Default::default(),
            skipped_bytes: 0,
            cache: Default::default(),
            reuse_policy,
            miss_cost: Default::default(),
            rebuild_policy: Default::default(),
            deferred_frees: Default::default(),
            deferred_imports: Default::default(),
            vectors: Default::default(),
            wait_queue: Default::default(),
            last_sequence: 0,
            stalled_free_sequence: None,
            hit_count: 0,
            miss_count: 0,
        }
    }

    /// Allocates the first fit, if it has a cached sub-buffer and no policy requires another range.
    /// This is the common case of [`Self::allocate`], without the cost of a [`Request`].
    #[inline(always)]
    pub(super) fn allocate_fast_path(
        &mut self,
        descriptor: AllocationDescriptor,
        class: SizeClass,
        call_site: CallSiteId,
        retired: QueueIndices,
    ) -> Option<AllocationHandle> {
        if !(self.wait_queue.is_empty() && self.skipped_ranges.is_empty())
            || self.cache.contains(descriptor, call_site)
            || self.needs_first_fit(descriptor, class, call_site)
            || self.deferred_frees.count(&Blocker::PENDING) > 0
            || self
                .rebuild_policy
                .is_due(self.suballocator.get_used_bytes())
        {
            return None;
        }
        let suballocation = self.suballocator.allocate(class)?;
        let cached = self
            .sub_buffers
            .get((suballocation.range.address, descriptor));
        let Some(allocation) = cached
            .filter(|_| self.suballocator.is_within_budget(0))
            .cloned()
        else {
            self.free_range(suballocation);
            return None;
        };
        self.hit_count += 1;
        self.call_sites.add(call_site, descriptor.bytes);
        self.record_inheritance(&allocation, retired);
        Some(AllocationHandle::new(allocation, suballocation, call_site))
    }

    /// Returns a cached allocation, or the first fit in a slab or a pooled segment.
    pub(super) fn allocate(
        &mut self,
        request: &mut Request,
        retired: QueueIndices,
    ) -> Option<AllocationHandle> {
        if !self.can_proceed(request) {
            return None;
        }
        if let Some(handle) = self.take_cached_allocation(request, retired) {
            return Some(handle);
        } else if self.rules.needs_dedicated_segment(request.descriptor) {
            return None;
        }
        self.free_skipped_ranges(retired.main);
        let suballocation = match request.replaced {
            Some(_) => self.allocate_idle(request.class, retired),
            None => self.suballocator.allocate(request.class).or_else(|| {
                self.free_skipped_ranges(u64::MAX);
                self.suballocator.allocate(request.class)
            }),
        }?;
        if !self
            .suballocator
            .is_within_budget(request.reserved_bytes.unwrap_or(0))
        {
            self.free_range(suballocation);
            return None;
        }
        let handle = self.create_handle(suballocation, request, retired);
        Some(self.register_live_allocation(handle, request, retired))
    }

    /// Creates an allocation on `pages` from the page allocator. `request` has reserved their
    /// bytes.
    pub(super) fn allocate_from_pages(
        &mut self,
        pages: HostRange,
        request: &mut Request,
        retired: QueueIndices,
    ) -> AllocationHandle {
        let suballocation = self
            .suballocator
            .allocate_from_pages(pages.into(), request.class);
        let handle = self.create_handle(suballocation, request, retired);
        self.register_live_allocation(handle, request, retired)
    }

    /// Creates the allocation that replaces `old`, whose range has been resized to `pages`.
    pub(super) fn replace_allocation(
        &mut self,
        old: &AllocationHandle,
        pages: HostRange,
        request: &mut Request,
        retired: QueueIndices,
    ) -> AllocationHandle {
        self.cancel_request(request);
        self.suballocator
            .set_charged(old.get_suballocation(), false);
        self.suballocator.set_charged(pages.into(), true);
        self.call_sites.resize(
            request.call_site,
            old.allocation.get_buffer_range().bytes,
            request.descriptor.bytes,
        );
        self.create_handle(pages.into(), request, retired)
    }

    /// Frees or caches a live allocation, or defers the free if it is [`Disposition::Blocked`].
    #[inline(always)]
    pub(super) fn deallocate(
        &mut self,
        handle: &AllocationHandle,
        usage: Usage,
        retired: QueueIndices,
    ) -> Disposition {
        let (allocation, suballocation) = (&handle.allocation, handle.get_suballocation());
        let disposition =
            self.recycle_allocation(allocation, suballocation, usage, handle.call_site, retired);
        match disposition {
            Disposition::NeedsUnmap => return disposition,
            Disposition::Blocked => self.defer_live_allocation(handle, usage.status),
            Disposition::Freed | Disposition::Cached => {}
        }
        if usage.is_host_buffer {
            self.reuse_policy
                .record_host_use(allocation.get_descriptor());
        }
        self.call_sites
            .remove(handle.call_site, allocation.get_buffer_range().bytes);
        self.rebuild_policy
            .record_free(self.suballocator.get_used_bytes());
        disposition
    }

    /// Frees or caches a charged allocation, if that needs no wait.
    #[inline(always)]
    pub(super) fn recycle_allocation(
        &mut self,
        allocation: &Arc<Allocation>,
        suballocation: Suballocation,
        usage: Usage,
        call_site: CallSiteId,
        retired: QueueIndices,
    ) -> Disposition {
        let WorkStatus::Ordered(indices) = usage.status else {
            return Disposition::Blocked;
        };
        let is_pooled = self.is_pooled(allocation);
        if (usage.is_host_buffer || !is_pooled)
            && self.try_cache(allocation, suballocation, indices, call_site, retired)
        {
            return Disposition::Cached;
        } else if !is_pooled {
            return Disposition::Blocked;
        } else if usage.is_mapped {
            return Disposition::NeedsUnmap;
        }
        self.record_fences(allocation, indices, retired);
        self.suballocator.free(suballocation);
        Disposition::Freed
    }

    /// Returns whether `allocation` is a sub-buffer of a pooled segment. `SubBufferCache` holds
    /// only sub-buffers, so any other handle is released like that of a dedicated segment.
    #[inline(always)]
    pub(super) fn is_pooled(&self, allocation: &Allocation) -> bool {
        self.suballocator
            .is_pooled(allocation.get_allocated_range().address)
            && allocation.is_sub_buffer()
    }

    #[inline(always)]
    pub(super) fn record_fences(
        &mut self,
        allocation: &Allocation,
        indices: QueueIndices,
        retired: QueueIndices,
    ) {
        if indices != QueueIndices::default() {
            self.range_fences
                .record(allocation.get_allocated_range(), indices, retired);
            let last_index = allocation.last_index.load(Relaxed).max(indices.main);
            allocation.last_index.store(last_index, Relaxed);
        }
    }

    /// Frees a charged range that no command uses. Pages that become free outside the pooled
    /// segments get a deferred free.
    pub(super) fn free_range(&mut self, suballocation: Suballocation) {
        if let Some(pages) = self.suballocator.free(suballocation) {
            self.defer_free(
                DeferredFree::new(pages.into(), None),
                Blocker::Driver,
                false,
            );
        }
    }

    pub(super) fn is_rebuild_due(&self, request: &Request) -> bool {
        let (policy, used_bytes) = (&self.rebuild_policy, self.suballocator.get_used_bytes());
        // A cache hit needs no rebuild, but the used bytes may not be at their minimum again.
        let is_cached = self.cache.contains(request.descriptor, request.call_site);
        policy.is_due(used_bytes)
            && self.wait_queue.is_empty()
            && request.descriptor.object.is_sub_buffer()
            && (!is_cached || policy.is_at_minimum(used_bytes))
    }

    /// Returns the ranges that will be free once the cached, deferred and skipped ranges are freed,
    /// including `free_pages`.
    pub(super) fn collect_free_ranges(&self, free_pages: &[HostRange]) -> RangeSet<u64> {
        let cached = self
            .cache
            .iter()
            .map(|entry| entry.handle.get_suballocation());
        let deferred = self
            .deferred_frees
            .iter_pending(0)
            .map(|entry| entry.suballocation);
        let skipped = self.skipped_ranges.iter().map(|entry| entry.0.1);
        self.suballocator
            .collect_free_ranges(free_pages, cached.chain(deferred).chain(skipped))
    }

    /// `allocated_bytes` is the total that the page allocator has allocated.
    pub(super) fn get_stats(&self, allocated_bytes: usize) -> Stats {
        let mut stats = Stats {
            pending: self.deferred_frees.get_pending_bytes(),
            withheld: self.deferred_frees.get_quarantined_bytes(),
            cached: self.cache.bytes,
            hits: self.hit_count,
            misses: self.miss_count,
            ..Stats::default()
        };
        self.call_sites.write_stats(&mut stats);
        let free_bytes = self.suballocator.get_pooled_free_bytes() + self.skipped_bytes;
        let counted_bytes = stats.live + stats.pending + stats.cached + stats.withheld;
        stats.waste = allocated_bytes.saturating_sub(free_bytes + counted_bytes);
        stats
    }

    #[cold]
    fn defer_live_allocation(&mut self, handle: &AllocationHandle, status: WorkStatus) {
        let mut entry = DeferredFree::new(handle.get_suballocation(), Some(&handle.allocation));
        (entry.is_cacheable, entry.is_ordered) = (
            status == WorkStatus::Unordered,
            status != WorkStatus::Unordered,
        );
        entry.call_site = self.call_sites.get_unlabelled(handle.call_site);
        self.suballocator.set_charged(entry.suballocation, false);
        let blocker = match status {
            WorkStatus::Ordered(_) => Blocker::Driver,
            WorkStatus::Unordered => Blocker::Device,
            WorkStatus::Failed => Blocker::Failure,
        };
        self.defer_free(entry, blocker, false);
    }

    fn create_handle(
        &mut self,
        suballocation: Suballocation,
        request: &mut Request,
        retired: QueueIndices,
    ) -> AllocationHandle {
        let cached = self
            .sub_buffers
            .get((suballocation.range.address, request.descriptor))
            .cloned();
        self.hit_count += u64::from(cached.is_some());
        let allocation =
            cached.unwrap_or_else(|| self.create_allocation(suballocation, request, retired));
        self.record_inheritance(&allocation, retired);
        AllocationHandle::new(allocation, suballocation, request.call_site)
    }

    #[inline(always)]
    fn record_inheritance(&self, allocation: &Allocation, retired: QueueIndices) {
        let last = self.range_fences.last_indices;
        allocation.set_inheritance(match (last.main > retired.main, last.map > retired.map) {
            (_, true) => Inheritance::BothQueues,
            (true, _) => Inheritance::MainQueue,
            _ => Inheritance::None,
        });
    }

    fn create_allocation(
        &mut self,
        suballocation: Suballocation,
        request: &mut Request,
        retired: QueueIndices,
    ) -> Arc<Allocation> {
        let (range, descriptor) = (suballocation.range, request.descriptor);
        let guard_bytes = usize::from(self.rules.has_guard_pages) * get_page_size();
        // The cache colour offset stays within the padding to whole pages, so it costs no memory.
        let is_movable = descriptor.alignment == 0 && !suballocation.is_chunk();
        let slack_bytes = usize::from(is_movable) * (range.bytes - descriptor.bytes);
        let offset = self
            .rules
            .compute_cache_color_offset(range.address / range.bytes, slack_bytes);
        let buffer_range = self
            .rules
            .compute_buffer_range(descriptor, range.address + guard_bytes + offset);
        let allocation = Allocation::new(buffer_range, range, descriptor, Origin::Arena);
        if self.is_pooled(&allocation) {
            self.sub_buffers
                .insert(Arc::clone(&allocation), retired.main, &mut request.evicted);
        }
        self.miss_count += 1;
        allocation
    }

    pub(super) fn register_live_allocation(
        &mut self,
        handle: AllocationHandle,
        request: &mut Request,
        retired: QueueIndices,
    ) -> AllocationHandle {
        self.cancel_request(request);
        match request.replaced.take() {
            Some(old) => self.free_replaced(old, retired),
            None => self
                .call_sites
                .add(request.call_site, request.descriptor.bytes),
        }
        AllocationHandle {
            call_site: request.call_site,
            ..handle
        }
    }
}
