//! Writes the trace file that `CLARENA_TRACE` names.
//!
//! A row is written unbuffered when its buffer is allocated, and its `upper` is overwritten at the
//! free. The file is therefore always a valid trace, even if the process is killed.

use std::fmt::Display;
use std::fs::{File, TryLockError};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, process};

/// The columns that version 2 of the format adds.
pub(super) const FILE_BYTES_COLUMN: &str = "mapped_file_bytes";
pub(super) const MAX_SEGMENT_BYTES_COLUMN: &str = "max_segment_bytes";

/// The `upper` of a live buffer. Every `upper` is padded to the same number of digits.
pub(super) const LIVE_STEP: u64 = 9_999_999_999;

/// A fatal signal can truncate a write at a file offset that is a multiple of this.
const ATOMIC_WRITE_BYTES: u64 = 4096;

/// An open trace file. The first I/O error is logged, and stops the recording.
pub struct TraceFile {
    /// The file is locked, so that other processes choose another path.
    file: Option<File>,
    /// False for a pipe, to which each row is written when its buffer is freed.
    is_seekable: bool,
    /// The file's old contents stay until the first row, so that a run without buffers keeps them.
    written_bytes: u64,
    /// The segment limit to write in the next row.
    pub(super) max_segment_bytes: Option<usize>,
}

/// How a buffer's bytes are recorded.
#[derive(Clone, Copy)]
pub enum RowSize {
    Buffer(usize),
    /// An imported file. It uses no capacity, but would on a device that cannot import a file's
    /// pages.
    MappedFile(usize),
}

impl RowSize {
    pub(super) fn get_bytes(self) -> usize {
        let (Self::Buffer(bytes) | Self::MappedFile(bytes)) = self;
        bytes
    }
}

impl TraceFile {
    /// Opens the file that `CLARENA_TRACE` names, or returns `None` if the variable is unset or
    /// empty.
    ///
    /// The second trace of a process is `NAME.2.csv`. If another process has locked the file, the
    /// trace is `NAME.PID.csv`, with this process's ID.
    pub fn from_environment() -> Option<Self> {
        static OPENED_COUNT: AtomicUsize = AtomicUsize::new(0);
        let path = PathBuf::from(env::var_os("CLARENA_TRACE").filter(|value| !value.is_empty())?);
        let path = match OPENED_COUNT.fetch_add(1, Relaxed) {
            0 => path,
            opened_count => path.with_extension(format!("{}.csv", opened_count + 1)),
        };
        let mut trace = Self {
            file: None,
            is_seekable: false,
            written_bytes: 0,
            max_segment_bytes: None,
        };
        let result = open_and_lock(&path).and_then(|file| {
            trace.is_seekable = trace.file.insert(file).metadata()?.is_file();
            Ok(())
        });
        trace.close_on_error(result);
        Some(trace)
    }

    /// Returns the offset of the row's `upper`, or `None` for a pipe, where no row is written yet.
    pub(super) fn begin_row(&mut self, id: impl Display, lower: u64, size: RowSize) -> Option<u64> {
        self.is_seekable
            .then(|| self.append_row(id, [lower, LIVE_STEP], size))
    }

    /// `steps` is `[lower, upper]`, and `upper_offset` is the result of [`Self::begin_row`].
    pub(super) fn end_row(
        &mut self,
        id: impl Display,
        steps: [u64; 2],
        size: RowSize,
        upper_offset: Option<u64>,
    ) {
        match upper_offset {
            _ if steps[1] >= LIVE_STEP => {
                self.close_on_error(Err(io::ErrorKind::FileTooLarge.into()))
            }
            Some(offset) => self.write_at(offset, &format!("{:010}", steps[1])),
            None => _ = self.append_row(id, steps, size),
        }
    }

    fn append_row(&mut self, id: impl Display, [lower, upper]: [u64; 2], size: RowSize) -> u64 {
        if self.written_bytes == 0 {
            let file = self.file.as_ref().filter(|_| self.is_seekable);
            self.close_on_error(file.map_or(Ok(()), |file| file.set_len(0)));
            self.append(&format!(
                "id,lower,upper,size,{FILE_BYTES_COLUMN},{MAX_SEGMENT_BYTES_COLUMN}\n"
            ));
        }
        let sizes = match size {
            RowSize::Buffer(bytes) => format!("{bytes},"),
            RowSize::MappedFile(bytes) => format!("0,{bytes}"),
        };
        let max_segment_bytes = self
            .max_segment_bytes
            .take()
            .map_or_default(|bytes| bytes.to_string());
        let (start, end) = (
            format!("{id},{lower},"),
            format!("{upper:010},{sizes},{max_segment_bytes}\n"),
        );
        // Pad with spaces, which the reader skips, so that a truncated write leaves no partial row.
        let remaining_bytes =
            (ATOMIC_WRITE_BYTES - self.written_bytes % ATOMIC_WRITE_BYTES) as usize;
        let padding = usize::from(start.len() + end.len() > remaining_bytes) * remaining_bytes;
        self.append(&format!("{:padding$}{start}{end}", ""));
        self.written_bytes - end.len() as u64
    }

    fn append(&mut self, text: &str) {
        self.write_at(self.written_bytes, text);
        self.written_bytes += text.len() as u64;
    }

    fn write_at(&mut self, offset: u64, text: &str) {
        let Some(file) = &mut self.file else { return };
        let seek_result = self.is_seekable.then(|| file.seek(SeekFrom::Start(offset)));
        let result = seek_result
            .transpose()
            .and_then(|_| file.write_all(text.as_bytes()));
        self.close_on_error(result);
    }

    fn close_on_error(&mut self, result: io::Result<()>) {
        if let Err(error) = result {
            log::error!(
                "cannot write the file that CLARENA_TRACE names: {error}; tracing is disabled"
            );
            self.file = None;
        }
    }
}

fn open_and_lock(path: &Path) -> io::Result<File> {
    let open = |path: &Path| {
        File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(path)
    };
    let file = open(path)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            open(&path.with_extension(format!("{}.csv", process::id())))
        }
        _ => Ok(file),
    }
}
