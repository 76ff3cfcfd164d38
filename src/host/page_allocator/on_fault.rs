//! Operations that the layer needs on a page allocator with `CommitPolicy::OnFault`.

use super::{PageAllocator, to_byte_range};
use crate::host::HostRange;
use crate::wait::lock;

impl PageAllocator {
    /// Returns whether at least seven eighths of `range` are resident.
    pub(crate) fn is_dense(&self, range: HostRange) -> bool {
        self.provider
            .query_resident_bytes(to_byte_range(&self.to_page_range(range)))
            >= range.bytes - range.bytes / 8
    }

    /// Decommits the free resident pages within `range`.
    pub(crate) fn decommit_free_pages(&self, range: HostRange) {
        let _decommit_guard = lock(&self.decommit_lock);
        let free_pages = self
            .lock_state()
            .residency
            .remove_free_resident(&self.to_page_range(range));
        let _ = self.decommit(&free_pages);
    }

    /// Makes page faults in `range` use base pages. Returns whether they would have used huge
    /// pages.
    pub(crate) fn disable_huge_pages(&self, range: HostRange) -> bool {
        self.provider
            .disable_huge_pages(to_byte_range(&self.to_page_range(range)))
    }

    /// Enables huge pages for `range` again, and collapses its base pages into huge pages.
    pub(crate) fn collapse_to_huge_pages(&self, range: HostRange) {
        self.provider
            .collapse_to_huge_pages(to_byte_range(&self.to_page_range(range)));
    }

    /// Makes a forked child inherit the pages.
    pub(crate) fn enable_fork_inheritance(&self) {
        self.provider.enable_fork_inheritance();
    }
}
