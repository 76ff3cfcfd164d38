//! An allocation that a buffer owns, with the arena that frees it.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::MutexGuard;

use super::Arena;
use crate::allocator::{AllocationHandle, Allocator, CallSite};
use crate::device::AllocationDescriptor;
use crate::error::Result;
use crate::host::HostRange;
use crate::sync::{Accessor, Allocation, AllocationState, DeviceContext, Origin};

/// The owner must free the allocation with [`Self::deallocate`].
pub(crate) struct OwnedAllocation {
    pub(crate) arena: Arena,
    pub(crate) handle: AllocationHandle,
    /// Nonzero once the allocation has been accessed or its address has been requested. This is a
    /// whole word, because copying padding bytes stalls the processor.
    is_address_fixed: AtomicUsize,
}

impl Arena {
    #[inline(always)]
    pub(crate) fn allocate(
        &self,
        descriptor: AllocationDescriptor,
        site: CallSite,
    ) -> Result<OwnedAllocation> {
        let handle = self.get_allocator()?.allocate(descriptor, site)?;
        Ok(OwnedAllocation {
            arena: self.clone(),
            handle,
            is_address_fixed: 0.into(),
        })
    }
}

impl OwnedAllocation {
    pub(crate) fn with_fixed_address(arena: &Arena, handle: AllocationHandle) -> Self {
        Self {
            arena: arena.clone(),
            handle,
            is_address_fixed: 1.into(),
        }
    }

    /// Prevents any later relocation by [`Self::move_to_idle_range`].
    #[inline(always)]
    pub(crate) fn fix_address(&self) {
        self.is_address_fixed.store(1, Relaxed);
    }

    /// Relocates a new allocation whose range is busy, so that the host's first write does not wait
    /// for an earlier buffer's kernels.
    #[inline]
    pub(crate) fn move_to_idle_range(&mut self) {
        if std::mem::replace(self.is_address_fixed.get_mut(), 1) == 0
            && let Ok(allocator) = self.arena.get_allocator()
        {
            allocator.move_to_idle_range(&mut self.handle);
        }
    }

    /// Frees the allocation's range without waiting for the device. Does nothing in a forked child.
    ///
    /// `slot` is borrowed, because moving a newly written allocation out of it stalls the
    /// processor.
    #[inline(always)]
    pub(crate) fn deallocate(slot: &mut Option<Self>) {
        let Some(allocation) = slot else {
            return;
        };
        match allocation.arena.get_allocator() {
            Ok(allocator) => allocator.deallocate(&allocation.handle),
            Err(_) => std::mem::forget(slot.take()),
        }
        *slot = None;
    }

    #[inline]
    pub(crate) fn get_shared(&self) -> &Arc<Allocation> {
        &self.handle.allocation
    }

    /// The caller must have checked that this is not a forked child.
    #[inline]
    pub(crate) fn get_allocator(&self) -> &Arc<Allocator> {
        &self.arena.0.allocator
    }

    #[inline]
    pub(crate) fn get_buffer_range(&self) -> HostRange {
        self.get_shared().get_buffer_range()
    }

    #[inline]
    pub(crate) fn get_device_context(&self) -> &DeviceContext {
        self.arena.get_device_context()
    }

    #[inline(always)]
    pub(crate) fn lock_with_handles(
        &self,
        accessor: Accessor,
    ) -> Result<MutexGuard<'_, AllocationState>> {
        self.get_allocator()
            .lock_with_handles(self.get_shared(), accessor)
    }

    #[inline]
    pub(crate) fn is_zero_copy(&self) -> bool {
        self.get_shared()
            .is_zero_copy(&self.get_device_context().rules)
    }

    /// Whether the bytes are at [`Self::get_buffer_range`], rather than at an address that a map
    /// returns.
    #[inline]
    pub(crate) fn is_host_memory(&self) -> bool {
        self.get_device_context().rules.is_host_memory || self.get_shared().is_import()
    }

    #[inline]
    pub(crate) fn is_read_only(&self) -> bool {
        matches!(self.get_shared().origin, Origin::Import { is_read_only, .. } if is_read_only)
    }

    #[inline(always)]
    pub(crate) fn has_red_zones(&self) -> bool {
        let allocation = self.get_shared();
        self.get_device_context().rules.has_guards()
            && !allocation.is_import()
            && allocation.is_sub_buffer()
    }

    pub(crate) fn set_label(&mut self, label: Cow<'static, str>) {
        if let Ok(allocator) = self.arena.get_allocator()
            && !self.handle.allocation.is_import()
        {
            allocator.set_label(&mut self.handle, label);
        }
    }
}
