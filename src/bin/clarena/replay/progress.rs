//! A progress bar that is shown only on a terminal, and only after a delay.

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

const DISPLAY_DELAY: Duration = Duration::from_millis(500);

/// The bar is updated once per this many items, so that it does not distort the timings.
const BATCH_SIZE: usize = 1024;

pub struct Progress {
    bar: ProgressBar,
    is_hidden: bool,
}

impl Progress {
    pub fn new(task: &'static str, total_count: u64) -> Self {
        let style = ProgressStyle::with_template("{msg:10} {bar:40} {percent:>3}%");
        let bar = ProgressBar::with_draw_target(Some(total_count), ProgressDrawTarget::hidden())
            .with_style(style.expect("the template is valid"))
            .with_message(task)
            .with_finish(ProgressFinish::AndClear);
        Self {
            bar,
            is_hidden: true,
        }
    }

    pub fn set_position(&mut self, done_count: usize, total_count: usize) {
        let increment = done_count as u64 - self.bar.position();
        if increment >= BATCH_SIZE as u64 {
            self.bar.set_length(total_count as u64);
            self.advance(increment as usize);
        }
    }

    fn advance(&mut self, done_count: usize) {
        if self.is_hidden && self.bar.elapsed() > DISPLAY_DELAY {
            self.is_hidden = false;
            // indicatif draws nothing unless standard error is a terminal.
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        self.bar.inc(done_count as u64);
    }

    /// Calls `work` on each of `items`, and returns the elapsed time.
    pub fn time_items<T>(
        &mut self,
        items: &[T],
        mut work: impl FnMut(&T) -> Result<()>,
    ) -> Result<Duration> {
        let start_time = Instant::now();
        for batch in items.chunks(BATCH_SIZE) {
            batch.iter().try_for_each(&mut work)?;
            self.advance(batch.len());
        }
        Ok(start_time.elapsed())
    }
}
