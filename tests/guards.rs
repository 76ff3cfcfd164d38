//! Red zones, fill patterns and guard pages.

mod common;

use clarena::{Arena, Backing, Buffer, Error, Kernel, Overrun};
use common::*;

const SOURCE: &str =
    "kernel void clear_byte(global uchar *bytes, long offset) { bytes[offset] = 0; }";

fn create_guarded_arena(capacity_bytes: usize) -> (Arena, Kernel) {
    let arena = create_builder(capacity_bytes).guards(true).build().unwrap();
    let clear_byte = arena.kernel(SOURCE, "clear_byte").unwrap();
    (arena, clear_byte)
}

fn clear_byte_at(
    arena: &Arena,
    clear_byte: &Kernel,
    bytes: &mut Buffer,
    offset: isize,
) -> Option<Overrun> {
    // SAFETY: `offset` is within the buffer or its red zones, which the arena has allocated.
    match unsafe {
        arena
            .launch(clear_byte)
            .arg(bytes)
            .arg(offset as i64)
            .global([1])
            .run()
    } {
        Ok(()) => None,
        Err(Error::Overrun(overrun)) => Some(*overrun),
        Err(error) => panic!("{error}"),
    }
}

#[test]
fn overrun_of_either_end_fails_only_that_launch() {
    let (arena, clear_byte) = create_guarded_arena(MIB);
    for len in [1, 100, 512, 3072, 4096, 333 * 217] {
        let mut previous_buffer = create_filled_buffer(&arena, 100, 7);
        let (bytes, line) = (arena.sub_buffer(len), line!());
        let (mut bytes, mut next_buffer) = (
            bytes.unwrap().label("image"),
            create_filled_buffer(&arena, 100, 7),
        );
        bytes.write().unwrap().fill(1);
        let len = len as isize;
        for offset in [-1, len, -512, len + 511] {
            let overrun = clear_byte_at(&arena, &clear_byte, &mut bytes, offset)
                .expect("the overrun was not detected");
            assert_eq!((overrun.offset, overrun.bytes), (offset, len as usize));
            assert_eq!(
                (overrun.kernel.as_deref(), overrun.label.as_deref()),
                (Some("clear_byte"), Some("image"))
            );
            assert!(overrun.site.starts_with(&format!("{}:{line}:", file!())));
            assert_eq!(
                clear_byte_at(&arena, &clear_byte, &mut bytes, len - 1),
                None
            );
        }
        let (last, rest) = bytes.read().unwrap().split_last().unwrap();
        assert!(*last == 0 && rest.iter().all(|&byte| byte == 1));
        assert_all_equal(&mut previous_buffer, 7);
        assert_all_equal(&mut next_buffer, 7);
    }
}

#[test]
fn vector_red_zone_follows_last_element() {
    let (arena, clear_byte) = create_guarded_arena(MIB);
    let mut bytes = arena.vec::<u8>();
    (0..100).for_each(|value| bytes.push(value).unwrap());
    let launch = arena.launch(&clear_byte).arg(bytes.slice_mut(..).unwrap());
    // SAFETY: the write is within the red zone.
    let result = unsafe { launch.arg(100i64).global([1]).run() };
    assert!(matches!(result, Err(Error::Overrun(overrun)) if overrun.offset == 100));
}

#[test]
fn reports_overrun_during_loan_at_next_access() {
    let (arena, _) = create_guarded_arena(MIB);
    if arena.backing() == Backing::Driver && arena.device().driver.starts_with("Portable") {
        return report_skip(
            "PoCL gets a copy of a lent buffer on the driver backing, with no red zone",
        );
    }
    let source = "kernel void set_next(global uint *words, uint value) {
        words[get_global_id(0) + 1] = value;
    }";
    let mut buffer = create_filled_buffer(&arena, 100, 0);
    lend_and_enqueue_kernel(
        &create_queue(&arena, 0),
        &arena.kernel(source, "set_next").unwrap(),
        &mut buffer,
        5,
        &[],
    );
    let error = buffer.read().unwrap_err();
    assert!(
        matches!(&error, Error::Overrun(overrun) if overrun.kernel.is_none() && overrun.offset == 400),
        "{error}"
    );
    assert_eq!(buffer.read().unwrap()[99], 5);
}

#[test]
fn environment_variable_enables_guards_and_fill_patterns() {
    require_queue_threads(&clarena::default_device().unwrap());
    run_in_subprocess(&[("CLARENA_GUARDS", "1")], || {
        let arena = create_arena(MIB);
        drop(create_filled_buffer(&arena, 1000, 1));
        let mut buffer = arena.alloc::<u32>(1000).unwrap();
        assert_all_equal(&mut buffer, 0xCDCD_CDCD);
        let address = buffer.address() as *const u32;
        drop(buffer);
        wait_until(|| arena.stats().pending == 0);
        // SAFETY: the arena keeps freed pages mapped, and nothing writes them now.
        assert_eq!(unsafe { address.read_volatile() }, 0xDDDD_DDDD);
    });
}

#[test]
fn supports_full_capacity_vectors_and_alignment_with_guards() {
    for builder in [
        create_builder(MIB),
        create_builder(MIB).backing(Backing::Driver),
        create_builder(MIB).backing(Backing::Heap),
    ] {
        let arena = builder.guards(true).build().unwrap();
        let available_bytes = arena.available();
        assert!(arena.sub_buffer(available_bytes + 1).is_err());
        let mut full_buffer = create_filled_buffer(&arena, available_bytes / 4, 1);
        launch_kernel(&arena, &build_kernel(&arena, "add"), &mut full_buffer, 1);
        assert_all_equal(&mut full_buffer, 2);
        drop(full_buffer);

        let mut vector = arena.vec::<u32>();
        (0..50_000).for_each(|value| vector.push(value).unwrap());
        assert!(vector.read().unwrap().iter().copied().eq(0..50_000));
        let alignment = get_max_alignment(&arena).min(64 * KIB);
        let mut aligned = arena.alloc_aligned::<u32>(100, alignment).unwrap();
        launch_kernel(&arena, &build_kernel(&arena, "set"), &mut aligned, 3);
        assert!(aligned.address().is_multiple_of(alignment));
        drop((vector, aligned));
        assert_eq!(arena.available(), available_bytes);
    }
}

/// Only a CPU device's accesses go through the process's page tables.
#[test]
#[cfg(target_os = "linux")]
fn out_of_bounds_read_faults_on_guard_page_on_cpu_device() {
    use std::os::unix::process::ExitStatusExt;
    let output = get_subprocess_output(&[], || {
        let (arena, _) = create_guarded_arena(MIB);
        // Where loans need a top-level handle, red zones are a whole page.
        let has_page_sized_red_zones = clarena::internals::get_workarounds(arena.device())
            .contains(clarena::internals::DriverWorkarounds::DOUBLES_SUB_BUFFER_OFFSET);
        let guard_page_offset = (1 + usize::from(has_page_sized_red_zones)) * get_page_size();
        let source = &format!(
            "kernel void load(global const uint *words, global uint *out) {{ *out = words[{}]; }}",
            (guard_page_offset + get_page_size() / 2) / 4
        );
        let (buffer, mut target) = (
            create_filled_buffer(&arena, 100, 1),
            create_filled_buffer(&arena, 1, 0),
        );
        let is_inaccessible = |address| !region::query(address as *const u8).unwrap().is_readable();
        assert_eq!(
            is_inaccessible(buffer.address() + guard_page_offset),
            arena.device().is_cpu
        );
        if arena.device().is_cpu {
            assert!(is_inaccessible(buffer.address() - guard_page_offset));
            // SAFETY: the call takes no pointer. It only disables the core file of the fault.
            unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) };
            launch_copy(
                &arena,
                &arena.kernel(source, "load").unwrap(),
                &buffer,
                &mut target,
            );
        } else {
            report_skip("the faulting read: only a CPU device has guard pages");
        }
    });
    if let Some(output) = output {
        let expected_signal = clarena::default_device()
            .unwrap()
            .is_cpu
            .then_some(libc::SIGSEGV);
        assert!(
            output.status.signal() == expected_signal && output.status.code().unwrap_or(0) == 0,
            "{output:?}"
        );
    }
}

#[test]
#[cfg(target_os = "linux")]
fn guard_pages_do_not_exhaust_process_mappings() {
    if !clarena::default_device().unwrap().is_cpu {
        return report_skip("only a CPU device has guard pages");
    }
    run_in_subprocess(&[], || {
        let (arena, clear_byte) = create_guarded_arena(5 * 35_000 * get_page_size());
        let count_mappings = || measure_mappings_and_resident_bytes(0, usize::MAX).0;
        let mut buffers: Vec<_> = (0..35_000).map(|_| arena.sub_buffer(10).unwrap()).collect();
        assert!(count_mappings() < 20_000);
        assert!(clear_byte_at(&arena, &clear_byte, &mut buffers[34_999], 10).is_some());
    });
}
