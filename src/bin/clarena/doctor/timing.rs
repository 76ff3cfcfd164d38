//! Times a frame with copies and in an arena: the host fills it, a kernel increments it, and the
//! host reads it.

use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clarena::{Arena, Backing, Builder, DeviceInfo, Kernel};
use opencl3::context::Context;
use opencl3::kernel::ExecuteKernel;
use opencl3::memory::{self, CL_MEM_READ_WRITE};
use opencl3::types::CL_BLOCKING;
use serde::{Deserialize, Serialize};

const SOURCE: &str = "kernel void increment(global uint *xs) { xs[get_global_id(0)] += 1; }";
const MIN_FRAME_BYTES: usize = 128 << 10;
const MAX_FRAME_BYTES: usize = 32 << 20;
/// The frame stops growing once it takes longer than this, as on a simulator.
const SLOW_FRAME_THRESHOLD: Duration = Duration::from_millis(20);
const ROUND_COUNT: u32 = 11;

/// Whether the host or the driver allocates the memory of an arena's segments.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MemoryKind {
    Host,
    Driver,
}

/// The median times of a frame.
#[derive(Serialize, Deserialize)]
pub struct Timing {
    pub backing: MemoryKind,
    pub frame_bytes: usize,
    /// With a reused driver buffer, and a copy in each direction.
    pub copy_seconds: f64,
    pub arena_seconds: f64,
}

pub fn measure_frames(info: &DeviceInfo, backing: Option<Backing>) -> Result<Timing> {
    let max_frame_bytes = MAX_FRAME_BYTES
        .min(info.max_allocation)
        .min(info.memory / 4);
    let context = Arc::new(Context::from_device(&info.device)?);
    let builder = Arena::builder(max_frame_bytes).context(context);
    let arena = backing
        .into_iter()
        .fold(builder, Builder::backing)
        .build()?;
    let kernel = arena.kernel(SOURCE, "increment")?;
    let mut bytes = MIN_FRAME_BYTES;
    loop {
        let timing = time_frames(&arena, &kernel, bytes)?;
        bytes *= 16;
        if bytes > max_frame_bytes || timing.copy_seconds > SLOW_FRAME_THRESHOLD.as_secs_f64() {
            return Ok(timing);
        }
    }
}

fn time_frames(arena: &Arena, kernel: &Kernel, bytes: usize) -> Result<Timing> {
    let (len, queue) = (bytes / size_of::<u32>(), arena.queue());
    let mut host = vec![0; len];
    // SAFETY: no host pointer is passed.
    let mut driver_buffer = unsafe {
        memory::Buffer::create(arena.context(), CL_MEM_READ_WRITE, len, ptr::null_mut())
    }?;

    // Interleaving exposes both methods to the same noise, and the median excludes compilation.
    let (mut copy_times, mut arena_times) = (Vec::new(), Vec::new());
    for round in 0..ROUND_COUNT {
        let start = Instant::now();
        host.fill(round);
        // SAFETY: one work-item for each element, and both copies are blocking.
        unsafe {
            queue.enqueue_write_buffer(&mut driver_buffer, CL_BLOCKING, 0, &host, &[])?;
            ExecuteKernel::new(kernel)
                .set_arg(&driver_buffer)
                .set_global_work_size(len)
                .enqueue_nd_range(queue)?;
            queue.enqueue_read_buffer(&driver_buffer, CL_BLOCKING, 0, &mut host, &[])?;
        }
        copy_times.push(start.elapsed());
        verify_frame(&host, round)?;

        let start = Instant::now();
        let mut arena_buffer = arena.alloc::<u32>(len)?;
        arena_buffer.write()?.fill(round);
        // SAFETY: one work-item for each element.
        unsafe {
            arena
                .launch(kernel)
                .arg(&mut arena_buffer)
                .global([len])
                .run()
        }?;
        let result = arena_buffer.read()?;
        arena_times.push(start.elapsed());
        verify_frame(result, round)?;
    }
    Ok(Timing {
        backing: match arena.backing() {
            Backing::Driver => MemoryKind::Driver,
            _ => MemoryKind::Host,
        },
        frame_bytes: bytes,
        copy_seconds: compute_median_seconds(copy_times),
        arena_seconds: compute_median_seconds(arena_times),
    })
}

fn verify_frame(frame: &[u32], fill_value: u32) -> Result<()> {
    let expected = fill_value + 1;
    ensure!(
        frame.iter().all(|&element| element == expected),
        "the increment kernel gave wrong results: expected {expected} in every element"
    );
    Ok(())
}

fn compute_median_seconds(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64()
}
