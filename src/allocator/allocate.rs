//! The allocation path, and the creation of an allocation's handles outside the lock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::call_sites::CallSiteId;
use super::deferred_frees::Blocker;
use super::request::Request;
use super::segment::{Segment, SegmentKind};
use super::segment_table::SegmentState;
use super::{AllocationHandle, Allocator, CallSite, ImportOwner, PollMode};
use crate::device::AllocationDescriptor;
use crate::error::{Error, Result};
use crate::host::{CommitLimit, HostRange, fill_red_zones};
use crate::opencl::{MISSING_HANDLE_ERROR, MemObject, ObjectKey};
use crate::sync::{Accessor, Allocation, AllocationState, Inheritance, Origin, WorkStatus};
use crate::wait::Backoff;

/// Added to the wait timeout while another thread creates or destroys a segment.
pub(super) const SEGMENT_CHANGE_TIMEOUT: Duration = Duration::from_secs(2);

impl Allocator {
    #[inline(always)]
    pub(crate) fn allocate(
        self: &Arc<Self>,
        descriptor: AllocationDescriptor,
        site: CallSite,
    ) -> Result<AllocationHandle> {
        let class = self.context.rules.get_size_class(descriptor);
        let retired = self.context.get_retired_indices();
        let mut state = self.lock_state();
        let call_site = state.call_sites.get_id(site);
        let handle = state.allocate_fast_path(descriptor, class, call_site, retired);
        drop(state);
        let handle = match handle {
            Some(handle) => handle,
            None => self.allocate_slow_path(descriptor, call_site)?,
        };
        self.trace_allocation(&handle.allocation);
        Ok(handle)
    }

    /// Wraps memory from outside the arena in a dedicated segment over `segment_range`, and calls
    /// `take_owner` only if that succeeds.
    ///
    /// # Safety
    /// The owner keeps `segment_range` allocated and initialised until it is dropped, and nothing
    /// else accesses the range until then.
    pub(crate) unsafe fn import(
        &self,
        [segment_range, buffer_range]: [HostRange; 2],
        object: ObjectKey,
        origin: Origin,
        take_owner: impl FnOnce() -> ImportOwner,
    ) -> Result<AllocationHandle> {
        // Finished imports are released first, so that a loop of imports does not accumulate them.
        self.process_deferred_frees(PollMode::UntilBlocked);
        self.import_owners.drop_unassigned_owners();
        let bytes = buffer_range.bytes;
        if self.pages.overlaps(segment_range) || !self.lock_segments().begin_creation(segment_range)
        {
            let reason = format!(
                "the range overlaps the arena or an existing import (address {:#x})",
                buffer_range.address
            );
            return Err(Error::Import { bytes, reason });
        }
        let descriptor = AllocationDescriptor {
            object,
            ..AllocationDescriptor::for_buffer(bytes, 0)
        };
        let allocation = Allocation::new(buffer_range, segment_range, descriptor, origin);
        // SAFETY: the tracker keeps the owner until the segment is destroyed. After an error no
        // command is left on the segment, so the driver does not access the memory.
        let created = unsafe { Segment::import(&self.context, &allocation) }.and_then(
            |(mut segment, tracker)| {
                let is_writable =
                    matches!(origin, Origin::Import { is_read_only, .. } if !is_read_only);
                // SAFETY: nothing else accesses `buffer_range`, and its address is passed only if
                // `origin` says that the range is writable.
                unsafe {
                    segment
                        .probe_zero_copy(&self.context, is_writable.then_some(buffer_range.address))
                }?;
                if !object.is_image() {
                    segment.migrate(&self.context, true)?;
                }
                let handle = segment.create_handle(&self.context, &allocation)?;
                tracker
                    .get_value()
                    .set_owner(take_owner(), &self.import_owners);
                self.lock_segments().insert(segment, tracker);
                Ok(handle)
            },
        );
        let handle =
            created.inspect_err(|_| self.lock_segments().cancel_creation(segment_range))?;
        allocation.lock().attach(handle);
        Ok(AllocationHandle::new(
            allocation,
            segment_range.into(),
            Default::default(),
        ))
    }

    /// Locks a live `allocation`, with the handles that `accessor` needs.
    #[inline(always)]
    pub(crate) fn lock_with_handles<'a>(
        &self,
        allocation: &'a Allocation,
        accessor: Accessor,
    ) -> Result<MutexGuard<'a, AllocationState>> {
        let state = allocation.lock();
        if state.has_required_handles(accessor) {
            return Ok(state);
        }
        drop(state);
        self.create_handles(allocation, accessor)
    }

    /// Creates a sub-buffer over `range`, which is part of an allocation that has handles.
    pub(crate) fn create_slice_sub_buffer(&self, range: HostRange) -> Result<MemObject> {
        let state = self.lock_segments().get_state(range.address);
        match state {
            Some(SegmentState::Active(segment) | SegmentState::Closed(segment)) => {
                segment.create_sub_buffer(range)
            }
            _ => Err(MISSING_HANDLE_ERROR),
        }
    }

    /// Orders every later access to `allocation` after the commands of its range's earlier buffers.
    pub(crate) fn inherit_fences(&self, allocation: &Allocation, state: &mut AllocationState) {
        let (context, retired) = (&self.context, self.context.get_retired_indices());
        let indices = self
            .lock_state()
            .range_fences
            .find_last_indices(allocation.get_allocated_range(), retired);
        for (timeline, index) in [
            (&context.map_queue, indices.map),
            (&context.main_queue, indices.main),
        ] {
            if let Some(fence) = timeline.find_last_in_flight(index) {
                state.mapping.inherit_fence(fence);
            }
        }
        allocation.set_inheritance(Inheritance::None);
    }

    /// Finds a range, reclaiming memory if necessary, and creates its handle.
    #[inline(never)]
    fn allocate_slow_path(
        self: &Arc<Self>,
        descriptor: AllocationDescriptor,
        call_site: CallSiteId,
    ) -> Result<AllocationHandle> {
        self.context.rules.check_allocation_size(descriptor)?;
        let annotate_error = |error| self.context.annotate_error(error);
        loop {
            let mut request = Request::new(
                descriptor,
                self.context.rules.get_size_class(descriptor),
                call_site,
            );
            let handle = self.find_range(&mut request).map_err(annotate_error)?;
            let allocation = &handle.allocation;
            if self.context.rules.has_guards() {
                log::debug!(
                    "{:#x?} is the buffer from {}",
                    allocation.get_buffer_range().to_address_range(),
                    self.get_holding(&handle).site
                );
                // SAFETY: with guards the pages were just allocated, so they are writable and
                // nothing else refers to them. They contain the buffer.
                unsafe {
                    fill_red_zones(
                        self.get_dedicated_range(allocation),
                        allocation.get_buffer_range(),
                    )
                };
            }
            // The handle is created now, so that a driver error fails this call and not a launch.
            let state = self.lock_with_handles(allocation, Accessor::Device);
            match state.map(|state| state.mapping.hazards.get_status(&self.context)) {
                // A command on the allocation has failed since it was cached.
                Ok(WorkStatus::Failed) => self.deallocate(&handle),
                Ok(_) => {
                    if let Some((start_time, resident_bytes)) = request.miss_start {
                        let (now, has_grown) = (
                            Instant::now(),
                            self.pages.get_resident_bytes() > resident_bytes,
                        );
                        self.lock_state()
                            .miss_cost
                            .record_miss(start_time, now, has_grown);
                    }
                    return Ok(handle);
                }
                Err(error) => {
                    self.deallocate(&handle);
                    return Err(annotate_error(error));
                }
            }
        }
    }

    fn find_range(self: &Arc<Self>, request: &mut Request) -> Result<AllocationHandle> {
        let mut state = self.lock_state();
        if state.needs_first_fit(request.descriptor, request.class, request.call_site) {
            state.free_skipped_ranges(u64::MAX);
            state.evict_cached(|entry| entry.is_pooled);
        }
        let is_rebuild_due = state.is_rebuild_due(request);
        if is_rebuild_due || state.deferred_frees.count(&Blocker::PENDING) > 0 {
            drop(state);
            self.process_deferred_frees(PollMode::KnownOnly);
            if is_rebuild_due {
                self.rebuild_segments();
            }
            state = self.lock_state();
        }
        let handle = state.allocate(request, self.context.get_retired_indices());
        drop(state);
        if let Some(handle) = handle {
            return Ok(handle);
        }
        if request.descriptor.object.is_raw() {
            request.miss_start = Some((Instant::now(), self.pages.get_resident_bytes()));
        }
        self.allocate_with_retry(request, |request, limit| {
            self.allocate_within_limit(request, limit)
        })
    }

    /// Allocates from the cache or a pooled segment. If `request` has reserved its bytes, falls
    /// back to the page allocator, which commits pages within `limit`.
    pub(super) fn allocate_within_limit(
        &self,
        request: &mut Request,
        limit: CommitLimit,
    ) -> Result<Option<AllocationHandle>> {
        let handle = self
            .lock_state()
            .allocate(request, self.context.get_retired_indices());
        if handle.is_some() || request.reserved_bytes.is_none() {
            return Ok(handle);
        }
        let pages = self
            .pages
            .allocate_pages(request.class.get_page_range_bytes(), limit)?;
        let retired = self.context.get_retired_indices();
        Ok(pages.map(|pages| {
            self.lock_state()
                .allocate_from_pages(pages, request, retired)
        }))
    }

    /// Locks `allocation` and creates the handles that `accessor` needs. If no segment covers it,
    /// device access creates a dedicated segment, and host access to host memory needs none.
    #[inline(never)]
    fn create_handles<'a>(
        &self,
        allocation: &'a Allocation,
        accessor: Accessor,
    ) -> Result<MutexGuard<'a, AllocationState>> {
        let (buffer_range, range) = (
            allocation.get_buffer_range(),
            self.get_dedicated_range(allocation),
        );
        let accessor = if self.context.rules.is_host_memory {
            accessor
        } else {
            Accessor::Device
        };
        let mut backoff = Backoff::default();
        loop {
            let mut state = allocation.lock();
            if state.has_required_handles(accessor) {
                return Ok(state);
            }
            let segment_state = self.lock_segments().get_state(buffer_range.address);
            match (segment_state, accessor) {
                (Some(SegmentState::Active(segment)), _) => {
                    state.attach(segment.create_handle(&self.context, allocation)?);
                    return Ok(state);
                }
                (None | Some(SegmentState::Destroying), Accessor::Host) => {
                    state.flags.is_uncovered = true;
                    return Ok(state);
                }
                (None, Accessor::Device) if self.lock_segments().begin_creation(range) => {
                    let is_new = state.flags.first_accessor.is_none();
                    state.attach(self.create_dedicated_segment(allocation, is_new)?);
                    state.flags.was_detached = false;
                    return Ok(state);
                }
                _ => drop(state),
            }
            if backoff.get_elapsed_time() > self.wait_timeout.saturating_add(SEGMENT_CHANGE_TIMEOUT)
            {
                return Err(Error::from_timeout(
                    buffer_range.bytes,
                    buffer_range.bytes,
                    backoff.get_elapsed_time(),
                ));
            }
            self.remove_destroyed_segments();
            self.remove_if_destroyed(range);
            backoff.pause();
        }
    }

    /// Creates a dedicated segment for `allocation`, and returns the allocation's handle.
    fn create_dedicated_segment(&self, allocation: &Allocation, is_new: bool) -> Result<MemObject> {
        let (context, range) = (&self.context, self.get_dedicated_range(allocation));
        let (rules, buffer_range) = (&context.rules, allocation.get_buffer_range());
        // A slab's segment is shared with its other chunks, so it cannot be exact.
        let is_exact = rules.is_host_memory
            && !rules.has_guards()
            && allocation.get_allocated_range() == range
            && rules.needs_top_level_handle(buffer_range);
        let kind = match allocation.get_image_layout(rules) {
            Some(image) => SegmentKind::Image(image, buffer_range.round_to_pages()),
            None if is_exact || allocation.is_raw() => SegmentKind::Exact(buffer_range),
            None => SegmentKind::Dedicated,
        };
        // SAFETY: `range` belongs to a live allocation, and is freed only after the segment's
        // destruction. If `is_new`, nothing has the address of the allocation, which is locked.
        let created = unsafe {
            Segment::create(context, &self.pages, range, kind).and_then(|(mut segment, tracker)| {
                segment.probe_zero_copy(context, is_new.then_some(buffer_range.address))?;
                Ok((segment, tracker))
            })
        };
        let (segment, tracker) =
            created.inspect_err(|_| self.lock_segments().cancel_creation(range))?;
        let migrated = if allocation.is_image() {
            Ok(())
        } else {
            segment.migrate(context, !is_new || context.rules.has_guards())
        };
        let handle = migrated.and_then(|()| segment.create_handle(context, allocation));
        self.lock_segments().insert(segment, tracker);
        if context.rules.max_pooled_segment_bytes > 0 && allocation.is_sub_buffer() {
            let resident_bytes = self.pages.get_resident_bytes();
            self.lock_state()
                .rebuild_policy
                .record_dedicated_segment(range.bytes, resident_bytes);
        }
        handle
    }
}
