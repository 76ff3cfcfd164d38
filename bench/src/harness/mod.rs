//! Times benchmark cases in interleaved rounds, and prints Markdown tables.
//!
//! ```ignore
//! let mut table = harness.create_table("Small buffers", Target::EachRow(5.0));
//! table.measure_row("4 KiB", || {
//!     // Set-up goes here: it is not timed, and is skipped if the filter excludes the row.
//!     Ok(vec![
//!         BenchmarkCase::new("clarena", move || { use_arena(); 1 }),
//!         BenchmarkCase::new("driver", move || { use_driver(); 1 }),
//!     ])
//! })?;
//! table.print();
//! ```

mod chart;
mod resident;
mod table;
mod timing;

use std::cell::{Cell, RefCell};
use std::num::NonZeroU32;

pub use resident::measure_peak_resident_bytes;
pub use table::{Table, Target};
pub use timing::{BenchmarkCase, Metric};

/// The state that the tables of one run share.
pub struct Harness {
    filter: String,
    /// The cases are interleaved for at least this many rounds, so that noise affects all of them.
    min_round_count: NonZeroU32,
    has_selected_row: Cell<bool>,
    /// The current section's heading, until it is printed.
    heading: Cell<Option<String>>,
    /// The headings that were printed.
    caption: RefCell<String>,
    chart_bars: RefCell<Vec<chart::ChartBar>>,
}

impl Harness {
    /// Selects the rows whose "table/row" name contains `filter`, in either case.
    pub fn new(filter: Option<&str>, min_round_count: NonZeroU32) -> Self {
        Self {
            filter: filter.unwrap_or_default().to_lowercase(),
            min_round_count,
            has_selected_row: Cell::new(false),
            heading: Cell::new(None),
            caption: RefCell::default(),
            chart_bars: RefCell::default(),
        }
    }

    /// Starts a section, whose heading is printed only if the filter selects one of its rows.
    pub fn start_section(&self, heading: String) {
        self.heading.set(Some(heading));
    }

    /// Starts a table.
    pub fn create_table(&self, title: &str, target: Target) -> Table<'_> {
        Table::new(self, title, target)
    }

    /// Draws the rows that have been printed, as SVG.
    pub fn draw_chart(&self) -> String {
        chart::draw_chart(&self.chart_bars.borrow(), &self.caption.borrow())
    }

    /// Ends the run. Returns an error if the filter selected no row.
    pub fn finish(self) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.has_selected_row.get(),
            "no benchmark's name contains {:?}",
            self.filter
        );
        Ok(())
    }

    fn select_row(&self, table: &str, row: &str) -> bool {
        let is_selected = format!("{table}/{row}")
            .to_lowercase()
            .contains(&self.filter);
        self.has_selected_row
            .set(self.has_selected_row.get() || is_selected);
        if is_selected && let Some(heading) = self.heading.take() {
            println!("## {heading}\n");
            self.caption.borrow_mut().push_str(&heading);
        }
        is_selected
    }
}
