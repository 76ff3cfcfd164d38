//! Panics, forgotten values, failed commands and forks leave the arena consistent.

mod common;

use std::mem;
use std::panic::{self, AssertUnwindSafe};

use clarena::{Arena, Error};
use common::*;
use opencl3::error_codes::CL_OUT_OF_RESOURCES;

const LEN: usize = MIB / 4;

/// Allocates nearly the whole capacity, with a size that no test uses, so that the cache misses.
#[track_caller]
fn assert_capacity_is_reusable(arena: &Arena) {
    assert_all_equal(
        &mut create_filled_buffer(arena, arena.stats().capacity / 4 - 1, 1),
        1,
    );
}

#[test]
fn panic_during_host_access_and_loan_preserves_contents_and_capacity() {
    let arena = create_arena(2 * MIB);
    let (add, mut live_buffer) = (
        build_kernel(&arena, "add"),
        create_filled_buffer(&arena, LEN, 1),
    );
    let result = panic::catch_unwind(AssertUnwindSafe(|| {
        let mut unwound_buffer = create_filled_buffer(&arena, LEN, 0);
        let _loan = unwound_buffer.lend(arena.queue()).unwrap();
        let view = live_buffer.write().unwrap();
        view.fill(2);
        panic!("deliberate panic with {} elements borrowed", view.len());
    }));
    assert!(result.is_err());
    launch_kernel(&arena, &add, &mut live_buffer, 1);
    assert_all_equal(&mut live_buffer, 3);
    drop(live_buffer);
    assert_capacity_is_reusable(&arena);
}

#[test]
fn panic_in_iterator_leaves_vector_unchanged() {
    let mut vector = create_arena(MIB).vec();
    vector.push(1u32).unwrap();
    let elements = (0..100).inspect(|&element| assert!(element < 50));
    assert!(panic::catch_unwind(AssertUnwindSafe(|| vector.extend(elements))).is_err());
    assert_eq!(vector.read().unwrap(), [1]);
}

#[test]
fn forgotten_loan_preserves_writes_and_capacity() {
    let arena = create_arena(MIB);
    let (second_queue, mut buffer) = (
        create_queue(&arena, 0),
        create_filled_buffer(&arena, LEN, 1),
    );
    let mut lent = buffer.lend(&second_queue).unwrap();
    // SAFETY: the loan is active, and the fill stays within the buffer.
    unsafe { second_queue.enqueue_fill_buffer(lent.as_mut(), &[2], 0, MIB, &[]) }.unwrap();
    mem::forget(lent);
    assert_all_equal(&mut buffer, 2);
    mem::forget(buffer.lend(&second_queue).unwrap());
    drop(buffer);
    assert_capacity_is_reusable(&arena);
}

#[test]
fn frees_buffer_with_forgotten_slice_loan_or_live_slice() {
    let arena = create_arena(MIB);
    let buffer = create_filled_buffer(&arena, LEN, 1);
    let [forgotten, in_scope] = [10, 20].map(|len| buffer.slice(..len).unwrap());
    mem::forget(forgotten.lend(arena.queue()).unwrap());
    drop(in_scope.lend(arena.queue()).unwrap());
    drop(buffer);
    assert_capacity_is_reusable(&arena);
}

#[test]
fn failed_command_fails_read_and_quarantines_memory() {
    let arena = create_arena(3 * MIB);
    let (second_queue, set) = (create_queue(&arena, 0), build_kernel(&arena, "set"));
    let (mut failed_buffer, mut unrelated_buffer) = (
        arena.alloc::<u32>(LEN).unwrap(),
        create_filled_buffer(&arena, LEN, 7),
    );
    let blocking_event = BlockingEvent::new(&arena);
    let launch = arena
        .launch(&set)
        .on(&second_queue)
        .after(blocking_event.as_event());
    // SAFETY: there is one work-item for each element.
    unsafe { launch.arg(&mut failed_buffer).arg(1u32).global([LEN]).run() }.unwrap();
    blocking_event.fail(CL_OUT_OF_RESOURCES);

    for _ in 0..2 {
        let error = failed_buffer.read().map(drop).unwrap_err();
        assert!(matches!(error, Error::DeviceFailed(_)), "{error}");
    }
    assert_all_equal(&mut unrelated_buffer, 7);
    drop((failed_buffer, unrelated_buffer));
    assert_eq!((arena.available(), arena.stats().withheld), (2 * MIB, MIB));
    let mut remaining_buffer = arena.alloc(2 * LEN).unwrap();
    launch_kernel(&arena, &set, &mut remaining_buffer, 8);
    assert_all_equal(&mut remaining_buffer, 8);
    assert_completes_while_blocked((), || drop((remaining_buffer, arena)));
}

#[cfg(target_os = "linux")]
#[test]
fn forked_child_gets_errors_and_parent_is_unaffected() {
    use clarena::Backing;
    run_in_subprocess(&[], || {
        for (backing, has_guards) in [(Backing::Reserved, false), (Backing::Heap, true)] {
            let backing = if usize::BITS == 64 {
                backing
            } else {
                Backing::Heap
            };
            let arena = create_builder(4 * MIB).backing(backing).guards(has_guards);
            let arena = arena.build().unwrap();
            let (add, mut vector) = (build_kernel(&arena, "add"), arena.vec());
            let [mut mapped_buffer, mut busy_buffer] =
                [1, 1].map(|value| create_filled_buffer(&arena, LEN, value));
            let program = arena.program("kernel void idle(uint n) {}", "").unwrap();
            vector.push(5u32).unwrap();
            drop(create_filled_buffer(&arena, 10, 0));
            let blocking_event = BlockingEvent::new(&arena);
            lend_and_enqueue_kernel(arena.queue(), &add, &mut busy_buffer, 1, &[&blocking_event]);

            // SAFETY: the child calls only the library, and exits without unwinding.
            let child_pid = unsafe { libc::fork() };
            if child_pid == 0 {
                // SAFETY: these calls take no pointers. The alarm terminates a child that hangs.
                unsafe {
                    libc::alarm(15);
                    let results = [
                        mapped_buffer.read().map(drop),
                        mapped_buffer.write().map(drop),
                        mapped_buffer.read_range(1..2).map(drop),
                        mapped_buffer.write_range(1..2).map(drop),
                        mapped_buffer
                            .slice(..1)
                            .and_then(|slice| slice.read().map(drop)),
                        mapped_buffer.fill(1),
                        busy_buffer.is_ready().map(drop),
                        busy_buffer.lend(arena.queue()).map(drop),
                        vector.push(1),
                        vector.reserve(MIB),
                        vector.read().map(drop),
                        arena.sub_buffer(1).map(drop),
                        arena.import_range::<u8>([0; 8], ..).map(drop),
                        arena
                            .launch(&add)
                            .arg(&mut busy_buffer)
                            .arg(1u32)
                            .global([1])
                            .run(),
                        arena.trim().map(drop),
                        program.kernel("idle").map(drop),
                    ];
                    let is_unexpected = |result| !matches!(result, Err(Error::ForkedChild));
                    let index = results.into_iter().position(is_unexpected);
                    let reported_bytes = arena.available() + arena.report().stats.live;
                    drop((mapped_buffer, vector, arena, add, busy_buffer));
                    libc::_exit(index.map_or(reported_bytes.min(99), |index| 100 + index) as i32);
                }
            }
            let mut status = -1;
            // SAFETY: `status` is writable.
            unsafe { libc::waitpid(child_pid, &mut status, 0) };
            drop(blocking_event);
            assert_eq!(
                status, 0,
                "the child's wait status on {backing:?}: 256 * (100 + failed index)"
            );
            launch_kernel(&arena, &add, &mut mapped_buffer, 2);
            assert_all_equal(&mut mapped_buffer, 3);
            assert_all_equal(&mut busy_buffer, 2);
            assert_eq!(vector.read().unwrap(), [5]);
        }
    });
}

#[test]
fn accepts_an_unlimited_wait_timeout() {
    let arena = create_builder(MIB).wait_limit(std::time::Duration::MAX);
    let arena = arena.build().unwrap();
    let (second_queue, set) = (create_queue(&arena, 0), build_kernel(&arena, "set"));
    std::thread::scope(|scope| {
        let blocking_event = BlockingEvent::new(&arena);
        lend_and_enqueue_kernel(
            &second_queue,
            &set,
            &mut create_filled_buffer(&arena, LEN, 0),
            1,
            &[&blocking_event],
        );
        spawn_blocked(scope, || assert_capacity_is_reusable(&arena));
        // The sleep outlasts the short waits that precede the one with the timeout. If it did not,
        // the test would cover less but still pass.
        std::thread::sleep(std::time::Duration::from_millis(500));
        drop(blocking_event);
    });
    assert_eq!(arena.available(), MIB);
}

#[test]
fn from_slice_keeps_its_bytes_during_trim() {
    let arena = create_arena(4 * MIB);
    let copy_kernel = build_kernel(&arena, "copy");
    std::thread::scope(|scope| {
        let uploads = scope.spawn(|| {
            let (copy_kernel, mut output) = (copy_kernel, create_filled_buffer(&arena, 4096, 0));
            for iteration in 1..=1000 {
                drop(arena.zeroed::<u32>(4096).unwrap());
                let uploaded = arena.from_slice(&[iteration; 4096]).unwrap();
                launch_copy(&arena, &copy_kernel, &uploaded, &mut output);
                assert_all_equal(&mut output, iteration);
            }
        });
        while !uploads.is_finished() {
            arena.trim().unwrap();
        }
    });
}

#[test]
fn driver_backing_aligns_or_returns_an_error() {
    let arena = create_builder(8 * MIB).backing(clarena::Backing::Driver);
    let arena = arena.build().unwrap();
    for alignment in (4..=20).map(|exponent| 1 << exponent) {
        match arena.alloc_aligned::<u8>(100, alignment) {
            Ok(mut buffer) => assert_eq!(buffer.write().unwrap().as_ptr().addr() % alignment, 0),
            Err(Error::UnalignedMapping {
                mapped_alignment, ..
            }) => {
                assert!((64..alignment).contains(&mapped_alignment));
            }
            Err(error) => panic!("{error}"),
        }
    }
    assert_eq!(arena.available(), 8 * MIB);
}
