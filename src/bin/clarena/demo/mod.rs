//! `clarena demo`: makes the real driver fail from fragmentation, then runs the same work in an
//! arena.
//!
//! In scenario 1, one `sequence` of allocations is `run` three times, each in a child process with
//! a small address `window`. Every buffer is verified, and the `output` shows a `diagram` of each
//! run's `address_map`. Scenario 2 is `arena_fragmentation`.

mod address_map;
mod allocators;
mod arena_fragmentation;
mod diagram;
mod output;
mod run;
mod sequence;
mod window;

use std::io::{self, Write};

use anyhow::{Result, ensure};
use clarena::{Backing, DeviceInfo};
use serde_json::json;

use sequence::Variant;
use window::IS_32_BIT;

const MIB: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Print the results as one JSON object
    #[arg(long)]
    json: bool,

    /// Run this variant as a child process
    #[arg(long, hide = true)]
    child: Option<Variant>,
}

/// Returns an error if the arena fails. If scenario 1 does not reproduce on the device, that is
/// reported, and is not an error.
pub fn run(args: &Args) -> Result<()> {
    if let Some(variant) = args.child {
        return run::run_in_child(variant);
    }

    let device = clarena::default_device()?;
    let out: &mut dyn Write = if args.json {
        &mut io::sink()
    } else {
        &mut anstream::stdout()
    };

    output::print_device(out, &device)?;
    let runs = if IS_32_BIT || cfg!(target_os = "linux") {
        Some(AddressSpaceResults::run_scenario(out)?)
    } else {
        let reason =
            "A 64-bit process does not exhaust its address space. Build for a 32-bit target.";
        output::print_skipped_scenario(out, 1, reason)?;
        None
    };
    let arena_results = if IS_32_BIT {
        let reason = "A 32-bit arena is one heap block, so it can fragment. A 64-bit arena cannot.";
        output::print_skipped_scenario(out, 2, reason)?;
        None
    } else {
        Some(ArenaFragmentationResults::run_scenario(out)?)
    };

    let (runs, arena_results) = (runs.as_ref(), arena_results.as_ref());
    let non_reproduction_reason = runs.and_then(|runs| runs.get_non_reproduction_reason(&device));
    let is_heap_fragmented =
        arena_results.is_none_or(|results| results.heap.fragmentation.is_some());
    let is_fixed = runs.is_none_or(|runs| runs.arena.ok)
        && arena_results.is_none_or(|results| results.arena.ok);
    if args.json {
        let results = json!({
            "device": device.name,
            "reproduced": non_reproduction_reason.is_none() && is_heap_fragmented,
            "not_reproduced_reason": non_reproduction_reason.map(|reason| reason.replace('\n', " ")),
            "fixed": is_fixed,
            "plain": runs.map(|runs| &runs.plain),
            "control": runs.map(|runs| &runs.control),
            "arena": runs.map(|runs| &runs.arena),
            "checkerboard": arena_results,
        });
        writeln!(io::stdout(), "{results:#}")?;
    }
    if let Some(reason) = non_reproduction_reason {
        output::print_non_reproduction(out, &device, reason)?;
    }
    // This result does not depend on the device, so any other is a bug in the library.
    ensure!(
        is_heap_fragmented,
        "the heap-backed arena of scenario 2 did not return `Error::Fragmented`"
    );
    let has_arena_failed = runs.is_some_and(AddressSpaceResults::has_arena_failed)
        || arena_results.is_some_and(|results| !results.arena.ok);
    ensure!(!has_arena_failed, "the arena failed on {}", device.name);
    Ok(output::print_conclusion(
        out,
        non_reproduction_reason.is_none(),
    )?)
}

/// The results of scenario 1.
struct AddressSpaceResults {
    plain: run::RunResult,
    control: run::RunResult,
    arena: run::RunResult,
}

impl AddressSpaceResults {
    fn run_scenario(out: &mut dyn Write) -> Result<Self> {
        output::print_address_space_introduction(out)?;
        let mut run_and_print = |variant| -> Result<run::RunResult> {
            let run = run::spawn_variant(variant)?;
            output::print_run(out, variant, &run)?;
            Ok(run)
        };
        Ok(Self {
            plain: run_and_print(Variant::Plain)?,
            control: run_and_print(Variant::Control)?,
            arena: run_and_print(Variant::Arena)?,
        })
    }

    /// If the control fails, the driver exhausts the window with any allocator. Then only corrupt
    /// data counts as a failure of the arena.
    fn has_arena_failed(&self) -> bool {
        !self.arena.ok && (self.control.ok || self.arena.has_corrupt_data())
    }

    /// `None` if the plain run failed from fragmentation and the control passed.
    fn get_non_reproduction_reason(&self, device: &DeviceInfo) -> Option<&'static str> {
        Some(if self.plain.ok {
            "The plain run passed: fragmented host addresses did not make this driver fail."
        } else if !self.control.ok && !device.is_zero_copy() {
            "The control failed without fragmentation: this device copies, and its copies need\n\
             address space too."
        } else if !self.control.ok {
            "The control failed without fragmentation: this driver's own buffers and their\n\
             mappings need more address space than the process has."
        } else if !self.plain.failed_from_fragmentation() {
            "The plain run failed, but not from fragmentation."
        } else {
            return None;
        })
    }
}

/// The results of scenario 2.
#[derive(serde::Serialize)]
struct ArenaFragmentationResults {
    heap: arena_fragmentation::RequestResult,
    arena: arena_fragmentation::RequestResult,
}

impl ArenaFragmentationResults {
    fn run_scenario(out: &mut dyn Write) -> Result<Self> {
        let (heap, arena) = (
            arena_fragmentation::run(Backing::Heap)?,
            arena_fragmentation::run(Backing::Reserved)?,
        );
        output::print_arena_fragmentation(out, &heap, &arena)?;
        Ok(Self { heap, arena })
    }
}
