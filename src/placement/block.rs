//! The owning handle of an allocated range.

use std::fmt;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

/// A range of units that [`FirstFit`](super::FirstFit) or [`Buddy`](super::Buddy) has allocated.
///
/// A block cannot be copied, so it cannot be freed twice. Dropping a block leaks its range: pass it
/// to the allocator's `free` method instead.
///
/// A block stores the ID of its allocator, and every other allocator ignores the block. IDs repeat
/// after 2<sup>32</sup> allocators. Passing a block to another allocator with the same ID may panic
/// or produce overlapping ranges, but is never undefined behaviour.
///
/// # Examples
///
/// ```
/// use clarena::placement::FirstFit;
///
/// let mut allocator = FirstFit::new(100);
/// let block = allocator.alloc(10).unwrap();
/// assert_eq!((block.offset(), block.size()), (0, 10));
/// allocator.free(block);
/// ```
#[derive(PartialEq, Eq)]
#[must_use = "the range stays allocated until the block is passed to `free`"]
pub struct Block {
    pub(super) offset: u64,
    pub(super) size: u64,
    /// The slot or node at which `FirstFit::free` starts its search, or the pair of a `Buddy`
    /// block.
    pub(super) index_hint: u32,
    pub(super) allocator_id: AllocatorId,
}

impl Block {
    /// Returns the offset of the first unit of the range.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Returns the length of the range in units, which is never zero.
    #[inline]
    pub fn size(&self) -> u64 {
        self.size
    }

    #[inline]
    pub(crate) fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.size
    }

    #[inline]
    pub(crate) fn get_index_hint(&self) -> u32 {
        self.index_hint
    }

    #[inline]
    pub(super) fn new(range: Range<u64>, index_hint: u32, allocator_id: AllocatorId) -> Self {
        Self {
            offset: range.start,
            size: range.end - range.start,
            index_hint,
            allocator_id,
        }
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block")
            .field("offset", &self.offset)
            .field("size", &self.size)
            .finish()
    }
}

/// Identifies an allocator. It is non-zero, so that `Option<Block>` is no larger than `Block`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct AllocatorId(NonZeroU32);

impl AllocatorId {
    pub fn new_unique() -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(1);
        loop {
            if let Some(id) = NonZeroU32::new(NEXT_ID.fetch_add(1, Ordering::Relaxed)) {
                return Self(id);
            }
        }
    }
}
