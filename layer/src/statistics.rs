//! Allocation statistics, the trace, and the report at exit.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::fmt;
use std::hash::BuildHasher;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock};

use clarena::internals::trace::{Recording, RowSize, TraceFile};
use clarena::internals::{Bytes, ForkGeneration};
use opencl_sys::{cl_context, cl_mem};
use rustc_hash::FxBuildHasher;

use crate::abi::catch_panic_status;
use crate::handle_table::HandleTable;
use crate::{LAYER, Settings, get_layer, lock};

const MAX_REPORTED_BUFFER_COUNT: usize = 10;
const SHARD_COUNT: usize = 64;

/// A buffer's kind, and its sequence number among the buffers of that kind, from 1.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum BufferId {
    Pooled(u64),
    Passthrough(usize),
}

impl fmt::Display for BufferId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            BufferId::Pooled(number) => write!(f, "{number}"),
            BufferId::Passthrough(number) => write!(f, "driver-{number}"),
        }
    }
}

/// Set only if guards, the report or the trace are on.
static STATISTICS: OnceLock<(ForkGeneration, Mutex<Statistics>)> = OnceLock::new();

/// The sequence number of each passthrough buffer or image that the application references. It is
/// sharded, so that threads retain and release objects without a global lock.
static PASSTHROUGH_BUFFERS: [Mutex<HandleTable<usize>>; SHARD_COUNT] =
    [const { Mutex::new(HandleTable::new()) }; SHARD_COUNT];

/// Whether a trace is being recorded and still lacks the maximum segment size.
static NEEDS_DEVICE_LIMIT: AtomicBool = AtomicBool::new(false);

/// Records in the trace the maximum segment size of the first context that creates a buffer.
///
/// # Safety
/// `context` is null or valid.
#[inline]
pub(crate) unsafe fn record_device_limit(context: cl_context) {
    if NEEDS_DEVICE_LIMIT.load(Relaxed)
        && !context.is_null()
        && NEEDS_DEVICE_LIMIT.swap(false, Relaxed)
    {
        // SAFETY: `context` is valid.
        let bytes = unsafe { clarena::internals::query_max_segment_bytes(context) };
        update_statistics(|statistics| statistics.recording.record_max_segment_bytes(bytes));
    }
}

/// Call this when the layer loads, so that every later fork is detected.
pub(crate) fn start_recording(settings: &Settings) {
    let trace_file = TraceFile::from_environment();
    if !settings.has_guards && !settings.has_report && trace_file.is_none() {
        return;
    }
    NEEDS_DEVICE_LIMIT.store(trace_file.is_some(), Relaxed);
    let statistics = Statistics {
        recording: Recording::new(trace_file),
        pending_destruction: BTreeSet::new(),
        pooled: AllocationStats::default(),
        passthrough: AllocationStats::default(),
    };
    STATISTICS.get_or_init(|| (ForkGeneration::current(), Mutex::new(statistics)));
}

/// Also returns `None` in a forked child, which may have inherited the mutex locked.
#[inline]
fn get_statistics() -> Option<&'static Mutex<Statistics>> {
    let (fork_generation, statistics) = STATISTICS.get()?;
    fork_generation.is_current().then_some(statistics)
}

/// Calls `update` unless statistics are off in this process.
#[inline]
pub(crate) fn update_statistics<T>(update: impl FnOnce(&mut Statistics) -> T) -> Option<T> {
    Some(update(&mut lock(get_statistics()?)))
}

/// Writes the report and completes the trace, once.
pub(crate) extern "C" fn finish_recording() {
    static IS_FINISHED: AtomicBool = AtomicBool::new(false);
    if let (Some(statistics), Some(layer)) = (get_statistics(), LAYER.get())
        && !IS_FINISHED.swap(true, Relaxed)
    {
        catch_panic_status(|| {
            layer.objects.log_overruns();
            lock(statistics).finish().map_or(1, |()| 0)
        });
    }
}

/// Returns `None` unless statistics are on in this process.
#[inline]
fn lock_shard(mem: cl_mem) -> Option<MutexGuard<'static, HandleTable<usize>>> {
    get_statistics()?;
    Some(lock(
        &PASSTHROUGH_BUFFERS[FxBuildHasher.hash_one(mem) as usize % SHARD_COUNT],
    ))
}

#[inline]
pub(crate) fn add_reference(mem: cl_mem) {
    if let Some(mut shard) = lock_shard(mem) {
        shard.add_reference(mem);
    }
}

#[inline]
pub(crate) fn release_reference(mem: cl_mem) {
    let number = lock_shard(mem).and_then(|mut shard| shard.release_reference(mem));
    if let Some(number) = number {
        update_statistics(|statistics| statistics.pending_destruction.insert(number));
    }
}

/// Counts a buffer or an image that the driver allocates. The trace includes it, or a replay could
/// never need more than the capacity that the trace was recorded with.
///
/// # Safety
/// `buffer` is valid.
pub(crate) unsafe fn record_passthrough_buffer(buffer: cl_mem, bytes: usize) {
    extern "C" fn handle_destruction(_: cl_mem, number: *mut c_void) {
        catch_panic_status(|| {
            update_statistics(|statistics| statistics.record_destruction(number as usize));
            0
        });
    }
    if let Some(number) = update_statistics(|statistics| statistics.record_passthrough(bytes)) {
        if let Some(mut shard) = lock_shard(buffer) {
            shard.insert(buffer, number);
        }
        // SAFETY: `buffer` is valid. If this call fails, the buffer counts as live until exit.
        unsafe {
            call_next!(clSetMemObjectDestructorCallback(
                buffer,
                Some(handle_destruction),
                number as *mut c_void
            ))
        };
    }
}

/// Runs after the application's exit handlers and static destructors, which may release buffers.
/// An `atexit` handler would run before those that were registered before the layer was loaded.
#[cfg(target_os = "linux")]
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = finish_recording;

/// The totals for either pooled or passthrough buffers.
#[derive(Default)]
struct AllocationStats {
    buffer_count: usize,
    live_bytes: usize,
    peak_bytes: usize,
}

pub(crate) struct Statistics {
    recording: Recording<BufferId, BufferId>,
    /// The numbers of passthrough buffers between their last release and their destructor callback.
    pending_destruction: BTreeSet<usize>,
    pooled: AllocationStats,
    passthrough: AllocationStats,
}

impl Statistics {
    fn record_passthrough(&mut self, bytes: usize) -> usize {
        let number = self.passthrough.buffer_count + 1;
        self.record_allocation(BufferId::Passthrough(number), bytes);
        number
    }

    /// Intel's CPU runtime also destroys, at exit, what the application never released.
    fn record_destruction(&mut self, number: usize) {
        if self.pending_destruction.remove(&number) {
            self.record_free(BufferId::Passthrough(number));
        }
    }

    pub(crate) fn record_allocation(&mut self, id: BufferId, bytes: usize) {
        let stats = self.get_stats_mut(id);
        stats.buffer_count += 1;
        stats.live_bytes += bytes;
        stats.peak_bytes = stats.peak_bytes.max(stats.live_bytes);
        self.recording
            .record_allocation(id, id, RowSize::Buffer(bytes));
    }

    pub(crate) fn record_free(&mut self, id: BufferId) {
        if let Some(bytes) = self.recording.record_free(id) {
            self.get_stats_mut(id).live_bytes -= bytes;
        }
    }

    fn get_stats_mut(&mut self, id: BufferId) -> &mut AllocationStats {
        match id {
            BufferId::Pooled(_) => &mut self.pooled,
            BufferId::Passthrough(_) => &mut self.passthrough,
        }
    }

    fn finish(&mut self) -> io::Result<()> {
        let report = get_layer()
            .settings
            .has_report
            .then(|| self.format_report());
        self.recording.finish();
        report.map_or(Ok(()), |text| io::stderr().write_all(text.as_bytes()))
    }

    fn format_report(&self) -> String {
        let mut live_buffers: Vec<_> = self.recording.list_live_buffers().collect();
        let mut text = format!(
            "clarena: pooled buffers: {}, peak {}; passthrough buffers: {}, peak {}; \
             never released: {}\n",
            self.pooled.buffer_count,
            Bytes(self.pooled.peak_bytes),
            self.passthrough.buffer_count,
            Bytes(self.passthrough.peak_bytes),
            live_buffers.len(),
        );
        live_buffers.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        for (id, bytes) in live_buffers.into_iter().take(MAX_REPORTED_BUFFER_COUNT) {
            let kind = match id {
                BufferId::Pooled(_) => "pooled",
                BufferId::Passthrough(_) => "passthrough",
            };
            text += &format!("  {} in {kind} buffer {id}\n", Bytes(bytes));
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_references_without_global_lock() {
        start_recording(&Settings {
            capacity_bytes: None,
            has_guards: false,
            has_report: true,
        });
        let mem = std::ptr::without_provenance_mut(64);
        lock_shard(mem).unwrap().insert(mem, 1);
        let (sender, receiver) = std::sync::mpsc::channel();
        update_statistics(|_| {
            std::thread::spawn(move || {
                let mem = std::ptr::without_provenance_mut(64);
                add_reference(mem);
                release_reference(mem);
                sender.send(())
            });
            receiver
                .recv_timeout(std::time::Duration::from_secs(20))
                .unwrap();
        })
        .unwrap();
        assert_eq!(lock_shard(mem).unwrap().get(mem), Some(&1));
    }
}
