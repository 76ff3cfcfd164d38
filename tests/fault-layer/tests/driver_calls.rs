//! The calls that can flush or block on a GPU's driver, counted on the calling thread.
#![cfg(all(target_os = "linux", target_endian = "little"))]

#[path = "../../common/mod.rs"]
mod common;

use std::collections::BTreeSet;

use clarena::{Arena, Backing, Buffer, Kernel};
use common::*;
use fault_layer::with_fault_plan;
use opencl3::command_queue::CommandQueue;

const LAUNCHES_PER_STATUS_QUERY: usize = 128;

fn create_arena_under_layer() -> Arena {
    // SAFETY: every test calls this before any OpenCL call, and waits for the first caller.
    unsafe { fault_layer::install_layer() };
    create_arena(16 * MIB)
}

/// Launches `add_kernel` on the first element only, since a driver may compile again for each size.
fn increment_first(
    arena: &Arena,
    queue: &CommandQueue,
    add_kernel: &Kernel,
    buffer: &mut Buffer<u32>,
) {
    let launch = arena.launch(add_kernel).on(queue).arg(buffer).arg(1u32);
    // SAFETY: the first element exists.
    unsafe { launch.global([1]).run() }.unwrap();
}

/// `launch_once` enqueues one kernel on `queue`. Returns the number of launches.
#[track_caller]
fn assert_status_queries_are_rare(queue: &CommandQueue, mut launch_once: impl FnMut()) -> usize {
    const LAUNCH_COUNT: usize = 16 * LAUNCHES_PER_STATUS_QUERY;
    // The device is first far behind the host, and then idle at most launches.
    let finish_intervals = [LAUNCH_COUNT, 4];
    for finish_interval in finish_intervals {
        with_fault_plan(|plan| plan.arm(None));
        for launch_number in 1..=LAUNCH_COUNT {
            launch_once();
            if launch_number.is_multiple_of(finish_interval) {
                queue.finish().unwrap();
            }
        }
        let (query_count, call_counts) =
            with_fault_plan(|plan| (plan.status_query_count, plan.call_counts.clone()));
        assert_eq!(call_counts["clEnqueueNDRangeKernel"], LAUNCH_COUNT);
        assert!(
            query_count <= LAUNCH_COUNT / LAUNCHES_PER_STATUS_QUERY,
            "{query_count} status queries in {LAUNCH_COUNT} launches, with a finish every {finish_interval}"
        );
    }
    finish_intervals.len() * LAUNCH_COUNT
}

#[test]
fn counts_the_status_query_of_an_event() {
    let blocking_event = BlockingEvent::new(&create_arena_under_layer());
    with_fault_plan(|plan| plan.arm(None));
    blocking_event.as_event().command_type().unwrap();
    blocking_event
        .as_event()
        .command_execution_status()
        .unwrap();
    assert_eq!(with_fault_plan(|plan| plan.status_query_count), 1);
}

#[test]
fn rarely_queries_a_status_for_temporaries_of_changing_sizes() {
    let arena = create_arena_under_layer();
    if !arena.is_zero_copy() {
        return report_skip("on a device that copies, a new size needs a new dedicated segment");
    }
    let (add_kernel, mut random) = (build_kernel(&arena, "add"), fastrand::Rng::with_seed(1));
    let mut live_buffers: [Option<Buffer<u32>>; 8] = Default::default();
    assert_status_queries_are_rare(arena.queue(), || {
        let max_len = (128 * KIB) >> random.u32(0..12);
        let mut buffer = arena.alloc(random.usize(1..max_len)).unwrap();
        increment_first(&arena, arena.queue(), &add_kernel, &mut buffer);
        live_buffers[random.usize(..8)] = Some(buffer);
    });
}

#[test]
fn rarely_queries_a_status_for_temporaries_of_one_size() {
    let arena = create_arena_under_layer();
    let add_kernel = build_kernel(&arena, "add");
    assert_status_queries_are_rare(arena.queue(), || {
        increment_first(
            &arena,
            arena.queue(),
            &add_kernel,
            &mut arena.alloc(4096).unwrap(),
        );
    });
}

fn assert_status_queries_are_rare_on_one_buffer(arena: &Arena, queue: &CommandQueue) {
    let (add_kernel, mut buffer) = (
        build_kernel(arena, "add"),
        create_filled_buffer(arena, 1, 0),
    );
    // The first launch also unmaps the buffer.
    increment_first(arena, queue, &add_kernel, &mut buffer);
    let launch_count = assert_status_queries_are_rare(queue, || {
        increment_first(arena, queue, &add_kernel, &mut buffer)
    });
    assert_all_equal(&mut buffer, 1 + launch_count as u32);
}

#[test]
fn rarely_queries_a_status_for_launches_on_one_buffer() {
    let arena = create_arena_under_layer();
    assert_status_queries_are_rare_on_one_buffer(&arena, arena.queue());
}

#[test]
fn rarely_queries_a_status_for_launches_on_a_second_queue() {
    let arena = create_arena_under_layer();
    assert_status_queries_are_rare_on_one_buffer(&arena, &create_queue(&arena, 0));
}

/// A status query is not a synchronisation point, so other queues could read stale bytes after it.
#[test]
fn waits_on_an_event_that_a_query_reports_as_complete() {
    let arena = create_arena_under_layer();
    let (add_kernel, mut buffer) = (build_kernel(&arena, "add"), arena.alloc(1).unwrap());
    increment_first(&arena, arena.queue(), &add_kernel, &mut buffer);
    arena.queue().finish().unwrap();
    with_fault_plan(|plan| plan.arm(None));
    assert!(buffer.is_ready().unwrap());
    let call_counts = with_fault_plan(|plan| plan.call_counts.clone());
    assert!(
        call_counts.contains_key("clWaitForEvents"),
        "{call_counts:?}"
    );
}

#[test]
fn reports_statistics_without_a_driver_call() {
    let arena = create_arena_under_layer();
    let (second_queue, set_kernel) = (create_queue(&arena, 0), build_kernel(&arena, "set"));
    let assert_no_driver_call = || {
        with_fault_plan(|plan| plan.arm(None));
        assert_eq!(arena.stats().live, 0);
        assert!(format!("{arena:?}").contains("pending"));
        assert_eq!(with_fault_plan(|plan| plan.call_counts.clone()), [].into());
    };
    let mut buffers = [0, 1].map(|_| {
        [
            create_filled_buffer(&arena, 4096, 0),
            import_filled_buffer(&arena, 4096, 0),
        ]
    });
    let queues = [&**arena.queue(), &second_queue];
    let blocking_events = queues.map(|queue| BlockingEvent::block_queue(&arena, queue));
    for (queue, buffers) in queues.into_iter().zip(&mut buffers) {
        for buffer in buffers {
            launch_kernel_on(&arena, queue, &set_kernel, buffer, 1);
        }
    }
    drop(buffers);
    assert_no_driver_call();
    drop(blocking_events);
    queues.iter().for_each(|queue| queue.finish().unwrap());
    assert_no_driver_call();
}

#[test]
fn fills_a_small_idle_buffer_on_the_host() {
    let arena = create_arena_under_layer();
    with_fault_plan(|plan| plan.arm(None));
    for len in [1, 1000, 4096] {
        let mut buffer = arena.zeroed(len).unwrap();
        assert_all_equal(&mut buffer, 0);
        buffer.fill(7).unwrap();
        assert_all_equal(&mut buffer, 7);
    }
    let call_counts = with_fault_plan(|plan| plan.call_counts.clone());
    assert!(
        !call_counts.contains_key("clEnqueueFillBuffer"),
        "{call_counts:?}"
    );
}

#[test]
fn enqueues_only_maps_and_unmaps_on_the_internal_queue() {
    let default_arena = create_arena_under_layer();
    let driver_arena = create_builder(16 * MIB)
        .backing(Backing::Driver)
        .build()
        .unwrap();
    for arena in [default_arena, driver_arena] {
        let add_kernel = build_kernel(&arena, "add");
        with_fault_plan(|plan| plan.arm(None));
        for len in [16, 4096, MIB] {
            let zeros = vec![0; len];
            for mut buffer in [arena.zeroed(len), arena.from_slice(&zeros)].map(Result::unwrap) {
                launch_kernel(&arena, &add_kernel, &mut buffer, 1);
                assert_all_equal(&mut buffer, 1);
                buffer.fill(2).unwrap();
                launch_kernel(&arena, &add_kernel, &mut buffer, 1);
                assert_all_equal(&mut buffer, 3);
            }
        }
        let mut commands = with_fault_plan(|plan| plan.commands_by_queue.clone());
        commands.remove(&arena.queue().get().addr()).unwrap();
        // A new segment may be zeroed or migrated on a temporary queue.
        commands.retain(|_, names| names.contains("clEnqueueMapBuffer"));
        let internal_commands: BTreeSet<_> = commands.into_values().flatten().collect();
        let allowed = ["clEnqueueMapBuffer", "clEnqueueUnmapMemObject"].into();
        assert!(
            internal_commands.is_subset(&allowed),
            "{internal_commands:?}"
        );
    }
}

/// On zink over NVIDIA's Vulkan driver, such a command keeps the buffer's pages imported.
#[test]
fn checks_red_zones_in_shared_memory_without_transfers() {
    let context = create_arena_under_layer().context().clone();
    let arena = create_heap_builder(MIB).context(context).guards(true);
    let arena = arena.build().unwrap();
    if !arena.is_zero_copy() {
        return report_skip("the red zones of a device that copies are read with commands");
    }
    let mut buffer = create_filled_buffer(&arena, 100, 1);
    let add_kernel = build_kernel(&arena, "add");
    with_fault_plan(|plan| plan.arm(None));
    increment_first(&arena, arena.queue(), &add_kernel, &mut buffer);
    drop(buffer.lend(arena.queue()).unwrap());
    assert_eq!(buffer.read().unwrap()[0], 2);
    let call_counts = with_fault_plan(|plan| plan.call_counts.clone());
    assert_eq!(call_counts["clEnqueueNDRangeKernel"], 1);
    assert_eq!(call_counts.get("clEnqueueReadBuffer"), None);
}

/// zink can crash in a transfer while another queue uses the segment.
#[test]
fn streams_small_chunks_with_transfers_except_on_zink() {
    let context = create_arena_under_layer().context().clone();
    let arena = create_builder(256 * KIB).context(context).build().unwrap();
    let (input, mut output) = (vec![7u32; 64 * KIB], vec![0u32; 64 * KIB]);
    with_fault_plan(|plan| plan.arm(None));
    let stream = arena.stream(input.len(), 1);
    let result = stream.run_slices(&input, &mut output, |chunk| {
        chunk.output.copy_from(chunk.input)
    });
    result.unwrap();
    assert!(output == input);
    let has_reads = with_fault_plan(|plan| plan.call_counts.contains_key("clEnqueueReadBuffer"));
    assert_eq!(has_reads, !is_zink(arena.device()));
}
