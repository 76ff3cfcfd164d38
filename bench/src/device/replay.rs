//! Traces through `sub_buffer` and drop. An operation is one allocation or one free.

use std::cell::LazyCell;
use std::time::Duration;

use anyhow::Result;
use clarena::DeviceInfo;

use super::counts;
use super::fixture::{Fixture, HostAccess, KernelAccess, Work};
use super::requirements::MemoryRequirements;
use crate::harness::{BenchmarkCase, Harness, Table, Target};
use crate::traces::Trace;

const NOTE: &str =
    "An operation is an allocation or a free. Counts are per pass, from the fourth on.";

const NO_WORK: Work = Work {
    host: HostAccess::None,
    kernel: KernelAccess::None,
};
const WRITE: Work = Work {
    host: HostAccess::WriteAll,
    kernel: KernelAccess::None,
};
const WRITE_AND_LAUNCH: Work = Work {
    host: HostAccess::WriteAll,
    kernel: KernelAccess::OneByte,
};

pub fn run(harness: &Harness, device: &DeviceInfo, traces: &[MemoryRequirements]) -> Result<()> {
    let fixture = LazyCell::new(Fixture::new);
    let create_table = |title, target| {
        let table = harness.create_table(title, target).with_note(NOTE);
        table.with_duration_per_case(Duration::from_millis(200))
    };
    // The baseline is a pool if `work` uses the buffers, as a real program's would be, and
    // otherwise the driver.
    let measure_row =
        |table: &mut Table, name: &str, requirements: &MemoryRequirements, capacity, work| {
            let baseline_bytes = if work == NO_WORK {
                requirements.peak_bytes
            } else {
                requirements.pool.bytes
            };
            if let Some(reason) = requirements.get_skip_reason(device, capacity + baseline_bytes) {
                table.skip_row(name, &reason);
                return Ok(());
            }
            table.measure_row(name, || {
                let arena_case = create_arena_case(&fixture, &requirements.trace, capacity, work)?;
                let baseline = match work {
                    NO_WORK => create_driver_case(&fixture, &requirements.trace),
                    _ => create_pool_case(&fixture, requirements, work),
                };
                Ok(vec![arena_case, baseline])
            })
        };

    let (driver_target, pool_target) = (
        if device.is_cpu { 2.0 } else { 40.0 },
        Target::WITHIN_TEN_PERCENT,
    );
    for (title, target, work) in [
        ("Replay of requests", driver_target, NO_WORK),
        ("Replay with writes", pool_target, WRITE),
        (
            "Replay with a write, then a kernel",
            pool_target,
            WRITE_AND_LAUNCH,
        ),
    ] {
        let mut table = create_table(title, Target::GeometricMean(target));
        for requirements in traces {
            measure_row(
                &mut table,
                &requirements.trace.name,
                requirements,
                requirements.get_recommended_capacity(),
                work,
            )?;
        }
        table.print();
    }

    let mut table = create_table("Replay at rising capacities", Target::None);
    for requirements in select_most_fragmented(traces) {
        for capacity in requirements.list_capacities() {
            let name = format!(
                "{}, {:.2}x peak, {:.2}x high-water mark",
                requirements.trace.name,
                capacity as f64 / requirements.page_aligned_peak_bytes as f64,
                capacity as f64 / requirements.high_water_mark_bytes as f64
            );
            measure_row(&mut table, &name, requirements, capacity, NO_WORK)?;
        }
    }
    table.print();
    Ok(())
}

/// Returns the three traces with the lowest ratio of peak to high-water mark.
fn select_most_fragmented(
    traces: &[MemoryRequirements],
) -> impl Iterator<Item = &MemoryRequirements> {
    let mut traces: Vec<_> = traces.iter().collect();
    traces.sort_by_key(|requirements| {
        1000 * requirements.page_aligned_peak_bytes as u64
            / requirements.high_water_mark_bytes as u64
    });
    traces.into_iter().take(3)
}

fn create_arena_case<'a>(
    fixture: &'a Fixture,
    trace: &'a Trace,
    capacity: usize,
    work: Work,
) -> Result<BenchmarkCase<'a>> {
    let allocator = fixture.create_arena(capacity)?;
    let arena = allocator.0.clone();
    if work == NO_WORK {
        // The same minimal loop as the baseline's.
        let pass = trace.create_replayer(move |bytes| allocator.0.sub_buffer(bytes).unwrap(), drop);
        return Ok(counts::create_arena_case(&arena, pass));
    }
    Ok(counts::create_arena_case(
        &arena,
        fixture.create_pass(allocator, trace, work),
    ))
}

fn create_driver_case<'a>(fixture: &'a Fixture, trace: &'a Trace) -> BenchmarkCase<'a> {
    let pass = trace.create_replayer(|bytes| fixture.driver.create_buffer(bytes), drop);
    counts::create_driver_case(trace.events.len() / 2, pass)
}

fn create_pool_case<'a>(
    fixture: &'a Fixture,
    requirements: &'a MemoryRequirements,
    work: Work,
) -> BenchmarkCase<'a> {
    let pass = fixture.create_pass(fixture.create_pool(), &requirements.trace, work);
    counts::create_warmed_up_case("pool", pass).with_metrics(|_| {
        let peak_ratio = requirements.pool.bytes as f64 / requirements.peak_bytes as f64;
        vec![
            (
                "Pool's total objects",
                requirements.pool.buffer_count.to_string(),
            ),
            ("Pool over peak", format!("{peak_ratio:.2}x")),
        ]
    })
}
