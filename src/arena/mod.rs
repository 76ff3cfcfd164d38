//! `Arena` and `Builder`, the public interface to the allocator.

mod builder;
mod import;
mod owned_allocation;

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Weak};

use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;

use crate::allocator::Allocator;
use crate::device::DeviceInfo;
use crate::error::{Error, Result};
use crate::host::Backing;
use crate::opencl::ForkSafeHandle;
use crate::report::{Report, Stats};
use crate::sync::DeviceContext;
use crate::wait::{DRIVER_TIMEOUT, wait_until};

pub use builder::{Builder, is_env_flag_set};
pub(crate) use import::{ImportDescriptor, ImportedImage};
pub(crate) use owned_allocation::OwnedAllocation;

/// A pool of page-aligned host memory from which OpenCL buffers are allocated.
///
/// On a device that shares memory with the host, such as an integrated GPU, kernels and the host
/// access the same bytes without a copy. The arena also has the OpenCL context and the queue that
/// its launches use. See [Getting started](crate::manual::getting_started).
///
/// # Examples
/// ```
/// let arena = clarena::Arena::growing()?;
/// let source = "kernel void twice(global int *xs) { xs[get_global_id(0)] *= 2; }";
/// let kernel = arena.kernel(source, "twice")?;
///
/// let mut numbers = arena.from_slice(&[1, 2, 3])?;
/// // SAFETY: there is one work-item for each element.
/// unsafe { arena.launch(&kernel).arg(&mut numbers).global([3]).run()? };
/// assert_eq!(numbers.read()?, [2, 4, 6]);
/// # Ok::<(), clarena::Error>(())
/// ```
///
/// # Ownership
/// Clones share the arena, and every buffer keeps it alive. The last of these owners to drop waits
/// for the device, up to the [wait limit](Builder::wait_limit), and for the arena's threads. After
/// a timeout, or inside a driver's callback, a background thread continues the wait and frees the
/// memory. A retained `cl_mem` delays the drop by up to a second, and keeps the memory allocated.
///
/// # Forked processes
/// A forked child cannot use the arena, and on Linux it does not inherit the reserved memory. It
/// may drop the arena and its buffers. Calls that would use the memory or the driver return
/// [`Error::ForkedChild`].
#[derive(Clone)]
#[doc(alias("allocator", "pool", "memory_pool"))]
pub struct Arena(Arc<ArenaShared>);

/// The state that the clones of an [`Arena`] and its buffers share.
struct ArenaShared {
    queue: ForkSafeHandle<Arc<CommandQueue>>,
    /// The worker thread shares the allocator too, but does not keep the arena alive.
    allocator: Arc<Allocator>,
    device: DeviceInfo,
    portable_constants: bool,
}

impl Drop for ArenaShared {
    fn drop(&mut self) {
        if !self.allocator.context.fork_generation.is_current() {
            std::mem::forget(Arc::clone(&self.allocator));
        } else if self.device.is_driver_on_call_stack() {
            self.allocator.shut_down_in_background();
        } else {
            self.allocator.shut_down();
        }
    }
}

impl Arena {
    /// Creates an arena on the [default device](crate::default_device) that starts empty and grows
    /// on demand, up to the limits of the host, the control group and the device.
    ///
    /// # Errors
    /// The errors of [`Builder::build`], such as [`Error::NoDevice`].
    pub fn growing() -> Result<Self> {
        Self::growing_builder().build()
    }

    /// Returns a [`Builder`] for a [growing](Self::growing) arena, to change settings such as its
    /// queue.
    pub fn growing_builder() -> Builder {
        Builder::new(None)
    }

    /// Creates an arena on the [default device](crate::default_device) with a fixed capacity of
    /// `bytes`, which is rounded up to whole pages and committed. [Sizing](crate::manual::sizing)
    /// explains how to choose it.
    ///
    /// # Errors
    /// The errors of [`Builder::build`], such as [`Error::NoDevice`], [`Error::ZeroCapacity`] and
    /// [`Error::ExceedsHostMemory`].
    pub fn new(bytes: usize) -> Result<Self> {
        Self::builder(bytes).build()
    }

    /// Returns a [`Builder`] for an arena with a capacity of `bytes`.
    pub fn builder(bytes: usize) -> Builder {
        Builder::new(Some(bytes))
    }

    /// Returns the size in bytes of the largest buffer that can be allocated now.
    ///
    /// A request of this size succeeds unless another thread allocates first, the OS or the driver
    /// fails, or device work never completes. Dropped buffers count as free, and so does the spare
    /// capacity of vectors on the reserved backing.
    #[doc(alias = "free_memory")]
    pub fn available(&self) -> usize {
        self.get_allocator()
            .map_or(0, |allocator| allocator.get_available_bytes())
    }

    /// Returns the current memory statistics. This has no side effects, and makes no driver call.
    #[doc(alias("memory_stats", "memory_allocated"))]
    pub fn stats(&self) -> Stats {
        self.get_allocator()
            .map(|allocator| allocator.get_stats())
            .unwrap_or_default()
    }

    /// Resets [`Stats::peak`] to the bytes that are live now, to measure the next phase of a
    /// program.
    #[doc(alias = "reset_peak_memory_stats")]
    pub fn reset_peak(&self) {
        if let Ok(allocator) = self.get_allocator() {
            allocator.reset_peak();
        }
    }

    /// Returns the statistics, and the live buffers grouped by label and by call site.
    #[doc(alias = "memory_summary")]
    pub fn report(&self) -> Report {
        Report {
            stats: self.stats(),
            holdings: self
                .get_allocator()
                .map(|allocator| allocator.list_holdings())
                .unwrap_or_default(),
        }
    }

    /// Empties the reuse cache and returns free memory to the OS. The result is the number of bytes
    /// returned.
    ///
    /// The capacity does not change: later requests commit pages again. Memory that the device
    /// still uses stays resident, as do the free pages in the same
    /// [segment](crate::manual::concepts). On the heap and driver backings, a growing arena frees its
    /// empty blocks and a fixed one keeps its memory.
    ///
    /// # Errors
    /// - [`Error::Os`] if the OS cannot decommit the pages.
    /// - [`Error::ForkedChild`] in a forked child.
    #[doc(alias("empty_cache", "decommit"))]
    pub fn trim(&self) -> Result<usize> {
        self.get_allocator()?.trim()
    }

    /// Drops the arena, and confirms that its threads have exited and its memory is freed.
    ///
    /// Call this before a library that owns an arena is unloaded, because a drop inside `DllMain`
    /// can deadlock.
    ///
    /// # Errors
    /// - [`Error::StillInUse`] if a clone, a buffer or a retained `cl_mem` is alive, or if device
    ///   work exceeds the [wait limit](Builder::wait_limit). The memory is then freed later, as
    ///   after a drop.
    /// - [`Error::ForkedChild`] in a forked child.
    pub fn shut_down(self) -> Result<()> {
        let allocator = self.get_allocator()?;
        // A retained handle keeps the pages alive, and an import's owner keeps the owner queue
        // alive.
        let components: [Weak<dyn Any>; _] = [
            Arc::downgrade(allocator) as _,
            Arc::downgrade(&allocator.pages) as _,
            Arc::downgrade(&allocator.import_owners) as _,
        ];
        drop(Arc::try_unwrap(self.0).map_err(|shared| Error::StillInUse {
            owner_count: Arc::strong_count(&shared) - 1,
        })?);
        let is_free = || {
            components
                .iter()
                .all(|component| component.strong_count() == 0)
        };
        wait_until(DRIVER_TIMEOUT, is_free).ok_or(Error::StillInUse { owner_count: 0 })
    }

    /// Returns whether every device of the context accesses the arena's memory without a copy.
    ///
    /// The result can change on AMD's Windows driver, which decides for each segment.
    pub fn is_zero_copy(&self) -> bool {
        self.get_device_context().rules.is_zero_copy
            && !self
                .get_allocator()
                .is_ok_and(|allocator| allocator.has_unpinned_segments())
    }

    /// Returns the alignment in bytes that a [`Slice`](crate::Slice) needs within its buffer. Every
    /// buffer's address has this alignment too, up to the page size.
    #[doc(alias = "CL_DEVICE_MEM_BASE_ADDR_ALIGN")]
    pub fn alignment(&self) -> usize {
        self.get_device_context().rules.alignment
    }

    /// Returns the source of the arena's memory.
    pub fn backing(&self) -> Backing {
        self.0.allocator.pages.get_backing()
    }

    /// Returns the device of the arena's [`queue`](Self::queue).
    pub fn device(&self) -> &DeviceInfo {
        &self.0.device
    }

    /// Returns the OpenCL context that the arena's buffers belong to.
    #[doc(alias = "cl_context")]
    pub fn context(&self) -> &Arc<Context> {
        &self.get_device_context().handle
    }

    /// Returns the arena's queue, which runs its fills and copies and, by default, its
    /// [launches](Self::launch).
    #[doc(alias = "cl_command_queue")]
    pub fn queue(&self) -> &Arc<CommandQueue> {
        &self.0.queue
    }

    /// Converts an error from an OpenCL call of your own, as the arena does for its calls.
    ///
    /// Codes that indicate a device failure, such as `CL_OUT_OF_RESOURCES`, become
    /// [`Error::DeviceFailed`], which lists the launches in flight. Other codes become
    /// [`Error::Driver`]. See [Errors](crate::manual::errors).
    pub fn explain(&self, error: opencl3::error_codes::ClError) -> Error {
        self.get_device_context().annotate_error(error.into())
    }

    /// Fails in a forked child, where the allocator's locks may be held permanently.
    #[inline(always)]
    pub(crate) fn get_allocator(&self) -> Result<&Arc<Allocator>> {
        self.get_device_context()
            .fork_generation
            .check_not_forked()?;
        Ok(&self.0.allocator)
    }

    pub(crate) fn requires_zero_copy(&self) -> bool {
        self.get_device_context().rules.requires_zero_copy
    }

    pub(crate) fn has_portable_constants(&self) -> bool {
        self.0.portable_constants
    }

    #[inline]
    pub(crate) fn get_device_context(&self) -> &DeviceContext {
        &self.0.allocator.context
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arena")
            .field("device", &self.device().name)
            .field("stats", &self.stats())
            .finish()
    }
}
