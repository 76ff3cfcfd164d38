//! Buffers whose `cl_mem` is stored and used by external code.

use std::borrow::Cow;
use std::fmt;
use std::panic::Location;

use opencl_sys::cl_mem;
use opencl3::command_queue::CommandQueue;
use opencl3::memory::ClMem;

use crate::arena::{Arena, OwnedAllocation};
use crate::device::DriverWorkarounds;
use crate::error::{Error, Result};
use crate::opencl::ObjectKey;
use crate::sync::{Accessor, ReleasePolicy};

/// Arena memory behind an ordinary `cl_mem`, which stays valid until this value drops. It comes
/// from [`Arena::alloc_raw`].
///
/// [`ClMem::get`] returns the handle. It is not a sub-buffer, so sub-buffers and images can be
/// created from it. The arena does not track its commands: order and map it as you would any OpenCL
/// buffer.
///
/// The drop is *stream-ordered*. It does not wait, and the next raw buffer of this size may get the
/// same `cl_mem` immediately, because the [arena's queue](Arena::queue) runs the earlier commands
/// first. Use the handle on that queue, or declare another with
/// [`record_queue`](Self::record_queue). Do not enqueue commands on it after the drop, unless its
/// [`ReleasePolicy`] allows that.
///
/// # Examples
/// ```
/// use clarena::opencl3::memory::ClMem;
///
/// let arena = clarena::Arena::growing()?;
/// let buffer = arena.alloc_raw(1 << 20, clarena::ReleasePolicy::AfterQueues)?;
/// assert_eq!(buffer.size()?, 1 << 20);
/// # Ok::<(), clarena::Error>(())
/// ```
#[doc(alias = "cl_mem")]
pub struct RawBuffer {
    /// `None` only during the drop.
    allocation: Option<OwnedAllocation>,
    handle: usize,
}

impl Arena {
    /// Allocates a [`RawBuffer`] of `bytes`, whose contents are unspecified. `policy` determines
    /// when its memory can be reused after the drop.
    ///
    /// The buffer takes whole pages, and each new size creates a driver object over them. On a
    /// zero-copy GPU its `CL_MEM_SIZE` is rounded up to a multiple of 64 bytes, because the driver
    /// would otherwise copy it.
    ///
    /// # Errors
    /// - [`Error::EmptyBuffer`] if `bytes` is 0.
    /// - [`Error::DriverBug`] for [`ReleasePolicy::AfterDestruction`] on a driver that may destroy
    ///   a buffer before its commands are complete, as rusticl does.
    /// - The errors of [`alloc`](Self::alloc), such as [`Error::OutOfMemory`].
    #[track_caller]
    #[doc(alias = "clCreateBuffer")]
    pub fn alloc_raw(&self, bytes: usize, policy: ReleasePolicy) -> Result<RawBuffer> {
        (bytes > 0).ok_or(Error::EmptyBuffer)?;
        let context = self.get_device_context();
        let object = if policy != ReleasePolicy::AfterDestruction {
            ObjectKey::RAW_BUFFER
        } else if !context
            .main_queue
            .needs_workaround(DriverWorkarounds::DESTROYS_BEFORE_COMPLETION)
        {
            ObjectKey::UNCACHED_RAW_BUFFER
        } else {
            return Err(Error::DriverBug {
                device: self.device().name.clone(),
                feature: "keeping a released buffer until its commands are complete",
                advice: "give the arena a queue, or declare each queue that uses its buffers with `record_queue`",
            });
        };
        let allocation = self.allocate(
            context.rules.describe_raw(bytes, object),
            Location::caller(),
        )?;
        let mut buffer = RawBuffer {
            allocation: Some(allocation),
            handle: 0,
        };
        let mut state = buffer
            .get_allocation()?
            .lock_with_handles(Accessor::Device)?;
        state.get_raw_use().begin_use(policy);
        let handle = state.get_handle_and_mapping()?.0.as_raw() as usize;
        drop(state);
        buffer.handle = handle;
        if !context.main_queue.queue.is_in_order() {
            buffer.record_queue(self.queue())?;
        }
        Ok(buffer)
    }
}

impl RawBuffer {
    /// Declares that commands on `queue` use the buffer. Call it before you enqueue the first of
    /// them.
    ///
    /// Those commands then run after those of the handle's previous owner. The memory is not reused
    /// until everything that is in `queue` at the drop is complete.
    ///
    /// # Errors
    /// - [`Error::ForeignContext`] if `queue` belongs to another context.
    /// - [`Error::Driver`] or [`Error::DeviceFailed`] if an OpenCL call fails.
    /// - [`Error::ForkedChild`] in a forked child.
    #[doc(alias = "record_stream")]
    pub fn record_queue(&self, queue: &CommandQueue) -> Result<()> {
        let allocation = self.get_allocation()?;
        let context = allocation.get_device_context();
        let timeline = context.get_timeline(queue)?;
        let result = allocation.get_shared().record_queue(context, &timeline);
        context.record_submission(&timeline);
        result.map_err(|error| context.annotate_error(error))
    }

    /// Declares that a sub-buffer or an image created from the buffer may outlive it. The memory is
    /// then not reused until the driver has destroyed those objects, regardless of the
    /// [`ReleasePolicy`].
    pub fn record_derived_object(&self) {
        if let Ok(allocation) = self.get_allocation() {
            allocation
                .get_shared()
                .lock()
                .get_raw_use()
                .has_derived_objects = true;
        }
    }

    /// Returns whether the device accesses the arena's memory without a copy.
    pub fn is_zero_copy(&self) -> bool {
        self.allocation.iter().all(OwnedAllocation::is_zero_copy)
    }

    /// Sets the name that identifies the buffer in [reports](Arena::report) and errors.
    #[must_use]
    pub fn label(mut self, label: impl Into<Cow<'static, str>>) -> Self {
        if let Some(allocation) = &mut self.allocation {
            allocation.set_label(label.into());
        }
        self
    }

    /// Fails in a forked child.
    fn get_allocation(&self) -> Result<&OwnedAllocation> {
        let allocation = self.allocation.as_ref().ok_or(Error::EmptyBuffer)?;
        allocation.arena.get_allocator().map(|_| allocation)
    }
}

impl ClMem for RawBuffer {
    fn get(&self) -> cl_mem {
        self.handle as cl_mem
    }

    fn get_mut(&mut self) -> cl_mem {
        self.get()
    }
}

impl Drop for RawBuffer {
    fn drop(&mut self) {
        OwnedAllocation::deallocate(&mut self.allocation);
    }
}

impl fmt::Debug for RawBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self
            .allocation
            .as_ref()
            .map_or(0, |allocation| allocation.get_buffer_range().bytes);
        write!(f, "RawBuffer({bytes} bytes, cl_mem {:#x})", self.handle)
    }
}
