//! Decides when allocations enter and leave the `AllocationCache`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::allocation_cache::CacheEntry;
use super::call_sites::CallSiteId;
use super::deferred_frees::{Blocker, DeferredFree};
use super::request::Request;
use super::state::AllocatorState;
use super::{AllocationHandle, Suballocation};
use crate::device::{AllocationDescriptor, SizeClass};
use crate::sync::{Allocation, QueueIndices};

impl AllocatorState {
    pub(super) fn evict_cached(&mut self, is_evicted: impl FnMut(&CacheEntry) -> bool) {
        let handles = self.cache.evict(is_evicted);
        self.defer_evicted(handles);
    }

    pub(super) fn evict_half_of_cache(&mut self) {
        let handles = self.cache.evict_half();
        self.defer_evicted(handles);
    }

    /// Returns whether the cached pooled ranges must be freed, so that a request gets its first
    /// fit.
    #[inline(always)]
    pub(super) fn needs_first_fit(
        &mut self,
        descriptor: AllocationDescriptor,
        class: SizeClass,
        call_site: CallSiteId,
    ) -> bool {
        let policy = &self.reuse_policy;
        // A new peak suggests long-lived buffers.
        self.cache.pooled_bytes > 0
            && descriptor.bytes <= self.suballocator.get_available_bytes()
            && (policy.evicts_at_new_peak() && self.call_sites.would_set_peak(descriptor.bytes)
                || policy.preserves_first_fit(self.call_sites.get_peak_bytes())
                    && self.would_displace(descriptor, class, call_site))
    }

    /// Returns whether a request would get a different address if the cached ranges were free.
    fn would_displace(
        &mut self,
        descriptor: AllocationDescriptor,
        class: SizeClass,
        call_site: CallSiteId,
    ) -> bool {
        let (SizeClass::Pages(bytes), Some(lowest_address)) =
            (class, self.cache.get_lowest_pooled_address())
        else {
            return false;
        };
        let first_fit = self.suballocator.find_first_fit(bytes);
        if self.rules.needs_dedicated_segment(descriptor) {
            false
        } else if first_fit.is_some_and(|address| address < lowest_address) {
            self.cache.contains(descriptor, call_site)
        } else {
            self.suballocator.follows_free_page(lowest_address)
                || !(self.cache).move_to_front(descriptor, call_site, lowest_address)
        }
    }

    pub(super) fn take_cached_allocation(
        &mut self,
        request: &mut Request,
        retired: QueueIndices,
    ) -> Option<AllocationHandle> {
        let prefers_idle = request.replaced.is_some();
        let call_site = self.call_sites.get_unlabelled(request.call_site);
        let handle = self
            .cache
            .take_if(request.descriptor, call_site, prefers_idle, |entry| {
                if prefers_idle && entry.handle.allocation.last_index.load(Relaxed) > retired.main {
                    return false;
                }
                self.suballocator
                    .set_charged(entry.handle.get_suballocation(), true);
                let is_within_budget = self
                    .suballocator
                    .is_within_budget(request.reserved_bytes.unwrap_or(0));
                if !is_within_budget {
                    self.suballocator
                        .set_charged(entry.handle.get_suballocation(), false);
                }
                is_within_budget
            })?;
        self.hit_count += 1;
        Some(self.register_live_allocation(handle, request, retired))
    }

    pub(super) fn try_cache(
        &mut self,
        allocation: &Arc<Allocation>,
        suballocation: Suballocation,
        indices: QueueIndices,
        call_site: CallSiteId,
        retired: QueueIndices,
    ) -> bool {
        let is_pooled = self.is_pooled(allocation);
        // Raw buffers are cached even for blocked requests, which most likely need the same size.
        if self.rules.has_guards() || !self.wait_queue.is_empty() && !allocation.is_raw() {
            return false;
        }
        let budget = self
            .reuse_policy
            .get_cache_budget(self.call_sites.get_peak_bytes());
        if is_pooled && self.cache.pooled_bytes + allocation.get_buffer_range().bytes > budget {
            if self.cache.pooled_bytes > 0 {
                self.evict_cached(|entry| entry.is_pooled);
            }
            return false;
        } else if is_pooled {
            self.reuse_policy.record_displacement();
        }
        if self.cache.is_full() {
            self.evict_half_of_cache();
        }
        self.suballocator.set_charged(suballocation, false);
        allocation.last_index.store(indices.main, Relaxed);
        let handle = AllocationHandle::new(
            Arc::clone(allocation),
            suballocation,
            self.call_sites.get_unlabelled(call_site),
        );
        self.cache
            .insert(handle, is_pooled, indices.main <= retired.main);
        true
    }

    fn defer_evicted(&mut self, handles: Vec<AllocationHandle>) {
        for handle in handles {
            let entry = DeferredFree::new(handle.get_suballocation(), Some(&handle.allocation));
            self.defer_free(entry, Blocker::Driver, false);
        }
    }
}
