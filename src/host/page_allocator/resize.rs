//! Resizes an allocated range, in place or by remapping its pages.

use super::{PageAllocator, bytes_to_pages, compute_address_bound, pages_to_bytes, to_byte_range};
use crate::error::Result;
use crate::host::residency::count_pages;
use crate::host::{Backing, CommitLimit, HostRange};
use crate::placement::FirstFit;
use crate::wait::lock;

impl PageAllocator {
    /// Resizes `range` to `bytes` and preserves its contents. Returns `None` if that exceeds
    /// `limit`. The range may move, so no segment may cover it.
    pub(crate) fn resize(
        &self,
        range: HostRange,
        bytes: usize,
        limit: CommitLimit,
    ) -> Result<Option<HostRange>> {
        let (old_pages, page_count) = (self.to_page_range(range), bytes_to_pages(bytes));
        let in_place = old_pages.start..old_pages.start + page_count;
        let kept_pages = old_pages.start..old_pages.end.min(old_pages.start + page_count);
        if in_place.end <= compute_address_bound(self.capacity_pages, page_count)
            || self.get_backing() != Backing::Reserved
        {
            if in_place.end < old_pages.end {
                self.free_pages(self.to_host_range(&(in_place.end..old_pages.end)));
            }
            let extend = |first_fit: &mut FirstFit| first_fit.alloc_at(old_pages.end..in_place.end);
            if in_place.end <= old_pages.end
                || self.allocate_and_commit(limit, 0, extend)?.is_some()
            {
                return Ok(Some(self.to_host_range(&in_place)));
            }
        }
        // A copy into a free resident range keeps the old pages resident for other allocations.
        if let Some(new) = self.allocate_pages(bytes, CommitLimit::None)? {
            let new_offset = pages_to_bytes(self.to_page_range(new).start);
            self.provider.copy(to_byte_range(&kept_pages), new_offset);
            self.free_pages(range);
            return Ok(Some(new));
        }
        // On other backings the old pages would stay resident without being counted as free
        // resident.
        if limit < CommitLimit::AfterDecommit || self.get_backing() != Backing::Reserved {
            return Ok(None);
        }
        let kept_count = count_pages(&kept_pages);
        let allocate = |first_fit: &mut FirstFit| first_fit.alloc(page_count);
        let Some(new) = self.allocate_and_commit(limit, kept_count, allocate)? else {
            return Ok(None);
        };
        let _decommit_guard = lock(&self.decommit_lock);
        let result = self
            .provider
            .remap(to_byte_range(&kept_pages), pages_to_bytes(new.start));
        let mut state = self.lock_state();
        if let Err(error) = result {
            state
                .residency
                .mark_pages_free(new.start + kept_count..new.end);
            state.free_addresses(new);
            return Err(error);
        }
        state.remapped.remove(kept_pages.clone());
        state.remapped.insert(new.start..new.start + kept_count);
        state
            .residency
            .mark_pages_free(kept_pages.end..old_pages.end);
        state.free_addresses(old_pages);
        Ok(Some(self.to_host_range(&new)))
    }
}
