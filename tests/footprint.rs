//! The arena's own heap usage. The driver's allocations bypass the global allocator and are not counted.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use common::*;

struct CountingAllocator;

thread_local! {
    static ALLOCATION_COUNT: Cell<usize> = const { Cell::new(0) };
    static HEAP_BYTES: Cell<isize> = const { Cell::new(0) };
}

// SAFETY: every call is forwarded to the system's allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATION_COUNT.set(ALLOCATION_COUNT.get() + 1);
        HEAP_BYTES.set(HEAP_BYTES.get() + layout.size() as isize);
        // SAFETY: `layout` has a non-zero size, as `GlobalAlloc::alloc` requires.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.set(HEAP_BYTES.get() - layout.size() as isize);
        // SAFETY: `pointer` came from `System.alloc` with this `layout`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

#[test]
fn repeated_sizes_make_no_heap_allocation() {
    let arena = create_arena(16 * MIB);
    let run_iteration = || drop([64, 5000, 5000, MIB].map(|len| arena.sub_buffer(len).unwrap()));
    run_iteration();
    let initial_count = ALLOCATION_COUNT.get();
    (0..100).for_each(|_| run_iteration());
    assert_eq!(ALLOCATION_COUNT.get(), initial_count);
}

#[test]
fn bounds_bookkeeping_bytes_per_live_buffer() {
    const BUFFER_COUNT: usize = 6000;
    for len in [64, 500, 4096] {
        let arena = create_arena(BUFFER_COUNT * get_page_size());
        let mut live_buffers = Vec::with_capacity(BUFFER_COUNT);
        let initial_bytes = HEAP_BYTES.get();
        live_buffers.resize_with(BUFFER_COUNT, || arena.sub_buffer(len).unwrap());
        let bytes_per_buffer = (HEAP_BYTES.get() - initial_bytes) as usize / BUFFER_COUNT;
        println!("{bytes_per_buffer} bytes for each buffer of {len} bytes");
        // On a device that copies, each buffer also has a dedicated segment.
        let max_bytes = if arena.is_zero_copy() { 256 } else { 512 };
        // Wine has no destructor callbacks, so each sub-buffer has an entry in a table.
        let max_bytes = max_bytes + if cfg!(windows) { 160 } else { 0 };
        assert!(
            bytes_per_buffer < max_bytes,
            "{bytes_per_buffer} bytes for each buffer of {len} bytes"
        );
    }
}
