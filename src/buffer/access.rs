//! Acquires host access and device access to an allocation.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use opencl_sys::cl_mem;

use crate::allocator::ResizeOutcome;
use crate::arena::OwnedAllocation;
use crate::device::DriverWorkarounds;
use crate::error::{Error, Result};
use crate::host::HostRange;
use crate::opencl::{MISSING_HANDLE_ERROR, MapMode, MappedPointer, MemObject};
use crate::sync::{
    Access, AccessKind, AccessTarget, Accessor, AllocationState, Fence, FenceList, HandleKind,
    Inheritance, MapStep, Timeline,
};

/// A range that is prepared for a command: it is unmapped, and its dependencies are collected. It
/// stays bound until the command is recorded.
pub(crate) struct BoundArg<'a> {
    allocation: &'a OwnedAllocation,
    pub(crate) mem: cl_mem,
    pub(super) slice: Option<Arc<MemObject>>,
    pub(super) access: Access,
    /// The hazard tracker's version when the range was bound. `None` once the command is recorded.
    pub(super) version: Option<u32>,
}

impl OwnedAllocation {
    pub(crate) fn is_host_mapped(&self) -> bool {
        self.arena.get_allocator().is_ok() && self.get_shared().lock().mapping.is_host_mapped()
    }

    /// Whether a `&[T]` from `read`, or a loan for reading, may be live.
    pub(crate) fn may_have_readers(&self) -> bool {
        let state = self.get_shared().lock();
        state.flags.may_have_host_reader || state.mapping.hazards.is_lent()
    }

    /// The exclusive borrow proves that no `&[T]` is live.
    pub(crate) fn clear_host_readers(&mut self) -> Result<()> {
        self.arena.get_allocator()?;
        self.get_shared().lock().flags.may_have_host_reader = false;
        Ok(())
    }

    /// Whether all of the user's commands on the allocation are complete.
    pub(crate) fn is_ready(&self) -> Result<bool> {
        self.arena.get_allocator()?;
        let mut state = self.get_shared().lock();
        self.begin_access(&mut state, Inheritance::None);
        let fences: FenceList = state.mapping.hazards.iter_fences().cloned().collect();
        drop(state);
        // Polling stops at the newest pending fence, which already decides the result.
        let mut user_fences = fences
            .iter()
            .rev()
            .filter(|fence| !fence.timeline.is_map_queue);
        let _ = user_fences.all(|fence| matches!(fence.poll(), Ok(true)));
        let mut state = self.get_shared().lock();
        let result = state
            .mapping
            .hazards
            .prune_completed()
            .map(|()| !state.is_busy());
        drop(state);
        result.map_err(|error| self.get_device_context().annotate_error(error))
    }

    /// Waits for the conflicting commands, and maps a `range` that is borrowed for `mode`.
    #[inline]
    pub(crate) fn acquire_host_access(
        &self,
        range: HostRange,
        mut mode: MapMode,
    ) -> Result<MappedPointer> {
        let context = &self.arena.get_allocator()?.context;
        context.flush_launches();
        let result = self.check_red_zones_after_loans().and_then(|()| {
            // The lock is released during each wait, because the allocator may need the handles.
            loop {
                match self.advance_host_access(range, &mut mode)? {
                    MapStep::Wait(fence) => fence.wait()?,
                    MapStep::Ready(pointer) if self.is_host_memory() => {
                        return pointer.check_address(range.address);
                    }
                    MapStep::Ready(pointer) => return Ok(pointer),
                }
            }
        });
        result.map_err(|error| context.annotate_error(error))
    }

    /// Enqueues the unmap on the main queue, which is fastest if only that queue will read the
    /// buffer.
    pub(crate) fn unmap_on_main_queue(&mut self) -> Result<()> {
        let (context, mut state) = (self.get_device_context(), self.get_shared().lock());
        let result = state
            .get_handle_and_mapping()
            .map_or(Ok(()), |(handle, mapping)| {
                mapping.unmap_all(handle, Some(Access::WRITE_ALL), context)
            });
        drop(state);
        result.map_err(|error| context.annotate_error(error))
    }

    /// Enqueues a map on the main queue, so that the next host access has less to wait for.
    pub(crate) fn prefetch_mapping(&mut self, mode: MapMode) -> Result<()> {
        let context = self.get_device_context();
        let target = self.get_shared().get_target(self.get_device_context());
        let result = self.check_red_zones_after_loans().and_then(|()| {
            match self.get_shared().lock().get_handle_and_mapping() {
                Ok((handle, mapping)) if !mapping.hazards.is_empty() => {
                    mapping.prefetch_mapping(handle, &target, mode, &context.main_queue, None)
                }
                _ => Ok(()),
            }
        });
        result.map_err(|error| context.annotate_error(error))
    }

    /// Unmaps the stale mappings of earlier borrows in an exclusively borrowed `range`, if there
    /// are too many.
    pub(super) fn limit_mappings(&self, range: HostRange) -> Result<()> {
        let context = &self.arena.get_allocator()?.context;
        match self.get_shared().lock().get_handle_and_mapping() {
            Ok((handle, mapping)) => mapping.limit_mappings(handle, range, context),
            Err(_) => Ok(()),
        }
    }

    /// Releases the mappings and sub-buffers of earlier slices. No slice may be borrowed.
    ///
    /// A driver that copies loses the writes to a sub-buffer that is released before a map, so on
    /// such a driver the whole buffer is mapped first.
    pub(crate) fn prepare_written_slices(&mut self) -> Result<()> {
        self.clear_host_readers()?;
        self.limit_mappings(self.get_buffer_range())?;
        let state = self.get_shared().lock();
        if self.is_zero_copy()
            || state
                .handles
                .as_ref()
                .is_none_or(|handles| !handles.is_full())
        {
            return Ok(());
        }
        drop(state);
        self.acquire_host_access(self.get_buffer_range(), MapMode::ReadWrite)?;
        if let Some(handles) = &mut self.get_shared().lock().handles {
            handles.release_slices(self.is_zero_copy());
        }
        Ok(())
    }

    /// Whether the allocation has whole pages of the arena and starts at the first of them, as
    /// [`Self::resize`] requires.
    pub(crate) fn is_resizable(&self) -> bool {
        let (allocation, suballocation) = (self.get_shared(), self.handle.get_suballocation());
        !allocation.is_import()
            && !suballocation.is_chunk()
            && allocation.get_allocated_range().address == self.get_buffer_range().address
    }

    /// Resizes the allocation to `bytes`, and preserves its contents up to the smaller size. After
    /// an error the size is unchanged.
    pub(crate) fn resize(&mut self, bytes: usize) -> Result<()> {
        self.acquire_host_access(self.get_buffer_range(), MapMode::ReadWrite)?;
        let resized = self.get_allocator().resize(&self.handle, bytes);
        let handle =
            match resized.map_err(|error| self.get_device_context().annotate_error(error))? {
                ResizeOutcome::Reallocated(handle) => handle,
                ResizeOutcome::InPlace(handle) => {
                    self.handle = handle;
                    return Ok(());
                }
            };
        let mut replacement = Self::with_fixed_address(&self.arena, handle);
        let result = replacement
            .acquire_host_access(replacement.get_buffer_range(), MapMode::ReadWrite)
            .and_then(|target| {
                let source = self
                    .acquire_host_access(self.get_buffer_range(), MapMode::Read)?
                    .address as *const u8;
                // SAFETY: `source` and `target` are mapped, do not overlap, and each have at least
                // the smaller of the two sizes.
                unsafe {
                    source.copy_to_nonoverlapping(
                        target.address as *mut u8,
                        self.get_buffer_range().bytes.min(bytes),
                    )
                };
                Ok(())
            });
        if result.is_ok() {
            std::mem::swap(self, &mut replacement);
        }
        Self::deallocate(&mut Some(replacement));
        result
    }

    /// Prepares `range` for a command on `timeline`, and appends to its `dependencies`. `borrow` is
    /// the access that the caller's Rust borrow allows, and `kind` is the command's access.
    #[inline(always)]
    pub(super) fn acquire_device_access(
        &self,
        range: HostRange,
        [borrow, mut kind]: [AccessKind; 2],
        timeline: &Arc<Timeline>,
        dependencies: &mut FenceList,
    ) -> Result<BoundArg<'_>> {
        let context = self.get_device_context();
        let mut guard = self.lock_with_handles(Accessor::Device)?;
        let state = &mut *guard;
        let is_ordered = timeline.is_ordered_after(&context.main_queue)
            && !state.mapping.is_mapped()
            && !state.flags.was_detached;
        self.begin_access(
            state,
            if is_ordered {
                Inheritance::MainQueue
            } else {
                Inheritance::None
            },
        );
        state.flags.first_accessor.get_or_insert(Accessor::Device);
        if self.get_shared().is_import() {
            context
                .batch_recycler
                .record_import_use(self.get_shared(), timeline);
        }
        if timeline.needs_workaround(DriverWorkarounds::MISPLACES_SUB_BUFFER_ARGS) {
            self.check_segment_start(range)?;
        }
        let is_slice = range != self.get_buffer_range();
        state.flags.may_have_host_reader &= borrow == AccessKind::Read || is_slice;
        if state.flags.may_have_host_reader && !self.is_host_memory() {
            // A write would unmap the driver's memory, which invalidates the host reader's pointer.
            kind = borrow;
        }
        let slice = is_slice
            .then(|| self.get_or_create_slice(state, range, kind))
            .transpose()?;
        if state.flags.was_detached {
            self.remap_after_detach(state)?;
        }
        let (range, (handle, mapping)) =
            (is_slice.then_some(range), state.get_handle_and_mapping()?);
        let access = Access { range, kind };
        let mem = slice.as_deref().unwrap_or(handle).as_raw();
        mapping.hazards.end_conflicting_loans(Access {
            range,
            kind: borrow,
        })?;
        mapping.acquire_device_access(handle, access, timeline, context, dependencies)?;
        let version = Some(mapping.hazards.version);
        state.bound_command_count += 1;
        Ok(BoundArg {
            allocation: self,
            mem,
            slice,
            access,
            version,
        })
    }

    #[cold]
    fn check_segment_start(&self, range: HostRange) -> Result<()> {
        (range.address == self.get_shared().get_allocated_range().address).ok_or_else(|| {
            Error::DriverBug {
                device: self.arena.device().name.clone(),
                feature: "sub-buffers at an offset, such as slices and guarded buffers",
                advice: "upgrade PoCL to version 7",
            }
        })
    }

    /// Inherits the commands of the range's previous buffers, unless `ordered_after` already orders
    /// the access after all of them.
    #[inline(always)]
    fn begin_access(&self, state: &mut AllocationState, ordered_after: Inheritance) {
        let allocation = self.get_shared();
        self.fix_address();
        allocation.is_used.store(true, Relaxed);
        // Host writes to the range's previous buffer need no remap.
        state.flags.was_detached &= state.flags.first_accessor.is_some();
        if allocation.inherits_more_than(ordered_after) {
            self.get_allocator().inherit_fences(allocation, state);
        }
    }

    /// Takes the next step towards host access to `range`. For the first write of a new buffer,
    /// this may change `mode` to `WriteInvalidate`.
    fn advance_host_access(&self, range: HostRange, mode: &mut MapMode) -> Result<MapStep> {
        let context = self.get_device_context();
        let mut guard = self.lock_with_handles(Accessor::Host)?;
        let state = &mut *guard;
        let is_whole = range == self.get_buffer_range();
        let is_read = *mode == MapMode::Read;
        self.begin_access(state, Inheritance::None);
        if is_read || is_whole {
            state.flags.may_have_host_reader = is_read;
        }
        if state.flags.first_accessor.is_none() {
            state.flags.first_accessor = Some(Accessor::Host);
            if !is_read && is_whole && !self.get_shared().is_import() && !self.has_red_zones() {
                *mode = MapMode::WriteInvalidate;
            }
        }
        // A file's pages must not be written, even by a map. Reading a slice in place needs no
        // handle.
        if is_read && (self.is_read_only() || !is_whole && state.mapping.is_readable_in_place()) {
            return Ok(MapStep::Ready(MappedPointer::from_host_address(
                range.address,
            )));
        } else if state.handles.is_none() {
            state.mapping.hazards.prune_completed()?;
            return Ok(MapStep::Ready(MappedPointer::from_host_address(
                range.address,
            )));
        }
        let slice = (!is_whole)
            .then(|| self.get_or_create_slice(state, range, (*mode).into()))
            .transpose()?;
        let target = AccessTarget {
            range,
            slice,
            ..self.get_shared().get_target(context)
        };
        let (is_exclusive, (handle, mapping)) = (
            state.bound_command_count == 0,
            state.get_handle_and_mapping()?,
        );
        let step = mapping.advance_to_host_access(handle, &target, *mode, is_exclusive, context)?;
        state.flags.has_written_slices &= !is_whole || matches!(step, MapStep::Wait(_));
        Ok(step)
    }

    /// Maps the allocation after a detach, during which the host may have written it without a map.
    /// The driver learns of those writes from the next unmap.
    #[cold]
    fn remap_after_detach(&self, state: &mut AllocationState) -> Result<()> {
        if self.is_host_memory() {
            let (context, (handle, mapping)) =
                (self.get_device_context(), state.get_handle_and_mapping()?);
            mapping.map_unless_mapped(
                handle,
                &self.get_shared().get_target(context),
                MapMode::ReadWrite,
                context,
            )?;
        }
        state.flags.was_detached = false;
        Ok(())
    }

    fn get_or_create_slice(
        &self,
        state: &mut AllocationState,
        range: HostRange,
        kind: AccessKind,
    ) -> Result<Arc<MemObject>> {
        let create = || self.get_allocator().create_slice_sub_buffer(range);
        let slice = self.get_or_create_handle(state, range, HandleKind::SubBuffer, create)?;
        state.flags.has_written_slices |= kind == AccessKind::Write && !self.is_zero_copy();
        Ok(slice)
    }

    pub(super) fn get_or_create_handle(
        &self,
        state: &mut AllocationState,
        range: HostRange,
        kind: HandleKind,
        create: impl FnOnce() -> Result<MemObject>,
    ) -> Result<Arc<MemObject>> {
        let handles = state.handles.as_mut().ok_or(MISSING_HANDLE_ERROR)?;
        if handles.is_full()
            && !state.flags.has_written_slices
            && handles.find(range, kind).is_none()
        {
            handles.release_slices(self.is_zero_copy());
        }
        handles.get_or_create(range, kind, self.is_zero_copy(), create)
    }
}

impl BoundArg<'_> {
    /// Records the command of `fence`. Returns whether the host is expected to wait for it next.
    #[inline(always)]
    pub(crate) fn record_command(&mut self, fence: &Arc<Fence>) -> bool {
        let (allocation, access, Some(version)) =
            (self.allocation, self.access, self.version.take())
        else {
            return false;
        };
        let mut state = allocation.get_shared().lock();
        state.mapping.hazards.record_command(fence, access, version);
        self.unbind(&mut state);
        let Some(mode) = state.mapping.predict_map(access.kind) else {
            return false;
        };
        self.prefetch_mapping(&mut state, mode, fence);
        true
    }

    #[inline(never)]
    fn prefetch_mapping(&self, state: &mut AllocationState, mode: MapMode, fence: &Fence) {
        if let Some(target) = self.get_prefetch_target()
            && state.bound_command_count == 0
            && let Ok((handle, mapping)) = state.get_handle_and_mapping()
        {
            // If this map fails, the next host access maps the buffer.
            let _ =
                mapping.prefetch_mapping(handle, &target, mode, &fence.timeline, Some(fence.index));
        }
    }

    /// Returns `None` unless a misprediction is cheap, that is, unless a map copies nothing.
    pub(super) fn get_prefetch_target(&self) -> Option<AccessTarget> {
        let (allocation, context) = (self.allocation, self.allocation.get_device_context());
        let is_image_in_place = allocation.get_shared().is_image()
            && context.rules.has_direct_access
            && context.rules.is_zero_copy;
        let is_cheap =
            (allocation.is_zero_copy() || is_image_in_place) && !allocation.has_red_zones();
        (is_cheap && self.access.range.is_none())
            .then(|| allocation.get_shared().get_target(context))
    }

    /// With guards, waits for the kernel and checks the red zones.
    #[inline(always)]
    pub(crate) fn check_red_zones(&self, fence: &Arc<Fence>, kernel: &str) -> Result<()> {
        if !self.allocation.has_red_zones() {
            return Ok(());
        }
        fence.wait()?;
        self.allocation
            .check_red_zones(&fence.timeline, Some(kernel))
    }

    /// Ends the binding, once its command or loan is recorded in `state`.
    #[inline(always)]
    pub(super) fn unbind(&self, state: &mut AllocationState) {
        state.bound_command_count -= 1;
        if self.access.writes_all() {
            self.allocation
                .get_shared()
                .set_inheritance(Inheritance::None);
        }
    }
}

impl Drop for BoundArg<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.version.is_some() {
            self.allocation.get_shared().lock().bound_command_count -= 1;
        }
    }
}
