//! The reserved backing on Linux, which supports huge pages, `mremap` and `mlockall`.

mod mapping;

use std::io;
use std::ops::Range;
use std::sync::Mutex;

use memmap2::Advice;
use rangemap::{RangeMap, RangeSet};

use super::wrap_os_error;
use crate::error::Result;
use crate::host::providers::{DecommitError, MemoryProvider};
use crate::host::{Backing, get_page_size, intersect_ranges};
use crate::wait::lock;
use mapping::{Mapping, get_huge_page_size};

/// Populating holds a lock that every `mmap` in the process needs, so each call is limited to this
/// size.
const POPULATE_STEP_BYTES: usize = 4 << 20;

struct Reservation {
    mapping: Mapping,
    bytes: usize,
    uncommitted: Mutex<UncommittedRanges>,
    /// Ranges that were committed as huge pages and have not been split. Locked during a split.
    huge_ranges: Mutex<RangeSet<usize>>,
    /// The targets of `mremap`, each a separate mapping. The value is the target's start offset,
    /// which keeps adjacent entries from merging.
    remapped: Mutex<RangeMap<usize, usize>>,
    /// Whether `MADV_POPULATE_WRITE` is supported. Before Linux 5.14 pages are populated by writing
    /// to them, which cannot report a failure.
    can_populate: bool,
    commits_on_fault: bool,
}

/// The ranges that have no committed pages.
struct UncommittedRanges {
    all: RangeSet<usize>,
    /// The inaccessible subset: everything above the highest committed page, and in a locked
    /// process all of `all`. Each such range between committed pages adds two mappings.
    inaccessible: RangeSet<usize>,
}

pub(super) fn reserve(bytes: usize) -> Result<Box<dyn MemoryProvider>> {
    let mapping = Mapping::new(bytes).map_err(wrap_os_error("reserve addresses for", bytes))?;
    let all: RangeSet<usize> = std::iter::once(0..bytes).collect();
    let inaccessible = all.clone();
    Ok(Box::new(Reservation {
        mapping,
        bytes,
        uncommitted: Mutex::new(UncommittedRanges { all, inaccessible }),
        huge_ranges: Mutex::default(),
        remapped: Mutex::default(),
        can_populate: Advice::PopulateWrite.is_supported(),
        commits_on_fault: false,
    }))
}

fn get_whole_huge_pages(range: &Range<usize>) -> Range<usize> {
    let size = get_huge_page_size();
    range.start.next_multiple_of(size)..range.end - range.end % size
}

impl Reservation {
    /// Makes `range` accessible, and removes it from the uncommitted ranges.
    fn prepare_commit(&self, range: &Range<usize>) -> io::Result<()> {
        let UncommittedRanges { all, inaccessible } = &mut *lock(&self.uncommitted);
        all.remove(range.clone());
        while let Some(inaccessible_range) = inaccessible.overlapping(range).next().cloned() {
            let mut part = intersect_ranges(&inaccessible_range, range);
            let is_locked = self.mapping.should_be_locked();
            if !is_locked {
                // Extend the accessible mapping: a range populated apart never merges with it.
                part.start = inaccessible_range.start;
            }
            self.mapping.make_accessible(&part)?;
            inaccessible.remove(part.clone());
            if is_locked {
                self.mapping.lock(&part)?;
            }
        }
        Ok(())
    }

    fn populate(&self, range: &Range<usize>) -> io::Result<()> {
        if self.can_populate {
            let get_chunk = |start| start..range.end.min(start + POPULATE_STEP_BYTES);
            let mut chunks = range.clone().step_by(POPULATE_STEP_BYTES).map(get_chunk);
            return chunks
                .try_for_each(|chunk| self.mapping.advise(libc::MADV_POPULATE_WRITE, &chunk));
        }
        for offset in range.clone().step_by(get_page_size()) {
            // SAFETY: the page is in the mapping, and no buffer covers it yet.
            unsafe { ((self.get_base_address() + offset) as *mut u8).write_volatile(0) };
        }
        Ok(())
    }

    fn commit_range(&self, range: &Range<usize>) -> io::Result<()> {
        self.prepare_commit(range)?;
        let interior = get_whole_huge_pages(range);
        let is_huge =
            !interior.is_empty() && self.mapping.advise(libc::MADV_HUGEPAGE, &interior).is_ok();
        if is_huge {
            lock(&self.huge_ranges).insert(interior.clone());
        }
        if self.commits_on_fault {
            return Ok(());
        }
        self.populate(range)?;
        if is_huge {
            self.mapping.advise(libc::MADV_NOHUGEPAGE, &interior)?;
        }
        Ok(())
    }

    /// Frees the pages of `range`, which no buffer covers. After an error the range is unchanged.
    fn decommit_range(&self, range: &Range<usize>, is_locked: bool) -> io::Result<()> {
        let UncommittedRanges { all, inaccessible } = &mut *lock(&self.uncommitted);
        let is_highest = all.get(&range.end).map_or(range.end, |above| above.end) == self.bytes;
        let below = range
            .start
            .checked_sub(1)
            .and_then(|offset| all.get(&offset));
        let start = below.filter(|_| is_highest).unwrap_or(range).start;
        // SAFETY: no buffer covers `range` or the uncommitted addresses below it.
        unsafe { self.mapping.make_inaccessible(&(start..range.end)) }?;
        all.insert(range.clone());
        if is_highest || is_locked || self.mapping.make_accessible(range).is_err() {
            inaccessible.insert(start..range.end);
        }
        lock(&self.huge_ranges).remove(range.clone());
        lock(&self.remapped).remove(range.clone());
        Ok(())
    }

    /// Decommits `range`, and records it as uncommitted even if that fails.
    fn force_decommit(&self, range: &Range<usize>) {
        let is_locked = self.mapping.should_be_locked();
        if self.decommit_range(range, is_locked).is_err() {
            let UncommittedRanges { all, inaccessible } = &mut *lock(&self.uncommitted);
            all.insert(range.clone());
            inaccessible.insert(range.clone());
        }
    }

    /// Moves the pages of `from` to `to`, and returns the parts that have to be copied instead.
    /// After an error `from` has its original contents.
    fn move_mappings(&self, from: &Range<usize>, to: usize) -> io::Result<Vec<Range<usize>>> {
        let get_target =
            |part: &Range<usize>| to + (part.start - from.start)..to + (part.end - from.start);
        let relock = |range: &Range<usize>| {
            if self.mapping.should_be_locked() {
                let _ = self.mapping.lock(range);
            }
        };
        let (mut moved, mut unmoved) = (Vec::new(), Vec::new());
        for part in self.mapping.split_by_mapping(from) {
            let target = get_target(&part);
            // Otherwise `mremap` would unlock the whole mapping that contains `part`.
            self.mapping.unlock(&part);
            // SAFETY: no buffer covers either range.
            if unsafe { self.mapping.move_pages(&part, target.start) }.is_ok() {
                lock(&self.remapped).insert(target.clone(), target.start);
                moved.push(part);
            } else if let Err(error) = self.mapping.make_accessible(&target) {
                relock(from);
                for part in &moved {
                    self.copy(get_target(part), part.start);
                }
                return Err(error);
            } else {
                // `mremap` fails before Linux 5.7, and at the process's mapping limit.
                unmoved.push(part);
            }
            relock(&target);
        }
        Ok(unmoved)
    }

    /// Copies `from` to `to`, and decommits each chunk of `from` as soon as it is copied.
    fn copy_and_decommit(&self, from: Range<usize>, to: usize) {
        for start in from.clone().step_by(get_huge_page_size()) {
            let chunk = start..from.end.min(start + get_huge_page_size());
            self.copy(chunk.clone(), to + (start - from.start));
            self.force_decommit(&chunk);
        }
    }

    /// Splits the huge pages that cross an edge of `ranges`, and returns them. Unmapping part of an
    /// unsplit huge page would free nothing.
    fn split_at_edges(&self, ranges: &[Range<usize>]) -> RangeSet<usize> {
        let (mut huge_ranges, mut split) = (lock(&self.huge_ranges), RangeSet::new());
        for edge in ranges.iter().flat_map(|range| [range.start, range.end]) {
            let start = edge - edge % get_huge_page_size();
            let huge_page = start..start + get_huge_page_size();
            if start != edge && huge_ranges.contains(&edge) {
                if self.commits_on_fault {
                    let _ = self.mapping.advise(libc::MADV_NOHUGEPAGE, &huge_page);
                }
                self.split_huge_page(&huge_page, edge);
                huge_ranges.remove(huge_page.clone());
                split.insert(huge_page);
            } else if (lock(&self.remapped).get_key_value(&edge))
                .is_some_and(|(target, _)| target.start < edge)
            {
                // Remapped huge pages can have any alignment.
                self.split_huge_page(&(edge..edge + get_page_size()), edge);
            }
        }
        split
    }

    /// Splits the huge page at `edge`, of which `pages` are mapped.
    fn split_huge_page(&self, pages: &Range<usize>, edge: usize) {
        let try_split = || {
            self.mapping
                .advise(libc::MADV_COLD, &(edge..edge + get_page_size()))
        };
        if try_split().is_err() && self.mapping.is_locked_at(edge) {
            self.mapping.unlock(pages);
            let _ = try_split().and(self.mapping.lock(pages));
        }
    }

    /// Populates the `split` huge pages again, because a split frees base pages that contain only
    /// zeros. After a failure those pages fault in on their next access.
    fn repopulate_split_pages(&self, split: &RangeSet<usize>) {
        for pages in split.iter().filter(|_| !self.commits_on_fault) {
            let _ = self.mapping.advise(libc::MADV_POPULATE_WRITE, pages);
        }
    }
}

impl MemoryProvider for Reservation {
    fn get_backing(&self) -> Backing {
        Backing::Reserved
    }

    fn get_base_address(&self) -> usize {
        self.mapping.get_base_address()
    }

    #[cfg(feature = "layer")]
    fn enable_fork_inheritance(&self) {
        self.mapping.enable_fork_inheritance();
    }

    fn enable_commit_on_fault(&mut self) {
        self.commits_on_fault = true;
    }

    #[cfg(feature = "layer")]
    fn query_resident_bytes(&self, range: Range<usize>) -> usize {
        self.mapping.query_resident_bytes(&range)
    }

    #[cfg(feature = "layer")]
    fn disable_huge_pages(&self, range: Range<usize>) -> bool {
        let pages = get_whole_huge_pages(&range);
        !pages.is_empty() && self.mapping.advise(libc::MADV_NOHUGEPAGE, &pages).is_ok()
    }

    #[cfg(feature = "layer")]
    fn collapse_to_huge_pages(&self, range: Range<usize>) {
        /// Since Linux 6.1. Older kernels collapse pages slowly in the background.
        const MADV_COLLAPSE: libc::c_int = 25;
        let pages = get_whole_huge_pages(&range);
        lock(&self.huge_ranges).insert(pages.clone());
        let _ = self.mapping.advise(libc::MADV_HUGEPAGE, &pages);
        let _ = self.mapping.advise(MADV_COLLAPSE, &pages);
    }

    fn commit(&self, range: Range<usize>) -> Result<()> {
        self.sync_mlock_state();
        let result = self
            .commit_range(&range)
            .inspect_err(|_| self.force_decommit(&range));
        result.map_err(wrap_os_error("commit", range.len()))
    }

    fn decommit(&self, ranges: &[Range<usize>]) -> Result<(), DecommitError> {
        self.sync_mlock_state();
        let (mut split, is_locked) = (self.split_at_edges(ranges), self.mapping.should_be_locked());
        let result = ranges.iter().enumerate().try_for_each(|(index, range)| {
            let result = self.decommit_range(range, is_locked);
            let result = result.map_err(wrap_os_error("decommit", range.len()));
            result.map_err(|error| DecommitError {
                index,
                error: error.into(),
            })?;
            split.remove(range.clone());
            Ok(())
        });
        self.repopulate_split_pages(&split);
        result
    }

    fn split_huge_pages(&self, range: Range<usize>) {
        self.repopulate_split_pages(&self.split_at_edges(&[range]));
    }

    fn sync_mlock_state(&self) {
        // The last page is uncommitted unless the reservation is full, and this function unlocks
        // it. So it is locked only after a new `mlockall`.
        if !self.mapping.is_locked_at(self.bytes - get_page_size()) {
            return;
        }
        let UncommittedRanges { all, inaccessible } = &mut *lock(&self.uncommitted);
        for range in inaccessible.iter() {
            self.mapping.unlock(range);
        }
        let accessible: Vec<_> = all
            .iter()
            .flat_map(|range| inaccessible.gaps(range))
            .collect();
        for range in accessible {
            // SAFETY: no buffer covers uncommitted addresses.
            if unsafe { self.mapping.make_inaccessible(&range) }.is_ok() {
                inaccessible.insert(range);
            }
        }
    }

    fn remap(&self, from: Range<usize>, to: usize) -> Result<()> {
        let target = to..to + from.len();
        // Make the target accessible before any page moves, since a failed move falls back to a
        // copy.
        let prepared = self.prepare_commit(&target);
        (prepared.inspect_err(|_| self.force_decommit(&target)))
            .map_err(wrap_os_error("commit", from.len()))?;
        let mut split = self.split_at_edges(std::slice::from_ref(&from));
        let unmoved = self.move_mappings(&from, to);
        let unmoved = unmoved.inspect_err(|_| self.force_decommit(&target));
        for part in unmoved.map_err(wrap_os_error("move", from.len()))? {
            self.copy_and_decommit(part.clone(), to + (part.start - from.start));
        }
        self.force_decommit(&from);
        split.remove(from);
        self.repopulate_split_pages(&split);
        Ok(())
    }
}
