//! A queue's commands in submission order.
//!
//! Each command gets an index, and stays in a ring until it is known to have retired. On an
//! in-order queue one completion resolves every earlier command, so status queries are rare.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use opencl_sys::*;
use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};
use smallvec::SmallVec;

use super::fence::FenceBatch;
use super::{Fence, FenceList};
use crate::device::DriverWorkarounds;
use crate::error::{Error, Result};
use crate::opencl::{Event, Queue, query_event_status};

/// The number of commands between two status queries when nothing waits. A query can flush a GPU's
/// batch.
const POLL_INTERVAL_COMMANDS: u64 = 160;

/// All timelines share this counter, so that a command's index exceeds those of its dependencies.
static NEXT_INDEX: AtomicU64 = AtomicU64::new(1);

/// The dependencies of a command that is about to be enqueued.
#[derive(Default)]
pub(crate) struct Command<'a> {
    pub(crate) dependencies: FenceList,
    /// The user's events, which must be valid.
    pub(crate) events: &'a [cl_event],
    /// The kernel's name, for error reports.
    pub(crate) kernel: Option<&'a Arc<str>>,
}

impl From<FenceList> for Command<'_> {
    fn from(dependencies: FenceList) -> Self {
        Self {
            dependencies,
            ..Self::default()
        }
    }
}

/// The time at which a kernel was enqueued, and its name.
pub(super) type LaunchRecord = (Instant, Arc<str>);

pub(crate) struct Timeline {
    pub(crate) queue: Queue,
    workarounds: DriverWorkarounds,
    /// Whether the queue has only the library's maps and unmaps.
    pub(crate) is_map_queue: bool,
    /// Held across an enqueue, so that indices follow the queue's order.
    submission_lock: Mutex<()>,
    ring: Mutex<Ring>,
    last_index: AtomicU64,
    last_launch_index: AtomicU64,
    flushed_index: AtomicU64,
    /// Every command up to this index has retired.
    retired_index: AtomicU64,
    unpolled_count: AtomicU64,
    /// The index of the last command that recycled the driver's batches.
    pub(super) recycled_index: AtomicU64,
    /// The queue for the markers of this queue's host barriers.
    pub(super) marker_queue: OnceLock<Queue>,
    /// Whether a command or a recycling of batches has ever failed, on any timeline of the context.
    pub(super) has_failed: Arc<AtomicBool>,
}

#[derive(Default)]
struct Ring {
    /// The fences, sorted by index. Each fence keeps its timeline alive, until it is removed.
    entries: VecDeque<Arc<Fence>>,
    /// The number of entries that the last sweep kept.
    kept_count: usize,
    /// The index of the last successful command that was removed from the front.
    succeeded_index: u64,
    last_launch: Option<LaunchRecord>,
    failed_launch: Option<LaunchRecord>,
}

impl Timeline {
    pub(super) fn new(
        queue: Queue,
        workarounds: DriverWorkarounds,
        is_map_queue: bool,
        has_failed: &Arc<AtomicBool>,
    ) -> Arc<Self> {
        Arc::new(Self {
            queue,
            workarounds,
            is_map_queue,
            submission_lock: Mutex::default(),
            ring: Mutex::default(),
            last_index: 0.into(),
            last_launch_index: 0.into(),
            flushed_index: 0.into(),
            retired_index: 0.into(),
            unpolled_count: 0.into(),
            recycled_index: u64::MAX.into(),
            marker_queue: OnceLock::new(),
            has_failed: Arc::clone(has_failed),
        })
    }

    #[inline]
    pub(crate) fn needs_workaround(&self, workarounds: DriverWorkarounds) -> bool {
        self.workarounds.intersects(workarounds)
    }

    /// Excludes other threads' waits and enqueues, on a driver whose wait accesses all the events that
    /// it depends on without a lock. A callback can run inside that wait, so the lock is reentrant.
    #[inline(always)]
    pub(crate) fn lock_driver(&self) -> Option<ReentrantMutexGuard<'static, ()>> {
        static DRIVER_LOCK: ReentrantMutex<()> = ReentrantMutex::new(());
        (self.needs_workaround(DriverWorkarounds::COMPLETES_ONLY_IN_WAITS))
            .then(|| DRIVER_LOCK.lock())
    }

    /// Whether a new command starts after those of `other` without a wait list.
    #[inline(always)]
    pub(crate) fn is_ordered_after(&self, other: &Self) -> bool {
        self.queue.is_in_order() && self.queue.as_raw() == other.queue.as_raw()
    }

    #[inline]
    pub(crate) fn get_retired_index(&self) -> u64 {
        self.retired_index.load(Ordering::Acquire)
    }

    pub(super) fn get_last_launch_index(&self) -> u64 {
        self.last_launch_index.load(Ordering::Relaxed)
    }

    pub(super) fn get_last_index(&self) -> u64 {
        self.last_index.load(Ordering::Acquire)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.get_retired_index() >= self.get_last_index()
    }

    /// Adds the command that `call` enqueues with the given wait list.
    #[inline(always)]
    pub(crate) fn enqueue(
        self: &Arc<Self>,
        command: Command,
        call: impl FnOnce(&Queue, &[cl_event]) -> Result<Event>,
    ) -> Result<Arc<Fence>> {
        let needs_wait = |fence: &Arc<Fence>| !self.is_ordered_after(&fence.timeline);
        let mut wait_list = SmallVec::new();
        if !command.events.is_empty() || command.dependencies.iter().any(needs_wait) {
            self.collect_wait_list(&command, &mut wait_list)?;
        }
        self.push(command, || call(&self.queue, &wait_list))
    }

    /// Enqueues a fence after every command in the queue, which must include the `dependencies`.
    pub(crate) fn enqueue_marker(self: &Arc<Self>, dependencies: FenceList) -> Result<Arc<Fence>> {
        // SAFETY: the wait lists are empty.
        self.push(dependencies.into(), || unsafe {
            if !self.queue.is_in_order()
                && self.needs_workaround(DriverWorkarounds::CRASHES_ON_MARKERS)
            {
                return self.queue.enqueue_barrier(&[]);
            }
            self.queue.enqueue_marker(&[])
        })
    }

    /// Returns the index at the end of the queue. A command with a higher index follows every
    /// command that was enqueued so far, including the user's.
    pub(super) fn get_position(&self) -> u64 {
        let _guard = self.submission_lock.lock();
        self.get_last_index()
    }

    /// Returns a fence after `position` on an in-order queue, or `None` if the device is known to
    /// have passed that position.
    pub(super) fn get_fence_after(self: &Arc<Self>, position: u64) -> Result<Option<Arc<Fence>>> {
        let ring = self.ring.lock();
        if ring.succeeded_index > position {
            return Ok(None);
        }
        let mut later = ring.entries.range(ring.count_through(position)..);
        let fence = later
            .find(|fence| fence.get_status() >= CL_COMPLETE)
            .cloned();
        drop(ring);
        fence
            .map_or_else(|| self.enqueue_marker(FenceList::new()), Ok)
            .map(Some)
    }

    /// Enqueues a marker after `fences`. On an out-of-order queue it waits for no other command.
    pub(super) fn join_fences(self: &Arc<Self>, fences: FenceList) -> Result<Arc<Fence>> {
        if self.queue.is_in_order() || fences.is_empty() {
            return self.enqueue_marker(fences);
        }
        let wait_list: Vec<_> = fences.iter().map(|fence| fence.get_event()).collect();
        // SAFETY: `fences` own the events in `wait_list`.
        self.push(fences.into(), || unsafe {
            self.queue.enqueue_marker(&wait_list)
        })
    }

    /// Makes every later command wait for `fences`, and returns the dependencies of those commands.
    pub(crate) fn order_after(self: &Arc<Self>, fences: FenceList) -> Result<FenceList> {
        if fences
            .iter()
            .all(|fence| self.is_ordered_after(&fence.timeline))
        {
            return Ok(fences);
        }
        // Wait on the host, because a later barrier of the user's would cancel a barrier enqueued
        // here.
        if !self.queue.is_in_order() && self.needs_workaround(DriverWorkarounds::REPLACES_BARRIERS)
        {
            return fences
                .iter()
                .try_for_each(|fence| fence.wait())
                .map(|()| FenceList::new());
        }
        Ok([self.enqueue_barrier(fences)?].into())
    }

    pub(crate) fn enqueue_barrier(self: &Arc<Self>, fences: FenceList) -> Result<Arc<Fence>> {
        /// No barrier may come between the marker and the barrier, from any arena.
        static BARRIER_LOCK: Mutex<()> = Mutex::new(());
        // SAFETY: `fences` own the events in `wait_list`, and the marker outlives its barrier's
        // enqueue.
        self.enqueue(fences.into(), |queue, wait_list| unsafe {
            if queue.is_in_order() || !self.needs_workaround(DriverWorkarounds::REPLACES_BARRIERS) {
                return queue.enqueue_barrier(wait_list);
            }
            // A marker waits for the previous barrier, so a barrier that waits for the marker
            // preserves both.
            let _guard = BARRIER_LOCK.lock();
            queue.enqueue_barrier(&[queue.enqueue_marker(wait_list)?.as_raw()])
        })
    }

    /// Creates a fence for a command that the user has enqueued.
    pub(super) fn track_event(self: &Arc<Self>, event: Event) -> Arc<Fence> {
        let index = NEXT_INDEX.fetch_add(1, Ordering::Relaxed);
        let events = &[event.as_raw()];
        let command = Command {
            events,
            ..Command::default()
        };
        Fence::new(self, index, event, command)
    }

    pub(crate) fn flush(&self) -> Result<()> {
        let last_index = self.get_last_index();
        self.queue.flush()?;
        self.flushed_index.fetch_max(last_index, Ordering::AcqRel);
        Ok(())
    }

    /// Flushes unless the commands up to `index` have been flushed or have retired.
    #[inline]
    pub(crate) fn flush_through(&self, index: u64) -> Result<()> {
        if index
            <= self
                .flushed_index
                .load(Ordering::Acquire)
                .max(self.get_retired_index())
        {
            return Ok(());
        }
        self.flush()?;
        // The index of a user's event can exceed `last_index`.
        self.flushed_index.fetch_max(index, Ordering::AcqRel);
        Ok(())
    }

    /// Flushes before a status query of the command at `index`. Some drivers update an event's
    /// status only at a flush.
    pub(super) fn flush_before_query(&self, index: u64) -> Result<()> {
        if self.needs_workaround(DriverWorkarounds::QUEUES_EACH_FLUSH) {
            return self.flush_through(index);
        }
        self.flush()
    }

    #[inline]
    pub(crate) fn flush_new_commands(&self) -> Result<()> {
        self.flush_through(self.get_last_index())
    }

    /// Returns the execution status of `event`, which is negative if its command failed or was
    /// cancelled.
    ///
    /// # Safety
    /// `event` is valid, and belongs to this queue's context.
    pub(crate) unsafe fn query_event_status(&self, event: cl_event) -> Result<cl_int> {
        // SAFETY: `event` is valid.
        let status = unsafe { query_event_status(event) }?;
        if status != CL_COMPLETE || !self.needs_workaround(DriverWorkarounds::HIDES_CANCELLATION) {
            return Ok(status);
        }
        // SAFETY: `event` is valid. Its status is `CL_COMPLETE`, so the wait does not block.
        match unsafe { call!(clWaitForEvents(1, &event)) } {
            Err(Error::Driver {
                code: code @ CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
                ..
            }) => Ok(code),
            result => result.map(|()| CL_COMPLETE),
        }
    }

    /// Queries which commands have retired, by binary search on an in-order queue. Driver errors
    /// are ignored, because the next poll repeats the calls.
    pub(crate) fn poll(&self) {
        self.remove_retired();
        if self.is_idle() || self.flush_before_query(self.get_last_index()).is_err() {
            return;
        }
        if !self.queue.is_in_order() {
            return self.sweep_completed();
        }
        let (mut indices, mut next) = (0..u64::MAX, self.find_last_in_flight(u64::MAX));
        while let Some(fence) = next {
            let _ = fence.update_status();
            match fence.get_status() {
                CL_COMPLETE => indices.start = fence.index + 1,
                _ => indices.end = fence.index,
            }
            next = self.ring.lock().find_middle(indices.clone());
        }
        self.remove_retired();
    }

    #[inline(always)]
    pub(super) fn is_poll_due(&self) -> bool {
        self.unpolled_count.load(Ordering::Relaxed) >= POLL_INTERVAL_COMMANDS
    }

    /// Keeps the ring proportional to the commands in flight, with one query on an in-order queue.
    pub(super) fn poll_periodically(&self) {
        self.unpolled_count.store(0, Ordering::Relaxed);
        // Poll the middle command: if the device lags, the newest one is always still pending.
        let middle = self.ring.lock().find_middle(0..u64::MAX);
        let _ = middle.map(|fence| fence.poll());
        let ring = self.ring.lock();
        if ring.entries.len() > 2 * ring.kept_count.max(POLL_INTERVAL_COMMANDS as usize) {
            drop(ring);
            self.sweep_completed();
        }
    }

    /// Returns the last command up to `index` that may still use memory.
    pub(crate) fn find_last_in_flight(&self, index: u64) -> Option<Arc<Fence>> {
        let ring = self.ring.lock();
        let earlier = ring.entries.range(..ring.count_through(index));
        earlier.rev().find(|fence| !fence.is_retired()).cloned()
    }

    /// Adds the pending commands that the queue orders before `index`.
    pub(super) fn collect_pending_before(&self, index: u64, fences: &mut FenceBatch) {
        let ring = self.ring.lock();
        let count = usize::from(self.queue.is_in_order()) * ring.count_through(index - 1);
        for fence in ring.entries.range(..count) {
            if fence.is_pending() {
                fences.push(Arc::clone(fence));
            }
        }
    }

    /// Returns a launch that has failed since the last call, and the first `max_count` launches
    /// that have not succeeded. The second result is the last retired launch, because some drivers
    /// report a kernel that they killed as complete, and fail the next call instead.
    pub(super) fn list_launches(
        &self,
        max_count: usize,
    ) -> (Vec<LaunchRecord>, Option<LaunchRecord>) {
        let mut ring = self.ring.lock();
        let mut launches = Vec::from_iter(ring.failed_launch.take());
        let incomplete = ring
            .entries
            .iter()
            .filter(|entry| entry.get_status() != CL_COMPLETE);
        launches.extend(
            incomplete
                .filter_map(|entry| entry.launch.clone())
                .take(max_count),
        );
        (launches, ring.last_launch.clone())
    }

    /// Removes the leading commands that have retired.
    pub(super) fn remove_retired(&self) {
        let (mut retired, mut ring) = (FenceBatch::new(), self.ring.lock());
        let count = ring
            .entries
            .iter()
            .take_while(|fence| fence.is_retired())
            .count();
        retired.extend(ring.entries.drain(..count));
        if let Some(fence) = retired
            .iter()
            .rfind(|fence| fence.get_status() == CL_COMPLETE)
        {
            ring.succeeded_index = fence.index;
        }
        let mut launches = retired.iter().filter(|fence| fence.launch.is_some());
        if let Some(fence) = launches.clone().next_back() {
            ring.last_launch.clone_from(&fence.launch);
        }
        if let Some(fence) = launches.find(|fence| fence.get_status() < CL_COMPLETE) {
            ring.failed_launch.clone_from(&fence.launch);
        }
        let last_index = self.get_last_index();
        self.retired_index.store(
            ring.entries
                .front()
                .map_or(last_index, |fence| fence.index - 1),
            Ordering::Release,
        );
        // The events are released outside the lock.
        drop((ring, retired));
    }

    /// Removes a retired command from any position in the ring.
    pub(super) fn remove(&self, fence: &Fence) {
        let entries = &mut self.ring.lock().entries;
        if let Ok(position) = entries.binary_search_by_key(&fence.index, |entry| entry.index) {
            entries.remove(position);
        }
    }

    /// Removes the successful commands, including those that follow a pending one.
    fn sweep_completed(&self) {
        let fences: Vec<_> = (self.ring.lock().entries.iter().cloned()).collect();
        if !self.queue.is_in_order() {
            fences.iter().for_each(|fence| _ = fence.update_status());
        }
        self.remove_retired();
        let mut ring = self.ring.lock();
        ring.entries
            .retain(|entry| entry.get_status() != CL_COMPLETE);
        ring.kept_count = ring.entries.len();
    }

    #[inline(never)]
    fn collect_wait_list(
        &self,
        command: &Command,
        wait_list: &mut SmallVec<cl_event, 4>,
    ) -> Result<()> {
        wait_list.extend(command.events);
        for fence in command
            .dependencies
            .iter()
            .filter(|fence| !self.is_ordered_after(&fence.timeline))
        {
            if self.needs_workaround(DriverWorkarounds::HANGS_AFTER_FAILURE)
                && !fence.timeline.is_map_queue
            {
                fence.poll()?;
            }
            // A command may wait for another queue's event only once that queue is flushed.
            fence.timeline.flush_through(fence.index)?;
            wait_list.extend((!fence.is_complete()?).then(|| fence.get_event()));
        }
        Ok(())
    }

    #[inline(always)]
    fn push(
        self: &Arc<Self>,
        command: Command,
        call: impl FnOnce() -> Result<Event>,
    ) -> Result<Arc<Fence>> {
        let _guards = (self.lock_driver(), self.submission_lock.lock());
        let event = call()?;
        let index = NEXT_INDEX.fetch_add(1, Ordering::Relaxed);
        if command.kernel.is_some() {
            self.last_launch_index.store(index, Ordering::Relaxed);
        }
        let fence = Fence::new(self, index, event, command);
        let unpolled_count = self.unpolled_count.load(Ordering::Relaxed);
        self.unpolled_count
            .store(unpolled_count + 1, Ordering::Relaxed);
        let mut ring = self.ring.lock();
        ring.entries.push_back(Arc::clone(&fence));
        self.last_index.store(index, Ordering::Release);
        Ok(fence)
    }
}

impl Ring {
    fn count_through(&self, index: u64) -> usize {
        self.entries.partition_point(|entry| entry.index <= index)
    }

    fn find_middle(&self, indices: std::ops::Range<u64>) -> Option<Arc<Fence>> {
        let [start, end] =
            [indices.start, indices.end].map(|index| self.count_through(index.max(1) - 1));
        (start < end).then(|| Arc::clone(&self.entries[start.midpoint(end)]))
    }
}
