//! Gives huge pages only to buffers that are used densely. With them, a buffer that is touched
//! sparsely would become resident as a whole.

use crate::host::{HostRange, PageAllocator};

#[derive(Default)]
pub(super) struct HugePagePolicy {
    /// A bit for each power of two, set if the last buffer of about that size was dense.
    dense_size_classes: usize,
    /// The live allocations that have small pages.
    small_page_ranges: Vec<HostRange>,
}

fn get_size_class(pages: HostRange) -> usize {
    1 << pages.bytes.ilog2()
}

impl HugePagePolicy {
    /// Must precede the first access to `pages`.
    pub(super) fn record_allocation(&mut self, allocator: &PageAllocator, pages: HostRange) {
        let class = get_size_class(pages);
        let mut same_class_ranges = self
            .small_page_ranges
            .iter()
            .filter(|&&live| get_size_class(live) == class);
        if self.dense_size_classes & class != 0
            || same_class_ranges
                .next()
                .is_some_and(|&live| allocator.is_dense(live))
        {
            self.dense_size_classes |= class;
        } else if allocator.disable_huge_pages(pages) {
            self.small_page_ranges.push(pages);
        }
    }

    /// Returns whether `pages` should stay resident for reuse: they are dense, and huge.
    pub(super) fn record_free(&mut self, allocator: &PageAllocator, pages: HostRange) -> bool {
        let (class, is_dense) = (get_size_class(pages), allocator.is_dense(pages));
        self.dense_size_classes &= !class;
        self.dense_size_classes |= usize::from(is_dense) * class;
        let index = self
            .small_page_ranges
            .iter()
            .position(|&live| live == pages);
        if let Some(index) = index {
            self.small_page_ranges.remove(index);
        }
        index.is_none() && is_dense
    }

    /// Gives huge pages to long-lived buffers that have become dense.
    pub(super) fn promote_dense_ranges(&mut self, allocator: &PageAllocator) {
        for pages in self
            .small_page_ranges
            .extract_if(.., |pages| allocator.is_dense(*pages))
        {
            self.dense_size_classes |= get_size_class(pages);
            allocator.collapse_to_huge_pages(pages);
        }
    }
}
