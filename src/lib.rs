#![doc = include_str!(concat!(env!("OUT_DIR"), "/README.md"))]
#![cfg_attr(docsrs, feature(doc_cfg))]

// Each module depends only on those that are declared before it.
pub mod placement;

mod report;
mod wait;

mod error;

mod host;

mod threads;

#[allow(
    missing_debug_implementations,
    missing_docs,
    reason = "this is not public API"
)]
mod trace;

#[macro_use]
mod opencl;

mod device;

mod sync;

mod allocator;

mod arena;

mod buffer;

mod launch;

#[doc(hidden)]
#[allow(missing_debug_implementations, reason = "this is not public API")]
pub mod internals;

/// The manual. Start with [`getting_started`](manual::getting_started).
#[cfg(any(doc, doctest))]
pub mod manual {
    include!(concat!(env!("OUT_DIR"), "/manual.rs"));
}

#[cfg(doctest)]
#[path = "../tests/compile_fail/borrow_rules.rs"]
mod borrow_rules;

pub use arena::{Arena, Builder};
pub use buffer::{ArenaVec, Buffer, Image, Lent, RawBuffer, ReadOnly, Slice, SliceMut};
pub use device::{DeviceInfo, Sharing, default_device, devices};
pub use error::{Error, Failure, LaunchFault, Overrun, Parameter, Result};
pub use host::Backing;
pub use launch::{Arg, Chunk, Completion, Kernel, Launch, Local, Program, Stream};
pub use report::{Holding, Report, Stats};
pub use sync::ReleasePolicy;
pub use {aligned_vec, bytemuck, imgref, opencl3};
