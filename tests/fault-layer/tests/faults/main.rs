//! Fault injection. [`run_test_case`] checks the invariants that must hold after each fault.
#![cfg(all(
    target_os = "linux",
    target_pointer_width = "64",
    target_endian = "little"
))]

#[path = "../../../common/mod.rs"]
mod common;
mod scenarios;
mod test_case;

use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use clarena::Error;
use fault_layer::{Fault, FaultPlan, with_fault_plan};
use opencl_sys::*;

use scenarios::SCENARIOS;
use test_case::{
    CAPACITY, FaultTestCase, SOURCE, Scenario, create_builder, needs_short_timeout, run_test_case,
};

/// More than the core count, since many test cases mostly sleep until a timeout expires.
const THREAD_COUNT: usize = 16;

/// Shorter than the default `wait_limit`, so that a test case which reaches that limit fails.
const TEST_CASE_TIMEOUT: Duration = Duration::from_secs(25);

fn list_supported_scenarios() -> Vec<(&'static str, Scenario)> {
    let (mut scenarios, arena) = (SCENARIOS.to_vec(), create_builder().build().unwrap());
    for (name, is_supported) in [
        ("access_images", common::supports_images(arena.device())),
        (
            "import_memory",
            common::supports_host_pointers(arena.device()),
        ),
    ] {
        if !is_supported {
            common::report_skip(&format!(
                "the scenario {name}: the driver does not support it"
            ));
            scenarios.retain(|scenario| scenario.0 != name);
        }
    }
    scenarios
}

/// Runs every scenario once for each of its calls for which `create_fault` returns a fault.
fn sweep_faults(create_fault: impl Fn(&'static str, usize) -> Option<Fault>) {
    let mut cases = Vec::new();
    for (name, scenario) in list_supported_scenarios() {
        for (function, call_count) in run_test_case(scenario, None) {
            let faults =
                (1..=call_count).filter_map(|call_number| create_fault(function, call_number));
            cases.extend(faults.map(|fault| (name, scenario, fault)));
        }
    }
    let (case_count, injected_count) = (cases.len(), Mutex::new(0));
    let (cases, failed_cases) = (Mutex::new(cases), Mutex::new(Vec::new()));
    let pop_case = || cases.lock().unwrap().pop();
    let run_cases = || {
        while let Some((name, scenario, fault)) = pop_case() {
            let start_time = Instant::now();
            let result =
                panic::catch_unwind(AssertUnwindSafe(|| run_test_case(scenario, Some(fault))));
            let duration = start_time.elapsed();
            if result.is_err() || duration > TEST_CASE_TIMEOUT {
                // Captured output is lost if another test makes the program time out.
                let reason = result.as_ref().err().map_or("it timed out", |payload| {
                    (payload.downcast_ref::<String>().map(String::as_str))
                        .or(payload.downcast_ref::<&str>().copied())
                        .unwrap_or_default()
                });
                common::print_uncaptured(&format!(
                    "{name} failed under {fault:?} after {duration:.1?}: {reason}"
                ));
                failed_cases.lock().unwrap().push((name, scenario, fault));
            }
            *injected_count.lock().unwrap() +=
                usize::from(with_fault_plan(|plan| plan.was_injected));
        }
    };
    thread::scope(|scope| (0..THREAD_COUNT).for_each(|_| drop(scope.spawn(run_cases))));
    let mut failed_cases = failed_cases.into_inner().unwrap();
    // Under load from the other threads, a short timeout can expire before the driver is scheduled.
    for (name, scenario, fault) in failed_cases.extract_if(.., |case| needs_short_timeout(case.2)) {
        println!("repeating {name} alone under {fault:?}");
        run_test_case(scenario, Some(fault));
    }
    let failed_cases: Vec<_> = failed_cases
        .iter()
        .map(|(name, _, fault)| (name, fault))
        .collect();
    assert_eq!(failed_cases, []);
    // The number of event polls varies, so some planned faults are never injected.
    let injected_count = injected_count.into_inner().unwrap();
    println!("{injected_count} of {case_count} faults were injected");
    assert!(injected_count > SCENARIOS.len());
}

#[test]
fn recovers_from_each_failed_call() {
    sweep_faults(|function, call_number| Some(Fault::FailCall(function, call_number)));
}

#[test]
fn recovers_from_each_failed_command() {
    sweep_faults(|function, call_number| {
        let is_command = function.starts_with("clEnqueue");
        is_command.then_some(Fault::FailCommand(function, call_number))
    });
}

#[test]
fn tolerates_delayed_destructor_callbacks() {
    for (_, scenario) in list_supported_scenarios() {
        run_test_case(
            scenario,
            Some(Fault::DelayDestructorCallbacks(Duration::from_millis(20))),
        );
    }
}

#[test]
fn quarantines_range_until_destructor_callback() {
    let arena = create_builder()
        .strict_capacity(true)
        .wait_limit(Duration::ZERO)
        .build()
        .unwrap();
    if common::is_zink(arena.device()) {
        return common::report_skip("segments have no destructor callback on zink");
    }
    let fault = Fault::DelayDestructorCallbacks(Duration::from_secs(3));
    with_fault_plan(|plan| plan.arm(Some(fault)));
    drop(arena.sub_buffer(CAPACITY).unwrap());
    let error = arena.sub_buffer(CAPACITY / 2).unwrap_err();
    assert!(matches!(error, Error::Timeout { .. }), "{error}");
    assert_eq!((arena.available(), arena.stats().withheld), (0, CAPACITY));

    with_fault_plan(|plan| plan.arm(None));
    let start_time = Instant::now();
    while arena.available() == 0 && start_time.elapsed() < TEST_CASE_TIMEOUT {
        thread::sleep(Duration::from_millis(10));
    }
    arena.sub_buffer(CAPACITY).unwrap();
}

#[test]
fn tolerates_incorrect_device_limits() {
    let properties = [
        CL_DEVICE_MEM_BASE_ADDR_ALIGN,
        CL_DEVICE_MAX_MEM_ALLOC_SIZE,
        CL_DEVICE_GLOBAL_MEM_SIZE,
        CL_DEVICE_MAX_WORK_ITEM_SIZES,
        CL_DEVICE_MAX_PARAMETER_SIZE,
        CL_DEVICE_LOCAL_MEM_SIZE,
        CL_DEVICE_ADDRESS_BITS,
        CL_KERNEL_WORK_GROUP_SIZE,
        CL_KERNEL_COMPILE_WORK_GROUP_SIZE,
        CL_KERNEL_LOCAL_MEM_SIZE,
    ];
    for property in properties {
        for value in [0, 3, 1 << 18, u64::MAX] {
            let (builder, fault) = (create_builder(), Fault::OverrideProperty(property, value));
            println!("{fault:x?}");
            with_fault_plan(|plan| *plan = FaultPlan::default());
            with_fault_plan(|plan| plan.arm(Some(fault)));
            run_all_scenarios(builder);
            assert!(with_fault_plan(|plan| plan.was_injected));
            assert_eq!(
                with_fault_plan(|plan| plan.reference_counts.clone()),
                [].into()
            );
        }
    }
}

/// Any step may return an error, but none may panic or produce a wrong result.
fn run_all_scenarios(builder: clarena::Builder) {
    let mut kernel = builder
        .clone()
        .build()
        .unwrap()
        .kernel(SOURCE, "increment")
        .unwrap();
    for &(name, scenario) in SCENARIOS
        .iter()
        .filter(|&&(name, _)| name != "build_kernel")
    {
        let arena = builder.clone().guards(scenario.has_guards).build().unwrap();
        let case = FaultTestCase::new(arena.clone(), kernel);
        let initial_available_bytes = arena.available();
        if let Err(error) = (scenario.run)(&case) {
            println!("  {name}: {error}");
        }
        for huge_bytes in [usize::MAX, usize::MAX - 4095, usize::MAX / 2] {
            assert!(arena.sub_buffer(huge_bytes).is_err());
            assert!(arena.vec::<u8>().reserve(huge_bytes).is_err());
        }
        let aligned = [1 << 13, 1 << 14]
            .map(|alignment| (arena.alloc_aligned::<u8>(1, alignment), alignment));
        for (buffer, alignment) in aligned {
            assert!(!buffer.is_ok_and(|buffer| buffer.address() % alignment != 0));
        }
        assert_eq!(arena.available(), initial_available_bytes);
        kernel = case.kernel;
    }
}
