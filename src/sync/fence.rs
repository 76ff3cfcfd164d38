//! One command on a timeline, and the tracking of its execution status.
//!
//! A command is *retired* once the device has stopped using its memory: it has succeeded, or it has
//! failed and its dependencies have retired.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::{Duration, Instant};

use opencl_sys::*;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::timeline::LaunchRecord;
use super::{Command, Timeline};
use crate::device::DriverWorkarounds;
use crate::error::{Error, Result};
use crate::opencl::Event;
use crate::wait::Backoff;

/// The `call` in the error of a failed command.
pub(super) const FAILED_COMMAND_CALL: &str = "a command on the device";

/// The `call` in the error of a failed event that a launch depends on.
pub(crate) const FAILED_EVENT_CALL: &str = "an event that was passed to `after`";

pub(crate) type FenceList = SmallVec<Arc<Fence>, 2>;

/// A batch is stored on the stack, since a large heap allocation makes glibc consolidate the
/// driver's small ones.
pub(super) type FenceBatch = SmallVec<Arc<Fence>, 256>;

pub(crate) struct Fence {
    pub(super) event: Event,
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) index: u64,
    pub(super) launch: Option<LaunchRecord>,
    /// The last known execution status. Zero and below are final.
    status: AtomicI32,
    /// Whether the command involves a user's event. A later command's completion then does not
    /// imply that this one succeeded.
    is_external: bool,
    has_dependencies: bool,
    /// The earlier commands on the same bytes. If one fails, this command counts as failed too,
    /// since some drivers run it regardless. After a failure, only the pending dependencies are
    /// kept.
    dependencies: Mutex<FenceList>,
}

impl Fence {
    #[inline(always)]
    pub(super) fn new(
        timeline: &Arc<Timeline>,
        index: u64,
        event: Event,
        command: Command,
    ) -> Arc<Self> {
        Arc::new(Self {
            event,
            timeline: Arc::clone(timeline),
            index,
            launch: command
                .kernel
                .map(|name| (Instant::now(), Arc::clone(name))),
            status: CL_QUEUED.into(),
            is_external: !command.events.is_empty(),
            has_dependencies: !command.dependencies.is_empty(),
            dependencies: Mutex::new(command.dependencies),
        })
    }

    pub(crate) fn get_event(&self) -> cl_event {
        self.event.as_raw()
    }

    /// Returns whether the command is known to have succeeded, or its error if it failed. Makes no
    /// driver call.
    #[inline(always)]
    pub(crate) fn is_complete(&self) -> Result<bool> {
        match self.get_status() {
            code @ ..CL_COMPLETE => Err(Error::Driver {
                call: FAILED_COMMAND_CALL,
                code,
            }),
            status => Ok(status == CL_COMPLETE),
        }
    }

    #[inline]
    pub(super) fn get_status(&self) -> cl_int {
        self.status.load(Ordering::Acquire)
    }

    #[inline]
    pub(crate) fn is_pending(&self) -> bool {
        self.get_status() > CL_COMPLETE
    }

    /// Whether the device is known to have stopped using the command's memory. A command can fail
    /// while its dependencies still run.
    #[inline(always)]
    pub(crate) fn is_retired(&self) -> bool {
        match self.get_status() {
            ..CL_COMPLETE => self.are_dependencies_retired(),
            status => status == CL_COMPLETE,
        }
    }

    /// Queries the status once if the command is pending, and returns [`Self::is_complete`].
    pub(crate) fn poll(self: &Arc<Self>) -> Result<bool> {
        if self.is_pending() {
            self.timeline.flush_before_query(self.index)?;
            self.update_status()?;
        }
        self.is_complete()
    }

    /// Blocks until the command has completed or failed.
    pub(crate) fn wait(self: &Arc<Self>) -> Result<()> {
        if self.is_pending() && self.timeline.queue.is_in_order() {
            let status = match self.wait_for_event() {
                Ok(()) => CL_COMPLETE,
                // The command's status is more specific than the wait's error code.
                Err(error) => match (self.query_status(), error) {
                    (Ok(code @ ..CL_COMPLETE), _) => code,
                    (
                        _,
                        Error::Driver {
                            code: code @ CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
                            ..
                        },
                    ) => code,
                    (_, error) => return Err(error),
                },
            };
            self.resolve(status, true);
        }
        // Intel's CPU runtime deadlocks when several threads wait on an out-of-order queue.
        let mut backoff = Backoff::default();
        while !self.poll()? {
            backoff.pause();
        }
        Ok(())
    }

    /// Records a failure that the driver may never report.
    pub(crate) fn set_failed(&self, code: cl_int) {
        self.set_final_status(code);
    }

    /// Both commands must have completed, on a queue with profiling enabled.
    pub(crate) fn query_time_since_start_of(&self, first: &Fence) -> Result<Duration> {
        let start = first
            .event
            .query_profiling_time(CL_PROFILING_COMMAND_START)?;
        let end = self.event.query_profiling_time(CL_PROFILING_COMMAND_END)?;
        Ok(Duration::from_nanos(end.saturating_sub(start)))
    }

    /// Queries a pending command, or the pending dependencies of a failed one.
    pub(super) fn update_status(self: &Arc<Self>) -> Result<()> {
        if !self.is_pending() {
            return self.clone_dependencies().iter().try_for_each(|fence| {
                fence.timeline.flush_before_query(fence.index)?;
                fence.update_status()
            });
        }
        if let status @ ..=CL_COMPLETE = self.query_status()? {
            self.resolve(status, false);
        }
        Ok(())
    }

    #[cold]
    fn are_dependencies_retired(&self) -> bool {
        self.clone_dependencies()
            .iter()
            .all(|fence| fence.is_retired())
    }

    fn wait_for_event(&self) -> Result<()> {
        let _guard = self.timeline.lock_driver();
        self.event.wait()
    }

    fn query_status(&self) -> Result<cl_int> {
        if self
            .timeline
            .needs_workaround(DriverWorkarounds::COMPLETES_ONLY_IN_WAITS)
        {
            // That driver has no user events, so the wait is finite. The query below reports any
            // failure.
            let _ = self.wait_for_event();
        }
        // SAFETY: `self` owns a reference to the event.
        unsafe { self.timeline.query_event_status(self.get_event()) }
    }

    /// Records the `status` of this command's event, and the status of every earlier command that
    /// it was ordered after. One wait on their events finds out whether all have succeeded, and is
    /// also a synchronisation point, which a status query is not.
    fn resolve(self: &Arc<Self>, status: cl_int, has_waited: bool) {
        let mut fences = FenceBatch::new();
        self.collect_unresolved(&mut fences);
        let is_complete = |fence: &Arc<Self>| matches!(fence.query_status(), Ok(CL_COMPLETE));
        let mut external = fences
            .iter()
            .filter(|fence| fence.is_external && fence.index < self.index);
        let have_succeeded = status == CL_COMPLETE
            && external.all(is_complete)
            && (has_waited && fences.len() == 1
                || Event::wait_all(fences.iter().map(|fence| &fence.event)).is_ok());
        for fence in &fences {
            if have_succeeded || fence.index == self.index {
                fence.set_final_status(status);
            } else if let Ok(status @ ..=CL_COMPLETE) = fence.query_status() {
                fence.set_final_status(status);
            }
        }
        self.timeline.remove_retired();
        // Remove these now, because their queues may never be polled again, and on Intel's CPU
        // runtime the event of a map, an unmap or a fill keeps its buffer alive.
        let remains_in_ring = |fence: &&Arc<Self>| {
            fence.launch.is_none()
                && fence.index > fence.timeline.get_retired_index()
                && fence.is_retired()
        };
        for fence in fences.iter().filter(remains_in_ring) {
            fence.timeline.remove(fence);
        }
    }

    /// Collects this command and the pending ones that it is ordered after, in dependency order.
    fn collect_unresolved(self: &Arc<Self>, fences: &mut FenceBatch) {
        self.timeline.collect_pending_before(self.index, fences);
        fences.push(Arc::clone(self));
        let (listed_indices, mut next_position) = (fences[0].index..self.index, 0);
        let mut visited = FxHashSet::default();
        while let Some(offset) = fences[next_position..]
            .iter()
            .position(|fence| fence.has_dependencies)
        {
            next_position += offset + 1;
            let mut dependencies = fences[next_position - 1].clone_dependencies();
            dependencies.retain(|dependency| {
                let is_listed = Arc::ptr_eq(&dependency.timeline, &self.timeline)
                    && listed_indices.contains(&dependency.index)
                    && !dependency.is_external;
                dependency.is_pending() && !is_listed && visited.insert(dependency.index)
            });
            fences.extend(dependencies);
        }
        if !visited.is_empty() {
            fences.sort_unstable_by_key(|fence| fence.index);
        }
    }

    #[inline]
    fn clone_dependencies(&self) -> FenceList {
        if !self.has_dependencies {
            return FenceList::new();
        }
        self.dependencies.lock().clone()
    }

    /// `status` is the event's status. A failed dependency overrides a success.
    #[inline(always)]
    fn set_final_status(&self, status: cl_int) {
        if !self.has_dependencies && status == CL_COMPLETE {
            let _ = self.status.compare_exchange(
                CL_QUEUED,
                status,
                Ordering::AcqRel,
                Ordering::Relaxed,
            );
        } else {
            self.combine_status(status);
        }
    }

    fn combine_status(&self, status: cl_int) {
        // The lock is held until the status is stored, so that no thread sees a success first.
        let mut dependencies = self.dependencies.lock();
        let statuses = dependencies.iter().map(|fence| fence.get_status());
        let combined_status = statuses.fold(status, cl_int::min);
        if !self.is_pending() {
            return;
        }
        let all_dependencies = mem::take(&mut *dependencies);
        if combined_status < CL_COMPLETE {
            self.timeline.has_failed.store(true, Ordering::Relaxed);
            *dependencies = list_pending_commands(&all_dependencies);
        }
        self.status.store(combined_status, Ordering::Release);
        drop(dependencies);
        if status < CL_COMPLETE
            && self
                .timeline
                .needs_workaround(DriverWorkarounds::KEEPS_EVENT_POINTERS)
        {
            // SAFETY: `self` owns a reference to the event.
            mem::forget(unsafe { Event::retain(self.get_event()) });
        }
    }
}

/// Replaces each failed command by its pending dependencies, so that chains of failures stay short.
#[cold]
fn list_pending_commands(fences: &[Arc<Fence>]) -> FenceList {
    let mut pending = FenceList::new();
    for fence in fences {
        if fence.is_pending() {
            pending.push(Arc::clone(fence));
        } else {
            pending.extend(fence.clone_dependencies());
        }
    }
    pending.sort_unstable_by_key(|fence| fence.index);
    pending.dedup_by_key(|fence| fence.index);
    pending
}
