//! Invalid input returns a typed error with the offending values, and leaves the arena usable.

mod common;

use std::sync::Mutex;

use clarena::{Arena, Error};
use common::*;

#[test]
fn rejects_zero_and_oversized_capacity() {
    assert!(matches!(Arena::new(0), Err(Error::ZeroCapacity)));
    for requested in [usize::MAX - usize::MAX / 8, usize::MAX] {
        let error = Arena::new(requested).unwrap_err();
        assert!(
            error.to_string().contains(&format!("{requested} bytes")),
            "{error}"
        );
        #[cfg(all(any(target_os = "linux", windows), target_pointer_width = "64"))]
        assert!(matches!(
            error,
            Error::ExceedsHostMemory { available: 1.., .. }
        ));
    }
}

#[test]
fn rejects_length_that_overflows() {
    let len = usize::MAX / 4 + 2;
    let error = create_arena(MIB).alloc::<f32>(len).unwrap_err();
    assert!(
        matches!(error, Error::Overflow { len: reported_len, element_size: 4 } if reported_len == len)
    );
}

#[test]
fn out_of_memory_reports_sizes_and_keeps_cache() {
    let arena = create_arena(4 * MIB);
    let mut live_buffer = create_filled_buffer(&arena, 3 * MIB / 4, 1);
    // A nearly full arena caches only after a warm-up.
    (0..20).for_each(|_| drop(create_filled_buffer(&arena, MIB / 4, 1)));
    let error = arena.sub_buffer(MIB + 1).unwrap_err();
    let Error::OutOfMemory {
        requested,
        available,
        capacity,
        ..
    } = error
    else {
        panic!("{error}");
    };
    assert_eq!((requested, available, capacity), (MIB + 1, MIB, 4 * MIB));
    assert_eq!(arena.stats().cached, MIB);

    let _last_buffer = arena.sub_buffer(MIB).unwrap();
    assert!(matches!(
        arena.sub_buffer(1),
        Err(Error::OutOfMemory { available: 0, .. })
    ));
    assert_all_equal(&mut live_buffer, 1);
}

#[test]
fn rejects_request_over_max_allocation() {
    let arena = create_arena(MIB);
    let max_bytes = arena.device().max_allocation / get_page_size() * get_page_size();
    for requested in [max_bytes + 1, usize::MAX] {
        let error = arena.sub_buffer(requested).unwrap_err();
        assert!(
            matches!(error, Error::ExceedsMaxAllocation { max, .. } if max == max_bytes),
            "{error}"
        );
    }
    assert_eq!(arena.available(), MIB);
}

/// With `POCL_MEMORY_LIMIT=1`, PoCL reports 1 GiB of memory and a maximum allocation of 256 MiB.
#[test]
#[ignore = "needs PoCL: scripts/drivers runs it"]
fn capacity_can_exceed_max_allocation_and_optionally_device_memory() {
    run_in_subprocess(&[("POCL_MEMORY_LIMIT", "1")], || {
        let device = clarena::default_device().unwrap();
        let capacity_bytes = device.memory + device.max_allocation;
        let error = Arena::new(capacity_bytes).unwrap_err();
        assert!(
            matches!(error, Error::ExceedsDeviceMemory { reported, .. } if reported == 1 << 30)
        );

        let arena = create_builder(capacity_bytes)
            .exceed_device_memory(true)
            .build()
            .unwrap();
        assert_eq!(arena.available(), device.max_allocation);
        let buffer_count = capacity_bytes / device.max_allocation;
        let _buffers: Vec<_> = (0..buffer_count)
            .map(|_| create_filled_buffer(&arena, device.max_allocation / 4, 1))
            .collect();
        assert_eq!(arena.available(), 0);
    });
}

#[test]
fn unknown_device_error_lists_available_devices() {
    run_in_subprocess(&[("CLARENA_DEVICE", "no such thing")], || {
        let error = Arena::new(MIB).unwrap_err().to_string();
        assert!(
            error.contains(&clarena::devices().unwrap()[0].name),
            "{error}"
        );
        Arena::builder(MIB).device("0").build().unwrap();
    });
}

#[test]
#[cfg(target_os = "linux")]
fn missing_driver_error_names_package_to_install() {
    let empty_directory = tempfile::tempdir().unwrap();
    let vendors_path = empty_directory.path().to_str().unwrap();
    run_in_subprocess(
        &[("OCL_ICD_VENDORS", vendors_path), ("OCL_ICD_FILENAMES", "")],
        || {
            let error = Arena::new(MIB).unwrap_err();
            assert!(matches!(error, Error::NoDevice));
            assert!(error.to_string().contains("pocl-opencl-icd"));
        },
    );
}

#[test]
fn kernel_errors_include_build_log_or_available_names() {
    let arena = create_arena(MIB);
    let error = arena
        .kernel("kernel void defined() { undeclared = 1; }", "defined")
        .unwrap_err();
    assert!(
        matches!(&error, Error::Build { log, .. } if log.contains("undeclared")),
        "{error}"
    );
    let error = arena
        .kernel("kernel void defined() {}", "missing")
        .unwrap_err();
    assert!(
        matches!(&error, Error::NoSuchKernel { found, .. } if found == &["defined"]),
        "{error}"
    );
    assert!(arena.kernel("", "defined").is_err() && arena.kernel("\0", "defined\0").is_err());
}

#[test]
fn rejects_loan_of_empty_buffer() {
    let arena = create_arena(MIB);
    let mut empty_buffer = arena.sub_buffer(0).unwrap();
    assert!(matches!(
        empty_buffer.lend(arena.queue()),
        Err(Error::EmptyBuffer)
    ));
}

struct RecordingLogger(Mutex<Vec<String>>);

impl log::Log for RecordingLogger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }
    fn log(&self, record: &log::Record) {
        self.0.lock().unwrap().push(record.args().to_string());
    }
    fn flush(&self) {}
}

#[test]
fn copying_device_logs_one_warning_or_fails_if_zero_copy_is_required() {
    run_in_subprocess(&[], || {
        static LOGGER: RecordingLogger = RecordingLogger(Mutex::new(Vec::new()));
        log::set_logger(&LOGGER).unwrap();
        log::set_max_level(log::LevelFilter::Warn);
        let arena = create_heap_builder(MIB).build().unwrap();
        let mut buffer = create_filled_buffer(&arena, 3000, 1);
        launch_kernel(&arena, &build_kernel(&arena, "add"), &mut buffer, 1);
        arena.queue().finish().unwrap();
        // SAFETY: the buffer is live and idle. The read deliberately bypasses the mapping.
        let is_zero_copy = unsafe { (buffer.address() as *const u32).read_volatile() } == 2;
        assert_all_equal(&mut buffer, 2);
        assert_eq!(arena.is_zero_copy(), is_zero_copy);

        let strict_result = create_heap_builder(MIB).require_zero_copy(true).build();
        assert_eq!(
            matches!(strict_result, Err(Error::NotZeroCopy { .. })),
            !is_zero_copy
        );
        assert_eq!(LOGGER.0.lock().unwrap().len(), usize::from(!is_zero_copy));
    });
}
