//! The report at exit, and the trace.
// By default the layer pools nothing in a 32-bit process.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod common;

use std::fs;
use std::process::Command;

use common::*;

const TRACE: (&str, &str) = ("CLARENA_TRACE", "trace.csv");

/// Peaks at 40 MiB, and never releases the first buffer or the third.
const LEAKING_COMMAND: &str = "sizes 8192 32768 - 16384";

#[test]
fn reports_leaked_buffers_largest_first() {
    let stderr = Program::new(LEAKING_COMMAND).run_pooled(&[REPORT]).stderr;
    let report = "\
clarena: pooled buffers: 3, peak 40.0 MiB (41943040 bytes); passthrough buffers: 0, peak 0 bytes; never released: 2
  16.0 MiB (16777216 bytes) in pooled buffer 3
  8.0 MiB (8388608 bytes) in pooled buffer 1
";
    assert!(stderr.ends_with(report), "{stderr}");
}

#[test]
fn replay_reads_the_trace() {
    let program = Program::new(LEAKING_COMMAND);
    program
        .run_pooled(&[TRACE])
        .assert_logged("clarena: pooled buffers", 0);
    let replay = Command::new(find_artifact("clarena"))
        .args(["replay", "--json"])
        .arg(program.get_path(TRACE.1))
        .output()
        .unwrap();
    assert!(replay.status.success(), "{replay:?}");
    let json = String::from_utf8_lossy(&replay.stdout).replace(' ', "");
    assert!(json.contains(r#""buffers":3,"#), "{json}");
    assert!(
        json.contains(&format!(r#""peak_bytes":{},"#, 40 << 20)),
        "{json}"
    );
}

#[test]
fn traces_buffers_beyond_capacity() {
    let program = Program::new("sizes 1024 2048");
    let output = program.run_pooled(&[TRACE, ("CLARENA_CAPACITY", "1MiB")]);
    output.assert_logged("through to the driver: requested 2.0 MiB", 1);
    // Drivers differ in which of the two buffers is destroyed first at exit.
    let trace = fs::read_to_string(program.get_path(TRACE.1)).unwrap();
    let has_row = |prefix, size| {
        trace
            .lines()
            .any(|line| line.starts_with(prefix) && line.contains(size))
    };
    assert!(
        has_row("1,1,", ",1048576,") && has_row("driver-1,2,", ",2097152,"),
        "{trace}"
    );
}

#[test]
fn keeps_trace_path_after_chdir() {
    let program = Program::new("sizes 8192 cd -");
    program.run_pooled(&[TRACE]);
    assert!(program.get_path(TRACE.1).exists());
}

#[test]
fn logs_and_ignores_invalid_log_level() {
    let output = Program::new("sizes 1024").run_with_layer(&[("CLARENA_LOG", "warning")]);
    output.assert_logged("ignoring CLARENA_LOG=\"warning\"", 1);
}

#[test]
fn logs_unwritable_trace_once() {
    let output =
        Program::new(LEAKING_COMMAND).run_pooled(&[("CLARENA_TRACE", "missing/trace.csv")]);
    output.assert_logged("cannot write the file that CLARENA_TRACE names", 1);
}

#[test]
fn ignores_forked_child_and_records_exit_handlers() {
    let program = Program::new("exit_handler");
    let output = program.run_pooled(&[REPORT, TRACE]);
    output.assert_logged("clarena: pooled buffers", 1);
    output.assert_logged("; never released: 0\n", 1);
    let trace = fs::read_to_string(program.get_path(TRACE.1)).unwrap();
    let rows = trace
        .lines()
        .skip(1)
        .map(|line| line.rsplit_once(",,").unwrap());
    let (rows, limits): (Vec<_>, Vec<_>) = rows.unzip();
    assert_eq!(rows, ["1,1,0000000002,8388608", "2,3,0000000004,8388608"]);
    assert!(limits[0].parse::<u64>().unwrap() >= 8388608 && limits[1].is_empty());
}

#[test]
fn counts_small_buffers_and_images_as_passthrough() {
    let program = Program::new("sizes 8192 4 image");
    let output = program.run_pooled(&[REPORT, TRACE]);
    output.assert_logged("pooled buffers: 1,", 1);
    output.assert_logged("passthrough buffers: 2, peak 1.0 MiB", 1);
    output.assert_logged("4.0 KiB (4096 bytes) in passthrough buffer driver-1", 1);
    let trace = fs::read_to_string(program.get_path(TRACE.1)).unwrap();
    assert_eq!(trace.matches("driver-").count(), 2, "{trace}");
}

#[test]
fn writes_separate_trace_for_child_process() {
    let program = Program::new("sizes child 8192 - child");
    program.run_pooled(&[TRACE]);
    let files = fs::read_dir(program.get_path(""))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let mut sizes: Vec<_> = (files.filter(|path| path.extension() == Some("csv".as_ref())))
        .map(|path| (path.ends_with(TRACE.1), fs::read_to_string(path).unwrap()))
        .map(|(is_parent_trace, text)| {
            (is_parent_trace, text.rsplit(',').nth(2).unwrap().to_owned())
        })
        .collect();
    sizes.sort();
    let expected = [(false, "16777216"), (false, "16777216"), (true, "8388608")];
    assert_eq!(
        sizes,
        expected.map(|(is_parent_trace, size)| (is_parent_trace, size.to_owned()))
    );
}
