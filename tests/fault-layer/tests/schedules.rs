//! Checks each emulation of a GPU's scheduling with plain OpenCL calls. `scripts/drivers` runs the
//! library's ordering tests under them.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

#[path = "../../common/mod.rs"]
mod common;
mod scheduling;

use std::ptr::null;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use clarena::{Arena, Kernel};
use common::*;
use opencl3::command_queue::CommandQueue;
use opencl3::event::{CL_COMPLETE, Event};
use opencl3::memory::{Buffer, CL_MEM_USE_HOST_PTR};
use scheduling::{SPIN_SOURCE, run_under_schedule};

#[repr(align(4096))]
#[derive(Default)]
struct Flags([AtomicU32; 2]);

/// One launch of the kernel. Dropping it stops the kernel, so that a failed test cannot hang.
struct Probe {
    flags: &'static Flags,
    event: Event,
}

impl Probe {
    fn launch(arena: &Arena, queue: &CommandQueue, kernel: &Kernel, is_spinning: bool) -> Self {
        let flags: &Flags = Box::leak(Box::default());
        flags.0[1].store((!is_spinning).into(), SeqCst);
        let address = std::ptr::from_ref(flags).cast_mut().cast();
        // SAFETY: the flags are never freed, and the kernel touches only them.
        let event = unsafe {
            let buffer = Buffer::<u32>::create(arena.context(), CL_MEM_USE_HOST_PTR, 1024, address);
            let buffer = Box::leak(Box::new(buffer.unwrap()));
            kernel.set_arg(0, buffer).unwrap();
            queue.enqueue_nd_range_kernel(kernel.get(), 1, null(), &1, null(), &[])
        };
        let event = event.unwrap();
        Self { flags, event }
    }

    fn has_started(&self) -> bool {
        self.flags.0[0].load(SeqCst) == 1
    }

    fn is_complete(&self) -> bool {
        self.event.command_execution_status().unwrap().0 == CL_COMPLETE
    }

    fn stop_kernel(&self) {
        self.flags.0[1].store(1, SeqCst);
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.stop_kernel();
    }
}

/// Runs `test` with a function that launches a probe on the arena's queue, or on a second one.
fn run_with_probes(schedule: &str, test: impl FnOnce(&Arena, &dyn Fn(bool, bool) -> Probe)) {
    run_under_schedule(schedule, || {
        let arena = create_arena(MIB);
        let (kernel, second_queue) = (
            arena.kernel(SPIN_SOURCE, "spin").unwrap(),
            create_queue(&arena, 0),
        );
        test(&arena, &|is_on_second_queue, is_spinning| {
            let queue = if is_on_second_queue {
                &second_queue
            } else {
                arena.queue()
            };
            Probe::launch(&arena, queue, &kernel, is_spinning)
        });
    });
}

#[test]
fn single_engine_orders_kernels_across_queues_and_not_maps() {
    run_with_probes("single-engine", |arena, launch| {
        let (spinning, later) = (launch(false, true), launch(true, false));
        wait_until(|| spinning.has_started());
        // The map runs on the driver's second thread. If `later` were runnable, it would have run
        // there first.
        assert_all_equal(&mut create_filled_buffer(arena, 1024, 7), 7);
        assert!(!later.has_started());
        spinning.stop_kernel();
        later.event.wait().unwrap();
    });
}

#[test]
fn lazy_completion_hides_a_completion_until_a_flush() {
    run_with_probes("lazy-completion", |arena, launch| {
        let (first, second) = (launch(false, false), launch(false, false));
        wait_until(|| second.has_started());
        assert!(!first.is_complete());
        arena.queue().flush().unwrap();
        assert!(first.is_complete());
    });
}

#[test]
fn batched_completion_hides_a_completion_until_its_batch_completes() {
    run_with_probes("batched-completion", |_, launch| {
        let (first, spinning) = (launch(false, false), launch(false, true));
        wait_until(|| spinning.has_started());
        assert!(!first.is_complete());
        spinning.stop_kernel();
        wait_until(|| first.is_complete());
    });
}

#[test]
fn deferred_start_delays_a_kernel_until_a_flush() {
    run_with_probes("deferred-start", |arena, launch| {
        let unflushed = launch(false, false);
        launch(true, false).event.wait().unwrap();
        assert!(!unflushed.has_started());
        arena.queue().flush().unwrap();
        wait_until(|| unflushed.has_started());
    });
}
