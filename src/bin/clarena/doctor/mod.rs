//! `clarena doctor`: reports each device's limits and zero-copy support.
//!
//! Each device gets `measurements`, which include a `timing`, and on request `checks` and a
//! `probe`. They run in child processes, so that a driver that crashes or hangs does not hide the
//! other devices. `layers` checks which OpenCL layers load, and `text` prints the reports.

mod checks;
mod layers;
mod measurements;
mod probe;
mod system;
mod text;
mod timing;

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use clarena::DeviceInfo;
use serde::Serialize;
use serde_json::json;

use crate::subprocess;
use checks::Check;
use measurements::Measurements;
use probe::Probe;

#[derive(clap::Args)]
pub struct Args {
    /// Also check correctness, residency and speed on each device, for a bug report
    #[arg(long)]
    check: bool,

    /// Also measure how much memory each device can allocate and use
    #[arg(long)]
    probe: bool,

    /// Stop the probe at this size, such as 2GiB. It never uses more than half of the host's free
    /// memory
    #[arg(long, value_name = "SIZE", requires = "probe", value_parser = probe::parse_limit)]
    limit: Option<usize>,

    /// Print the results as one JSON object
    #[arg(long)]
    json: bool,

    /// Run as the child process that measures, checks (--check) or probes (--probe) the device with
    /// this index
    #[arg(long, hide = true)]
    child: Option<usize>,
}

/// All the results for one device.
#[derive(Serialize)]
struct DeviceReport {
    /// The value of `CLARENA_DEVICE` that selects this device.
    index: usize,
    name: String,
    driver: String,
    workarounds: Vec<&'static str>,
    kind: DeviceKind,
    /// A card with memory of its own.
    discrete: bool,
    #[serde(flatten)]
    measurements: Measurements,
    checks: Option<Vec<Check>>,
    probe: Option<Probe>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum DeviceKind {
    Gpu,
    Cpu,
    Other,
}

/// Succeeds if any device works, and no check fails.
pub fn run(args: &Args) -> Result<()> {
    if let Some(index) = args.child {
        let (check, probe, limit) = (args.check, args.probe, args.limit);
        return subprocess::run_as_child(move || {
            let devices = clarena::devices()?;
            let device = devices
                .get(index)
                .with_context(|| format!("the child process found no device with index {index}"))?;
            match (check, probe) {
                (true, _) => checks::run_in_child(device),
                (_, true) => probe::run_in_child(device, limit),
                _ => measurements::run_in_child(device),
            }
        });
    }

    let mut out = io::stdout();
    let layer_paths = layers::list_configured_paths();
    let devices = clarena::devices()?;
    let layers: Vec<_> = layer_paths
        .iter()
        .map(|path| layers::inspect_layer(path))
        .collect();
    let system = system::describe_system();
    if args.check && !args.json {
        writeln!(out, "{system}\n")?;
    }
    if !args.json {
        text::print_layers(&mut out, &layers)?;
    }
    let mut reports = Vec::new();
    for (index, device) in devices.into_iter().enumerate() {
        let report = build_report(index, device, args)?;
        if !args.json {
            text::print_device(&mut out, &report)?;
        }
        reports.push(report);
    }
    if args.json {
        let results = json!({ "system": system, "devices": reports, "layers": layers });
        writeln!(out, "{results:#}")?;
    } else {
        text::print_timings(&mut out, &reports)?;
    }
    let has_working_device = reports
        .iter()
        .any(|report| report.measurements.failure.is_none());
    ensure!(has_working_device, "no device works");
    let mut checks = reports
        .iter()
        .flat_map(|report| report.checks.iter().flatten());
    ensure!(checks.all(|check| check.passed), "a check failed");
    Ok(())
}

fn build_report(index: usize, device: DeviceInfo, args: &Args) -> Result<DeviceReport> {
    let create_command = |options: &[&str]| -> Result<_> {
        let mut command = subprocess::create_command()?;
        command
            .args(["doctor", "--child", &index.to_string()])
            .args(options);
        Ok(command)
    };
    let measurements = Measurements::from(subprocess::run_child(&mut create_command(&[])?)?);

    let (mut checks, mut probe) = (None, None);
    if args.check && measurements.failure.is_none() {
        checks = Some(checks::collect_checks(subprocess::run_child(
            &mut create_command(&["--check"])?,
        )?));
    }
    if args.probe && measurements.failure.is_none() {
        let mut command = create_command(&["--probe"])?;
        command.args(args.limit.map(|bytes| format!("--limit={bytes}")));
        probe = Some(Probe::from(subprocess::run_child(&mut command)?));
    }
    let workarounds = clarena::internals::get_workarounds(&device).iter_names();
    Ok(DeviceReport {
        index,
        workarounds: workarounds.map(|(name, _)| name).collect(),
        kind: match (device.is_gpu, device.is_cpu) {
            (true, _) => DeviceKind::Gpu,
            (_, true) => DeviceKind::Cpu,
            _ => DeviceKind::Other,
        },
        discrete: device.is_discrete,
        name: device.name,
        driver: device.driver,
        measurements,
        checks,
        probe,
    })
}
