//! A loan of a buffer to a queue, exposed as an opencl3 buffer.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;

use opencl_sys::cl_mem;
use opencl3::event::Event;
use opencl3::memory::{Buffer as ClBuffer, ClMem};

use crate::error::Result;
use crate::sync::{end_external_use, record_external_event};

/// A loan of a buffer's `cl_mem` to a queue, from [`Buffer::lend`](crate::Buffer::lend). Dropping
/// it ends the loan.
///
/// It dereferences to an opencl3 buffer, and has the layout of a `cl_mem`, so `set_arg(&lent)`
/// works.
///
/// # Examples
/// ```
/// let arena = clarena::Arena::growing()?;
/// let queue = arena.queue();
/// let mut numbers = arena.alloc::<u32>(4)?;
/// {
///     let mut lent = numbers.lend(queue)?;
///     // SAFETY: the buffer has 16 bytes and is lent to `queue`, and the handle is not replaced.
///     let event = unsafe { queue.enqueue_fill_buffer(lent.as_mut(), &[7], 0, 16, &[])? };
///     lent.record_event(&event)?;
/// }
/// assert_eq!(numbers.read()?, [7; 4]);
/// # Ok::<(), clarena::Error>(())
/// ```
#[repr(transparent)]
#[derive(Debug)]
#[doc(alias("cl_mem", "loan"))]
pub struct Lent<'a, T> {
    /// The arena owns the handle, so forgetting the loan does not leak it.
    raw: ManuallyDrop<ClBuffer<T>>,
    owner: PhantomData<&'a mut [T]>,
}

const _: () = assert!(size_of::<Lent<u8>>() == size_of::<cl_mem>());

impl<T> Lent<'_, T> {
    /// `mem` must outlive the loan.
    pub(super) fn new(mem: cl_mem) -> Self {
        Self {
            raw: ManuallyDrop::new(ClBuffer::new(mem)),
            owner: PhantomData,
        }
    }

    /// Records the event of a command that you enqueued on this loan. If that command fails, later
    /// uses of the buffer return [`Error::DeviceFailed`](crate::Error::DeviceFailed).
    ///
    /// OpenCL reports a command's failure only through its own event.
    ///
    /// # Errors
    /// - [`Error::Driver`](crate::Error::Driver) if the event cannot be retained.
    /// - [`Error::ForkedChild`](crate::Error::ForkedChild) in a forked child.
    pub fn record_event(&self, event: &Event) -> Result<()> {
        // SAFETY: `event` is borrowed, so its handle is valid.
        unsafe { record_external_event(self.raw.get(), event.get()) }
    }

    /// Returns the opencl3 buffer, for calls such as `enqueue_write_buffer` that take it by `&mut`.
    ///
    /// # Safety
    /// The caller must not replace or swap the value behind the reference. Dropping that value
    /// would release a handle that the arena owns.
    pub unsafe fn as_mut(&mut self) -> &mut ClBuffer<T> {
        &mut self.raw
    }
}

impl<T> Deref for Lent<'_, T> {
    type Target = ClBuffer<T>;

    fn deref(&self) -> &ClBuffer<T> {
        &self.raw
    }
}

/// Ends the loan. Having a destructor also extends the borrow to the end of the scope, which
/// matters because a kernel is usually enqueued some lines after `set_arg`.
impl<T> Drop for Lent<'_, T> {
    fn drop(&mut self) {
        end_external_use(self.raw.get());
    }
}
