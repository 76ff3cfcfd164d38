//! A map of what occupies each part of an address range.

use std::ops::Range;

use rangemap::RangeMap;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum RangeKind {
    /// The program's own `malloc`.
    Host,
    /// A live OpenCL buffer.
    Buffer,
    /// Any other mapping: the arena's free ranges, or the driver's own memory.
    Other,
    Free,
}

/// An address range, partitioned by [`RangeKind`].
#[derive(Serialize, Deserialize)]
pub struct AddressMap {
    /// In order of address, without gaps.
    ranges: Vec<(Range<usize>, RangeKind)>,
    pub bounds: Range<usize>,
}

impl AddressMap {
    /// Later entries of `used_ranges` override earlier ones. All other addresses are free.
    pub fn new(
        bounds: Range<usize>,
        used_ranges: impl IntoIterator<Item = (Range<usize>, RangeKind)>,
    ) -> Self {
        let mut kinds = RangeMap::from([(bounds.clone(), RangeKind::Free)]);
        kinds.extend(
            used_ranges
                .into_iter()
                .filter(|(range, _)| !range.is_empty()),
        );
        let ranges = clip_ranges(kinds, bounds.clone()).collect();
        Self { ranges, bounds }
    }

    /// Lists the kind and the size in bytes of each range within `bounds`, in address order.
    pub fn list_ranges(&self, bounds: Range<usize>) -> impl Iterator<Item = (RangeKind, usize)> {
        clip_ranges(self.ranges.iter().cloned(), bounds).map(|(range, kind)| (kind, range.len()))
    }

    pub fn get_free_bytes(&self) -> usize {
        self.list_free_range_sizes().sum()
    }

    pub fn get_largest_free_range_bytes(&self) -> usize {
        self.list_free_range_sizes().max().unwrap_or(0)
    }

    fn list_free_range_sizes(&self) -> impl Iterator<Item = usize> {
        self.list_ranges(self.bounds.clone())
            .filter_map(|(kind, bytes)| (kind == RangeKind::Free).then_some(bytes))
    }
}

/// The addresses that `items` occupies.
pub fn get_address_range<T>(items: &[T]) -> Range<usize> {
    let Range { start, end } = items.as_ptr_range();
    start.addr()..end.addr()
}

fn clip_ranges(
    ranges: impl IntoIterator<Item = (Range<usize>, RangeKind)>,
    bounds: Range<usize>,
) -> impl Iterator<Item = (Range<usize>, RangeKind)> {
    ranges
        .into_iter()
        .map(move |(range, kind)| {
            (
                range.start.max(bounds.start)..range.end.min(bounds.end),
                kind,
            )
        })
        .filter(|(range, _)| !range.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_only_unused_addresses_within_bounds() {
        let used_ranges = [
            (0..110, RangeKind::Other),
            (130..150, RangeKind::Host),
            (140..160, RangeKind::Buffer),
            (300..400, RangeKind::Other),
        ];
        let address_map = AddressMap::new(100..200, used_ranges);
        assert_eq!(address_map.get_free_bytes(), 20 + 40);
        assert_eq!(address_map.get_largest_free_range_bytes(), 40);
    }
}
