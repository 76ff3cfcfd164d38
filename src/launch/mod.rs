//! Kernel launches on arena buffers.

mod arg;
mod check;
mod check_cache;
mod completion;
mod element_type;
mod enqueue;
mod introspection;
mod kernel;
mod pointers;
mod program;
mod stream;
mod time_slicer;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use opencl_sys::cl_event;
use opencl3::command_queue::CommandQueue;
use opencl3::event::Event;

use crate::arena::Arena;
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;
use crate::opencl::NdRange;
use crate::sync::{Fence, Timeline};

pub use arg::{Arg, Local};
use arg::{Value, recycle_vec};
use check::DimensionCounts;
pub use completion::Completion;
pub use kernel::Kernel;
pub use program::Program;
pub use stream::{Chunk, Stream};

/// A builder for one execution of a kernel, from [`Arena::launch`]. It borrows its buffers until it
/// is enqueued by [`run`](Self::run) or [`submit`](Self::submit).
///
/// # Examples
/// ```
/// let arena = clarena::Arena::growing()?;
/// let source = "kernel void add(global const int *from, global int *to, int amount) {
///     to[get_global_id(0)] = from[get_global_id(0)] + amount;
/// }";
/// let kernel = arena.kernel(source, "add")?;
/// let input = arena.from_slice(&[1, 2, 3])?;
/// let mut output = arena.alloc::<i32>(input.len())?;
///
/// let launch = arena.launch(&kernel).arg(&input).arg(&mut output).arg(10);
/// // SAFETY: there is one work-item for each element, and the kernel writes only `output`.
/// unsafe { launch.global([input.len()]).run()? };
/// assert_eq!(output.read()?, [11, 12, 13]);
/// # Ok::<(), clarena::Error>(())
/// ```
#[must_use = "nothing is enqueued until `run` or `submit`"]
#[doc(alias = "ExecuteKernel")]
pub struct Launch<'a> {
    arena: &'a Arena,
    kernel: &'a Kernel,
    queue: Option<&'a CommandQueue>,
    args: Vec<Value<'a>>,
    range: NdRange,
    dimensions: DimensionCounts,
    /// The events to wait for, which are borrowed for `'a`.
    events: Vec<cl_event>,
    /// The main queue's earlier commands, for a launch on the profiling queue.
    predecessor: Option<Arc<Fence>>,
    is_timed: bool,
    time_slice: Option<Duration>,
    progress: Option<Box<dyn FnMut(usize, usize) + 'a>>,
}

impl Arena {
    /// Returns a [`Launch`] of `kernel`, on which you set the arguments and the global size.
    #[inline(always)]
    #[doc(alias = "dispatch")]
    pub fn launch<'a>(&'a self, kernel: &'a Kernel) -> Launch<'a> {
        Launch {
            arena: self,
            kernel,
            queue: None,
            args: recycle_vec(kernel.recycled_args.take()),
            range: NdRange::default(),
            dimensions: DimensionCounts::default(),
            events: Vec::new(),
            predecessor: None,
            is_timed: false,
            time_slice: None,
            progress: None,
        }
    }
}

fn pad_to_3d<const N: usize>(sizes: [usize; N]) -> [usize; 3] {
    const { assert!(matches!(N, 1..=3), "an NDRange must have 1 to 3 dimensions") };
    std::array::from_fn(|axis| sizes.get(axis).copied().unwrap_or(1))
}

impl<'a> Launch<'a> {
    /// Appends the next kernel argument. [`Arg`] lists the accepted types.
    #[inline(always)]
    #[doc(alias("set_arg", "clSetKernelArg"))]
    pub fn arg(mut self, arg: impl Into<Arg<'a>>) -> Self {
        let value = match arg.into().0 {
            Value::Alias(index) if let Some(earlier) = self.args.get(index) => earlier.clone(),
            value => value,
        };
        self.args.push(value);
        self
    }

    /// Sets the number of work-items in each of 1 to 3 dimensions. Every launch needs this. If any
    /// dimension is 0, the kernel does not run.
    #[doc(alias("global_work_size", "ndrange"))]
    pub fn global<const N: usize>(mut self, size: [usize; N]) -> Self {
        self.range.dimension_count = N;
        self.range.global = pad_to_3d(size);
        self
    }

    /// Sets the work-group size in each dimension of the global size. The default is the kernel's
    /// `reqd_work_group_size` attribute, or else the driver's choice.
    #[doc(alias("local_work_size", "work_group_size"))]
    pub fn local<const N: usize>(mut self, size: [usize; N]) -> Self {
        self.dimensions.local = N;
        self.range.local = Some(pad_to_3d(size));
        self
    }

    /// Sets the first global ID in each dimension of the global size. The default is 0.
    #[doc(alias = "global_work_offset")]
    pub fn offset<const N: usize>(mut self, offset: [usize; N]) -> Self {
        self.dimensions.offset = N;
        self.range.offset = pad_to_3d(offset);
        self.range.offset[N..].fill(0);
        self
    }

    /// Makes the launch also wait for `event`, which may be a [`Completion`]. As in OpenCL, you
    /// must flush the queue of an event of your own.
    #[doc(alias = "event_wait_list")]
    pub fn after(mut self, event: &'a Event) -> Self {
        self.events.push(event.get());
        self
    }

    /// Makes the device measure the kernel's execution time, for [`Completion::duration`]. A queue
    /// other than the arena's needs `CL_QUEUE_PROFILING_ENABLE` for this.
    #[doc(alias = "profiling")]
    pub fn timed(mut self) -> Self {
        self.is_timed = true;
        self
    }

    /// Enqueues the launch on `queue` instead of the arena's queue. `queue` must belong to the
    /// arena's context.
    pub fn on(mut self, queue: &'a CommandQueue) -> Self {
        self.queue = Some(queue);
        self
    }

    /// Splits the range into commands that each take about `time_slice`, so that a display watchdog
    /// does not reset the device. Each command has at least one work-group, and [`run`](Self::run)
    /// waits for all of them.
    ///
    /// The kernel must come from [`Arena::kernel`] or a [`Program`]. If its source may call a
    /// function that depends on the whole range, such as `get_group_id`, it is rebuilt for this
    /// global size so that the results are those of an unsplit launch. See
    /// [Errors](crate::manual::errors).
    #[doc(alias("watchdog", "TDR"))]
    pub fn time_sliced(mut self, time_slice: Duration) -> Self {
        self.time_slice = Some(time_slice);
        self
    }

    /// Sets a callback that runs after each command of a [time-sliced](Self::time_sliced) launch.
    /// It receives the number of completed work-items and the total.
    pub fn on_progress(mut self, progress: impl FnMut(usize, usize) + 'a) -> Self {
        self.progress = Some(Box::new(progress));
        self
    }

    /// Checks the launch, and enqueues it after the earlier commands that conflict with it: those
    /// that write the bytes that it reads, and those that access the bytes that it writes.
    ///
    /// A buffer counts as written unless it is passed as `&` for a `const` or `constant` pointer.
    ///
    /// The call waits for the device only with [guards](crate::Builder::guards) or [time
    /// slices](Self::time_sliced), or while the arena drains a segment to return
    /// [overcommitted](crate::Stats::excess) memory. Otherwise a kernel that fails is reported by a
    /// later use of its buffers.
    ///
    /// # Errors
    /// - [`Error::Launch`] if the arguments or the range fail a check, or the driver rejects them.
    ///   Its [`LaunchFault`](crate::LaunchFault) gives the cause.
    /// - [`Error::ForeignContext`] if the kernel, the queue, a buffer or an event belongs to
    ///   another context.
    /// - [`Error::DeviceFailed`] if an event or an earlier command on a buffer has failed, or if
    ///   the kernel fails while the call waits for it.
    /// - [`Error::Overrun`] if guards find an out-of-bounds write.
    /// - [`Error::Build`] if the kernel cannot be rebuilt for time slices.
    /// - [`Error::DriverBug`] if the driver cannot use a sub-buffer at an argument's offset.
    /// - [`Error::Timeout`] if the arena is replacing a buffer's [segment](crate::manual::concepts),
    ///   and that exceeds the [wait limit](crate::Builder::wait_limit).
    /// - [`Error::Driver`] if an OpenCL call fails.
    /// - [`Error::ForkedChild`] in a forked child.
    ///
    /// # Safety
    /// - The kernel must stay within the bounds of its buffers and its local memory.
    /// - It must write only to buffers that were passed as `&mut`, as a
    ///   [`SliceMut`](crate::SliceMut) or as [`Arg::unmanaged`].
    /// - Its parameters must match the arguments. Their kinds, sizes, element types and alignments
    ///   are checked, but a struct's layout is not. For a [`Kernel`] that you built yourself,
    ///   structs and typedefs are not checked, and without `-cl-kernel-arg-info` no parameter's
    ///   type is.
    #[inline]
    #[doc(alias("enqueue", "clEnqueueNDRangeKernel", "enqueue_nd_range"))]
    pub unsafe fn run(mut self) -> Result<()> {
        let timeline = self.get_timeline()?;
        // SAFETY: the kernel stays in bounds, writes only writable arguments, and matches their
        // types.
        let result = unsafe { self.check_and_enqueue(&timeline) }.map(drop);
        self.kernel.recycled_args.replace(recycle_vec(self.args));
        result
    }

    /// Like [`run`](Self::run), but also flushes the launch to the device and returns its
    /// [`Completion`].
    ///
    /// # Errors
    /// - [`Error::NotTimed`] if the launch is [timed](Self::timed) on a queue that is not the
    ///   arena's and lacks `CL_QUEUE_PROFILING_ENABLE`.
    /// - The errors of [`run`](Self::run), such as [`Error::Launch`].
    ///
    /// # Safety
    /// The kernel must meet the contract of [`run`](Self::run): it stays within bounds, writes only
    /// to buffers that were passed for writing, and has parameters that match the arguments.
    #[doc(alias = "clFlush")]
    pub unsafe fn submit(mut self) -> Result<Completion> {
        let (timeline, context) = (self.get_timeline()?, self.arena.get_device_context());
        let fences = if self.is_timed && !timeline.queue.has_profiling() {
            // SAFETY: the kernel stays in bounds, writes only writable arguments, and matches their
            // types.
            unsafe { self.enqueue_on_profiling_queue(&timeline) }
        } else {
            // SAFETY: the kernel stays in bounds, writes only writable arguments, and matches their
            // types.
            unsafe { self.enqueue_kernel_or_marker(&timeline) }
        }?;
        let flush_result = fences.last.timeline.flush_new_commands();
        flush_result.map_err(|error| context.annotate_error(error))?;
        Ok(Completion::new(self.arena, fences))
    }
}

impl fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch")
            .field("args", &self.args)
            .field("global", &&self.range.global[..self.range.dimension_count])
            .finish_non_exhaustive()
    }
}
