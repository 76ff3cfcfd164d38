//! Zero-copy diagnostics of Intel's GPU driver, which loads without a GPU but executes no command.

mod common;

use std::ffi::{CStr, c_char, c_void};
use std::sync::{Arc, Mutex};

use clarena::Sharing;
use common::*;
use opencl3::context::Context;
use opencl3::memory::{Buffer, CL_MEM_USE_HOST_PTR};

static HINTS: Mutex<Vec<String>> = Mutex::new(Vec::new());

extern "C" fn record_hint(text: *const c_char, _: *const c_void, _: usize, _: *mut c_void) {
    // SAFETY: the driver passes a C string.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    HINTS.lock().unwrap().push(text.into_owned());
}

fn count_hints(substring: &str) -> usize {
    HINTS
        .lock()
        .unwrap()
        .iter()
        .filter(|hint| hint.contains(substring))
        .count()
}

#[test]
#[ignore = "needs Intel's GPU driver: scripts/drivers runs it"]
fn odd_sizes_are_zero_copy() {
    let device = clarena::default_device().unwrap();
    assert!(device.is_gpu, "{}", device.name);
    assert_eq!(device.sharing().unwrap(), Sharing::ReportedShared);

    let (device_ids, diagnostic_properties) = ([device.device.id()], [0x4106, 7, 0]);
    let context = Context::from_devices(
        &device_ids,
        &diagnostic_properties,
        Some(record_hint),
        std::ptr::null_mut(),
    );
    let context = Arc::new(context.unwrap());
    let builder = create_builder(4 * MIB).context(Arc::clone(&context));
    let arena = builder.require_zero_copy(true).build().unwrap();

    let sizes = [
        1,
        3,
        63,
        65,
        100,
        127,
        1000,
        2047,
        2049,
        4095,
        4097,
        333 * 217,
        1_000_003,
    ];
    for len in sizes {
        let mut bytes = arena.sub_buffer(len).unwrap();
        bytes.write().unwrap().fill(1);
        drop(bytes.lend(arena.queue()).unwrap());
        assert_eq!(bytes.read().unwrap(), vec![1; len]);
    }
    assert!(count_hints("will share the same physical memory") > 0);
    assert_eq!(
        count_hints("shares the same memory with buffer"),
        sizes.len()
    );
    assert_eq!(
        count_hints("will not require any data copy as buffer"),
        2 * sizes.len()
    );
    assert_eq!(
        count_hints("not sharing") + count_hints("will require driver"),
        0
    );

    // As a control, the driver does report a copy for a misaligned pointer, such as one from `malloc`.
    let mut heap_bytes = vec![0u8; 8192];
    let misaligned_address = (heap_bytes.as_mut_ptr() as usize | 63) + 17;
    // SAFETY: the range is inside `heap_bytes`, which outlives the buffer.
    drop(unsafe {
        Buffer::<u8>::create(&context, CL_MEM_USE_HOST_PTR, 4096, misaligned_address as _)
    });
    assert_eq!(count_hints("not sharing"), 1);
}

#[test]
#[ignore = "needs Intel's GPU driver: scripts/drivers runs it"]
fn bounds_cache_of_mapped_sub_buffers() {
    let count_steady_state_misses = |size_count: u64| {
        // Every buffer gets the same address, and so each size has one sub-buffer.
        let arena = create_arena(8 * KIB);
        let count_misses = |()| {
            let miss_count = arena.stats().misses;
            for len in 5000..5000 + size_count as usize {
                arena.sub_buffer(len).unwrap().write().unwrap()[0] = 1;
            }
            arena.stats().misses - miss_count
        };
        [(); 5].map(count_misses)[4]
    };
    assert_eq!(count_steady_state_misses(400), 0);
    assert!(count_steady_state_misses(1500) >= 1500 - 512);
}
