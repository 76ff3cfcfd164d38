//! Dropped buffers whose memory cannot be reused yet, grouped by what blocks them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Suballocation;
use super::call_sites::CallSiteId;
use super::state::AllocatorState;
use crate::sync::Allocation;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Blocker {
    /// An unmap, the destruction of a segment, or nothing that is known yet.
    Driver,
    /// The user's commands.
    Device,
    /// Something that exceeded the wait timeout, or a reference that the user holds. No request
    /// waits for the entry again.
    TimedOut,
    /// A failed command.
    Failure,
}

impl Blocker {
    pub(super) const ALL: [Self; 4] = [Self::Failure, Self::TimedOut, Self::Device, Self::Driver];
    pub(super) const PENDING: [Self; 2] = [Self::Device, Self::Driver];

    /// Returns whether the memory stays charged to the capacity.
    pub(super) fn is_quarantined(self) -> bool {
        matches!(self, Self::TimedOut | Self::Failure)
    }
}

/// Identifies a deferred free: its queue, its blocker and its sequence number.
#[derive(Clone, Copy)]
pub(super) struct DeferredKey {
    pub(super) is_import: bool,
    pub(super) blocker: Blocker,
    pub(super) sequence: u64,
}

impl DeferredKey {
    pub(super) fn with_blocker(self, blocker: Blocker) -> Self {
        Self { blocker, ..self }
    }

    fn is_charged(self) -> bool {
        self.blocker.is_quarantined() && !self.is_import
    }
}

#[derive(Clone)]
pub(super) struct DeferredFree {
    /// `None` once only the pages and their segment are left.
    pub(super) allocation: Option<Arc<Allocation>>,
    pub(super) suballocation: Suballocation,
    /// The entry's size in the statistics.
    pub(super) bytes: usize,
    /// False once the allocation has been evicted, or a command on it has failed.
    pub(super) is_cacheable: bool,
    pub(super) is_raw: bool,
    pub(super) call_site: CallSiteId,
    /// Whether none of the user's own queues has commands on the allocation.
    pub(super) is_ordered: bool,
    /// When the entry was first found waiting for its current blocker.
    pub(super) blocked_since: Option<Instant>,
}

impl DeferredFree {
    pub(super) fn new(suballocation: Suballocation, allocation: Option<&Arc<Allocation>>) -> Self {
        Self {
            bytes: allocation
                .map_or(suballocation.range, |allocation| {
                    allocation.get_buffer_range()
                })
                .bytes,
            allocation: allocation.cloned(),
            suballocation,
            is_cacheable: false,
            is_raw: allocation.is_some_and(|allocation| allocation.is_raw()),
            call_site: CallSiteId::default(),
            is_ordered: true,
            blocked_since: None,
        }
    }
}

/// Entries are keyed by sequence number, and stay in the queue while a thread processes them.
#[derive(Default)]
pub(super) struct DeferredFreeQueue {
    /// Indexed by [`Blocker`]. The flag is set while a thread has claimed the entry.
    entries: [BTreeMap<u64, (DeferredFree, bool)>; 4],
    bytes: [usize; 4],
}

impl DeferredFreeQueue {
    pub(super) fn remove(&mut self, blocker: Blocker, sequence: u64) -> Option<DeferredFree> {
        let (entry, _) = self.entries[blocker as usize].remove(&sequence)?;
        self.bytes[blocker as usize] -= entry.bytes;
        Some(entry)
    }

    #[inline]
    pub(super) fn count(&self, blockers: &[Blocker]) -> usize {
        blockers
            .iter()
            .map(|&blocker| self.entries[blocker as usize].len())
            .sum()
    }

    /// Counts the entries that still have their handles.
    pub(super) fn count_allocations(&self) -> usize {
        self.entries
            .iter()
            .flat_map(BTreeMap::values)
            .filter(|(entry, _)| entry.allocation.is_some())
            .count()
    }

    pub(super) fn get_pending_bytes(&self) -> usize {
        self.bytes[Blocker::Driver as usize] + self.bytes[Blocker::Device as usize]
    }

    pub(super) fn get_quarantined_bytes(&self) -> usize {
        self.bytes[Blocker::TimedOut as usize] + self.bytes[Blocker::Failure as usize]
    }

    /// Returns whether any entry has waited for `blocker` for less than `duration` at `now`.
    pub(super) fn has_recent(&self, blocker: Blocker, duration: Duration, now: Instant) -> bool {
        let mut entries = self.entries[blocker as usize].values().rev();
        entries.any(|(entry, _)| {
            entry
                .blocked_since
                .is_none_or(|since| now - since < duration)
        })
    }

    pub(super) fn iter(&self, blocker: Blocker) -> impl Iterator<Item = &DeferredFree> {
        self.entries[blocker as usize]
            .values()
            .map(|(entry, _)| entry)
    }

    pub(super) fn get_first_sequence(&self, blocker: Blocker) -> Option<u64> {
        self.entries[blocker as usize].keys().next().copied()
    }

    /// Returns the entries from `sequence` on that are not quarantined. Their memory counts as
    /// free.
    pub(super) fn iter_pending(&self, sequence: u64) -> impl Iterator<Item = &DeferredFree> {
        let entries = Blocker::PENDING
            .into_iter()
            .flat_map(move |blocker| self.entries[blocker as usize].range(sequence..));
        entries.map(|(_, (entry, _))| entry)
    }
}

impl AllocatorState {
    /// Adds `entry`, which must be uncharged.
    pub(super) fn defer_free(&mut self, entry: DeferredFree, blocker: Blocker, is_import: bool) {
        self.last_sequence += 1;
        let sequence = self.last_sequence;
        self.insert_deferred(
            entry,
            DeferredKey {
                is_import,
                blocker,
                sequence,
            },
        );
    }

    pub(super) fn insert_deferred(&mut self, entry: DeferredFree, key: DeferredKey) {
        if key.is_charged() {
            self.suballocator.set_charged(entry.suballocation, true);
        }
        let (queue, index) = (self.get_deferred_queue(key), key.blocker as usize);
        queue.bytes[index] += entry.bytes;
        queue.entries[index].insert(key.sequence, (entry, false));
    }

    /// Removes the entry at `key`, and leaves it uncharged. The caller must hold a clone of the
    /// entry, so that no handle is dropped under the lock.
    pub(super) fn remove_deferred(&mut self, key: DeferredKey) {
        let entry = self
            .get_deferred_queue(key)
            .remove(key.blocker, key.sequence);
        if let Some(entry) = entry.filter(|_| key.is_charged()) {
            self.suballocator.set_charged(entry.suballocation, false);
        }
    }

    /// Claims the first unclaimed entry from `start` on, and returns a clone of it.
    pub(super) fn claim_deferred(
        &mut self,
        start: DeferredKey,
    ) -> Option<(DeferredKey, DeferredFree)> {
        let entries = &mut self.get_deferred_queue(start).entries[start.blocker as usize];
        let mut entries = entries.range_mut(start.sequence..);
        let (&sequence, (entry, is_claimed)) = entries.find(|(_, (_, is_claimed))| !is_claimed)?;
        *is_claimed = true;
        Some((DeferredKey { sequence, ..start }, entry.clone()))
    }

    /// Charges `entry` before an attempt to recycle it, or uncharges it after a failed attempt. A
    /// quarantined entry is always charged.
    pub(super) fn set_deferred_charged(
        &mut self,
        entry: &DeferredFree,
        blocker: Blocker,
        is_charged: bool,
    ) {
        if !blocker.is_quarantined() {
            self.suballocator
                .set_charged(entry.suballocation, is_charged);
        }
    }

    fn get_deferred_queue(&mut self, key: DeferredKey) -> &mut DeferredFreeQueue {
        if key.is_import {
            &mut self.deferred_imports
        } else {
            &mut self.deferred_frees
        }
    }

    /// Marks the pending frees as timed out, so that no request waits for them. They are still
    /// processed.
    pub(super) fn quarantine_deferred_frees(&mut self) {
        for blocker in Blocker::PENDING {
            let start = DeferredKey {
                is_import: false,
                blocker,
                sequence: 0,
            };
            while let Some((key, entry)) = self.claim_deferred(start) {
                self.remove_deferred(key);
                self.insert_deferred(entry, key.with_blocker(Blocker::TimedOut));
            }
        }
    }
}
