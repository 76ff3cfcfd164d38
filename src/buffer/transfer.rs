//! Asynchronous copies between buffers and borrowed host memory, on the main queue.

use std::marker::PhantomData;
use std::sync::Arc;

use super::BufferView;
use crate::error::Result;
use crate::sync::{AccessKind, Fence};
use crate::wait::Backoff;

/// Keeps host memory borrowed for `'a` while copies may access it. The drop waits for the copies.
pub(crate) struct Transfers<'a> {
    fences: Vec<Arc<Fence>>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Transfers<'a> {
    /// # Safety
    /// The result must be dropped, and not leaked.
    pub(crate) unsafe fn new() -> Self {
        Self {
            fences: Vec::new(),
            borrow: PhantomData,
        }
    }

    /// `target` must be an exclusively borrowed buffer with the size of `source`.
    pub(crate) fn upload(&mut self, source: &'a [u8], target: BufferView) -> Result<()> {
        // SAFETY: `source` stays borrowed until the fence is complete. `mem` is bound and has the
        // same size.
        let fence = target.enqueue_command(AccessKind::Write, |queue, mem, wait_list| unsafe {
            queue.enqueue_write(mem, source, wait_list)
        })?;
        self.fences.extend(fence);
        Ok(())
    }

    /// `source` must be a whole buffer with the size of `target`.
    pub(crate) fn download(&mut self, source: BufferView, target: &'a mut [u8]) -> Result<()> {
        // SAFETY: `target` stays borrowed until the fence is complete. `mem` is bound and has the
        // same size.
        let fence = source.enqueue_command(AccessKind::Read, |queue, mem, wait_list| unsafe {
            queue.enqueue_read(mem, target, wait_list)
        })?;
        self.fences.extend(fence);
        Ok(())
    }

    /// Waits for all enqueued copies. Fails if a copy or one of its dependencies has failed.
    pub(crate) fn wait(&mut self) -> Result<()> {
        self.fences
            .iter()
            .rev()
            .try_for_each(|fence| fence.wait())?;
        self.fences.clear();
        Ok(())
    }
}

impl Drop for Transfers<'_> {
    fn drop(&mut self) {
        let mut backoff = Backoff::default();
        for fence in self.fences.iter().rev() {
            // A failed wait is retried, because the driver may still access the memory.
            while fence.wait().is_err() && fence.is_pending() {
                backoff.pause();
            }
        }
    }
}
