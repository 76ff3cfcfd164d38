//! A growing arena through the functions of the C API.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::null_mut;

use clarena::{Arena, Kernel};
use clarena_c::*;

use super::allocators::{Allocator, DriverAllocator};
use super::raw::{Driver, RawBuffer};

pub struct CApiAllocator<'a> {
    arena: clarena_arena,
    driver: DriverAllocator<'a>,
}

impl<'a> CApiAllocator<'a> {
    /// Uses the context and the queue of `base_arena`, which `driver` must use too.
    pub fn new(base_arena: &Arena, driver: &'a Driver) -> Self {
        // SAFETY: `base_arena` keeps the context and the queue valid.
        let arena = unsafe {
            clarena_create_arena(
                base_arena.context().get(),
                base_arena.queue().get(),
                0,
                null_mut(),
            )
        };
        assert!(!arena.is_null());
        let driver = DriverAllocator(driver);
        Self { arena, driver }
    }

    /// Returns a function that counts the `cl_mem`s created so far, while this allocator lives.
    pub fn create_object_counter(&self) -> impl Fn() -> u64 + use<> {
        let arena = self.arena;
        move || {
            let mut statistics = MaybeUninit::uninit();
            // SAFETY: the pointer is writable, and a successful call initialises the struct.
            unsafe {
                assert_eq!(clarena_get_statistics(arena, statistics.as_mut_ptr()), 0);
                statistics.assume_init().miss_count
            }
        }
    }
}

impl Drop for CApiAllocator<'_> {
    fn drop(&mut self) {
        clarena_release_arena(self.arena);
    }
}

impl Allocator for CApiAllocator<'_> {
    type Buffer = ManuallyDrop<RawBuffer>;

    fn allocate(&self, bytes: usize) -> Self::Buffer {
        // SAFETY: the status pointer may be null.
        let mem = unsafe { clarena_create_buffer(self.arena, 0, bytes, null_mut()) };
        assert!(!mem.is_null());
        ManuallyDrop::new(RawBuffer { mem, bytes })
    }

    fn free(&self, buffer: Self::Buffer) {
        assert_eq!(clarena_release_buffer(buffer.mem), 0);
    }

    fn write_pages(&self, buffer: &mut Self::Buffer, bytes: usize) {
        self.driver.write_pages(buffer, bytes);
    }

    fn read_pages(&self, buffer: &Self::Buffer, bytes: usize) {
        self.driver.read_pages(buffer, bytes);
    }

    unsafe fn launch(&self, kernel: &Kernel, buffer: &mut Self::Buffer, item_count: usize) {
        // SAFETY: `item_count` work-items stay within `buffer`, as `Allocator::launch` requires.
        unsafe { self.driver.launch(kernel, buffer, item_count) };
    }
}
