//! The layer's page pool, for applications that own their `cl_mem` handles.
//!
//! The library does not see such an application's commands, so it cannot reuse a handle. It reuses
//! the pages, once the layer has dropped the buffer and the driver has destroyed its segment.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use opencl_sys::{cl_context, cl_mem_flags};

use super::huge_page_policy::HugePagePolicy;
use super::pooled_buffer::{PageAllocation, PooledBuffer};
use crate::device::{AllocationDescriptor, DeviceInfo, LayoutRules};
use crate::error::Result;
use crate::host::{
    Backing, CommitLimit, CommitPolicy, ForkGeneration, HostRange, PageAllocator, fill_red_zones,
    get_page_size, intersect_ranges,
};
use crate::opencl;
use crate::report::Bytes;
use crate::threads::spawn_thread;
use crate::wait::{DRIVER_TIMEOUT, lock};

/// Pages that stay free for one whole interval are decommitted.
const TRIM_INTERVAL: Duration = Duration::from_millis(250);

/// Waiting this long for the pages of released buffers costs less than faulting in fresh ones.
const REUSE_TIMEOUT_PER_MIB: Duration = Duration::from_micros(100);

/// An allocation waits for released buffers once they exceed this, since a GPU's driver pins a
/// buffer's pages at its creation.
const MAX_PENDING_BYTES_ON_GPU: usize = 64 << 20;

/// The same on a CPU device, whose kernels can fault in pages faster than its callbacks free them.
/// It is lower, since the host has no idle device to enqueue work for.
const MAX_PENDING_BYTES_ON_CPU: usize = 32 << 20;

/// The limit on a CPU device is suspended this long after a timeout. Released buffers can depend on
/// the allocating thread, through a user event or a callback, and then every wait would time out.
const TIMEOUT_BACKOFF: Duration = Duration::from_secs(5);

/// Added to a fixed capacity, since a cache colour offset can cost a buffer one more page.
const CACHE_COLOR_PAGE_COUNT: usize = 64;

/// One pool for all the contexts of a process.
pub struct LayerPool {
    /// With `None`, pages are committed on fault and decommitted when idle.
    capacity_bytes: Option<usize>,
    pub(super) has_guards: bool,
    /// By a context's device IDs. `None` for devices whose buffers are passed through.
    layout_rules: Mutex<Vec<(Vec<usize>, Option<LayoutRules>)>>,
    /// Created for the first context that gets pooled buffers, with whether it has guard pages.
    page_allocator: OnceLock<(PageAllocator, bool)>,
    /// Also locked for every change to the page allocator, so that a list of its free resident pages
    /// stays valid until the allocation that follows.
    state: Mutex<PoolState>,
    pages_freed: Condvar,
    created_buffer_count: AtomicU64,
    /// The generation of the first process that uses the pool.
    fork_generation: OnceLock<ForkGeneration>,
}

#[derive(Default)]
struct PoolState {
    /// The pages of buffers that the application has released, and that are not yet free.
    released_bytes: usize,
    /// The part of `released_bytes` for which a wait has timed out, such as still-mapped buffers.
    timed_out_bytes: usize,
    last_timeout_time: Option<Instant>,
    /// The part of `released_bytes` that fresh pages have replaced. It is decommitted when freed.
    replaced_bytes: usize,
    /// The minimum of the free resident bytes in this trim interval. `None` with no trim thread.
    min_free_resident_bytes: Option<usize>,
    huge_page_policy: HugePagePolicy,
}

impl PoolState {
    /// Returns how long a request for `bytes` waits for released buffers before it takes fresh pages.
    fn compute_reuse_timeout(&self, bytes: usize, is_cpu: bool) -> Duration {
        let pending_bytes = self.released_bytes - self.timed_out_bytes;
        let is_over_limit = if is_cpu {
            pending_bytes > MAX_PENDING_BYTES_ON_CPU
                && (self.last_timeout_time).is_none_or(|time| time.elapsed() > TIMEOUT_BACKOFF)
        } else {
            pending_bytes > MAX_PENDING_BYTES_ON_GPU
        };
        if is_over_limit {
            DRIVER_TIMEOUT
        } else if self.released_bytes > self.replaced_bytes {
            REUSE_TIMEOUT_PER_MIB * (1 + (bytes >> 20).min(1 << 10) as u32)
        } else {
            Duration::ZERO
        }
    }
}

impl LayerPool {
    /// Reserves no memory until the first buffer is created.
    pub fn new(capacity_bytes: Option<usize>, has_guards: bool) -> Self {
        Self {
            capacity_bytes,
            has_guards,
            layout_rules: Mutex::default(),
            page_allocator: OnceLock::new(),
            state: Mutex::default(),
            pages_freed: Condvar::new(),
            created_buffer_count: AtomicU64::new(0),
            fork_generation: OnceLock::new(),
        }
    }

    /// Creates a buffer with a copy of `contents`, or with zeros if `contents` is null. Returns
    /// `None` or an error if the driver has to allocate the buffer.
    ///
    /// # Safety
    /// `context` is valid, `size_bytes` is not 0, and `contents` is null or readable for `size_bytes`.
    pub unsafe fn create_buffer(
        &'static self,
        context: cl_context,
        access_flags: cl_mem_flags,
        size_bytes: usize,
        contents: *const u8,
    ) -> Result<Option<PooledBuffer>> {
        if self.is_forked_child() {
            return Ok(None);
        }
        // SAFETY: `context` is valid.
        let rules = self.get_layout_rules(unsafe { opencl::query_context_devices(context) }?)?;
        let (Some(rules), Some((allocator, _))) = (rules, self.page_allocator.get()) else {
            return Ok(None);
        };
        let descriptor = AllocationDescriptor::for_buffer(size_bytes, 0);
        rules.check_allocation_size(descriptor)?;
        let buffer_index = self.created_buffer_count.load(Relaxed) as usize;
        let offset = rules.compute_cache_color_offset(buffer_index, get_page_size() - 1);
        let required_bytes = rules.compute_page_range_bytes(AllocationDescriptor {
            bytes: offset + size_bytes,
            ..descriptor
        });
        let Some((pages, mut dirty_ranges)) =
            self.allocate_pages(allocator, required_bytes, rules.is_cpu)?
        else {
            return Ok(None);
        };
        // A GPU's driver, a copy and a fixed capacity each make all the pages resident anyway.
        if rules.is_cpu && contents.is_null() && self.capacity_bytes.is_none() {
            (lock(&self.state).huge_page_policy).record_allocation(allocator, pages);
        }
        let accessible_pages = allocator.strip_guard_pages(pages);
        allocator.split_huge_pages(accessible_pages);
        let buffer_range =
            rules.compute_buffer_range(descriptor, accessible_pages.address + offset);
        let number = self.created_buffer_count.fetch_add(1, Relaxed) + 1;
        let allocation = PageAllocation::new(self, pages, accessible_pages, buffer_range, number);
        // SAFETY: nothing else uses the pages that were just allocated. `contents` is null or
        // readable for `size_bytes`, and `context` is valid.
        unsafe {
            if self.has_guards {
                fill_red_zones(accessible_pages, buffer_range);
                dirty_ranges = vec![buffer_range];
            }
            if !contents.is_null() {
                (buffer_range.address as *mut u8).copy_from_nonoverlapping(contents, size_bytes);
                dirty_ranges.clear();
            }
            // Fresh pages are zeros already, and writing to them would make them resident.
            for dirty_range in dirty_ranges {
                let addresses = intersect_ranges(
                    &dirty_range.to_address_range(),
                    &buffer_range.to_address_range(),
                );
                (addresses.start as *mut u8).write_bytes(0, addresses.len());
            }
            PooledBuffer::new(allocation, context, access_flags, &rules).map(Some)
        }
    }

    /// Decommits up to `size_bytes` of free pages, to offset an allocation by the driver.
    pub fn trim_for_driver_allocation(&self, size_bytes: usize) {
        if let Some((allocator, _)) = self.page_allocator.get()
            && self.capacity_bytes.is_none()
            && !self.is_forked_child()
        {
            let _state = lock(&self.state);
            // After a failure, the trim thread retries once the pages are idle.
            let _ = allocator.trim(size_bytes);
        }
    }

    /// Whether this process is a forked child, which may have inherited the pool's mutexes locked.
    pub fn is_forked_child(&self) -> bool {
        !self
            .fork_generation
            .get_or_init(ForkGeneration::current)
            .is_current()
    }

    pub(super) fn record_release(&self, bytes: usize) {
        lock(&self.state).released_bytes += bytes;
    }

    pub(super) fn free_pages(&self, pages: HostRange, was_released: bool) {
        let Some((allocator, _)) = self.page_allocator.get() else {
            return;
        };
        let mut state = lock(&self.state);
        allocator.free_pages(pages);
        state.released_bytes -= if was_released { pages.bytes } else { 0 };
        state.timed_out_bytes = state.timed_out_bytes.min(state.released_bytes);
        let replaced_bytes = state.replaced_bytes.min(pages.bytes);
        state.replaced_bytes -= replaced_bytes;
        if self.capacity_bytes.is_none() {
            let resident_bytes = allocator.get_resident_bytes();
            if !state.huge_page_policy.record_free(allocator, pages) {
                allocator.decommit_free_pages(pages);
            }
            let decommitted_bytes = resident_bytes - allocator.get_resident_bytes();
            let _ = allocator.trim(replaced_bytes.saturating_sub(decommitted_bytes));
        }
        drop(state);
        self.pages_freed.notify_all();
    }

    /// Returns `None` if the buffers of these devices are to be passed through.
    fn get_layout_rules(&self, device_ids: Vec<usize>) -> Result<Option<LayoutRules>> {
        let mut cache = lock(&self.layout_rules);
        if let Some((_, rules)) = cache.iter().find(|(ids, _)| *ids == device_ids) {
            return Ok(*rules);
        }
        // SAFETY: the IDs are from a valid context, which keeps its devices alive.
        let query_device = |&id: &usize| unsafe { DeviceInfo::query(id as _) };
        let devices: Vec<_> = device_ids.iter().map(query_device).collect::<Result<_>>()?;
        let is_unsupported =
            |device: &&DeviceInfo| device.is_discrete || !device.is_zero_copy_for_host_memory();
        let rules = match devices.iter().find(is_unsupported) {
            Some(device) => {
                let reason = if device.is_discrete {
                    "is a discrete GPU"
                } else {
                    "is not zero-copy"
                };
                log::info!(
                    "passing buffers through to the driver: {} {reason}",
                    device.name
                );
                None
            }
            None => (self.initialize_for_devices(&devices))
                .inspect_err(|error| log::warn!("passing buffers through to the driver: {error}"))
                .ok(),
        };
        cache.push((device_ids, rules));
        Ok(rules)
    }

    /// Returns the rules for `devices`. The first successful call creates the page allocator.
    fn initialize_for_devices(&self, devices: &[DeviceInfo]) -> Result<LayoutRules> {
        let mut rules = LayoutRules::new(devices, self.has_guards, Backing::Reserved);
        if self.page_allocator.get().is_none() {
            let recommended_bytes = devices.iter().map(DeviceInfo::recommended_capacity).min();
            let (capacity_bytes, commit_policy) = match self.capacity_bytes {
                Some(bytes) => (
                    bytes.saturating_add(CACHE_COLOR_PAGE_COUNT * get_page_size()),
                    CommitPolicy::Eager,
                ),
                None => (recommended_bytes.unwrap_or(0), CommitPolicy::OnFault),
            };
            let allocator =
                PageAllocator::new(capacity_bytes, None, commit_policy, rules.get_guard_mode())?;
            if rules.is_cpu {
                // A forked child also inherits the buffers that a CPU driver gets from `malloc`.
                allocator.enable_fork_inheritance();
            }
            self.page_allocator
                .get_or_init(|| (allocator, rules.has_guard_pages));
        }
        rules.has_guard_pages = matches!(self.page_allocator.get(), Some((_, true)));
        Ok(rules)
    }

    /// Prefers resident pages, and waits briefly for those of released buffers. Returns the pages,
    /// and the dirty ranges in them, which earlier buffers have used.
    fn allocate_pages(
        &'static self,
        allocator: &PageAllocator,
        bytes: usize,
        is_cpu: bool,
    ) -> Result<Option<(HostRange, Vec<HostRange>)>> {
        let start_time = Instant::now();
        let mut state = lock(&self.state);
        while bytes <= allocator.get_capacity_bytes() {
            let reuse_timeout = state.compute_reuse_timeout(bytes, is_cpu);
            let is_before_deadline = start_time.elapsed() < reuse_timeout;
            let (commit_limit, timeout) = if is_before_deadline {
                (CommitLimit::None, reuse_timeout)
            } else {
                (CommitLimit::AfterDecommit, DRIVER_TIMEOUT)
            };
            let free_resident_ranges = allocator.list_free_resident();
            let pages = allocator.allocate_pages(bytes, commit_limit)?;
            if !is_before_deadline && start_time.elapsed() > DRIVER_TIMEOUT {
                state.timed_out_bytes = state.released_bytes;
                state.last_timeout_time = Some(Instant::now());
            }
            if let Some(pages) = pages {
                let dirty_ranges: Vec<HostRange> = (free_resident_ranges.iter())
                    .map(|range| {
                        intersect_ranges(&range.to_address_range(), &pages.to_address_range())
                    })
                    .filter(|addresses| !addresses.is_empty())
                    .map(Into::into)
                    .collect();
                let dirty_bytes: usize = dirty_ranges.iter().map(|range| range.bytes).sum();
                self.trim_for_fresh_pages(allocator, &mut state, pages.bytes - dirty_bytes);
                return Ok(Some((pages, dirty_ranges)));
            }
            if !is_before_deadline && state.released_bytes == state.timed_out_bytes {
                break;
            }
            let remaining_time = timeout.saturating_sub(start_time.elapsed());
            let result = self.pages_freed.wait_timeout(state, remaining_time);
            state = result.unwrap_or_else(|poisoned| poisoned.into_inner()).0;
        }
        log::info!(
            "passing a buffer through to the driver: requested {}, allocated {}, capacity {}",
            Bytes(bytes),
            Bytes(allocator.get_allocated_bytes()),
            Bytes(allocator.get_capacity_bytes()),
        );
        Ok(None)
    }

    /// Decommits `fresh_bytes` elsewhere: free pages now, and those of released buffers when they are
    /// freed. The application's peak memory is then what it would be without the layer.
    fn trim_for_fresh_pages(
        &'static self,
        allocator: &PageAllocator,
        state: &mut PoolState,
        fresh_bytes: usize,
    ) {
        if self.capacity_bytes.is_none() {
            let trimmed_bytes = allocator.trim(fresh_bytes).unwrap_or(0);
            state.replaced_bytes =
                (state.replaced_bytes + fresh_bytes - trimmed_bytes).min(state.released_bytes);
            state.min_free_resident_bytes = match state.min_free_resident_bytes {
                Some(min_bytes) => Some(min_bytes.min(allocator.get_free_resident_bytes())),
                None => self.spawn_trim_thread().then_some(0),
            };
        }
    }

    /// Returns whether the thread started. It exits when no page is resident.
    fn spawn_trim_thread(&'static self) -> bool {
        let trim_idle_pages = || {
            loop {
                thread::sleep(TRIM_INTERVAL);
                let state = &mut *lock(&self.state);
                let (Some((allocator, _)), Some(idle_bytes)) = (
                    self.page_allocator.get(),
                    state.min_free_resident_bytes.take(),
                ) else {
                    return;
                };
                state.huge_page_policy.promote_dense_ranges(allocator);
                if allocator.trim(idle_bytes).is_err() || allocator.get_resident_bytes() == 0 {
                    return;
                }
                state.min_free_resident_bytes = Some(allocator.get_free_resident_bytes());
            }
        };
        spawn_thread("clarena-trim", trim_idle_pages).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeout_suspends_pending_limit_on_cpu_only() {
        let uses_long_timeout = |last_timeout_time, is_cpu| {
            let state = PoolState {
                released_bytes: 256 << 20,
                timed_out_bytes: 128 << 20,
                last_timeout_time,
                ..PoolState::default()
            };
            state.compute_reuse_timeout(16 << 20, is_cpu) == DRIVER_TIMEOUT
        };
        // A time in the future has an elapsed time of zero, however slowly the test runs.
        let recent_time = Instant::now() + 100 * TIMEOUT_BACKOFF;
        assert!(!uses_long_timeout(Some(recent_time), true));
        assert!(uses_long_timeout(Some(recent_time), false));
        let expired_time = Instant::now().checked_sub(2 * TIMEOUT_BACKOFF);
        assert!(uses_long_timeout(expired_time, true));
    }
}
