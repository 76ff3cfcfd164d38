//! Queries the memory and the address space that this process can still allocate.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod os;

use std::io::{self, BufRead};
use std::ptr;

use crate::error::{Error, Result};

/// Fails if the host, or this process's control group or job object, has fewer than `requested`
/// bytes free.
pub(crate) fn check_host_memory(requested: usize) -> Result<()> {
    match os::query_free_memory() {
        Some((available, limited_by)) if available < requested => Err(Error::ExceedsHostMemory {
            requested,
            available,
            limited_by,
        }),
        _ => Ok(()),
    }
}

/// Returns the number of bytes that this process can still allocate, and the source of that limit.
pub(crate) fn query_free_memory() -> Option<(usize, &'static str)> {
    os::query_free_memory()
}

/// Returns the number of bytes that this process can still allocate, if the OS reports it.
pub fn query_host_free_bytes() -> Option<usize> {
    os::query_free_memory().map(|(free_bytes, _)| free_bytes)
}

/// Returns the anonymous memory of all processes in bytes, on Linux only. Unlike a process's
/// resident set size, it includes pages that are unmapped but not yet freed.
pub fn query_host_used_bytes() -> Option<usize> {
    os::query_used_bytes()
}

/// Returns the process's mapping count and its limit, if the OS has such a limit.
pub(super) fn count_mappings() -> Option<(usize, usize)> {
    let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").ok()?;
    let maps = io::BufReader::new(std::fs::File::open("/proc/self/maps").ok()?);
    let used_count = maps.split(b'\n').map_while(Result::ok).count();
    Some((used_count, limit.trim().parse().ok()?))
}

/// Returns the number of bytes left under the address space limit, if there is one.
pub(super) fn query_free_address_space() -> Option<usize> {
    os::query_free_address_space()
}

/// Returns the size in bytes of the largest unmapped address range, capped by the address space
/// limit. Returns `None` in a 64-bit process without such a limit.
pub(crate) fn query_largest_address_gap() -> Option<usize> {
    if usize::BITS >= 64 {
        return query_free_address_space();
    }
    let mapped = region::query_range(ptr::null::<u8>(), usize::MAX).ok()?;
    let mut end = 0;
    let gaps = mapped.map_while(Result::ok).map(|region| {
        let gap = region.as_range().start.saturating_sub(end);
        end = region.as_range().end;
        gap
    });
    // No allocation can be larger than `isize::MAX`.
    let gap = gaps.max()?.min(isize::MAX as usize);
    Some(gap.min(query_free_address_space().unwrap_or(gap)))
}
