//! Bookkeeping is bounded by what is live or in flight, and an operation's cost does not grow.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use clarena::{Arena, Buffer, Kernel};
use common::*;

/// The live heap bytes of all threads, since a background thread may free what the test's thread allocated.
static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

struct CountingAllocator;

// SAFETY: every call is forwarded to the system's allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller passes a layout of non-zero size.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller got `pointer` from `alloc` with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const SOURCE: &str = "
    kernel void set_first(global uint *words, uint value) { words[0] = value; }
    kernel void add_first(global const uint *input, global uint *sum) { sum[0] += input[0]; }";

/// Runs `step` for a warm-up and then for the measurement. Returns the number of calls.
///
/// Call it in a subprocess, since it counts the heap of all threads.
#[track_caller]
fn assert_heap_is_bounded(mut step: impl FnMut(usize)) -> usize {
    /// Enough to fill the caches and the rings of events.
    const WARM_UP_COUNT: usize = 2500;
    const STEP_COUNT: usize = 10_000;
    /// Allows for containers that are pruned in batches.
    const MAX_GROWTH_BYTES: usize = 256 * KIB;
    (0..WARM_UP_COUNT).for_each(&mut step);
    let start_bytes = HEAP_BYTES.load(Relaxed);
    (WARM_UP_COUNT..WARM_UP_COUNT + STEP_COUNT).for_each(step);
    let growth_bytes = HEAP_BYTES.load(Relaxed).saturating_sub(start_bytes);
    assert!(
        growth_bytes <= MAX_GROWTH_BYTES,
        "the heap grew by {growth_bytes} bytes in {STEP_COUNT} steps"
    );
    WARM_UP_COUNT + STEP_COUNT
}

fn launch_set_first(arena: &Arena, set_first: &Kernel, buffer: &mut Buffer<u32>, value: u32) {
    let launch = arena.launch(set_first).arg(buffer).arg(value);
    // SAFETY: the kernel accesses only the first element, which exists.
    unsafe { launch.global([1]).run() }.unwrap();
}

/// A kernel writes each record as a slice, and the host reads it.
fn assert_heap_is_bounded_for_ring(ring_len: usize, reads_through_slice: bool) {
    run_in_subprocess(&[], || {
        let arena = create_arena(4 * ring_len);
        let set_first = arena.kernel(SOURCE, "set_first").unwrap();
        let (mut ring, mut random) = (
            create_filled_buffer(&arena, ring_len, 0),
            fastrand::Rng::with_seed(1),
        );
        let mut start = 0;
        assert_heap_is_bounded(|index| {
            let len = random.usize(1..1000);
            if start + len > ring_len {
                start = 0;
            }
            let mut record = ring.slice_mut(start..start + len).unwrap();
            let launch = arena.launch(&set_first).arg(&mut record).arg(index as u32);
            // SAFETY: the kernel accesses only the first element, which exists.
            unsafe { launch.global([1]).run() }.unwrap();
            let first_element = if reads_through_slice {
                record.read().unwrap()[0]
            } else {
                ring.read_range(start..start + len).unwrap()[0]
            };
            assert_eq!(first_element, index as u32);
            start = (start + len).next_multiple_of(arena.alignment() / 4);
        });
    });
}

#[test]
fn bounds_the_heap_for_a_ring_of_variable_length_records() {
    assert_heap_is_bounded_for_ring(MIB, true);
}

#[test]
fn bounds_the_heap_for_records_that_the_host_reads_by_range() {
    assert_heap_is_bounded_for_ring(4 * MIB, false);
}

/// `launch` adds its input to its sum. A blocked launch on another queue reads the same input.
fn assert_heap_is_bounded_while_launch_is_blocked(
    launch: impl Fn(&Arena, &Kernel, &Buffer<u32>, &mut Buffer<u32>, usize),
) {
    run_in_subprocess(&[], || {
        let arena = create_arena(16 * MIB);
        let add_first = arena.kernel(SOURCE, "add_first").unwrap();
        let [input, mut blocked_sum, mut sum] =
            [1, 0, 0].map(|value| create_filled_buffer(&arena, 1, value));
        let second_queue = create_queue(&arena, 0);
        let blocking_event = BlockingEvent::block_queue(&arena, &second_queue);
        let blocked_launch = arena.launch(&add_first).on(&second_queue).global([1]);
        // SAFETY: each argument has an element.
        unsafe { blocked_launch.arg(&input).arg(&mut blocked_sum).run() }.unwrap();

        let step_count = assert_heap_is_bounded(|index| {
            launch(&arena, &add_first, &input, &mut sum, index);
            // Bounds the launches in flight, with a wait that the arena does not see.
            if index % 100 == 99 {
                arena.queue().finish().unwrap();
            }
        });
        assert_all_equal(&mut sum, step_count as u32);
        drop(blocking_event);
        assert_all_equal(&mut blocked_sum, 1);
    });
}

#[test]
fn bounds_heap_for_launches_while_queue_is_blocked() {
    assert_heap_is_bounded_while_launch_is_blocked(|arena, add_first, input, sum, _| {
        // SAFETY: each argument has an element.
        unsafe {
            arena
                .launch(add_first)
                .arg(input)
                .arg(sum)
                .global([1])
                .run()
        }
        .unwrap();
    });
}

#[test]
fn bounds_heap_for_temporaries_while_queue_is_blocked() {
    assert_heap_is_bounded_while_launch_is_blocked(|arena, add_first, input, sum, index| {
        let mut temporary = arena.alloc::<u32>(1024 * (1 + index % 7)).unwrap();
        for output in [&mut temporary, sum] {
            let launch = arena.launch(add_first).arg(input).arg(output);
            // SAFETY: each argument has an element.
            unsafe { launch.global([1]).run() }.unwrap();
        }
    });
}

#[test]
fn creates_no_segment_for_requests_of_new_lengths() {
    const WARM_UP_COUNT: u32 = 100;
    let arena = create_arena(64 * MIB);
    if !arena.is_zero_copy() {
        return report_skip("on a device that copies, each buffer has a dedicated segment");
    }
    let set_first = arena.kernel(SOURCE, "set_first").unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let mut live_buffers: [_; 3] = std::array::from_fn(|_| create_filled_buffer(&arena, 1, 0));
    let mut segment_count = 0;
    for index in 0..2000 {
        if index == WARM_UP_COUNT {
            segment_count = arena.stats().parents;
        }
        let mut buffer = arena.alloc(random.usize(1..180_000)).unwrap();
        if index % 2 == 0 {
            buffer.write().unwrap()[0] = 0;
        }
        launch_set_first(&arena, &set_first, &mut buffer, index);
        assert_eq!(buffer.read().unwrap()[0], index);
        live_buffers[random.usize(..3)] = buffer;
    }
    assert_eq!(arena.stats().parents, segment_count);
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn keeps_the_cost_of_a_frame_with_unused_scratch_constant() {
    use common::instructions::count_instructions;

    run_in_subprocess(&[], || {
        for (scratch_bytes, output_bytes) in [(MIB, 64 * KIB), (12 * KIB, 256), (64 * KIB, MIB)] {
            let arena = create_arena(16 * MIB);
            let set_first = arena.kernel(SOURCE, "set_first").unwrap();
            let enqueue_frame = || {
                drop(arena.sub_buffer(scratch_bytes).unwrap());
                let mut output = arena.alloc(output_bytes / 4).unwrap();
                launch_set_first(&arena, &set_first, &mut output, 1);
            };
            let [early_count, late_count] = [10, 90].map(|frame_count| {
                for _ in 0..frame_count {
                    enqueue_frame();
                    arena.queue().finish().unwrap();
                }
                // The minimum omits amortised work, and the driver's waits for its own locks.
                let count_frame = |_| {
                    let instruction_count = count_instructions(enqueue_frame);
                    arena.queue().finish().unwrap();
                    instruction_count
                };
                (0..3).map(count_frame).min().unwrap()
            });
            assert!(
                late_count < 2 * early_count,
                "{early_count} instructions, then {late_count}, with {scratch_bytes} bytes of scratch"
            );
        }
    });
}

/// Fails if `step` takes twice the instructions after ten times as many calls.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn assert_cost_is_constant(mut step: impl FnMut(usize)) {
    let mut indices = 0..;
    let [early_count, late_count] = [150, 1500].map(|step_count| {
        indices.by_ref().take(step_count).for_each(&mut step);
        // The minimum omits amortised work.
        let count_step = |index| common::instructions::count_instructions(|| step(index));
        indices.by_ref().take(3).map(count_step).min().unwrap()
    });
    assert!(
        late_count < 2 * early_count,
        "{early_count} instructions, then {late_count}"
    );
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn request_cost_is_independent_of_deferred_frees() {
    run_in_subprocess(&[], || {
        let arena = create_builder(64 * MIB).lazy(true).build().unwrap();
        let (set, second_queue) = (build_kernel(&arena, "set"), create_queue(&arena, 0));
        let _blocking_event = BlockingEvent::block_queue(&arena, &second_queue);
        assert_cost_is_constant(|_| {
            launch_kernel_on(
                &arena,
                &second_queue,
                &set,
                &mut arena.alloc(1024).unwrap(),
                1,
            )
        });
    });
}

#[test]
fn bounds_the_heap_for_writes_to_slices_of_a_slice() {
    run_in_subprocess(&[], || {
        let arena = create_arena(16 * MIB);
        if !arena.is_zero_copy() {
            return report_skip("on a device that copies, written slices keep their handles");
        }
        let len = arena.alignment() / 4;
        let mut buffer = create_filled_buffer(&arena, 4 * MIB, 0);
        let mut full_slice = buffer.slice_mut(..).unwrap();
        assert_heap_is_bounded(|index| {
            let start = index * len % (4 * MIB);
            full_slice
                .slice_mut(start..start + len)
                .unwrap()
                .write()
                .unwrap()[0] = 1;
        });
    });
}

#[test]
fn bounds_the_heap_for_the_slices_of_dropped_buffers() {
    const SLICE_COUNT: usize = 250;
    run_in_subprocess(&[], || {
        let arena = create_arena(16 * MIB);
        if !arena.is_zero_copy() {
            return report_skip("on a device that copies, a cached buffer keeps its slices");
        }
        let (set_first, len) = (
            arena.kernel(SOURCE, "set_first").unwrap(),
            arena.alignment() / 4,
        );
        let mut buffer = arena.alloc::<u32>(0).unwrap();
        assert_heap_is_bounded(|index| {
            let start = index % SLICE_COUNT * len;
            if start == 0 {
                arena.queue().finish().unwrap();
                buffer = arena.alloc(SLICE_COUNT * len + index).unwrap();
            }
            let slice = buffer.slice_mut(start..start + len).unwrap();
            // SAFETY: the kernel accesses only the first element, which exists.
            unsafe {
                arena
                    .launch(&set_first)
                    .arg(slice)
                    .arg(1u32)
                    .global([1])
                    .run()
            }
            .unwrap();
        });
    });
}
