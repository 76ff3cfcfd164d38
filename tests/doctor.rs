//! `clarena doctor`, run as a user runs it, on the real drivers.

#![cfg(feature = "cli")]

mod common;

use std::process::{Command, Output};

use serde_json::Value;

fn run_doctor(args: &[&str]) -> Output {
    let mut command = Command::new(common::get_command_path());
    command.arg("doctor").args(args).output().unwrap()
}

fn capture_stdout(args: &[&str]) -> String {
    let output = run_doctor(args);
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn json_matches_driver_and_probe_stops_at_limit() {
    let results = capture_stdout(&["--json", "--probe", "--limit", "3MiB"]);
    let results: Value = serde_json::from_str(&results).unwrap();
    let (devices, info) = (
        clarena::devices().unwrap(),
        clarena::default_device().unwrap(),
    );
    assert_eq!(results["devices"].as_array().unwrap().len(), devices.len());

    let index = devices
        .iter()
        .position(|candidate| candidate.device.id() == info.device.id());
    let report = &results["devices"][index.unwrap()];
    println!("{report:#}");
    assert_eq!(report["name"], info.name);
    assert_eq!(report["kind"] == "cpu", info.is_cpu);
    assert_eq!(report["failure"], Value::Null);
    let workarounds = report["workarounds"].as_array().unwrap();
    assert_eq!(
        workarounds.contains(&"REPLACES_BARRIERS".into()),
        info.driver.starts_with("Portable Computing Language")
    );

    let (limits, device) = (&report["limits"], info.device);
    assert_eq!(limits["alignment_bytes"], info.alignment);
    assert_eq!(limits["constant_args"], device.max_constant_args().unwrap());
    assert_eq!(limits["local_bytes"], device.local_mem_size().unwrap());
    assert_eq!(
        limits["work_group_items"],
        device.max_work_group_size().unwrap()
    );
    let recommended = limits["recommended_capacity_bytes"].as_u64().unwrap();
    assert!((1..=limits["memory_bytes"].as_u64().unwrap()).contains(&recommended));

    assert_eq!(report["sharing"]["zero_copy"], info.is_zero_copy());
    assert_eq!(
        report["sharing"]["evidence"],
        info.sharing().unwrap().to_string()
    );
    for key in ["copy_seconds", "arena_seconds"] {
        assert!(report["timing"][key].as_f64().unwrap() > 0.0);
    }
    assert_eq!(report["probe"]["usable_bytes"], 3 << 20);
    assert_eq!(report["probe"]["largest_buffer_bytes"], 3 << 20);
    assert_eq!(report["probe"]["stopped_by"], "given_limit");
}

#[test]
fn prints_devices_and_labels_cpu_timings() {
    let text = capture_stdout(&[]);
    let (listing, timings) = text.rsplit_once("\n\n").unwrap();
    let (devices, info) = (
        clarena::devices().unwrap(),
        clarena::default_device().unwrap(),
    );
    for (index, info) in devices.iter().enumerate() {
        assert!(
            listing.contains(&format!("Device {index}: {}", info.name)),
            "{text}"
        );
    }
    assert!(!listing.contains("probe"), "{text}");

    let mut frames = timings.split("A frame");
    let timing = frames.find(|frame| frame.contains(&info.name)).unwrap();
    assert!(timing.contains("ms with copies"), "{text}");
    assert_eq!(timing.contains("a CPU device"), info.is_cpu, "{text}");
}

#[test]
fn check_reports_system_results_and_both_backings() {
    const MAX_ATTEMPT_COUNT: usize = 10;
    let has_passed = |text: &str, check: &str| text.contains(&format!("{check:<22}ok"));
    let run_checks = |_| {
        let output = run_doctor(&["--check"]);
        let text = String::from_utf8(output.stdout).unwrap();
        println!("{text}");
        assert!(text.starts_with(concat!("clarena ", env!("CARGO_PKG_VERSION"))));
        for check in ["reuse without waits", "request", "fragmentation"] {
            assert!(has_passed(&text, check), "{check}");
        }
        let has_host_pointers = common::supports_host_pointers(&clarena::default_device().unwrap());
        assert_eq!(text.contains(" in host memory"), has_host_pointers);
        assert!(text.contains(" in the driver's memory"));
        assert_eq!(output.status.success(), !text.contains(" FAILED: "));
        output.status.success().then_some(text)
    };
    // The residency check reads a system-wide count, which other processes can disturb.
    let text = (0..MAX_ATTEMPT_COUNT).find_map(run_checks);
    let text = text.expect("a check failed in every attempt");

    let backing = clarena::Arena::new(1).unwrap().backing();
    if backing != clarena::Backing::Reserved || !cfg!(target_os = "linux") {
        return common::report_skip("the residency check needs Linux and the reserved backing");
    }
    assert!(has_passed(&text, "residency") && text.contains("the arena decommitted 12"));
}

#[test]
fn rejects_invalid_limit() {
    for (args, expected_message) in [
        (["--json", "--limit=1GiB"], "--probe"),
        (["--probe", "--limit=100"], "at least 1MiB"),
        (["--probe", "--limit=lots"], "positive size"),
    ] {
        let output = run_doctor(&args);
        assert_eq!(output.status.code(), Some(2));
        assert!(
            String::from_utf8_lossy(&output.stderr).contains(expected_message),
            "{output:?}"
        );
    }
}

#[cfg(target_os = "linux")]
mod layers {
    use std::fs;
    use std::path::Path;

    use super::*;

    /// A layer with no hooks. It reports the API version `VERSION`, and `clInitLayer` returns
    /// `STATUS`.
    const SOURCE: &str = "
        int clGetLayerInfo(unsigned name, unsigned long size, unsigned *value, void *size_out) {
            if (name != 0x4240) return -30;
            *value = VERSION;
            return 0;
        }
        int clInitLayer(unsigned entries, void *next, unsigned *entries_out, void **table_out) {
            *entries_out = entries;
            *table_out = next;
            return STATUS;
        }";

    fn build_layer(directory: &Path, name: &str, version: u32, status: i32) {
        fs::write(directory.join("layer.c"), SOURCE).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "layer.c", "-o", name]);
        cc.args([format!("-DVERSION={version}"), format!("-DSTATUS={status}")]);
        assert!(cc.current_dir(directory).status().unwrap().success());
    }

    fn capture_stdout_with_layers(layers: &str, directory: &Path, args: &[&str]) -> String {
        let mut command = Command::new(common::get_command_path());
        command.arg("doctor").args(args).current_dir(directory);
        let output = command.env("OPENCL_LAYERS", layers).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    fn reports_load_status_of_each_layer() {
        let directory = tempfile::tempdir().unwrap();
        build_layer(directory.path(), "good.so", 100, 0);
        build_layer(directory.path(), "future.so", 999, 0);
        build_layer(directory.path(), "failing.so", 100, -30);
        let cases = [
            ("./good.so", "loaded", "yes"),
            ("./absent.so", "missing", "no such file"),
            ("layer.c", "missing", "no such file"),
            ("./layer.c", "not_a_library", "not a library"),
            ("libm.so.6", "not_a_layer", "lacks clGetLayerInfo"),
            ("./future.so", "skipped", "skipped it"),
            ("./failing.so", "skipped", "skipped it"),
        ];
        let list = cases.map(|(path, ..)| path).join(":") + ":";
        let text = capture_stdout_with_layers(&list, directory.path(), &[]);
        let json = capture_stdout_with_layers(&list, directory.path(), &["--json"]);
        let json: Value = serde_json::from_str(&json).unwrap();
        let layers = json["layers"].as_array().unwrap();
        assert_eq!(layers.len(), cases.len());

        let outputs = layers.iter().zip(text.split("\n\n"));
        for ((layer, paragraph), (path, status, expected_text)) in outputs.zip(cases) {
            assert_eq!(layer["path"], path);
            assert_eq!(layer["status"], status, "{path}");
            let has_linker_error = matches!(status, "missing" | "not_a_library");
            assert_eq!(layer["error"].is_string(), has_linker_error, "{path}");
            assert!(paragraph.starts_with(&format!("Layer {path}\n")), "{text}");
            assert!(paragraph.contains(expected_text), "{text}");
        }
    }

    #[test]
    fn prints_no_layer_for_empty_list() {
        assert!(capture_stdout_with_layers("", Path::new("."), &[]).starts_with("Device 0"));
    }
}
