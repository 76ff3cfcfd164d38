//! Commits and decommits reserved pages on Windows.

use std::io;

use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_DECOMMIT, PAGE_READWRITE, VirtualAlloc, VirtualFree,
};

use crate::host::HostRange;
use crate::wait::{DRIVER_TIMEOUT, wait_until};

/// # Safety
/// The caller has reserved `pages`.
pub(super) unsafe fn commit(pages: HostRange) -> io::Result<()> {
    let start = pages.address as *const _;
    // SAFETY: `pages` is in a reservation, and a commit changes no committed byte.
    if unsafe { VirtualAlloc(start, pages.bytes, MEM_COMMIT, PAGE_READWRITE) }.is_null() {
        return Err(annotate_commit_error(io::Error::last_os_error()));
    }
    Ok(())
}

/// Adds a hint to `error`: only the innermost job object can be queried, but the limits of all
/// apply.
fn annotate_commit_error(error: io::Error) -> io::Error {
    let hint = "check the page file, and the limits of outer job objects (containers)";
    io::Error::new(error.kind(), format!("{error}; {hint}"))
}

/// # Safety
/// The caller has reserved `pages`, and nothing refers to them.
pub(super) unsafe fn decommit(pages: HostRange) -> io::Result<()> {
    // SAFETY: the pages are reserved, and nothing refers to them.
    retry_until_timeout(
        || unsafe { VirtualFree(pages.address as *mut _, pages.bytes, MEM_DECOMMIT) } != 0,
    )
}

/// Retries `call` for up to `DRIVER_TIMEOUT`, because Intel's driver unpins a released buffer's
/// pages asynchronously.
fn retry_until_timeout(mut call: impl FnMut() -> bool) -> io::Result<()> {
    let mut result = Ok(());
    wait_until(DRIVER_TIMEOUT, || {
        result = call().ok_or_else(io::Error::last_os_error);
        result.is_ok()
    });
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_failed_call_until_timeout() {
        let mut results = [false, false, true].into_iter();
        assert!(retry_until_timeout(|| results.next().unwrap()).is_ok());
        assert!(retry_until_timeout(|| false).is_err());
    }

    #[test]
    fn commit_error_mentions_outer_job_objects() {
        // SAFETY: the call fails, since the range passes the end of the address space.
        let error = unsafe { commit((usize::MAX - 0xFFFF..usize::MAX).into()) }.unwrap_err();
        assert!(error.to_string().contains("outer job objects"), "{error}");
    }
}
