//! Read-only buffers that are mapped or loaded from a file.

use std::fs::File;
use std::ops::{Range, RangeBounds};

use bytemuck::Pod;
use memmap2::{Mmap, MmapOptions};
use opencl3::command_queue::CommandQueue;

use super::view::{BufferView, check_alignment, check_whole_elements, resolve_range};
use super::{Buffer, Lent, Slice};
use crate::arena::{Arena, ImportDescriptor};
use crate::device::AllocationDescriptor;
use crate::error::{Error, Result};
use crate::host::{HostRange, MappingPermit};

/// A buffer that neither the host nor a kernel may write, from [`Arena::load_file`] or
/// [`Arena::import_file`]. Threads can share it.
///
/// # Examples
/// ```
/// use std::io::Write;
///
/// let mut file = tempfile::tempfile()?;
/// file.write_all(clarena::bytemuck::cast_slice(&[0.5f32, 1.5, 2.5]))?;
///
/// let arena = clarena::Arena::growing()?;
/// // SAFETY: nothing else can open the temporary file, and it is not written again.
/// let weights = unsafe { arena.load_file::<f32>(&file, 4..)? };
/// assert_eq!(weights.read(), [1.5, 2.5]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct ReadOnly<T: Pod> {
    buffer: Buffer<T>,
    /// The host address of the elements, which is valid until `buffer` drops.
    address: usize,
}

impl Arena {
    /// Makes the range `bytes` of `file` available to kernels. The range may start at any offset.
    ///
    /// It is [imported](Self::import_file) if the device can access it without a copy and the
    /// process is not near its limit of mappings. Otherwise it is copied into the arena, where it
    /// counts against the capacity. See [Large data](crate::manual::large_data).
    ///
    /// # Errors
    /// - [`Error::OutOfRange`] if `bytes` does not lie within the file.
    /// - [`Error::Uneven`] if its length is not a multiple of the size of `T`.
    /// - [`Error::Io`] if the file cannot be queried or mapped.
    /// - The errors of [`alloc`](Self::alloc) and [`Buffer::write`], such as
    ///   [`Error::ExceedsMaxAllocation`].
    ///
    /// # Safety
    /// No process may modify or truncate the file until the [`ReadOnly`] has dropped and every
    /// command on it is complete.
    #[track_caller]
    #[doc(alias = "mmap")]
    pub unsafe fn load_file<T: Pod>(
        &self,
        file: &File,
        bytes: impl RangeBounds<u64>,
    ) -> Result<ReadOnly<T>> {
        self.get_device_context()
            .fork_generation
            .check_not_forked()?;
        let range = resolve_file_range::<T>(file, bytes)?;
        if range.is_empty() || self.is_zero_copy_for_files() && self.is_aligned_offset(range.start)
        {
            // SAFETY: the file is not modified or truncated until the result has dropped and its
            // commands are complete.
            match unsafe { self.import_file(file, range.clone()) } {
                Err(Error::Import { .. }) => {}
                Err(error) => return Err(error),
                Ok(imported) => {
                    if let Some(allocation) = &imported.buffer.allocation {
                        (allocation.get_allocator()).trace_mapped_file(allocation.get_shared());
                    }
                    return Ok(imported);
                }
            }
        }
        // SAFETY: the file is not modified or truncated during this call, and `map` drops before it
        // returns.
        let map = unsafe { self.map_file(file, range) }?;
        let mut buffer = self.alloc(map.len() / size_of::<T>())?;
        bytemuck::cast_slice_mut(buffer.write()?).copy_from_slice(&map);
        let address = buffer.read()?.as_ptr() as usize;
        Ok(ReadOnly { buffer, address })
    }

    /// Maps the range `bytes` of `file`, and wraps it without a copy. It does not count against the
    /// arena's capacity, and is unmapped once the result has dropped and its commands are complete.
    ///
    /// A GPU's driver may reject read-only pages, or copy them, which is handled as in
    /// [`import`](Self::import). [`load_file`](Self::load_file) works on every driver.
    ///
    /// # Errors
    /// - [`Error::OutOfRange`] if `bytes` does not lie within the file.
    /// - [`Error::Uneven`] if its length is not a multiple of the size of `T`.
    /// - [`Error::Misaligned`] if it does not start at a multiple of
    ///   [`alignment`](Self::alignment).
    /// - [`Error::Io`] if the file cannot be queried or mapped.
    /// - [`Error::Import`] if the process is near its limit of mappings, or the driver rejects the
    ///   pages.
    /// - The errors of [`import`](Self::import).
    ///
    /// # Safety
    /// No process may modify or truncate the file until the [`ReadOnly`] has dropped and every
    /// command on it is complete.
    #[doc(alias = "mmap")]
    pub unsafe fn import_file<T: Pod>(
        &self,
        file: &File,
        bytes: impl RangeBounds<u64>,
    ) -> Result<ReadOnly<T>> {
        self.get_device_context()
            .fork_generation
            .check_not_forked()?;
        let range = resolve_file_range::<T>(file, bytes)?;
        if range.is_empty() {
            let buffer = Buffer::new(None, 0);
            return Ok(ReadOnly { buffer, address: 0 });
        }
        check_alignment(range.start, self.alignment())?;
        let permit = MappingPermit::acquire().map_err(|limit| Error::Import {
            bytes: (range.end - range.start) as usize,
            reason: format!("the process is near its limit of {limit} mappings (vm.max_map_count)"),
        })?;
        // SAFETY: the file is not modified or truncated until the result has dropped and its
        // commands are complete. Nothing accesses `map` after that.
        let map = unsafe { self.map_file(file, range) }?;
        let (address, bytes) = (map.as_ptr() as usize, map.len());
        let buffer_range = HostRange { address, bytes };
        let descriptor = ImportDescriptor {
            segment_range: buffer_range.round_to_pages(),
            buffer_range,
            is_read_only: true,
            image: None,
        };
        // SAFETY: `map` covers whole readable pages, and only the import owns it.
        let allocation = unsafe { self.import_memory(descriptor, || Box::new((map, permit))) }?;
        let buffer = Buffer::new(Some(allocation), bytes / size_of::<T>());
        Ok(ReadOnly { buffer, address })
    }

    fn is_aligned_offset(&self, offset: u64) -> bool {
        offset.is_multiple_of(self.alignment() as u64)
    }

    /// # Safety
    /// The file must not be modified or truncated while the mapping is accessed.
    unsafe fn map_file(&self, file: &File, range: Range<u64>) -> Result<Mmap> {
        let bytes = usize::try_from(range.end - range.start).unwrap_or(usize::MAX);
        self.get_device_context()
            .rules
            .check_allocation_size(AllocationDescriptor::for_buffer(bytes, 0))?;
        // SAFETY: the file is not modified or truncated while the mapping is accessed.
        let map = unsafe { MmapOptions::new().offset(range.start).len(bytes).map(file) };
        map.map_err(Error::annotate_io_error("map the file"))
    }
}

/// Resolves `bytes`, and checks that it lies within `file` and is a whole number of elements.
fn resolve_file_range<T>(file: &File, bytes: impl RangeBounds<u64>) -> Result<Range<u64>> {
    let metadata = (file.metadata()).map_err(Error::annotate_io_error("get the file's length"))?;
    let range = resolve_range(
        (bytes.start_bound().cloned(), bytes.end_bound().cloned()),
        metadata.len(),
    )?;
    check_whole_elements::<T>(range.end - range.start)?;
    Ok(range)
}

impl<T: Pod> ReadOnly<T> {
    /// Returns the number of elements.
    pub fn len(&self) -> usize {
        self.buffer.len()
    }

    /// Returns whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// Returns whether the device is known to access the bytes that [`read`](Self::read) returns,
    /// and not a copy of them.
    pub fn is_zero_copy(&self) -> bool {
        self.buffer.is_zero_copy()
    }

    /// Returns the elements. This never waits, because nothing writes them.
    ///
    /// # Panics
    /// Panics in a forked child if the elements were copied into the arena. `slice(..)?.read()`
    /// returns [`Error::ForkedChild`] instead.
    pub fn read(&self) -> &[T] {
        let Some(allocation) = &self.buffer.allocation else {
            return &[];
        };
        let is_mapped = allocation.get_shared().is_import()
            || allocation.get_device_context().fork_generation.is_current();
        assert!(is_mapped, "{}", Error::ForkedChild);
        // SAFETY: the elements are initialised and aligned, and stay at `address` until a write,
        // which a `ReadOnly` does not allow.
        unsafe { std::slice::from_raw_parts(self.address as *const T, self.len()) }
    }

    /// Borrows the elements in `range` as a [`Slice`], to pass to a kernel or to lend.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] or [`Error::Misaligned`], as for [`Buffer::slice`].
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice<'_, T>> {
        Slice::new(self.get_view(), self.len()).slice(range)
    }

    /// Lends the `cl_mem` to `queue` for commands that only read it, as [`Buffer::lend_read_only`]
    /// does.
    ///
    /// # Errors
    /// The errors of [`Buffer::lend`], such as [`Error::EmptyBuffer`] and
    /// [`Error::ForeignContext`].
    pub fn lend_read_only(&self, queue: &CommandQueue) -> Result<Lent<'_, T>> {
        self.buffer.lend_read_only(queue)
    }

    pub(crate) fn get_view(&self) -> BufferView<'_> {
        self.buffer.get_view().into_read_only()
    }
}
