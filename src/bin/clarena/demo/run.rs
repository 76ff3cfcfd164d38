//! Runs the sequence in a child process, because confinement is permanent and some drivers abort.

use anyhow::{Result, bail};
use serde::Serialize;

use super::sequence::{self, Snapshot, Variant};
use crate::{pattern, subprocess};

/// The result of one child process. The sizes are from its last snapshot.
#[derive(Serialize)]
pub struct RunResult {
    pub ok: bool,
    pub failure: Option<String>,
    /// The size of the buffer that was being created when the run failed.
    pub requested_bytes: Option<usize>,
    pub free_bytes: usize,
    pub largest_hole_bytes: usize,
    #[serde(skip)]
    pub snapshots: Vec<Snapshot>,
}

impl RunResult {
    pub fn has_corrupt_data(&self) -> bool {
        (self.failure.as_ref()).is_some_and(|failure| failure.contains(pattern::MISMATCH_MESSAGE))
    }

    /// Whether the failed request fitted in the free bytes, but in no single free range.
    pub fn failed_from_fragmentation(&self) -> bool {
        self.requested_bytes
            .is_some_and(|bytes| self.largest_hole_bytes < bytes && bytes <= self.free_bytes)
    }
}

/// Runs `variant` in a child process. Returns an error if it fails before the sequence starts.
pub fn spawn_variant(variant: Variant) -> Result<RunResult> {
    let name = format!("{variant:?}").to_lowercase();
    let subprocess::ProcessResult {
        messages: snapshots,
        failure,
    } = subprocess::run_child::<Snapshot>(
        subprocess::create_command()?
            .args(["demo", "--child", &name])
            // glibc would reserve 64 MiB of the window for each driver thread that allocates late.
            // This allows one heap for the main thread and one for the sequence's thread.
            .env("MALLOC_ARENA_MAX", "2"),
    )?;
    let Some(last_snapshot) = snapshots.last() else {
        bail!(
            "the {name} run did not start: {}",
            failure.unwrap_or_default()
        );
    };
    Ok(RunResult {
        ok: failure.is_none(),
        failure,
        requested_bytes: last_snapshot.requested_bytes,
        free_bytes: last_snapshot.address_map.get_free_bytes(),
        largest_hole_bytes: last_snapshot.address_map.get_largest_free_range_bytes(),
        snapshots,
    })
}

/// The child process's entry point.
pub fn run_in_child(variant: Variant) -> Result<()> {
    subprocess::run_as_child(move || sequence::run(variant, subprocess::send_message))
}
