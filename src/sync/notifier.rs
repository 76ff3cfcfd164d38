//! Wakes a task when its command has completed or failed.

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;
use std::time::Duration;
use std::{mem, thread};

use opencl_sys::*;

use super::Fence;
use crate::device::DriverWorkarounds;
use crate::error::{Error, Result};
use crate::threads::ThreadSet;
use crate::wait::{DRIVER_TIMEOUT, lock, wait_until};

const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// The waker of one command. It is `None` once the command has completed or failed.
pub(crate) struct Signal(Mutex<Option<Waker>>);

impl Signal {
    /// Replaces the waker. Returns `false` if the task was already woken.
    pub(crate) fn update_waker(&self, waker: &Waker) -> bool {
        let mut slot = lock(&self.0);
        slot.as_mut().map(|slot| slot.clone_from(waker)).is_some()
    }

    fn wake(signal: &Weak<Self>) {
        let waker = signal.upgrade().and_then(|signal| lock(&signal.0).take());
        let _ = panic::catch_unwind(AssertUnwindSafe(|| waker.map(Waker::wake)));
    }
}

#[derive(Default)]
pub(crate) struct Notifier {
    /// Commands for which the driver may run no callback. `None` while no thread polls them.
    polled_subscriptions: Mutex<Option<Vec<Subscription>>>,
    threads: ThreadSet,
    /// Each pending callback owns a clone, so the reference count tracks them.
    callback_token: Arc<()>,
}

type Subscription = (Arc<Fence>, Weak<Signal>);

impl Notifier {
    /// Wakes `waker` once the command of `fence` has completed or failed, unless the returned
    /// signal is dropped first.
    pub(crate) fn subscribe(
        self: &Arc<Self>,
        fence: &Arc<Fence>,
        waker: &Waker,
    ) -> Result<Arc<Signal>> {
        let signal = Arc::new(Signal(Mutex::new(Some(waker.clone()))));
        // Under Wine, `clSetEventCallback` always fails.
        if self.set_callback(fence, Arc::downgrade(&signal)).is_err()
            || fence
                .timeline
                .needs_workaround(DriverWorkarounds::SKIPS_FAILURE_CALLBACKS)
        {
            self.start_polling((Arc::clone(fence), Arc::downgrade(&signal)))?;
        }
        Ok(signal)
    }

    /// Every signal must have been dropped.
    pub(crate) fn shut_down(&self) {
        self.threads.join_all();
        wait_until(DRIVER_TIMEOUT, || {
            Arc::strong_count(&self.callback_token) == 1
        });
    }

    fn set_callback(&self, fence: &Fence, signal: Weak<Signal>) -> Result<()> {
        type CallbackData = (Weak<Signal>, Arc<()>);
        extern "C" fn on_complete(_: cl_event, _: cl_int, data: *mut c_void) {
            // SAFETY: `data` is the `Box<CallbackData>` that `set_callback` leaked, and the driver
            // runs the callback only once.
            let data = unsafe { Box::from_raw(data.cast::<CallbackData>()) };
            Signal::wake(&data.0);
        }
        let data: *mut CallbackData =
            Box::into_raw(Box::new((signal, Arc::clone(&self.callback_token))));
        // SAFETY: the event is live. The callback owns `data`, unless the call fails and so never
        // runs it.
        unsafe {
            call!(clSetEventCallback(
                fence.get_event(),
                CL_COMPLETE,
                Some(on_complete),
                data.cast()
            ))
            .inspect_err(|_| drop(Box::from_raw(data)))
        }
    }

    fn start_polling(self: &Arc<Self>, subscription: Subscription) -> Result<()> {
        let mut polled = lock(&self.polled_subscriptions);
        if polled.is_none() {
            let notifier = Arc::clone(self);
            (self
                .threads
                .spawn("clarena-poll", move || notifier.run_polling_loop()))
            .map_err(Error::annotate_io_error(
                "start a thread to await the launch",
            ))?;
        }
        polled.get_or_insert_default().push(subscription);
        Ok(())
    }

    fn run_polling_loop(&self) {
        loop {
            thread::sleep(POLL_INTERVAL);
            let mut polled = lock(&self.polled_subscriptions);
            let Some(mut subscriptions) = polled.as_mut().map(mem::take) else {
                return;
            };
            if subscriptions.is_empty() {
                *polled = None;
                return;
            }
            // Unlock, because a waker may subscribe again.
            drop(polled);
            subscriptions.retain(|(fence, signal)| {
                let is_pending = signal.strong_count() > 0 && matches!(fence.poll(), Ok(false));
                if !is_pending {
                    Signal::wake(signal);
                }
                is_pending
            });
            lock(&self.polled_subscriptions)
                .get_or_insert_default()
                .extend(subscriptions);
        }
    }
}
