//! Simulates a trace's placement, with no memory and no device.

use anyhow::{Context, Result};
use clarena::internals::trace::{Action, Trace};
use clarena::internals::{RawAllocator, SimulatedArena, get_recommended_capacity};
use serde::Serialize;

use super::progress::Progress;
use super::strategies::PlacementStrategy;

/// The arena's minimum alignment. First-fit and buddy use it too, so that the results are
/// comparable.
const UNIT_BYTES: u64 = 128;

#[derive(Serialize)]
pub struct Comparison {
    pub first_fit: StrategyResult,
    pub buddy: StrategyResult,
    /// `None` if no arena could hold the trace.
    #[serde(flatten)]
    pub arena: Option<Capacities>,
}

#[derive(Serialize)]
pub struct Capacities {
    pub default: StrategyResult,
    /// Sufficient for a real arena, including a margin for small buffers that share no slab.
    pub least_capacity_bytes: u64,
    /// An arena of this capacity moves no page, and so creates no further segment.
    pub no_move_capacity_bytes: u64,
    /// The number to pass to `Arena::new`.
    pub recommended_capacity_bytes: u64,
    /// The recommendation for a device that copies the trace's mapped files into the arena. `None`
    /// if no arena could hold them.
    pub recommended_capacity_with_files_bytes: Option<u64>,
}

#[derive(Serialize)]
pub struct StrategyResult {
    pub needs_bytes: u64,
    pub ns_per_operation: f64,
}

/// Also returns each row's address in the arena, or in first-fit if no arena could hold the trace.
pub fn compare_strategies(
    trace: &Trace,
    max_allocation: Option<usize>,
) -> Result<(Comparison, Vec<u64>)> {
    let mut progress = Progress::new("simulating", 3 * trace.events.len() as u64);
    let mut first_fit = RawAllocator::new_first_fit(UNIT_BYTES);
    let mut buddy = RawAllocator::new_buddy(UNIT_BYTES);
    let mut simulated_arena = create_simulated_arena(trace, max_allocation);
    let (buddy_ns, _) = simulate_trace(trace, &mut buddy, &mut progress)?;
    let (first_fit_ns, mut addresses) = simulate_trace(trace, &mut first_fit, &mut progress)?;

    let create_result = |needs_bytes, ns_per_operation| StrategyResult {
        needs_bytes,
        ns_per_operation,
    };
    let arena_result = simulate_trace(trace, &mut simulated_arena, &mut progress);
    let arena_result = arena_result.inspect_err(|error| log::warn!("{error} in any arena"));
    let mut arena = None;
    if let Ok((arena_ns, arena_addresses)) = arena_result {
        addresses = arena_addresses;
        let min_capacity_bytes = simulated_arena.get_min_capacity();
        let recommended_bytes = get_recommended_capacity(simulated_arena.high_water_mark) as u64;
        let with_files = trace
            .copy_mapped_files()
            .map(|trace| recommend_capacity(&trace?, max_allocation))
            .transpose();
        arena = Some(Capacities {
            default: create_result(simulated_arena.peak_used_bytes as u64, arena_ns),
            least_capacity_bytes: min_capacity_bytes as u64,
            no_move_capacity_bytes: simulated_arena.high_water_mark.max(min_capacity_bytes) as u64,
            recommended_capacity_bytes: recommended_bytes,
            recommended_capacity_with_files_bytes: with_files
                .map(|bytes| bytes.unwrap_or(0).max(recommended_bytes))
                .inspect_err(|error| log::warn!("{error} in an arena that copies the files"))
                .ok(),
        });
    }
    let comparison = Comparison {
        first_fit: create_result(first_fit.high_water_mark, first_fit_ns),
        buddy: create_result(buddy.high_water_mark, buddy_ns),
        arena,
    };
    Ok((comparison, addresses))
}

fn recommend_capacity(trace: &Trace, max_allocation: Option<usize>) -> Result<u64> {
    let mut simulated_arena = create_simulated_arena(trace, max_allocation);
    simulate_trace(
        trace,
        &mut simulated_arena,
        &mut Progress::new("simulating", trace.events.len() as u64),
    )?;
    Ok(get_recommended_capacity(simulated_arena.high_water_mark) as u64)
}

/// If `max_allocation` is `None`, simulates the device that recorded `trace`.
fn create_simulated_arena(trace: &Trace, max_allocation: Option<usize>) -> SimulatedArena {
    let recorded_bytes = trace
        .max_segment_bytes
        .and_then(|bytes| bytes.try_into().ok());
    let max_segment_bytes = max_allocation.or(recorded_bytes).unwrap_or(usize::MAX);
    SimulatedArena::new(max_allocation.unwrap_or(usize::MAX), max_segment_bytes)
}

/// Returns the nanoseconds per operation, and each row's address.
fn simulate_trace(
    trace: &Trace,
    strategy: &mut impl PlacementStrategy,
    progress: &mut Progress,
) -> Result<(f64, Vec<u64>)> {
    let mut handles: Vec<_> = trace.rows.iter().map(|_| None).collect();
    let mut addresses = vec![0; trace.rows.len()];
    let total_time = progress.time_items(&trace.events, |event| {
        let row = event.get_row_index();
        match event.action {
            Action::Allocate => {
                let (address, handle) =
                    strategy.allocate_row(&trace.rows[row]).with_context(|| {
                        format!("{}: does not fit", trace.format_event_location(event))
                    })?;
                (addresses[row], handles[row]) = (address, Some(handle));
            }
            Action::Free => strategy.free_row(
                handles[row]
                    .take()
                    .expect("a row is allocated before it is freed"),
            ),
        }
        Ok(())
    })?;
    Ok((
        total_time.as_nanos() as f64 / trace.events.len() as f64,
        addresses,
    ))
}
