//! Memory that cannot be freed at its drop is freed later, with no further request.

mod common;

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use clarena::{Arena, Buffer, Error};
use common::history::{History, retain_handle};
use common::*;
use memmap2::MmapMut;
use opencl3::error_codes::CL_OUT_OF_RESOURCES;

const LEN: usize = MIB / 4;
const TIMEOUT: Duration = Duration::from_secs(20);
/// Large enough that the C library unmaps a heap backing when it is freed.
const LARGE_CAPACITY: usize = 64 * MIB;

/// An import's owner that sends its first word when it is dropped.
struct ReportingOwner(MmapMut, Sender<u32>);

impl AsMut<[u8]> for ReportingOwner {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for ReportingOwner {
    fn drop(&mut self) {
        _ = self
            .1
            .send(u32::from_ne_bytes(*self.0.first_chunk().unwrap()));
    }
}

fn import_page(arena: &Arena) -> (Buffer<u32>, Receiver<u32>) {
    let (sender, receiver) = mpsc::channel();
    let owner = ReportingOwner(MmapMut::map_anon(get_page_size()).unwrap(), sender);
    (arena.import_range(owner, ..).unwrap(), receiver)
}

/// Another OS's heap may keep freed memory mapped, so only Linux waits.
fn wait_until_unmapped(address: usize) {
    if cfg!(target_os = "linux") {
        wait_until(|| region::query(address as *const u8).is_err());
    }
}

#[test]
fn counts_only_buffers_on_other_queues_as_pending() {
    for history in History::ALL {
        let arena = history.create_arena(create_builder(8 * MIB));
        let (second_queue, set) = (create_queue(&arena, 0), build_kernel(&arena, "set"));
        let [mut on_arena_queue, mut on_second_queue] =
            [LEN, 2 * LEN].map(|len| arena.alloc(len).unwrap());
        let _arena_queue_event = BlockingEvent::block_queue(&arena, arena.queue());
        let second_queue_event = BlockingEvent::new(&arena);
        launch_kernel(&arena, &set, &mut on_arena_queue, 1);
        lend_and_enqueue_kernel(
            &second_queue,
            &set,
            &mut on_second_queue,
            1,
            &[&second_queue_event],
        );
        drop((on_arena_queue, on_second_queue));
        wait_until(|| arena.stats().pending == 2 * MIB);
        drop(second_queue_event);
        wait_until(|| arena.stats().pending == 0);
        assert_eq!(arena.available(), 8 * MIB);
    }
}

#[test]
fn reuses_the_memory_of_a_failed_command() {
    for history in [History::Fresh, History::Trim] {
        let arena = history.create_arena(create_builder(2 * MIB));
        let (second_queue, set) = (create_queue(&arena, 0), build_kernel(&arena, "set"));
        let (mut failed_buffer, blocking_event) =
            (arena.alloc::<u32>(LEN).unwrap(), BlockingEvent::new(&arena));
        let launch = arena
            .launch(&set)
            .on(&second_queue)
            .after(blocking_event.as_event());
        // SAFETY: there is one work-item for each element.
        unsafe { launch.arg(&mut failed_buffer).arg(1u32).global([LEN]).run() }.unwrap();
        blocking_event.fail(CL_OUT_OF_RESOURCES);
        let result = failed_buffer.read().map(drop);
        assert!(matches!(result, Err(Error::DeviceFailed(_))), "{result:?}");
        drop(failed_buffer);

        wait_until(|| arena.stats().withheld == 0 && arena.available() == 2 * MIB);
        let mut full_buffer = arena.alloc(2 * LEN).unwrap();
        launch_kernel(&arena, &set, &mut full_buffer, 8);
        assert_all_equal(&mut full_buffer, 8);
    }
}

#[test]
fn frees_the_arena_when_the_device_finishes_after_the_last_drop_timed_out() {
    // Runs in a subprocess, because another test could map the same address.
    run_in_subprocess(&[], || {
        let builder = create_heap_builder(LARGE_CAPACITY).wait_limit(Duration::from_millis(200));
        let arena = builder.build().unwrap();
        let (second_queue, set) = (create_queue(&arena, 0), build_kernel(&arena, "set"));
        let (mut buffer, (mut import, dropped_owner)) =
            (create_filled_buffer(&arena, LEN, 0), import_page(&arena));
        let (address, blocking_event) = (
            buffer.address(),
            BlockingEvent::block_queue(&arena, &second_queue),
        );
        launch_kernel_on(&arena, &second_queue, &set, &mut buffer, 7);
        launch_kernel_on(&arena, &second_queue, &set, &mut import, 7);
        assert_completes_while_blocked((), || drop((buffer, import, arena)));
        assert!(
            dropped_owner.try_recv().is_err(),
            "the import's owner was dropped while in use"
        );
        assert!(region::query(address as *const u8).unwrap().is_writable());

        drop(blocking_event);
        assert_eq!(dropped_owner.recv_timeout(TIMEOUT), Ok(7));
        wait_until_unmapped(address);
    });
}

#[test]
fn shut_down_reports_a_retained_handle() {
    let arena = create_heap_builder(MIB).build().unwrap();
    if !arena.is_zero_copy() {
        return report_skip("on a device that copies, a lent handle may be a staging buffer");
    }
    let handle = retain_handle(&arena, &mut create_filled_buffer(&arena, LEN, 0));
    let result = arena.shut_down();
    drop(handle);
    assert!(matches!(result, Err(clarena::Error::StillInUse { .. })));
}

#[test]
fn frees_the_arena_when_a_handle_is_released_after_the_last_drop() {
    // Runs in a subprocess, because another test could map the same address.
    run_in_subprocess(&[], || {
        // Longer than the timeout of `assert_completes_while_blocked`.
        let builder = create_heap_builder(LARGE_CAPACITY).wait_limit(Duration::from_secs(15));
        let arena = builder.build().unwrap();
        let (mut buffer, (mut import, dropped_owner)) =
            (create_filled_buffer(&arena, LEN, 0), import_page(&arena));
        let (address, is_zero_copy) = (buffer.address(), arena.is_zero_copy());
        import.write().unwrap().fill(7);
        let handles = [&mut buffer, &mut import].map(|buffer| retain_handle(&arena, buffer));
        assert_completes_while_blocked((), || drop((buffer, import, arena)));
        // On a device that copies, a lent handle may be a staging buffer.
        if is_zero_copy {
            assert!(
                dropped_owner.try_recv().is_err(),
                "the import's owner was dropped while in use"
            );
            assert!(region::query(address as *const u8).unwrap().is_writable());
        }

        drop(handles);
        assert_eq!(dropped_owner.recv_timeout(TIMEOUT), Ok(7));
        wait_until_unmapped(address);
    });
}

/// On Intel's CPU runtime, the event of the unmap keeps the buffer alive.
#[test]
fn frees_a_buffer_whose_unmap_completed_as_a_dependency() {
    let arena_builder = create_builder(MIB)
        .strict_capacity(true)
        .wait_limit(TIMEOUT);
    let arena = arena_builder.build().unwrap();
    let copy_kernel = build_kernel(&arena, "copy");
    let source = create_filled_buffer(&arena, LEN / 2, 1);
    let mut target = arena.alloc::<u32>(LEN / 2).unwrap();
    let launch = arena.launch(&copy_kernel).arg(&source).arg(&mut target);
    // SAFETY: there is one work-item for each element.
    let completion = unsafe { launch.global([LEN / 2]).submit() };
    completion.unwrap().wait().unwrap();
    drop((source, target));
    assert_all_equal(&mut create_filled_buffer(&arena, LEN, 2), 2);
}
