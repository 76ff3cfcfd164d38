//! The memory providers, one for each [`Backing`].

pub(super) mod blocks;
pub(super) mod driver;
pub(super) mod heap;
pub(super) mod reserved;

use std::ops::Range;

use super::Backing;
use crate::error::{Error, Result};

/// A failure to decommit the range at `index`. Earlier ranges are decommitted, and the others are
/// unchanged.
pub(super) struct DecommitError {
    pub(super) index: usize,
    pub(super) error: Box<Error>,
}

/// A page-aligned address range, readable and writable where it is committed. Range arguments are
/// byte offsets from the base address.
pub(super) trait MemoryProvider: Send + Sync {
    fn get_backing(&self) -> Backing;

    fn get_base_address(&self) -> usize;

    fn get_blocks(&self) -> Option<&blocks::Blocks> {
        None
    }

    /// Makes `range` resident. After an error, no part of it is resident.
    fn commit(&self, _range: Range<usize>) -> Result<()> {
        Ok(())
    }

    /// Returns the pages of `ranges` to the OS. No buffer may cover them.
    fn decommit(&self, _ranges: &[Range<usize>]) -> Result<(), DecommitError> {
        Ok(())
    }

    /// Splits the huge pages that cross an edge of `range`, before a segment is created over it.
    /// Once a driver has pinned part of a huge page it cannot be split, and a split stalls the
    /// device.
    fn split_huge_pages(&self, _range: Range<usize>) {}

    /// Unlocks and decommits the uncommitted ranges that `mlockall` has locked or populated.
    fn sync_mlock_state(&self) {}

    /// Makes a forked child inherit the memory, which by default it does not.
    #[cfg(feature = "layer")]
    fn enable_fork_inheritance(&self) {}

    /// Makes later commits skip populating, so that pages become resident on their first fault.
    fn enable_commit_on_fault(&mut self) {}

    /// Returns the number of resident bytes in `range`, as the OS reports it.
    #[cfg(feature = "layer")]
    fn query_resident_bytes(&self, range: Range<usize>) -> usize {
        range.len()
    }

    /// Makes page faults in `range` use base pages. Returns `false` if they did so already.
    #[cfg(feature = "layer")]
    fn disable_huge_pages(&self, _range: Range<usize>) -> bool {
        false
    }

    #[cfg(feature = "layer")]
    fn collapse_to_huge_pages(&self, _range: Range<usize>) {}

    /// Copies the bytes of `from` to `to`. No segment may cover either, and they do not overlap.
    fn copy(&self, from: Range<usize>, to: usize) {
        let [source, target] =
            [from.start, to].map(|offset| (self.get_base_address() + offset) as *mut u8);
        // SAFETY: both ranges are in this provider's memory and disjoint, and nothing refers to
        // them.
        unsafe { target.copy_from_nonoverlapping(source, from.len()) };
    }

    /// Like `copy`, but also moves the residency: `to` is committed and `from` is decommitted.
    /// After an error, `from` is unchanged and `to` is not resident.
    fn remap(&self, from: Range<usize>, to: usize) -> Result<()>;
}

/// Builds the error of `remap` for a backing that cannot move pages.
fn build_remap_error(pages: Range<usize>) -> Error {
    Error::Os {
        action: "move",
        bytes: pages.len(),
        cause: std::io::ErrorKind::Unsupported.into(),
    }
}
