//! On the reserved backing, fragmentation never fails a request that fits the available bytes.

mod common;

use clarena::{Arena, Backing, Buffer, Error};
use common::workload::Workload;
use common::*;

fn create_reserved_arena(capacity_bytes: usize) -> Arena {
    create_builder(capacity_bytes)
        .backing(Backing::Reserved)
        .build()
        .unwrap()
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn allocates_all_fragmented_free_bytes_within_capacity() {
    // Runs in a subprocess, because Linux merges the mappings of adjacent arenas.
    run_in_subprocess(&[], || {
        for block_bytes in [MIB, 64 * KIB] {
            let arena = create_reserved_arena(256 * MIB);
            let mut live_buffers = fragment_arena(&arena, block_bytes);
            assert_eq!(arena.available(), 128 * MIB);
            let mut large = create_filled_buffer(&arena, 128 * MIB / 4, 1);
            launch_kernel(&arena, &build_kernel(&arena, "add"), &mut large, 1);
            assert_all_equal(&mut large, 2);

            let (start, end) = (live_buffers[0].1.address(), large.address() + 128 * MIB);
            assert_resident(start, end, 256 * MIB);
            live_buffers
                .iter_mut()
                .for_each(|(value, buffer)| assert_all_equal(buffer, *value));
            assert_eq!((arena.available(), arena.stats().resident), (0, 256 * MIB));
        }
    });
}

#[test]
fn heap_backing_reports_fragmentation() {
    let arena = create_builder(16 * MIB)
        .backing(Backing::Heap)
        .build()
        .unwrap();
    let _live_buffers = fragment_arena(&arena, MIB);
    assert_eq!(arena.available(), MIB);
    let error = arena.sub_buffer(2 * MIB).unwrap_err();
    let Error::Fragmented {
        requested,
        free,
        largest_hole,
    } = error
    else {
        panic!("{error}");
    };
    assert_eq!((requested, free, largest_hole), (2 * MIB, 8 * MIB, MIB));
}

/// Robson's worst case: fill the arena, double the size, and keep just enough buffers that no free
/// range fits the new size.
#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn allocates_under_worst_case_fragmentation() {
    let arena = create_reserved_arena(16 * MIB);
    let mut live_buffers: Vec<Buffer> = Vec::new();
    let (mut request_bytes, mut span_bytes) = (get_page_size(), 0);
    while arena.available() >= request_bytes {
        let request_count = arena.available() / request_bytes;
        live_buffers.extend((0..request_count).map(|_| arena.sub_buffer(request_bytes).unwrap()));
        live_buffers.sort_by_key(Buffer::address);
        span_bytes = span_bytes
            .max(live_buffers[live_buffers.len() - 1].address() - live_buffers[0].address());
        request_bytes *= 2;
        let starts: Vec<_> = live_buffers.iter().map(Buffer::address).collect();
        let (mut next_starts, mut free_range_start) = (starts[1..].iter(), starts[0]);
        live_buffers.retain(|buffer| {
            let should_keep = next_starts
                .next()
                .is_none_or(|next_start| next_start - free_range_start >= request_bytes);
            if should_keep {
                free_range_start = buffer.address() + buffer.len();
            }
            should_keep
        });
    }
    assert!(
        span_bytes > 3 * 16 * MIB,
        "the buffers span only {span_bytes} bytes, expected over 3 times the capacity"
    );
    assert_eq!(arena.stats().resident, 16 * MIB);
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn allocates_exactly_the_available_bytes() {
    for (seed, backing) in (0..9).zip(
        [Backing::Heap, Backing::Driver, Backing::Reserved]
            .into_iter()
            .cycle(),
    ) {
        let mut random = fastrand::Rng::with_seed(seed);
        let arena = create_builder(2 * MIB)
            .backing(backing)
            .lazy(seed == 2)
            .build()
            .unwrap();
        let add = build_kernel(&arena, "add");
        let mut live_buffers: Vec<(u32, Buffer<u32>)> = Vec::new();
        for step in 0..600 {
            let max_len = 1 << random.u32(2..17);
            let len = random.usize(1..=max_len);
            if random.u8(..5) < 2 && !live_buffers.is_empty() {
                let (value, mut buffer) =
                    live_buffers.swap_remove(random.usize(..live_buffers.len()));
                assert_all_equal(&mut buffer, value);
                if random.bool() {
                    let launch = arena.launch(&add).arg(&mut buffer).arg(1u32).global([1]);
                    // SAFETY: the kernel accesses only the first element, which exists.
                    unsafe { launch.run() }.unwrap();
                }
            } else if 4 * len <= arena.available() {
                live_buffers.push((step, create_filled_buffer(&arena, len, step)));
            }
            if random.u8(..10) == 0 {
                let available_bytes = arena.available();
                assert!(available_bytes == 0 || arena.sub_buffer(available_bytes + 1).is_err());
                arena
                    .sub_buffer(available_bytes)
                    .unwrap()
                    .write()
                    .unwrap()
                    .fill(0xFF);
                assert_eq!(
                    arena.available(),
                    available_bytes,
                    "seed {seed}, step {step}"
                );
            }
        }
        drop(live_buffers);
        assert_eq!(arena.available(), 2 * MIB);
    }
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn workload_needs_only_its_page_rounded_peak() {
    for seed in 0..4 {
        let workload = Workload::new(seed, 400, 60, 4 * MIB);
        let (peak_bytes, high_water_mark) = workload.compute_peak_and_high_water_mark();
        assert!(high_water_mark > peak_bytes);
        let arena = create_reserved_arena(peak_bytes);
        workload.run_and_verify(&arena);
        assert_eq!(arena.stats().resident, peak_bytes);
    }
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn repeated_workload_stops_committing_within_first_fit_high_water_mark() {
    if !is_device_zero_copy() {
        return report_skip("cached dedicated segments displace buffers from their first fit");
    }
    for seed in 0..8 {
        let workload = Workload::new(seed, 300, 10 + 10 * seed as usize, MIB);
        let arena = create_reserved_arena(workload.compute_peak_and_high_water_mark().1);
        (0..3).for_each(|_| workload.run_and_verify(&arena));
        let warm_committed_bytes = arena.stats().committed_on_demand;
        (0..3).for_each(|_| workload.run_and_verify(&arena));
        assert_eq!(
            arena.stats().committed_on_demand,
            warm_committed_bytes,
            "seed {seed}"
        );
    }
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn loop_reaches_steady_state_in_fragmented_arena() {
    let arena = create_reserved_arena(16 * MIB);
    let _live_buffers = fragment_arena(&arena, 256 * KIB);
    let run_iteration = |_| {
        [2, 3, 1]
            .into_iter()
            .for_each(|size_mib| drop(create_filled_buffer(&arena, size_mib * MIB / 4, 1)))
    };
    (0..4).for_each(run_iteration);
    let warm_stats = arena.stats();
    (0..20).for_each(run_iteration);
    let stats = arena.stats();
    assert_eq!(
        (stats.misses, stats.committed_on_demand),
        (warm_stats.misses, warm_stats.committed_on_demand)
    );
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn asynchronous_loop_reaches_steady_state_in_tight_arena() {
    let source = "kernel void slow(global uint *words) {
        for (uint i = 0; i < 100000; i++) words[0] = words[0] * words[0] + i;
    }";
    for (size_count, capacity_blocks) in [(2, 3), (3, 7), (6, 21), (6, 32)] {
        let arena = create_reserved_arena(capacity_blocks * 64 * KIB);
        let slow_kernel = arena.kernel(source, "slow").unwrap();
        let run_iteration = |_| {
            for block_count in 1..=size_count {
                let mut buffer = arena.alloc::<u32>(block_count * 16 * KIB).unwrap();
                // SAFETY: the kernel accesses only the first element, which exists.
                unsafe {
                    arena
                        .launch(&slow_kernel)
                        .arg(&mut buffer)
                        .global([1])
                        .run()
                }
                .unwrap();
            }
        };
        (0..50).for_each(run_iteration);
        let warm_miss_count = arena.stats().misses;
        (0..100).for_each(run_iteration);
        // Multi-buffering of a size can start after the warm-up, when the device first lags the host.
        let late_miss_count = arena.stats().misses - warm_miss_count;
        assert!(
            late_miss_count <= 3 * size_count as u64,
            "{late_miss_count} misses after the warm-up, with a capacity of {capacity_blocks} * 64 KiB"
        );
    }
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn fills_2_gib_with_64_mib_buffers_without_waste() {
    let arena = create_builder(2048 * MIB)
        .exceed_device_memory(true)
        .build()
        .unwrap();
    let _buffers: Vec<_> = (0..32)
        .map(|_| arena.sub_buffer(64 * MIB).unwrap())
        .collect();
    assert_eq!((arena.available(), arena.stats().waste), (0, 0));
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn lazy_arena_commits_on_use_and_trim_decommits() {
    run_in_subprocess(&[], || {
        let arena = create_builder(64 * MIB)
            .backing(Backing::Reserved)
            .lazy(true)
            .build()
            .unwrap();
        let mut live_buffer = create_filled_buffer(&arena, 3 * MIB / 4, 7);
        let start = live_buffer.address();
        let measure_resident_bytes =
            || measure_mappings_and_resident_bytes(start, start + 64 * MIB).1;
        drop(create_filled_buffer(&arena, 20 * MIB / 4, 1));
        let resident_bytes = measure_resident_bytes();
        assert!((23 * MIB..32 * MIB).contains(&resident_bytes));
        assert_eq!(arena.stats().resident, resident_bytes);
        assert_eq!(arena.trim().unwrap(), resident_bytes - 3 * MIB);
        assert_eq!(
            (arena.stats().resident, measure_resident_bytes()),
            (3 * MIB, 3 * MIB)
        );
        assert_all_equal(&mut live_buffer, 7);
        assert_all_equal(&mut create_filled_buffer(&arena, 61 * MIB / 4, 2), 2);
    });
}

#[test]
#[cfg(target_os = "linux")]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn failed_commit_returns_error_and_leaves_arena_unchanged() {
    run_in_subprocess(&[], || {
        let arena = create_reserved_arena(8 * MIB);
        let mut live_buffers = fragment_arena(&arena, MIB);
        let uncommitted_address = live_buffers[0].1.address() + 9 * MIB;
        // Linux cannot make a range accessible if it contains an unmapped page.
        // SAFETY: no buffer uses this page.
        assert_eq!(unsafe { libc::munmap(uncommitted_address as *mut _, 1) }, 0);
        let error = arena.sub_buffer(4 * MIB).unwrap_err();
        assert!(matches!(error, Error::Os { .. }), "{error}");
        assert_eq!(arena.available(), 4 * MIB);

        assert_all_equal(&mut create_filled_buffer(&arena, MIB, 9), 9);
        live_buffers
            .iter_mut()
            .for_each(|(value, buffer)| assert_all_equal(buffer, *value));
        assert_eq!(arena.stats().resident, 8 * MIB);
    });
}
