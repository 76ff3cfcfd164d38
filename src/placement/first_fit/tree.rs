//! A B+ tree of free ranges: searches, updates, and the summaries that guide them.

use std::ops::Range;

use super::free_range::FreeRange;
use super::nodes::{Node, NodeArray, NodeId, NodePool};

pub struct FreeRangeTree {
    nodes: NodePool,
}

impl FreeRangeTree {
    pub fn new(free_ranges: &[FreeRange]) -> Self {
        let mut tree = Self {
            nodes: NodePool::new(),
        };
        for &free_range in free_ranges {
            tree.insert_and_merge(free_range, tree.nodes.get_root_id());
        }
        tree
    }

    /// Returns the array of the root, if the root is a leaf.
    #[inline]
    pub fn get_single_leaf(&self) -> Option<&NodeArray> {
        let root = &self.nodes[self.nodes.get_root_id()];
        root.is_leaf().then_some(&root.array)
    }

    pub fn get_largest_size(&self) -> u64 {
        self.nodes[self.nodes.get_root_id()]
            .array
            .compute_summary()
            .size
    }

    /// Returns the allocated offset, and its leaf as an index hint.
    #[inline(never)]
    pub fn allocate_first_fit(&mut self, size: u64) -> Option<(u64, NodeId)> {
        let mut id = self.nodes.get_root_id();
        loop {
            let node = &self.nodes[id];
            let slot = node.array.find_first_fit(size)?;
            if node.is_leaf() {
                return Some((self.allocate_prefix(id, slot, size).get_start(), id));
            }
            id = node.get_child(slot);
        }
    }

    /// Finds the first free range that ends after `range.start`. If `covers` accepts it, allocates
    /// from its start to `range.end`, and returns its previous value.
    pub fn allocate_up_to(
        &mut self,
        range: &Range<u64>,
        covers: impl Fn(FreeRange) -> bool,
    ) -> Option<FreeRange> {
        let leaf = self.find_leaf(range.start + 1, self.nodes.get_root_id());
        let array = &self.nodes[leaf].array;
        let slot = array.find_slot_branchless(range.start);
        let free_range = array.get(slot);
        (slot != NodeArray::SENTINEL && covers(free_range))
            .then(|| self.allocate_prefix(leaf, slot, range.end - free_range.get_start()))
    }

    /// Returns the free ranges in address order.
    pub fn to_vec(&self) -> Vec<FreeRange> {
        let (mut free_ranges, mut unvisited) = (Vec::new(), vec![self.nodes.get_root_id()]);
        while let Some(id) = unvisited.pop() {
            let node = &self.nodes[id];
            if node.is_leaf() {
                free_ranges.extend(node.array.to_vec());
            } else {
                unvisited.extend(
                    node.array
                        .get_occupied_slots()
                        .rev()
                        .map(|slot| node.get_child(slot)),
                );
            }
        }
        free_ranges
    }

    /// Adds `freed`, and merges it with adjacent free ranges.
    #[inline(never)]
    pub fn insert_and_merge(&mut self, freed: FreeRange, index_hint: NodeId) {
        let leaf = self.find_leaf(freed.get_start(), index_hint);
        let array = &mut self.nodes[leaf].array;
        let above = array.find_slot_branchless(freed.get_start());
        if array.last().end == freed.get_start() && array.len() > 0 {
            return self.insert_after_leaf(freed, leaf);
        }
        let merged = array.insert_and_merge(above, freed);
        if self.nodes[leaf].is_balanced() {
            self.raise_summaries(leaf, merged);
        } else {
            self.nodes.rebalance(leaf);
        }
    }

    /// `freed` is adjacent to the last free range of `leaf`, and possibly to the first of the next
    /// leaf. This removes the former, so that the merged range has a neighbour in at most one leaf.
    #[cold]
    fn insert_after_leaf(&mut self, freed: FreeRange, leaf: NodeId) {
        let below = self.nodes[leaf].array.last();
        self.allocate_prefix(leaf, NodeArray::SENTINEL - 1, below.size);
        self.insert_and_merge(
            FreeRange {
                end: freed.end,
                size: below.size + freed.size,
            },
            leaf,
        );
    }

    /// Returns the leaf of the first free range that ends at or after `offset`, or else the last
    /// leaf.
    ///
    /// `index_hint` may be stale, since nodes are split, merged and reused.
    #[inline(always)]
    fn find_leaf(&self, offset: u64, index_hint: NodeId) -> NodeId {
        let spans_offset = |node: &Node| {
            let first_end = node.array.get(node.array.get_occupied_slots().start).end;
            node.is_leaf() && first_end <= offset && offset <= node.array.last().end
        };
        if self.nodes.get(index_hint).is_some_and(spans_offset) {
            return index_hint;
        }
        let mut id = self.nodes.get_root_id();
        while !self.nodes[id].is_leaf() {
            let branch = &self.nodes[id];
            let slot = branch.array.find_slot_branchless(offset.saturating_sub(1));
            id = branch.get_child(slot.min(NodeArray::SENTINEL - 1));
        }
        id
    }

    /// Allocates the first `size` units of the free range in `slot`, and returns its previous
    /// value.
    #[inline(always)]
    fn allocate_prefix(&mut self, leaf: NodeId, slot: usize, size: u64) -> FreeRange {
        let free_range = self.nodes[leaf].array.allocate_prefix(slot, size);
        if self.nodes[leaf].is_balanced() {
            self.lower_summaries(leaf, free_range);
        } else {
            self.nodes.rebalance(leaf);
        }
        free_range
    }

    /// Updates the ancestors of a leaf that has gained `free_range`.
    #[inline(always)]
    fn raise_summaries(&mut self, mut id: NodeId, free_range: FreeRange) {
        while let Some((parent, slot)) = self.nodes[id].get_parent() {
            let array = &mut self.nodes[parent].array;
            let old = array.get(slot);
            array.set(
                slot,
                FreeRange {
                    end: old.end.max(free_range.end),
                    size: old.size.max(free_range.size),
                },
            );
            id = parent;
        }
    }

    /// Updates the ancestors of a leaf that has lost some or all of `free_range`.
    #[inline(always)]
    fn lower_summaries(&mut self, mut id: NodeId, free_range: FreeRange) {
        while let Some((parent, slot)) = self.nodes[id].get_parent() {
            let old = self.nodes[parent].array.get(slot);
            if old.size != free_range.size && old.end != free_range.end {
                return;
            }
            self.nodes.update_summary(id, parent, slot);
            id = parent;
        }
    }
}
