//! Buffer lifetimes, and the order in which they are replayed.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashMap;

use super::file::LIVE_STEP;

/// A buffer of `size` bytes that lives from step `lower` up to, but not including, `upper`.
#[derive(Clone)]
pub struct Row {
    pub line: u64,
    pub lower: i64,
    pub upper: i64,
    pub size: u64,
    /// The required alignment of the buffer's address.
    pub alignment: u32,
}

impl Row {
    /// Returns the size and the alignment to request from an arena. An alignment that is not a
    /// power of two becomes padding.
    pub fn get_size_and_alignment(&self) -> (u64, u32) {
        if self.alignment.is_power_of_two() {
            (self.size, self.alignment)
        } else {
            (self.size.saturating_add((self.alignment - 1).into()), 1)
        }
    }
}

/// Within a step, frees come first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    Free,
    Allocate,
}

/// The fields are in the order that events sort by.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Event {
    pub step: i64,
    pub action: Action,
    row_index: u32,
}

impl Event {
    pub fn get_row_index(&self) -> usize {
        self.row_index as usize
    }
}

/// The rows' ids in one concatenated buffer, which avoids millions of small allocations.
#[derive(Clone, Default)]
pub struct Ids {
    bytes: Vec<u8>,
    end_offsets: Vec<usize>,
}

impl Ids {
    pub fn push(&mut self, id: &[u8]) {
        self.bytes.extend(id);
        self.end_offsets.push(self.bytes.len());
    }

    fn get(&self, row_index: usize) -> &[u8] {
        let start = row_index
            .checked_sub(1)
            .map_or(0, |previous_index| self.end_offsets[previous_index]);
        &self.bytes[start..self.end_offsets[row_index]]
    }
}

/// The maximum of the live bytes, and the first step at which it is reached.
#[derive(Default)]
pub struct Peak {
    pub bytes: u64,
    pub step: i64,
}

pub struct Trace {
    pub rows: Vec<Row>,
    /// The events in replay order. There is at least one, and a buffer of size 0 has none.
    pub events: Vec<Event>,
    pub peak: Peak,
    /// Warnings about ignored columns or an incomplete recording.
    pub warnings: Vec<String>,
    /// The segment limit of the device that the trace was recorded on.
    pub max_segment_bytes: Option<u64>,
    /// The index of each row that `load_file` has imported, and its bytes.
    pub(super) mapped_files: Vec<(usize, u64)>,
    ids: Ids,
}

impl Trace {
    pub fn new(mut rows: Vec<Row>, ids: Ids) -> Result<Self> {
        end_live_rows(&mut rows);
        reject_duplicate_ids(&rows, &ids)?;
        reject_total_row(&rows, &ids)?;
        let events = build_sorted_events(&rows)?;
        let peak = find_peak(&rows, &events)?;
        Ok(Self {
            rows,
            events,
            peak,
            warnings: Vec::new(),
            max_segment_bytes: None,
            mapped_files: Vec::new(),
            ids,
        })
    }

    /// Returns the trace for a device that has to read the mapped files into the arena, or `None`
    /// if there are no mapped files.
    pub fn copy_mapped_files(&self) -> Option<Result<Self>> {
        let mut rows = (!self.mapped_files.is_empty()).then(|| self.rows.clone())?;
        for &(index, bytes) in &self.mapped_files {
            rows[index].size = rows[index].size.saturating_add(bytes);
        }
        Some(Self::new(rows, self.ids.clone()))
    }

    pub fn format_id(&self, row_index: usize) -> String {
        escape_for_display(self.ids.get(row_index))
    }

    /// Returns the steps from the first allocation to the last free.
    pub fn get_step_range(&self) -> Range<i64> {
        self.events[0].step..self.events[self.events.len() - 1].step
    }

    /// Formats the line, id, size and step of `event` for an error message.
    pub fn format_event_location(&self, event: &Event) -> String {
        let (Row { line, size, .. }, id) = (
            &self.rows[event.get_row_index()],
            self.format_id(event.get_row_index()),
        );
        format!(
            "line {line}: `{id}` of {size} bytes, at step {}",
            event.step
        )
    }
}

/// Truncates `text` from the file, and escapes its control characters for a terminal or XML.
pub fn escape_for_display(text: &[u8]) -> String {
    const MAX_CHARACTER_COUNT: usize = 60;
    let text = String::from_utf8_lossy(text);
    let mut characters = text.chars();
    let prefix: String = characters.by_ref().take(MAX_CHARACTER_COUNT).collect();
    let ellipsis = characters.next().map_or("", |_| "…");
    format!("{}{ellipsis}", prefix.escape_debug())
}

/// Frees the buffers that were live when the program was killed one step after the last event. That
/// preserves the order of events, and keeps `LIVE_STEP` off the SVG's time axis.
fn end_live_rows(rows: &mut [Row]) {
    let is_live = |step: i64| step == LIVE_STEP as i64;
    let steps = rows.iter().map(|row| {
        if is_live(row.upper) {
            row.lower
        } else {
            row.upper
        }
    });
    let end_step = steps
        .max()
        .unwrap_or(0)
        .saturating_add(1)
        .min(LIVE_STEP as i64);
    for row in rows.iter_mut().filter(|row| is_live(row.upper)) {
        row.upper = end_step;
    }
}

fn reject_duplicate_ids(rows: &[Row], ids: &Ids) -> Result<()> {
    let mut line_by_id = FxHashMap::with_capacity_and_hasher(rows.len(), Default::default());
    for (index, Row { line, .. }) in rows.iter().enumerate() {
        if let Some(first_line) = line_by_id.insert(ids.get(index), line) {
            let id = escape_for_display(ids.get(index));
            bail!(
                "line {line}: the id `{id}` is already used on line {first_line}; ids must be unique"
            );
        }
    }
    Ok(())
}

/// A spreadsheet's row of sums would otherwise be read as one huge buffer.
fn reject_total_row(rows: &[Row], ids: &Ids) -> Result<()> {
    let is_total_label = |id: &[u8]| {
        let id = String::from_utf8_lossy(id).to_lowercase();
        let mut words = id.split([' ', ':']);
        words.any(|word| ["total", "totals", "subtotal", "sum"].contains(&word))
    };
    if let [others @ .., last] = rows
        && is_total_label(ids.get(others.len()))
        && others.iter().map(|row| u128::from(row.size)).sum::<u128>() == last.size.into()
    {
        bail!(
            "line {}: this is the total of the rows above (size {}); remove it",
            last.line,
            last.size
        );
    }
    Ok(())
}

fn build_sorted_events(rows: &[Row]) -> Result<Vec<Event>> {
    let row_count = u32::try_from(rows.len()).context("the row count overflows 32 bits")?;
    let mut events = Vec::with_capacity(2 * rows.len());
    for (row_index, row) in (0..row_count).zip(rows).filter(|(_, row)| row.size > 0) {
        let event = |step, action| Event {
            step,
            action,
            row_index,
        };
        events.push(event(row.lower, Action::Allocate));
        events.push(event(row.upper, Action::Free));
    }
    ensure!(!events.is_empty(), "there is no row with a size above 0");
    events.sort_unstable();
    Ok(events)
}

fn find_peak(rows: &[Row], events: &[Event]) -> Result<Peak> {
    let (mut live_bytes, mut peak) = (0_u64, Peak::default());
    for event in events {
        let Row { line, size, .. } = rows[event.get_row_index()];
        live_bytes = match event.action {
            Action::Free => live_bytes - size,
            Action::Allocate => live_bytes
                .checked_add(size)
                .with_context(|| format!("line {line}: the live bytes overflow 64 bits"))?,
        };
        if live_bytes > peak.bytes {
            (peak.bytes, peak.step) = (live_bytes, event.step);
        }
    }
    Ok(peak)
}
