//! No call waits for unrelated work, and an arena's history does not change what a call waits for.

mod common;

use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use clarena::{Arena, Backing, Builder, Error};
use common::history::{History, retain_handle};
use common::*;
use memmap2::MmapMut;

const CAPACITY: usize = 16 * MIB;
const LEN: usize = 4096;

/// Runs `test` on the reserved backing after each history.
fn run_after_each_history(configure: impl Fn(Builder) -> Builder, test: impl Fn(&Arena)) {
    if !is_device_zero_copy() {
        return report_skip("only a zero-copy arena overcommits");
    }
    for history in History::ALL {
        test(&history.create_arena(configure(create_reserved_builder(CAPACITY))));
    }
}

/// Runs `test` on the default backing and on the driver backing.
fn run_on_each_backing(test: impl Fn(&Arena)) {
    test(&create_arena(CAPACITY));
    test(
        &create_builder(CAPACITY)
            .backing(Backing::Driver)
            .build()
            .unwrap(),
    );
}

/// While the arena's queue is blocked, allocates each size, launches on it and drops it.
fn assert_allocates_while_queue_is_blocked(arena: &Arena, sizes_mib: &[usize]) {
    let set = build_kernel(arena, "set");
    let mut last_buffer = assert_completes_while_blocked(
        BlockingEvent::block_queue(arena, arena.queue()),
        move || {
            let mut last_buffer = None;
            for &size_mib in sizes_mib {
                drop(last_buffer.take());
                let buffer = last_buffer.insert(arena.alloc(size_mib * MIB / 4).unwrap());
                launch_kernel(arena, &set, buffer, size_mib as u32);
            }
            last_buffer.unwrap()
        },
    );
    arena.queue().finish().unwrap();
    assert_all_equal(&mut last_buffer, *sizes_mib.last().unwrap() as u32);
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn allocates_over_a_dropped_buffer_that_is_blocked_on_the_arena_queue() {
    for sizes_mib in [[7, 10], [1, 16], [12, 5]] {
        run_after_each_history(
            |builder| builder,
            |arena| assert_allocates_while_queue_is_blocked(arena, &sizes_mib),
        );
    }
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn allocates_growing_buffers_while_queue_is_blocked() {
    run_after_each_history(
        |builder| builder,
        |arena| assert_allocates_while_queue_is_blocked(arena, &[2, 3, 5, 8, 13, 16]),
    );
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn allocates_over_a_dropped_buffer_whose_handle_is_retained() {
    for retained_bytes in [256, 7 * MIB, CAPACITY] {
        run_after_each_history(
            |builder| builder,
            |arena| {
                let mut buffer = create_filled_buffer(arena, retained_bytes / 4, 1);
                let handle = retain_handle(arena, &mut buffer);
                drop(buffer);
                assert_eq!(arena.available(), CAPACITY);
                let mut full_buffer = assert_completes_while_blocked(handle, || {
                    create_filled_buffer(arena, CAPACITY / 4, 2)
                });
                launch_kernel(arena, &build_kernel(arena, "add"), &mut full_buffer, 1);
                assert_all_equal(&mut full_buffer, 3);
            },
        );
    }
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn times_out_on_a_dropped_buffer_that_is_blocked_on_another_queue() {
    run_after_each_history(
        |builder| builder.wait_limit(Duration::from_millis(300)),
        |arena| {
            let (second_queue, set) = (create_queue(arena, 0), build_kernel(arena, "set"));
            let mut buffer = arena.alloc(7 * MIB / 4).unwrap();
            let blocking_event = BlockingEvent::new(arena);
            lend_and_enqueue_kernel(&second_queue, &set, &mut buffer, 666, &[&blocking_event]);
            drop(buffer);
            let result = arena.sub_buffer(10 * MIB).map(drop);
            assert!(matches!(result, Err(Error::Timeout { .. })), "{result:?}");
            drop(blocking_event);
            second_queue.finish().unwrap();
            wait_until(|| arena.available() == CAPACITY);
        },
    );
}

/// Launches on a buffer, and calls `enqueue_blocked` to block the arena's queue after that launch.
fn assert_access_waits_only_for_launch(enqueue_blocked: impl Fn(&Arena) -> BlockingEvent) {
    run_on_each_backing(|arena| {
        let (add, mut buffer) = (
            build_kernel(arena, "add"),
            create_filled_buffer(arena, LEN, 0),
        );
        for (expected, is_write) in (1..).zip([false, true, true, false]) {
            std::thread::scope(|scope| {
                // Keeps the launch in flight until the host waits for it.
                let launch_event = BlockingEvent::block_queue(arena, arena.queue());
                launch_kernel(arena, &add, &mut buffer, 1);
                let later_event = enqueue_blocked(arena);
                let access = spawn_blocked(scope, || {
                    if is_write {
                        buffer.write().unwrap()[LEN - 1]
                    } else {
                        buffer.read().unwrap()[LEN - 1]
                    }
                });
                drop(launch_event);
                assert_eq!(
                    assert_completes_while_blocked(later_event, || access.join().unwrap()),
                    expected
                );
            });
        }
    });
}

#[test]
fn accesses_a_buffer_before_a_later_marker_completes() {
    assert_access_waits_only_for_launch(|arena| {
        let blocking_event = BlockingEvent::new(arena);
        // SAFETY: the event is live.
        unsafe {
            arena
                .queue()
                .enqueue_marker_with_wait_list(&[blocking_event.as_event().get()])
        }
        .unwrap();
        blocking_event
    });
}

#[test]
fn accesses_a_buffer_before_a_later_barrier_completes() {
    assert_access_waits_only_for_launch(|arena| BlockingEvent::block_queue(arena, arena.queue()));
}

#[test]
fn reads_while_reader_is_blocked_after_any_access_pattern() {
    run_on_each_backing(|arena| {
        let (set, copy_kernel) = (build_kernel(arena, "set"), build_kernel(arena, "copy"));
        for (writer_count, reader_count) in [(1, 0), (1, 1), (2, 0), (1, 2), (3, 0)] {
            let [mut source, mut target] =
                [0, 0].map(|value| create_filled_buffer(arena, LEN, value));
            // In these frames the host reads `source` while a later, unrelated launch is in flight.
            for frame_index in 0..4 {
                (0..writer_count)
                    .for_each(|_| launch_kernel(arena, &set, &mut source, frame_index));
                (0..reader_count)
                    .for_each(|_| launch_copy(arena, &copy_kernel, &source, &mut target));
                let blocking_event = BlockingEvent::block_queue(arena, arena.queue());
                launch_kernel(arena, &set, &mut target, 0);
                assert_completes_while_blocked(blocking_event, || {
                    assert_all_equal(&mut source, frame_index)
                });
            }

            launch_kernel(arena, &set, &mut source, 9);
            let blocking_event = BlockingEvent::block_queue(arena, arena.queue());
            for _ in 1..(writer_count + reader_count).max(2) {
                launch_copy(arena, &copy_kernel, &source, &mut target);
            }
            assert_completes_while_blocked(blocking_event, || assert_all_equal(&mut source, 9));
            assert_all_equal(&mut target, 9);
        }
    });
}

#[test]
fn uploads_into_idle_range_while_temporaries_are_busy() {
    for history in History::ALL {
        for (temporary_len, upload_len) in [(LEN, LEN), (16 * LEN, 100), (16 * LEN, 40 * LEN)] {
            let arena = history.create_arena(create_builder(CAPACITY));
            let (set, elements) = (build_kernel(&arena, "set"), vec![7u32; upload_len]);
            let mut temporaries = [(); 8].map(|()| arena.alloc(temporary_len).unwrap());
            let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
            for temporary in &mut temporaries {
                launch_kernel(&arena, &set, temporary, 666);
            }
            drop(temporaries);
            let uploads = assert_completes_while_blocked(blocking_event, || {
                let bytes: &[u8] = clarena::bytemuck::cast_slice(&elements);
                [
                    arena.from_slice(&elements).unwrap(),
                    arena.from_reader(bytes, upload_len).unwrap(),
                ]
            });
            arena.queue().finish().unwrap();
            for mut upload in uploads {
                assert_all_equal(&mut upload, 7);
            }
        }
    }
}

/// A decoder's frame, which returns to the decoder's pool when it is dropped.
struct PooledFrame {
    pixels: Option<MmapMut>,
    pool: Sender<MmapMut>,
}

impl AsMut<[u8]> for PooledFrame {
    fn as_mut(&mut self) -> &mut [u8] {
        self.pixels.as_mut().unwrap()
    }
}

impl Drop for PooledFrame {
    fn drop(&mut self) {
        _ = self.pool.send(self.pixels.take().unwrap());
    }
}

/// Passes frames through a pool of three. Times out if the arena drops each owner late.
fn assert_decodes_frames(arena: &Arena) {
    const POOL_SIZE: usize = 3;
    const FRAME_COUNT: u32 = 120;
    // Each launch outlasts the drop of its buffer, so that a background thread drops the owner.
    const SOURCE: &str = "kernel void decode(volatile global uint *words) {
        words[0] += 1;
        for (uint i = 0; i < STEP_COUNT; i++) words[1] = words[1] * 3 + i;
    }";
    // A single work-item is about 100 times slower on a discrete GPU.
    let step_count = if arena.device().is_discrete {
        5000
    } else {
        500_000
    };
    let program = arena
        .program(SOURCE, &format!("-D STEP_COUNT={step_count}"))
        .unwrap();
    let (decode, (pool, free_frames)) = (program.kernel("decode").unwrap(), mpsc::channel());
    for _ in 0..POOL_SIZE {
        pool.send(MmapMut::map_anon(get_page_size()).unwrap())
            .unwrap();
    }
    let launch_count: u32 = assert_completes_while_blocked((), move || {
        let receive_frame = || free_frames.recv_timeout(Duration::from_secs(20)).unwrap();
        for _ in 0..FRAME_COUNT {
            let (pixels, pool) = (Some(receive_frame()), pool.clone());
            let mut frame = arena
                .import_range::<u32>(PooledFrame { pixels, pool }, ..)
                .unwrap();
            // SAFETY: the kernel uses two words of a page.
            unsafe { arena.launch(&decode).arg(&mut frame).global([1]).run() }.unwrap();
            arena.queue().flush().unwrap();
        }
        let read_count = |_| u32::from_ne_bytes(*receive_frame().first_chunk().unwrap());
        (0..POOL_SIZE).map(read_count).sum()
    });
    assert_eq!(launch_count, FRAME_COUNT);
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn drops_import_owners_promptly_during_and_after_overcommit() {
    let arena = create_reserved_builder(CAPACITY).build().unwrap();
    let mut live_buffers = fragment_arena(&arena, MIB);
    let handle = retain_handle(&arena, &mut live_buffers[0].1);
    let mut large = create_filled_buffer(&arena, arena.available() / 4, 99);
    assert_decodes_frames(&arena);
    drop(handle);
    wait_until(|| arena.stats().excess == 0);
    assert_decodes_frames(&arena);
    assert_all_equal(&mut large, 99);
}
