//! The baselines' OpenCL calls, with minimal overhead: no unneeded events and no argument checks.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use clarena::opencl3::command_queue::CommandQueue;
use clarena::opencl3::context::Context;
use clarena::opencl3::event::Event;
use clarena::opencl3::memory::{
    CL_BUFFER_CREATE_TYPE_REGION, CL_MAP_READ, CL_MAP_WRITE, CL_MEM_COPY_HOST_PTR,
    CL_MEM_READ_WRITE, CL_MEM_USE_HOST_PTR,
};
use clarena::opencl3::types::{CL_FALSE, CL_TRUE, cl_bool, cl_event, cl_mem};
use clarena::{Arena, Kernel};

macro_rules! call {
    ($name:ident($($arg:expr),*)) => {
        cl3::load_library().as_ref().unwrap().$name($($arg),*).unwrap()
    };
}

/// A context and its queue.
#[derive(Clone)]
pub struct Driver {
    context: Arc<Context>,
    queue: Arc<CommandQueue>,
}

pub struct RawBuffer {
    pub mem: cl_mem,
    pub bytes: usize,
}

impl Drop for RawBuffer {
    fn drop(&mut self) {
        assert_eq!(call!(clReleaseMemObject(self.mem)), 0);
    }
}

impl RawBuffer {
    pub fn as_argument(&self) -> PointerArgument {
        PointerArgument::Buffer(self.mem)
    }

    pub fn create_sub_buffer(&self, origin: usize, bytes: usize) -> Self {
        let region = [origin, bytes];
        let mem = call!(clCreateSubBuffer(
            self.mem,
            0,
            CL_BUFFER_CREATE_TYPE_REGION,
            region.as_ptr().cast(),
            null_mut()
        ));
        assert!(!mem.is_null());
        Self { mem, bytes }
    }
}

/// What a kernel's pointer parameter is set to.
#[derive(Clone, Copy)]
pub enum PointerArgument {
    Buffer(cl_mem),
    Svm(*mut c_void),
}

impl Driver {
    pub fn from_arena(arena: &Arena) -> Self {
        Self {
            context: arena.context().clone(),
            queue: arena.queue().clone(),
        }
    }

    pub fn create_buffer(&self, bytes: usize) -> RawBuffer {
        self.create_with_flags(CL_MEM_READ_WRITE, bytes, null_mut())
    }

    /// # Safety
    /// `host` outlives the buffer and its commands.
    pub unsafe fn create_from_host_pointer(&self, host: &mut [u8]) -> RawBuffer {
        self.create_with_flags(CL_MEM_USE_HOST_PTR, host.len(), host.as_mut_ptr().cast())
    }

    pub fn create_from_slice(&self, host: &[u32]) -> RawBuffer {
        self.create_with_flags(
            CL_MEM_COPY_HOST_PTR,
            size_of_val(host),
            host.as_ptr().cast_mut().cast(),
        )
    }

    pub fn fill(&self, buffer: &RawBuffer, value: u32) {
        let (queue, pattern) = (self.queue.get(), (&raw const value).cast());
        let status = call!(clEnqueueFillBuffer(
            queue,
            buffer.mem,
            pattern,
            4,
            0,
            buffer.bytes,
            0,
            null(),
            null_mut()
        ));
        assert_eq!(status, 0);
    }

    fn create_with_flags(&self, flags: u64, bytes: usize, host: *mut c_void) -> RawBuffer {
        let mem = call!(clCreateBuffer(
            self.context.get(),
            flags,
            bytes,
            host,
            null_mut()
        ));
        assert!(!mem.is_null());
        RawBuffer { mem, bytes }
    }

    /// Copies in, runs `work` and copies out, with one wait.
    pub fn run_with_copies(&self, buffer: &RawBuffer, host: &mut [u32], work: impl FnOnce()) {
        let (queue, mem, bytes) = (self.queue.get(), buffer.mem, size_of_val(host));
        let host = host.as_mut_ptr().cast();
        let write_status = call!(clEnqueueWriteBuffer(
            queue,
            mem,
            CL_FALSE,
            0,
            bytes,
            host,
            0,
            null(),
            null_mut()
        ));
        work();
        let read_status = call!(clEnqueueReadBuffer(
            queue,
            mem,
            CL_TRUE,
            0,
            bytes,
            host,
            0,
            null(),
            null_mut()
        ));
        assert_eq!((write_status, read_status), (0, 0));
    }

    /// Maps and waits.
    pub fn map(&self, buffer: &RawBuffer) -> *mut [u32] {
        self.map_buffer(buffer, CL_TRUE, null_mut())
    }

    /// Maps without waiting. The host may access the memory once the event is complete.
    pub fn enqueue_map(&self, buffer: &RawBuffer) -> (*mut [u32], Event) {
        let mut event = null_mut();
        let host = self.map_buffer(buffer, CL_FALSE, &mut event);
        (host, Event::new(event))
    }

    fn map_buffer(
        &self,
        buffer: &RawBuffer,
        is_blocking: cl_bool,
        event: *mut cl_event,
    ) -> *mut [u32] {
        let (queue, flags) = (self.queue.get(), CL_MAP_READ | CL_MAP_WRITE);
        let host = call!(clEnqueueMapBuffer(
            queue,
            buffer.mem,
            is_blocking,
            flags,
            0,
            buffer.bytes,
            0,
            null(),
            event,
            null_mut()
        ));
        assert!(!host.is_null());
        std::ptr::slice_from_raw_parts_mut(host.cast(), buffer.bytes / 4)
    }

    pub fn unmap(&self, buffer: &RawBuffer, host: *mut [u32]) {
        let (queue, mem) = (self.queue.get(), buffer.mem);
        assert_eq!(
            call!(clEnqueueUnmapMemObject(
                queue,
                mem,
                host.cast(),
                0,
                null(),
                null_mut()
            )),
            0
        );
    }

    /// Runs a kernel that takes a buffer and a `uint`.
    pub fn launch(&self, kernel: &Kernel, buffer: &RawBuffer, value: u32, item_count: usize) {
        self.launch_on_buffers(kernel, &[buffer], value, item_count);
    }

    /// Runs a kernel that takes some buffers and a `uint`.
    pub fn launch_on_buffers(
        &self,
        kernel: &Kernel,
        buffers: &[&RawBuffer],
        value: u32,
        item_count: usize,
    ) {
        let arguments = buffers.iter().map(|buffer| buffer.as_argument());
        self.enqueue_kernel(kernel, arguments, value, item_count, null());
    }

    /// Runs a kernel that takes a pointer and a `uint`, in work-groups of one item, because PoCL
    /// recompiles it for each work-group size.
    pub fn launch_with_unit_groups(
        &self,
        kernel: &Kernel,
        argument: PointerArgument,
        item_count: usize,
    ) {
        self.enqueue_kernel(kernel, [argument].into_iter(), 2, item_count, &1);
    }

    fn enqueue_kernel(
        &self,
        kernel: &Kernel,
        arguments: impl ExactSizeIterator<Item = PointerArgument>,
        value: u32,
        item_count: usize,
        group_size: *const usize,
    ) {
        let (queue, kernel, value_index) = (self.queue.get(), kernel.get(), arguments.len() as u32);
        for (index, argument) in (0..).zip(arguments) {
            let status = match argument {
                PointerArgument::Buffer(mem) => {
                    call!(clSetKernelArg(
                        kernel,
                        index,
                        size_of::<cl_mem>(),
                        (&raw const mem).cast()
                    ))
                }
                PointerArgument::Svm(pointer) => {
                    call!(clSetKernelArgSVMPointer(kernel, index, pointer))
                }
            };
            assert_eq!(status, 0);
        }
        let statuses = [
            call!(clSetKernelArg(
                kernel,
                value_index,
                4,
                (&raw const value).cast()
            )),
            call!(clEnqueueNDRangeKernel(
                queue,
                kernel,
                1,
                null(),
                &item_count,
                group_size,
                0,
                null(),
                null_mut()
            )),
        ];
        assert_eq!(statuses, [0; 2]);
    }

    pub fn allocate_svm(&self, bytes: usize) -> *mut c_void {
        call!(clSVMAlloc(self.context.get(), CL_MEM_READ_WRITE, bytes, 0))
    }

    /// Maps and waits.
    pub fn map_svm(&self, pointer: *mut c_void, bytes: usize) {
        let (queue, flags) = (self.queue.get(), CL_MAP_READ | CL_MAP_WRITE);
        let status = call!(clEnqueueSVMMap(
            queue,
            CL_TRUE,
            flags,
            pointer,
            bytes,
            0,
            null(),
            null_mut()
        ));
        assert_eq!(status, 0);
    }

    pub fn unmap_svm(&self, pointer: *mut c_void) {
        let queue = self.queue.get();
        let status = call!(clEnqueueSVMUnmap(queue, pointer, 0, null(), null_mut()));
        assert_eq!(status, 0);
    }

    /// `clSVMFree` would not wait for the kernels that use `pointer`.
    pub fn enqueue_svm_free(&self, pointer: *mut c_void) {
        let (queue, pointers) = (self.queue.get(), (&raw const pointer).cast());
        let status = call!(clEnqueueSVMFree(
            queue,
            1,
            pointers,
            None,
            null_mut(),
            0,
            null(),
            null_mut()
        ));
        assert_eq!(status, 0);
    }

    pub fn flush(&self) {
        self.queue.flush().unwrap();
    }

    pub fn finish(&self) {
        self.queue.finish().unwrap();
    }
}
