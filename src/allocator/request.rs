//! An allocation request, its budget reservation, and its position in the wait queue.

use std::sync::Arc;
use std::time::Instant;

use super::AllocationHandle;
use super::call_sites::CallSiteId;
use super::state::AllocatorState;
use crate::device::{AllocationDescriptor, SizeClass};
use crate::host::HostRange;
use crate::sync::Allocation;

pub(super) struct Request {
    pub(super) descriptor: AllocationDescriptor,
    pub(super) class: SizeClass,
    pub(super) call_site: CallSiteId,
    /// An unused allocation on a busy range. If this is set, the request accepts only an idle
    /// range, and then frees this allocation.
    pub(super) replaced: Option<AllocationHandle>,
    /// The pages of an allocation that is being resized.
    pub(super) resized: Option<HostRange>,
    /// The bytes of the allocation that is being resized or replaced.
    pub(super) existing_bytes: usize,
    pub(super) reserved_bytes: Option<usize>,
    /// The request's sequence number in the wait queue.
    pub(super) ticket: Option<u64>,
    /// The time at which a request for a raw buffer missed the cache, and the resident bytes then.
    pub(super) miss_start: Option<(Instant, usize)>,
    /// Evicted sub-buffers. They are dropped with the request, and therefore outside the lock.
    pub(super) evicted: Vec<Arc<Allocation>>,
}

impl Request {
    pub(super) fn new(
        descriptor: AllocationDescriptor,
        class: SizeClass,
        call_site: CallSiteId,
    ) -> Self {
        Self {
            descriptor,
            class,
            call_site,
            replaced: None,
            resized: None,
            existing_bytes: 0,
            reserved_bytes: None,
            ticket: None,
            miss_start: None,
            evicted: Vec::new(),
        }
    }

    /// Returns the bytes of free pages that the request needs, unless a slab has a chunk for it.
    pub(super) fn get_required_bytes(&self) -> usize {
        self.class
            .get_page_range_bytes()
            .saturating_sub(self.existing_bytes)
    }
}

impl AllocatorState {
    /// Reserves the required bytes of `request` if necessary. Returns whether they are reserved.
    pub(super) fn reserve_budget(&mut self, request: &mut Request) -> bool {
        let bytes = request.get_required_bytes();
        if request.reserved_bytes.is_none() && self.suballocator.reserve_budget(bytes) {
            request.reserved_bytes = Some(bytes);
        }
        request.reserved_bytes.is_some()
    }

    pub(super) fn enqueue_waiter(&mut self, request: &mut Request) {
        if request.ticket.is_none() {
            self.last_sequence += 1;
            self.wait_queue
                .insert(*request.ticket.insert(self.last_sequence));
        }
    }

    pub(super) fn cancel_request(&mut self, request: &mut Request) {
        self.suballocator
            .release_budget(request.reserved_bytes.take().unwrap_or(0));
        if let Some(ticket) = request.ticket.take() {
            self.wait_queue.remove(&ticket);
        }
    }

    /// Returns whether `request` may allocate now. It may overtake the first blocked request,
    /// unless that one would then also have to wait for buffers that were dropped after it blocked.
    pub(super) fn can_proceed(&self, request: &Request) -> bool {
        let first = self
            .wait_queue
            .first()
            .filter(|&&first| Some(first) != request.ticket);
        first.is_none_or(|&first| {
            let later_frees = self.deferred_frees.iter_pending(first);
            let later_bytes: usize = later_frees
                .map(|entry| entry.suballocation.range.round_to_pages().bytes)
                .sum();
            let unreserved_bytes =
                request.get_required_bytes() - request.reserved_bytes.unwrap_or(0);
            later_bytes + unreserved_bytes <= self.suballocator.get_available_bytes()
        })
    }
}
