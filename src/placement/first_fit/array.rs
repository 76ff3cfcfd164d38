//! A bounded array of free ranges in address order: how they are searched, split and merged.
//!
//! ```text
//! slot    0 ..    first_slot ..            SENTINEL    .. SLOT_COUNT
//!         zeros   free ranges, ascending   u64::MAX    padding
//! ```
//!
//! The zeros sort first and fit no request, and the sentinel sorts last and fits every request, so
//! a search needs no other termination condition. The unused slots are at the low end because
//! first-fit changes that end most often, so few entries have to move.

use std::ops::Range;

use super::free_range::FreeRange;

/// Loops are unrolled by this many slots. An array ends in as many padding slots, so that a loop
/// may read past the sentinel.
pub const UNROLL_COUNT: usize = 8;

/// `SLOT_COUNT` is a power of two up to 256, plus [`UNROLL_COUNT`].
pub struct FreeRangeArray<const SLOT_COUNT: usize> {
    ends: [u64; SLOT_COUNT],
    sizes: [u64; SLOT_COUNT],
    first_slot: u8,
}

// An operation takes about a dozen cycles, so `inline(always)` saves much of its cost.
impl<const SLOT_COUNT: usize> FreeRangeArray<SLOT_COUNT> {
    const UNPADDED_SLOT_COUNT: usize = SLOT_COUNT - UNROLL_COUNT;
    pub const SENTINEL: usize = Self::UNPADDED_SLOT_COUNT - 1;
    /// Slot 0 stays empty, so that every free range has a slot below it.
    pub const CAPACITY: usize = Self::SENTINEL - 1;

    /// `free_ranges` must be in address order, and have at most `CAPACITY` entries.
    pub fn new(free_ranges: &[FreeRange]) -> Self {
        let first = Self::SENTINEL - free_ranges.len();
        let mut array = Self {
            ends: [0; SLOT_COUNT],
            sizes: [0; SLOT_COUNT],
            first_slot: first as u8,
        };
        for (slot, &free_range) in (first..).zip(free_ranges) {
            array.set(slot, free_range);
        }
        array.set(
            Self::SENTINEL,
            FreeRange {
                end: u64::MAX,
                size: u64::MAX,
            },
        );
        array
    }

    /// Returns the slots that hold free ranges.
    #[inline(always)]
    pub fn get_occupied_slots(&self) -> Range<usize> {
        Self::mask_slot(self.first_slot.into())..Self::SENTINEL
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        Self::SENTINEL - self.get_occupied_slots().start
    }

    pub fn to_vec(&self) -> Vec<FreeRange> {
        self.get_occupied_slots()
            .map(|slot| self.get(slot))
            .collect()
    }

    #[inline(always)]
    pub fn get(&self, slot: usize) -> FreeRange {
        let slot = Self::mask_slot(slot);
        FreeRange {
            end: self.ends[slot],
            size: self.sizes[slot],
        }
    }

    #[inline(always)]
    pub fn set(&mut self, slot: usize, free_range: FreeRange) {
        let slot = Self::mask_slot(slot);
        self.ends[slot] = free_range.end;
        self.sizes[slot] = free_range.size;
    }

    /// Returns zeros if the array is empty.
    #[inline(always)]
    pub fn last(&self) -> FreeRange {
        self.get(Self::SENTINEL - 1)
    }

    /// Returns the end of the last free range, with the size of the largest.
    #[inline(always)]
    pub fn compute_summary(&self) -> FreeRange {
        // One maximum per group keeps the chains of dependent comparisons short.
        let find_max = |sizes: &[u64]| sizes.iter().copied().fold(0, u64::max);
        let (groups, rest) = self.sizes[..Self::SENTINEL].as_chunks::<UNROLL_COUNT>();
        let size = groups
            .iter()
            .map(|group| find_max(group))
            .fold(find_max(rest), u64::max);
        FreeRange {
            end: self.last().end,
            size,
        }
    }

    /// Returns the first slot with at least `size` units.
    #[inline(always)]
    pub fn find_first_fit(&self, size: u64) -> Option<usize> {
        let mut start = self.get_occupied_slots().start;
        let slot = loop {
            if let Some(step) = self.sizes[start..][..UNROLL_COUNT]
                .iter()
                .position(|&free_size| free_size >= size)
            {
                break Self::mask_slot(start + step);
            }
            start = Self::mask_slot(start + UNROLL_COUNT);
        };
        (slot != Self::SENTINEL).then_some(slot)
    }

    /// Returns the first slot that ends after `offset`, which must be below `u64::MAX`.
    ///
    /// Scans from `slot_hint`, which may have any value. The scan is nearly free if the hint is
    /// close and the branch predictor has seen the requests before.
    #[inline(always)]
    pub fn find_slot_from_hint(&self, offset: u64, slot_hint: usize) -> usize {
        // This loop is unrolled less than the others, because most scans are short.
        const STRIDE: usize = UNROLL_COUNT / 2;
        let mut slot = slot_hint % Self::UNPADDED_SLOT_COUNT;
        if self.ends[slot] <= offset {
            loop {
                for step in 1..=STRIDE {
                    if self.ends[slot + step] > offset {
                        return Self::mask_slot(slot + step);
                    }
                }
                slot = Self::mask_slot(slot + STRIDE);
            }
        }
        loop {
            for step in 0..STRIDE {
                if self.get(slot - step - 1).end <= offset {
                    return Self::mask_slot(slot - step);
                }
            }
            slot -= STRIDE;
            // The hint can be far too high: each insertion above a slot moves its entry down.
            while slot >= STRIDE && self.get(slot - STRIDE).end > offset {
                slot -= STRIDE;
            }
        }
    }

    /// Returns the same slot as [`Self::find_slot_from_hint`], with no branch to mispredict.
    #[inline(always)]
    pub fn find_slot_branchless(&self, offset: u64) -> usize {
        let is_before = |slot: usize| usize::from(self.ends[Self::mask_slot(slot)] <= offset);
        let group_count: usize = (1..Self::UNPADDED_SLOT_COUNT / UNROLL_COUNT)
            .map(|group| is_before(group * UNROLL_COUNT - 1))
            .sum();
        let start = group_count * UNROLL_COUNT;
        start
            + (0..UNROLL_COUNT - 1)
                .map(|step| is_before(start + step))
                .sum::<usize>()
    }

    /// Allocates the first `size` units of the free range in `slot`, and returns its previous
    /// value.
    #[inline(always)]
    pub fn allocate_prefix(&mut self, slot: usize, size: u64) -> FreeRange {
        let free_range = self.get(slot);
        self.sizes[Self::mask_slot(slot)] = free_range.size - size;
        if free_range.size == size {
            self.remove(slot);
        }
        free_range
    }

    /// Adds `freed` just below the slot `above`, and merges it with adjacent free ranges.
    ///
    /// The array must not be full. Returns the merged free range.
    #[inline(always)]
    pub fn insert_and_merge(&mut self, above: usize, freed: FreeRange) -> FreeRange {
        let below = above.wrapping_sub(1);
        let merges_below = self.get(below).end == freed.get_start() && freed.get_start() != 0;
        // The sentinel starts at 0, where nothing ends.
        let merges_above = self.get(above).get_start() == freed.end;
        let mut merged = freed;
        if merges_above {
            merged.end = self.get(above).end;
            merged.size += self.get(above).size;
            if merges_below {
                merged.size += self.get(below).size;
                self.remove(below);
            }
            self.sizes[Self::mask_slot(above)] = merged.size;
        } else if merges_below {
            merged.size += self.get(below).size;
            self.set(below, merged);
        } else {
            self.insert(above, freed);
        }
        merged
    }

    /// Inserts `free_range` just below the slot `above`, and moves the entries before it down.
    #[inline(always)]
    pub fn insert(&mut self, above: usize, free_range: FreeRange) {
        let first = self.get_occupied_slots().start;
        if above > first + UNROLL_COUNT {
            self.move_slots(first..above, first - 1);
        } else {
            for slot in (0..UNROLL_COUNT)
                .map(|step| first + step)
                .take_while(|&slot| slot < above)
            {
                self.move_slot(slot, slot - 1);
            }
        }
        self.set(above.wrapping_sub(1), free_range);
        self.first_slot -= 1;
    }

    /// Removes the entry in `slot`, and moves the entries before it up.
    #[inline(always)]
    pub fn remove(&mut self, slot: usize) {
        let (first, slot) = (self.get_occupied_slots().start, Self::mask_slot(slot));
        if slot > first + UNROLL_COUNT {
            self.move_slots(first..slot, first + 1);
        } else {
            for step in (0..UNROLL_COUNT).take_while(|step| first + step < slot) {
                self.move_slot(slot - step - 1, slot - step);
            }
        }
        self.set(first, FreeRange { end: 0, size: 0 });
        self.first_slot += 1;
    }

    #[inline(always)]
    fn move_slot(&mut self, source: usize, destination: usize) {
        self.ends[destination] = self.ends[source];
        self.sizes[destination] = self.sizes[source];
    }

    fn move_slots(&mut self, source: Range<usize>, destination: usize) {
        self.ends.copy_within(source.clone(), destination);
        self.sizes.copy_within(source, destination);
    }

    /// Returns a valid `slot` unchanged, and lets the compiler omit bounds checks.
    #[inline(always)]
    fn mask_slot(slot: usize) -> usize {
        debug_assert!(slot < Self::UNPADDED_SLOT_COUNT);
        slot % Self::UNPADDED_SLOT_COUNT
    }
}
