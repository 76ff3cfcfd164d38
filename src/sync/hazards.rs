//! The commands that may still access a buffer, and which of them a new access conflicts with.

use std::sync::Arc;

use super::fence::FAILED_COMMAND_CALL;
use super::{DeviceContext, ExternalUse, Fence, FenceList, QueueIndices, Timeline};
use crate::error::{Error, Result};
use crate::host::HostRange;

/// Above this many entries, a queue's commands are merged behind one marker.
const MAX_COMMAND_COUNT: usize = 128;
const MAX_KEPT_CAPACITY: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AccessKind {
    Read,
    /// Includes a map that fetches the device's writes.
    Write,
    /// A map or an unmap that leaves the host's bytes as they are. The device waits for it as for a
    /// write, and a host read in place does not.
    Remap,
    /// A prefetched map, or its unmap, that the host has not used. Only writers wait for it.
    Prefetch,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    /// `None` for the whole buffer.
    pub(crate) range: Option<HostRange>,
    pub(crate) kind: AccessKind,
}

impl Access {
    pub(crate) const WRITE_ALL: Self = Self {
        range: None,
        kind: AccessKind::Write,
    };

    #[inline]
    pub(crate) fn writes_all(self) -> bool {
        self.range.is_none() && self.kind == AccessKind::Write
    }

    #[inline]
    pub(super) fn conflicts_with(self, other: Self) -> bool {
        let is_shared = |kind| matches!(kind, AccessKind::Read | AccessKind::Prefetch);
        self.range
            .zip(other.range)
            .is_none_or(|(range, other_range)| range.overlaps(other_range))
            && !(is_shared(self.kind) && is_shared(other.kind))
    }

    #[inline]
    fn covers(self, other: Self) -> bool {
        self.range.is_none_or(|outer| {
            (other.range)
                .is_some_and(|inner| outer.address <= inner.address && inner.end() <= outer.end())
        })
    }

    /// Returns the smallest access that covers both, which must have the same kind.
    fn merge(self, other: Self) -> Self {
        let ranges = self.range.zip(other.range);
        let range = ranges.map(|(first, second)| {
            (first.address.min(second.address)..first.end().max(second.end())).into()
        });
        Self { range, ..self }
    }
}

enum Entry {
    External(Box<ExternalUse>),
    /// The range is boxed because most commands access the whole buffer.
    Command(Arc<Fence>, Option<Box<HostRange>>, AccessKind),
}

impl Entry {
    #[inline(always)]
    fn new(fence: Arc<Fence>, access: Access) -> Self {
        Self::Command(fence, access.range.map(Box::new), access.kind)
    }

    #[inline(always)]
    fn get_command(&self) -> Option<(&Arc<Fence>, Access)> {
        let &Self::Command(ref fence, ref range, kind) = self else {
            return None;
        };
        let range = range.as_deref().copied();
        Some((fence, Access { range, kind }))
    }

    /// Whether a wait for a new `access` on `timeline` implies a wait for this command.
    #[inline]
    fn is_superseded_by(&self, access: Access, timeline: &Timeline) -> bool {
        self.get_command().is_some_and(|(fence, earlier)| {
            let is_ordered = access.kind == AccessKind::Write
                || earlier.kind == AccessKind::Read && timeline.is_ordered_after(&fence.timeline);
            is_ordered && access.covers(earlier)
        })
    }
}

/// The known status of a buffer's commands, without a driver call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WorkStatus {
    /// All pending commands are on the arena's in-order queues, with at most these indices.
    Ordered(QueueIndices),
    /// A pending command is on another queue, or the buffer is lent.
    Unordered,
    Failed,
}

#[derive(Default)]
pub(crate) struct HazardTracker {
    /// The commands and loans, oldest first.
    entries: Vec<Entry>,
    /// Counts the entries ever added, to detect one that another thread has added meanwhile.
    pub(crate) version: u32,
    /// The error code of a failed command whose fence was dropped, or 0.
    failure_code: i16,
    is_lent: bool,
}

impl HazardTracker {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub(crate) fn is_lent(&self) -> bool {
        self.is_lent
    }

    #[inline]
    pub(crate) fn iter_fences(&self) -> impl Iterator<Item = &Arc<Fence>> {
        self.entries
            .iter()
            .filter_map(|entry| Some(entry.get_command()?.0))
    }

    /// Returns the fence of every command, and a new marker for every loan.
    pub(crate) fn create_fences(&self) -> Result<FenceList> {
        let fences = self.entries.iter().map(|entry| match entry {
            Entry::External(loan) => loan.timeline.enqueue_marker(FenceList::new()),
            Entry::Command(fence, ..) => Ok(Arc::clone(fence)),
        });
        fences.collect()
    }

    #[inline]
    pub(super) fn find_conflicts(
        &self,
        access: Access,
    ) -> impl DoubleEndedIterator<Item = (&Arc<Fence>, AccessKind)> {
        let commands = self.entries.iter().filter_map(Entry::get_command);
        commands.filter_map(move |(fence, earlier)| {
            earlier
                .conflicts_with(access)
                .then_some((fence, earlier.kind))
        })
    }

    /// Adds the commands that a new `access` on `timeline` waits for or supersedes.
    #[inline(always)]
    pub(super) fn collect_dependencies(
        &self,
        access: Access,
        timeline: &Timeline,
        dependencies: &mut FenceList,
    ) {
        for entry in &self.entries {
            if let Some((fence, earlier)) = entry.get_command()
                && (earlier.conflicts_with(access) || entry.is_superseded_by(access, timeline))
                && dependencies
                    .last()
                    .is_none_or(|last| !Arc::ptr_eq(last, fence))
            {
                dependencies.push(Arc::clone(fence));
            }
        }
    }

    #[inline(always)]
    pub(super) fn add(&mut self, fence: Arc<Fence>, access: Access) {
        self.version = self.version.wrapping_add(1);
        self.entries.push(Entry::new(fence, access));
    }

    /// Adds a command whose dependencies were collected at `version`.
    #[inline(always)]
    pub(crate) fn record_command(&mut self, fence: &Arc<Fence>, access: Access, version: u32) {
        self.prune_superseded(access, &fence.timeline, version);
        self.add(Arc::clone(fence), access);
        if self.entries.len() > MAX_COMMAND_COUNT {
            self.merge_commands(&fence.timeline);
        }
    }

    /// Adds a loan whose dependencies were collected at `version`.
    pub(crate) fn record_loan(&mut self, mut loan: ExternalUse, version: u32) {
        // Threads whose loans keep overlapping would otherwise add an unbounded number of entries.
        self.entries.retain_mut(|entry| match entry {
            Entry::External(earlier) => !loan.try_merge(earlier),
            Entry::Command(..) => true,
        });
        self.prune_superseded(loan.access, &loan.timeline, version);
        self.version = self.version.wrapping_add(1);
        self.is_lent = true;
        self.entries.push(Entry::External(Box::new(loan)));
    }

    pub(super) fn iter_loans(&mut self) -> impl Iterator<Item = &mut ExternalUse> {
        self.entries.iter_mut().filter_map(|entry| match entry {
            Entry::External(loan) => Some(&mut **loan),
            Entry::Command(..) => None,
        })
    }

    /// Ends the loans that conflict with a borrow for `access`. Such a loan's `Lent` must have
    /// been leaked.
    #[inline(always)]
    pub(crate) fn end_conflicting_loans(&mut self, access: Access) -> Result<()> {
        if !self.is_lent {
            return Ok(());
        }
        self.end_loans(|loan| loan.access.conflicts_with(access))
    }

    /// Replaces loans with markers, so that later commands on their queues delay nothing.
    #[inline(never)]
    pub(super) fn end_loans(&mut self, is_selected: impl Fn(&ExternalUse) -> bool) -> Result<()> {
        let mut last_fence = None;
        for entry in &mut self.entries {
            if let Entry::External(loan) = entry
                && is_selected(loan)
            {
                *entry = Entry::new(
                    Arc::clone(last_fence.insert(loan.enqueue_end()?)),
                    loan.access,
                );
                self.version = self.version.wrapping_add(1);
            }
        }
        if let Some(fence) = last_fence.filter(|_| self.entries.len() > MAX_COMMAND_COUNT) {
            self.merge_commands(&fence.timeline);
        }
        let is_lent = self.iter_loans().next().is_some();
        self.is_lent = is_lent;
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn get_status(&self, context: &DeviceContext) -> WorkStatus {
        if self.failure_code != 0 {
            return WorkStatus::Failed;
        }
        let (mut indices, mut is_ordered) = (QueueIndices::default(), true);
        for entry in &self.entries {
            match entry
                .get_command()
                .map(|(fence, _)| (fence, fence.is_complete()))
            {
                Some((_, Err(_))) => return WorkStatus::Failed,
                Some((_, Ok(true))) => {}
                Some((fence, _)) if Arc::ptr_eq(&fence.timeline, &context.map_queue) => {
                    indices.map = indices.map.max(fence.index);
                }
                Some((fence, _))
                    if Arc::ptr_eq(&fence.timeline, &context.main_queue)
                        && fence.timeline.queue.is_in_order() =>
                {
                    indices.main = indices.main.max(fence.index);
                }
                _ => is_ordered = false,
            }
        }
        if is_ordered {
            WorkStatus::Ordered(indices)
        } else {
            WorkStatus::Unordered
        }
    }

    /// Removes the commands that are known to have succeeded. A failed one is kept, and its error
    /// is returned.
    #[inline(always)]
    pub(crate) fn prune_completed(&mut self) -> Result<()> {
        if self.failure_code != 0 {
            let (call, code) = (FAILED_COMMAND_CALL, self.failure_code.into());
            return Err(Error::Driver { call, code });
        }
        for index in (0..self.entries.len()).rev() {
            if let Entry::Command(fence, ..) = &self.entries[index]
                && fence.is_complete()?
            {
                self.entries.remove(index);
            }
        }
        Ok(())
    }

    /// Removes the retired commands, including the failed ones.
    pub(crate) fn prune_retired(&mut self) {
        self.failure_code = 0;
        self.entries.retain(|entry| {
            entry
                .get_command()
                .is_none_or(|(fence, _)| !fence.is_retired())
        });
    }

    /// Removes every command and loan.
    #[inline(always)]
    pub(super) fn clear(&mut self) {
        self.entries.clear();
        // A freed allocation may stay cached for long.
        self.entries.shrink_to(MAX_KEPT_CAPACITY);
        (self.failure_code, self.is_lent) = (0, false);
    }

    /// Removes every command and loan, but keeps the error code of a known failure.
    pub(super) fn clear_except_failure(&mut self) {
        let statuses = self.iter_fences().map(|fence| fence.get_status());
        let code = statuses.fold(self.failure_code.into(), i32::min);
        self.clear();
        self.failure_code = code.try_into().unwrap_or(i16::MIN);
    }

    /// Polls the timelines of the commands in flight, except those in `polled`, and adds them to
    /// it.
    pub(crate) fn poll(&self, polled: &mut Vec<Arc<Timeline>>) {
        for fence in self.iter_fences().filter(|fence| !fence.is_retired()) {
            if !polled
                .iter()
                .any(|timeline| Arc::ptr_eq(timeline, &fence.timeline))
            {
                fence.timeline.poll();
                polled.push(Arc::clone(&fence.timeline));
            }
        }
    }

    #[inline(always)]
    fn prune_superseded(&mut self, access: Access, timeline: &Timeline, version: u32) {
        if version == self.version {
            for index in (0..self.entries.len()).rev() {
                if self.entries[index].is_superseded_by(access, timeline) {
                    self.entries.remove(index);
                }
            }
        }
    }

    /// Replaces the commands on `timeline` with one marker, and one entry for each kind of access.
    #[cold]
    fn merge_commands(&mut self, timeline: &Arc<Timeline>) {
        // Prune completed commands first, because a merged range conflicts with more accesses.
        if timeline.queue.is_in_order() {
            timeline.poll();
        } else {
            self.iter_fences().for_each(|fence| _ = fence.poll());
        }
        if self.prune_completed().is_err() || self.entries.len() <= MAX_COMMAND_COUNT / 2 {
            return;
        }
        let is_merged = |fence: &Fence| Arc::ptr_eq(&fence.timeline, timeline);
        let (mut fences, mut accesses) = (FenceList::new(), Vec::<Access>::new());
        let commands = self.entries.iter().filter_map(Entry::get_command);
        for (fence, access) in commands.filter(|(fence, _)| is_merged(fence)) {
            fences.push(Arc::clone(fence));
            match accesses
                .iter_mut()
                .find(|merged| merged.kind == access.kind)
            {
                Some(merged) => *merged = merged.merge(access),
                None => accesses.push(access),
            }
        }
        if let Ok(marker) = timeline.join_fences(fences) {
            self.entries.retain(|entry| {
                entry
                    .get_command()
                    .is_none_or(|(fence, _)| !is_merged(fence))
            });
            accesses
                .into_iter()
                .for_each(|access| self.add(Arc::clone(&marker), access));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::AccessKind::*;
    use super::*;

    fn create_access(range: std::ops::Range<usize>, kind: AccessKind) -> Access {
        let range = Some(range.into());
        Access { range, kind }
    }

    #[test]
    fn conflicts_need_an_overlap_and_a_writer() {
        for (first, second, expected) in [
            ((0..8, Read), (0..8, Read), false),
            ((0..8, Read), (0..8, Prefetch), false),
            ((0..8, Write), (8..9, Write), false),
            ((0..8, Read), (7..9, Remap), true),
            ((0..8, Write), (7..9, Prefetch), true),
        ] {
            let [first, second] = [first, second].map(|(range, kind)| create_access(range, kind));
            assert_eq!(
                first.conflicts_with(second),
                expected,
                "{first:?}, {second:?}"
            );
        }
        assert!(Access::WRITE_ALL.conflicts_with(create_access(7..9, Read)));
    }

    #[test]
    fn merged_access_keeps_both_conflicts() {
        let merged = create_access(0..8, Write).merge(create_access(16..24, Write));
        assert!(merged.covers(create_access(0..24, Read)) && !merged.covers(Access::WRITE_ALL));
        assert!(merged.conflicts_with(create_access(16..17, Read)));
    }
}
