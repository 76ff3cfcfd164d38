//! Benchmark cases that also count the objects that they create, since one driver's timings do not
//! show that cost.

use bytesize::ByteSize;
use clarena::{Arena, Stats};

use crate::harness::{BenchmarkCase, Metric};

pub const DRIVER_CASE_NAME: &str = "clCreateBuffer";

/// The passes in which a workload reaches its steady state. They are neither timed nor counted.
const WARM_UP_PASS_COUNT: usize = 3;

/// Formats a table's note, which defines a pass.
pub fn format_pass_note(count: usize, operation_name: &str) -> String {
    format!("Counts are per pass of {count} {operation_name}.")
}

/// Runs the warm-up passes, and returns a case that times the later ones.
pub fn create_warmed_up_case<'a>(
    name: &str,
    mut pass: impl FnMut() -> usize + 'a,
) -> BenchmarkCase<'a> {
    warm_up(&mut pass);
    BenchmarkCase::new(name, pass)
}

pub fn warm_up(pass: &mut impl FnMut() -> usize) {
    for _ in 0..WARM_UP_PASS_COUNT {
        pass();
    }
}

/// Creates a case that reports the mean objects and bytes that `arena` creates per pass.
pub fn create_arena_case<'a>(arena: &Arena, pass: impl FnMut() -> usize + 'a) -> BenchmarkCase<'a> {
    let case = create_warmed_up_case("clarena", pass);
    let (arena, before) = (arena.clone(), arena.stats());
    case.with_metrics(move |pass_count| {
        let after = arena.stats();
        let mean = |get_count: fn(Stats) -> u64| {
            (get_count(after) - get_count(before)) as f64 / pass_count as f64
        };
        vec![
            ("Sub-buffers", format_mean_count(mean(|stats| stats.misses))),
            ("Segments", format_mean_count(mean(|stats| stats.parents))),
            (
                "Segment bytes",
                format_mean_bytes(mean(|stats| stats.wrapped)),
            ),
            (
                "Fresh pages",
                format_mean_bytes(mean(|stats| stats.committed_on_demand)),
            ),
        ]
    })
}

/// Returns a function that takes a pass count, and reports the mean number of segments per pass
/// that were created after this call.
pub fn count_new_segments(count_segments: impl Fn() -> u64) -> impl FnOnce(usize) -> Metric {
    let start_count = count_segments();
    move |pass_count| {
        let new_count = count_segments() - start_count;
        (
            "Segments",
            format_mean_count(new_count as f64 / pass_count as f64),
        )
    }
}

/// Creates the baseline that creates `request_count` OpenCL objects per pass.
pub fn create_driver_case<'a>(
    request_count: usize,
    pass: impl FnMut() -> usize + 'a,
) -> BenchmarkCase<'a> {
    create_warmed_up_case(DRIVER_CASE_NAME, pass)
        .with_metrics(move |_| vec![("Baseline objects", request_count.to_string())])
}

/// Only a mean of exactly zero is formatted as 0.
fn format_mean_count(mean: f64) -> String {
    match mean {
        _ if mean.fract() == 0.0 || mean >= 100.0 => format!("{mean:.0}"),
        ..0.01 => "<0.01".to_owned(),
        _ => format!("{mean:.2}"),
    }
}

fn format_mean_bytes(mean: f64) -> String {
    ByteSize(mean.ceil() as u64).to_string()
}
