//! Finds the columns in a trace's header, and parses the numbers in its rows.

use std::num::ParseIntError;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use csv::ByteRecord;

use super::file::{FILE_BYTES_COLUMN, MAX_SEGMENT_BYTES_COLUMN};
use super::lifetimes::{Row, escape_for_display};

pub(super) const EXPECTED_HEADER: &str = "a trace needs the header id,lower,upper,size";

/// Replaces `size` in the header of a version 1 trace whose recording was interrupted.
const INCOMPLETE_SIZE_COLUMN: &str = "part";

const INCOMPLETE_TRACE_WARNING: &str = "the trace is incomplete, because the program was killed \
    during the recording: the buffers that were live then are missing, so the results \
    underestimate the required capacity";

/// The columns of minimalloc's format that are ignored, each with the reason.
const IGNORED_COLUMNS: [(&str, &str); 2] = [
    ("gaps", "a buffer keeps its memory from lower to upper"),
    ("offset", "the arena chooses each buffer's offset"),
];

pub(super) struct Columns {
    pub(super) id: usize,
    lower: usize,
    upper: usize,
    /// True for minimalloc's older `end` column, which is the last step at which the buffer is
    /// live.
    is_upper_inclusive: bool,
    size: usize,
    alignment: OptionalColumn,
    pub(super) file_bytes: OptionalColumn,
    pub(super) max_segment_bytes: OptionalColumn,
    field_count: usize,
    warnings: Vec<String>,
}

/// An invalid value is only a warning, because a version 1 trace may have an unrelated column of
/// the same name.
pub(super) struct OptionalColumn {
    name: &'static str,
    index: Option<usize>,
    warning: Option<String>,
}

impl OptionalColumn {
    fn find(header: &ByteRecord, name: &'static str) -> Self {
        let spellings = [name.to_owned(), name.replace('_', " ")];
        let index = spellings
            .iter()
            .flat_map(|name| find_column_indices(header, name))
            .next();
        Self {
            name,
            index,
            warning: None,
        }
    }

    pub(super) fn parse<T: FromStr<Err = ParseIntError>>(
        &mut self,
        record: &ByteRecord,
        line: u64,
    ) -> Option<T> {
        let field = Some(record[self.index?].trim_ascii()).filter(|field| !field.is_empty())?;
        let (name, result) = (self.name, parse_number(self.name, field));
        if let (Err(error), None) = (&result, &self.warning) {
            self.warning = Some(format!(
                "the column `{name}` is not used in rows where it is invalid, first on line \
                 {line}: {error}"
            ));
        }
        result.ok()
    }
}

fn find_column_indices(header: &ByteRecord, name: &str) -> Vec<usize> {
    let has_name = |&index: &usize| {
        header[index]
            .trim_ascii()
            .eq_ignore_ascii_case(name.as_bytes())
    };
    (0..header.len()).filter(has_name).collect()
}

/// Returns the index of the first of `names` that is in `header`.
fn find_required_column(header: &ByteRecord, names: &[&str]) -> Result<usize> {
    for name in names {
        match find_column_indices(header, name)[..] {
            [] => {}
            [index] => return Ok(index),
            _ => bail!("duplicate column `{name}`; remove or rename one of them"),
        }
    }
    let header_text = escape_for_display(&Vec::from_iter(header).join(&b','));
    bail!(
        "missing column `{}` in `{header_text}`; {EXPECTED_HEADER}",
        names[0]
    )
}

impl Columns {
    /// Whether `record` has enough known column names to be the header, even if it is invalid.
    pub(super) fn resembles_header(record: &ByteRecord) -> bool {
        let names = ["id", "lower", "upper", "size", "end"].into_iter();
        names
            .filter(|name| !find_column_indices(record, name).is_empty())
            .count()
            >= 2
    }

    pub(super) fn find(header: &ByteRecord) -> Result<Self> {
        let has_column = |name| !find_column_indices(header, name).is_empty();
        let ignored_warnings = IGNORED_COLUMNS
            .iter()
            .filter(|(name, _)| has_column(name))
            .map(|(name, reason)| format!("the column `{name}` is not used: {reason}"));
        let incomplete_warning = (!has_column("size")).then(|| INCOMPLETE_TRACE_WARNING.to_owned());
        Ok(Self {
            id: find_required_column(header, &["id", "buffer_id", "buffer"])?,
            lower: find_required_column(header, &["lower", "begin", "start"])?,
            upper: find_required_column(header, &["upper", "end"])?,
            is_upper_inclusive: !has_column("upper"),
            size: find_required_column(header, &["size", INCOMPLETE_SIZE_COLUMN])?,
            alignment: OptionalColumn::find(header, "alignment"),
            file_bytes: OptionalColumn::find(header, FILE_BYTES_COLUMN),
            max_segment_bytes: OptionalColumn::find(header, MAX_SEGMENT_BYTES_COLUMN),
            field_count: header.len(),
            warnings: ignored_warnings.chain(incomplete_warning).collect(),
        })
    }

    pub(super) fn parse_row(&mut self, record: &ByteRecord, line: u64, scale: u64) -> Result<Row> {
        ensure!(
            record.len() == self.field_count,
            "the header has {} fields, but this row has {}",
            self.field_count,
            record.len()
        );
        let lower = parse_number("lower", &record[self.lower])?;
        let upper: i64 = parse_number("upper", &record[self.upper])?;
        let upper = upper.saturating_add(self.is_upper_inclusive.into());
        let size: u64 = parse_number("size", &record[self.size])?;
        ensure!(
            lower < upper,
            "lower ({lower}) must be less than upper ({upper})"
        );
        let size = size
            .checked_mul(scale)
            .with_context(|| format!("size {size} times --scale {scale} overflows 64 bits"))?;
        Ok(Row {
            line,
            lower,
            upper,
            size,
            alignment: self.alignment.parse(record, line).unwrap_or(1).max(1),
        })
    }

    pub(super) fn into_warnings(mut self) -> Vec<String> {
        let optional = [self.alignment, self.file_bytes, self.max_segment_bytes];
        self.warnings
            .extend(optional.into_iter().filter_map(|column| column.warning));
        self.warnings
    }
}

fn parse_number<T: FromStr<Err = ParseIntError>>(column: &str, field: &[u8]) -> Result<T> {
    let text = String::from_utf8_lossy(field);
    let text = text.trim();
    let digits = match text.split_once(['.', ',']) {
        Some((integer_part, fraction)) if fraction.bytes().all(|digit| digit == b'0') => {
            ensure!(
                fraction.len() != 3
                    || integer_part.trim_start_matches('-').len() > 3
                    || integer_part == "0",
                "{column} `{}` could be {integer_part} or {integer_part}000; write numbers \
                 without separators",
                escape_for_display(field)
            );
            integer_part
        }
        _ => text,
    };
    digits.parse().with_context(|| {
        let field = escape_for_display(field);
        format!("{column} must be an integer in decimal digits, not `{field}`")
    })
}
