//! `FirstFit` and `Buddy` against other offset allocators. An operation is one allocation or one
//! free.

mod allocators;
mod churn;
mod replay;

use std::time::Duration;

use anyhow::Result;
use clarena::placement::{Buddy, FirstFit};

use crate::harness::{BenchmarkCase, Harness, Target};
use crate::traces::Trace;
use allocators::{Allocator, BuddySystem, OffsetAllocator, RangeAlloc, Vma, Xalloc};
use churn::Churn;
use replay::Replay;

/// A sequence of requests that any allocator can be timed on.
trait Workload {
    fn create_case<A: Allocator>(&self) -> BenchmarkCase<'_>;
}

/// One of clarena's allocators, with its baselines.
#[derive(Clone, Copy, Debug)]
enum Family {
    FirstFit,
    Buddy,
}

impl Family {
    fn create_cases(self, workload: &impl Workload) -> Vec<BenchmarkCase<'_>> {
        match self {
            Self::FirstFit => vec![
                workload.create_case::<FirstFit>(),
                workload.create_case::<Xalloc>(),
                workload.create_case::<OffsetAllocator>(),
                workload.create_case::<RangeAlloc>(),
                workload.create_case::<Vma>(),
            ],
            Self::Buddy => vec![
                workload.create_case::<Buddy>(),
                workload.create_case::<BuddySystem>(),
            ],
        }
    }
}

/// Runs the placement tables.
pub fn run(harness: &Harness, traces: &[Trace], seed: u64) -> Result<()> {
    let replays: Vec<_> = traces.iter().map(Replay::new).collect::<Result<_>>()?;
    for (family, churn_target) in [(Family::FirstFit, 1.0), (Family::Buddy, 2.0)] {
        let mut table =
            harness.create_table(&format!("{family:?} on traces"), Target::GeometricMean(2.0));
        for (trace, replay) in traces.iter().zip(&replays) {
            table.measure_row(&trace.name, || Ok(family.create_cases(replay)))?;
        }
        table.print();

        let mut table = harness
            .create_table(
                &format!("{family:?} on churn"),
                Target::EachRow(churn_target),
            )
            .with_duration_per_case(Duration::from_millis(300));
        for live_count in [1_000, 100_000] {
            let churn = Churn::new(live_count, seed);
            table.measure_row(&format!("{live_count} live"), || {
                Ok(family.create_cases(&churn))
            })?;
        }
        table.print();
    }
    Ok(())
}
