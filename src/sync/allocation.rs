//! The state of one allocation, which its buffer and the allocator share.

use std::sync::Arc;
use std::sync::atomic::{
    AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed,
};

use parking_lot::{Mutex, MutexGuard};

use super::mapping::MappingState;
use super::raw_use::RawUse;
use super::sub_buffer_set::SubBufferSet;
use super::{AccessTarget, DeviceContext};
use crate::device::{AllocationDescriptor, LayoutRules};
use crate::error::Result;
use crate::host::HostRange;
use crate::opencl::{ImageLayout, MISSING_HANDLE_ERROR, MapMode, MemObject, ObjectKey};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Accessor {
    Host,
    Device,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Arena,
    Import {
        is_zero_copy: bool,
        is_read_only: bool,
        /// The number of padding pixels after each row of an image.
        row_padding: u16,
    },
}

/// Which of the arena's queues may still run commands of the range's previous buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Inheritance {
    None,
    MainQueue,
    BothQueues,
}

/// The fields that every request and drop read come first, beside the reference count.
#[repr(C)]
pub(crate) struct Allocation {
    buffer_range: TruncatableRange,
    range: TruncatableRange,
    /// The number of pages that a vector has claimed, or 0 if its spare capacity is not registered.
    /// It is increased only under the lock.
    pub(crate) claimed_page_count: AtomicU32,
    object: ObjectKey,
    pub(crate) origin: Origin,
    alignment_log2: u8,
    /// False only if the buffer is unmapped and has no commands, in which case a drop needs no
    /// lock.
    pub(crate) is_used: AtomicBool,
    /// Whether the driver may have copied the segment, although the device is zero-copy.
    pub(crate) is_unpinned: AtomicBool,
    inheritance: AtomicU8,
    /// The submission index of the buffer's last command on the main queue, once the buffer is
    /// freed.
    pub(crate) last_index: AtomicU64,
    state: Mutex<AllocationState>,
}

struct TruncatableRange {
    address: usize,
    bytes: AtomicUsize,
}

impl TruncatableRange {
    fn new(HostRange { address, bytes }: HostRange) -> Self {
        let bytes = bytes.into();
        Self { address, bytes }
    }

    #[inline(always)]
    fn get(&self) -> HostRange {
        let (address, bytes) = (self.address, self.bytes.load(Relaxed));
        HostRange { address, bytes }
    }
}

#[derive(Default)]
pub(crate) struct AllocationState {
    /// `None` after the allocator has detached an idle buffer to destroy its segment.
    pub(crate) handles: Option<SubBufferSet>,
    pub(crate) mapping: MappingState,
    /// The number of commands that have bound one of the handles, but are not recorded in `mapping`
    /// yet.
    pub(crate) bound_command_count: u32,
    pub(crate) flags: AllocationFlags,
    /// The state of a raw buffer. It is boxed, since most allocations are not raw.
    pub(super) raw: Option<Box<RawUse>>,
}

#[derive(Default)]
pub(crate) struct AllocationFlags {
    /// Whether the host or the device accessed the buffer first. It is `None` until either has.
    pub(crate) first_accessor: Option<Accessor>,
    /// The buffer's handles were detached, so the host may have written to it without a map.
    pub(crate) was_detached: bool,
    /// No segment covers the buffer, so the host can access it without a map.
    pub(crate) is_uncovered: bool,
    /// On a device that copies, slices may hold writes that the host has not seen.
    pub(crate) has_written_slices: bool,
    /// The buffer is an import whose owner needs the device's writes after the release.
    pub(crate) is_read_after_release: bool,
    /// The host has read the buffer since its last exclusive borrow, so a `&[T]` may be live.
    pub(crate) may_have_host_reader: bool,
    /// A vector's owner is using its current size, so it must not be truncated.
    pub(crate) is_accessed_whole: bool,
    /// The buffer's red zones have not been checked since it was lent.
    pub(crate) has_unchecked_loan: bool,
}

impl Allocation {
    pub(crate) fn new(
        buffer_range: HostRange,
        range: HostRange,
        descriptor: AllocationDescriptor,
        origin: Origin,
    ) -> Arc<Self> {
        Arc::new(Self {
            buffer_range: TruncatableRange::new(buffer_range),
            range: TruncatableRange::new(range),
            claimed_page_count: 0.into(),
            object: descriptor.object,
            alignment_log2: descriptor.alignment.max(1).ilog2() as u8,
            origin,
            is_used: false.into(),
            is_unpinned: false.into(),
            inheritance: 0.into(),
            last_index: 0.into(),
            state: Mutex::default(),
        })
    }

    /// Returns the range of the buffer's bytes, without padding.
    #[inline(always)]
    pub(crate) fn get_buffer_range(&self) -> HostRange {
        self.buffer_range.get()
    }

    /// Returns the buffer's range with its padding. For an import, this is its segment's range.
    #[inline(always)]
    pub(crate) fn get_allocated_range(&self) -> HostRange {
        self.range.get()
    }

    /// Truncates a vector to `bytes`, a multiple of the page size. The allocation must be locked
    /// and detached.
    pub(crate) fn truncate(&self, bytes: usize) {
        self.buffer_range.bytes.store(bytes, Relaxed);
        self.range.bytes.store(bytes, Relaxed);
    }

    #[inline]
    pub(crate) fn get_descriptor(&self) -> AllocationDescriptor {
        AllocationDescriptor {
            bytes: self.get_buffer_range().bytes,
            alignment: (1 << self.alignment_log2) & !1,
            object: self.object,
        }
    }

    #[inline]
    pub(crate) fn is_image(&self) -> bool {
        self.object.is_image()
    }

    #[inline]
    pub(crate) fn is_raw(&self) -> bool {
        self.object.is_raw()
    }

    #[inline]
    pub(crate) fn is_sub_buffer(&self) -> bool {
        self.object.is_sub_buffer()
    }

    #[inline]
    pub(crate) fn get_image_layout(&self, rules: &LayoutRules) -> Option<ImageLayout> {
        let row_padding = match self.origin {
            Origin::Arena => None,
            Origin::Import { row_padding, .. } => Some(row_padding.into()),
        };
        rules
            .images
            .compute_layout(self.object, self.get_buffer_range().bytes, row_padding)
    }

    #[inline]
    pub(crate) fn is_import(&self) -> bool {
        self.origin != Origin::Arena
    }

    #[inline]
    pub(crate) fn is_zero_copy(&self, rules: &LayoutRules) -> bool {
        !self.is_unpinned.load(Relaxed)
            && match self.origin {
                Origin::Arena => {
                    rules.is_zero_copy
                        && (rules.images.supports_image_from_buffer || !self.is_image())
                }
                Origin::Import { is_zero_copy, .. } => is_zero_copy,
            }
    }

    /// Returns the access target for the whole buffer.
    #[inline]
    pub(crate) fn get_target(&self, context: &DeviceContext) -> AccessTarget {
        AccessTarget {
            range: self.get_buffer_range(),
            slice: None,
            image: self.get_image_layout(&context.rules),
            is_host_memory: context.rules.is_host_memory || self.is_import(),
            is_zero_copy: context.rules.is_zero_copy,
        }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> MutexGuard<'_, AllocationState> {
        self.state.lock()
    }

    #[inline]
    pub(crate) fn inherits_more_than(&self, inheritance: Inheritance) -> bool {
        self.inheritance.load(Relaxed) > inheritance as u8
    }

    #[inline]
    pub(crate) fn set_inheritance(&self, inheritance: Inheritance) {
        self.inheritance.store(inheritance as u8, Relaxed);
    }
}

impl AllocationState {
    /// Returns the whole buffer's handle and its mappings. Fails if the buffer is detached.
    #[inline(always)]
    pub(crate) fn get_handle_and_mapping(&mut self) -> Result<(&MemObject, &mut MappingState)> {
        match &self.handles {
            Some(handles) => Ok((&handles.whole, &mut self.mapping)),
            None => Err(MISSING_HANDLE_ERROR),
        }
    }

    #[inline]
    pub(crate) fn has_required_handles(&self, accessor: Accessor) -> bool {
        self.handles.is_some() || accessor == Accessor::Host && self.flags.is_uncovered
    }

    pub(crate) fn attach(&mut self, handle: MemObject) {
        self.handles = Some(SubBufferSet::new(handle));
        self.flags.is_uncovered = false;
    }

    /// Takes the handles, which must be unmapped, and stops tracking their commands.
    pub(crate) fn detach(&mut self) -> Option<SubBufferSet> {
        self.mapping.reset();
        self.mapping.hazards.clear_except_failure();
        self.flags.was_detached |= self.handles.is_some();
        self.flags.has_written_slices = false;
        self.handles.take()
    }

    /// Prepares `allocation` for reuse. It must be unmapped, and its range must be free.
    #[inline(always)]
    pub(crate) fn reset(&mut self, allocation: &Allocation) {
        self.mapping.reset();
        self.mapping.hazards.clear();
        self.flags = AllocationFlags::default();
        allocation.is_used.store(false, Relaxed);
    }

    /// Whether a command other than the library's maps and unmaps may still use the buffer.
    pub(crate) fn is_busy(&self) -> bool {
        let hazards = &self.mapping.hazards;
        let is_in_flight =
            |fence: &Arc<super::Fence>| !fence.is_retired() && !fence.timeline.is_map_queue;
        self.bound_command_count > 0 || hazards.is_lent() || hazards.iter_fences().any(is_in_flight)
    }

    /// Maps the buffer to make the device's writes visible to the host, and then unmaps it.
    pub(crate) fn fetch_and_unmap(
        &mut self,
        allocation: &Allocation,
        context: &DeviceContext,
    ) -> Result<()> {
        let (handle, mapping) = self.get_handle_and_mapping()?;
        mapping.map_unless_mapped(
            handle,
            &allocation.get_target(context),
            MapMode::Read,
            context,
        )?;
        self.unmap(context)
    }

    /// Unmaps every mapping. No live host borrow may depend on one.
    pub(crate) fn unmap(&mut self, context: &DeviceContext) -> Result<()> {
        match &self.handles {
            Some(handles) => self.mapping.unmap_all(&handles.whole, None, context),
            None => Ok(()),
        }
    }
}
