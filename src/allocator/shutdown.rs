//! Frees everything when the arena's last owner drops.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use super::deferred_frees::Blocker;
use super::segment_table::SegmentState;
use super::{Allocator, PollMode};
use crate::opencl::{has_pending_destructions, poll_destructions};
use crate::threads::{Cleanup, ExitGuard, run_unless_exiting, spawn_thread};
use crate::wait::{Backoff, DRIVER_TIMEOUT, wait_until};

/// A segment that outlives its release by this long counts as retained. Its memory is freed when
/// the driver destroys it.
const DESTRUCTION_TIMEOUT: Duration = Duration::from_secs(1);

/// The dummy batches can take over a second on a GPU that other processes keep busy.
const RECYCLING_TIMEOUT: Duration = Duration::from_secs(5);

/// The interval at which a background thread polls after a timeout.
const BACKGROUND_POLL_INTERVAL: Duration = Duration::from_millis(100);

impl Allocator {
    /// Waits for the device and frees everything. After a timeout, a background thread continues.
    pub(crate) fn shut_down(self: &Arc<Self>) {
        self.worker.stop();
        if self.wait_for_device() && self.context.recycle_idle_batches(RECYCLING_TIMEOUT) {
            self.release_segments();
            if has_pending_destructions() {
                let _ = spawn_thread("clarena-shutdown", poll_pending_destructions);
            }
        } else {
            log::error!(
                "arena shutdown timed out with commands in flight (wait_limit {:?}): the arena \
                 stays allocated until they complete",
                self.wait_timeout
            );
            self.spawn_cleanup(Self::finish_after_timeout);
        }
        self.context.notifier.shut_down();
        self.import_owners.shut_down();
    }

    /// Runs [`Self::shut_down`] on a new thread. This is for a drop inside a driver's callback,
    /// since the driver frees nothing until the callback returns.
    #[cold]
    pub(crate) fn shut_down_in_background(self: &Arc<Self>) {
        let exit_guard = ExitGuard::new(Cleanup::Running);
        self.spawn_cleanup(move |allocator| {
            allocator.shut_down();
            // Waits for the other references, so that this thread releases the context, and not the
            // callback.
            wait_until(DRIVER_TIMEOUT, || Arc::strong_count(&allocator) == 1);
            drop((allocator, exit_guard));
        });
    }

    fn wait_for_device(&self) -> bool {
        let (mut backoff, mut last_progress) = (Backoff::default(), None);
        while let Some(progress) = self.release_allocations() {
            if last_progress.replace(progress) != Some(progress) {
                backoff = Backoff::default();
            } else if backoff.get_elapsed_time() > self.wait_timeout.max(DRIVER_TIMEOUT) {
                return false;
            }
            backoff.pause();
        }
        true
    }

    fn finish_after_timeout(self: Arc<Self>) {
        let wait_until_idle = || {
            while let Some(Some(_)) = run_unless_exiting(|| self.release_allocations()) {
                std::thread::sleep(BACKGROUND_POLL_INTERVAL);
            }
        };
        wait_until_idle();
        run_unless_exiting(|| self.context.recycle_idle_batches(DRIVER_TIMEOUT));
        wait_until_idle();
        // An exiting process must not release handles that the device still uses.
        let allocator = ManuallyDrop::new(self);
        run_unless_exiting(|| ManuallyDrop::into_inner(allocator).release_segments());
        poll_pending_destructions();
    }

    fn spawn_cleanup(self: &Arc<Self>, job: impl FnOnce(Arc<Self>) + Send + 'static) {
        let allocator = Arc::clone(self);
        if let Err(error) = spawn_thread("clarena-shutdown", move || job(allocator)) {
            log::error!("leaking the arena: failed to spawn the shutdown thread: {error}");
            std::mem::forget(Arc::clone(self));
        }
    }

    /// Returns `None` once every command has retired, and until then a value that changes with
    /// the device's progress. Launches without buffers count too, since some drivers crash if the
    /// process exits during one.
    fn release_allocations(&self) -> Option<(usize, u64)> {
        self.lock_state().evict_cached(|_| true);
        self.process_deferred_frees(PollMode::Shutdown);
        let (is_idle, state) = (self.context.poll_all(), self.lock_state());
        let count =
            state.deferred_frees.count_allocations() + state.deferred_imports.count_allocations();
        let count = count + usize::from(!state.cache.is_empty());
        (count > 0 || !is_idle).then(|| (count, self.context.main_queue.get_retired_index()))
    }

    fn release_segments(&self) {
        let segments = self.lock_state().suballocator.list_segments();
        for (segment, _) in segments {
            let allocations = self.lock_state().sub_buffers.remove_segment(segment);
            drop(allocations);
            let released = self
                .lock_segments()
                .set_state(segment, true, SegmentState::Destroying);
            drop(released);
        }
        wait_until(
            self.wait_timeout.clamp(DRIVER_TIMEOUT, DESTRUCTION_TIMEOUT),
            || {
                self.process_deferred_frees(PollMode::Shutdown);
                let state = self.lock_state();
                let deferred_count = state.deferred_frees.count(&Blocker::ALL)
                    + state.deferred_imports.count(&Blocker::ALL);
                deferred_count == 0 && state.suballocator.list_segments().is_empty()
            },
        );
        if self.context.has_unrecyclable_queue() {
            log::error!(
                "leaking the address range of an arena of {} bytes: a failed queue may keep it pinned",
                self.limit.bytes
            );
            self.pages.keep_mapped();
        }
    }
}

/// Nothing else would free the memory of a polled segment that the user has retained. One thread
/// does this for all arenas.
fn poll_pending_destructions() {
    static IS_POLLING: AtomicBool = AtomicBool::new(false);
    let mut is_exiting = false;
    // A thread that finds the flag set can exit, since its holder checks again after clearing it.
    while !is_exiting && has_pending_destructions() && !IS_POLLING.swap(true, SeqCst) {
        is_exiting = run_unless_exiting(poll_destructions).is_none();
        std::thread::sleep(BACKGROUND_POLL_INTERVAL);
        IS_POLLING.store(false, SeqCst);
    }
}
