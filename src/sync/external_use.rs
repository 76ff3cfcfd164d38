//! External uses, or loans: handles that code outside the library uses in its own commands.

use std::sync::{Arc, LazyLock, Mutex, Weak};

use opencl_sys::{cl_event, cl_mem};
use rustc_hash::FxHashMap;

use super::{Access, AccessKind, AccessTarget, Allocation, Fence, FenceList, Timeline};
use crate::device::DriverWorkarounds;
use crate::error::Result;
use crate::host::ForkGeneration;
use crate::opencl::{Event, MISSING_HANDLE_ERROR, MapMode, MemObject};
use crate::wait::lock;

/// The `cl_mem` that a loan exports. It is not always the sub-buffer, because some drivers fail in
/// some commands on sub-buffers.
pub(crate) enum Export {
    /// The handle that launches use.
    SubBuffer,
    /// A top-level buffer over the same host memory.
    Alias(Arc<MemObject>),
    /// A top-level buffer with a copy of this many bytes, which is copied back when the loan ends.
    Staging(Arc<MemObject>, usize),
}

pub(crate) struct ExternalUse {
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) access: Access,
    /// The commands whose failure makes the loan fail.
    pub(crate) dependencies: FenceList,
    /// The address of the handle that launches use, which is not released while it is lent.
    pub(crate) sub_buffer: usize,
    /// Keeps `sub_buffer` alive if it is a slice's handle.
    pub(crate) _slice: Option<Arc<MemObject>>,
    pub(crate) export: Export,
    /// Whether the loan's `Lent` has been dropped.
    pub(crate) is_returned: bool,
    /// The host access that is expected to follow the loan.
    pub(crate) prefetch: Option<(MapMode, AccessTarget)>,
}

/// A `Lent` has to be as small as a `cl_mem`, so its allocation is found by the handle's address.
/// An entry changes only under the lock of its allocation.
type ExternalUseRegistry = Mutex<FxHashMap<usize, Weak<Allocation>>>;

static EXTERNAL_USES: LazyLock<(ForkGeneration, ExternalUseRegistry)> =
    LazyLock::new(|| (ForkGeneration::current(), Mutex::default()));

impl ExternalUse {
    /// Represents the untracked commands of `timeline` on a raw buffer.
    pub(super) fn for_raw_buffer(timeline: &Arc<Timeline>) -> Self {
        Self {
            timeline: Arc::clone(timeline),
            access: Access::WRITE_ALL,
            dependencies: FenceList::new(),
            sub_buffer: 0,
            _slice: None,
            export: Export::SubBuffer,
            is_returned: true,
            prefetch: None,
        }
    }

    /// Returns the exported handle.
    pub(crate) fn get_handle(&self) -> cl_mem {
        match &self.export {
            Export::SubBuffer => self.sub_buffer as cl_mem,
            Export::Alias(mem) | Export::Staging(mem, _) => mem.as_raw(),
        }
    }

    /// Lets [`end_external_use`] find the loan in `allocation`, which the caller has locked.
    pub(crate) fn register(&self, allocation: &Arc<Allocation>) {
        lock(&EXTERNAL_USES.1).insert(self.get_handle() as usize, Arc::downgrade(allocation));
    }

    /// Copies to or from the staging buffer, if there is one.
    pub(crate) fn enqueue_copy(
        &self,
        is_to_staging: bool,
        dependencies: &FenceList,
    ) -> Result<Option<Arc<Fence>>> {
        let Export::Staging(staging, bytes) = &self.export else {
            return Ok(None);
        };
        let mut handles = [staging.as_raw(), self.sub_buffer as cl_mem];
        handles.rotate_left(is_to_staging.into());
        self.end_batch()?;
        // SAFETY: both handles are live and have `bytes` bytes, and `dependencies` has every
        // conflicting command.
        let copy = self
            .timeline
            .enqueue(dependencies.clone().into(), |queue, wait_list| unsafe {
                queue.enqueue_copy(handles, *bytes, wait_list)
            });
        copy.map(Some)
    }

    /// Orders the commands on the sub-buffer and on the exported handle, where the driver does not.
    pub(crate) fn end_batch(&self) -> Result<()> {
        let workarounds =
            DriverWorkarounds::DOUBLES_SUB_BUFFER_OFFSET | DriverWorkarounds::REORDERS_TRANSFERS;
        if self.timeline.needs_workaround(workarounds) {
            self.timeline.end_batch()?;
        }
        Ok(())
    }

    /// Enqueues a fence after the external commands. When it completes, the sub-buffer has their
    /// results.
    pub(super) fn enqueue_end(&self) -> Result<Arc<Fence>> {
        let marker = self.timeline.enqueue_marker(self.dependencies.clone())?;
        let copy = match self.access.kind {
            AccessKind::Write => self.enqueue_copy(false, &[Arc::clone(&marker)].into())?,
            _ => None,
        };
        if copy.is_some() || matches!(self.export, Export::Alias(_)) {
            self.end_batch()?;
        }
        Ok(copy.unwrap_or(marker))
    }

    /// Absorbs a returned `earlier` loan if the end of this loan implies its end, and returns
    /// whether it did.
    pub(super) fn try_merge(&mut self, earlier: &mut Self) -> bool {
        let is_implied = earlier.is_returned
            && earlier.access.kind == AccessKind::Read
            && earlier.get_handle() == self.get_handle()
            && Arc::ptr_eq(&earlier.timeline, &self.timeline);
        if is_implied {
            earlier
                .dependencies
                .retain(|fence| !matches!(fence.poll(), Ok(true)));
            self.dependencies.append(&mut earlier.dependencies);
        }
        is_implied
    }

    fn is_open_for(&self, mem: cl_mem) -> bool {
        self.get_handle() == mem && !self.is_returned
    }
}

fn find_allocation(mem: cl_mem) -> Result<Arc<Allocation>> {
    EXTERNAL_USES.0.check_not_forked()?;
    let allocation = lock(&EXTERNAL_USES.1)
        .get(&(mem as usize))
        .and_then(Weak::upgrade);
    allocation.ok_or(MISSING_HANDLE_ERROR)
}

/// Ends a loan of `mem`: later accesses wait for the commands that are in the loan's queue now.
/// Loans of one handle are indistinguishable, so they all end when the last one is returned.
pub(crate) fn end_external_use(mem: cl_mem) {
    let Ok(allocation) = find_allocation(mem) else {
        return;
    };
    let mut state = allocation.lock();
    let hazards = &mut state.mapping.hazards;
    let mut open_loans = hazards.iter_loans().filter(|loan| loan.is_open_for(mem));
    let prefetch = open_loans.next().and_then(|loan| {
        loan.is_returned = true;
        Some((loan.prefetch.take()?, Arc::clone(&loan.timeline)))
    });
    if open_loans.count() > 0 {
        return;
    }
    let launch_index = prefetch
        .as_ref()
        .map(|(_, timeline)| timeline.get_last_launch_index());
    // Errors are ignored here and below: the next access retries the marker, and maps the buffer.
    let _ = hazards.end_loans(|loan| loan.get_handle() == mem);
    lock(&EXTERNAL_USES.1).remove(&(mem as usize));
    if let Some(((mode, target), timeline)) = prefetch
        && state.bound_command_count == 0
        && let Ok((handle, mapping)) = state.get_handle_and_mapping()
    {
        let _ = mapping.prefetch_mapping(handle, &target, mode, &timeline, launch_index);
    }
}

/// Makes the loan of `mem` fail if the command of `event` does.
///
/// # Safety
/// `event` is valid.
pub(crate) unsafe fn record_external_event(mem: cl_mem, event: cl_event) -> Result<()> {
    let allocation = find_allocation(mem)?;
    let mut state = allocation.lock();
    let mut loans = state.mapping.hazards.iter_loans();
    let loan = loans
        .find(|loan| loan.is_open_for(mem))
        .ok_or(MISSING_HANDLE_ERROR)?;
    // SAFETY: `event` is valid, and the fence owns the new reference.
    let event = unsafe { Event::retain(event) }?;
    loan.dependencies.push(loan.timeline.track_event(event));
    Ok(())
}
