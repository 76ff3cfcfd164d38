//! Memory is not reused, accessed or unmapped while the device may still use it.

mod common;

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use clarena::{Arena, Backing, Buffer, Builder, Error};
use common::*;
use opencl3::command_queue::CommandQueue;

const LEN: usize = MIB / 4;
/// For tests in which a wait has to time out.
const SHORT_TIMEOUT: Duration = Duration::from_millis(100);

/// Returns a buffer with a kernel on a second queue, which waits for the event.
fn create_busy_buffer(arena: &Arena) -> (CommandQueue, BlockingEvent, Buffer<u32>) {
    let (queue, set) = (create_queue(arena, 0), build_kernel(arena, "set"));
    let blocking_event = BlockingEvent::new(arena);
    let mut buffer = create_filled_buffer(arena, LEN, 0);
    lend_and_enqueue_kernel(&queue, &set, &mut buffer, 666, &[&blocking_event]);
    (queue, blocking_event, buffer)
}

#[test]
fn skips_busy_range_while_another_is_free() {
    let arena = create_arena(2 * MIB);
    let (second_queue, blocking_event, busy_buffer) = create_busy_buffer(&arena);
    let address = busy_buffer.address();
    drop(busy_buffer);
    assert_eq!(arena.stats().pending, MIB);

    let mut next_buffer =
        assert_completes_while_blocked(blocking_event, || create_filled_buffer(&arena, LEN, 1));
    assert_ne!(next_buffer.address(), address);
    second_queue.finish().unwrap();
    assert_all_equal(&mut next_buffer, 1);
    wait_until(|| arena.stats().pending == 0);
    assert_eq!(arena.alloc::<u32>(LEN).unwrap().address(), address);
}

#[test]
fn waits_for_busy_range_when_none_is_free() {
    for (is_on_arena_queue, next_len) in [(false, LEN), (false, LEN / 2), (true, LEN), (true, 10)] {
        let arena = create_arena(MIB);
        let (second_queue, set) = (create_queue(&arena, 0), build_kernel(&arena, "set"));
        let queue = if is_on_arena_queue {
            arena.queue()
        } else {
            &second_queue
        };
        let blocking_event = BlockingEvent::new(&arena);
        let mut busy_buffer = create_filled_buffer(&arena, LEN, 0);
        lend_and_enqueue_kernel(queue, &set, &mut busy_buffer, 666, &[&blocking_event]);
        drop(busy_buffer);
        assert_eq!(arena.available(), MIB);

        let mut next_buffer = thread::scope(|scope| {
            let blocking_event = blocking_event;
            let request = spawn_blocked(scope, || create_filled_buffer(&arena, next_len, 1));
            // The wait holds no lock.
            let pending_bytes =
                assert_completes_while_blocked(blocking_event, || arena.stats().pending);
            assert!(pending_bytes == MIB || is_on_arena_queue);
            request.join().unwrap()
        });
        queue.finish().unwrap();
        assert_all_equal(&mut next_buffer, 1);
    }
}

#[test]
fn quarantines_timed_out_memory_until_its_commands_complete() {
    let arena = create_builder(MIB)
        .wait_limit(SHORT_TIMEOUT)
        .build()
        .unwrap();
    let (second_queue, set) = (create_queue(&arena, 0), build_kernel(&arena, "set"));
    let blocking_event = BlockingEvent::new(&arena);
    let mut busy_buffers: Vec<_> = (0..16)
        .map(|_| create_filled_buffer(&arena, LEN / 16, 0))
        .collect();
    busy_buffers.drain(..).for_each(|mut buffer| {
        lend_and_enqueue_kernel(&second_queue, &set, &mut buffer, 666, &[&blocking_event])
    });

    let error = arena.sub_buffer(MIB).unwrap_err();
    assert!(
        matches!(
            error,
            Error::Timeout {
                requested: MIB,
                pending: MIB,
                ..
            }
        ),
        "{error}"
    );
    assert_eq!((arena.available(), arena.stats().withheld), (0, MIB));
    drop(blocking_event);
    wait_until(|| arena.available() == MIB);
    assert_all_equal(&mut create_filled_buffer(&arena, LEN, 1), 1);
}

/// Requests 3.5 MiB and then 2.5 MiB of 4 MiB, of which the device uses 1 MiB, while other threads
/// allocate. Returns the two results.
fn request_under_contention(builder: Builder) -> [clarena::Result<()>; 2] {
    const THREAD_COUNT: usize = 4;
    let arena = builder.wait_limit(SHORT_TIMEOUT).build().unwrap();
    let (second_queue, set) = (create_queue(&arena, 0), build_kernel(&arena, "set"));
    let blocking_event = BlockingEvent::new(&arena);
    lend_and_enqueue_kernel(
        &second_queue,
        &set,
        &mut create_filled_buffer(&arena, LEN, 0),
        666,
        &[&blocking_event],
    );
    let (should_stop, start_barrier) = (AtomicBool::new(false), Barrier::new(THREAD_COUNT + 1));
    thread::scope(|scope| {
        let stop_guard = set_on_drop(&should_stop);
        for _ in 0..THREAD_COUNT {
            scope.spawn(|| {
                start_barrier.wait();
                let sizes = (100..9000)
                    .cycle()
                    .take_while(|_| !should_stop.load(Relaxed));
                sizes.for_each(|len| drop(arena.sub_buffer(len)));
            });
        }
        start_barrier.wait();
        assert_completes_while_blocked(stop_guard, || {
            [7 * MIB / 2, 5 * MIB / 2].map(|bytes| arena.sub_buffer(bytes).map(drop))
        })
    })
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn contention_neither_starves_request_nor_resets_its_timeout() {
    let results = request_under_contention(create_reserved_builder(4 * MIB));
    assert!(
        matches!(results, [Err(Error::Timeout { .. }), Ok(())]),
        "{results:?}"
    );
}

#[test]
fn requests_return_under_contention_on_backings_that_can_fragment() {
    for backing in [Backing::Heap, Backing::Driver] {
        let results = request_under_contention(create_builder(4 * MIB).backing(backing));
        // The other threads' buffers can split the free range that either request needs.
        assert!(
            matches!(
                results,
                [
                    Err(Error::Timeout { .. } | Error::Fragmented { .. }),
                    Ok(()) | Err(Error::Fragmented { .. })
                ]
            ),
            "{backing:?}: {results:?}"
        );
    }
}

#[test]
fn keeps_memory_mapped_for_kernel_that_outlives_arena() {
    let arena = create_heap_builder(MIB)
        .wait_limit(SHORT_TIMEOUT)
        .build()
        .unwrap();
    let (second_queue, blocking_event, busy_buffer) = create_busy_buffer(&arena);
    let address = busy_buffer.address();
    drop((arena, busy_buffer));
    // Once the kernel has completed, a background thread may free the memory at any moment.
    assert!(region::query(address as *const u8).unwrap().is_writable());
    drop(blocking_event);
    second_queue.finish().unwrap();
}

#[test]
fn last_drop_waits_for_device() {
    let arena = create_arena(MIB);
    let set = build_kernel(&arena, "set");
    let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
    let mut last_buffer = arena.alloc(LEN).unwrap();
    launch_kernel(&arena, &set, &mut last_buffer, 1);
    drop(arena);
    thread::scope(|scope| {
        let _completes_on_drop = blocking_event;
        spawn_blocked(scope, move || drop(last_buffer));
    });
}

#[test]
fn writing_next_frame_does_not_wait_for_previous_kernel() {
    for is_lazy in [false, true] {
        let arena = create_builder(4 * MIB).lazy(is_lazy).build().unwrap();
        let add = build_kernel(&arena, "add");
        let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
        launch_kernel(&arena, &add, &mut create_filled_buffer(&arena, LEN, 1), 1);
        let arena = &arena;
        let mut next_buffer = assert_completes_while_blocked(blocking_event, move || {
            let mut next_buffer = create_filled_buffer(arena, LEN, 5);
            launch_kernel(arena, &add, &mut next_buffer, 1);
            next_buffer
        });
        assert_all_equal(&mut next_buffer, 6);
    }
}

#[test]
fn read_does_not_wait_for_later_launch_on_another_buffer() {
    let arena = create_arena(4 * MIB);
    let add = build_kernel(&arena, "add");
    let (mut first_buffer, mut second_buffer) = (
        create_filled_buffer(&arena, LEN, 1),
        create_filled_buffer(&arena, LEN, 1),
    );
    launch_kernel(&arena, &add, &mut first_buffer, 1);
    let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
    launch_kernel(&arena, &add, &mut second_buffer, 2);
    assert_completes_while_blocked(blocking_event, || assert_all_equal(&mut first_buffer, 2));
    assert_all_equal(&mut second_buffer, 3);
}

#[test]
fn only_first_reader_waits_for_ended_loan() {
    for lends_slice in [false, true] {
        let arena = create_arena(4 * MIB);
        let (second_queue, copy_kernel) = (create_queue(&arena, 0), build_kernel(&arena, "copy"));
        let [mut source, mut output] = [7, 0].map(|value| create_filled_buffer(&arena, LEN, value));
        if lends_slice {
            drop(source.slice(..1).unwrap().lend(&second_queue).unwrap());
        } else {
            drop(source.lend(&second_queue).unwrap());
        }
        launch_copy(&arena, &copy_kernel, &source, &mut output);
        let blocking_event = BlockingEvent::block_queue(&arena, &second_queue);
        launch_copy(&arena, &copy_kernel, &source, &mut output);
        thread::scope(|scope| {
            let _completes_on_drop = blocking_event;
            let reader = scope.spawn(|| assert_all_equal(&mut output, 7));
            wait_until(|| reader.is_finished());
        });
    }
}

#[test]
fn writer_waits_for_readers_on_every_queue() {
    let arena = create_arena(4 * MIB);
    let (blocked_queue, copy_kernel) = (create_queue(&arena, 0), build_kernel(&arena, "copy"));
    let set = build_kernel(&arena, "set");
    let [mut source, mut blocked_output, mut unblocked_output] =
        [7, 0, 0].map(|value| create_filled_buffer(&arena, LEN, value));
    let blocking_event = BlockingEvent::block_queue(&arena, &blocked_queue);
    let launch = arena
        .launch(&copy_kernel)
        .on(&blocked_queue)
        .arg(&source)
        .arg(&mut blocked_output);
    // SAFETY: there is one work-item for each element.
    unsafe { launch.global([LEN]).run() }.unwrap();
    launch_copy(&arena, &copy_kernel, &source, &mut unblocked_output);
    launch_kernel(&arena, &set, &mut source, 8);
    arena.queue().flush().unwrap();
    wait_for_unrelated_launches(&arena, &set, LEN);
    drop(blocking_event);
    assert_all_equal(&mut blocked_output, 7);
    assert_all_equal(&mut unblocked_output, 7);
    assert_all_equal(&mut source, 8);
}

#[test]
fn runs_many_temporaries_in_small_arena_without_waiting() {
    for size_count in [1, 37] {
        let arena = create_arena(256 * KIB);
        let set = build_kernel(&arena, "set");
        let source =
            "kernel void sum(global const uint *input, global uint *sum) { *sum += *input; }";
        let sum = arena.kernel(source, "sum").unwrap();
        let mut total = create_filled_buffer(&arena, 1, 0);
        for iteration in 0..10_000 {
            let mut temporary = arena
                .alloc::<u32>(8192 + 100 * (iteration % size_count))
                .unwrap();
            let launch = arena.launch(&set).arg(&mut temporary).arg(iteration as u32);
            // SAFETY: the kernel accesses only the first element, which exists.
            unsafe { launch.global([1]).run() }.unwrap();
            launch_copy(&arena, &sum, &temporary, &mut total);
        }
        assert_all_equal(&mut total, (0..10_000).sum());
        assert!(size_count > 1 || arena.stats().misses <= 5);
    }
}

#[test]
fn threads_share_arena_and_buffers() {
    let arena = create_arena(2 * MIB);
    let shared_buffer = create_filled_buffer(&arena, 5000, 42);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let copy_kernel = build_kernel(&arena, "copy");
                for iteration in 0..200 {
                    let mut buffer = arena.alloc(4000 + iteration % 7).unwrap();
                    launch_copy(&arena, &copy_kernel, &shared_buffer, &mut buffer);
                    assert_all_equal(&mut buffer, 42);
                }
            });
        }
    });
    drop(shared_buffer);
    assert_eq!((arena.stats().live, arena.available()), (0, 2 * MIB));
}

#[test]
fn moves_buffer_between_devices_of_one_context() {
    let device = clarena::default_device().unwrap();
    if !device.is_cpu || !device.driver.starts_with("Portable Computing Language") {
        return report_skip("only PoCL's CPU back end can be configured to offer two devices");
    } else if cfg!(windows) {
        return report_skip("Wine does not pass a subprocess's POCL_DEVICES to the driver");
    }
    run_in_subprocess(&[("POCL_DEVICES", "pthread pthread")], || {
        let platform = device.device.platform().unwrap();
        let device_ids = opencl3::platform::Platform::new(platform)
            .get_devices(opencl3::device::CL_DEVICE_TYPE_ALL)
            .unwrap();
        assert_eq!(device_ids.len(), 2);
        let context =
            opencl3::context::Context::from_devices(&device_ids, &[], None, std::ptr::null_mut());
        let arena = create_builder(4 * MIB)
            .context(context.unwrap().into())
            .build()
            .unwrap();
        let (add, mut buffer) = (
            build_kernel(&arena, "add"),
            create_filled_buffer(&arena, LEN, 0),
        );
        for &device_id in device_ids.iter().cycle().take(6) {
            // SAFETY: the device belongs to the arena's context.
            let queue = unsafe {
                opencl3::command_queue::CommandQueue::create(arena.context(), device_id, 0)
            };
            launch_kernel_on(&arena, &queue.unwrap(), &add, &mut buffer, 1);
        }
        assert_all_equal(&mut buffer, 6);
    });
}

#[test]
fn mispredicted_mapping_does_not_block_launches() {
    let arena = create_arena(4 * MIB);
    let add = build_kernel(&arena, "add");
    let [mut first_buffer, mut second_buffer] =
        [0, 0].map(|value| create_filled_buffer(&arena, LEN, value));
    for frame_count in 1..=3 {
        launch_kernel(&arena, &add, &mut first_buffer, 1);
        launch_kernel(&arena, &add, &mut second_buffer, 1);
        assert_all_equal(&mut first_buffer, frame_count);
    }
    let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
    let (arena, buffer) = (&arena, &mut first_buffer);
    assert_completes_while_blocked(blocking_event, move || {
        (0..4).for_each(|_| launch_kernel(arena, &add, buffer, 1))
    });
    assert_all_equal(&mut first_buffer, 7);
    drop((first_buffer, second_buffer));
    assert_eq!(arena.sub_buffer(4 * MIB).unwrap().len(), 4 * MIB);
}
