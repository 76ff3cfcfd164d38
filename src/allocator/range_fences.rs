//! The last commands on freed ranges. Later buffers on those ranges are ordered after them.
//!
//! A free only appends to a log. A buffer that only the main queue uses never looks up its range,
//! so the log is merged into a map only for an access by the host or another queue.

use rangemap::RangeMap;

use crate::host::HostRange;
use crate::sync::QueueIndices;

const MIN_PRUNED_RANGE_COUNT: usize = 64;

/// The fences of one in-order queue. A later free of a range has a higher index, and replaces the
/// earlier one.
#[derive(Default)]
struct QueueFences {
    log: Vec<(HostRange, u64)>,
    by_address: RangeMap<usize, u64>,
    /// The number of entries in `by_address` after it was last pruned.
    pruned_count: usize,
}

#[derive(Default)]
pub(super) struct FreeRangeFences {
    main: QueueFences,
    map: QueueFences,
    /// An upper bound on the indices of all ranges.
    pub(super) last_indices: QueueIndices,
}

impl FreeRangeFences {
    #[inline(always)]
    pub(super) fn record(
        &mut self,
        range: HostRange,
        indices: QueueIndices,
        retired: QueueIndices,
    ) {
        self.main.record(range, indices.main, retired.main);
        self.map.record(range, indices.map, retired.map);
        self.last_indices = self.last_indices.max(indices);
    }

    /// Returns each queue's last submission index on any part of `range`, or 0 if it has retired.
    pub(super) fn find_last_indices(
        &mut self,
        range: HostRange,
        retired: QueueIndices,
    ) -> QueueIndices {
        let [main, map] = [(&mut self.main, retired.main), (&mut self.map, retired.map)].map(
            |(fences, retired)| {
                fences
                    .find_busy_extent(range, retired)
                    .map_or(0, |(last_index, _)| last_index)
            },
        );
        QueueIndices { main, map }
    }

    /// Returns the index of the last main-queue command that may still use `range`, and the end
    /// address of the busy bytes.
    pub(super) fn find_busy_extent(
        &mut self,
        range: HostRange,
        retired: QueueIndices,
    ) -> Option<(u64, usize)> {
        if self.last_indices.main <= retired.main {
            return None;
        }
        self.main.find_busy_extent(range, retired.main)
    }
}

impl QueueFences {
    #[inline(always)]
    fn record(&mut self, range: HostRange, index: u64, retired_index: u64) {
        if index > retired_index {
            if self.log.len() == self.log.capacity() {
                self.prune_log(retired_index);
            }
            self.log.push((range, index));
        }
    }

    /// Leaves the log at most half full, so that pruning takes amortised constant time.
    #[cold]
    fn prune_log(&mut self, retired_index: u64) {
        self.log.retain(|entry| entry.1 > retired_index);
        let capacity = MIN_PRUNED_RANGE_COUNT.max(2 * self.log.len());
        self.log.shrink_to(2 * capacity);
        self.log.reserve(capacity - self.log.len());
    }

    fn find_busy_extent(&mut self, range: HostRange, retired_index: u64) -> Option<(u64, usize)> {
        for (range, index) in self.log.drain(..).filter(|entry| entry.1 > retired_index) {
            self.by_address.insert(range.to_address_range(), index);
        }
        if self.by_address.len() > MIN_PRUNED_RANGE_COUNT.max(2 * self.pruned_count) {
            let ranges = std::mem::take(&mut self.by_address).into_iter();
            self.by_address = ranges.filter(|entry| entry.1 > retired_index).collect();
            self.pruned_count = self.by_address.len();
        }
        let busy = self
            .by_address
            .overlapping(range.to_address_range())
            .filter(|entry| *entry.1 > retired_index);
        busy.map(|(range, &index)| (index, range.end))
            .reduce(|(max_index, _), (index, end)| (max_index.max(index), end))
    }
}
