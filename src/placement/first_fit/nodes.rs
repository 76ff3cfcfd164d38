//! The nodes of `FreeRangeTree`: their storage, and how they split and merge.

use std::ops::{Index, IndexMut, Range};

use super::array::{FreeRangeArray, UNROLL_COUNT};
use super::free_range::FreeRange;

pub type NodeId = u32;
pub type NodeArray = FreeRangeArray<{ 64 + UNROLL_COUNT }>;

/// Between operations a node has a free slot, so an insertion never has to split it first.
const MAX_LEN: usize = NodeArray::CAPACITY - 1;
/// Less than half of `MAX_LEN`, so that the halves of a split do not soon merge again.
const MIN_LEN: usize = 24;

// In this order the small fields, including the array's, share one or two cache lines.
#[repr(C)]
pub struct Node {
    /// A leaf's free ranges, or the [summaries](FreeRangeArray::compute_summary) of a branch's
    /// children.
    pub array: NodeArray,
    /// The parent branch, and this node's slot in it. `None` for the root.
    parent: Option<(NodeId, u8)>,
    /// In the order of `array`. Empty in a leaf.
    children: Vec<NodeId>,
}

impl Node {
    fn new(entries: &[FreeRange], children: &[NodeId]) -> Self {
        Self {
            array: FreeRangeArray::new(entries),
            parent: None,
            children: children.to_vec(),
        }
    }

    #[inline]
    pub fn is_leaf(&self) -> bool {
        self.children.is_empty()
    }

    #[inline]
    pub fn is_balanced(&self) -> bool {
        (MIN_LEN..=MAX_LEN).contains(&self.array.len())
    }

    #[inline]
    pub fn get_parent(&self) -> Option<(NodeId, usize)> {
        self.parent.map(|(id, slot)| (id, slot.into()))
    }

    #[inline]
    pub fn get_child(&self, slot: usize) -> NodeId {
        self.children[slot - self.array.get_occupied_slots().start]
    }
}

pub struct NodePool {
    nodes: Vec<Node>,
    /// Nodes that are not in the tree. They are empty, so that a stale index hint never matches
    /// one.
    unused_ids: Vec<NodeId>,
    root: NodeId,
}

impl NodePool {
    /// Creates a tree of one empty leaf.
    pub fn new() -> Self {
        Self {
            nodes: vec![Node::new(&[], &[])],
            unused_ids: Vec::new(),
            root: 0,
        }
    }

    #[inline]
    pub fn get_root_id(&self) -> NodeId {
        self.root
    }

    #[inline]
    pub fn get(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(id as usize)
    }

    /// Recomputes the summary of `id`, which is in `slot` of `parent`.
    pub fn update_summary(&mut self, id: NodeId, parent: NodeId, slot: usize) {
        let summary = self[id].array.compute_summary();
        self[parent].array.set(slot, summary);
    }

    /// Restores the length bounds and the summaries from node `id` up to the root. O(log n).
    #[cold]
    pub fn rebalance(&mut self, mut id: NodeId) {
        while let Some((parent, slot)) = self[id].get_parent() {
            let position = slot - self[parent].array.get_occupied_slots().start;
            match self[id].array.len() {
                ..MIN_LEN => {
                    let left = position.saturating_sub(1);
                    self.redistribute_children(parent, left..left + 2);
                }
                MIN_LEN..=MAX_LEN => self.update_summary(id, parent, slot),
                _ => self.redistribute_children(parent, position..position + 1),
            }
            id = parent;
        }
        if self[id].array.len() > MAX_LEN {
            self.root = self.allocate_node(&[self[id].array.compute_summary()], &[id]);
            self.redistribute_children(self.root, 0..1);
        } else if let [only_child] = self[id].children[..] {
            self.free_node(id);
            self[only_child].parent = None;
            self.root = only_child;
        }
    }

    /// Distributes the entries of the children at `positions` evenly over as few nodes as can hold
    /// them. This implements splitting, merging and moving entries between siblings.
    fn redistribute_children(&mut self, parent: NodeId, positions: Range<usize>) {
        let (mut entries, mut grandchildren) = (Vec::new(), Vec::new());
        for position in positions.clone() {
            let child = self.free_node(self[parent].children[position]);
            entries.extend(child.array.to_vec());
            grandchildren.extend(child.children);
        }
        let entries_per_node = entries.len().div_ceil(entries.len().div_ceil(MAX_LEN));
        let mut grandchildren = grandchildren.chunks(entries_per_node);
        let children: Vec<_> = entries
            .chunks(entries_per_node)
            .map(|entries| self.allocate_node(entries, grandchildren.next().unwrap_or_default()))
            .collect();

        let mut summaries = self[parent].array.to_vec();
        summaries.splice(
            positions.clone(),
            children.iter().map(|&id| self[id].array.compute_summary()),
        );
        self[parent].array = FreeRangeArray::new(&summaries);
        self[parent].children.splice(positions, children);
        self.update_parent_links(parent);
    }

    fn allocate_node(&mut self, entries: &[FreeRange], children: &[NodeId]) -> NodeId {
        let id = self.unused_ids.pop().unwrap_or_else(|| self.append_node());
        self[id] = Node::new(entries, children);
        self.update_parent_links(id);
        id
    }

    fn append_node(&mut self) -> NodeId {
        // Doubling the capacity could leave half of the vector unused.
        if self.nodes.len() == self.nodes.capacity() {
            self.nodes.reserve_exact(self.nodes.len().div_ceil(8));
        }
        self.nodes.push(Node::new(&[], &[]));
        (self.nodes.len() - 1) as NodeId
    }

    /// Marks node `id` as unused, and returns its previous contents.
    fn free_node(&mut self, id: NodeId) -> Node {
        self.unused_ids.push(id);
        std::mem::replace(&mut self[id], Node::new(&[], &[]))
    }

    fn update_parent_links(&mut self, id: NodeId) {
        if !self[id].is_leaf() {
            for slot in self[id].array.get_occupied_slots() {
                let child = self[id].get_child(slot);
                self[child].parent = Some((id, slot as u8));
            }
        }
    }
}

impl Index<NodeId> for NodePool {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }
}

impl IndexMut<NodeId> for NodePool {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id as usize]
    }
}
