//! Time-sliced launches, and the error report after a device failure.

mod common;

use std::time::{Duration, Instant};

use clarena::{Arena, Error, Kernel, LaunchFault};
use common::*;
use opencl3::error_codes::{CL_INVALID_VALUE, CL_OUT_OF_RESOURCES, ClError};

const WORK_ITEM_HASH_SOURCE: &str = "
    #define QUERY(name, d) get_ ## name(d)
    #define FOLD(d) (fold(fold(get_global_id(d), get_global_offset(d)), \\
                          fold(get_num_groups(d), QUERY(group_id, d))))
    uint fold(uint hash, uint n) { return hash * hash * 31 + n; }
    kernel void hash_work_item_ids(global uint *out) {
        uint hash = fold(fold(FOLD(0), FOLD(1)), FOLD(2));
        size_t row = get_global_id(2) * get_global_size(1) + get_global_id(1);
        out[row * get_global_size(0) + get_global_id(0)] += hash;
    }";

/// Returns the output, and the number of completed work-items after each time slice.
fn run_kernel<const N: usize>(
    arena: &Arena,
    kernel: &Kernel,
    global: [usize; N],
    slice_duration: Option<Duration>,
) -> (Vec<u32>, Vec<usize>) {
    let (len, mut progress_values) = (global.iter().product(), Vec::new());
    let mut output = create_filled_buffer(arena, len, 0);
    let mut launch = arena
        .launch(kernel)
        .arg(&mut output)
        .global(global)
        .local([2; N]);
    if let Some(slice_duration) = slice_duration {
        launch = launch
            .time_sliced(slice_duration)
            .on_progress(|completed_count, total_count| {
                assert_eq!(total_count, len);
                progress_values.push(completed_count);
            });
    }
    // SAFETY: one work-item for each element.
    unsafe { launch.run() }.unwrap();
    (output.read().unwrap().to_vec(), progress_values)
}

#[test]
fn time_slices_preserve_work_item_functions() {
    fn assert_slicing_preserves_output<const N: usize>(
        arena: &Arena,
        kernel: &Kernel,
        global: [usize; N],
    ) {
        let (expected_output, _) = run_kernel(arena, kernel, global, None);
        for slice_duration in [Duration::ZERO, Duration::from_secs(1000)] {
            let (sliced_output, progress_values) =
                run_kernel(arena, kernel, global, Some(slice_duration));
            assert_eq!(sliced_output, expected_output, "{global:?}");
            assert!(
                progress_values.len() > 2
                    && progress_values.is_sorted()
                    && progress_values.ends_with(&[expected_output.len()])
            );
        }
    }
    let arena = create_arena(MIB);
    let kernel = arena
        .kernel(WORK_ITEM_HASH_SOURCE, "hash_work_item_ids")
        .unwrap();
    assert_slicing_preserves_output(&arena, &kernel, [100]);
    assert_slicing_preserves_output(&arena, &kernel, [14, 10]);
    assert_slicing_preserves_output(&arena, &kernel, [6, 4, 14]);

    let digraph_source = "#define QUERY(name) get_ %:%: name(0)
        kernel void hash_work_item_ids(global uint *out) {
            out[get_global_id(0)] = QUERY(group_id);
        }";
    for source in [digraph_source, &format!("\u{feff}{WORK_ITEM_HASH_SOURCE}")] {
        assert_slicing_preserves_output(
            &arena,
            &arena.kernel(source, "hash_work_item_ids").unwrap(),
            [100],
        );
    }
}

#[test]
fn time_slices_plain_kernel_and_rejects_kernel_without_source() {
    let arena = create_arena(MIB);
    let mut buffer = create_filled_buffer(&arena, 100_002, 1);
    let mut run_sliced = |kernel: &Kernel| {
        let launch = arena
            .launch(kernel)
            .arg(&mut buffer)
            .arg(2u32)
            .global([100_002]);
        // SAFETY: one work-item for each element.
        unsafe { launch.time_sliced(Duration::from_millis(50)).run() }
    };
    let add_kernel = build_kernel(&arena, "add");
    run_sliced(&add_kernel).unwrap();

    // SAFETY: the new value owns the new reference.
    unsafe { opencl3::kernel::retain_kernel(add_kernel.get()) }.unwrap();
    let external_kernel = Kernel::from(opencl3::kernel::Kernel::new(add_kernel.get()));
    assert!(matches!(
        run_sliced(&external_kernel),
        Err(Error::Launch {
            fault: LaunchFault::NoSource,
            ..
        })
    ));
    assert_all_equal(&mut buffer, 3);
}

#[test]
fn out_of_resources_error_names_in_flight_kernel_and_fixes() {
    let arena = create_arena(MIB);
    let (add_kernel, mut buffer) = (
        build_kernel(&arena, "add"),
        create_filled_buffer(&arena, 100, 0),
    );
    let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
    let before_launch = Instant::now();
    launch_kernel(&arena, &add_kernel, &mut buffer, 1);
    let after_launch = Instant::now();
    wait_for_unrelated_launches(&arena, &add_kernel, 100);
    let min_age = after_launch.elapsed();
    let error = arena.explain(ClError(CL_OUT_OF_RESOURCES));
    let expected_age = min_age..=before_launch.elapsed();
    drop(blocking_event);

    let Error::DeviceFailed(failure) = &error else {
        panic!("{error}");
    };
    assert_eq!(
        failure.memory_was_short,
        arena.is_zero_copy().then_some(false)
    );
    assert!(
        matches!(&failure.in_flight[..], [(name, age)] if name == "add" && expected_age.contains(age))
    );
    for expected_text in ["CL_OUT_OF_RESOURCES", "time_sliced", "CLARENA_GUARDS"] {
        assert!(error.to_string().contains(expected_text), "{error}");
    }
    assert!(matches!(
        arena.explain(ClError(CL_INVALID_VALUE)),
        Error::Driver { .. }
    ));
}
