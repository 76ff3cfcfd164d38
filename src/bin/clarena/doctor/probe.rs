//! Measures how much memory a device can use. Drivers accept buffers that fail at their first use,
//! so a byte counts only once a kernel has written it and the host has verified it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use clarena::internals::{parse_size, query_host_free_bytes};
use clarena::{Arena, Backing, DeviceInfo, Kernel};
use opencl3::context::Context;
use serde::{Deserialize, Serialize};

use crate::pattern::{self, PatternBuffer};
use crate::subprocess::{self, ProcessResult};

/// The pattern kernel needs sizes that are multiples of this.
const MIB: usize = 1 << 20;
const STEP_BYTES: usize = 64 * MIB;
/// The pattern kernel's word count has 32 bits.
const MAX_BUFFER_BYTES: u64 = 8 << 30;
const TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Serialize)]
pub struct Probe {
    /// The bytes that were allocated at the same time.
    pub usable_bytes: usize,
    /// The largest single buffer that worked. None larger than `usable_bytes` is tried.
    pub largest_buffer_bytes: usize,
    pub stopped_by: StopReason,
    pub failure: Option<String>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopReason {
    /// The driver or the OS returned an error, crashed, hung or gave wrong results.
    Refusal,
    /// The probe reached its budget, which is half of the host's free memory.
    SafetyLimit,
    /// The probe reached `--limit`.
    GivenLimit,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    AllocatedBytes(usize),
    Stopped(StopReason),
    LargestBufferBytes(usize),
}

pub fn parse_limit(text: &str) -> Result<usize> {
    let bytes = parse_size(text).map_err(anyhow::Error::msg)?;
    ensure!(
        bytes >= MIB,
        "--limit is {bytes} bytes, but must be at least 1MiB"
    );
    Ok(bytes)
}

/// The child process's entry point.
pub fn run_in_child(info: &DeviceInfo, limit_bytes: Option<usize>) -> Result<()> {
    subprocess::start_watchdog(TIMEOUT);
    let fixture = Fixture::new(info)?;
    let mut allocated_bytes = 0;
    let fill_result =
        fixture.allocate_until_limit(limit_bytes.unwrap_or(usize::MAX), &mut allocated_bytes);
    if let Ok(stop_reason) = fill_result {
        subprocess::send_message(Message::Stopped(stop_reason))?;
    }

    let mut bytes = allocated_bytes.min(info.max_allocation);
    bytes = round_down_to_mib(MAX_BUFFER_BYTES.min(bytes as u64) as usize);
    while bytes > STEP_BYTES && fixture.create_verified_buffer(bytes, 0).is_err() {
        bytes = round_down_to_mib(bytes / 2);
    }
    subprocess::send_message(Message::LargestBufferBytes(bytes))?;
    fill_result.map(drop)
}

struct Fixture {
    /// Owns the queue that all buffers share.
    base_arena: Arena,
    kernel: Kernel,
}

impl Fixture {
    fn new(info: &DeviceInfo) -> Result<Self> {
        let context = Arc::new(Context::from_device(&info.device)?);
        let base_arena = Arena::builder(MIB).context(context).build()?;
        let kernel = base_arena.kernel(pattern::SOURCE, pattern::KERNEL_NAME)?;
        Ok(Self { base_arena, kernel })
    }

    /// Allocates buffers until a limit or an error, and adds their sizes to `allocated_bytes`.
    fn allocate_until_limit(
        &self,
        limit_bytes: usize,
        allocated_bytes: &mut usize,
    ) -> Result<StopReason> {
        let info = self.base_arena.device();
        // If the host's free memory is unknown, only the recommended capacity is safe.
        let budget_bytes = query_host_free_bytes()
            .map_or(info.recommended_capacity(), |free_bytes| free_bytes / 2);
        let mut buffers = Vec::new();
        let stop_reason = loop {
            let bytes = round_down_to_mib(
                STEP_BYTES
                    .min(info.max_allocation)
                    .min(limit_bytes - *allocated_bytes),
            );
            if bytes == 0 {
                break StopReason::GivenLimit;
            }
            // Queried on each iteration, since other processes allocate too. The factor of 2 allows
            // for a driver that keeps a copy.
            let is_host_memory_low = query_host_free_bytes()
                .is_some_and(|free_bytes| free_bytes < budget_bytes + 2 * bytes);
            if is_host_memory_low || *allocated_bytes + bytes > budget_bytes {
                break StopReason::SafetyLimit;
            }
            buffers.push(self.create_verified_buffer(bytes, buffers.len())?);
            *allocated_bytes += bytes;
            subprocess::send_message(Message::AllocatedBytes(*allocated_bytes))?;
        };
        buffers.iter().try_for_each(PatternBuffer::verify)?;
        Ok(stop_reason)
    }

    /// Uses one arena per buffer, so that memory and address space are allocated incrementally.
    fn create_verified_buffer(&self, bytes: usize, id: usize) -> Result<PatternBuffer> {
        let arena = Arena::builder(bytes).queue(Arc::clone(self.base_arena.queue()));
        let arena = match self.base_arena.backing() {
            Backing::Driver => arena.build()?,
            _ => arena.backing(Backing::Heap).build()?,
        };
        let buffer = PatternBuffer::new(&arena, &self.kernel, bytes, pattern::derive_seed(id))?;
        buffer.verify()?;
        Ok(buffer)
    }
}

fn round_down_to_mib(bytes: usize) -> usize {
    bytes - bytes % MIB
}

impl From<ProcessResult<Message>> for Probe {
    fn from(ProcessResult { messages, failure }: ProcessResult<Message>) -> Self {
        let mut probe = Self {
            usable_bytes: 0,
            largest_buffer_bytes: 0,
            stopped_by: StopReason::Refusal,
            failure,
        };
        for message in messages {
            match message {
                Message::AllocatedBytes(bytes) => {
                    probe.largest_buffer_bytes =
                        probe.largest_buffer_bytes.max(bytes - probe.usable_bytes);
                    probe.usable_bytes = bytes;
                }
                Message::Stopped(stop_reason) => probe.stopped_by = stop_reason,
                Message::LargestBufferBytes(bytes) => {
                    probe.largest_buffer_bytes = probe.largest_buffer_bytes.max(bytes)
                }
            }
        }
        probe
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_progress_and_reports_refusal_after_crash() {
        let probe = Probe::from(ProcessResult {
            messages: vec![
                Message::AllocatedBytes(STEP_BYTES),
                Message::AllocatedBytes(2 * STEP_BYTES),
            ],
            failure: Some("aborted".to_owned()),
        });
        assert_eq!(probe.usable_bytes, 2 * STEP_BYTES);
        assert_eq!(probe.largest_buffer_bytes, STEP_BYTES);
        assert!(matches!(probe.stopped_by, StopReason::Refusal));
    }
}
