//! Memory objects: segments that wrap host pages, and their sub-buffers.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use opencl_sys::*;

use super::destruction::{self, DestructionSignal};
use crate::error::{Error, Result};
use crate::host::HostRange;

owned_handle!(
    /// One reference to a `cl_mem`.
    MemHandle,
    clReleaseMemObject
);

/// A `cl_mem`. Releasing one that is mapped leaks it on some drivers.
///
/// The pointer is non-null, so that the `Option<MemObject>` in each allocation is one word.
pub(crate) struct MemObject(NonNull<c_void>);

// SAFETY: the specification makes every call on a memory object thread-safe.
unsafe impl Send for MemObject {}
// SAFETY: the specification allows concurrent calls on a memory object.
unsafe impl Sync for MemObject {}

impl Drop for MemObject {
    fn drop(&mut self) {
        destruction::release_handle(MemHandle(self.as_raw()));
    }
}

/// The error for a missing handle, with the code that the driver returns for a null `cl_mem`.
pub(crate) const MISSING_HANDLE_ERROR: Error = Error::Driver {
    call: "buffer handle lookup",
    code: CL_INVALID_MEM_OBJECT,
};

impl MemObject {
    fn new(raw: cl_mem) -> Result<Self> {
        NonNull::new(raw).map(Self).ok_or(MISSING_HANDLE_ERROR)
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> cl_mem {
        self.0.as_ptr()
    }

    /// Wraps host memory as a segment, with `access` flags for kernels.
    ///
    /// # Safety
    /// `context` is valid. `host` is initialised, overlaps no other segment, and stays allocated
    /// until the driver has destroyed this one.
    pub(crate) unsafe fn wrap_host_memory(
        context: cl_context,
        host: HostRange,
        access: cl_mem_flags,
    ) -> Result<Self> {
        let flags = access | CL_MEM_USE_HOST_PTR;
        // SAFETY: `context` is valid, and `host` is initialised, overlaps no other segment and
        // outlives this one.
        unsafe { Self::create_buffer(context, flags, host.bytes, host.address as _) }
    }

    /// Creates a segment with a copy of `host`, whose pages the driver does not try to pin.
    ///
    /// # Safety
    /// `context` is valid, and `host` is readable during the call.
    pub(crate) unsafe fn create_copy(
        context: cl_context,
        host: HostRange,
        access: cl_mem_flags,
    ) -> Result<Self> {
        let flags = access | CL_MEM_COPY_HOST_PTR;
        // SAFETY: `context` is valid, and the driver only reads `host`, before it returns.
        unsafe { Self::create_buffer(context, flags, host.bytes, host.address as _) }
    }

    /// Creates a segment of `bytes` in host-mappable memory that the driver allocates.
    ///
    /// # Safety
    /// `context` is valid, and `contents` is null or readable for `bytes`.
    pub(crate) unsafe fn allocate_driver_memory(
        context: cl_context,
        bytes: usize,
        contents: *const u8,
    ) -> Result<Self> {
        let copy_flag = if contents.is_null() {
            0
        } else {
            CL_MEM_COPY_HOST_PTR
        };
        let flags = CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR | copy_flag;
        // SAFETY: `context` is valid, and the driver copies `bytes` from a non-null `contents`
        // before it returns.
        unsafe { Self::create_buffer(context, flags, bytes, contents as _) }
    }

    /// # Safety
    /// `context` is valid. `host_pointer` is null, or valid for `bytes` as long as `flags` require.
    unsafe fn create_buffer(
        context: cl_context,
        flags: cl_mem_flags,
        bytes: usize,
        host_pointer: *mut c_void,
    ) -> Result<Self> {
        // SAFETY: `context` is valid, and `host_pointer` is valid while the driver may access it.
        unsafe { create!(clCreateBuffer(context, flags, bytes, host_pointer)) }.and_then(Self::new)
    }

    /// Creates a sub-buffer of `size` bytes at offset `origin`.
    pub(crate) fn create_sub_buffer(&self, origin: usize, size: usize) -> Result<Self> {
        let region = cl_buffer_region { origin, size };
        let (kind, region) = (CL_BUFFER_CREATE_TYPE_REGION, (&raw const region).cast());
        // SAFETY: the handle is live, and `region` outlives the call.
        let sub_buffer =
            Self::new(unsafe { create!(clCreateSubBuffer(self.as_raw(), 0, kind, region)) }?)?;
        if destruction::lacks_callbacks() {
            // Not every driver counts a sub-buffer among its segment's references.
            sub_buffer.keep_until_destroyed(
                Arc::new(self.retain()?),
                DestructionSignal::ReferenceCount,
            )?;
        }
        Ok(sub_buffer)
    }

    /// # Safety
    /// The caller owns a reference to `raw`, and transfers it to the new value.
    pub(super) unsafe fn from_raw(raw: cl_mem) -> Result<Self> {
        Self::new(raw)
    }

    /// Retains the buffer from which this image or sub-buffer was created, if there is one.
    pub(crate) fn query_parent(&self) -> Result<Option<Self>> {
        // SAFETY: the handle is live, and keeps its parent alive.
        unsafe {
            let parent: usize = query!(clGetMemObjectInfo(
                self.as_raw(),
                CL_MEM_ASSOCIATED_MEMOBJECT
            ))?;
            (parent != 0)
                .then(|| Self::retain_raw(parent as cl_mem))
                .transpose()
        }
    }

    pub(crate) fn query_reference_count(&self) -> Result<u32> {
        // SAFETY: the handle is live.
        unsafe { query_reference_count(self.as_raw()) }
    }

    pub(crate) fn query_map_count(&self) -> Result<u32> {
        // SAFETY: the handle is live.
        unsafe { query!(clGetMemObjectInfo(self.as_raw(), CL_MEM_MAP_COUNT)) }
    }

    /// Returns a new reference to the same object.
    pub(crate) fn retain(&self) -> Result<Self> {
        // SAFETY: the handle is live.
        unsafe { Self::retain_raw(self.as_raw()) }
    }

    /// # Safety
    /// `raw` is valid.
    pub(crate) unsafe fn retain_raw(raw: cl_mem) -> Result<Self> {
        // SAFETY: `raw` is valid, and the new value owns the new reference.
        unsafe { call!(clRetainMemObject(raw)) }.and_then(|()| Self::new(raw))
    }

    /// Transfers the reference to the caller without releasing it.
    #[cfg(feature = "layer")]
    pub(crate) fn into_raw(self) -> cl_mem {
        std::mem::ManuallyDrop::new(self).as_raw()
    }
}

/// # Safety
/// `mem` is valid.
#[cfg(feature = "layer")]
pub(crate) unsafe fn query_mem_size(mem: cl_mem) -> Result<usize> {
    // SAFETY: `mem` is valid.
    unsafe { query!(clGetMemObjectInfo(mem, CL_MEM_SIZE)) }
}

/// # Safety
/// `mem` is valid.
pub(crate) unsafe fn query_sub_buffer_offset(mem: cl_mem) -> Result<usize> {
    // SAFETY: `mem` is valid.
    unsafe { query!(clGetMemObjectInfo(mem, CL_MEM_OFFSET)) }
}

/// # Safety
/// `mem` is valid.
pub(super) unsafe fn query_reference_count(mem: cl_mem) -> Result<u32> {
    // SAFETY: `mem` is valid.
    unsafe { query!(clGetMemObjectInfo(mem, CL_MEM_REFERENCE_COUNT)) }
}
