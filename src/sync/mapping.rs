//! A buffer's mappings, and the transitions between host access and device access.
//!
//! A host borrow has a mapping of exactly its range, so a mapping that conflicts with a new borrow
//! belongs to one that has ended. Only a read of host memory needs none, as its bytes stay in
//! place.

use std::sync::Arc;

use opencl_sys::CL_INVALID_OPERATION;
use smallvec::SmallVec;

use super::hazards::HazardTracker;
use super::map_predictor::MapPredictor;
use super::{Access, AccessKind, DeviceContext, Fence, FenceList, Timeline};
use crate::device::DriverWorkarounds;
use crate::error::{Error, Result};
use crate::host::HostRange;
use crate::opencl::{ImageLayout, MISSING_HANDLE_ERROR, MapMode, MappedPointer, MemObject};

/// Above this many mappings, those that no borrow needs are unmapped.
const MAX_MAPPING_COUNT: usize = 64;

/// A buffer, or one of its slices.
pub(crate) struct AccessTarget {
    pub(crate) range: HostRange,
    /// The slice's handle, or `None` for the whole buffer.
    pub(crate) slice: Option<Arc<MemObject>>,
    pub(crate) image: Option<ImageLayout>,
    /// Whether a map returns the address of `range`, and not one of the driver's.
    pub(crate) is_host_memory: bool,
    pub(crate) is_zero_copy: bool,
}

impl AccessTarget {
    #[inline]
    pub(crate) fn get_access(&self, kind: AccessKind) -> Access {
        let range = self.slice.as_ref().map(|_| self.range);
        Access { range, kind }
    }
}

impl From<MapMode> for AccessKind {
    #[inline]
    fn from(mode: MapMode) -> Self {
        if mode == MapMode::Read {
            Self::Read
        } else {
            Self::Write
        }
    }
}

struct Mapping {
    pointer: MappedPointer,
    /// The object that is mapped instead of the buffer's handle: a slice with its range, or an
    /// image's segment.
    object: Option<Box<(Option<HostRange>, Arc<MemObject>)>>,
}

impl Mapping {
    #[inline]
    fn get_access(&self) -> Access {
        Access {
            range: self.object.as_ref().and_then(|object| object.0),
            kind: self.pointer.mode.into(),
        }
    }
}

pub(crate) enum MapStep {
    Wait(Arc<Fence>),
    Ready(MappedPointer),
}

/// In each method, `handle` is the whole buffer's handle.
#[derive(Default)]
pub(crate) struct MappingState {
    mappings: SmallVec<Mapping, 1>,
    pub(crate) hazards: HazardTracker,
    predictor: MapPredictor,
    /// The device has written nothing since the whole buffer was last mapped in place.
    is_host_current: bool,
    /// An unmap was enqueued before its map had completed, so the next map has to wait for it: with
    /// two unmaps outstanding, a map makes Intel's CPU runtime leak the buffer.
    has_early_unmap: bool,
    /// Whether any buffer that has used this allocation was mapped.
    pub(crate) was_mapped: bool,
}

impl MappingState {
    #[inline]
    pub(crate) fn is_mapped(&self) -> bool {
        !self.mappings.is_empty()
    }

    /// Whether the host may write all of the buffer without a driver call.
    pub(crate) fn is_host_mapped(&self) -> bool {
        self.hazards.is_empty()
            && self
                .mappings
                .iter()
                .any(|mapping| mapping.get_access().writes_all())
    }

    pub(crate) fn has_slice_mapped_for_writing(&self) -> bool {
        let mut slices = self
            .mappings
            .iter()
            .filter(|mapping| mapping.get_access().range.is_some());
        slices.any(|mapping| mapping.pointer.mode != MapMode::Read)
    }

    #[inline]
    pub(crate) fn is_readable_in_place(&self) -> bool {
        self.is_host_current && self.hazards.is_empty()
    }

    fn has_too_many_mappings(&self) -> bool {
        self.mappings.len() > MAX_MAPPING_COUNT
    }

    /// Makes every later access wait for a command of the range's previous buffer.
    pub(crate) fn inherit_fence(&mut self, fence: Arc<Fence>) {
        self.hazards.add(fence, Access::WRITE_ALL);
    }

    /// Clears the host access state, once the buffer has lost its range or its handles.
    #[inline(always)]
    pub(super) fn reset(&mut self) {
        if self.is_mapped() {
            self.mappings.clear();
        }
        self.predictor.record_free();
        self.is_host_current = false;
    }

    /// Takes the next step towards a host access. `is_exclusive` is false while a command is about
    /// to be enqueued on the buffer.
    pub(crate) fn advance_to_host_access(
        &mut self,
        handle: &MemObject,
        target: &AccessTarget,
        mode: MapMode,
        is_exclusive: bool,
        context: &DeviceContext,
    ) -> Result<MapStep> {
        let access = target.get_access(mode.into());
        self.hazards.end_conflicting_loans(access)?;
        self.prune_completed()?;
        if target.slice.is_none() {
            self.predictor.record_host_access(mode);
        }
        let mut pointer = self.find_pointer(target, mode);
        // Never enqueue this map on a user-visible queue, where untracked commands could delay it.
        let is_on_map_queue = |(fence, _): (&Arc<Fence>, _)| fence.timeline.is_map_queue;
        if pointer.is_none() && self.hazards.find_conflicts(access).all(is_on_map_queue) {
            let unmaps_reads = target.is_host_memory && self.has_too_many_mappings();
            self.unmap_where(handle, None, &context.map_queue, context, |mapped| {
                mapped.conflicts_with(access) || unmaps_reads && mapped.kind == AccessKind::Read
            })?;
            let mode = if is_exclusive {
                self.upgrade_map_mode(mode, target)
            } else {
                mode
            };
            if self.can_enqueue_map(target, mode, &context.map_queue) {
                pointer = Some(self.map(handle, target, mode, &context.map_queue, None)?);
            }
        }
        let reads_in_place = pointer.is_some() && mode == MapMode::Read && target.is_host_memory;
        // Wait for the newest conflict first, since the older ones have usually completed by then.
        let mut conflicts = self.hazards.find_conflicts(access);
        match conflicts.rfind(|(_, kind)| !reads_in_place || *kind == AccessKind::Write) {
            Some((fence, _)) => Ok(MapStep::Wait(Arc::clone(fence))),
            None => pointer.map(MapStep::Ready).ok_or(MISSING_HANDLE_ERROR),
        }
    }

    /// Unmaps what conflicts with an `access` on `timeline`, and adds its `dependencies`.
    #[inline(always)]
    pub(crate) fn acquire_device_access(
        &mut self,
        handle: &MemObject,
        access: Access,
        timeline: &Arc<Timeline>,
        context: &DeviceContext,
        dependencies: &mut FenceList,
    ) -> Result<()> {
        self.prune_completed()?;
        if self.is_mapped() {
            self.unmap_where(handle, Some(access), timeline, context, |mapped| {
                mapped.conflicts_with(access)
            })?;
        }
        self.is_host_current &= access.kind == AccessKind::Read;
        self.hazards
            .collect_dependencies(access, timeline, dependencies);
        Ok(())
    }

    /// Counts a command, and returns the mode of a map that is worth enqueueing behind it.
    #[inline(always)]
    pub(crate) fn predict_map(&mut self, kind: AccessKind) -> Option<MapMode> {
        let mode = self.predictor.record_command()?;
        // No host read may depend on a map that waits for a reader.
        let follows_reader = kind == AccessKind::Read;
        (!follows_reader || self.is_host_current && mode != MapMode::Read).then_some(mode)
    }

    /// Enqueues a map of the `whole` buffer after its commands on `timeline`, unless it has
    /// commands on other queues. With a `launch_index`, it fails if another launch has followed
    /// that one.
    pub(crate) fn prefetch_mapping(
        &mut self,
        handle: &MemObject,
        whole: &AccessTarget,
        mode: MapMode,
        timeline: &Arc<Timeline>,
        launch_index: Option<u64>,
    ) -> Result<()> {
        let mode = self.upgrade_map_mode(mode, whole);
        // Intel's GPU driver blocks in a map that waits for another queue's kernel.
        let is_ordered = |fence: &Arc<Fence>| {
            timeline.is_ordered_after(&fence.timeline) || fence.timeline.is_map_queue
        };
        if !self.is_mapped()
            && !self.hazards.is_lent()
            && self.hazards.iter_fences().all(is_ordered)
            && self.can_enqueue_map(whole, mode, timeline)
        {
            self.map(handle, whole, mode, timeline, launch_index)?;
        }
        Ok(())
    }

    /// Enqueues a map without waiting for it, to synchronise the driver's copy with host memory.
    pub(crate) fn map_unless_mapped(
        &mut self,
        handle: &MemObject,
        whole: &AccessTarget,
        mode: MapMode,
        context: &DeviceContext,
    ) -> Result<()> {
        if self.find_pointer(whole, mode).is_none() {
            self.unmap_all(handle, None, context)?;
            self.map(handle, whole, mode, &context.map_queue, None)?;
        }
        Ok(())
    }

    /// If there are too many mappings, unmaps those of slices that overlap `range`.
    pub(crate) fn limit_mappings(
        &mut self,
        handle: &MemObject,
        range: HostRange,
        context: &DeviceContext,
    ) -> Result<()> {
        let is_over_limit = self.has_too_many_mappings();
        self.unmap_where(handle, None, &context.main_queue, context, |mapped| {
            is_over_limit && mapped.range.is_some_and(|mapped| mapped.overlaps(range))
        })
    }

    /// Unmaps every mapping. `next_access` is the access that will follow on the main queue, if
    /// any.
    pub(crate) fn unmap_all(
        &mut self,
        handle: &MemObject,
        next_access: Option<Access>,
        context: &DeviceContext,
    ) -> Result<()> {
        self.unmap_where(handle, next_access, &context.main_queue, context, |_| true)
    }

    #[inline(always)]
    fn prune_completed(&mut self) -> Result<()> {
        self.hazards.prune_completed()?;
        self.has_early_unmap &= !self.hazards.is_empty();
        Ok(())
    }

    /// Maps for writing too if the host is expected to write, and there is no reader.
    fn upgrade_map_mode(&self, mode: MapMode, target: &AccessTarget) -> MapMode {
        let mut commands = self.hazards.find_conflicts(Access::WRITE_ALL);
        let is_upgraded = mode == MapMode::Read
            && self.predictor.expects_write_after_read()
            && target.is_host_memory
            && target.slice.is_none()
            && !self.hazards.is_lent()
            && commands.all(|(_, kind)| matches!(kind, AccessKind::Write | AccessKind::Remap));
        if is_upgraded {
            MapMode::ReadWrite
        } else {
            mode
        }
    }

    /// Returns the host pointer for `target` if it needs no new map. The pointer is valid once the
    /// conflicting commands have completed.
    #[inline]
    fn find_pointer(&self, target: &AccessTarget, mode: MapMode) -> Option<MappedPointer> {
        let access = target.get_access(mode.into());
        let reads_in_place = mode == MapMode::Read && target.is_host_memory;
        let mapping = self.mappings.iter().find(|mapping| {
            let mapped = mapping.get_access();
            mapped.range == access.range && (reads_in_place || mapped.kind == access.kind)
        });
        let in_place = (reads_in_place && self.is_host_current)
            .then(|| MappedPointer::from_host_address(target.range.address));
        mapping.map(|mapping| mapping.pointer).or(in_place)
    }

    /// Whether the driver accepts a map while the conflicting commands are pending.
    fn can_enqueue_map(&self, target: &AccessTarget, mode: MapMode, timeline: &Timeline) -> bool {
        let needs_copy = target.image.is_some() || !target.is_zero_copy;
        let must_be_idle = self.has_early_unmap
            || needs_copy && timeline.needs_workaround(DriverWorkarounds::MERGES_PENDING_MAPS);
        !must_be_idle
            || self
                .hazards
                .find_conflicts(target.get_access(mode.into()))
                .next()
                .is_none()
    }

    fn map(
        &mut self,
        handle: &MemObject,
        target: &AccessTarget,
        mode: MapMode,
        timeline: &Arc<Timeline>,
        launch_index: Option<u64>,
    ) -> Result<MappedPointer> {
        let conflicts = self.hazards.find_conflicts(target.get_access(mode.into()));
        let dependencies: FenceList = conflicts.map(|(fence, _)| Arc::clone(fence)).collect();
        let (mut object, mut image) = (target.slice.clone(), target.image.as_ref());
        if image.is_some()
            && target.is_host_memory
            && timeline.needs_workaround(DriverWorkarounds::STAGES_IMAGE_MAPS)
            && let Some(segment) = handle.query_parent()?
        {
            (object, image) = (Some(Arc::new(segment)), None);
        }
        let mem = object.as_deref().unwrap_or(handle);
        let mut pointer = MappedPointer::from_host_address(0);
        let fence = timeline.enqueue(dependencies.into(), |queue, wait_list| {
            if launch_index.is_some_and(|index| index != timeline.get_last_launch_index()) {
                let (call, code) = ("a map after another thread's launch", CL_INVALID_OPERATION);
                return Err(Error::Driver { call, code });
            }
            let bytes = target.range.bytes;
            let event;
            // SAFETY: the dependencies own the events in `wait_list`.
            (event, pointer) = unsafe { queue.enqueue_map(mem, bytes, image, mode, wait_list) }?;
            Ok(event)
        })?;
        let kind = match (self.is_host_current, timeline.is_map_queue) {
            (false, _) => AccessKind::Write,
            (true, true) => AccessKind::Remap,
            (true, false) => AccessKind::Prefetch,
        };
        self.hazards.add(fence, target.get_access(kind));
        let range = target.get_access(kind).range;
        let object = object.map(|object| Box::new((range, object)));
        self.is_host_current |= range.is_none() && pointer.address == target.range.address;
        self.was_mapped = true;
        self.mappings.push(Mapping { pointer, object });
        Ok(pointer)
    }

    /// Unmaps the selected mappings before a `next_access` on `timeline`. Each unmap goes to a
    /// queue on which it delays no other access.
    #[inline(never)]
    fn unmap_where(
        &mut self,
        handle: &MemObject,
        next_access: Option<Access>,
        timeline: &Arc<Timeline>,
        context: &DeviceContext,
        is_selected: impl Fn(Access) -> bool,
    ) -> Result<()> {
        for index in (0..self.mappings.len()).rev() {
            let (mapping, kind) = (&self.mappings[index], AccessKind::Write);
            let range = mapping.get_access().range;
            if !is_selected(mapping.get_access()) {
                continue;
            }
            let conflicts = self.hazards.find_conflicts(Access { range, kind });
            let mut dependencies: FenceList = conflicts
                .filter(|(_, kind)| *kind != AccessKind::Read)
                .map(|(fence, _)| Arc::clone(fence))
                .collect();
            let is_prefetch =
                |fence: &&Arc<Fence>| fence.is_pending() && !fence.timeline.is_map_queue;
            // Poll the prefetch: if it has completed, the unmap need not wait behind its queue's
            // later commands.
            if let Some(fence) = dependencies.iter().rfind(is_prefetch)
                && !(next_access.is_some() && timeline.is_ordered_after(&fence.timeline))
            {
                let _ = fence.poll();
            }
            dependencies.retain(|fence| fence.is_pending());
            let (timeline, kind) = match (dependencies.iter().rfind(is_prefetch), next_access) {
                (Some(fence), Some(access)) if access.kind == AccessKind::Read => {
                    (Arc::clone(&fence.timeline), AccessKind::Prefetch)
                }
                (Some(_), _) => (Arc::clone(timeline), AccessKind::Remap),
                (_, Some(access)) if access.writes_all() => {
                    (Arc::clone(timeline), AccessKind::Remap)
                }
                _ => (Arc::clone(&context.map_queue), AccessKind::Remap),
            };
            self.has_early_unmap |= !dependencies.is_empty() && range.is_none();
            let mem = mapping.object.as_ref().map_or(handle, |object| &object.1);
            // SAFETY: the dependencies own the events in `wait_list`.
            let fence = timeline.enqueue(dependencies.into(), |queue, wait_list| unsafe {
                queue.enqueue_unmap(mem, mapping.pointer.address, wait_list)
            })?;
            self.hazards.add(fence, Access { range, kind });
            self.mappings.remove(index);
        }
        Ok(())
    }
}
