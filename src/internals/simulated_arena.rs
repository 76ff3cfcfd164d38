//! Simulates an arena's placement without memory or a device, to compute a workload's capacity.

use crate::allocator::{Suballocation, Suballocator};
use crate::device::{AllocationDescriptor, LayoutRules, SizeClass};
use crate::host::{HostRange, get_page_size};

/// The allowance for small buffers that the cache keeps in separate slabs. It is small because the
/// cache of a nearly full arena has at most eight sizes.
const MAX_SLAB_OVERHEAD_BYTES: usize = 2 << 20;

/// These two limits bound the run time on a trace with extreme sizes.
const MIN_SEGMENT_BYTES: usize = 1 << 20;
const MAX_SEGMENTS_PER_BUFFER: usize = 4096;

/// An arena of unlimited capacity whose buffers are never accessed, on a typical zero-copy device.
pub struct SimulatedArena {
    rules: LayoutRules,
    suballocator: Suballocator,
    /// The end address of the last pooled segment.
    segments_end: usize,
    /// The bytes that the live buffers would use if no two shared a slab.
    worst_case_bytes: usize,
    /// The peak of the used bytes.
    pub peak_used_bytes: usize,
    /// The peak of `worst_case_bytes`. An arena can reach it when the host accesses small buffers,
    /// since its cache reuses a dropped one at the same address.
    worst_case_peak_bytes: usize,
    /// The high-water mark: the end address of the highest page that was used.
    pub high_water_mark: usize,
}

/// A live buffer of a simulated arena.
pub struct SimulatedAllocation {
    /// Empty unless the buffer is larger than one segment.
    whole_segments: Vec<Suballocation>,
    remainder: Suballocation,
}

impl SimulatedArena {
    /// Simulates a device whose largest allocation is `max_allocation_bytes`, and whose pooled
    /// segments have at most `max_segment_bytes`.
    pub fn new(max_allocation_bytes: usize, max_segment_bytes: usize) -> Self {
        let mut rules = LayoutRules::for_default_gpu(max_allocation_bytes);
        let max_segment_bytes =
            max_segment_bytes.max(MIN_SEGMENT_BYTES) / get_page_size() * get_page_size();
        rules.max_pooled_segment_bytes = rules.max_pooled_segment_bytes.min(max_segment_bytes);
        Self {
            rules,
            suballocator: Suballocator::new(usize::MAX),
            segments_end: 0,
            worst_case_bytes: 0,
            peak_used_bytes: 0,
            worst_case_peak_bytes: 0,
            high_water_mark: 0,
        }
    }

    /// Returns the buffer's address, or `None` if no capacity would make the request succeed.
    pub fn allocate_buffer(
        &mut self,
        bytes: usize,
        alignment: usize,
    ) -> Option<(usize, SimulatedAllocation)> {
        let descriptor =
            AllocationDescriptor::for_buffer(bytes, self.rules.encode_alignment(alignment).ok()?);
        self.rules.check_allocation_size(descriptor).ok()?;
        let (mut class, segment_bytes) = (
            self.rules.get_size_class(descriptor),
            self.rules.max_pooled_segment_bytes,
        );
        let whole_segment_count = (class.get_page_range_bytes() - 1) / segment_bytes;
        let mut whole_segments = Vec::new();
        if whole_segment_count > MAX_SEGMENTS_PER_BUFFER {
            return None;
        } else if whole_segment_count > 0 {
            class = SizeClass::Pages(
                class.get_page_range_bytes() - whole_segment_count * segment_bytes,
            );
            whole_segments = (0..whole_segment_count)
                .map(|_| self.suballocate_range(SizeClass::Pages(segment_bytes)))
                .collect::<Option<_>>()?;
        }
        let remainder = self.suballocate_range(class)?;
        let start = whole_segments.first().unwrap_or(&remainder).range.address;
        Some((
            self.rules.compute_buffer_range(descriptor, start).address,
            SimulatedAllocation {
                whole_segments,
                remainder,
            },
        ))
    }

    fn suballocate_range(&mut self, class: SizeClass) -> Option<Suballocation> {
        let suballocation = self.suballocator.allocate(class).or_else(|| {
            let (address, bytes) = (self.segments_end, self.rules.max_pooled_segment_bytes);
            self.segments_end = address.checked_add(bytes)?;
            self.suballocator.add_segment(HostRange { address, bytes });
            self.suballocator.allocate(class)
        })?;
        self.worst_case_bytes = self
            .worst_case_bytes
            .checked_add(class.get_page_range_bytes())?;
        self.worst_case_peak_bytes = self.worst_case_peak_bytes.max(self.worst_case_bytes);
        self.peak_used_bytes = self.peak_used_bytes.max(self.suballocator.get_used_bytes());
        self.high_water_mark = self
            .high_water_mark
            .max(suballocation.range.round_to_pages().end());
        Some(suballocation)
    }

    /// Returns the peak of the used bytes, plus an allowance for small buffers that share no slab.
    pub fn get_min_capacity(&self) -> usize {
        (self.worst_case_peak_bytes)
            .min(self.peak_used_bytes.saturating_add(MAX_SLAB_OVERHEAD_BYTES))
    }

    /// Frees a buffer's suballocations.
    pub fn free(&mut self, allocation: SimulatedAllocation) {
        for suballocation in allocation
            .whole_segments
            .into_iter()
            .chain([allocation.remainder])
        {
            self.worst_case_bytes -= suballocation.range.bytes.max(get_page_size());
            self.suballocator.free(suballocation);
        }
    }
}
