//! Commits and decommits reserved pages with POSIX calls.

use std::io;

use region::Protection;

use crate::host::HostRange;
use crate::host::providers::reserved::is_unmapped;

/// # Safety
/// The caller has reserved `pages`.
pub(super) unsafe fn commit(pages: HostRange) -> io::Result<()> {
    let start = pages.address as *const u8;
    // SAFETY: `pages` is in a reservation, and adding access invalidates no reference.
    unsafe { region::protect(start, pages.bytes, Protection::READ_WRITE) }.map_err(io::Error::other)
}

/// Replaces `pages` with a new inaccessible mapping, because what `madvise` frees, and when, varies
/// between systems. After an error the pages are still committed.
///
/// # Safety
/// The caller has reserved `pages`, and nothing refers to them.
pub(super) unsafe fn decommit(pages: HostRange) -> io::Result<()> {
    let start = pages.address as *mut _;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED;
    // SAFETY: the caller owns the addresses, and nothing refers to them.
    let map = || unsafe { libc::mmap(start, pages.bytes, libc::PROT_NONE, flags, -1, 0) };
    if map() != libc::MAP_FAILED {
        return Ok(());
    }
    let error = io::Error::last_os_error();
    if !is_unmapped(pages) {
        return Err(error);
    }
    // The failed call has freed the pages. If this retry also fails, their next commit fails too.
    map();
    Ok(())
}
