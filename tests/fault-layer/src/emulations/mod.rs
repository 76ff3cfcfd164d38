//! Emulates the memory behaviour and command ordering of GPU drivers on a CPU driver.
//!
//! `FAULT_LAYER_EMULATE` names the driver for the whole process.

/// Calls the driver.
macro_rules! call_driver {
    ($name:ident($($arg:expr),* $(,)?)) => {
        ($crate::emulations::get_driver_table().$name
            .expect("the loader left a dispatch table entry null"))($($arg),*)
    };
}

mod cuda;
mod i915;
mod identity;
mod mali;
mod pal;
mod rocm;
mod scheduler;
mod scheduler_hooks;

use std::env;
use std::sync::atomic::{AtomicPtr, Ordering};

use opencl_sys::cl_icd::cl_icd_dispatch;

use identity::Identity;
use scheduler::Schedule;

static DRIVER_TABLE: AtomicPtr<cl_icd_dispatch> = AtomicPtr::new(std::ptr::null_mut());

fn get_driver_table() -> &'static cl_icd_dispatch {
    // SAFETY: `create_dispatch_table` stores a leaked table before it returns any hook.
    unsafe { &*DRIVER_TABLE.load(Ordering::Acquire) }
}

/// Returns a copy of `driver_table` with the hooks of the selected emulation installed.
pub(crate) fn create_dispatch_table(driver_table: cl_icd_dispatch) -> cl_icd_dispatch {
    // SAFETY: a table is plain function pointers.
    let mut table = unsafe { std::ptr::read(&driver_table) };
    DRIVER_TABLE.store(Box::into_raw(Box::new(driver_table)), Ordering::Release);
    match env::var("FAULT_LAYER_EMULATE").unwrap_or_default().as_str() {
        "" => {}
        "i915" => i915::install_hooks(&mut table),
        "rocm" => rocm::install_hooks(&mut table),
        "rocm-card" => Identity::ROCM_CARD.install_hooks(&mut table),
        "rocm-apu" => Identity::ROCM_APU.install_hooks(&mut table),
        "pal" => {
            Identity::PAL.install_hooks(&mut table);
            pal::install_hooks(&mut table);
        }
        "pocl-cuda" => {
            Identity::CUDA.install_hooks(&mut table);
            cuda::install_hooks(&mut table);
        }
        "nvidia" => Identity::NVIDIA.install_hooks(&mut table),
        "amd-windows" => mali::install_hooks_with_relocated_maps(&mut table),
        "mali" => {
            Identity::MALI.install_hooks(&mut table);
            mali::install_hooks(&mut table);
        }
        "single-engine" => scheduler_hooks::install_hooks(&mut table, Schedule::SingleEngine),
        "lazy-completion" => scheduler_hooks::install_hooks(&mut table, Schedule::LazyCompletion),
        "batched-completion" => {
            scheduler_hooks::install_hooks(&mut table, Schedule::BatchedCompletion)
        }
        "deferred-start" => scheduler_hooks::install_hooks(&mut table, Schedule::DeferredStart),
        other => panic!("FAULT_LAYER_EMULATE is {other:?}, which names no emulation"),
    }
    table
}
