//! Slices, and the other ways to make and fill a buffer.

mod common;

use clarena::{Arena, Arg, Error, Kernel};
use common::*;
use opencl3::memory::ClMem;

fn launch_add<'a>(
    arena: &'a Arena,
    add_kernel: &'a Kernel,
    buffer: impl Into<Arg<'a>>,
    len: usize,
    addend: u32,
) {
    // SAFETY: `len` is the length of `buffer`, so there is one work-item for each element.
    unsafe {
        arena
            .launch(add_kernel)
            .arg(buffer)
            .arg(addend)
            .global([len])
            .run()
    }
    .unwrap();
}

#[test]
fn kernels_write_only_their_nested_slices() {
    let arena = create_arena(MIB);
    let (add_kernel, row_len) = (build_kernel(&arena, "add"), arena.alignment() / 4);
    // The buffer is a slab chunk, starts at its first page, or starts after alignment padding.
    let max_alignment = get_max_alignment(&arena);
    for alignment in
        [1, get_page_size(), 4 * get_page_size()].map(|alignment| alignment.min(max_alignment))
    {
        let _neighbour = arena.sub_buffer(1).unwrap();
        let mut buffer = arena.alloc_aligned::<u32>(4 * row_len, alignment).unwrap();
        assert!(buffer.address().is_multiple_of(alignment));
        buffer.fill(0).unwrap();
        let (mut head, mut tail) = buffer.split_at_mut(row_len).unwrap();
        launch_add(&arena, &add_kernel, &mut head, row_len, 1);
        launch_add(&arena, &add_kernel, &mut tail, 3 * row_len, 10);
        let mut inner = tail.slice_mut(row_len..).unwrap();
        launch_add(
            &arena,
            &add_kernel,
            inner.slice_mut(row_len..row_len + 3).unwrap(),
            3,
            100,
        );

        let expected = [(1, row_len), (10, 2 * row_len), (110, 3), (10, row_len - 3)];
        assert_eq!(
            buffer.read().unwrap(),
            expected.map(|(value, len)| vec![value; len]).concat()
        );
    }
}

#[test]
fn lends_slice_as_cl_mem_of_exact_size() {
    let arena = create_arena(MIB);
    let (second_queue, row_len) = (create_queue(&arena, 0), 256);
    let mut matrix = arena
        .from_slice(&(0..3 * row_len as u32).collect::<Vec<_>>())
        .unwrap();
    let mut slice = matrix.slice_mut(row_len..2 * row_len).unwrap();
    let mut lent = slice.lend(&second_queue).unwrap();
    assert_eq!(lent.size().unwrap(), 4 * row_len);
    // SAFETY: the fill fits the slice.
    unsafe { second_queue.enqueue_fill_buffer(lent.as_mut(), &[7], 0, 4 * row_len, &[]) }.unwrap();
    drop(lent);
    let elements = matrix.read().unwrap();
    assert_eq!((elements[row_len - 1], elements[2 * row_len]), (255, 512));
    assert_eq!(elements[row_len..2 * row_len], [7; 256]);
}

#[test]
fn orders_launches_on_overlapping_slices() {
    let arena = create_arena(MIB);
    let (add_kernel, row_len) = (build_kernel(&arena, "add"), arena.alignment() / 4);
    let mut random = fastrand::Rng::with_seed(5);
    for launch_count in [1, 2, 3, 5, 9, 20, 20, 400].repeat(2) {
        let mut model = vec![0; random.usize(1..40 * row_len)];
        let mut buffer = arena.from_slice(&model).unwrap();
        for _ in 0..launch_count {
            let start = random.usize(..model.len()) / row_len * row_len;
            let end = random.usize(start + 1..=model.len());
            let launch = arena
                .launch(&add_kernel)
                .arg(buffer.slice_mut(start..end).unwrap())
                .arg(1u32);
            // SAFETY: one work-item for each element.
            unsafe { launch.global([end - start]).local([1]).run() }.unwrap();
            model[start..end]
                .iter_mut()
                .for_each(|element| *element += 1);
            assert!(random.u8(..4) > 0 || buffer.read().unwrap() == model);
        }
        assert!(random.bool() || buffer.read().unwrap() == model);
    }
}

#[test]
fn launches_on_more_slices_than_are_cached() {
    let arena = create_arena(MIB);
    let (add_kernel, row_len) = (build_kernel(&arena, "add"), arena.alignment() / 4);
    let mut buffer = arena.zeroed::<u32>(300 * row_len).unwrap();
    for start in (0..300).map(|index| index * row_len) {
        launch_add(
            &arena,
            &add_kernel,
            buffer.slice_mut(start..start + row_len).unwrap(),
            row_len,
            5,
        );
    }
    assert_all_equal(&mut buffer, 5);
}

#[test]
fn out_of_memory_error_accounts_for_alignment_padding() {
    let arena = create_heap_builder(MIB).build().unwrap();
    let error = arena
        .alloc_aligned::<u8>(MIB, 2 * get_page_size())
        .unwrap_err();
    assert!(error.to_string().contains("alignment"), "{error}");
    let Error::OutOfMemory { available, .. } = error else {
        panic!("{error}");
    };
    assert_eq!(available, MIB - get_page_size());
    arena
        .alloc_aligned::<u8>(available, 2 * get_page_size())
        .unwrap();
}

#[test]
fn rejects_invalid_ranges_and_alignments() {
    let arena = create_arena(MIB);
    let mut buffer = arena.alloc::<u32>(1000).unwrap();
    let error = buffer.slice(8..).unwrap_err();
    assert!(
        matches!(error, Error::Misaligned { offset: 32, alignment } if alignment == arena.alignment())
    );
    assert!(matches!(
        buffer.slice(..=1000),
        Err(Error::OutOfRange {
            end: 1001,
            len: 1000,
            ..
        })
    ));
    assert!(matches!(
        buffer.slice(..=usize::MAX),
        Err(Error::OutOfRange { .. })
    ));
    assert!(matches!(
        buffer.split_at_mut(1001),
        Err(Error::OutOfRange { .. })
    ));
    assert!(buffer.split_at_mut(1000).unwrap().1.is_empty());
    for alignment in [0, 3, 1 << 31] {
        assert!(matches!(
            arena.alloc_aligned::<u8>(1, alignment),
            Err(Error::BadAlignment { .. })
        ));
    }
}

#[test]
fn zeroed_and_fill_overwrite_previous_contents() {
    let arena = create_arena(MIB);
    drop(create_filled_buffer(&arena, 3000, 9));
    assert_all_equal(&mut arena.zeroed(3000).unwrap(), 0);
    let mut triples = arena.alloc::<[u32; 3]>(100).unwrap();
    triples.fill([1, 2, 3]).unwrap();
    assert_eq!(triples.read().unwrap(), [[1, 2, 3]; 100]);
    let mut pairs = arena.alloc::<[u32; 2]>(100).unwrap();
    pairs.fill([4, 5]).unwrap();
    assert_eq!(pairs.read().unwrap(), [[4, 5]; 100]);
}

#[test]
fn preserves_writes_when_slice_handles_are_evicted() {
    const ROW_COUNT: usize = 700;
    let arena = create_arena(4 * MIB);
    let (add_kernel, copy_kernel) = (build_kernel(&arena, "add"), build_kernel(&arena, "copy"));
    let row_len = arena.alignment() / 4;
    let [mut source, mut target] =
        [1, 0].map(|value| create_filled_buffer(&arena, ROW_COUNT * row_len, value));
    // This write is only in the device's copy when the slices that read it are evicted.
    launch_kernel(&arena, &add_kernel, &mut source, 1);
    for range in (0..ROW_COUNT).map(|index| index * row_len..(index + 1) * row_len) {
        let launch = arena
            .launch(&copy_kernel)
            .arg(source.slice(range.clone()).unwrap());
        let launch = launch
            .arg(target.slice_mut(range).unwrap())
            .global([row_len]);
        // SAFETY: one work-item for each element.
        unsafe { launch.run() }.unwrap();
    }
    assert_all_equal(&mut source, 2);
    assert_all_equal(&mut target, 2);
}

#[test]
fn slice_reads_last_kernel_write_to_whole_buffer() {
    let arena = create_arena(MIB);
    let (set_kernel, copy_kernel, row_len) = (
        build_kernel(&arena, "set"),
        build_kernel(&arena, "copy"),
        arena.alignment(),
    );
    // One element short, since Oclgrind reports a write just below a mapped neighbour as inside it.
    let (mut buffer, mut output) = (
        create_filled_buffer(&arena, 4 * row_len - 1, 0),
        create_filled_buffer(&arena, row_len, 0),
    );
    for round in 1..10 {
        launch_kernel(&arena, &set_kernel, &mut buffer, round);
        let slice = buffer.slice(round as usize % 3 * row_len..).unwrap();
        let launch = arena.launch(&copy_kernel).arg(&slice).arg(&mut output);
        // SAFETY: one work-item for each element.
        unsafe { launch.global([row_len]).run() }.unwrap();
        assert_all_equal(&mut output, round);
        assert_eq!(slice.read().unwrap()[0], round);
    }
}

/// NVIDIA's driver crashes if a sub-buffer is destroyed before a newer one that overlaps it.
#[test]
fn frees_a_buffer_whose_slice_handle_is_retained() {
    let arena = create_arena(MIB);
    let (add_kernel, len) = (build_kernel(&arena, "add"), 4 * KIB);
    let mut buffer = create_filled_buffer(&arena, 4 * len, 1);
    launch_add(
        &arena,
        &add_kernel,
        buffer.slice_mut(..2 * len).unwrap(),
        2 * len,
        1,
    );
    let mut slice = buffer.slice_mut(len..2 * len).unwrap();
    launch_add(&arena, &add_kernel, &mut slice, len, 1);
    let lent = slice.lend(arena.queue()).unwrap();
    // SAFETY: the loan keeps the handle alive.
    unsafe { cl3::memory::retain_mem_object(lent.get()) }.unwrap();
    let handle = opencl3::memory::Buffer::<u32>::new(lent.get());
    drop(lent);
    assert_eq!(buffer.read().unwrap()[len], 3);
    drop(buffer);
    arena.trim().unwrap();
    drop(handle);
    wait_until(|| arena.trim().is_ok() && arena.stats().pending + arena.stats().withheld == 0);
    assert_all_equal(&mut create_filled_buffer(&arena, MIB / 4, 5), 5);
}
