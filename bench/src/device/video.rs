//! The stages of `examples/pipeline.rs`, on four threads: a producer, an image kernel and a copy on
//! a second queue, and two consumers of each frame.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use clarena::opencl3::command_queue::CommandQueue;
use clarena::opencl3::event::Event;
use clarena::opencl3::kernel::ExecuteKernel;
use clarena::opencl3::memory::*;
use clarena::opencl3::types::{CL_FALSE, CL_TRUE};
use clarena::{Arena, Kernel};

use super::MIB;
use super::images::RawImage;
use crate::harness::{BenchmarkCase, Harness, Target};

type Channel<T> = (SyncSender<T>, Receiver<T>);

const SOURCE: &str = "kernel void grey(read_only image2d_t frame, global uchar *greys) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    uint4 pixel = read_imageui(frame, at);
    greys[at.y * get_global_size(0) + at.x] = (77 * pixel.x + 150 * pixel.y + 29 * pixel.z) >> 8;
}";

const FRAME_COUNT: usize = 24;
/// How many frames may wait between two stages.
const CHANNEL_CAPACITY: usize = 2;
/// The number of images, and of outputs, in the hand-written pipeline.
const RING_LEN: usize = 2 * CHANNEL_CAPACITY;

struct Fixture {
    arena: Arena,
    grey: Kernel,
    second_queue: CommandQueue,
    size: [usize; 2],
}

pub fn run(harness: &Harness) -> Result<()> {
    let table = harness.create_table(
        "A video pipeline",
        Target::EachRow(Target::WITHIN_TEN_PERCENT),
    );
    let mut table = table.with_duration_per_case(Duration::from_secs(2));
    for size in [[256, 144], [1280, 720]] {
        table.measure_row(&format!("{} by {}", size[0], size[1]), || {
            let (arena_fixture, baseline_fixture) = (Fixture::new(size)?, Fixture::new(size)?);
            let mut rings = Rings::new(&baseline_fixture);
            Ok(vec![
                BenchmarkCase::new("clarena", move || arena_fixture.run_with_arena()),
                BenchmarkCase::new("by hand", move || {
                    baseline_fixture.run_hand_written(&mut rings)
                }),
            ])
        })?;
    }
    table.print();
    Ok(())
}

fn fill_frame(pixels: &mut [u32], frame: usize) {
    pixels.fill(0x0101_0101 * frame as u32);
}

fn verify_frame(greys: &[u8], frame: usize) {
    assert!(
        greys
            .iter()
            .fold(true, |is_equal, &grey| is_equal & (grey == frame as u8))
    );
}

/// Runs `produce`, `process` and twice `consume`, joined by channels.
fn run_stages<I: Send, O: Send + Sync>(
    mut produce: impl FnMut(usize) -> I + Send,
    mut process: impl FnMut(I) -> O,
    consume: impl Fn(&O, usize) + Sync,
) -> usize {
    thread::scope(|scope| {
        let (images, image_receiver) = mpsc::sync_channel(CHANNEL_CAPACITY);
        scope
            .spawn(move || (0..FRAME_COUNT).for_each(|frame| images.send(produce(frame)).unwrap()));
        let consumers = [(); 2].map(|()| {
            let ((sender, frames), consume) =
                (mpsc::sync_channel::<Arc<O>>(CHANNEL_CAPACITY), &consume);
            scope.spawn(move || {
                frames
                    .iter()
                    .enumerate()
                    .for_each(|(frame, output)| consume(&output, frame))
            });
            sender
        });
        for output in image_receiver.iter().map(|input| Arc::new(process(input))) {
            consumers
                .iter()
                .for_each(|sender| sender.send(Arc::clone(&output)).unwrap());
        }
    });
    FRAME_COUNT
}

/// The hand-written pipeline's free images, each with the event of its map, and its free outputs.
struct Rings {
    images: Channel<(RawImage, Event)>,
    outputs: (SyncSender<Output>, Receiver<Output>),
}

struct Output {
    greys: Buffer<u8>,
    result: Buffer<u8>,
    /// The address at which `result` is mapped, or 0.
    address: usize,
}

/// An output and the event of its map. The drop after the last consumer returns it to its ring.
struct OutputGuard(Option<Output>, Event, SyncSender<Output>);

impl Drop for OutputGuard {
    fn drop(&mut self) {
        self.2.send(self.0.take().unwrap()).unwrap();
    }
}

impl Rings {
    fn new(fixture: &Fixture) -> Self {
        let (images, outputs) = (mpsc::sync_channel(RING_LEN), mpsc::sync_channel(RING_LEN));
        for _ in 0..RING_LEN {
            let mut image = RawImage::from_host_pages(&fixture.arena, fixture.size);
            let mapping = image.map(fixture.arena.queue(), CL_TRUE);
            images.0.send((image, mapping)).unwrap();
            let [greys, result] = [(); 2].map(|()| {
                // SAFETY: no host pointer is passed.
                unsafe {
                    Buffer::create(
                        fixture.arena.context(),
                        CL_MEM_ALLOC_HOST_PTR,
                        fixture.get_output_bytes(),
                        null_mut(),
                    )
                }
                .unwrap()
            });
            outputs
                .0
                .send(Output {
                    greys,
                    result,
                    address: 0,
                })
                .unwrap();
        }
        Self { images, outputs }
    }
}

impl Fixture {
    fn new(size: [usize; 2]) -> Result<Self> {
        let arena = Arena::new(64 * MIB)?;
        Ok(Self {
            grey: arena.kernel(SOURCE, "grey")?,
            second_queue: CommandQueue::create_default(arena.context(), 0)?,
            arena,
            size,
        })
    }

    fn get_output_bytes(&self) -> usize {
        self.size[0] * self.size[1]
    }

    fn run_with_arena(&self) -> usize {
        let (arena, size, queue, bytes) = (
            &self.arena,
            self.size,
            &self.second_queue,
            self.get_output_bytes(),
        );
        let produce = |frame| {
            let mut image = arena.image(size, CL_RGBA, CL_UNSIGNED_INT8).unwrap();
            fill_frame(image.write().unwrap().into_buf(), frame);
            image
        };
        let process = |image: clarena::Image<u32>| -> Result<_> {
            let (mut greys, mut result) = (arena.sub_buffer(bytes)?, arena.sub_buffer(bytes)?);
            // SAFETY: one work-item for each pixel, and the buffers have a byte for each.
            unsafe {
                arena
                    .launch(&self.grey)
                    .arg(&image)
                    .arg(&mut greys)
                    .global(size)
                    .run()?;
                let (from, mut to) = (greys.lend(queue)?, result.lend(queue)?);
                queue.enqueue_copy_buffer(&from, to.as_mut(), 0, 0, bytes, &[])?;
            }
            queue.flush()?;
            Ok(result)
        };
        run_stages(
            produce,
            |image| process(image).unwrap(),
            |result, frame| verify_frame(result.read().unwrap(), frame),
        )
    }

    fn run_hand_written(&self, rings: &mut Rings) -> usize {
        let (main_queue, second_queue, bytes) = (
            self.arena.queue(),
            &self.second_queue,
            self.get_output_bytes(),
        );
        let (free_images, Rings { images, outputs }) = (rings.images.0.clone(), rings);
        let mapped_images = &mut images.1;
        let produce = move |frame| {
            let (mut image, mapping) = mapped_images.recv().unwrap();
            mapping.wait().unwrap();
            fill_frame(image.get_pixels(), frame);
            image
        };
        let process = |mut image: RawImage| -> Result<_> {
            let (mut output, mut mapped_pointer) = (outputs.1.recv()?, null_mut());
            image.unmap(main_queue);
            // SAFETY: one work-item for each pixel. The events keep the two queues in order.
            let mapping = unsafe {
                let mut launch = ExecuteKernel::new(&self.grey);
                let launch = launch.set_arg(&image.image).set_arg(&output.greys);
                let grey = launch
                    .set_global_work_sizes(&self.size)
                    .enqueue_nd_range(main_queue)?;
                let mapping = image.map(main_queue, CL_FALSE);
                main_queue.flush()?;
                free_images.send((image, mapping)).unwrap();
                if output.address != 0 {
                    second_queue.enqueue_unmap_mem_object(
                        output.result.get(),
                        output.address as _,
                        &[],
                    )?;
                }
                second_queue.enqueue_copy_buffer(
                    &output.greys,
                    &mut output.result,
                    0,
                    0,
                    bytes,
                    &[grey.get()],
                )?;
                second_queue.enqueue_map_buffer(
                    &output.result,
                    CL_FALSE,
                    CL_MAP_READ,
                    0,
                    bytes,
                    &mut mapped_pointer,
                    &[],
                )?
            };
            second_queue.flush()?;
            output.address = mapped_pointer as usize;
            Ok(OutputGuard(Some(output), mapping, outputs.0.clone()))
        };
        let consume = |OutputGuard(output, mapping, _): &OutputGuard, frame| {
            mapping.wait().unwrap();
            let start = output.as_ref().unwrap().address as *const u8;
            // SAFETY: `bytes` bytes stay mapped at `start` until the output returns to its ring.
            verify_frame(unsafe { std::slice::from_raw_parts(start, bytes) }, frame);
        };
        run_stages(produce, |image| process(image).unwrap(), consume)
    }
}
