//! Buffers in a pooled segment keep their contents, and the overcommit that it causes is reclaimed.

mod common;

use clarena::{Arena, Backing, Buffer};
use common::*;
use opencl3::memory::ClMem;

const CAPACITY: usize = 32 * MIB;

/// Allocates the free half of a fragmented arena while one live buffer is in use.
///
/// `keep_in_use` receives that buffer and the request to run during the use, and returns the value
/// that it added to each element. It ends the use without calling the arena.
fn assert_overcommit_is_reclaimed(
    keep_in_use: impl Fn(&Arena, &mut Buffer<u32>, &mut dyn FnMut()) -> u32,
) {
    require_queue_threads(&clarena::default_device().unwrap());
    // A separate process, because the OS merges the mappings of adjacent arenas.
    run_in_subprocess(&[], || {
        for is_strict in [false, true] {
            let builder = create_reserved_builder(CAPACITY).strict_capacity(is_strict);
            let arena = builder.build().unwrap();
            let mut live_buffers = fragment_arena(&arena, MIB);
            let start_address = live_buffers[0].1.address();
            let get_resident_bytes = || {
                measure_mappings_and_resident_bytes(start_address, start_address + 2 * CAPACITY).1
            };
            let may_overcommit = arena.is_zero_copy() && !is_strict;

            let mut large_buffer = None;
            let (value, used_buffer) = &mut live_buffers[3];
            *value += keep_in_use(&arena, used_buffer, &mut || {
                assert_eq!(arena.available(), CAPACITY / 2);
                large_buffer = Some(create_filled_buffer(&arena, CAPACITY / 2 / 4, 99));
                let stats = arena.stats();
                assert_eq!(stats.resident, CAPACITY + stats.excess);
                assert_eq!(stats.excess > 0, may_overcommit, "{stats:?}");
                assert!(stats.excess <= CAPACITY / 2, "{stats:?}");
                assert!(get_resident_bytes() <= stats.resident);
                assert_eq!(arena.available(), 0);
            });
            wait_until(|| get_resident_bytes() <= CAPACITY);
            wait_until(|| arena.stats().excess == 0);
            assert_eq!(arena.stats().resident, CAPACITY);

            let add_kernel = build_kernel(&arena, "add");
            live_buffers.push((99, large_buffer.unwrap()));
            for (value, buffer) in &mut live_buffers {
                launch_kernel(&arena, &add_kernel, buffer, 1);
                assert_all_equal(buffer, *value + 1);
            }
        }
    });
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn allocates_while_buffer_is_busy_on_main_queue() {
    assert_overcommit_is_reclaimed(|arena, buffer, request| {
        let _blocking_event = BlockingEvent::block_queue(arena, arena.queue());
        launch_kernel(arena, &build_kernel(arena, "add"), buffer, 5);
        request();
        5
    });
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn allocates_while_buffer_is_busy_on_second_queue() {
    assert_overcommit_is_reclaimed(|arena, buffer, request| {
        let (second_queue, blocking_event) = (create_queue(arena, 0), BlockingEvent::new(arena));
        lend_and_enqueue_kernel(
            &second_queue,
            &build_kernel(arena, "add"),
            buffer,
            5,
            &[&blocking_event],
        );
        request();
        drop(blocking_event);
        second_queue.finish().unwrap();
        5
    });
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn allocates_during_loan_and_keeps_its_handle_valid() {
    assert_overcommit_is_reclaimed(|arena, buffer, request| {
        let (second_queue, add_kernel, len) = (
            create_queue(arena, 0),
            build_kernel(arena, "add"),
            buffer.len(),
        );
        let lent = buffer.lend(&second_queue).unwrap();
        request();
        enqueue_kernel_on_loan(&second_queue, &add_kernel, &lent, len, 5, &[]);
        5
    });
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn allocates_while_buffer_is_retained() {
    assert_overcommit_is_reclaimed(|arena, buffer, request| {
        let second_queue = create_queue(arena, 0);
        let lent = buffer.lend(&second_queue).unwrap();
        // SAFETY: the loan keeps the handle alive.
        unsafe { cl3::memory::retain_mem_object(lent.get()) }.unwrap();
        let _released_on_drop = opencl3::memory::Buffer::<u32>::new(lent.get());
        drop(lent);
        second_queue.finish().unwrap();
        request();
        0
    });
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn host_borrow_outlives_its_segment() {
    let arena = create_reserved_builder(CAPACITY).build().unwrap();
    let add_kernel = build_kernel(&arena, "add");
    let mut live_buffers = fragment_arena(&arena, MIB);
    let (value, mut borrowed_buffer) = live_buffers.remove(3);
    launch_kernel(&arena, &add_kernel, &mut borrowed_buffer, 1);
    let (front, back) = borrowed_buffer.write().unwrap().split_at_mut(MIB / 8);
    front.fill(70);

    let mut large_buffer = create_filled_buffer(&arena, CAPACITY / 2 / 4, 99);
    wait_until(|| arena.stats().resident == CAPACITY);
    assert!(
        front.iter().all(|&element| element == 70)
            && back.iter().all(|&element| element == value + 1)
    );
    back.fill(70);

    launch_kernel(&arena, &add_kernel, &mut borrowed_buffer, 1);
    assert_all_equal(&mut borrowed_buffer, 71);
    assert_all_equal(&mut large_buffer, 99);
    live_buffers
        .iter_mut()
        .for_each(|(expected, buffer)| assert_all_equal(buffer, *expected));
}

#[test]
fn orders_launch_chain_through_overlapping_temporaries() {
    const LAUNCH_COUNT: u32 = 500;
    // A corrupt element propagates, since the kernel compares each element with another.
    let source = "kernel void increment(global const uint *input, uint len, global uint *output) {
        uint i = get_global_id(0) % len;
        output[get_global_id(0)] = input[i] == input[len - 1 - i] ? input[i] + 1 : 0;
    }";
    for (seed, (is_strict, queue_count)) in
        (0..).zip([(false, 1), (false, 2), (true, 1), (true, 2)])
    {
        let mut random = fastrand::Rng::with_seed(seed);
        let arena = create_builder(MIB)
            .strict_capacity(is_strict)
            .build()
            .unwrap();
        let (increment_kernel, second_queue) = (
            arena.kernel(source, "increment").unwrap(),
            create_queue(&arena, 0),
        );
        let mut input = create_filled_buffer(&arena, 1000, 0);
        for launch_index in 0..LAUNCH_COUNT {
            let len = 64 * random.usize(1..800);
            let mut output = arena.alloc::<u32>(len).unwrap();
            if launch_index % 50 == 49 {
                // This host write must not reach a range that an earlier launch still reads.
                output.write().unwrap().fill(666);
            }
            let queue = [&**arena.queue(), &second_queue][random.usize(..queue_count)];
            let launch = arena
                .launch(&increment_kernel)
                .on(queue)
                .global([len])
                .local([64]);
            let launch = launch.arg(&input).arg(input.len() as u32).arg(&mut output);
            // SAFETY: one work-item for each element of `output`, and the kernel receives the
            // length of `input`.
            unsafe { launch.run() }.unwrap();
            input = output;
        }
        assert_all_equal(&mut input, LAUNCH_COUNT);
    }
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn maps_buffer_after_aborted_segment_destruction() {
    let arena = create_reserved_builder(16 * MIB).build().unwrap();
    let set_kernel = build_kernel(&arena, "set");
    let (mut retained_buffer, mut unrelated_buffer) = (
        create_filled_buffer(&arena, 1024, 1),
        arena.alloc::<u32>(1024).unwrap(),
    );
    let allocate_temporary = |len| arena.alloc::<u32>(len).unwrap();
    for len in [4096, 8192] {
        launch_kernel(&arena, &set_kernel, &mut allocate_temporary(len), 1);
    }
    let handle = retained_buffer.lend(arena.queue()).unwrap().get();
    arena.queue().finish().unwrap();
    // SAFETY: the buffer keeps the handle alive, and the reference is released again.
    unsafe {
        cl3::memory::retain_mem_object(handle).unwrap();
        arena.trim().unwrap();
        cl3::memory::release_mem_object(handle).unwrap();
    }
    let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
    launch_kernel(&arena, &set_kernel, &mut allocate_temporary(4096), 1);
    let _buffer_with_inherited_fence = allocate_temporary(8192);
    assert_completes_while_blocked(blocking_event, || unrelated_buffer.write().unwrap().fill(3));
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn packs_many_small_buffers_into_slabs_during_loan() {
    const BUFFER_COUNT: usize = 20_000;
    for backing in [Backing::Reserved, Backing::Heap] {
        let capacity = if is_device_zero_copy() {
            // Each buffer takes a multiple of the device's alignment.
            let alignment = clarena::default_device().unwrap().alignment;
            8 * MIB * alignment.div_ceil(128)
        } else {
            (BUFFER_COUNT + 1) * get_page_size()
        };
        let arena = create_builder(capacity).backing(backing).build().unwrap();
        let mut lent_buffer = arena.alloc::<u32>(1).unwrap();
        let _loan = lent_buffer.lend(arena.queue()).unwrap();
        let _buffers: Vec<_> = (0..BUFFER_COUNT)
            .map(|_| arena.sub_buffer(128).unwrap())
            .collect();
        assert!(arena.stats().excess <= capacity / 8);
    }
}

#[test]
fn heap_request_waits_for_empty_busy_segment() {
    let arena = create_builder(16 * MIB)
        .backing(Backing::Heap)
        .build()
        .unwrap();
    let set_kernel = build_kernel(&arena, "set");
    let (first, mut vector) = (arena.sub_buffer(MIB).unwrap(), arena.vec::<u8>());
    vector.resize(6 * MIB, 0).unwrap();
    let adjacent_buffer = arena.sub_buffer(4 * MIB).unwrap();
    // The failed resize destroys the pooled segment, and the later requests rebuild one next to
    // `first`.
    assert!(vector.resize(10 * MIB, 0).is_err());
    drop((vector, adjacent_buffer));
    (0..400).for_each(|index| drop(arena.sub_buffer(2 * MIB + index * 4 * KIB).unwrap()));
    std::thread::scope(|scope| {
        let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
        launch_kernel(&arena, &set_kernel, &mut arena.alloc(MIB).unwrap(), 1);
        // If `first` were dropped earlier, the launch's request would rebuild one segment over the
        // whole arena.
        drop(first);
        let request = spawn_blocked(scope, || arena.sub_buffer(arena.available()));
        drop(blocking_event);
        assert_eq!(request.join().unwrap().unwrap().len(), 16 * MIB);
    });
}
