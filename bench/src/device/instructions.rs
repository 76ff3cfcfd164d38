//! Counts the arena's own instructions per buffer, by running this program again under callgrind.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clarena::{Backing, Buffer, Kernel};

use super::allocators::{Allocator, ArenaAllocator};
use super::counts;
use super::fixture::{Fixture, HostAccess, KernelAccess, Work};
use super::requirements::MemoryRequirements;
use crate::traces::Trace;

/// Set for the process under callgrind, to the index of its trace.
const TRACE_INDEX_VARIABLE: &str = "CLARENA_BENCH_COUNTED_TRACE";

/// A short trace is repeated up to this many buffers, so that amortised work is counted.
const MIN_BUFFER_COUNT: usize = 2048;

/// Callgrind collects only inside these functions, which it finds by their names.
mod counted {
    use super::*;

    #[inline(never)]
    pub fn allocate_buffer(allocator: &ArenaAllocator, bytes: usize) -> Buffer {
        allocator.allocate(bytes)
    }

    /// # Safety
    /// `item_count` work-items of `kernel` stay within `buffer`.
    #[inline(never)]
    pub unsafe fn launch_kernel(
        allocator: &ArenaAllocator,
        kernel: &Kernel,
        buffer: &mut Buffer,
        item_count: usize,
    ) {
        // SAFETY: `item_count` work-items stay within `buffer`, as this function's contract
        // requires.
        unsafe { allocator.launch(kernel, buffer, item_count) };
    }

    #[inline(never)]
    pub fn drop_buffer(buffer: Buffer) {
        drop(buffer);
        // Keeps the compiler from merging this function with `Buffer`'s drop glue.
        black_box(());
    }
}

struct CountedAllocator(ArenaAllocator);

impl Allocator for CountedAllocator {
    type Buffer = Buffer;

    fn allocate(&self, bytes: usize) -> Buffer {
        counted::allocate_buffer(&self.0, bytes)
    }

    fn free(&self, buffer: Buffer) {
        counted::drop_buffer(buffer);
    }

    fn write_pages(&self, buffer: &mut Buffer, bytes: usize) {
        self.0.write_pages(buffer, bytes);
    }

    fn read_pages(&self, buffer: &Buffer, bytes: usize) {
        self.0.read_pages(buffer, bytes);
    }

    unsafe fn launch(&self, kernel: &Kernel, buffer: &mut Buffer, item_count: usize) {
        // SAFETY: `item_count` work-items stay within `buffer`, as this function's contract
        // requires.
        unsafe { counted::launch_kernel(&self.0, kernel, buffer, item_count) };
    }
}

/// Prints a row for each trace whose name contains `filter`, and leaves its callgrind output in
/// `output_directory`.
pub fn count_instructions(traces: &[Trace], filter: &str, output_directory: &Path) -> Result<()> {
    if let Ok(index) = env::var(TRACE_INDEX_VARIABLE) {
        return replay_trace(&MemoryRequirements::from_trace(
            &traces[index.parse::<usize>()?],
        ));
    }
    let is_selected = |trace: &Trace| trace.name.to_lowercase().contains(&filter.to_lowercase());
    ensure!(
        traces.iter().any(is_selected),
        "no trace's name contains {filter:?}"
    );
    fs::create_dir_all(output_directory)?;
    let device = clarena::default_device()?;
    println!(
        "Per buffer with a kernel, from the fourth pass, on {} ({}).\n",
        device.name, device.driver
    );
    println!(
        "| | Own instructions | Inside OpenCL | `clGetEventInfo` calls | `clFlush` calls | Callgrind's output |"
    );
    println!("|---|--:|--:|--:|--:|---|");
    let mut own_counts = Vec::new();
    for (index, trace) in traces
        .iter()
        .enumerate()
        .filter(|(_, trace)| is_selected(trace))
    {
        let requirements = MemoryRequirements::from_trace(trace);
        let name = &requirements.trace.name;
        if let Some(reason) =
            requirements.get_skip_reason(&device, requirements.get_recommended_capacity())
        {
            println!("| {name} | | | | | Skipped: {reason} |");
            continue;
        }
        let stem = name.replace(|character: char| !character.is_alphanumeric(), "-");
        let output_path = output_directory.join(format!("callgrind.out.{stem}"));
        let profile = run_callgrind(index, &output_path)?;
        let launch_count = profile.get_call_count("clEnqueueNDRangeKernel");
        let expected_count = get_pass_count(trace) * get_buffer_count(trace);
        ensure!(
            launch_count == expected_count as u64,
            "{} has {launch_count} launches, expected {expected_count}",
            output_path.display()
        );
        let [own, opencl, queries, flushes] = [
            profile.total_instructions - profile.opencl_instructions,
            profile.opencl_instructions,
            profile.get_call_count("clGetEventInfo"),
            profile.get_call_count("clFlush"),
        ]
        .map(|count| count as f64 / launch_count as f64);
        let path = output_path.display();
        println!("| {name} | {own:.0} | {opencl:.0} | {queries:.4} | {flushes:.4} | {path} |");
        own_counts.push(own);
    }
    if own_counts.len() > 1 {
        let log_sum: f64 = own_counts.iter().map(|count| count.ln()).sum();
        let mean = (log_sum / own_counts.len() as f64).exp();
        println!("| **geometric mean** | {mean:.0} | | | | |");
    }
    Ok(())
}

fn get_buffer_count(trace: &Trace) -> usize {
    trace.events.len() / 2
}

fn get_pass_count(trace: &Trace) -> usize {
    MIN_BUFFER_COUNT.div_ceil(get_buffer_count(trace))
}

fn replay_trace(requirements: &MemoryRequirements) -> Result<()> {
    let fixture = Fixture::new();
    let allocator = fixture.create_arena(requirements.get_recommended_capacity())?;
    if allocator.0.backing() == Backing::Heap {
        let name = &requirements.trace.name;
        eprintln!(
            "{name} has the heap backing: valgrind's address space cannot hold a reservation"
        );
    }
    let work = Work {
        host: HostAccess::None,
        kernel: KernelAccess::OneByte,
    };
    let mut pass = fixture.create_pass(CountedAllocator(allocator), &requirements.trace, work);
    counts::warm_up(&mut pass);
    run_steady_state_passes(&mut pass, get_pass_count(&requirements.trace));
    Ok(())
}

/// Callgrind resets its counts when this function is entered.
#[inline(never)]
fn run_steady_state_passes(pass: &mut dyn FnMut() -> usize, pass_count: usize) {
    for _ in 0..pass_count {
        pass();
    }
}

fn run_callgrind(trace_index: usize, output_path: &Path) -> Result<Profile> {
    let status = Command::new("valgrind")
        .args(["--tool=callgrind", "--quiet", "--fair-sched=yes"])
        .args(["--compress-strings=no", "--compress-pos=no"])
        .arg("--toggle-collect=*instructions::counted::*")
        .arg("--zero-before=clarena_bench::device::instructions::run_steady_state_passes")
        .arg(format!("--callgrind-out-file={}", output_path.display()))
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(TRACE_INDEX_VARIABLE, trace_index.to_string())
        .status()
        .context("cannot run valgrind: use scripts/count-instructions")?;
    ensure!(status.success(), "valgrind failed with {status}");
    Profile::parse(&fs::read_to_string(output_path)?)
}

#[derive(Debug, Default, PartialEq)]
struct Profile {
    total_instructions: u64,
    /// Instructions in the ICD loader's entry points, including their callees.
    opencl_instructions: u64,
    opencl_call_counts: BTreeMap<String, u64>,
}

impl Profile {
    /// Reads callgrind's output format, without compression.
    fn parse(text: &str) -> Result<Self> {
        let mut profile = Self::default();
        let (mut caller_object, mut callee_object, mut callee) = ("", "", "");
        let mut lines = text.lines();
        while let Some(line) = lines.next() {
            if let Some(total) = line.strip_prefix("totals: ") {
                profile.total_instructions = total.trim().parse()?;
            }
            match line.split_once('=') {
                Some(("ob", name)) => caller_object = name,
                Some(("cob", name)) => callee_object = name,
                Some(("cfn", name)) => callee = name,
                Some(("calls", call)) => {
                    // A call without a `cob` line stays in the caller's object.
                    let is_to_loader = std::mem::take(&mut callee_object).contains("/libOpenCL.");
                    let cost = lines.next().context("a call has no cost line")?;
                    if is_to_loader && !caller_object.contains(".so") {
                        let call_count = profile.opencl_call_counts.entry(callee.into());
                        *call_count.or_default() += parse_field(call, 0)?;
                        profile.opencl_instructions += parse_field(cost, 1)?;
                    }
                }
                _ => {}
            }
        }
        Ok(profile)
    }

    fn get_call_count(&self, function: &str) -> u64 {
        self.opencl_call_counts.get(function).copied().unwrap_or(0)
    }
}

/// Callgrind omits trailing zeros.
fn parse_field(line: &str, index: usize) -> Result<u64> {
    Ok(line.split(' ').nth(index).map_or(Ok(0), str::parse)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_only_calls_into_the_loader_to_opencl() {
        let text = "ob=/suite\nfn=launch\n1 100\n\
                    cob=/libOpenCL.so.1\ncfn=clFlush\ncalls=2 0\n1 500\n\
                    cfn=check\ncalls=2 0\n1 30\n\
                    cob=/libc.so.6\ncfn=malloc\ncalls=1 0\n1 70\n\
                    ob=/libdriver.so\nfn=flush\ncob=/libOpenCL.so.1\ncfn=clFlush\ncalls=1 0\n1 9\n\
                    totals: 700\n";
        let expected = Profile {
            total_instructions: 700,
            opencl_instructions: 500,
            opencl_call_counts: [("clFlush".into(), 2)].into(),
        };
        assert_eq!(Profile::parse(text).unwrap(), expected);
    }
}
