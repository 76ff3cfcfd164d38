//! `--check`: verifies an arena's guarantees on a device, and times an allocation.

use std::hint::black_box;
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clarena::internals::query_host_used_bytes;
use clarena::{Arena, Backing, DeviceInfo, Kernel};
use opencl3::context::Context;
use opencl3::memory::{self, CL_MEM_READ_WRITE};
use serde::{Deserialize, Serialize};

use crate::pattern::{self, PatternBuffer};
use crate::subprocess::{self, ProcessResult};

const MIB: usize = 1 << 20;
const MAX_CAPACITY_BYTES: usize = 256 * MIB;
const TIMEOUT: Duration = Duration::from_secs(60);

const SOURCE: &str = "kernel void add(global const uint *from, global uint *to) {
    to[get_global_id(0)] += from[get_global_id(0)];
}";

#[derive(Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub passed: bool,
    /// The measured values, or the error.
    pub detail: String,
}

struct Fixture {
    arena: Arena,
    pattern_kernel: Kernel,
}

/// The child process's entry point.
pub fn run_in_child(info: &DeviceInfo) -> Result<()> {
    subprocess::start_watchdog(TIMEOUT);
    let capacity = MAX_CAPACITY_BYTES.min(info.recommended_capacity() / (8 * MIB) * 8 * MIB);
    let context = Arc::new(Context::from_device(&info.device)?);
    let arena = Arena::builder(capacity).context(context).build()?;
    let pattern_kernel = arena.kernel(pattern::SOURCE, pattern::KERNEL_NAME)?;
    let fixture = Fixture {
        arena,
        pattern_kernel,
    };
    let send_check = |name: &str, result: Result<String>| {
        subprocess::send_message(Check {
            name: name.to_owned(),
            passed: result.is_ok(),
            detail: result.unwrap_or_else(|error| subprocess::format_error(&error)),
        })
    };
    send_check("reuse without waits", fixture.check_reuse())?;
    send_check("request", fixture.time_requests())?;
    send_check("fragmentation", fixture.check_fragmentation())?;
    if fixture.arena.backing() == Backing::Reserved && query_host_used_bytes().is_some() {
        send_check("residency", fixture.check_residency())?;
    }
    Ok(())
}

/// Returns the child's checks, and one more that has failed if the child itself failed.
pub fn collect_checks(ProcessResult { messages, failure }: ProcessResult<Check>) -> Vec<Check> {
    let crash_check = failure.map(|detail| Check {
        name: "remaining checks".to_owned(),
        passed: false,
        detail,
    });
    messages.into_iter().chain(crash_check).collect()
}

impl Fixture {
    /// The host fills temporaries whose memory earlier kernels may still be reading.
    fn check_reuse(&self) -> Result<String> {
        const LEN: usize = 4096;
        const ROUND_COUNT: u32 = 300;
        let (arena, add) = (&self.arena, self.arena.kernel(SOURCE, "add")?);
        let mut total = arena.zeroed::<u32>(LEN)?;
        for round in 1..=ROUND_COUNT {
            let mut temporary = arena.alloc::<u32>(2 * LEN + 1000 * (round as usize % 7))?;
            temporary.write()?.fill(round);
            let launch = arena.launch(&add).arg(temporary.slice(LEN..)?);
            // SAFETY: the slice and `total` both have at least `LEN` elements.
            unsafe { launch.arg(&mut total).global([LEN]).run() }?;
        }
        let expected_sum: u32 = (1..=ROUND_COUNT).sum();
        let mismatch_count = total
            .read()?
            .iter()
            .filter(|&&sum| sum != expected_sum)
            .count();
        ensure!(
            mismatch_count == 0,
            "{mismatch_count} of {LEN} sums differ from the expected {expected_sum}"
        );
        Ok(format!(
            "{ROUND_COUNT} launches on reused memory gave the expected sums"
        ))
    }

    fn time_requests(&self) -> Result<String> {
        let arena_time = measure_min_time(|| Ok(black_box(self.arena.sub_buffer(MIB)).map(drop)?))?;
        let driver_time = measure_min_time(|| {
            let (context, host_pointer) = (self.arena.context(), ptr::null_mut());
            // SAFETY: no host pointer is passed.
            unsafe { memory::Buffer::<u8>::create(context, CL_MEM_READ_WRITE, MIB, host_pointer) }?;
            Ok(())
        })?;
        Ok(format!(
            "allocating and freeing 1 MiB takes {arena_time:.0?}, and \
             {driver_time:.0?} with clCreateBuffer"
        ))
    }

    fn check_fragmentation(&self) -> Result<String> {
        let mut live_buffers = self.fragment_arena()?;
        let bytes = self.arena.available() / MIB * MIB;
        live_buffers.push(self.create_buffer(0, bytes)?);
        verify_buffers(&live_buffers)?;
        let bytes = ByteSize(bytes as u64);
        Ok(format!(
            "with every other MiB free, allocated the {bytes} available; all contents are intact"
        ))
    }

    /// Trims while live segments adjoin the free ranges, and measures how much memory the OS
    /// regains.
    fn check_residency(&self) -> Result<String> {
        let mut live_buffers = self.fragment_arena()?;
        let used_bytes_before = query_host_used_bytes().unwrap_or(0);
        let trimmed_bytes = self.arena.trim()?;
        // Some drivers fault decommitted pages back in at their next launch.
        live_buffers.push(self.create_buffer(0, MIB)?);
        verify_buffers(&live_buffers)?;
        let freed_bytes = used_bytes_before.saturating_sub(query_host_used_bytes().unwrap_or(0));
        let [trimmed_size, freed_size] =
            [trimmed_bytes, freed_bytes].map(|bytes| ByteSize(bytes as u64));
        let detail =
            format!("the arena decommitted {trimmed_size}, and the OS regained {freed_size}");
        ensure!(
            freed_bytes >= trimmed_bytes / 4 * 3,
            "{detail}; expected at least 75%, but other processes may have allocated the rest"
        );
        Ok(detail)
    }

    /// Fills the arena and keeps every other buffer.
    fn fragment_arena(&self) -> Result<Vec<PatternBuffer>> {
        let buffer_count = self.arena.stats().capacity / MIB;
        let buffers = (1..=buffer_count).map(|id| self.create_buffer(id, MIB));
        let mut buffers = buffers.collect::<Result<Vec<_>>>()?;
        verify_buffers(&buffers)?;
        buffers.sort_by_key(|buffer| buffer.get_address_range().start);
        Ok(buffers.into_iter().step_by(2).collect())
    }

    fn create_buffer(&self, id: usize, bytes: usize) -> Result<PatternBuffer> {
        let seed = pattern::derive_seed(id);
        Ok(PatternBuffer::new(
            &self.arena,
            &self.pattern_kernel,
            bytes,
            seed,
        )?)
    }
}

fn verify_buffers(buffers: &[PatternBuffer]) -> Result<()> {
    buffers.iter().try_for_each(PatternBuffer::verify)
}

/// Returns the mean time of `operation` in the fastest of several batches.
fn measure_min_time(mut operation: impl FnMut() -> Result<()>) -> Result<Duration> {
    const BATCH_SIZE: u32 = 500;
    (0..7).try_fold(Duration::MAX, |min_time, _| {
        let start = Instant::now();
        (0..BATCH_SIZE).try_for_each(|_| operation())?;
        Ok(min_time.min(start.elapsed() / BATCH_SIZE))
    })
}
