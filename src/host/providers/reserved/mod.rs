//! The reserved backing: a large address range whose pages are committed and decommitted on demand.

#[cfg(all(target_os = "linux", not(clarena_portable_pages)))]
#[path = "linux/mod.rs"]
mod os;
#[cfg(any(not(target_os = "linux"), clarena_portable_pages))]
#[path = "portable/mod.rs"]
mod os;

use std::io;

use super::MemoryProvider;
use crate::error::{Error, Result};
use crate::host::limits::query_free_address_space;

pub(in crate::host) fn reserve(bytes: usize) -> Result<Box<dyn MemoryProvider>> {
    if usize::BITS < 64 {
        let cause = io::Error::new(
            io::ErrorKind::Unsupported,
            "the reserved backing needs a 64-bit process; use `Backing::Heap`",
        );
        return Err(wrap_os_error("reserve addresses for", bytes)(cause));
    }
    os::reserve(bytes)
}

/// Fails if reserving `bytes` would leave too little address space for the rest of the process.
pub(in crate::host) fn check_address_space_limit(bytes: usize) -> Result<()> {
    const LIMIT_DIVISOR: usize = 16;
    if let Some(free_bytes) = query_free_address_space()
        && bytes > free_bytes / LIMIT_DIVISOR
    {
        let cause = io::Error::other(format!(
            "the size exceeds 1/{LIMIT_DIVISOR} of the {free_bytes} bytes left under `ulimit -v`"
        ));
        return Err(wrap_os_error("reserve addresses for", bytes)(cause));
    }
    Ok(())
}

/// Returns whether part of `pages` has no mapping, not even an inaccessible one.
#[cfg(unix)]
fn is_unmapped(pages: crate::host::HostRange) -> bool {
    // SAFETY: an asynchronous `msync` changes no byte, and accepts any address.
    let status = unsafe { libc::msync(pages.address as *mut _, pages.bytes, libc::MS_ASYNC) };
    status != 0 && io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM)
}

/// Returns a function that wraps an I/O error in [`Error::Os`].
fn wrap_os_error(action: &'static str, bytes: usize) -> impl Fn(io::Error) -> Error {
    move |cause| Error::Os {
        action,
        bytes,
        cause,
    }
}
