//! Imports of memory from outside the arena.

mod common;

use std::fs::File;
use std::io::{Seek, Write};
use std::time::Duration;

use clarena::aligned_vec::{AVec, RuntimeAlign};
use clarena::{Arena, Arg, Error};
use common::*;

fn create_sequence_file(len: u32) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytemuck::cast_slice(&(0..len).collect::<Vec<_>>()))
        .unwrap();
    file.rewind().unwrap();
    file
}

fn create_sequence_vec(alignment: usize, len: u32) -> AVec<u32, RuntimeAlign> {
    AVec::from_iter(alignment, 0..len)
}

/// Returns the first `len` elements of `source`, as read by a kernel.
fn read_through_kernel<'a>(arena: &Arena, source: impl Into<Arg<'a>>, len: usize) -> Vec<u32> {
    let (copy_kernel, mut output) = (
        build_kernel(arena, "copy"),
        arena.alloc::<u32>(len).unwrap(),
    );
    let source: Arg = source.into();
    // SAFETY: there are `len` work-items, and both buffers have at least `len` elements.
    unsafe {
        arena
            .launch(&copy_kernel)
            .arg(source)
            .arg(&mut output)
            .global([len])
            .run()
    }
    .unwrap();
    output.read().unwrap().to_vec()
}

#[test]
fn imports_vector_larger_than_arena_in_place() {
    let arena = create_arena(get_page_size());
    let mut vec = create_sequence_vec(get_page_size(), 100_000);
    let address = vec.as_ptr() as usize;
    let mut buffer = arena.import(&mut vec).unwrap();
    assert_eq!(
        (buffer.address(), buffer.is_zero_copy()),
        (address, is_device_zero_copy())
    );
    launch_kernel(&arena, &build_kernel(&arena, "add"), &mut buffer, 1);
    assert!(buffer.read().unwrap().iter().copied().eq(1..=100_000));
    assert_eq!(arena.available(), get_page_size());
    assert!(
        arena
            .import(&mut create_sequence_vec(get_page_size(), 0))
            .unwrap()
            .is_empty()
    );
}

#[test]
fn reports_misaligned_import_as_not_zero_copy() {
    let arena = create_arena(MIB);
    let mut misaligned_vecs: Vec<_> = (0..64).map(|_| create_sequence_vec(4, 25)).collect();
    misaligned_vecs.retain(|vec| !(vec.as_ptr() as usize).is_multiple_of(64));
    assert!(
        !arena
            .import(&mut misaligned_vecs[0])
            .unwrap()
            .is_zero_copy()
    );
    let strict_arena = create_builder(MIB).require_zero_copy(true).build();
    let error = strict_arena
        .and_then(|strict_arena| strict_arena.import(&mut misaligned_vecs[1]))
        .unwrap_err();
    assert_eq!(
        (misaligned_vecs[0].len(), misaligned_vecs[1].len()),
        (0, 25)
    );
    if arena.is_zero_copy() {
        assert!(matches!(error, Error::Import { bytes: 100, .. }), "{error}");
    } else {
        assert!(matches!(error, Error::NotZeroCopy { .. }), "{error}");
    }
}

#[test]
fn kernel_reads_imported_file_and_its_ranges() {
    let arena = create_arena(MIB);
    let (file, row_len) = (create_sequence_file(50_001), arena.alignment() / 4);
    // SAFETY: no other code can modify this temporary file.
    let (full_import, partial_import) = unsafe {
        (
            arena.import_file::<u32>(&file, ..).unwrap(),
            arena
                .import_file::<u32>(&file, 4 * row_len as u64..)
                .unwrap(),
        )
    };
    drop(file);
    assert_eq!(
        (full_import.len(), full_import.read()[50_000]),
        (50_001, 50_000)
    );
    assert_eq!(
        read_through_kernel(&arena, &full_import, 50_001),
        full_import.read()
    );
    assert_eq!(
        read_through_kernel(&arena, &partial_import, 100),
        full_import.read()[row_len..][..100]
    );
    assert_eq!(
        read_through_kernel(&arena, partial_import.slice(row_len..).unwrap(), 100),
        full_import.read()[2 * row_len..][..100]
    );
}

#[test]
fn rejects_misaligned_file_import() {
    let (arena, mut file) = (create_arena(MIB), create_sequence_file(1000));
    // SAFETY: no other code can modify this temporary file.
    let import = |range| unsafe { arena.import_file::<u32>(&file, range) }.unwrap_err();
    assert!(matches!(
        import(32..64),
        Error::Misaligned { offset: 32, .. }
    ));
    assert!(matches!(
        import(0..4001),
        Error::OutOfRange { len: 4000, .. }
    ));
    assert!(matches!(
        import(0..6),
        Error::Uneven {
            len: 6,
            unit: 4,
            ..
        }
    ));

    file.seek_relative(32).unwrap();
    assert_eq!(
        arena.from_reader::<u32>(&file, 2).unwrap().read().unwrap(),
        [8, 9]
    );
    assert!(matches!(
        arena.from_reader::<u32>(&file, 1000),
        Err(Error::ShortInput { needed: 4000 })
    ));
}

#[test]
fn keeps_owner_until_last_command_completes() {
    run_in_subprocess(&[], || {
        let arena = create_arena(MIB);
        let (copy_kernel, mut output) = (
            build_kernel(&arena, "copy"),
            create_filled_buffer(&arena, 1000, 0),
        );
        // SAFETY: no other code can modify this temporary file.
        let weights = unsafe { arena.import_file::<u32>(&create_sequence_file(1000), ..) }.unwrap();
        let address = weights.read().as_ptr();
        let is_mapped = || region::query(address).is_ok_and(|mapping| mapping.is_shared());
        let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
        let launch = arena.launch(&copy_kernel).arg(&weights).arg(&mut output);
        // SAFETY: there is one work-item for each element.
        unsafe { launch.global([1000]).run() }.unwrap();
        drop(weights);
        assert!(is_mapped());
        drop(blocking_event);
        assert!(output.read().unwrap().iter().copied().eq(0..1000));
        wait_until(|| {
            launch_copy(
                &arena,
                &copy_kernel,
                &create_filled_buffer(&arena, 1000, 0),
                &mut output,
            );
            !is_mapped()
        });
    });
}

/// A device that copies does allocate a second gibibyte, and `is_zero_copy` reports that.
#[test]
#[cfg(target_os = "linux")]
fn zero_copy_import_adds_no_resident_copy() {
    run_in_subprocess(&[], || {
        let arena = create_arena(MIB);
        let file = tempfile::tempfile().unwrap();
        file.set_len(1024.min(arena.device().max_allocation / MIB) as u64 * MIB as u64)
            .unwrap();
        read_through_kernel(&arena, &create_filled_buffer(&arena, 1000, 0), 1000);
        let initial_bytes = measure_mappings_and_resident_bytes(0, usize::MAX).1;
        // SAFETY: no other code can modify this temporary file.
        let weights = unsafe { arena.import_file::<u32>(&file, ..) }.unwrap();
        assert_eq!(read_through_kernel(&arena, &weights, 1000), [0; 1000]);
        let added_bytes = measure_mappings_and_resident_bytes(0, usize::MAX)
            .1
            .saturating_sub(initial_bytes);
        assert!(
            added_bytes < 100 * MIB || !weights.is_zero_copy(),
            "resident memory grew by {added_bytes} bytes"
        );
        assert!(weights.is_zero_copy() || !arena.device().is_cpu);
    });
}

/// An import's owner that sends its memory through a channel when it is dropped.
struct ReportingFrame(
    Option<memmap2::MmapMut>,
    std::sync::mpsc::Sender<memmap2::MmapMut>,
);

impl AsMut<[u8]> for ReportingFrame {
    fn as_mut(&mut self) -> &mut [u8] {
        self.0.as_mut().unwrap()
    }
}

impl Drop for ReportingFrame {
    fn drop(&mut self) {
        let _ = self.1.send(self.0.take().unwrap());
    }
}

#[test]
fn returns_kernel_writes_to_import_owner() {
    let arena = create_arena(get_page_size());
    let set = build_kernel(&arena, "set");
    for start in [0, 2 * arena.alignment(), 4] {
        let (sender, receiver) = std::sync::mpsc::channel();
        let frame = ReportingFrame(Some(memmap2::MmapMut::map_anon(64 * KIB).unwrap()), sender);
        let mut plane = arena.import_range(frame, start..start + 16 * KIB).unwrap();
        let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
        launch_kernel(&arena, &set, &mut plane, u32::MAX);
        drop(plane);
        assert!(receiver.recv_timeout(Duration::from_millis(50)).is_err());
        drop(blocking_event);
        let frame = receiver.recv_timeout(Duration::from_secs(20)).unwrap();
        let is_set = |offset| (start..start + 16 * KIB).contains(&offset);
        let mut bytes = frame.iter().enumerate();
        assert!(
            bytes.all(|(offset, &byte)| (byte == 0xFF) == is_set(offset)),
            "wrong bytes after an import at offset {start}"
        );
    }
    let import = |range| arena.import_range::<u32>(memmap2::MmapMut::map_anon(16).unwrap(), range);
    assert!(matches!(import(0..17), Err(Error::OutOfRange { .. })));
    assert!(matches!(import(0..6), Err(Error::Uneven { .. })));
    assert!(matches!(import(1..5), Err(Error::Misaligned { .. })));
}

#[test]
fn loads_file_from_any_offset_and_shares_it_between_threads() {
    let arena = create_arena(MIB);
    let words: Vec<u32> = (0..5000).collect();
    for offset in [0, 1, 4, arena.alignment()] {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&vec![0xAB; offset]).unwrap();
        file.write_all(clarena::bytemuck::cast_slice(&words))
            .unwrap();
        // SAFETY: no other code can modify this temporary file.
        let loaded = unsafe { arena.load_file::<u32>(&file, offset as u64..) }.unwrap();
        let is_mapped_in_place = arena.device().is_cpu && offset % arena.alignment() == 0;
        assert_eq!(
            arena.stats().live == 0,
            is_mapped_in_place && is_device_zero_copy()
        );
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    let (copy_kernel, mut output) = (
                        build_kernel(&arena, "copy"),
                        create_filled_buffer(&arena, 5000, 0),
                    );
                    let launch = arena.launch(&copy_kernel).arg(&loaded).arg(&mut output);
                    // SAFETY: there is one work-item for each element.
                    unsafe { launch.global([5000]).run() }.unwrap();
                    assert!(output.read().unwrap() == words && loaded.read() == words);
                    assert_eq!(loaded.slice(..3).unwrap().read().unwrap(), [0, 1, 2]);
                });
            }
        });
    }
}

#[test]
fn rejects_import_of_arena_memory() {
    struct BufferOwner(clarena::Buffer);
    impl AsMut<[u8]> for BufferOwner {
        fn as_mut(&mut self) -> &mut [u8] {
            self.0.write().unwrap()
        }
    }
    let arena = create_heap_builder(MIB).build().unwrap();
    let import = arena.import_range(vec![0; 64 * KIB], ..).unwrap();
    for buffer in [arena.sub_buffer(64 * KIB).unwrap(), import] {
        let error = arena
            .import_range::<u8>(BufferOwner(buffer), ..)
            .unwrap_err();
        assert!(error.to_string().contains("overlaps the arena"), "{error}");
    }
}

/// Creates mappings until the process has at most `free_count` left.
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
fn exhaust_mappings(free_count: usize) -> region::Allocation {
    let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
    let used_count = std::fs::read_to_string("/proc/self/maps")
        .unwrap()
        .lines()
        .count();
    let page_count = limit.trim().parse::<usize>().unwrap() - used_count - free_count;
    let pages = region::alloc(
        (page_count + 100) * get_page_size(),
        region::Protection::NONE,
    )
    .unwrap();
    let split_end = if free_count == 0 {
        page_count + 100
    } else {
        page_count
    };
    for index in (1..split_end).step_by(2) {
        let address = pages.as_ptr::<u8>().wrapping_add(index * get_page_size());
        // SAFETY: nothing refers to the page. Past the limit, the call fails.
        let _ = unsafe { region::protect(address, get_page_size(), region::Protection::READ) };
    }
    pages
}

#[test]
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
fn loads_more_tensors_than_the_process_has_mappings() {
    const TENSOR_COUNT: u32 = 7000;
    run_in_subprocess(&[], || {
        let arena = create_heap_builder(64 * MIB).build().unwrap();
        let len = arena.alignment().max(512) as u32 / 4;
        let file = create_sequence_file(TENSOR_COUNT * len);
        let get_range = |index: u32| u64::from(4 * len * index)..u64::from(4 * len * (index + 1));
        let _mappings = exhaust_mappings(6000);
        // SAFETY: no other code can modify this temporary file.
        let load = |index| unsafe { arena.load_file::<u32>(&file, get_range(index)) }.unwrap();
        let tensors: Vec<_> = (0..TENSOR_COUNT).map(load).collect();
        for (start, tensor) in (0..).step_by(len as usize).zip(&tensors) {
            assert!(tensor.read().iter().copied().eq(start..start + len));
        }
        let last = tensors.last().unwrap();
        assert_eq!(read_through_kernel(&arena, last, len as usize), last.read());

        // SAFETY: no other code can modify this temporary file.
        let import = |index| unsafe { arena.import_file::<u32>(&file, get_range(index)) };
        let imports: clarena::Result<Vec<_>> = (0..TENSOR_COUNT).map(import).collect();
        let message = imports.map(drop).unwrap_err().to_string();
        assert!(message.contains("vm.max_map_count"), "{message}");
    });
}

#[test]
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
fn drops_owners_when_no_thread_can_start() {
    run_in_subprocess(&[], || {
        let arena = create_arena(MIB);
        // glibc caches this thread's stack, so a later thread starts and then cannot create a mapping.
        std::thread::spawn(|| ()).join().unwrap();
        let (sender, receiver) = std::sync::mpsc::channel();
        let frame = ReportingFrame(Some(memmap2::MmapMut::map_anon(64 * KIB).unwrap()), sender);
        let mut import = arena.import_range::<u32>(frame, ..).unwrap();
        import.fill(7).unwrap();
        assert_all_equal(&mut import, 7);
        let mappings = exhaust_mappings(0);
        drop(import);
        drop(mappings);
        drop(arena);
        assert_eq!(receiver.try_recv().unwrap()[..4], 7u32.to_ne_bytes());
    });
}
