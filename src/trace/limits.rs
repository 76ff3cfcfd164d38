//! Rejects a trace file that exceeds the size limits, before it is read into memory.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;

use crate::host::query_host_free_bytes;

const MAX_LINE_BYTES: usize = 1 << 20;
const MAX_ROW_COUNT: usize = 100_000_000;

/// The approximate memory that a replay needs for each row, excluding its text.
const BYTES_PER_ROW: usize = 128;

/// Returns the file's contents, and the number of its non-empty lines.
pub(super) fn read_within_limits(path: &Path) -> Result<(Vec<u8>, usize)> {
    let (mut file, mut text) = (File::open(path)?, Vec::new());
    if file.metadata()?.is_file() {
        let line_count = count_lines(&mut file, MAX_ROW_COUNT, |_| Ok(()))?;
        check_memory(file.stream_position()?, line_count)?;
        file.rewind()?;
        file.read_to_end(&mut text)?;
        return Ok((text, line_count));
    }
    let line_count = count_lines(&mut file, MAX_ROW_COUNT, |chunk| {
        text.try_reserve(chunk.len()).with_context(|| {
            let read_bytes = ByteSize(text.len() as u64);
            format!("out of memory after reading {read_bytes} of the trace; use a shorter trace")
        })?;
        text.extend_from_slice(chunk);
        Ok(())
    })?;
    check_memory(0, line_count).map(|()| (text, line_count))
}

/// Fails early, because a later allocation failure would abort the process without an explanation.
fn check_memory(text_bytes: u64, line_count: usize) -> Result<()> {
    let required_bytes = text_bytes + line_count as u64 * BYTES_PER_ROW as u64;
    let can_allocate = |bytes| {
        query_host_free_bytes().is_none_or(|free_bytes| bytes <= free_bytes)
            && Vec::<u8>::new().try_reserve_exact(bytes).is_ok()
    };
    ensure!(
        usize::try_from(required_bytes).is_ok_and(can_allocate),
        "the trace's {line_count} lines need about {} of memory, which exceeds what this process can \
         allocate; use a shorter trace",
        ByteSize(required_bytes)
    );
    Ok(())
}

/// Passes each chunk of `input` to `on_chunk`, and returns the number of non-empty lines.
fn count_lines(
    input: &mut impl Read,
    max_row_count: usize,
    mut on_chunk: impl FnMut(&[u8]) -> Result<()>,
) -> Result<usize> {
    let (mut line_count, mut line_bytes, mut chunk) = (0, 0, vec![0; 1 << 16]);
    while let len @ 1.. = input.read(&mut chunk)? {
        for (index, fragment) in chunk[..len].split(is_line_break).enumerate() {
            // The first fragment continues the last line of the previous chunk.
            if index > 0 {
                line_bytes = 0;
            }
            line_count += usize::from(line_bytes == 0 && !fragment.is_empty());
            line_bytes += fragment.len();
            ensure!(
                line_bytes <= MAX_LINE_BYTES,
                "a line is longer than the limit of {}; check that the file is a CSV trace",
                ByteSize(MAX_LINE_BYTES as u64)
            );
        }
        ensure!(
            line_count <= max_row_count + 1,
            "the row count exceeds the limit of {max_row_count}; use a shorter trace"
        );
        on_chunk(&chunk[..len])?;
    }
    Ok(line_count)
}

pub(super) fn is_line_break(byte: &u8) -> bool {
    matches!(byte, b'\r' | b'\n')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn excludes_header_and_empty_lines_from_row_limit() {
        let count_with_limit =
            |max_row_count| count_lines(&mut &b"h\r\n\n1\r2\n3"[..], max_row_count, |_| Ok(()));
        assert_eq!(count_with_limit(3).unwrap(), 4);
        assert!(
            count_with_limit(2)
                .unwrap_err()
                .to_string()
                .contains("limit of 2")
        );
    }
}
