//! The arena's last drop leaves nothing running, and is safe on any thread.

mod common;

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use clarena::{Arena, Buffer};
use common::*;

const TIMEOUT: Duration = Duration::from_secs(20);

type SaveFunction = Box<dyn Fn(&[u8]) + Send>;

/// An import's owner whose `Drop` sleeps and then saves its bytes.
struct SavingOwner {
    bytes: memmap2::MmapMut,
    save: SaveFunction,
    _arena: Option<Arena>,
}

impl AsMut<[u8]> for SavingOwner {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl Drop for SavingOwner {
    fn drop(&mut self) {
        std::thread::sleep(Duration::from_millis(50));
        (self.save)(&self.bytes);
    }
}

fn create_filled_import(
    arena: &Arena,
    holds_arena: bool,
    save: impl Fn(&[u8]) + Send + 'static,
) -> Buffer {
    let owner = SavingOwner {
        bytes: memmap2::MmapMut::map_anon(get_page_size()).unwrap(),
        save: Box::new(save),
        _arena: holds_arena.then(|| arena.clone()),
    };
    let mut import = arena.import_range(owner, ..).unwrap();
    import.fill(7).unwrap();
    import
}

fn create_first_byte_sender(sender: &Sender<u8>) -> impl Fn(&[u8]) + use<> {
    let sender = sender.clone();
    move |bytes| sender.send(bytes[0]).unwrap()
}

#[cfg(target_os = "linux")]
fn list_library_threads() -> Vec<String> {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    let names = tasks.flat_map(|task| std::fs::read_to_string(task?.path().join("comm")));
    names.filter(|name| name.starts_with("clarena")).collect()
}

#[test]
fn last_drop_waits_for_owners_and_threads() {
    run_in_subprocess(&[], || {
        let (arena, (sender, receiver)) = (create_arena(MIB), mpsc::channel());
        let import = |_| create_filled_import(&arena, false, create_first_byte_sender(&sender));
        let imports: Vec<_> = (0..200).map(import).collect();
        drop(imports);
        drop(arena);
        assert_eq!(receiver.try_iter().collect::<Vec<_>>(), [7; 200]);
        // The kernel lists a joined thread briefly after the join.
        #[cfg(target_os = "linux")]
        wait_until(|| list_library_threads().is_empty());
    });
}

#[test]
fn panicking_or_blocked_owner_delays_no_other_owner() {
    let (arena, (sender, receiver)) = (create_arena(MIB), mpsc::channel());
    let (unblock_sender, unblock_receiver): (Sender<()>, Receiver<()>) = mpsc::channel();
    drop(create_filled_import(&arena, false, move |_| {
        _ = unblock_receiver.recv()
    }));
    drop(create_filled_import(&arena, false, |_| {
        panic!("in an owner's drop")
    }));
    drop(create_filled_import(
        &arena,
        false,
        create_first_byte_sender(&sender),
    ));
    assert_eq!(receiver.recv_timeout(TIMEOUT), Ok(7));
    drop(unblock_sender);
}

#[test]
#[cfg(unix)]
fn exit_waits_for_an_owner_that_holds_the_arena() {
    require_host_pointers(&clarena::default_device().unwrap());
    let output = get_subprocess_output(&[], || {
        let arena = create_arena(MIB);
        let import = create_filled_import(&arena, true, |bytes| println!("saved {}", bytes[0]));
        drop((import, arena));
        std::process::exit(0);
    });
    let output = output.unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && stdout.contains("saved 7"),
        "{output:?}"
    );
}

#[test]
#[cfg(unix)]
fn owner_exits_process_while_another_import_is_blocked() {
    require_queue_threads(&clarena::default_device().unwrap());
    let output = get_subprocess_output(&[], || {
        let arena = create_arena(MIB);
        let (blocked_queue, blocking_event) = (create_queue(&arena, 0), BlockingEvent::new(&arena));
        let add_kernel = build_kernel(&arena, "add");
        lend_and_enqueue_kernel(
            &blocked_queue,
            &add_kernel,
            &mut import_filled_buffer(&arena, 1024, 0),
            1,
            &[&blocking_event],
        );
        // SAFETY: the call takes no pointer. The alarm kills the process if its exit blocks.
        unsafe { libc::alarm(TIMEOUT.as_secs() as u32) };
        drop(create_filled_import(&arena, false, |_| {
            std::process::exit(0)
        }));
        std::thread::sleep(TIMEOUT);
        unreachable!("the owner's drop did not exit the process");
    });
    assert!(output.unwrap().status.success());
}

/// Wine has no callbacks.
#[cfg(target_os = "linux")]
mod callbacks {
    use std::ffi::c_void;

    use opencl_sys::{CL_COMPLETE, cl_event, cl_int};

    use super::*;

    type Job = Box<dyn FnOnce() + Send>;

    extern "C" fn run_job(_: cl_event, _: cl_int, job: *mut c_void) {
        // SAFETY: `job` is the box from `run_in_callback`, and the driver calls back once.
        let job = unsafe { Box::from_raw(job.cast::<Job>()) };
        job();
    }

    fn run_in_callback(event: &opencl3::event::Event, job: impl FnOnce() + Send + 'static) {
        let job: *mut Job = Box::into_raw(Box::new(Box::new(job)));
        event
            .set_callback(CL_COMPLETE, run_job, job.cast())
            .unwrap();
    }

    #[test]
    fn last_drop_in_a_callback_returns_and_frees_the_arena() {
        run_in_subprocess(&[], || {
            // The user event's callback runs on the thread that completes it.
            for is_on_user_event in [false, true] {
                let arena = create_heap_builder(64 * MIB).build().unwrap();
                let (add_kernel, blocking_event) =
                    (build_kernel(&arena, "add"), BlockingEvent::new(&arena));
                let mut buffer = create_filled_buffer(&arena, 1024, 0);
                let address = buffer.address() as *const u8;
                let launch = arena
                    .launch(&add_kernel)
                    .arg(&mut buffer)
                    .arg(1u32)
                    .global([1024]);
                // SAFETY: one work-item for each element.
                let completion =
                    unsafe { launch.after(blocking_event.as_event()).submit() }.unwrap();
                // A later launch, which cannot start while the callback blocks.
                launch_kernel(&arena, &add_kernel, &mut buffer, 1);
                arena.queue().flush().unwrap();

                let (sender, receiver) = mpsc::channel();
                let event = if is_on_user_event {
                    blocking_event.as_event()
                } else {
                    &completion
                };
                run_in_callback(event, move || {
                    drop(buffer);
                    sender.send(()).unwrap();
                });
                drop((completion, arena));
                assert_completes_while_blocked((), || blocking_event.complete());
                receiver.recv_timeout(TIMEOUT).unwrap();
                wait_until(|| region::query(address).is_err());
                wait_until(|| list_library_threads().is_empty());
            }
        });
    }
}

#[test]
fn shut_down_confirms_that_the_arena_is_free() {
    use clarena::Error::StillInUse;
    let arena = create_arena(MIB);
    let mut buffer = create_filled_buffer(&arena, KIB, 1);
    launch_kernel(&arena, &build_kernel(&arena, "add"), &mut buffer, 1);
    assert!(matches!(
        arena.clone().shut_down(),
        Err(StillInUse { owner_count: 2 })
    ));
    drop((buffer, import_filled_buffer(&arena, KIB, 1)));
    arena.shut_down().unwrap();

    let arena = create_builder(MIB)
        .wait_limit(std::time::Duration::ZERO)
        .build()
        .unwrap();
    let (add_kernel, mut buffer) = (
        build_kernel(&arena, "add"),
        create_filled_buffer(&arena, KIB, 1),
    );
    let (queue, blocking_event) = (
        arena.queue().clone(),
        BlockingEvent::block_queue(&arena, arena.queue()),
    );
    launch_kernel(&arena, &add_kernel, &mut buffer, 1);
    drop(buffer);
    assert!(matches!(
        arena.shut_down(),
        Err(StillInUse { owner_count: 0 })
    ));
    drop(blocking_event);
    queue.finish().unwrap();
}
