//! Splits a fill into commands whose patterns the driver accepts and runs efficiently.

use std::ops::Range;

use smallvec::SmallVec;

use super::DriverWorkarounds;

/// The largest pattern that `clEnqueueFillBuffer` accepts.
const MAX_PATTERN_BYTES: usize = 128;

/// A pattern, and the byte range that it fills.
pub(crate) type Fill = (SmallVec<u8, MAX_PATTERN_BYTES>, Range<usize>);

pub(crate) fn get_max_pattern_bytes(workarounds: DriverWorkarounds) -> usize {
    if workarounds.contains(DriverWorkarounds::ABORTS_ON_LONG_FILL_PATTERNS) {
        4
    } else {
        MAX_PATTERN_BYTES
    }
}

/// Returns the fills that repeat `element` over `bytes`, or `None` if `element` is not a repetition
/// of a pattern that the driver accepts.
pub(crate) fn plan_fills(
    element: &[u8],
    bytes: Range<usize>,
    workarounds: DriverWorkarounds,
) -> Option<SmallVec<Fill, 3>> {
    let pattern_bytes = element.len().isolate_lowest_one();
    let pattern = &element[..pattern_bytes.min(get_max_pattern_bytes(workarounds))];
    let mut chunks = element.chunks(pattern.len().max(1));
    if !chunks.all(|chunk| chunk == pattern) {
        return None;
    }
    let mut body =
        bytes.start.next_multiple_of(MAX_PATTERN_BYTES)..bytes.end & !(MAX_PATTERN_BYTES - 1);
    if body.is_empty() || !workarounds.contains(DriverWorkarounds::COPIES_EACH_FILL_PATTERN) {
        body = bytes.end..bytes.end;
    }
    let fills = [
        (pattern.len(), bytes.start..body.start),
        (MAX_PATTERN_BYTES, body.clone()),
        (pattern.len(), body.end..bytes.end),
    ];
    let fills = fills.into_iter().filter(|(_, bytes)| !bytes.is_empty());
    Some(
        fills
            .map(|(len, bytes)| (pattern.iter().copied().cycle().take(len).collect(), bytes))
            .collect(),
    )
}
