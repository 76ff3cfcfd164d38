//! Allocation descriptors, and the rules that lay them out in pages.

use super::{DeviceInfo, DriverWorkarounds, Sharing};
use crate::error::{Error, Result};
use crate::host::{Backing, GuardMode, HostRange, get_page_size};
use crate::opencl::{ImageLimits, ObjectKey};

/// The size of OpenCL C's largest type.
const MIN_ALIGNMENT: usize = 128;
const MAX_ALIGNMENT: usize = 1 << 30;
const MIN_RED_ZONE_BYTES: usize = 512;

/// A GPU's driver shares a buffer that starts on a page, if its size is a multiple of this.
const SHARED_SIZE_MULTIPLE: usize = 64;

/// The limit on a pooled segment's size under [`DriverWorkarounds::WALKS_SEGMENT_PAGES`].
const MAX_WALKED_SEGMENT_BYTES: usize = 256 << 20;

/// With these workarounds, a dedicated segment covers exactly its buffer's bytes, and is that
/// buffer's handle.
const EXACT_SEGMENT_WORKAROUNDS: DriverWorkarounds =
    DriverWorkarounds::CHECKS_SEGMENT_BOUNDS.union(DriverWorkarounds::COPIES_UNPINNED_SEGMENTS);

/// The size, alignment and object type of a request. Allocations with equal descriptors are
/// interchangeable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AllocationDescriptor {
    pub(crate) bytes: usize,
    /// A power of two above the default alignment, or 0 for the default.
    pub(crate) alignment: u32,
    pub(crate) object: ObjectKey,
}

impl AllocationDescriptor {
    #[inline(always)]
    pub(crate) fn for_buffer(bytes: usize, alignment: u32) -> Self {
        Self {
            bytes,
            alignment,
            object: ObjectKey::default(),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum SizeClass {
    /// A chunk of a slab, with its size in bytes.
    SlabChunk(usize),
    /// Whole pages, with their total size in bytes.
    Pages(usize),
}

/// The layout rules that satisfy every device of a context. Sizes are in bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct LayoutRules {
    pub(crate) is_zero_copy: bool,
    pub(crate) requires_zero_copy: bool,
    /// Whether segments wrap the arena's pages. If not, the driver allocates them, and their
    /// contents are lost when they are destroyed.
    pub(crate) is_host_memory: bool,
    /// Whether every device is the host's processor.
    pub(crate) is_cpu: bool,
    /// Whether the devices only dereference host addresses, and so neither pin nor copy pages.
    pub(crate) has_direct_access: bool,
    /// The sub-buffer alignment that satisfies every device.
    pub(crate) alignment: usize,
    pub(crate) images: ImageLimits,
    pub(crate) workarounds: DriverWorkarounds,
    max_segment_bytes: usize,
    /// 0 if every allocation needs a dedicated segment.
    pub(crate) max_pooled_segment_bytes: usize,
    /// The minimum size of the red zone on each side of a buffer, or 0 without guards.
    red_zone_bytes: usize,
    has_slabs: bool,
    /// Whether an allocation has an inaccessible page at each end, outside its segment.
    pub(crate) has_guard_pages: bool,
}

impl LayoutRules {
    pub(crate) fn new(devices: &[DeviceInfo], has_guards: bool, backing: Backing) -> Self {
        let is_zero_copy = (devices.iter())
            .all(|device| device.sharing_on(backing).is_ok_and(Sharing::is_zero_copy));
        let workarounds: DriverWorkarounds =
            devices.iter().map(DeviceInfo::get_workarounds).collect();
        let alignments = devices.iter().map(|device| device.alignment);
        let alignment = alignments.fold(MIN_ALIGNMENT, usize::max);
        let max_allocation = devices.iter().map(|device| device.max_allocation).min();
        let max_segment_bytes =
            Self::for_default_gpu(max_allocation.unwrap_or(0)).max_segment_bytes;
        let is_cpu = devices.iter().all(|device| device.is_cpu);
        let is_host_memory = backing != Backing::Driver;
        // A driver that copies can crash when threads use sub-buffers of one segment.
        let can_pool = !has_guards
            && is_zero_copy
            && !workarounds.intersects(
                DriverWorkarounds::CHECKS_SEGMENT_BOUNDS
                    | DriverWorkarounds::MISPLACES_SUB_BUFFER_ARGS,
            );
        let max_pooled_segment_bytes = match devices {
            _ if !can_pool || alignment > get_page_size() => 0,
            [_] if workarounds.contains(DriverWorkarounds::WALKS_SEGMENT_PAGES) => {
                max_segment_bytes.min(MAX_WALKED_SEGMENT_BYTES)
            }
            [_] => max_segment_bytes,
            // Drivers move a whole segment between devices.
            _ => 0,
        };
        // After a red zone of one page the buffer is page-aligned, so a top-level handle is
        // zero-copy.
        let min_red_zone_bytes =
            if workarounds.contains(DriverWorkarounds::DOUBLES_SUB_BUFFER_OFFSET) {
                get_page_size()
            } else {
                MIN_RED_ZONE_BYTES
            };
        Self {
            is_zero_copy,
            requires_zero_copy: false,
            is_host_memory,
            is_cpu,
            has_direct_access: is_cpu
                && !workarounds.contains(DriverWorkarounds::IMPORTS_WHOLE_PAGES),
            alignment,
            images: ImageLimits::intersect(devices.iter().map(|device| device.images)),
            workarounds,
            max_segment_bytes,
            max_pooled_segment_bytes,
            red_zone_bytes: usize::from(has_guards) * alignment.max(min_red_zone_bytes),
            has_slabs: can_pool && !workarounds.intersects(EXACT_SEGMENT_WORKAROUNDS),
            // Only a CPU device's accesses go through the process's own page tables.
            has_guard_pages: has_guards && is_cpu && is_host_memory,
        }
    }

    /// Returns the rules for a zero-copy GPU with the minimum alignment.
    pub(crate) fn for_default_gpu(max_allocation: usize) -> Self {
        // With this limit, sums of sizes cannot overflow.
        let max_segment_bytes =
            max_allocation.min(isize::MAX as usize) / get_page_size() * get_page_size();
        Self {
            is_zero_copy: true,
            is_host_memory: true,
            alignment: MIN_ALIGNMENT,
            max_segment_bytes,
            max_pooled_segment_bytes: max_segment_bytes,
            has_slabs: true,
            ..Self::default()
        }
    }

    /// Whether the dedicated segment of a buffer over `range` must cover exactly that range.
    pub(crate) fn needs_top_level_handle(&self, range: HostRange) -> bool {
        self.workarounds.intersects(EXACT_SEGMENT_WORKAROUNDS)
            || (self.workarounds).contains(DriverWorkarounds::REJECTS_UNALIGNED_ADDRESSES)
                && !range.address.is_multiple_of(self.alignment)
    }

    /// Whether unrelated buffers can be in one segment.
    pub(crate) fn shares_segments(&self) -> bool {
        self.has_slabs || self.max_pooled_segment_bytes > 0
    }

    /// Whether the driver may copy a segment although the device is zero-copy.
    pub(crate) fn may_copy_segments(&self) -> bool {
        self.is_zero_copy
            && (self.workarounds).contains(DriverWorkarounds::COPIES_UNPINNED_SEGMENTS)
    }

    /// Whether a zero-copy driver can share a top-level buffer that starts at `address`.
    pub(crate) fn can_share_from(&self, address: usize) -> bool {
        address.is_multiple_of(if self.has_direct_access {
            self.alignment
        } else {
            get_page_size()
        })
    }

    /// Returns why a zero-copy driver may still copy a top-level buffer over `range`, or `None` if
    /// it shares that range.
    pub(crate) fn get_copy_reason(&self, range: HostRange) -> Option<&'static str> {
        let reason = match (self.has_direct_access, self.is_cpu) {
            (true, _) => "the address must be a multiple of `Arena::alignment`",
            (_, true) => "this driver needs a page-aligned address",
            _ => {
                "GPU drivers need a page-aligned address and a size that is a multiple of 64 bytes"
            }
        };
        let has_shared_size = self.is_cpu || range.bytes.is_multiple_of(SHARED_SIZE_MULTIPLE);
        (!self.can_share_from(range.address) || !has_shared_size).then_some(reason)
    }

    /// Validates a requested `alignment`, and converts it to an
    /// [`AllocationDescriptor::alignment`].
    pub(crate) fn encode_alignment(&self, alignment: usize) -> Result<u32> {
        if !alignment.is_power_of_two() || alignment > MAX_ALIGNMENT {
            return Err(Error::BadAlignment { alignment });
        }
        // A segment is only page-aligned, even if the device needs a larger alignment for offsets
        // in it.
        let is_default = alignment <= self.alignment.min(get_page_size());
        Ok(if is_default { 0 } else { alignment as u32 })
    }

    /// Returns the size of a buffer with the default alignment that occupies as many bytes as
    /// `descriptor`.
    pub(crate) fn get_equivalent_buffer_bytes(&self, descriptor: AllocationDescriptor) -> usize {
        let min_bytes = (descriptor.alignment as usize).min(get_page_size());
        descriptor
            .bytes
            .saturating_add(self.get_padding_bytes(descriptor))
            .max(min_bytes)
    }

    #[inline]
    pub(crate) fn has_guards(&self) -> bool {
        self.red_zone_bytes > 0
    }

    /// A raw buffer is its own segment, and some drivers create an image at the start of its
    /// segment, ignoring the sub-buffer's offset. On the driver backing, both can have a separate
    /// driver allocation while their range is in a pooled segment.
    #[inline]
    pub(crate) fn needs_dedicated_segment(&self, descriptor: AllocationDescriptor) -> bool {
        !descriptor.object.is_sub_buffer() && self.is_host_memory
    }

    /// Returns the descriptor of a raw buffer of at least `bytes` that a zero-copy driver can
    /// share.
    pub(crate) fn describe_raw(&self, bytes: usize, object: ObjectKey) -> AllocationDescriptor {
        let is_rounded = self.is_zero_copy && !self.is_cpu;
        let rounded_bytes = bytes.checked_next_multiple_of(SHARED_SIZE_MULTIPLE);
        AllocationDescriptor {
            bytes: rounded_bytes.filter(|_| is_rounded).unwrap_or(bytes),
            alignment: get_page_size() as u32,
            object,
        }
    }

    pub(crate) fn get_guard_mode(&self) -> GuardMode {
        match (self.has_guards(), self.has_guard_pages) {
            (false, _) => GuardMode::Off,
            (true, false) => GuardMode::FillPatterns,
            (true, true) => GuardMode::GuardPages,
        }
    }

    /// Returns a buffer's offset from the start of its first page, up to `max_offset`. On a CPU,
    /// page-aligned arrays of equal size compete for cache sets, and glibc copies from them slowly.
    pub(crate) fn compute_cache_color_offset(
        &self,
        buffer_index: usize,
        max_offset: usize,
    ) -> usize {
        match max_offset / self.alignment {
            color_count @ 1.. if self.has_direct_access && self.has_slabs => {
                (1 + buffer_index % color_count) * self.alignment
            }
            _ => 0,
        }
    }

    /// Returns the size of the segments that a large arena is split into.
    pub(crate) fn get_max_contiguous_bytes(&self) -> usize {
        match self.max_pooled_segment_bytes {
            0 => self.max_segment_bytes,
            bytes => bytes,
        }
    }

    pub(crate) fn get_max_buffer_bytes(&self) -> usize {
        self.max_segment_bytes
            .saturating_sub(2 * self.red_zone_bytes)
    }

    /// Fails if `descriptor` needs a segment above the devices' maximum allocation size.
    #[inline]
    pub(crate) fn check_allocation_size(&self, descriptor: AllocationDescriptor) -> Result<()> {
        match self.get_padded_bytes(descriptor) {
            padded_bytes if padded_bytes <= self.max_segment_bytes => Ok(()),
            padded_bytes => Err(Error::ExceedsMaxAllocation {
                requested: descriptor.bytes,
                max: self.get_max_buffer_bytes().min(
                    self.max_segment_bytes
                        .saturating_sub(padded_bytes - descriptor.bytes),
                ),
            }),
        }
    }

    /// Returns the size of the largest buffer that fits in `bytes` of pages.
    pub(crate) fn get_usable_bytes(&self, bytes: usize) -> usize {
        let guard_page_bytes = 2 * usize::from(self.has_guard_pages) * get_page_size();
        bytes.saturating_sub(guard_page_bytes + 2 * self.red_zone_bytes)
    }

    #[inline]
    pub(crate) fn get_size_class(&self, descriptor: AllocationDescriptor) -> SizeClass {
        let chunk_bytes = descriptor
            .bytes
            .max(self.alignment)
            .max(descriptor.alignment as usize);
        if chunk_bytes <= get_page_size() / 2 && self.has_slabs {
            SizeClass::SlabChunk(chunk_bytes.next_power_of_two())
        } else {
            SizeClass::Pages(self.compute_page_range_bytes(descriptor))
        }
    }

    /// Returns the size of the whole pages that `descriptor` occupies, including guard pages.
    #[inline]
    pub(crate) fn compute_page_range_bytes(&self, descriptor: AllocationDescriptor) -> usize {
        let extra_bytes =
            2 * usize::from(self.has_guard_pages) * get_page_size() + get_page_size() - 1;
        self.get_padded_bytes(descriptor)
            .saturating_add(extra_bytes)
            & !(get_page_size() - 1)
    }

    /// Returns the padding that the alignment of `descriptor` adds.
    #[inline]
    pub(crate) fn get_padding_bytes(&self, descriptor: AllocationDescriptor) -> usize {
        if descriptor.alignment == 0 {
            return 0;
        }
        let alignment = descriptor.alignment as usize;
        let buffer_offset = self
            .red_zone_bytes
            .next_multiple_of(alignment.min(get_page_size()));
        buffer_offset - self.red_zone_bytes + alignment.saturating_sub(get_page_size())
    }

    /// Returns the segment size that `descriptor` needs at any page-aligned address.
    #[inline]
    fn get_padded_bytes(&self, descriptor: AllocationDescriptor) -> usize {
        let extra_bytes = self.get_padding_bytes(descriptor) + 2 * self.red_zone_bytes;
        descriptor.bytes.saturating_add(extra_bytes)
    }

    /// Returns the buffer's range in an allocation that starts at `address`, after any guard page.
    #[inline]
    pub(crate) fn compute_buffer_range(
        &self,
        descriptor: AllocationDescriptor,
        address: usize,
    ) -> HostRange {
        let mask = descriptor.alignment.saturating_sub(1) as usize;
        HostRange {
            address: (address + self.red_zone_bytes + mask) & !mask,
            bytes: descriptor.bytes,
        }
    }
}

impl SizeClass {
    /// Returns the size of the pages that the allocation needs if no existing slab has a free
    /// chunk.
    #[inline]
    pub(crate) fn get_page_range_bytes(self) -> usize {
        match self {
            Self::SlabChunk(_) => get_page_size(),
            Self::Pages(bytes) => bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_pooled_segments_only_on_amdgpu() {
        for (name, expected_bytes) in [
            (
                "AMD Radeon Graphics (radeonsi, renoir, ACO)",
                MAX_WALKED_SEGMENT_BYTES,
            ),
            (
                "zink Vulkan 1.4(AMD Radeon Graphics (RADV RENOIR))",
                MAX_WALKED_SEGMENT_BYTES,
            ),
            ("Mesa Intel(R) Xe Graphics (TGL GT2)", 1 << 30),
            ("zink Vulkan 1.4(NVIDIA H200 (NVIDIA_PROPRIETARY))", 1 << 30),
        ] {
            let device = DeviceInfo {
                driver: "rusticl 25.0".to_owned(),
                vendor: "Mesa".to_owned(),
                name: name.to_owned(),
                is_gpu: true,
                max_allocation: 1 << 30,
                ..crate::default_device().unwrap()
            };
            let rules = LayoutRules::new(&[device], false, Backing::Heap);
            let expected_bytes = usize::from(rules.is_zero_copy) * expected_bytes;
            assert_eq!(rules.max_pooled_segment_bytes, expected_bytes, "{name}");
        }
    }
}
