//! The thread that processes deferred frees and reclaims overcommit. It runs only while there is
//! such work.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::allocate::SEGMENT_CHANGE_TIMEOUT;
use super::deferred_frees::Blocker;
use super::{Allocator, PollMode};
use crate::device::DriverWorkarounds;
use crate::host::HostRange;
use crate::sync::FenceList;
use crate::threads::{Cleanup, ExitGuard, run_unless_exiting, spawn_thread};
use crate::wait::lock;

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// After a full pass, whose cost grows with the arena's contents, the next one is delayed by this
/// many times its duration.
const SLEEP_TO_WORK_RATIO: u32 = 8;

/// Limits that delay, since a pass that waits for a lock or a busy device uses no processor time.
const MAX_FULL_PASS_DELAY: Duration = Duration::from_secs(2);

/// Overcommit that lasts this long evicts the cache and destroys idle segments. After four times as
/// long, busy segments are drained or have their free ranges decommitted.
const OVERCOMMIT_RECLAIM_DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Worker {
    thread: Mutex<WorkerThread>,
    is_stopped: AtomicBool,
    /// Set when an import is dropped, since the program may be waiting for its owner's drop.
    is_urgent: AtomicBool,
}

#[derive(Default)]
struct WorkerThread {
    /// Kept after the work is done, since the thread holds the allocator until it exits.
    handle: Option<JoinHandle<()>>,
    is_running: bool,
    /// Held while imports are being released. Their owners may hold the last clone of the arena, in
    /// which case no drop waits for them.
    exit_guard: Option<ExitGuard>,
}

struct OvercommitState {
    start_time: Instant,
    /// For each segment, the commands that kept it busy, and when they were listed. If they
    /// complete, the device is making progress, and a drain is likely to succeed.
    busy_fences: FxHashMap<HostRange, (FenceList, Instant)>,
}

impl Worker {
    pub(super) fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
        let handle = lock(&self.thread).handle.take();
        if let Some(handle) = handle {
            handle.thread().unpark();
            let _ = handle.join();
        }
        lock(&self.thread).exit_guard = None;
    }
}

impl Allocator {
    /// Starts the worker if it has work. If the thread cannot be spawned, requests and `trim` do
    /// that work.
    pub(super) fn start_worker(self: &Arc<Self>, is_urgent: bool) {
        let queue = &self.context.main_queue;
        // On drivers where each poll is a blocking wait, the worker would race with the user's
        // waits.
        if queue.needs_workaround(DriverWorkarounds::COMPLETES_ONLY_IN_WAITS)
            || !is_urgent && queue.needs_workaround(DriverWorkarounds::CRASHES_ON_THREADS)
        {
            return;
        }
        let mut thread = lock(&self.worker.thread);
        if !thread.is_running && self.has_background_work() {
            let (allocator, previous) = (Arc::clone(self), thread.handle.take());
            let job = move || {
                previous.map(JoinHandle::join);
                allocator.run_worker();
            };
            thread.handle = spawn_thread("clarena-worker", job).ok();
            thread.is_running = thread.handle.is_some();
        } else if let Some(handle) = thread.handle.as_ref().filter(|_| is_urgent) {
            self.worker.is_urgent.store(true, Relaxed);
            handle.thread().unpark();
        }
        if is_urgent {
            self.update_exit_guard(&mut thread);
        }
    }

    fn update_exit_guard(&self, thread: &mut WorkerThread) {
        let has_imports =
            thread.is_running && self.lock_state().deferred_imports.count(&Blocker::ALL) > 0;
        thread.exit_guard = has_imports.then(|| ExitGuard::new(Cleanup::PendingRelease));
    }

    fn has_background_work(&self) -> bool {
        let state = self.lock_state();
        let deferred_count =
            state.deferred_frees.count(&Blocker::ALL) + state.deferred_imports.count(&Blocker::ALL);
        drop(state);
        deferred_count > 0 || self.pages.get_overcommit_bytes() > 0
    }

    fn run_worker(&self) {
        let mut wake_time = Instant::now();
        let mut next_full_pass = Instant::now();
        let mut overcommit = None;
        loop {
            thread::park_timeout(
                (wake_time.elapsed() / 4).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL),
            );
            let now = Instant::now();
            if self.worker.is_urgent.swap(false, Relaxed) {
                wake_time = now;
            }
            let run_pass = || {
                if now < next_full_pass {
                    return self.process_deferred_frees(PollMode::UntilBlocked);
                }
                self.process_deferred_frees(PollMode::All);
                self.reclaim_overcommit(&mut overcommit);
                let delay = now.elapsed() * SLEEP_TO_WORK_RATIO;
                next_full_pass = Instant::now() + delay.min(MAX_FULL_PASS_DELAY);
            };
            if self.worker.is_stopped.load(Relaxed) || run_unless_exiting(run_pass).is_none() {
                return;
            }
            let mut thread = lock(&self.worker.thread);
            thread.is_running = self.has_background_work();
            self.update_exit_guard(&mut thread);
            if !thread.is_running {
                return;
            }
        }
    }

    fn reclaim_overcommit(&self, overcommit: &mut Option<OvercommitState>) {
        self.pages.trim_overcommit();
        if self.pages.get_overcommit_bytes() == 0 {
            *overcommit = None;
            return;
        }
        let OvercommitState {
            start_time,
            busy_fences,
        } = overcommit.get_or_insert_with(|| OvercommitState {
            start_time: Instant::now(),
            busy_fences: FxHashMap::default(),
        });
        if start_time.elapsed() < OVERCOMMIT_RECLAIM_DELAY {
            return;
        }
        let mut state = self.lock_state();
        state.free_skipped_ranges(u64::MAX);
        state.evict_cached(|_| true);
        drop(state);
        self.process_deferred_frees(PollMode::All);
        let mut segments = self.lock_state().suballocator.list_segments();
        segments.sort_unstable_by_key(|&(_, free_bytes)| std::cmp::Reverse(free_bytes));
        busy_fences.retain(|listed, _| segments.iter().any(|(segment, _)| segment == listed));
        for (segment, free_bytes) in segments {
            if free_bytes == 0
                || self.pages.get_overcommit_bytes() == 0
                || self.destroy_segment(segment)
            {
                continue;
            }
            let has_timed_out = start_time.elapsed() > 4 * OVERCOMMIT_RECLAIM_DELAY;
            if self.context.rules.has_direct_access {
                if has_timed_out {
                    self.decommit_free_ranges(segment);
                }
            } else if let Some((fences, list_time)) = busy_fences.get(&segment) {
                if has_timed_out && fences.iter().all(|fence| fence.is_retired()) {
                    self.drain_and_destroy(
                        segment,
                        (2 * list_time.elapsed()).min(SEGMENT_CHANGE_TIMEOUT),
                    );
                    busy_fences.remove(&segment);
                }
            } else if let Some(fences) = self
                .list_busy_fences(segment)
                .filter(|fences| !fences.is_empty())
            {
                busy_fences.insert(segment, (fences, Instant::now()));
            }
        }
    }
}
