//! The allocations that fragment the window, and their three variants.

use std::collections::TryReserveError;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::MIB;
use super::address_map::{AddressMap, RangeKind, get_address_range};
use super::allocators::{Allocator, DriverAllocator};
use super::window::{AddressWindow, IS_32_BIT, WINDOW_BYTES};
use crate::pattern;

/// Host memory that is allocated before any buffer.
pub const HOST_BYTES: usize = 400 * MIB;
/// Host memory that is allocated after each small buffer and kept, so that the buffers' ranges
/// cannot coalesce once they are free.
pub const SEPARATOR_BYTES: usize = 40 * MIB;
/// A 32-bit process fills its address space with blocks, and keeps one in this many.
pub const RETAINED_BLOCK_STRIDE: usize = 4;
pub const SMALL_BYTES: usize = 120 * MIB;
pub const SMALL_COUNT: usize = 8;
pub const LARGE_BYTES: usize = 300 * MIB;
pub const LARGE_COUNT: usize = 3;
pub const ARENA_BYTES: usize = 1024 * MIB;

const DEFERRED_FREE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Variant {
    Plain,
    Control,
    Arena,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    Small,
    Released,
    Large,
}

/// The state of the address window at one point in the sequence.
#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub stage: Stage,
    /// The size of the buffer that is about to be created, if one is.
    pub requested_bytes: Option<usize>,
    pub address_map: AddressMap,
}

/// Permanently confines this process to the address window, and runs the sequence in it.
///
/// `send_snapshot` is called at the end of each stage, and before each buffer is created, since the
/// driver may abort there.
pub fn run(variant: Variant, send_snapshot: fn(Snapshot) -> Result<()>) -> Result<()> {
    // One launch makes the driver load its compiler and start its threads, outside the window. The
    // buffer stays live: a deferred free of it would leave free addresses outside the window.
    let driver = DriverAllocator::new()?;
    let _warm_up_buffer = driver.create_filled_buffer(SMALL_BYTES, 0)?;

    let window = AddressWindow::confine()?;
    if variant == Variant::Arena {
        Sequence::new(driver.into_arena(ARENA_BYTES)?, window, send_snapshot).run(variant)
    } else {
        Sequence::new(driver, window, send_snapshot).run(variant)
    }
}

struct Sequence<A: Allocator> {
    host_blocks: Vec<Vec<u8>>,
    buffers: Vec<A::Buffer>,
    created_count: usize,
    allocator: A,
    window: AddressWindow,
    send_snapshot: fn(Snapshot) -> Result<()>,
}

impl<A: Allocator> Sequence<A> {
    fn new(allocator: A, window: AddressWindow, send_snapshot: fn(Snapshot) -> Result<()>) -> Self {
        Self {
            host_blocks: Vec::new(),
            buffers: Vec::new(),
            created_count: 0,
            allocator,
            window,
            send_snapshot,
        }
    }

    fn run(mut self, variant: Variant) -> Result<()> {
        let is_control = variant == Variant::Control;
        if IS_32_BIT {
            self.fragment_address_space(is_control);
        } else {
            self.allocate_host_block(HOST_BYTES)?;
            if is_control {
                (0..SMALL_COUNT).try_for_each(|_| self.allocate_host_block(SEPARATOR_BYTES))?;
            }
        }
        for _ in 0..SMALL_COUNT {
            self.create_buffer(Stage::Small, SMALL_BYTES)?;
            if !IS_32_BIT && !is_control {
                self.allocate_host_block(SEPARATOR_BYTES)?;
            }
        }
        self.finish_stage(Stage::Small)?;

        self.release_buffers(variant)?;
        self.finish_stage(Stage::Released)?;

        for _ in 0..LARGE_COUNT {
            self.create_buffer(Stage::Large, LARGE_BYTES)?;
        }
        self.finish_stage(Stage::Large)
    }

    /// Fragments the whole address space, wherever the OS and the driver prefer to allocate.
    fn fragment_address_space(&mut self, keeps_adjacent_blocks: bool) {
        self.host_blocks.reserve(WINDOW_BYTES / SEPARATOR_BYTES);
        while self.allocate_host_block(SEPARATOR_BYTES).is_ok() {}
        let blocks = &mut self.host_blocks;
        blocks.sort_unstable_by_key(Vec::as_ptr);
        if keeps_adjacent_blocks {
            blocks.truncate(blocks.len().div_ceil(RETAINED_BLOCK_STRIDE));
        } else {
            let mut is_kept = (0..).map(|index| index % RETAINED_BLOCK_STRIDE == 0);
            blocks.retain(|_| is_kept.next() == Some(true));
        }
    }

    /// Also waits, up to a timeout, for the driver to free the buffers, so that only fragmentation
    /// can make a later request fail.
    fn release_buffers(&mut self, variant: Variant) -> Result<()> {
        let get_free_bytes =
            |window: &AddressWindow| window.query_address_map([]).map(|map| map.get_free_bytes());
        let expected_free_bytes = (get_free_bytes(&self.window)?)
            .saturating_add(SMALL_COUNT * SMALL_BYTES - SMALL_BYTES / 2);
        self.buffers.clear();
        let start_time = Instant::now();
        while variant != Variant::Arena
            && get_free_bytes(&self.window)? < expected_free_bytes
            && start_time.elapsed() < DEFERRED_FREE_TIMEOUT
        {
            thread::sleep(DEFERRED_FREE_TIMEOUT / 30);
            self.allocator.trigger_deferred_frees()?;
        }
        Ok(())
    }

    /// Only the addresses matter, so the memory is never touched.
    fn allocate_host_block(&mut self, bytes: usize) -> Result<(), TryReserveError> {
        let mut block = Vec::new();
        block.try_reserve_exact(bytes)?;
        self.host_blocks.push(block);
        Ok(())
    }

    fn create_buffer(&mut self, stage: Stage, bytes: usize) -> Result<()> {
        self.take_snapshot(stage, Some(bytes))?;
        let seed = pattern::derive_seed(self.created_count);
        self.created_count += 1;
        let buffer = self.allocator.create_filled_buffer(bytes, seed)?;
        self.buffers.push(buffer);
        Ok(())
    }

    /// Verifies the buffers only once all of them exist, so that an overlap between them is
    /// detected.
    fn finish_stage(&mut self, stage: Stage) -> Result<()> {
        self.take_snapshot(stage, None)?;
        for buffer in &self.buffers {
            self.allocator.verify_buffer(buffer)?;
        }
        Ok(())
    }

    fn take_snapshot(&mut self, stage: Stage, requested_bytes: Option<usize>) -> Result<()> {
        let host = self.host_blocks.iter_mut();
        let host = host.map(|block| {
            (
                get_address_range(block.spare_capacity_mut()),
                RangeKind::Host,
            )
        });
        let buffers = self.buffers.iter();
        let buffers =
            buffers.map(|buffer| (self.allocator.get_address_range(buffer), RangeKind::Buffer));
        let address_map = self.window.query_address_map(host.chain(buffers))?;
        (self.send_snapshot)(Snapshot {
            stage,
            requested_bytes,
            address_map,
        })
    }
}
