//! The placement algorithms, checked against reference models.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::ops::Range;

use clarena::placement::{Block, Buddy, FirstFit};
use fastrand::Rng;

/// A size up to `2^max_order`, with a uniformly distributed order of magnitude.
fn generate_size(rng: &mut Rng, max_order: u32) -> u64 {
    let order = rng.u32(..=max_order);
    rng.u64(1..=1 << order)
}

fn remove_random_block(rng: &mut Rng, blocks: &mut Vec<Block>) -> Option<Block> {
    (!blocks.is_empty()).then(|| blocks.swap_remove(rng.usize(..blocks.len())))
}

/// A `FirstFit` and a reference list of its free ranges. Each method checks that they agree.
struct ShadowedFirstFit {
    actual: FirstFit,
    free_ranges: Vec<Range<u64>>,
}

impl ShadowedFirstFit {
    fn new(units: u64) -> Self {
        let mut allocator = Self {
            actual: FirstFit::new(units),
            free_ranges: Vec::new(),
        };
        allocator.insert_free_range(0..units);
        allocator
    }

    fn alloc(&mut self, size: u64) -> Option<Block> {
        let fit = self
            .free_ranges
            .iter()
            .find(|range| range.end - range.start >= size);
        let expected = fit.map(|range| (range.start, size));
        let block = self.actual.alloc(size);
        assert_eq!(
            block.as_ref().map(|block| (block.offset(), block.size())),
            expected
        );
        block.inspect(|block| assert!(self.remove_free_range(block.offset(), size)))
    }

    fn free(&mut self, block: Block) {
        self.insert_free_range(block.offset()..block.offset() + block.size());
        self.actual.free(block);
    }

    fn resize(&mut self, block: &mut Block, new_size: u64) {
        let (offset, size) = (block.offset(), block.size());
        let is_resizable = if new_size <= size {
            self.insert_free_range(offset + new_size..offset + size);
            true
        } else {
            self.remove_free_range(offset + size, new_size - size)
        };
        assert_eq!(self.actual.resize(block, new_size), is_resizable);
        assert_eq!(block.offset(), offset);
        assert_eq!(block.size(), if is_resizable { new_size } else { size });
    }

    fn check_totals(&self) {
        let sizes = self.free_ranges.iter().map(|range| range.end - range.start);
        assert_eq!(self.actual.free_units(), sizes.clone().sum::<u64>());
        assert_eq!(self.actual.largest_hole(), sizes.max().unwrap_or(0));
    }

    fn remove_free_range(&mut self, offset: u64, size: u64) -> bool {
        let index = self
            .free_ranges
            .partition_point(|range| range.start < offset);
        let range = self.free_ranges.get_mut(index);
        let Some(range) = range.filter(|range| range.start == offset && range.end - offset >= size)
        else {
            return false;
        };
        range.start += size;
        if range.is_empty() {
            self.free_ranges.remove(index);
        }
        true
    }

    fn insert_free_range(&mut self, mut merged: Range<u64>) {
        if merged.is_empty() {
            return;
        }
        let start_index = self
            .free_ranges
            .partition_point(|range| range.end < merged.start);
        let end_index = self
            .free_ranges
            .partition_point(|range| range.start <= merged.end);
        for adjacent in self.free_ranges.drain(start_index..end_index) {
            merged = merged.start.min(adjacent.start)..merged.end.max(adjacent.end);
        }
        self.free_ranges.insert(start_index, merged);
    }
}

/// Allocates up to `max_live_count` blocks, frees half, allocates and frees at random, and frees
/// the rest. Returns the maximum number of free ranges.
fn exercise_first_fit(seed: u64, units: u64, max_order: u32, max_live_count: usize) -> usize {
    let rng = &mut Rng::with_seed(seed);
    let mut allocator = ShadowedFirstFit::new(units);
    let mut blocks = Vec::new();
    let mut max_free_range_count = 0;
    // `check_totals` scans every free range of the model.
    let check_interval = 1 + max_live_count / 500;
    let phases = [
        (max_live_count, 100),
        (max_live_count / 2, 0),
        (8000, 50),
        (max_live_count + 8000, 0),
    ];
    for (step_count, alloc_percent) in phases {
        for _ in 0..step_count {
            if rng.u8(..100) < alloc_percent {
                blocks.extend(allocator.alloc(generate_size(rng, max_order)));
            } else if let Some(block) = remove_random_block(rng, &mut blocks) {
                allocator.free(block);
            }
            if rng.u8(..8) == 0
                && let Some(mut block) = remove_random_block(rng, &mut blocks)
            {
                allocator.resize(&mut block, generate_size(rng, max_order));
                blocks.push(block);
            }
            if rng.usize(..check_interval) == 0 {
                allocator.check_totals();
            }
            max_free_range_count = max_free_range_count.max(allocator.free_ranges.len());
        }
    }
    assert_eq!(allocator.actual.largest_hole(), units);
    max_free_range_count
}

#[test]
fn first_fit_matches_the_model_with_few_free_ranges() {
    for (seed, units) in (0..).zip([0, 1, 2, 7, 100, 1000, 1 << 20]) {
        exercise_first_fit(seed, units, 5, 100);
    }
}

#[test]
fn first_fit_matches_the_model_with_many_free_ranges() {
    for seed in 0..8 {
        // The small capacity is often full.
        for units in [8000, 1 << 40] {
            assert!(exercise_first_fit(seed, units, 4, 3000) > 300);
        }
    }
}

#[test]
fn first_fit_matches_the_model_in_a_deep_tree() {
    // Far more free ranges than two tree levels hold, so that branch nodes split and merge too.
    assert!(exercise_first_fit(1, 1 << 40, 10, 80_000) > 4 * 64 * 64);
}

#[test]
fn first_fit_matches_the_model_at_the_largest_capacity() {
    for seed in 0..4 {
        exercise_first_fit(seed, u64::MAX, 63, 100);
        assert!(exercise_first_fit(seed, u64::MAX, 57, 3000) > 300);
    }
}

#[test]
fn first_fit_reaches_the_last_offset_with_any_free_range_count() {
    for free_range_count in [0, 1, 40, 300, 2000] {
        let mut allocator = ShadowedFirstFit::new(u64::MAX);
        let unit_blocks: Vec<_> = (0..2 * free_range_count)
            .filter_map(|_| allocator.alloc(1))
            .collect();
        let remaining_units = u64::MAX - 2 * free_range_count;
        let mut last_block = allocator.alloc(remaining_units).unwrap();
        unit_blocks
            .into_iter()
            .step_by(2)
            .for_each(|block| allocator.free(block));
        for new_size in [
            u64::MAX,
            remaining_units - 1,
            u64::MAX,
            remaining_units,
            1,
            remaining_units,
        ] {
            allocator.resize(&mut last_block, new_size);
            allocator.check_totals();
        }
        allocator.free(last_block);
        // Allocate every free range, with no free in between.
        let allocate_largest = || allocator.alloc(allocator.actual.largest_hole().max(1));
        let blocks: Vec<_> = std::iter::from_fn(allocate_largest).collect();
        assert_eq!(allocator.actual.free_units(), 0);
        for block in blocks {
            allocator.free(block);
            allocator.check_totals();
        }
    }
}

/// The model is the set of free blocks, as (size, offset).
fn exercise_buddy(seed: u64, units: u64, max_order: u32) {
    let rng = &mut Rng::with_seed(seed);
    let mut allocator = Buddy::new(units);
    let sizes = (0..u64::BITS)
        .map(|order| 1 << order)
        .filter(|size| units & size != 0);
    let initial_free_blocks: BTreeSet<(u64, u64)> = sizes
        .map(|size| (size, units & !size & !(size - 1)))
        .collect();
    let mut free_blocks = initial_free_blocks.clone();
    let mut blocks = Vec::new();
    let mut free_units = units;
    for alloc_percent in [70, 50, 0, 0]
        .into_iter()
        .flat_map(|percent| [percent; 3000])
    {
        if rng.u8(..100) < alloc_percent {
            let requested_size = generate_size(rng, max_order);
            let size = requested_size.next_power_of_two();
            let smallest_fit = free_blocks.range((size, 0)..).next().map(|&(size, _)| size);
            let block = allocator.alloc(requested_size);
            assert_eq!(block.is_some(), smallest_fit.is_some());
            if let Some((block, mut free_size)) = block.zip(smallest_fit) {
                assert_eq!(block.size(), size);
                assert!(
                    free_blocks.remove(&(free_size, block.offset())),
                    "not a smallest fit: {block:?}"
                );
                while free_size > size {
                    free_size /= 2;
                    free_blocks.insert((free_size, block.offset() + free_size));
                }
                free_units -= size;
                blocks.push(block);
            }
        } else if let Some(block) = remove_random_block(rng, &mut blocks) {
            let (mut size, mut offset) = (block.size(), block.offset());
            free_units += size;
            allocator.free(block);
            while free_blocks.remove(&(size, offset ^ size)) {
                (size, offset) = (2 * size, offset & !size);
            }
            free_blocks.insert((size, offset));
        }
        assert_eq!(allocator.free_units(), free_units);
        assert_eq!(
            allocator.largest_hole(),
            free_blocks.last().map_or(0, |&(size, _)| size)
        );
    }
    assert_eq!(free_blocks, initial_free_blocks);
}

#[test]
fn buddy_matches_the_model() {
    for seed in 0..3 {
        for units in [0, 1, 3, 64, 1000, 12_345, 1 << 40] {
            exercise_buddy(seed, units, 7);
        }
        for units in [1 << 63, u64::MAX] {
            exercise_buddy(seed, units, 63);
        }
    }
}

#[test]
fn rejects_zero_and_oversized_requests() {
    let mut first_fit = FirstFit::new(100);
    let mut buddy = Buddy::new(u64::MAX);
    for size in [0, (1 << 63) + 1, u64::MAX] {
        assert_eq!(first_fit.alloc(size), None);
        assert_eq!(buddy.alloc(size), None);
    }
    let mut block = first_fit.alloc(10).unwrap();
    assert!(!first_fit.resize(&mut block, 0));
    assert_eq!((block.size(), first_fit.free_units()), (10, 90));
}

#[test]
fn ignores_blocks_of_another_allocator() {
    let (mut first_fit, mut other_first_fit) = (FirstFit::new(64), FirstFit::new(64));
    let (mut buddy, mut other_buddy) = (Buddy::new(64), Buddy::new(64));
    let _live_blocks = (first_fit.alloc(32), buddy.alloc(32));
    let mut allocate_foreign_blocks = || {
        [
            other_first_fit.alloc(8).unwrap(),
            other_buddy.alloc(8).unwrap(),
        ]
    };
    for mut block in allocate_foreign_blocks() {
        assert!(!first_fit.resize(&mut block, 4));
        first_fit.free(block);
    }
    allocate_foreign_blocks()
        .into_iter()
        .for_each(|block| buddy.free(block));
    assert_eq!((first_fit.free_units(), buddy.free_units()), (32, 32));
    assert_eq!(first_fit.alloc(1).unwrap().offset(), 32);
    assert_eq!(buddy.alloc(1).unwrap().offset(), 32);
}

#[test]
fn types_are_small_send_and_sync() {
    fn get_size_if_thread_safe<T: Send + Sync + Debug>() -> usize {
        size_of::<T>()
    }
    assert!(get_size_if_thread_safe::<Option<Block>>() <= 24);
    assert!(get_size_if_thread_safe::<FirstFit>() <= 128);
    assert!(get_size_if_thread_safe::<Buddy>() <= 64);
}
