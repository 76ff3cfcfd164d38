//! A buffer from the layer's pool, whose `cl_mem` belongs to the application.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

use opencl_sys::{cl_context, cl_mem, cl_mem_flags};

use super::LayerPool;
use crate::device::{DriverWorkarounds, LayoutRules};
use crate::error::{Error, Overrun, Result};
use crate::host::{HostRange, find_overrun};
use crate::opencl::MemObject;
use crate::threads::{Cleanup, ExitGuard, spawn_thread};
use crate::wait::lock;

const MAX_RELEASE_THREAD_COUNT: usize = 64;

/// Owns a buffer's pages. The [`PooledBuffer`] and its segment's destructor callback share it, so
/// the pages return to the pool only when the layer and the driver have both finished with them.
pub(super) struct PageAllocation {
    pool: &'static LayerPool,
    pages: HostRange,
    /// `pages` without the guard pages.
    accessible_pages: HostRange,
    buffer_range: HostRange,
    /// The buffer's sequence number among the pooled buffers, from 1.
    number: u64,
    is_released: AtomicBool,
}

/// A buffer from the layer's pool. Drop it only after the application has released it, and the
/// commands that were enqueued before that release are complete.
pub struct PooledBuffer {
    /// The layer's own reference, so that the application's release never waits for the device.
    segment_reference: Mutex<Option<MemObject>>,
    allocation: Arc<PageAllocation>,
    segment: usize,
    handle: usize,
    has_unchecked_launch: AtomicBool,
    /// Whether the driver destroys the segment only after its commands are complete.
    is_retained_by_commands: bool,
    /// Whether the segment's last release can block until those commands are complete.
    can_release_block: bool,
}

impl PooledBuffer {
    /// # Safety
    /// `context` is valid, and the bytes of `allocation` are initialised.
    pub(super) unsafe fn new(
        allocation: PageAllocation,
        context: cl_context,
        access_flags: cl_mem_flags,
        rules: &LayoutRules,
    ) -> Result<Self> {
        // A segment over exactly the buffer needs the least query emulation. A larger, hidden one
        // is needed because a GPU sees only the red zones inside the segment, and copies a segment
        // of an unaligned size. With guards the buffer is not page-aligned either, so it is a
        // sub-buffer unless the driver mishandles sub-buffer offsets.
        let (buffer_range, pages) = (allocation.buffer_range, allocation.accessible_pages);
        let is_exact_segment = rules.has_direct_access
            || if rules.has_guards() {
                rules.workarounds.intersects(
                    DriverWorkarounds::DOUBLES_SUB_BUFFER_OFFSET
                        | DriverWorkarounds::MISPLACES_SUB_BUFFER_ARGS,
                )
            } else {
                rules.get_copy_reason(buffer_range).is_none()
            };
        let segment_range = if is_exact_segment {
            buffer_range
        } else {
            pages
        };
        let allocation = Arc::new(allocation);
        // SAFETY: `context` is valid. `allocation` owns the pages, and the destructor callback
        // keeps it until the segment is destroyed.
        let segment = unsafe { MemObject::wrap_host_memory(context, segment_range, access_flags) }?;
        // The application releases the handle, so reference count polling could not replace this.
        segment.set_destructor(Arc::clone(&allocation))?;
        let handle = if is_exact_segment {
            segment.retain()
        } else {
            segment.create_sub_buffer(buffer_range.address - pages.address, buffer_range.bytes)
        };
        Ok(Self {
            handle: handle?.into_raw() as usize,
            segment: segment.as_raw() as usize,
            segment_reference: Mutex::new(Some(segment)),
            has_unchecked_launch: false.into(),
            is_retained_by_commands: !(rules.workarounds)
                .contains(DriverWorkarounds::DESTROYS_BEFORE_COMPLETION),
            can_release_block: !rules.is_cpu
                && !(rules.workarounds).contains(DriverWorkarounds::CRASHES_ON_THREADS),
            allocation,
        })
    }

    /// Returns the application's `cl_mem`, whose initial reference the application owns.
    pub fn get_handle(&self) -> cl_mem {
        self.handle as cl_mem
    }

    /// Returns the `cl_mem` that wraps the pages, to which the layer has one reference.
    pub fn get_segment(&self) -> cl_mem {
        self.segment as cl_mem
    }

    /// Whether the handle is a sub-buffer of a segment that the application must not see.
    /// Otherwise the handle is the segment.
    pub fn has_hidden_segment(&self) -> bool {
        self.handle != self.segment
    }

    /// Returns the buffer's byte offset in its segment.
    pub fn get_segment_offset(&self) -> usize {
        if self.has_hidden_segment() {
            self.allocation.buffer_range.address - self.allocation.accessible_pages.address
        } else {
            0
        }
    }

    /// Returns the size that the application requested.
    pub fn get_size_bytes(&self) -> usize {
        self.allocation.buffer_range.bytes
    }

    /// Returns the buffer's sequence number among the pooled buffers, from 1.
    pub fn get_number(&self) -> u64 {
        self.allocation.number
    }

    /// Records the application's last release, so that new allocations may wait for these pages.
    pub fn record_release(&self) {
        let allocation = &self.allocation;
        if !allocation.is_released.swap(true, Relaxed) {
            allocation.pool.record_release(allocation.pages.bytes);
        }
    }

    /// Releases the layer's reference, so that the driver destroys the segment when it would
    /// without the layer. The pages stay allocated until `self` drops.
    pub fn release_segment(&self) {
        let segment = lock(&self.segment_reference).take();
        drop(segment);
    }

    /// Releases the segment without blocking, and relies on the driver to keep it until its commands
    /// are complete. Returns false if the driver does not do that, or no release thread can start.
    pub fn try_release_to_driver(self: &Arc<Self>) -> bool {
        static RELEASE_THREADS: LazyLock<Arc<()>> = LazyLock::new(Arc::default);
        if !self.is_retained_by_commands {
            return false;
        } else if !self.can_release_block {
            self.release_segment();
            return true;
        }
        let guards = (
            Arc::clone(&RELEASE_THREADS),
            ExitGuard::new(Cleanup::PendingRelease),
        );
        let buffer = Arc::clone(self);
        let release = move || {
            buffer.release_segment();
            drop((buffer, guards));
        };
        Arc::strong_count(&RELEASE_THREADS) <= MAX_RELEASE_THREAD_COUNT
            && spawn_thread("clarena-release", release).is_ok()
    }

    /// Records a launch on this buffer after which the red zones are not checked.
    pub fn record_unchecked_launch(&self) {
        self.has_unchecked_launch.store(true, Relaxed);
    }

    /// With guards, fails if the completed launch of `kernel_name` has changed a red zone. An
    /// overrun that an unchecked launch may have caused is only logged.
    pub fn check_red_zones(&self, kernel_name: &str) -> Result<()> {
        if self.has_unchecked_launch.swap(false, Relaxed) {
            self.log_overrun();
            return Ok(());
        }
        self.allocation.check_red_zones(Some(kernel_name))
    }

    /// With guards, logs a change to a red zone, without a kernel name.
    pub fn log_overrun(&self) {
        self.allocation.log_overrun();
    }
}

impl PageAllocation {
    pub(super) fn new(
        pool: &'static LayerPool,
        pages: HostRange,
        accessible_pages: HostRange,
        buffer_range: HostRange,
        number: u64,
    ) -> Self {
        Self {
            pool,
            pages,
            accessible_pages,
            buffer_range,
            number,
            is_released: false.into(),
        }
    }

    fn log_overrun(&self) {
        if let Err(error) = self.check_red_zones(None) {
            log::error!("{error}");
        }
    }

    fn check_red_zones(&self, kernel_name: Option<&str>) -> Result<()> {
        if !self.pool.has_guards {
            return Ok(());
        }
        // Only zero-copy devices get pooled buffers, so the host sees the device's writes.
        let nearest_offset =
            find_overrun(self.accessible_pages, self.buffer_range, |zone, check| {
                // SAFETY: `self` owns these pages, and a red zone overlaps no buffer.
                check(unsafe {
                    std::slice::from_raw_parts_mut(zone.address as *mut u8, zone.bytes)
                });
                Ok(())
            });
        nearest_offset?.map_or(Ok(()), |offset| {
            Err(Error::Overrun(Box::new(Overrun {
                kernel: kernel_name.map(str::to_owned),
                label: None,
                site: format!("the layer (pooled buffer {})", self.number),
                bytes: self.buffer_range.bytes,
                offset,
            })))
        })
    }
}

impl Drop for PageAllocation {
    fn drop(&mut self) {
        if !self.pool.is_forked_child() {
            self.log_overrun();
            self.pool
                .free_pages(self.pages, *self.is_released.get_mut());
        }
    }
}
