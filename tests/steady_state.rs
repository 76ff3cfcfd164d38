//! After a warm-up, a repeating workload creates no driver objects and commits no pages.

mod common;

use clarena::{Arena, Buffer};
use common::workload::Workload;
use common::*;

/// How each new buffer is accessed. Only `WrittenAndAwaited` waits for a kernel within a pass.
#[derive(Clone, Copy, Debug, PartialEq)]
enum AccessPattern {
    Untouched,
    Launched,
    Written,
    WrittenAndLaunched,
    WrittenAndAwaited,
}
use AccessPattern::*;

const ACCESS_PATTERNS: [AccessPattern; 5] = [
    Untouched,
    Launched,
    Written,
    WrittenAndLaunched,
    WrittenAndAwaited,
];

/// The number of passes before a measurement.
const WARM_UP_PASS_COUNT: usize = 3;

/// Pooled segments are rebuilt only after dedicated segments have cost as much as a rebuild, which
/// can take several measurements.
const MAX_REBUILD_ATTEMPT_COUNT: usize = 8;

#[derive(Debug, Default, PartialEq)]
struct Cost {
    segment_count: u64,
    segment_bytes: u64,
    committed_bytes: u64,
    sub_buffer_count: u64,
}

fn measure_cost(arena: &Arena, operation: impl FnOnce()) -> Cost {
    let before = arena.stats();
    operation();
    let after = arena.stats();
    Cost {
        segment_count: after.parents - before.parents,
        segment_bytes: after.wrapped - before.wrapped,
        committed_bytes: after.committed_on_demand - before.committed_on_demand,
        sub_buffer_count: after.misses - before.misses,
    }
}

/// The cost of three passes after the warm-up.
fn measure_steady_state_cost(
    arena: &Arena,
    workload: &Workload,
    access_pattern: AccessPattern,
) -> Cost {
    let source = "kernel void touch(global uchar *bytes) { bytes[0] += 1; }";
    let is_launched = matches!(
        access_pattern,
        Launched | WrittenAndLaunched | WrittenAndAwaited
    );
    let touch_kernel = is_launched.then(|| arena.kernel(source, "touch").unwrap());
    let access_buffer = |buffer: &mut Buffer| {
        if matches!(
            access_pattern,
            Written | WrittenAndLaunched | WrittenAndAwaited
        ) {
            let sampled_bytes = buffer.write().unwrap().iter_mut().step_by(get_page_size());
            sampled_bytes.for_each(|byte| *byte = 1);
        }
        if let Some(touch_kernel) = &touch_kernel {
            // SAFETY: the first element exists.
            unsafe { arena.launch(touch_kernel).arg(buffer).global([1]).run() }.unwrap();
        }
        if access_pattern == WrittenAndAwaited {
            arena.queue().finish().unwrap();
        }
    };
    let run_pass = |_| {
        workload.run_with_visitor(arena, access_buffer);
        arena.queue().finish().unwrap();
    };
    let run_passes = |count| (0..count).for_each(run_pass);
    run_passes(WARM_UP_PASS_COUNT);
    measure_cost(arena, || run_passes(3))
}

fn create_workload(seed: u64) -> Workload {
    Workload::new(seed, 400, 60, 2 * MIB)
}

/// First-fit's high-water mark on a zero-copy device, or else the bytes of all distinct buffers.
fn get_required_bytes(workload: &Workload) -> usize {
    if is_device_zero_copy() {
        workload.compute_peak_and_high_water_mark().1
    } else {
        workload.sum_per_size_peak_bytes()
    }
}

/// The capacity that the manual recommends for `workload` on this device.
fn get_workload_capacity(workload: &Workload) -> usize {
    clarena::internals::get_recommended_capacity(get_required_bytes(workload))
}

/// Runs a workload for each access pattern, in an arena from `build_arena` with the recommended
/// capacity. Measures its cost up to `max_attempt_count` times.
fn assert_reaches_steady_state(max_attempt_count: usize, build_arena: impl Fn(usize) -> Arena) {
    for (seed, access_pattern) in (0..).zip(ACCESS_PATTERNS) {
        let workload = create_workload(seed);
        let arena = build_arena(get_workload_capacity(&workload));
        let is_lazy = arena.stats().resident == 0;
        let mut cost = measure_steady_state_cost(&arena, &workload, access_pattern);
        for _ in 1..max_attempt_count {
            if cost != Cost::default() {
                cost = measure_steady_state_cost(&arena, &workload, access_pattern);
            }
        }
        if access_pattern != WrittenAndLaunched {
            assert_eq!(cost, Cost::default(), "{access_pattern:?}");
        } else if arena.is_zero_copy() && !is_lazy {
            // A host write avoids busy ranges, so the device's progress decides which sub-buffers
            // are needed. `WrittenAndAwaited` checks their count.
            assert_eq!(
                (cost.segment_count, cost.segment_bytes, cost.committed_bytes),
                (0, 0, 0)
            );
        } else {
            // When the device lags, the arena allocates extra buffers of a size, but only within
            // the capacity.
            assert_eq!(arena.stats().excess, 0);
        }
    }
}

#[test]
fn repeating_workload_creates_no_objects_and_commits_no_pages() {
    assert_reaches_steady_state(1, create_arena);
}

#[test]
fn few_host_written_sizes_create_no_segment_in_any_pass() {
    if !is_device_zero_copy() {
        return report_skip("a device that copies needs a dedicated segment for each new buffer");
    }
    for (seed, size_count) in (0..12).zip((2..=8).cycle()) {
        let workload = Workload::new(seed, 120, size_count, 8 * MIB);
        let arena = create_arena(get_workload_capacity(&workload));
        let write_first_byte = |buffer: &mut Buffer| buffer.write().unwrap()[0] = 1;
        let cost = measure_cost(&arena, || {
            (0..4).for_each(|_| workload.run_with_visitor(&arena, write_first_byte))
        });
        assert_eq!(
            (cost.segment_count, cost.committed_bytes),
            (0, 0),
            "seed {seed}"
        );
    }
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn reaches_steady_state_in_lazy_arena() {
    if !is_device_zero_copy() {
        // `tests/growth.rs` covers a loop whose dedicated segments fit in the cache.
        return report_skip(
            "the workload's dedicated segments exceed the cache limit of twice the peak",
        );
    }
    assert_reaches_steady_state(MAX_REBUILD_ATTEMPT_COUNT, |bytes| {
        create_reserved_builder(bytes).lazy(true).build().unwrap()
    });
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn reaches_steady_state_after_page_relocation() {
    assert_reaches_steady_state(MAX_REBUILD_ATTEMPT_COUNT, |bytes| {
        let arena = create_reserved_builder(bytes).build().unwrap();
        let _live_buffers = fragment_arena(&arena, MIB);
        let relocation_cost = measure_cost(&arena, || drop(arena.sub_buffer(4 * MIB).unwrap()));
        assert!(relocation_cost.committed_bytes > 0);
        arena
    });
}

#[test]
fn unique_sizes_create_no_segment_at_twice_peak_capacity() {
    let [first, second] = [0, 1].map(|seed| Workload::new(seed, 2000, 50_000, 2 * MIB));
    let arena = create_arena(
        2 * first
            .compute_peak_and_high_water_mark()
            .0
            .max(second.compute_peak_and_high_water_mark().0),
    );
    first.run_with_visitor(&arena, |_| {});
    let cost = measure_cost(&arena, || second.run_with_visitor(&arena, |_| {}));
    if !arena.is_zero_copy() {
        assert!(cost.segment_count <= cost.sub_buffer_count, "{cost:?}");
        return report_skip("a device that copies needs a dedicated segment for each new buffer");
    }
    assert_eq!(
        (cost.segment_count, cost.segment_bytes, cost.committed_bytes),
        (0, 0, 0)
    );
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn creates_no_objects_at_any_sufficient_capacity() {
    for seed in 0..3 {
        let workload = Workload::new(seed, 300, 12, MIB / 2);
        let required_bytes = get_required_bytes(&workload);
        let object_counts = [100, 103, 108, 111, 120, 135, 150, 200].map(|percent| {
            let arena = create_reserved_builder(required_bytes * percent / 100)
                .build()
                .unwrap();
            let cost = measure_steady_state_cost(&arena, &workload, Untouched);
            cost.segment_count + cost.sub_buffer_count
        });
        assert_eq!(object_counts, [0; 8], "seed {seed}");
    }
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn reaches_steady_state_between_rare_large_requests() {
    let arena = create_reserved_builder(64 * MIB).build().unwrap();
    let allocate_frame = || [(); 3].map(|()| arena.alloc::<u32>(1920 * 1080).unwrap());
    let run_frames = |count| (0..count).for_each(|_| drop(allocate_frame()));
    let first = allocate_frame();
    let mut long_lived_buffer = create_filled_buffer(&arena, 2000, 7);
    drop(first);
    for round in 0..6 {
        let recovery_cost = measure_cost(&arena, || run_frames(500));
        assert!(
            recovery_cost.sub_buffer_count <= 30,
            "round {round}: {recovery_cost:?}"
        );
        assert_eq!(
            measure_cost(&arena, || run_frames(500)),
            Cost::default(),
            "{round}"
        );
        drop(arena.sub_buffer(50 * MIB).unwrap());
    }
    assert_all_equal(&mut long_lived_buffer, 7);
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn strict_arena_reaches_steady_state_if_distinct_buffers_fit() {
    for (seed, access_pattern) in (0..).zip([Untouched, Launched, Written]) {
        let workload = create_workload(seed);
        let builder =
            create_reserved_builder(workload.sum_per_size_peak_bytes()).strict_capacity(true);
        let cost = measure_steady_state_cost(&builder.build().unwrap(), &workload, access_pattern);
        assert_eq!(cost, Cost::default(), "{access_pattern:?}");
    }
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn fragmented_strict_arena_reaches_steady_state() {
    const BLOCK_BYTES: usize = 128 * KIB;
    for (seed, access_pattern) in (0..).zip([Untouched, Launched]) {
        let workload = Workload::new(seed, 300, 12, MIB);
        let capacity = 2 * workload
            .sum_per_size_peak_bytes()
            .next_multiple_of(BLOCK_BYTES);
        let builder = create_reserved_builder(capacity).strict_capacity(true);
        let arena = builder.build().unwrap();
        let _live_buffers = fragment_arena(&arena, BLOCK_BYTES);
        let cost = measure_steady_state_cost(&arena, &workload, access_pattern);
        assert_eq!(cost, Cost::default(), "{access_pattern:?}");
        assert!(arena.stats().resident <= capacity);
    }
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn lazy_arena_rebuilds_pooled_segments_while_live_bytes_grow() {
    let arena = create_reserved_builder(64 * MIB)
        .lazy(true)
        .build()
        .unwrap();
    let (mut random, mut live_buffers) = (fastrand::Rng::with_seed(1), Vec::new());
    let mut allocate_temporary = || arena.sub_buffer(random.usize(MIB / 4..MIB)).unwrap();
    let cost = measure_cost(&arena, || {
        for round in 0..2000 {
            live_buffers
                .extend((round % 16 == 0).then(|| arena.sub_buffer(get_page_size()).unwrap()));
            drop((allocate_temporary(), allocate_temporary()));
        }
    });
    if !arena.is_zero_copy() {
        assert!(cost.segment_count <= cost.sub_buffer_count, "{cost:?}");
        return report_skip("a device that copies needs a dedicated segment for each new buffer");
    }
    assert!(cost.segment_count <= 400, "{cost:?}");
}
