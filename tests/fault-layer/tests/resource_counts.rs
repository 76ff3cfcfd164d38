//! How the numbers of driver calls and of live handles scale with the workload.
#![cfg(all(target_os = "linux", target_endian = "little"))]

#[path = "../../common/mod.rs"]
mod common;

use std::thread;

use clarena::aligned_vec::{AVec, RuntimeAlign};
use clarena::opencl3::command_queue::CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE;
use clarena::{Arena, Kernel};
use fault_layer::{FaultPlan, ObjectKind, with_fault_plan};

const SOURCE: &str =
    "kernel void sum(global const uint *a, global const uint *b, global uint *total) {
    *total += *a + *b;
}";

fn create_arena_and_kernel() -> (Arena, Kernel) {
    // SAFETY: every test calls this before any OpenCL call, and waits for the first caller.
    unsafe { fault_layer::install_layer() };
    let arena = Arena::new(16 << 20).unwrap();
    let sum_kernel = arena.kernel(SOURCE, "sum").unwrap();
    (arena, sum_kernel)
}

#[test]
fn sliding_slices_keep_handle_count_bounded() {
    const LAUNCH_COUNT: usize = 6000;
    let (arena, sum_kernel) = create_arena_and_kernel();
    let slice_len = arena.alignment() / 4;
    let ones = arena
        .from_slice(&vec![1u32; LAUNCH_COUNT * slice_len])
        .unwrap();
    let mut total = arena.zeroed::<u32>(1).unwrap();
    let fixed_slice = ones.slice(..slice_len).unwrap();
    let mut max_handle_count = 0;
    for index in 0..LAUNCH_COUNT {
        let sliding_slice = ones
            .slice(index * slice_len..(index + 1) * slice_len)
            .unwrap();
        let launch = arena
            .launch(&sum_kernel)
            .arg(&fixed_slice)
            .arg(&sliding_slice)
            .arg(&mut total);
        // SAFETY: each argument has an element.
        unsafe { launch.global([1]).run() }.unwrap();
        // Bound the launches in flight, since their handles cannot be released.
        if index % 100 == 0 {
            arena.queue().finish().unwrap();
        }
        max_handle_count = max_handle_count.max(with_fault_plan(|plan| {
            plan.reference_counts[&ObjectKind::Mem]
        }));
    }
    assert_eq!(total.read().unwrap(), [2 * LAUNCH_COUNT as u32]);
    assert!(
        max_handle_count < LAUNCH_COUNT as isize / 4,
        "{max_handle_count} handles"
    );
}

#[test]
fn calls_per_import_stay_constant_while_queue_is_blocked() {
    let count_calls_per_import = |import_count: usize| {
        let (arena, sum_kernel) = create_arena_and_kernel();
        let mut total = arena.zeroed::<u32>(1).unwrap();
        let blocking_event = common::BlockingEvent::block_queue(&arena, arena.queue());
        with_fault_plan(|plan| plan.arm(None));
        let result = (0..import_count).try_for_each(|_| {
            let mut ones = AVec::<u32, RuntimeAlign>::from_iter(1 << 16, [1; 16]);
            let ones = arena.import(&mut ones)?;
            let launch = arena
                .launch(&sum_kernel)
                .arg(&ones)
                .arg(&ones)
                .arg(&mut total);
            // SAFETY: each argument has an element.
            unsafe { launch.global([1]).run() }
        });
        let call_count: usize = with_fault_plan(|plan| plan.call_counts.values().sum());
        blocking_event.complete();
        result.unwrap();
        assert_eq!(total.read().unwrap(), [2 * import_count as u32]);
        call_count / import_count
    };
    let (small_run_call_count, large_run_call_count) =
        (count_calls_per_import(100), count_calls_per_import(1600));
    assert!(small_run_call_count > 0, "the layer counted no calls");
    assert!(
        large_run_call_count <= 2 * small_run_call_count,
        "calls per iteration grew from {small_run_call_count} to {large_run_call_count}"
    );
}

#[test]
fn attributes_release_to_acquiring_thread() {
    // The first arena of a process also probes the device.
    drop(create_arena_and_kernel());
    with_fault_plan(|plan| *plan = FaultPlan::default());
    let (arena, sum_kernel) = create_arena_and_kernel();
    let mapped_buffer = arena.from_slice(&[1u32; 5000]).unwrap();
    assert!(with_fault_plan(|plan| plan
        .reference_counts
        .contains_key(&ObjectKind::Mem)));
    let drop_thread = thread::spawn(move || {
        drop((mapped_buffer, sum_kernel, arena));
        with_fault_plan(|plan| plan.reference_counts.clone())
    });
    assert_eq!(drop_thread.join().unwrap(), [].into());
    assert_eq!(
        with_fault_plan(|plan| plan.reference_counts.clone()),
        [].into()
    );
}

#[test]
fn repeated_loans_create_no_memory_object() {
    let (arena, _) = create_arena_and_kernel();
    let mut buffers = [8192, 8196].map(|len| arena.sub_buffer(len).unwrap());
    let mut count_creations = || {
        with_fault_plan(|plan| plan.arm(None));
        for buffer in &mut buffers {
            drop(buffer.lend(arena.queue()).unwrap());
        }
        let call_counts = with_fault_plan(|plan| plan.call_counts.clone());
        // A host barrier adds two markers.
        let barrier_count = call_counts
            .get("clEnqueueBarrierWithWaitList")
            .unwrap_or(&0);
        assert_eq!(
            call_counts["clEnqueueMarkerWithWaitList"],
            2 + 2 * barrier_count
        );
        assert!(*barrier_count == 0 || arena.device().driver.starts_with("rusticl"));
        call_counts
            .keys()
            .filter(|name| name.starts_with("clCreate"))
            .count()
    };
    count_creations();
    assert_eq!(count_creations(), 0);
}

/// Checks the calls, because the driver crash that the marker causes is too rare to reproduce.
#[test]
fn omits_out_of_order_loan_marker_only_on_intel_cpu() {
    let (arena, _) = create_arena_and_kernel();
    let properties = CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE;
    let queue = common::create_queue(&arena, properties);
    let mut buffer = arena.sub_buffer(8192).unwrap();
    let lent = buffer.lend(&queue).unwrap();
    with_fault_plan(|plan| plan.arm(None));
    drop(lent);
    let has_marker =
        with_fault_plan(|plan| plan.call_counts.contains_key("clEnqueueMarkerWithWaitList"));
    let is_intel_cpu = arena.device().driver.starts_with("Intel") && arena.device().is_cpu;
    assert_eq!(has_marker, !is_intel_cpu);
    queue.finish().unwrap();
}

#[test]
fn calls_per_launch_stay_constant_while_queue_is_blocked() {
    let count_calls_per_launch = |launch_count: usize| {
        let (arena, sum_kernel) = create_arena_and_kernel();
        let input = arena.from_slice(&[1u32]).unwrap();
        let mut outputs: Vec<_> = (0..launch_count)
            .map(|_| arena.alloc::<u32>(1).unwrap())
            .collect();
        let blocking_event = common::BlockingEvent::block_queue(&arena, arena.queue());
        with_fault_plan(|plan| plan.arm(None));
        let result = outputs.iter_mut().try_for_each(|output| {
            let launch = arena
                .launch(&sum_kernel)
                .arg(&input)
                .arg(&input)
                .arg(output);
            // SAFETY: each argument has an element.
            unsafe { launch.global([1]).run() }
        });
        let call_count: usize = with_fault_plan(|plan| plan.call_counts.values().sum());
        blocking_event.complete();
        result.unwrap();
        call_count / launch_count
    };
    let (small_run_call_count, large_run_call_count) =
        (count_calls_per_launch(50), count_calls_per_launch(800));
    assert!(
        (1..=2 * small_run_call_count).contains(&large_run_call_count),
        "calls per iteration grew from {small_run_call_count} to {large_run_call_count}"
    );
}
