//! Buffer lifetimes, which are replayed repeatedly, as in a training or frame loop.

mod bert;
mod seeded;

use std::cell::Cell;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clarena::internals::trace::{self, Action, Ids, Row};

pub use bert::{BERT_BUFFERS_PER_REQUEST, generate_bert_requests};
pub use seeded::{generate_seeded_traces, sample_log_uniform};

/// A buffer that lives from step `lower` up to, but not including, step `upper`.
struct Lifetime {
    lower: u64,
    upper: u64,
    bytes: u64,
}

/// Allocates a buffer of `bytes` in `slot`, or frees the slot's buffer if `bytes` is zero.
#[derive(Clone)]
pub struct Event {
    pub slot: usize,
    pub bytes: usize,
}

#[derive(Clone)]
pub struct Trace {
    pub name: String,
    pub events: Vec<Event>,
    /// The maximum number of buffers that are live at the same time.
    pub slot_count: usize,
}

/// Reads every `.csv` file in `directory`, in name order.
pub fn read_trace_directory(directory: &Path) -> Result<Vec<Trace>> {
    let mut traces = Vec::new();
    for entry in
        fs::read_dir(directory).with_context(|| format!("cannot list {}", directory.display()))?
    {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "csv") {
            let parsed_trace = trace::read_trace(&path, 1, |_, _| ());
            let parsed_trace = parsed_trace
                .with_context(|| format!("cannot read the trace {}", path.display()))?;
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            traces.push(Trace::from_parsed_trace(&name, &parsed_trace)?);
        }
    }
    ensure!(
        !traces.is_empty(),
        "{} contains no .csv file",
        directory.display()
    );
    traces.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(traces)
}

impl Trace {
    fn new(name: &str, lifetimes: &[Lifetime]) -> Result<Self> {
        let (mut rows, mut ids) = (Vec::new(), Ids::default());
        for (line, lifetime) in (1u64..)
            .zip(lifetimes)
            .filter(|(_, lifetime)| lifetime.lower < lifetime.upper)
        {
            ids.push(&line.to_le_bytes());
            rows.push(Row {
                line,
                lower: lifetime.lower.try_into()?,
                upper: lifetime.upper.try_into()?,
                size: lifetime.bytes,
                alignment: 1,
            });
        }
        Self::from_parsed_trace(name, &trace::Trace::new(rows, ids)?)
    }

    fn from_parsed_trace(name: &str, trace: &trace::Trace) -> Result<Self> {
        // Slots are reused, so that the table of handles stays small and out of the timings.
        let mut slot_by_row = vec![0; trace.rows.len()];
        let mut free_slots = Vec::new();
        let mut events = Vec::new();
        let mut slot_count = 0;
        for event in &trace.events {
            let (index, mut bytes) = (event.get_row_index(), 0);
            if event.action == Action::Allocate {
                bytes = trace.rows[index].size.try_into()?;
                slot_by_row[index] = free_slots.pop().unwrap_or(slot_count);
                slot_count = slot_count.max(slot_by_row[index] + 1);
            } else {
                free_slots.push(slot_by_row[index]);
            }
            let slot = slot_by_row[index];
            events.push(Event { slot, bytes });
        }
        Ok(Self {
            name: name.to_owned(),
            events,
            slot_count,
        })
    }

    /// Returns a function that replays one pass and returns the event count.
    pub fn create_replayer<T>(
        &self,
        mut alloc: impl FnMut(usize) -> T,
        mut free: impl FnMut(T),
    ) -> impl FnMut() -> usize {
        let mut live: Vec<Option<T>> = (0..self.slot_count).map(|_| None).collect();
        move || {
            for event in &self.events {
                match live[event.slot].take() {
                    Some(buffer) => free(buffer),
                    None => live[event.slot] = Some(alloc(event.bytes)),
                }
            }
            self.events.len()
        }
    }

    /// Returns the peak of the live units, with each buffer rounded up to a multiple of
    /// `unit_bytes`.
    pub fn compute_peak_units(&self, unit_bytes: usize) -> usize {
        let (live, mut peak) = (Cell::new(0), 0);
        let alloc = |bytes: usize| {
            let units = bytes.div_ceil(unit_bytes);
            live.set(live.get() + units);
            peak = peak.max(live.get());
            units
        };
        self.create_replayer(alloc, |units| live.set(live.get() - units))();
        peak
    }
}
