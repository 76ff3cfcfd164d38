//! Reads a trace from CSV.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use csv::ByteRecord;

use super::columns::{Columns, EXPECTED_HEADER};
use super::lifetimes::{Ids, Trace};
use super::limits::{is_line_break, read_within_limits};

/// The header is searched for in this many leading lines. Lines without a letter do not count.
const MAX_HEADER_SEARCH_LINES: usize = 20;

/// Reads the trace at `path`, and multiplies every size by `scale`. `on_progress` is called with
/// the number of parsed bytes and the total number of bytes.
pub fn read_trace(
    path: &Path,
    scale: u64,
    mut on_progress: impl FnMut(usize, usize),
) -> Result<Trace> {
    let (text, line_count) = read_within_limits(path)?;
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
    let (start, delimiter) = (find_header(text, |record| Columns::find(record).is_ok()))
        .or_else(|| find_header(text, Columns::resembles_header))
        .unwrap_or((0, b','));
    let mut records = RecordReader::new(text, start, delimiter);
    let line = records.advance()?;
    let line = line.with_context(|| format!("the file is empty; {EXPECTED_HEADER}"))?;
    let mut columns = Columns::find(&records.current).with_context(|| format!("line {line}"))?;

    let (mut rows, mut ids) = (Vec::with_capacity(line_count), Ids::default());
    let (mut mapped_files, mut max_segment_bytes) = (Vec::new(), None);
    while let Some(line) = records.advance()? {
        let row = columns.parse_row(&records.current, line, scale);
        rows.push(row.with_context(|| format!("line {line}"))?);
        if let Some(bytes) = columns.file_bytes.parse::<u64>(&records.current, line) {
            mapped_files.push((rows.len() - 1, bytes.saturating_mul(scale)));
        }
        max_segment_bytes =
            max_segment_bytes.or(columns.max_segment_bytes.parse(&records.current, line));
        ids.push(records.current[columns.id].trim_ascii());
        on_progress(records.record_offset, text.len());
    }
    let mut trace = Trace::new(rows, ids)?;
    (trace.mapped_files, trace.max_segment_bytes) = (mapped_files, max_segment_bytes);
    trace.warnings = columns.into_warnings();
    Ok(trace)
}

fn create_csv_reader(text: &[u8], delimiter: u8) -> csv::Reader<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter);
    builder.from_reader(text)
}

/// Returns the header's byte offset, after any title or `sep=` line, and its field delimiter.
fn find_header(text: &[u8], is_header: fn(&ByteRecord) -> bool) -> Option<(usize, u8)> {
    let lines = text.split(is_line_break).scan(0, |start, line| {
        Some((std::mem::replace(start, *start + line.len() + 1), line))
    });
    let candidates = lines.filter(|(_, line)| line.iter().any(u8::is_ascii_alphabetic));
    candidates
        .take(MAX_HEADER_SEARCH_LINES)
        .find_map(|(start, line)| {
            let is_header_delimiter = |&delimiter: &u8| {
                let record = create_csv_reader(line, delimiter)
                    .into_byte_records()
                    .next();
                record.is_some_and(|result| result.is_ok_and(|record| is_header(&record)))
            };
            Some((start, b",;\t|".iter().copied().find(is_header_delimiter)?))
        })
}

/// Reads the non-blank records, each with its line number.
///
/// The csv crate's own line numbers lag behind after CRLF and blank lines, so they are counted
/// here.
struct RecordReader<'a> {
    text: &'a [u8],
    /// The offset in `text` at which the input of `reader` starts.
    header_offset: usize,
    reader: csv::Reader<&'a [u8]>,
    current: ByteRecord,
    /// The offset in `text` at which the current record starts.
    record_offset: usize,
    line: u64,
}

impl<'a> RecordReader<'a> {
    fn new(text: &'a [u8], header_offset: usize, delimiter: u8) -> Self {
        Self {
            text,
            header_offset,
            reader: create_csv_reader(&text[header_offset..], delimiter),
            current: ByteRecord::new(),
            record_offset: 0,
            line: 1,
        }
    }

    /// Moves to the next record, and returns its line number.
    fn advance(&mut self) -> Result<Option<u64>> {
        loop {
            let previous_end = self.header_offset + self.reader.position().byte() as usize;
            if !self.reader.read_byte_record(&mut self.current)? {
                return Ok(None);
            }
            let breaks = self.text[previous_end..]
                .iter()
                .take_while(|byte| is_line_break(byte));
            self.count_lines_to(previous_end + breaks.count());

            let (line, bytes) = (self.line, self.current.as_slice());
            ensure!(
                !bytes.contains(&0),
                "line {line} has NUL bytes, as UTF-16 and binary files do; save the file as UTF-8 CSV"
            );
            // An unclosed quote would otherwise silently merge the following rows into one field.
            ensure!(
                !bytes.iter().any(is_line_break),
                "line {line}: a quote is not closed on this line; close or remove it"
            );
            if !bytes.trim_ascii().is_empty() {
                return Ok(Some(line));
            }
        }
    }

    fn count_lines_to(&mut self, record_offset: usize) {
        let consumed = &self.text[self.record_offset..record_offset];
        let break_count = consumed.iter().filter(|byte| is_line_break(byte)).count();
        let crlf_count = consumed.windows(2).filter(|pair| pair == b"\r\n").count();
        self.line += (break_count - crlf_count) as u64;
        self.record_offset = record_offset;
    }
}
