//! An opencl3 program that keeps its own context, queue and kernel, and allocates only its buffers
//! from an arena. Comments mark the lines that differ from plain opencl3.

use std::error::Error;
use std::sync::Arc;

use clarena::Arena;
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::kernel::{ExecuteKernel, Kernel};
use opencl3::program::Program;

const SOURCE: &str = "
    kernel void saxpy(global float *ys, global const float *xs, float a) {
        size_t i = get_global_id(0);
        ys[i] += a * xs[i];
    }";
const ELEMENT_COUNT: usize = 100_000;

fn main() -> Result<(), Box<dyn Error>> {
    let device = clarena::default_device()?.device;
    let context = Arc::new(Context::from_device(&device)?);
    let queue = CommandQueue::create_default(&context, 0)?;
    let program = Program::create_and_build_from_source(&context, SOURCE, "")?;
    let kernel = Kernel::create(&program, "saxpy")?;

    // Changed: `alloc` and `write` replace `Buffer::create` and `enqueue_write_buffer`.
    let arena = Arena::builder(16 << 20)
        .context(Arc::clone(&context))
        .build()?;
    let mut xs = arena.alloc::<f32>(ELEMENT_COUNT)?;
    let mut ys = arena.alloc::<f32>(ELEMENT_COUNT)?;
    xs.write()?.fill(2.0);
    ys.write()?.fill(1.0);

    {
        // Changed: `lend` gives the queue each buffer's `cl_mem` while its commands are enqueued.
        let (xs, ys) = (xs.lend(&queue)?, ys.lend(&queue)?);
        // SAFETY: there is one work-item for each element, and the loans outlive the call.
        unsafe {
            ExecuteKernel::new(&kernel)
                .set_arg(&ys)
                .set_arg(&xs)
                .set_arg(&3.0f32)
                .set_global_work_size(ELEMENT_COUNT)
                .enqueue_nd_range(&queue)?;
        }
    }

    // Changed: `read` replaces `enqueue_read_buffer` and the wait for it.
    assert!(ys.read()?.iter().all(|&y| y == 7.0));
    println!(
        "saxpy over {ELEMENT_COUNT} floats is correct on {}",
        device.name()?
    );
    Ok(())
}
