//! Locking helpers, and polling with a timeout.

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::thread;
use std::time::{Duration, Instant};

/// The timeout for driver operations that need no device work, such as destroying a memory object.
pub(crate) const DRIVER_TIMEOUT: Duration = Duration::from_millis(250);

/// Locks `mutex`. Poison is ignored: `Drop` takes these locks and must not panic.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Like [`lock`], but returns `None` if `mutex` is already locked.
pub(crate) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// Polls `is_done` until it returns `true` or `timeout` elapses, and returns its last result.
pub(crate) fn wait_until(timeout: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let mut backoff = Backoff::default();
    while !is_done() {
        if backoff.get_elapsed_time() > timeout {
            return false;
        }
        backoff.pause();
    }
    true
}

/// Polls `get_count` until it returns 0, and returns whether it did. Each decrease restarts
/// `timeout`, since the total time depends on the count.
pub(crate) fn wait_until_zero(timeout: Duration, mut get_count: impl FnMut() -> usize) -> bool {
    let mut min_count = usize::MAX;
    while min_count > 0 {
        let has_decreased = wait_until(timeout, || {
            let previous_count = min_count;
            min_count = min_count.min(get_count());
            min_count < previous_count
        });
        if !has_decreased {
            return false;
        }
    }
    true
}

/// Yields and then sleeps between polls, since OpenCL has no wait with a timeout.
#[derive(Default)]
pub(crate) struct Backoff {
    start_time: Option<Instant>,
}

impl Backoff {
    /// Most commands complete within this time, which a sleep would overshoot.
    const YIELD_DURATION: Duration = Duration::from_micros(300);
    const MAX_SLEEP_DURATION: Duration = Duration::from_millis(1);

    /// Returns the time since the first pause.
    pub(crate) fn get_elapsed_time(&self) -> Duration {
        self.start_time
            .map_or(Duration::ZERO, |start_time| start_time.elapsed())
    }

    pub(crate) fn pause(&mut self) {
        let elapsed = self.start_time.get_or_insert_with(Instant::now).elapsed();
        if elapsed < Self::YIELD_DURATION {
            thread::yield_now();
        } else {
            thread::sleep((elapsed / 16).min(Self::MAX_SLEEP_DURATION));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_out_only_when_count_stops_decreasing() {
        for final_count in [0, 1] {
            let mut counts = (final_count..1000).rev();
            let get_count = || counts.next().unwrap_or(final_count);
            assert_eq!(wait_until_zero(Duration::ZERO, get_count), final_count == 0);
            assert_eq!(counts.len(), 0);
        }
    }
}
