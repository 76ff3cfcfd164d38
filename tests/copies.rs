//! Tracked copies between buffers, and loans through a shared reference.

mod common;

use std::io::Write;

use clarena::{Arena, Error, Lent};
use common::*;
use opencl3::command_queue::CommandQueue;
use opencl3::types::CL_TRUE;

fn read_first_element(queue: &CommandQueue, lent: &Lent<u32>) -> u32 {
    let mut value = [0];
    // SAFETY: the read blocks, and the loan is to `queue`.
    unsafe { queue.enqueue_read_buffer(lent, CL_TRUE, 0, &mut value, &[]) }.unwrap();
    value[0]
}

fn load_ones(arena: &Arena) -> clarena::ReadOnly<u32> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytemuck::cast_slice(&[1u32; KIB])).unwrap();
    // SAFETY: no other code can modify this temporary file.
    unsafe { arena.load_file(&file, ..) }.unwrap()
}

#[test]
fn copy_is_ordered_with_other_queues() {
    let arena = create_arena(4 * MIB);
    let (second_queue, set) = (create_queue(&arena, 0), build_kernel(&arena, "set"));
    let (mut source, mut target) = (
        create_filled_buffer(&arena, 1001, 0),
        create_filled_buffer(&arena, 1001, 0),
    );
    assert_completes_while_blocked(BlockingEvent::block_queue(&arena, &second_queue), || {
        let set = build_kernel(&arena, "set");
        launch_kernel_on(&arena, &second_queue, &set, &mut source, 1);
        target.copy_from(&source).unwrap();
    });
    launch_kernel_on(&arena, &second_queue, &set, &mut source, 2);
    assert_all_equal(&mut target, 1);
    assert_all_equal(&mut source, 2);
}

#[test]
fn copies_between_slices_and_from_files() {
    let arena = create_arena(4 * MIB);
    let mut values = create_filled_buffer(&arena, 3 * KIB, 0);
    let (mut front, mut back) = values.split_at_mut(KIB).unwrap();
    front.copy_from(&load_ones(&arena)).unwrap();
    let source = front.slice(..).unwrap();
    back.slice_mut(KIB..).unwrap().copy_from(source).unwrap();
    assert_eq!(
        values.read().unwrap(),
        [[1; KIB], [0; KIB], [1; KIB]].concat()
    );
}

#[test]
fn copy_checks_lengths_and_context() {
    let [arena, foreign_arena] = [create_arena(MIB), create_arena(MIB)];
    let mut target = create_filled_buffer(&arena, 8, 1);
    let error = target
        .copy_from(&create_filled_buffer(&arena, 9, 0))
        .unwrap_err();
    assert!(matches!(
        error,
        Error::CopyLength {
            source_len: 9,
            target_len: 8
        }
    ));
    let error = target
        .copy_from(&create_filled_buffer(&foreign_arena, 8, 0))
        .unwrap_err();
    assert!(matches!(error, Error::ForeignContext { .. }));
    assert_all_equal(&mut target, 1);
    create_filled_buffer(&arena, 0, 0)
        .copy_from(&create_filled_buffer(&arena, 0, 0))
        .unwrap();
}

#[test]
fn threads_lend_same_buffer_for_reading() {
    require_queue_threads(&clarena::default_device().unwrap());
    let arena = create_arena(4 * MIB);
    let (mut weights, loaded) = (create_filled_buffer(&arena, 1001, 0), load_ones(&arena));
    let set = build_kernel(&arena, "set");
    for expected in 1..4 {
        launch_kernel(&arena, &set, &mut weights, expected);
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    let queue = create_queue(&arena, 0);
                    for _ in 0..20 {
                        let lent = weights.lend_read_only(&queue).unwrap();
                        assert_eq!(read_first_element(&queue, &lent), expected);
                        assert_eq!(weights.read().unwrap()[1000], expected);
                        assert_eq!(
                            read_first_element(&queue, &loaded.lend_read_only(&queue).unwrap()),
                            1
                        );
                    }
                });
            }
        });
    }
}

#[test]
fn write_waits_for_overlapping_read_only_loans() {
    let arena = create_arena(4 * MIB);
    let (first_queue, second_queue) = (create_queue(&arena, 0), create_queue(&arena, 0));
    let (mut weights, mut output) = (
        create_filled_buffer(&arena, KIB, 1),
        create_filled_buffer(&arena, KIB, 0),
    );
    let outer = weights.lend_read_only(&first_queue).unwrap();
    let blocking_event = BlockingEvent::block_queue(&arena, &second_queue);
    let mut target = output.lend(&second_queue).unwrap();
    for _ in 0..3 {
        let inner = weights.lend_read_only(&second_queue).unwrap();
        // SAFETY: both buffers are lent to `second_queue`, and the copy stays within them.
        unsafe { second_queue.enqueue_copy_buffer(&inner, target.as_mut(), 0, 0, 4 * KIB, &[]) }
            .unwrap();
    }
    drop((outer, target));
    std::thread::scope(|scope| {
        spawn_blocked(scope, || weights.write().unwrap().fill(2));
        drop(blocking_event);
    });
    assert_all_equal(&mut output, 1);
}
