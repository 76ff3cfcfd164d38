//! The layout of a 2D image, and its OpenCL object.

use std::ffi::c_void;
use std::ptr;

use opencl_sys::*;

use super::MemObject;
use crate::error::{Error, Result};

/// Intel's GPU driver is zero-copy only if the row pitch is a multiple of this.
const MIN_ROW_ALIGNMENT_BYTES: usize = 64;

/// A device's limits for 2D images. Sizes are in pixels.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ImageLimits {
    /// The maximum width and height, both 0 on a device without image support.
    max_size: [usize; 2],
    pitch_alignment: usize,
    /// Whether an image can be created from a buffer (`cl_khr_image2d_from_buffer`).
    pub(crate) supports_image_from_buffer: bool,
}

/// The kind of an allocation's `cl_mem`, packed into 32 bits to keep a request small. The key of a
/// sub-buffer is 0, and the key of an image encodes its format and width.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ObjectKey(u32);

/// The format, size and row pitch of an image.
#[derive(Clone, Copy)]
pub(crate) struct ImageLayout {
    format: cl_image_format,
    pub(crate) width: usize,
    pub(crate) height: usize,
    /// In bytes.
    pub(crate) row_pitch: usize,
}

impl ImageLimits {
    /// # Safety
    /// `device` is valid.
    pub(crate) unsafe fn query(device: cl_device_id) -> Result<Self> {
        // SAFETY: `device` is valid.
        unsafe {
            let has_images: u32 = query!(clGetDeviceInfo(device, CL_DEVICE_IMAGE_SUPPORT))?;
            let extensions: String = query!(clGetDeviceInfo(device, CL_DEVICE_EXTENSIONS))?;
            let version: String = query!(clGetDeviceInfo(device, CL_DEVICE_VERSION))?;
            let has_extension = extensions.contains("cl_khr_image2d_from_buffer")
                || version.starts_with("OpenCL 2.");
            let query_max_size = |property| match has_images {
                0 => Ok(0),
                _ => query!(clGetDeviceInfo(device, property)),
            };
            let pitch_alignment: u32 = if has_extension {
                query!(clGetDeviceInfo(device, CL_DEVICE_IMAGE_PITCH_ALIGNMENT))?
            } else {
                0
            };
            Ok(Self {
                max_size: [
                    query_max_size(CL_DEVICE_IMAGE2D_MAX_WIDTH)?,
                    query_max_size(CL_DEVICE_IMAGE2D_MAX_HEIGHT)?,
                ],
                pitch_alignment: pitch_alignment as usize,
                supports_image_from_buffer: pitch_alignment > 0,
            })
        }
    }

    pub(crate) fn disable_image_from_buffer(&mut self) {
        (self.supports_image_from_buffer, self.pitch_alignment) = (false, 0);
    }

    /// Returns the limits that satisfy all of `limits`.
    pub(crate) fn intersect(limits: impl Iterator<Item = Self>) -> Self {
        let unrestricted = Self {
            max_size: [ObjectKey::MAX_WIDTH; 2],
            pitch_alignment: 1,
            supports_image_from_buffer: true,
        };
        limits.fold(unrestricted, |left, right| Self {
            max_size: [0, 1].map(|axis| left.max_size[axis].min(right.max_size[axis])),
            pitch_alignment: left.pitch_alignment.max(right.pitch_alignment),
            supports_image_from_buffer: left.supports_image_from_buffer
                && right.supports_image_from_buffer,
        })
    }

    /// Validates an image whose host pixel type has `pixel_bytes`, and returns its key and its size
    /// in bytes.
    pub(crate) fn validate_image(
        &self,
        [width, height]: [usize; 2],
        format: cl_image_format,
        pixel_bytes: usize,
    ) -> Result<(ObjectKey, usize)> {
        let [max_width, max_height] = self.max_size;
        let reason = match get_pixel_bytes(format) {
            _ if max_width == 0 => "the device does not support images; use a buffer".to_owned(),
            _ if !(1..=max_width).contains(&width) || !(1..=max_height).contains(&height) => {
                format!("the device allows 1 by 1 to {max_width} by {max_height} pixels")
            }
            None => format!(
                "channel order {:#x} with channel type {:#x} is not a known image format",
                format.image_channel_order, format.image_channel_data_type
            ),
            Some(bytes) if bytes != pixel_bytes => {
                format!(
                    "its format has pixels of {bytes} bytes, but the Rust type has {pixel_bytes}"
                )
            }
            Some(bytes) => {
                let image_bytes = self.compute_row_pitch(width, bytes).saturating_mul(height);
                return Ok((ObjectKey::new(width, format), image_bytes));
            }
        };
        Err(Error::Image {
            width,
            height,
            reason,
        })
    }

    /// Returns the layout of an image of `bytes`, or `None` if `key` is a buffer's. `row_padding`
    /// is the padding of an imported image, in pixels.
    #[inline]
    pub(crate) fn compute_layout(
        &self,
        key: ObjectKey,
        bytes: usize,
        row_padding: Option<usize>,
    ) -> Option<ImageLayout> {
        let (width, format) = key.is_image().then(|| key.unpack())?;
        let pixel_bytes = get_pixel_bytes(format)?;
        let row_pitch = match row_padding {
            Some(padding) => (width + padding) * pixel_bytes,
            None => self.compute_row_pitch(width, pixel_bytes),
        };
        Some(ImageLayout {
            format,
            width,
            height: bytes / row_pitch,
            row_pitch,
        })
    }

    /// Returns whether an image created from a buffer can have a row stride of `stride` pixels.
    pub(crate) fn allows_buffer_stride(&self, stride: usize) -> bool {
        self.supports_image_from_buffer && stride.is_multiple_of(self.pitch_alignment)
    }

    fn compute_row_pitch(&self, width: usize, pixel_bytes: usize) -> usize {
        let alignment = self
            .pitch_alignment
            .max(MIN_ROW_ALIGNMENT_BYTES / pixel_bytes);
        width.next_multiple_of(alignment) * pixel_bytes
    }
}

impl ObjectKey {
    const MAX_WIDTH: usize = (1 << 22) - 1;

    /// A raw buffer, which is not a sub-buffer. No image has this key, since it encodes a width of
    /// 0.
    pub(crate) const RAW_BUFFER: Self = Self(1);
    /// A raw buffer for unknown queues. It must not come from the cache, whose entries may be in
    /// flight.
    pub(crate) const UNCACHED_RAW_BUFFER: Self = Self(2);

    #[inline]
    pub(crate) fn is_raw(self) -> bool {
        matches!(self, Self::RAW_BUFFER | Self::UNCACHED_RAW_BUFFER)
    }

    #[inline]
    pub(crate) fn is_image(self) -> bool {
        self.0 > Self::UNCACHED_RAW_BUFFER.0
    }

    #[inline]
    pub(crate) fn is_sub_buffer(self) -> bool {
        self.0 == 0
    }

    fn new(width: usize, format: cl_image_format) -> Self {
        let order = format.image_channel_order - CL_R;
        Self((width as u32) << 10 | order << 5 | (format.image_channel_data_type - CL_SNORM_INT8))
    }

    fn unpack(self) -> (usize, cl_image_format) {
        let format = cl_image_format {
            image_channel_order: CL_R + (self.0 >> 5 & 31),
            image_channel_data_type: CL_SNORM_INT8 + (self.0 & 31),
        };
        (self.0 as usize >> 10, format)
    }
}

#[expect(non_upper_case_globals, reason = "these are OpenCL's names")]
fn get_pixel_bytes(format: cl_image_format) -> Option<usize> {
    let (order, data_type) = (format.image_channel_order, format.image_channel_data_type);
    let channel_count = match (order, data_type) {
        (CL_RGB | CL_RGBx, CL_UNORM_SHORT_565 | CL_UNORM_SHORT_555) => return Some(2),
        (CL_RGB | CL_RGBx, CL_UNORM_INT_101010) | (CL_RGBA, CL_UNORM_INT_101010_2) => {
            return Some(4);
        }
        (CL_R | CL_A | CL_INTENSITY | CL_LUMINANCE | CL_DEPTH, _) => 1,
        (CL_RG | CL_RA, _) => 2,
        (CL_RGBA | CL_BGRA | CL_ARGB | CL_ABGR | CL_sRGBA | CL_sBGRA | CL_sRGBx, _) => 4,
        _ => return None,
    };
    match data_type {
        CL_SNORM_INT8 | CL_UNORM_INT8 | CL_SIGNED_INT8 | CL_UNSIGNED_INT8 => Some(channel_count),
        CL_SNORM_INT16 | CL_UNORM_INT16 | CL_SIGNED_INT16 | CL_UNSIGNED_INT16 | CL_HALF_FLOAT => {
            Some(2 * channel_count)
        }
        CL_SIGNED_INT32 | CL_UNSIGNED_INT32 | CL_FLOAT => Some(4 * channel_count),
        _ => None,
    }
}

/// The storage of an image's pixels.
pub(crate) enum PixelStorage<'a> {
    Buffer(&'a MemObject),
    /// Host memory at this address.
    Host(usize),
    /// Zeroed memory that the driver allocates.
    Driver,
}

impl ImageLayout {
    /// # Safety
    /// `context` is valid. With host storage, the image's bytes are initialised, overlap no other
    /// segment, and stay allocated until the driver has destroyed the image.
    pub(crate) unsafe fn create(
        &self,
        context: cl_context,
        pixels: PixelStorage,
    ) -> Result<MemObject> {
        let null = ptr::null_mut();
        let zeros;
        let (flags, buffer, host, row_pitch) = match pixels {
            PixelStorage::Buffer(buffer) => (0, buffer.as_raw(), null, self.row_pitch),
            PixelStorage::Host(address) => (
                CL_MEM_USE_HOST_PTR,
                null,
                address as *mut c_void,
                self.row_pitch,
            ),
            PixelStorage::Driver => {
                zeros = vec![0u8; self.row_pitch * self.height];
                let flags = CL_MEM_ALLOC_HOST_PTR | CL_MEM_COPY_HOST_PTR;
                // With an explicit row pitch, rusticl maps with that pitch but allocates too few
                // bytes.
                (flags, null, zeros.as_ptr() as *mut c_void, 0)
            }
        };
        let descriptor = cl_image_desc {
            image_type: CL_MEM_OBJECT_IMAGE2D,
            image_width: self.width,
            image_height: self.height,
            image_depth: 1,
            image_array_size: 1,
            image_row_pitch: row_pitch,
            image_slice_pitch: 0,
            num_mip_levels: 0,
            num_samples: 0,
            buffer,
        };
        let (flags, format) = (flags | CL_MEM_READ_WRITE, &self.format);
        // SAFETY: `context` is valid. `host` is null, or `zeros`, which is copied during the call,
        // or host storage that outlives the image.
        match unsafe { create!(clCreateImage(context, flags, format, &descriptor, host)) } {
            // SAFETY: `clCreateImage` returned a new reference.
            Ok(image) => unsafe { MemObject::from_raw(image) },
            Err(Error::Driver {
                code: CL_IMAGE_FORMAT_NOT_SUPPORTED | CL_INVALID_IMAGE_FORMAT_DESCRIPTOR,
                ..
            }) => Err(Error::Image {
                width: self.width,
                height: self.height,
                reason: format!(
                    "the device does not support channel order {:#x} with channel type {:#x}",
                    format.image_channel_order, format.image_channel_data_type
                ),
            }),
            Err(error) => Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pads_rows_to_pitch_alignment_and_64_bytes() {
        let format = cl_image_format {
            image_channel_order: CL_ABGR,
            image_channel_data_type: CL_HALF_FLOAT,
        };
        for (pitch_alignment, row_pitch) in [(1, 104 * 8), (256, 256 * 8)] {
            let limits = ImageLimits {
                max_size: [16384; 2],
                pitch_alignment,
                supports_image_from_buffer: true,
            };
            let (key, bytes) = limits.validate_image([100, 7], format, 8).unwrap();
            let layout = limits.compute_layout(key, bytes, None).unwrap();
            assert_eq!((layout.width, layout.height), (100, 7));
            assert_eq!((layout.row_pitch, bytes), (row_pitch, 7 * row_pitch));
            assert_eq!(layout.format.image_channel_order, CL_ABGR);
            assert_eq!(layout.format.image_channel_data_type, CL_HALF_FLOAT);
        }
    }
}
