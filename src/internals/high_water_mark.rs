//! The high-water mark of first-fit or buddy on offsets alone, and the capacity that follows from it.

use crate::placement::{Block, Buddy, FirstFit};

/// Practically unbounded, while adding to an offset still cannot overflow.
const ADDRESS_SPACE_BYTES: u64 = 1 << 63;

/// Returns `high_water_mark` plus 2% and 4 MiB: the capacity at which no page should have to move.
pub fn get_recommended_capacity(high_water_mark: usize) -> usize {
    high_water_mark.saturating_add(high_water_mark / 50 + (4 << 20))
}

/// An allocator with no memory, which rounds sizes up to `unit_bytes`, a power of two.
pub struct RawAllocator {
    strategy: Strategy,
    unit_shift: u32,
    /// The highest end of any allocation so far, in bytes.
    pub high_water_mark: u64,
}

enum Strategy {
    FirstFit(FirstFit),
    Buddy(Buddy),
}

impl RawAllocator {
    /// Uses address-ordered first-fit.
    pub fn new_first_fit(unit_bytes: u64) -> Self {
        Self::new(unit_bytes, |unit_count| {
            Strategy::FirstFit(FirstFit::new(unit_count))
        })
    }

    /// Uses the buddy system.
    pub fn new_buddy(unit_bytes: u64) -> Self {
        Self::new(unit_bytes, |unit_count| {
            Strategy::Buddy(Buddy::new(unit_count))
        })
    }

    fn new(unit_bytes: u64, create_strategy: fn(u64) -> Strategy) -> Self {
        let unit_shift = unit_bytes.trailing_zeros();
        Self {
            strategy: create_strategy(ADDRESS_SPACE_BYTES >> unit_shift),
            unit_shift,
            high_water_mark: 0,
        }
    }

    /// Returns the offset in bytes and the block in units, or `None` if no free range is large enough.
    /// First-fit only pads for `alignment`, and returns the start of the padded range.
    #[inline]
    pub fn allocate(&mut self, bytes: u64, alignment: u64) -> Option<(u64, Block)> {
        let unit_bytes = 1 << self.unit_shift;
        let block = match &mut self.strategy {
            Strategy::FirstFit(ranges) => {
                let padded_bytes = bytes.checked_add(alignment.saturating_sub(unit_bytes))?;
                ranges.alloc(padded_bytes.div_ceil(unit_bytes))
            }
            Strategy::Buddy(ranges) => ranges.alloc(bytes.max(alignment).div_ceil(unit_bytes)),
        }?;
        let end = (block.offset() + block.size()) * unit_bytes;
        self.high_water_mark = self.high_water_mark.max(end);
        Some((block.offset() * unit_bytes, block))
    }

    /// Frees a block from [`Self::allocate`].
    #[inline]
    pub fn free(&mut self, block: Block) {
        match &mut self.strategy {
            Strategy::FirstFit(ranges) => ranges.free(block),
            Strategy::Buddy(ranges) => ranges.free(block),
        }
    }
}
