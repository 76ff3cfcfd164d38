//! `clarena replay`, run as a user runs it.

#![cfg(feature = "cli")]

#[path = "../common/mod.rs"]
mod common;
mod csv_format;
mod svg;

use std::fs;
use std::process::{Command, Output};

use serde_json::Value;

const HEADER: &str = "id,lower,upper,size\n";

fn get_page_bytes() -> u64 {
    region::page::size() as u64
}

/// Formats `(lower, upper, size)` rows as a CSV trace with sequential ids.
fn format_trace(rows: impl IntoIterator<Item = (u64, u64, u64)>) -> String {
    let rows = rows.into_iter().enumerate();
    let lines = rows.map(|(id, (lower, upper, size))| format!("{id},{lower},{upper},{size}\n"));
    HEADER.to_owned() + &lines.collect::<String>()
}

/// Generates sizes from one byte to `2^size_bits`, with many repeats to exercise the cache.
fn generate_trace(seed: u64, row_count: u64, size_bits: u32) -> String {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut generate_size = |_| {
        let bits = rng.u32(..=size_bits);
        rng.u64(1..=1 << bits)
    };
    let sizes: Vec<_> = (0..24).map(&mut generate_size).collect();
    format_trace((0..row_count).map(|_| {
        let lower = rng.u64(..row_count);
        (
            lower,
            lower + rng.u64(1..120),
            sizes[rng.usize(..sizes.len())],
        )
    }))
}

/// Unless `args` has `--capacity`, `CLARENA_DEVICE` matches no device, so any use of OpenCL fails.
fn run_replay(trace: impl AsRef<[u8]>, args: &[&str]) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, trace).unwrap();
    let mut command = Command::new(common::get_command_path());
    if !args.contains(&"--capacity") {
        command.env("CLARENA_DEVICE", "no such device");
    }
    command
        .arg("replay")
        .arg(file.path())
        .args(args)
        .output()
        .unwrap()
}

fn decode_utf8(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

#[track_caller]
fn replay_to_json(trace: &str, args: &[&str]) -> Value {
    let output = run_replay(trace, &[args, &["--json"]].concat());
    assert!(output.status.success(), "{}", decode_utf8(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_rejected(trace: impl AsRef<[u8]>, args: &[&str], expected: &str) {
    let output = run_replay(trace, args);
    let message = decode_utf8(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert!(
        message.contains(expected),
        "expected `{expected}` in: {message}"
    );
}

fn replay_to_svg(trace: &str) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    replay_to_json(trace, &["--svg", file.path().to_str().unwrap()]);
    fs::read_to_string(file).unwrap()
}

/// Frees three pages below a live buffer, and then requests five.
fn create_fragmenting_trace() -> String {
    format_trace([
        (0, 1, 3 * get_page_bytes()),
        (0, 2, get_page_bytes()),
        (1, 2, 5 * get_page_bytes()),
    ])
}

#[test]
fn default_strategy_needs_only_peak_bytes() {
    for scale in [1, 4] {
        let results = replay_to_json(
            &create_fragmenting_trace(),
            &["--scale", &scale.to_string()],
        );
        let unit = scale * get_page_bytes();
        assert_eq!(results["peak_bytes"], 6 * unit);
        assert_eq!(results["peak_step"], 1);
        assert_eq!(results["first_fit"]["needs_bytes"], 9 * unit);
        assert_eq!(results["buddy"]["needs_bytes"], 16 * unit);
        assert_eq!(results["default"]["needs_bytes"], 6 * unit);
        assert_eq!(results["least_capacity_bytes"], 6 * unit);
        assert_eq!(results["no_move_capacity_bytes"], 9 * unit);
    }
}

#[test]
fn prints_exact_capacities_and_no_progress_to_pipe() {
    let output = run_replay(create_fragmenting_trace(), &[]);
    for pages in [6, 9] {
        assert!(
            decode_utf8(&output.stdout)
                .contains(&format!("--capacity {}\n", pages * get_page_bytes()))
        );
    }
    assert_eq!(decode_utf8(&output.stderr), "");
}

#[test]
fn packs_small_and_empty_buffers_into_one_page() {
    let results = replay_to_json(
        &format_trace([(0, 1, 1), (0, 1, get_page_bytes() / 2), (0, 1, 0)]),
        &[],
    );
    assert_eq!(results["buffers"], 3);
    assert_eq!(results["default"]["needs_bytes"], get_page_bytes());
    assert_eq!(results["least_capacity_bytes"], 2 * get_page_bytes());
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn minimum_capacity_suffices_on_real_arena() {
    for seed in 0..8 {
        let trace = generate_trace(seed, 400, 9 + seed as u32);
        let min_capacity = replay_to_json(&trace, &[])["least_capacity_bytes"].to_string();
        let args = ["--capacity", &min_capacity, "--repeat", "2", "--touch"];
        let arena = &replay_to_json(&trace, &args[..4 + seed as usize % 2])["arena"];
        let get_count = |name| arena[name].as_u64().unwrap();
        assert_eq!(
            get_count("hits") + get_count("misses"),
            2 * 400,
            "seed {seed}"
        );
    }
}

#[test]
fn reported_capacities_are_minimal() {
    let (trace, scale) = (generate_trace(1, 300, 6), get_page_bytes().to_string());
    let simulation = replay_to_json(&trace, &["--scale", &scale]);
    let replay_on_arena = |name: &str, shortfall_bytes: u64| {
        let capacity = (simulation[name].as_u64().unwrap() - shortfall_bytes).to_string();
        let output = run_replay(
            &trace,
            &["--scale", &scale, "--capacity", &capacity, "--json"],
        );
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["arena"].take()
    };
    assert!(replay_on_arena("least_capacity_bytes", get_page_bytes()).is_null());
    let full_speed = replay_on_arena("no_move_capacity_bytes", 0);
    if !clarena::default_device().unwrap().is_zero_copy() {
        return common::report_skip(
            "the capacity for full speed: a device that copies has a segment for each buffer",
        );
    }
    assert_eq!(full_speed["committed_on_demand_bytes"], 0);
    assert_eq!(full_speed["wrapped_bytes"], 0);
    let one_page_less = replay_on_arena("no_move_capacity_bytes", get_page_bytes());
    assert_ne!(one_page_less["wrapped_bytes"], 0);
}

#[test]
fn reports_device_hits_and_committed_bytes() {
    let large_arena_args = ["--capacity", "4MiB", "--repeat", "3", "--touch"];
    let arena = &replay_to_json(&format_trace([(0, 1, 100_000)]), &large_arena_args)["arena"];
    let device = clarena::default_device().unwrap();
    assert!(arena["device"].as_str().unwrap().contains(&device.name));
    assert_eq!(arena["committed_on_demand_bytes"], 0);

    let arena = &replay_to_json(&format_trace([(0, 1, 100_000)]), &large_arena_args[..4])["arena"];
    assert_eq!((&arena["hits"], &arena["misses"]), (&2.into(), &1.into()));

    let small_arena_args = ["--capacity", &(6 * get_page_bytes()).to_string()];
    if clarena::Arena::new(1).unwrap().backing() == clarena::Backing::Reserved {
        let arena = &replay_to_json(&create_fragmenting_trace(), &small_arena_args)["arena"];
        assert_eq!(arena["committed_on_demand_bytes"], 3 * get_page_bytes());
    } else {
        assert_rejected(
            create_fragmenting_trace(),
            &small_arena_args,
            "is fragmented",
        );
    }
}

#[test]
fn reports_row_and_step_of_failed_allocation() {
    let capacity = (5 * get_page_bytes()).to_string();
    let expected_message =
        format!("line 4: `2` of {capacity} bytes, at step 1: out of memory: requested");
    assert_rejected(
        create_fragmenting_trace(),
        &["--capacity", &capacity],
        &expected_message,
    );

    let output = run_replay(
        create_fragmenting_trace(),
        &["--capacity", &capacity, "--json"],
    );
    let results: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(
        results["failure"]
            .as_str()
            .unwrap()
            .contains(&expected_message)
    );
    assert_eq!(results["least_capacity_bytes"], 6 * get_page_bytes());
}

#[test]
fn keeps_buffers_within_max_allocation_boundaries() {
    let trace = format_trace([(0, 1, 3 * get_page_bytes()), (0, 1, 3 * get_page_bytes())]);
    let simulation = replay_to_json(
        &trace,
        &["--max-allocation", &(4 * get_page_bytes()).to_string()],
    );
    assert_eq!(simulation["least_capacity_bytes"], 6 * get_page_bytes());
    assert_eq!(simulation["no_move_capacity_bytes"], 7 * get_page_bytes());

    let too_small = replay_to_json(&trace, &["--max-allocation", &get_page_bytes().to_string()]);
    assert_eq!(too_small["peak_bytes"], 6 * get_page_bytes());
    assert!(too_small["least_capacity_bytes"].is_null());
}

#[test]
fn does_not_record_over_input_trace() {
    let (file, trace) = (
        tempfile::NamedTempFile::new().unwrap(),
        format_trace([(0, 7, 2)]),
    );
    fs::write(&file, &trace).unwrap();
    let mut command = Command::new(common::get_command_path());
    command
        .args(["replay", "--capacity", "1MiB"])
        .arg(file.path());
    let output = command.env("CLARENA_TRACE", file.path()).output().unwrap();
    assert!(output.status.success());
    assert_eq!(fs::read_to_string(file).unwrap(), trace);
}

fn get_capacity(trace: &str, args: &[&str], key: &str) -> u64 {
    let output = run_replay(trace, &[args, &["--json"]].concat());
    assert!(output.stderr.is_empty(), "{}", decode_utf8(&output.stderr));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    report[key].as_u64().unwrap()
}

const RECOMMENDED_CAPACITY_KEY: &str = "recommended_capacity_bytes";
const VERSION_2_HEADER: &str = "id,lower,upper,size,mapped_file_bytes,max_segment_bytes\n";

#[test]
fn recommended_capacity_needs_no_new_segment() {
    if !common::create_arena(1).is_zero_copy() {
        return common::report_skip("each buffer has a segment on a device that copies");
    }
    // A cached temporary must not lie below the buffers that raise the peak.
    let temporaries = (0..20).map(|step| (step, step + 1, 8 << 20));
    let rising = format_trace(temporaries.chain([(30, 40, 9 << 20), (31, 40, 60 << 20)]));
    for (trace, pass_count) in [
        (generate_trace(1, 2000, 21), "2"),
        (generate_trace(2, 20_000, 9), "2"),
        (rising, "1"),
    ] {
        let capacity = get_capacity(&trace, &[], RECOMMENDED_CAPACITY_KEY).to_string();
        assert!(
            decode_utf8(&run_replay(&trace, &[]).stdout)
                .contains(&format!("Arena::new({capacity})"))
        );
        let output = run_replay(
            &trace,
            &[
                "--json",
                "--touch",
                "--repeat",
                pass_count,
                "--capacity",
                &capacity,
            ],
        );
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(report["arena"]["wrapped_bytes"], 0, "{report}");
    }
}

#[test]
fn counts_small_buffers_as_slab_chunks() {
    let trace = format_trace((0..100_000).map(|step| (step, 200_000, 100)));
    for key in [
        RECOMMENDED_CAPACITY_KEY,
        "least_capacity_bytes",
        "no_move_capacity_bytes",
    ] {
        assert!((12_800_000..18_000_000).contains(&get_capacity(&trace, &[], key)));
    }
}

#[test]
fn killed_recording_gives_same_capacity_and_svg() {
    let create_trace =
        |upper| format!("{VERSION_2_HEADER}1,1,{upper},9000000,,\n2,2,0000000003,5,,\n    ");
    let [killed, completed] = ["9999999999", "0000000004"].map(create_trace);
    assert_eq!(
        get_capacity(&killed, &[], RECOMMENDED_CAPACITY_KEY),
        get_capacity(&completed, &[], RECOMMENDED_CAPACITY_KEY)
    );
    let count_steps = |svg: String| svg.matches("999999").count();
    assert_eq!(
        count_steps(replay_to_svg(&killed)),
        count_steps(replay_to_svg(&completed))
    );
}

#[test]
fn reports_separate_capacity_with_mapped_files() {
    let trace = format!(
        "{VERSION_2_HEADER}1,1,4,0,{},\n2,2,3,{},,\n",
        100 << 20,
        50 << 20
    );
    let keys = [
        RECOMMENDED_CAPACITY_KEY,
        "recommended_capacity_with_files_bytes",
    ];
    assert_eq!(
        keys.map(|key| get_capacity(&trace, &[], key)),
        [55 << 20, 157 << 20]
    );
    let spaced = trace.replace('_', " ");
    assert!(
        decode_utf8(&run_replay(spaced, &[]).stdout).contains("on a device that copies the files")
    );
}

#[test]
fn applies_recorded_segment_limit_unless_overridden() {
    let bytes = 3 << 20;
    let trace = format!(
        "{VERSION_2_HEADER}1,1,3,{bytes},,{}\n2,1,3,{bytes},,\n",
        4 << 20
    );
    let get_no_move_capacity = |args| get_capacity(&trace, args, "no_move_capacity_bytes");
    assert_eq!(
        [
            get_no_move_capacity(&[]),
            get_no_move_capacity(&["--max-allocation", "1GiB"])
        ],
        [7 << 20, 6 << 20]
    );
}

#[test]
fn oversized_buffer_does_not_raise_segment_limit() {
    let rows: String = (0..4)
        .map(|id| format!("{id},5,6,{},,{}\n", 150 << 20, 256 << 20))
        .collect();
    let traces =
        ["", "large,1,2,314572800,,\n"].map(|row| format!("{VERSION_2_HEADER}{rows}{row}"));
    assert_eq!(
        traces.map(|trace| get_capacity(&trace, &[], "no_move_capacity_bytes")),
        [918 << 20; 2]
    );
}

#[test]
fn reports_other_capacities_with_oversized_file() {
    let trace = format!("{VERSION_2_HEADER}1,1,4,0,400000000,\n2,2,3,5,,\n");
    let output = run_replay(trace, &["--max-allocation", "256MiB"]);
    assert!(output.status.success() && decode_utf8(&output.stdout).contains("Recommended"));
    assert!(decode_utf8(&output.stderr).contains("copies the files"));
}
