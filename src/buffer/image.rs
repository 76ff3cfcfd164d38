//! Two-dimensional images in an arena.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;

use bytemuck::Pod;
use imgref::{Img, ImgRef, ImgRefMut};
use opencl3::command_queue::CommandQueue;
use opencl3::memory::cl_image_format;
use opencl3::types::{cl_channel_order, cl_channel_type};

use super::view::check_alignment;
use super::{Buffer, BufferView, Lent};
use crate::arena::{Arena, ImportedImage};
use crate::device::AllocationDescriptor;
use crate::error::{Error, Result};
use crate::host::get_page_size;
use crate::opencl::{MapMode, ObjectKey};

/// A two-dimensional image in an [`Arena`], for a kernel's `image2d_t` parameter. It comes from
/// [`Arena::image`] or [`Arena::import_image`].
///
/// `P` is the type of one pixel. Borrows order host and device access as they do for a [`Buffer`].
///
/// # Examples
/// ```
/// use clarena::opencl3::memory::{CL_RGBA, CL_UNORM_INT8};
///
/// let arena = clarena::Arena::growing()?;
/// let mut image = arena.image::<[u8; 4]>([300, 200], CL_RGBA, CL_UNORM_INT8)?;
/// for row in image.write()?.rows_mut() {
///     row.fill([255, 0, 0, 255]);
/// }
/// assert!(image.read()?.pixels().all(|pixel| pixel == [255, 0, 0, 255]));
/// # Ok::<(), clarena::Error>(())
/// ```
#[doc(alias("image2d_t", "texture"))]
pub struct Image<P: Pod> {
    /// The rows, with their padding.
    buffer: Buffer<u8>,
    width: usize,
    height: usize,
    pixel: PhantomData<P>,
}

impl Arena {
    /// Allocates an image whose pixels are initialised but unspecified. `P` is one whole pixel of
    /// the format, such as `[u8; 4]` for `CL_RGBA` and `CL_UNORM_INT8`.
    ///
    /// The image takes whole pages, and each row is padded as the device requires. It is
    /// [zero-copy](Image::is_zero_copy) if the driver can create an image from a buffer
    /// (`cl_khr_image2d_from_buffer`).
    ///
    /// # Errors
    /// - [`Error::Image`] if the device does not support the size or the format, if `P` does not
    ///   have the size of a pixel, or if zero-copy is [required](crate::Builder::require_zero_copy)
    ///   and the driver cannot provide it.
    /// - The errors of [`alloc`](Self::alloc), such as [`Error::OutOfMemory`].
    #[track_caller]
    #[doc(alias = "clCreateImage")]
    pub fn image<P: Pod>(
        &self,
        [width, height]: [usize; 2],
        channel_order: cl_channel_order,
        channel_type: cl_channel_type,
    ) -> Result<Image<P>> {
        let (object, bytes) =
            self.check_image::<P>([width, height], channel_order, channel_type)?;
        if self.requires_zero_copy()
            && !self
                .get_device_context()
                .rules
                .images
                .supports_image_from_buffer
        {
            let reason =
                "`require_zero_copy` is set, and this driver cannot create an image from a buffer"
                    .into();
            return Err(Error::Image {
                width,
                height,
                reason,
            });
        }
        let descriptor = AllocationDescriptor {
            bytes,
            alignment: get_page_size() as u32,
            object,
        };
        let allocation = self.allocate(descriptor, Location::caller())?;
        let buffer = Buffer::new(Some(allocation), bytes);
        Ok(Image::new(buffer, [width, height]))
    }

    /// Wraps the start of `owner`'s memory as an image whose rows are `row_pitch` bytes apart. The
    /// memory must have at least `row_pitch * height` bytes. The format is as for
    /// [`image`](Self::image), and `owner` is dropped as for [`import_range`](Self::import_range).
    ///
    /// The image is zero-copy if the driver can create an image from a buffer, the memory is
    /// page-aligned, and the pitch is a multiple of `CL_DEVICE_IMAGE_PITCH_ALIGNMENT` pixels.
    ///
    /// # Errors
    /// - [`Error::Image`] if the device does not support the size or the format, or if `P` does not
    ///   have the size of a pixel.
    /// - [`Error::Image`] unless `row_pitch` is a whole number of pixels, from `width` to `width +
    ///   65535`.
    /// - [`Error::OutOfRange`] if `owner` has too few bytes.
    /// - The errors of [`import`](Self::import), such as [`Error::Import`].
    pub fn import_image<P: Pod>(
        &self,
        owner: impl AsMut<[u8]> + Send + 'static,
        [width, height]: [usize; 2],
        row_pitch: usize,
        channel_order: cl_channel_order,
        channel_type: cl_channel_type,
    ) -> Result<Image<P>> {
        let (key, _) = self.check_image::<P>([width, height], channel_order, channel_type)?;
        let pixel_bytes = size_of::<P>();
        let stride = row_pitch / pixel_bytes;
        let row_padding = stride
            .checked_sub(width)
            .and_then(|padding| u16::try_from(padding).ok());
        let Some(row_padding) = row_padding.filter(|_| row_pitch.is_multiple_of(pixel_bytes))
        else {
            let reason = format!(
                "the row_pitch of {row_pitch} bytes must be a multiple of {pixel_bytes}, between {} and {}",
                width * pixel_bytes,
                (width + usize::from(u16::MAX)) * pixel_bytes
            );
            return Err(Error::Image {
                width,
                height,
                reason,
            });
        };
        let image = ImportedImage {
            key,
            row_padding,
            stride,
        };
        let buffer = self.import_owner(owner, ..row_pitch.saturating_mul(height), Some(image))?;
        Ok(Image::new(buffer, [width, height]))
    }

    /// Checks the size and the format against the device. Returns the image's key, and its size in
    /// bytes at the device's row pitch.
    fn check_image<P>(
        &self,
        size: [usize; 2],
        channel_order: cl_channel_order,
        channel_type: cl_channel_type,
    ) -> Result<(ObjectKey, usize)> {
        let format = cl_image_format {
            image_channel_order: channel_order,
            image_channel_data_type: channel_type,
        };
        let limits = &self.get_device_context().rules.images;
        limits.validate_image(size, format, size_of::<P>())
    }
}

impl<P: Pod> Image<P> {
    fn new(buffer: Buffer<u8>, [width, height]: [usize; 2]) -> Self {
        Self {
            buffer,
            width,
            height,
            pixel: PhantomData,
        }
    }
    /// Returns the width in pixels.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Returns the height in pixels.
    pub fn height(&self) -> usize {
        self.height
    }

    /// Returns whether the device is known to access the pixels without a copy. If not, the driver
    /// may copy them before and after each host access.
    pub fn is_zero_copy(&self) -> bool {
        self.buffer.is_zero_copy()
    }

    /// Returns whether every command on the image is complete, without waiting.
    ///
    /// # Errors
    /// The errors of [`Buffer::is_ready`], such as [`Error::DeviceFailed`].
    pub fn is_ready(&self) -> Result<bool> {
        self.buffer.is_ready()
    }

    /// Sets the name that identifies the image in [reports](Arena::report) and errors.
    #[must_use]
    pub fn label(self, label: impl Into<Cow<'static, str>>) -> Self {
        let buffer = self.buffer.label(label);
        Self { buffer, ..self }
    }

    /// Waits for the commands that write the image, and returns its pixels. Several threads may
    /// read at the same time.
    ///
    /// # Errors
    /// [`Error::Image`] if the driver maps the image with an unexpected row pitch, and the errors
    /// of [`Buffer::read`].
    #[doc(alias("map", "clEnqueueMapImage", "clEnqueueReadImage"))]
    pub fn read(&self) -> Result<ImgRef<'_, P>> {
        let (pixels, stride) = self.map_to_host(MapMode::Read)?;
        // SAFETY: the pixels are mapped, initialised and aligned, and nothing writes them while
        // `self` is borrowed.
        let pixels = unsafe { &*pixels };
        Ok(Img::new_stride(pixels, self.width, self.height, stride))
    }

    /// Waits for all commands on the image, and returns its pixels for writing.
    ///
    /// # Errors
    /// [`Error::Image`] if the driver maps the image with an unexpected row pitch, and the errors
    /// of [`Buffer::write`].
    #[doc(alias("map", "clEnqueueMapImage", "clEnqueueWriteImage"))]
    pub fn write(&mut self) -> Result<ImgRefMut<'_, P>> {
        self.buffer.move_to_idle_range();
        let (pixels, stride) = self.map_to_host(MapMode::ReadWrite)?;
        // SAFETY: the pixels are mapped, initialised and aligned, and their commands are complete.
        // `self` stays borrowed exclusively.
        let pixels = unsafe { &mut *pixels };
        Ok(Img::new_stride(pixels, self.width, self.height, stride))
    }

    /// Lends the image to `queue`, under the rules of [`Buffer::lend`]. The loan's `cl_mem` is the
    /// image object.
    ///
    /// # Errors
    /// The errors of [`Buffer::lend`], such as [`Error::ForeignContext`].
    #[doc(alias = "cl_mem")]
    pub fn lend(&mut self, queue: &CommandQueue) -> Result<Lent<'_, u8>> {
        self.buffer.lend(queue)
    }

    /// Lends the image to `queue` for commands that only read it, as [`Buffer::lend_read_only`]
    /// does.
    ///
    /// # Errors
    /// The errors of [`Buffer::lend`], such as [`Error::ForeignContext`].
    pub fn lend_read_only(&self, queue: &CommandQueue) -> Result<Lent<'_, u8>> {
        self.buffer.lend_read_only(queue)
    }

    pub(crate) fn get_view(&self) -> BufferView<'_> {
        self.buffer.get_view()
    }

    /// Returns the memory from the first pixel to the last, and the row stride in pixels.
    fn map_to_host(&self, mode: MapMode) -> Result<(*mut [P], usize)> {
        let allocation = self.buffer.allocation.as_ref().ok_or(Error::EmptyBuffer)?;
        let mapped = allocation.acquire_host_access(allocation.get_buffer_range(), mode)?;
        check_alignment(mapped.address as u64, align_of::<P>())?;
        let row_pitch = if allocation.is_host_memory() {
            self.buffer.len() / self.height
        } else {
            mapped.row_pitch as usize
        };
        let stride = row_pitch / size_of::<P>();
        // A read in place has no map, and reports a row pitch of 0.
        let is_expected_pitch =
            mapped.row_pitch == 0 || mapped.row_pitch as usize == stride * size_of::<P>();
        if stride < self.width || !is_expected_pitch {
            return Err(Error::Image {
                width: self.width,
                height: self.height,
                reason: format!(
                    "the driver mapped it with an unexpected row pitch of {} bytes",
                    mapped.row_pitch
                ),
            });
        }
        let len = stride * (self.height - 1) + self.width;
        Ok((
            std::ptr::slice_from_raw_parts_mut(mapped.address as *mut P, len),
            stride,
        ))
    }
}

impl<P: Pod> fmt::Debug for Image<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (pixel, address) = (
            std::any::type_name::<P>(),
            self.buffer.get_current_address(),
        );
        write!(
            f,
            "Image({} by {} of {pixel} at {address:#x})",
            self.width, self.height
        )
    }
}
