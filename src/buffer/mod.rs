//! Typed buffers, and the ordering of host and device access to them.

mod access;
mod create;
mod external_use;
mod file;
mod image;
mod import;
mod lent;
mod raw;
mod red_zones;
mod slice;
mod transfer;
mod vec;
mod view;

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};

use bytemuck::Pod;
use opencl3::command_queue::CommandQueue;

use crate::arena::OwnedAllocation;
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;
use crate::opencl::MapMode;
use crate::sync::AccessKind;

pub(crate) use access::BoundArg;
pub(crate) use create::compute_size_bytes;
pub use file::ReadOnly;
pub use image::Image;
pub use lent::Lent;
pub use raw::RawBuffer;
pub use slice::{Slice, SliceMut};
pub(crate) use transfer::Transfers;
pub use vec::ArenaVec;
pub(crate) use view::BufferView;

/// The host fills an idle buffer up to this size itself, so that no access waits for the main
/// queue.
const MAX_HOST_FILL_BYTES: usize = 256 << 10;

/// An array of `T` in an [`Arena`](crate::Arena), which both the host and kernels can access.
///
/// Borrows prevent conflicting access. A slice from [`read`](Self::read) or [`write`](Self::write)
/// must go out of use before a launch that conflicts with it can borrow the buffer, and the next
/// host access waits for that launch. [Pipelines](crate::manual::pipelines) lists what waits for
/// what.
///
/// Dropping a buffer does not wait, unless it is the arena's last owner. Whatever uses its memory
/// next is ordered after the commands that are still in flight.
///
/// `T` may have an alignment of at most 128 bytes.
///
/// # Examples
/// ```
/// let arena = clarena::Arena::growing()?;
/// let mut samples = arena.zeroed::<f32>(1024)?;
/// samples.write()?[0] = 1.5;
///
/// let mut copy = arena.alloc::<f32>(samples.len())?;
/// copy.copy_from(&samples)?; // enqueues the copy
/// assert_eq!(copy.read()?[..2], [1.5, 0.0]); // waits for it
/// # Ok::<(), clarena::Error>(())
/// ```
pub struct Buffer<T: Pod = u8> {
    /// `None` if the buffer has no bytes.
    allocation: Option<OwnedAllocation>,
    len: usize,
    /// The alignment that each mapped address must have, where the driver chooses the address.
    required_alignment: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    #[inline]
    fn new(allocation: Option<OwnedAllocation>, len: usize) -> Self {
        const {
            assert!(
                align_of::<T>() <= 128,
                "the element type's alignment must be at most 128 bytes"
            )
        };
        Self {
            allocation,
            len,
            required_alignment: 1,
            element: PhantomData,
        }
    }

    /// Returns the number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the host address of the first element, for logs and debuggers, or 0 if the buffer
    /// has no bytes. On the [driver backing](crate::Backing::Driver) the value only identifies a
    /// range of the arena.
    ///
    /// This prevents a new buffer from moving to idle memory, so its first write may wait for an
    /// earlier buffer's kernels.
    pub fn address(&self) -> usize {
        if let Some(allocation) = &self.allocation {
            allocation.fix_address();
        }
        self.get_current_address()
    }

    /// Unlike [`address`](Self::address), this still lets the first write relocate the buffer.
    pub(super) fn get_current_address(&self) -> usize {
        (self.allocation.as_ref()).map_or(0, |allocation| allocation.get_buffer_range().address)
    }

    /// Returns whether the device accesses the buffer's host memory without a copy. Only for an
    /// import can this differ from [`Arena::is_zero_copy`](crate::Arena::is_zero_copy).
    pub fn is_zero_copy(&self) -> bool {
        self.allocation
            .as_ref()
            .is_none_or(|allocation| allocation.is_zero_copy())
    }

    /// Sets the name that identifies the buffer in [reports](crate::Arena::report) and errors.
    #[must_use]
    pub fn label(mut self, label: impl Into<Cow<'static, str>>) -> Self {
        if let Some(allocation) = &mut self.allocation {
            allocation.set_label(label.into());
        }
        self
    }

    /// Waits for the commands that write the buffer, and returns its elements.
    ///
    /// Other threads, and kernels on any queue, may read the buffer at the same time.
    ///
    /// # Errors
    /// - [`Error::DeviceFailed`] if a command on the buffer, or one that it depends on, has failed.
    /// - [`Error::Overrun`] if [guards](crate::Builder::guards) find that a loan wrote out of
    ///   bounds.
    /// - [`Error::MappedElsewhere`], [`Error::UnalignedMapping`] or [`Error::Misaligned`] if the
    ///   driver maps the buffer at an unusable address.
    /// - [`Error::Timeout`] if the arena is replacing a buffer's [segment](crate::manual::concepts),
    ///   and that exceeds the [wait limit](crate::Builder::wait_limit).
    /// - [`Error::Driver`] if an OpenCL call fails.
    /// - [`Error::ForkedChild`] in a forked child.
    #[inline]
    #[doc(alias("map", "clEnqueueMapBuffer", "clEnqueueReadBuffer"))]
    pub fn read(&self) -> Result<&[T]> {
        let elements = self.map_all(MapMode::Read)?;
        // SAFETY: the elements are mapped, initialised and aligned, and nothing writes them while
        // `self` is borrowed.
        Ok(unsafe { &*elements })
    }

    /// Waits for all commands on the buffer, and returns its elements for writing.
    ///
    /// The buffer stays mapped until the device next needs it, so a repeated call is cheap.
    ///
    /// # Errors
    /// The errors of [`read`](Self::read), such as [`Error::DeviceFailed`].
    #[inline]
    #[doc(alias("map", "map_mut", "clEnqueueMapBuffer", "clEnqueueWriteBuffer"))]
    pub fn write(&mut self) -> Result<&mut [T]> {
        self.move_to_idle_range();
        let elements = self.map_all(MapMode::ReadWrite)?;
        // SAFETY: the elements are mapped, initialised and aligned, and their commands are
        // complete. No other buffer overlaps them, and a device access needs a new borrow of
        // `self`.
        Ok(unsafe { &mut *elements })
    }

    /// Waits for the commands that write the elements in `range`, and returns those elements.
    ///
    /// `range` may start at any index. For the wait, its start is rounded down to a multiple of
    /// [`Arena::alignment`](crate::Arena::alignment) bytes.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] if `range` is out of bounds, and the errors of [`read`](Self::read).
    pub fn read_range(&self, range: impl RangeBounds<usize>) -> Result<&[T]> {
        // Where it costs no more, one map of the whole buffer is reused for every range.
        if self.is_zero_copy() && self.is_ready()? {
            return Ok(&self.read()?[view::resolve_indices(range, self.len)?]);
        }
        let elements = self
            .get_view()
            .map_range_to_host(self.len, range, MapMode::Read)?;
        // SAFETY: the elements are mapped, initialised and aligned, and nothing writes them while
        // `self` is borrowed.
        Ok(unsafe { &*elements })
    }

    /// Waits for all commands on the elements in `range`, and returns those elements for writing.
    /// The range is treated as in [`read_range`](Self::read_range).
    ///
    /// # Errors
    /// [`Error::OutOfRange`] if `range` is out of bounds, and the errors of [`read`](Self::read).
    pub fn write_range(&mut self, range: impl RangeBounds<usize>) -> Result<&mut [T]> {
        self.move_to_idle_range();
        if self.is_host_mapped() || self.is_zero_copy() && self.is_ready()? {
            let range = view::resolve_indices(range, self.len)?;
            return Ok(&mut self.write()?[range]);
        }
        self.prepare_written_slices()?;
        let elements = self
            .get_view()
            .map_range_to_host(self.len, range, MapMode::ReadWrite)?;
        // SAFETY: the elements are mapped, initialised and aligned, and their commands are
        // complete. `self` stays borrowed exclusively.
        Ok(unsafe { &mut *elements })
    }

    /// Returns whether every command on the buffer is complete, without waiting.
    ///
    /// # Errors
    /// - [`Error::DeviceFailed`] if one of the commands has failed.
    /// - [`Error::Driver`] if an OpenCL call fails.
    /// - [`Error::ForkedChild`] in a forked child.
    #[doc(alias = "poll")]
    pub fn is_ready(&self) -> Result<bool> {
        self.allocation
            .as_ref()
            .map_or(Ok(true), OwnedAllocation::is_ready)
    }

    /// Lends the buffer's `cl_mem` to `queue`, for commands that you enqueue there yourself.
    ///
    /// Those commands run after all earlier work on the buffer. The buffer's next use waits for
    /// everything that is in `queue` when the [`Lent`] drops, because OpenCL does not report which
    /// commands use a buffer. Pass their events to [`Lent::record_event`], so that the buffer
    /// reports a command that fails.
    ///
    /// Enqueue commands on the buffer only in `queue`, and only while the [`Lent`] is alive. That
    /// includes a kernel whose argument is still set. This rule is part of the safety contract of
    /// those `unsafe` calls. See [Moving from opencl3](crate::manual::opencl3).
    ///
    /// # Errors
    /// - [`Error::EmptyBuffer`] if the buffer has no bytes.
    /// - [`Error::ForeignContext`] if `queue` belongs to another context.
    /// - [`Error::DeviceFailed`] if an earlier command on the buffer has failed.
    /// - [`Error::DriverBug`] if the driver cannot use a sub-buffer at this offset.
    /// - [`Error::Timeout`] if the arena is replacing a buffer's [segment](crate::manual::concepts),
    ///   and that exceeds the [wait limit](crate::Builder::wait_limit).
    /// - [`Error::Driver`] if an OpenCL call fails.
    /// - [`Error::ForkedChild`] in a forked child.
    #[doc(alias("cl_mem", "as_raw", "interop"))]
    pub fn lend(&mut self, queue: &CommandQueue) -> Result<Lent<'_, T>> {
        self.get_view()
            .lend(queue, AccessKind::Write)
            .map(Lent::new)
    }

    /// Like [`lend`](Self::lend), but for commands that only read the buffer. Several threads and
    /// queues can hold such loans at once, and the host can read at the same time. Set a kernel's
    /// argument again for each such loan, since its `cl_mem` can differ from an earlier loan's.
    ///
    /// # Errors
    /// The errors of [`lend`](Self::lend), such as [`Error::EmptyBuffer`] and
    /// [`Error::ForeignContext`].
    pub fn lend_read_only(&self, queue: &CommandQueue) -> Result<Lent<'_, T>> {
        self.get_view().lend(queue, AccessKind::Read).map(Lent::new)
    }

    /// Enqueues a copy of `source` into this buffer on the arena's queue, ordered after the earlier
    /// work on both. This does not wait. `source` is a `&Buffer`, a `&ReadOnly` or a [`Slice`].
    ///
    /// # Errors
    /// - [`Error::CopyLength`] if the lengths differ.
    /// - [`Error::ForeignContext`] if `source` belongs to another context.
    /// - [`Error::DeviceFailed`] if an earlier command on either buffer has failed.
    /// - [`Error::Overrun`] if [guards](crate::Builder::guards) find that a loan wrote out of
    ///   bounds.
    /// - [`Error::DriverBug`] if the driver cannot use a sub-buffer at this offset.
    /// - [`Error::Timeout`] if the arena is replacing a buffer's [segment](crate::manual::concepts),
    ///   and that exceeds the [wait limit](crate::Builder::wait_limit).
    /// - [`Error::Driver`] if an OpenCL call fails.
    /// - [`Error::ForkedChild`] in a forked child.
    #[doc(alias = "clEnqueueCopyBuffer")]
    pub fn copy_from<'a>(&mut self, source: impl Into<Slice<'a, T>>) -> Result<()> {
        Slice::from(&*self).overwrite_with(&source.into())
    }

    /// Sets every element to `value`, ordered after all earlier work on the buffer.
    ///
    /// The host fills an idle buffer of up to 256 KiB itself. Any other fill is enqueued on the
    /// arena's queue and does not wait, if the bytes of `value` repeat a pattern that OpenCL
    /// accepts. A pattern's size is a power of two of at most 128 bytes, or at most 4 on PoCL's
    /// CUDA device. For another `value`, such as `[1f32, 2., 3.]`, the host waits for the earlier
    /// work and fills the buffer.
    ///
    /// # Errors
    /// The errors of [`write`](Self::write), such as [`Error::DeviceFailed`].
    #[doc(alias("clEnqueueFillBuffer", "memset"))]
    pub fn fill(&mut self, value: T) -> Result<()> {
        self.fill_range(0..self.len, value)
    }

    /// Borrows the elements in `range` as a [`Slice`], which kernels can read.
    ///
    /// # Errors
    /// - [`Error::OutOfRange`] if `range` is out of bounds.
    /// - [`Error::Misaligned`] if `range` is not empty and does not start at a multiple of
    ///   [`Arena::alignment`](crate::Arena::alignment) bytes.
    #[doc(alias("clCreateSubBuffer", "create_sub_buffer"))]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice<'_, T>> {
        Slice::new(self.get_view(), self.len).slice(range)
    }

    /// Borrows the elements in `range` as a [`SliceMut`], which kernels can write.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] or [`Error::Misaligned`] as for [`slice`](Self::slice). Releasing
    /// earlier slices can also return the errors of [`write`](Self::write).
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SliceMut<'_, T>> {
        self.prepare_written_slices()?;
        self.slice(range).map(SliceMut::new)
    }

    /// Borrows the elements `..mid` and `mid..` as two slices that kernels can write independently.
    ///
    /// # Errors
    /// The errors of [`slice_mut`](Self::slice_mut) for either range: [`Error::OutOfRange`] if
    /// `mid` exceeds the length, and [`Error::Misaligned`] if it is not aligned.
    pub fn split_at_mut(&mut self, mid: usize) -> Result<(SliceMut<'_, T>, SliceMut<'_, T>)> {
        self.prepare_written_slices()?;
        Slice::new(self.get_view(), self.len).split_for_writing(mid)
    }

    #[inline]
    fn map_all(&self, mode: MapMode) -> Result<*mut [T]> {
        let elements = self.get_view().map_to_host(self.len, mode)?;
        if self.required_alignment > 1 && self.allocation.is_some() {
            view::check_mapping_alignment(elements.addr(), self.required_alignment)?;
        }
        Ok(elements)
    }

    fn fill_range(&mut self, range: Range<usize>, value: T) -> Result<()> {
        let bytes = range.start * size_of::<T>()..range.end * size_of::<T>();
        let is_host_fill = bytes.len() <= MAX_HOST_FILL_BYTES && self.is_ready()?;
        if is_host_fill
            || !self
                .get_view()
                .try_fill(bytemuck::bytes_of(&value), bytes)?
        {
            self.write_range(range)?.fill(value);
        }
        Ok(())
    }

    #[inline]
    fn move_to_idle_range(&mut self) {
        self.allocation
            .iter_mut()
            .for_each(OwnedAllocation::move_to_idle_range);
    }

    fn is_host_mapped(&self) -> bool {
        self.allocation
            .as_ref()
            .is_none_or(OwnedAllocation::is_host_mapped)
    }

    fn prepare_written_slices(&mut self) -> Result<()> {
        (self.allocation.as_mut()).map_or(Ok(()), OwnedAllocation::prepare_written_slices)
    }

    pub(crate) fn unmap_on_main_queue(&mut self) -> Result<()> {
        self.allocation
            .as_mut()
            .map_or(Ok(()), OwnedAllocation::unmap_on_main_queue)
    }

    pub(crate) fn prefetch_mapping(&mut self, mode: MapMode) -> Result<()> {
        (self.allocation.as_mut()).map_or(Ok(()), |allocation| allocation.prefetch_mapping(mode))
    }

    pub(crate) fn get_view(&self) -> BufferView<'_> {
        BufferView::from_allocation(self.allocation.as_ref())
    }
}

impl<T: Pod> Drop for Buffer<T> {
    #[inline]
    fn drop(&mut self) {
        OwnedAllocation::deallocate(&mut self.allocation);
    }
}

impl<T: Pod> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (element, len) = (std::any::type_name::<T>(), self.len);
        let address = self.get_current_address();
        write!(f, "Buffer([{element}; {len}] at {address:#x})")
    }
}
