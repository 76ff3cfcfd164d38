//! An OpenCL layer that makes a real driver fail on demand, and counts its handles.
//!
//! A test calls [`install_layer`] before any OpenCL call, and then sets faults through
//! [`with_fault_plan`]. Any other program can run with this library in `OPENCL_LAYERS`, and
//! `FAULT_LAYER_REPORT_SECONDS` then sets the interval at which its reference counts are printed.
//! `FAULT_LAYER_EMULATE` selects one of the GPU drivers in `emulations`.
#![cfg(all(target_os = "linux", target_endian = "little"))]

mod artifacts;
mod emulations;
mod fault_plan;
mod hooks;
mod reference_counts;
mod reference_owners;

use std::ffi::{CString, c_void};
use std::sync::OnceLock;
use std::{env, mem};

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::cl_layer::*;
use opencl_sys::*;

pub use artifacts::find_artifact;
pub use fault_plan::{Fault, FaultPlan};
pub use reference_counts::ObjectKind;

static LIBRARY_PATH: OnceLock<CString> = OnceLock::new();

/// Sets `OPENCL_LAYERS`, so that the ICD loader loads this layer when it initialises.
///
/// # Safety
/// No thread reads the environment from C before the first call has returned.
pub unsafe fn install_layer() {
    LIBRARY_PATH.get_or_init(|| {
        let path = find_artifact("libfault_layer.so");
        // SAFETY: no thread reads the environment from C until this initialisation has returned.
        unsafe { env::set_var("OPENCL_LAYERS", &path) };
        CString::new(path.into_os_string().into_encoded_bytes())
            .expect("the layer's path contains a NUL byte")
    });
}

/// Calls `visit` with the calling thread's fault plan. Panics unless the loader has opened the
/// layer.
pub fn with_fault_plan<T>(visit: impl FnOnce(&mut FaultPlan) -> T) -> T {
    type Entry = fn(&mut dyn FnMut(&mut FaultPlan));
    let path = LIBRARY_PATH
        .get()
        .expect("call `install_layer` before `with_fault_plan`");
    // SAFETY: the symbol is `fault_layer_visit_plan` from the same compilation as this rlib, so its
    // type is `Entry`.
    let entry = unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        assert!(!library.is_null(), "the loader did not open {path:?}");
        let symbol = libc::dlsym(library, c"fault_layer_visit_plan".as_ptr());
        mem::transmute::<*mut c_void, Option<Entry>>(symbol)
            .expect("the layer does not export `fault_layer_visit_plan`")
    };
    let (mut visit, mut result) = (Some(visit), None);
    entry(&mut |plan| result = visit.take().map(|visit| visit(plan)));
    result.expect("the layer did not call `visit`")
}

/// The entry point through which a test's rlib reaches the cdylib that the loader opened.
#[unsafe(no_mangle)]
fn fault_layer_visit_plan(visit: &mut dyn FnMut(&mut FaultPlan)) {
    fault_plan::FAULT_PLAN.with_borrow_mut(|plan| {
        plan.reference_counts = plan.reference_owner.get_nonzero_counts();
        visit(plan);
    });
}

/// Tells the loader the layer's version.
#[unsafe(no_mangle)]
unsafe extern "C" fn clGetLayerInfo(
    property: cl_layer_info,
    size: usize,
    value: *mut cl_layer_api_version,
    size_out: *mut usize,
) -> cl_int {
    let required_bytes = size_of::<cl_layer_api_version>();
    if property != CL_LAYER_API_VERSION || (!value.is_null() && size < required_bytes) {
        return CL_INVALID_VALUE;
    }
    // SAFETY: the loader passes null or writable pointers.
    unsafe {
        if !value.is_null() {
            *value = CL_LAYER_API_VERSION_100;
        }
        if !size_out.is_null() {
            *size_out = required_bytes;
        }
    }
    CL_SUCCESS
}

/// Stores the next layer's dispatch table, and returns this layer's to the loader.
#[unsafe(no_mangle)]
unsafe extern "C" fn clInitLayer(
    entry_count: cl_uint,
    next: *const cl_icd_dispatch,
    entry_count_out: *mut cl_uint,
    table_out: *mut *const cl_icd_dispatch,
) -> cl_int {
    let entry_count = (entry_count as usize).min(size_of::<cl_icd_dispatch>() / size_of::<usize>());
    // SAFETY: a table is nullable function pointers, and the loader's has `entry_count` of them.
    unsafe {
        let mut next_table: cl_icd_dispatch = mem::zeroed();
        let words = (&raw mut next_table).cast::<usize>();
        words.copy_from(next.cast(), entry_count);
        (*entry_count_out, *table_out) = (
            entry_count as cl_uint,
            hooks::create_dispatch_table(emulations::create_dispatch_table(next_table)),
        );
    }
    reference_counts::start_reporting_if_enabled();
    CL_SUCCESS
}

/// Newer loaders call this instead of [`clInitLayer`].
#[unsafe(no_mangle)]
unsafe extern "C" fn clInitLayerWithProperties(
    entry_count: cl_uint,
    next: *const cl_icd_dispatch,
    entry_count_out: *mut cl_uint,
    table_out: *mut *const cl_icd_dispatch,
    _properties: *const cl_layer_properties,
) -> cl_int {
    // SAFETY: `next` has `entry_count` entries, and both output pointers are writable.
    unsafe { clInitLayer(entry_count, next, entry_count_out, table_out) }
}
