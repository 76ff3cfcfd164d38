//! The driver's copy commands work on pooled buffers.
// By default the layer pools nothing in a 32-bit process.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod common;

use common::*;

#[test]
fn rectangular_and_image_copies_preserve_contents() {
    let program = Program::new("copies");
    for settings in [&[][..], &[GUARDS]] {
        assert_eq!(program.run_pooled(settings).count_pooled_buffers(), 3);
    }
}
