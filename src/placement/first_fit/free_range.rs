//! A contiguous range of free units.

/// Stores its end instead of its start, so that allocating a prefix changes only `size`.
#[derive(Clone, Copy)]
pub struct FreeRange {
    pub end: u64,
    pub size: u64,
}

impl FreeRange {
    #[inline]
    pub fn get_start(self) -> u64 {
        self.end - self.size
    }
}
