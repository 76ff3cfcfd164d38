//! Buffers on one queue: sizes, round trips, reuse and statistics.

mod common;

use clarena::{Arena, Backing, Buffer, Local};
use common::*;
use opencl3::memory::{CL_MEM_ALLOC_HOST_PTR, CL_MEM_USE_HOST_PTR, ClMem};

#[test]
fn buffer_keeps_its_arena_alive() -> clarena::Result<()> {
    let mut bytes = Arena::new(MIB)?.sub_buffer(4096)?;
    bytes.write()?.fill(7);
    assert_eq!(bytes.read()?, [7; 4096]);
    Ok(())
}

#[test]
fn arenas_and_buffers_are_send_and_sync() {
    fn assert_send_sync<T: Send + Sync>() {}
    assert_send_sync::<Arena>();
    assert_send_sync::<Buffer<f32>>();
    assert_send_sync::<clarena::Error>();
    let mut buffer = create_filled_buffer(&create_arena(MIB), 100, 3);
    std::thread::spawn(move || assert_all_equal(&mut buffer, 3))
        .join()
        .unwrap();
}

#[test]
fn lends_host_pointer_handle_of_exact_size() {
    let arena = create_arena(MIB);
    let mut live_buffers = Vec::new();
    for len in [1, 100, 128, 129, 2048, 2049, 4096, 4097, 333 * 217, 1] {
        let mut buffer = arena.sub_buffer(len).unwrap();
        let address = buffer.address();
        let lent = buffer.lend(arena.queue()).unwrap();
        assert_eq!(lent.size().unwrap(), len);
        let expected_flags = match arena.backing() {
            Backing::Driver => CL_MEM_ALLOC_HOST_PTR,
            // rusticl fails on a sub-buffer with an offset, and copies a top-level buffer that is not
            // page-aligned.
            _ if arena.device().driver.starts_with("rusticl")
                && !address.is_multiple_of(get_page_size()) =>
            {
                CL_MEM_ALLOC_HOST_PTR | CL_MEM_USE_HOST_PTR
            }
            _ => CL_MEM_USE_HOST_PTR,
        };
        assert_ne!(lent.flags().unwrap() & expected_flags, 0);
        assert_eq!(address % arena.device().alignment, 0);
        assert_eq!(
            (address % get_page_size() + len).div_ceil(get_page_size()),
            len.div_ceil(get_page_size())
        );
        drop(lent);
        live_buffers.push(buffer);
    }
}

#[test]
fn alternates_host_and_device_access_on_every_backing() {
    for builder in [
        create_builder(MIB),
        create_builder(MIB).lazy(true),
        create_builder(MIB).backing(Backing::Driver),
        create_builder(MIB).backing(Backing::Heap),
    ] {
        let arena = builder.build().unwrap();
        let add = build_kernel(&arena, "add");
        for len in [1, 33, 1024, 5000] {
            let mut buffer = create_filled_buffer(&arena, len, 1);
            launch_kernel(&arena, &add, &mut buffer, 2);
            assert_all_equal(&mut buffer, 3);
            buffer.write().unwrap().fill(10);
            launch_kernel(&arena, &add, &mut buffer, 1);
            launch_kernel(&arena, &add, &mut buffer, 1);
            assert_all_equal(&mut buffer, 12);
        }
    }
}

/// Slabs are disabled on Oclgrind, which would miss an overrun within one.
fn has_slabs(arena: &clarena::Arena) -> bool {
    arena.is_zero_copy() && !arena.device().name.contains("Oclgrind")
}

#[test]
fn isolates_buffers_in_one_slab() {
    let arena = create_arena(MIB);
    let add = build_kernel(&arena, "add");
    let mut buffers: Vec<_> = (0..40)
        .map(|value| create_filled_buffer(&arena, 25, value))
        .collect();
    let [first_page, second_page] = [0, 1].map(|index| buffers[index].address() / get_page_size());
    assert_eq!(first_page == second_page, has_slabs(&arena));
    for buffer in buffers.iter_mut().step_by(2) {
        launch_kernel(&arena, &add, buffer, 100);
    }
    for (value, buffer) in (0..).zip(&mut buffers) {
        assert_all_equal(buffer, if value % 2 == 0 { value + 100 } else { value });
    }
}

#[test]
fn shares_read_only_argument_between_launches() {
    let arena = create_arena(MIB);
    let copy_kernel = build_kernel(&arena, "copy");
    let mut source = create_filled_buffer(&arena, 2000, 5);
    let mut targets: Vec<_> = (0..3)
        .map(|_| create_filled_buffer(&arena, 2000, 0))
        .collect();
    for target in &mut targets {
        launch_copy(&arena, &copy_kernel, &source, target);
    }
    source.write().unwrap().fill(6);
    targets
        .iter_mut()
        .for_each(|target| assert_all_equal(target, 5));
}

#[test]
fn passes_local_memory_and_work_group_size_to_kernel() {
    let arena = create_arena(MIB);
    let source = "kernel void reverse_rows(global uint *words, local uint *row) {
        size_t x = get_local_id(0), index = get_global_id(1) * 4 + x;
        row[x] = words[index];
        barrier(CLK_LOCAL_MEM_FENCE);
        words[index] = row[3 - x];
    }";
    let reverse_rows = arena.kernel(source, "reverse_rows").unwrap();
    let mut buffer = arena.alloc::<u32>(8).unwrap();
    buffer
        .write()
        .unwrap()
        .copy_from_slice(&[0, 1, 2, 3, 4, 5, 6, 7]);
    let launch = arena
        .launch(&reverse_rows)
        .arg(&mut buffer)
        .arg(Local::new::<u32>(4));
    // SAFETY: the buffer has two rows of four elements, and the local memory has one row.
    unsafe { launch.global([4, 2]).local([4, 1]).run() }.unwrap();
    assert_eq!(buffer.read().unwrap(), [3, 2, 1, 0, 7, 6, 5, 4]);
}

#[test]
fn empty_buffer_behaves_like_empty_vec() {
    let arena = create_arena(get_page_size());
    let _full_buffer = arena.sub_buffer(get_page_size()).unwrap();
    let mut empty_buffer = arena.alloc::<u32>(0).unwrap().label("none");
    assert!(empty_buffer.is_empty());
    assert!(empty_buffer.write().unwrap().is_empty());
    launch_kernel(&arena, &build_kernel(&arena, "add"), &mut empty_buffer, 1);
    assert!(empty_buffer.read().unwrap().is_empty());
    assert_eq!(arena.alloc::<()>(5).unwrap().read().unwrap().len(), 5);
}

#[test]
fn loop_has_no_cache_miss_after_first_iteration() {
    let arena = create_arena(MIB);
    let add = build_kernel(&arena, "add");
    let run_iteration = || {
        for len in [16, 1250, 1500, 20_000] {
            let mut buffer = create_filled_buffer(&arena, len, 1);
            launch_kernel(&arena, &add, &mut buffer, 1);
            assert_all_equal(&mut buffer, 2);
        }
    };
    (0..6).for_each(|_| run_iteration());
    let stats = arena.stats();
    assert_eq!((stats.misses, stats.hits), (4, 20));
}

#[test]
fn caches_small_buffers_when_no_page_is_free() {
    let arena = create_arena(2 * get_page_size());
    let _live_buffers = (
        arena.sub_buffer(get_page_size()).unwrap(),
        arena.sub_buffer(1).unwrap(),
    );
    let sizes = [10, 20, 30, 40, 50].repeat(100);
    let success_count = sizes
        .into_iter()
        .filter(|&len| arena.sub_buffer(len).is_ok())
        .count();
    let expected = if has_slabs(&arena) {
        (500, 2 + 5)
    } else {
        (0, 2)
    };
    assert_eq!((success_count, arena.stats().misses), expected);
}

#[test]
fn stats_separate_live_cached_and_wasted_bytes() {
    let arena = create_arena(MIB);
    let live_buffer = arena.sub_buffer(get_page_size() + 1).unwrap();
    drop(create_filled_buffer(&arena, 3 * get_page_size() / 4, 1));
    let stats = arena.stats();
    assert_eq!((stats.capacity, stats.resident), (MIB, MIB));
    assert_eq!((stats.live, stats.live_buffers), (live_buffer.len(), 1));
    assert_eq!((stats.cached, stats.pending), (3 * get_page_size(), 0));
    assert_eq!(
        (stats.peak, stats.waste),
        (4 * get_page_size() + 1, get_page_size() - 1)
    );
    assert_eq!(arena.available(), MIB - 2 * get_page_size());
}

#[test]
fn peak_includes_buffers_reused_from_cache() {
    let arena = create_arena(MIB);
    // Only a buffer that has been used is cached.
    for bytes in [5000, 7000] {
        drop(create_filled_buffer(&arena, bytes / 4, 1));
    }
    wait_until(|| arena.stats().cached == 12_000);
    assert_eq!(arena.stats().peak, 7000);
    let _buffers = [5000, 7000].map(|bytes| create_filled_buffer(&arena, bytes / 4, 1));
    let stats = arena.stats();
    assert_eq!((stats.cached, stats.hits, stats.peak), (0, 2, 12_000));
}

#[test]
fn evicts_cache_for_large_request() {
    // The sizes up to 20 pages fit together, and those up to 40 do not.
    for max_page_count in [20, 40] {
        let arena = create_arena(256 * get_page_size());
        // Largest first, since a new peak empties the cache.
        for page_count in (1..=max_page_count).rev() {
            arena
                .sub_buffer(page_count * get_page_size())
                .unwrap()
                .write()
                .unwrap()[0] = 1;
        }
        drop(create_filled_buffer(&arena, 10, 1));
        // The other backings do not cache so many sizes.
        if max_page_count == 20 && arena.backing() == clarena::Backing::Reserved {
            wait_until(|| arena.stats().cached > 200 * get_page_size());
        }
        assert_eq!(arena.available(), 256 * get_page_size());
        assert_eq!(
            arena.sub_buffer(256 * get_page_size()).unwrap().len(),
            256 * get_page_size()
        );
    }
}

#[test]
fn applies_cache_color_offsets_on_cpu_device() {
    let arena = create_arena(8 * MIB);
    let buffers = [(); 4].map(|()| arena.alloc::<f64>(160_000).unwrap());
    let mut offsets = buffers
        .each_ref()
        .map(|buffer| buffer.address() % get_page_size())
        .to_vec();
    offsets.dedup();
    let has_cache_coloring = arena.device().is_cpu && !arena.device().driver.starts_with("rusticl");
    assert_eq!(
        offsets.len(),
        if has_cache_coloring { 4 } else { 1 },
        "{offsets:?}"
    );
    assert_eq!(
        arena.available(),
        8 * MIB - 4 * 1_280_000usize.next_multiple_of(get_page_size())
    );
}

#[test]
fn from_slice_initializes_range_that_a_kernel_just_used() {
    let arena = create_arena(MIB);
    let add = build_kernel(&arena, "add");
    for iteration in 0..40 {
        let mut buffer = arena.from_slice(&[iteration; 1000]).unwrap();
        if iteration % 4 == 0 {
            assert_all_equal(&mut buffer, iteration);
        }
        launch_kernel(&arena, &add, &mut buffer, 1);
        match iteration % 3 {
            0 => assert_all_equal(&mut buffer, iteration + 1),
            1 => arena.queue().finish().unwrap(),
            _ => {}
        }
        if iteration % 5 == 0 {
            arena.trim().unwrap();
        }
    }
}
