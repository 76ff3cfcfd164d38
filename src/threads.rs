//! Starts the library's threads, and keeps them from outliving an arena or the process.

use std::cell::Cell;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::wait::{lock, wait_until};

/// How long an arena's drop, or the process's exit, waits for threads that run the user's code.
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);

thread_local! {
    static IS_LIBRARY_THREAD: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn spawn_thread(
    name: &str,
    job: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    #[cfg(unix)]
    check_free_mappings().map_err(io::Error::other)?;
    thread::Builder::new().name(name.to_owned()).spawn(|| {
        IS_LIBRARY_THREAD.set(true);
        job();
    })
}

/// Fails if the process is near its mapping limit. A new thread aborts the process if its stack can
/// be mapped but its signal stack cannot.
#[cfg(unix)]
fn check_free_mappings() -> region::Result<()> {
    const MAPPING_COUNT: usize = 9;
    let page_size = region::page::size();
    let pages = region::alloc(MAPPING_COUNT * page_size, region::Protection::NONE)?;
    (1..MAPPING_COUNT).step_by(2).try_for_each(|index| {
        let page = pages.as_ptr::<u8>().wrapping_add(index * page_size);
        // SAFETY: the page is part of `pages`, to which nothing refers.
        unsafe { region::protect(page, page_size, region::Protection::READ) }
    })
}

/// Drops `value`, and stops a panic in its `Drop` from reaching the caller or the driver. The panic
/// hook still reports it.
pub(crate) fn drop_without_unwinding<T>(value: T) {
    let _ = panic::catch_unwind(AssertUnwindSafe(move || drop(value)));
}

/// Threads that are joined together.
#[derive(Default)]
pub(crate) struct ThreadSet(Mutex<Vec<JoinHandle<()>>>);

impl ThreadSet {
    pub(crate) fn spawn(&self, name: &str, job: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let mut threads = lock(&self.0);
        join_finished(&mut threads);
        threads.push(spawn_thread(name, job)?);
        Ok(())
    }

    /// Joins every thread but the current one, which may be dropping the arena.
    pub(crate) fn join_all(&self) {
        let current = thread::current().id();
        let are_joined = wait_until(JOIN_TIMEOUT, || {
            let mut threads = lock(&self.0);
            join_finished(&mut threads);
            threads.iter().all(|handle| handle.thread().id() == current)
        });
        if !are_joined {
            log::error!(
                "joining threads timed out after {JOIN_TIMEOUT:?}: an import owner's `Drop` or a \
                 waker is blocked"
            );
        }
    }
}

fn join_finished(threads: &mut Vec<JoinHandle<()>>) {
    for handle in threads.extract_if(.., |handle| handle.is_finished()) {
        let _ = handle.join();
    }
}

/// Cleanup that no arena's drop waits for.
#[derive(Clone, Copy)]
pub(crate) enum Cleanup {
    /// The release of a dropped import or of a layer buffer, whose commands may never complete.
    PendingRelease,
    /// An owner's `Drop`, or an arena's shutdown.
    Running,
}

/// The number of live exit guards, indexed by [`Cleanup`].
static EXIT_GUARD_COUNTS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Runs `job`, a background thread's driver calls. Returns `None` without running it if the process
/// is exiting, because exit unloads the driver.
pub(crate) fn run_unless_exiting<T>(job: impl FnOnce() -> T) -> Option<T> {
    let _exit_guard = ExitGuard::new(Cleanup::Running);
    (!IS_EXITING.load(Ordering::SeqCst)).then(job)
}

/// Delays process exit until it is dropped or a timeout elapses.
pub(crate) struct ExitGuard(Cleanup);

impl ExitGuard {
    pub(crate) fn new(cleanup: Cleanup) -> Self {
        // Windows terminates the other threads before it runs a DLL's exit handlers.
        #[cfg(unix)]
        register_exit_handler();
        EXIT_GUARD_COUNTS[cleanup as usize].fetch_add(1, Ordering::SeqCst);
        Self(cleanup)
    }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        EXIT_GUARD_COUNTS[self.0 as usize].fetch_sub(1, Ordering::Release);
    }
}

#[cfg(unix)]
fn register_exit_handler() {
    use crate::host::ForkGeneration;

    const PENDING_RELEASE_TIMEOUT: Duration = Duration::from_secs(1);
    static GENERATION: std::sync::OnceLock<ForkGeneration> = std::sync::OnceLock::new();
    extern "C" fn wait_for_guards() {
        // A forked child inherits the counts but not the threads, and a library thread that calls
        // `exit` would wait for its own guard.
        if GENERATION
            .get()
            .is_some_and(|generation| generation.is_current())
            && !IS_LIBRARY_THREAD.get()
        {
            let wait_for_cleanup = |cleanup: Cleanup, timeout| {
                wait_until(timeout, || {
                    EXIT_GUARD_COUNTS[cleanup as usize].load(Ordering::SeqCst) == 0
                })
            };
            wait_for_cleanup(Cleanup::PendingRelease, PENDING_RELEASE_TIMEOUT);
            IS_EXITING.store(true, Ordering::SeqCst);
            wait_for_cleanup(Cleanup::Running, JOIN_TIMEOUT);
        }
    }
    GENERATION.get_or_init(|| {
        // SAFETY: the handler only uses atomics and sleeps.
        unsafe { libc::atexit(wait_for_guards) };
        ForkGeneration::current()
    });
}
