//! An arena's settings, and the checks that precede the allocation of its memory.

use std::sync::Arc;
use std::time::Duration;

use opencl_sys::{cl_command_queue, cl_context};
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;

use super::{Arena, ArenaShared};
use crate::allocator::{Allocator, MemoryLimit};
use crate::device::{self, DeviceInfo, LayoutRules};
use crate::error::{Error, Result};
use crate::host::{self, Backing, CommitPolicy, PageAllocator};
use crate::opencl::{self, ForkSafeHandle};
use crate::sync::DeviceContext;

/// Settings for a new [`Arena`], from [`Arena::builder`] or [`Arena::growing_builder`].
///
/// # Examples
/// ```
/// use std::time::Duration;
///
/// let arena = clarena::Arena::builder(64 << 20)
///     .lazy(true)
///     .wait_limit(Duration::from_secs(5))
///     .build()?;
/// assert_eq!(arena.stats().capacity, 64 << 20);
/// # Ok::<(), clarena::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "call `build` to get the arena"]
pub struct Builder {
    /// `None` for an arena that only the host and the device limit.
    capacity_bytes: Option<usize>,
    device_selector: Option<String>,
    context: Option<ForkSafeHandle<Arc<Context>>>,
    queue: Option<ForkSafeHandle<Arc<CommandQueue>>>,
    backing: Option<Backing>,
    lazy: bool,
    strict_capacity: bool,
    require_zero_copy: bool,
    exceed_device_memory: bool,
    guards: bool,
    portable_constants: bool,
    wait_timeout: Duration,
}

/// Whether the environment `variable` has a value other than empty, `0`, `false`, `no` or `off`.
pub fn is_env_flag_set(variable: &str) -> bool {
    let value = std::env::var(variable).unwrap_or_default().to_lowercase();
    !matches!(value.trim(), "" | "0" | "false" | "no" | "off")
}

impl Builder {
    pub(super) fn new(capacity_bytes: Option<usize>) -> Self {
        Self {
            capacity_bytes,
            device_selector: None,
            context: None,
            queue: None,
            backing: None,
            lazy: false,
            strict_capacity: false,
            require_zero_copy: false,
            exceed_device_memory: false,
            guards: false,
            portable_constants: false,
            wait_timeout: Duration::from_secs(30),
        }
    }

    /// Selects the device, and overrides `CLARENA_DEVICE`. The `selector` is `"gpu"`, `"cpu"`, an
    /// index into [`devices`](crate::devices), or part of a device's or driver's name.
    ///
    /// With a [`context`](Self::context), it selects among that context's devices. With a
    /// [`queue`](Self::queue), it is ignored.
    pub fn device(mut self, selector: impl Into<String>) -> Self {
        self.device_selector = Some(selector.into());
        self
    }

    /// Uses an existing OpenCL context instead of creating one. The arena's buffers then meet the
    /// alignment and size limits of every device in it.
    pub fn context(mut self, context: Arc<Context>) -> Self {
        self.context = Some(ForkSafeHandle::new(context));
        self
    }

    /// Makes `queue` the [arena's queue](Arena::queue), which determines its device and context.
    /// The queue may be out of order.
    pub fn queue(mut self, queue: Arc<CommandQueue>) -> Self {
        self.queue = Some(ForkSafeHandle::new(queue));
        self
    }

    /// Like [`context`](Self::context), but takes a `cl_context` from C or from another crate. The
    /// handle is retained, so the caller may release its own reference afterwards.
    ///
    /// # Errors
    /// [`Error::Driver`] if the driver cannot retain or query the context.
    ///
    /// # Safety
    /// `context` must be a valid `cl_context` during this call.
    #[doc(alias = "cl_context")]
    pub unsafe fn raw_context(self, context: cl_context) -> Result<Self> {
        // SAFETY: `context` is a valid `cl_context` during this call.
        Ok(self.context(Arc::new(unsafe { opencl::retain_context(context) }?)))
    }

    /// Like [`queue`](Self::queue), but takes a `cl_command_queue` from C or from another crate.
    /// The handle is retained, so the caller may release its own reference afterwards.
    ///
    /// # Errors
    /// [`Error::Driver`] if the driver cannot retain or query the queue.
    ///
    /// # Safety
    /// `queue` must be a valid `cl_command_queue` during this call.
    #[doc(alias = "cl_command_queue")]
    pub unsafe fn raw_queue(self, queue: cl_command_queue) -> Result<Self> {
        // SAFETY: `queue` is a valid `cl_command_queue` during this call.
        Ok(self.queue(Arc::new(unsafe { opencl::retain_queue(queue) }?)))
    }

    /// Requires this source of memory, with no fallback to another.
    ///
    /// The default is [`Backing::Driver`] on Mali and Adreno. Elsewhere it is
    /// [`Backing::Reserved`], or [`Backing::Heap`] if the process cannot reserve the address space.
    pub fn backing(mut self, backing: Backing) -> Self {
        self.backing = Some(backing);
        self
    }

    /// Makes the arena start empty and [grow](Arena::growing) on demand, up to its capacity. By
    /// default the whole capacity is committed when the arena is built.
    pub fn lazy(mut self, lazy: bool) -> Self {
        self.lazy = lazy;
        self
    }

    /// Forbids [overcommit](crate::Stats::excess), so that the arena's resident memory never
    /// exceeds its capacity. A request waits for the device instead.
    ///
    /// Each buffer then has a dedicated [segment](crate::manual::concepts), as on a device that
    /// copies. That is as fast as the default only for a loop whose distinct buffers all fit the
    /// arena together.
    pub fn strict_capacity(mut self, strict: bool) -> Self {
        self.strict_capacity = strict;
        self
    }

    /// Makes it an error if the device would copy host memory. By default that only logs a warning.
    ///
    /// [`build`](Self::build) then returns [`Error::NotZeroCopy`] for such a device. An import or
    /// an image that the driver would copy returns [`Error::Import`] or [`Error::Image`].
    pub fn require_zero_copy(mut self, require: bool) -> Self {
        self.require_zero_copy = require;
        self
    }

    /// Allows a capacity above the memory that the device reports. Some APUs report far less than
    /// they can use.
    #[doc(alias = "CL_DEVICE_GLOBAL_MEM_SIZE")]
    pub fn exceed_device_memory(mut self, allow: bool) -> Self {
        self.exceed_device_memory = allow;
        self
    }

    /// Puts red zones around every buffer, so that a launch which writes out of bounds fails with
    /// [`Error::Overrun`]. `CLARENA_GUARDS=1` enables this regardless of the setting.
    ///
    /// [Guards](crate::manual::guards) are for debugging. Every launch waits for its kernel,
    /// nothing is cached, and each buffer takes up to four more pages, or five on rusticl.
    #[doc(alias("sanitizer", "red_zone", "bounds_check"))]
    pub fn guards(mut self, guards: bool) -> Self {
        self.guards = guards;
        self
    }

    /// Limits each launch's `__constant` arguments to what every OpenCL device supports: 8
    /// arguments of 64 KiB. By default the limits are those of the launch's device.
    pub fn portable_constants(mut self, portable: bool) -> Self {
        self.portable_constants = portable;
        self
    }

    /// Sets the timeout for waits on dropped buffers that the device still uses. It applies to
    /// allocations and to the drop of the arena's last owner, and restarts whenever memory is
    /// freed.
    ///
    /// The default is 30 seconds, and `Duration::MAX` never expires. An allocation that times out
    /// returns [`Error::Timeout`]. [`Buffer::read`](crate::Buffer::read) and
    /// [`Buffer::write`](crate::Buffer::write) have no timeout.
    #[doc(alias = "timeout")]
    pub fn wait_limit(mut self, timeout: Duration) -> Self {
        self.wait_timeout = timeout;
        self
    }

    /// Checks the capacity against the host and the device, and creates the arena. The capacity is
    /// committed now, unless the arena is growing or [lazy](Self::lazy).
    ///
    /// # Errors
    /// - [`Error::ZeroCapacity`] if the capacity is 0.
    /// - [`Error::ExceedsHostMemory`] or [`Error::ExceedsDeviceMemory`] if the capacity is too
    ///   large.
    /// - [`Error::NoLibrary`], [`Error::NoDevice`] or [`Error::NoSuchDevice`] if no device is
    ///   found.
    /// - [`Error::ForeignContext`] if the [`queue`](Self::queue) does not belong to the
    ///   [`context`](Self::context).
    /// - [`Error::NotZeroCopy`] if zero-copy is [required](Self::require_zero_copy) and a device
    ///   copies host memory.
    /// - [`Error::DriverBug`] if the driver would lose writes on the selected
    ///   [`backing`](Self::backing).
    /// - [`Error::Os`] if the OS cannot reserve or commit the memory.
    /// - [`Error::Driver`] if an OpenCL call fails.
    pub fn build(self) -> Result<Arena> {
        if self.capacity_bytes == Some(0) {
            return Err(Error::ZeroCapacity);
        }
        // The host is checked first, because the device's limit is often about the same.
        self.capacity_bytes
            .map(host::check_host_memory)
            .transpose()?;
        let context = self.open_context()?;
        let devices = device::list_devices(&context)?;
        let (queue, device) = self.open_queue(&context, &devices)?;
        let limit = self.choose_capacity(&devices)?;
        let backing = self.backing.or(device.get_default_backing());
        // The heap fallback has the same zero-copy behaviour and layout as the reserved backing.
        let layout_backing = backing.unwrap_or(Backing::Reserved);
        if layout_backing != Backing::Driver {
            devices
                .iter()
                .try_for_each(DeviceInfo::check_host_pointers)?;
        }
        self.check_zero_copy(&devices, layout_backing)?;

        let guards = self.guards || is_env_flag_set("CLARENA_GUARDS");
        let mut rules = LayoutRules::new(&devices, guards, layout_backing);
        rules.requires_zero_copy = self.require_zero_copy;
        if self.strict_capacity {
            rules.max_pooled_segment_bytes = 0;
        }
        let context = DeviceContext::new(context, devices, &queue, rules)?;
        let commit_policy = if self.lazy || self.capacity_bytes.is_none() {
            CommitPolicy::OnGrowth
        } else {
            CommitPolicy::Eager
        };
        let pages =
            PageAllocator::new(limit.bytes, backing, commit_policy, rules.get_guard_mode())?;
        log::debug!(
            "{:?} arena of {} bytes on {}",
            pages.get_backing(),
            pages.get_capacity_bytes(),
            device.name
        );
        Ok(Arena(Arc::new(ArenaShared {
            allocator: Allocator::new(context, pages, limit.source, self.wait_timeout),
            queue,
            device,
            portable_constants: self.portable_constants,
        })))
    }

    fn open_context(&self) -> Result<ForkSafeHandle<Arc<Context>>> {
        Ok(ForkSafeHandle::new(match (&self.context, &self.queue) {
            (Some(context), _) => Arc::clone(context),
            (None, Some(queue)) => {
                // SAFETY: `queue` is valid, and keeps its context valid.
                Arc::new(unsafe {
                    opencl::retain_context(opencl::query_queue_context(queue.get())?)
                }?)
            }
            (None, None) => {
                let selected =
                    device::select_device(&device::devices()?, self.device_selector.as_deref())?;
                let context = Context::from_device(&selected.device);
                Arc::new(context.map_err(Error::annotate_call_error("clCreateContext"))?)
            }
        }))
    }

    fn open_queue(
        &self,
        context: &Context,
        devices: &[DeviceInfo],
    ) -> Result<(ForkSafeHandle<Arc<CommandQueue>>, DeviceInfo)> {
        if let Some(queue) = &self.queue {
            let id = queue.device()?;
            let device = devices.iter().find(|info| info.device.id() == id);
            let device = device.ok_or(Error::ForeignContext { object: "queue" })?;
            return Ok((queue.clone(), device.clone()));
        }
        // `CLARENA_DEVICE` refers to all of the machine's devices, so it does not apply to a
        // context.
        let selector = self.context.as_ref().and(self.device_selector.as_deref());
        let device = device::select_device(devices, Some(selector.unwrap_or_default()))?;
        // SAFETY: `device` belongs to `context`.
        let queue = unsafe { opencl::create_queue(context, device.device.id()) }?;
        Ok((ForkSafeHandle::new(Arc::new(queue)), device))
    }

    fn choose_capacity(&self, devices: &[DeviceInfo]) -> Result<MemoryLimit> {
        let reported_bytes = devices.iter().map(|info| info.memory).min().unwrap_or(0);
        let can_exceed = self.exceed_device_memory
            || devices.iter().all(|info| info.get_memory_limit().is_none());
        let is_host_limited = self.capacity_bytes.is_none() && can_exceed;
        let host_limit = is_host_limited.then(host::query_free_memory).flatten();
        let (bytes, source) = match (self.capacity_bytes, host_limit) {
            (Some(requested), _) if requested > reported_bytes && !can_exceed => {
                return Err(Error::ExceedsDeviceMemory {
                    requested,
                    reported: reported_bytes,
                });
            }
            (Some(bytes), _) => (bytes, None),
            (None, Some((bytes, source))) if bytes > reported_bytes => (bytes, Some(source)),
            // In a 32-bit process, the reported size can saturate `usize`.
            (None, _) => (
                reported_bytes.min(usize::MAX - (1 << 20)),
                Some("the device"),
            ),
        };
        Ok(MemoryLimit { bytes, source })
    }

    fn check_zero_copy(&self, devices: &[DeviceInfo], backing: Backing) -> Result<()> {
        for info in devices {
            let sharing = info.sharing_on(backing)?;
            if sharing.is_zero_copy() {
                continue;
            }
            let device = info.name.clone();
            if self.require_zero_copy {
                return Err(Error::NotZeroCopy { device });
            }
            log::warn!(
                "{device} is not zero-copy ({sharing}): results are correct, but the driver copies \
                 host memory"
            );
            break;
        }
        Ok(())
    }
}
