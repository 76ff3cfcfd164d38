//! A video pipeline whose stages overlap. A producer fills images, a kernel converts each to
//! greyscale, a library crops it on a queue of its own, and two consumers read the same cropped
//! frame.

use std::sync::{Arc, mpsc};
use std::thread;

use clarena::opencl3::command_queue::CommandQueue;
use clarena::opencl3::memory::{self, CL_RGBA, CL_UNSIGNED_INT8, Sampler};
use clarena::{Arena, Arg, Buffer, Image, Result};

const WIDTH: usize = 1280;
const HEIGHT: usize = 720;
const FRAME_COUNT: usize = 30;
/// The rows that remain after the letterbox is cropped.
const CROP_ROWS: std::ops::Range<usize> = 90..630;
/// The number of frames that may be queued between two stages.
const CHANNEL_CAPACITY: usize = 2;

const SOURCE: &str = "
    kernel void convert_to_grey(read_only image2d_t frame, sampler_t sampler, global uchar *greys) {
        int2 position = (int2)(get_global_id(0), get_global_id(1));
        uint4 pixel = read_imageui(frame, sampler, position);
        greys[position.y * WIDTH + position.x] = (77 * pixel.x + 150 * pixel.y + 29 * pixel.z) >> 8;
    }";

type Frame = Arc<Buffer<u8>>;

fn main() -> Result<()> {
    let arena = &Arena::new(64 << 20)?;
    let (image_sender, image_receiver) = mpsc::sync_channel(CHANNEL_CAPACITY);
    let (encoder_sender, encoder_receiver) = mpsc::sync_channel(CHANNEL_CAPACITY);
    let (preview_sender, preview_receiver) = mpsc::sync_channel(CHANNEL_CAPACITY);
    thread::scope(|scope| {
        let stages = [
            scope.spawn(move || produce_images(arena, image_sender)),
            scope.spawn(move || verify_frames(encoder_receiver, 1)),
            scope.spawn(move || verify_frames(preview_receiver, 8)),
        ];
        let processed = process_images(arena, image_receiver, [encoder_sender, preview_sender]);
        (stages.into_iter()).fold(processed, |result, stage| result.and(stage.join().unwrap()))
    })?;
    let (device, stats) = (&arena.device().name, arena.stats());
    println!("{FRAME_COUNT} frames on {device} match the CPU reference");
    println!("peak arena usage: {} MiB", stats.peak >> 20);
    Ok(())
}

fn generate_pixel(frame: usize, x: usize, y: usize) -> [u8; 4] {
    [(x + frame) as u8, y as u8, (x ^ y) as u8, 255]
}

fn produce_images(arena: &Arena, images: mpsc::SyncSender<Image<[u8; 4]>>) -> Result<()> {
    for frame in 0..FRAME_COUNT {
        let mut image = arena.image([WIDTH, HEIGHT], CL_RGBA, CL_UNSIGNED_INT8)?;
        for (y, row) in image.write()?.rows_mut().enumerate() {
            for (x, pixel) in row.iter_mut().enumerate() {
                *pixel = generate_pixel(frame, x, y);
            }
        }
        if images.send(image).is_err() {
            break;
        }
    }
    Ok(())
}

/// Enqueues each frame's commands without waiting. A consumer blocks only on the frame that it
/// reads.
fn process_images(
    arena: &Arena,
    images: mpsc::Receiver<Image<[u8; 4]>>,
    consumers: [mpsc::SyncSender<Frame>; 2],
) -> Result<()> {
    let kernel = arena
        .program(SOURCE, &format!("-D WIDTH={WIDTH}"))?
        .kernel("convert_to_grey")?;
    let (address_mode, filter_mode) = (memory::CL_ADDRESS_CLAMP_TO_EDGE, memory::CL_FILTER_NEAREST);
    let sampler = Sampler::create(arena.context(), 0, address_mode, filter_mode)?;
    let library_queue = CommandQueue::create_default(arena.context(), 0)?;
    for image in images {
        let mut greys = arena.alloc::<u8>(WIDTH * HEIGHT)?;
        let launch = arena.launch(&kernel).arg(&image);
        let launch = launch.arg(Arg::sampler(&sampler)).arg(&mut greys);
        // SAFETY: there is one work-item for each pixel, and `greys` has a byte for each.
        unsafe { launch.global([WIDTH, HEIGHT]).run()? };

        let mut cropped = arena.alloc::<u8>(WIDTH * CROP_ROWS.len())?;
        {
            let (source, mut target) = (greys.lend(&library_queue)?, cropped.lend(&library_queue)?);
            let (start, bytes) = (WIDTH * CROP_ROWS.start, WIDTH * CROP_ROWS.len());
            // SAFETY: the copied range is within both buffers, which are lent to this queue.
            unsafe {
                library_queue.enqueue_copy_buffer(
                    &source,
                    target.as_mut(),
                    start,
                    0,
                    bytes,
                    &[],
                )?;
            }
        }
        library_queue.flush()?;

        let cropped = Arc::new(cropped);
        if consumers
            .iter()
            .any(|consumer| consumer.send(Arc::clone(&cropped)).is_err())
        {
            break;
        }
    }
    Ok(())
}

/// Compares every `row_step`th row with a CPU reference.
fn verify_frames(frames: mpsc::Receiver<Frame>, row_step: usize) -> Result<()> {
    for (frame, cropped) in frames.into_iter().enumerate() {
        let rows = cropped.read()?.chunks(WIDTH);
        for (y, row) in CROP_ROWS.zip(rows).step_by(row_step) {
            for (x, &grey) in row.iter().enumerate() {
                let [r, g, b, _] = generate_pixel(frame, x, y).map(u32::from);
                assert_eq!(u32::from(grey), (77 * r + 150 * g + 29 * b) >> 8);
            }
        }
    }
    Ok(())
}
