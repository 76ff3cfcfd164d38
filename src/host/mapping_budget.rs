//! Prevents file imports from exhausting the process's memory mappings. At the limit, the global
//! allocator, the driver or a new thread would abort the process.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::limits::count_mappings;
use crate::wait::lock;

/// The limit divided by this is reserved for the rest of the process.
const HEADROOM_DIVISOR: usize = 16;

/// Counting takes tens of milliseconds near the limit, so a failure is cached for this long.
const RECOUNT_INTERVAL: Duration = Duration::from_secs(1);

const MAX_PERMITS_PER_COUNT: usize = 4096;

struct Budget {
    /// The number of mappings that may be created before the next count.
    permit_count: usize,
    /// The time of the last count that found no headroom, and the limit at that time.
    last_failure: Option<(Instant, usize)>,
}

static BUDGET: Mutex<Budget> = Mutex::new(Budget {
    permit_count: 0,
    last_failure: None,
});

/// Permission to create one mapping.
pub(crate) struct MappingPermit(());

impl MappingPermit {
    /// On failure, returns the process's mapping limit.
    pub(crate) fn acquire() -> Result<Self, usize> {
        let mut budget = lock(&BUDGET);
        if budget.permit_count == 0 {
            if let Some((time, limit)) = budget.last_failure
                && time.elapsed() < RECOUNT_INTERVAL
            {
                return Err(limit);
            }
            let (used_count, limit) = count_mappings().unwrap_or((0, usize::MAX));
            let free_count = (limit - limit / HEADROOM_DIVISOR).saturating_sub(used_count);
            if free_count == 0 {
                budget.last_failure = Some((Instant::now(), limit));
                return Err(limit);
            }
            // Permit only half, since the driver may add a mapping of its own for each import.
            budget.permit_count = free_count.div_ceil(2).min(MAX_PERMITS_PER_COUNT);
        }
        budget.permit_count -= 1;
        Ok(Self(()))
    }
}

impl Drop for MappingPermit {
    fn drop(&mut self) {
        let mut budget = lock(&BUDGET);
        budget.permit_count = MAX_PERMITS_PER_COUNT.min(budget.permit_count + 1);
    }
}
