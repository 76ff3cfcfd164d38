//! The `cl_mem`s of one buffer: its own, and those of its slices and loans.

use std::sync::Arc;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use crate::error::Result;
use crate::host::HostRange;
use crate::opencl::{DestructionSignal, MemObject};

/// Slice handles are limited, because drivers search a segment's sub-buffers linearly.
const MAX_SLICE_COUNT: usize = 256;

/// A freed buffer keeps up to this many slice handles for the next buffer on its range.
const MAX_KEPT_SLICE_COUNT: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum HandleKind {
    SubBuffer,
    /// See [`Export::Alias`](super::Export::Alias).
    Alias(QueueKey),
    /// See [`Export::Staging`](super::Export::Staging).
    Staging(QueueKey),
}

/// The address of the only queue that gets a handle, or `None` if every queue does.
pub(crate) type QueueKey = Option<usize>;

type SliceMap = IndexMap<(HostRange, HandleKind), Arc<MemObject>, FxBuildHasher>;

pub(crate) struct SubBufferSet {
    /// The slices' handles, oldest first. A handle is in use while its `Arc` has a clone.
    slices: Option<Box<SliceMap>>,
    pub(crate) whole: MemObject,
}

impl SubBufferSet {
    pub(super) fn new(whole: MemObject) -> Self {
        Self {
            slices: None,
            whole,
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        (self.slices.as_ref()).is_some_and(|slices| slices.len() >= MAX_SLICE_COUNT)
    }

    pub(crate) fn find(&self, range: HostRange, kind: HandleKind) -> Option<Arc<MemObject>> {
        self.slices.as_ref()?.get(&(range, kind)).cloned()
    }

    /// A driver that copies can crash on overlapping sub-buffers unless the newest is destroyed
    /// first. So unless `is_zero_copy`, a new sub-buffer keeps the previous sub-buffer alive.
    pub(crate) fn get_or_create(
        &mut self,
        range: HostRange,
        kind: HandleKind,
        is_zero_copy: bool,
        create: impl FnOnce() -> Result<MemObject>,
    ) -> Result<Arc<MemObject>> {
        if let Some(slice) = self.find(range, kind) {
            return Ok(slice);
        }
        let slice = Arc::new(create()?);
        let slices = self.slices.get_or_insert_default();
        if !is_zero_copy && kind == HandleKind::SubBuffer {
            let previous = match slices.iter().rfind(|(key, _)| key.1 == kind) {
                Some((_, previous)) => Arc::clone(previous),
                None => Arc::new(self.whole.retain()?),
            };
            slice.keep_until_destroyed(previous, DestructionSignal::ReferenceCount)?;
        }
        slices.insert((range, kind), Arc::clone(&slice));
        Ok(slice)
    }

    /// Releases the staging buffers of a buffer that is being freed, and its slice handles if there
    /// are more than `MAX_KEPT_SLICE_COUNT`.
    #[inline(always)]
    pub(crate) fn release_excess_handles(&mut self, is_zero_copy: bool) {
        if let Some(slice_count) = self.slices.as_ref().map(|slices| slices.len()) {
            self.trim_staging(0);
            if slice_count > MAX_KEPT_SLICE_COUNT && is_zero_copy {
                self.release_slices(is_zero_copy);
                self.slices
                    .iter_mut()
                    .for_each(|slices| slices.shrink_to_fit());
            }
        }
    }

    /// Releases the staging buffers that no loan uses, if the total staging size exceeds
    /// `max_bytes`.
    pub(crate) fn trim_staging(&mut self, max_bytes: usize) {
        let Some(slices) = &mut self.slices else {
            return;
        };
        let staging_keys = slices
            .keys()
            .filter(|(_, kind)| matches!(kind, HandleKind::Staging(_)));
        if staging_keys.map(|(range, _)| range.bytes).sum::<usize>() > max_bytes {
            slices.retain(|(_, kind), mem| {
                !matches!(kind, HandleKind::Staging(_)) || Arc::strong_count(mem) > 1
            });
        }
    }

    /// Releases the slices that are not in use. Unless `is_zero_copy`, those that other code has
    /// retained stay, so that a new sub-buffer can keep them alive.
    pub(crate) fn release_slices(&mut self, is_zero_copy: bool) {
        let Some(slices) = &mut self.slices else {
            return;
        };
        // Newest first, because releasing a sub-buffer ends its use of the previous one.
        slices.reverse();
        slices.retain(|_, slice| {
            Arc::strong_count(slice) > 1
                || !is_zero_copy && slice.query_reference_count().is_ok_and(|count| count > 1)
        });
        slices.reverse();
    }
}
