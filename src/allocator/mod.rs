//! The allocator. `docs/architecture.md` follows a request through it.
//!
//! [`AllocatorState`] makes every decision under one lock, with no driver or OS call. The entry
//! points on [`Allocator`] make those calls outside it.

mod allocate;
mod allocation_cache;
mod caching;
mod call_sites;
mod deallocate;
mod deferred_frees;
mod eviction_history;
mod growth;
mod import_owners;
mod miss_cost;
#[cfg(test)]
mod model_test;
mod range_fences;
mod raw_release;
mod rebuild_policy;
mod reclaim;
mod release;
mod relocate;
mod request;
mod resize;
mod reuse_policy;
mod segment;
mod segment_lifecycle;
mod segment_table;
mod shutdown;
mod slabs;
mod spare_capacity;
mod state;
mod sub_buffer_cache;
mod suballocator;
mod worker;

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::error::Result;
use crate::host::{Backing, HostRange, PageAllocator};
use crate::report::{Holding, Stats};
use crate::sync::{Allocation, DeviceContext};
use crate::trace::{Recorder, RowSize};
use crate::wait::{DRIVER_TIMEOUT, lock};

pub(crate) use call_sites::CallSite;
pub(crate) use growth::MemoryLimit;
pub(crate) use import_owners::OwnerQueue;
use release::PollMode;
pub(crate) use resize::ResizeOutcome;
use reuse_policy::ReusePolicy;
pub(crate) use segment::{ImportOwner, get_import_flags};
use segment_table::SegmentTable;
pub(crate) use state::AllocationHandle;
use state::AllocatorState;
pub(crate) use suballocator::{Suballocation, Suballocator};

/// Lock order: `growth_lock`, `lifecycle_lock`, an allocation's state, `segments`, `state`.
pub(crate) struct Allocator {
    /// A spin lock, because it unlocks with a plain store.
    state: SpinMutex<AllocatorState, spin::Yield>,
    segments: Mutex<SegmentTable>,
    /// Held while pooled segments are created or destroyed.
    lifecycle_lock: Mutex<()>,
    /// Held by the request that grows the arena. Other requests wait for it with a timeout.
    growth_lock: Mutex<()>,
    /// The arena's capacity, and what determined it.
    limit: MemoryLimit,
    /// While this is set, launches wait for `lifecycle_lock`.
    is_draining: AtomicBool,
    /// For each `IdleTimeout`, the main queue's retired index when a relocation last timed out
    /// waiting for a busy range.
    stalled_indices: [AtomicU64; 2],
    /// The bytes of raw buffers released since `record_raw_release_bytes` last enqueued a marker.
    unmarked_bytes: AtomicUsize,
    worker: worker::Worker,
    pub(crate) pages: Arc<PageAllocator>,
    pub(crate) context: DeviceContext,
    pub(crate) import_owners: Arc<OwnerQueue>,
    wait_timeout: Duration,
    recorder: Option<Arc<Recorder>>,
}

impl Allocator {
    pub(crate) fn new(
        context: DeviceContext,
        pages: PageAllocator,
        limit_source: Option<&'static str>,
        wait_timeout: Duration,
    ) -> Arc<Self> {
        let capacity_bytes = pages.get_capacity_bytes();
        // The capacity of a growing arena is only a limit, so it does not count as free memory.
        let max_bytes = if pages.is_growing() {
            growth::TARGET_SLACK_BYTES
        } else {
            usize::MAX
        };
        let reuse_policy = ReusePolicy::new(
            capacity_bytes.min(max_bytes),
            pages.get_backing() != Backing::Reserved,
        );
        let allocator = Self {
            state: SpinMutex::new(AllocatorState::new(
                capacity_bytes,
                context.rules,
                reuse_policy,
            )),
            growth_lock: Mutex::default(),
            limit: MemoryLimit {
                bytes: capacity_bytes,
                source: limit_source,
            },
            segments: Mutex::default(),
            lifecycle_lock: Mutex::default(),
            is_draining: false.into(),
            stalled_indices: [u64::MAX; 2].map(AtomicU64::new),
            unmarked_bytes: 0.into(),
            worker: Default::default(),
            pages: Arc::new(pages),
            recorder: Recorder::from_environment(context.rules.get_max_contiguous_bytes()),
            context,
            import_owners: Arc::default(),
            wait_timeout,
        };
        allocator.pool_free_pages(&lock(&allocator.lifecycle_lock));
        Arc::new(allocator)
    }

    pub(crate) fn get_available_bytes(&self) -> usize {
        let mut limit_bytes = self.query_available_limit().bytes;
        // On the other backings, the spare capacity of vectors is not one contiguous range.
        if self.pages.get_backing() == Backing::Reserved {
            limit_bytes = limit_bytes.saturating_add(self.get_reclaimable_bytes());
        }
        let bytes =
            self.inspect_free_ranges(|state| self.get_largest_free_range(state, limit_bytes));
        let rules = &self.context.rules;
        rules
            .get_usable_bytes(bytes)
            .min(rules.get_max_buffer_bytes())
    }

    pub(crate) fn get_stats(&self) -> Stats {
        let allocated_bytes = self.pages.get_allocated_bytes();
        let mut stats = self.lock_state().get_stats(allocated_bytes);
        (stats.capacity, stats.resident) = (
            self.pages.get_capacity_bytes(),
            self.pages.get_resident_bytes(),
        );
        stats.excess = stats.resident.saturating_sub(stats.capacity);
        stats.committed_on_demand = self.pages.get_committed_bytes();
        let segments = self.lock_segments();
        (stats.parents, stats.wrapped) = segments.get_creation_totals();
        (stats.imported, stats.driver_copies) = (
            segments.external.imported_bytes,
            segments.external.copied_bytes,
        );
        stats
    }

    pub(crate) fn has_unpinned_segments(&self) -> bool {
        self.context.rules.may_copy_segments() && self.lock_segments().external.unpinned_count > 0
    }

    pub(crate) fn reset_peak(&self) {
        self.lock_state().call_sites.reset_peak();
    }

    pub(crate) fn list_holdings(&self) -> Vec<Holding> {
        self.lock_state().call_sites.list_holdings(usize::MAX)
    }

    pub(crate) fn get_holding(&self, handle: &AllocationHandle) -> Holding {
        self.lock_state().call_sites.get_holding(handle.call_site)
    }

    pub(crate) fn set_label(&self, handle: &mut AllocationHandle, label: Cow<'static, str>) {
        let bytes = handle.allocation.get_buffer_range().bytes;
        handle.call_site = self
            .lock_state()
            .call_sites
            .set_label(handle.call_site, bytes, label);
    }

    pub(crate) fn trim(&self) -> Result<usize> {
        let resident_bytes = self.pages.get_resident_bytes();
        self.context.recycle_idle_batches(DRIVER_TIMEOUT);
        self.empty_cache();
        self.wait_for_deferred_frees();
        self.import_owners.drop_unassigned_owners();
        if self.pages.get_backing() == Backing::Reserved {
            let segments = self.lock_state().suballocator.list_segments();
            for (segment, _) in segments {
                self.destroy_segment(segment);
            }
        } else if self.pages.is_growing() {
            let lifecycle = lock(&self.lifecycle_lock);
            self.destroy_empty_segments(&lifecycle);
            self.free_unused_blocks();
        }
        let decommitted_bytes = resident_bytes.saturating_sub(self.pages.get_resident_bytes());
        let trimmed_bytes = self.pages.trim(usize::MAX)?;
        if self.pages.is_growing() && self.pages.get_backing() == Backing::Reserved {
            self.pages.shrink_to_fit();
        }
        Ok(decommitted_bytes + trimmed_bytes)
    }

    /// Returns the pages of the dedicated segment that `allocation` has, or would have.
    pub(crate) fn get_dedicated_range(&self, allocation: &Allocation) -> HostRange {
        self.pages
            .strip_guard_pages(allocation.get_allocated_range().round_to_pages())
    }

    /// Traces a mapped file, which another device would read into the arena.
    pub(crate) fn trace_mapped_file(&self, allocation: &Arc<Allocation>) {
        if let Some(recorder) = &self.recorder {
            let size = RowSize::MappedFile(allocation.get_buffer_range().bytes);
            recorder.record_allocation(Arc::as_ptr(allocation) as usize, size);
        }
    }

    #[inline]
    fn lock_state(&self) -> SpinMutexGuard<'_, AllocatorState, spin::Yield> {
        self.state.lock()
    }

    fn lock_segments(&self) -> MutexGuard<'_, SegmentTable> {
        lock(&self.segments)
    }

    /// Calls `inspect` with the state locked. On backings where a request needs a contiguous free
    /// range, first waits for segments that are being created or destroyed.
    fn inspect_free_ranges<T>(&self, inspect: impl FnOnce(&mut AllocatorState) -> T) -> T {
        let _lifecycle =
            (self.pages.get_backing() != Backing::Reserved).then(|| lock(&self.lifecycle_lock));
        inspect(&mut self.lock_state())
    }

    /// Returns the bytes of the largest free range, if the arena may hold `limit_bytes`.
    fn get_largest_free_range(&self, state: &AllocatorState, limit_bytes: usize) -> usize {
        if self.pages.get_backing() == Backing::Reserved {
            return limit_bytes.saturating_sub(state.suballocator.get_used_bytes());
        }
        let free = state.collect_free_ranges(&self.pages.list_free_resident());
        let mut new_block_bytes = 0;
        if self.pages.is_growing() {
            let mut blocks = self.pages.list_blocks();
            blocks.retain(|&block| free.gaps(&suballocator::to_offsets(block)).next().is_some());
            new_block_bytes =
                limit_bytes.saturating_sub(blocks.iter().map(|block| block.bytes).sum());
        }
        state
            .suballocator
            .get_largest_free_range(free)
            .max(new_block_bytes)
    }

    #[inline]
    fn trace_allocation(&self, allocation: &Arc<Allocation>) {
        if let Some(recorder) = &self.recorder {
            let bytes = self
                .context
                .rules
                .get_equivalent_buffer_bytes(allocation.get_descriptor());
            recorder.record_allocation(Arc::as_ptr(allocation) as usize, RowSize::Buffer(bytes));
        }
    }

    #[inline]
    fn trace_free(&self, allocation: &Arc<Allocation>) {
        if let Some(recorder) = &self.recorder {
            recorder.record_free(Arc::as_ptr(allocation) as usize);
        }
    }
}
