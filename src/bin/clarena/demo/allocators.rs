//! The two allocators that the demo compares: the driver itself, and an arena.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow};
use clarena::{Arena, Backing, Kernel};
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::kernel::ExecuteKernel;
use opencl3::memory::{self, CL_MAP_READ, CL_MEM_READ_WRITE, ClMem};
use opencl3::program::Program;
use opencl3::types::CL_BLOCKING;

use super::MIB;
use super::address_map::get_address_range;
use crate::pattern::{self, PatternBuffer};

pub trait Allocator {
    type Buffer;

    /// Creates a buffer and has the device fill it with the pattern of `seed`. Drivers allocate
    /// memory only at that first use.
    fn create_filled_buffer(&self, bytes: usize, seed: u32) -> Result<Self::Buffer>;

    /// The host addresses of `buffer`. Empty if the driver does not expose them.
    fn get_address_range(&self, buffer: &Self::Buffer) -> Range<usize>;

    fn verify_buffer(&mut self, buffer: &Self::Buffer) -> Result<()>;

    /// Uses one more buffer, so that a driver that defers its frees processes them.
    fn trigger_deferred_frees(&self) -> Result<()> {
        self.create_filled_buffer(MIB, 0).map(drop)
    }
}

/// Plain `clCreateBuffer`.
pub struct DriverAllocator {
    context: Arc<Context>,
    queue: Rc<CommandQueue>,
    kernel: Kernel,
    /// Whether each buffer stays mapped, as an arena's does once the host has read it. False if
    /// buffers are in host memory and a map copies them, which would double their address space.
    maps_buffers: bool,
    /// Receives an unmapped buffer's contents, one chunk at a time.
    staging_chunk: Vec<u32>,
}

/// A buffer from `clCreateBuffer`. Dropping it unmaps and releases it.
pub struct DriverBuffer {
    memory: memory::Buffer<u32>,
    seed: u32,
    mapping: Option<NonNull<[u32]>>,
    queue: Rc<CommandQueue>,
}

impl DriverBuffer {
    fn map_for_reading(&mut self) -> Result<()> {
        let (memory, mut pointer) = (&self.memory, ptr::null_mut());
        let bytes = memory.size()?;
        // SAFETY: the range is the whole buffer, and the map blocks.
        unsafe {
            self.queue.enqueue_map_buffer(
                memory,
                CL_BLOCKING,
                CL_MAP_READ,
                0,
                bytes,
                &mut pointer,
                &[],
            )
        }
        .context("clEnqueueMapBuffer failed")?;
        let pointer = NonNull::new(pointer.cast()).context("clEnqueueMapBuffer returned null")?;
        let word_count = bytes / size_of::<u32>();
        self.mapping = Some(NonNull::slice_from_raw_parts(pointer, word_count));
        Ok(())
    }

    fn get_mapped_words(&self) -> Option<&[u32]> {
        // SAFETY: the mapping lasts until the drop, and no command writes the buffer meanwhile.
        self.mapping.map(|words| unsafe { words.as_ref() })
    }
}

impl Drop for DriverBuffer {
    fn drop(&mut self) {
        if let Some(words) = self.mapping {
            let (memory, pointer) = (self.memory.get(), words.as_ptr().cast());
            // SAFETY: `pointer` is from the map of `memory`, and no borrow of it is left.
            let unmap = unsafe { self.queue.enqueue_unmap_mem_object(memory, pointer, &[]) };
            if let Err(error) = unmap.and_then(|event| event.wait()) {
                log::error!("clEnqueueUnmapMemObject failed: {error}");
            }
        }
    }
}

impl DriverAllocator {
    pub fn new() -> Result<Self> {
        let info = clarena::default_device()?;
        let context = Arc::new(Context::from_device(&info.device)?);
        let queue = Rc::new(CommandQueue::create_default(&context, 0)?);
        let program = Program::create_and_build_from_source(&context, pattern::SOURCE, "")
            .map_err(|log| anyhow!("cannot build the kernel: {log}"))?;
        let kernel = opencl3::kernel::Kernel::create(&program, pattern::KERNEL_NAME)?.into();
        Ok(Self {
            context,
            queue,
            kernel,
            // A discrete card's buffer has no host addresses until it is mapped.
            maps_buffers: info.is_discrete || info.sharing_on(Backing::Driver)?.is_zero_copy(),
            staging_chunk: vec![0; MIB],
        })
    }

    /// Creates an arena that reuses the context and the compiled kernel.
    pub fn into_arena(self, capacity: usize) -> Result<ArenaAllocator> {
        Ok(ArenaAllocator {
            arena: Arena::builder(capacity).context(self.context).build()?,
            kernel: self.kernel,
        })
    }
}

impl Allocator for DriverAllocator {
    type Buffer = DriverBuffer;

    fn create_filled_buffer(&self, bytes: usize, seed: u32) -> Result<Self::Buffer> {
        let word_count = bytes / size_of::<u32>();
        // SAFETY: no host pointer is passed.
        let buffer = unsafe {
            memory::Buffer::create(
                &self.context,
                CL_MEM_READ_WRITE,
                word_count,
                ptr::null_mut(),
            )
        }
        .context("clCreateBuffer failed")?;
        // SAFETY: the arguments match the kernel's, and it writes only `word_count` words.
        let event = unsafe {
            ExecuteKernel::new(&self.kernel)
                .set_arg(&buffer)
                .set_arg(&(word_count as u32))
                .set_arg(&seed)
                .set_global_work_size(pattern::WORK_ITEM_COUNT)
                .enqueue_nd_range(&self.queue)
        }
        .context("clEnqueueNDRangeKernel failed")?;
        event.wait().context("clWaitForEvents failed")?;
        let mut buffer = DriverBuffer {
            memory: buffer,
            seed,
            mapping: None,
            queue: Rc::clone(&self.queue),
        };
        if self.maps_buffers {
            buffer.map_for_reading()?;
        }
        Ok(buffer)
    }

    fn get_address_range(&self, buffer: &Self::Buffer) -> Range<usize> {
        buffer.get_mapped_words().map_or(0..0, get_address_range)
    }

    fn verify_buffer(&mut self, buffer: &Self::Buffer) -> Result<()> {
        let seed = buffer.seed;
        if let Some(words) = buffer.get_mapped_words() {
            return pattern::verify_words(words, seed);
        }
        let buffer = &buffer.memory;
        for start in (0..buffer.size()?).step_by(size_of_val(&*self.staging_chunk)) {
            // SAFETY: the read blocks, and every buffer's size is a multiple of the chunk size.
            unsafe {
                (self.queue).enqueue_read_buffer(
                    buffer,
                    CL_BLOCKING,
                    start,
                    &mut self.staging_chunk,
                    &[],
                )
            }
            .context("clEnqueueReadBuffer failed")?;
            // The chunk size is a power of two, so XOR with the offset gives the buffer's word
            // indices.
            pattern::verify_words(
                &self.staging_chunk,
                seed ^ (start / size_of::<u32>()) as u32,
            )?;
        }
        Ok(())
    }
}

/// Sub-buffers of one arena.
pub struct ArenaAllocator {
    arena: Arena,
    kernel: Kernel,
}

impl Allocator for ArenaAllocator {
    type Buffer = PatternBuffer;

    fn create_filled_buffer(&self, bytes: usize, seed: u32) -> Result<Self::Buffer> {
        Ok(PatternBuffer::new(&self.arena, &self.kernel, bytes, seed)?)
    }

    fn get_address_range(&self, buffer: &Self::Buffer) -> Range<usize> {
        buffer.get_address_range()
    }

    fn verify_buffer(&mut self, buffer: &Self::Buffer) -> Result<()> {
        buffer.verify()
    }
}
