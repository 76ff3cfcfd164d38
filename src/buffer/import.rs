//! Buffers over existing host memory.

use std::ops::RangeBounds;
use std::sync::{Arc, Weak};

use aligned_vec::{AVec, Alignment};
use bytemuck::Pod;

use super::Buffer;
use super::view::{check_alignment, check_whole_elements, resolve_indices};
use crate::allocator::OwnerQueue;
use crate::arena::{Arena, ImportDescriptor, ImportedImage};
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;
use crate::host::HostRange;

impl Arena {
    /// Takes ownership of the memory of `vec` and wraps it without a copy. On success `vec` is left
    /// empty, and after an error it is unchanged.
    ///
    /// The memory does not count against the arena's capacity. It is freed shortly after the buffer
    /// has dropped and its last command is complete. On Mesa's zink [driver](crate::manual::drivers), it
    /// is leaked if a queue that has used it fails.
    ///
    /// Align the vector to a page, and make its size a multiple of 64 bytes. Otherwise a GPU's
    /// driver may copy it, which logs a warning and makes [`Buffer::is_zero_copy`] return `false`.
    ///
    /// # Errors
    /// - [`Error::Import`] if the memory overlaps the arena or another import, if the driver
    ///   rejects it, or if it may be copied and zero-copy is
    ///   [required](crate::Builder::require_zero_copy).
    /// - [`Error::ExceedsMaxAllocation`] if its size exceeds the device's limit for one buffer.
    /// - [`Error::DriverBug`] if the driver loses writes to imported memory.
    /// - [`Error::Driver`] if an OpenCL call fails.
    /// - [`Error::ForkedChild`] in a forked child.
    ///
    /// # Examples
    /// ```
    /// use clarena::aligned_vec::{AVec, RuntimeAlign};
    ///
    /// let arena = clarena::Arena::growing()?;
    /// let mut samples = AVec::<u32, RuntimeAlign>::from_iter(4096, 0..1024);
    /// let buffer = arena.import(&mut samples)?;
    /// assert!(samples.is_empty());
    /// assert_eq!(buffer.read()?[7], 7);
    /// # Ok::<(), clarena::Error>(())
    /// ```
    #[doc(alias = "CL_MEM_USE_HOST_PTR")]
    pub fn import<T, A>(&self, vec: &mut AVec<T, A>) -> Result<Buffer<T>>
    where
        T: Pod + Send + Sync,
        A: Alignment + Send + Sync + 'static,
    {
        let (len, bytes) = (vec.len(), size_of_val(vec.as_slice()));
        if bytes == 0 {
            return Ok(Buffer::new(None, len));
        }
        let address = vec.as_mut_ptr() as usize;
        let range = HostRange { address, bytes };
        let descriptor = ImportDescriptor {
            segment_range: range,
            buffer_range: range,
            is_read_only: false,
            image: None,
        };
        let take_owner = || Box::new(std::mem::replace(vec, AVec::new(vec.alignment()))) as _;
        // SAFETY: the vector owns these initialised bytes, and moving it does not move them.
        let allocation = unsafe { self.import_memory(descriptor, take_owner) }?;
        Ok(Buffer::new(Some(allocation), len))
    }

    /// Wraps the range `bytes` of `owner`'s memory, such as a decoder's frame or shared memory, in
    /// a buffer that the host and kernels can write. The rules for capacity, zero-copy and failed
    /// queues are those of [`import`](Self::import).
    ///
    /// `owner` is dropped on another thread, either after an error or once the buffer has dropped
    /// and its last command is complete. Its memory then contains everything that the device wrote.
    /// Dropping the arena waits for that, up to the [wait limit](crate::Builder::wait_limit).
    ///
    /// # Errors
    /// - [`Error::OutOfRange`] if `bytes` does not lie within `owner`'s memory.
    /// - [`Error::Uneven`] if its length is not a multiple of the size of `T`.
    /// - [`Error::Misaligned`] if its address is not aligned for `T`.
    /// - The errors of [`import`](Self::import), such as [`Error::Import`].
    #[doc(alias("from_host_ptr", "CL_MEM_USE_HOST_PTR"))]
    pub fn import_range<T: Pod>(
        &self,
        owner: impl AsMut<[u8]> + Send + 'static,
        bytes: impl RangeBounds<usize>,
    ) -> Result<Buffer<T>> {
        self.import_owner(owner, bytes, None)
    }

    pub(super) fn import_owner<T: Pod>(
        &self,
        owner: impl AsMut<[u8]> + Send + 'static,
        bytes: impl RangeBounds<usize>,
        image: Option<ImportedImage>,
    ) -> Result<Buffer<T>> {
        let mut owner =
            StableOwner::new(owner, Arc::downgrade(&self.get_allocator()?.import_owners));
        let owner_range = owner.get_host_range();
        let range = resolve_indices(bytes, owner_range.bytes)?;
        check_whole_elements::<T>(range.len() as u64)?;
        if range.is_empty() {
            return Ok(Buffer::new(None, 0));
        }
        let buffer_range =
            HostRange::from(owner_range.address + range.start..owner_range.address + range.end);
        check_alignment(buffer_range.address as u64, align_of::<T>())?;
        // More drivers are zero-copy for a segment of whole pages, so it extends to the page
        // boundaries that lie within the owner's memory.
        let pages = buffer_range.round_to_pages();
        let segment_start = if pages.address >= owner_range.address
            && buffer_range.address.is_multiple_of(self.alignment())
        {
            pages.address
        } else {
            buffer_range.address
        };
        let descriptor = ImportDescriptor {
            segment_range: (segment_start..pages.end().min(owner_range.end())).into(),
            buffer_range,
            is_read_only: false,
            image,
        };
        // SAFETY: `segment_range` lies within the initialised bytes that `as_mut` returned, and
        // `owner` is not accessed again until it drops.
        let allocation = unsafe { self.import_memory(descriptor, || Box::new(owner)) }?;
        allocation.get_shared().lock().flags.is_read_after_release = true;
        Ok(Buffer::new(Some(allocation), range.len() / size_of::<T>()))
    }
}

/// An owner at a stable address, because its bytes may be stored inline. It is held by a raw
/// pointer, since moving a `Box` asserts exclusive access to its contents.
struct StableOwner<O: Send + 'static> {
    owner: *mut O,
    /// Weak, so that a leaked owner does not keep the arena from shutting down.
    drop_queue: Weak<OwnerQueue>,
}

// SAFETY: the struct is the only owner of the value, which is `Send`.
unsafe impl<O: Send> Send for StableOwner<O> {}
// SAFETY: a shared reference gives no access to the value.
unsafe impl<O: Send> Sync for StableOwner<O> {}

impl<O: AsMut<[u8]> + Send> StableOwner<O> {
    fn new(owner: O, drop_queue: Weak<OwnerQueue>) -> Self {
        Self {
            owner: Box::into_raw(Box::new(owner)),
            drop_queue,
        }
    }

    fn get_host_range(&mut self) -> HostRange {
        // SAFETY: the pointer is from `Box::into_raw`, and `self` is borrowed exclusively.
        let bytes = unsafe { &mut *self.owner }.as_mut();
        let (address, bytes) = (bytes.as_mut_ptr() as usize, bytes.len());
        HostRange { address, bytes }
    }
}

impl<O: Send> Drop for StableOwner<O> {
    fn drop(&mut self) {
        // SAFETY: the pointer is from `Box::into_raw`, and is not used again.
        let owner = unsafe { Box::from_raw(self.owner) };
        if let Some(queue) = self.drop_queue.upgrade() {
            queue.push(owner);
        }
    }
}
