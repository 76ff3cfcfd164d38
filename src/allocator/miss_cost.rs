//! Detects whether raw buffers miss the cache so often that a larger cache justifies its memory.
//!
//! A miss destroys and creates segments, and may move pages. That cost is small compared with
//! processing a video frame, but large compared with a short kernel.

use std::time::Instant;

/// Misses are expensive if they take more than this share of the time.
const MAX_TIME_SHARE: f32 = 0.5;

/// With expensive misses, the cache of a growing arena may hold this many times its usual budget.
const BUDGET_FACTOR: usize = 8;

/// The factor by which each new miss multiplies the weight of earlier ones.
const DECAY: f32 = 0.98;

/// The minimum number of samples for an estimate.
const MIN_MISS_COUNT: u32 = 16;

#[derive(Default)]
pub(super) struct MissCost {
    last_end_time: Option<Instant>,
    miss_count: u32,
    miss_seconds: f32,
    total_seconds: f32,
}

impl MissCost {
    /// Ignores a miss that `has_grown` the arena, since a larger cache would not have avoided it.
    pub(super) fn record_miss(&mut self, start_time: Instant, end_time: Instant, has_grown: bool) {
        if let Some(last_end_time) = self.last_end_time.replace(end_time).filter(|_| !has_grown) {
            self.miss_count = self.miss_count.saturating_add(1);
            self.miss_seconds = DECAY * self.miss_seconds + (end_time - start_time).as_secs_f32();
            self.total_seconds =
                DECAY * self.total_seconds + (end_time - last_end_time).as_secs_f32();
        }
    }

    pub(super) fn scale_budget(&self, budget_bytes: usize) -> usize {
        if self.miss_count >= MIN_MISS_COUNT
            && self.miss_seconds > MAX_TIME_SHARE * self.total_seconds
        {
            return budget_bytes.saturating_mul(BUDGET_FACTOR);
        }
        budget_bytes
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn raises_budget_only_for_expensive_misses() {
        for (work_millis, has_grown, expected_bytes) in
            [(1, false, 800), (9, false, 100), (1, true, 100)]
        {
            let (mut cost, mut time) = (MissCost::default(), Instant::now());
            for _ in 0..=MIN_MISS_COUNT {
                let start_time = time + Duration::from_millis(work_millis);
                time = start_time + Duration::from_millis(3);
                cost.record_miss(start_time, time, has_grown);
            }
            assert_eq!(cost.scale_budget(100), expected_bytes);
        }
    }
}
