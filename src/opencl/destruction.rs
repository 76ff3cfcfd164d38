//! Detects when the driver has destroyed a memory object.
//!
//! A destructor callback reports the destruction. If the driver has no callbacks, as under Wine, or
//! runs them too early, the library keeps a reference until the reference count is 1, and then
//! makes the last release itself. Neither proves that the device has finished with the object:
//! only events do.

use std::any::Any;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::mem::{self, ManuallyDrop};
use std::sync::atomic::{self, AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use opencl_sys::*;
use opencl3::error_codes::DLOPEN_FUNCTION_NOT_AVAILABLE;

use super::mem_object::{MemHandle, MemObject, query_reference_count};
use crate::error::{Error, Result};
use crate::threads::drop_without_unwinding;
use crate::wait::lock;

type KeepAliveValues = Vec<Arc<dyn Any + Send + Sync>>;

static LACKS_CALLBACKS: AtomicBool = AtomicBool::new(false);

/// Until this is set, a release takes no lock.
static HAS_POLLED_OBJECTS: AtomicBool = AtomicBool::new(false);

/// The keep-alive values of each polled object that has not been released yet, by handle.
static POLLED_OBJECTS: Mutex<BTreeMap<usize, KeepAliveValues>> = Mutex::new(BTreeMap::new());

/// Polled objects that were released while they had other references.
static PENDING_DESTRUCTION: Mutex<Vec<(MemHandle, KeepAliveValues)>> = Mutex::new(Vec::new());

thread_local! {
    /// Set while keep-alive values drop. The objects that they release are left to the caller's
    /// poll, since a long chain of them would overflow the stack.
    static IS_DROPPING_VALUES: Cell<bool> = const { Cell::new(false) };
}

/// How an object's destruction is detected.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DestructionSignal {
    /// Falls back to polling if the driver has no destructor callbacks.
    Callback,
    ReferenceCount,
}

/// Returns whether a driver has rejected a destructor callback.
pub(super) fn lacks_callbacks() -> bool {
    LACKS_CALLBACKS.load(Ordering::Acquire)
}

impl MemObject {
    /// Drops `value` when the driver has destroyed this object, on whatever thread that happens.
    pub(crate) fn keep_until_destroyed<T: Send + Sync + 'static>(
        &self,
        value: Arc<T>,
        signal: DestructionSignal,
    ) -> Result<()> {
        if signal == DestructionSignal::Callback && !lacks_callbacks() {
            match self.set_destructor(Arc::clone(&value)) {
                Err(Error::Driver {
                    code: CL_INVALID_OPERATION | DLOPEN_FUNCTION_NOT_AVAILABLE,
                    ..
                }) => LACKS_CALLBACKS.store(true, Ordering::Release),
                result => return result,
            }
        }
        HAS_POLLED_OBJECTS.store(true, Ordering::Release);
        (lock(&POLLED_OBJECTS)
            .entry(self.as_raw() as usize)
            .or_default())
        .push(value);
        Ok(())
    }

    /// Like [`Self::keep_until_destroyed`], but fails if the driver has no destructor callbacks.
    pub(crate) fn set_destructor<T: Send + Sync + 'static>(&self, value: Arc<T>) -> Result<()> {
        extern "C" fn drop_value<T>(_: cl_mem, value: *mut c_void) {
            // SAFETY: `value` came from `Arc::into_raw`, and the driver calls this once.
            drop_without_unwinding(unsafe { Arc::from_raw(value.cast::<T>()) });
        }
        let value = Arc::into_raw(value);
        // SAFETY: the handle is live. The `Arc` reference is reclaimed exactly once: by the
        // callback, or here if the call fails.
        unsafe {
            call!(clSetMemObjectDestructorCallback(
                self.as_raw(),
                Some(drop_value::<T>),
                value.cast_mut().cast()
            ))
            .inspect_err(|_| drop(Arc::from_raw(value)))
        }
    }
}

pub(super) fn release_handle(reference: MemHandle) {
    if !HAS_POLLED_OBJECTS.load(Ordering::Acquire) {
        return drop(reference);
    }
    let values = lock(&POLLED_OBJECTS).remove(&(reference.as_raw() as usize));
    match values {
        Some(values) if !IS_DROPPING_VALUES.get() && is_last_reference(&reference) => {
            destroy_object(reference, values)
        }
        Some(values) => lock(&PENDING_DESTRUCTION).push((reference, values)),
        None => drop(reference),
    }
    poll_destructions();
}

/// Releases the pending objects that have no other reference.
pub(crate) fn poll_destructions() {
    while HAS_POLLED_OBJECTS.load(Ordering::Acquire) && !IS_DROPPING_VALUES.get() {
        let mut pending = lock(&PENDING_DESTRUCTION);
        let unreferenced: Vec<_> = pending
            .extract_if(.., |entry| is_last_reference(&entry.0))
            .collect();
        // Unlock first: a sub-buffer's values include its segment, whose drop takes the lock.
        drop(pending);
        if unreferenced.is_empty() {
            return;
        }
        for (reference, values) in unreferenced {
            destroy_object(reference, values);
        }
    }
}

/// Drops `values` after the release of `last_reference`, or leaks them if the object survives.
fn destroy_object(last_reference: MemHandle, values: KeepAliveValues) {
    let raw = ManuallyDrop::new(last_reference).as_raw();
    // SAFETY: `last_reference` owned this reference, and is not dropped.
    if let Err(error) = unsafe { call!(clReleaseMemObject(raw)) } {
        log::error!("{error}");
        return mem::forget(values);
    }
    IS_DROPPING_VALUES.set(true);
    drop_without_unwinding(values);
    IS_DROPPING_VALUES.set(false);
}

/// Returns whether any released object is waiting for a later [`poll_destructions`].
pub(crate) fn has_pending_destructions() -> bool {
    !lock(&PENDING_DESTRUCTION).is_empty()
}

fn is_last_reference(reference: &MemHandle) -> bool {
    // SAFETY: the handle is live.
    matches!(unsafe { query_reference_count(reference.as_raw()) }, Ok(1))
}

/// Keeps a `T` alive until the driver has destroyed a set of memory objects, and reports when it
/// has.
#[derive(Default)]
pub(crate) struct DestructionTracker<T = ()>(Arc<T>);

impl<T: Send + Sync + 'static> DestructionTracker<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Arc::new(value))
    }

    pub(crate) fn get_value(&self) -> &T {
        &self.0
    }

    pub(crate) fn add(&self, mem: &MemObject, signal: DestructionSignal) -> Result<()> {
        mem.keep_until_destroyed(Arc::clone(&self.0), signal)
    }

    /// Makes no driver call, so [`poll_destructions`] has to precede it.
    pub(crate) fn are_all_destroyed(&self) -> bool {
        self.count_remaining() == 0
    }

    /// Returns the number of objects that are not yet known to be destroyed.
    pub(crate) fn count_remaining(&self) -> usize {
        let remaining_count = Arc::strong_count(&self.0) - 1;
        atomic::fence(Ordering::Acquire);
        remaining_count
    }
}

/// A clone counts as an object that is not destroyed.
impl<T> Clone for DestructionTracker<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn destroys_a_long_chain_of_objects_without_recursion() {
        let arena = crate::Arena::new(1).unwrap();
        // SAFETY: the context is valid, and the pointer to the initial contents is null.
        let allocate = || unsafe {
            MemObject::allocate_driver_memory(arena.context().get(), 4, std::ptr::null()).unwrap()
        };
        let (tracker, signal) = (
            DestructionTracker::new(()),
            DestructionSignal::ReferenceCount,
        );
        let mut newest = allocate();
        tracker.add(&newest, signal).unwrap();
        for _ in 0..2000 {
            let previous = Arc::new(mem::replace(&mut newest, allocate()));
            newest.keep_until_destroyed(previous, signal).unwrap();
        }
        let builder = std::thread::Builder::new().stack_size(128 << 10);
        builder.spawn(|| drop(newest)).unwrap().join().unwrap();
        assert!(crate::wait::wait_until(
            std::time::Duration::from_secs(20),
            || {
                poll_destructions();
                tracker.are_all_destroyed()
            }
        ));
    }
}
