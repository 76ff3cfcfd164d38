//! Draws the arena's placement as SVG, with steps on the x-axis and addresses on the y-axis.

use std::fmt::{self, Write};
use std::ops::Range;

use bytesize::ByteSize;
use clarena::internals::trace::{Action, Trace, escape_for_display};

use super::coverage::Coverage;
use super::report::format_bytes;
use super::simulation::Comparison;

/// The plot's size in pixels. Its top left corner is the origin.
const WIDTH: f64 = 780.0;
const HEIGHT: f64 = 360.0;

/// With more rows than this, cells are shaded by how full they are, which bounds the file's size.
const MAX_RECTANGLE_COUNT: usize = 4000;
const CELL_PIXELS: f64 = 3.0;
const SHADE_COUNT: f64 = 5.0;

const FILL_COLORS: [&str; 5] = ["#5b9bd5", "#8fc1e9", "#62bfb4", "#a3d9cf", "#9aa7e0"];

/// The SVG has an opaque background, so that it looks the same on light and dark pages.
const SVG_HEADER: &str = r##"<svg xmlns="http://www.w3.org/2000/svg" width="920" height="510" viewBox="-100 -90 920 510" font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#3d4650">
<style>
.grid { stroke: #dfe4ea }
.buffers rect { stroke: #fafbfc; stroke-width: 0.3 }
.live { fill: none; stroke: #1b2a41; stroke-width: 1.5; stroke-linejoin: round }
.capacity { stroke: #c2410c; stroke-width: 1.5; stroke-dasharray: 6 4 }
.peak { fill: #1b2a41; stroke: #fafbfc; stroke-width: 2 }
</style>
<rect x="-99.5" y="-89.5" width="919" height="509" rx="8" fill="#fafbfc" stroke="#d0d7de"/>
"##;

pub fn draw_placement(
    title: &str,
    trace: &Trace,
    comparison: &Comparison,
    addresses: &[u64],
) -> Result<String, fmt::Error> {
    let (min_capacity_bytes, max_address) = match &comparison.arena {
        Some(arena) => (arena.least_capacity_bytes, arena.no_move_capacity_bytes),
        None => (trace.peak.bytes, comparison.first_fit.needs_bytes),
    };
    let mut plot = Plot {
        svg: SVG_HEADER.to_owned(),
        trace,
        addresses,
        max_address: max_address.saturating_add(max_address / 16),
    };
    plot.draw_axes()?;
    match trace.rows.len() {
        ..=MAX_RECTANGLE_COUNT => plot.draw_rectangles()?,
        _ => plot.draw_shading()?,
    }
    plot.draw_live_bytes()?;
    plot.draw_markers(min_capacity_bytes)?;
    plot.draw_heading(title, min_capacity_bytes)?;
    Ok(plot.svg + "</svg>\n")
}

struct Plot<'a> {
    svg: String,
    trace: &'a Trace,
    addresses: &'a [u64],
    /// The address at the top of the plot.
    max_address: u64,
}

impl Plot<'_> {
    fn step_to_x(&self, step: i64) -> f64 {
        let Range { start, end } = self.trace.get_step_range();
        step.abs_diff(start) as f64 / end.abs_diff(start) as f64 * WIDTH
    }

    fn address_to_y(&self, address: u64) -> f64 {
        (1.0 - address as f64 / self.max_address as f64) * HEIGHT
    }

    /// Returns the x and y pixel ranges of `row`, or `None` if its size is zero.
    fn get_pixel_ranges(&self, row: usize) -> Option<(Range<f64>, Range<f64>)> {
        let (buffer, address) = (&self.trace.rows[row], self.addresses[row]);
        let x = self.step_to_x(buffer.lower)..self.step_to_x(buffer.upper);
        (buffer.size > 0).then(|| {
            (
                x,
                self.address_to_y(address + buffer.size)..self.address_to_y(address),
            )
        })
    }

    fn draw_text(&mut self, x: f64, y: f64, attributes: &str, text: &str) -> fmt::Result {
        let text = html_escape::encode_text(text);
        writeln!(
            self.svg,
            r#"<text x="{x:.1}" y="{y:.1}" {attributes}>{text}</text>"#
        )
    }

    fn draw_path(&mut self, class: &str, path: &str) -> fmt::Result {
        writeln!(self.svg, r#"<path class="{class}" d="{path}"/>"#)
    }

    fn draw_axes(&mut self) -> fmt::Result {
        const CENTRED: &str = r#"text-anchor="middle""#;
        let spacing = (self.max_address / 8).next_power_of_two();
        for address in (0..=self.max_address / spacing).map(|tick| tick * spacing) {
            let y = self.address_to_y(address);
            self.draw_path("grid", &format!("M-5 {y:.1}H{WIDTH}"))?;
            self.draw_text(
                -9.0,
                y + 4.0,
                r#"text-anchor="end""#,
                &ByteSize(address).to_string(),
            )?;
        }
        for step in compute_step_ticks(self.trace.get_step_range()) {
            let x = self.step_to_x(step);
            self.draw_path("grid", &format!("M{x:.1} 0V{}", HEIGHT + 5.0))?;
            self.draw_text(x, HEIGHT + 20.0, CENTRED, &step.to_string())?;
        }
        self.draw_text(WIDTH / 2.0, HEIGHT + 44.0, CENTRED, "Step")?;
        let rotated = format!(r#"{CENTRED} transform="rotate(-90)""#);
        self.draw_text(-HEIGHT / 2.0, -80.0, &rotated, "Address")
    }

    fn draw_rectangles(&mut self) -> fmt::Result {
        writeln!(self.svg, r#"<g class="buffers">"#)?;
        for (row, buffer) in self.trace.rows.iter().enumerate() {
            let Some((x, y)) = self.get_pixel_ranges(row) else {
                continue;
            };
            writeln!(
                self.svg,
                r#"<rect x="{:.2}" y="{:.2}" width="{:.2}" height="{:.2}" fill="{}"><title>{}: {}</title></rect>"#,
                x.start,
                y.start,
                x.end - x.start,
                y.end - y.start,
                FILL_COLORS[row % FILL_COLORS.len()],
                html_escape::encode_text(&self.trace.format_id(row)),
                format_bytes(buffer.size),
            )?;
        }
        writeln!(self.svg, "</g>")
    }

    fn draw_shading(&mut self) -> fmt::Result {
        let to_cells = |pixels: Range<f64>| pixels.start / CELL_PIXELS..pixels.end / CELL_PIXELS;
        let mut coverage = Coverage::new(
            (WIDTH / CELL_PIXELS) as usize,
            (HEIGHT / CELL_PIXELS) as usize,
        );
        for (x, y) in (0..self.trace.rows.len()).filter_map(|row| self.get_pixel_ranges(row)) {
            coverage.add_rectangle(to_cells(x), to_cells(y));
        }
        let quantize = |fraction: &f64| (fraction * SHADE_COUNT).round() / SHADE_COUNT;
        let fill = FILL_COLORS[0];
        writeln!(
            self.svg,
            r#"<g fill="{fill}" transform="scale({CELL_PIXELS})" shape-rendering="crispEdges">"#
        )?;
        for (y, fractions) in coverage.into_fractions().iter().enumerate() {
            let mut x = 0;
            for run in fractions.chunk_by(|left, right| quantize(left) == quantize(right)) {
                let (width, opacity) = (run.len(), quantize(&run[0]));
                if opacity > 0.0 {
                    writeln!(
                        self.svg,
                        r#"<path d="M{x} {y}h{width}v1H{x}" opacity="{opacity}"/>"#
                    )?;
                }
                x += width;
            }
        }
        writeln!(self.svg, "</g>")
    }

    /// Draws a line through the maximum of the live bytes in each pixel column.
    fn draw_live_bytes(&mut self) -> fmt::Result {
        let mut max_bytes_by_column = vec![0; WIDTH as usize + 1];
        let (mut live_bytes, mut previous_column) = (0, 0);
        for event in &self.trace.events {
            let current_column = self.step_to_x(event.step) as usize;
            for column in &mut max_bytes_by_column[previous_column..=current_column] {
                *column = live_bytes.max(*column);
            }
            previous_column = current_column;
            match event.action {
                Action::Allocate => live_bytes += self.trace.rows[event.get_row_index()].size,
                Action::Free => live_bytes -= self.trace.rows[event.get_row_index()].size,
            }
        }
        let mut path = format!("M0 {HEIGHT}");
        for run in max_bytes_by_column.chunk_by(PartialEq::eq) {
            write!(path, "V{:.1}h{}", self.address_to_y(run[0]), run.len())?;
        }
        self.draw_path("live", &path)
    }

    fn draw_markers(&mut self, min_capacity_bytes: u64) -> fmt::Result {
        self.draw_path(
            "capacity",
            &format!("M0 {:.1}H{WIDTH}", self.address_to_y(min_capacity_bytes)),
        )?;
        self.draw_peak_marker(
            self.step_to_x(self.trace.peak.step),
            self.address_to_y(self.trace.peak.bytes),
        )
    }

    fn draw_peak_marker(&mut self, x: f64, y: f64) -> fmt::Result {
        writeln!(
            self.svg,
            r#"<circle class="peak" cx="{x:.1}" cy="{y:.1}" r="6"/>"#
        )
    }

    fn draw_heading(&mut self, title: &str, min_capacity_bytes: u64) -> fmt::Result {
        let trace = self.trace;
        let title = format!(
            "{}: {} buffers",
            escape_for_display(title.as_bytes()),
            trace.rows.len()
        );
        self.draw_text(0.0, -56.0, r#"font-size="18" font-weight="bold""#, &title)?;

        self.draw_path("live", "M0 -28h24")?;
        self.draw_text(32.0, -24.0, "", "Live bytes")?;
        self.draw_path("capacity", "M130 -28h26")?;
        self.draw_text(
            164.0,
            -24.0,
            "",
            &format!("Minimum capacity {}", format_bytes(min_capacity_bytes)),
        )?;
        self.draw_peak_marker(364.0, -28.0)?;
        let peak = format!(
            "Peak {} at step {}",
            format_bytes(trace.peak.bytes),
            trace.peak.step
        );
        self.draw_text(378.0, -24.0, "", &peak)
    }
}

/// Returns multiples of 1, 2 or 5 times a power of ten within `steps`, few enough to label.
fn compute_step_ticks(steps: Range<i64>) -> impl Iterator<Item = i64> {
    let digit_count = steps
        .start
        .to_string()
        .len()
        .max(steps.end.to_string().len());
    let max_label_count = if digit_count > 9 { 4 } else { 9 };
    let min_spacing = steps.end.abs_diff(steps.start).div_ceil(max_label_count);
    let power = 10_u64.pow(min_spacing.ilog10());
    let factor = [1, 2, 5]
        .into_iter()
        .find(|factor| factor * power >= min_spacing);
    let spacing = (factor.unwrap_or(10) * power) as i64;
    (steps.start / spacing..=steps.end / spacing)
        .map(move |tick| tick * spacing)
        .filter(move |step| (steps.start..=steps.end).contains(step))
}
