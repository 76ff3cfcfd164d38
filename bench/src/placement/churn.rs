//! Random churn: free a random block, allocate one of a random size.

use std::hint::black_box;

use fastrand::Rng;

use super::Workload;
use super::allocators::{Allocator, Slots};
use crate::harness::BenchmarkCase;
use crate::traces::sample_log_uniform;

/// In units of 256 B, the sizes run from 256 B to 16 MiB.
const MAX_SIZE_UNITS: u64 = 1 << 16;
const CAPACITY_UNITS: u32 = 1 << 31;
/// Far more than a branch predictor can learn before they repeat.
const STEP_COUNT: usize = 1 << 20;
const STEPS_PER_BATCH: usize = 1 << 10;

pub struct Churn {
    live_count: u32,
    /// The slot to refill, and its new size.
    steps: Vec<(u32, u32)>,
}

impl Churn {
    pub fn new(live_count: u32, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let generate_step = |_| {
            (
                rng.u32(..live_count),
                sample_log_uniform(&mut rng, 1..MAX_SIZE_UNITS) as u32,
            )
        };
        Self {
            live_count,
            steps: (0..STEP_COUNT).map(generate_step).collect(),
        }
    }
}

impl Workload for Churn {
    fn create_case<A: Allocator>(&self) -> BenchmarkCase<'_> {
        let mut slots = Slots::<A>::new(CAPACITY_UNITS, self.live_count);
        for (slot, &(_, size)) in (0..self.live_count).zip(self.steps.iter().rev()) {
            slots.allocate_slot(slot, size);
        }
        let mut batches = self.steps.chunks(STEPS_PER_BATCH).cycle();
        let mut batch = move || {
            let mut checksum = 0;
            for &(slot, size) in batches.next().expect("a cycle of steps never ends") {
                slots.free_slot(slot);
                checksum ^= slots.allocate_slot(slot, size);
            }
            black_box(checksum);
            2 * STEPS_PER_BATCH
        };
        // A new heap has no fragmentation, so replace most of its blocks before timing it.
        for _ in 0..(2 * self.live_count as usize).div_ceil(STEPS_PER_BATCH) {
            batch();
        }
        BenchmarkCase::new(A::NAME, batch)
    }
}
