//! Device failures and out-of-bounds writes, which drivers report as memory errors.

use std::fmt;
use std::time::Duration;

use opencl3::error_codes::ClError;

use crate::report::Bytes;

/// The details of an [`Error::DeviceFailed`](crate::Error::DeviceFailed).
///
/// Drivers return `CL_OUT_OF_RESOURCES` for a lack of memory, a watchdog reset and an out-of-bounds
/// access alike. These fields help to distinguish the causes, as the
/// [errors chapter](crate::manual::errors) of the manual explains.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The OpenCL function that returned the error, or a description of the command that failed.
    pub call: &'static str,
    /// The OpenCL error code.
    pub code: i32,
    /// Whether memory was exhausted. It is `None` if that is unknown, because the device keeps
    /// copies of the buffers and does not report its free memory.
    pub memory_was_short: Option<bool>,
    /// The host's free memory in bytes, if the operating system reports it.
    pub host_free: Option<usize>,
    /// The oldest launches that are not known to have succeeded, or the last launch if there are
    /// none. Each entry has the kernel's name and the time since it was enqueued.
    pub in_flight: Vec<(String, Duration)>,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} failed with {} ({}). ",
            self.call,
            ClError(self.code),
            self.code
        )?;
        f.write_str(match self.memory_was_short {
            Some(true) => "Memory was exhausted, so reduce the arena's capacity",
            Some(false) => "Memory was not exhausted: the arena's buffers are committed",
            None => {
                "The arena had enough memory, but the device may have too little for its copies"
            }
        })?;
        if let Some(free_bytes) = self.host_free {
            write!(
                f,
                " (the host has {} free)",
                bytesize::ByteSize(free_bytes as u64)
            )?;
        }
        for (index, (kernel, age)) in self.in_flight.iter().enumerate() {
            let separator = if index == 0 { ". In flight:" } else { "," };
            write!(f, "{separator} `{kernel}` for {age:.1?}")?;
        }
        f.write_str(
            ". If a kernel ran for seconds, a display watchdog may have reset the device: use \
             `time_sliced`. An out-of-bounds access causes the same error: set CLARENA_GUARDS=1 to \
             detect it",
        )
    }
}

/// The details of an [`Error::Overrun`](crate::Error::Overrun): an out-of-bounds write that
/// [guards](crate::manual::guards) detected before the start or past the end of a buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Overrun {
    /// The name of the kernel that wrote. It is `None` if the write was detected later, such as
    /// after a loan.
    pub kernel: Option<String>,
    /// The buffer's [label](crate::Buffer::label), if it has one.
    pub label: Option<String>,
    /// The call site that allocated the buffer.
    pub site: String,
    /// The buffer's size in bytes.
    pub bytes: usize,
    /// The offset of the overwritten byte that is nearest to the buffer, relative to the buffer's
    /// start. It is negative for a write before the start.
    pub offset: isize,
}

impl fmt::Display for Overrun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kernel {
            Some(kernel) => write!(f, "kernel `{kernel}`")?,
            None => f.write_str("an unchecked command or the host")?,
        }
        let side = if self.offset < 0 {
            "before the start"
        } else {
            "past the end"
        };
        write!(
            f,
            " wrote at byte offset {}, {side} of the buffer",
            self.offset
        )?;
        if let Some(label) = &self.label {
            write!(f, " {label:?}")?;
        }
        write!(
            f,
            " of {} from {}; check the indices and the global size",
            Bytes(self.bytes),
            self.site
        )
    }
}
