//! One run of a scenario under one fault, and the invariants that must hold after it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use clarena::opencl3::{command_queue::CommandQueue, context::Context};
use clarena::{Arena, Arg, Buffer, Builder, Error, Kernel, Launch, Result};
use fault_layer::{Fault, FaultPlan, ObjectKind, with_fault_plan};

pub const CAPACITY: usize = 1 << 20;

/// Every launch uses this size, since PoCL recompiles for each work-group size.
pub const WORK_GROUP_SIZE: usize = 16;

/// The kernel is idempotent, so a launch that reports an error can be retried.
pub const SOURCE: &str = "kernel void increment(global const uint *input, global uint *output) {
    output[get_global_id(0)] = input[get_global_id(0)] + 1;
}";

/// The `wait_limit` of test cases that must time out. The others keep the default, to detect a
/// hang.
pub const SHORT_TIMEOUT: Duration = Duration::from_millis(500);

static CONTEXT: LazyLock<Arc<Context>> = LazyLock::new(|| {
    // SAFETY: every test forces this `LazyLock` before any OpenCL call, and blocks until it is
    // initialised.
    unsafe { fault_layer::install_layer() };
    let arena = Arena::new(1).unwrap();
    let function_count = with_fault_plan(|plan| plan.call_counts.len());
    assert!(function_count > 0, "the loader bypassed the fault layer");
    Arc::clone(arena.context())
});

/// Kernels are reused, since a build takes longer than a test case.
static KERNEL_POOL: Mutex<Vec<Kernel>> = Mutex::new(Vec::new());

pub fn create_builder() -> Builder {
    let builder = Arena::builder(CAPACITY).context(Arc::clone(&CONTEXT));
    // An overridden property may report a device memory size of 0.
    builder.exceed_device_memory(true)
}

#[derive(Clone, Copy)]
pub struct Scenario {
    pub run: fn(&FaultTestCase) -> Result<()>,
    pub has_guards: bool,
}

pub struct FaultTestCase {
    pub arena: Arena,
    pub other_queue: Arc<CommandQueue>,
    pub kernel: Kernel,
    pub has_lent: Cell<bool>,
}

impl FaultTestCase {
    pub fn new(arena: Arena, kernel: Kernel) -> Self {
        Self {
            other_queue: crate::common::create_queue(&arena, 0).into(),
            has_lent: Cell::new(false),
            arena,
            kernel,
        }
    }

    /// Configures a launch of the kernel over `len` elements.
    pub fn create_launch<'a>(
        &'a self,
        input: impl Into<Arg<'a>>,
        output: impl Into<Arg<'a>>,
        len: usize,
    ) -> Launch<'a> {
        let launch = self.arena.launch(&self.kernel).arg(input).arg(output);
        launch.global([len]).local([WORK_GROUP_SIZE])
    }
}

/// Retries `step` if it fails. A failed call must leave the state valid for the retry.
pub fn retry_once<T>(mut step: impl FnMut() -> Result<T>) -> Result<T> {
    step().or_else(|error| {
        assert!(
            with_fault_plan(|plan| plan.was_injected),
            "error without an injected fault: {error}"
        );
        step()
    })
}

pub fn check_elements(buffer: &mut Buffer<u32>, expected: u32) -> Result<()> {
    retry_once(|| {
        buffer
            .read()
            .map(|elements| assert!(elements.iter().all(|&element| element == expected)))
    })
}

/// Whether `fault` can keep a segment alive, so that a request times out.
pub fn needs_short_timeout(fault: Fault) -> bool {
    matches!(
        fault,
        Fault::FailCall("clReleaseMemObject" | "clReleaseEvent", _)
    )
}

/// Runs `scenario` under `fault` and checks for leaks and corruption. Returns its call counts.
pub fn run_test_case(scenario: Scenario, fault: Option<Fault>) -> BTreeMap<&'static str, usize> {
    let mut builder = create_builder().guards(scenario.has_guards);
    if fault.is_some_and(needs_short_timeout) {
        builder = builder.wait_limit(SHORT_TIMEOUT);
    }
    let pooled_kernel = KERNEL_POOL.lock().unwrap().pop();
    let build_kernel = || builder.clone().build()?.kernel(SOURCE, "increment");
    let kernel = pooled_kernel.unwrap_or_else(|| build_kernel().unwrap());
    with_fault_plan(|plan| *plan = FaultPlan::default());

    let case = FaultTestCase::new(builder.build().unwrap(), kernel);
    let arena = &case.arena;
    let initial_available_bytes = arena.available();
    let mut unrelated_buffers =
        [WORK_GROUP_SIZE, 2000].map(|len| arena.from_slice(&vec![7; len]).unwrap());

    with_fault_plan(|plan| plan.arm(fault));
    let result = (scenario.run)(&case).and(retry_once(|| arena.trim()));
    let (call_counts, was_injected, failed_release) = with_fault_plan(|plan| {
        plan.fault = None;
        (
            plan.call_counts.clone(),
            plan.was_injected,
            plan.failed_release,
        )
    });
    let has_command_failed = was_injected && matches!(fault, Some(Fault::FailCommand(..)));
    // On Intel's CPU runtime, an event can keep its command's buffer alive.
    let is_segment_leaked = matches!(failed_release, Some(ObjectKind::Mem | ObjectKind::Event));
    match result {
        Ok(_) => {}
        Err(Error::DeviceFailed(_) | Error::OutOfMemory { withheld: 1.., .. })
            if has_command_failed => {}
        // The range of a segment that the driver never destroys is unavailable.
        Err(Error::Timeout { .. } | Error::OutOfMemory { .. }) if is_segment_leaked => {}
        Err(error) => panic!("the error persists after a retry: {error}"),
    }

    for unrelated_buffer in &mut unrelated_buffers {
        check_elements(unrelated_buffer, 7).unwrap();
    }
    drop(unrelated_buffers);
    let has_lost_capacity = fill_available_bytes(arena, has_command_failed || is_segment_leaked)
        < initial_available_bytes;
    let stats = arena.stats();
    // The quarantine after a failure may have been lifted since the allocation.
    assert!(
        has_lost_capacity == (stats.withheld > 0) || arena.available() == initial_available_bytes,
        "{stats:?}"
    );
    assert!(!has_lost_capacity || has_command_failed || is_segment_leaked);
    assert_eq!(stats.live_buffers, 0);

    let is_zero_copy = arena.is_zero_copy();
    let polls_segments = crate::common::is_zink(arena.device());
    let FaultTestCase {
        arena,
        other_queue,
        kernel,
        ..
    } = case;
    drop((arena, other_queue));
    KERNEL_POOL.lock().unwrap().push(kernel);
    let reference_counts = with_fault_plan(|plan| plan.reference_counts.clone());
    if has_command_failed {
        // Some drivers access a failed event later, so the library never releases it there.
        assert!(
            reference_counts
                .keys()
                .all(|&kind| kind == ObjectKind::Event),
            "{reference_counts:?}"
        );
    } else if failed_release == Some(ObjectKind::Mem) {
        // A loan's top-level handle keeps its sub-buffer alive. The library keeps its reference to
        // a polled segment for as long as that has another reference.
        let max_count = (1 + isize::from(case.has_lent.get())) * (1 + isize::from(polls_segments));
        // On a device that copies, a slice also keeps the earlier handles of its buffer.
        let max_count = max_count + if is_zero_copy { 0 } else { 4 };
        assert!(
            (1..=max_count).any(|count| reference_counts == [(ObjectKind::Mem, count)].into()),
            "{reference_counts:?}"
        );
    } else {
        assert_eq!(
            reference_counts,
            failed_release.map(|kind| (kind, 1)).into_iter().collect()
        );
    }
    call_counts
}

/// Allocates and fills all available bytes, and returns their count.
fn fill_available_bytes(arena: &Arena, may_quarantine: bool) -> usize {
    let allocate_available = || arena.sub_buffer(arena.available());
    let mut buffer = match allocate_available() {
        // A range counts as available until a failed request quarantines it.
        Err(Error::Timeout { .. } | Error::OutOfMemory { .. }) if may_quarantine => {
            allocate_available()
        }
        result => result,
    }
    .unwrap();
    buffer.fill(9).unwrap();
    assert!(buffer.read().unwrap().iter().all(|&byte| byte == 9));
    buffer.len()
}
