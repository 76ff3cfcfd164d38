//! Prints the device reports as text.

use std::fmt::Display;
use std::io::{Result, Write};

use bytesize::ByteSize;

use super::layers::{Layer, Status};
use super::measurements::Sharing;
use super::probe::StopReason;
use super::timing::{MemoryKind, Timing};
use super::{DeviceKind, DeviceReport};

pub(super) fn print_layers(out: &mut impl Write, layers: &[Layer]) -> Result<()> {
    for layer in layers {
        writeln!(out, "Layer {}", layer.path)?;
        writeln!(
            out,
            "  {:<22}{}",
            "loads",
            describe_layer_status(layer.status)
        )?;
        if let Some(error) = &layer.error {
            writeln!(out, "  {:<22}{error}", "linker's error")?;
        }
        writeln!(out)?;
    }
    Ok(())
}

pub(super) fn print_device(out: &mut impl Write, device: &DeviceReport) -> Result<()> {
    writeln!(out, "Device {}: {}", device.index, device.name)?;
    let mut print_row = |name: &str, value: &dyn Display| writeln!(out, "  {name:<22}{value}");
    let is_zero_copy =
        (device.measurements.sharing.as_ref()).is_some_and(|sharing| sharing.zero_copy);
    let kind = match (device.discrete, is_zero_copy) {
        (true, true) => "a discrete card, which reads host memory across the bus",
        (true, false) => "a discrete card",
        (false, _) => describe_kind(device.kind),
    };
    print_row("kind", &kind)?;
    print_row("driver", &device.driver)?;
    for (index, name) in device.workarounds.iter().enumerate() {
        print_row(if index == 0 { "workarounds" } else { "" }, name)?;
    }
    if let Some(limits) = &device.measurements.limits {
        let (constant_size, argument_count) =
            (ByteSize(limits.constant_bytes), limits.constant_args);
        print_row("memory", &to_byte_size(limits.memory_bytes))?;
        print_row(
            "largest allocation",
            &to_byte_size(limits.max_allocation_bytes),
        )?;
        print_row(
            "constant memory",
            &format!("{constant_size}, {argument_count} arguments"),
        )?;
        print_row("local memory", &ByteSize(limits.local_bytes))?;
        print_row("work-group size", &limits.work_group_items)?;
        print_row("alignment", &to_byte_size(limits.alignment_bytes))?;
        print_row(
            "recommended capacity",
            &to_byte_size(limits.recommended_capacity_bytes),
        )?;
    }
    if let Some(timing) = &device.measurements.timing {
        print_row("default backing", &describe_memory(timing.backing))?;
    }
    if let Some(sharing) = &device.measurements.sharing {
        print_row("zero-copy", &describe_sharing(sharing))?;
    }
    if let Some(other) = &device.measurements.other_backing {
        print_row("on the other backing", &describe_sharing(&other.sharing))?;
        if let Some(failure) = &other.failure {
            print_row("other backing's error", failure)?;
        }
    }
    for check in device.checks.iter().flatten() {
        let status = if check.passed { "ok" } else { "FAILED" };
        print_row(&check.name, &format!("{status}: {}", check.detail))?;
    }
    if let Some(failure) = &device.measurements.failure {
        print_row("error", failure)?;
    }
    if let Some(probe) = &device.probe {
        let (total_size, largest_size) = (
            to_byte_size(probe.usable_bytes),
            to_byte_size(probe.largest_buffer_bytes),
        );
        print_row(
            "probe allocated",
            &format!("{total_size} at once, {largest_size} in one buffer"),
        )?;
        print_row("probe stopped at", &describe_stop_reason(probe.stopped_by))?;
        if let Some(failure) = &probe.failure {
            print_row("probe's error", failure)?;
        }
    }
    writeln!(out)
}

pub(super) fn print_timings(out: &mut impl Write, devices: &[DeviceReport]) -> Result<()> {
    for device in devices {
        let (Some(timing), Some(sharing)) =
            (&device.measurements.timing, &device.measurements.sharing)
        else {
            continue;
        };
        let frame = to_byte_size(timing.frame_bytes);
        writeln!(out, "A frame of {frame} to {} and back:", device.name)?;
        writeln!(out, "  {}", format_comparison(timing, sharing))?;
        if let Some(other) = &device.measurements.other_backing
            && let Some(other_timing) = &other.timing
        {
            let frame = (other_timing.frame_bytes != timing.frame_bytes)
                .then(|| to_byte_size(other_timing.frame_bytes));
            let suffix = frame.map_or(String::new(), |frame| format!(", for {frame}"));
            writeln!(
                out,
                "  {}{suffix}",
                format_comparison(other_timing, &other.sharing)
            )?;
        }
        if !matches!(device.kind, DeviceKind::Gpu) {
            let kind = describe_kind(device.kind);
            writeln!(
                out,
                "  This is {kind}, so the timing does not predict a GPU's."
            )?;
        }
    }
    Ok(())
}

fn format_comparison(timing: &Timing, sharing: &Sharing) -> String {
    let (copy_ms, arena_ms) = (timing.copy_seconds * 1e3, timing.arena_seconds * 1e3);
    let (memory, speed_up) = (describe_memory(timing.backing), copy_ms / arena_ms);
    let transfer_mode = if sharing.zero_copy {
        format!("zero-copy in {memory}")
    } else {
        format!("in {memory}, which this device copies too")
    };
    format!(
        "{copy_ms:.2} ms with copies, {arena_ms:.2} ms {transfer_mode}: {speed_up:.1}x the speed"
    )
}

fn describe_sharing(sharing: &Sharing) -> String {
    let answer = if sharing.zero_copy { "yes" } else { "no" };
    format!("{answer}: {}", sharing.evidence)
}

fn describe_memory(memory: MemoryKind) -> &'static str {
    match memory {
        MemoryKind::Host => "host memory",
        MemoryKind::Driver => "the driver's memory",
    }
}

fn describe_layer_status(status: Status) -> &'static str {
    match status {
        Status::Loaded => "yes",
        Status::Missing => "no: there is no such file",
        Status::NotALibrary => "no: it is not a library that this system can load",
        Status::NotALayer => "no: the library lacks clGetLayerInfo or clInitLayer",
        Status::Skipped => {
            "no: the OpenCL loader skipped it, or lacks layer support (ocl-icd before 2.3.0)"
        }
        #[cfg(not(unix))]
        Status::Unchecked => "not checked on this system",
    }
}

fn describe_kind(kind: DeviceKind) -> &'static str {
    match kind {
        DeviceKind::Gpu => "a GPU",
        DeviceKind::Cpu => "a CPU device",
        DeviceKind::Other => "a simulator or an accelerator",
    }
}

fn describe_stop_reason(stop_reason: StopReason) -> &'static str {
    match stop_reason {
        StopReason::Refusal => "a failure of the driver or the OS",
        StopReason::SafetyLimit => {
            "the safety limit, half of the host's free memory; no allocation failed"
        }
        StopReason::GivenLimit => "--limit; no allocation failed",
    }
}

fn to_byte_size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::measurements::Measurements;

    #[test]
    fn prints_failed_device_with_its_error() {
        let broken = DeviceReport {
            index: 1,
            name: "Broken".to_owned(),
            driver: String::new(),
            workarounds: Vec::new(),
            kind: DeviceKind::Gpu,
            discrete: false,
            measurements: Measurements {
                failure: Some("it crashed".to_owned()),
                ..Measurements::default()
            },
            checks: None,
            probe: None,
        };
        let mut out = Vec::new();
        print_device(&mut out, &broken).unwrap();
        print_timings(&mut out, &[broken]).unwrap();
        let text = String::from_utf8(out).unwrap();
        assert!(
            text.starts_with("Device 1: Broken") && text.ends_with("it crashed\n\n"),
            "{text}"
        );
    }
}
