//! Detects whether a value was inherited through `fork`.
//!
//! A forked child has neither the arena's pages nor the driver's threads, and any lock may be held
//! forever. The child can only leak the values that it inherited.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::error::{Error, Result};

/// The number of forks between the original process and this one. It is cheaper to read than the
/// process ID.
static FORK_COUNT: AtomicU32 = AtomicU32::new(0);

/// Identifies the process that created a value.
#[derive(Clone, Copy, Debug)]
pub struct ForkGeneration(u32);

impl ForkGeneration {
    /// Only forks after this call are detected.
    pub fn current() -> Self {
        #[cfg(unix)]
        {
            extern "C" fn increment_fork_count() {
                FORK_COUNT.fetch_add(1, Relaxed);
            }
            static REGISTRATION: std::sync::Once = std::sync::Once::new();
            REGISTRATION.call_once(|| {
                // SAFETY: the handler only increments an atomic.
                _ = unsafe { libc::pthread_atfork(None, None, Some(increment_fork_count)) }
            });
        }
        Self(FORK_COUNT.load(Relaxed))
    }

    /// Returns `false` in a child that was forked after `self` was created.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORK_COUNT.load(Relaxed)
    }

    #[inline]
    pub(crate) fn check_not_forked(self) -> Result<()> {
        if self.is_current() {
            return Ok(());
        }
        std::hint::cold_path();
        Err(Error::ForkedChild)
    }
}
