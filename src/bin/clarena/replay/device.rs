//! Replays a trace on a real arena, through the public API.

use std::time::Duration;

use anyhow::{Context, Result};
use clarena::internals::trace::{Action, Row, Trace};
use clarena::{Arena, Backing, Buffer};
use serde::Serialize;

use super::progress::Progress;

/// A completed replay.
#[derive(Serialize)]
pub struct ArenaRun {
    pub device: String,
    pub capacity_bytes: u64,
    pub passes: u64,
    pub ns_per_operation: f64,
    pub hits: u64,
    pub misses: u64,
    /// The total size of the segments that were created after the arena.
    pub wrapped_bytes: u64,
    pub wrapped_in_last_pass_bytes: u64,
    pub committed_on_demand_bytes: u64,
    /// Zero once a loop has reached its steady state.
    pub committed_in_last_pass_bytes: u64,
}

pub fn replay_trace(
    trace: &Trace,
    capacity: usize,
    passes: u64,
    touches_pages: bool,
) -> Result<ArenaRun> {
    let arena = Arena::new(capacity).context("cannot create the arena")?;
    let device = format!("{} ({})", arena.device().name, arena.device().driver);
    let operation_count = passes.saturating_mul(trace.events.len() as u64);
    let mut progress = Progress::new("replaying", operation_count);
    let mut buffers: Vec<_> = trace.rows.iter().map(|_| None).collect();
    let mut total_time = Duration::ZERO;
    let (initial_stats, mut stats_before_pass) = (arena.stats(), arena.stats());
    for pass in 1..=passes {
        stats_before_pass = arena.stats();
        let pass_time = progress.time_items(&trace.events, |event| {
            buffers[event.get_row_index()] = match event.action {
                Action::Allocate => {
                    let buffer =
                        allocate_buffer(&arena, &trace.rows[event.get_row_index()], touches_pages);
                    Some(buffer.with_context(|| trace.format_event_location(event))?)
                }
                Action::Free => None,
            };
            Ok(())
        });
        total_time += pass_time.with_context(|| format!("pass {pass} failed on {device}"))?;
    }
    let stats = arena.stats();
    Ok(ArenaRun {
        device,
        capacity_bytes: stats.capacity as u64,
        passes,
        ns_per_operation: total_time.as_nanos() as f64 / operation_count as f64,
        hits: stats.hits,
        misses: stats.misses,
        wrapped_bytes: stats.wrapped - initial_stats.wrapped,
        wrapped_in_last_pass_bytes: stats.wrapped - stats_before_pass.wrapped,
        committed_on_demand_bytes: stats.committed_on_demand,
        committed_in_last_pass_bytes: stats.committed_on_demand
            - stats_before_pass.committed_on_demand,
    })
}

fn allocate_buffer(arena: &Arena, row: &Row, touches_pages: bool) -> Result<Buffer> {
    let (bytes, alignment) = row.get_size_and_alignment();
    let mut buffer = match arena.backing() {
        // The driver chooses the address, so the alignment is only charged to the capacity as
        // padding.
        Backing::Driver => {
            let padding = alignment.saturating_sub(region::page::size() as _);
            let padded_bytes = bytes.saturating_add(padding.into());
            arena.alloc(padded_bytes.try_into()?)?
        }
        _ => arena.alloc_aligned(bytes.try_into()?, alignment as usize)?,
    };
    if touches_pages {
        for page in buffer.write()?.chunks_mut(region::page::size()) {
            page[0] = 1;
        }
    }
    Ok(buffer)
}
