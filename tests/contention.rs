//! Blocked requests proceed in FIFO order, and unrelated work blocks neither requests nor drops.

mod common;

use std::collections::VecDeque;
use std::mem::DropGuard;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use clarena::{Arena, Buffer, Error};
use common::*;

/// Drops a buffer of `bytes` that stays in use on a second queue until the result is dropped.
fn drop_busy_buffer(arena: &Arena, bytes: usize) -> impl Sized + use<> {
    let (second_queue, blocking_event) = (create_queue(arena, 0), BlockingEvent::new(arena));
    let mut busy_buffer = create_filled_buffer(arena, bytes / 4, 0);
    lend_and_enqueue_kernel(
        &second_queue,
        &build_kernel(arena, "set"),
        &mut busy_buffer,
        666,
        &[&blocking_event],
    );
    second_queue.flush().unwrap();
    (blocking_event, second_queue)
}

/// Starts `request`, and returns once it waits with its `bytes` deducted from `available()`.
fn spawn_blocked_request<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    arena: &Arena,
    bytes: usize,
    request: impl FnOnce() -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    let expected_bytes = arena.available() - bytes;
    let thread = spawn_blocked(scope, request);
    wait_until(|| arena.available() == expected_bytes);
    thread
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn allocates_remaining_capacity_under_contention() {
    const CAPACITY: usize = 64 * MIB;
    const REMAINING_BYTES: usize = CAPACITY - 128 * KIB;
    let (arena, should_stop) = (
        create_reserved_builder(CAPACITY).build().unwrap(),
        false.into(),
    );
    let request_counts = [0, 0].map(AtomicUsize::new);
    thread::scope(|scope| {
        let _stop_guard = set_on_drop(&should_stop);
        for (seed, request_count) in (0..).zip(&request_counts) {
            let (arena, should_stop, mut random) =
                (&arena, &should_stop, fastrand::Rng::with_seed(seed));
            scope.spawn(move || {
                while !should_stop.load(Relaxed) {
                    drop(arena.sub_buffer(random.usize(65_036..=65_536)).unwrap());
                    request_count.fetch_add(1, Relaxed);
                }
            });
        }
        for iteration in 0..100 {
            for request_count in &request_counts {
                let previous_count = request_count.load(Relaxed);
                wait_until(|| request_count.load(Relaxed) > previous_count + 10);
            }
            for available_bytes in (0..50).map(|_| arena.available()) {
                assert!(
                    (REMAINING_BYTES..=CAPACITY).contains(&available_bytes),
                    "{available_bytes}"
                );
            }
            if let Err(error) = arena.sub_buffer(REMAINING_BYTES) {
                panic!("iteration {iteration}: {error}");
            }
        }
    });
    assert_eq!(arena.available(), CAPACITY);
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn busy_temporaries_do_not_starve_large_request() {
    /// The number of launches in flight. Their buffers would fill the arena three times.
    const QUEUE_DEPTH: usize = 256;
    require_queue_threads(&clarena::default_device().unwrap());
    let source = "kernel void slow(global uint *words) {
        for (uint i = 0; i < 300000; i++) words[0] = words[0] * words[0] + i;
    }";
    let builder = create_reserved_builder(64 * MIB).wait_limit(Duration::from_secs(10));
    let (arena, should_stop) = (builder.build().unwrap(), AtomicBool::new(false));
    let launch_count = AtomicUsize::new(0);
    thread::scope(|scope| {
        let _stop_guard = set_on_drop(&should_stop);
        scope.spawn(|| {
            let slow_kernel = arena.kernel(source, "slow").unwrap();
            let (mut random, mut markers) = (fastrand::Rng::with_seed(0), VecDeque::new());
            while !should_stop.load(Relaxed) {
                let mut buffer = arena.alloc::<u32>(random.usize(MIB / 8..MIB / 4)).unwrap();
                // SAFETY: the first element exists, and the marker waits for no event.
                unsafe {
                    arena
                        .launch(&slow_kernel)
                        .arg(&mut buffer)
                        .global([1])
                        .run()
                        .unwrap();
                    markers.push_back(arena.queue().enqueue_marker_with_wait_list(&[]).unwrap());
                }
                if launch_count.fetch_add(1, Relaxed) >= QUEUE_DEPTH {
                    markers.pop_front().unwrap().wait().unwrap();
                }
            }
        });
        wait_until(|| launch_count.load(Relaxed) > QUEUE_DEPTH);
        let initial_count = launch_count.load(Relaxed);
        let mut large = create_filled_buffer(&arena, 32 * MIB / 4, 1);
        let overtaking_count = launch_count.load(Relaxed) - initial_count;
        assert!(
            overtaking_count < 20 * QUEUE_DEPTH,
            "{overtaking_count} launches preceded the large request"
        );
        assert_all_equal(&mut large, 1);
    });
    arena.queue().finish().unwrap();
    assert_eq!((arena.stats().withheld, arena.available()), (0, 64 * MIB));
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn later_request_does_not_take_memory_reserved_by_earlier_one() {
    let arena = create_reserved_builder(4 * MIB).build().unwrap();
    thread::scope(|scope| {
        let [first_blocker, second_blocker] = [(); 2].map(|()| drop_busy_buffer(&arena, 2 * MIB));
        let request = || arena.sub_buffer(3 * MIB).map(drop);
        let earlier = spawn_blocked_request(scope, &arena, 3 * MIB, request);
        // This frees enough for the later request, but not for the earlier one.
        drop(first_blocker);
        wait_until(|| arena.stats().pending == 2 * MIB);
        let later = spawn_until_blocked(scope, || arena.sub_buffer(2 * MIB));
        assert!(!earlier.is_finished(), "{:?}", earlier.join());
        assert_eq!(
            arena.stats().live,
            0,
            "the later request completed before the earlier one"
        );
        drop(second_blocker);
        earlier.join().unwrap().unwrap();
        // The two do not fit together, so the result depends on when the earlier buffer is dropped.
        let later = later.join().unwrap();
        assert!(
            matches!(later, Ok(_) | Err(Error::OutOfMemory { .. })),
            "{later:?}"
        );
    });
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn completes_all_blocked_requests_that_fit_together() {
    let arena = create_reserved_builder(6 * MIB).build().unwrap();
    let mut buffers = thread::scope(|scope| {
        let (arena, blocker) = (&arena, drop_busy_buffer(&arena, 6 * MIB));
        let allocate = |size_mib| {
            (
                size_mib as u32,
                create_filled_buffer(arena, size_mib * MIB / 4, size_mib as u32),
            )
        };
        let threads = [3, 1, 2].map(|size_mib| {
            spawn_blocked_request(scope, arena, size_mib * MIB, move || allocate(size_mib))
        });
        assert!(threads.iter().all(|thread| !thread.is_finished()));
        drop(blocker);
        threads.map(|thread| thread.join().unwrap())
    });
    buffers
        .iter_mut()
        .for_each(|(value, buffer)| assert_all_equal(buffer, *value));
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn small_request_bypasses_blocked_request_if_both_fit() {
    let arena = create_reserved_builder(8 * MIB).build().unwrap();
    thread::scope(|scope| {
        let blocker = drop_busy_buffer(&arena, 4 * MIB);
        let large = spawn_blocked_request(scope, &arena, 6 * MIB, || {
            create_filled_buffer(&arena, 6 * MIB / 4, 1)
        });
        let small = assert_completes_while_blocked(blocker, || {
            [100, MIB / 4].map(|len| create_filled_buffer(&arena, len, 2))
        });
        assert_all_equal(&mut large.join().unwrap(), 1);
        small
            .into_iter()
            .for_each(|mut buffer| assert_all_equal(&mut buffer, 2));
    });
}

/// Creates imports and buffers with no command in flight: mapped, unmapped and never launched on.
fn create_idle_buffers(arena: &Arena, count_per_kind: usize) -> Vec<Buffer<u32>> {
    let add = build_kernel(arena, "add");
    let create_each_kind = |_| {
        [
            import_filled_buffer(arena, 4096, 1),
            create_filled_buffer(arena, 4096, 1),
            create_filled_buffer(arena, 64, 1),
        ]
    };
    let create_batch = || {
        (0..count_per_kind)
            .flat_map(create_each_kind)
            .collect::<Vec<_>>()
    };
    let (mut mapped, mut unmapped) = (create_batch(), create_batch());
    for buffer in mapped.iter_mut().chain(&mut unmapped) {
        launch_kernel(arena, &add, buffer, 1);
    }
    mapped
        .iter_mut()
        .for_each(|buffer| assert_all_equal(buffer, 2));
    arena.queue().finish().unwrap();
    [mapped, unmapped, create_batch()]
        .into_iter()
        .flatten()
        .collect()
}

#[test]
fn drop_does_not_wait_for_blocked_queue() {
    let arena = create_arena(MIB);
    let mut buffers = create_idle_buffers(&arena, 1);
    let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
    launch_kernel(&arena, &build_kernel(&arena, "add"), &mut buffers[0], 1);
    assert_completes_while_blocked(blocking_event, || drop(buffers));
}

#[test]
fn drop_does_not_wait_for_kernel_that_saturates_device() {
    const SOURCE: &str = "kernel void spin(volatile global uint *words) {
        atomic_inc(&words[0]);
        while (!words[1]) {}
    }";
    // Runs in a subprocess, because the kernel occupies every thread of a CPU driver.
    run_in_subprocess(&[], || {
        let arena = create_heap_builder(16 * MIB).build().unwrap();
        let device = arena.device();
        if !device.is_cpu || !arena.is_zero_copy() {
            return report_skip("only a zero-copy CPU runtime can spin until the host sets a flag");
        }
        // With this many buffers, even a short wait for each would exceed the timeout.
        let buffers = create_idle_buffers(&arena, 150);
        let (spin, mut words) = (
            arena.kernel(SOURCE, "spin").unwrap(),
            create_filled_buffer(&arena, 2, 0),
        );
        // SAFETY: both words are aligned and outlive these references. The kernel uses them as
        // atomics too.
        let [started_count, stop_flag] = [0, 1]
            .map(|index| unsafe { AtomicU32::from_ptr((words.address() as *mut u32).add(index)) });
        let stop_guard = DropGuard::new(stop_flag, |flag| flag.store(1, Relaxed));
        let unit_count = device.device.max_compute_units().unwrap();
        // A driver assigns work-groups to its threads in batches, so each thread needs many.
        let launch = arena.launch(&spin).global([1024 * unit_count as usize]);
        // SAFETY: the kernel uses two words.
        let completion = unsafe { launch.local([1]).arg(&mut words).submit() }.unwrap();
        arena.queue().flush().unwrap();
        // Intel's runtime includes the waiting host thread in `max_compute_units`.
        let host_unit_count = u32::from(device.driver.contains("Intel"));
        wait_until(|| started_count.load(Relaxed) >= (unit_count - host_unit_count).max(1));
        assert_completes_while_blocked(stop_guard, || {
            drop(buffers);
            assert!(
                !completion.is_done().unwrap(),
                "the kernel completed before the drop"
            );
        });
    });
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn out_of_memory_cost_is_independent_of_buffer_count() {
    // Runs in a subprocess, because a driver's compiler installs its own handler for SIGTRAP.
    run_in_subprocess(&[], || {
        let [baseline_count, scaled_count] = [50, 5000].map(|buffer_count| {
            let arena = create_arena(buffer_count * get_page_size());
            let _buffers: Vec<_> = (0..buffer_count)
                .map(|_| arena.sub_buffer(get_page_size()).unwrap())
                .collect();
            let request = || assert!(arena.sub_buffer(get_page_size()).is_err());
            (0..3)
                .map(|_| instructions::count_instructions(request))
                .min()
                .unwrap()
        });
        assert!(
            scaled_count < 2 * baseline_count,
            "{baseline_count} instructions with 50 buffers, {scaled_count} with 5000"
        );
    });
}

/// See reproductions/nvidia_flush_backlog.c.
#[test]
fn threads_that_poll_do_not_stall_their_queue() {
    const ROUND_COUNT: u32 = 200;
    let arena = create_arena(MIB);
    let launch_and_poll = || {
        let add = build_kernel(&arena, "add");
        let mut buffer = create_filled_buffer(&arena, 16, 0);
        for round in 0..ROUND_COUNT {
            launch_kernel(&arena, &add, &mut buffer, 1);
            let deadline = Instant::now() + Duration::from_secs(20);
            while !buffer.is_ready().unwrap() {
                assert!(Instant::now() < deadline, "round {round} never completed");
            }
        }
        assert_all_equal(&mut buffer, ROUND_COUNT);
    };
    thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(launch_and_poll)));
}
