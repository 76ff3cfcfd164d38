//! The fixture of the tables that replay traces: a context, a kernel, and the loop that uses each
//! buffer.

use std::rc::Rc;

use anyhow::{Result, anyhow};
use clarena::{Arena, Kernel};

use super::allocators::{Allocator, ArenaAllocator, DriverAllocator, PoolAllocator, UmfAllocator};
use super::c_api::CApiAllocator;
use super::raw::Driver;
use super::umf::Umf;
use super::{MIB, create_sibling_arena};
use crate::traces::Trace;

/// Each work-item touches one page.
const SOURCE: &str =
    "kernel void add(global uchar *bytes, uint n) { bytes[get_global_id(0) * 4096] += n; }";
const PAGE_BYTES: usize = 4096;

/// Replays a trace once, waits for its commands, and returns the number of operations.
pub type Pass<'a> = Box<dyn FnMut() -> usize + 'a>;

#[derive(Clone, Copy, PartialEq)]
pub enum HostAccess {
    None,
    /// The host writes every buffer before its kernel.
    WriteAll,
    /// Of each `buffer_count` buffers, the host writes the first and reads the last.
    PerRequest {
        buffer_count: usize,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum KernelAccess {
    None,
    OneByte,
    /// For measuring resident memory. Each launch waits for the previous one.
    EveryPage,
}

/// What is done with each new buffer.
#[derive(Clone, Copy, PartialEq)]
pub struct Work {
    pub host: HostAccess,
    pub kernel: KernelAccess,
}

pub struct Fixture {
    /// Holds the context that the rows' arenas share.
    base_arena: Arena,
    pub driver: Driver,
    add_kernel: Kernel,
    umf: Result<Umf>,
}

impl Fixture {
    pub fn new() -> Self {
        let base_arena = Arena::new(MIB).unwrap();
        Self {
            driver: Driver::from_arena(&base_arena),
            add_kernel: base_arena.kernel(SOURCE, "add").unwrap(),
            umf: Umf::load(base_arena.device()),
            base_arena,
        }
    }

    pub fn has_umf(&self) -> bool {
        self.umf.is_ok()
    }

    pub fn create_arena(&self, capacity: usize) -> Result<ArenaAllocator> {
        Ok(ArenaAllocator(create_sibling_arena(
            &self.base_arena,
            capacity,
        )?))
    }

    pub fn create_growing_arena(&self) -> Result<ArenaAllocator> {
        let builder = Arena::growing_builder().queue(self.base_arena.queue().clone());
        Ok(ArenaAllocator(builder.build()?))
    }

    pub fn create_c_allocator(&self) -> CApiAllocator<'_> {
        CApiAllocator::new(&self.base_arena, &self.driver)
    }

    pub fn create_driver_allocator(&self) -> DriverAllocator<'_> {
        DriverAllocator(&self.driver)
    }

    pub fn create_pool(&self) -> PoolAllocator<'_> {
        PoolAllocator::new(&self.driver)
    }

    pub fn create_umf_pool(&self) -> Result<UmfAllocator<'_>> {
        let umf = self.umf.as_ref().map_err(|error| anyhow!("{error}"))?;
        UmfAllocator::new(umf, &self.driver)
    }

    pub fn create_pass<'a>(
        &'a self,
        allocator: impl Allocator + 'a,
        trace: &'a Trace,
        work: Work,
    ) -> Pass<'a> {
        let allocator = Rc::new(allocator);
        let (deallocator, mut buffer_index) = (Rc::clone(&allocator), 0);
        let allocate = move |bytes: usize| {
            let (is_written, is_read) = work.host.select_accesses(buffer_index);
            buffer_index += 1;
            let mut buffer = allocator.allocate(bytes);
            if is_written {
                allocator.write_pages(&mut buffer, bytes);
            }
            if let Some(item_count) = self.prepare_launch(work.kernel, bytes) {
                // SAFETY: each work-item's page starts within the buffer.
                unsafe { allocator.launch(&self.add_kernel, &mut buffer, item_count) };
            }
            if is_read {
                allocator.read_pages(&buffer, bytes);
            }
            buffer
        };
        let mut replay = trace.create_replayer(allocate, move |buffer| deallocator.free(buffer));
        Box::new(move || {
            let operation_count = replay();
            self.driver.finish();
            operation_count
        })
    }

    /// Returns the number of work-items for a buffer of `bytes`, if it gets a kernel.
    fn prepare_launch(&self, access: KernelAccess, bytes: usize) -> Option<usize> {
        match access {
            KernelAccess::None => None,
            KernelAccess::OneByte => Some(1),
            KernelAccess::EveryPage => {
                // Otherwise all of a pass's buffers would be in flight, and so resident, at once.
                self.driver.finish();
                Some(bytes.div_ceil(PAGE_BYTES))
            }
        }
    }
}

impl HostAccess {
    /// Whether the host writes the buffer before its kernel, and whether it reads it afterwards.
    fn select_accesses(self, buffer_index: usize) -> (bool, bool) {
        match self {
            Self::None => (false, false),
            Self::WriteAll => (true, false),
            Self::PerRequest { buffer_count } => (
                buffer_index.is_multiple_of(buffer_count),
                (buffer_index + 1).is_multiple_of(buffer_count),
            ),
        }
    }
}
