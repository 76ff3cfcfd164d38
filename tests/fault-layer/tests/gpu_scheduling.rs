//! The library neither blocks nor delays a kernel under the emulations of a GPU's scheduling.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

#[path = "../../common/mod.rs"]
mod common;
mod scheduling;

use std::mem::DropGuard;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use clarena::{Arena, Buffer, Kernel, Launch};
use common::*;
use scheduling::{SPIN_SOURCE, run_under_schedule};

/// A kernel that sets a flag when it starts, and spins until the host sets another.
struct Spinner {
    kernel: Kernel,
    buffer: Buffer<u32>,
    flags: &'static [AtomicU32; 2],
}

impl Spinner {
    fn new(arena: &Arena) -> Self {
        let buffer = create_filled_buffer(arena, 2, 0);
        // The flags must outlive a test that panics while the kernel spins.
        std::mem::forget(arena.clone());
        Self {
            kernel: arena.kernel(SPIN_SOURCE, "spin").unwrap(),
            // SAFETY: the two words are aligned, and the arena never frees its heap backing.
            flags: unsafe { &*(buffer.address() as *const [AtomicU32; 2]) },
            buffer,
        }
    }

    fn create_launch<'a>(&'a mut self, arena: &'a Arena) -> Launch<'a> {
        arena.launch(&self.kernel).arg(&mut self.buffer).global([1])
    }

    fn has_started(&self) -> bool {
        self.flags[0].load(SeqCst) == 1
    }

    /// Returns a guard that stops the kernel when it is dropped.
    fn create_stop_guard(&self) -> impl Sized + use<> {
        DropGuard::new(&self.flags[1], |flag| flag.store(1, SeqCst))
    }
}

fn run_under_emulation(schedule: &str, test: impl FnOnce(&Arena)) {
    run_under_schedule(schedule, || {
        test(&create_heap_builder(4 * MIB).build().unwrap());
    });
}

#[test]
fn maps_small_zeroed_buffers_while_single_engine_is_busy() {
    run_under_emulation("single-engine", |arena| {
        let (mut spinner, mut unrelated) =
            (Spinner::new(arena), create_filled_buffer(arena, 1024, 0));
        launch_kernel(arena, &build_kernel(arena, "set"), &mut unrelated, 7);
        let stop_guard = spinner.create_stop_guard();
        // SAFETY: the kernel uses two words.
        unsafe { spinner.create_launch(arena).run() }.unwrap();
        arena.queue().flush().unwrap();
        wait_until(|| spinner.has_started());
        assert_completes_while_blocked(stop_guard, || {
            let mut zeroed = [1, 1000, 4096].map(|len| arena.zeroed(len).unwrap());
            assert_all_equal(&mut unrelated, 7);
            zeroed
                .iter_mut()
                .for_each(|buffer| assert_all_equal(buffer, 0));
        });
    });
}

fn assert_is_done_does_not_block(schedule: &str) {
    run_under_emulation(schedule, |arena| {
        let [mut first, mut later] = [(); 2].map(|()| Spinner::new(arena));
        let [first_guard, later_guard] = [&first, &later].map(Spinner::create_stop_guard);
        // SAFETY: the kernel uses two words.
        let [first_completion, later_completion] = [&mut first, &mut later]
            .map(|spinner| unsafe { spinner.create_launch(arena).submit() }.unwrap());

        // The test never flushes or waits, so polling alone has to start the kernels.
        let first_flags = first.flags;
        assert_completes_while_blocked(first_guard, || {
            wait_until(|| {
                assert!(!first_completion.is_done().unwrap());
                first_flags[0].load(SeqCst) == 1
            });
            assert!(!first_completion.is_done().unwrap());
        });
        let later_flags = later.flags;
        assert_completes_while_blocked(later_guard, || {
            wait_until(|| {
                assert!(!later_completion.is_done().unwrap());
                later_flags[0].load(SeqCst) == 1
            });
            // Either result is valid, since a batch completes together.
            first_completion.is_done().unwrap();
        });
        wait_until(|| first_completion.is_done().unwrap());
        wait_until(|| later_completion.is_done().unwrap());
    });
}

#[test]
fn polls_without_blocking_under_single_engine() {
    assert_is_done_does_not_block("single-engine");
}

#[test]
fn polls_without_blocking_under_lazy_completion() {
    assert_is_done_does_not_block("lazy-completion");
}

#[test]
fn polls_without_blocking_under_batched_completion() {
    assert_is_done_does_not_block("batched-completion");
}

#[test]
fn polls_without_blocking_under_deferred_start() {
    assert_is_done_does_not_block("deferred-start");
}

#[test]
fn starts_a_deferred_launch_at_the_next_host_access() {
    run_under_emulation("deferred-start", |arena| {
        let set_kernel = build_kernel(arena, "set");
        // An access must flush whether or not it needs a map, and whether it reads or writes.
        for (needs_map, is_write) in [(false, false), (false, true), (true, false), (true, true)] {
            println!("needs_map: {needs_map}, is_write: {is_write}");
            let (mut spinner, mut unrelated_buffer) =
                (Spinner::new(arena), create_filled_buffer(arena, 1024, 7));
            if needs_map {
                launch_kernel(arena, &set_kernel, &mut unrelated_buffer, 7);
                arena.queue().finish().unwrap();
            }
            let stop_guard = spinner.create_stop_guard();
            // SAFETY: the kernel uses two words.
            unsafe { spinner.create_launch(arena).run() }.unwrap();
            if is_write {
                unrelated_buffer.write().unwrap().fill(8);
            } else {
                assert_all_equal(&mut unrelated_buffer, 7);
            }
            wait_until(|| spinner.has_started());
            drop(stop_guard);
            arena.queue().finish().unwrap();
        }
    });
}
