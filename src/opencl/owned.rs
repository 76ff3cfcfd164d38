//! Wraps opencl3's objects, whose own `Drop` panics if the driver fails a release.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::kernel::Kernel;

use crate::error::Result;
use crate::host::ForkGeneration;
use crate::threads::drop_without_unwinding;

/// Releases its object on drop and logs a failure. In a forked child it leaks the object.
#[derive(Clone, Debug)]
pub(crate) struct ForkSafeHandle<T: ReleaseHandle> {
    object: ManuallyDrop<T>,
    fork_generation: ForkGeneration,
}

pub(crate) trait ReleaseHandle {
    fn release(self) -> Result<()>;
}

impl<T: ReleaseHandle> ForkSafeHandle<T> {
    pub(crate) fn new(object: T) -> Self {
        Self {
            object: ManuallyDrop::new(object),
            fork_generation: ForkGeneration::current(),
        }
    }

    pub(crate) fn check_not_forked(&self) -> Result<()> {
        self.fork_generation.check_not_forked()
    }
}

impl<T: ReleaseHandle> Deref for ForkSafeHandle<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.object
    }
}

impl<T: ReleaseHandle> Drop for ForkSafeHandle<T> {
    fn drop(&mut self) {
        if self.fork_generation.is_current()
            // SAFETY: `self.object` is not used after `drop`.
            && let Err(error) = unsafe { ManuallyDrop::take(&mut self.object) }.release()
        {
            log::error!("{error}");
        }
    }
}

impl<T: ReleaseHandle> ReleaseHandle for Arc<T> {
    fn release(self) -> Result<()> {
        Arc::into_inner(self).map_or(Ok(()), T::release)
    }
}

impl ReleaseHandle for Kernel {
    fn release(self) -> Result<()> {
        // SAFETY: the value owned this reference, and is not dropped.
        unsafe { call!(clReleaseKernel(ManuallyDrop::new(self).get())) }
    }
}

impl ReleaseHandle for CommandQueue {
    fn release(self) -> Result<()> {
        // SAFETY: the value owned this reference, and is not dropped.
        unsafe { call!(clReleaseCommandQueue(ManuallyDrop::new(self).get())) }
    }
}

impl ReleaseHandle for Context {
    fn release(self) -> Result<()> {
        // Only `Context::drop` can free the device list.
        drop_without_unwinding(self);
        Ok(())
    }
}
