//! Reports checks that do not apply to the device.

use std::io::{self, Write};

use clarena::DeviceInfo;
use clarena::internals::{DriverWorkarounds, get_workarounds};

/// Starts each line of [`report_skip`]. `scripts/drivers` searches for it.
pub const SKIP_PREFIX: &str = "SKIPPED ";

/// Reports that the calling test, or the part of it that `reason` names, does not apply here.
pub fn report_skip(reason: &str) {
    let thread = std::thread::current();
    let test_name = thread
        .name()
        .expect("`report_skip` must be called on the test's main thread");
    print_uncaptured(&format!("{SKIP_PREFIX}{test_name}: {reason}"));
}

/// Ends the calling test with a panic unless the driver supports `feature`. No driver in CI lacks
/// such a feature. A bundle's `run` recognises the message, and reports the test as skipped.
#[track_caller]
pub fn require_feature(is_supported: bool, feature: &str) {
    assert!(is_supported, "UNSUPPORTED: the test needs {feature}");
}

#[track_caller]
pub fn require_images(device: &DeviceInfo) {
    require_feature(supports_images(device), "images");
}

pub fn supports_images(device: &DeviceInfo) -> bool {
    device.device.image_support().unwrap()
}

#[track_caller]
pub fn require_queue_properties(device: &DeviceInfo, properties: u64) {
    let supported_properties = device.device.queue_on_host_properties().unwrap();
    let feature = format!("a queue with the properties {properties:#x}");
    require_feature(properties & !supported_properties == 0, &feature);
}

/// By default PoCL's CUDA device has no queue threads. It then aborts on user events and can crash
/// on concurrent waits, and the arena has no worker thread.
#[track_caller]
pub fn require_queue_threads(device: &DeviceInfo) {
    require_feature(
        has_queue_threads(device),
        "a driver that completes commands without a wait",
    );
}

pub fn has_queue_threads(device: &DeviceInfo) -> bool {
    !get_workarounds(device).contains(DriverWorkarounds::COMPLETES_ONLY_IN_WAITS)
}

#[track_caller]
pub fn require_host_pointers(device: &DeviceInfo) {
    require_feature(supports_host_pointers(device), "host pointers");
}

/// Whether an arena may wrap host memory, as imports and the reserved and heap backings do.
pub fn supports_host_pointers(device: &DeviceInfo) -> bool {
    !get_workarounds(device).contains(DriverWorkarounds::OVERWRITES_HOST_POINTERS)
}

/// Writes `line` directly to stderr, because the test harness captures only the printing macros.
pub fn print_uncaptured(line: &str) {
    let text = format!("\n{line}\n");
    io::stderr().write_all(text.as_bytes()).unwrap();
}
