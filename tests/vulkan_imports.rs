//! On zink, Vulkan imports only host pages that it can pin, and they stay mapped until it frees
//! them.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod common;

use std::io::Write;

use clarena::{Arena, Backing, Error};
use common::*;
use memmap2::MmapMut;

/// Runs `test` in a subprocess, and asserts that `programs/vulkan_import_check.c` saw its imports.
fn run_with_import_check(test: impl FnOnce()) {
    run_with_import_check_and_env(&[], test);
}

fn run_with_import_check_and_env(variables: &[(&str, &str)], test: impl FnOnce()) {
    if std::env::var_os("VULKAN_IMPORT_CHECK_DRIVER").is_none() {
        return report_skip("the test needs zink under the import check");
    }
    let environment = [variables, &[("VULKAN_IMPORT_CHECK_LOG", "1")]].concat();
    let Some(output) = get_subprocess_output(&environment, test) else {
        return;
    };
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && stderr.contains("imported "),
        "{stderr}"
    );
}

/// Runs a kernel, so that the import check examines every import in `vkQueueSubmit`.
fn submit_batches(arena: &Arena) {
    let mut buffer = create_filled_buffer(arena, KIB, 0);
    launch_kernel(arena, &build_kernel(arena, "set"), &mut buffer, 1);
    assert_all_equal(&mut buffer, 1);
}

#[test]
fn unmaps_import_only_after_vulkan_frees_it() {
    run_with_import_check(|| {
        let arena = create_arena(MIB);
        let (copy_kernel, set_kernel, mut output) = (
            build_kernel(&arena, "copy"),
            build_kernel(&arena, "set"),
            create_filled_buffer(&arena, KIB, 0),
        );
        let other_queue = create_queue(&arena, 0);
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[1; 4 * KIB]).unwrap();
        for queue in [arena.queue(), &other_queue] {
            // SAFETY: the file is private to this test, which does not modify it again.
            let weights = unsafe { arena.import_file::<u32>(&file, ..) }.unwrap();
            let launch = arena
                .launch(&copy_kernel)
                .on(queue)
                .arg(&weights)
                .arg(&mut output);
            // SAFETY: one work-item for each element.
            unsafe { launch.global([KIB]).run() }.unwrap();
            let mut frame = arena
                .import_range(MmapMut::map_anon(MIB).unwrap(), ..)
                .unwrap();
            launch_kernel_on(&arena, queue, &set_kernel, &mut frame, 1);
            drop((weights, frame));
            assert_all_equal(&mut output, 0x0101_0101);
            wait_until(|| arena.stats().imported == 0);
            for _ in 0..16 {
                launch_kernel(&arena, &set_kernel, &mut output, 0);
                assert_all_equal(&mut output, 0);
            }
        }
    });
}

#[test]
fn unmaps_import_that_drops_while_its_kernel_runs() {
    // Far slower than the flushes that follow it. lavapipe ends a loop after 65,535 iterations.
    const SOURCE: &str = "kernel void hash(global uint *data) {
        uint value = data[get_global_id(0)];
        for (uint index = 0; index < 20000; index++) value = value * value + index;
        data[get_global_id(0)] = value;
    }";
    run_with_import_check(|| {
        let arena = create_arena(MIB);
        let hash_kernel = arena.kernel(SOURCE, "hash").unwrap();
        let pages = MmapMut::map_anon(256 * KIB).unwrap();
        let mut frame = arena.import_range::<u32>(pages, ..).unwrap();
        let launch = arena.launch(&hash_kernel).arg(&mut frame);
        // SAFETY: one work-item for each element.
        unsafe { launch.global([64 * KIB]).run() }.unwrap();
        drop(frame);
        wait_until(|| arena.stats().imported == 0);
        submit_batches(&arena);
    });
}

#[test]
fn keeps_pages_mapped_after_a_queue_has_failed() {
    run_with_import_check(|| {
        let [arena, other_arena] = [create_arena(MIB), create_arena(MIB)];
        let (set_kernel, mut buffer) = (
            build_kernel(&arena, "set"),
            create_filled_buffer(&arena, KIB, 0),
        );
        let pages = MmapMut::map_anon(4 * KIB).unwrap();
        let mut frame = arena.import_range::<u32>(pages, ..).unwrap();
        launch_copy(&arena, &build_kernel(&arena, "copy"), &buffer, &mut frame);
        assert_all_equal(&mut frame, 0);

        let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
        launch_kernel(&arena, &set_kernel, &mut buffer, 1);
        blocking_event.fail(-1);
        assert!(buffer.read().is_err());
        let addresses = [buffer.address(), frame.address()];
        drop((blocking_event, buffer, frame, set_kernel));
        arena.shut_down().unwrap();
        for address in addresses {
            region::query(address as *const u8).unwrap();
        }
        assert_resident(addresses[0], addresses[0] + get_page_size(), 0);
        submit_batches(&other_arena);
    });
}

#[test]
fn avoids_unpinnable_imports_on_nvidia() {
    let variables = [
        ("VULKAN_IMPORT_CHECK_AS_NVIDIA", "1"),
        ("RUSTICL_DEVICE_TYPE", "gpu"),
    ];
    run_with_import_check_and_env(&variables, || {
        let arena = create_arena(MIB);
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[1; 4 * KIB]).unwrap();
        // SAFETY: the file is private to this test, which does not modify it again.
        let weights = unsafe { arena.import_file::<u32>(&file, ..) }.unwrap();
        assert!(!weights.is_zero_copy());
        let (copy_kernel, mut output) = (
            build_kernel(&arena, "copy"),
            create_filled_buffer(&arena, KIB, 0),
        );
        let launch = arena.launch(&copy_kernel).arg(&weights).arg(&mut output);
        // SAFETY: one work-item for each element.
        unsafe { launch.global([KIB]).run() }.unwrap();
        assert_all_equal(&mut output, 0x0101_0101);

        // SAFETY: nothing writes the file.
        let shared_mapping = unsafe { MmapMut::map_mut(&file) }.unwrap();
        let error = arena.import_range::<u32>(shared_mapping, ..).unwrap_err();
        assert!(
            matches!(&error, Error::Import { reason, .. } if reason.contains("shared mapping"))
        );
    });
}

#[test]
fn unmaps_arena_only_after_vulkan_frees_it() {
    run_with_import_check(|| {
        let [first, second] = [create_arena(4 * MIB), create_arena(MIB)];
        launch_kernel(
            &first,
            &build_kernel(&first, "set"),
            &mut create_filled_buffer(&first, KIB, 0),
            1,
        );
        drop(first);
        let mut buffer = create_filled_buffer(&second, KIB, 0);
        launch_kernel(&second, &build_kernel(&second, "set"), &mut buffer, 1);
        assert_all_equal(&mut buffer, 1);
    });
}

#[test]
fn unmaps_arena_only_after_vulkan_frees_it_when_buffer_drops_last() {
    run_with_import_check(|| {
        let mut buffer = create_filled_buffer(&create_arena(MIB), KIB, 3);
        assert_all_equal(&mut buffer, 3);
    });
}

#[test]
fn recycles_batches_of_more_queues_than_the_arena_tracks() {
    run_with_import_check(|| {
        let [arena, other_arena] = [create_arena(4 * MIB), create_arena(MIB)];
        let (set_kernel, mut buffer) = (
            build_kernel(&arena, "set"),
            create_filled_buffer(&arena, KIB, 0),
        );
        let queues: Vec<_> = (0..20).map(|_| create_queue(&arena, 0)).collect();
        for queue in &queues {
            launch_kernel_on(&arena, queue, &set_kernel, &mut buffer, 1);
            assert_all_equal(&mut buffer, 1);
        }
        drop((buffer, set_kernel, arena));
        let mut buffer = create_filled_buffer(&other_arena, KIB, 0);
        launch_kernel(
            &other_arena,
            &build_kernel(&other_arena, "set"),
            &mut buffer,
            1,
        );
        assert_all_equal(&mut buffer, 1);
    });
}

#[test]
fn frees_no_heap_block_that_a_busy_queue_has_used() {
    run_with_import_check(|| {
        let builder = Arena::growing_builder().backing(Backing::Heap);
        let arena = builder.build().unwrap();
        let (set_kernel, mut small) = (
            build_kernel(&arena, "set"),
            create_filled_buffer(&arena, KIB, 0),
        );
        // Large enough that `free` unmaps it.
        let mut large = create_filled_buffer(&arena, 16 * MIB, 0);
        launch_kernel(&arena, &set_kernel, &mut large, 1);
        assert_all_equal(&mut large, 1);
        drop(large);
        let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
        launch_kernel(&arena, &set_kernel, &mut small, 1);
        arena.trim().unwrap();
        drop(blocking_event);
        assert_all_equal(&mut small, 1);
        wait_until(|| arena.trim().is_ok() && arena.stats().resident < 64 * MIB);
    });
}
