//! Tracks allocated and resident pages, and plans the commits and decommits for an allocation.
//!
//! This module makes no system calls. Offsets and counts are in pages.

use std::ops::Range;

use rangemap::RangeSet;

use super::{get_page_size, intersect_ranges};

/// How much an allocation may commit, in order of increasing cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CommitLimit {
    /// Uses only pages that are already resident.
    None,
    /// May commit pages while the resident total stays within the capacity.
    WithinCapacity,
    /// May commit pages after decommitting as many free pages elsewhere.
    AfterDecommit,
    /// May commit up to this many bytes above the capacity.
    Overcommit(usize),
}

/// The page ranges that an allocation must first decommit, and then commit.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct CommitPlan {
    pub(super) decommit: Vec<Range<u64>>,
    pub(super) commit: Vec<Range<u64>>,
}

pub(super) struct Residency {
    /// The number of pages that may be resident without overcommit.
    pub(super) max_resident_count: u64,
    /// The number of allocated pages, all of which are resident.
    allocated_count: u64,
    /// Pages that are resident and not allocated.
    free_resident: RangeSet<u64>,
    free_resident_count: u64,
}

pub(super) fn count_pages(pages: &Range<u64>) -> u64 {
    pages.end - pages.start
}

impl Residency {
    pub(super) fn new(max_resident_count: u64) -> Self {
        Self {
            max_resident_count,
            allocated_count: 0,
            free_resident: RangeSet::new(),
            free_resident_count: 0,
        }
    }

    pub(super) fn get_allocated_count(&self) -> u64 {
        self.allocated_count
    }

    pub(super) fn get_free_resident(&self) -> &RangeSet<u64> {
        &self.free_resident
    }

    pub(super) fn get_free_resident_count(&self) -> u64 {
        self.free_resident_count
    }

    pub(super) fn get_overcommit_count(&self) -> u64 {
        (self.allocated_count + self.free_resident_count).saturating_sub(self.max_resident_count)
    }

    /// Marks the free `pages` as allocated and resident, and returns the work that this requires.
    /// Returns `None` and changes nothing if that work exceeds `limit`.
    pub(super) fn plan_commit(
        &mut self,
        pages: &Range<u64>,
        limit: CommitLimit,
    ) -> Option<CommitPlan> {
        let overcommit_count =
            (self.allocated_count + count_pages(pages)).saturating_sub(self.max_resident_count);
        let commit: Vec<_> = self.free_resident.gaps(pages).collect();
        let commit_count: u64 = commit.iter().map(count_pages).sum();
        let excess_count = (self.allocated_count + self.free_resident_count + commit_count)
            .saturating_sub(self.max_resident_count);
        let required_limit = match (overcommit_count, commit_count, excess_count) {
            (1.., ..) => CommitLimit::Overcommit(overcommit_count as usize * get_page_size()),
            (_, 0, _) => CommitLimit::None,
            (.., 0) => CommitLimit::WithinCapacity,
            _ => CommitLimit::AfterDecommit,
        };
        if required_limit > limit {
            return None;
        }
        self.remove_free_resident(pages);
        self.allocated_count += count_pages(pages);
        let decommit = self.remove_highest_free_resident(excess_count.min(commit_count));
        Some(CommitPlan { decommit, commit })
    }

    /// Marks the allocated `pages` as free. They stay resident.
    pub(super) fn mark_pages_free(&mut self, pages: Range<u64>) {
        self.allocated_count -= count_pages(&pages);
        self.add_free_resident(pages);
    }

    /// Counts `page_count` new pages as allocated, and raises `max_resident_count` by as many.
    pub(super) fn add_allocated(&mut self, page_count: u64) {
        self.allocated_count += page_count;
        self.max_resident_count += page_count;
    }

    /// Stops counting `page_count` allocated pages as resident.
    pub(super) fn remove_allocated(&mut self, page_count: u64) {
        self.allocated_count -= page_count;
    }

    pub(super) fn add_free_resident(&mut self, pages: Range<u64>) {
        if !pages.is_empty() {
            self.free_resident_count += count_pages(&pages);
            self.free_resident.insert(pages);
        }
    }

    /// Stops counting the free resident pages within `pages` as resident, and returns them.
    pub(super) fn remove_free_resident(&mut self, pages: &Range<u64>) -> Vec<Range<u64>> {
        if pages.is_empty() {
            return Vec::new();
        }
        let overlapping = self.free_resident.overlapping(pages);
        let removed: Vec<_> = overlapping
            .map(|range| intersect_ranges(range, pages))
            .collect();
        self.free_resident_count -= removed.iter().map(count_pages).sum::<u64>();
        self.free_resident.remove(pages.clone());
        removed
    }

    /// Removes and returns the highest `page_count` free resident pages, which first-fit would
    /// allocate last.
    pub(super) fn remove_highest_free_resident(&mut self, page_count: u64) -> Vec<Range<u64>> {
        self.remove_free_resident(&(self.find_highest_free_start(page_count)..u64::MAX))
    }

    /// Returns the first of the highest `page_count` free resident pages.
    fn find_highest_free_start(&self, mut page_count: u64) -> u64 {
        let mut start = u64::MAX;
        for range in self.free_resident.iter().rev() {
            if page_count == 0 {
                break;
            }
            let included_count = count_pages(range).min(page_count);
            (start, page_count) = (range.end - included_count, page_count - included_count);
        }
        start
    }
}

#[cfg(test)]
#[expect(clippy::single_range_in_vec_init, reason = "these are lists of ranges")]
mod tests {
    use super::CommitLimit::{AfterDecommit, Overcommit, WithinCapacity};
    use super::*;

    /// Creates 10 resident pages, of which 0..2 and 4..6 are free and the rest are allocated.
    fn create_fragmented_residency() -> Residency {
        let mut residency = Residency::new(10);
        residency.plan_commit(&(0..10), WithinCapacity).unwrap();
        residency.mark_pages_free(0..2);
        residency.mark_pages_free(4..6);
        residency
    }

    #[test]
    fn decommits_highest_free_pages_first() {
        let mut residency = create_fragmented_residency();
        assert_eq!(residency.plan_commit(&(10..13), WithinCapacity), None);
        let plan = residency.plan_commit(&(10..13), AfterDecommit).unwrap();
        assert_eq!(plan.decommit, [1..2, 4..6]);
        assert_eq!(plan.commit, [10..13]);
        assert_eq!(
            (
                residency.get_free_resident_count(),
                residency.get_overcommit_count()
            ),
            (1, 0)
        );
    }

    #[test]
    fn reuses_resident_pages_without_commit() {
        let plan = create_fragmented_residency()
            .plan_commit(&(4..6), CommitLimit::None)
            .unwrap();
        assert!(plan.decommit.is_empty() && plan.commit.is_empty());
    }

    #[test]
    fn decommits_free_pages_before_overcommit() {
        let mut residency = create_fragmented_residency();
        assert_eq!(residency.plan_commit(&(10..17), AfterDecommit), None);
        assert_eq!(
            residency.plan_commit(&(10..17), Overcommit(2 * get_page_size())),
            None
        );
        let plan = residency
            .plan_commit(&(10..17), Overcommit(5 * get_page_size()))
            .unwrap();
        assert_eq!(
            (plan.decommit, residency.get_overcommit_count()),
            (vec![0..2, 4..6], 3)
        );
    }
}
