//! A growable buffer. `storage.rs` manages its capacity.

mod storage;

use std::borrow::Cow;
use std::fmt;
use std::ops::RangeBounds;
use std::panic::Location;

use bytemuck::Pod;

use super::view::resolve_indices;
use super::{Slice, SliceMut};
use crate::arena::Arena;
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;
use crate::host::ForkGeneration;
use crate::opencl::MapMode;
use storage::Storage;

/// A growable vector in an [`Arena`], from [`Arena::vec`] or
/// [`with_capacity`](Self::with_capacity). Kernels take it as a [`slice`](Self::slice) or a
/// [`slice_mut`](Self::slice_mut).
///
/// A vector of up to 2 MiB usually grows by copying. A larger one grows in place if the pages after
/// it are free, and is otherwise copied. On the reserved backing, its pages are remapped if a copy
/// does not fit. If growth fails, the vector is unchanged.
///
/// The capacity grows geometrically. An allocation that would otherwise fail reclaims the capacity
/// that is neither used nor [reserved](Self::reserve). See [Large data](crate::manual::large_data).
///
/// # Examples
/// ```
/// let arena = clarena::Arena::growing()?;
/// let source = "kernel void twice(global int *xs) { xs[get_global_id(0)] *= 2; }";
/// let kernel = arena.kernel(source, "twice")?;
///
/// let mut numbers = arena.vec::<i32>();
/// numbers.push(1)?;
/// numbers.extend(2..4)?;
/// // SAFETY: there is one work-item for each element.
/// unsafe { arena.launch(&kernel).arg(numbers.slice_mut(..)?).global([3]).run()? };
/// assert_eq!(numbers.read()?, [2, 4, 6]);
/// # Ok::<(), clarena::Error>(())
/// ```
#[doc(alias = "realloc")]
pub struct ArenaVec<T: Pod> {
    storage: Storage<T>,
    len: usize,
    /// Lets an append skip the allocation's lock. It must be reset before the storage changes or is
    /// sliced.
    writable: WritableElements,
    /// A copy of the arena's, which saves each `push` two pointer dereferences.
    fork_generation: ForkGeneration,
}

/// The leading elements that are mapped for writing and claimed. The default is an empty range.
#[derive(Default)]
struct WritableElements {
    address: usize,
    len: usize,
}

impl Arena {
    /// Creates an empty [`ArenaVec`], which allocates no memory until it grows. `T` must not be
    /// zero-sized.
    #[inline]
    #[track_caller]
    pub fn vec<T: Pod>(&self) -> ArenaVec<T> {
        const {
            assert!(
                size_of::<T>() > 0,
                "the element type of an `ArenaVec` must not be zero-sized"
            )
        };
        ArenaVec {
            storage: Storage::new(self.clone(), Location::caller()),
            len: 0,
            writable: WritableElements::default(),
            fork_generation: self.get_device_context().fork_generation,
        }
    }
}

impl<T: Pod> ArenaVec<T> {
    /// Creates an empty vector in `arena`, and reserves exactly `capacity` elements.
    ///
    /// # Errors
    /// The errors of [`Arena::alloc`], such as [`Error::OutOfMemory`].
    #[track_caller]
    pub fn with_capacity(arena: &Arena, capacity: usize) -> Result<Self> {
        let mut vector = arena.vec();
        vector.reserve_exact(capacity).map(|()| vector)
    }

    /// Returns the number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the number of elements that the vector has memory for. In a full arena this can
    /// decrease, down to the larger of the length and the reserved capacity.
    pub fn capacity(&self) -> usize {
        self.storage.get_capacity()
    }

    /// Sets the name that identifies the vector in [reports](Arena::report) and errors.
    #[must_use]
    pub fn label(mut self, label: impl Into<Cow<'static, str>>) -> Self {
        self.writable = WritableElements::default();
        self.storage.set_label(label.into(), self.len);
        self
    }

    /// Waits for the commands that write the vector, and returns its elements.
    ///
    /// # Errors
    /// The errors of [`Buffer::read`](crate::Buffer::read), such as [`Error::DeviceFailed`].
    #[inline]
    pub fn read(&mut self) -> Result<&[T]> {
        // SAFETY: the elements are mapped, initialised and claimed, and `self` stays borrowed.
        Ok(unsafe { &*self.map_elements(MapMode::Read)? })
    }

    /// Waits for all commands on the vector, and returns its elements for writing.
    ///
    /// # Errors
    /// The errors of [`Buffer::write`](crate::Buffer::write), such as [`Error::DeviceFailed`].
    #[inline]
    pub fn write(&mut self) -> Result<&mut [T]> {
        // SAFETY: the elements are mapped for writing, initialised and claimed, and `self` stays
        // borrowed exclusively.
        Ok(unsafe { &mut *self.map_elements(MapMode::ReadWrite)? })
    }

    /// Borrows the elements in `range` for kernels to read. Pass `..` for all of them.
    ///
    /// # Errors
    /// - [`Error::OutOfRange`] or [`Error::Misaligned`], as for
    ///   [`Buffer::slice`](crate::Buffer::slice).
    /// - [`Error::ForkedChild`] in a forked child.
    pub fn slice(&mut self, range: impl RangeBounds<usize>) -> Result<Slice<'_, T>> {
        self.writable = WritableElements::default();
        self.storage.slice(self.len)?.slice(range)
    }

    /// Borrows the elements in `range` for kernels to write. Pass `..` for all of them.
    ///
    /// # Errors
    /// The errors of [`Buffer::slice_mut`](crate::Buffer::slice_mut), such as
    /// [`Error::OutOfRange`]. With [guards](crate::Builder::guards) the vector is shrunk first,
    /// which can return those of [`shrink_to_fit`](Self::shrink_to_fit).
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SliceMut<'_, T>> {
        self.writable = WritableElements::default();
        self.storage.prepare_written_slices(self.len)?;
        self.slice(range).map(SliceMut::new)
    }

    /// Appends `value`, after waiting for the commands on the vector.
    ///
    /// # Errors
    /// The errors of [`reserve`](Self::reserve) and [`write`](Self::write), such as
    /// [`Error::OutOfMemory`].
    #[inline]
    pub fn push(&mut self, value: T) -> Result<()> {
        let len = self.len;
        self.map_spare_capacity(1)?[0] = value;
        self.len = len + 1;
        Ok(())
    }

    /// Removes and returns the last element, or returns `None` if the vector is empty. This waits
    /// for the commands that write the vector.
    ///
    /// # Errors
    /// The errors of [`read`](Self::read), such as [`Error::DeviceFailed`].
    pub fn pop(&mut self) -> Result<Option<T>> {
        let last = self.read()?.last().copied();
        self.truncate(self.len.saturating_sub(1));
        Ok(last)
    }

    /// Inserts `value` at `index`, and shifts the later elements up.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] if `index` exceeds the length, and the errors of [`push`](Self::push).
    pub fn insert(&mut self, index: usize, value: T) -> Result<()> {
        resolve_indices(index..index, self.len)?;
        self.push(value)?;
        self.write()?[index..].rotate_right(1);
        Ok(())
    }

    /// Removes and returns the element at `index`, and shifts the later elements down.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] if `index` is out of bounds, and the errors of [`write`](Self::write).
    pub fn remove(&mut self, index: usize) -> Result<T> {
        resolve_indices(index..=index, self.len)?;
        let elements = &mut self.write()?[index..];
        let value = elements[0];
        elements.copy_within(1.., 0);
        self.truncate(self.len - 1);
        Ok(value)
    }

    /// Appends a copy of `elements`.
    ///
    /// # Errors
    /// The errors of [`push`](Self::push), such as [`Error::OutOfMemory`].
    #[inline]
    pub fn extend_from_slice(&mut self, elements: &[T]) -> Result<()> {
        self.map_spare_capacity(elements.len())?
            .copy_from_slice(elements);
        self.len += elements.len();
        Ok(())
    }

    /// Appends every item of `elements`.
    ///
    /// # Errors
    /// The errors of [`push`](Self::push), such as [`Error::OutOfMemory`]. After an error, no item
    /// has been appended.
    #[inline]
    pub fn extend(&mut self, elements: impl IntoIterator<Item = T>) -> Result<()> {
        let (mut elements, len) = (elements.into_iter(), self.len);
        if let (count, Some(max_count)) = elements.size_hint()
            && count == max_count
        {
            self.len = len + write_elements(self.map_spare_capacity(count)?, elements);
            return Ok(());
        }
        let mut length_guard = std::mem::DropGuard::new(self, |vector| vector.truncate(len));
        length_guard.map_spare_capacity(elements.size_hint().0)?;
        elements.try_for_each(|value| length_guard.push(value))?;
        std::mem::DropGuard::dismiss(length_guard);
        Ok(())
    }

    /// Sets the length to `len`, by truncating the vector or by appending copies of `value`. Within
    /// the capacity, this waits no more than [`Buffer::fill`](crate::Buffer::fill) does.
    ///
    /// # Errors
    /// The errors of [`push`](Self::push), such as [`Error::OutOfMemory`].
    pub fn resize(&mut self, len: usize, value: T) -> Result<()> {
        if len <= self.len {
            self.truncate(len);
        } else if self.writable.len > 0 || !self.storage.fill_unmapped(self.len..len, value)? {
            self.map_spare_capacity(len - self.len)?.fill(value);
        }
        self.len = len;
        Ok(())
    }

    /// Shortens the vector to at most `len` elements, and keeps its capacity. This does not wait.
    pub fn truncate(&mut self, len: usize) {
        if len < self.len {
            self.len = len;
            self.writable.len = self.writable.len.min(self.storage.release_claim_after(len));
        }
    }

    /// Removes all elements, and keeps the capacity. This does not wait.
    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// Reserves capacity for at least `additional` more elements. The arena does not reclaim that
    /// capacity until the vector is shrunk. If the vector has to grow, it also allocates spare
    /// capacity.
    ///
    /// # Errors
    /// The errors of [`Arena::alloc`], such as [`Error::OutOfMemory`]. Growth also waits for the
    /// vector's commands, and can return the errors of [`write`](Self::write).
    pub fn reserve(&mut self, additional: usize) -> Result<()> {
        self.writable = WritableElements::default();
        self.storage.reserve(self.len, additional, false)
    }

    /// Like [`reserve`](Self::reserve), but allocates no spare capacity.
    ///
    /// # Errors
    /// The errors of [`reserve`](Self::reserve), such as [`Error::OutOfMemory`].
    pub fn reserve_exact(&mut self, additional: usize) -> Result<()> {
        self.writable = WritableElements::default();
        self.storage.reserve(self.len, additional, true)
    }

    /// Returns the capacity beyond the length to the arena. If that needs a copy which does not
    /// fit, the capacity is unchanged and the call succeeds.
    ///
    /// # Errors
    /// The errors of [`reserve`](Self::reserve), except [`Error::OutOfMemory`] and
    /// [`Error::Fragmented`].
    pub fn shrink_to_fit(&mut self) -> Result<()> {
        self.shrink_to(0)
    }

    /// Like [`shrink_to_fit`](Self::shrink_to_fit), but does not reduce the capacity below
    /// `min_capacity`.
    ///
    /// # Errors
    /// The errors of [`reserve`](Self::reserve), except [`Error::OutOfMemory`] and
    /// [`Error::Fragmented`].
    pub fn shrink_to(&mut self, min_capacity: usize) -> Result<()> {
        self.writable = WritableElements::default();
        self.storage.shrink_to(self.len, min_capacity)
    }

    #[inline]
    fn map_elements(&mut self, mode: MapMode) -> Result<*mut [T]> {
        self.fork_generation.check_not_forked()?;
        let mut start = self.writable.address as *mut T;
        if self.len == 0 || self.len > self.writable.len {
            self.writable = WritableElements::default();
            start = self.storage.map_elements(self.len, mode)?;
        }
        Ok(std::ptr::slice_from_raw_parts_mut(start, self.len))
    }

    /// Maps the `count` elements after the last one. The caller fills them, and then increases
    /// `len`.
    #[inline]
    fn map_spare_capacity(&mut self, count: usize) -> Result<&mut [T]> {
        if count == 0 {
            return Ok(&mut []);
        }
        self.fork_generation.check_not_forked()?;
        let start = self.len;
        if start >= self.writable.len || count > self.writable.len - start {
            self.make_writable(start.saturating_add(count))?;
        }
        let elements = self.writable.address as *mut T;
        // SAFETY: the elements lie within `writable`, so they are mapped for writing and claimed,
        // and the device has not accessed them since the map.
        Ok(unsafe { std::slice::from_raw_parts_mut(elements.add(start), count) })
    }

    #[cold]
    fn make_writable(&mut self, min_len: usize) -> Result<()> {
        let mut len = self.storage.claim_elements(min_len);
        if len < min_len || self.writable.len == 0 {
            self.writable = WritableElements::default();
            let grown = self.storage.grow_capacity(self.len, min_len, false);
            let start = grown.and_then(|()| self.storage.map_elements(min_len, MapMode::ReadWrite));
            let start = start.inspect_err(|_| _ = self.storage.release_claim_after(self.len))?;
            self.writable.address = start as usize;
            len = self.storage.claim_elements(min_len);
        }
        self.writable.len = len;
        Ok(())
    }
}

/// Returns the number of elements written. AVX2 stores offset the arena's overhead for a small
/// vector.
#[multiversion::multiversion(targets("x86_64+avx2", "x86+avx2"))]
fn write_elements<T, I: Iterator<Item = T>>(target: &mut [T], elements: I) -> usize {
    // The compiler vectorises this loop only if it owns the iterator.
    let pairs = target.iter_mut().zip(elements);
    pairs.map(|(slot, value)| *slot = value).count()
}

impl<T: Pod> fmt::Debug for ArenaVec<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ArenaVec({} of {:?})", self.len, self.storage.buffer)
    }
}
