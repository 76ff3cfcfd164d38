//! The results, as text and as JSON.

use std::fmt::{self, Display, Formatter};

use bytesize::ByteSize;
use clarena::internals::trace::Trace;
use serde::Serialize;

use super::device::ArenaRun;
use super::simulation::Comparison;

#[derive(Serialize)]
pub struct Report {
    buffers: usize,
    peak_bytes: u64,
    peak_step: i64,
    #[serde(flatten)]
    comparison: Comparison,
    arena: Option<ArenaRun>,
    /// Why the real arena did not complete the trace.
    failure: Option<String>,
}

impl Report {
    pub fn new(
        trace: &Trace,
        comparison: Comparison,
        arena: Option<ArenaRun>,
        failure: Option<String>,
    ) -> Self {
        Self {
            buffers: trace.rows.len(),
            peak_bytes: trace.peak.bytes,
            peak_step: trace.peak.step,
            comparison,
            arena,
            failure,
        }
    }

    fn format_with_peak_ratio(&self, bytes: u64) -> String {
        let ratio = bytes as f64 / self.peak_bytes as f64;
        format!("{:>11}  {ratio:.3}x peak", format_bytes(bytes))
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let comparison = &self.comparison;
        write_row(f, "Buffers", format!("{:>11}", self.buffers))?;
        let peak = format!(
            "{:>11}  at step {}",
            format_bytes(self.peak_bytes),
            self.peak_step
        );
        write_row(f, "Peak live", peak)?;
        if let Some(arena) = &comparison.arena {
            for (label, bytes) in [
                ("Minimum capacity", arena.least_capacity_bytes),
                ("Full speed from", arena.no_move_capacity_bytes),
            ] {
                // `--capacity` is exact, because the rounded value may be too small.
                write_row(
                    f,
                    label,
                    format!("{}  --capacity {bytes}", self.format_with_peak_ratio(bytes)),
                )?;
            }
            let (bytes, with_files) = (
                arena.recommended_capacity_bytes,
                arena.recommended_capacity_with_files_bytes,
            );
            write_row(
                f,
                "Recommended",
                format!(
                    "{}  Arena::new({bytes})",
                    self.format_with_peak_ratio(bytes)
                ),
            )?;
            if let Some(with_files) = with_files.filter(|&with_files| with_files > bytes) {
                let note = "on a device that copies the files of `load_file`";
                write_row(
                    f,
                    "  with files",
                    format!(
                        "{:>11}  Arena::new({with_files}) {note}",
                        format_bytes(with_files)
                    ),
                )?;
            }
        }

        writeln!(f, "\nRequired capacity by strategy (simulated)")?;
        let baselines = [
            ("  first-fit", &comparison.first_fit),
            ("  buddy", &comparison.buddy),
        ];
        let default = comparison
            .arena
            .iter()
            .map(|arena| ("  default", &arena.default));
        for (label, placement) in baselines.into_iter().chain(default) {
            let (required, ns) = (
                self.format_with_peak_ratio(placement.needs_bytes),
                placement.ns_per_operation,
            );
            write_row(f, label, format!("{required}  {ns:.0} ns per operation"))?;
        }
        self.arena
            .as_ref()
            .map_or(Ok(()), |run| write!(f, "\n{run}"))
    }
}

impl Display for ArenaRun {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let (hits, request_count) = (self.hits, self.hits + self.misses);
        let percent = 100.0 * hits as f64 / request_count as f64;
        writeln!(f, "Completed on {}", self.device)?;
        write_row(f, "  capacity", format_bytes(self.capacity_bytes))?;
        write_row(f, "  passes", self.passes)?;
        write_row(
            f,
            "  time",
            format!("{:.0} ns per operation", self.ns_per_operation),
        )?;
        write_row(
            f,
            "  handles reused",
            format!("{hits} of {request_count} ({percent:.1}%)"),
        )?;
        let (total, last_pass) = (
            format_bytes(self.wrapped_bytes),
            format_bytes(self.wrapped_in_last_pass_bytes),
        );
        write_row(
            f,
            "  new segments",
            format!("{total}, of which {last_pass} in the last pass"),
        )?;
        let total = format_bytes(self.committed_on_demand_bytes);
        let last_pass = format_bytes(self.committed_in_last_pass_bytes);
        write_row(
            f,
            "  fresh pages",
            format!("{total}, of which {last_pass} in the last pass"),
        )
    }
}

fn write_row(f: &mut Formatter, label: &str, value: impl Display) -> fmt::Result {
    writeln!(f, "{label:<18}{value}")
}

pub fn format_bytes(bytes: u64) -> String {
    format!("{:.2}", ByteSize(bytes).display())
}
