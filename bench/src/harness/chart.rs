//! Draws the speed-up of each row that has a target as a bar.

use std::fmt::Write;

/// A row that has a target.
pub(super) struct ChartBar {
    pub table: String,
    pub row: String,
    pub speed_up: f64,
}

const WIDTH: f64 = 900.0;
const LINE_HEIGHT: f64 = 16.0;
const TOP_MARGIN: f64 = 64.0;
/// The x coordinate of a speed-up of 1.
const PARITY_X: f64 = 480.0;
const PIXELS_PER_DOUBLING: f64 = 60.0;

fn speed_up_to_x(speed_up: f64) -> f64 {
    PARITY_X + PIXELS_PER_DOUBLING * speed_up.log2().clamp(-3.0, 6.0)
}

fn format_text_element(x: f64, y: f64, style: &str, text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;");
    format!(r#"<text x="{x:.0}" y="{y:.0}" {style}>{text}</text>"#)
}

pub(super) fn draw_chart(bars: &[ChartBar], caption: &str) -> String {
    let (mut body, mut y) = (String::new(), TOP_MARGIN);
    for table in bars.chunk_by(|a, b| a.table == b.table) {
        y += LINE_HEIGHT + 4.0;
        body += &format_text_element(12.0, y, r#"font-weight="bold""#, &table[0].table);
        for bar in table {
            y += LINE_HEIGHT;
            let (end, top) = (speed_up_to_x(bar.speed_up), y - 10.0);
            let (left, width) = (end.min(PARITY_X), (end - PARITY_X).abs().max(1.0));
            let colour = if bar.speed_up >= 1.0 {
                "#3b78b5"
            } else {
                "#d9782d"
            };
            body += &format_text_element(24.0, y, "", &bar.row);
            body += &format_text_element(
                WIDTH - 8.0,
                y,
                r#"text-anchor="end""#,
                &format!("{:.2}x", bar.speed_up),
            );
            let _ = writeln!(
                body,
                r#"<rect x="{left:.0}" y="{top}" width="{width:.0}" height="11" fill="{colour}"/>"#
            );
        }
    }
    let height = y + LINE_HEIGHT;
    let mut axis = format_text_element(
        12.0,
        20.0,
        r#"font-size="14" font-weight="bold""#,
        "Speed-up over the best baseline",
    );
    axis += &format_text_element(
        12.0,
        38.0,
        "",
        &format!("Orange is slower than the baseline. {caption}"),
    );
    for speed_up in [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0] {
        let x = speed_up_to_x(speed_up);
        axis += &format_text_element(
            x,
            TOP_MARGIN - 4.0,
            r#"text-anchor="middle""#,
            &format!("{speed_up}x"),
        );
        let _ = write!(axis, r##"<path d="M{x} {TOP_MARGIN}V{y}" stroke="#ddd"/>"##);
    }
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>{axis}
{body}</svg>
"#
    )
}
