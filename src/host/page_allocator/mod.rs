//! Allocates page ranges by first-fit, and commits and decommits them through a memory provider.

mod growth;
#[cfg(feature = "layer")]
mod on_fault;
mod resize;

use std::mem;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use rangemap::RangeSet;

use super::guard::{GuardMode, RangeGuard};
use super::providers::blocks::Blocks;
use super::providers::{MemoryProvider, driver, heap, reserved};
use super::residency::{CommitLimit, Residency, count_pages};
use super::{Backing, HostRange, check_host_memory, get_page_size};
use crate::error::Result;
use crate::placement::{Block, FirstFit};
use crate::wait::{lock, try_lock};

const HOST_CHECK_INTERVAL_BYTES: usize = 16 << 20;

/// Ranges that may be suballocated end within this multiple of the capacity from the base address.
const SPLITTABLE_CAPACITY_FACTOR: u64 = 2;

/// When a page allocator's pages become resident.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CommitPolicy {
    /// When the allocator is created.
    Eager,
    /// When the allocator grows, by raising its resident limit or by adding a block.
    OnGrowth,
    /// On first access. Pages count as resident from their allocation.
    OnFault,
}

/// Allocates ranges of whole pages, which may be freed in parts. No lock is held during a commit.
pub(crate) struct PageAllocator {
    provider: Box<dyn MemoryProvider>,
    guard: Option<RangeGuard>,
    capacity_pages: u64,
    /// The size of the address range, excluding blocks.
    address_space_pages: u64,
    is_growing: bool,
    state: Mutex<PageAllocatorState>,
    /// Held from the decision to decommit pages until the decommit completes, so that no thread
    /// commits them in between. The value is the number of bytes committed since the last check of
    /// the host's free memory.
    decommit_lock: Mutex<usize>,
    /// The total number of pages committed since creation.
    committed_page_count: AtomicU64,
    /// Bytes that are being committed, which the host may still count as free.
    committing_bytes: AtomicUsize,
    stays_mapped: AtomicBool,
}

struct PageAllocatorState {
    first_fit: FirstFit,
    residency: Residency,
    /// The targets of [`MemoryProvider::remap`]. Each is a separate OS mapping until it is
    /// decommitted.
    remapped: RangeSet<u64>,
}

/// Returns the page index below which first-fit places every range of `page_count` pages, provided
/// that at most `capacity_pages` are ever allocated. `docs/sizing.md` has the proof.
fn compute_address_bound(capacity_pages: u64, page_count: u64) -> u64 {
    let doubling_count = u64::from(page_count.next_power_of_two().ilog2());
    capacity_pages.saturating_mul(SPLITTABLE_CAPACITY_FACTOR + 1 + 3 * doubling_count)
}

fn pages_to_bytes(page_count: u64) -> usize {
    usize::try_from(page_count).map_or(usize::MAX, |page_count| {
        page_count.saturating_mul(get_page_size())
    })
}

fn bytes_to_pages(bytes: usize) -> u64 {
    bytes.div_ceil(get_page_size()) as u64
}

fn to_byte_range(pages: &Range<u64>) -> Range<usize> {
    pages_to_bytes(pages.start)..pages_to_bytes(pages.end)
}

impl PageAllocator {
    /// Creates an allocator with a capacity of `bytes`, rounded up to pages. If `backing` is
    /// `None`, it prefers the reserved backing and falls back to the heap.
    pub(crate) fn new(
        bytes: usize,
        backing: Option<Backing>,
        commit_policy: CommitPolicy,
        guard_mode: GuardMode,
    ) -> Result<Self> {
        if commit_policy == CommitPolicy::Eager {
            check_host_memory(bytes)?;
        }
        let is_growing = commit_policy == CommitPolicy::OnGrowth;
        let capacity_pages = bytes_to_pages(bytes);
        let address_space_pages = compute_address_bound(capacity_pages, capacity_pages);
        let [capacity_bytes, address_space_bytes] =
            [capacity_pages, address_space_pages].map(pages_to_bytes);
        let reserve = || {
            reserved::reserve(address_space_bytes).map(|provider| (provider, address_space_pages))
        };
        let allocate = |backing| -> Result<(Box<dyn MemoryProvider>, _)> {
            Ok(match backing {
                _ if is_growing => (Box::new(Blocks::new(backing, guard_mode)), 0),
                Backing::Driver => (
                    driver::create_address_space(capacity_bytes, guard_mode)?,
                    capacity_pages,
                ),
                _ => (heap::allocate(capacity_bytes)?, capacity_pages),
            })
        };
        let (mut provider, address_space_pages) = match backing {
            Some(Backing::Reserved) => reserve()?,
            Some(backing) => allocate(backing)?,
            None => {
                match reserved::check_address_space_limit(address_space_bytes)
                    .and_then(|()| reserve())
                {
                    Err(error) if commit_policy != CommitPolicy::OnFault => {
                        log::info!("using the heap backing: {error}");
                        allocate(Backing::Heap)?
                    }
                    result => result?,
                }
            }
        };
        let mut residency = Residency::new(if is_growing { 0 } else { capacity_pages });
        if commit_policy == CommitPolicy::OnFault {
            provider.enable_commit_on_fault();
        } else if commit_policy == CommitPolicy::Eager {
            provider.commit(to_byte_range(&(0..capacity_pages)))?;
            residency.add_free_resident(0..capacity_pages);
        }
        Ok(Self {
            provider,
            guard: RangeGuard::new(guard_mode),
            capacity_pages,
            address_space_pages,
            is_growing,
            state: Mutex::new(PageAllocatorState {
                first_fit: FirstFit::new(address_space_pages),
                residency,
                remapped: RangeSet::new(),
            }),
            decommit_lock: Mutex::new(0),
            stays_mapped: false.into(),
            committed_page_count: AtomicU64::new(0),
            committing_bytes: AtomicUsize::new(0),
        })
    }

    pub(crate) fn get_backing(&self) -> Backing {
        self.provider.get_backing()
    }

    /// Makes the drop decommit the pages where it can, and leak their address range.
    pub(crate) fn keep_mapped(&self) {
        self.stays_mapped.store(true, Relaxed);
    }

    pub(crate) fn get_capacity_bytes(&self) -> usize {
        pages_to_bytes(self.capacity_pages)
    }

    pub(crate) fn get_allocated_bytes(&self) -> usize {
        pages_to_bytes(self.lock_state().residency.get_allocated_count())
    }

    pub(crate) fn get_resident_bytes(&self) -> usize {
        let residency = &self.lock_state().residency;
        pages_to_bytes(residency.get_allocated_count() + residency.get_free_resident_count())
    }

    /// Returns the number of resident bytes above the resident limit.
    pub(crate) fn get_overcommit_bytes(&self) -> usize {
        pages_to_bytes(self.lock_state().residency.get_overcommit_count())
    }

    pub(crate) fn get_committed_bytes(&self) -> u64 {
        self.committed_page_count.load(Relaxed) * get_page_size() as u64
    }

    /// Lists the ranges that are resident and not allocated.
    pub(crate) fn list_free_resident(&self) -> Vec<HostRange> {
        let state = self.lock_state();
        state
            .residency
            .get_free_resident()
            .iter()
            .map(|pages| self.to_host_range(pages))
            .collect()
    }

    pub(crate) fn get_free_resident_bytes(&self) -> usize {
        pages_to_bytes(self.lock_state().residency.get_free_resident_count())
    }

    pub(crate) fn overlaps(&self, host: HostRange) -> bool {
        let mut ranges = self
            .list_blocks()
            .into_iter()
            .chain([self.to_host_range(&(0..self.address_space_pages))]);
        ranges.any(|range| range.overlaps(host))
    }

    /// Returns the part of `range` that its segment covers.
    pub(crate) fn strip_guard_pages(&self, range: HostRange) -> HostRange {
        self.guard
            .as_ref()
            .map_or(range, |guard| guard.strip_guard_pages(range))
    }

    /// Splits the huge pages at the edges of `pages`. Call it before creating a segment over them.
    pub(crate) fn split_huge_pages(&self, pages: HostRange) {
        self.provider
            .split_huge_pages(to_byte_range(&self.to_page_range(pages)));
    }

    /// Allocates and commits the first fit for `bytes`. Returns `None` if there is no fit, or if
    /// committing it exceeds `limit`.
    pub(crate) fn allocate_pages(
        &self,
        bytes: usize,
        limit: CommitLimit,
    ) -> Result<Option<HostRange>> {
        let pages =
            self.allocate_and_commit(limit, 0, |first_fit| first_fit.alloc(bytes_to_pages(bytes)))?;
        let range = pages.map(|pages| self.to_host_range(&pages));
        if let (Some(range), Some(guard)) = (range, &self.guard) {
            // SAFETY: segments exclude the guard pages, and `free_pages` calls `mark_freed` before
            // the range is reused.
            unsafe { guard.protect_guard_pages(range) };
        }
        Ok(range)
    }

    /// Like [`Self::allocate_pages`], but only at addresses where suballocation preserves the bound
    /// of `compute_address_bound`. It must not be used with guards.
    pub(crate) fn allocate_splittable(
        &self,
        bytes: usize,
        limit: CommitLimit,
    ) -> Result<Option<HostRange>> {
        let pages = self.allocate_and_commit(limit, 0, |first_fit| {
            let allocation = first_fit.alloc(bytes_to_pages(bytes))?;
            if allocation.range().end <= self.get_splittable_end() {
                return Some(allocation);
            }
            first_fit.free(allocation);
            None
        });
        Ok(pages?.map(|pages| self.to_host_range(&pages)))
    }

    /// Allocates each free resident range of at least `min_bytes`, in parts of at most `max_bytes`.
    pub(crate) fn allocate_free_resident(
        &self,
        min_bytes: usize,
        max_bytes: usize,
    ) -> Vec<HostRange> {
        let state = &mut *self.lock_state();
        let (mut allocated, splittable_end) = (Vec::new(), self.get_splittable_end());
        for free_range in state.residency.get_free_resident().clone() {
            let (mut start, end) = (free_range.start, free_range.end.min(splittable_end));
            if end < start + bytes_to_pages(min_bytes) {
                continue;
            }
            while let Some(allocation) = state
                .first_fit
                .alloc_at(start..end.min(start + bytes_to_pages(max_bytes)))
            {
                start = allocation.range().end;
                match state
                    .residency
                    .plan_commit(&allocation.range(), CommitLimit::None)
                {
                    Some(_) => allocated.push(self.to_host_range(&allocation.range())),
                    None => state.first_fit.free(allocation),
                }
            }
        }
        allocated
    }

    /// Frees `range`, which no segment may cover any more. Its pages stay resident until
    /// [`Self::trim_overcommit`] or [`Self::trim`] decommits them.
    pub(crate) fn free_pages(&self, range: HostRange) {
        // SAFETY: `range` is allocated, and its owner no longer refers to it.
        let mark_freed = |guard: &RangeGuard| unsafe { guard.mark_freed(range) };
        if !self.guard.as_ref().is_none_or(mark_freed) {
            let HostRange { address, bytes } = range;
            log::error!("leaking {bytes} bytes at {address:#x}: cannot unprotect the guard pages");
            return;
        }
        let mut state = self.lock_state();
        state.residency.mark_pages_free(self.to_page_range(range));
        state.free_addresses(self.to_page_range(range));
    }

    /// Decommits allocated `ranges` that nothing accesses, and keeps their addresses. Returns the
    /// number of leading ranges that the OS accepted.
    pub(crate) fn decommit_allocated(&self, ranges: &[HostRange]) -> usize {
        let _decommit_guard = lock(&self.decommit_lock);
        let to_offsets = |&range| to_byte_range(&self.to_page_range(range));
        let offsets: Vec<_> = ranges.iter().map(to_offsets).collect();
        let result = self.provider.decommit(&offsets);
        let range_count = result.map_or_else(|failure| failure.index, |()| ranges.len());
        let bytes = ranges[..range_count].iter().map(|range| range.bytes).sum();
        self.lock_state()
            .residency
            .remove_allocated(bytes_to_pages(bytes));
        range_count
    }

    /// Frees the addresses of a range that [`Self::decommit_allocated`] accepted.
    pub(crate) fn free_decommitted(&self, range: HostRange) {
        self.lock_state().free_addresses(self.to_page_range(range));
    }

    /// Decommits at most `bytes` of free resident pages, and returns the number of bytes
    /// decommitted.
    pub(crate) fn trim(&self, bytes: usize) -> Result<usize> {
        if self.get_backing() != Backing::Reserved {
            return Ok(0);
        }
        let _decommit_guard = lock(&self.decommit_lock);
        self.provider.sync_mlock_state();
        let page_count = (bytes / get_page_size()) as u64;
        let highest = self
            .lock_state()
            .residency
            .remove_highest_free_resident(page_count);
        self.decommit(&highest)?;
        Ok(pages_to_bytes(highest.iter().map(count_pages).sum()))
    }

    /// Decommits the free resident pages that were remapped or that exceed the resident limit. If
    /// another thread holds `decommit_lock`, or a decommit fails, the pages are left for the next
    /// call.
    pub(crate) fn trim_overcommit(&self) {
        let Some(_decommit_guard) = try_lock(&self.decommit_lock) else {
            return;
        };
        self.provider.sync_mlock_state();
        let mut state = self.lock_state();
        let PageAllocatorState {
            residency,
            remapped,
            ..
        } = &mut *state;
        let remapped = remapped
            .iter()
            .flat_map(|pages| residency.remove_free_resident(pages));
        let mut to_decommit: Vec<_> = remapped.collect();
        to_decommit
            .extend(residency.remove_highest_free_resident(residency.get_overcommit_count()));
        drop(state);
        let _ = self.decommit(&to_decommit);
    }

    fn lock_state(&self) -> MutexGuard<'_, PageAllocatorState> {
        lock(&self.state)
    }

    fn to_host_range(&self, pages: &Range<u64>) -> HostRange {
        HostRange {
            address: self.provider.get_base_address() + pages_to_bytes(pages.start),
            bytes: pages_to_bytes(count_pages(pages)),
        }
    }

    fn to_page_range(&self, range: HostRange) -> Range<u64> {
        let start = bytes_to_pages(range.address - self.provider.get_base_address());
        start..start + bytes_to_pages(range.bytes)
    }

    /// Allocates the range that `allocate` selects and commits it, if that is within `limit`. The
    /// first `remap_page_count` pages stay uncommitted, because the caller remaps its pages there.
    fn allocate_and_commit(
        &self,
        limit: CommitLimit,
        remap_page_count: u64,
        allocate: impl Fn(&mut FirstFit) -> Option<Block>,
    ) -> Result<Option<Range<u64>>> {
        let try_plan = |limit| {
            let mut state = self.lock_state();
            let allocation = allocate(&mut state.first_fit)?;
            let (start, commit_start) =
                (allocation.offset(), allocation.offset() + remap_page_count);
            let replaced = state.residency.remove_free_resident(&(start..commit_start));
            let pages = commit_start..allocation.range().end;
            let Some(mut plan) = state.residency.plan_commit(&pages, limit) else {
                for pages in replaced {
                    state.residency.add_free_resident(pages);
                }
                state.first_fit.free(allocation);
                return None;
            };
            plan.decommit.extend(replaced);
            Some((allocation, pages, plan))
        };
        if remap_page_count == 0 {
            let resident = try_plan(CommitLimit::None);
            if resident.is_some() || limit == CommitLimit::None {
                return Ok(resident.map(|(allocation, ..)| allocation.range()));
            }
        }
        let mut unchecked_bytes = lock(&self.decommit_lock);
        let Some((allocation, pages, plan)) = try_plan(limit) else {
            return Ok(None);
        };
        let [decommit_count, commit_count] = [&plan.decommit, &plan.commit]
            .map(|ranges| ranges.iter().map(count_pages).sum::<u64>());
        let growth_bytes = pages_to_bytes(commit_count.saturating_sub(decommit_count));
        // Decommit first, so that the resident total never exceeds the capacity.
        let prepared = self.decommit(&plan.decommit);
        let pending_bytes = self.committing_bytes.fetch_add(growth_bytes, Relaxed);
        let _committing = mem::DropGuard::new((), |()| {
            _ = self.committing_bytes.fetch_sub(growth_bytes, Relaxed)
        });
        let prepared = prepared.and_then(|()| {
            check_host_memory_for_growth(&mut unchecked_bytes, growth_bytes, pending_bytes)
        });
        drop(unchecked_bytes);

        let mut uncommitted = plan.commit.as_slice();
        let result = prepared.and_then(|()| {
            while let [gap, rest @ ..] = uncommitted {
                self.provider.commit(to_byte_range(gap))?;
                self.committed_page_count
                    .fetch_add(count_pages(gap), Relaxed);
                uncommitted = rest;
            }
            Ok(())
        });
        if let Err(error) = result {
            let mut state = self.lock_state();
            state.residency.mark_pages_free(pages);
            for gap in uncommitted {
                state.residency.remove_free_resident(gap);
            }
            state.first_fit.free(allocation);
            return Err(error);
        }
        Ok(Some(allocation.range()))
    }

    /// Decommits `pages`, which the caller has removed from the free resident set, and returns to
    /// that set the ranges that fail. The caller holds `decommit_lock`.
    fn decommit(&self, pages: &[Range<u64>]) -> Result<()> {
        if pages.is_empty() {
            return Ok(());
        }
        let result = self
            .provider
            .decommit(&pages.iter().map(to_byte_range).collect::<Vec<_>>());
        let mut state = self.lock_state();
        let decommitted_count = result
            .as_ref()
            .map_or_else(|failure| failure.index, |()| pages.len());
        for (index, pages) in pages.iter().cloned().enumerate() {
            if index < decommitted_count {
                state.remapped.remove(pages);
            } else {
                state.residency.add_free_resident(pages);
            }
        }
        result.map_err(|failure| *failure.error)
    }
}

impl PageAllocatorState {
    fn free_addresses(&mut self, pages: Range<u64>) {
        self.first_fit
            .free(self.first_fit.reconstruct_block(pages, 0));
    }
}

impl Drop for PageAllocator {
    /// Also leaks the memory if guard pages may still be protected, since the heap must not reuse
    /// them.
    fn drop(&mut self) {
        if *self.stays_mapped.get_mut() || self.guard.is_some() && self.get_allocated_bytes() > 0 {
            let _ = self.trim(usize::MAX);
            mem::forget(mem::replace(&mut self.provider, heap::create_empty()));
        }
    }
}

/// Checks the host's free memory once per `HOST_CHECK_INTERVAL_BYTES` of growth, because Linux
/// kills the process instead of failing a commit.
fn check_host_memory_for_growth(
    unchecked_bytes: &mut usize,
    bytes: usize,
    pending_bytes: usize,
) -> Result<()> {
    *unchecked_bytes += bytes;
    if bytes > 0 && *unchecked_bytes >= HOST_CHECK_INTERVAL_BYTES {
        check_host_memory(bytes.saturating_add(pending_bytes))?;
        *unchecked_bytes = 0;
    }
    Ok(())
}
