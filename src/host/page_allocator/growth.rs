//! Growth of a page allocator. It has a resident limit below its capacity, and on the heap and
//! driver backings it adds blocks.

use std::sync::atomic::Ordering::Relaxed;

use super::{PageAllocator, SPLITTABLE_CAPACITY_FACTOR, bytes_to_pages};
use crate::error::Result;
use crate::host::{CommitLimit, HostRange};
use crate::placement::FirstFit;

impl PageAllocator {
    pub(crate) fn is_growing(&self) -> bool {
        self.is_growing
    }

    pub(crate) fn get_committing_bytes(&self) -> usize {
        self.committing_bytes.load(Relaxed)
    }

    /// Allows up to `bytes` to be resident without overcommit. Only the reserved backing uses this.
    pub(crate) fn raise_resident_limit(&self, bytes: usize) {
        let residency = &mut self.lock_state().residency;
        residency.max_resident_count = residency
            .max_resident_count
            .max(bytes_to_pages(bytes).min(self.capacity_pages));
    }

    /// Frees the unused blocks, and lowers the resident limit to the number of resident pages.
    pub(crate) fn shrink_to_fit(&self) {
        let removed: Vec<_> = {
            let state = &mut *self.lock_state();
            let removed = self.list_blocks().into_iter().filter(|&block| {
                let pages = self.to_page_range(block);
                let is_free = state.first_fit.alloc_at(pages.clone()).is_some();
                if is_free {
                    state.residency.remove_free_resident(&pages);
                }
                is_free
            });
            let removed = removed.collect();
            let residency = &mut state.residency;
            let resident_count =
                residency.get_allocated_count() + residency.get_free_resident_count();
            residency.max_resident_count = resident_count.min(residency.max_resident_count);
            removed
        };
        if let Some(blocks) = self.provider.get_blocks() {
            removed.into_iter().for_each(|block| blocks.remove(block));
        }
    }

    /// Allocates `range`, if its addresses are free and low enough for a pooled segment.
    pub(crate) fn allocate_at(&self, range: HostRange) -> Result<Option<HostRange>> {
        let pages = self.to_page_range(range);
        if pages.end > self.get_splittable_end() {
            return Ok(None);
        }
        let allocate = |first_fit: &mut FirstFit| first_fit.alloc_at(pages.clone());
        Ok(self
            .allocate_and_commit(CommitLimit::AfterDecommit, 0, allocate)?
            .map(|_| range))
    }

    /// Adds a block of `bytes`, a multiple of the page size, and returns it as an allocated range.
    /// Returns `None` on the reserved backing.
    pub(crate) fn add_block(&self, bytes: usize) -> Result<Option<HostRange>> {
        let Some(blocks) = self.provider.get_blocks() else {
            return Ok(None);
        };
        let block = blocks.add(bytes)?;
        self.lock_state()
            .residency
            .add_allocated(bytes_to_pages(bytes));
        self.committed_page_count
            .fetch_add(bytes_to_pages(bytes), Relaxed);
        Ok(Some(block))
    }

    pub(crate) fn list_blocks(&self) -> Vec<HostRange> {
        (self.provider.get_blocks()).map_or_default(|blocks| blocks.list())
    }

    /// Returns the page index below which ranges may be suballocated.
    pub(super) fn get_splittable_end(&self) -> u64 {
        match self.provider.get_blocks() {
            Some(_) => u64::MAX,
            None => SPLITTABLE_CAPACITY_FACTOR * self.capacity_pages,
        }
    }
}
