//! The public API on a real driver, against what a program would do without clarena.

mod allocators;
mod c_api;
mod counts;
mod data;
mod data_host;
mod fixture;
mod frames;
mod images;
mod instructions;
mod kernels;
mod mapped;
mod pipeline;
mod pool;
mod raw;
mod replay;
mod requests;
mod requirements;
mod umf;
mod video;

use anyhow::Result;
use clarena::Arena;

use crate::harness::Harness;
use crate::traces::Trace;

pub use instructions::count_instructions;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Runs on the default device, which `CLARENA_DEVICE` and `OCL_ICD_VENDORS` choose.
pub fn run(harness: &Harness, traces: &[Trace], seed: u64) -> Result<()> {
    let device = clarena::default_device()?;
    let kind = if device.is_cpu {
        "a CPU device"
    } else {
        "not a CPU device"
    };
    harness.start_section(format!("On {} ({}), {kind}", device.name, device.driver));
    requests::run(harness, &device, seed)?;
    data::run(harness)?;
    data_host::run(harness)?;
    frames::run(harness)?;
    pipeline::run(harness)?;
    images::run(harness)?;
    video::run(harness)?;
    let traces: Vec<_> = traces
        .iter()
        .map(requirements::MemoryRequirements::from_trace)
        .collect();
    // These run last, because their pools leave gigabytes of resident heap that the driver's
    // buffers would reuse.
    kernels::run(harness, &device, &traces, seed)?;
    replay::run(harness, &device, &traces)
}

/// Creates an arena on the context and queue of `base_arena`, so that kernels are built only once.
fn create_sibling_arena(base_arena: &Arena, bytes: usize) -> Result<Arena> {
    Ok(Arena::builder(bytes)
        .queue(base_arena.queue().clone())
        .build()?)
}

fn format_size(bytes: usize) -> String {
    match bytes {
        MIB.. => format!("{} MiB", bytes / MIB),
        KIB.. => format!("{} KiB", bytes / KIB),
        _ => format!("{bytes} B"),
    }
}
