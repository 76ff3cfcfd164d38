//! A lookup table in `__constant` memory exceeds 128 x 128 floats, the 64 KiB that every device
//! must support. The example runs the kernel with plain OpenCL, then with clarena's checks, and
//! then with the table in `__global` memory.

use std::ptr;

use clarena::{Arena, Error, Kernel, Result};
use opencl3::kernel::ExecuteKernel;
use opencl3::memory::{Buffer as ClBuffer, CL_MEM_COPY_HOST_PTR, CL_MEM_WRITE_ONLY};
use opencl3::types::CL_BLOCKING;

const SOURCE: &str = "
    kernel void look_up(__constant float *table, __global float *output, uint index) {
        *output = table[index];
    }";

fn main() -> Result<()> {
    let arena = Arena::builder(64 << 20).portable_constants(true).build()?;
    let limit_bytes = arena.device().max_constant_bytes;
    println!("Device: {}", arena.device().name);
    println!("It reports a `__constant` limit of {limit_bytes} bytes.");

    let mut side_lengths = vec![128, 129];
    // Also exceed the device's own limit, unless that needs a large table: some report gigabytes.
    if (129 * 129 * 4..16 << 20).contains(&limit_bytes) {
        side_lengths.push((limit_bytes / 4).isqrt() + 1);
    }

    let kernel = arena.kernel(SOURCE, "look_up")?;
    println!("\nWithout clarena:");
    for &side in &side_lengths {
        let bytes = side * side * 4;
        let message = match run_without_checks(&arena, &kernel, &mut create_table(side)) {
            Ok(last) if bytes > limit_bytes => {
                format!("reads {last}; no error, although this exceeds the device's limit")
            }
            Ok(last) if bytes > 64 << 10 => {
                format!("reads {last}; no error, although this exceeds the portable 64 KiB")
            }
            Ok(last) => format!("reads {last}"),
            Err(error) => error.to_string(),
        };
        println!("  {side} x {side}: {message}");
    }

    println!("\nWith clarena and `portable_constants(true)`:");
    run_with_checks(&arena, &kernel, &side_lengths)?;

    println!("\nWith the table declared `__global const`:");
    let fixed_source = SOURCE.replace("__constant", "__global const");
    let fixed_kernel = arena.kernel(&fixed_source, "look_up")?;
    run_with_checks(&arena, &fixed_kernel, &side_lengths)
}

fn create_table(side: usize) -> Vec<f32> {
    (1..=side * side).map(|value| value as f32).collect()
}

/// Reads the table's last entry with plain OpenCL buffers, without clarena's checks.
fn run_without_checks(arena: &Arena, kernel: &Kernel, table: &mut [f32]) -> Result<f32> {
    let (context, queue, len) = (arena.context(), arena.queue(), table.len());
    let (entries, mut last) = (table.as_mut_ptr().cast(), [0.0]);
    // SAFETY: `entries` has `len` floats. The kernel reads the last, and writes one.
    unsafe {
        let table = ClBuffer::<f32>::create(context, CL_MEM_COPY_HOST_PTR, len, entries)?;
        let output = ClBuffer::<f32>::create(context, CL_MEM_WRITE_ONLY, 1, ptr::null_mut())?;
        ExecuteKernel::new(kernel)
            .set_arg(&table)
            .set_arg(&output)
            .set_arg(&(len as u32 - 1))
            .set_global_work_size(1)
            .enqueue_nd_range(queue)?;
        queue.enqueue_read_buffer(&output, CL_BLOCKING, 0, &mut last, &[])?;
    }
    Ok(last[0])
}

fn run_with_checks(arena: &Arena, kernel: &Kernel, side_lengths: &[usize]) -> Result<()> {
    for &side in side_lengths {
        let table = arena.from_slice(&create_table(side))?;
        let mut output = arena.alloc::<f32>(1)?;
        let launch = arena.launch(kernel).arg(&table).arg(&mut output);
        // SAFETY: the kernel reads the table's last entry, and writes one float.
        match unsafe { launch.arg(table.len() as u32 - 1).global([1]).run() } {
            Ok(()) => println!("  {side} x {side}: reads {}", output.read()?[0]),
            Err(error @ Error::Launch { .. }) => println!("  {side} x {side}: {error}"),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
