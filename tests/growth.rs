//! Arenas that grow with use.

mod common;

use clarena::{Arena, Backing, Buffer, Builder, DeviceInfo, Error};
use common::workload::Workload;
use common::*;

fn create_growing_arena() -> Arena {
    print_device();
    Arena::growing().unwrap()
}

/// `None` selects the default backing.
fn select_backing(builder: Builder, backing: Option<Backing>) -> Builder {
    backing.into_iter().fold(builder, Builder::backing)
}

fn get_memory_target(high_water_mark: usize) -> usize {
    high_water_mark + high_water_mark / 4 + 16 * MIB
}

/// Whether the bounds on resident bytes and segment count apply. Reports a skip otherwise.
fn merges_segments(arena: &Arena) -> bool {
    let is_applicable = arena.backing() == Backing::Reserved && arena.is_zero_copy();
    if !is_applicable {
        report_skip("only pooled segments on the reserved backing are merged");
    }
    is_applicable
}

#[test]
fn starts_empty_and_shares_the_callers_queue() {
    let first_arena = create_arena(MIB);
    let builder = Arena::growing_builder().queue(first_arena.queue().clone());
    let arena = builder.build().unwrap();
    assert_eq!((arena.stats().resident, arena.stats().parents), (0, 0));
    let mut buffer = create_filled_buffer(&arena, 1000, 1);
    launch_kernel(
        &first_arena,
        &build_kernel(&first_arena, "add"),
        &mut buffer,
        2,
    );
    assert_all_equal(&mut buffer, 3);
    assert!(arena.stats().resident < 5 * MIB);

    let infos = [
        DeviceInfo::from_queue(first_arena.queue()),
        DeviceInfo::from_context(first_arena.context()),
    ];
    for info in infos {
        assert_eq!(info.unwrap().device.id(), arena.device().device.id());
    }
}

#[test]
fn workload_reaches_steady_state_within_memory_target() {
    for seed in 0..4 {
        let arena = create_growing_arena();
        if !merges_segments(&arena) {
            return;
        }
        let (workload, add) = (
            Workload::new(seed, 400, 60, 24 * MIB),
            build_kernel(&arena, "add"),
        );
        let _weights = create_filled_buffer(&arena, MIB, 1);
        let run_pass = || {
            workload.run_with_visitor(&arena, |buffer| {
                buffer.write().unwrap()[0] = 1;
                let launch = arena.launch(&add).arg(buffer).arg(1u32);
                // SAFETY: each buffer has at least a page.
                unsafe { launch.global([1]).run() }.unwrap();
                // Other processes can stall a GPU for so long that buffers move to idle ranges.
                if !arena.device().is_cpu {
                    arena.queue().finish().unwrap();
                }
            });
            arena.stats()
        };
        let stats = [(); 5].map(|()| run_pass());
        let target_bytes =
            get_memory_target(workload.compute_peak_and_high_water_mark().1 + 4 * MIB);
        assert!(stats[4].resident <= target_bytes, "{stats:?}");
        assert_eq!(stats[4].parents, stats[2].parents, "seed {seed}");
    }
}

#[test]
fn adds_minimal_headroom_after_a_forced_relocation() {
    const PEAK_BYTES: usize = 96 * MIB;
    let arena = create_growing_arena();
    if !merges_segments(&arena) {
        return;
    }
    let set = build_kernel(&arena, "set");
    drop(arena.sub_buffer(PEAK_BYTES).unwrap());
    // With this many sizes, a write waits for a busy range before it relocates the buffer.
    for size_mib in 1..=10 {
        arena.sub_buffer(size_mib * MIB).unwrap().write().unwrap()[0] = 1;
    }
    let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
    launch_kernel(&arena, &set, &mut arena.alloc(10 * MIB).unwrap(), 1);
    let mut relocated_buffer = arena.sub_buffer(40 * MIB).unwrap();
    relocated_buffer.write().unwrap()[0] = 1;
    drop(blocking_event);
    arena.queue().finish().unwrap();

    let old_resident_bytes = arena.stats().resident;
    let _buffer = arena.sub_buffer(44 * MIB).unwrap();
    let stats = arena.stats();
    let expected_bytes = old_resident_bytes + 1..=get_memory_target(PEAK_BYTES);
    assert!(expected_bytes.contains(&stats.resident), "{stats:?}");

    // A new peak restores the full headroom.
    let _buffers = [(); 30].map(|()| arena.sub_buffer(8 * MIB).unwrap());
    let segment_count = arena.stats().parents - stats.parents;
    assert!(segment_count <= 7, "{segment_count} new segments");
}

#[test]
fn increasing_sizes_reuse_memory() {
    for backing in [None, Some(Backing::Heap), Some(Backing::Driver)] {
        let builder = select_backing(Arena::growing_builder(), backing);
        let arena = builder.build().unwrap();
        for bytes in (1..=64).map(|size_mib| size_mib * MIB) {
            arena.sub_buffer(bytes).unwrap().write().unwrap()[bytes - 1] = 1;
            let stats = arena.stats();
            assert!(
                stats.resident <= get_memory_target(bytes),
                "{backing:?}: {stats:?}"
            );
        }
    }
}

#[test]
fn preserves_live_buffers_and_bounds_segment_count() {
    for backing in [None, Some(Backing::Heap), Some(Backing::Driver)] {
        let builder = select_backing(Arena::growing_builder(), backing);
        let arena = builder.build().unwrap();
        let add = build_kernel(&arena, "add");
        let create_buffer = |value| {
            let mut buffer = create_filled_buffer(&arena, 64 * KIB, value);
            launch_kernel(&arena, &add, &mut buffer, 1);
            (buffer.address(), buffer)
        };
        let mut buffers: Vec<_> = (0..512).map(create_buffer).collect();
        let stats = arena.stats();
        assert!(stats.parents < 20 || !arena.is_zero_copy(), "{stats:?}");
        assert!(stats.resident <= get_memory_target(128 * MIB), "{stats:?}");
        for ((address, buffer), value) in buffers.iter_mut().zip(2..) {
            launch_kernel(&arena, &add, buffer, 1);
            assert_all_equal(buffer, value);
            assert_eq!(buffer.address(), *address);
        }
        drop(buffers);
        wait_until(|| arena.trim().is_ok() && arena.stats().resident == 0);
        assert_all_equal(&mut create_filled_buffer(&arena, 1000, 7), 7);
    }
}

#[test]
fn host_borrow_outlives_growth() {
    let arena = create_growing_arena();
    let mut buffer = create_filled_buffer(&arena, 1000, 1);
    let elements = buffer.write().unwrap();
    let _large = create_filled_buffer(&arena, 8 * MIB, 2);
    elements.fill(5);
    launch_kernel(&arena, &build_kernel(&arena, "add"), &mut buffer, 1);
    assert_all_equal(&mut buffer, 6);
}

#[test]
fn grows_with_blocked_kernel_and_loan() {
    let arena = create_growing_arena();
    let (add, second_queue) = (build_kernel(&arena, "add"), create_queue(&arena, 0));
    let [mut blocked_buffer, mut lent_buffer] =
        [1, 2].map(|value| create_filled_buffer(&arena, MIB / 4, value));
    let blocking_event = BlockingEvent::block_queue(&arena, &second_queue);
    launch_kernel_on(&arena, &second_queue, &add, &mut blocked_buffer, 1);
    let _loan = lent_buffer.lend(arena.queue()).unwrap();
    let allocate = || {
        (1..=8)
            .map(|count| arena.sub_buffer(count * 4 * MIB).unwrap())
            .collect()
    };
    let _buffers: Vec<Buffer> = assert_completes_while_blocked(blocking_event, allocate);
    assert_all_equal(&mut blocked_buffer, 2);
}

#[test]
fn grows_from_concurrent_threads() {
    let arena = create_growing_arena();
    std::thread::scope(|scope| {
        for first_value in [0, 100, 200, 300] {
            let arena = &arena;
            scope.spawn(move || {
                let add = build_kernel(arena, "add");
                let mut buffers = Vec::new();
                for value in first_value..first_value + 100 {
                    launch_kernel(
                        arena,
                        &add,
                        buffers.push_mut(create_filled_buffer(arena, 50_000, value)),
                        1,
                    );
                }
                (buffers.iter_mut().zip(first_value + 1..))
                    .for_each(|(buffer, value)| assert_all_equal(buffer, value));
            });
        }
    });
    assert!(arena.stats().resident <= 2 * 400 * 200_000);
}

#[test]
fn lazy_arena_reaches_capacity_on_every_backing() {
    for backing in [None, Some(Backing::Heap), Some(Backing::Driver)] {
        let builder = select_backing(create_builder(48 * MIB), backing);
        let arena = builder.lazy(true).build().unwrap();
        assert_eq!(arena.stats().resident, 0);
        let mut buffers: Vec<_> = (0..10)
            .map(|value| create_filled_buffer(&arena, 700 * KIB, value))
            .collect();
        while let bytes @ 1.. = arena.available() {
            buffers.push(arena.alloc(bytes / 4).unwrap());
        }
        let error = arena.sub_buffer(MIB).unwrap_err();
        assert!(
            matches!(
                error,
                Error::OutOfMemory {
                    limited_by: None,
                    ..
                }
            ),
            "{error}"
        );
        drop(buffers);
        assert_all_equal(&mut create_filled_buffer(&arena, 12 * MIB, 1), 1);
        assert_eq!(arena.stats().resident, 48 * MIB);
    }
}

#[test]
fn loop_of_dedicated_segments_reaches_steady_state() {
    let arena = Arena::growing_builder()
        .strict_capacity(true)
        .build()
        .unwrap();
    let run_pass = || {
        for bytes in [8 * MIB, 9 * MIB] {
            drop(create_filled_buffer(&arena, bytes / 4, 1));
        }
        arena.stats().parents
    };
    let segment_counts = [(); 6].map(|()| run_pass());
    assert_eq!(segment_counts[2], segment_counts[5]);
}

#[test]
fn request_waits_for_busy_block_that_it_must_replace() {
    let arena = create_builder(48 * MIB)
        .backing(Backing::Heap)
        .lazy(true)
        .build()
        .unwrap();
    let set = build_kernel(&arena, "set");
    let mut busy_buffer = arena.alloc::<u32>(5 * MIB).unwrap();
    let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
    let launch = arena.launch(&set).arg(&mut busy_buffer).arg(1u32);
    // SAFETY: the buffer is not empty.
    unsafe { launch.global([1]).run() }.unwrap();
    drop(busy_buffer);
    std::thread::scope(|scope| {
        let request = scope.spawn(|| arena.sub_buffer(40 * MIB).map(drop));
        // The sleep outlasts every short wait that precedes growth.
        std::thread::sleep(std::time::Duration::from_millis(400));
        blocking_event.complete();
        request.join().unwrap().unwrap();
    });
}

#[test]
fn bounds_resident_overhead_of_large_vectors() {
    for (backing, is_strict) in [(None, false), (Some(Backing::Heap), true)] {
        let builder = select_backing(Arena::growing_builder(), backing);
        let arena = builder.strict_capacity(is_strict).build().unwrap();
        let mut vectors = [(); 2].map(|()| arena.vec::<u8>());
        for len in (1..=65).map(|size_mib| size_mib * MIB) {
            vectors
                .iter_mut()
                .for_each(|vector| vector.resize(len, 7).unwrap());
        }
        assert!(vectors[0].read().unwrap() == vec![7; 65 * MIB]);
        let stats = arena.stats();
        assert!(
            stats.resident < 220 * MIB || arena.backing() != Backing::Reserved,
            "{stats:?}"
        );
    }
}

/// Allocates until a request fails. Checks that the error names `expected_source` as the limit, and
/// that `arena` recovers.
fn exhaust_arena(arena: &Arena, expected_source: &str) {
    let mut buffers = Vec::new();
    let error = loop {
        match arena.sub_buffer(24 * MIB) {
            Ok(buffer) => buffers.push(buffer),
            Err(error) => break error,
        }
    };
    let Error::OutOfMemory {
        available,
        capacity,
        limited_by: Some(source),
        ..
    } = error
    else {
        panic!("{error}");
    };
    assert!(
        source.contains(expected_source) && error.to_string().contains(source),
        "{error}"
    );
    // The copies of a device that is not zero-copy also use address space.
    let min_count = if arena.is_zero_copy() { 11 } else { 6 };
    assert!(
        available < 24 * MIB && capacity >= buffers.len() * 24 * MIB && buffers.len() >= min_count,
        "{error}"
    );
    drop(arena.sub_buffer(arena.available()).unwrap());
    buffers.pop();
    assert_all_equal(&mut create_filled_buffer(arena, 6 * MIB, 1), 1);
}

#[test]
#[ignore = "needs PoCL: scripts/drivers runs it"]
fn stops_growing_at_device_memory_limit() {
    run_in_subprocess(&[("POCL_MEMORY_LIMIT", "1")], || {
        exhaust_arena(&create_growing_arena(), "the device")
    });
}

#[test]
#[cfg(target_os = "linux")]
fn stays_lazy_under_an_address_space_limit_and_reports_it() {
    run_in_subprocess(&[SINGLE_MALLOC_ARENA], || {
        // The driver reserves its own address space before the limit is set.
        let first_arena = create_arena(MIB);
        assert_all_equal(&mut create_filled_buffer(&first_arena, 1024, 0), 0);
        if first_arena.backing() == Backing::Driver {
            return report_skip("on the driver backing, the driver reserves the address space");
        }
        limit_address_space(600 * MIB);
        let arena = Arena::growing_builder()
            .queue(first_arena.queue().clone())
            .build()
            .unwrap();
        assert_eq!(arena.stats().resident, 0);
        exhaust_arena(&arena, "address space");
        arena.trim().unwrap();
        assert_eq!(arena.stats().resident, 0);
    });
}
