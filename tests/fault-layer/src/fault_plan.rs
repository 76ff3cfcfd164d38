//! The fault to inject, and the recorded calls. Both are thread-local, so tests run in parallel.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::reference_counts::ObjectKind;
use crate::reference_owners::ReferenceOwner;

/// A fault to inject. Calls are numbered from 1, separately for each function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The call with this function name and number fails without reaching the driver.
    FailCall(&'static str, usize),
    /// The command of the call with this function name and number runs, but its event reports an
    /// error.
    FailCommand(&'static str, usize),
    /// Every destructor callback runs after this delay, on another thread.
    DelayDestructorCallbacks(Duration),
    /// Every 64-bit word of this device or work-group property is reported as this value.
    OverrideProperty(u32, u64),
}

/// A thread's fault, and the statistics of its OpenCL calls.
#[derive(Debug, Default)]
pub struct FaultPlan {
    /// The fault to inject.
    pub fault: Option<Fault>,
    /// Whether `fault` has been injected.
    pub was_injected: bool,
    /// The number of calls, by function name.
    pub call_counts: BTreeMap<&'static str, usize>,
    /// How many calls of `clGetEventInfo` asked for a command's status.
    pub status_query_count: usize,
    /// The total number of pattern repetitions in calls of `clEnqueueFillBuffer`.
    pub fill_repetition_count: usize,
    /// The functions that enqueued a command, by the address of its queue.
    pub commands_by_queue: BTreeMap<usize, BTreeSet<&'static str>>,
    /// The references that this thread created or retained, minus those that any thread released.
    /// Kinds with a count of 0 are omitted.
    pub reference_counts: BTreeMap<ObjectKind, isize>,
    /// The flags of the first 1000 maps, oldest first.
    pub map_flags: Vec<u64>,
    /// The kind of object whose `clRelease*` call the layer failed.
    pub failed_release: Option<ObjectKind>,
    pub(crate) reference_owner: ReferenceOwner,
    pub(crate) failed_event: Option<usize>,
}

thread_local! {
    pub(crate) static FAULT_PLAN: RefCell<FaultPlan> = RefCell::default();
}

impl FaultPlan {
    /// Sets the fault to inject, and resets the call counts.
    pub fn arm(&mut self, fault: Option<Fault>) {
        (self.fault, self.was_injected) = (fault, false);
        self.call_counts.clear();
        self.status_query_count = 0;
        self.commands_by_queue.clear();
    }

    /// Counts a call, and returns its number.
    pub(crate) fn record_call(&mut self, function: &'static str) -> usize {
        let call_count = self.call_counts.entry(function).or_default();
        *call_count += 1;
        *call_count
    }

    /// Whether `fault` is the planned fault. If so, this records its injection.
    pub(crate) fn should_inject(&mut self, fault: Fault) -> bool {
        let is_planned = self.fault == Some(fault);
        self.was_injected |= is_planned;
        is_planned
    }
}
