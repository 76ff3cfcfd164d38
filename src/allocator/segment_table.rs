//! The segments, by address. They never overlap, since OpenCL forbids that.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::segment::{ExternalMemory, Segment, SegmentTracker};
use crate::host::HostRange;

#[derive(Clone)]
pub(super) enum SegmentState {
    /// The segment is being created, or is a pooled segment that a longer one is about to replace.
    Creating,
    Active(Arc<Segment>),
    /// A thread is trying to destroy the segment, so no allocation gets a new handle.
    Closed(Arc<Segment>),
    /// The segment is released, and the driver has not destroyed it yet.
    Destroying,
}

struct SegmentRecord {
    bytes: usize,
    state: SegmentState,
    tracker: Option<SegmentTracker>,
    is_pooled: bool,
    external: ExternalMemory,
}

/// Methods return the values that they remove, so that the caller drops them outside the lock.
#[derive(Default)]
pub(super) struct SegmentTable {
    by_address: BTreeMap<usize, SegmentRecord>,
    created_count: u64,
    created_bytes: u64,
    pub(super) external: ExternalMemory,
}

impl SegmentTable {
    /// Returns the count and the total bytes of all segments ever created.
    pub(super) fn get_creation_totals(&self) -> (u64, u64) {
        (self.created_count, self.created_bytes)
    }

    /// Returns the state of the segment that covers `address`.
    pub(super) fn get_state(&self, address: usize) -> Option<SegmentState> {
        self.find_record((address..address + 1).into())
            .map(|record| record.state.clone())
    }

    /// Reserves `range` for a dedicated segment. Returns `false` if another segment overlaps it.
    pub(super) fn begin_creation(&mut self, range: HostRange) -> bool {
        let is_free = self.find_record(range).is_none();
        if is_free {
            let record = SegmentRecord {
                bytes: range.bytes,
                state: SegmentState::Creating,
                tracker: None,
                is_pooled: false,
                external: ExternalMemory::default(),
            };
            self.by_address.insert(range.address, record);
        }
        is_free
    }

    pub(super) fn cancel_creation(&mut self, range: HostRange) {
        self.by_address.remove(&range.address);
    }

    pub(super) fn insert(&mut self, segment: Segment, tracker: SegmentTracker) {
        let HostRange { address, bytes } = segment.range;
        let external = segment.external;
        self.external.imported_bytes += external.imported_bytes;
        self.external.copied_bytes += external.copied_bytes;
        self.external.unpinned_count += external.unpinned_count;
        self.created_count += 1;
        self.created_bytes += bytes as u64;
        let record = SegmentRecord {
            bytes,
            is_pooled: segment.pooled.is_some(),
            state: SegmentState::Active(Arc::new(segment)),
            tracker: Some(tracker),
            external,
        };
        self.by_address.insert(address, record);
    }

    /// Sets the state of the segment at `range`, if it matches `is_pooled`, and returns the old
    /// state.
    pub(super) fn set_state(
        &mut self,
        range: HostRange,
        is_pooled: bool,
        state: SegmentState,
    ) -> Option<SegmentState> {
        let record = self
            .by_address
            .get_mut(&range.address)
            .filter(|record| record.is_pooled == is_pooled)?;
        Some(std::mem::replace(&mut record.state, state))
    }

    pub(super) fn is_destroyed(&self, range: HostRange, is_pooled: bool) -> bool {
        self.by_address.get(&range.address).is_some_and(|record| {
            record.is_pooled == is_pooled
                && matches!(record.state, SegmentState::Destroying)
                && record
                    .tracker
                    .as_ref()
                    .is_some_and(SegmentTracker::are_all_destroyed)
        })
    }

    pub(super) fn remove_if_destroyed(
        &mut self,
        range: HostRange,
        is_pooled: bool,
    ) -> Option<SegmentTracker> {
        let is_destroyed = self.is_destroyed(range, is_pooled);
        let record = is_destroyed.then(|| self.by_address.remove(&range.address))??;
        self.external.imported_bytes -= record.external.imported_bytes;
        self.external.copied_bytes -= record.external.copied_bytes;
        self.external.unpinned_count -= record.external.unpinned_count;
        record.tracker
    }

    /// Returns whether the driver has destroyed the segment at `range`, whatever its
    /// `SegmentState`.
    pub(super) fn is_destroyed_by_driver(&self, range: HostRange) -> bool {
        let tracker = self
            .by_address
            .get(&range.address)
            .and_then(|record| record.tracker.as_ref());
        tracker.is_some_and(SegmentTracker::are_all_destroyed)
    }

    pub(super) fn leak_owner(&self, range: HostRange) {
        let record = self.by_address.get(&range.address);
        if let Some(tracker) = record.and_then(|record| record.tracker.as_ref()) {
            tracker.get_value().leak_owner();
        }
    }

    /// Adds `segment` in place of the destroyed pooled segments that it covers.
    pub(super) fn replace(
        &mut self,
        segment: Segment,
        tracker: SegmentTracker,
    ) -> Vec<SegmentTracker> {
        let covered = self
            .by_address
            .extract_if(segment.range.to_address_range(), |_, _| true);
        let trackers = covered.filter_map(|(_, record)| record.tracker).collect();
        self.insert(segment, tracker);
        trackers
    }

    pub(super) fn overlaps(&self, range: HostRange) -> bool {
        self.find_record(range).is_some()
    }

    fn find_record(&self, range: HostRange) -> Option<&SegmentRecord> {
        let (&address, record) = self.by_address.range(..range.end()).next_back()?;
        (address + record.bytes > range.address).then_some(record)
    }
}
