//! Attributes each reference to the thread that acquired it, so that any thread may release it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::reference_counts::{ObjectKind, adjust_process_count};

/// An object's kind and address. A mapping uses the address of its buffer's `cl_mem`.
type Handle = (ObjectKind, u64);

/// One entry for each reference, oldest first.
static OWNERS: Mutex<BTreeMap<Handle, Vec<ReferenceOwner>>> = Mutex::new(BTreeMap::new());

/// One fault plan's reference counts, by kind of object. Clones share the counts.
#[derive(Clone, Debug, Default)]
pub(crate) struct ReferenceOwner(Arc<Mutex<BTreeMap<ObjectKind, isize>>>);

impl PartialEq for ReferenceOwner {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl ReferenceOwner {
    pub(crate) fn get_nonzero_counts(&self) -> BTreeMap<ObjectKind, isize> {
        let mut counts = self.0.lock().unwrap().clone();
        counts.retain(|_, count| *count != 0);
        counts
    }

    pub(crate) fn add_reference(&self, handle: Handle) {
        self.adjust_count(handle.0, 1);
        let mut owners_by_handle = OWNERS.lock().unwrap();
        owners_by_handle
            .entry(handle)
            .or_default()
            .push(self.clone());
    }

    /// Removes a reference of `self`, or the newest if `self` has none. Returns its owner.
    pub(crate) fn remove_reference(&self, handle: Handle) -> Self {
        let mut owners_by_handle = OWNERS.lock().unwrap();
        let mut owners = owners_by_handle.remove(&handle).unwrap_or_default();
        let owner = self.select_index(&owners).map(|index| owners.remove(index));
        if !owners.is_empty() {
            owners_by_handle.insert(handle, owners);
        }
        let owner = owner.unwrap_or_else(|| self.clone());
        owner.adjust_count(handle.0, -1);
        owner
    }

    /// Returns the newest owner of `handle` if only others reference it, and otherwise `self`.
    pub(crate) fn resolve_owner(&self, handle: Handle) -> Self {
        let owners_by_handle = OWNERS.lock().unwrap();
        let owners = owners_by_handle.get(&handle);
        let owner = owners.and_then(|owners| owners.get(self.select_index(owners)?));
        owner.unwrap_or(self).clone()
    }

    /// The last index of `self` in `owners`, or else the last index.
    fn select_index(&self, owners: &[Self]) -> Option<usize> {
        let own_index = owners.iter().rposition(|owner| owner == self);
        own_index.or(owners.len().checked_sub(1))
    }

    fn adjust_count(&self, kind: ObjectKind, delta: isize) {
        adjust_process_count(kind, delta);
        *self.0.lock().unwrap().entry(kind).or_default() += delta;
    }
}
