//! The memory objects whose queries the layer emulates: pooled buffers, and their sub-buffers
//! and images.

use std::iter;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use clarena::internals::PooledBuffer;
use opencl_sys::{cl_mem, cl_mem_flags};

use crate::handle_table::HandleTable;
use crate::lock;

#[derive(Clone)]
pub(crate) struct Object {
    /// The pooled buffer that this object is, or was created from.
    pub(crate) buffer: Arc<PooledBuffer>,
    /// The application's host-pointer flags for that buffer.
    pub(crate) host_flags: cl_mem_flags,
    pub(crate) context: usize,
    /// Whether the application has set a destructor callback, which the layer must not delay.
    pub(crate) has_destructor: Arc<AtomicBool>,
    pub(crate) kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Pooled,
    /// The application's sub-buffer, at offset `origin` in the pooled buffer.
    SubBuffer {
        origin: usize,
    },
    /// The application's image over the object `base`.
    Image {
        base: usize,
    },
}

#[derive(Default)]
pub(crate) struct Objects {
    /// A sub-buffer or an image holds one reference to its base object.
    entries: Mutex<HandleTable<Object>>,
    /// The number of entries, so that hooks skip the lock while there is none.
    entry_count: AtomicUsize,
}

impl Object {
    /// Returns the object that this one was created from.
    pub(crate) fn get_base(&self) -> Option<cl_mem> {
        match self.kind {
            Kind::Pooled => None,
            Kind::SubBuffer { .. } => Some(self.buffer.get_handle()),
            Kind::Image { base } => Some(base as cl_mem),
        }
    }
}

impl Objects {
    pub(crate) fn insert(&self, mem: cl_mem, object: Object) {
        let mut entries = lock(&self.entries);
        if let Some(base) = object.get_base() {
            entries.add_reference(base);
        }
        entries.insert(mem, object);
        self.entry_count.fetch_add(1, Relaxed);
    }

    pub(crate) fn get(&self, mem: cl_mem) -> Option<Object> {
        self.lock_entries()?.get(mem).cloned()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entry_count.load(Relaxed) == 0
    }

    pub(crate) fn log_overruns(&self) {
        for (_, object) in lock(&self.entries).iter() {
            object.buffer.log_overrun();
        }
    }

    pub(crate) fn count_sub_buffers(&self, mem: cl_mem) -> usize {
        let is_sub_buffer = |object: &Object| {
            matches!(object.kind, Kind::SubBuffer { .. }) && object.get_base() == Some(mem)
        };
        lock(&self.entries)
            .iter()
            .filter(|(_, object)| is_sub_buffer(object))
            .count()
    }

    pub(crate) fn add_reference(&self, mem: cl_mem) {
        if let Some(mut entries) = self.lock_entries() {
            entries.add_reference(mem);
        }
    }

    /// Returns the objects that this leaves with no reference: `mem`, then its base objects.
    /// They are removed together, since one release can make the driver destroy them all.
    pub(crate) fn release_reference(&self, mem: cl_mem) -> Vec<Object> {
        let Some(mut entries) = self.lock_entries() else {
            return Vec::new();
        };
        let first = entries.release_reference(mem);
        let removed = iter::successors(first, |object| {
            entries.release_reference(object.get_base()?)
        });
        removed
            .inspect(|_| _ = self.entry_count.fetch_sub(1, Relaxed))
            .collect()
    }

    /// Returns `None` while the table is empty.
    fn lock_entries(&self) -> Option<MutexGuard<'_, HandleTable<Object>>> {
        (!self.is_empty()).then(|| lock(&self.entries))
    }
}
