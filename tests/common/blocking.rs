//! Helpers for asserting that an operation blocks. Each gives an operation that wrongly does not
//! block the time to complete.

use std::ptr;
use std::sync::mpsc;
use std::thread::{Scope, ScopedJoinHandle};

use clarena::{Arena, Kernel};
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE};

use super::{create_queue, wait_until};

/// Runs `operation` on a new thread, and returns once that thread waits. Panics if it finishes.
///
/// Create the `BlockingEvent` inside `scope`, so that a panic completes it before the scope joins.
#[track_caller]
pub fn spawn_blocked<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    operation: impl FnOnce() -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    let thread = spawn_until_blocked(scope, operation);
    assert!(
        !thread.is_finished(),
        "`operation` returned without waiting"
    );
    thread
}

/// Runs `operation` on a new thread, and returns once that thread waits or finishes.
#[track_caller]
pub fn spawn_until_blocked<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    operation: impl FnOnce() -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    let (sender, receiver) = mpsc::channel();
    let thread = scope.spawn(move || {
        sender.send(ThreadMonitor::for_current_thread()).unwrap();
        operation()
    });
    let mut monitor = receiver.recv().unwrap();
    wait_until(|| thread.is_finished() || monitor.poll_is_waiting());
    thread
}

/// Reads a thread's scheduler state, so that a preempted thread never counts as waiting.
#[cfg(target_os = "linux")]
struct ThreadMonitor {
    stat_path: std::path::PathBuf,
    consecutive_sleep_count: usize,
}

#[cfg(target_os = "linux")]
impl ThreadMonitor {
    /// More consecutive sleeping polls than a contended lock or a driver round trip can cause.
    const MIN_SLEEP_COUNT: usize = 50;
    /// Some drivers spin instead of sleeping. A tick is 10 ms of the thread's own processor time.
    const MIN_SPIN_TICKS: u64 = 20;

    fn for_current_thread() -> Self {
        Self {
            stat_path: std::fs::canonicalize("/proc/thread-self/stat").unwrap(),
            consecutive_sleep_count: 0,
        }
    }

    fn poll_is_waiting(&mut self) -> bool {
        // The file disappears when the thread exits.
        let stat = std::fs::read_to_string(&self.stat_path).unwrap_or_default();
        let Some((_, after_name)) = stat.rsplit_once(") ") else {
            return false;
        };
        let fields: Vec<_> = after_name.split(' ').collect();
        let [user_ticks, system_ticks] =
            [11, 12].map(|index| fields[index].parse::<u64>().unwrap());
        self.consecutive_sleep_count = match fields[0] {
            "S" => self.consecutive_sleep_count + 1,
            _ => 0,
        };
        self.consecutive_sleep_count >= Self::MIN_SLEEP_COUNT
            || user_ticks + system_ticks >= Self::MIN_SPIN_TICKS
    }
}

/// Without a scheduler state to read, a thread counts as waiting after a fixed number of polls.
#[cfg(not(target_os = "linux"))]
struct ThreadMonitor {
    poll_count: usize,
}

#[cfg(not(target_os = "linux"))]
impl ThreadMonitor {
    const MIN_POLL_COUNT: usize = 200;

    fn for_current_thread() -> Self {
        Self { poll_count: 0 }
    }

    fn poll_is_waiting(&mut self) -> bool {
        self.poll_count += 1;
        self.poll_count >= Self::MIN_POLL_COUNT
    }
}

/// Runs `kernel`, which is `add` or `set`, over `len` elements on a new queue and waits for it.
///
/// This gives an earlier flushed launch of the same kernel and size the time to compile and run,
/// unless something blocks it.
pub fn wait_for_unrelated_launches(arena: &Arena, kernel: &Kernel, len: usize) {
    const LAUNCH_COUNT: usize = 8;
    let (unrelated_queue, null) = (create_queue(arena, 0), ptr::null());
    // SAFETY: no host pointer is passed, and there is one work-item for each element.
    unsafe {
        let buffer =
            Buffer::<u32>::create(arena.context(), CL_MEM_READ_WRITE, len, ptr::null_mut());
        let buffer = buffer.unwrap();
        kernel.set_arg(0, &buffer).unwrap();
        kernel.set_arg(1, &0u32).unwrap();
        for _ in 0..LAUNCH_COUNT {
            let event =
                unrelated_queue.enqueue_nd_range_kernel(kernel.get(), 1, null, &len, null, &[]);
            event.unwrap().wait().unwrap();
        }
    }
}
