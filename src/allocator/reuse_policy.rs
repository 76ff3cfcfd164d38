//! Decides when an allocation may deviate from first-fit, to keep a mapping or avoid a busy range.
//!
//! Both displace other allocations, which fragments an arena that is barely large enough for
//! first-fit. That is harmless if the arena is mostly free, or if the host uses few distinct sizes,
//! since equal sizes reuse each other's ranges.

use smallvec::SmallVec;

use crate::device::AllocationDescriptor;

const MAX_SIZE_COUNT: usize = 8;

/// The duration, in clock ticks, of the penalty for too many sizes, a relocation or the first
/// overflow.
const MIN_PENALTY_TICKS: u64 = 4096;
const PENALTY_FACTOR: u64 = 8;

/// Until the host has used this many buffers, there are too few samples of their sizes.
const WARM_UP_TICKS: u64 = 16;

/// Until the host has used this many buffers, a low peak may be only the start of a workload.
const STABLE_PEAK_TICKS: u64 = 256;

/// Added to the budgets that derive from the peak.
const MIN_BUDGET_BYTES: usize = 1 << 20;

/// Durations are in ticks of `clock`, which counts the freed buffers that the host has used.
#[derive(Default)]
pub(super) struct ReusePolicy {
    capacity_bytes: usize,
    /// Whether a request needs a contiguous free range, so that fragmentation can make it fail.
    can_fragment: bool,
    recent_sizes: SmallVec<AllocationDescriptor, MAX_SIZE_COUNT>,
    clock: u64,
    /// The `clock` values at which the penalties for too many sizes and for an overflow expire.
    size_penalty_end: u64,
    overflow_penalty_end: u64,
    /// The `clock` value from which first-fit is preserved again after a relocation.
    relocation_penalty_end: u64,
    overflow_penalty_ticks: u64,
    has_displaced: bool,
    forced_relocation_peak_bytes: Option<usize>,
}

impl ReusePolicy {
    pub(super) fn new(capacity_bytes: usize, can_fragment: bool) -> Self {
        Self {
            capacity_bytes,
            can_fragment,
            overflow_penalty_ticks: MIN_PENALTY_TICKS,
            ..Self::default()
        }
    }

    pub(super) fn record_host_use(&mut self, descriptor: AllocationDescriptor) {
        self.clock += 1;
        if !self.recent_sizes.contains(&descriptor) {
            if self.recent_sizes.len() == MAX_SIZE_COUNT {
                self.recent_sizes.clear();
                self.size_penalty_end = self.clock + MIN_PENALTY_TICKS;
            }
            self.recent_sizes.push(descriptor);
        }
    }

    pub(super) fn record_displacement(&mut self) {
        self.has_displaced = true;
    }

    pub(super) fn record_relocation(&mut self) {
        self.relocation_penalty_end = self.clock + MIN_PENALTY_TICKS;
    }

    /// Records a relocation that may fragment the arena, because its wait for the device timed out.
    pub(super) fn record_forced_relocation(&mut self, peak_bytes: usize) {
        self.forced_relocation_peak_bytes = Some(peak_bytes);
    }

    /// Returns whether a relocation was forced since the peak has reached `peak_bytes`.
    pub(super) fn has_forced_relocation_at(&self, peak_bytes: usize) -> bool {
        self.forced_relocation_peak_bytes == Some(peak_bytes)
    }

    /// Records an overflow: a request found no free range, although it was within the capacity.
    pub(super) fn record_overflow(&mut self) {
        if std::mem::take(&mut self.has_displaced) && self.clock >= self.overflow_penalty_end {
            self.overflow_penalty_end = self.clock.saturating_add(self.overflow_penalty_ticks);
            self.overflow_penalty_ticks =
                self.overflow_penalty_ticks.saturating_mul(PENALTY_FACTOR);
        }
    }

    /// Returns whether a request for the host skips a busy range without waiting for the device.
    pub(super) fn allows_skipping(&self, peak_bytes: usize) -> bool {
        self.allows_displacement(peak_bytes <= self.capacity_bytes / 2)
    }

    /// Returns the maximum bytes of pooled ranges to cache.
    pub(super) fn get_cache_budget(&self, peak_bytes: usize) -> usize {
        let is_mostly_free = peak_bytes <= self.capacity_bytes / 4;
        let is_allowed = self.allows_displacement(is_mostly_free && !self.can_fragment)
            && (is_mostly_free || self.clock >= WARM_UP_TICKS);
        usize::from(is_allowed) * Self::get_budget(peak_bytes)
    }

    /// Returns whether a cached pooled range may be reused only by a request whose first fit it is.
    /// After a relocation, there is no first-fit layout to preserve.
    pub(super) fn preserves_first_fit(&self, peak_bytes: usize) -> bool {
        let may_be_nearly_full =
            peak_bytes > self.capacity_bytes / 4 || self.clock < STABLE_PEAK_TICKS;
        may_be_nearly_full
            && peak_bytes > MIN_BUDGET_BYTES
            && self.clock >= self.relocation_penalty_end
    }

    pub(super) fn evicts_at_new_peak(&self) -> bool {
        self.clock >= WARM_UP_TICKS
    }

    /// Returns the maximum bytes to keep for reuse, in addition to the live bytes.
    pub(super) fn get_budget(peak_bytes: usize) -> usize {
        peak_bytes
            .saturating_mul(2)
            .saturating_add(MIN_BUDGET_BYTES)
    }

    fn allows_displacement(&self, is_mostly_free: bool) -> bool {
        self.clock >= self.overflow_penalty_end
            && (is_mostly_free || self.clock >= self.size_penalty_end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn use_sizes(policy: &mut ReusePolicy, size_count: usize, buffer_count: u64) {
        for bytes in (1..=size_count).cycle().take(buffer_count as usize) {
            policy.record_host_use(AllocationDescriptor::for_buffer(bytes, 0));
        }
    }

    #[test]
    fn allows_many_sizes_only_in_mostly_free_arena() {
        let mut policy = ReusePolicy::new(100, false);
        assert_eq!(policy.get_cache_budget(26), 0);
        use_sizes(&mut policy, MAX_SIZE_COUNT, 100);
        assert!(policy.allows_skipping(100) && policy.get_cache_budget(100) > 0);
        use_sizes(&mut policy, MAX_SIZE_COUNT + 1, 100);
        assert!(!policy.allows_skipping(51) && policy.allows_skipping(50));
        assert_eq!(
            [26, 25].map(|peak| policy.get_cache_budget(peak) > 0),
            [false, true]
        );
    }

    #[test]
    fn increases_penalty_after_each_overflow() {
        let mut policy = ReusePolicy::new(100, false);
        for penalty in [MIN_PENALTY_TICKS, PENALTY_FACTOR * MIN_PENALTY_TICKS] {
            policy.record_displacement();
            policy.record_overflow();
            use_sizes(&mut policy, 1, penalty - 1);
            assert!(!policy.allows_skipping(1));
            use_sizes(&mut policy, 1, 1);
            assert!(policy.allows_skipping(1));
        }
    }
}
