//! The setup that the tests of the scheduling emulations share.

use crate::common::*;

/// Sets `flags[0]` when it starts, and spins until the host sets `flags[1]`.
pub const SPIN_SOURCE: &str = "kernel void spin(volatile global uint *flags) {
    flags[0] = 1;
    while (!flags[1]) {}
}";

/// Runs `test` in a child process, under the emulation called `schedule`.
pub fn run_under_schedule(schedule: &str, test: impl FnOnce()) {
    let device = clarena::default_device().unwrap();
    if !device.driver.starts_with("Portable Computing Language") || !is_device_zero_copy() {
        return report_skip("the emulations need PoCL's CPU device, which defers no commands");
    }
    let layer_path = fault_layer::find_artifact("libfault_layer.so");
    let environment = [
        ("FAULT_LAYER_EMULATE", schedule),
        ("OPENCL_LAYERS", layer_path.to_str().unwrap()),
        // One thread spins, and the other runs the maps.
        ("POCL_MAX_PTHREAD_COUNT", "2"),
    ];
    run_in_subprocess(&environment, test);
}
