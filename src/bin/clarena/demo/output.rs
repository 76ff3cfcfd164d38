//! The demo's text output.

use std::io::{Result, Write};

use anstyle::{AnsiColor, Style};
use clarena::DeviceInfo;

use super::MIB;
use super::address_map::RangeKind;
use super::arena_fragmentation::{BLOCK_BYTES, CAPACITY_BYTES, REQUEST_BYTES, RequestResult};
use super::diagram::{self, colorize, draw_cell};
use super::run::RunResult;
use super::sequence::{
    ARENA_BYTES, HOST_BYTES, LARGE_BYTES, LARGE_COUNT, RETAINED_BLOCK_STRIDE, SEPARATOR_BYTES,
    SMALL_BYTES, SMALL_COUNT, Stage, Variant,
};
use super::window::{IS_32_BIT, WINDOW_BYTES};

/// With its label, a row of the window fits 80 columns.
const WINDOW_CELL_BYTES: usize = WINDOW_BYTES.div_ceil(64);
const ARENA_CELL_BYTES: usize = CAPACITY_BYTES / 32;
const BOLD: Style = Style::new().bold();

pub fn print_device(out: &mut dyn Write, device: &DeviceInfo) -> Result<()> {
    let transfer_mode = if device.is_zero_copy() {
        "zero-copy"
    } else {
        "copies host memory"
    };
    writeln!(out, "Device: {} ({transfer_mode})", device.name)
}

pub fn print_skipped_scenario(
    out: &mut dyn Write,
    scenario_number: u8,
    reason: &str,
) -> Result<()> {
    print_heading(out, &format!("Scenario {scenario_number} is skipped"))?;
    writeln!(out, "{reason}")
}

pub fn print_address_space_introduction(out: &mut dyn Write) -> Result<()> {
    print_heading(out, "Scenario 1: the address space fragments")?;
    let (small, separator) = (format_mib(SMALL_BYTES), format_mib(SEPARATOR_BYTES));
    if IS_32_BIT {
        writeln!(
            out,
            "This is a 32-bit process. It fills its address space with mallocs of {separator},\n\
             frees all but one in {RETAINED_BLOCK_STRIDE}, and then uses {SMALL_COUNT} buffers of {small}."
        )?;
    } else {
        writeln!(
            out,
            "A process has {window} of address space, as if 32-bit. It mallocs {host},\n\
             then uses {SMALL_COUNT} buffers of {small}, with a malloc of {separator} after each.",
            window = format_mib(WINDOW_BYTES),
            host = format_mib(HOST_BYTES)
        )?;
    }
    let large = format_mib(LARGE_BYTES);
    writeln!(
        out,
        "It releases those buffers, and requests {LARGE_COUNT} of {large}."
    )?;
    writeln!(
        out,
        "\n  {} malloc   {} buffer   {} arena or driver mapping   {} free   ({} each)",
        draw_cell(RangeKind::Host),
        draw_cell(RangeKind::Buffer),
        draw_cell(RangeKind::Other),
        draw_cell(RangeKind::Free),
        format_mib(WINDOW_CELL_BYTES),
    )
}

pub fn print_run(out: &mut dyn Write, variant: Variant, run: &RunResult) -> Result<()> {
    let title = match variant {
        Variant::Plain => "Plain clCreateBuffer".to_owned(),
        Variant::Control if IS_32_BIT => {
            "Control: the same sequence, but the remaining mallocs are adjacent".to_owned()
        }
        Variant::Control => {
            "Control: the same sequence, but with every malloc made first".to_owned()
        }
        Variant::Arena => format!(
            "clarena: the original sequence, in an arena of {}",
            format_mib(ARENA_BYTES)
        ),
    };
    print_heading(out, &title)?;
    for stage in run.snapshots.chunk_by(|a, b| a.stage == b.stage) {
        let last = &stage[stage.len() - 1];
        let label = match last.stage {
            Stage::Small => format!("{SMALL_COUNT} x {}", format_mib(SMALL_BYTES)),
            Stage::Released => "released".to_owned(),
            Stage::Large => format!("{LARGE_COUNT} x {}", format_mib(LARGE_BYTES)),
        };
        print_row(
            out,
            &label,
            &diagram::draw_row(&last.address_map, WINDOW_CELL_BYTES),
        )?;
    }
    let free_summary = format_free_bytes(run.free_bytes, run.largest_hole_bytes);
    match run.requested_bytes {
        Some(bytes) => {
            print_failed_request(out, bytes, WINDOW_CELL_BYTES)?;
            print_row(out, "available", &free_summary)?;
        }
        None => print_row(out, "remaining", &free_summary)?,
    }
    print_status(
        out,
        run.failure.as_deref(),
        "the kernel's results are correct in every buffer",
    )
}

pub fn print_arena_fragmentation(
    out: &mut dyn Write,
    heap_arena: &RequestResult,
    default_arena: &RequestResult,
) -> Result<()> {
    print_heading(out, "Scenario 2: the arena itself fragments")?;
    writeln!(
        out,
        "An arena of {capacity} is filled with buffers of {block}. Every other one is\n\
         dropped, and the {request} that this frees is requested as one buffer.",
        capacity = format_mib(CAPACITY_BYTES),
        block = format_mib(BLOCK_BYTES),
        request = format_mib(REQUEST_BYTES),
    )?;
    writeln!(
        out,
        "\n  {} alternating small buffers and free ranges   {} buffer   ({} each)",
        diagram::draw_interleaved_cell(),
        draw_cell(RangeKind::Buffer),
        format_mib(ARENA_CELL_BYTES),
    )?;
    print_request_result(out, "A plain arena on one heap block", heap_arena)?;
    let title = "clarena: decommits the free pages, and commits as many at higher addresses";
    print_request_result(out, title, default_arena)
}

fn print_request_result(out: &mut dyn Write, title: &str, result: &RequestResult) -> Result<()> {
    print_heading(out, title)?;
    print_row(
        out,
        "before",
        &diagram::draw_row(&result.before, ARENA_CELL_BYTES),
    )?;
    match &result.after {
        Some(after) => print_row(out, "after", &diagram::draw_row(after, ARENA_CELL_BYTES))?,
        None => print_failed_request(out, result.requested_bytes, ARENA_CELL_BYTES)?,
    }
    let success_message = "a kernel ran on the large buffer, and the others kept their contents";
    print_status(out, result.failure.as_deref(), success_message)
}

pub fn print_non_reproduction(
    out: &mut dyn Write,
    device: &DeviceInfo,
    reason: &str,
) -> Result<()> {
    print_heading(
        out,
        &format!("Scenario 1 does not reproduce on {}", device.name),
    )?;
    writeln!(out, "{reason}")
}

pub fn print_conclusion(out: &mut dyn Write, is_scenario_1_reproduced: bool) -> Result<()> {
    if is_scenario_1_reproduced {
        print_heading(out, "Reproduced and fixed.")
    } else if IS_32_BIT {
        Ok(())
    } else {
        print_heading(out, "Scenario 2 was reproduced and fixed.")
    }
}

fn print_heading(out: &mut dyn Write, title: &str) -> Result<()> {
    writeln!(out, "\n{BOLD}{title}{BOLD:#}")
}

fn print_row(out: &mut dyn Write, label: &str, text: &str) -> Result<()> {
    writeln!(out, "  {label:<12} {text}")
}

fn print_failed_request(out: &mut dyn Write, bytes: usize, cell_bytes: usize) -> Result<()> {
    let request = diagram::draw_failed_request(bytes, cell_bytes);
    print_row(
        out,
        "requested",
        &format!("{request} {}", format_mib(bytes)),
    )
}

fn print_status(out: &mut dyn Write, failure: Option<&str>, success_message: &str) -> Result<()> {
    let (status, detail) = match failure {
        Some(failure) => (colorize("FAILED", AnsiColor::Red), failure),
        None => (colorize("PASSED", AnsiColor::Green), success_message),
    };
    writeln!(out, "  {status}: {}", detail.replace('\n', "\n    "))
}

fn format_free_bytes(free_bytes: usize, largest_free_range_bytes: usize) -> String {
    format!(
        "{} free, largest free range {}",
        format_mib(free_bytes),
        format_mib(largest_free_range_bytes)
    )
}

/// Always uses MiB, so that any two sizes are directly comparable.
fn format_mib(bytes: usize) -> String {
    format!("{} MiB", bytes.saturating_add(MIB / 2) / MIB)
}
