//! Detects whether a loop's dedicated allocations would all fit in the cache, if pages moved once.
//!
//! It counts what a cache without eviction would hold, and resets whenever that exceeds the free
//! bytes.

use rustc_hash::FxHashMap;

use crate::device::AllocationDescriptor;

const MAX_DESCRIPTOR_COUNT: usize = 65_536;

#[derive(Default)]
pub(super) struct EvictionHistory {
    /// The number of evicted entries of each descriptor that have not been requested since.
    counts: FxHashMap<AllocationDescriptor, usize>,
    bytes: usize,
    /// The number of requests for evicted entries since the last reset.
    repeat_count: usize,
    /// Twice the highest `repeat_count` at any reset, since those repeats were only part of a
    /// longer loop.
    required_repeat_count: usize,
}

impl EvictionHistory {
    pub(super) fn record_eviction(&mut self, descriptor: AllocationDescriptor) {
        *self.counts.entry(descriptor).or_default() += 1;
        self.bytes = self.bytes.saturating_add(descriptor.bytes);
    }

    /// Records a cache miss, and returns whether moving pages is likely to prevent further misses.
    /// `free_bytes` counts the bytes that are neither live nor cached.
    pub(super) fn record_miss(
        &mut self,
        descriptor: AllocationDescriptor,
        free_bytes: usize,
    ) -> bool {
        let count = self.counts.get_mut(&descriptor).filter(|count| **count > 0);
        let is_repeat = count.is_some();
        if let Some(count) = count {
            *count -= 1;
        }
        self.bytes = self
            .bytes
            .saturating_sub(usize::from(is_repeat) * descriptor.bytes);
        self.repeat_count += usize::from(is_repeat);
        if self.bytes.saturating_add(descriptor.bytes) > free_bytes
            || self.counts.len() > MAX_DESCRIPTOR_COUNT
        {
            *self = Self {
                required_repeat_count: self.required_repeat_count.max(2 * self.repeat_count),
                ..Self::default()
            };
            return false;
        }
        is_repeat && self.repeat_count > self.required_repeat_count
    }
}
