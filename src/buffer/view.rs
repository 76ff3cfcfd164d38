//! An untyped, borrowed byte range of a buffer, through which the host and commands access it.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use opencl_sys::{cl_event, cl_mem};
use opencl3::command_queue::CommandQueue;
use smallvec::SmallVec;

use super::BoundArg;
use crate::arena::OwnedAllocation;
use crate::device::{DriverWorkarounds, plan_fills};
use crate::error::{Error, Result};
use crate::host::HostRange;
use crate::opencl::{Event, MISSING_HANDLE_ERROR, MapMode, Queue};
use crate::sync::{AccessKind, DeviceContext, Fence, FenceList, Timeline};

#[derive(Clone, Copy)]
pub(crate) struct BufferView<'a> {
    /// `None` if the view is empty.
    allocation: Option<&'a OwnedAllocation>,
    offset: usize,
    bytes: usize,
    is_read_only: bool,
}

/// Converts the bounds of `range` to offsets, and checks that it lies within `0..len`.
pub(super) fn resolve_range(range: (Bound<u64>, Bound<u64>), len: u64) -> Result<Range<u64>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    (start <= end && end <= len).ok_or(Error::OutOfRange { start, end, len })?;
    Ok(start..end)
}

pub(super) fn resolve_indices(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let [start, end] =
        [range.start_bound(), range.end_bound()].map(|bound| bound.map(|&index| index as u64));
    resolve_range((start, end), len as u64).map(|range| range.start as usize..range.end as usize)
}

pub(super) fn check_alignment(offset: u64, alignment: usize) -> Result<()> {
    if !offset.is_multiple_of(alignment as u64) {
        return Err(Error::Misaligned { offset, alignment });
    }
    Ok(())
}

pub(super) fn check_whole_elements<T>(bytes: u64) -> Result<()> {
    let element_bytes = size_of::<T>() as u64;
    bytes.is_multiple_of(element_bytes).ok_or(Error::Uneven {
        what: "invalid range length",
        len: bytes,
        unit: element_bytes,
    })
}

pub(super) fn check_mapping_alignment(address: usize, alignment: usize) -> Result<()> {
    address
        .is_multiple_of(alignment)
        .ok_or(Error::UnalignedMapping {
            alignment,
            mapped_alignment: address.isolate_lowest_one(),
        })
}

impl<'a> BufferView<'a> {
    #[inline]
    pub(super) fn from_allocation(allocation: Option<&'a OwnedAllocation>) -> Self {
        let bytes = allocation.map_or(0, |allocation| allocation.get_buffer_range().bytes);
        Self {
            allocation,
            offset: 0,
            bytes,
            is_read_only: false,
        }
    }

    pub(crate) fn get_size_bytes(self) -> usize {
        self.bytes
    }

    #[inline]
    pub(crate) fn is_import(self) -> bool {
        self.allocation
            .is_some_and(|allocation| allocation.get_shared().is_import())
    }

    #[inline]
    pub(crate) fn is_read_only(self) -> bool {
        self.is_read_only && self.allocation.is_some()
    }

    /// Whether the host or a loan may be reading the buffer.
    pub(crate) fn may_have_readers(self) -> bool {
        self.allocation
            .is_some_and(OwnedAllocation::may_have_readers)
    }

    /// Whether the host can access the bytes only while they are mapped.
    pub(crate) fn is_driver_memory(self) -> bool {
        self.allocation
            .is_some_and(|allocation| !allocation.is_host_memory())
    }

    /// Returns the view's address if a kernel may access it in place and it lacks the device's
    /// buffer alignment. Only an import can lack it.
    #[inline]
    pub(crate) fn find_unaligned_address(self) -> Option<usize> {
        let allocation = self
            .allocation
            .filter(|allocation| allocation.get_shared().is_import())?;
        let (context, address) = (
            allocation.get_device_context(),
            self.get_host_range(allocation).address,
        );
        (context.rules.is_zero_copy && !address.is_multiple_of(context.rules.alignment))
            .then_some(address)
    }

    pub(super) fn into_read_only(self) -> Self {
        let is_read_only = true;
        Self {
            is_read_only,
            ..self
        }
    }

    /// Returns a view of `bytes`, which must lie within this view.
    pub(super) fn create_subview(self, bytes: Range<usize>) -> Result<Self> {
        let allocation = self.allocation.filter(|_| !bytes.is_empty());
        let offset = self.offset + bytes.start;
        if let Some(allocation) = allocation {
            check_alignment(
                offset as u64,
                allocation.get_device_context().rules.alignment,
            )?;
        }
        Ok(Self {
            allocation,
            offset,
            bytes: bytes.len(),
            ..self
        })
    }

    /// Prepares the view for a command on `timeline`, and appends to its `dependencies`. `kinds`
    /// are the access that the caller's Rust borrow allows, and the command's access.
    #[inline(always)]
    pub(crate) fn bind_arg(
        self,
        context: &DeviceContext,
        timeline: &Arc<Timeline>,
        kinds: [AccessKind; 2],
        dependencies: &mut FenceList,
    ) -> Result<Option<BoundArg<'a>>> {
        let Some(allocation) = self.allocation else {
            return Ok(None);
        };
        let own_context = allocation.get_device_context();
        if !ptr::eq(own_context, context) && own_context.handle.get() != context.handle.get() {
            return Err(Error::ForeignContext { object: "buffer" });
        }
        if allocation.has_red_zones() {
            allocation.check_red_zones_after_loans()?;
        }
        allocation
            .acquire_device_access(
                self.get_host_range(allocation),
                kinds,
                timeline,
                dependencies,
            )
            .map(Some)
    }

    /// The bytes must be borrowed exclusively.
    pub(super) fn limit_mappings(self) -> Result<()> {
        self.allocation.map_or(Ok(()), |allocation| {
            allocation.limit_mappings(self.get_host_range(allocation))
        })
    }

    pub(super) fn lend(self, queue: &CommandQueue, kind: AccessKind) -> Result<cl_mem> {
        let allocation = self.allocation.ok_or(Error::EmptyBuffer)?;
        let allocator = allocation.arena.get_allocator()?;
        let timeline = allocator.context.get_timeline(queue)?;
        allocator.wait_for_drain();
        let result =
            allocation.begin_external_use(self.get_host_range(allocation), kind, &timeline);
        allocator.context.record_submission(&timeline);
        result.map_err(|error| allocator.context.annotate_error(error))
    }

    /// Waits for the conflicting commands, and returns a host pointer to `len` elements. It is
    /// valid while they are borrowed for `mode`.
    #[inline]
    pub(super) fn map_to_host<T>(self, len: usize, mode: MapMode) -> Result<*mut [T]> {
        let mut start = NonNull::<T>::dangling().as_ptr();
        if let Some(allocation) = self.allocation {
            let address = allocation
                .acquire_host_access(self.get_host_range(allocation), mode)?
                .address;
            check_alignment(address as u64, align_of::<T>())?;
            start = address as *mut T;
        }
        Ok(ptr::slice_from_raw_parts_mut(start, len))
    }

    /// Like [`Self::map_to_host`], but for a `range` of the elements. The whole buffer must be
    /// borrowed.
    pub(super) fn map_range_to_host<T>(
        self,
        len: usize,
        range: impl RangeBounds<usize>,
        mode: MapMode,
    ) -> Result<*mut [T]> {
        let range = resolve_indices(range, len)?;
        let (start, end) = (range.start * size_of::<T>(), range.end * size_of::<T>());
        let Some(allocation) = self.allocation.filter(|_| start < end) else {
            return Self::from_allocation(None).map_to_host(range.len(), mode);
        };
        let padding_bytes = start % allocation.get_device_context().rules.alignment;
        let first = self
            .create_subview(start - padding_bytes..end)?
            .map_to_host::<T>(0, mode)?;
        let first = first.cast::<T>().wrapping_byte_add(padding_bytes);
        Ok(ptr::slice_from_raw_parts_mut(first, range.len()))
    }

    /// Enqueues a fill of the range `bytes` of a whole, exclusively borrowed buffer. Returns
    /// `false` if `element` repeats no pattern that the driver accepts.
    pub(super) fn try_fill(self, element: &[u8], bytes: Range<usize>) -> Result<bool> {
        let get_workarounds =
            |allocation: &OwnedAllocation| allocation.get_device_context().rules.workarounds;
        let Some(fills) = plan_fills(
            element,
            bytes,
            self.allocation.map_or_default(get_workarounds),
        ) else {
            return Ok(false);
        };
        for (pattern, bytes) in fills {
            // SAFETY: `mem` is bound and contains `bytes`. Earlier commands are in `wait_list`, and
            // later accesses wait for the fill.
            self.enqueue_command(AccessKind::Write, |queue, mem, wait_list| unsafe {
                queue.enqueue_fill(mem, &pattern, bytes, wait_list)
            })?;
        }
        Ok(true)
    }

    /// Enqueues a copy of `source` into this view, which must have the same size and be borrowed
    /// exclusively.
    pub(super) fn copy_from(self, source: BufferView) -> Result<()> {
        let accesses = [(self, AccessKind::Write), (source, AccessKind::Read)];
        // SAFETY: `source` and `target` are bound, and each has `self.bytes` bytes.
        enqueue_command_on_views(accesses, |queue, [target, source], wait_list| unsafe {
            queue.enqueue_copy([source, target], self.bytes, wait_list)
        })
        .map(drop)
    }

    /// Calls `enqueue` to add a command with this `kind` of access to the main queue. Returns
    /// `None` if the view is empty.
    pub(super) fn enqueue_command(
        self,
        kind: AccessKind,
        enqueue: impl FnOnce(&Queue, cl_mem, &[cl_event]) -> Result<Event>,
    ) -> Result<Option<Arc<Fence>>> {
        enqueue_command_on_views([(self, kind)], |queue, [mem], wait_list| {
            enqueue(queue, mem, wait_list)
        })
    }

    #[inline]
    fn get_host_range(self, allocation: &OwnedAllocation) -> HostRange {
        HostRange {
            address: allocation.get_buffer_range().address + self.offset,
            bytes: self.bytes,
        }
    }
}

/// Calls `enqueue` to add a command with these `accesses` to the main queue of the first view's
/// arena. Returns `None` if that view is empty.
fn enqueue_command_on_views<const N: usize>(
    accesses: [(BufferView, AccessKind); N],
    enqueue: impl FnOnce(&Queue, [cl_mem; N], &[cl_event]) -> Result<Event>,
) -> Result<Option<Arc<Fence>>> {
    let Some(allocation) = accesses[0].0.allocation else {
        return Ok(None);
    };
    let allocator = allocation.arena.get_allocator()?;
    let (context, timeline) = (&allocator.context, &allocator.context.main_queue);
    allocator.wait_for_drain();
    let mut dependencies = FenceList::new();
    let bound: Result<SmallVec<_, N>> = (accesses.iter())
        .map(|&(view, kind)| {
            view.bind_arg(context, timeline, [kind; 2], &mut dependencies)?
                .ok_or(MISSING_HANDLE_ERROR)
        })
        .collect();
    let result = bound.and_then(|mut args| {
        let needs_own_batch = timeline.needs_workaround(DriverWorkarounds::REORDERS_TRANSFERS);
        if needs_own_batch {
            timeline.end_batch()?;
        }
        let handles = std::array::from_fn(|index| args[index].mem);
        let fence = timeline.enqueue(dependencies.into(), |queue, wait_list| {
            enqueue(queue, handles, wait_list)
        })?;
        for arg in &mut args {
            arg.record_command(&fence);
        }
        // The command is already enqueued, so after an error a wait provides the order instead.
        if needs_own_batch && timeline.end_batch().is_err() {
            fence.wait()?;
        }
        Ok(Some(fence))
    });
    context.record_submission(timeline);
    result.map_err(|error| context.annotate_error(error))
}

impl fmt::Debug for BufferView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.bytes)
    }
}
