//! The checks that `CLARENA_GUARDS` enables.
// By default the layer pools nothing in a 32-bit process.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod common;

use common::*;

/// The three launches' statuses, of which the second is `CL_OUT_OF_RESOURCES`.
const SECOND_LAUNCH_FAILS: &str = "0\n-5\n0\n";

#[test]
fn overrun_fails_only_its_launch() {
    let output = Program::new("invalid_launches overrun").run_pooled(&[GUARDS]);
    assert_eq!(output.stdout, SECOND_LAUNCH_FAILS);
    output.assert_logged("kernel `set` wrote at byte offset 1000000, past the end", 1);
    output.assert_logged("ERROR", 1);
}

#[test]
fn detects_unchecked_overrun_at_destruction() {
    let settings = [GUARDS, ("CLARENA_CAPACITY", "1MiB")];
    let output = Program::new("invalid_launches blocked-overrun").run_pooled(&settings);
    assert_eq!(output.stdout, "0\n0\n0\n");
    output.assert_logged("wrote at byte offset 1000000, past the end", 1);
}

#[test]
fn logs_unchecked_overrun_once_without_kernel_name() {
    for (next_step, statuses) in [("exit", "0\n"), ("launch", "0\n0\n0\n")] {
        let output = Program::new(&format!(
            "invalid_launches blocked-overrun-then-{next_step}"
        ))
        .run_pooled(&[GUARDS]);
        assert_eq!(output.stdout, statuses);
        output.assert_logged("wrote at byte offset 1000000, past the end", 1);
        output.assert_logged("kernel `set`", 0);
    }
}

#[test]
fn rejects_oversized_constant() {
    let output = Program::new("invalid_launches constant").run_pooled(&[GUARDS]);
    assert_eq!(output.stdout, SECOND_LAUNCH_FAILS);
    output.assert_logged("CL_DEVICE_MAX_CONSTANT_BUFFER_SIZE", 1);
}
