//! Predictions, caches and merged bookkeeping never make a call wait for unrelated commands.

mod common;

use clarena::{Arena, Buffer};
use common::history::{History, retain_handle};
use common::*;
use opencl3::command_queue::CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE;

const LEN: usize = 1024;

#[test]
fn maps_while_queue_is_blocked_after_failed_trim() {
    let arena = create_arena(16 * MIB);
    let set_kernel = build_kernel(&arena, "set");
    let [mut unrelated, mut retained] =
        [0, 0].map(|value| create_filled_buffer(&arena, LEN, value));
    let _handle = retain_handle(&arena, &mut retained);
    let launch_on_new_buffer = |len| {
        let mut buffer = arena.alloc(len).unwrap();
        launch_kernel(&arena, &set_kernel, &mut buffer, 1);
        buffer
    };
    drop(launch_on_new_buffer(8 * LEN));
    arena.queue().finish().unwrap();
    arena.trim().unwrap();
    launch_kernel(&arena, &set_kernel, &mut unrelated, 3);
    arena.queue().finish().unwrap();

    let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
    drop(launch_on_new_buffer(16 * LEN));
    let _blocked = launch_on_new_buffer(8 * LEN);
    assert_completes_while_blocked(blocking_event, || assert_all_equal(&mut unrelated, 3));
}

/// Leaves `buffer` with a prefetched map whose completion the arena has not observed.
fn mispredict_map(arena: &Arena, buffer: &mut Buffer<u32>) {
    let set_kernel = build_kernel(arena, "set");
    for _ in 0..3 {
        launch_kernel(arena, &set_kernel, buffer, 1);
        buffer.write().unwrap()[0] = 2;
    }
    launch_kernel(arena, &set_kernel, buffer, 1);
    arena.queue().finish().unwrap();
}

#[test]
fn unmaps_a_mispredicted_map_for_a_reader_on_another_queue() {
    let arena = create_arena(16 * MIB);
    let (copy_kernel, second_queue) = (build_kernel(&arena, "copy"), create_queue(&arena, 0));
    let [mut source, mut target] = [0, 0].map(|value| create_filled_buffer(&arena, LEN, value));
    mispredict_map(&arena, &mut source);
    let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
    let launch = arena.launch(&copy_kernel).on(&second_queue).global([LEN]);
    // SAFETY: one work-item for each element.
    unsafe { launch.arg(&source).arg(&mut target).run() }.unwrap();
    assert_completes_while_blocked(blocking_event, || {
        assert_all_equal(&mut target, 1);
        source.write().unwrap().fill(0);
    });
}

#[test]
fn unmaps_a_mispredicted_map_at_a_drop() {
    let arena = create_arena(16 * MIB);
    let mut buffer = create_filled_buffer(&arena, 3 * MIB, 0);
    // Nine distinct sizes disable the allocation cache.
    (1..=9).for_each(|count| drop(create_filled_buffer(&arena, count * 10, 0)));
    mispredict_map(&arena, &mut buffer);
    let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
    drop(buffer);
    assert_completes_while_blocked(blocking_event, || {
        assert_all_equal(&mut create_filled_buffer(&arena, 2 * MIB, 5), 5)
    });
}

#[test]
fn uploads_in_a_loop_while_queue_is_blocked() {
    for history in History::ALL {
        let arena = &history.create_arena(create_builder(64 * MIB));
        let (set_kernel, elements) = (build_kernel(arena, "set"), vec![0u32; MIB / 4]);
        assert_completes_while_blocked(
            BlockingEvent::block_queue(arena, arena.queue()),
            move || {
                (0..8).for_each(|_| {
                    launch_kernel(
                        arena,
                        &set_kernel,
                        &mut arena.from_slice(&elements).unwrap(),
                        1,
                    )
                });
            },
        );
    }
}

#[test]
fn relocates_new_buffer_from_busy_range_at_first_write() {
    for history in History::ALL {
        // `is_tight` gives the arena a high peak and many sizes, so that it waits briefly before
        // relocating.
        for (len, is_tight) in [(8, false), (4 * LEN, false), (4 * LEN, true)] {
            let arena = history.create_arena(create_builder(64 * MIB));
            if is_tight {
                drop(arena.sub_buffer(33 * MIB).unwrap());
                (1..=9).for_each(|count| drop(create_filled_buffer(&arena, count * 10, 0)));
            }
            // The kernel's buffer and the host's have the same call site.
            let allocate = || arena.alloc::<u32>(len).unwrap().label("frame");
            let set_kernel = build_kernel(&arena, "set");
            let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
            launch_kernel(&arena, &set_kernel, &mut allocate(), 666);
            let mut buffer = allocate();
            // `Debug` prints the address, but must not prevent the relocation.
            assert!(format!("{buffer:?}").contains(" at 0x"));
            let before = arena.stats();
            assert_completes_while_blocked(blocking_event, || buffer.write().unwrap().fill(7));
            arena.queue().finish().unwrap();
            assert_all_equal(&mut buffer, 7);

            let after = arena.stats();
            assert_eq!((after.live, after.peak), (before.live, before.peak));
            assert_eq!(arena.report().holdings[0].label.as_deref(), Some("frame"));
        }
    }
}

#[test]
fn does_not_relocate_after_address_query() {
    let arena = create_arena(MIB);
    let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
    launch_kernel(
        &arena,
        &build_kernel(&arena, "set"),
        &mut arena.alloc(LEN).unwrap(),
        666,
    );
    let mut buffer = arena.alloc::<u32>(LEN).unwrap();
    let address = buffer.address();
    std::thread::scope(|scope| {
        let write = spawn_blocked(scope, || buffer.write().unwrap().fill(7));
        drop(blocking_event);
        write.join().unwrap();
    });
    assert_eq!(buffer.address(), address);
    assert_all_equal(&mut buffer, 7);
}

/// More commands than a buffer's `HazardTracker` lists before it merges them.
const MERGED_LAUNCH_COUNT: usize = 140;

#[test]
fn waits_only_for_merged_readers_on_out_of_order_queue() {
    let arena = create_arena(16 * MIB);
    let (set_kernel, copy_kernel) = (build_kernel(&arena, "set"), build_kernel(&arena, "copy"));
    let out_of_order_queue = create_queue(&arena, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE);
    let [mut source, mut target, mut unrelated] =
        [1, 0, 0].map(|value| create_filled_buffer(&arena, LEN, value));
    launch_copy(&arena, &copy_kernel, &source, &mut target);
    assert_all_equal(&mut target, 1);
    let (unrelated_blocker, reader_blocker) =
        (BlockingEvent::new(&arena), BlockingEvent::new(&arena));
    let launch = |kernel, blocking_event| {
        arena
            .launch(kernel)
            .on(&out_of_order_queue)
            .after(blocking_event)
            .global([LEN])
    };
    // SAFETY: one work-item for each element.
    unsafe {
        let blocked = launch(&set_kernel, unrelated_blocker.as_event());
        blocked.arg(&mut unrelated).arg(1u32).run().unwrap();
        for _ in 0..MERGED_LAUNCH_COUNT {
            let reader = launch(&copy_kernel, reader_blocker.as_event());
            reader.arg(&source).arg(&mut target).run().unwrap();
        }
    }
    // SAFETY: the event is live.
    let marker = unsafe {
        out_of_order_queue.enqueue_marker_with_wait_list(&[reader_blocker.as_event().get()])
    };
    out_of_order_queue.flush().unwrap();
    drop(reader_blocker);
    std::thread::sleep(std::time::Duration::from_millis(500));
    if marker.unwrap().command_execution_status().unwrap().0 != 0 {
        return report_skip("the driver orders a marker after all earlier commands");
    }
    assert_completes_while_blocked(unrelated_blocker, || source.write().unwrap().fill(2));
    assert_all_equal(&mut target, 1);
}

#[test]
fn reads_slice_while_many_readers_are_blocked() {
    let arena = create_arena(16 * MIB);
    if !arena.is_zero_copy() {
        return report_skip("on a device that copies, `slice_mut` waits after 256 slices");
    }
    let copy_kernel = build_kernel(&arena, "copy");
    let mut buffer = create_filled_buffer(&arena, 2 * MERGED_LAUNCH_COUNT * LEN, 4);
    let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
    for index in 0..MERGED_LAUNCH_COUNT {
        let (input, mut output) = buffer.split_at_mut(MERGED_LAUNCH_COUNT * LEN).unwrap();
        let range = index * LEN..(index + 1) * LEN;
        let launch = arena.launch(&copy_kernel).global([LEN]);
        let launch = launch.arg(input.slice(range.clone()).unwrap());
        // SAFETY: one work-item for each element of both slices.
        unsafe { launch.arg(output.slice_mut(range).unwrap()).run() }.unwrap();
    }
    assert_completes_while_blocked(blocking_event, || {
        assert_eq!(buffer.read_range(..LEN).unwrap(), [4; LEN])
    });
}
