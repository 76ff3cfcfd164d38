//! A process that locks its memory with `mlockall`.
// These tests cover the system calls of the reserved backing on Linux.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod common;

use clarena::Arena;
use common::*;

const CAPACITY: usize = 16 * MIB;

fn lock_all_memory(flags: libc::c_int) {
    // SAFETY: `mlockall` modifies no memory.
    let status = unsafe { libc::mlockall(flags) };
    assert_eq!(status, 0, "this test needs root, or `ulimit -l unlimited`");
}

/// Returns the resident bytes of the arena's whole reservation, which begins at `start`.
fn measure_resident_bytes(start: usize) -> usize {
    measure_mappings_and_resident_bytes(start, start + 30 * CAPACITY).1
}

/// Makes `arena` decommit and remap pages. Calls `on_fragmented` while it has decommitted ranges
/// between live buffers.
fn fragment_and_trim(arena: &Arena, on_fragmented: impl FnOnce()) {
    let mut live_buffers = fragment_arena(arena, 64 * KIB);
    let start = live_buffers[0].1.address();
    let mut large = create_filled_buffer(arena, arena.available() / 4, 1);
    assert_eq!(large.len() * 4, CAPACITY / 2);
    on_fragmented();
    assert_eq!(arena.trim().unwrap(), 0);
    assert_eq!(measure_resident_bytes(start), CAPACITY);
    assert_all_equal(&mut large, 1);

    drop(large);
    assert_eq!(arena.trim().unwrap(), CAPACITY / 2);
    assert_eq!(measure_resident_bytes(start), CAPACITY / 2);
    let (mut vector, mut adjacent_buffers) = (arena.vec::<u8>(), Vec::new());
    for len in [3 * MIB, 7 * MIB] {
        vector.resize(len, 1).unwrap();
        adjacent_buffers.push(arena.sub_buffer(128 * KIB).unwrap());
    }
    assert!(measure_resident_bytes(start) <= CAPACITY);
    live_buffers
        .iter_mut()
        .for_each(|(value, buffer)| assert_all_equal(buffer, *value));

    // Resident pages must still be locked. `MS_INVALIDATE` fails on locked pages.
    let vector_address = vector.read().unwrap().as_ptr() as usize;
    for address in [start, vector_address, adjacent_buffers[1].address()] {
        // SAFETY: `msync` has no effect on anonymous memory.
        let status = unsafe { libc::msync(address as _, 1, libc::MS_INVALIDATE) };
        assert_eq!(
            status,
            -1,
            "the page at offset {:#x} is not locked",
            address - start
        );
    }
}

#[test]
#[ignore = "needs permission to lock memory: scripts/drivers runs it"]
fn arena_created_after_mlockall_stays_within_capacity() {
    run_in_subprocess(&[], || {
        let context = create_arena(1).context().clone();
        lock_all_memory(libc::MCL_FUTURE);
        let arena = create_reserved_builder(CAPACITY)
            .context(context)
            .build()
            .unwrap();
        fragment_and_trim(&arena, || {});
    });
}

#[test]
#[ignore = "needs permission to lock memory: scripts/drivers runs it"]
fn arena_created_before_mlockall_stays_within_capacity() {
    run_in_subprocess(&[], || {
        let arena = create_reserved_builder(CAPACITY).build().unwrap();
        let start = arena.sub_buffer(CAPACITY).unwrap().address();
        fragment_and_trim(&arena, || {
            lock_all_memory(libc::MCL_CURRENT | libc::MCL_FUTURE);
            // Before Linux 6.13, `mlockall` populates the decommitted ranges. They stay resident until
            // the arena next checks the lock state.
            assert!(measure_resident_bytes(start) <= CAPACITY + CAPACITY / 2);
        });
    });
}
