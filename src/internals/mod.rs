//! Library internals for the command line, the layer and the bindings. They are not public API, and
//! change without notice.

#[cfg(feature = "layer")]
mod constant_check;
mod high_water_mark;
#[cfg(feature = "layer")]
mod huge_page_policy;
#[cfg(feature = "layer")]
mod layer_pool;
#[cfg(feature = "layer")]
mod pooled_buffer;
mod simulated_arena;
mod size;

use crate::device::DeviceInfo;
use crate::{Arena, Builder};

pub use crate::arena::is_env_flag_set;
pub use crate::device::DriverWorkarounds;
pub use crate::host::{query_host_free_bytes, query_host_used_bytes};
pub use high_water_mark::{RawAllocator, get_recommended_capacity};
pub use simulated_arena::{SimulatedAllocation, SimulatedArena};
pub use size::parse_size;

/// Writing and reading traces.
pub mod trace {
    pub use crate::trace::*;
}
#[cfg(feature = "layer")]
pub use {
    crate::host::ForkGeneration, crate::opencl::api::set_next_layer, crate::report::Bytes,
    constant_check::ConstantCheck, layer_pool::LayerPool, pooled_buffer::PooledBuffer,
};

/// Returns the builder of a binding's arena, which has only raw buffers. With `None` the arena grows.
pub fn create_binding_builder(capacity_bytes: Option<usize>) -> Builder {
    // A strict capacity omits the pooled segment, which raw buffers do not use.
    (capacity_bytes.map_or_else(Arena::growing_builder, Arena::builder)).strict_capacity(true)
}

/// Returns the message of `error` without call sites, which would all be lines of the binding.
pub fn format_binding_error(mut error: crate::Error) -> String {
    if let crate::Error::OutOfMemory {
        largest_holders, ..
    } = &mut error
    {
        largest_holders.clear();
    }
    error.to_string()
}

/// Returns the workarounds that the driver of `device` needs.
pub fn get_workarounds(device: &DeviceInfo) -> DriverWorkarounds {
    device.get_workarounds()
}

/// Returns the workarounds for a raw device handle, or `None` if a query fails.
///
/// # Safety
/// `device` is valid.
#[cfg(feature = "layer")]
pub unsafe fn query_workarounds(device: opencl_sys::cl_device_id) -> Option<DriverWorkarounds> {
    // SAFETY: `device` is valid.
    Some(unsafe { DeviceInfo::query(device) }.ok()?.get_workarounds())
}

/// Returns the maximum segment size of an arena on `context`, or `None` if a query fails.
///
/// # Safety
/// `context` is valid.
#[cfg(feature = "layer")]
pub unsafe fn query_max_segment_bytes(context: opencl_sys::cl_context) -> Option<usize> {
    // SAFETY: `context` is valid.
    let context = unsafe { crate::opencl::retain_context(context) }.ok()?;
    let devices = crate::device::list_devices(&context).ok()?;
    let rules = crate::device::LayoutRules::new(&devices, false, crate::Backing::Reserved);
    Some(rules.get_max_contiguous_bytes())
}

/// Returns why a typical GPU's driver would copy a buffer over this host range, if it would.
#[cfg(feature = "layer")]
pub fn get_copy_reason(address: usize, bytes: usize) -> Option<&'static str> {
    crate::device::LayoutRules::for_default_gpu(0)
        .get_copy_reason(crate::host::HostRange { address, bytes })
}
