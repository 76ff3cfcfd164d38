//! Records and reads traces of buffer lifetimes. `docs/replay.md` specifies the format.

#[cfg(feature = "trace-reader")]
mod columns;
mod file;
#[cfg(feature = "trace-reader")]
mod lifetimes;
#[cfg(feature = "trace-reader")]
mod limits;
#[cfg(feature = "trace-reader")]
mod reader;
mod recorder;
mod recording;

pub use file::{RowSize, TraceFile};
pub(crate) use recorder::Recorder;
pub use recording::Recording;
#[cfg(feature = "trace-reader")]
pub use {
    lifetimes::{Action, Event, Ids, Row, Trace, escape_for_display},
    reader::read_trace,
};
