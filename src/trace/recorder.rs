//! Records one arena's buffers.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::{Recording, RowSize, TraceFile};
use crate::host::ForkGeneration;
use crate::wait::lock;

/// The exit handler finishes these, so that a pipe gets the complete trace even of an arena that is
/// never dropped, such as a static one.
static OPEN_RECORDERS: Mutex<Vec<Weak<Recorder>>> = Mutex::new(Vec::new());

pub(crate) struct Recorder {
    recording: Mutex<Recording<usize, u64>>,
    allocation_count: AtomicU64,
}

impl Recorder {
    pub(crate) fn from_environment(max_segment_bytes: usize) -> Option<Arc<Self>> {
        let mut file = TraceFile::from_environment()?;
        file.max_segment_bytes = Some(max_segment_bytes);
        let recorder = Arc::new(Self {
            recording: Mutex::new(Recording::new(Some(file))),
            allocation_count: AtomicU64::new(0),
        });
        register_exit_handler();
        let mut recorders = lock(&OPEN_RECORDERS);
        recorders.retain(|recorder| recorder.strong_count() > 0);
        recorders.push(Arc::downgrade(&recorder));
        Some(recorder)
    }

    /// No other live buffer may have this `key`.
    #[cold]
    pub(crate) fn record_allocation(&self, key: usize, size: RowSize) {
        // Take the lock before the ID, so that IDs ascend with steps.
        let mut recording = lock(&self.recording);
        let id = self.allocation_count.fetch_add(1, Relaxed) + 1;
        recording.record_allocation(key, id, size);
    }

    #[cold]
    pub(crate) fn record_move(&self, old_key: usize, new_key: usize) {
        lock(&self.recording).record_move(old_key, new_key);
    }

    #[cold]
    pub(crate) fn record_free(&self, key: usize) {
        lock(&self.recording).record_free(key);
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        lock(&self.recording).finish();
    }
}

fn register_exit_handler() {
    static FORK_GENERATION: OnceLock<ForkGeneration> = OnceLock::new();
    extern "C" fn finish_recordings() {
        // A forked child has only copies of the recorders, whose locks may never be released.
        if FORK_GENERATION
            .get()
            .is_some_and(|generation| generation.is_current())
        {
            for recorder in lock(&OPEN_RECORDERS).iter().filter_map(Weak::upgrade) {
                lock(&recorder.recording).finish();
            }
        }
    }
    FORK_GENERATION.get_or_init(|| {
        // SAFETY: the handler is a plain function, and runs before its library is unloaded.
        unsafe { libc::atexit(finish_recordings) };
        ForkGeneration::current()
    });
}
