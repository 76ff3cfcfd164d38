//! Resident memory returns to the capacity, even if a live buffer is never idle.
//!
//! Each test has its own process, because Linux merges the mappings of adjacent arenas.
#![cfg(target_pointer_width = "64")]

mod common;

use std::collections::VecDeque;

use clarena::{Arena, Buffer};
use common::history::{History, retain_handle};
use common::*;

const CAPACITY: usize = 64 * MIB;
const SMALL_LEN: usize = 1024;
const LARGE_VALUE: u32 = 99;

/// An arena in which small live buffers separate the free ranges.
struct FragmentedArena {
    arena: Arena,
    /// Each is filled with its index.
    small_buffers: Vec<Buffer<u32>>,
    start_address: usize,
}

impl FragmentedArena {
    /// Also returns one more small buffer, of zeros, that lies between two free ranges.
    fn new(history: History, free_range_count: usize) -> (Self, Buffer<u32>) {
        let arena = history.create_arena(create_reserved_builder(CAPACITY));
        let temporary_len = (CAPACITY / free_range_count - 256 * KIB) / 4;
        let allocate_pair = |index| {
            let small = create_filled_buffer(&arena, SMALL_LEN, index as u32);
            (small, create_filled_buffer(&arena, temporary_len, 666))
        };
        let (mut small_buffers, temporaries): (Vec<_>, Vec<_>) =
            (0..free_range_count).map(allocate_pair).unzip();
        let addresses = small_buffers
            .iter()
            .chain(&temporaries)
            .map(Buffer::address);
        let start_address = addresses.min().unwrap();
        let mut last_buffer = small_buffers.pop().unwrap();
        last_buffer.write().unwrap().fill(0);
        let fragmented = Self {
            arena,
            small_buffers,
            start_address,
        };
        (fragmented, last_buffer)
    }

    fn allocate_available(&self) -> Buffer<u32> {
        let available_bytes = self.arena.available();
        assert!(available_bytes > CAPACITY - MIB, "{available_bytes} bytes");
        create_filled_buffer(&self.arena, available_bytes / 4, LARGE_VALUE)
    }

    fn is_within_capacity(&self, large: &Buffer<u32>) -> bool {
        is_within_capacity(&self.arena, self.start_address, large)
    }

    /// Checks through a kernel, so that the handles must still be valid too.
    fn assert_contents(mut self, large: Buffer<u32>) {
        let add = build_kernel(&self.arena, "add");
        let small_buffers = (0..).zip(self.small_buffers.drain(..));
        for (value, mut buffer) in small_buffers.chain([(LARGE_VALUE, large)]) {
            launch_kernel(&self.arena, &add, &mut buffer, 1);
            assert_all_equal(&mut buffer, value + 1);
        }
    }
}

/// Checks resident bytes in the arena's statistics, and as the OS counts them in the range that covers
/// `large` and `CAPACITY` bytes from `start_address`.
fn is_within_capacity(arena: &Arena, start_address: usize, large: &Buffer<u32>) -> bool {
    let stats = arena.stats();
    let start = start_address.min(large.address());
    let end = (start_address + CAPACITY).max(large.address() + 4 * large.len());
    stats.excess == 0
        && stats.resident <= CAPACITY
        && measure_mappings_and_resident_bytes(start, end).1 <= CAPACITY
}

/// Whether the driver allows free pages to be decommitted under a segment that is in use.
fn can_decommit_under_segment(arena: &Arena) -> bool {
    arena.device().is_cpu && !arena.device().driver.starts_with("rusticl")
}

#[test]
fn reclaims_overcommit_while_a_kernel_is_always_in_flight() {
    const QUEUE_DEPTH: usize = 32;
    // The kernel's loop makes it slower than an enqueue, so the queue never drains.
    const SOURCE: &str = "kernel void count(volatile global uint *words, uint step_count) {
        words[0] += 1;
        for (uint i = 0; i < step_count; i++) words[1] = words[1] * 3 + i;
    }";
    require_queue_threads(&clarena::default_device().unwrap());
    run_in_subprocess(&[], || {
        for (history, free_range_count, is_on_second_queue) in [
            (History::Fresh, 8, false),
            (History::Fresh, 3, true),
            (History::Lazy, 8, false),
            (History::Image, 16, false),
        ] {
            let (fragmented, mut busy_buffer) = FragmentedArena::new(history, free_range_count);
            let arena = &fragmented.arena;
            let (count_kernel, second_queue) = (
                arena.kernel(SOURCE, "count").unwrap(),
                create_queue(arena, 0),
            );
            let queue = [&**arena.queue(), &second_queue][usize::from(is_on_second_queue)];
            // A discrete GPU and Mesa 26's lavapipe are slow, and a queue has to drain within 2 s.
            let step_count: u32 = if arena.device().is_discrete && !is_zink(arena.device()) {
                10_000
            } else if is_zink_26(arena.device()) {
                200_000
            } else {
                2_000_000
            };
            let (mut in_flight, mut launch_count) = (VecDeque::new(), 0);
            let mut refill_queue = || {
                while in_flight.len() <= QUEUE_DEPTH {
                    let launch = arena.launch(&count_kernel).on(queue).arg(&mut busy_buffer);
                    let launch = launch.arg(step_count);
                    // SAFETY: the kernel uses two words.
                    in_flight.push_back(unsafe { launch.global([1]).submit() }.unwrap());
                    launch_count += 1;
                }
                in_flight.pop_front().unwrap().wait().unwrap();
            };

            refill_queue();
            // Another thread requests and polls, so that this one never stops launching.
            let large = std::thread::scope(|scope| {
                let request = scope.spawn(|| {
                    let large = fragmented.allocate_available();
                    wait_until(|| fragmented.is_within_capacity(&large));
                    large
                });
                while !request.is_finished() {
                    refill_queue();
                }
                request.join().unwrap()
            });
            refill_queue();

            let words = busy_buffer.read().unwrap();
            assert_eq!(words[0], launch_count);
            assert!(words[2..].iter().all(|&word| word == 0));
            fragmented.assert_contents(large);
        }
    });
}

/// `request_while_busy` calls its last argument while it keeps the small buffer in use, and returns
/// the value that it added to that buffer's elements.
fn assert_reclaims_overcommit(
    request_while_busy: impl Fn(&Arena, &mut Buffer<u32>, &mut dyn FnMut()) -> u32,
) {
    require_queue_threads(&clarena::default_device().unwrap());
    run_in_subprocess(&[], || {
        for (history, free_range_count) in [(History::Fresh, 8), (History::Lazy, 3)] {
            let (fragmented, mut busy_buffer) = FragmentedArena::new(history, free_range_count);
            let mut large = None;
            let expected = request_while_busy(&fragmented.arena, &mut busy_buffer, &mut || {
                let large = large.insert(fragmented.allocate_available());
                if can_decommit_under_segment(&fragmented.arena) {
                    wait_until(|| fragmented.is_within_capacity(large));
                }
            });
            let large = large.unwrap();
            wait_until(|| fragmented.is_within_capacity(&large));
            assert_all_equal(&mut busy_buffer, expected);
            fragmented.assert_contents(large);
        }
    });
}

#[test]
fn reclaims_overcommit_with_lent_buffer() {
    assert_reclaims_overcommit(|arena, buffer, request| {
        let (second_queue, add) = (create_queue(arena, 0), build_kernel(arena, "add"));
        let lent = buffer.lend(&second_queue).unwrap();
        enqueue_kernel_on_loan(&second_queue, &add, &lent, SMALL_LEN, 2, &[]);
        request();
        enqueue_kernel_on_loan(&second_queue, &add, &lent, SMALL_LEN, 3, &[]);
        5
    });
}

#[test]
fn reclaims_overcommit_with_retained_handle() {
    assert_reclaims_overcommit(|arena, buffer, request| {
        let _handle = retain_handle(arena, buffer);
        request();
        0
    });
}

#[test]
fn reclaims_overcommit_with_blocked_launch() {
    assert_reclaims_overcommit(|arena, buffer, request| {
        let _blocking_event = BlockingEvent::block_queue(arena, arena.queue());
        launch_kernel(arena, &build_kernel(arena, "add"), buffer, 5);
        request();
        5
    });
}

#[test]
fn reclaims_the_overcommit_of_a_dropped_buffer_when_its_launch_completes() {
    if !is_device_zero_copy() {
        return report_skip("only a zero-copy arena overcommits");
    }
    run_in_subprocess(&[], || {
        for history in History::ALL {
            let arena = history.create_arena(create_reserved_builder(CAPACITY));
            let (set, mut dropped_buffer) = (
                build_kernel(&arena, "set"),
                create_filled_buffer(&arena, 28 * MIB / 4, 0),
            );
            let (start_address, blocking_event) = (
                dropped_buffer.address(),
                BlockingEvent::block_queue(&arena, arena.queue()),
            );
            launch_kernel(&arena, &set, &mut dropped_buffer, 666);
            drop(dropped_buffer);
            let mut large = assert_completes_while_blocked(blocking_event, || {
                arena.alloc(CAPACITY / 4).unwrap()
            });
            large.write().unwrap().fill(LARGE_VALUE);
            wait_until(|| is_within_capacity(&arena, start_address, &large));
            arena.queue().finish().unwrap();
            assert_all_equal(&mut large, LARGE_VALUE);
        }
    });
}

#[test]
fn reclaims_overcommit_in_a_loop_of_images() {
    use opencl3::memory::{CL_RGBA, CL_UNSIGNED_INT8};
    const SOURCE: &str = "kernel void spin(write_only image2d_t image, uint count) {
        uint x = count;
        for (uint i = 0; i < count; i++) x = x * x + i;
        write_imageui(image, (int2)(0, 0), (uint4)(x));
    }";
    let arena = create_reserved_builder(16 * MIB).build().unwrap();
    require_images(arena.device());
    let spin = arena.kernel(SOURCE, "spin").unwrap();
    let (mut completions, mut heights) = (VecDeque::new(), (1800..1850).cycle());
    let mut consecutive_frame_count = 0;
    wait_until(|| {
        let size = [1024, heights.next().unwrap()];
        let mut image = arena.image::<u32>(size, CL_RGBA, CL_UNSIGNED_INT8).unwrap();
        let launch = arena.launch(&spin).arg(&mut image).arg(30_000_000u32);
        // SAFETY: the kernel writes the first pixel.
        completions.push_back(unsafe { launch.global([1]).submit() }.unwrap());
        // The device stays three frames behind, and only two images fit.
        if completions.len() > 3 {
            completions.pop_front().unwrap().wait().unwrap();
        }
        consecutive_frame_count =
            (consecutive_frame_count + 1) * usize::from(arena.stats().excess == 0);
        consecutive_frame_count == 10
    });
}
