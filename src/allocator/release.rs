//! Processes deferred frees. Each has three steps: the device's commands complete, the handles are
//! unmapped and released, and the driver destroys the dedicated segment. No step blocks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Allocator;
use super::deferred_frees::{Blocker, DeferredFree, DeferredKey};
use super::raw_release::get_destruction_blocker;
use super::state::Disposition;
use crate::error::Result;
use crate::sync::{Allocation, AllocationState, Timeline, WorkStatus};
use crate::wait::{DRIVER_TIMEOUT, wait_until};

/// How long a failed buffer is quarantined: a device that is being reset may still write to it.
const QUARANTINE_DURATION: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PollMode {
    /// Like `UntilBlocked`, but with no status query on the user's queues.
    KnownOnly,
    /// Processes each queue from its oldest entry until one is blocked.
    UntilBlocked,
    /// Processes every entry.
    All,
    /// Like `All`, and also ends each quarantine, since no buffer will reuse the memory.
    Shutdown,
}

impl Allocator {
    /// Advances the deferred frees as far as is possible without blocking.
    pub(super) fn process_deferred_frees(&self, mode: PollMode) {
        if mode == PollMode::KnownOnly {
            return self.process_queues(false, &Blocker::PENDING, mode);
        }
        self.remove_destroyed_segments();
        self.process_queues(false, &Blocker::ALL, mode);
        self.process_queues(true, &Blocker::ALL, mode);
    }

    /// Processes all deferred frees, and waits up to `DRIVER_TIMEOUT` for those that the driver
    /// blocks.
    pub(super) fn wait_for_deferred_frees(&self) {
        wait_until(DRIVER_TIMEOUT, || {
            self.process_deferred_frees(PollMode::All);
            let now = Instant::now();
            !self
                .lock_state()
                .deferred_frees
                .has_recent(Blocker::Driver, DRIVER_TIMEOUT, now)
        });
    }

    fn process_queues(&self, is_import: bool, blockers: &[Blocker], mode: PollMode) {
        let claim = |key| self.lock_state().claim_deferred(key);
        let mut polled = Vec::new();
        for &blocker in blockers {
            let mut next = DeferredKey {
                is_import,
                blocker,
                sequence: 0,
            };
            while let Some((key, entry)) = claim(next) {
                next.sequence = key.sequence + 1;
                let has_progressed = self.process_deferred_free(key, entry, mode, &mut polled);
                if !has_progressed && matches!(mode, PollMode::KnownOnly | PollMode::UntilBlocked) {
                    break;
                }
            }
        }
    }

    /// Returns whether the claimed `entry` has made progress.
    fn process_deferred_free(
        &self,
        mut key: DeferredKey,
        mut entry: DeferredFree,
        mode: PollMode,
        polled: &mut Vec<Arc<Timeline>>,
    ) -> bool {
        let (mut blocker, mut has_progressed) = (Blocker::Driver, false);
        if let Some(allocation) = entry.allocation.clone() {
            match self.release_allocation(key, &mut entry, &allocation, mode, polled) {
                None => return true,
                Some(remaining) if entry.allocation.is_some() => blocker = remaining,
                Some(_) => (key.blocker, has_progressed) = (Blocker::Driver, true),
            }
        }
        if entry.allocation.is_none() {
            if self.release_pages(key, &entry) {
                return true;
            } else if entry.is_raw && !has_progressed {
                blocker = get_destruction_blocker(&entry, key.blocker);
            }
        }
        if key.blocker == Blocker::TimedOut && blocker != Blocker::Failure {
            blocker = Blocker::TimedOut;
        }
        has_progressed |= blocker != key.blocker;
        if has_progressed || entry.blocked_since.is_none() {
            entry.blocked_since = Some(Instant::now());
        }
        let mut state = self.lock_state();
        state.remove_deferred(key);
        state.insert_deferred(entry, key.with_blocker(blocker));
        has_progressed
    }

    /// Returns the blocker of `entry`, or `None` if it has been removed. If only its pages are
    /// left, it stays claimed and has moved to [`Blocker::Driver`].
    fn release_allocation(
        &self,
        key: DeferredKey,
        entry: &mut DeferredFree,
        allocation: &Arc<Allocation>,
        mode: PollMode,
        polled: &mut Vec<Arc<Timeline>>,
    ) -> Option<Blocker> {
        let (context, mut state) = (&self.context, allocation.lock());
        let (is_import, blocker) = (key.is_import, key.blocker);
        if mode != PollMode::KnownOnly {
            state.mapping.hazards.poll(polled);
        }
        if state.mapping.hazards.get_status(context) == WorkStatus::Failed {
            let has_expired = blocker == Blocker::Failure
                && entry
                    .blocked_since
                    .is_some_and(|since| since.elapsed() > QUARANTINE_DURATION);
            if state.is_busy() || !has_expired && mode != PollMode::Shutdown {
                if entry.blocked_since.is_none() || blocker != Blocker::Failure {
                    log::error!(
                        "quarantining a dropped buffer of {} bytes: a command on it has failed",
                        entry.bytes
                    );
                }
                return Some(Blocker::Failure);
            }
            state.mapping.hazards.prune_retired();
            entry.is_cacheable = false;
            self.leak_owner_if_imported(allocation);
        }
        if allocation.is_raw()
            && let Some(blocker) = self.find_retention_blocker(entry, allocation, &mut state, mode)
        {
            return Some(blocker);
        }
        let disposition = self.recycle_allocation(allocation, &mut state, |usage, retired| {
            let mut state = self.lock_state();
            if is_import || !entry.is_cacheable && !state.is_pooled(allocation) {
                return Disposition::Blocked;
            }
            state.set_deferred_charged(entry, blocker, true);
            let disposition = state.recycle_allocation(
                allocation,
                entry.suballocation,
                usage,
                entry.call_site,
                retired,
            );
            match disposition {
                Disposition::Freed | Disposition::Cached => {
                    _ = state.deferred_frees.remove(blocker, key.sequence)
                }
                _ => state.set_deferred_charged(entry, blocker, false),
            }
            disposition
        });
        entry.is_ordered = state.mapping.hazards.get_status(context) != WorkStatus::Unordered;
        if disposition != Disposition::Blocked {
            return None;
        } else if allocation.is_raw()
            && let Some(blocker) = self.poll_raw_commands(&mut state)
        {
            return Some(blocker);
        } else if state.is_busy() {
            return Some(Blocker::Device);
        }
        // The unmap may fail if the map depended on a failed command.
        let unmapped = self.unmap_for_release(allocation, &mut state);
        state.mapping.hazards.poll(&mut Vec::new());
        if unmapped.is_err() && blocker != Blocker::Failure
            || state
                .mapping
                .hazards
                .iter_fences()
                .any(|fence| !fence.is_retired())
        {
            return Some(Blocker::Driver);
        }
        // Another thread may have recorded a failure since the first check.
        if state.mapping.hazards.get_status(context) == WorkStatus::Failed {
            self.leak_owner_if_imported(allocation);
        }
        drop(state.detach());
        state.reset(allocation);

        let mut state = self.lock_state();
        state.remove_deferred(key);
        if !is_import {
            state.suballocator.set_charged(entry.suballocation, true);
            entry.suballocation = state.suballocator.free(entry.suballocation)?.into();
        }
        entry.allocation = None;
        state.insert_deferred(entry.clone(), key.with_blocker(Blocker::Driver));
        state.claim_deferred(key.with_blocker(Blocker::Driver));
        Some(Blocker::Driver)
    }

    /// Keeps an import's memory allocated, on a driver whose failed queues never release it.
    pub(super) fn leak_owner_if_imported(&self, allocation: &Allocation) {
        if allocation.is_import() && self.context.retains_batch_memory() {
            let range = allocation.get_allocated_range();
            log::error!(
                "leaking an import of {} bytes: a failed queue may keep it pinned",
                range.bytes
            );
            self.lock_segments().leak_owner(range);
        }
    }

    /// Unmaps `allocation`. If it is an import whose owner reads it after the release, first
    /// fetches what the device wrote.
    fn unmap_for_release(
        &self,
        allocation: &Allocation,
        state: &mut AllocationState,
    ) -> Result<()> {
        if state.flags.is_read_after_release {
            state.fetch_and_unmap(allocation, &self.context)?;
            state.flags.is_read_after_release = false;
        }
        state.unmap(&self.context)
    }

    /// Releases the dedicated segment, and frees the pages once the driver has destroyed it.
    /// Returns whether the pages were freed.
    fn release_pages(&self, key: DeferredKey, entry: &DeferredFree) -> bool {
        let (pages, is_import) = (entry.suballocation.range, key.is_import);
        let range = if is_import {
            pages
        } else {
            self.pages.strip_guard_pages(pages)
        };
        // For an import, `deallocate_import` has already recycled the driver's batches.
        self.release_dedicated_segment(range, (!is_import).then_some(Duration::ZERO));
        if !self.remove_if_destroyed(range) {
            return false;
        }
        if !is_import {
            self.pages.free_pages(pages);
            self.pages.trim_overcommit();
        }
        self.lock_state().remove_deferred(key);
        true
    }
}
