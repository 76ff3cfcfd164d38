//! The arena and its baselines behind one interface, so that one loop replays a trace through each.

use std::ffi::c_void;
use std::hint::black_box;
use std::slice;

use anyhow::Result;
use clarena::{Arena, Buffer, Kernel};

use super::pool::{Pool, Pooled};
use super::raw::{Driver, PointerArgument, RawBuffer};
use super::umf::{Umf, UmfPool};

/// In each method, `bytes` is the size that `buffer` was allocated with.
pub trait Allocator {
    type Buffer;

    fn allocate(&self, bytes: usize) -> Self::Buffer;
    fn free(&self, buffer: Self::Buffer);
    fn write_pages(&self, buffer: &mut Self::Buffer, bytes: usize);
    fn read_pages(&self, buffer: &Self::Buffer, bytes: usize);

    /// Enqueues `kernel`, which takes a buffer and a `uint`, in work-groups of one item.
    ///
    /// # Safety
    /// `item_count` work-items of `kernel` stay within `buffer`.
    unsafe fn launch(&self, kernel: &Kernel, buffer: &mut Self::Buffer, item_count: usize);
}

fn write_every_page(bytes: &mut [u8]) {
    let pages = bytes.iter_mut().step_by(region::page::size());
    pages.for_each(|byte| *byte = 1);
}

fn read_every_page(bytes: &[u8]) {
    let pages = bytes.iter().step_by(region::page::size());
    black_box(pages.fold(0, |checksum, byte| checksum ^ byte));
}

pub struct ArenaAllocator(pub Arena);

impl Allocator for ArenaAllocator {
    type Buffer = Buffer;

    fn allocate(&self, bytes: usize) -> Buffer {
        self.0.sub_buffer(bytes).unwrap()
    }

    fn free(&self, buffer: Buffer) {
        drop(buffer);
    }

    fn write_pages(&self, buffer: &mut Buffer, _: usize) {
        write_every_page(buffer.write().unwrap());
    }

    fn read_pages(&self, buffer: &Buffer, _: usize) {
        read_every_page(buffer.read().unwrap());
    }

    unsafe fn launch(&self, kernel: &Kernel, buffer: &mut Buffer, item_count: usize) {
        let launch = self.0.launch(kernel).arg(buffer).arg(2u32).local([1]);
        // SAFETY: `item_count` work-items stay within `buffer`, as `Allocator::launch` requires.
        unsafe { launch.global([item_count]).run() }.unwrap();
    }
}

/// `clCreateBuffer` and its release.
pub struct DriverAllocator<'a>(pub &'a Driver);

impl DriverAllocator<'_> {
    fn with_mapping(&self, buffer: &RawBuffer, bytes: usize, visit: impl FnOnce(&mut [u8])) {
        let host = self.0.map(buffer);
        // SAFETY: the buffer is mapped, and has at least `bytes`.
        visit(unsafe { slice::from_raw_parts_mut(host.cast(), bytes) });
        self.0.unmap(buffer, host);
    }
}

impl Allocator for DriverAllocator<'_> {
    type Buffer = RawBuffer;

    fn allocate(&self, bytes: usize) -> RawBuffer {
        self.0.create_buffer(bytes)
    }

    fn free(&self, buffer: RawBuffer) {
        drop(buffer);
    }

    fn write_pages(&self, buffer: &mut RawBuffer, bytes: usize) {
        self.with_mapping(buffer, bytes, write_every_page);
    }

    fn read_pages(&self, buffer: &RawBuffer, bytes: usize) {
        self.with_mapping(buffer, bytes, |bytes| read_every_page(bytes));
    }

    unsafe fn launch(&self, kernel: &Kernel, buffer: &mut RawBuffer, item_count: usize) {
        self.0
            .launch_with_unit_groups(kernel, buffer.as_argument(), item_count);
    }
}

/// A size-class pool of the driver's buffers.
pub struct PoolAllocator<'a> {
    upstream: DriverAllocator<'a>,
    pool: Pool<RawBuffer>,
}

impl<'a> PoolAllocator<'a> {
    pub fn new(driver: &'a Driver) -> Self {
        Self {
            upstream: DriverAllocator(driver),
            pool: Pool::new(),
        }
    }
}

impl Allocator for PoolAllocator<'_> {
    type Buffer = Pooled<RawBuffer>;

    fn allocate(&self, bytes: usize) -> Self::Buffer {
        self.pool
            .allocate(bytes, |size| self.upstream.allocate(size))
    }

    fn free(&self, pooled: Self::Buffer) {
        self.pool.free(pooled);
    }

    fn write_pages(&self, pooled: &mut Self::Buffer, bytes: usize) {
        self.upstream.write_pages(&mut pooled.buffer, bytes);
    }

    fn read_pages(&self, pooled: &Self::Buffer, bytes: usize) {
        self.upstream.read_pages(&pooled.buffer, bytes);
    }

    unsafe fn launch(&self, kernel: &Kernel, pooled: &mut Self::Buffer, item_count: usize) {
        // SAFETY: the work-items stay within the requested size, and the pooled buffer is no
        // smaller.
        unsafe { self.upstream.launch(kernel, &mut pooled.buffer, item_count) };
    }
}

pub struct UmfAllocator<'a> {
    driver: &'a Driver,
    pool: UmfPool<'a>,
}

/// A live allocation of a [`UmfAllocator`].
pub struct SvmPointer(*mut c_void);

impl<'a> UmfAllocator<'a> {
    pub fn new(umf: &'a Umf, driver: &'a Driver) -> Result<Self> {
        let pool = umf.create_pool(driver)?;
        Ok(Self { driver, pool })
    }

    fn with_mapping(&self, pointer: &SvmPointer, bytes: usize, visit: impl FnOnce(&mut [u8])) {
        self.driver.map_svm(pointer.0, bytes);
        // SAFETY: `bytes` bytes at `pointer` are allocated and mapped.
        visit(unsafe { slice::from_raw_parts_mut(pointer.0.cast(), bytes) });
        self.driver.unmap_svm(pointer.0);
    }
}

impl Allocator for UmfAllocator<'_> {
    type Buffer = SvmPointer;

    fn allocate(&self, bytes: usize) -> SvmPointer {
        SvmPointer(self.pool.allocate(bytes))
    }

    fn free(&self, pointer: SvmPointer) {
        // SAFETY: this consumes the pointer, and the next use follows in the same queue.
        unsafe { self.pool.free(pointer.0) };
    }

    fn write_pages(&self, pointer: &mut SvmPointer, bytes: usize) {
        self.with_mapping(pointer, bytes, write_every_page);
    }

    fn read_pages(&self, pointer: &SvmPointer, bytes: usize) {
        self.with_mapping(pointer, bytes, |bytes| read_every_page(bytes));
    }

    unsafe fn launch(&self, kernel: &Kernel, pointer: &mut SvmPointer, item_count: usize) {
        let argument = PointerArgument::Svm(pointer.0);
        self.driver
            .launch_with_unit_groups(kernel, argument, item_count);
    }
}
