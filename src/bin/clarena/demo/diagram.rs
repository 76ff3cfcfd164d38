//! Draws an address map as a row of characters. The glyphs are readable without colour.

use anstyle::AnsiColor;

use super::address_map::{AddressMap, RangeKind};

/// A cell with at least this many separate buffers is drawn by [`draw_interleaved_cell`].
const MIN_INTERLEAVED_BUFFER_COUNT: usize = 3;

/// Draws one character per `cell_bytes`, for the kind of the longest range in that cell.
pub fn draw_row(address_map: &AddressMap, cell_bytes: usize) -> String {
    let draw_cell_at = |start| {
        let list_ranges = || address_map.list_ranges(start..cell_bytes.saturating_add(start));
        let buffers = list_ranges().filter(|&(kind, _)| kind == RangeKind::Buffer);
        if buffers.count() >= MIN_INTERLEAVED_BUFFER_COUNT {
            return draw_interleaved_cell();
        }
        let longest = list_ranges().max_by_key(|&(_, bytes)| bytes);
        draw_cell(longest.map_or(RangeKind::Free, |(kind, _)| kind))
    };
    address_map
        .bounds
        .clone()
        .step_by(cell_bytes)
        .map(draw_cell_at)
        .collect()
}

/// Draws a request of `bytes` at the same scale as [`draw_row`].
pub fn draw_failed_request(bytes: usize, cell_bytes: usize) -> String {
    colorize(&"x".repeat(bytes.div_ceil(cell_bytes)), AnsiColor::Red)
}

pub fn draw_cell(kind: RangeKind) -> String {
    match kind {
        RangeKind::Host => colorize("H", AnsiColor::Yellow),
        RangeKind::Buffer => colorize("█", AnsiColor::Cyan),
        RangeKind::Other => colorize("░", AnsiColor::Blue),
        RangeKind::Free => "·".to_owned(),
    }
}

/// Draws alternating buffers and free ranges that are smaller than a cell.
pub fn draw_interleaved_cell() -> String {
    colorize("▚", AnsiColor::Cyan)
}

pub fn colorize(text: &str, color: AnsiColor) -> String {
    let style = color.on_default();
    format!("{style}{text}{style:#}")
}
