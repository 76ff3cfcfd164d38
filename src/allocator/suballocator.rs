//! Places allocations in pooled segments and slabs, and tracks their share of the capacity.
//!
//! Each pooled segment has its own [`FirstFit`]. Pages outside them come from the page allocator.

use std::ops::Range;

use rangemap::RangeSet;

use super::slabs::Slabs;
use crate::device::SizeClass;
use crate::host::{HostRange, get_page_size, intersect_ranges};
use crate::placement::{Block, FirstFit};

/// Whole pages, or a chunk of a slab.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Suballocation {
    pub(crate) range: HostRange,
    /// The index hint of its [`Block`]. It is a `usize`, since copying struct padding stalls the
    /// processor.
    pub(super) index_hint: usize,
}

impl Suballocation {
    #[inline(always)]
    pub(crate) fn is_chunk(self) -> bool {
        self.range.bytes < get_page_size()
    }
}

impl From<HostRange> for Suballocation {
    fn from(range: HostRange) -> Self {
        Self {
            range,
            index_hint: 0,
        }
    }
}

impl From<Block> for Suballocation {
    #[inline(always)]
    fn from(block: Block) -> Self {
        let (address, bytes) = (block.offset() as usize, block.size() as usize);
        Self {
            range: HostRange { address, bytes },
            index_hint: block.get_index_hint() as usize,
        }
    }
}

#[inline(always)]
pub(super) fn to_offsets(range: HostRange) -> Range<u64> {
    range.address as u64..range.end() as u64
}

struct PooledSegment {
    range: HostRange,
    /// Offsets are host addresses, and units are bytes.
    free_ranges: FirstFit,
    /// Free ranges whose pages are decommitted. They are not in `free_ranges`.
    decommitted: Vec<HostRange>,
    is_open: bool,
}

/// A suballocation is charged to the capacity when it is allocated, and must be charged when it is
/// freed.
pub(crate) struct Suballocator {
    /// In address order.
    segments: Vec<PooledSegment>,
    slabs: Slabs,
    capacity_bytes: usize,
    /// The bytes of the pages of live and quarantined buffers, plus those reserved for requests.
    used_bytes: usize,
}

impl Suballocator {
    pub(crate) fn new(capacity_bytes: usize) -> Self {
        Self {
            segments: Vec::new(),
            slabs: Slabs::default(),
            capacity_bytes,
            used_bytes: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn get_used_bytes(&self) -> usize {
        self.used_bytes
    }

    pub(super) fn get_available_bytes(&self) -> usize {
        self.capacity_bytes.saturating_sub(self.used_bytes)
    }

    /// Returns whether `used_bytes`, less `reserved_bytes`, is within the capacity.
    #[inline(always)]
    pub(super) fn is_within_budget(&self, reserved_bytes: usize) -> bool {
        self.used_bytes - reserved_bytes <= self.capacity_bytes
    }

    /// Charges `bytes` that have no range yet. Returns `false` if they exceed the available bytes.
    pub(super) fn reserve_budget(&mut self, bytes: usize) -> bool {
        let is_within_budget = bytes <= self.get_available_bytes();
        self.used_bytes += usize::from(is_within_budget) * bytes;
        is_within_budget
    }

    pub(super) fn release_budget(&mut self, bytes: usize) {
        self.used_bytes -= bytes;
    }

    pub(super) fn set_charged(&mut self, suballocation: Suballocation, is_charged: bool) {
        match (suballocation.is_chunk(), is_charged) {
            (true, _) => self
                .slabs
                .set_charged(suballocation, is_charged, &mut self.used_bytes),
            (false, true) => self.used_bytes += suballocation.range.bytes,
            (false, false) => self.used_bytes -= suballocation.range.bytes,
        }
    }

    /// Allocates the first fit in a slab or a pooled segment.
    #[inline(always)]
    pub(crate) fn allocate(&mut self, class: SizeClass) -> Option<Suballocation> {
        if let Some(chunk) = self.allocate_chunk(class) {
            return Some(chunk);
        }
        let mut open = self.segments.iter_mut().filter(|segment| segment.is_open);
        let pages = open.find_map(|segment| {
            segment
                .free_ranges
                .alloc(class.get_page_range_bytes() as u64)
        })?;
        Some(self.allocate_from_pages(pages.into(), class))
    }

    /// Allocates a chunk of an existing slab.
    #[inline(always)]
    pub(super) fn allocate_chunk(&mut self, class: SizeClass) -> Option<Suballocation> {
        match class {
            SizeClass::SlabChunk(bytes) => self.slabs.allocate_chunk(bytes, &mut self.used_bytes),
            SizeClass::Pages(_) => None,
        }
    }

    /// Charges `pages`, which have the size that `class` needs. For a chunk, makes them a new slab.
    #[inline(always)]
    pub(super) fn allocate_from_pages(
        &mut self,
        pages: Suballocation,
        class: SizeClass,
    ) -> Suballocation {
        self.used_bytes += pages.range.bytes;
        match class {
            SizeClass::SlabChunk(bytes) => self.slabs.create(pages, bytes),
            SizeClass::Pages(_) => pages,
        }
    }

    /// Allocates exactly `pages`, uncharged, if they are free in a pooled segment.
    pub(super) fn allocate_at(&mut self, pages: HostRange) -> Option<Suballocation> {
        let block = self
            .find_segment(pages.address)?
            .free_ranges
            .alloc_at(to_offsets(pages))?;
        Some(block.into())
    }

    /// Resizes `pages` in place to `bytes`, if their segment is open and has the free range. The
    /// charge does not change.
    pub(super) fn resize(&mut self, pages: HostRange, bytes: usize) -> Option<Suballocation> {
        let segment = self
            .find_segment(pages.address)
            .filter(|segment| segment.is_open)?;
        let mut block = segment.free_ranges.reconstruct_block(to_offsets(pages), 0);
        segment
            .free_ranges
            .resize(&mut block, bytes as u64)
            .then(|| block.into())
    }

    /// Frees `suballocation`, and returns any pages that became free outside the pooled segments.
    #[inline(always)]
    pub(crate) fn free(&mut self, suballocation: Suballocation) -> Option<HostRange> {
        let mut pages = suballocation;
        if suballocation.is_chunk() {
            pages = self.slabs.free_chunk(suballocation, &mut self.used_bytes)?;
        } else {
            self.used_bytes -= pages.range.bytes;
        }
        let Some(PooledSegment { free_ranges, .. }) = self.find_segment(pages.range.address) else {
            return Some(pages.range);
        };
        free_ranges
            .free(free_ranges.reconstruct_block(to_offsets(pages.range), pages.index_hint as u32));
        None
    }

    #[inline(always)]
    pub(super) fn is_pooled(&self, address: usize) -> bool {
        self.segments
            .iter()
            .any(|segment| segment.range.contains(address))
    }

    pub(crate) fn add_segment(&mut self, range: HostRange) {
        let index = self
            .segments
            .partition_point(|segment| segment.range < range);
        let segment = PooledSegment {
            range,
            free_ranges: FirstFit::from_range(to_offsets(range)),
            decommitted: Vec::new(),
            is_open: true,
        };
        self.segments.insert(index, segment);
    }

    /// Replaces the segments within `range` with one open segment. The rest of `range` becomes
    /// free.
    pub(super) fn merge_segments(&mut self, range: HostRange) {
        let merged: Vec<_> = (self
            .segments
            .extract_if(.., |segment| range.overlaps(segment.range)))
        .collect();
        self.add_segment(range);
        let Some(segment) = self.find_segment(range.address) else {
            return;
        };
        let free_ranges = &mut segment.free_ranges;
        for old_segment in merged {
            segment.decommitted.extend(old_segment.decommitted);
            free_ranges.alloc_at(to_offsets(old_segment.range));
            for free_range in old_segment.free_ranges.iter_free_ranges() {
                free_ranges.free(free_ranges.reconstruct_block(free_range, 0));
            }
        }
    }

    /// Returns the last sequence of adjacent segments.
    pub(super) fn list_last_adjacent_segments(&self) -> Vec<HostRange> {
        let last = self
            .segments
            .chunk_by(|lower, upper| lower.range.end() == upper.range.address)
            .next_back();
        last.unwrap_or_default()
            .iter()
            .map(|segment| segment.range)
            .collect()
    }

    /// Returns the address of the first fit for `bytes`, and leaves it free.
    pub(super) fn find_first_fit(&mut self, bytes: usize) -> Option<usize> {
        let pages = self.allocate(SizeClass::Pages(bytes))?;
        self.free(pages);
        Some(pages.range.address)
    }

    /// Returns whether the page before `address` is free in a pooled segment.
    pub(super) fn follows_free_page(&mut self, address: usize) -> bool {
        let page = HostRange::from(address.saturating_sub(get_page_size())..address);
        self.allocate_at(page).is_some_and(|page| {
            self.set_charged(page, true);
            self.free(page).is_none()
        })
    }

    pub(super) fn has_free_range(&self, bytes: usize) -> bool {
        let mut open = self.segments.iter().filter(|segment| segment.is_open);
        open.any(|segment| segment.free_ranges.largest_hole() >= bytes as u64)
    }

    /// Returns the bytes by which the adjacent `segments`, once merged, have to be extended to
    /// contain a free range of `bytes`.
    pub(super) fn get_missing_bytes(&self, segments: &[HostRange], bytes: usize) -> usize {
        let adjacent = self
            .segments
            .iter()
            .filter(|segment| segments.contains(&segment.range));
        let free: RangeSet<u64> = adjacent
            .flat_map(|segment| segment.free_ranges.iter_free_ranges())
            .collect();
        if free
            .iter()
            .any(|free_range| free_range.end - free_range.start >= bytes as u64)
        {
            return 0;
        }
        let end = segments.last().map_or(0, |segment| segment.end());
        let last_free_range = free
            .last()
            .filter(|free_range| free_range.end == end as u64);
        let start = last_free_range.map_or(end, |free_range| free_range.start as usize);
        bytes.saturating_sub(end - start)
    }

    pub(super) fn set_open(&mut self, segment: HostRange, is_open: bool) {
        if let Some(segment) = self.find_segment(segment.address) {
            segment.is_open = is_open;
        }
    }

    /// Records that `pages`, which [`Self::allocate_at`] returned uncharged, are decommitted.
    pub(super) fn record_decommitted(&mut self, pages: HostRange) {
        if let Some(segment) = self.find_segment(pages.address) {
            segment.decommitted.push(pages);
        }
    }

    /// Removes the segment at `range`, and returns its free and its decommitted ranges. Its
    /// allocations stay live, outside any segment.
    pub(super) fn remove_segment(&mut self, range: HostRange) -> Option<[Vec<HostRange>; 2]> {
        let free_ranges = self.list_free_ranges(range);
        let segment = self
            .segments
            .extract_if(.., |segment| segment.range == range)
            .next()?;
        Some([free_ranges, segment.decommitted])
    }

    pub(super) fn list_free_ranges(&mut self, segment: HostRange) -> Vec<HostRange> {
        let free_ranges = self
            .find_segment(segment.address)
            .into_iter()
            .flat_map(|segment| segment.free_ranges.iter_free_ranges());
        free_ranges
            .map(|free_range| (free_range.start as usize..free_range.end as usize).into())
            .collect()
    }

    /// Returns each pooled segment with its free resident bytes.
    pub(super) fn list_segments(&self) -> Vec<(HostRange, usize)> {
        let segments = self.segments.iter();
        segments
            .map(|segment| (segment.range, segment.free_ranges.free_units() as usize))
            .collect()
    }

    pub(super) fn list_empty_segments(&self) -> Vec<HostRange> {
        let empty = self.segments.iter().filter(|segment| {
            let decommitted_bytes: usize =
                segment.decommitted.iter().map(|range| range.bytes).sum();
            segment.free_ranges.free_units() as usize + decommitted_bytes == segment.range.bytes
        });
        empty.map(|segment| segment.range).collect()
    }

    pub(super) fn get_pooled_free_bytes(&self) -> usize {
        self.segments
            .iter()
            .map(|segment| segment.free_ranges.free_units() as usize)
            .sum()
    }

    /// Returns the ranges that will be free once `dropped` are freed, including `free_pages`.
    pub(super) fn collect_free_ranges(
        &self,
        free_pages: &[HostRange],
        dropped: impl Iterator<Item = Suballocation>,
    ) -> RangeSet<u64> {
        let dropped = dropped.filter(|&range| !range.is_chunk() || !self.slabs.is_charged(range));
        let free = dropped
            .map(|range| range.range.round_to_pages())
            .chain(free_pages.iter().copied());
        let mut free: RangeSet<u64> = free.map(to_offsets).collect();
        free.extend(
            self.segments
                .iter()
                .flat_map(|segment| segment.free_ranges.iter_free_ranges()),
        );
        free
    }

    /// Returns the bytes of the largest range in `free`. A range ends at the boundary of a segment
    /// that is not entirely free.
    pub(super) fn get_largest_free_range(&self, mut free: RangeSet<u64>) -> usize {
        let get_length = |range: Range<u64>| (range.end - range.start) as usize;
        let mut largest = 0;
        for segment in self
            .segments
            .iter()
            .map(|segment| to_offsets(segment.range))
        {
            if free.gaps(&segment).next().is_some() {
                let inside = free
                    .overlapping(&segment)
                    .map(|range| intersect_ranges(range, &segment));
                largest = inside.map(get_length).fold(largest, usize::max);
                free.remove(segment);
            }
        }
        free.into_iter().map(get_length).fold(largest, usize::max)
    }

    #[inline(always)]
    fn find_segment(&mut self, address: usize) -> Option<&mut PooledSegment> {
        self.segments
            .iter_mut()
            .find(|segment| segment.range.contains(address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn to_range(pages: Range<usize>) -> HostRange {
        (pages.start * get_page_size()..pages.end * get_page_size()).into()
    }

    #[test]
    fn merges_free_ranges_only_across_empty_segments() {
        let mut suballocator = Suballocator::new(to_range(0..20).bytes);
        suballocator.add_segment(to_range(110..120));
        suballocator.add_segment(to_range(100..110));
        let page = suballocator
            .allocate(SizeClass::Pages(get_page_size()))
            .unwrap();
        assert_eq!(page.range, to_range(100..101));
        for (dropped, expected_pages) in [(None, 12), (Some(page), 22)] {
            let bytes = suballocator.get_largest_free_range(
                suballocator.collect_free_ranges(&[to_range(120..122)], dropped.into_iter()),
            );
            assert_eq!(bytes, expected_pages * get_page_size());
        }
    }
}
