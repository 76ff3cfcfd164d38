//! The arena under the emulations in `src/emulations`, which pin, register, copy or relocate
//! memory.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

#[path = "../../common/mod.rs"]
mod common;

use std::sync::Mutex;

use clarena::internals::query_host_used_bytes;
use clarena::opencl3::command_queue::CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE;
use clarena::opencl3::memory::{
    CL_MAP_READ, CL_MAP_WRITE, CL_MAP_WRITE_INVALIDATE_REGION, CL_R, CL_UNSIGNED_INT32, ClMem,
};
use clarena::{Arena, Backing, Error, Sharing};
use common::*;
use fault_layer::with_fault_plan;

fn run_under_emulation(driver: &str, test: impl FnOnce()) {
    // `pal` probes each segment on a queue whose batches nothing recycles, and `nvidia` disables
    // zink's workarounds.
    if matches!(driver, "pal" | "nvidia")
        && std::env::var_os("VULKAN_IMPORT_CHECK_DRIVER").is_some()
    {
        return report_skip("this emulation is incompatible with zink's workarounds");
    }
    // The subprocess must not call the driver before it has installed the layer.
    if std::env::var_os("FAULT_LAYER_EMULATE").is_none()
        && clarena::default_device().unwrap().is_discrete
    {
        return report_skip("the emulations need a driver that runs on the CPU");
    }
    // Serialise the tests, since `query_host_used_bytes` includes the memory of every process.
    static TEST_LOCK: Mutex<()> = Mutex::new(());
    let _guard = TEST_LOCK.lock();
    run_in_subprocess(&[("FAULT_LAYER_EMULATE", driver)], || {
        // SAFETY: this process runs one test.
        unsafe { fault_layer::install_layer() };
        test();
    });
}

/// Trims a fragmented arena whose live buffers have segments. Returns the bytes that `trim`
/// reports, and the decrease in the system's used memory.
fn measure_trim(is_strict: bool) -> (usize, usize) {
    let arena = create_reserved_builder(256 * MIB).strict_capacity(is_strict);
    let arena = arena.build().unwrap();
    let (add_kernel, mut live_buffers) =
        (build_kernel(&arena, "add"), fragment_arena(&arena, MIB / 2));
    live_buffers
        .iter_mut()
        .for_each(|(_, buffer)| launch_kernel(&arena, &add_kernel, buffer, 1));
    live_buffers
        .iter_mut()
        .for_each(|(value, buffer)| assert_all_equal(buffer, *value + 1));
    let initial_used_bytes = query_host_used_bytes().unwrap();
    let trimmed_bytes = arena.trim().unwrap();
    arena.queue().finish().unwrap();
    let freed_bytes = initial_used_bytes.saturating_sub(query_host_used_bytes().unwrap());
    live_buffers
        .iter_mut()
        .for_each(|(value, buffer)| assert_all_equal(buffer, *value + 1));
    (trimmed_bytes, freed_bytes)
}

#[test]
fn trim_frees_system_memory_of_pinned_pages() {
    // A child process receives only the test's name, so each one checks both capacity modes.
    for driver in ["i915", "rocm"] {
        run_under_emulation(driver, || {
            for is_strict in [false, true] {
                // Retry, since other processes may allocate memory during a measurement.
                let attempts = (0..10).map(|_| measure_trim(is_strict));
                let mut attempts =
                    attempts.inspect(|sizes| println!("trimmed and freed: {sizes:?}"));
                assert!(
                    attempts.any(|(trimmed_bytes, freed_bytes)| trimmed_bytes == 128 * MIB
                        && freed_bytes > 112 * MIB)
                );
            }
        });
    }
}

#[test]
fn pipelines_out_of_order_stream_when_maps_block() {
    run_under_emulation("i915", || {
        let base_arena = create_arena(MIB);
        let out_of_order_queue = create_queue(&base_arena, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE);
        let (input, mut output) = (vec![3u32; MIB], vec![0u32; MIB]);
        let arena = create_builder(MIB)
            .queue(out_of_order_queue.into())
            .build()
            .unwrap();
        let copy_kernel = build_kernel(&arena, "copy");
        // The first chunk's kernel is blocked until the stream reaches the second chunk.
        let mut blocking_event = Some(BlockingEvent::block_queue(&arena, arena.queue()));
        let stream_thread = std::thread::spawn(move || {
            let result = arena
                .stream(MIB, 1)
                .run_slices(&input, &mut output, |chunk| {
                    blocking_event.take_if(|_| chunk.rows.start > 0);
                    launch_copy(&arena, &copy_kernel, chunk.input, chunk.output);
                    Ok(())
                });
            result.map(|()| output == input)
        });
        wait_until(|| stream_thread.is_finished());
        assert!(stream_thread.join().unwrap().unwrap());
    });
}

#[test]
fn accepts_relocated_map_only_on_driver_backing() {
    run_under_emulation("amd-windows", || {
        let mut buffer = create_reserved_builder(MIB)
            .build()
            .unwrap()
            .sub_buffer(9)
            .unwrap();
        let error = buffer.write().unwrap_err();
        assert!(matches!(error, Error::MappedElsewhere { .. }), "{error}");
        assert!(buffer.read().is_err());

        let arena = create_builder(MIB)
            .backing(Backing::Driver)
            .build()
            .unwrap();
        let mut buffer = create_filled_buffer(&arena, 1000, 1);
        launch_kernel(&arena, &build_kernel(&arena, "add"), &mut buffer, 1);
        assert_all_equal(&mut buffer, 2);
    });
}

#[test]
fn selects_driver_backing_with_one_segment_on_mali() {
    run_under_emulation("mali", || {
        if clarena::default_device()
            .unwrap()
            .driver
            .starts_with("rusticl")
        {
            assert_eq!(create_arena(MIB).backing(), Backing::Reserved);
            return report_skip("a Mali under rusticl keeps the reserved backing");
        }
        let arena = Arena::builder(4 * MIB).require_zero_copy(true);
        let arena = arena.build().unwrap();
        assert_eq!(arena.backing(), Backing::Driver);
        assert_eq!(arena.device().sharing().unwrap(), Sharing::SharedByDesign);
        assert!(
            Sharing::SharedByDesign
                .to_string()
                .ends_with("not verified")
        );
        let (add_kernel, mut buffer) = (
            build_kernel(&arena, "add"),
            create_filled_buffer(&arena, 1000, 1),
        );
        let old_address = buffer.read().unwrap().as_ptr();
        launch_kernel(&arena, &add_kernel, &mut buffer, 1);
        assert_all_equal(&mut buffer, 2);
        assert_ne!(buffer.read().unwrap().as_ptr(), old_address);
        assert_eq!(arena.stats().parents, 1);
        assert!(!create_reserved_builder(MIB).build().unwrap().is_zero_copy());
    });
}

#[test]
fn map_flags_match_host_access() {
    run_under_emulation("mali", || {
        let arena = create_reserved_builder(MIB).build().unwrap();
        let (add_kernel, mut buffer) = (
            build_kernel(&arena, "add"),
            create_filled_buffer(&arena, 1000, 1),
        );
        let take_map_flags = || with_fault_plan(|plan| std::mem::take(&mut plan.map_flags));
        assert_eq!(take_map_flags(), [CL_MAP_WRITE_INVALIDATE_REGION]);
        launch_kernel(&arena, &add_kernel, &mut buffer, 1);
        assert_all_equal(&mut buffer, 2);
        assert_eq!(take_map_flags(), [CL_MAP_READ]);

        // After the host has read and then written, the next map is for both.
        buffer.write().unwrap()[0] = 2;
        take_map_flags();
        launch_kernel(&arena, &add_kernel, &mut buffer, 1);
        assert_all_equal(&mut buffer, 3);
        buffer.write().unwrap()[0] = 3;
        assert_eq!(take_map_flags(), [CL_MAP_READ | CL_MAP_WRITE]);
    });
}

#[test]
fn flushes_each_command_once_on_nvidia() {
    run_under_emulation("nvidia", || {
        let arena = create_arena(MIB);
        let (set_kernel, mut buffer) = (build_kernel(&arena, "set"), arena.alloc(16).unwrap());
        let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
        launch_kernel(&arena, &set_kernel, &mut buffer, 1);
        with_fault_plan(|plan| plan.arm(None));
        assert!((0..100).all(|_| !buffer.is_ready().unwrap()));
        assert_eq!(with_fault_plan(|plan| plan.call_counts["clFlush"]), 1);
        drop(blocking_event);
        assert_all_equal(&mut buffer, 1);
    });
}

#[test]
fn classifies_rocm_card_as_discrete() {
    run_under_emulation("rocm-card", || {
        let device = clarena::default_device().unwrap();
        assert!(device.is_discrete);
        let driver_backing_sharing = device.sharing_on(Backing::Driver).unwrap();
        assert_eq!(driver_backing_sharing, Sharing::InferredCopied);
    });
}

#[test]
fn classifies_old_rocm_apu_as_integrated_and_ignores_its_memory_size() {
    run_under_emulation("rocm-apu", || {
        let device = clarena::default_device().unwrap();
        assert!(!device.is_discrete && device.memory == 64 * MIB);
        assert!(device.recommended_capacity() > device.memory);
        for arena in [create_arena(128 * MIB), Arena::growing().unwrap()] {
            assert_all_equal(&mut create_filled_buffer(&arena, 25 * MIB, 1), 1);
        }
    });
}

#[test]
fn fills_with_wide_pattern_on_amd() {
    run_under_emulation("rocm-apu", || {
        let mut buffer = create_arena(MIB).sub_buffer(MIB - 3).unwrap();
        with_fault_plan(|plan| plan.fill_repetition_count = 0);
        buffer.fill(7).unwrap();
        assert_eq!(
            with_fault_plan(|plan| plan.fill_repetition_count),
            MIB / 128 - 1 + 125
        );
        assert!(buffer.read().unwrap().iter().all(|&byte| byte == 7));
    });
}

#[test]
fn reports_silently_copied_segment_and_preserves_contents() {
    run_under_emulation("pal", || {
        for builder in [create_reserved_builder(16 * MIB), Arena::growing_builder()] {
            let arena = builder.build().unwrap();
            let add_kernel = build_kernel(&arena, "add");
            let (mut small, mut large) = (
                create_filled_buffer(&arena, KIB, 1),
                create_filled_buffer(&arena, MIB, 1),
            );
            assert_eq!(
                [
                    small.is_zero_copy(),
                    large.is_zero_copy(),
                    arena.is_zero_copy()
                ],
                [true, false, false]
            );
            launch_kernel(&arena, &add_kernel, &mut small, 1);
            for half in [0..MIB / 2, MIB / 2..MIB] {
                let launch = arena
                    .launch(&add_kernel)
                    .arg(large.slice_mut(half).unwrap());
                // SAFETY: one work-item for each element of the slice.
                unsafe { launch.arg(1u32).global([MIB / 2]).run() }.unwrap();
            }
            arena.queue().finish().unwrap();
            arena.trim().unwrap();
            assert_all_equal(&mut small, 2);
            assert_all_equal(&mut large, 2);
            drop(large);
            wait_until(|| arena.trim().is_ok() && arena.is_zero_copy());

            let mut import = import_filled_buffer(&arena, MIB, 1);
            assert!(!import.is_zero_copy() && import_filled_buffer(&arena, KIB, 1).is_zero_copy());
            launch_kernel(&arena, &add_kernel, &mut import, 1);
            assert_all_equal(&mut import, 2);
        }
        let zero_copy_arena = create_builder(16 * MIB)
            .require_zero_copy(true)
            .build()
            .unwrap();
        let import = |bytes, offset| {
            let pages = memmap2::MmapMut::map_anon(bytes).unwrap();
            zero_copy_arena.import_range::<u8>(pages, offset..)
        };
        // Under the emulation, rusticl itself copies a buffer that is not page-aligned.
        let is_rusticl = zero_copy_arena.device().driver.starts_with("rusticl");
        let offset = if is_rusticl {
            get_page_size()
        } else {
            zero_copy_arena.alignment()
        };
        assert!(import(64 * KIB, offset).unwrap().is_zero_copy());
        assert!(matches!(import(4 * MIB, 0), Err(Error::Import { .. })));
        assert!(matches!(
            zero_copy_arena.sub_buffer(MIB),
            Err(Error::NotZeroCopy { .. })
        ));
        assert!(zero_copy_arena.sub_buffer(KIB).unwrap().is_zero_copy());
    });
}

#[test]
fn keeps_pinned_segment_pooled() {
    run_under_emulation("pal", || {
        let arena = create_arena(512 * KIB);
        let buffers: Vec<_> = (0..8)
            .map(|value| create_filled_buffer(&arena, KIB, value))
            .collect();
        assert!(arena.is_zero_copy() && buffers.iter().all(|buffer| buffer.is_zero_copy()));
        assert_eq!(arena.stats().parents, 1);
    });
}

#[test]
fn maps_image_in_place_when_driver_stages_image_maps() {
    run_under_emulation("pal", || {
        let arena = create_arena(512 * KIB);
        let mut image = arena
            .image::<u32>([64, 64], CL_R, CL_UNSIGNED_INT32)
            .unwrap();
        if !image.is_zero_copy() {
            return report_skip("the driver has no images over buffers");
        }
        image
            .write()
            .unwrap()
            .pixels_mut()
            .for_each(|pixel| *pixel = 5);
        let source = "kernel void read_row(read_only image2d_t image, global uint *row) {
            row[get_global_id(0)] = read_imageui(image, (int2)(get_global_id(0), 63)).x;
        }";
        let (read_kernel, mut row) = (
            arena.kernel(source, "read_row").unwrap(),
            create_filled_buffer(&arena, 64, 0),
        );
        // SAFETY: one work-item for each pixel of a row.
        unsafe {
            arena
                .launch(&read_kernel)
                .arg(&image)
                .arg(&mut row)
                .global([64])
                .run()
        }
        .unwrap();
        assert_all_equal(&mut row, 5);
        assert!(image.write().unwrap().pixels().all(|pixel| pixel == 5));
    });
}

#[test]
fn applies_pocl_cuda_workarounds() {
    run_under_emulation("pocl-cuda", || {
        if !clarena::default_device()
            .unwrap()
            .driver
            .starts_with("Portable")
        {
            return report_skip("only PoCL has a CUDA device");
        }
        let arena = create_arena(16 * MIB);
        assert_eq!(arena.backing(), Backing::Driver);
        let mut pairs = arena.alloc::<[u32; 2]>(MIB).unwrap();
        for pair in [[3, 3], [1, 2]] {
            pairs.fill(pair).unwrap();
            wait_until(|| pairs.is_ready().unwrap());
            assert!(pairs.read().unwrap().iter().all(|&element| element == pair));
        }

        let mut byte = arena.sub_buffer(1).unwrap();
        assert_eq!(byte.lend(arena.queue()).unwrap().size().unwrap(), 1);

        let is_driver_bug = |result| matches!(result, Err(Error::DriverBug { .. }));
        assert!(is_driver_bug(
            create_reserved_builder(MIB).build().map(drop)
        ));
        assert!(is_driver_bug(
            arena.import_range::<u8>(vec![0; MIB], ..).map(drop)
        ));
        let (set_kernel, mut buffer) = (
            build_kernel(&arena, "set"),
            create_filled_buffer(&arena, 2 * KIB, 0),
        );
        let launch = arena
            .launch(&set_kernel)
            .arg(buffer.slice_mut(KIB..).unwrap());
        // SAFETY: one work-item for each element of the slice.
        let result = unsafe { launch.arg(1u32).global([KIB]).run() };
        let is_before_pocl_7 = arena.device().driver.as_str() < "Portable Computing Language 7";
        assert_eq!(is_driver_bug(result), is_before_pocl_7);
    });
}
