//! An OpenCL layer that allocates an application's large buffers from a pool of reused pages.
//!
//! This crate has only the hooks, which select the buffers to pool and make them behave like the
//! driver's. Pages, placement, guards and checks are in the library. `docs/layer.md` is the manual.

/// Calls the next layer or the driver.
macro_rules! call_next {
    ($name:ident($($arg:expr),*)) => {
        ($crate::get_layer().next.$name.expect("the loader fills every entry"))($($arg),*)
    };
}

/// Queries the next layer or the driver for a scalar value, which is 0 if the query fails.
macro_rules! query_info {
    ($name:ident($object:expr, $parameter:expr)) => {
        $crate::abi::read_info_value(|size, value| {
            call_next!($name(
                $object,
                $parameter,
                size,
                value,
                std::ptr::null_mut()
            ))
        })
    };
}

mod abi;
mod buffers;
mod handle_table;
mod images;
mod launches;
mod mem_object_hooks;
mod objects;
mod pinning;
mod queue_extensions;
mod queues;
mod settings;
mod statistics;
mod user_events;

use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::{mem, slice};

use clarena::internals::LayerPool;
use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::cl_layer::*;
use opencl_sys::*;

use abi::{catch_panic_status, write_info_value};
use objects::Objects;
use settings::Settings;

const DISPATCH_ENTRY_COUNT: usize = size_of::<cl_icd_dispatch>() / size_of::<usize>();

struct Layer {
    next: &'static cl_icd_dispatch,
    hooks: cl_icd_dispatch,
    settings: Settings,
    pool: LayerPool,
    objects: Objects,
}

// SAFETY: the dispatch tables hold only function pointers, which any thread can call.
unsafe impl Send for Layer {}
// SAFETY: the dispatch tables are immutable, and the other fields are `Sync`.
unsafe impl Sync for Layer {}

static LAYER: OnceLock<Layer> = OnceLock::new();

fn get_layer() -> &'static Layer {
    LAYER.get().expect("hooks run only after `clInitLayer`")
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the layer's API version or name to the loader.
///
/// # Safety
/// `value` is null or writable for `size` bytes, and `size_out` is null or writable.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn clGetLayerInfo(
    parameter: cl_layer_info,
    size: usize,
    value: *mut c_void,
    size_out: *mut usize,
) -> cl_int {
    let version = CL_LAYER_API_VERSION_100.to_ne_bytes();
    let bytes: &[u8] = match parameter {
        CL_LAYER_API_VERSION => &version,
        CL_LAYER_NAME => c"clarena".to_bytes_with_nul(),
        _ => return CL_INVALID_VALUE,
    };
    // SAFETY: `value` is null or writable for `size` bytes, and `size_out` is null or writable.
    unsafe { write_info_value(bytes, size, value, size_out) }
}

/// Stores the next layer's dispatch table, and returns this layer's table to the loader.
///
/// # Safety
/// `target` is null or has `entry_count` entries, and both outputs are null or writable.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn clInitLayer(
    entry_count: cl_uint,
    target: *const cl_icd_dispatch,
    entry_count_out: *mut cl_uint,
    table_out: *mut *const cl_icd_dispatch,
) -> cl_int {
    // SAFETY: the loader passes a table of `entry_count` entries, and writable outputs.
    let status = unsafe { initialize_layer(entry_count, target, entry_count_out, table_out) };
    // A loader that calls `clInitLayer` never calls `clDeinitLayer`.
    #[cfg(not(target_os = "linux"))]
    if status == CL_SUCCESS {
        // SAFETY: the layer is pinned, so the handler stays loaded.
        unsafe { libc::atexit(statistics::finish_recording) };
    }
    status
}

/// Replaces [`clInitLayer`] in newer loaders.
///
/// # Safety
/// `target` is null or has `entry_count` entries, and both outputs are null or writable.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn clInitLayerWithProperties(
    entry_count: cl_uint,
    target: *const cl_icd_dispatch,
    entry_count_out: *mut cl_uint,
    table_out: *mut *const cl_icd_dispatch,
    _properties: *const cl_layer_properties,
) -> cl_int {
    // SAFETY: the loader passes a table of `entry_count` entries, and writable outputs.
    unsafe { initialize_layer(entry_count, target, entry_count_out, table_out) }
}

/// Completes the report and the trace. The loader is pinned, so it calls this only at exit.
#[unsafe(no_mangle)]
pub extern "system" fn clDeinitLayer() -> cl_int {
    statistics::finish_recording();
    CL_SUCCESS
}

/// # Safety
/// `target` is null or has `entry_count` entries, and both outputs are null or writable.
unsafe fn initialize_layer(
    entry_count: cl_uint,
    target: *const cl_icd_dispatch,
    entry_count_out: *mut cl_uint,
    table_out: *mut *const cl_icd_dispatch,
) -> cl_int {
    // A second loader in the process has its own table, and this layer can forward to only one.
    if target.is_null() || entry_count_out.is_null() || table_out.is_null() || LAYER.get().is_some()
    {
        return CL_INVALID_VALUE;
    }
    let entry_count = DISPATCH_ENTRY_COUNT.min(entry_count as usize);
    // SAFETY: a table consists of nullable function pointers, of which `target` has `entry_count`.
    // Both outputs are writable.
    catch_panic_status(|| unsafe {
        let functions = slice::from_raw_parts(target.cast::<*const c_void>(), entry_count);
        let addresses = functions.iter().copied().chain([(&raw const LAYER).cast()]);
        addresses.for_each(pinning::pin_library);
        let mut next: cl_icd_dispatch = mem::zeroed();
        (&raw mut next)
            .cast::<usize>()
            .copy_from(target.cast(), entry_count);
        let layer = LAYER.get_or_init(|| Layer::new(clarena::internals::set_next_layer(next)));
        (*entry_count_out, *table_out) = (entry_count as cl_uint, &layer.hooks);
        CL_SUCCESS
    })
}

impl Layer {
    fn new(next: &'static cl_icd_dispatch) -> Self {
        settings::start_logging();
        let settings = Settings::from_environment();

        // SAFETY: a table consists of nullable function pointers. The loader forwards null entries.
        let mut hooks: cl_icd_dispatch = unsafe { mem::zeroed() };
        buffers::install_hooks(&mut hooks);
        images::install_hooks(&mut hooks);
        mem_object_hooks::install_hooks(&mut hooks);
        queues::install_hooks(&mut hooks);
        queue_extensions::install_hooks(&mut hooks);
        user_events::install_hooks(&mut hooks);
        if settings.has_guards {
            launches::install_hooks(&mut hooks);
        }
        statistics::start_recording(&settings);
        Self {
            next,
            hooks,
            pool: LayerPool::new(settings.capacity_bytes, settings.has_guards),
            objects: Objects::default(),
            settings,
        }
    }
}
