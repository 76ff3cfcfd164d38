//! Address-ordered first-fit.
//!
//! Only the free ranges are recorded, in address order, and adjacent ones are merged. Up to about
//! 250 are stored in one flat [`array`](mod@array), which covers most real programs. More are
//! stored in a [`tree`] of shorter arrays.
//!
//! The searches are scalar on purpose. Programs repeat their requests, so the branches of a scan
//! are predicted and operations overlap. On random requests AVX-512 gains only 10% to 20%, because
//! each operation depends on the comparisons of the previous one.

mod array;
mod free_range;
mod nodes;
mod tree;

use std::fmt;
use std::ops::Range;

use super::block::{AllocatorId, Block};
use array::{FreeRangeArray, UNROLL_COUNT};
use free_range::FreeRange;
use tree::FreeRangeTree;

type FlatArray = FreeRangeArray<{ 256 + UNROLL_COUNT }>;

/// An address-ordered first-fit allocator: it places each block at the start of the lowest free
/// range that is large enough.
///
/// In the time complexities, n is the number of free ranges, which is at most one more than the
/// number of allocated blocks. The metadata takes 4 KiB for up to about 250 free ranges. Above that
/// it typically takes 30 to 45 bytes per free range, which are kept for reuse until there are few
/// free ranges again. An allocation needs no metadata besides its [`Block`].
///
/// # Examples
///
/// ```
/// use clarena::placement::FirstFit;
///
/// let mut allocator = FirstFit::new(100);
/// let first = allocator.alloc(10).unwrap();
/// let mut second = allocator.alloc(20).unwrap();
/// allocator.free(first);
/// assert!(allocator.resize(&mut second, 50));
/// assert_eq!(allocator.alloc(11).unwrap().offset(), 60);
/// assert_eq!(allocator.alloc(10).unwrap().offset(), 0);
/// ```
#[doc(alias = "suballocator")]
pub struct FirstFit {
    store: FreeRangeStore,
    free_unit_count: u64,
    allocator_id: AllocatorId,
}

enum FreeRangeStore {
    Array(Box<FlatArray>),
    Tree(FreeRangeTree),
}

impl FirstFit {
    /// Creates an allocator for the offsets `0..unit_count`, in O(1) time.
    pub fn new(unit_count: u64) -> Self {
        Self::from_range(0..unit_count)
    }

    pub(crate) fn from_range(range: Range<u64>) -> Self {
        let (end, size) = (range.end, range.end - range.start);
        let whole = [FreeRange { end, size }];
        Self {
            store: FreeRangeStore::Array(Box::new(FreeRangeArray::new(if size == 0 {
                &[]
            } else {
                &whole
            }))),
            free_unit_count: size,
            allocator_id: AllocatorId::new_unique(),
        }
    }

    /// Allocates `size` units, in O(log n) time.
    ///
    /// Returns `None` if `size` is zero or no free range is large enough.
    #[inline(always)]
    #[doc(alias = "allocate")]
    pub fn alloc(&mut self, size: u64) -> Option<Block> {
        if size == 0 {
            return None;
        }
        let (offset, index_hint) = match &mut self.store {
            FreeRangeStore::Array(array) => {
                let slot = array.find_first_fit(size)?;
                (array.allocate_prefix(slot, size).get_start(), slot as u32)
            }
            FreeRangeStore::Tree(tree) => tree.allocate_first_fit(size)?,
        };
        self.free_unit_count -= size;
        Some(Block {
            offset,
            size,
            index_hint,
            allocator_id: self.allocator_id,
        })
    }

    /// Frees `block`, in O(log n) time.
    ///
    /// A block of another allocator is ignored, and stays allocated there.
    #[inline(always)]
    #[doc(alias = "deallocate")]
    pub fn free(&mut self, block: Block) {
        if block.allocator_id == self.allocator_id {
            self.free_suffix(&block, block.size);
        }
    }

    /// Changes the size of `block` to `new_size` without moving it, in O(log n) time.
    ///
    /// Returns `false` and leaves `block` unchanged if `new_size` is zero, if `block` belongs to
    /// another allocator, or if `block` would grow into units that are not free.
    pub fn resize(&mut self, block: &mut Block, new_size: u64) -> bool {
        if new_size == 0 || block.allocator_id != self.allocator_id {
            return false;
        }
        if new_size < block.size {
            self.free_suffix(block, block.size - new_size);
        } else if new_size > block.size {
            let end = block.offset.checked_add(new_size);
            let added = end.and_then(|end| self.alloc_at(block.range().end..end));
            if added.is_none() {
                return false;
            }
        }
        block.size = new_size;
        true
    }

    /// Returns the number of units that are not allocated, in O(1) time.
    #[inline]
    pub fn free_units(&self) -> u64 {
        self.free_unit_count
    }

    /// Returns the largest `size` for which [`alloc`](Self::alloc) would succeed now. It scans a
    /// bounded number of entries, so it takes O(1) time.
    pub fn largest_hole(&self) -> u64 {
        match &self.store {
            FreeRangeStore::Array(array) => array.compute_summary().size,
            FreeRangeStore::Tree(tree) => tree.get_largest_size(),
        }
    }

    /// Allocates `range`, if all of it is free and it is not empty. O(log n).
    pub(crate) fn alloc_at(&mut self, range: Range<u64>) -> Option<Block> {
        if range.is_empty() {
            return None;
        }
        let covers = |free_range: FreeRange| {
            free_range.get_start() <= range.start && range.end <= free_range.end
        };
        let free_range = match &mut self.store {
            FreeRangeStore::Array(array) => {
                let slot = array.find_slot_branchless(range.start);
                let free_range = array.get(slot);
                (slot != FlatArray::SENTINEL && covers(free_range))
                    .then(|| array.allocate_prefix(slot, range.end - free_range.get_start()))?
            }
            FreeRangeStore::Tree(tree) => tree.allocate_up_to(&range, covers)?,
        };
        self.free_unit_count -= range.end - free_range.get_start();
        if free_range.get_start() < range.start {
            self.free(self.reconstruct_block(free_range.get_start()..range.start, 0));
        }
        Some(self.reconstruct_block(range, 0))
    }

    /// Returns the free ranges in address order. O(n).
    pub(crate) fn iter_free_ranges(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let free_ranges = match &self.store {
            FreeRangeStore::Array(array) => array.to_vec(),
            FreeRangeStore::Tree(tree) => tree.to_vec(),
        };
        free_ranges
            .into_iter()
            .map(|free_range| free_range.get_start()..free_range.end)
    }

    /// Creates a [`Block`] for an allocated `range`, which may be part of a block or span several.
    /// Any `index_hint` is valid, and that of the original block is the fastest.
    #[inline(always)]
    pub(crate) fn reconstruct_block(&self, range: Range<u64>, index_hint: u32) -> Block {
        Block::new(range, index_hint, self.allocator_id)
    }

    /// Frees the last `size` units of `block`.
    #[inline(always)]
    fn free_suffix(&mut self, block: &Block, size: u64) {
        let freed = FreeRange {
            end: block.offset + block.size,
            size,
        };
        self.free_unit_count += size;
        match &mut self.store {
            FreeRangeStore::Array(array) => {
                array.insert_and_merge(
                    array.find_slot_from_hint(freed.get_start(), block.index_hint as usize),
                    freed,
                );
                if array.len() == FlatArray::CAPACITY {
                    self.convert_store();
                }
            }
            FreeRangeStore::Tree(tree) => {
                tree.insert_and_merge(freed, block.index_hint);
                if tree.get_single_leaf().is_some() {
                    self.convert_store();
                }
            }
        }
    }

    /// Converts a full array to a tree, or a tree of one leaf to an array. The two thresholds are
    /// far apart, so conversions are rare.
    #[cold]
    fn convert_store(&mut self) {
        match &self.store {
            FreeRangeStore::Array(array) => {
                self.store = FreeRangeStore::Tree(FreeRangeTree::new(&array.to_vec()))
            }
            FreeRangeStore::Tree(tree) => {
                if let Some(leaf) = tree.get_single_leaf() {
                    self.store =
                        FreeRangeStore::Array(Box::new(FreeRangeArray::new(&leaf.to_vec())));
                }
            }
        }
    }
}

impl fmt::Debug for FirstFit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FirstFit")
            .field("free_units", &self.free_unit_count)
            .field("largest_hole", &self.largest_hole())
            .finish_non_exhaustive()
    }
}
