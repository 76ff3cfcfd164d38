//! A command that fails or is cancelled is an error wherever its result is needed.

mod common;

use std::assert_matches;
use std::pin::pin;
use std::task::{Context, Waker};

use clarena::{Arena, Buffer, Completion, Error, Kernel, Result};
use common::*;
use opencl3::event::Event;

const LEN: usize = 1024;

fn submit_after(
    arena: &Arena,
    add: &Kernel,
    buffer: &mut Buffer<u32>,
    event: &Event,
) -> Result<Completion> {
    let launch = arena.launch(add).arg(buffer).arg(1u32).after(event);
    // SAFETY: there is one work-item for each element.
    unsafe { launch.global([LEN]).submit() }
}

fn submit_blocked_launch(arena: &Arena) -> (BlockingEvent, Buffer<u32>, Completion) {
    let (add, blocking_event) = (build_kernel(arena, "add"), BlockingEvent::new(arena));
    let mut buffer = create_filled_buffer(arena, LEN, 0);
    let completion = submit_after(arena, &add, &mut buffer, blocking_event.as_event()).unwrap();
    (blocking_event, buffer, completion)
}

#[test]
fn reports_a_cancelled_launch() {
    let arena = create_arena(MIB);
    let (blocking_event, buffer, completion) = submit_blocked_launch(&arena);
    blocking_event.fail(-1);
    wait_until(|| !matches!(completion.is_done(), Ok(false)));
    assert_matches!(completion.is_done(), Err(Error::DeviceFailed(_)));
    assert_matches!(completion.wait(), Err(Error::DeviceFailed(_)));
    assert_matches!(buffer.read(), Err(Error::DeviceFailed(_)));
    assert_matches!(buffer.is_ready(), Err(Error::DeviceFailed(_)));
}

#[test]
fn wakes_the_task_that_awaits_a_cancelled_launch() {
    let arena = create_arena(MIB);
    let (blocking_event, _buffer, completion) = submit_blocked_launch(&arena);
    let (sender, receiver) = std::sync::mpsc::channel();
    let task = std::thread::spawn(move || {
        let mut completion = pin!(completion);
        pollster::block_on(std::future::poll_fn(|context| {
            let poll = completion.as_mut().poll(context);
            let _ = sender.send(());
            poll
        }))
    });
    receiver.recv().unwrap();
    blocking_event.fail(-1);
    wait_until(|| task.is_finished());
    assert_matches!(task.join().unwrap(), Err(Error::DeviceFailed(_)));
}

#[test]
fn dropped_completion_releases_waker() {
    struct Task;
    #[expect(clippy::manual_noop_waker, reason = "its references are counted")]
    impl std::task::Wake for Task {
        fn wake(self: std::sync::Arc<Self>) {}
    }
    let (arena, task) = (create_arena(MIB), std::sync::Arc::new(Task));
    let (blocking_event, _buffer, completion) = submit_blocked_launch(&arena);
    {
        let waker = Waker::from(task.clone());
        assert!(
            pin!(completion)
                .poll(&mut Context::from_waker(&waker))
                .is_pending()
        );
    }
    assert_eq!(std::sync::Arc::strong_count(&task), 1);
    drop(blocking_event);
}

#[test]
fn later_commands_do_not_hide_a_cancelled_launch() {
    for later_count in [1, 300] {
        let arena = create_arena(MIB);
        let (add, copy_kernel) = (build_kernel(&arena, "add"), build_kernel(&arena, "copy"));
        let [mut cancelled, mut derived] =
            [0, 0].map(|value| create_filled_buffer(&arena, LEN, value));
        let blocking_event = BlockingEvent::new(&arena);
        let _completion =
            submit_after(&arena, &add, &mut cancelled, blocking_event.as_event()).unwrap();
        (0..later_count).for_each(|_| launch_kernel(&arena, &add, &mut cancelled, 1));
        launch_copy(&arena, &copy_kernel, &cancelled, &mut derived);
        launch_kernel(&arena, &add, &mut cancelled, 1);
        blocking_event.fail(-1);
        assert_matches!(derived.read().map(drop), Err(Error::DeviceFailed(_)));
        assert_matches!(cancelled.read().map(drop), Err(Error::DeviceFailed(_)));
    }
}

#[test]
fn rejects_launch_after_failed_event() {
    let arena = create_arena(MIB);
    let (add, blocking_event) = (build_kernel(&arena, "add"), BlockingEvent::new(&arena));
    let mut buffer = create_filled_buffer(&arena, LEN, 5);
    blocking_event.fail(-1);
    let error = submit_after(&arena, &add, &mut buffer, blocking_event.as_event()).unwrap_err();
    assert_matches!(&error, Error::DeviceFailed(failure) if failure.code == -1);
    assert!(error.to_string().contains("`after`"), "{error}");
    launch_kernel(&arena, &add, &mut buffer, 1);
    assert_all_equal(&mut buffer, 6);
}

#[test]
fn reports_a_recorded_command_that_fails_during_a_loan() {
    let arena = create_arena(MIB);
    let (external_queue, blocking_event) = (create_queue(&arena, 0), BlockingEvent::new(&arena));
    let mut buffer = create_filled_buffer(&arena, LEN, 0);
    let mut lent = buffer.lend(&external_queue).unwrap();
    let wait_list = [blocking_event.as_event().get()];
    // SAFETY: the loan is active, and the fill stays within the buffer.
    let fill =
        unsafe { external_queue.enqueue_fill_buffer(lent.as_mut(), &[1], 0, 4 * LEN, &wait_list) };
    let fill = fill.unwrap();
    lent.record_event(&fill).unwrap();
    blocking_event.fail(-1);
    fill.wait().unwrap_err();
    drop(lent);
    assert_matches!(buffer.read().map(drop), Err(Error::DeviceFailed(_)));
}

#[test]
fn resolves_a_long_chain_of_launches_on_a_small_stack() {
    let arena = create_arena(MIB);
    let (add, mut buffer) = (
        build_kernel(&arena, "add"),
        create_filled_buffer(&arena, 1, 0),
    );
    let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
    (0..5000).for_each(|_| launch_kernel(&arena, &add, &mut buffer, 1));
    drop(blocking_event);
    let reader = std::thread::Builder::new().stack_size(256 * KIB);
    reader
        .spawn(move || assert_all_equal(&mut buffer, 5000))
        .unwrap()
        .join()
        .unwrap();
}

#[test]
fn propagates_cancellation_to_loans_and_timed_launches() {
    let arena = create_arena(MIB);
    let (add, external_queue) = (build_kernel(&arena, "add"), create_queue(&arena, 0));
    let (blocking_event, mut buffer) = (
        BlockingEvent::new(&arena),
        create_filled_buffer(&arena, LEN, 0),
    );
    drop(submit_after(
        &arena,
        &add,
        &mut buffer,
        blocking_event.as_event(),
    ));
    let launch = arena.launch(&add).arg(&mut buffer).arg(1u32).timed();
    // SAFETY: there is one work-item for each element.
    let timed_completion = unsafe { launch.global([LEN]).submit() }.unwrap();
    drop(buffer.lend(&external_queue).unwrap());
    blocking_event.fail(-1);
    assert_matches!(timed_completion.duration(), Err(Error::DeviceFailed(_)));
    assert_matches!(buffer.read().map(drop), Err(Error::DeviceFailed(_)));
}
