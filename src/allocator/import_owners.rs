//! Drops the owners of imports on worker threads. An owner's `Drop` may block, panic or use the
//! arena, and the thread that releases an import may hold any of the arena's locks.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::threads::{Cleanup, ExitGuard, ThreadSet, drop_without_unwinding};
use crate::wait::lock;

/// Up to this many owners can block without delaying the others.
const MAX_WORKER_COUNT: usize = 64;

#[derive(Default)]
pub(crate) struct OwnerQueue {
    state: Mutex<QueueState>,
    workers: ThreadSet,
}

#[derive(Default)]
struct QueueState {
    owners: VecDeque<Box<dyn Send>>,
    worker_count: usize,
}

impl OwnerQueue {
    pub(crate) fn push(self: &Arc<Self>, owner: Box<dyn Send>) {
        let mut state = lock(&self.state);
        state.owners.push_back(owner);
        if state.worker_count < MAX_WORKER_COUNT {
            let (queue, exit_guard) = (Arc::clone(self), ExitGuard::new(Cleanup::Running));
            let started = self.workers.spawn("clarena-owner", move || {
                queue.run_worker();
                drop(exit_guard);
            });
            state.worker_count += usize::from(started.is_ok());
        }
    }

    /// Drops the owners for which no thread could be spawned. The caller must hold no lock.
    pub(super) fn drop_unassigned_owners(&self) {
        let mut state = lock(&self.state);
        if state.worker_count == 0 && !state.owners.is_empty() {
            state.worker_count += 1;
            drop(state);
            self.run_worker();
        }
    }

    /// Returns once every owner has been dropped.
    pub(super) fn shut_down(&self) {
        self.workers.join_all();
        self.drop_unassigned_owners();
    }

    fn run_worker(&self) {
        while let Some(owner) = self.pop_owner_or_exit() {
            drop_without_unwinding(owner);
        }
    }

    fn pop_owner_or_exit(&self) -> Option<Box<dyn Send>> {
        let mut state = lock(&self.state);
        let owner = state.owners.pop_front();
        state.worker_count -= usize::from(owner.is_none());
        owner
    }
}
