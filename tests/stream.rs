//! Streaming of data that is larger than the arena.

mod common;

use std::io::{Read, Seek};

use clarena::{Arena, Chunk, Error, Kernel, Result};
use common::*;

/// Sums each element with those up to `halo` rows above and below it.
const SOURCE: &str = "
    kernel void sum_columns(global const uchar *input, global uint *output,
                            int row_offset, int row_count, int halo) {
        int x = get_global_id(0), width = get_global_size(0), y = get_global_id(1);
        uint sum = 0;
        int center = y + row_offset;
        for (int row = max(center - halo, 0); row <= min(center + halo, row_count - 1); row++)
            sum += input[row * width + x];
        output[y * width + x] = sum;
    }";

fn launch_column_sum(
    arena: &Arena,
    kernel: &Kernel,
    chunk: Chunk<u8, u32>,
    halo: usize,
) -> Result<()> {
    let (row_count, row_offset) = (chunk.rows.len(), chunk.rows.start - chunk.input_rows.start);
    let launch = arena
        .launch(kernel)
        .global([chunk.output.len() / row_count, row_count]);
    let launch = launch
        .arg(chunk.input)
        .arg(chunk.output)
        .arg(row_offset as i32);
    // SAFETY: one work-item for each output, and the kernel stays within the input's rows.
    unsafe {
        launch
            .arg(chunk.input_rows.len() as i32)
            .arg(halo as i32)
            .run()
    }
}

fn compute_expected_sums(input: &[u8], width: usize, halo: usize) -> Vec<u32> {
    let sum_column = |index: usize| {
        let first_index = index - (index / width).min(halo) * width;
        let last_index = (index + halo * width).min(input.len() - 1);
        input[first_index..=last_index]
            .iter()
            .step_by(width)
            .map(|&byte| u32::from(byte))
            .sum()
    };
    (0..input.len()).map(sum_column).collect()
}

#[test]
fn chunks_with_halo_match_unchunked_result() {
    let arena = create_arena(64 * KIB);
    let kernel = arena.kernel(SOURCE, "sum_columns").unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    // In the last case, the halo is longer than a chunk.
    for (row_count, width, halo) in [
        (0, 5, 1),
        (1, 7, 3),
        (50_000, 1, 0),
        (999, 333, 2),
        (40, 1000, 7),
    ] {
        let input: Vec<_> = (0..row_count * width).map(|_| random.u8(..)).collect();
        let (mut output, mut progress_values) = (vec![0; input.len()], vec![0]);
        let stream = arena.stream(row_count, width).halo(halo).on_progress(
            |completed_count, total_count| {
                assert!(
                    total_count == row_count
                        && completed_count > progress_values[progress_values.len() - 1]
                );
                progress_values.push(completed_count);
            },
        );
        stream
            .run_slices(&input, &mut output, |chunk| {
                launch_column_sum(&arena, &kernel, chunk, halo)
            })
            .unwrap();
        assert!(
            output == compute_expected_sums(&input, width, halo),
            "{row_count} x {width}"
        );
        assert_eq!(progress_values.pop(), Some(row_count));

        // Without a progress callback, the driver copies the chunks.
        output.fill(0);
        let process_chunk = |chunk: Chunk<u8, u32>| launch_column_sum(&arena, &kernel, chunk, halo);
        let stream = arena.stream(row_count, width).halo(halo);
        stream
            .run_slices(&input, &mut output, process_chunk)
            .unwrap();
        assert!(
            output == compute_expected_sums(&input, width, halo),
            "{row_count} x {width}"
        );
    }
    assert_eq!(arena.available(), 64 * KIB);
}

#[test]
fn sizes_chunks_to_capacity_for_long_rows_and_halos() {
    let arena = create_arena(MIB);
    let count_chunks = |row_count, width, halo| {
        let mut chunk_count = 0;
        let stream = arena
            .stream(row_count, width)
            .halo(halo)
            .on_progress(|_, _| chunk_count += 1);
        let process_chunk = |_: Chunk<u8, u8>| Ok(());
        stream
            .run(std::io::repeat(1), std::io::sink(), process_chunk)
            .unwrap();
        chunk_count
    };
    assert_eq!(count_chunks(3, 400 * KIB, 0), 3);
    assert!(count_chunks(400, 2500, 52) < 15);

    let replace_output =
        |chunk: Chunk<u8, u8>| arena.sub_buffer(2).map(|buffer| *chunk.output = buffer);
    let result = arena
        .stream(9, 1)
        .run_slices(&[0; 9], &mut [0; 9], replace_output);
    assert!(matches!(
        result,
        Err(Error::LengthMismatch {
            len: 2,
            expected: 9
        })
    ));
}

#[test]
fn streams_to_file_and_stops_on_errors() {
    let arena = create_arena(64 * KIB);
    let kernel = arena.kernel(SOURCE, "sum_columns").unwrap();
    let process_chunk = |chunk: Chunk<u8, u32>| launch_column_sum(&arena, &kernel, chunk, 1);
    let (input, mut file) = (vec![3; 200_000], tempfile::tempfile().unwrap());
    arena
        .stream(2000, 100)
        .halo(1)
        .run(&input[..], &file, process_chunk)
        .unwrap();
    let mut file_bytes = Vec::new();
    file.rewind()
        .and_then(|()| file.read_to_end(&mut file_bytes))
        .unwrap();
    assert!(file_bytes == bytemuck::cast_slice::<u32, u8>(&compute_expected_sums(&input, 100, 1)));

    let run_stream = |row_count, width| {
        arena
            .stream(row_count, width)
            .halo(1)
            .run(&input[..], std::io::sink(), process_chunk)
    };
    assert!(matches!(
        run_stream(2001, 100),
        Err(Error::ShortInput { needed: 200_100 })
    ));
    assert!(matches!(
        run_stream(2, 100_000),
        Err(Error::OutOfMemory { .. })
    ));
    let short_output_result =
        arena
            .stream(2000, 100)
            .run_slices(&input, &mut [0; 5], process_chunk);
    assert!(matches!(
        short_output_result,
        Err(Error::LengthMismatch {
            len: 5,
            expected: 200_000
        })
    ));
    assert_eq!(arena.stats().live, 0);
}

#[test]
fn waits_for_its_copies_before_it_returns_an_error() {
    let arena = create_arena(64 * KIB);
    if is_zink(arena.device()) {
        return report_skip("a stream enqueues no copies on zink");
    }
    let kernel = arena.kernel(SOURCE, "sum_columns").unwrap();
    let (input, mut output) = (vec![3u8; 100_000], vec![0u32; 100_000]);
    let (blocking_event, arena_ref) = (BlockingEvent::block_queue(&arena, arena.queue()), &arena);
    std::thread::scope(|scope| {
        let (input, output) = (&input, &mut output);
        let stream = spawn_blocked(scope, move || {
            arena_ref
                .stream(100_000, 1)
                .run_slices(input, output, |chunk| match chunk.rows.start {
                    0 => launch_column_sum(arena_ref, &kernel, chunk, 0),
                    _ => Err(Error::EmptyBuffer),
                })
        });
        drop(blocking_event);
        assert!(matches!(stream.join().unwrap(), Err(Error::EmptyBuffer)));
    });
    assert_eq!((output[0], output[99_999]), (3, 0));
}
