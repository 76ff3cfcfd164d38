//! Host accesses and launches wait only for the commands that they depend on.

mod common;

use std::thread;

use clarena::{Arena, Backing, Buffer, Error};
use common::*;

const LEN: usize = 4096;

/// Runs `test` on the default backing and on the driver backing.
fn run_on_each_backing(test: impl Fn(&Arena)) {
    test(&create_arena(4 * MIB));
    test(
        &create_builder(4 * MIB)
            .backing(Backing::Driver)
            .build()
            .unwrap(),
    );
}

fn is_filled_with(elements: &[u32], expected: u32) -> bool {
    !elements.is_empty() && elements.iter().all(|&element| element == expected)
}

#[test]
fn reads_each_lent_frame_once_its_own_commands_complete() {
    run_on_each_backing(|arena| {
        let add = build_kernel(arena, "add");
        let mut frames: Vec<_> = (0..4)
            .map(|value| create_filled_buffer(arena, LEN, value))
            .collect();
        let mut blocking_events = Vec::new();
        for frame in &mut frames {
            blocking_events.push(BlockingEvent::new(arena));
            lend_and_enqueue_kernel(
                arena.queue(),
                &add,
                frame,
                10,
                &[blocking_events.last().unwrap()],
            );
        }
        for (value, frame) in (10..).zip(&frames) {
            assert!(!frame.is_ready().unwrap());
            drop(blocking_events.remove(0));
            let check_frame = || is_filled_with(frame.read().unwrap(), value);
            assert!(assert_completes_before_events(
                &blocking_events,
                check_frame
            ));
        }
    });
}

#[test]
fn two_queues_and_host_read_one_buffer_concurrently() {
    for is_written_by_a_kernel in [false, true] {
        run_on_each_backing(|arena| {
            let (blocked_queue, copy_kernel) =
                (create_queue(arena, 0), build_kernel(arena, "copy"));
            let [mut weights, mut blocked_output, mut unblocked_output] =
                [7, 0, 0].map(|value| create_filled_buffer(arena, LEN, value));
            if is_written_by_a_kernel {
                launch_kernel(arena, &build_kernel(arena, "set"), &mut weights, 7);
            }
            let blocking_event = BlockingEvent::block_queue(arena, &blocked_queue);
            let launch = arena
                .launch(&copy_kernel)
                .on(&blocked_queue)
                .arg(&weights)
                .arg(&mut blocked_output);
            // SAFETY: there is one work-item for each element.
            unsafe { launch.global([LEN]).run() }.unwrap();
            launch_copy(arena, &copy_kernel, &weights, &mut unblocked_output);
            assert_completes_while_blocked(blocking_event, || {
                assert!(is_filled_with(unblocked_output.read().unwrap(), 7));
                assert!(is_filled_with(weights.read().unwrap(), 7));
                assert!(!weights.is_ready().unwrap());
            });
            assert_all_equal(&mut blocked_output, 7);
        });
    }
}

#[test]
fn accesses_buffer_halves_independently() {
    run_on_each_backing(|arena| {
        let (blocked_queue, add) = (create_queue(arena, 0), build_kernel(arena, "add"));
        let mut buffer = create_filled_buffer(arena, 2 * LEN, 1);
        let (mut front, mut back) = buffer.split_at_mut(LEN).unwrap();
        let blocking_event = BlockingEvent::block_queue(arena, &blocked_queue);
        for (half, queue) in [(&mut front, &blocked_queue), (&mut back, &**arena.queue())] {
            let launch = arena.launch(&add).on(queue).arg(half).arg(1u32);
            // SAFETY: there is one work-item for each element.
            unsafe { launch.global([LEN]).run() }.unwrap();
        }
        assert_completes_while_blocked(blocking_event, || {
            assert!(is_filled_with(back.read().unwrap(), 2));
            back.write().unwrap().fill(2 + 5);
        });
        let buffer = buffer.read().unwrap();
        assert!(is_filled_with(&buffer[..LEN], 2) && is_filled_with(&buffer[LEN..], 7));
    });
}

#[test]
fn host_write_to_one_half_survives_launch_on_the_other() {
    run_on_each_backing(|arena| {
        let (add, mut buffer) = (
            build_kernel(arena, "add"),
            create_filled_buffer(arena, 2 * LEN, 1),
        );
        let (front, mut back) = buffer.split_at_mut(LEN).unwrap();
        let host_elements = back.write().unwrap();
        // SAFETY: there is one work-item for each element.
        unsafe { arena.launch(&add).arg(front).arg(1u32).global([LEN]).run() }.unwrap();
        arena.queue().finish().unwrap();
        host_elements.fill(2);
        launch_kernel(arena, &add, &mut buffer, 1);
        assert_all_equal(&mut buffer, 3);
    });
}

#[test]
fn unaligned_range_access_waits_only_for_overlapping_commands() {
    run_on_each_backing(|arena| {
        let (add, mut buffer) = (
            build_kernel(arena, "add"),
            create_filled_buffer(arena, 2 * LEN, 1),
        );
        let blocking_event = BlockingEvent::block_queue(arena, arena.queue());
        let launch = arena.launch(&add).arg(buffer.slice_mut(..LEN).unwrap());
        // SAFETY: there is one work-item for each element.
        unsafe { launch.arg(1u32).global([LEN]).run() }.unwrap();
        assert_completes_while_blocked(blocking_event, || {
            buffer.write_range(LEN + 3..LEN + 5).unwrap().fill(9);
            assert_eq!(buffer.read_range(LEN + 2..=LEN + 5).unwrap(), [1, 9, 9, 1]);
        });
        assert_eq!(
            buffer.read_range(LEN - 1..LEN + 4).unwrap(),
            [2, 1, 1, 1, 9]
        );
        assert_eq!(buffer.read_range(5..5).unwrap(), [0; 0]);
        let error = buffer.write_range(..=2 * LEN).unwrap_err();
        assert!(matches!(error, Error::OutOfRange { .. }), "{error}");
    });
}

#[test]
fn maps_zeroed_buffer_while_queue_is_blocked() {
    run_on_each_backing(|arena| {
        let mut unrelated_buffer = create_filled_buffer(arena, LEN, 1);
        let blocking_event = BlockingEvent::block_queue(arena, arena.queue());
        launch_kernel(arena, &build_kernel(arena, "add"), &mut unrelated_buffer, 1);
        assert_completes_while_blocked(blocking_event, || {
            for len in [1, LEN, MIB / 4] {
                assert!(is_filled_with(
                    arena.zeroed(len).unwrap().write().unwrap(),
                    0
                ));
            }
        });
    });
}

#[test]
fn threads_and_kernels_read_one_buffer_concurrently() {
    run_on_each_backing(|arena| {
        let (set, mut frame) = (
            build_kernel(arena, "set"),
            create_filled_buffer(arena, LEN, 0),
        );
        for iteration in 1..20 {
            match iteration % 3 {
                0 => frame.write().unwrap().fill(iteration),
                _ => launch_kernel(arena, &set, &mut frame, iteration),
            }
            let (frame, copy_kernel): (&Buffer<u32>, _) = (&frame, build_kernel(arena, "copy"));
            thread::scope(|scope| {
                scope.spawn(|| assert!(is_filled_with(frame.read().unwrap(), iteration)));
                scope
                    .spawn(|| assert!(is_filled_with(frame.read_range(999..).unwrap(), iteration)));
                let (host_elements, mut copied) =
                    (frame.read().unwrap(), create_filled_buffer(arena, LEN, 0));
                launch_copy(arena, &copy_kernel, frame, &mut copied);
                assert_all_equal(&mut copied, iteration);
                assert!(is_filled_with(host_elements, iteration));
            });
        }
    });
}

#[test]
fn vector_grows_within_capacity_without_waiting() {
    run_on_each_backing(|arena| {
        let (add, mut vector) = (build_kernel(arena, "add"), arena.vec::<u32>());
        vector.reserve(3 * LEN).unwrap();
        vector.resize(LEN, 0).unwrap();
        let blocking_event = BlockingEvent::block_queue(arena, arena.queue());
        let mut vector = assert_completes_while_blocked(blocking_event, move || {
            for row_count in 1..3 {
                let launch = arena.launch(&add).arg(vector.slice_mut(..).unwrap());
                // SAFETY: there is one work-item for each element.
                unsafe { launch.arg(1u32).global([row_count * LEN]).run() }.unwrap();
                vector.resize((row_count + 1) * LEN, 10).unwrap();
            }
            vector
        });
        let mut rows = vector.read().unwrap().chunks(LEN).zip([2, 11, 10]);
        assert!(rows.all(|(row, expected)| is_filled_with(row, expected)));
    });
}

#[test]
fn writer_waits_for_readers_merged_by_hazard_tracker() {
    const ROW_COUNT: usize = 300;
    let arena = create_arena(4 * MIB);
    let (blocked_queue, copy_kernel) = (create_queue(&arena, 0), build_kernel(&arena, "copy"));
    let row_len = arena.alignment();
    let [mut source, mut target] =
        [7, 0].map(|value| create_filled_buffer(&arena, ROW_COUNT * row_len, value));
    let blocking_event = BlockingEvent::block_queue(&arena, &blocked_queue);
    // On a device that copies, every 256 written slices of a buffer force a host access, which would
    // block here. Slices of one slice do not.
    let mut full_slice = target.slice_mut(..).unwrap();
    for start in (0..ROW_COUNT * row_len).step_by(row_len) {
        let launch = arena.launch(&copy_kernel).on(&blocked_queue);
        let launch = launch.arg(source.slice(start..start + row_len).unwrap());
        let launch = launch.arg(full_slice.slice_mut(start..start + row_len).unwrap());
        // SAFETY: there is one work-item for each element.
        unsafe { launch.global([row_len]).run() }.unwrap();
    }
    let set = build_kernel(&arena, "set");
    launch_kernel(&arena, &set, &mut source, 8);
    arena.queue().flush().unwrap();
    wait_for_unrelated_launches(&arena, &set, source.len());
    drop(blocking_event);
    assert_all_equal(&mut target, 7);
    assert_all_equal(&mut source, 8);
}

#[test]
fn from_slice_loop_does_not_wait_for_earlier_kernels() {
    let arena = create_arena(16 * MIB);
    let run_iterations = |iteration_count| {
        let add = build_kernel(&arena, "add");
        (0..iteration_count).for_each(|_| {
            launch_kernel(&arena, &add, &mut arena.from_slice(&[1; LEN]).unwrap(), 1)
        });
    };
    run_iterations(1);
    arena.queue().finish().unwrap();
    assert_completes_while_blocked(BlockingEvent::block_queue(&arena, arena.queue()), || {
        run_iterations(3)
    });
}
