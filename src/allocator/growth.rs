//! Adds memory to a growing arena when a request finds no free range.
//!
//! On the reserved backing, one longer segment replaces the last pooled segments, so buffers have
//! the offsets that first-fit would give them in a fixed arena. The other backings add a block.

use std::sync::MutexGuard;
use std::time::{Duration, Instant};

use super::Allocator;
use super::request::Request;
use super::state::AllocatorState;
use crate::error::Result;
use crate::host::{self, Backing, CommitLimit, HostRange, get_page_size};
use crate::wait::{DRIVER_TIMEOUT, lock, try_lock, wait_until};

/// The headroom of a growth step is the required total divided by this, plus [`HEADROOM_BYTES`].
const HEADROOM_DIVISOR: usize = 6;
const HEADROOM_BYTES: usize = 4 << 20;

/// The growth target is 1.25 times the peak, plus this. A request waits for the device before it
/// grows the arena past the target.
pub(super) const TARGET_SLACK_BYTES: usize = 16 << 20;

/// Growth leaves this much host memory free for the driver and the program, plus the arena's
/// maximum size divided by [`HOST_RESERVE_DIVISOR`].
const HOST_RESERVE_BYTES: usize = 32 << 20;
const HOST_RESERVE_DIVISOR: usize = 32;

/// The host's free memory may decrease by this much between `Arena::available` and the request.
const HOST_DRIFT_BYTES: usize = 8 << 20;

/// How long a request waits for busy segments to become idle. Past the growth target, the wait is
/// repeated while commands complete, up to [`MAX_DRAIN_DURATION`].
const DRAIN_TIMEOUT: Duration = Duration::from_millis(25);
const MAX_DRAIN_DURATION: Duration = Duration::from_secs(1);

/// How long a request waits for another that is growing the arena.
const CONCURRENT_GROWTH_TIMEOUT: Duration = Duration::from_millis(100);

const ADDRESS_SPACE: &str = "the process's address space";

/// The maximum number of bytes that an arena can currently hold.
#[derive(Clone, Copy)]
pub(crate) struct MemoryLimit {
    pub(crate) bytes: usize,
    /// What imposes the limit, or `None` for a capacity that the user has chosen.
    pub(crate) source: Option<&'static str>,
}

pub(super) enum GrowthOutcome {
    /// A pooled segment has a free range for the request, or the request has to try again.
    Pooled,
    /// The request can allocate pages for a dedicated segment.
    Unpooled,
    /// The arena cannot grow past this limit now.
    Limited(MemoryLimit),
}

/// The parameters of one attempt to grow the arena.
struct GrowthAttempt {
    /// The size of the free range that the attempt has to provide.
    bytes: usize,
    limit: MemoryLimit,
    /// Whether the attempt waits for busy segments.
    can_wait: bool,
    /// Whether the headroom is proportional to the arena's size, or only to the request's.
    has_full_headroom: bool,
}

impl GrowthAttempt {
    /// Returns `min_bytes` plus the headroom for an arena of `base_bytes`, capped by `max_bytes`
    /// and `self.limit`. Returns `None` if that is less than `min_bytes`.
    fn compute_size(&self, min_bytes: usize, base_bytes: usize, max_bytes: usize) -> Option<usize> {
        let bytes = add_headroom(min_bytes, base_bytes * usize::from(self.has_full_headroom));
        let bytes = bytes
            .min(max_bytes)
            .min(self.limit.bytes.saturating_sub(base_bytes));
        (bytes >= min_bytes).then_some(bytes)
    }
}

fn add_headroom(bytes: usize, base_bytes: usize) -> usize {
    let headroom_bytes = base_bytes.saturating_add(bytes) / HEADROOM_DIVISOR + HEADROOM_BYTES;
    round_down_to_page(bytes.saturating_add(headroom_bytes))
}

/// Returns the size of an arena of `resident_bytes` after it has added a range of `bytes`, with a
/// margin for the driver's objects.
pub(super) fn predict_grown_bytes(resident_bytes: usize, bytes: usize) -> usize {
    add_headroom(bytes, resident_bytes)
        .saturating_add(resident_bytes.saturating_add(HEADROOM_BYTES))
}

fn round_down_to_page(bytes: usize) -> usize {
    bytes - bytes % get_page_size()
}

fn sum_bytes(ranges: &[HostRange]) -> usize {
    ranges.iter().map(|range| range.bytes).sum()
}

impl AllocatorState {
    /// Returns whether a total of `bytes` exceeds the growth target.
    pub(super) fn exceeds_growth_target(&self, bytes: usize) -> bool {
        let peak_bytes = self.get_required_peak_bytes();
        bytes.saturating_sub(TARGET_SLACK_BYTES) > peak_bytes.saturating_add(peak_bytes / 4)
    }

    /// Returns the peak, including the bytes that waiting requests have reserved.
    fn get_required_peak_bytes(&self) -> usize {
        (self.call_sites.get_peak_bytes()).max(self.suballocator.get_used_bytes())
    }
}

impl Allocator {
    /// Returns the limit that `Arena::available` uses. Queries the OS if the arena can grow.
    pub(super) fn query_available_limit(&self) -> MemoryLimit {
        self.query_limit(HOST_DRIFT_BYTES)
    }

    /// Makes a range available for `request`. With `can_wait`, waits [`DRAIN_TIMEOUT`] for busy
    /// segments to become idle.
    #[cold]
    pub(super) fn grow_arena(&self, request: &Request, can_wait: bool) -> Result<GrowthOutcome> {
        let (rules, bytes) = (&self.context.rules, request.class.get_page_range_bytes());
        let guard = self.lock_growth(bytes);
        let lifecycle = lock(&self.lifecycle_lock);
        let state = self.lock_state();
        // A resized vector in host memory stays unpooled, so that its next resize can move its
        // pages.
        let is_pooled = bytes <= rules.max_pooled_segment_bytes
            && !rules.needs_dedicated_segment(request.descriptor)
            && (!rules.is_host_memory || request.resized.is_none());
        let is_reserved = self.pages.get_backing() == Backing::Reserved;
        let movable = (request.resized)
            .filter(|pages| is_reserved && !state.suballocator.is_pooled(pages.address));
        let can_copy = request.existing_bytes <= state.suballocator.get_available_bytes();
        if is_pooled && can_copy && state.suballocator.has_free_range(bytes) {
            return Ok(GrowthOutcome::Pooled);
        }
        // Growth that only makes up for fragmentation predicts no further growth.
        let is_fragmented = is_reserved
            && (state.reuse_policy).has_forced_relocation_at(state.get_required_peak_bytes());
        drop((state, lifecycle));
        let mut growth = GrowthAttempt {
            bytes: bytes.saturating_sub(movable.map_or(0, |pages| pages.bytes)),
            limit: self.query_limit(0),
            can_wait,
            // Without the lock, the request that holds it adds the headroom.
            has_full_headroom: guard.is_some() && !is_fragmented,
        };
        let has_grown = (can_copy || movable.is_some())
            && match (is_reserved, is_pooled) {
                (true, true) => self.extend_segments(&growth)? || self.add_segment(&growth)?,
                (true, false) => self.grow_for_dedicated_segment(&growth),
                (false, _) => self.add_block(&mut growth, is_pooled),
            };
        if !has_grown && is_reserved {
            self.pages.raise_resident_limit(growth.limit.bytes);
        }
        Ok(match (has_grown, is_pooled) {
            (true, true) => GrowthOutcome::Pooled,
            (true, false) => GrowthOutcome::Unpooled,
            (false, _) => GrowthOutcome::Limited(growth.limit),
        })
    }

    /// Locks `growth_lock`. Returns `None` if that times out and the host certainly has `bytes`
    /// free for a concurrent growth.
    fn lock_growth(&self, bytes: usize) -> Option<MutexGuard<'_, ()>> {
        let mut guard = None;
        wait_until(CONCURRENT_GROWTH_TIMEOUT, || {
            guard = try_lock(&self.growth_lock);
            guard.is_some()
        });
        guard.or_else(|| {
            let required_bytes =
                add_headroom(bytes, 0).saturating_add(self.pages.get_committing_bytes());
            let limit = self.query_limit(required_bytes);
            let is_host_memory_low =
                limit.bytes < self.limit.bytes && limit.bytes <= self.pages.get_resident_bytes();
            is_host_memory_low.then(|| lock(&self.growth_lock))
        })
    }

    fn query_limit(&self, margin_bytes: usize) -> MemoryLimit {
        let (mut limit, resident_bytes) = (self.limit, self.pages.get_resident_bytes());
        if !self.pages.is_growing() || resident_bytes >= limit.bytes {
            return limit;
        }
        // A driver that is not zero-copy also keeps its copy in host memory, unless the device is
        // discrete.
        let is_integrated = self
            .context
            .devices
            .iter()
            .any(|device| !device.is_discrete);
        let copy_count = 1 + usize::from(is_integrated && !self.context.rules.is_zero_copy);
        let address_gap = (self.pages.get_backing() != Backing::Reserved)
            .then(host::query_largest_address_gap)
            .flatten()
            .map(|bytes| (bytes, ADDRESS_SPACE));
        for (free_bytes, source) in host::query_free_memory().into_iter().chain(address_gap) {
            let total_bytes = resident_bytes.saturating_add(free_bytes);
            let reserve_bytes = HOST_RESERVE_BYTES + total_bytes / HOST_RESERVE_DIVISOR;
            let usable_bytes =
                free_bytes.saturating_sub(reserve_bytes.saturating_add(margin_bytes));
            let bytes =
                resident_bytes.saturating_add(round_down_to_page(usable_bytes / copy_count));
            if bytes < limit.bytes {
                let source = Some(source);
                limit = MemoryLimit { bytes, source };
            }
        }
        limit
    }

    /// Replaces the last pooled segments with one in which the request fits. Returns whether memory
    /// was added or segments were merged.
    fn extend_segments(&self, growth: &GrowthAttempt) -> Result<bool> {
        let bytes = growth.bytes;
        let max_bytes = self.context.rules.max_pooled_segment_bytes;
        let mut segments = self.lock_state().suballocator.list_last_adjacent_segments();
        self.retain_last_idle_segments(&mut segments, growth.can_wait);
        let missing_bytes = loop {
            if segments.is_empty() {
                return Ok(false);
            }
            let missing_bytes = self
                .lock_state()
                .suballocator
                .get_missing_bytes(&segments, bytes);
            if sum_bytes(&segments) + missing_bytes <= max_bytes {
                break missing_bytes;
            }
            segments.remove(0);
        };
        let (allocated_bytes, mut extension) = (self.pages.get_allocated_bytes(), None);
        if missing_bytes > 0 {
            let address = segments[0].address + sum_bytes(&segments);
            let max_bytes = max_bytes - sum_bytes(&segments);
            if let Some(bytes) = growth.compute_size(missing_bytes, allocated_bytes, max_bytes) {
                self.pages.raise_resident_limit(allocated_bytes + bytes);
                extension = self.pages.allocate_at(HostRange { address, bytes })?;
            }
        }
        if extension.is_none() && (missing_bytes > 0 || segments.len() == 1) {
            return Ok(false);
        }
        let lifecycle = lock(&self.lifecycle_lock);
        let _drain = self.begin_drain(&lifecycle);
        if growth.can_wait {
            self.wait_until_idle(&segments, allocated_bytes + bytes);
        }
        self.retain_last_idle_segments(&mut segments, false);
        let is_merged = segments.len() + usize::from(extension.is_some()) > 1
            && self.merge_segments(&lifecycle, &segments, extension);
        Ok(is_merged
            || extension.is_some_and(|pages| self.create_pooled_segment(&lifecycle, pages)))
    }

    /// Destroys the empty segments, and adds a separate pooled segment.
    fn add_segment(&self, growth: &GrowthAttempt) -> Result<bool> {
        let destroyed_bytes = self.destroy_empty_segments(&lock(&self.lifecycle_lock));
        let allocated_bytes = self.pages.get_allocated_bytes();
        let Some(bytes) = self.compute_segment_size(growth, destroyed_bytes, allocated_bytes)
        else {
            return Ok(false);
        };
        self.pages.raise_resident_limit(allocated_bytes + bytes);
        let pages = self
            .pages
            .allocate_splittable(bytes, CommitLimit::AfterDecommit)?;
        Ok(pages
            .is_some_and(|pages| self.create_pooled_segment(&lock(&self.lifecycle_lock), pages)))
    }

    /// Returns the size of a new segment or block. If possible it is at least `destroyed_bytes`, so
    /// that the arena's size converges.
    fn compute_segment_size(
        &self,
        growth: &GrowthAttempt,
        destroyed_bytes: usize,
        kept_bytes: usize,
    ) -> Option<usize> {
        let min_bytes = growth.bytes;
        let max_bytes = match self.context.rules.max_pooled_segment_bytes {
            max_bytes if max_bytes >= min_bytes => max_bytes,
            _ => usize::MAX,
        };
        let compute_size = |bytes| growth.compute_size(bytes, kept_bytes, max_bytes);
        compute_size(min_bytes.max(destroyed_bytes)).or_else(|| compute_size(min_bytes))
    }

    /// Only raises the resident limit: the request commits its own pages.
    fn grow_for_dedicated_segment(&self, growth: &GrowthAttempt) -> bool {
        let segments = self.lock_state().suballocator.list_segments();
        let pooled_bytes: usize = segments.iter().map(|(segment, _)| segment.bytes).sum();
        let required_bytes = self
            .pages
            .get_allocated_bytes()
            .saturating_add(growth.bytes);
        let bytes = add_headroom(required_bytes.saturating_sub(pooled_bytes), 0);
        self.pages
            .raise_resident_limit(bytes.saturating_add(pooled_bytes).min(growth.limit.bytes));
        required_bytes <= growth.limit.bytes
    }

    /// Frees the unused blocks. Heap blocks are kept while a driver's batch may reference them,
    /// since freeing unmaps them.
    pub(super) fn free_unused_blocks(&self) {
        if self.pages.get_backing() != Backing::Heap
            || self.context.recycle_idle_batches(DRIVER_TIMEOUT)
                && !self.context.has_unrecyclable_queue()
        {
            self.pages.shrink_to_fit();
        }
    }

    /// Frees the empty blocks, and adds one in which the request fits.
    fn add_block(&self, growth: &mut GrowthAttempt, is_pooled: bool) -> bool {
        let lifecycle = lock(&self.lifecycle_lock);
        let (min_bytes, old_bytes) = (growth.bytes, self.pages.get_resident_bytes());
        if is_pooled || min_bytes > growth.limit.bytes.saturating_sub(old_bytes) {
            let segments = self.lock_state().suballocator.list_empty_segments();
            if growth.can_wait {
                self.wait_until_idle(&segments, old_bytes.saturating_add(min_bytes));
            }
            self.destroy_empty_segments(&lifecycle);
        }
        self.free_unused_blocks();
        let kept_bytes = self.pages.get_resident_bytes();
        growth.limit = self.query_limit(0);
        let Some(bytes) = self.compute_segment_size(growth, old_bytes - kept_bytes, kept_bytes)
        else {
            return false;
        };
        let block = self
            .pages
            .add_block(bytes)
            .or_else(|_| self.pages.add_block(min_bytes));
        let Ok(Some(block)) = block else {
            let (bytes, source) = (kept_bytes, Some(ADDRESS_SPACE));
            growth.limit = MemoryLimit { bytes, source };
            return false;
        };
        if is_pooled {
            return self.create_pooled_segment(&lifecycle, block);
        }
        self.pages.free_pages(block);
        true
    }

    /// Keeps the `segments` after the last one that is lent or retained, or that is busy unless
    /// `keeps_busy`.
    fn retain_last_idle_segments(&self, segments: &mut Vec<HostRange>, keeps_busy: bool) {
        let is_in_use = |&segment: &HostRange| {
            self.list_busy_fences(segment)
                .is_none_or(|fences| !keeps_busy && !fences.is_empty())
        };
        let in_use_count = segments
            .iter()
            .rposition(is_in_use)
            .map_or(0, |index| index + 1);
        segments.drain(..in_use_count);
    }

    /// Waits for `segments` to become idle. `fallback_bytes` is the arena's size if they stay busy.
    fn wait_until_idle(&self, segments: &[HostRange], fallback_bytes: usize) {
        let is_idle = |&segment: &HostRange| self.poll_is_idle(segment);
        let exceeds_target = self.lock_state().exceeds_growth_target(fallback_bytes);
        let (queue, start_time) = (&self.context.main_queue, Instant::now());
        loop {
            let retired_index = queue.get_retired_index();
            if wait_until(DRAIN_TIMEOUT, || segments.iter().all(is_idle))
                || !exceeds_target
                || queue.get_retired_index() == retired_index
                || start_time.elapsed() > MAX_DRAIN_DURATION
            {
                return;
            }
        }
    }
}
