//! Ranges of a buffer that the device accesses as sub-buffers.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};

use bytemuck::Pod;
use opencl3::command_queue::CommandQueue;

use super::view::{BufferView, resolve_indices};
use super::{Buffer, Lent, ReadOnly};
use crate::error::{Error, Result};
use crate::opencl::MapMode;
use crate::sync::AccessKind;

/// A borrowed range of a [`Buffer`] that kernels can read, as a `cl_mem` of exactly its size.
///
/// A slice must start a multiple of [`Arena::alignment`](crate::Arena::alignment) bytes into its
/// buffer. Accesses to slices that do not overlap do not depend on each other.
///
/// # Examples
/// ```
/// let arena = clarena::Arena::growing()?;
/// let row_len = arena.alignment();
/// let mut matrix = arena.zeroed::<u8>(4 * row_len)?;
/// matrix.write()?[row_len] = 9;
///
/// let second_row = matrix.slice(row_len..2 * row_len)?;
/// assert_eq!(second_row.read()?[0], 9);
/// assert!(matches!(matrix.slice(1..), Err(clarena::Error::Misaligned { .. })));
/// # Ok::<(), clarena::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias("sub_buffer", "view"))]
pub struct Slice<'a, T: Pod> {
    view: BufferView<'a>,
    len: usize,
    element: PhantomData<&'a [T]>,
}

/// A [`Slice`] that kernels and the host can also write. No other slice overlaps it.
///
/// # Examples
/// ```
/// let arena = clarena::Arena::growing()?;
/// let source = "kernel void set(global uchar *xs) { xs[get_global_id(0)] = 1; }";
/// let kernel = arena.kernel(source, "set")?;
/// let half_len = arena.alignment();
/// let mut buffer = arena.zeroed::<u8>(2 * half_len)?;
///
/// let (left, mut right) = buffer.split_at_mut(half_len)?;
/// // SAFETY: there is one work-item for each element of `left`.
/// unsafe { arena.launch(&kernel).arg(left).global([half_len]).run()? };
/// right.write()?.fill(2);
/// assert_eq!(buffer.read()?[half_len - 1..][..2], [1, 2]);
/// # Ok::<(), clarena::Error>(())
/// ```
#[derive(Debug)]
pub struct SliceMut<'a, T: Pod>(Slice<'a, T>);

impl<'a, T: Pod> Slice<'a, T> {
    pub(super) fn new(view: BufferView<'a>, len: usize) -> Self {
        Self {
            view,
            len,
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

    /// Waits for the commands that write the slice, and returns its elements.
    ///
    /// # Errors
    /// The errors of [`Buffer::read`], such as [`Error::DeviceFailed`].
    pub fn read(&self) -> Result<&'a [T]> {
        let elements = self.view.map_to_host(self.len, MapMode::Read)?;
        // SAFETY: the elements are mapped, initialised and aligned, and nothing writes them during
        // `'a`.
        Ok(unsafe { &*elements })
    }

    /// Returns the elements in `range`, which is relative to this slice, as another slice.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] or [`Error::Misaligned`], as for [`Buffer::slice`].
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice<'a, T>> {
        let Range { start, end } = resolve_indices(range, self.len)?;
        let view = self
            .view
            .create_subview(start * size_of::<T>()..end * size_of::<T>())?;
        Ok(Self::new(view, end - start))
    }

    /// Lends the slice to `queue` for commands that only read it, as [`Buffer::lend_read_only`]
    /// does.
    ///
    /// # Errors
    /// The errors of [`Buffer::lend`], such as [`Error::EmptyBuffer`] and
    /// [`Error::ForeignContext`].
    pub fn lend(&self, queue: &CommandQueue) -> Result<Lent<'_, T>> {
        self.view.lend(queue, AccessKind::Read).map(Lent::new)
    }

    /// The caller must have borrowed these elements mutably.
    pub(super) fn overwrite_with(&self, source: &Slice<T>) -> Result<()> {
        (source.len == self.len).ok_or(Error::CopyLength {
            source_len: source.len,
            target_len: self.len,
        })?;
        self.view.copy_from(source.view)
    }

    /// The caller must have borrowed these elements mutably for `'a`.
    pub(super) fn split_for_writing(
        &self,
        mid: usize,
    ) -> Result<(SliceMut<'a, T>, SliceMut<'a, T>)> {
        Ok((SliceMut(self.slice(..mid)?), SliceMut(self.slice(mid..)?)))
    }

    pub(crate) fn get_view(&self) -> BufferView<'a> {
        self.view
    }
}

impl<'a, T: Pod> SliceMut<'a, T> {
    /// The caller must have borrowed these elements mutably for `'a`.
    pub(super) fn new(slice: Slice<'a, T>) -> Self {
        Self(slice)
    }

    /// Returns the number of elements.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Returns whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Waits for the commands that write the slice, and returns its elements.
    ///
    /// # Errors
    /// The errors of [`Buffer::read`], such as [`Error::DeviceFailed`].
    pub fn read(&self) -> Result<&[T]> {
        self.0.read()
    }

    /// Waits for all commands on the slice, and returns its elements for writing.
    ///
    /// # Errors
    /// The errors of [`Buffer::write`], such as [`Error::DeviceFailed`].
    pub fn write(&mut self) -> Result<&mut [T]> {
        let elements = self.0.view.map_to_host(self.0.len, MapMode::ReadWrite)?;
        // SAFETY: the elements are mapped, initialised and aligned, and their commands are
        // complete. No other slice overlaps them, and `self` stays borrowed exclusively.
        Ok(unsafe { &mut *elements })
    }

    /// Borrows the elements in `range`, which is relative to this slice, for kernels to read.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] or [`Error::Misaligned`], as for [`Buffer::slice`].
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice<'_, T>> {
        self.0.slice(range)
    }

    /// Borrows the elements in `range`, which is relative to this slice, for kernels to write.
    ///
    /// # Errors
    /// - [`Error::OutOfRange`] or [`Error::Misaligned`], as for [`Buffer::slice`].
    /// - [`Error::Driver`] if earlier slices cannot be unmapped.
    /// - [`Error::ForkedChild`] in a forked child.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SliceMut<'_, T>> {
        self.0.view.limit_mappings()?;
        self.0.slice(range).map(SliceMut)
    }

    /// Borrows the elements `..mid` and `mid..` as two slices that kernels can write independently.
    ///
    /// # Errors
    /// The errors of [`slice_mut`](Self::slice_mut) for either range: [`Error::OutOfRange`] if
    /// `mid` exceeds the length, and [`Error::Misaligned`] if it is not aligned.
    pub fn split_at_mut(&mut self, mid: usize) -> Result<(SliceMut<'_, T>, SliceMut<'_, T>)> {
        self.0.view.limit_mappings()?;
        self.0.split_for_writing(mid)
    }

    /// Enqueues a copy of `source` into this slice, as [`Buffer::copy_from`] does.
    ///
    /// # Errors
    /// The errors of [`Buffer::copy_from`], such as [`Error::CopyLength`].
    pub fn copy_from<'b>(&mut self, source: impl Into<Slice<'b, T>>) -> Result<()> {
        self.0.overwrite_with(&source.into())
    }

    /// Lends the slice to `queue`, under the rules of [`Buffer::lend`].
    ///
    /// # Errors
    /// The errors of [`Buffer::lend`], such as [`Error::EmptyBuffer`] and
    /// [`Error::ForeignContext`].
    pub fn lend(&mut self, queue: &CommandQueue) -> Result<Lent<'_, T>> {
        self.0.view.lend(queue, AccessKind::Write).map(Lent::new)
    }

    pub(crate) fn get_view(&self) -> BufferView<'a> {
        self.0.view
    }
}

impl<'a, T: Pod> From<&'a Buffer<T>> for Slice<'a, T> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self::new(buffer.get_view(), buffer.len())
    }
}

impl<'a, T: Pod> From<&'a ReadOnly<T>> for Slice<'a, T> {
    fn from(buffer: &'a ReadOnly<T>) -> Self {
        Self::new(buffer.get_view(), buffer.len())
    }
}

impl<T: Pod> fmt::Debug for Slice<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Slice([{}; {}])", std::any::type_name::<T>(), self.len)
    }
}
