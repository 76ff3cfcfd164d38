//! Reclaims the spare capacity of vectors, for a request that would otherwise fail.
//!
//! A registered vector *claims* pages before it writes them, and its other pages can be reclaimed.
//! Claims and truncation both happen under the allocation's lock. Truncation moves no data.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use super::allocate::SEGMENT_CHANGE_TIMEOUT;
use super::request::Request;
use super::{AllocationHandle, Allocator};
use crate::error::{Error, Result};
use crate::host::{HostRange, get_page_size};
use crate::sync::{Allocation, AllocationState, WorkStatus};
use crate::wait::{DRIVER_TIMEOUT, lock, wait_until};

/// The initial time for which launches are blocked while a vector's commands complete.
const MIN_DRAIN_TIMEOUT: Duration = Duration::from_millis(5);

#[derive(PartialEq, Eq)]
enum TruncationOutcome {
    Truncated,
    Busy,
    Impossible,
}

fn get_key(allocation: &Arc<Allocation>) -> usize {
    Arc::as_ptr(allocation).addr()
}

fn get_spare_bytes(allocation: &Allocation) -> usize {
    match allocation.claimed_page_count.load(Acquire) as usize {
        0 => 0,
        page_count => (allocation.get_allocated_range().bytes)
            .saturating_sub(page_count.saturating_mul(get_page_size())),
    }
}

impl Allocation {
    /// Claims the first `bytes` of a registered vector, and records whether its owner is accessing
    /// its whole capacity. Returns the claimed bytes, rounded up to pages, and the capacity.
    pub(crate) fn claim_pages(&self, bytes: usize, is_accessed_whole: bool) -> (usize, usize) {
        let mut state = self.lock();
        state.flags.is_accessed_whole = is_accessed_whole;
        let page_count = bytes.div_ceil(get_page_size()).clamp(1, u32::MAX as usize);
        self.claimed_page_count.store(page_count as u32, Release);
        let capacity_bytes = self.get_buffer_range().bytes;
        (
            page_count
                .saturating_mul(get_page_size())
                .min(capacity_bytes),
            capacity_bytes,
        )
    }
}

impl Allocator {
    /// Returns whether vectors can be truncated while the host uses them.
    pub(crate) fn can_reclaim_spare_capacity(&self) -> bool {
        self.context.rules.is_host_memory && !self.context.rules.has_guards()
    }

    /// Returns the maximum spare capacity for one more vector, so that vectors rarely truncate each
    /// other.
    pub(crate) fn get_max_spare_capacity(&self) -> usize {
        let state = self.lock_state();
        state.suballocator.get_available_bytes() / (2 + state.vectors.len())
    }

    pub(crate) fn has_unused_bytes(&self, bytes: usize) -> bool {
        bytes <= self.lock_state().suballocator.get_available_bytes()
    }

    /// Makes the pages of the resizable `handle` past `claimed_bytes` reclaimable. It must be
    /// unregistered before it is resized, labelled or freed.
    pub(crate) fn register_spare_capacity(&self, handle: &AllocationHandle, claimed_bytes: usize) {
        handle.allocation.claim_pages(claimed_bytes, false);
        let (key, copy) = (get_key(&handle.allocation), handle.clone_handle());
        self.lock_state().vectors.insert(key, copy);
    }

    pub(crate) fn unregister_spare_capacity(&self, handle: &AllocationHandle) {
        let _state = handle.allocation.lock();
        handle.allocation.claimed_page_count.store(0, Release);
        self.lock_state()
            .vectors
            .remove(&get_key(&handle.allocation));
    }

    pub(super) fn get_reclaimable_bytes(&self) -> usize {
        let mut vectors = self.list_vectors();
        vectors.retain(|handle| self.can_truncate(&handle.allocation, &handle.allocation.lock()));
        vectors
            .iter()
            .map(|handle| get_spare_bytes(&handle.allocation))
            .sum()
    }

    /// Truncates the vector with the most spare capacity, preferring idle vectors. Returns `false`
    /// if the total spare capacity is too small for `request` within `limit_bytes`.
    #[cold]
    pub(super) fn reclaim_spare_capacity(
        &self,
        request: &Request,
        limit_bytes: usize,
    ) -> Result<bool> {
        let (mut drain_timeout, mut waited) = (Duration::ZERO, Duration::ZERO);
        loop {
            let spare_bytes = self.get_reclaimable_bytes();
            let other_bytes = self.lock_state().suballocator.get_used_bytes()
                - request.reserved_bytes.unwrap_or(0);
            let required_bytes = other_bytes.saturating_add(request.get_required_bytes());
            if spare_bytes == 0 || required_bytes.saturating_sub(spare_bytes) > limit_bytes {
                return Ok(false);
            }
            let mut vectors = self.list_vectors();
            vectors.sort_by_cached_key(|handle| usize::MAX - get_spare_bytes(&handle.allocation));
            let lifecycle = lock(&self.lifecycle_lock);
            let _drain = (!drain_timeout.is_zero()).then(|| self.begin_drain(&lifecycle));
            let mut outcome = TruncationOutcome::Impossible;
            wait_until(drain_timeout, || {
                outcome = self.truncate_first_idle(&vectors);
                outcome != TruncationOutcome::Busy
            });
            waited += drain_timeout;
            if outcome != TruncationOutcome::Busy {
                return Ok(outcome == TruncationOutcome::Truncated);
            } else if waited > self.wait_timeout {
                return Err(Error::from_timeout(
                    request.descriptor.bytes,
                    spare_bytes,
                    waited,
                ));
            }
            drain_timeout = waited.clamp(MIN_DRAIN_TIMEOUT, SEGMENT_CHANGE_TIMEOUT);
        }
    }

    fn list_vectors(&self) -> Vec<AllocationHandle> {
        let state = self.lock_state();
        state
            .vectors
            .values()
            .map(AllocationHandle::clone_handle)
            .collect()
    }

    /// Returns whether `allocation` can be truncated once it is idle.
    fn can_truncate(&self, allocation: &Allocation, state: &AllocationState) -> bool {
        let hazards = &state.mapping.hazards;
        // A driver that is not zero-copy would overwrite what the host is writing to a slice.
        !hazards.is_lent()
            && hazards.get_status(&self.context) != WorkStatus::Failed
            && (allocation.is_zero_copy(&self.context.rules)
                || !state.mapping.has_slice_mapped_for_writing())
    }

    fn truncate_first_idle(&self, vectors: &[AllocationHandle]) -> TruncationOutcome {
        let (mut outcome, mut polled) = (TruncationOutcome::Impossible, Vec::new());
        for handle in vectors {
            let (allocation, mut state) = (&handle.allocation, handle.allocation.lock());
            // The owner may have unregistered the allocation, which another vector may now use.
            let current = self
                .lock_state()
                .vectors
                .get(&get_key(allocation))
                .map(AllocationHandle::clone_handle);
            let Some(handle) = current.filter(|_| get_spare_bytes(allocation) > 0) else {
                continue;
            };
            state.mapping.hazards.poll(&mut polled);
            if !self.can_truncate(allocation, &state) {
                continue;
            } else if state.is_busy() || state.flags.is_accessed_whole {
                outcome = TruncationOutcome::Busy;
            } else if self.release_handles(allocation, &mut state).is_ok() {
                self.truncate(&handle);
                return TruncationOutcome::Truncated;
            }
        }
        outcome
    }

    /// Fetches the contents of the idle `allocation` to the host, and releases its handles and its
    /// dedicated segment.
    fn release_handles(&self, allocation: &Allocation, state: &mut AllocationState) -> Result<()> {
        if state.handles.is_some() {
            state.fetch_and_unmap(allocation, &self.context)?;
        }
        (state.mapping.hazards.iter_fences()).try_for_each(|fence| fence.wait())?;
        drop(state.detach());
        let range = allocation.get_allocated_range();
        if self.lock_state().suballocator.is_pooled(range.address) {
            return Ok(());
        }
        self.destroy_dedicated_segment(range, DRIVER_TIMEOUT)
    }

    /// Frees the spare capacity. The caller must have locked the allocation, and released its
    /// handles.
    fn truncate(&self, handle: &AllocationHandle) {
        let allocation = &handle.allocation;
        let (old_bytes, range) = (
            allocation.get_buffer_range().bytes,
            allocation.get_allocated_range(),
        );
        let bytes = range.bytes - get_spare_bytes(allocation);
        self.trace_free(allocation);
        let mut state = self.lock_state();
        let was_cached = state.sub_buffers.remove(allocation);
        allocation.truncate(bytes);
        let displaced = was_cached.then(|| state.sub_buffers.replace(Arc::clone(allocation)));
        state.call_sites.resize(handle.call_site, old_bytes, bytes);
        state.free_range(HostRange::from(range.address + bytes..range.end()).into());
        drop((state, displaced));
        self.trace_allocation(allocation);
    }
}
