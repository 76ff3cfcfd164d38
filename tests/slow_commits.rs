//! No thread waits while the operating system commits another thread's pages.
//!
//! This binary defines `madvise`, so the library under test links to that definition.
// The tests depend on the system calls of the reserved backing on Linux.
#![cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]

mod common;

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use clarena::Arena;
use common::*;
use libc::{c_int, c_long, c_void, size_t};

/// Blocks a thread's commits while `mutex` is locked.
#[derive(Default)]
struct CommitBlocker {
    mutex: Mutex<()>,
    is_reached: AtomicBool,
}

thread_local! {
    static COMMIT_BLOCKER: Cell<Option<&'static CommitBlocker>> = const { Cell::new(None) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn madvise(address: *mut c_void, len: size_t, advice: c_int) -> c_int {
    if let Some(blocker) = COMMIT_BLOCKER
        .get()
        .filter(|_| advice == libc::MADV_POPULATE_WRITE)
    {
        blocker.is_reached.store(true, Relaxed);
        drop(blocker.mutex.lock());
    }
    // SAFETY: the arguments are forwarded unchanged to the system call that libc's `madvise` makes,
    // so `address` and `len` are a range for which `advice` is valid.
    unsafe { libc::syscall(libc::SYS_madvise, address, len, advice as c_long) as c_int }
}

/// Fails unless `operation` returns while another thread is blocked in a commit of 16 MiB.
fn run_during_commit<T: Send>(arena: &Arena, operation: impl FnOnce() -> T + Send) -> T {
    let blocker: &CommitBlocker = Box::leak(Box::default());
    thread::scope(|scope| {
        let guard = blocker.mutex.lock().unwrap();
        let commit_thread = scope.spawn(|| {
            COMMIT_BLOCKER.set(Some(blocker));
            create_filled_buffer(arena, 16 * MIB / 4, 1)
        });
        wait_until(|| blocker.is_reached.load(Relaxed));
        let result = assert_completes_while_blocked(guard, operation);
        assert_all_equal(&mut commit_thread.join().unwrap(), 1);
        result
    })
}

fn create_lazy_arenas() -> [Arena; 2] {
    let builder = create_reserved_builder(64 * MIB).lazy(true);
    [false, true].map(|is_strict| builder.clone().strict_capacity(is_strict).build().unwrap())
}

#[test]
fn drops_buffers_during_commit() {
    for arena in create_lazy_arenas() {
        let buffers = [10, 2000, MIB / 4].map(|len| create_filled_buffer(&arena, len, 2));
        let import = import_filled_buffer(&arena, 4096, 2);
        run_during_commit(&arena, || drop((buffers, import)));
    }
}

#[test]
fn drops_buffers_during_commit_in_fragmented_arena() {
    let arena = create_reserved_builder(32 * MIB).build().unwrap();
    let mut live_buffers = fragment_arena(&arena, MIB);
    run_during_commit(&arena, || live_buffers.truncate(8));
    live_buffers
        .iter_mut()
        .for_each(|(expected, buffer)| assert_all_equal(buffer, *expected));
}

#[test]
fn allocates_resident_pages_during_commit() {
    for arena in create_lazy_arenas() {
        let [freed_buffer, _adjacent_buffer] =
            [MIB, 2000].map(|len| create_filled_buffer(&arena, len, 0));
        drop(freed_buffer);
        assert_all_equal(
            &mut run_during_commit(&arena, || create_filled_buffer(&arena, MIB / 4, 2)),
            2,
        );
    }
}

#[test]
fn allocates_uncommitted_pages_during_commit() {
    for arena in create_lazy_arenas() {
        assert_all_equal(
            &mut run_during_commit(&arena, || create_filled_buffer(&arena, MIB, 2)),
            2,
        );
    }
}
