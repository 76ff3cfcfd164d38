//! Binary buddy placement.
//!
//! Each split is recorded as a [`Pair`], and a block's `index_hint` is the index of the pair that
//! contains it. Freeing therefore finds the buddy without a search.

use std::fmt;
use std::ops::Range;

use super::block::{AllocatorId, Block};

/// A block of order `n` has `1 << n` units.
const ORDER_COUNT: u32 = u64::BITS;
/// Terminates the list of unused pairs. Pair 0 is a list head, so it is never unused.
const END_OF_LIST: u32 = 0;

/// A binary buddy allocator: it rounds sizes up to a power of two, and always splits a smallest
/// free block that fits.
///
/// Every offset is a multiple of its block's size. The metadata takes 24 bytes per split, and there
/// are about as many splits as allocated and free blocks together. After a merge, the metadata is
/// kept for reuse.
///
/// # Examples
///
/// ```
/// use clarena::placement::Buddy;
///
/// let mut allocator = Buddy::new(64);
/// let block = allocator.alloc(5).unwrap();
/// assert_eq!(block.size(), 8);
/// // 33 units round up to 64, which are not all free.
/// assert!(allocator.alloc(33).is_none());
/// allocator.free(block);
/// assert_eq!(allocator.alloc(33).unwrap().size(), 64);
/// ```
#[doc(alias = "suballocator")]
pub struct Buddy {
    /// The pairs with a free half form one circular list per order. The first `ORDER_COUNT` entries
    /// are the list heads.
    pairs: Vec<Pair>,
    /// The first unused pair. The others are linked through `Pair::parent`.
    first_unused: u32,
    /// Bit `n` is set if a block of order `n` is free.
    free_orders: u64,
    free_unit_count: u64,
    allocator_id: AllocatorId,
}

/// The two halves of a split block. At most one is free, since two would have merged.
#[derive(Clone, Copy, Default)]
struct Pair {
    /// The pair that the split block is half of.
    parent: u32,
    has_free_half: bool,
    // The remaining fields are valid only if `has_free_half`.
    free_offset: u64,
    previous: u32,
    next: u32,
}

impl Buddy {
    /// Creates an allocator for the offsets `0..unit_count`, in O(1) time. `unit_count` need not be
    /// a power of two.
    pub fn new(unit_count: u64) -> Self {
        let create_list_head = |head| Pair {
            previous: head,
            next: head,
            ..Pair::default()
        };
        let mut buddy = Self {
            pairs: (0..ORDER_COUNT).map(create_list_head).collect(),
            first_unused: END_OF_LIST,
            free_orders: 0,
            free_unit_count: unit_count,
            allocator_id: AllocatorId::new_unique(),
        };
        // Each set bit of the capacity is one block, whose buddy is out of range and never freed.
        let mut offset = 0;
        for order in (0..ORDER_COUNT)
            .rev()
            .filter(|order| unit_count >> order & 1 == 1)
        {
            let pair = buddy.allocate_pair(0);
            buddy.link_free_half(pair, order, offset);
            offset += 1 << order;
        }
        buddy
    }

    /// Allocates `size` units, rounded up to a power of two.
    ///
    /// Returns `None` if `size` is zero, if no free block is large enough, or if about
    /// 2<sup>32</sup> blocks exist already. It takes O(1) time per split, and splits at most 63
    /// times.
    #[inline]
    #[doc(alias = "allocate")]
    pub fn alloc(&mut self, size: u64) -> Option<Block> {
        let order = u64::BITS - size.checked_sub(1)?.leading_zeros();
        let fitting_orders = self.free_orders.checked_shr(order)?;
        if fitting_orders == 0 || self.pairs.len() > (u32::MAX - ORDER_COUNT) as usize {
            return None;
        }
        let found_order = order + fitting_orders.trailing_zeros();
        let pair = self.pairs[found_order as usize].next;
        let offset = self.pairs[pair as usize].free_offset;
        self.unlink_free_half(pair, found_order);
        Some(self.split_block(pair, offset, found_order, order))
    }

    /// Halves the block at `offset` from `source_order` down to `order`, and allocates the first
    /// half.
    #[inline(always)]
    fn split_block(&mut self, mut pair: u32, offset: u64, source_order: u32, order: u32) -> Block {
        for half_order in (order..source_order).rev() {
            pair = self.allocate_pair(pair);
            self.link_free_half(pair, half_order, offset + (1 << half_order));
        }
        let size = 1 << order;
        self.free_unit_count -= size;
        Block {
            offset,
            size,
            index_hint: pair,
            allocator_id: self.allocator_id,
        }
    }

    /// Frees `block`. It takes O(1) time per merge, and merges at most 63 times.
    ///
    /// A block of another allocator is ignored, and stays allocated there.
    #[inline]
    #[doc(alias = "deallocate")]
    pub fn free(&mut self, block: Block) {
        if block.allocator_id != self.allocator_id {
            return;
        }
        self.free_unit_count += block.size;
        let mut order = block.size.trailing_zeros();
        let mut pair = block.index_hint;
        while self.pairs[pair as usize].has_free_half {
            self.unlink_free_half(pair, order);
            pair = self.free_pair(pair);
            order += 1;
        }
        self.link_free_half(pair, order, block.offset >> order << order);
    }

    /// Returns the number of units that are not allocated, in O(1) time.
    #[inline]
    pub fn free_units(&self) -> u64 {
        self.free_unit_count
    }

    /// Returns the largest `size` for which [`alloc`](Self::alloc) would succeed now, in O(1) time.
    #[inline]
    pub fn largest_hole(&self) -> u64 {
        self.free_orders
            .checked_ilog2()
            .map_or(0, |order| 1 << order)
    }

    /// Adds `root`, which never merges with its neighbours, and allocates its first `size` units.
    /// `size` and the length of `root` are powers of two, and `root` is aligned to its length.
    #[inline]
    pub(crate) fn add_root(&mut self, root: Range<u64>, size: u64) -> Block {
        let (pair, unit_count) = (self.allocate_pair(0), root.end - root.start);
        self.free_unit_count += unit_count;
        self.split_block(
            pair,
            root.start,
            unit_count.trailing_zeros(),
            size.trailing_zeros(),
        )
    }

    /// Recreates the [`Block`] of an allocated `range`. `index_hint` must be that of the original.
    #[inline]
    pub(crate) fn reconstruct_block(&self, range: Range<u64>, index_hint: u32) -> Block {
        Block::new(range, index_hint, self.allocator_id)
    }

    /// Stops managing a free root of `size`. No free block may be larger.
    #[inline]
    pub(crate) fn remove_root(&mut self, size: u64) {
        if let Some(root) = self.alloc(size) {
            self.free_pair(root.index_hint);
        }
    }

    /// Marks the half of `pair` at `offset` as free.
    #[inline]
    fn link_free_half(&mut self, pair: u32, order: u32, offset: u64) {
        let next = std::mem::replace(&mut self.pairs[order as usize].next, pair);
        self.pairs[next as usize].previous = pair;
        let entry = &mut self.pairs[pair as usize];
        entry.has_free_half = true;
        entry.free_offset = offset;
        entry.previous = order;
        entry.next = next;
        self.free_orders |= 1 << order;
    }

    /// Marks the free half of `pair` as allocated.
    #[inline]
    fn unlink_free_half(&mut self, pair: u32, order: u32) {
        let entry = &mut self.pairs[pair as usize];
        entry.has_free_half = false;
        let Pair { previous, next, .. } = *entry;
        self.pairs[previous as usize].next = next;
        self.pairs[next as usize].previous = previous;
        let is_list_empty = previous == next;
        self.free_orders ^= u64::from(is_list_empty) << order;
    }

    #[inline]
    fn allocate_pair(&mut self, parent: u32) -> u32 {
        if self.first_unused == END_OF_LIST {
            self.append_unused_pair();
        }
        let pair = self.first_unused;
        self.first_unused = std::mem::replace(&mut self.pairs[pair as usize].parent, parent);
        pair
    }

    /// Adds `pair` to the list of unused pairs, and returns its parent.
    #[inline]
    fn free_pair(&mut self, pair: u32) -> u32 {
        let first_unused = std::mem::replace(&mut self.first_unused, pair);
        std::mem::replace(&mut self.pairs[pair as usize].parent, first_unused)
    }

    #[cold]
    fn append_unused_pair(&mut self) {
        // Doubling the capacity could leave half of the vector unused.
        if self.pairs.len() == self.pairs.capacity() {
            self.pairs.reserve_exact(self.pairs.len() / 2);
        }
        self.first_unused = self.pairs.len() as u32;
        self.pairs.push(Pair {
            parent: END_OF_LIST,
            ..Pair::default()
        });
    }
}

impl fmt::Debug for Buddy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buddy")
            .field("free_units", &self.free_unit_count)
            .field("largest_hole", &self.largest_hole())
            .finish_non_exhaustive()
    }
}
