//! Interleaved measurement.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

/// How long a case runs in one round, unless one batch takes longer. A driver's threads alternate
/// between a fast and a slow wake-up mode, and stay in each for longer than this.
const MAX_TIME_SLICE: Duration = Duration::from_millis(2);

/// A column's heading, and its value in one row.
pub type Metric = (&'static str, String);

/// One batch's nanoseconds per operation.
#[derive(Clone, Copy)]
struct Sample {
    nanoseconds: f64,
    /// The elapsed time, if `nanoseconds` is processor time.
    elapsed_nanoseconds: Option<f64>,
}

impl From<f64> for Sample {
    fn from(nanoseconds: f64) -> Self {
        Self {
            nanoseconds,
            elapsed_nanoseconds: None,
        }
    }
}

/// One implementation of a row's workload.
pub struct BenchmarkCase<'a> {
    name: String,
    /// Runs one batch.
    sample: Box<dyn FnMut() -> Sample + 'a>,
    batch_count: usize,
    metrics: Box<dyn FnOnce(usize) -> Vec<Metric> + 'a>,
}

impl<'a> BenchmarkCase<'a> {
    /// `batch` runs some operations and returns their count.
    ///
    /// Each call is one sample, so p99 is that of single operations only if a batch is one
    /// operation. Reading the clock costs tens of nanoseconds, so a batch should take at least 1
    /// µs.
    pub fn new(name: &str, mut batch: impl FnMut() -> usize + 'a) -> Self {
        Self::from_sampler(name, move || {
            let start = Instant::now();
            let operation_count = batch();
            (start.elapsed().as_nanos() as f64 / operation_count as f64).into()
        })
    }

    /// Like [`Self::new`], but measures the processor time of all threads, including the driver's.
    pub fn with_processor_time(name: &str, mut batch: impl FnMut() -> usize + 'a) -> Self {
        Self::from_sampler(name, move || {
            let (processor_start, start) = (cpu_time::ProcessTime::now(), Instant::now());
            let operation_count = batch() as f64;
            Sample {
                elapsed_nanoseconds: Some(start.elapsed().as_nanos() as f64 / operation_count),
                nanoseconds: processor_start.elapsed().as_nanos() as f64 / operation_count,
            }
        })
    }

    /// `operation` returns its own duration, so that it can exclude its set-up.
    pub fn with_own_timer(name: &str, mut operation: impl FnMut() -> Duration + 'a) -> Self {
        Self::from_sampler(name, move || (operation().as_nanos() as f64).into())
    }

    /// Adds columns after the times. `metrics` is called after the last batch, with the batch
    /// count.
    pub fn with_metrics(self, metrics: impl FnOnce(usize) -> Vec<Metric> + 'a) -> Self {
        Self {
            metrics: Box::new(metrics),
            ..self
        }
    }

    fn from_sampler(name: &str, sample: impl FnMut() -> Sample + 'a) -> Self {
        Self {
            name: name.to_owned(),
            sample: Box::new(sample),
            batch_count: 0,
            metrics: Box::new(|_| Vec::new()),
        }
    }

    fn run_batch(&mut self) -> Sample {
        self.batch_count += 1;
        (self.sample)()
    }

    fn run_time_slice(&mut self, time_slice: Duration, samples: &mut Vec<Sample>) {
        // An untimed batch refills the processor's caches after the previous case.
        self.run_batch();
        let start_time = Instant::now();
        loop {
            samples.push(self.run_batch());
            if start_time.elapsed() >= time_slice {
                return;
            }
        }
    }
}

/// A case's nanoseconds per operation.
pub(super) struct Timing {
    pub name: String,
    pub median: f64,
    pub p99: f64,
    /// The median elapsed time, if the other two are processor time.
    pub elapsed_median: Option<f64>,
}

impl Timing {
    fn from_samples(name: String, samples: &[Sample]) -> Self {
        let compute_percentile = |mut times: Vec<f64>, percent: usize| {
            times.sort_by(f64::total_cmp);
            times[(times.len() * percent).div_ceil(100) - 1]
        };
        let times: Vec<_> = samples.iter().map(|sample| sample.nanoseconds).collect();
        let elapsed_times: Option<_> = samples
            .iter()
            .map(|sample| sample.elapsed_nanoseconds)
            .collect();
        Self {
            name,
            median: compute_percentile(times.clone(), 50),
            p99: compute_percentile(times, 99),
            elapsed_median: elapsed_times.map(|times| compute_percentile(times, 50)),
        }
    }
}

/// Runs each case for about `duration_per_case`, with at least one sample per round.
pub(super) fn measure_cases(
    mut cases: Vec<BenchmarkCase>,
    duration_per_case: Duration,
    min_round_count: NonZeroU32,
) -> (Vec<Timing>, Vec<Metric>) {
    let mut samples = vec![Vec::new(); cases.len()];
    let time_slice = MAX_TIME_SLICE.min(duration_per_case / min_round_count.get());
    let (start, total_duration) = (Instant::now(), duration_per_case * cases.len() as u32);
    let mut round = 0;
    while round < min_round_count.get() as usize || start.elapsed() < total_duration {
        for offset in 0..cases.len() {
            let index = (round + offset) % cases.len();
            cases[index].run_time_slice(time_slice, &mut samples[index]);
        }
        round += 1;
    }
    let (mut timings, mut metrics) = (Vec::new(), Vec::new());
    for (case, samples) in cases.into_iter().zip(samples) {
        timings.push(Timing::from_samples(case.name, &samples));
        metrics.extend((case.metrics)(case.batch_count));
    }
    (timings, metrics)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn computes_percentiles_by_nearest_rank() {
        let timing = Timing::from_samples(
            String::new(),
            &(1..=200)
                .rev()
                .map(|time| f64::from(time).into())
                .collect::<Vec<_>>(),
        );
        assert_eq!((timing.median, timing.p99), (100.0, 198.0));
    }
}
