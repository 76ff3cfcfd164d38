//! The heap and driver backings of a growing arena: separately allocated blocks.

use std::ops::Range;
use std::sync::Mutex;

use super::{MemoryProvider, build_remap_error, driver, heap};
use crate::error::Result;
use crate::host::{Backing, GuardMode, HostRange, get_page_size};
use crate::wait::lock;

/// A provider whose base address is 0, so that its offsets are absolute addresses.
pub(in crate::host) struct Blocks {
    backing: Backing,
    guard_mode: GuardMode,
    blocks: Mutex<Vec<(HostRange, Box<dyn MemoryProvider>)>>,
}

impl Blocks {
    pub(in crate::host) fn new(backing: Backing, guard_mode: GuardMode) -> Self {
        Self {
            backing,
            guard_mode,
            blocks: Mutex::default(),
        }
    }

    pub(in crate::host) fn add(&self, bytes: usize) -> Result<HostRange> {
        // A padding page after each block prevents a free range from spanning two blocks.
        let padded_bytes = bytes.saturating_add(get_page_size());
        let provider = match self.backing {
            Backing::Driver => driver::create_address_space(padded_bytes, self.guard_mode)?,
            _ => heap::allocate(padded_bytes)?,
        };
        let address = provider.get_base_address();
        let block = HostRange { address, bytes };
        lock(&self.blocks).push((block, provider));
        Ok(block)
    }

    /// Frees the memory of `block`, which nothing may use.
    pub(in crate::host) fn remove(&self, block: HostRange) {
        let mut blocks = lock(&self.blocks);
        let removed: Vec<_> = blocks.extract_if(.., |entry| entry.0 == block).collect();
        drop((blocks, removed));
    }

    pub(in crate::host) fn list(&self) -> Vec<HostRange> {
        lock(&self.blocks).iter().map(|entry| entry.0).collect()
    }
}

impl MemoryProvider for Blocks {
    fn get_backing(&self) -> Backing {
        self.backing
    }

    fn get_base_address(&self) -> usize {
        0
    }

    fn get_blocks(&self) -> Option<&Blocks> {
        Some(self)
    }

    fn remap(&self, from: Range<usize>, _to: usize) -> Result<()> {
        Err(build_remap_error(from))
    }
}
