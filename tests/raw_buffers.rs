//! Buffers whose `cl_mem` stays valid, and whose release is stream-ordered.

mod common;

use std::ptr;
use std::time::Duration;

use clarena::ReleasePolicy::*;
use clarena::{Arena, Error, RawBuffer};
use common::*;
use opencl3::command_queue::{self, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, CommandQueue};
use opencl3::event::Event;
use opencl3::memory::{self, CL_BUFFER_CREATE_TYPE_REGION, ClMem};
use opencl3::types::CL_TRUE;

fn fill_buffer(queue: &CommandQueue, buffer: &impl ClMem, value: u32) -> Event {
    let (pattern, bytes) = ((&raw const value).cast(), buffer.size().unwrap());
    // SAFETY: the pattern has 4 bytes, and the range is the buffer's.
    let event = unsafe {
        command_queue::enqueue_fill_buffer(
            queue.get(),
            buffer.get(),
            pattern,
            4,
            0,
            bytes,
            0,
            ptr::null(),
        )
    };
    Event::new(event.unwrap())
}

fn read_deduplicated_values(queue: &CommandQueue, buffer: &impl ClMem) -> Vec<u32> {
    let mut values = vec![0u32; buffer.size().unwrap() / 4];
    let (bytes, target) = (4 * values.len(), values.as_mut_ptr().cast());
    // SAFETY: the read blocks, and `values` has as many bytes as the buffer.
    let event = unsafe {
        command_queue::enqueue_read_buffer(
            queue.get(),
            buffer.get(),
            CL_TRUE,
            0,
            bytes,
            target,
            0,
            ptr::null(),
        )
    };
    drop(Event::new(event.unwrap()));
    values.dedup();
    values
}

fn allocate_filled_raw(arena: &Arena, bytes: usize, value: u32) -> RawBuffer {
    let buffer = arena.alloc_raw(bytes, AfterQueues).unwrap();
    fill_buffer(arena.queue(), &buffer, value);
    buffer
}

fn retain_buffer(buffer: &RawBuffer) -> memory::Buffer<u32> {
    // SAFETY: the handle is live, and the result owns the new reference.
    unsafe { memory::retain_mem_object(buffer.get()) }.unwrap();
    memory::Buffer::new(buffer.get())
}

#[test]
#[cfg(target_pointer_width = "64")] // for the reserved backing
fn handle_survives_fragmentation_and_trim() {
    let arena = create_reserved_builder(16 * MIB).build().unwrap();
    let raw = allocate_filled_raw(&arena, MIB, 7);
    let handle = raw.get();
    let buffers: Vec<_> = (0..15)
        .map(|value| create_filled_buffer(&arena, MIB / 4, value))
        .collect();
    let _live_buffers: Vec<_> = buffers.into_iter().step_by(2).collect();
    assert_eq!(arena.available(), 7 * MIB);
    drop(create_filled_buffer(&arena, 7 * MIB / 4, 0));
    arena.trim().unwrap();
    assert_eq!(
        (raw.get(), read_deduplicated_values(arena.queue(), &raw)),
        (handle, vec![7])
    );
}

#[test]
fn supports_sub_buffers() {
    let arena = create_arena(4 * MIB);
    let (_first, raw) = (
        create_filled_buffer(&arena, KIB, 0),
        allocate_filled_raw(&arena, MIB, 1),
    );
    let region = [64 * KIB, 4 * KIB];
    // SAFETY: `region` is an origin and a size within the buffer.
    let sub_buffer = unsafe {
        memory::create_sub_buffer(
            raw.get(),
            0,
            CL_BUFFER_CREATE_TYPE_REGION,
            region.as_ptr().cast(),
        )
    };
    let sub_buffer = memory::Buffer::<u32>::new(sub_buffer.unwrap());
    fill_buffer(arena.queue(), &sub_buffer, 2);
    assert_eq!(read_deduplicated_values(arena.queue(), &raw), [1, 2, 1]);
    assert_eq!(raw.is_zero_copy(), arena.is_zero_copy());
}

#[test]
fn rejects_empty_and_oversized_requests() {
    let arena = create_arena(MIB);
    assert!(matches!(
        arena.alloc_raw(0, AfterQueues),
        Err(Error::EmptyBuffer)
    ));
    assert!(matches!(
        arena.alloc_raw(2 * MIB, AfterQueues),
        Err(Error::OutOfMemory { .. })
    ));
    assert!(matches!(
        arena.alloc_raw(usize::MAX, AfterQueues),
        Err(Error::ExceedsMaxAllocation { .. })
    ));
}

#[test]
fn reuses_busy_handle_on_same_queue() {
    let arena = create_arena(MIB);
    let address = allocate_filled_raw(&arena, MIB, 0).get().addr();
    assert_completes_while_blocked(BlockingEvent::block_queue(&arena, arena.queue()), || {
        for value in 0..50 {
            assert_eq!(
                allocate_filled_raw(&arena, MIB, value).get().addr(),
                address
            );
        }
    });
    assert_eq!((arena.stats().misses, arena.stats().hits), (1, 50));
}

#[test]
fn other_buffers_wait_for_released_commands() {
    for bytes in [4 * KIB, MIB] {
        let arena = create_builder(bytes).strict_capacity(true).build().unwrap();
        let raw = arena.alloc_raw(bytes, AfterQueues).unwrap();
        let mut typed = std::thread::scope(|scope| {
            let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
            fill_buffer(arena.queue(), &raw, 1);
            drop(raw);
            let request = spawn_blocked(scope, || create_filled_buffer(&arena, bytes / 4, 2));
            drop(blocking_event);
            request.join().unwrap()
        });
        arena.queue().finish().unwrap();
        assert_all_equal(&mut typed, 2);
    }
}

#[test]
fn release_does_not_wait_for_later_commands() {
    let arena = create_builder(MIB).strict_capacity(true).build().unwrap();
    drop(allocate_filled_raw(&arena, MIB, 1));
    arena.queue().finish().unwrap();
    assert_completes_while_blocked(BlockingEvent::block_queue(&arena, arena.queue()), || {
        arena.alloc_raw(MIB / 2, AfterQueues).unwrap()
    });
}

#[test]
fn recorded_queue_delays_reuse() {
    let arena = create_arena(4 * MIB);
    let (other_queue, first) = (
        create_queue(&arena, 0),
        arena.alloc_raw(MIB, AfterQueues).unwrap(),
    );
    first.record_queue(&other_queue).unwrap();
    let blocking_event = BlockingEvent::block_queue(&arena, &other_queue);
    fill_buffer(&other_queue, &first, 1);
    let handle = first.get();
    drop(first);
    let second = arena.alloc_raw(MIB, AfterQueues).unwrap();
    assert_ne!(second.get(), handle);
    drop(blocking_event);
    other_queue.finish().unwrap();
    wait_until(|| arena.stats().pending == 0);
    assert_eq!(arena.alloc_raw(MIB, AfterQueues).unwrap().get(), handle);
}

#[test]
fn orders_recorded_queue_after_previous_owner() {
    let arena = create_arena(4 * MIB);
    let (other_queue, first) = (
        create_queue(&arena, 0),
        arena.alloc_raw(4 * KIB, AfterQueues).unwrap(),
    );
    let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
    fill_buffer(arena.queue(), &first, 1);
    drop(first);
    let second = arena.alloc_raw(4 * KIB, AfterQueues).unwrap();
    second.record_queue(&other_queue).unwrap();
    fill_buffer(&other_queue, &second, 2);
    other_queue.flush().unwrap();
    std::thread::sleep(Duration::from_millis(20));
    drop(blocking_event);
    arena.queue().finish().unwrap();
    assert_eq!(read_deduplicated_values(&other_queue, &second), [2]);
}

#[test]
fn out_of_order_queue_delays_reuse() {
    let base_arena = create_arena(MIB);
    let properties = CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE;
    if base_arena
        .device()
        .device
        .queue_on_host_properties()
        .unwrap()
        & properties
        == 0
    {
        return report_skip("the device has no out-of-order queues");
    }
    let arena = create_builder(4 * MIB)
        .queue(create_queue(&base_arena, properties).into())
        .build()
        .unwrap();
    let first = arena.alloc_raw(MIB, AfterQueues).unwrap();
    let (blocking_event, handle) = (
        BlockingEvent::block_queue(&arena, arena.queue()),
        first.get(),
    );
    fill_buffer(arena.queue(), &first, 1);
    drop(first);
    let second = arena.alloc_raw(MIB, AfterQueues).unwrap();
    assert_ne!(second.get(), handle);
    drop(blocking_event);
}

#[test]
fn quarantines_retained_handle() {
    let arena = create_builder(MIB).strict_capacity(true).build().unwrap();
    let raw = arena.alloc_raw(MIB, AfterReferences).unwrap();
    fill_buffer(arena.queue(), &raw, 1);
    let retained = retain_buffer(&raw);
    drop(raw);
    let error = arena.alloc_raw(MIB, AfterQueues).unwrap_err();
    assert!(
        matches!(error, Error::OutOfMemory { withheld: MIB, .. }),
        "{error}"
    );
    assert_eq!(
        (
            arena.available(),
            read_deduplicated_values(arena.queue(), &retained)
        ),
        (0, vec![1])
    );
    drop(retained);
    assert_eq!(
        read_deduplicated_values(arena.queue(), &allocate_filled_raw(&arena, MIB, 2)),
        [2]
    );
}

#[test]
fn reuse_waits_for_commands_after_release() {
    let arena = create_arena(4 * MIB);
    let (other_queue, first) = (
        create_queue(&arena, 0),
        arena.alloc_raw(MIB, AfterReferences).unwrap(),
    );
    first.record_queue(&other_queue).unwrap();
    let retained = retain_buffer(&first);
    drop(first);
    other_queue.finish().unwrap();
    let blocking_event = BlockingEvent::block_queue(&arena, &other_queue);
    fill_buffer(&other_queue, &retained, 1);
    drop(retained);
    arena.trim().unwrap();
    let second = allocate_filled_raw(&arena, MIB, 2);
    arena.queue().finish().unwrap();
    drop(blocking_event);
    other_queue.finish().unwrap();
    assert_eq!(read_deduplicated_values(arena.queue(), &second), [2]);
}

#[test]
fn destruction_policy_covers_unknown_queues() {
    let arena = create_arena(4 * MIB);
    let other_queue = create_queue(&arena, 0);
    drop(allocate_filled_raw(&arena, MIB, 0));
    let first = match arena.alloc_raw(MIB, AfterDestruction) {
        Err(Error::DriverBug { .. }) => {
            return assert!(arena.device().driver.starts_with("rusticl"));
        }
        result => result.unwrap(),
    };
    assert_eq!(arena.stats().hits, 0);
    let blocking_event = BlockingEvent::block_queue(&arena, &other_queue);
    fill_buffer(&other_queue, &first, 1);
    drop(first);
    let second = allocate_filled_raw(&arena, MIB, 2);
    drop(blocking_event);
    other_queue.finish().unwrap();
    assert_eq!(read_deduplicated_values(arena.queue(), &second), [2]);
    wait_until(|| arena.stats().pending == 0);
}

#[test]
fn blocked_queue_stalls_growth_only_once() {
    let arena = Arena::growing().unwrap();
    assert_completes_while_blocked(BlockingEvent::block_queue(&arena, arena.queue()), || {
        for index in 0..24 {
            allocate_filled_raw(&arena, 4 * MIB + index * 64 * KIB, 0);
        }
    });
}

#[test]
fn random_sizes_keep_contents_in_tight_arena() {
    for is_strict in [false, true] {
        let arena = create_builder(2 * MIB)
            .strict_capacity(is_strict)
            .build()
            .unwrap();
        let (mut random, mut live_buffers) =
            (fastrand::Rng::with_seed(1), Vec::<(RawBuffer, u32)>::new());
        for value in 0..300 {
            let bytes = random.usize(1..=12) * 16 * KIB;
            while arena.available() < bytes {
                let (buffer, expected) =
                    live_buffers.swap_remove(random.usize(..live_buffers.len()));
                if random.bool() {
                    assert_eq!(read_deduplicated_values(arena.queue(), &buffer), [expected]);
                }
            }
            if random.u8(..4) == 0 {
                assert_all_equal(&mut create_filled_buffer(&arena, bytes / 4, value), value);
            } else {
                live_buffers.push((allocate_filled_raw(&arena, bytes, value), value));
            }
        }
    }
}
