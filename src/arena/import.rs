//! Allocations over memory from outside the arena, which do not count against its capacity.

use super::{Arena, OwnedAllocation};
use crate::allocator::ImportOwner;
use crate::device::{AllocationDescriptor, DeviceInfo, DriverWorkarounds};
use crate::error::{Error, Result};
use crate::host::{HostRange, get_page_size};
use crate::opencl::ObjectKey;
use crate::report::Bytes;
use crate::sync::Origin;

pub(crate) struct ImportDescriptor {
    pub(crate) segment_range: HostRange,
    /// The buffer's bytes, which lie within `segment_range`.
    pub(crate) buffer_range: HostRange,
    pub(crate) is_read_only: bool,
    pub(crate) image: Option<ImportedImage>,
}

#[derive(Clone, Copy)]
pub(crate) struct ImportedImage {
    pub(crate) key: ObjectKey,
    /// The number of unused pixels after each row.
    pub(crate) row_padding: u16,
    /// The distance between the starts of two rows, in pixels.
    pub(crate) stride: usize,
}

impl Arena {
    /// Wraps the descriptor's memory in an allocation. Calls `take_owner` only on success.
    ///
    /// # Safety
    /// The owner must keep `segment_range` allocated and initialised, and nothing else may access
    /// it.
    pub(crate) unsafe fn import_memory(
        &self,
        ImportDescriptor {
            mut segment_range,
            buffer_range,
            is_read_only,
            image,
        }: ImportDescriptor,
        take_owner: impl FnOnce() -> ImportOwner,
    ) -> Result<OwnedAllocation> {
        let allocator = self.get_allocator()?;
        let rules = &self.get_device_context().rules;
        let bytes = buffer_range.bytes;
        if rules
            .workarounds
            .contains(DriverWorkarounds::OVERWRITES_HOST_POINTERS)
        {
            (self.get_device_context().devices.iter())
                .try_for_each(DeviceInfo::check_host_pointers)?;
        }
        if rules.needs_top_level_handle(buffer_range) || image.is_some() {
            segment_range = buffer_range;
        }
        rules.check_allocation_size(AllocationDescriptor::for_buffer(segment_range.bytes, 0))?;
        if !is_read_only
            && rules
                .workarounds
                .contains(DriverWorkarounds::FAULTS_AFTER_FAILED_PIN)
        {
            check_private_mapping(buffer_range)?;
        }
        let copy_reason = (self.get_copy_reason(segment_range, is_read_only))
            .map(str::to_owned)
            .or_else(|| self.get_image_copy_reason(image?, buffer_range));
        let is_zero_copy = rules.is_zero_copy && copy_reason.is_none();
        match copy_reason {
            Some(reason) if rules.requires_zero_copy => {
                return Err(Error::Import { bytes, reason });
            }
            Some(reason) => log::warn!("an import of {} may be copied: {reason}", Bytes(bytes)),
            None => {}
        }
        let origin = Origin::Import {
            is_zero_copy,
            is_read_only,
            row_padding: image.map_or(0, |image| image.row_padding),
        };
        let object = image.map_or_default(|image| image.key);
        // SAFETY: the owner keeps `segment_range` allocated and initialised, and nothing else
        // accesses it.
        let handle =
            unsafe { allocator.import([segment_range, buffer_range], object, origin, take_owner) };
        let handle = handle.map_err(|error| match error {
            Error::NotZeroCopy { .. } => Error::Import {
                bytes,
                reason: "the driver cannot pin the range, and copies it".to_owned(),
            },
            error => error,
        })?;
        Ok(OwnedAllocation::with_fixed_address(self, handle))
    }

    /// Whether the device is known to access a mapped file without a copy.
    pub(crate) fn is_zero_copy_for_files(&self) -> bool {
        self.get_device_context().rules.is_zero_copy
            && self
                .get_copy_reason((0..get_page_size()).into(), true)
                .is_none()
    }

    fn get_image_copy_reason(&self, image: ImportedImage, range: HostRange) -> Option<String> {
        let rules = &self.get_device_context().rules;
        if !rules.is_zero_copy {
            None
        } else if !rules.images.supports_image_from_buffer {
            Some("this driver cannot create an image from a buffer".to_owned())
        } else if !rules.images.allows_buffer_stride(image.stride) {
            Some(format!(
                "the row pitch of {} pixels is not a multiple of CL_DEVICE_IMAGE_PITCH_ALIGNMENT",
                image.stride
            ))
        } else if !range.address.is_multiple_of(get_page_size()) {
            Some(format!(
                "the image's address {:#x} is not aligned to the page size of {} bytes",
                range.address,
                get_page_size()
            ))
        } else {
            None
        }
    }

    /// A driver that is zero-copy for the arena's pages may still copy other memory, and does not
    /// report it.
    fn get_copy_reason(&self, range: HostRange, is_read_only: bool) -> Option<&'static str> {
        let context = self.get_device_context();
        if !context.rules.is_zero_copy {
            None
        } else if !context
            .devices
            .iter()
            .all(DeviceInfo::is_zero_copy_for_host_memory)
        {
            Some("this driver is zero-copy only for memory that it allocates")
        } else if is_read_only && !context.rules.is_cpu {
            Some("GPU drivers may copy the read-only pages of a file")
        } else if context.rules.may_copy_segments() {
            // The allocator probes the new segment instead.
            None
        } else {
            context.rules.get_copy_reason(range)
        }
    }
}

/// Rejects every shared mapping. Linux cannot pin a shared mapping of a file, and the `region`
/// crate cannot distinguish that from other shared memory.
fn check_private_mapping(range: HostRange) -> Result<()> {
    let is_private =
        region::query_range(range.address as *const u8, range.bytes).is_ok_and(|mut regions| {
            regions.all(|region| region.is_ok_and(|region| !region.is_shared()))
        });
    is_private.ok_or_else(|| Error::Import {
        bytes: range.bytes,
        reason: "the range is in a shared mapping, which can fault the GPU under zink on NVIDIA's \
                 Vulkan driver, so only private memory can be imported"
            .to_owned(),
    })
}
