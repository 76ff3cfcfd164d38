//! A vector's memory: its growth policy, and the spare capacity that the allocator may reclaim.
//!
//! In each method, `len` is the number of leading elements that must be preserved.

use std::borrow::Cow;
use std::ops::Range;

use bytemuck::Pod;

use crate::allocator::CallSite;
use crate::arena::{Arena, OwnedAllocation};
use crate::buffer::{Buffer, Slice, compute_size_bytes};
use crate::device::AllocationDescriptor;
use crate::error::Result;
use crate::host::get_page_size;
use crate::opencl::MapMode;

/// Up to this size, copying into another buffer is faster than resizing.
const MAX_COPIED_BYTES: usize = 2 << 20;

/// Where spare capacity cannot be reclaimed, a vector above this size grows by an eighth.
const MAX_DOUBLED_BYTES: usize = 64 << 10;

pub(super) struct Storage<T: Pod> {
    /// Its length is the capacity at the last claim. The allocator may have truncated it since.
    pub(super) buffer: Buffer<T>,
    /// The capacity that the user has reserved.
    reserved_len: usize,
    /// Whether the allocator may truncate `buffer` to the pages that are claimed.
    is_registered: bool,
    arena: Arena,
    site: CallSite,
    label: Option<Cow<'static, str>>,
}

impl<T: Pod> Storage<T> {
    #[inline]
    pub(super) fn new(arena: Arena, site: CallSite) -> Self {
        Self {
            buffer: Buffer::new(None, 0),
            reserved_len: 0,
            is_registered: false,
            arena,
            site,
            label: None,
        }
    }

    pub(super) fn get_capacity(&self) -> usize {
        self.buffer.get_view().get_size_bytes() / size_of::<T>()
    }

    pub(super) fn set_label(&mut self, label: Cow<'static, str>, len: usize) {
        self.unregister_spare_capacity();
        self.label = Some(label);
        self.apply_label();
        self.register_spare_capacity(len);
    }

    /// Prevents the allocator from reclaiming the first `len` elements and the reserved ones.
    /// Returns the number of claimed elements, which is less than `len` if the capacity is.
    #[inline]
    pub(super) fn claim_elements(&mut self, len: usize) -> usize {
        self.set_claim(len, false)
    }

    /// Lets the allocator reclaim the elements after `len`. Returns the number that stay claimed.
    pub(super) fn release_claim_after(&mut self, len: usize) -> usize {
        self.register_spare_capacity(len);
        self.claim_elements(len)
    }

    /// Returns the address of the first element.
    #[inline]
    pub(super) fn map_elements(&mut self, len: usize, mode: MapMode) -> Result<*mut T> {
        self.access_whole_buffer(len, |buffer| {
            if mode != MapMode::Read {
                buffer.move_to_idle_range();
            }
            buffer.map_all(mode).map(|elements| elements.cast())
        })
    }

    pub(super) fn slice(&mut self, len: usize) -> Result<Slice<'_, T>> {
        if let Some(allocation) = &mut self.buffer.allocation {
            allocation.clear_host_readers()?;
        }
        self.buffer.slice(..len)
    }

    pub(super) fn prepare_written_slices(&mut self, len: usize) -> Result<()> {
        if self.arena.get_device_context().rules.has_guards() {
            // The red zone has to follow the last element.
            self.shrink_to(len, 0)?;
        }
        self.access_whole_buffer(len, Buffer::prepare_written_slices)
    }

    /// Fills `range` without mapping the whole buffer. Returns `false` if `range` exceeds the
    /// capacity, or if the buffer is already mapped.
    pub(super) fn fill_unmapped(&mut self, range: Range<usize>, value: T) -> Result<bool> {
        self.access_whole_buffer(range.end, |buffer| {
            if range.end > buffer.len || buffer.is_host_mapped() {
                return Ok(false);
            }
            buffer.fill_range(range, value).map(|()| true)
        })
    }

    pub(super) fn reserve(&mut self, len: usize, additional: usize, is_exact: bool) -> Result<()> {
        let min_len = len.saturating_add(additional);
        let result = self.grow_capacity(len, min_len, is_exact);
        if result.is_ok() {
            self.reserved_len = self.reserved_len.max(min_len);
        }
        self.claim_elements(len);
        result
    }

    /// Makes the capacity at least `min_len`, and claims that much.
    #[inline]
    pub(super) fn grow_capacity(
        &mut self,
        len: usize,
        min_len: usize,
        is_exact: bool,
    ) -> Result<()> {
        if self.claim_elements(min_len) >= min_len {
            return Ok(());
        }
        let min_bytes = compute_size_bytes::<T>(min_len)?;
        let rules = &self.arena.get_allocator()?.context.rules;
        rules.check_allocation_size(AllocationDescriptor::for_buffer(min_bytes, 0))?;
        self.unregister_spare_capacity();
        let mut spare_len = if is_exact {
            0
        } else {
            self.choose_capacity(min_bytes)?.saturating_sub(min_len)
        };
        // On a backing that needs one free range, the largest can be smaller than the free total.
        let result = loop {
            match self.set_capacity(len, min_len + spare_len) {
                Err(error) if error.is_out_of_memory() && spare_len > 0 => spare_len /= 2,
                result => break result,
            }
        };
        self.register_spare_capacity(min_len);
        result
    }

    pub(super) fn shrink_to(&mut self, len: usize, min_capacity: usize) -> Result<()> {
        let capacity = min_capacity.max(len);
        self.reserved_len = self.reserved_len.min(capacity);
        self.unregister_spare_capacity();
        if capacity >= self.buffer.len {
            self.register_spare_capacity(len);
            return Ok(());
        }
        let result = self.set_capacity(len, capacity);
        self.register_spare_capacity(len);
        result.or_else(|error| error.is_out_of_memory().ok_or(error))
    }

    /// Returns the new capacity, in elements, of a vector that needs `min_bytes`.
    #[inline]
    fn choose_capacity(&self, min_bytes: usize) -> Result<usize> {
        let allocator = self.arena.get_allocator()?;
        let (rules, old_bytes) = (&allocator.context.rules, self.buffer.len * size_of::<T>());
        let mut bytes = match old_bytes {
            bytes if bytes <= get_page_size() => (4 * bytes).max(rules.alignment),
            // A growing arena has to commit spare capacity that may never be used.
            bytes if bytes > MAX_COPIED_BYTES && allocator.pages.is_growing() => bytes + bytes / 4,
            bytes if bytes <= MAX_DOUBLED_BYTES || allocator.can_reclaim_spare_capacity() => {
                bytes.saturating_mul(2)
            }
            bytes => bytes + bytes / 8,
        };
        if bytes > get_page_size().max(min_bytes) {
            bytes = bytes.min(min_bytes.saturating_add(allocator.get_max_spare_capacity()));
        }
        bytes = bytes.max(min_bytes);
        if bytes > get_page_size() / 2 {
            bytes = bytes
                .checked_next_multiple_of(get_page_size())
                .unwrap_or(bytes);
        }
        Ok(bytes.min(rules.get_max_buffer_bytes()) / size_of::<T>())
    }

    /// The buffer's spare capacity must not be registered.
    #[inline]
    fn set_capacity(&mut self, len: usize, capacity: usize) -> Result<()> {
        let allocator = self.arena.get_allocator()?;
        let (bytes, old_bytes) = (capacity * size_of::<T>(), self.buffer.len * size_of::<T>());
        let is_resizable =
            (self.buffer.allocation.as_ref()).is_some_and(OwnedAllocation::is_resizable);
        if !is_resizable
            || bytes == 0
            || old_bytes.min(bytes) <= MAX_COPIED_BYTES && allocator.has_unused_bytes(bytes)
        {
            match self.copy_to_new_buffer(len, capacity) {
                Err(error) if is_resizable && error.is_out_of_memory() => {}
                result => return result,
            }
        }
        (self.buffer.allocation.iter_mut()).try_for_each(|allocation| allocation.resize(bytes))?;
        self.buffer.len = capacity;
        Ok(())
    }

    #[inline]
    fn copy_to_new_buffer(&mut self, len: usize, capacity: usize) -> Result<()> {
        // Only a buffer at the start of its pages can be resized.
        let alignment =
            u32::from(capacity * size_of::<T>() > get_page_size() / 2) * get_page_size() as u32;
        let mut new_buffer = self
            .arena
            .alloc_with_call_site(capacity, alignment, self.site)?;
        if len > 0 {
            new_buffer.write()?[..len].copy_from_slice(&self.buffer.write()?[..len]);
        }
        self.buffer = new_buffer;
        self.apply_label();
        Ok(())
    }

    /// Runs `access` while the allocator cannot truncate the buffer.
    #[inline]
    fn access_whole_buffer<R>(
        &mut self,
        len: usize,
        access: impl FnOnce(&mut Buffer<T>) -> R,
    ) -> R {
        self.set_claim(len, true);
        let result = access(&mut self.buffer);
        self.claim_elements(len);
        result
    }

    #[inline]
    fn set_claim(&mut self, len: usize, is_accessed_whole: bool) -> usize {
        let Some(allocation) = self.get_registered_allocation() else {
            return self.buffer.len;
        };
        let bytes = len.max(self.reserved_len).saturating_mul(size_of::<T>());
        let (claimed_bytes, capacity_bytes) = allocation
            .get_shared()
            .claim_pages(bytes, is_accessed_whole);
        self.buffer.len = capacity_bytes / size_of::<T>();
        claimed_bytes / size_of::<T>()
    }

    /// Does nothing unless a whole page is spare.
    #[inline]
    fn register_spare_capacity(&mut self, len: usize) {
        let claimed_bytes = len.max(self.reserved_len).saturating_mul(size_of::<T>());
        let page_count = (self.buffer.len * size_of::<T>()).div_ceil(get_page_size());
        if !self.is_registered
            && claimed_bytes.div_ceil(get_page_size()).max(1) < page_count
            && let Ok(allocator) = self.arena.get_allocator()
            && allocator.can_reclaim_spare_capacity()
            && let Some(allocation) = self
                .buffer
                .allocation
                .as_mut()
                .filter(|allocation| allocation.is_resizable())
        {
            // The allocator stores a copy of the handle, so any relocation must happen first.
            allocation.move_to_idle_range();
            self.is_registered = allocation.is_resizable();
            if self.is_registered {
                allocator.register_spare_capacity(&allocation.handle, claimed_bytes);
            }
        }
    }

    #[inline]
    fn unregister_spare_capacity(&mut self) {
        if let Some(allocation) = self.get_registered_allocation() {
            (allocation.get_allocator()).unregister_spare_capacity(&allocation.handle);
            (self.buffer.len, self.is_registered) = (self.get_capacity(), false);
        }
    }

    /// Returns the allocation if its spare capacity is registered. Returns `None` in a forked
    /// child, where the locks may be held permanently.
    #[inline]
    fn get_registered_allocation(&self) -> Option<&OwnedAllocation> {
        let allocation = self.buffer.allocation.as_ref();
        allocation.filter(|_| self.is_registered && self.arena.get_allocator().is_ok())
    }

    #[inline]
    fn apply_label(&mut self) {
        if let (Some(allocation), Some(label)) = (&mut self.buffer.allocation, &self.label) {
            allocation.set_label(label.clone());
        }
    }
}

impl<T: Pod> Drop for Storage<T> {
    #[inline]
    fn drop(&mut self) {
        self.unregister_spare_capacity();
    }
}
