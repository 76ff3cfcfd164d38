//! Traces with a kernel on every buffer, in a fixed and in a growing arena, against the driver
//! alone, UMF and a size-class pool.

use std::cell::LazyCell;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use clarena::{Arena, DeviceInfo};

use super::fixture::{Fixture, HostAccess, KernelAccess, Pass, Work};
use super::requirements::MemoryRequirements;
use super::umf::Umf;
use super::{MIB, counts};
use crate::harness::{BenchmarkCase, Harness, Metric, Table, Target, measure_peak_resident_bytes};
use crate::traces::{BERT_BUFFERS_PER_REQUEST, generate_bert_requests};

const NOTE: &str = "An operation is an allocation with a launch, or a free, in processor time of \
                    all threads. Timed kernels touch one byte. Peak resident memory is from \
                    separate passes, whose kernels touch every page and are awaited. Segments are \
                    those created per pass, from the fourth on.";

#[derive(Clone, Copy, PartialEq)]
enum AllocatorKind {
    Arena,
    GrowingArena,
    CApi,
    Driver,
    Umf,
    Pool,
}

impl AllocatorKind {
    const FIXED_AND_BASELINES: &[Self] = &[Self::Arena, Self::Driver, Self::Umf, Self::Pool];
    const FIXED_AND_POOLS: &[Self] = &[Self::Arena, Self::Umf, Self::Pool];
    const GROWING_AND_BASELINES: &[Self] =
        &[Self::GrowingArena, Self::Arena, Self::Umf, Self::Pool];
    const C_API_AND_BASELINES: &[Self] = &[Self::CApi, Self::Driver, Self::Pool];

    /// Returns the headings of this allocator's time and peak resident memory columns.
    fn get_headings(self) -> (&'static str, &'static str) {
        match self {
            Self::Arena => ("clarena", "clarena's memory"),
            Self::GrowingArena => ("growing", "Growing memory"),
            Self::CApi => ("C API", "C API's memory"),
            Self::Driver => (counts::DRIVER_CASE_NAME, "Driver's memory"),
            Self::Umf => ("UMF", "UMF's memory"),
            Self::Pool => ("pool", "Pool's memory"),
        }
    }
}

pub fn run(
    harness: &Harness,
    device: &DeviceInfo,
    traces: &[MemoryRequirements],
    seed: u64,
) -> Result<()> {
    let fixture = LazyCell::new(Fixture::new);
    let traces = &Vec::from_iter(traces)[..];
    let print_table = |table: Table,
                       traces: &[&MemoryRequirements],
                       host,
                       kinds: &[AllocatorKind]|
     -> Result<()> {
        let mut table = table.with_duration_per_case(Duration::from_millis(200));
        if kinds.contains(&AllocatorKind::Umf)
            && let Err(error) = Umf::load(device)
        {
            table.skip_row("UMF", &error.to_string());
        }
        for requirements in traces {
            let name = &requirements.trace.name;
            let growing_bytes = usize::from(kinds == AllocatorKind::GROWING_AND_BASELINES)
                * requirements.get_recommended_capacity();
            let reserved_bytes =
                requirements.get_recommended_capacity() + growing_bytes + requirements.pool.bytes;
            let skip_reason = requirements
                .get_skip_reason(device, reserved_bytes)
                .or_else(|| {
                    let has_driver_case = kinds.contains(&AllocatorKind::Driver);
                    has_driver_case.then(|| requirements.get_in_flight_skip_reason(device))?
                });
            match skip_reason {
                Some(reason) => table.skip_row(name, &reason),
                None => {
                    table.measure_row(name, || create_cases(&fixture, requirements, host, kinds))?
                }
            }
        }
        table.print();
        Ok(())
    };

    let table = harness.create_table("BERT-like requests of random length", Target::None);
    let note = format!("The host writes each request's input and reads its output. {NOTE}");
    let requests: Vec<_> = generate_bert_requests(seed)?
        .iter()
        .map(MemoryRequirements::from_trace)
        .collect();
    let requests = Vec::from_iter(&requests);
    let buffer_count = BERT_BUFFERS_PER_REQUEST;
    print_table(
        table.with_note(&note),
        &requests,
        HostAccess::PerRequest { buffer_count },
        AllocatorKind::FIXED_AND_BASELINES,
    )?;

    let target = Target::MeanPerBaseline(&[
        (counts::DRIVER_CASE_NAME, 2.0),
        ("UMF", 2.0),
        ("pool", 0.87),
    ]);
    let table = harness
        .create_table("Replay with kernels", target)
        .with_note(NOTE);
    print_table(
        table,
        traces,
        HostAccess::None,
        AllocatorKind::FIXED_AND_BASELINES,
    )?;

    let target = Target::MeanPerBaseline(&[("UMF", 2.0), ("pool", 0.87)]);
    let table = harness.create_table("Replay with kernels, too large for the driver", target);
    let large_traces: Vec<_> = (traces.iter().copied())
        .filter(|requirements| requirements.get_in_flight_skip_reason(device).is_some())
        .collect();
    print_table(
        table.with_note(NOTE),
        &large_traces,
        HostAccess::None,
        AllocatorKind::FIXED_AND_POOLS,
    )?;

    let table = harness.create_table(
        "Replay through the C API",
        Target::MeanPerBaseline(&[(counts::DRIVER_CASE_NAME, 1.5)]),
    );
    let note = format!("The arena grows, and each of its buffers is a segment. {NOTE}");
    print_table(
        table.with_note(&note),
        traces,
        HostAccess::None,
        AllocatorKind::C_API_AND_BASELINES,
    )?;

    let note = format!(
        "The host writes every buffer before its kernel. \"clarena\" has a fixed size. {NOTE}"
    );
    for (title, traces) in [
        ("Growth on requests of random length", &requests[..]),
        ("Growth on traces", traces),
    ] {
        let target = Target::MeanPerBaseline(&[("clarena", Target::WITHIN_TEN_PERCENT)]);
        let table = harness.create_table(title, target).with_note(&note);
        print_table(
            table,
            traces,
            HostAccess::WriteAll,
            AllocatorKind::GROWING_AND_BASELINES,
        )?;
    }
    Ok(())
}

fn create_cases<'a>(
    fixture: &'a Fixture,
    requirements: &'a MemoryRequirements,
    host: HostAccess,
    kinds: &[AllocatorKind],
) -> Result<Vec<BenchmarkCase<'a>>> {
    let create_pass =
        |kind, kernel| create_pass(fixture, kind, requirements, Work { host, kernel });
    let measure_memory = |kind| {
        let peak_bytes = measure_peak_resident_bytes(|| {
            let (mut pass, ..) = create_pass(kind, KernelAccess::EveryPage)?;
            pass();
            pass();
            Ok(())
        })?;
        Ok((kind, peak_bytes))
    };
    let create_case = |(kind, peak_bytes): (AllocatorKind, Option<usize>)| {
        let (name, heading) = kind.get_headings();
        let (mut pass, arena, count_segments) = create_pass(kind, KernelAccess::OneByte)?;
        counts::warm_up(&mut pass);
        let growth = arena
            .as_ref()
            .filter(|_| kind == AllocatorKind::GrowingArena);
        let growth = growth.map(|arena| describe_growth(arena, requirements));
        let segment_metric = count_segments
            .filter(|_| kind == kinds[0])
            .map(counts::count_new_segments);
        let peak = peak_bytes.map_or_else(String::new, |bytes| ByteSize(bytes as u64).to_string());
        Ok(
            BenchmarkCase::with_processor_time(name, pass).with_metrics(move |pass_count| {
                let segments = segment_metric.map(|compute_metric| compute_metric(pass_count));
                let metrics = segments.into_iter().chain(growth.into_iter().flatten());
                metrics.chain([(heading, peak)]).collect()
            }),
        )
    };
    let kinds = kinds.iter().copied();
    let kinds = kinds.filter(|&kind| kind != AllocatorKind::Umf || fixture.has_umf());
    // Memory is measured first, while no other case holds any.
    let peaks = kinds.map(measure_memory).collect::<Result<Vec<_>>>()?;
    peaks.into_iter().map(create_case).collect()
}

/// Reports the state of a growing arena after the warm-up passes.
fn describe_growth(arena: &Arena, requirements: &MemoryRequirements) -> [Metric; 3] {
    let stats = arena.stats();
    let format_bytes = |bytes: usize| ByteSize(bytes as u64).to_string();
    [
        ("Segments while growing", stats.parents.to_string()),
        (
            "Memory target",
            format_bytes(
                requirements.high_water_mark_bytes
                    + requirements.high_water_mark_bytes / 4
                    + 16 * MIB,
            ),
        ),
        ("Resident", format_bytes(stats.resident)),
    ]
}

type SegmentCounter = Box<dyn Fn() -> u64>;

/// Also returns the arena and a count of its segments, if the pass has them.
fn create_pass<'a>(
    fixture: &'a Fixture,
    kind: AllocatorKind,
    requirements: &'a MemoryRequirements,
    work: Work,
) -> Result<(Pass<'a>, Option<Arena>, Option<SegmentCounter>)> {
    let (trace, mut arena, mut counter) = (&requirements.trace, None, None::<SegmentCounter>);
    let pass = match kind {
        AllocatorKind::Arena | AllocatorKind::GrowingArena => {
            let allocator = match kind {
                AllocatorKind::Arena => {
                    fixture.create_arena(requirements.get_recommended_capacity())
                }
                _ => fixture.create_growing_arena(),
            }?;
            let counted_arena = arena.insert(allocator.0.clone()).clone();
            counter = Some(Box::new(move || counted_arena.stats().parents));
            fixture.create_pass(allocator, trace, work)
        }
        AllocatorKind::CApi => {
            let allocator = fixture.create_c_allocator();
            counter = Some(Box::new(allocator.create_object_counter()));
            fixture.create_pass(allocator, trace, work)
        }
        AllocatorKind::Driver => {
            fixture.create_pass(fixture.create_driver_allocator(), trace, work)
        }
        AllocatorKind::Umf => fixture.create_pass(fixture.create_umf_pool()?, trace, work),
        AllocatorKind::Pool => fixture.create_pass(fixture.create_pool(), trace, work),
    };
    Ok((pass, arena, counter))
}
