//! Resizes an allocation of whole pages, and keeps its contents.

use std::sync::Arc;

use super::request::Request;
use super::{AllocationHandle, Allocator};
use crate::device::AllocationDescriptor;
use crate::error::Result;
use crate::host::{CommitLimit, get_page_size};
use crate::sync::{Accessor, WorkStatus};
use crate::wait::DRIVER_TIMEOUT;

pub(crate) enum ResizeOutcome {
    /// The new allocation has the contents, and replaces the old one, which must not be freed.
    InPlace(AllocationHandle),
    /// The caller must copy the contents to the new allocation, and free the old one.
    Reallocated(AllocationHandle),
}

impl Allocator {
    /// Resizes `old` to `bytes`. The host must have write access to `old`. After an error its size
    /// is unchanged.
    pub(crate) fn resize(
        self: &Arc<Self>,
        old: &AllocationHandle,
        bytes: usize,
    ) -> Result<ResizeOutcome> {
        // Page alignment keeps the contents at the start of a page, and out of slabs at any size.
        let descriptor = AllocationDescriptor::for_buffer(bytes, get_page_size() as u32);
        let mut request = Request::new(
            descriptor,
            self.context.rules.get_size_class(descriptor),
            old.call_site,
        );
        request.existing_bytes = request
            .resized
            .insert(old.allocation.get_allocated_range())
            .bytes;
        let resized = self.allocate_with_retry(&mut request, |request, limit| {
            self.try_resize(old, request, limit)
        })?;
        let (ResizeOutcome::InPlace(new) | ResizeOutcome::Reallocated(new)) = &resized;
        if matches!(resized, ResizeOutcome::InPlace(_)) {
            // Marks the allocation as used, so that its contents do not count as unspecified.
            new.allocation.lock().flags.first_accessor = Some(Accessor::Host);
            new.allocation
                .is_used
                .store(true, std::sync::atomic::Ordering::Relaxed);
            self.trace_free(&old.allocation);
        }
        self.trace_allocation(&new.allocation);
        Ok(resized)
    }

    fn try_resize(
        &self,
        old: &AllocationHandle,
        request: &mut Request,
        mut limit: CommitLimit,
    ) -> Result<Option<ResizeOutcome>> {
        let context = &self.context;
        let pages = old.allocation.get_allocated_range();
        let bytes = request.class.get_page_range_bytes();
        let mut allocation = old.allocation.lock();
        allocation.unmap(context)?;
        let status = allocation.mapping.hazards.get_status(context);
        let retired = context.get_retired_indices();
        let mut state = self.lock_state();
        if context.rules.is_host_memory && !state.suballocator.is_pooled(pages.address) {
            drop((state, allocation));
            self.release_for_move(old)?;
            let resized = self.pages.resize(pages, bytes, limit)?;
            self.pages.trim_overcommit();
            return Ok(resized.map(|pages| {
                ResizeOutcome::InPlace(
                    self.lock_state()
                        .replace_allocation(old, pages, request, retired),
                )
            }));
        }
        if let WorkStatus::Ordered(indices) = status
            && let Some(resized) = state.suballocator.resize(pages, bytes)
        {
            state.record_fences(&old.allocation, indices, retired);
            let new = state.replace_allocation(old, resized.range, request, retired);
            drop(state);
            allocation.reset(&old.allocation);
            return Ok(Some(ResizeOutcome::InPlace(new)));
        }
        drop((state, allocation));
        if let CommitLimit::Overcommit(bytes) = &mut limit {
            // Pages cannot be moved while their segment is in use, so both ranges are resident.
            *bytes += pages.bytes;
        }
        Ok(self
            .allocate_within_limit(request, limit)?
            .map(ResizeOutcome::Reallocated))
    }

    /// Releases the handles and the segment of an unmapped allocation, so that its pages can move.
    fn release_for_move(&self, handle: &AllocationHandle) -> Result<()> {
        let range = handle.allocation.get_allocated_range();
        let timeout = self.wait_timeout.max(DRIVER_TIMEOUT);
        let mut allocation = handle.allocation.lock();
        allocation
            .mapping
            .hazards
            .iter_fences()
            .try_for_each(|fence| fence.wait())?;
        drop((allocation.detach(), allocation));
        self.destroy_dedicated_segment(range, timeout)
    }
}
