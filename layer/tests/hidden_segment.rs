//! On a GPU, a buffer with an unaligned size or with guards is a sub-buffer of a hidden segment.
// By default the layer pools nothing in a 32-bit process.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod common;

#[test]
#[ignore = "needs Intel's GPU driver or Oclgrind: scripts/drivers runs it"]
fn queries_do_not_expose_segment() {
    let stdout = common::assert_queries_match_driver();
    assert!(stdout.starts_with("on the CPU: no"), "{stdout}");
}
