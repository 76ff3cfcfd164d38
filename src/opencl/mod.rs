//! Owned OpenCL handles and raw calls. Command ordering and driver workarounds are in higher
//! layers.

#[macro_use]
pub(crate) mod api;
mod builtin_type;
mod context;
mod destruction;
mod event;
mod image;
#[cfg(any(target_os = "linux", target_os = "android"))]
mod library_search;
mod map;
mod mem_object;
mod owned;
mod program;
mod queue;
#[cfg(all(windows, target_arch = "x86"))]
mod stdcall;

pub(crate) use builtin_type::{BuiltinType, Scalar, ScalarKind};
pub(crate) use context::{create_queue, query_queue_context, retain_context, retain_queue};
pub(crate) use destruction::{
    DestructionSignal, DestructionTracker, has_pending_destructions, poll_destructions,
};
pub(crate) use event::{Event, is_device_failure, query_event_context, query_event_status};
pub(crate) use image::{ImageLayout, ImageLimits, ObjectKey, PixelStorage};
#[cfg(any(target_os = "linux", target_os = "android"))]
pub(crate) use library_search::add_fallback_library_names;
pub(crate) use map::{MapMode, MappedPointer};
pub(crate) use mem_object::{MISSING_HANDLE_ERROR, MemObject, query_sub_buffer_offset};
pub(crate) use owned::ForkSafeHandle;
pub(crate) use program::{Program, query_source, set_kernel_arg};
pub(crate) use queue::{NdRange, Queue};
#[cfg(feature = "layer")]
pub(crate) use {
    context::{query_context_devices, query_queue_device},
    mem_object::query_mem_size,
};
