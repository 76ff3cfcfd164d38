//! One interface to the placement strategies that are compared: first-fit, buddy and the arena's.

use clarena::internals::trace::Row;
use clarena::internals::{RawAllocator, SimulatedAllocation, SimulatedArena};
use clarena::placement::Block;

pub trait PlacementStrategy {
    type Handle;

    /// Returns the buffer's address in bytes and its handle, or `None` if no free range fits it.
    fn allocate_row(&mut self, row: &Row) -> Option<(u64, Self::Handle)>;

    fn free_row(&mut self, handle: Self::Handle);
}

impl PlacementStrategy for RawAllocator {
    type Handle = Block;

    fn allocate_row(&mut self, row: &Row) -> Option<(u64, Block)> {
        let (bytes, alignment) = row.get_size_and_alignment();
        self.allocate(bytes, alignment.into())
    }

    fn free_row(&mut self, block: Block) {
        self.free(block);
    }
}

impl PlacementStrategy for SimulatedArena {
    type Handle = SimulatedAllocation;

    fn allocate_row(&mut self, row: &Row) -> Option<(u64, SimulatedAllocation)> {
        let (bytes, alignment) = row.get_size_and_alignment();
        let (address, handle) = self.allocate_buffer(bytes.try_into().ok()?, alignment as usize)?;
        Some((address as u64, handle))
    }

    fn free_row(&mut self, handle: SimulatedAllocation) {
        self.free(handle);
    }
}
