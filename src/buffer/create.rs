//! The methods of `Arena` that allocate a `Buffer`.

use std::io::Read;
use std::panic::Location;

use bytemuck::Pod;

use super::view::check_mapping_alignment;
use super::{Buffer, MAX_HOST_FILL_BYTES};
use crate::arena::Arena;
use crate::device::AllocationDescriptor;
use crate::error::{Error, Result};
use crate::host::get_page_size;

#[inline]
pub(crate) fn compute_size_bytes<T>(len: usize) -> Result<usize> {
    let element_size = size_of::<T>();
    match len.checked_mul(element_size) {
        Some(bytes) => Ok(bytes),
        None => Err(Error::Overflow { len, element_size }),
    }
}

impl Arena {
    /// Allocates a buffer of `len` bytes. This is the same as [`alloc::<u8>`](Self::alloc).
    ///
    /// # Errors
    /// The errors of [`alloc`](Self::alloc), such as [`Error::OutOfMemory`].
    #[inline(always)]
    #[track_caller]
    pub fn sub_buffer(&self, len: usize) -> Result<Buffer> {
        self.alloc(len)
    }

    /// Allocates a buffer of `len` elements. Their values are initialised but unspecified, and may
    /// be the contents of an earlier buffer of this arena.
    ///
    /// The memory of a dropped buffer can be reused while its kernels are still in flight, because
    /// later uses are ordered after them. If the host writes the new buffer first, the buffer moves
    /// to idle memory where there is some. The call itself can wait for the device if it needs busy
    /// memory that cannot be reused in that way. See [Sizing](crate::manual::sizing).
    ///
    /// # Errors
    /// - [`Error::Overflow`] if the size in bytes does not fit a `usize`.
    /// - [`Error::ExceedsMaxAllocation`] if the size exceeds the device's limit for one buffer.
    /// - [`Error::OutOfMemory`] if live buffers leave too little of the capacity.
    /// - [`Error::Fragmented`] if no free range is large enough, on the heap and driver backings.
    /// - [`Error::Timeout`] if the device does not release the required memory within the [wait
    ///   limit](crate::Builder::wait_limit).
    /// - [`Error::ExceedsHostMemory`] or [`Error::Os`] if pages cannot be committed.
    /// - [`Error::NotZeroCopy`] if zero-copy is [required](crate::Builder::require_zero_copy) and
    ///   the driver copies the new memory.
    /// - [`Error::Driver`] or [`Error::DeviceFailed`] if an OpenCL call fails.
    /// - [`Error::ForkedChild`] in a forked child.
    #[inline(always)]
    #[track_caller]
    #[doc(alias("clCreateBuffer", "create_buffer", "allocate", "malloc"))]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.alloc_with_call_site(len, 0, Location::caller())
    }

    /// Like [`alloc`](Self::alloc), but the buffer's address is a multiple of `alignment` bytes. An
    /// alignment above the page size takes that much more of the capacity.
    ///
    /// # Errors
    /// - [`Error::BadAlignment`] unless `alignment` is a power of two of at most 1 GiB.
    /// - [`Error::UnalignedMapping`] on the [driver backing](crate::Backing::Driver), where the
    ///   driver chooses the address, if its map lacks the alignment or `alignment` exceeds the page
    ///   size.
    /// - The errors of [`alloc`](Self::alloc), and on the driver backing those of
    ///   [`Buffer::write`].
    #[track_caller]
    pub fn alloc_aligned<T: Pod>(&self, len: usize, alignment: usize) -> Result<Buffer<T>> {
        let rules = &self.get_device_context().rules;
        let extra_alignment = rules.encode_alignment(alignment)?;
        if rules.is_host_memory {
            return self.alloc_with_call_site(len, extra_alignment, Location::caller());
        }
        check_mapping_alignment(get_page_size(), alignment)?;
        let mut buffer = self.alloc_with_call_site(len, extra_alignment, Location::caller())?;
        buffer.required_alignment = alignment;
        buffer.write()?;
        Ok(buffer)
    }

    /// Allocates a buffer of `len` elements whose bytes are all 0.
    ///
    /// For a buffer of over 256 KiB, this waits for the device if the only free memory is still
    /// busy.
    ///
    /// # Errors
    /// The errors of [`alloc`](Self::alloc) and [`Buffer::write`], such as [`Error::OutOfMemory`].
    #[track_caller]
    #[doc(alias("zeros", "calloc"))]
    pub fn zeroed<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = self.alloc(len)?;
        buffer.move_to_idle_range();
        let bytes = len * size_of::<T>();
        let is_device_fill = bytes <= MAX_HOST_FILL_BYTES && !buffer.is_ready()?;
        if !(is_device_fill && buffer.get_view().try_fill(&[0], 0..bytes)?) {
            bytemuck::fill_zeroes(buffer.write()?);
        }
        Ok(buffer)
    }

    /// Allocates a buffer and copies `elements` into it.
    ///
    /// # Errors
    /// The errors of [`alloc`](Self::alloc) and [`Buffer::write`], such as [`Error::OutOfMemory`].
    #[track_caller]
    #[doc(alias("CL_MEM_COPY_HOST_PTR", "upload"))]
    pub fn from_slice<T: Pod>(&self, elements: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.alloc(elements.len())?;
        buffer.write()?.copy_from_slice(elements);
        Ok(buffer)
    }

    /// Allocates a buffer and reads the next `len` elements of `reader` directly into it.
    ///
    /// # Errors
    /// - [`Error::ShortInput`] if `reader` ends before `len` elements.
    /// - [`Error::Io`] if reading fails.
    /// - The errors of [`alloc`](Self::alloc) and [`Buffer::write`].
    #[track_caller]
    pub fn from_reader<T: Pod>(&self, mut reader: impl Read, len: usize) -> Result<Buffer<T>> {
        let mut buffer = self.alloc(len)?;
        let bytes = bytemuck::cast_slice_mut(buffer.write()?);
        let required_bytes = bytes.len() as u64;
        reader
            .read_exact(bytes)
            .map_err(Error::annotate_read_error(required_bytes))?;
        Ok(buffer)
    }

    #[inline(always)]
    pub(crate) fn alloc_with_call_site<T: Pod>(
        &self,
        len: usize,
        alignment: u32,
        site: &'static Location,
    ) -> Result<Buffer<T>> {
        let bytes = compute_size_bytes::<T>(len)?;
        if bytes == 0 {
            return Ok(Buffer::new(None, len));
        }
        let allocation = self.allocate(AllocationDescriptor::for_buffer(bytes, alignment), site)?;
        Ok(Buffer::new(Some(allocation), len))
    }
}
