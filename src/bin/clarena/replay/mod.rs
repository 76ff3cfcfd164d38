//! `clarena replay`: computes the arena capacity that a recorded workload needs.
//!
//! The trace is replayed in a `simulation` without memory, once for each of the placement
//! `strategies`, and optionally in a real arena on the `device`. `report` formats the results, and
//! `svg` draws the arena's placement.

mod coverage;
mod device;
mod progress;
mod report;
mod simulation;
mod strategies;
mod svg;

use std::fs;
use std::io::{self, Write};
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clarena::internals::{parse_size, trace};

use progress::Progress;
use report::Report;

#[derive(clap::Args)]
pub struct Args {
    /// A CSV file with the columns id, lower, upper and size
    trace: PathBuf,

    /// Multiply every size by N
    #[arg(long, value_name = "N", default_value = "1")]
    scale: NonZeroU64,

    /// Size the arena for a device with this largest allocation (see `doctor`), instead of the
    /// device that recorded the trace
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_allocation: Option<usize>,

    /// Also replay on a real arena of this size, such as 4096, 64M or 1.5GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    capacity: Option<usize>,

    /// Replay N times on that arena, as a loop would
    #[arg(long, value_name = "N", default_value = "1", requires = "capacity")]
    repeat: NonZeroU64,

    /// Write to every page of every buffer on that arena
    #[arg(long, requires = "capacity")]
    touch: bool,

    /// Write an SVG plot of the buffers' addresses over time
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,

    /// Print the results as one JSON object
    #[arg(long)]
    json: bool,
}

fn is_same_file(first_path: &Path, second_path: &Path) -> bool {
    matches!([first_path, second_path].map(fs::canonicalize), [Ok(first), Ok(second)] if first == second)
}

pub fn run(args: &Args) -> Result<()> {
    let path = &args.trace;
    let mut progress = Progress::new("reading", 0);
    let trace = trace::read_trace(path, args.scale.get(), move |done_count, total_count| {
        progress.set_position(done_count, total_count)
    });
    let trace = trace.with_context(|| path.display().to_string())?;
    (trace.warnings.iter()).for_each(|warning| eprintln!("warning: {warning}"));
    let (comparison, addresses) = simulation::compare_strategies(&trace, args.max_allocation)?;

    if let Some(svg_path) = &args.svg {
        ensure!(
            !is_same_file(svg_path, path),
            "--svg {} would overwrite the trace; choose another path",
            svg_path.display()
        );
        let title = path.file_name().unwrap_or_default().to_string_lossy();
        fs::write(
            svg_path,
            svg::draw_placement(&title, &trace, &comparison, &addresses)?,
        )
        .with_context(|| format!("cannot write {}", svg_path.display()))?;
    }

    let replay_on_device =
        |capacity| device::replay_trace(&trace, capacity, args.repeat.get(), args.touch);
    // The simulation is reported even if the arena fails, since it gives a capacity that works.
    let (arena, result) = match args.capacity.map(replay_on_device).transpose() {
        Ok(arena) => (arena, Ok(())),
        Err(error) => (None, Err(error)),
    };
    let failure = result.as_ref().err().map(|error| format!("{error:#}"));
    let report = Report::new(&trace, comparison, arena, failure);
    if args.json {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        write!(io::stdout(), "{report}")?;
    }
    result
}
