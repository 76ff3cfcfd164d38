//! A command queue, and the commands that the library enqueues.

use std::ops::Range;
use std::ptr;

use opencl_sys::*;

use super::context::{query_queue_context, query_queue_device};
use super::{Event, MemObject};
use crate::error::{Error, Result};

owned_handle!(QueueHandle, clReleaseCommandQueue);

/// Calls a `clEnqueue…` function that returns a status. Omit the queue and the last three
/// arguments. The macro needs an `unsafe` block.
macro_rules! enqueue {
    ($queue:expr, $wait_list:expr, $name:ident($($arg:expr),*)) => {
        $crate::opencl::queue::create_event($wait_list, |wait_count, wait_list, event| {
            call!($name($queue.as_raw(), $($arg,)* wait_count, wait_list, event))
        })
    };
}
pub(super) use enqueue;

/// A retained command queue. Every `wait_list` parameter must contain only valid events.
pub(crate) struct Queue {
    handle: QueueHandle,
    device: usize,
    properties: cl_command_queue_properties,
}

/// The work-items of a launch.
#[derive(Clone, Copy, Default)]
pub(crate) struct NdRange {
    pub(crate) dimension_count: usize,
    pub(crate) offset: [usize; 3],
    pub(crate) global: [usize; 3],
    pub(crate) local: Option<[usize; 3]>,
}

impl NdRange {
    #[inline]
    pub(crate) fn count_work_items(&self) -> usize {
        self.global.into_iter().fold(1, usize::saturating_mul)
    }
}

/// Passes `call` the last three arguments of a `clEnqueue…` function, and returns the new event.
#[inline(always)]
pub(super) fn create_event(
    wait_list: &[cl_event],
    call: impl FnOnce(cl_uint, *const cl_event, *mut cl_event) -> Result<()>,
) -> Result<Event> {
    let pointer = wait_list
        .first()
        .map_or(ptr::null(), |_| wait_list.as_ptr());
    let mut event = ptr::null_mut();
    call(wait_list.len() as cl_uint, pointer, &mut event)?;
    // SAFETY: the call succeeded, so `event` is a new reference.
    Ok(unsafe { Event::from_raw(event) })
}

impl Queue {
    /// # Safety
    /// `context` is valid and contains `device`.
    pub(crate) unsafe fn create(
        context: cl_context,
        device: cl_device_id,
        properties: cl_command_queue_properties,
    ) -> Result<Self> {
        // SAFETY: `context` is valid and contains `device`.
        let raw = unsafe { create!(clCreateCommandQueue(context, device, properties)) }?;
        Ok(Self {
            handle: QueueHandle(raw),
            device: device as usize,
            properties,
        })
    }

    /// Retains a user's queue. Fails if the queue does not belong to `context`.
    ///
    /// # Safety
    /// `raw` is valid.
    pub(crate) unsafe fn retain(raw: cl_command_queue, context: cl_context) -> Result<Self> {
        // SAFETY: `raw` is valid, and the new value owns the new reference.
        unsafe {
            if query_queue_context(raw)? != context {
                return Err(Error::ForeignContext { object: "queue" });
            }
            Ok(Self {
                properties: query!(clGetCommandQueueInfo(raw, CL_QUEUE_PROPERTIES))?,
                device: query_queue_device(raw)? as usize,
                handle: call!(clRetainCommandQueue(raw)).map(|()| QueueHandle(raw))?,
            })
        }
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> cl_command_queue {
        self.handle.as_raw()
    }

    #[inline]
    pub(crate) fn get_device(&self) -> cl_device_id {
        self.device as _
    }

    #[inline]
    pub(crate) fn is_in_order(&self) -> bool {
        self.properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE == 0
    }

    pub(crate) fn has_profiling(&self) -> bool {
        self.properties & CL_QUEUE_PROFILING_ENABLE != 0
    }

    pub(crate) fn flush(&self) -> Result<()> {
        // SAFETY: `self` owns a reference to the queue.
        unsafe { call!(clFlush(self.as_raw())) }
    }

    /// Enqueues a marker. If `wait_list` is empty, the marker completes after all earlier commands.
    ///
    /// # Safety
    /// `wait_list` contains valid events.
    pub(crate) unsafe fn enqueue_marker(&self, wait_list: &[cl_event]) -> Result<Event> {
        // SAFETY: the queue and `wait_list` are valid.
        unsafe { enqueue!(self, wait_list, clEnqueueMarkerWithWaitList()) }
    }

    /// # Safety
    /// `wait_list` contains valid events.
    pub(crate) unsafe fn enqueue_barrier(&self, wait_list: &[cl_event]) -> Result<Event> {
        // SAFETY: the queue and `wait_list` are valid.
        unsafe { enqueue!(self, wait_list, clEnqueueBarrierWithWaitList()) }
    }

    /// Migrates all of `mem` to this queue's device, and finishes the queue.
    pub(crate) fn migrate_buffer(&self, mem: &MemObject, keeps_contents: bool) -> Result<()> {
        let flags = u64::from(!keeps_contents) * CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED;
        // SAFETY: the queue and `mem` are borrowed, and so valid.
        unsafe {
            enqueue!(
                self,
                &[],
                clEnqueueMigrateMemObjects(1, &mem.as_raw(), flags)
            )?
            .wait()?;
            call!(clFinish(self.as_raw()))
        }
    }

    /// Copies from `offset` in `mem` to `output`, and waits.
    pub(crate) fn read_buffer(
        &self,
        mem: &MemObject,
        offset: usize,
        output: &mut [u8],
    ) -> Result<()> {
        let (mem, size, data) = (mem.as_raw(), output.len(), output.as_mut_ptr().cast());
        // SAFETY: the handles are borrowed, and the call blocks until it is done with `output`.
        unsafe {
            enqueue!(
                self,
                &[],
                clEnqueueReadBuffer(mem, CL_TRUE, offset, size, data)
            )
        }?
        .wait()
    }

    /// Copies `input` to `offset` in `mem`, and waits.
    ///
    /// # Safety
    /// Nothing else uses that part of `mem` during the call.
    pub(crate) unsafe fn write_buffer(
        &self,
        mem: &MemObject,
        offset: usize,
        input: &[u8],
    ) -> Result<()> {
        let (mem, size, data) = (mem.as_raw(), input.len(), input.as_ptr().cast());
        // SAFETY: the handles are borrowed, and the call blocks until it is done with `input`.
        unsafe {
            enqueue!(
                self,
                &[],
                clEnqueueWriteBuffer(mem, CL_TRUE, offset, size, data)
            )
        }?
        .wait()
    }

    /// Copies the start of `mem` to `output`.
    ///
    /// # Safety
    /// `mem` is valid. Until the command completes, `output` stays allocated and is not accessed.
    pub(crate) unsafe fn enqueue_read(
        &self,
        mem: cl_mem,
        output: &mut [u8],
        wait_list: &[cl_event],
    ) -> Result<Event> {
        let (size, data) = (output.len(), output.as_mut_ptr().cast());
        // SAFETY: the handles are valid, and `output` outlives the command.
        unsafe {
            enqueue!(
                self,
                wait_list,
                clEnqueueReadBuffer(mem, CL_FALSE, 0, size, data)
            )
        }
    }

    /// Copies `input` to the start of `mem`.
    ///
    /// # Safety
    /// `mem` is valid. Until the command completes, `input` is unchanged and nothing else uses
    /// `mem`.
    pub(crate) unsafe fn enqueue_write(
        &self,
        mem: cl_mem,
        input: &[u8],
        wait_list: &[cl_event],
    ) -> Result<Event> {
        let (size, data) = (input.len(), input.as_ptr().cast());
        // SAFETY: the handles are valid, and `input` outlives the command.
        unsafe {
            enqueue!(
                self,
                wait_list,
                clEnqueueWriteBuffer(mem, CL_FALSE, 0, size, data)
            )
        }
    }

    /// Fills the range `bytes` of `mem` with copies of `pattern`.
    ///
    /// # Safety
    /// `mem` is valid, and nothing else uses the range until the command completes.
    pub(crate) unsafe fn enqueue_fill(
        &self,
        mem: cl_mem,
        pattern: &[u8],
        bytes: Range<usize>,
        wait_list: &[cl_event],
    ) -> Result<Event> {
        let (data, size) = (pattern.as_ptr().cast(), pattern.len());
        // SAFETY: the handles are valid, and the driver copies `pattern` before it returns.
        unsafe {
            enqueue!(
                self,
                wait_list,
                clEnqueueFillBuffer(mem, data, size, bytes.start, bytes.len())
            )
        }
    }

    /// Copies the first `bytes` of `source` to `target`.
    ///
    /// # Safety
    /// Both handles are valid. Until the command completes, nothing else writes `source` or uses
    /// `target`.
    pub(crate) unsafe fn enqueue_copy(
        &self,
        [source, target]: [cl_mem; 2],
        bytes: usize,
        wait_list: &[cl_event],
    ) -> Result<Event> {
        // SAFETY: the handles are valid, and the driver checks `bytes` against their sizes.
        unsafe {
            enqueue!(
                self,
                wait_list,
                clEnqueueCopyBuffer(source, target, 0, 0, bytes)
            )
        }
    }

    /// # Safety
    /// `kernel` is valid, and running it with its arguments over `range` is sound.
    #[inline(always)]
    pub(crate) unsafe fn enqueue_kernel(
        &self,
        kernel: cl_kernel,
        range: &NdRange,
        wait_list: &[cl_event],
    ) -> Result<Event> {
        let (dimension_count, offset) = (range.dimension_count as cl_uint, range.offset.as_ptr());
        let global = range.global.as_ptr();
        let local = (range.local.as_ref()).map_or(ptr::null(), |sizes| sizes.as_ptr());
        // SAFETY: the handles are valid, and the three arrays outlive the call.
        unsafe {
            enqueue!(
                self,
                wait_list,
                clEnqueueNDRangeKernel(kernel, dimension_count, offset, global, local)
            )
        }
    }
}
