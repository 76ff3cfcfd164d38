//! An arena's context and the timelines of its queues.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use opencl_sys::*;
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use rustc_hash::FxHashMap;

use super::batch_recycler::BatchRecycler;
use super::fence::FAILED_COMMAND_CALL;
use super::notifier::Notifier;
use super::{FAILED_EVENT_CALL, Timeline};
use crate::device::{DeviceInfo, DriverWorkarounds, LayoutRules};
use crate::error::{Error, Failure, Result};
use crate::host::{self, ForkGeneration};
use crate::opencl::{ForkSafeHandle, Queue, is_device_failure};
use crate::wait::{lock, wait_until};

/// Below this much free host memory, a device failure is attributed to memory exhaustion.
const MIN_HOST_FREE_BYTES: usize = 64 << 20;
const MAX_REPORTED_LAUNCHES: usize = 4;
const MIN_QUEUE_COUNT_TO_PRUNE: usize = 8;

/// A submission index on each of the arena's own queues. 0 precedes every command.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct QueueIndices {
    pub(crate) main: u64,
    pub(crate) map: u64,
}

impl QueueIndices {
    #[inline]
    pub(crate) fn max(self, other: Self) -> Self {
        Self {
            main: self.main.max(other.main),
            map: self.map.max(other.map),
        }
    }
}

pub(crate) struct DeviceContext {
    /// The default queue for launches.
    pub(crate) main_queue: Arc<Timeline>,
    /// The queue for maps and unmaps that wait for no kernel. It is therefore never blocked.
    pub(crate) map_queue: Arc<Timeline>,
    profiling_queue: OnceLock<Arc<Timeline>>,
    user_queues: Mutex<UserQueues>,
    has_unflushed_user_queue: AtomicBool,
    pub(crate) handle: ForkSafeHandle<Arc<Context>>,
    pub(crate) devices: Vec<DeviceInfo>,
    pub(crate) rules: LayoutRules,
    pub(crate) fork_generation: ForkGeneration,
    pub(crate) notifier: Arc<Notifier>,
    pub(crate) batch_recycler: BatchRecycler,
}

#[derive(Default)]
struct UserQueues {
    by_handle: FxHashMap<usize, Arc<Timeline>>,
    /// The number of queues that the last `release_idle_queues` kept.
    kept_count: usize,
    /// Released queues whose batches are being recycled.
    recycling: Vec<Arc<Timeline>>,
}

impl DeviceContext {
    /// `devices` must be the devices of the context `handle`.
    pub(crate) fn new(
        handle: ForkSafeHandle<Arc<Context>>,
        devices: Vec<DeviceInfo>,
        queue: &CommandQueue,
        rules: LayoutRules,
    ) -> Result<Self> {
        // SAFETY: opencl3's types keep their handles valid.
        let main_queue = unsafe { Queue::retain(queue.get(), handle.get()) }?;
        // SAFETY: `retain` has checked that the queue, and so its device, belongs to the context.
        let map_queue = unsafe { Queue::create(handle.get(), main_queue.get_device(), 0) }?;
        let has_failed = Arc::default();
        Ok(Self {
            // SAFETY: `handle` keeps the context valid.
            batch_recycler: unsafe { BatchRecycler::new(handle.get(), rules.workarounds) }?,
            main_queue: Timeline::new(main_queue, rules.workarounds, false, &has_failed),
            map_queue: Timeline::new(map_queue, rules.workarounds, true, &has_failed),
            profiling_queue: OnceLock::new(),
            user_queues: Mutex::default(),
            has_unflushed_user_queue: false.into(),
            handle,
            devices,
            rules,
            fork_generation: ForkGeneration::current(),
            notifier: Arc::default(),
        })
    }

    #[inline]
    pub(crate) fn get_device(&self, timeline: &Timeline) -> &DeviceInfo {
        let id = timeline.queue.get_device();
        let listed = self.devices.iter().find(|info| info.device.id() == id);
        // Some drivers allow a queue on a sub-device that the context does not list.
        listed.unwrap_or(&self.devices[0])
    }

    /// Returns the timeline of a user's `queue`, and creates it on first use. Fails if `queue`
    /// belongs to another context.
    pub(crate) fn get_timeline(&self, queue: &CommandQueue) -> Result<Arc<Timeline>> {
        if queue.get() == self.main_queue.queue.as_raw() {
            return Ok(Arc::clone(&self.main_queue));
        }
        let key = queue.get() as usize;
        if let Some(timeline) = lock(&self.user_queues).by_handle.get(&key) {
            return Ok(Arc::clone(timeline));
        }
        self.release_idle_queues();
        // SAFETY: the borrow keeps the queue valid.
        let queue = unsafe { Queue::retain(queue.get(), self.handle.get()) }?;
        let timeline = self.create_timeline(queue);
        Ok(Arc::clone(
            lock(&self.user_queues)
                .by_handle
                .entry(key)
                .or_insert(timeline),
        ))
    }

    /// Timed launches have a separate queue, because profiling would slow every command on the main
    /// one.
    pub(crate) fn get_profiling_timeline(&self) -> Result<&Arc<Timeline>> {
        if let Some(timeline) = self.profiling_queue.get() {
            return Ok(timeline);
        }
        let queue = self.create_queue(CL_QUEUE_PROFILING_ENABLE)?;
        Ok((self.profiling_queue).get_or_init(|| self.create_timeline(queue)))
    }

    /// Creates an in-order queue on the main queue's device.
    pub(crate) fn create_queue(&self, properties: cl_command_queue_properties) -> Result<Queue> {
        // SAFETY: the device belongs to the context, which `self` keeps valid.
        unsafe {
            Queue::create(
                self.handle.get(),
                self.main_queue.queue.get_device(),
                properties,
            )
        }
    }

    #[inline(always)]
    pub(crate) fn get_retired_indices(&self) -> QueueIndices {
        QueueIndices {
            main: self.main_queue.get_retired_index(),
            map: self.map_queue.get_retired_index(),
        }
    }

    /// Must be called after each launch, fill or loan on `timeline`, outside every lock.
    #[inline(always)]
    pub(crate) fn record_submission(&self, timeline: &Arc<Timeline>) {
        if !Arc::ptr_eq(timeline, &self.main_queue) {
            self.has_unflushed_user_queue.store(true, Ordering::Release);
        }
        if timeline.is_poll_due() {
            timeline.poll_periodically();
            // Nothing else would resolve the unmap of a dropped buffer.
            self.map_queue.poll();
        }
    }

    /// Submits the launches that a driver defers until a flush, so that they overlap with host
    /// work. A failed flush is ignored, because the next wait repeats it.
    #[inline]
    pub(crate) fn flush_launches(&self) {
        let _ = self.main_queue.flush_new_commands();
        let flag = &self.has_unflushed_user_queue;
        if flag.load(Ordering::Relaxed) && flag.swap(false, Ordering::AcqRel) {
            (self.list_timelines().iter()).for_each(|timeline| _ = timeline.flush_new_commands());
        }
    }

    /// Polls every timeline, and returns whether all their commands have retired.
    pub(crate) fn poll_all(&self) -> bool {
        let timelines = self.list_timelines();
        timelines.iter().for_each(|timeline| timeline.poll());
        timelines.iter().all(|timeline| timeline.is_idle())
    }

    /// Makes the driver release the memory that idle queues have used. Returns whether every queue
    /// was recycled within `timeout`, which the user's own commands can prevent.
    pub(crate) fn recycle_idle_batches(&self, timeout: Duration) -> bool {
        if !self.retains_batch_memory() {
            return true;
        }
        self.poll_all();
        let mut timelines = self.list_timelines();
        let busy = timelines.extract_if(.., |timeline| !timeline.is_idle());
        let busy_count = busy.filter(|timeline| !timeline.is_map_queue).count();
        // A trim calls this once for each segment, so skip the queues that have no new commands.
        timelines.retain(|timeline| {
            timeline.recycled_index.load(Ordering::Relaxed) != timeline.get_last_index()
        });
        let fences = self.batch_recycler.recycle(&timelines);
        wait_until(timeout, || {
            timelines.iter().for_each(|timeline| timeline.poll());
            fences.iter().flatten().all(|fence| fence.is_retired())
        }) && busy_count == 0
    }

    /// Whether a failed queue may keep the pages that it has used imported indefinitely.
    pub(crate) fn has_unrecyclable_queue(&self) -> bool {
        self.retains_batch_memory() && self.main_queue.has_failed.load(Ordering::Relaxed)
    }

    pub(crate) fn retains_batch_memory(&self) -> bool {
        (self.rules.workarounds).contains(DriverWorkarounds::RETAINS_BATCH_MEMORY)
    }

    /// Converts an `error` that may be a device failure into [`Error::DeviceFailed`], with the free
    /// memory and the launches in flight.
    #[cold]
    pub(crate) fn annotate_error(&self, error: Error) -> Error {
        let (call, code) = match error {
            Error::Driver { call, code }
                if matches!(call, FAILED_COMMAND_CALL | FAILED_EVENT_CALL)
                    || is_device_failure(code) =>
            {
                (call, code)
            }
            error => return error,
        };
        let host_free = host::query_host_free_bytes();
        let is_memory_exhausted = matches!(
            code,
            CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_HOST_MEMORY
        ) || host_free.is_some_and(|bytes| bytes < MIN_HOST_FREE_BYTES);
        self.poll_all();
        let timelines = self.list_timelines().into_iter();
        let (in_flight, last_retired): (Vec<_>, Vec<_>) = timelines
            .map(|timeline| timeline.list_launches(MAX_REPORTED_LAUNCHES))
            .unzip();
        let mut launches = in_flight.concat();
        if launches.is_empty() {
            launches.extend(last_retired.into_iter().flatten().max());
        }
        launches.sort();
        let launches = launches.iter().take(MAX_REPORTED_LAUNCHES);
        Error::DeviceFailed(Box::new(Failure {
            call,
            code,
            memory_was_short: (is_memory_exhausted || self.rules.is_zero_copy)
                .then_some(is_memory_exhausted),
            host_free,
            in_flight: launches
                .map(|(time, name)| (name.to_string(), time.elapsed()))
                .collect(),
        }))
    }

    fn create_timeline(&self, queue: Queue) -> Arc<Timeline> {
        Timeline::new(
            queue,
            self.rules.workarounds,
            false,
            &self.main_queue.has_failed,
        )
    }

    fn list_timelines(&self) -> Vec<Arc<Timeline>> {
        let user_queues = lock(&self.user_queues);
        let internal = [&self.main_queue, &self.map_queue]
            .into_iter()
            .chain(self.profiling_queue.get());
        internal
            .chain(user_queues.by_handle.values())
            .chain(&user_queues.recycling)
            .cloned()
            .collect()
    }

    /// Releases the user queues that nothing refers to. It runs only once the queue count has
    /// doubled, which amortises its cost.
    fn release_idle_queues(&self) {
        let queues = lock(&self.user_queues);
        if queues.by_handle.len() < MIN_QUEUE_COUNT_TO_PRUNE.max(2 * queues.kept_count) {
            return;
        }
        drop(queues);
        self.poll_all();
        let mut queues = lock(&self.user_queues);
        let idle = queues
            .by_handle
            .extract_if(|_, timeline| Arc::strong_count(timeline) == 1);
        let idle: Vec<_> = idle.map(|(_, timeline)| timeline).collect();
        queues.kept_count = queues.by_handle.len();
        let recycled = (queues.recycling).extract_if(.., |timeline| timeline.is_idle());
        let recycled: Vec<_> = recycled.collect();
        // Releasing a queue can block, so unlock first.
        drop((queues, recycled));
        if self.retains_batch_memory() {
            self.batch_recycler.recycle(&idle);
            lock(&self.user_queues).recycling.extend(idle);
        }
    }
}
