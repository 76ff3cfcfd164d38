//! Turns allocations and frees into a trace's rows, for the library and the layer.

use std::collections::BTreeMap;
use std::fmt::Display;

use super::{RowSize, TraceFile};

/// The live buffers, by a `Key` that is unique among them. `Id` is the trace's first column.
pub struct Recording<Key, Id> {
    file: Option<TraceFile>,
    live_buffers: BTreeMap<Key, LiveBuffer<Id>>,
    step: u64,
}

struct LiveBuffer<Id> {
    id: Id,
    start_step: u64,
    size: RowSize,
    upper_offset: Option<u64>,
}

impl<Key: Ord + Copy, Id: Display> Recording<Key, Id> {
    /// Without a `file`, it only tracks the live buffers.
    pub fn new(file: Option<TraceFile>) -> Self {
        Self {
            file,
            live_buffers: BTreeMap::new(),
            step: 0,
        }
    }

    pub fn record_allocation(&mut self, key: Key, id: Id, size: RowSize) {
        self.step += 1;
        let start_step = self.step;
        let upper_offset =
            (self.file.as_mut()).and_then(|file| file.begin_row(&id, start_step, size));
        self.live_buffers.insert(
            key,
            LiveBuffer {
                id,
                start_step,
                size,
                upper_offset,
            },
        );
    }

    /// Sets the segment limit that is written in the next row.
    pub fn record_max_segment_bytes(&mut self, bytes: Option<usize>) {
        if let Some(file) = &mut self.file {
            file.max_segment_bytes = bytes;
        }
    }

    pub fn record_move(&mut self, old_key: Key, new_key: Key) {
        let buffer = self.live_buffers.remove(&old_key);
        self.live_buffers
            .extend(buffer.map(|buffer| (new_key, buffer)));
    }

    /// Ends the buffer's row and returns its size in bytes, or `None` if `key` is not live.
    pub fn record_free(&mut self, key: Key) -> Option<usize> {
        let buffer = self.live_buffers.remove(&key)?;
        self.step += 1;
        if let Some(file) = &mut self.file {
            file.end_row(
                buffer.id,
                [buffer.start_step, self.step],
                buffer.size,
                buffer.upper_offset,
            );
        }
        Some(buffer.size.get_bytes())
    }

    /// Returns each ID and size in bytes, in key order.
    pub fn list_live_buffers(&self) -> impl Iterator<Item = (&Id, usize)> {
        self.live_buffers
            .values()
            .map(|buffer| (&buffer.id, buffer.size.get_bytes()))
    }

    /// Ends the row of every live buffer.
    pub fn finish(&mut self) {
        while let Some(&key) = self.live_buffers.keys().next() {
            self.record_free(key);
        }
    }
}
