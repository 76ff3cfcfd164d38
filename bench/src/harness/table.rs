//! Tables of timings, compared with a target speed-up.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::Harness;
use super::chart::ChartBar;
use super::timing::{BenchmarkCase, Metric, Timing, measure_cases};

/// The target speed-up: a baseline's median time divided by clarena's.
#[derive(Clone, Copy)]
pub enum Target {
    /// In every row, against that row's fastest baseline.
    EachRow(f64),
    /// As the geometric mean of the rows, against the baseline that is fastest by that mean.
    GeometricMean(f64),
    /// As the geometric mean of the rows, against each named baseline.
    MeanPerBaseline(&'static [(&'static str, f64)]),
    /// No target: the baseline is only for reference.
    None,
}

impl Target {
    /// The speed-up of a case that takes 10% longer than its baseline.
    pub const WITHIN_TEN_PERCENT: f64 = 1.0 / 1.1;
}

/// Rows that have the same cases and target.
pub struct Table<'a> {
    harness: &'a Harness,
    title: String,
    target: Target,
    duration_per_case: Duration,
    note: String,
    rows: Vec<Row>,
    skipped_rows: Vec<String>,
}

struct Row {
    name: String,
    /// clarena's timing, followed by those of the baselines.
    timings: Vec<Timing>,
    metrics: Vec<Metric>,
    /// The index in `timings` of the baseline to compare with. `None` selects the fastest.
    baseline_index: Option<usize>,
}

impl<'a> Table<'a> {
    pub(super) fn new(harness: &'a Harness, title: &str, target: Target) -> Self {
        Self {
            harness,
            title: title.to_owned(),
            target,
            duration_per_case: Duration::from_millis(100),
            note: String::new(),
            rows: Vec::new(),
            skipped_rows: Vec::new(),
        }
    }

    /// Sets how long each case runs in each row. The default is 100 ms.
    pub fn with_duration_per_case(self, duration_per_case: Duration) -> Self {
        Self {
            duration_per_case,
            ..self
        }
    }

    /// Sets the text that is printed above the rows.
    pub fn with_note(self, note: &str) -> Self {
        Self {
            note: format!(" {note}"),
            ..self
        }
    }

    /// Records why a row cannot be measured, if the filter selects it.
    pub fn skip_row(&mut self, name: &str, reason: &str) {
        if self.harness.select_row(&self.title, name) {
            self.skipped_rows.push(format!("Skipped {name}: {reason}."));
        }
    }

    /// Measures a row, if the filter selects it. The first case is clarena's, and the others are
    /// baselines.
    pub fn measure_row<'c>(
        &mut self,
        name: &str,
        create_cases: impl FnOnce() -> Result<Vec<BenchmarkCase<'c>>>,
    ) -> Result<()> {
        if !self.harness.select_row(&self.title, name) {
            return Ok(());
        }
        let cases = create_cases()?;
        ensure!(cases.len() >= 2, "row {name:?} has no baseline");
        let (timings, metrics) =
            measure_cases(cases, self.duration_per_case, self.harness.min_round_count);
        let row = Row {
            name: name.to_owned(),
            timings,
            metrics,
            baseline_index: None,
        };
        ensure!(
            self.rows
                .iter()
                .all(|other| other.list_case_names().eq(row.list_case_names())),
            "row {name:?} has different cases from the other rows of {:?}",
            self.title
        );
        self.rows.push(row);
        Ok(())
    }

    /// Prints the table as Markdown, unless it is empty.
    pub fn print(self) {
        if self.rows.is_empty() && self.skipped_rows.is_empty() {
            return;
        }
        println!("### {}\n", self.title);
        self.print_rows();
        self.skipped_rows
            .iter()
            .for_each(|line| println!("{line}\n"));
    }

    fn print_rows(&self) {
        let Some(first_row) = self.rows.first() else {
            return;
        };
        let headings = first_row.metrics.iter().map(|metric| metric.0);
        let columns: Vec<_> = first_row.list_case_names().chain(headings).collect();
        println!("Time per operation: median (p99).{}\n", self.note);
        println!("| | {} | Speed-up | Target |", columns.join(" | "));
        println!("|---|{}---|---|", "--:|".repeat(columns.len()));
        match self.target {
            Target::EachRow(target) => self
                .rows
                .iter()
                .for_each(|row| self.print_row_with_target(row, target)),
            Target::None => self.rows.iter().for_each(|row| row.print(None)),
            Target::GeometricMean(target) => {
                self.rows.iter().for_each(|row| row.print(None));
                self.print_row_with_target(&Row::compute_geometric_mean(&self.rows), target);
            }
            Target::MeanPerBaseline(targets) => {
                self.rows.iter().for_each(|row| row.print(None));
                for &(baseline, target) in targets {
                    let mut mean = Row::compute_geometric_mean(&self.rows);
                    let baseline_index = mean.list_case_names().position(|name| name == baseline);
                    mean.baseline_index = baseline_index;
                    if mean.baseline_index.is_some() {
                        self.print_row_with_target(&mean, target);
                    }
                }
            }
        }
        println!();
        Row::compute_geometric_mean(&self.rows).print_elapsed_speed_ups();
    }

    fn print_row_with_target(&self, row: &Row, target: f64) {
        row.print(Some(target));
        self.harness.chart_bars.borrow_mut().push(ChartBar {
            table: self.title.clone(),
            row: row.name.replace('*', ""),
            speed_up: row.compute_speed_up().1,
        });
    }
}

impl Row {
    fn compute_geometric_mean(rows: &[Row]) -> Row {
        let mean = |column: usize, get_statistic: fn(&Timing) -> f64| {
            let logs = rows
                .iter()
                .map(|row| get_statistic(&row.timings[column]).ln());
            (logs.sum::<f64>() / rows.len() as f64).exp()
        };
        let timings = rows[0]
            .list_case_names()
            .enumerate()
            .map(|(column, name)| Timing {
                name: name.to_owned(),
                median: mean(column, |timing| timing.median),
                p99: mean(column, |timing| timing.p99),
                elapsed_median: (rows[0].timings[column].elapsed_median)
                    .map(|_| mean(column, |timing| timing.elapsed_median.unwrap_or(f64::NAN))),
            });
        let blanks = rows[0]
            .metrics
            .iter()
            .map(|metric| (metric.0, String::new()));
        Row {
            metrics: blanks.collect(),
            baseline_index: None,
            name: "**geometric mean**".to_owned(),
            timings: timings.collect(),
        }
    }

    /// Prints nothing unless the row's timings are processor time.
    fn print_elapsed_speed_ups(&self) {
        let format_speed_up = |baseline: &Timing| {
            let speed_up = baseline.elapsed_median? / self.timings[0].elapsed_median?;
            Some(format!("{speed_up:.2}x {}", baseline.name))
        };
        let speed_ups: Option<Vec<_>> = self.timings[1..].iter().map(format_speed_up).collect();
        if let Some(speed_ups) = speed_ups {
            println!(
                "In elapsed time, as geometric means: {}.\n",
                speed_ups.join(", ")
            );
        }
    }

    fn list_case_names(&self) -> impl Iterator<Item = &str> {
        self.timings.iter().map(|timing| timing.name.as_str())
    }

    /// Returns the baseline's name, and clarena's speed-up over it.
    fn compute_speed_up(&self) -> (&str, f64) {
        let baselines = self.timings[1..].iter();
        let fastest = baselines
            .min_by(|a, b| a.median.total_cmp(&b.median))
            .expect("every row has a baseline");
        let baseline = self
            .baseline_index
            .map_or(fastest, |index| &self.timings[index]);
        (&baseline.name, baseline.median / self.timings[0].median)
    }

    fn print(&self, target: Option<f64>) {
        print!("| {} ", self.name);
        for timing in &self.timings {
            print!(
                "| {} ({}) ",
                format_nanoseconds(timing.median),
                format_nanoseconds(timing.p99)
            );
        }
        self.metrics
            .iter()
            .for_each(|metric| print!("| {} ", metric.1));
        let (baseline, speed_up) = self.compute_speed_up();
        let target_status = match target {
            Some(target) if speed_up >= target => format!("{target:.2}x: met"),
            Some(target) => format!("{target:.2}x: **not met**"),
            None => String::new(),
        };
        let digits = if speed_up < 0.01 { 5 } else { 2 };
        println!("| {speed_up:.digits$}x {baseline} | {target_status} |");
    }
}

fn format_nanoseconds(nanoseconds: f64) -> String {
    match nanoseconds {
        ..1e3 => format!("{nanoseconds:.1} ns"),
        ..1e6 => format!("{:.1} µs", nanoseconds / 1e3),
        _ => format!("{:.1} ms", nanoseconds / 1e6),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_row(medians: [f64; 3]) -> Row {
        let timings = ["clarena", "steady", "uneven"].into_iter().zip(medians);
        let timings = timings.map(|(name, median)| Timing {
            name: name.into(),
            median,
            p99: median,
            elapsed_median: None,
        });
        Row {
            name: String::new(),
            timings: timings.collect(),
            metrics: Vec::new(),
            baseline_index: None,
        }
    }

    #[test]
    fn compares_mean_with_fastest_overall_baseline() {
        let rows = [create_row([1.0, 4.0, 2.0]), create_row([4.0, 4.0, 32.0])];
        assert_eq!(rows[0].compute_speed_up(), ("uneven", 2.0));
        let mean = Row::compute_geometric_mean(&rows);
        let (baseline, speed_up) = mean.compute_speed_up();
        assert_eq!(baseline, "steady");
        assert!((speed_up - 2.0).abs() < 1e-9);
    }
}
