//! Launches that wait for events and return a `Completion`.

mod common;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use clarena::{Arena, Buffer, Completion, Error, Kernel, Launch, LaunchFault};
use common::*;
use opencl3::command_queue::CL_QUEUE_PROFILING_ENABLE;

const LEN: usize = 1024;

fn create_launch<'a>(
    arena: &'a Arena,
    kernel: &'a Kernel,
    buffer: &'a mut Buffer<u32>,
    value: u32,
) -> Launch<'a> {
    let launch = arena.launch(kernel).global([buffer.len()]);
    launch.arg(buffer).arg(value)
}

fn submit_launch(launch: Launch) -> clarena::Result<Completion> {
    // SAFETY: every launch here has no more work-items than elements.
    unsafe { launch.submit() }
}

#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn launch_waits_for_event_or_completion() {
    let arena = create_arena(MIB);
    let (add, second_queue) = (build_kernel(&arena, "add"), create_queue(&arena, 0));
    let [mut first_buffer, mut second_buffer] =
        [0, 0].map(|value| create_filled_buffer(&arena, LEN, value));
    let blocking_event = BlockingEvent::new(&arena);
    let first_completion = submit_launch(
        create_launch(&arena, &add, &mut first_buffer, 1).after(blocking_event.as_event()),
    )
    .unwrap();
    let second_completion = submit_launch(
        create_launch(&arena, &add, &mut second_buffer, 2)
            .on(&second_queue)
            .after(&first_completion),
    )
    .unwrap();
    arena.queue().flush().unwrap();
    second_queue.flush().unwrap();
    wait_for_unrelated_launches(&arena, &add, LEN);
    assert!(
        !first_completion.is_done().unwrap()
            && !second_completion.is_done().unwrap()
            && !second_buffer.is_ready().unwrap()
    );
    drop(blocking_event);
    second_completion.wait().unwrap();
    assert!(first_completion.is_done().unwrap() && first_buffer.is_ready().unwrap());
    assert_eq!(second_completion.command_execution_status().unwrap().0, 0);
    assert_all_equal(&mut second_buffer, 2);
}

#[test]
fn completion_is_a_send_future() {
    let arena = create_arena(MIB);
    let (add, mut buffer) = (
        build_kernel(&arena, "add"),
        create_filled_buffer(&arena, LEN, 0),
    );
    for len in [LEN, 0] {
        let blocking_event = BlockingEvent::new(&arena);
        let launch = create_launch(&arena, &add, &mut buffer, 1).global([len]);
        let mut completion = submit_launch(launch.after(blocking_event.as_event())).unwrap();
        let wake_flag = Arc::new(WakeFlag::default());
        let waker = Waker::from(Arc::clone(&wake_flag));
        let mut poll = || Pin::new(&mut completion).poll(&mut Context::from_waker(&waker));
        assert!(poll().is_pending());
        wait_for_unrelated_launches(&arena, &add, LEN);
        assert!(poll().is_pending() && !wake_flag.0.load(Relaxed));
        drop(blocking_event);
        wait_until(|| wake_flag.0.load(Relaxed));

        // Another thread's waker replaces the one from the first poll.
        let blocking_event = BlockingEvent::new(&arena);
        let launch = create_launch(&arena, &add, &mut buffer, 1).global([len]);
        let mut completion = submit_launch(launch.after(blocking_event.as_event())).unwrap();
        let mut context = Context::from_waker(Waker::noop());
        assert!(Pin::new(&mut completion).poll(&mut context).is_pending());
        // The thread is not scoped, because a lost wake-up would block the scope's join forever.
        let awaiting_thread = std::thread::spawn(|| {
            let mut blocking_event = Some(blocking_event);
            pollster::block_on(std::future::poll_fn(move |context| {
                let status = Pin::new(&mut completion).poll(context);
                assert!(blocking_event.take().is_none() || status.is_pending());
                status
            }))
        });
        wait_until(|| awaiting_thread.is_finished());
        awaiting_thread.join().unwrap().unwrap();
    }
    assert_all_equal(&mut buffer, 2);
}

#[test]
fn timed_launch_keeps_queue_order_and_reports_duration() {
    let arena = create_arena(MIB);
    let (add, mut buffer) = (
        build_kernel(&arena, "add"),
        create_filled_buffer(&arena, LEN, 0),
    );
    let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
    let timed = submit_launch(create_launch(&arena, &add, &mut buffer, 1).timed()).unwrap();
    assert!(!timed.is_done().unwrap());
    wait_for_unrelated_launches(&arena, &add, LEN);
    assert!(!timed.is_done().unwrap());
    drop(blocking_event);
    arena.queue().finish().unwrap();
    assert!(timed.is_done().unwrap());
    let start = timed.profiling_command_start().unwrap();
    let end = timed.profiling_command_end().unwrap();
    assert!(start < end);
    assert_eq!(timed.duration().unwrap(), Duration::from_nanos(end - start));

    let untimed = submit_launch(create_launch(&arena, &add, &mut buffer, 1)).unwrap();
    assert!(matches!(untimed.duration(), Err(Error::NotTimed)));
    let [plain_queue, profiling_queue] =
        [0, CL_QUEUE_PROFILING_ENABLE].map(|properties| create_queue(&arena, properties));
    let result = submit_launch(
        create_launch(&arena, &add, &mut buffer, 1)
            .timed()
            .on(&plain_queue),
    );
    assert!(matches!(result, Err(Error::NotTimed)));
    let launch = create_launch(&arena, &add, &mut buffer, 1)
        .timed()
        .on(&profiling_queue);
    let time_sliced = submit_launch(launch.time_sliced(Duration::from_millis(1))).unwrap();
    assert!(time_sliced.duration().unwrap() > Duration::ZERO);
    assert_all_equal(&mut buffer, 3);
}

#[test]
fn applies_global_offset_with_and_without_time_slicing() {
    let arena = create_arena(MIB);
    let source = "kernel void write_ids(global uint *words, uint base) {
        words[get_global_id(0)] = base + get_global_offset(0) + get_group_id(0);
    }";
    let write_ids = arena.kernel(source, "write_ids").unwrap();
    for is_sliced in [false, true] {
        let mut buffer = create_filled_buffer(&arena, LEN, 0);
        let mut launch = create_launch(&arena, &write_ids, &mut buffer, 5).offset([1000]);
        if is_sliced {
            launch = launch.time_sliced(Duration::from_nanos(1));
        }
        submit_launch(launch.global([8]).local([4])).unwrap();
        let expected = [0, 1005, 1005, 1005, 1005, 1006, 1006, 1006, 1006, 0];
        assert_eq!(buffer.read().unwrap()[999..1009], expected);
    }
}

#[test]
fn rejects_invalid_offset_and_foreign_event() {
    let (arena, other_arena) = (create_arena(MIB), create_arena(MIB));
    let (add, mut buffer) = (
        build_kernel(&arena, "add"),
        create_filled_buffer(&arena, LEN, 0),
    );
    let is_offset_error = |result| {
        matches!(
            result,
            Err(Error::Launch {
                fault: LaunchFault::Offset { .. },
                ..
            })
        )
    };
    assert!(is_offset_error(submit_launch(
        create_launch(&arena, &add, &mut buffer, 1).offset([0, 0])
    )));
    assert!(is_offset_error(submit_launch(
        create_launch(&arena, &add, &mut buffer, 1).offset([usize::MAX])
    )));
    let foreign_event = BlockingEvent::new(&other_arena);
    let result =
        submit_launch(create_launch(&arena, &add, &mut buffer, 1).after(foreign_event.as_event()));
    assert!(matches!(
        result,
        Err(Error::ForeignContext { object: "event" })
    ));
    assert_all_equal(&mut buffer, 0);
}
