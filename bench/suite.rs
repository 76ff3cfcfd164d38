//! Runs every benchmark and prints the results as Markdown.

use std::num::NonZeroU32;
use std::path::PathBuf;

use clap::Parser;
use clarena_bench::harness::Harness;
use clarena_bench::{device, placement, traces};

/// Times clarena and its baselines.
#[derive(Parser)]
struct Options {
    /// Run only the rows whose "table/row" name contains this text, in either case
    filter: Option<String>,

    /// Replay the CSV traces (id,lower,upper,size) in this directory instead of the generated ones
    #[arg(long, value_name = "DIR")]
    traces: Option<PathBuf>,

    /// Seed of the generated workloads
    #[arg(long, default_value_t = 1)]
    seed: u64,

    /// Minimum number of interleaved rounds in each row
    #[arg(long, value_name = "COUNT", default_value = "11")]
    rounds: NonZeroU32,

    /// Also draw the speed-ups in this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,

    /// Instead of timing, count instructions on the traces whose name contains FILTER, and write
    /// callgrind's output to this directory
    #[arg(long, value_name = "DIR")]
    count_instructions: Option<PathBuf>,

    /// Cargo passes this to every benchmark.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let harness = Harness::new(options.filter.as_deref(), options.rounds);
    let traces = match &options.traces {
        Some(directory) => traces::read_trace_directory(directory)?,
        None => traces::generate_seeded_traces(options.seed)?,
    };
    if let Some(output_directory) = &options.count_instructions {
        let filter = options.filter.unwrap_or_default();
        return device::count_instructions(&traces, &filter, output_directory);
    }
    placement::run(&harness, &traces, options.seed)?;
    device::run(&harness, &traces, options.seed)?;
    if let Some(path) = options.chart {
        std::fs::write(path, harness.draw_chart())?;
    }
    harness.finish()
}
