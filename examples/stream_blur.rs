//! Blurs an image file in chunks through a 64 MiB arena, and compares the result and the time with
//! those of an arena that holds the whole image.
//!
//! The argument is the image's size in MiB, 256 by default. The comparison needs twice that in
//! memory, and three times that in the temporary directory.

use std::error::Error;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::time::{Duration, Instant};

use clarena::{Arena, Buffer, Kernel};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const MIB: usize = 1 << 20;
const WIDTH: usize = 16_384;
const HALO_ROWS: usize = 1;

const SOURCE: &str = "
    kernel void blur(global const uchar *input, global uchar *output,
                     int rows_above, int input_rows) {
        int x = get_global_id(0), width = get_global_size(0), y = get_global_id(1);
        int left = max(x - 1, 0), right = min(x + 1, width - 1), sum = 0;
        for (int dy = -1; dy <= 1; dy++) {
            size_t row = (size_t)clamp(rows_above + y + dy, 0, input_rows - 1) * width;
            sum += input[row + left] + input[row + x] + input[row + right];
        }
        output[(size_t)y * width + x] = sum / 9;
    }";

fn main() -> Result<()> {
    let size_mib: usize = match std::env::args().nth(1).map(|argument| argument.parse()) {
        None => 256,
        Some(Ok(size_mib @ 1..=65_536)) => size_mib,
        Some(_) => return Err("expected an image size in MiB between 1 and 65536".into()),
    };
    let row_count = size_mib * (MIB / WIDTH);
    let mut image = tempfile::tempfile()?;
    let (mut rng, mut noise) = (fastrand::Rng::with_seed(1), vec![0; MIB]);
    for _ in 0..size_mib {
        rng.fill(&mut noise);
        image.write_all(&noise)?;
    }

    let (streamed, streamed_time) = measure_blur(64 * MIB, &image, row_count, blur_in_chunks)?;
    let (whole, whole_time) =
        measure_blur(2 * size_mib * MIB, &image, row_count, blur_whole_image)?;
    assert!(
        are_files_equal(streamed, whole, size_mib)?,
        "the streamed and whole-image results differ"
    );
    let speed_percent = 100.0 * whole_time.div_duration_f64(streamed_time);
    println!(
        "{size_mib} MiB on {}: the results are equal",
        clarena::default_device()?.name
    );
    println!("streamed in {streamed_time:.2?}, whole image in {whole_time:.2?}");
    println!("streaming runs at {speed_percent:.0}% of the whole-image speed");
    Ok(())
}

fn blur_in_chunks(
    arena: &Arena,
    kernel: &Kernel,
    input: &File,
    output: &File,
    row_count: usize,
) -> Result<()> {
    let stream = arena.stream(row_count, WIDTH).halo(HALO_ROWS);
    let stream = stream.on_progress(|completed, total| eprint!("\r{}%", 100 * completed / total));
    stream.run(input, output, |chunk| {
        let rows_above = chunk.rows.start - chunk.input_rows.start;
        enqueue_blur(arena, kernel, chunk.input, chunk.output, rows_above)
    })?;
    eprintln!();
    Ok(())
}

fn blur_whole_image(
    arena: &Arena,
    kernel: &Kernel,
    input: &File,
    mut output: &File,
    row_count: usize,
) -> Result<()> {
    let image = arena.from_reader(input, row_count * WIDTH)?;
    let mut blurred = arena.alloc(row_count * WIDTH)?;
    enqueue_blur(arena, kernel, &image, &mut blurred, 0)?;
    Ok(output.write_all(blurred.read()?)?)
}

/// Enqueues the blur. The first row of `output` corresponds to row `rows_above` of `input`.
fn enqueue_blur(
    arena: &Arena,
    kernel: &Kernel,
    input: &Buffer,
    output: &mut Buffer,
    rows_above: usize,
) -> clarena::Result<()> {
    // With a fixed work-group size, drivers do not compile the kernel again for each height.
    let launch = arena
        .launch(kernel)
        .global([WIDTH, output.len() / WIDTH])
        .local([64, 1]);
    let launch = launch.arg(input).arg(output).arg(rows_above as i32);
    // SAFETY: there is one work-item for each pixel of `output`, and the kernel clamps its reads.
    unsafe { launch.arg((input.len() / WIDTH) as i32).run() }
}

/// Runs `blur_file` from `image` to a temporary file, and returns that file and the elapsed time.
/// Creating the arena and compiling the kernel are not timed.
fn measure_blur(
    capacity: usize,
    mut image: &File,
    row_count: usize,
    blur_file: fn(&Arena, &Kernel, &File, &File, usize) -> Result<()>,
) -> Result<(File, Duration)> {
    let arena = Arena::new(capacity)?;
    let kernel = arena.kernel(SOURCE, "blur")?;
    let mut row = arena.alloc(WIDTH)?;
    enqueue_blur(&arena, &kernel, &arena.zeroed(WIDTH)?, &mut row, 0)?;
    row.read()?;
    drop(row);

    let mut output = tempfile::tempfile()?;
    image.rewind()?;
    let start_time = Instant::now();
    blur_file(&arena, &kernel, image, &output, row_count)?;
    let time = start_time.elapsed();
    output.rewind()?;
    Ok((output, time))
}

fn are_files_equal(mut actual: File, mut expected: File, size_mib: usize) -> Result<bool> {
    let (mut actual_chunk, mut expected_chunk) = (vec![0; MIB], vec![0; MIB]);
    for _ in 0..size_mib {
        actual.read_exact(&mut actual_chunk)?;
        expected.read_exact(&mut expected_chunk)?;
        if actual_chunk != expected_chunk {
            return Ok(false);
        }
    }
    Ok(true)
}
