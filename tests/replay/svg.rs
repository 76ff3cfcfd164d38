//! The chart that `--svg` writes.

use super::*;

#[test]
fn rejects_svg_path_of_input_trace() {
    let (directory, trace) = (tempfile::tempdir().unwrap(), format_trace([(0, 1, 2)]));
    let file = directory.path().join("trace.csv");
    fs::write(&file, &trace).unwrap();
    let output = Command::new(common::get_command_path())
        .args(["replay", "trace.csv", "--svg", "./trace.csv"])
        .current_dir(&directory)
        .output()
        .unwrap();
    assert!(decode_utf8(&output.stderr).contains("would overwrite the trace"));
    assert_eq!(fs::read_to_string(file).unwrap(), trace);
}

#[test]
fn escapes_ids_in_svg() {
    let svg = replay_to_svg(&format!("{HEADER}<script>&]]>\u{1b}\u{ffff},0,1,5\n"));
    let document = roxmltree::Document::parse(&svg).unwrap();
    let title = document
        .descendants()
        .find(|node| node.has_tag_name("title"));
    assert_eq!(
        title.unwrap().text(),
        Some(r"<script>&]]>\u{1b}\u{ffff}: 5 B")
    );
}

#[test]
fn draws_small_valid_svg_for_extreme_traces() {
    let extreme = format!("{HEADER}a,{},{},{}\n", i64::MIN, i64::MAX, 1_u64 << 63);
    for trace in [generate_trace(0, 100_000, 20), extreme] {
        let svg = replay_to_svg(&trace);
        assert!(svg.len() < 1 << 20, "{} bytes", svg.len());
        assert!(!svg.contains("NaN"));
        roxmltree::Document::parse(&svg).unwrap();
    }
}
