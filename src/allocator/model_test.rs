//! Random operations on [`AllocatorState`], checked against a model of each byte range. Commands
//! are only submission indices, so the test needs no driver.

use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;

use super::AllocationHandle;
use super::deferred_frees::{Blocker, DeferredKey};
use super::request::Request;
use super::reuse_policy::ReusePolicy;
use super::state::{AllocatorState, Disposition, Usage};
use crate::device::{AllocationDescriptor, LayoutRules};
use crate::host::{HostRange, get_page_size};
use crate::sync::{Inheritance, QueueIndices, WorkStatus};

const SEGMENT_PAGES: usize = 48;
const SEGMENT_COUNT: usize = 2;
const STEP_COUNT: usize = 3000;

struct LiveBuffer {
    handle: AllocationHandle,
    usage: Usage,
    indices: QueueIndices,
}

struct Model {
    state: AllocatorState,
    rules: LayoutRules,
    random: Rng,
    /// Few distinct sizes enable the allocation cache, and many disable it.
    sizes: Vec<usize>,
    live: Vec<LiveBuffer>,
    /// Every freed range with its submission indices, until those complete.
    freed: Vec<(HostRange, QueueIndices)>,
    last_index: u64,
    retired: QueueIndices,
    /// The number of allocations that inherited a command, were relocated, and came from the cache.
    coverage: [usize; 3],
}

impl Model {
    fn new(seed: u64) -> Self {
        let (rules, mut random) = (LayoutRules::for_default_gpu(1 << 30), Rng::with_seed(seed));
        let segment_bytes = SEGMENT_PAGES * get_page_size();
        let mut state = AllocatorState::new(
            SEGMENT_COUNT * segment_bytes,
            rules,
            ReusePolicy::new(SEGMENT_COUNT * segment_bytes, false),
        );
        for index in 1..=SEGMENT_COUNT {
            let address = index * segment_bytes;
            state
                .suballocator
                .add_segment((address..address + segment_bytes).into());
        }
        let sizes = (0..[4, 40][seed as usize % 2])
            .map(|index| random.usize(1..=get_page_size() << (index % 4)));
        Self {
            sizes: sizes.collect(),
            state,
            rules,
            random,
            live: Vec::new(),
            freed: Vec::new(),
            last_index: 0,
            retired: QueueIndices::default(),
            coverage: [0; 3],
        }
    }

    fn allocate(&mut self) {
        let descriptor =
            AllocationDescriptor::for_buffer(self.sizes[self.random.usize(..self.sizes.len())], 0);
        let class = self.rules.get_size_class(descriptor);
        let call_site = self.state.call_sites.get_id(Location::caller());
        let mut request = Request::new(descriptor, class, call_site);
        let handle = self
            .state
            .allocate_fast_path(descriptor, class, call_site, self.retired);
        let Some(mut handle) = handle.or_else(|| self.state.allocate(&mut request, self.retired))
        else {
            return;
        };
        let mut has_moved = false;
        if self.random.bool()
            && self
                .state
                .find_busy_index(&handle.allocation, self.retired)
                .is_some()
        {
            let replaced = AllocationHandle::new(
                Arc::clone(&handle.allocation),
                handle.get_suballocation(),
                call_site,
            );
            request.replaced = Some(replaced);
            if let Some(idle) = self.state.allocate(&mut request, self.retired) {
                (handle, has_moved) = (idle, true);
            }
        }
        let (allocation, retired) = (&handle.allocation, self.retired);
        assert_eq!(allocation.get_buffer_range().bytes, descriptor.bytes);
        assert!(
            allocation
                .get_allocated_range()
                .contains(allocation.get_buffer_range().address)
                && allocation.get_buffer_range().end() <= allocation.get_allocated_range().end()
        );
        assert!(self.live.iter().all(|other| {
            !other
                .handle
                .allocation
                .get_allocated_range()
                .overlaps(allocation.get_allocated_range())
        }));

        let earlier = self
            .freed
            .iter()
            .filter(|(range, _)| range.overlaps(allocation.get_allocated_range()));
        let mut expected = earlier.fold(QueueIndices::default(), |indices, freed| {
            indices.max(freed.1)
        });
        expected.main *= u64::from(expected.main > retired.main);
        expected.map *= u64::from(expected.map > retired.map);
        assert!(expected.main == 0 || !has_moved);
        let is_cached = allocation.is_used.load(Relaxed);
        if !is_cached {
            assert_eq!(
                self.state
                    .range_fences
                    .find_last_indices(allocation.get_allocated_range(), retired),
                expected
            );
            assert!(expected.main == 0 || allocation.inherits_more_than(Inheritance::None));
            assert!(expected.map == 0 || allocation.inherits_more_than(Inheritance::MainQueue));
        }
        for (count, is_covered) in
            self.coverage
                .iter_mut()
                .zip([expected.main > 0, has_moved, is_cached])
        {
            *count += usize::from(is_covered);
        }
        // A cached allocation still has its own commands.
        let indices = if is_cached {
            expected
        } else {
            QueueIndices::default()
        };
        let usage = Usage {
            is_host_buffer: false,
            is_mapped: false,
            status: WorkStatus::Ordered(indices),
        };
        self.live.push(LiveBuffer {
            handle,
            usage,
            indices,
        });
    }

    /// Simulates a launch, or a host access, which waits for all earlier commands on the range.
    fn use_buffer(&mut self, index: usize) {
        let is_host = self.random.u8(..4) == 0;
        let buffer = &mut self.live[index];
        self.last_index += 1;
        if is_host {
            let earlier = self.freed.iter().filter(|(range, _)| {
                range.overlaps(buffer.handle.allocation.get_allocated_range())
            });
            self.retired = earlier.fold(self.retired.max(buffer.indices), |retired, freed| {
                retired.max(freed.1)
            });
        } else {
            buffer.indices.main = self.last_index;
        }
        buffer.usage.is_host_buffer = is_host;
        buffer.usage.is_mapped = is_host;
    }

    fn deallocate(&mut self, index: usize) {
        let LiveBuffer {
            handle,
            mut usage,
            mut indices,
        } = self.live.swap_remove(index);
        usage.status = WorkStatus::Ordered(indices);
        let disposition = self.state.deallocate(&handle, usage, self.retired);
        handle
            .allocation
            .is_used
            .store(disposition == Disposition::Cached, Relaxed);
        if disposition == Disposition::NeedsUnmap {
            self.last_index += 1;
            indices.map = self.last_index;
            (usage.is_mapped, usage.status) = (false, WorkStatus::Ordered(indices));
            assert_eq!(
                self.state.deallocate(&handle, usage, self.retired),
                Disposition::Freed
            );
        }
        self.freed
            .push((handle.allocation.get_allocated_range(), indices));
    }

    /// Frees the evicted allocations, as the allocator does outside its lock.
    fn process_deferred_frees(&mut self) {
        let start = DeferredKey {
            is_import: false,
            blocker: Blocker::Driver,
            sequence: 0,
        };
        while let Some((key, entry)) = self.state.claim_deferred(start) {
            let allocation = Arc::clone(entry.allocation.as_ref().unwrap());
            let freed = self
                .freed
                .iter()
                .rfind(|(range, _)| *range == allocation.get_allocated_range());
            let usage = Usage {
                is_host_buffer: false,
                is_mapped: false,
                status: WorkStatus::Ordered(freed.map(|freed| freed.1).unwrap_or_default()),
            };
            self.state.remove_deferred(key);
            self.state
                .suballocator
                .set_charged(entry.suballocation, true);
            let disposition = self.state.recycle_allocation(
                &allocation,
                entry.suballocation,
                usage,
                entry.call_site,
                self.retired,
            );
            assert_eq!(disposition, Disposition::Freed);
            allocation.is_used.store(false, Relaxed);
        }
    }

    fn run_random_step(&mut self) {
        let index = self.random.usize(..self.live.len().max(1));
        match self.random.u8(..20) {
            0 => self.retired.main = self.random.u64(self.retired.main..=self.last_index),
            1 => self.retired.map = self.random.u64(self.retired.map..=self.last_index),
            2 if self.random.u8(..8) == 0 => self.state.evict_half_of_cache(),
            2..8 if self.live.len() < 12 => self.allocate(),
            _ if self.live.is_empty() => {}
            8..15 => self.use_buffer(index),
            _ => self.deallocate(index),
        }
        self.process_deferred_frees();
        let retired = self.retired;
        self.freed
            .retain(|(_, indices)| indices.max(retired) != retired);
    }

    /// Checks that exactly the pages of live buffers are charged, and that the statistics match.
    fn check_accounting(&self) {
        let allocations = self.live.iter().map(|buffer| &buffer.handle.allocation);
        let mut pages: Vec<_> = allocations
            .clone()
            .map(|allocation| allocation.get_allocated_range().round_to_pages())
            .collect();
        pages.sort_unstable();
        pages.dedup();
        assert_eq!(
            self.state.suballocator.get_used_bytes(),
            pages.iter().map(|range| range.bytes).sum::<usize>()
        );
        let stats = self.state.get_stats(0);
        assert_eq!(
            stats.live,
            allocations
                .map(|allocation| allocation.get_buffer_range().bytes)
                .sum::<usize>()
        );
        assert_eq!(stats.live_buffers, self.live.len());
    }
}

#[test]
fn matches_model_and_frees_all_ranges() {
    for seed in 0..16 {
        let mut model = Model::new(seed);
        for _ in 0..STEP_COUNT {
            model.run_random_step();
            model.check_accounting();
        }
        assert!(
            model.coverage[..2].iter().all(|&count| count > 0),
            "seed {seed} has no inheritance or no relocation: coverage {:?}",
            model.coverage
        );
        assert!(
            seed % 2 == 1 || model.coverage[2] > 0,
            "seed {seed} never hit the cache"
        );
        while !model.live.is_empty() {
            model.deallocate(0);
        }
        model.state.evict_cached(|_| true);
        model.process_deferred_frees();
        model.state.free_skipped_ranges(u64::MAX);
        model.check_accounting();
        assert_eq!(
            model.state.suballocator.list_empty_segments().len(),
            SEGMENT_COUNT
        );
    }
}
