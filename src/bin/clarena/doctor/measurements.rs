//! What is measured on every device: its limits, whether it is zero-copy, and a frame's time.

use std::time::Duration;

use anyhow::Result;
use clarena::{Backing, DeviceInfo};
use serde::{Deserialize, Serialize};

use super::timing::{self, MemoryKind, Timing};
use crate::subprocess::{self, ProcessResult};

/// A working device takes a second or two, mostly to compile a kernel.
const TIMEOUT: Duration = Duration::from_secs(60);

/// After a failure, the steps that did not run are `None`.
#[derive(Default, Serialize)]
pub struct Measurements {
    pub limits: Option<Limits>,
    pub sharing: Option<Sharing>,
    pub timing: Option<Timing>,
    /// Host memory or the driver's memory, whichever `Arena::new` does not select.
    pub other_backing: Option<OtherBacking>,
    pub failure: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Limits {
    pub memory_bytes: usize,
    pub max_allocation_bytes: usize,
    pub constant_bytes: u64,
    pub constant_args: u32,
    pub local_bytes: u64,
    pub work_group_items: usize,
    pub alignment_bytes: usize,
    pub recommended_capacity_bytes: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Sharing {
    pub zero_copy: bool,
    pub evidence: String,
}

impl From<clarena::Sharing> for Sharing {
    fn from(sharing: clarena::Sharing) -> Self {
        Self {
            zero_copy: sharing.is_zero_copy(),
            evidence: sharing.to_string(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct OtherBacking {
    pub sharing: Sharing,
    pub timing: Option<Timing>,
    pub failure: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    Limits(Limits),
    Sharing(Sharing),
    Timing(Timing),
    OtherBacking(OtherBacking),
}

/// The child process's entry point. The steps that are more likely to crash run last.
pub fn run_in_child(info: &DeviceInfo) -> Result<()> {
    subprocess::start_watchdog(TIMEOUT);
    subprocess::send_message(Message::Limits(Limits {
        memory_bytes: info.memory,
        max_allocation_bytes: info.max_allocation,
        constant_bytes: info.device.max_constant_buffer_size()?,
        constant_args: info.device.max_constant_args()?,
        local_bytes: info.device.local_mem_size()?,
        work_group_items: info.device.max_work_group_size()?,
        alignment_bytes: info.alignment,
        recommended_capacity_bytes: info.recommended_capacity(),
    }))?;
    subprocess::send_message(Message::Sharing(info.sharing()?.into()))?;
    let timing = timing::measure_frames(info, None)?;
    let other = match timing.backing {
        MemoryKind::Host => Backing::Driver,
        MemoryKind::Driver => Backing::Heap,
    };
    subprocess::send_message(Message::Timing(timing))?;
    let timing = timing::measure_frames(info, Some(other));
    subprocess::send_message(Message::OtherBacking(OtherBacking {
        sharing: info.sharing_on(other)?.into(),
        failure: timing.as_ref().err().map(subprocess::format_error),
        timing: timing.ok(),
    }))
}

impl From<ProcessResult<Message>> for Measurements {
    fn from(ProcessResult { messages, failure }: ProcessResult<Message>) -> Self {
        let mut measurements = Self {
            failure,
            ..Self::default()
        };
        for message in messages {
            match message {
                Message::Limits(limits) => measurements.limits = Some(limits),
                Message::Sharing(sharing) => measurements.sharing = Some(sharing),
                Message::Timing(timing) => measurements.timing = Some(timing),
                Message::OtherBacking(other) => measurements.other_backing = Some(other),
            }
        }
        measurements
    }
}
