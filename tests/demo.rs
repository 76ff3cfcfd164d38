//! `clarena demo`, run as a user runs it, on the real driver.

#![cfg(feature = "cli")]

mod common;

use std::process::Command;
use std::{fs, io};

use serde_json::Value;

const HAS_SCENARIO_1: bool = cfg!(any(target_os = "linux", target_pointer_width = "32"));
const HAS_SCENARIO_2: bool = cfg!(target_pointer_width = "64");

fn create_demo_command() -> Command {
    let mut command = Command::new(common::get_command_path());
    command.arg("demo").env("NO_COLOR", "1");
    command
}

/// Creates a command that runs the shell command `setup`, and then the demo in the same process.
fn create_demo_command_with_setup(setup: &str) -> Command {
    let mut command = Command::new("sh");
    command.args([
        "-c",
        &format!("{setup} && exec \"$0\" demo"),
        common::get_command_path().to_str().unwrap(),
    ]);
    command
}

fn decode_utf8(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

#[test]
fn reproduces_fragmentation_and_passes_in_arena() {
    let device = clarena::default_device().unwrap();
    common::require_host_pointers(&device);
    let output = create_demo_command().arg("--json").output().unwrap();
    println!(
        "{}{}",
        decode_utf8(&output.stdout),
        decode_utf8(&output.stderr)
    );
    let results: Value = serde_json::from_slice(&output.stdout).unwrap();

    assert_eq!(results["device"], device.name);
    assert!(output.status.success());

    let scenario_2 = &results["checkerboard"];
    assert_eq!(scenario_2.is_object(), HAS_SCENARIO_2);
    if HAS_SCENARIO_2 {
        assert_eq!(scenario_2["heap"]["ok"], false);
        assert_eq!(scenario_2["heap"]["requested_bytes"], 128 << 20);
        assert_eq!(scenario_2["heap"]["free_bytes"], 128 << 20);
        assert_eq!(scenario_2["heap"]["largest_hole_bytes"], 1 << 20);
        assert_eq!(scenario_2["arena"]["ok"], true);
    }
    if !HAS_SCENARIO_1 {
        assert!(results["plain"].is_null());
        assert!(results["reproduced"] == true && results["fixed"] == true);
        return common::report_skip("scenario 1 needs Linux or a 32-bit process");
    }

    assert_eq!(results["fixed"], results["arena"]["ok"]);
    if common::is_device_zero_copy() {
        assert_eq!(results["arena"]["ok"], true);
    } else {
        common::report_skip("the arena's run: this device's copies overflow the address window");
    }

    // Only a CPU device is certain to map its buffers, and nothing else, in the address window.
    if !device.is_cpu && results["reproduced"] == false {
        let expected_reason = match (&results["plain"]["ok"], &results["control"]["ok"]) {
            (Value::Bool(true), _) => "The plain run passed",
            (_, Value::Bool(true)) => "not from fragmentation",
            _ if device.is_zero_copy() => "The control failed",
            _ => "this device copies",
        };
        let reason = results["not_reproduced_reason"].as_str().unwrap();
        assert!(reason.contains(expected_reason), "{reason}");
        return common::report_skip("the plain run: it does not reproduce on this non-CPU device");
    }
    let get_plain_bytes = |key: &str| results["plain"][key].as_u64().unwrap();
    assert!(results["reproduced"] == true && results["fixed"] == true);
    assert!(results["not_reproduced_reason"].is_null());
    assert_eq!(results["plain"]["ok"], false);
    assert!(get_plain_bytes("largest_hole_bytes") < get_plain_bytes("requested_bytes"));
    assert!(get_plain_bytes("requested_bytes") < get_plain_bytes("free_bytes"));
    assert_eq!(results["control"]["ok"], true);
}

#[test]
#[cfg_attr(
    not(all(target_os = "linux", target_pointer_width = "64")),
    ignore = "needs the address window and a shell"
)]
fn draws_every_run_without_core_dump() {
    common::require_host_pointers(&clarena::default_device().unwrap());
    let temp_directory = tempfile::tempdir().unwrap();
    let mut command = create_demo_command_with_setup("ulimit -c $(ulimit -H -c)");
    let output = command.current_dir(&temp_directory).output().unwrap();
    let stdout = decode_utf8(&output.stdout);
    println!("{stdout}{}", decode_utf8(&output.stderr));

    assert!(stdout.contains(&clarena::default_device().unwrap().name));
    let diagram_rows = stdout
        .lines()
        .filter(|line| line.starts_with("  8 x 120 MiB"));
    assert_eq!(diagram_rows.filter(|row| row.contains("HHH")).count(), 3);
    assert!(stdout.contains("largest free range"));
    assert!(stdout.contains("▚▚██"));
    assert!(output.status.success());
    assert_ne!(
        stdout.contains("Reproduced and fixed."),
        stdout.contains("Scenario 1 does not reproduce on"),
    );
    assert_eq!(fs::read_dir(&temp_directory).unwrap().count(), 0);
}

#[test]
fn exits_silently_on_closed_pipe() {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let output = create_demo_command().stdout(writer).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(!decode_utf8(&output.stderr).contains("pipe"));
}

#[test]
fn reports_unknown_device_by_name() {
    let output = create_demo_command()
        .env("CLARENA_DEVICE", "abacus")
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(decode_utf8(&output.stderr).contains("abacus"));
}

#[test]
#[cfg_attr(
    not(all(target_os = "linux", target_pointer_width = "64")),
    ignore = "needs the address window and a shell"
)]
fn reports_address_space_limit() {
    let output = create_demo_command_with_setup("ulimit -v 200000000")
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(decode_utf8(&output.stderr).contains("ulimit -v"));
}
