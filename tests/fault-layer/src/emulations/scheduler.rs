//! The state behind the emulations of a GPU's scheduling: each queue's unfinished commands.

use std::collections::{BTreeMap, VecDeque};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard};

use opencl_sys::*;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Schedule {
    /// The kernels, fills and copies of a context's queues run in one order. A command that waits
    /// for a user event is excluded from that order, as in a real driver.
    SingleEngine,
    /// A status query reports a completion only once a flush or a wait has seen it.
    LazyCompletion,
    /// The commands between two flushes complete together. A status query flushes.
    BatchedCompletion,
    /// No command starts before its queue is flushed.
    DeferredStart,
}

/// A reference to an event.
pub(super) struct Event(usize);

impl Event {
    /// # Safety
    /// The caller owns a reference to `raw`, and transfers it to the result.
    pub(super) unsafe fn from_raw(raw: cl_event) -> Arc<Self> {
        Arc::new(Self(raw as usize))
    }

    /// # Safety
    /// `raw` is valid.
    pub(super) unsafe fn retain(raw: cl_event) -> Arc<Self> {
        // SAFETY: `raw` is valid, and the new value owns the new reference.
        unsafe {
            call_driver!(clRetainEvent(raw));
            Self::from_raw(raw)
        }
    }

    pub(super) fn as_raw(&self) -> cl_event {
        self.0 as cl_event
    }

    /// Whether the real driver reports completion or an error.
    pub(super) fn is_complete(&self) -> bool {
        self.query_info::<cl_int>(CL_EVENT_COMMAND_EXECUTION_STATUS) <= CL_COMPLETE
    }

    /// Returns the address of the event's queue, or 0 for a user event.
    pub(super) fn query_queue(&self) -> usize {
        self.query_info(CL_EVENT_COMMAND_QUEUE)
    }

    fn query_info<T: Default>(&self, property: cl_event_info) -> T {
        let mut value = T::default();
        let (size, address) = (size_of::<T>(), (&raw mut value).cast());
        // SAFETY: the event is live, and `address` has `size` bytes.
        unsafe {
            call_driver!(clGetEventInfo(
                self.as_raw(),
                property,
                size,
                address,
                null_mut()
            ))
        };
        value
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this value owns the reference.
        unsafe { call_driver!(clReleaseEvent(self.as_raw())) };
    }
}

pub(super) type Events = Vec<Arc<Event>>;

struct Command {
    event: Arc<Event>,
    batch_index: u64,
    /// The user events that blocked it, directly or not, when it was enqueued.
    blockers: Events,
}

#[derive(Default)]
struct QueueState {
    /// Oldest first. A flush removes the batches that are complete.
    commands: VecDeque<Command>,
    open_batch_index: u64,
    /// The user event that the next flush completes.
    start_event: Option<Arc<Event>>,
}

/// Nothing that can block or run a callback is called under its lock.
pub(super) struct Scheduler {
    queues: BTreeMap<usize, QueueState>,
    /// The event of each context's last kernel, fill or copy under `SingleEngine`.
    engines: BTreeMap<usize, Arc<Event>>,
}

pub(super) fn lock_scheduler() -> MutexGuard<'static, Scheduler> {
    static SCHEDULER: Mutex<Scheduler> = Mutex::new(Scheduler {
        queues: BTreeMap::new(),
        engines: BTreeMap::new(),
    });
    SCHEDULER
        .lock()
        .expect("a hook panicked with the scheduler locked")
}

impl Scheduler {
    /// The user events that block a new command on `queue` which waits for `dependencies`.
    pub(super) fn find_blockers(&self, queue: usize, dependencies: &[Arc<Event>]) -> Events {
        let previous = self
            .queues
            .get(&queue)
            .and_then(|state| state.commands.back());
        let commands = dependencies
            .iter()
            .filter_map(|event| self.find_command(event));
        let inherited = commands
            .chain(previous)
            .flat_map(|command| &command.blockers);
        let user_events = dependencies.iter().filter(|event| event.query_queue() == 0);
        let mut blockers: Events = (inherited.chain(user_events))
            .filter(|event| !event.is_complete())
            .cloned()
            .collect();
        blockers.sort_unstable_by_key(|event| event.0);
        blockers.dedup_by_key(|event| event.0);
        blockers
    }

    /// `starts_batch` keeps earlier commands from waiting for this one.
    pub(super) fn record_command(
        &mut self,
        queue: usize,
        event: Arc<Event>,
        blockers: Events,
        starts_batch: bool,
    ) {
        let state = self.queues.entry(queue).or_default();
        state.open_batch_index += u64::from(starts_batch);
        state.commands.push_back(Command {
            event,
            batch_index: state.open_batch_index,
            blockers,
        });
    }

    pub(super) fn get_engine_tail(&self, context: usize) -> Option<Arc<Event>> {
        self.engines
            .get(&context)
            .filter(|event| !event.is_complete())
            .cloned()
    }

    pub(super) fn set_engine_tail(&mut self, context: usize, event: Arc<Event>) {
        self.engines.insert(context, event);
    }

    pub(super) fn get_start_event(&mut self, queue: usize, context: usize) -> Arc<Event> {
        // SAFETY: the queue keeps its context alive, and the call returns a new reference.
        let create = || unsafe {
            Event::from_raw(call_driver!(clCreateUserEvent(context as _, null_mut())))
        };
        let state = self.queues.entry(queue).or_default();
        Arc::clone(state.start_event.get_or_insert_with(create))
    }

    /// Closes the open batch, and removes the batches that are complete. Returns the user event
    /// that starts the closed batch.
    pub(super) fn flush_queue(&mut self, queue: usize) -> Option<Arc<Event>> {
        self.engines.retain(|_, event| !event.is_complete());
        let state = self.queues.get_mut(&queue)?;
        state.open_batch_index += 1;
        let pending = state
            .commands
            .iter()
            .filter(|command| !command.event.is_complete());
        let pending_batches: Vec<_> = pending.map(|command| command.batch_index).collect();
        state
            .commands
            .retain(|command| pending_batches.binary_search(&command.batch_index).is_ok());
        state.start_event.take()
    }

    /// Whether no flush or wait has observed the completion of `event`.
    pub(super) fn is_tracked(&self, event: &Event) -> bool {
        self.find_command(event).is_some()
    }

    /// The commands that complete together with that of `event`.
    pub(super) fn list_batch(&self, event: &Event) -> Events {
        let Some(batch_index) = self.find_command(event).map(|command| command.batch_index) else {
            return Vec::new();
        };
        let commands = self.queues[&event.query_queue()].commands.iter();
        let batch = commands.filter(|command| command.batch_index == batch_index);
        batch.map(|command| Arc::clone(&command.event)).collect()
    }

    fn find_command(&self, event: &Event) -> Option<&Command> {
        let mut commands = self.queues.get(&event.query_queue())?.commands.iter();
        commands.rfind(|command| command.event.0 == event.0)
    }
}
