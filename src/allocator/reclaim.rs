//! Reclaims memory for a request that found no free range, or builds its error.

use std::mem::DropGuard;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::allocate::SEGMENT_CHANGE_TIMEOUT;
use super::deferred_frees::Blocker;
use super::growth::GrowthOutcome;
use super::request::Request;
use super::reuse_policy::ReusePolicy;
use super::state::AllocatorState;
use super::{Allocator, MemoryLimit, PollMode};
use crate::device::SizeClass;
use crate::error::{Error, Result};
use crate::host::{Backing, CommitLimit, HostRange};
use crate::sync::Allocation;
use crate::wait::{Backoff, DRIVER_TIMEOUT};

const MAX_REPORTED_HOLDINGS: usize = 3;

/// A request waits for the device about as long as moving the arena's pages would take.
const DEVICE_TIMEOUT_PER_MIB: Duration = Duration::from_micros(100);
const MIN_DEVICE_TIMEOUT: Duration = Duration::from_millis(5);

/// How long a request waits for the device before the arena grows past its target. This throttles a
/// host that runs ahead of the device.
const GROWTH_TIMEOUT: Duration = Duration::from_millis(100);

/// [`GROWTH_TIMEOUT`] for a raw buffer, whose reuse always waits for the device on some drivers.
/// After one such timeout, requests do not wait until the device has made progress.
const RAW_GROWTH_TIMEOUT: Duration = Duration::from_secs(1);

/// If other threads keep allocating the memory that a request has added, the request continues with
/// the other steps after this many attempts.
const MAX_GROWTH_COUNT: usize = 16;

/// A pooled segment that is added because dedicated segments are busy has this many times their
/// bytes and the request's.
const OVERCOMMIT_SEGMENT_FACTOR: usize = 4;

/// Ordered from the cheapest to the most expensive.
enum ReclaimStep {
    Pause,
    EvictHalf,
    Grow,
    DestroySegments(Vec<HostRange>),
    RaiseLimit(CommitLimit),
    /// Adds a pooled segment of this many bytes, within this commit limit.
    AddPooledSegment(usize, CommitLimit),
    WaitForDevice,
    /// Truncates a vector. The request fails if the vectors have too little spare capacity.
    ReclaimSpareCapacity,
}

struct RetryState {
    limit: CommitLimit,
    /// Less than the capacity once host memory has limited the arena's growth.
    memory_limit: MemoryLimit,
    can_grow: bool,
    growth_count: usize,
    /// Whether to grow instead of evicting, because the cache would then hold a whole loop.
    keeps_cache: bool,
    start_time: Instant,
    has_destroyed_empty_segments: bool,
    has_added_segment: bool,
    /// Destruction has been attempted for the segments below this address.
    next_segment_address: usize,
    /// Only a new minimum counts as progress, so that other threads' frees do not extend the
    /// timeout.
    min_pending_bytes: usize,
    progress_time: Instant,
}

impl Allocator {
    /// Reserves the bytes of `request`, and calls `attempt` after each reclaim step until it
    /// succeeds.
    pub(super) fn allocate_with_retry<T>(
        self: &Arc<Self>,
        request: &mut Request,
        mut attempt: impl FnMut(&mut Request, CommitLimit) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut request = DropGuard::new(request, |request| {
            self.lock_state().cancel_request(request);
            self.start_worker(false);
        });
        let (mut retry, mut backoff) = (RetryState::new(self, &request), Backoff::default());
        loop {
            let mut state = self.lock_state();
            let has_budget = state.reserve_budget(&mut request)
                || matches!(request.class, SizeClass::SlabChunk(_));
            let can_proceed = state.can_proceed(&request);
            drop(state);
            if has_budget
                && can_proceed
                && let Some(result) = attempt(&mut request, retry.limit).or_else(|error| {
                    self.handle_host_memory_error(error, &request, &mut retry)
                        .map(|()| None)
                })?
            {
                return Ok(result);
            }
            let now = Instant::now();
            let step = self.inspect_free_ranges(|state| {
                state.free_skipped_ranges(u64::MAX);
                if !self.is_satisfiable(state, &mut request, retry.memory_limit) {
                    return ReclaimStep::ReclaimSpareCapacity;
                }
                state.enqueue_waiter(&mut request);
                if !can_proceed {
                    retry.progress_time = now;
                    return ReclaimStep::Pause;
                }
                retry.select_step(state, self, &request, now)
            });
            let has_waited = matches!(step, ReclaimStep::Pause | ReclaimStep::WaitForDevice);
            match step {
                ReclaimStep::Pause => backoff.pause(),
                ReclaimStep::EvictHalf => self.lock_state().evict_half_of_cache(),
                ReclaimStep::Grow => match self.grow_arena(&request, retry.growth_count == 0) {
                    Ok(outcome) => retry.record_growth(outcome),
                    Err(error) => self.handle_host_memory_error(error, &request, &mut retry)?,
                },
                ReclaimStep::ReclaimSpareCapacity => {
                    self.recheck_quarantined();
                    if !self.reclaim_spare_capacity(&request, retry.memory_limit.bytes)? {
                        self.check_satisfiable(&mut request, retry.memory_limit)?;
                    }
                }
                ReclaimStep::DestroySegments(segments) => {
                    for segment in segments {
                        self.destroy_segment(segment);
                    }
                }
                ReclaimStep::RaiseLimit(limit) => retry.limit = limit,
                ReclaimStep::AddPooledSegment(bytes, limit) => {
                    self.add_pooled_segment(bytes, limit)
                }
                ReclaimStep::WaitForDevice => {
                    self.check_timeout(&mut request, &mut retry)?;
                    backoff.pause();
                }
            }
            // A full pass is linear in the number of deferred frees, so it runs only after a wait.
            self.process_deferred_frees(if has_waited {
                PollMode::All
            } else {
                PollMode::UntilBlocked
            });
        }
    }

    /// Converts `Error::ExceedsHostMemory` in a growing arena into a lower `retry.memory_limit`.
    /// Fails in every other case, and if that limit is already reached.
    fn handle_host_memory_error(
        &self,
        error: Error,
        request: &Request,
        retry: &mut RetryState,
    ) -> Result<()> {
        let Error::ExceedsHostMemory { limited_by, .. } = error else {
            return Err(error);
        };
        let (bytes, source) = (self.pages.get_resident_bytes(), Some(limited_by));
        if !self.pages.is_growing() {
            return Err(error);
        } else if bytes >= retry.memory_limit.bytes {
            let limit = MemoryLimit { bytes, source };
            return Err(self.build_oom_error(&self.lock_state(), request, limit));
        }
        retry.record_growth(GrowthOutcome::Limited(MemoryLimit { bytes, source }));
        Ok(())
    }

    fn check_satisfiable(&self, request: &mut Request, limit: MemoryLimit) -> Result<()> {
        self.inspect_free_ranges(|state| {
            if self.is_satisfiable(state, request, limit) {
                Ok(())
            } else {
                Err(self.build_allocation_error(state, request, limit))
            }
        })
    }

    /// Returns `false` if live allocations leave too few bytes for `request`, so that the caller
    /// fails without evicting the cache or waiting.
    fn is_satisfiable(
        &self,
        state: &mut AllocatorState,
        request: &mut Request,
        limit: MemoryLimit,
    ) -> bool {
        if !state.suballocator.is_within_budget(0)
            && state.deferred_frees.get_quarantined_bytes() > 0
        {
            // The request's reservation included memory that has since been quarantined.
            state.cancel_request(request);
        }
        let has_dropped =
            !state.cache.is_empty() || state.deferred_frees.count(&Blocker::PENDING) > 0;
        let may_free_chunk = has_dropped && matches!(request.class, SizeClass::SlabChunk(_));
        may_free_chunk
            || state.reserve_budget(request)
                && match self.pages.get_backing() {
                    Backing::Reserved => {
                        limit.bytes == self.limit.bytes
                            || state.suballocator.get_used_bytes() <= limit.bytes
                    }
                    _ => {
                        request.get_required_bytes()
                            <= self.get_largest_free_range(state, limit.bytes)
                    }
                }
    }

    fn check_timeout(&self, request: &mut Request, retry: &mut RetryState) -> Result<()> {
        let (now, backing, mut state) =
            (Instant::now(), self.pages.get_backing(), self.lock_state());
        // Free ranges merge across an empty segment once its commands have completed. On the heap
        // backing, an image has to wait for any segment to become idle.
        let blocking_bytes: usize = if self
            .context
            .rules
            .needs_dedicated_segment(request.descriptor)
            && backing == Backing::Heap
        {
            state
                .suballocator
                .list_segments()
                .iter()
                .map(|(segment, _)| segment.bytes)
                .sum()
        } else {
            state
                .suballocator
                .list_empty_segments()
                .iter()
                .map(|segment| segment.bytes)
                .sum()
        };
        let pending_bytes = state.deferred_frees.get_pending_bytes() + blocking_bytes;
        let waited = now - retry.progress_time;
        // With no pending bytes, only another thread's request or segment change blocks this one.
        let margin = if pending_bytes == 0 {
            SEGMENT_CHANGE_TIMEOUT
        } else {
            MIN_DEVICE_TIMEOUT
        };
        if pending_bytes < retry.min_pending_bytes {
            (retry.min_pending_bytes, retry.progress_time) = (pending_bytes, now);
        } else if pending_bytes == 0 && backing != Backing::Reserved {
            return Err(self.build_allocation_error(&mut state, request, retry.memory_limit));
        } else if waited > self.wait_timeout.saturating_add(margin) {
            state.quarantine_deferred_frees();
            return Err(Error::from_timeout(
                request.descriptor.bytes,
                pending_bytes,
                waited,
            ));
        }
        // Segments that were busy may be idle by now.
        (retry.next_segment_address, retry.limit) = (0, CommitLimit::AfterDecommit);
        retry.can_grow = self.pages.is_growing();
        Ok(())
    }

    #[cold]
    fn build_allocation_error(
        &self,
        state: &mut AllocatorState,
        request: &mut Request,
        limit: MemoryLimit,
    ) -> Error {
        let is_reserved = request.reserved_bytes.is_some();
        state.cancel_request(request);
        let free = limit
            .bytes
            .saturating_sub(state.suballocator.get_used_bytes());
        if is_reserved && limit.source.is_none() && request.get_required_bytes() <= free {
            return Error::Fragmented {
                requested: request.descriptor.bytes,
                free,
                largest_hole: self.get_largest_free_range(state, limit.bytes),
            };
        }
        self.build_oom_error(state, request, limit)
    }

    fn build_oom_error(
        &self,
        state: &AllocatorState,
        request: &Request,
        limit: MemoryLimit,
    ) -> Error {
        let rules = &self.context.rules;
        let padding = rules.get_padding_bytes(request.descriptor);
        let largest_bytes = self.get_largest_free_range(state, limit.bytes);
        Error::OutOfMemory {
            requested: request.descriptor.bytes,
            padding,
            available: rules
                .get_usable_bytes(largest_bytes)
                .saturating_sub(padding)
                + request.existing_bytes,
            capacity: limit.bytes,
            limited_by: limit.source,
            withheld: state.deferred_frees.get_quarantined_bytes(),
            largest_holders: state.call_sites.list_holdings(MAX_REPORTED_HOLDINGS),
        }
    }
}

impl RetryState {
    fn new(allocator: &Allocator, request: &Request) -> Self {
        let rules = &allocator.context.rules;
        let descriptor = request.descriptor;
        let now = Instant::now();
        let is_dedicated =
            rules.max_pooled_segment_bytes == 0 || rules.needs_dedicated_segment(descriptor);
        let mut state = allocator.lock_state();
        let can_grow = allocator.pages.is_growing();
        let mut cache_bytes = state.suballocator.get_available_bytes();
        if can_grow {
            let budget_bytes = ReusePolicy::get_budget(state.call_sites.get_peak_bytes());
            cache_bytes = cache_bytes.min(state.miss_cost.scale_budget(budget_bytes));
        }
        let free_bytes = cache_bytes.saturating_sub(state.cache.bytes);
        let keeps_cache = is_dedicated && state.cache.evictions.record_miss(descriptor, free_bytes);
        let is_chunk = matches!(request.class, SizeClass::SlabChunk(_));
        let limit = if keeps_cache {
            // Pages may be moved once, so that a loop stops evicting its own segments.
            CommitLimit::AfterDecommit
        } else if descriptor.object.is_image() || is_chunk && !can_grow {
            // Committing new pages costs less than the evictions that would free them.
            CommitLimit::WithinCapacity
        } else {
            CommitLimit::None
        };
        Self {
            limit,
            memory_limit: allocator.limit,
            can_grow,
            growth_count: 0,
            keeps_cache,
            start_time: now,
            has_destroyed_empty_segments: false,
            has_added_segment: false,
            next_segment_address: 0,
            min_pending_bytes: usize::MAX,
            progress_time: now,
        }
    }

    fn record_growth(&mut self, outcome: GrowthOutcome) {
        self.growth_count += 1;
        self.can_grow = self.growth_count < MAX_GROWTH_COUNT;
        match outcome {
            GrowthOutcome::Pooled => {}
            GrowthOutcome::Unpooled => self.limit = CommitLimit::AfterDecommit,
            GrowthOutcome::Limited(limit) => (self.can_grow, self.memory_limit) = (false, limit),
        }
    }

    fn select_step(
        &mut self,
        state: &mut AllocatorState,
        allocator: &Allocator,
        request: &Request,
        now: Instant,
    ) -> ReclaimStep {
        let rules = &allocator.context.rules;
        let capacity_bytes = self.memory_limit.bytes;
        // Other threads can keep adding deferred frees, so `timeout` also bounds the request's age.
        let should_wait_for = |blocker, timeout| {
            now - self.start_time < timeout
                && state.deferred_frees.has_recent(blocker, timeout, now)
        };
        let device_timeout =
            MIN_DEVICE_TIMEOUT + DEVICE_TIMEOUT_PER_MIB * (capacity_bytes >> 20).min(2048) as u32;
        let required_bytes = request.get_required_bytes();
        let pooled_free_bytes = state.suballocator.get_pooled_free_bytes();
        let mut segments = state
            .suballocator
            .list_segments()
            .into_iter()
            .map(|(segment, _)| segment);
        let next_segment = segments.find(|segment| segment.address >= self.next_segment_address);
        let needs_dedicated_segment = rules.needs_dedicated_segment(request.descriptor);

        if should_wait_for(Blocker::Driver, DRIVER_TIMEOUT) {
            return ReclaimStep::Pause;
        } else if self.can_grow && request.reserved_bytes.is_some() {
            let bytes = allocator
                .pages
                .get_allocated_bytes()
                .saturating_add(required_bytes);
            let first_sequence = state.deferred_frees.get_first_sequence(Blocker::Device);
            let timeout = if !request.descriptor.object.is_raw() {
                GROWTH_TIMEOUT
            } else if first_sequence == state.stalled_free_sequence {
                Duration::ZERO
            } else {
                RAW_GROWTH_TIMEOUT
            };
            if self.keeps_cache {
                return ReclaimStep::Grow;
            } else if !state.cache.is_empty() {
                return ReclaimStep::EvictHalf;
            } else if !state.exceeds_growth_target(bytes) {
                return ReclaimStep::Grow;
            } else if should_wait_for(Blocker::Device, timeout.min(allocator.wait_timeout)) {
                return ReclaimStep::Pause;
            }
            state.stalled_free_sequence = first_sequence;
            state.reuse_policy.record_overflow();
            return ReclaimStep::Grow;
        } else if let Some(segment) =
            next_segment.filter(|_| needs_dedicated_segment && pooled_free_bytes >= required_bytes)
        {
            // Otherwise images evict each other on every pass, while a pooled segment is mostly
            // free.
            self.next_segment_address = segment.end();
            return ReclaimStep::DestroySegments(vec![segment]);
        } else if !state.cache.is_empty() {
            return ReclaimStep::EvictHalf;
        } else if request.reserved_bytes.is_none() {
            return ReclaimStep::WaitForDevice;
        } else if !std::mem::replace(&mut self.has_destroyed_empty_segments, true) {
            return ReclaimStep::DestroySegments(state.suballocator.list_empty_segments());
        } else if self.limit < CommitLimit::WithinCapacity {
            return ReclaimStep::RaiseLimit(CommitLimit::WithinCapacity);
        } else if should_wait_for(Blocker::Device, device_timeout.min(allocator.wait_timeout)) {
            return ReclaimStep::Pause;
        } else if self.limit < CommitLimit::AfterDecommit {
            state.reuse_policy.record_overflow();
            return ReclaimStep::RaiseLimit(CommitLimit::AfterDecommit);
        } else if let Some(segment) = next_segment {
            self.next_segment_address = segment.end();
            return ReclaimStep::DestroySegments(vec![segment]);
        }

        // A range in a pooled segment would be reused immediately after the arena's own commands,
        // so a request overcommits instead of waiting for a dedicated segment too. The overcommit
        // is reclaimed once those segments are idle. A request for an image or a raw buffer does
        // wait for other images and raw buffers, or a loop of them would overcommit permanently.
        let must_wait_for =
            |allocation: &Allocation| needs_dedicated_segment && !allocation.is_sub_buffer();
        let ordered = state.deferred_frees.iter_pending(0).filter(|entry| {
            entry.is_ordered && !entry.allocation.as_deref().is_some_and(must_wait_for)
        });
        let ordered_bytes: usize = ordered
            .map(|entry| entry.suballocation.range.round_to_pages().bytes)
            .sum();
        let dedicated_bytes = if rules.max_pooled_segment_bytes > 0 {
            ordered_bytes.min(capacity_bytes)
        } else {
            0
        };
        let limit = CommitLimit::Overcommit(pooled_free_bytes + dedicated_bytes);
        if dedicated_bytes > 0
            && !needs_dedicated_segment
            && request.existing_bytes == 0
            && !std::mem::replace(&mut self.has_added_segment, true)
        {
            let bytes =
                (dedicated_bytes + required_bytes).saturating_mul(OVERCOMMIT_SEGMENT_FACTOR);
            let max_bytes = (state.suballocator.get_available_bytes() + required_bytes)
                .min(rules.max_pooled_segment_bytes);
            ReclaimStep::AddPooledSegment(bytes.min(max_bytes), limit)
        } else if self.limit < limit {
            ReclaimStep::RaiseLimit(limit)
        } else {
            ReclaimStep::WaitForDevice
        }
    }
}
