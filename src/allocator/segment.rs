//! A segment: a driver buffer over whole pages, from which sub-buffers are made.

use std::any::Any;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};

use opencl_sys::*;

use super::OwnerQueue;
use crate::device::{DriverWorkarounds, get_max_pattern_bytes, is_byte_shared};
use crate::error::{Error, Result};
use crate::host::{HostRange, PageAllocator};
use crate::opencl::{
    DestructionSignal, DestructionTracker, ImageLayout, MapMode, MappedPointer, MemObject,
    PixelStorage,
};
use crate::sync::{Allocation, Command, DeviceContext, Fence, Origin};
use crate::wait::lock;

/// Keeps imported memory allocated.
pub(crate) type ImportOwner = Box<dyn Any + Send + Sync>;

/// The memory that stays alive until the segment's destruction, even after the arena's last drop.
#[derive(Default)]
pub(super) struct SegmentMemory {
    _pages: Option<Arc<PageAllocator>>,
    /// The queue receives the owner when that drops, and so must outlive it.
    owner: OnceLock<(Arc<ImportOwner>, Arc<OwnerQueue>)>,
}

impl SegmentMemory {
    pub(super) fn set_owner(&self, owner: ImportOwner, queue: &Arc<OwnerQueue>) {
        self.owner
            .get_or_init(|| (Arc::new(owner), Arc::clone(queue)));
    }

    pub(super) fn leak_owner(&self) {
        std::mem::forget(self.owner.get().map(|(owner, _)| Arc::clone(owner)));
    }
}

pub(super) type SegmentTracker = DestructionTracker<SegmentMemory>;

#[derive(Clone, Copy)]
pub(super) enum SegmentKind {
    Pooled,
    /// Covers one allocation or slab.
    Dedicated,
    /// Covers exactly these bytes of one buffer.
    Exact(HostRange),
    /// Holds an image on these pages of its allocation.
    Image(ImageLayout, HostRange),
}

/// Memory that segments hold outside the arena's pages.
#[derive(Clone, Copy, Default)]
pub(super) struct ExternalMemory {
    pub(super) imported_bytes: usize,
    /// The driver's own copies of their contents.
    pub(super) copied_bytes: usize,
    /// The number of segments that are not known to be zero-copy, although the device is.
    pub(super) unpinned_count: usize,
}

pub(super) struct Segment {
    pub(super) range: HostRange,
    pub(super) handle: MemObject,
    /// The host address at which `handle` starts.
    address: usize,
    /// Whether `handle` is also the handle of the segment's only allocation.
    is_top_level: bool,
    pub(super) external: ExternalMemory,
    pub(super) pooled: Option<Box<Mutex<PooledState>>>,
}

/// The state that is needed to destroy a segment that has live allocations.
#[derive(Default)]
pub(super) struct PooledState {
    /// Sub-buffer sizes are rounded up to a multiple of this.
    size_multiple: usize,
    pub(super) sub_buffers: DestructionTracker,
    /// Sub-buffers that outlived their release, because other code has retained them.
    pub(super) retained: DestructionTracker,
}

pub(crate) fn get_import_flags(is_read_only: bool) -> cl_mem_flags {
    // Intel's GPU driver copies pages that it cannot pin only if the host cannot write.
    if is_read_only {
        CL_MEM_READ_ONLY | CL_MEM_HOST_READ_ONLY
    } else {
        CL_MEM_READ_WRITE
    }
}

impl Segment {
    /// # Safety
    /// `range` is allocated from `pages`, and is freed only after the segment's destruction.
    pub(super) unsafe fn create(
        context: &DeviceContext,
        pages: &Arc<PageAllocator>,
        range: HostRange,
        kind: SegmentKind,
    ) -> Result<(Self, SegmentTracker)> {
        let (raw_context, rules) = (context.handle.get(), &context.rules);
        let (image, covered) = match kind {
            SegmentKind::Image(_, covered)
                if rules.is_zero_copy && rules.images.supports_image_from_buffer =>
            {
                (None, covered)
            }
            SegmentKind::Image(image, covered) => (Some(image), covered),
            SegmentKind::Exact(covered) => (None, covered),
            _ => (None, range),
        };
        pages.split_huge_pages(covered.round_to_pages());
        // SAFETY: the context is valid, and `range` outlives the segment. With guards `range` is
        // readable on every backing. No other thread has the segment during the fill.
        let handle = unsafe {
            match (image, rules.is_host_memory) {
                (Some(image), true) => {
                    image.create(raw_context, PixelStorage::Host(covered.address))
                }
                (Some(image), false) => image.create(raw_context, PixelStorage::Driver),
                (None, true) => {
                    MemObject::wrap_host_memory(raw_context, covered, CL_MEM_READ_WRITE)
                }
                _ if rules.has_guards() => MemObject::allocate_driver_memory(
                    raw_context,
                    covered.bytes,
                    covered.address as _,
                ),
                _ => {
                    // Drivers defer the allocation, and its failure, until the first use.
                    let handle = MemObject::allocate_driver_memory(
                        raw_context,
                        covered.bytes,
                        std::ptr::null(),
                    )?;
                    let queue = context.create_queue(0)?;
                    let pattern = &[0; 128][..get_max_pattern_bytes(rules.workarounds)];
                    queue
                        .enqueue_fill(handle.as_raw(), pattern, 0..covered.bytes, &[])?
                        .wait()
                        .map(|()| handle)
                }
            }
        }?;
        let keeps_ends = rules
            .workarounds
            .contains(DriverWorkarounds::KEEPS_UNALIGNED_ENDS);
        let pooled = matches!(kind, SegmentKind::Pooled).then(|| PooledState {
            size_multiple: if keeps_ends { rules.alignment } else { 1 },
            ..PooledState::default()
        });
        let is_copied = rules.is_host_memory && (image.is_some() || !rules.is_zero_copy);
        let segment = Self {
            range,
            handle,
            external: ExternalMemory {
                imported_bytes: 0,
                copied_bytes: usize::from(is_copied) * covered.bytes,
                unpinned_count: 0,
            },
            address: covered.address,
            is_top_level: image.is_some() || matches!(kind, SegmentKind::Exact(_)),
            pooled: pooled.map(|state| Box::new(state.into())),
        };
        segment.attach_tracker(Some(Arc::clone(pages)), rules.workarounds)
    }

    /// # Safety
    /// The range of `allocation` is initialised, overlaps no other segment, and outlives this one.
    pub(super) unsafe fn import(
        context: &DeviceContext,
        allocation: &Allocation,
    ) -> Result<(Self, SegmentTracker)> {
        let (rules, range, origin) = (
            &context.rules,
            allocation.get_allocated_range(),
            allocation.origin,
        );
        let is_read_only = matches!(origin, Origin::Import { is_read_only, .. } if is_read_only);
        let is_copied = matches!(origin, Origin::Import { is_zero_copy, .. } if !is_zero_copy);
        let image = allocation.get_image_layout(rules);
        let (raw_context, flags) = (context.handle.get(), get_import_flags(is_read_only));
        // SAFETY: the context is valid, and `range` is initialised and outlives the segment.
        let handle = unsafe {
            if let Some(image) = image.filter(|_| is_copied) {
                image.create(raw_context, PixelStorage::Host(range.address))
            } else if is_read_only
                && rules
                    .workarounds
                    .contains(DriverWorkarounds::FAULTS_AFTER_FAILED_PIN)
            {
                // The driver cannot pin read-only pages, and would copy them after the attempt.
                MemObject::create_copy(raw_context, range, flags)
            } else {
                MemObject::wrap_host_memory(raw_context, range, flags)
            }
        };
        let handle = handle.map_err(|error| Error::Import {
            bytes: range.bytes,
            reason: format!(
                "the driver rejected the memory at {:#x} ({error})",
                range.address
            ),
        })?;
        Self {
            range,
            handle,
            address: range.address,
            is_top_level: match image {
                Some(_) => is_copied,
                None => rules.needs_top_level_handle(allocation.get_buffer_range()),
            },
            pooled: None,
            external: ExternalMemory {
                imported_bytes: range.bytes,
                copied_bytes: usize::from(is_copied) * range.bytes,
                unpinned_count: 0,
            },
        }
        .attach_tracker(None, rules.workarounds)
    }

    /// Makes a device that is not zero-copy copy the whole segment. Otherwise NVIDIA's driver gives
    /// each sub-buffer its own memory, and overlapping sub-buffers miss each other's writes.
    pub(super) fn migrate(&self, context: &DeviceContext, keeps_contents: bool) -> Result<()> {
        if context.rules.is_zero_copy {
            return Ok(());
        }
        // NVIDIA's driver also crashes if other threads use the queue of a migration.
        context
            .create_queue(0)?
            .migrate_buffer(&self.handle, keeps_contents)
    }

    /// Checks whether this segment is zero-copy, on drivers that decide that for each segment.
    /// Without a `probe_address`, the segment counts as unpinned.
    ///
    /// # Safety
    /// `probe_address` is a writable byte of this new segment, which nothing accesses during the
    /// call.
    pub(super) unsafe fn probe_zero_copy(
        &mut self,
        context: &DeviceContext,
        probe_address: Option<usize>,
    ) -> Result<()> {
        let rules = &context.rules;
        if !rules.may_copy_segments() || !rules.is_host_memory || self.external.copied_bytes > 0 {
            return Ok(());
        }
        let Some(address) = probe_address else {
            self.external.unpinned_count = 1;
            return Ok(());
        };
        let (queue, offset) = (context.create_queue(0)?, address - self.address);
        // SAFETY: the byte is at `offset` in the segment, and nothing else accesses it.
        if !unsafe { is_byte_shared(&queue, &self.handle, offset, address as *mut u8) }? {
            (self.external.unpinned_count, self.external.copied_bytes) = (1, self.range.bytes);
            if rules.requires_zero_copy || self.pooled.is_some() {
                let device = context.get_device(&context.main_queue).name.clone();
                return Err(Error::NotZeroCopy { device });
            }
        }
        Ok(())
    }

    pub(super) fn is_unpinned(&self) -> bool {
        self.external.unpinned_count > 0
    }

    pub(super) fn create_sub_buffer(&self, range: HostRange) -> Result<MemObject> {
        let origin = range.address - self.address;
        let Some(pooled) = self.pooled.as_deref().map(lock) else {
            return self.handle.create_sub_buffer(origin, range.bytes);
        };
        let bytes = range.bytes.next_multiple_of(pooled.size_multiple);
        let tracker = pooled.sub_buffers.clone();
        drop(pooled);
        let sub_buffer = self.handle.create_sub_buffer(origin, bytes)?;
        tracker
            .add(&sub_buffer, DestructionSignal::Callback)
            .map(|()| sub_buffer)
    }

    /// Creates the `cl_mem` of `allocation`. A raw buffer lacks its own segment only on the driver
    /// backing.
    pub(super) fn create_handle(
        &self,
        context: &DeviceContext,
        allocation: &Allocation,
    ) -> Result<MemObject> {
        (allocation.is_unpinned).store(self.is_unpinned(), Ordering::Relaxed);
        if self.is_top_level {
            return self.handle.retain();
        }
        if allocation.is_raw() {
            // SAFETY: the context is valid, and the contents pointer is null.
            return unsafe {
                MemObject::allocate_driver_memory(
                    context.handle.get(),
                    allocation.get_buffer_range().bytes,
                    std::ptr::null(),
                )
            };
        }
        let Some(image) = allocation.get_image_layout(&context.rules) else {
            return self.create_sub_buffer(allocation.get_buffer_range());
        };
        // SAFETY: the context is valid, and no host memory is wrapped.
        let create = |pixels| unsafe { image.create(context.handle.get(), pixels) };
        match (
            &self.pooled,
            context.rules.images.supports_image_from_buffer,
        ) {
            (None, _) => create(PixelStorage::Buffer(&self.handle)),
            (_, true) => create(PixelStorage::Buffer(
                &self.create_sub_buffer(allocation.get_buffer_range())?,
            )),
            (_, false) => create(PixelStorage::Driver),
        }
    }

    /// Maps and unmaps all of a pooled segment, so that the host has what the device wrote. It uses
    /// a sub-buffer, which must outlive the fence: a command on the segment itself makes PoCL 7
    /// iterate over sub-buffers that it is still destroying.
    pub(super) fn read_back(&self, context: &DeviceContext) -> Result<(Arc<Fence>, MemObject)> {
        let timeline = &context.map_queue;
        let sub_buffer = self.create_sub_buffer(self.range)?;
        let range = self.range;
        let mut pointer = MappedPointer::from_host_address(0);
        timeline.enqueue(Command::default(), |queue, wait_list| {
            // SAFETY: `wait_list` is empty, so it contains no invalid event.
            let mapped = unsafe {
                queue.enqueue_map(&sub_buffer, range.bytes, None, MapMode::Read, wait_list)
            }?;
            pointer = mapped.1;
            Ok(mapped.0)
        })?;
        let unmap = || {
            // SAFETY: `wait_list` is empty, so it contains no invalid event.
            timeline.enqueue(Command::default(), |queue, wait_list| unsafe {
                queue.enqueue_unmap(&sub_buffer, pointer.address, wait_list)
            })
        };
        // A failed unmap is retried here, since no later call would retry it.
        let fence = unmap().or_else(|_| unmap())?;
        pointer
            .check_address(range.address)
            .map(|_| (fence, sub_buffer))
    }

    fn attach_tracker(
        self,
        pages: Option<Arc<PageAllocator>>,
        workarounds: DriverWorkarounds,
    ) -> Result<(Self, SegmentTracker)> {
        let tracker = SegmentTracker::new(SegmentMemory {
            _pages: pages,
            owner: OnceLock::new(),
        });
        tracker
            .add(&self.handle, workarounds.get_destruction_signal())
            .map(|()| (self, tracker))
    }
}
