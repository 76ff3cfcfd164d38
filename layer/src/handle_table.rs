//! Values by OpenCL handle, each with the application's reference count.
//!
//! The driver's count is unusable: it includes commands in flight, so an entry would outlive its
//! object and match the next object with that handle.

use std::ffi::c_void;

use rustc_hash::{FxBuildHasher, FxHashMap};

type Handle = *mut c_void;

struct Entry<T> {
    value: T,
    reference_count: usize,
}

/// Ignores handles that have no entry.
pub(crate) struct HandleTable<T>(FxHashMap<usize, Entry<T>>);

impl<T> Default for HandleTable<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> HandleTable<T> {
    pub(crate) const fn new() -> Self {
        Self(FxHashMap::with_hasher(FxBuildHasher))
    }

    /// Adds an entry with the reference that `handle` was created with.
    pub(crate) fn insert(&mut self, handle: Handle, value: T) {
        let entry = Entry {
            value,
            reference_count: 1,
        };
        self.0.insert(handle as usize, entry);
    }

    pub(crate) fn get(&self, handle: Handle) -> Option<&T> {
        Some(&self.0.get(&(handle as usize))?.value)
    }

    pub(crate) fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        Some(&mut self.0.get_mut(&(handle as usize))?.value)
    }

    pub(crate) fn remove(&mut self, handle: Handle) -> Option<T> {
        Some(self.0.remove(&(handle as usize))?.value)
    }

    pub(crate) fn add_reference(&mut self, handle: Handle) {
        if let Some(entry) = self.0.get_mut(&(handle as usize)) {
            entry.reference_count += 1;
        }
    }

    /// Removes and returns the value at its last reference. Call this before the driver's release,
    /// after which another object can get the same `handle`.
    pub(crate) fn release_reference(&mut self, handle: Handle) -> Option<T> {
        let entry = self.0.get_mut(&(handle as usize))?;
        entry.reference_count -= 1;
        (entry.reference_count == 0).then(|| self.remove(handle))?
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Handle, &T)> {
        (self.0.iter()).map(|(&handle, entry)| (handle as Handle, &entry.value))
    }
}
