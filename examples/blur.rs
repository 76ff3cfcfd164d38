//! Blurs greyscale frames of varying size, with three temporary buffers for each, and compares
//! every frame with a CPU reference.

use std::time::{Duration, Instant};

use clarena::{Arena, Buffer, Kernel, Result};

const RADIUS: usize = 2;
const FRAME_SIZES: [(usize, usize); 4] = [(1920, 1080), (333, 217), (1280, 720), (641, 479)];
const FRAME_COUNT: usize = 60;

const SOURCE: &str = "
    kernel void box_blur(global const uchar *input, global uchar *output,
                         int radius, int dx, int dy) {
        int x = get_global_id(0), width = get_global_size(0);
        int y = get_global_id(1), height = get_global_size(1);
        int sum = 0;
        for (int d = -radius; d <= radius; d++) {
            int row = clamp(y + d * dy, 0, height - 1), column = clamp(x + d * dx, 0, width - 1);
            sum += input[row * width + column];
        }
        output[y * width + x] = sum / (2 * radius + 1);
    }";

fn main() -> Result<()> {
    let arena = Arena::new(32 << 20)?;
    let kernel = arena.kernel(SOURCE, "box_blur")?;

    let mut total_time = Duration::ZERO;
    for frame in 0..FRAME_COUNT {
        let (width, height) = FRAME_SIZES[frame % FRAME_SIZES.len()];
        let input = generate_frame(frame, width * height);
        let start_time = Instant::now();
        let blurred = blur_frame(&arena, &kernel, &input, width)?;
        let pixels = blurred.read()?;
        // Some drivers compile the kernel again for each size, so the first frames are not timed.
        if frame >= FRAME_SIZES.len() {
            total_time += start_time.elapsed();
        }
        let horizontal = blur_axis_on_cpu(&input, width, (1, 0));
        assert!(
            pixels == blur_axis_on_cpu(&horizontal, width, (0, 1)),
            "frame {frame} differs from the CPU reference"
        );
    }

    let stats = arena.stats();
    let frame_time = total_time / (FRAME_COUNT - FRAME_SIZES.len()) as u32;
    println!(
        "{FRAME_COUNT} frames match the CPU reference, at {frame_time:.2?} per frame on {}",
        arena.device().name
    );
    println!(
        "{} buffers were created and {} reused",
        stats.misses, stats.hits
    );
    Ok(())
}

fn blur_frame(arena: &Arena, kernel: &Kernel, input: &[u8], width: usize) -> Result<Buffer> {
    let mut image = arena.sub_buffer(input.len())?;
    image.write()?.copy_from_slice(input);
    for (dx, dy) in [(1, 0), (0, 1)] {
        let mut next = arena.sub_buffer(input.len())?;
        let launch = arena.launch(kernel).arg(&image).arg(&mut next);
        let launch = launch.arg(RADIUS as i32).arg(dx).arg(dy);
        // SAFETY: there is one work-item for each pixel, and the kernel clamps its read
        // coordinates.
        unsafe { launch.global([width, input.len() / width]).run()? };
        // This drops the previous image while the kernel may still read it. That is safe: the arena
        // orders any reuse of its memory after the kernel.
        image = next;
    }
    Ok(image)
}

fn generate_frame(frame: usize, pixel_count: usize) -> Vec<u8> {
    (0..pixel_count)
        .map(|index| (index * index / 7 + frame * 31) as u8)
        .collect()
}

fn blur_axis_on_cpu(input: &[u8], width: usize, (dx, dy): (usize, usize)) -> Vec<u8> {
    let height = input.len() / width;
    let blur_pixel = |index: usize| {
        let read_neighbour = |step: usize| {
            let x = (index % width + step * dx)
                .saturating_sub(RADIUS * dx)
                .min(width - 1);
            let y = (index / width + step * dy)
                .saturating_sub(RADIUS * dy)
                .min(height - 1);
            usize::from(input[y * width + x])
        };
        ((0..=2 * RADIUS).map(read_neighbour).sum::<usize>() / (2 * RADIUS + 1)) as u8
    };
    (0..input.len()).map(blur_pixel).collect()
}
