//! The layer does not change the behaviour that an application observes.
// By default the layer pools nothing in a 32-bit process.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod common;

use common::*;

#[test]
fn queries_errors_and_callbacks_match_driver() {
    let stdout = assert_queries_match_driver();
    assert!(
        stdout.contains("first element of the next buffer: 1"),
        "{stdout}"
    );
    assert!(
        stdout.contains("callbacks before the kernel: 0"),
        "{stdout}"
    );
    assert!(
        stdout.contains("callbacks after the kernel: 21"),
        "{stdout}"
    );
}

#[test]
fn preserves_contents_across_threads_and_contexts() {
    let output = Program::new("threads").run_pooled(&[REPORT]);
    output.assert_logged("pooled buffers: 400,", 1);
    output.assert_logged("; never released: 0\n", 1);
}

#[test]
fn warns_once_of_misaligned_host_pointer() {
    for (command, warning_count) in [("host_pointer 16", 1), ("host_pointer 0", 0)] {
        let output = Program::new(command).run_pooled(&[]);
        output.assert_logged("the driver may copy", warning_count);
        assert_eq!(output.count_pooled_buffers(), 1);
    }
}
