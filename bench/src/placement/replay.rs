//! A trace in the 32-bit units that every allocator takes.

use std::hint::black_box;

use anyhow::{Context, Result};

use super::Workload;
use super::allocators::{Allocator, Slots};
use crate::harness::BenchmarkCase;
use crate::traces::{Event, Trace};

const BYTES_PER_UNIT: usize = 128;
/// Large enough that no allocator fails from fragmentation.
const CAPACITY_TO_PEAK_RATIO: usize = 8;
/// Short traces repeat within a batch, so that reading the clock does not count.
const MIN_EVENTS_PER_BATCH: usize = 4096;

pub struct Replay {
    /// A slot and its new size in units. A size of zero frees the slot.
    events: Vec<(u32, u32)>,
    slot_count: u32,
    capacity_units: u32,
}

impl Replay {
    pub fn new(trace: &Trace) -> Result<Self> {
        let capacity_units = u32::try_from(
            trace
                .compute_peak_units(BYTES_PER_UNIT)
                .saturating_mul(CAPACITY_TO_PEAK_RATIO),
        )
        .with_context(|| {
            format!(
                "{} is too large for the baselines' 32-bit sizes",
                trace.name
            )
        })?;
        let convert_to_units = |event: &Event| {
            (
                event.slot as u32,
                event.bytes.div_ceil(BYTES_PER_UNIT) as u32,
            )
        };
        Ok(Self {
            events: trace.events.iter().map(convert_to_units).collect(),
            slot_count: trace.slot_count as u32,
            capacity_units,
        })
    }
}

impl Workload for Replay {
    fn create_case<A: Allocator>(&self) -> BenchmarkCase<'_> {
        let mut slots = Slots::<A>::new(self.capacity_units, self.slot_count);
        let repeat_count = MIN_EVENTS_PER_BATCH.div_ceil(self.events.len());
        BenchmarkCase::new(A::NAME, move || {
            let mut checksum = 0;
            for _ in 0..repeat_count {
                for &(slot, size) in &self.events {
                    match size {
                        0 => slots.free_slot(slot),
                        size => checksum ^= slots.allocate_slot(slot, size),
                    }
                }
            }
            black_box(checksum);
            repeat_count * self.events.len()
        })
    }
}
