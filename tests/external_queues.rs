//! Interoperation with external contexts, queues, kernels and commands.

mod common;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use clarena::{Buffer, Error, Kernel};
use common::*;
use opencl3::command_queue::{
    CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE as OUT_OF_ORDER, CommandQueue,
};
use opencl3::context::Context;
use opencl3::memory::ClMem;
use opencl3::program::Program;
use opencl3::types::CL_BLOCKING;

fn create_external_context() -> Arc<Context> {
    let device = clarena::default_device().unwrap().device;
    Arc::new(Context::from_device(&device).unwrap())
}

#[test]
fn uses_external_context_and_kernel() {
    let context = create_external_context();
    let arena = create_builder(MIB)
        .context(Arc::clone(&context))
        .build()
        .unwrap();
    assert_eq!(arena.context().get(), context.get());
    let source = "kernel void add(global uint *words, uint value) {
        words[get_global_id(0)] += value;
    }";
    let program = Program::create_and_build_from_source(&context, source, "").unwrap();
    let add = Kernel::from(opencl3::kernel::Kernel::create(&program, "add").unwrap());
    let mut buffer = create_filled_buffer(&arena, 3000, 1);
    launch_kernel(&arena, &add, &mut buffer, 4);
    assert_all_equal(&mut buffer, 5);
}

#[test]
fn orders_launches_on_external_out_of_order_queue() {
    require_queue_properties(&clarena::default_device().unwrap(), OUT_OF_ORDER);
    let context = create_external_context();
    let queue = Arc::new(CommandQueue::create_default(&context, OUT_OF_ORDER).unwrap());
    let arena = create_builder(MIB)
        .queue(Arc::clone(&queue))
        .build()
        .unwrap();
    assert_eq!(arena.queue().get(), queue.get());
    let (set, add) = (build_kernel(&arena, "set"), build_kernel(&arena, "add"));
    let mut buffer = create_filled_buffer(&arena, 3000, 0);
    for iteration in 0..10 {
        launch_kernel(&arena, &set, &mut buffer, iteration);
        lend_and_enqueue_kernel(&queue, &add, &mut buffer, 10, &[]);
        launch_kernel(&arena, &add, &mut buffer, 100);
    }
    assert_all_equal(&mut buffer, 119);
    queue.finish().unwrap();
}

#[test]
fn orders_buffer_accesses_across_queues() {
    let arena = create_arena(MIB);
    let (first_queue, second_queue) = (create_queue(&arena, 0), create_queue(&arena, OUT_OF_ORDER));
    let (set, add) = (build_kernel(&arena, "set"), build_kernel(&arena, "add"));
    let mut buffer = create_filled_buffer(&arena, 3000, 0);
    lend_and_enqueue_kernel(&first_queue, &set, &mut buffer, 1, &[]);
    lend_and_enqueue_kernel(&second_queue, &add, &mut buffer, 10, &[]);
    launch_kernel(&arena, &add, &mut buffer, 100);
    launch_kernel_on(&arena, &first_queue, &add, &mut buffer, 1000);
    // Intel's CPU runtime can deadlock when an unfinished out-of-order queue is released.
    second_queue.finish().unwrap();
    drop((first_queue, second_queue));
    assert_all_equal(&mut buffer, 1111);
}

#[test]
fn loan_supports_opencl3_transfers() {
    let arena = create_arena(MIB);
    let mut buffer = create_filled_buffer(&arena, 4, 9);
    let (queue, mut output) = (arena.queue(), [0; 4]);
    let mut lent = buffer.lend(queue).unwrap();
    // SAFETY: the transfers block, and fit the buffer.
    unsafe {
        queue
            .enqueue_read_buffer(&lent, CL_BLOCKING, 0, &mut output, &[])
            .unwrap();
        queue
            .enqueue_write_buffer(lent.as_mut(), CL_BLOCKING, 0, &[1, 2], &[])
            .unwrap();
    }
    drop(lent);
    assert_eq!(output, [9; 4]);
    assert_eq!(buffer.read().unwrap(), [1, 2, 9, 9]);
}

#[test]
fn forgotten_loan_preserves_contents_and_capacity() {
    let arena = create_arena(MIB);
    let mut buffer = create_filled_buffer(&arena, 3000, 2);
    std::mem::forget(buffer.lend(&create_queue(&arena, 0)).unwrap());
    assert_all_equal(&mut buffer, 2);
    drop(buffer);
    assert_eq!(arena.sub_buffer(MIB).unwrap().len(), MIB);
}

#[test]
fn rejects_objects_of_another_context() {
    let (arena, other_arena) = (create_arena(MIB), create_arena(MIB));
    let mut buffer = create_filled_buffer(&arena, 100, 1);
    let is_foreign_context_error = |error, expected_object| matches!(error, Error::ForeignContext { object } if object == expected_object);
    assert!(is_foreign_context_error(
        buffer.lend(other_arena.queue()).unwrap_err(),
        "queue"
    ));

    let mixed_builder = create_builder(MIB).context(Arc::clone(arena.context()));
    assert!(is_foreign_context_error(
        mixed_builder
            .queue(Arc::clone(other_arena.queue()))
            .build()
            .unwrap_err(),
        "queue"
    ));

    let add = build_kernel(&other_arena, "add");
    let launch = other_arena
        .launch(&add)
        .arg(&mut buffer)
        .arg(1u32)
        .global([100]);
    // SAFETY: there is one work-item for each element.
    let error = unsafe { launch.run() }.unwrap_err();
    assert!(is_foreign_context_error(error, "buffer"));
    assert_all_equal(&mut buffer, 1);
}

#[test]
fn orders_a_loan_among_other_barriers_on_an_out_of_order_queue() {
    let arena = create_arena(MIB);
    let external_queue = create_queue(&arena, OUT_OF_ORDER);
    let (add, set) = (build_kernel(&arena, "add"), build_kernel(&arena, "set"));
    let [mut blocked_buffer, mut other_buffer] =
        [0, 0].map(|value| create_filled_buffer(&arena, 1000, value));
    drop(other_buffer.lend(&create_queue(&arena, 0)).unwrap());
    // This launch makes the driver compile the kernel in advance.
    launch_kernel(&arena, &add, &mut blocked_buffer, 0);
    let (completed_event, probe_kernel) = (BlockingEvent::new(&arena), build_kernel(&arena, "add"));
    completed_event.complete();
    std::thread::scope(|scope| {
        let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
        launch_kernel(&arena, &set, &mut blocked_buffer, 5);
        // On PoCL the loan waits on the host, so it needs a thread of its own.
        spawn_until_blocked(scope, || {
            let add = add;
            let first_loan = blocked_buffer.lend(&external_queue).unwrap();
            let _second_loan = other_buffer.lend(&external_queue).unwrap();
            // SAFETY: the event is live.
            unsafe {
                external_queue.enqueue_barrier_with_wait_list(&[completed_event.as_event().get()])
            }
            .unwrap();
            enqueue_kernel_on_loan(&external_queue, &add, &first_loan, 1000, 1, &[]);
            external_queue.flush().unwrap();
        });
        wait_for_unrelated_launches(&arena, &probe_kernel, 1000);
        drop(blocking_event);
    });
    external_queue.finish().unwrap();
    assert_all_equal(&mut blocked_buffer, 6);
}

#[test]
fn ends_loans_while_other_threads_use_the_out_of_order_queue() {
    let arena = create_arena(MIB);
    let (external_queue, is_done) = (create_queue(&arena, OUT_OF_ORDER), AtomicBool::new(false));
    // A round can take many milliseconds on a GPU, and on zink.
    let is_fast = arena.device().is_cpu && !is_zink(arena.device());
    let round_count = if is_fast { 1000 } else { 50 };
    std::thread::scope(|scope| {
        let _stop_on_exit = set_on_drop(&is_done);
        for _ in 0..2 {
            scope.spawn(|| {
                let mut buffer = create_filled_buffer(&arena, 16, 0);
                let mut lent = buffer.lend(&external_queue).unwrap();
                while !is_done.load(Relaxed) {
                    let fills = [(); 8].map(|()| {
                        // SAFETY: the loan is active, and the fill stays within the buffer.
                        unsafe {
                            external_queue.enqueue_fill_buffer(lent.as_mut(), &[1], 0, 64, &[])
                        }
                    });
                    // Not in the loop: see reproductions/nvidia_flush_backlog.c.
                    external_queue.flush().unwrap();
                    for fill in fills.map(Result::unwrap) {
                        while fill.command_execution_status().unwrap().0 > 0
                            && !is_done.load(Relaxed)
                        {
                            std::thread::yield_now();
                        }
                    }
                }
            });
        }
        let mut buffer = create_filled_buffer(&arena, 16, 7);
        let mut other_buffers: Vec<_> = (0..8)
            .map(|_| create_filled_buffer(&arena, 16, 7))
            .collect();
        for round in 0..round_count {
            let deadline = Instant::now() + Duration::from_secs(25);
            other_buffers
                .iter_mut()
                .for_each(|other_buffer| drop(other_buffer.lend(&external_queue).unwrap()));
            while !other_buffers
                .iter()
                .all(|other_buffer| other_buffer.is_ready().unwrap())
            {
                assert!(
                    Instant::now() < deadline,
                    "the loans of round {round} never ended"
                );
                std::thread::yield_now();
            }
        }
        drop(buffer.lend(&external_queue).unwrap());
        assert_all_equal(&mut buffer, 7);
    });
    external_queue.finish().unwrap();
}

#[test]
fn orders_transfers_after_kernels() {
    const LEN: usize = 4096;
    let arena = create_arena(4 * MIB);
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop_on_exit = set_on_drop(&is_done);
        for _ in 0..2 {
            scope.spawn(|| {
                let (queue, add) = (create_queue(&arena, 0), build_kernel(&arena, "add"));
                let mut unrelated_buffer = create_filled_buffer(&arena, LEN, 0);
                while !is_done.load(Relaxed) {
                    launch_kernel_on(&arena, &queue, &add, &mut unrelated_buffer, 1);
                    queue.finish().unwrap();
                }
            });
        }
        let (queue, add) = (arena.queue(), build_kernel(&arena, "add"));
        let mut source = create_filled_buffer(&arena, LEN, 7);
        let mut targets: Vec<_> = (0..16)
            .map(|_| create_filled_buffer(&arena, LEN, 0))
            .collect();
        for iteration in 0..90 {
            let source = source.lend(queue).unwrap();
            for target in &mut targets {
                launch_kernel(&arena, &add, target, 1);
                if iteration % 3 == 0 {
                    target.fill(6).unwrap();
                    launch_kernel(&arena, &add, target, 1);
                    continue;
                }
                let mut lent = target.lend(queue).unwrap();
                if iteration % 3 == 1 {
                    enqueue_kernel_on_loan(queue, &add, &lent, LEN, 1, &[]);
                }
                // SAFETY: both loans are active, and the copy stays within both buffers.
                unsafe { queue.enqueue_copy_buffer(&source, lent.as_mut(), 0, 0, 4 * LEN, &[]) }
                    .unwrap();
            }
            targets
                .iter_mut()
                .for_each(|target| assert_all_equal(target, 7));
        }
    });
}

/// Reads all of `buffer` with `clEnqueueReadBuffer` on `queue`.
fn read_through_loan(queue: &CommandQueue, buffer: &Buffer<u32>) -> Vec<u32> {
    let (lent, mut elements) = (buffer.lend_read_only(queue).unwrap(), vec![0; buffer.len()]);
    // SAFETY: the loan is active, and the blocking read has the size of the buffer.
    unsafe { queue.enqueue_read_buffer(&lent, CL_BLOCKING, 0, &mut elements, &[]) }.unwrap();
    elements
}

/// A loan can have a different handle from a launch, and a driver may order commands only by handle.
#[test]
fn orders_a_loan_with_launches_on_its_queue() {
    const LEN: usize = 256 * KIB;
    let arena = create_arena(4 * MIB);
    let (queue, add) = (arena.queue(), build_kernel(&arena, "add"));
    let [mut buffer, mut copy] = [(); 2].map(|()| create_filled_buffer(&arena, LEN, 0));
    for iteration in 0..10 {
        launch_kernel(&arena, &add, &mut buffer, 1);
        assert!(read_through_loan(queue, &buffer) == vec![2 * iteration + 1; LEN]);
        lend_and_enqueue_kernel(queue, &add, &mut buffer, 1, &[]);
        copy.copy_from(&buffer).unwrap();
        assert_all_equal(&mut copy, 2 * iteration + 2);
    }
}

/// zink tracks only a segment's last use, by any queue. See reproductions/zink_concurrent_transfers.c.
#[test]
fn reads_loans_while_other_threads_launch() {
    let arena = create_arena(4 * MIB);
    require_queue_threads(arena.device());
    let iteration_count = if is_zink(arena.device()) { 300 } else { 20 };
    let shared_buffers = [16, 1024].map(|len| create_filled_buffer(&arena, len, 7));
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let (queue, set) = (create_queue(&arena, 0), build_kernel(&arena, "set"));
                let mut buffer = arena.alloc(1024).unwrap();
                for value in 0..iteration_count {
                    launch_kernel_on(&arena, &queue, &set, &mut buffer, value);
                    assert!(read_through_loan(&queue, &buffer) == [value; 1024]);
                    for shared in &shared_buffers {
                        assert!(read_through_loan(&queue, shared) == vec![7; shared.len()]);
                    }
                }
            });
        }
    });
}

/// zink can crash in a read of a handle that another queue uses.
#[test]
fn lends_one_read_only_handle_for_each_queue_on_zink() {
    let arena = create_arena(MIB);
    let queues = [(); 2].map(|()| create_queue(&arena, 0));
    for len in [16, 1024] {
        let buffer = create_filled_buffer(&arena, len, 7);
        let loans = (queues.each_ref()).map(|queue| buffer.lend_read_only(queue).unwrap());
        assert_eq!(loans[0].get() != loans[1].get(), is_zink(arena.device()));
    }
}

#[test]
fn reads_lent_slices_while_other_threads_launch() {
    // With guards, a segment has only one buffer.
    let arena = create_builder(4 * MIB).guards(true).build().unwrap();
    require_queue_threads(arena.device());
    let iteration_count = if is_zink(arena.device()) { 300 } else { 20 };
    let mut buffer = create_filled_buffer(&arena, 2048, 0);
    let slices: [_; 2] = buffer.split_at_mut(1024).unwrap().into();
    std::thread::scope(|scope| {
        for mut slice in slices {
            let arena = &arena;
            scope.spawn(move || {
                let (queue, set) = (create_queue(arena, 0), build_kernel(arena, "set"));
                let mut elements = [0; 1024];
                for value in 0..iteration_count {
                    let lent = slice.lend(&queue).unwrap();
                    enqueue_kernel_on_loan(&queue, &set, &lent, 1024, value, &[]);
                    // SAFETY: the loan is active, and the blocking read has the size of the slice.
                    unsafe { queue.enqueue_read_buffer(&lent, CL_BLOCKING, 0, &mut elements, &[]) }
                        .unwrap();
                    assert!(elements == [value; 1024]);
                }
            });
        }
    });
}

#[test]
fn kernel_argument_stays_valid_across_loans() {
    let arena = create_arena(MIB);
    let (add, queue, null) = (build_kernel(&arena, "add"), arena.queue(), std::ptr::null());
    let mut buffers = [100, 100, 5000].map(|len| create_filled_buffer(&arena, len, 0));
    for buffer in &mut buffers {
        let len = buffer.len();
        lend_and_enqueue_kernel(queue, &add, buffer, 1, &[]);
        for _ in 0..4 {
            let _loan = buffer.lend(queue).unwrap();
            // SAFETY: the argument is set to this buffer, which is lent again.
            unsafe { queue.enqueue_nd_range_kernel(add.get(), 1, null, &len, null, &[]) }.unwrap();
        }
        assert_all_equal(buffer, 5);
    }
}
