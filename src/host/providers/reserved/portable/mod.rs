//! The reserved backing on Windows, macOS and other Unix systems, using only commit and decommit.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod os;

use std::io;
use std::ops::Range;

use region::Protection;

use super::wrap_os_error;
use crate::error::Result;
use crate::host::providers::{DecommitError, MemoryProvider};
use crate::host::{Backing, HostRange, get_page_size};

/// `remap` copies in steps of this size, so the resident total exceeds the capacity by at most
/// this.
const REMAP_STEP_BYTES: usize = 1 << 20;

struct Reservation {
    addresses: region::Allocation,
    commits_on_fault: bool,
}

// SAFETY: a `region::Allocation` is only an address and a length, which any thread may unmap.
unsafe impl Send for Reservation {}
// SAFETY: a shared reference only reads that address, and the system calls are thread-safe.
unsafe impl Sync for Reservation {}

pub(super) fn reserve(bytes: usize) -> Result<Box<dyn MemoryProvider>> {
    let addresses = region::alloc(bytes, Protection::NONE).map_err(io::Error::other);
    Ok(Box::new(Reservation {
        addresses: addresses.map_err(wrap_os_error("reserve addresses for", bytes))?,
        commits_on_fault: false,
    }))
}

impl Reservation {
    fn to_host_range(&self, range: &Range<usize>) -> HostRange {
        (self.get_base_address() + range.start..self.get_base_address() + range.end).into()
    }

    /// Makes `range` accessible. Its pages become resident on first access.
    fn make_accessible(&self, range: &Range<usize>) -> Result<()> {
        // SAFETY: the range is in the reservation, and no buffer covers it yet.
        let result = unsafe { os::commit(self.to_host_range(range)) };
        (result.inspect_err(|_| _ = self.decommit_range(range)))
            .map_err(wrap_os_error("commit", range.len()))
    }

    fn decommit_range(&self, range: &Range<usize>) -> Result<()> {
        // SAFETY: the range is in the reservation, and no buffer covers it.
        unsafe { os::decommit(self.to_host_range(range)) }
            .map_err(wrap_os_error("decommit", range.len()))
    }
}

impl MemoryProvider for Reservation {
    fn get_backing(&self) -> Backing {
        Backing::Reserved
    }

    fn get_base_address(&self) -> usize {
        self.addresses.as_range().start
    }

    fn enable_commit_on_fault(&mut self) {
        self.commits_on_fault = true;
    }

    fn commit(&self, range: Range<usize>) -> Result<()> {
        self.make_accessible(&range)?;
        if !self.commits_on_fault {
            for address in self
                .to_host_range(&range)
                .to_address_range()
                .step_by(get_page_size())
            {
                // SAFETY: the page is writable, and no buffer covers it yet.
                unsafe { (address as *mut u8).write_volatile(0) };
            }
        }
        Ok(())
    }

    fn decommit(&self, ranges: &[Range<usize>]) -> Result<(), DecommitError> {
        let decommit_indexed = |(index, range)| {
            self.decommit_range(range).map_err(|error| DecommitError {
                index,
                error: Box::new(error),
            })
        };
        ranges.iter().enumerate().try_for_each(decommit_indexed)
    }

    fn remap(&self, from: Range<usize>, to: usize) -> Result<()> {
        // Commit the whole target first, because a failure part-way could not be rolled back
        // reliably.
        self.make_accessible(&(to..to + from.len()))?;
        for start in from.clone().step_by(REMAP_STEP_BYTES) {
            let chunk = start..from.end.min(start + REMAP_STEP_BYTES);
            self.copy(chunk.clone(), to + (start - from.start));
            if let Err(error) = self.decommit_range(&chunk) {
                log::error!("{error}");
            }
        }
        Ok(())
    }
}
