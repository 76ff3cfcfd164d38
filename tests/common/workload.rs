//! Seeded sequences of allocations and frees that resemble a training step.

use std::collections::HashMap;

use clarena::internals::RawAllocator;
use clarena::{Arena, Buffer};

use super::get_page_size;

/// A list of events: a slot index, and the bytes to allocate in that slot or `None` to free it.
pub struct Workload(Vec<(usize, Option<usize>)>);

const SLOT_COUNT: usize = 24;

impl Workload {
    /// Generates `event_count` events, with `size_count` sizes between a page and `max_bytes`.
    pub fn new(seed: u64, event_count: usize, size_count: usize, max_bytes: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let sizes: Vec<_> = (0..size_count)
            .map(|_| {
                let upper_bound = max_bytes >> random.u32(0..5);
                // On PoCL 7, many unaligned sizes make the arena recreate its segments.
                random
                    .usize(get_page_size()..=upper_bound.max(get_page_size()))
                    .next_multiple_of(128)
            })
            .collect();
        let mut is_live = [false; SLOT_COUNT];
        let mut events = Vec::new();
        for _ in 0..event_count {
            let slot = random.usize(..SLOT_COUNT);
            is_live[slot] ^= true;
            events.push((
                slot,
                is_live[slot].then(|| sizes[random.usize(..sizes.len())]),
            ));
        }
        events.extend((0..SLOT_COUNT).map(|slot| (slot, None)));
        Self(events)
    }

    /// Returns the peak of page-rounded live bytes, and the high-water mark of plain first-fit.
    pub fn compute_peak_and_high_water_mark(&self) -> (usize, usize) {
        let mut allocator = RawAllocator::new_first_fit(get_page_size() as u64);
        let mut slots: [Option<_>; SLOT_COUNT] = Default::default();
        let mut peak_pages = 0;
        for &(slot, bytes) in &self.0 {
            if let Some(block) = slots[slot].take() {
                allocator.free(block);
            }
            slots[slot] = bytes.map(|bytes| allocator.allocate(bytes as u64, 1).unwrap().1);
            peak_pages = peak_pages.max(slots.iter().flatten().map(|block| block.size()).sum());
        }
        (
            peak_pages as usize * get_page_size(),
            allocator.high_water_mark as usize,
        )
    }

    /// Returns the sum, over all sizes, of the peak page-rounded bytes in live buffers of that size.
    pub fn sum_per_size_peak_bytes(&self) -> usize {
        let (mut slots, mut peak_counts) = ([None; SLOT_COUNT], HashMap::new());
        for &(slot, bytes) in &self.0 {
            slots[slot] = bytes;
            if let Some(size) = bytes {
                let live_count = slots
                    .iter()
                    .filter(|slot_bytes| **slot_bytes == bytes)
                    .count();
                let peak_count = peak_counts.entry(size).or_insert(0);
                *peak_count = live_count.max(*peak_count);
            }
        }
        let get_total_bytes =
            |(size, count): (usize, usize)| count * size.next_multiple_of(get_page_size());
        peak_counts.into_iter().map(get_total_bytes).sum()
    }

    /// Runs the workload once. Only `visit` accesses a buffer, directly after its allocation.
    pub fn run_with_visitor(&self, arena: &Arena, mut visit: impl FnMut(&mut Buffer)) {
        let mut slots: [Option<Buffer>; SLOT_COUNT] = Default::default();
        for &(slot, bytes) in &self.0 {
            slots[slot] = bytes.map(|bytes| arena.sub_buffer(bytes).unwrap());
            slots[slot].iter_mut().for_each(&mut visit);
        }
    }

    /// Runs the workload once, and checks that every page of every buffer keeps its written value.
    pub fn run_and_verify(&self, arena: &Arena) {
        let mut slots: [Option<Buffer>; SLOT_COUNT] = Default::default();
        for &(slot, bytes) in &self.0 {
            if let Some(buffer) = slots[slot].take() {
                let mut sampled_bytes = buffer.read().unwrap().iter().step_by(get_page_size());
                assert!(sampled_bytes.all(|&byte| byte == slot as u8 + 1));
            }
            if let Some(bytes) = bytes {
                let buffer = slots[slot].insert(arena.sub_buffer(bytes).unwrap());
                let sampled_bytes = buffer.write().unwrap().iter_mut().step_by(get_page_size());
                sampled_bytes.for_each(|byte| *byte = slot as u8 + 1);
            }
        }
    }
}
