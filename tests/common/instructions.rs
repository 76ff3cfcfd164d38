//! Measures cost in instructions, which do not depend on the machine's load.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Counts the instructions that `operation` executes on this thread, by single-stepping it.
///
/// Call it in a subprocess, because a driver's compiler installs a handler for SIGTRAP.
pub fn count_instructions(operation: impl FnOnce()) -> usize {
    static TRAP_COUNT: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count_trap(_: libc::c_int) {
        TRAP_COUNT.fetch_add(1, Relaxed);
    }
    fn toggle_trap_flag() {
        // SAFETY: this changes only the trap flag, whose signal has a handler, and restores `rsp`.
        unsafe { std::arch::asm!("pushfq", "xor qword ptr [rsp], 0x100", "popfq") };
    }
    // SAFETY: the handler only increments an atomic.
    unsafe { libc::signal(libc::SIGTRAP, count_trap as *const () as libc::sighandler_t) };
    toggle_trap_flag();
    operation();
    toggle_trap_flag();
    TRAP_COUNT.swap(0, Relaxed)
}
