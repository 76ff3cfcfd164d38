//! The completion status of a launch.

use std::fmt;
use std::future::Future;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use opencl3::event::Event;

use super::enqueue::LaunchFences;
use crate::arena::Arena;
use crate::error::{Error, Result};
use crate::sync::{Fence, Signal};

/// A handle to a submitted launch, from [`Launch::submit`](crate::Launch::submit).
///
/// You can poll it, wait for it, or `.await` it on any executor. It dereferences to the launch's
/// OpenCL event, for [`Launch::after`](crate::Launch::after) and for wait lists of your own.
/// Dropping it does not wait for the launch, unless it is the arena's last owner.
///
/// # Examples
/// ```
/// let arena = clarena::Arena::growing()?;
/// let kernel = arena.kernel("kernel void set(global int *xs) { xs[0] = 7; }", "set")?;
/// let mut number = arena.alloc::<i32>(1)?;
///
/// let launch = arena.launch(&kernel).arg(&mut number).global([1]).timed();
/// // SAFETY: the kernel writes only the buffer's one element.
/// let completion = unsafe { launch.submit()? };
/// completion.wait()?; // or `completion.await?`
/// assert!(completion.is_done()?);
/// println!("the kernel took {:?}", completion.duration()?);
/// # Ok::<(), clarena::Error>(())
/// ```
#[doc(alias("event", "cl_event", "fence"))]
pub struct Completion {
    /// `last` owns the event's reference.
    event: ManuallyDrop<Event>,
    /// The first command of a time-sliced launch.
    first: Option<Arc<Fence>>,
    last: Arc<Fence>,
    /// Created when the future is first polled.
    signal: Option<Arc<Signal>>,
    arena: Arena,
}

impl Completion {
    pub(super) fn new(arena: &Arena, LaunchFences { first, last }: LaunchFences) -> Self {
        Self {
            event: ManuallyDrop::new(Event::new(last.get_event())),
            first,
            last,
            signal: None,
            arena: arena.clone(),
        }
    }

    /// Returns whether the launch is complete, without waiting.
    ///
    /// # Errors
    /// - [`Error::DeviceFailed`] if the launch, or a command that it depends on, has failed.
    /// - [`Error::Driver`] if an OpenCL call fails.
    /// - [`Error::ForkedChild`] in a forked child.
    pub fn is_done(&self) -> Result<bool> {
        self.query_fence(Fence::poll)
    }

    /// Blocks until the launch is complete.
    ///
    /// # Errors
    /// The errors of [`is_done`](Self::is_done), such as [`Error::DeviceFailed`].
    #[doc(alias("clWaitForEvents", "synchronize"))]
    pub fn wait(&self) -> Result<()> {
        self.query_fence(Fence::wait)
    }

    /// Waits for the launch, and returns its execution time by the device's clock.
    ///
    /// # Errors
    /// [`Error::NotTimed`] if the launch was not [timed](crate::Launch::timed) and its queue lacks
    /// `CL_QUEUE_PROFILING_ENABLE`, and the errors of [`wait`](Self::wait).
    #[doc(alias("clGetEventProfilingInfo", "elapsed_time"))]
    pub fn duration(&self) -> Result<Duration> {
        self.wait()?;
        if !self.last.timeline.queue.has_profiling() {
            return Err(Error::NotTimed);
        }
        let first = self.first.as_ref().unwrap_or(&self.last);
        self.last.query_time_since_start_of(first)
    }

    fn query_fence<T>(&self, query: impl FnOnce(&Arc<Fence>) -> Result<T>) -> Result<T> {
        let context = self.arena.get_device_context();
        context.fork_generation.check_not_forked()?;
        query(&self.last).map_err(|error| context.annotate_error(error))
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        if self.is_done()? {
            return Poll::Ready(Ok(()));
        }
        match &self.signal {
            Some(signal) if signal.update_waker(context.waker()) => {}
            // A driver may run the callback shortly before a status query reports completion.
            Some(_) => return Poll::Ready(self.wait()),
            None => {
                let notifier = &self.arena.get_device_context().notifier;
                self.signal = Some(notifier.subscribe(&self.last, context.waker())?);
            }
        }
        Poll::Pending
    }
}

impl Deref for Completion {
    type Target = Event;

    fn deref(&self) -> &Event {
        &self.event
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Completion(done: {:?})", self.last.is_complete())
    }
}
