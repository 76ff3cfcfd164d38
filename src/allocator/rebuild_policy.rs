//! Decides when to cover the free pages with pooled segments again.
//!
//! A rebuild is due once dedicated segments have cost about as much as it will, and few bytes are
//! in use: each live allocation leaves a segment boundary that no later allocation can span.

pub(super) struct SegmentRebuildPolicy {
    /// The total bytes of the dedicated segments created since the last rebuild.
    dedicated_bytes: usize,
    /// The minimum of the used bytes since the last rebuild.
    min_used_bytes: usize,
    /// A rebuild requires `used_bytes < threshold_bytes`. The threshold is half of the used bytes
    /// at the last rebuild, or `usize::MAX` once `dedicated_bytes` amortises another.
    threshold_bytes: usize,
}

impl Default for SegmentRebuildPolicy {
    fn default() -> Self {
        Self {
            dedicated_bytes: 0,
            min_used_bytes: usize::MAX,
            threshold_bytes: 0,
        }
    }
}

impl SegmentRebuildPolicy {
    pub(super) fn record_dedicated_segment(&mut self, bytes: usize, resident_bytes: usize) {
        self.dedicated_bytes = self.dedicated_bytes.saturating_add(bytes);
        if self.dedicated_bytes >= resident_bytes.saturating_sub(self.min_used_bytes) / 2 {
            self.threshold_bytes = usize::MAX;
        }
    }

    #[inline]
    pub(super) fn record_free(&mut self, used_bytes: usize) {
        self.min_used_bytes = self.min_used_bytes.min(used_bytes);
    }

    #[inline]
    pub(super) fn is_due(&self, used_bytes: usize) -> bool {
        // The tolerance is for workloads whose live bytes only grow, and never return to the
        // minimum.
        used_bytes < self.threshold_bytes
            && used_bytes
                <= self
                    .min_used_bytes
                    .saturating_add(self.dedicated_bytes / 16)
    }

    pub(super) fn is_at_minimum(&self, used_bytes: usize) -> bool {
        used_bytes <= self.min_used_bytes
    }

    pub(super) fn record_rebuild(&mut self, used_bytes: usize) {
        *self = Self {
            dedicated_bytes: 0,
            min_used_bytes: used_bytes,
            threshold_bytes: used_bytes.div_ceil(2),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rebuilds_when_amortised_or_usage_halves() {
        let mut policy = SegmentRebuildPolicy::default();
        policy.record_free(0);
        policy.record_dedicated_segment(320, 1000);
        assert!(!policy.is_due(0));
        policy.record_dedicated_segment(320, 1000);
        assert!(policy.is_due(40) && !policy.is_due(41));
        policy.record_rebuild(40);
        assert!(policy.is_due(19) && !policy.is_due(20));
    }
}
