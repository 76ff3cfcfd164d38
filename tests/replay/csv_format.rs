//! Which trace files are accepted, and the messages for the others.

use super::*;

#[test]
fn accepts_csv_dialects() {
    for trace in [
        "id,lower,upper,size\na,0,2,100\nb,1,3,50",
        "\u{feff}id,lower,upper,size\r\na,0,2,100\r\nb,1,3,50\r\n",
        "id,lower,upper,size\ra,0,2,100\rb,1,3,50\r",
        "Size,Note,UPPER, Lower ,ID\n100,\"x, y\",2,0,a\n 50 ,,\"3\",1,b\n",
        "id;lower;upper;size\na;0;2;100,0\nb;1;3;50,00\n",
        "id\tlower\tupper\tsize\na, b; c\t0\t2\t100\nb\t1\t3\t50\n",
        "\u{feff}sep=;\r\n\"id\";\"lower\";\"upper\";\"size\"\r\na;0;2;100\r\nb;1;3;50\r\n",
        "Buffers of the 5\" model, by size\n,,,\nid,lower,upper,size\na,0.0,2.0,100.0\nb,1,3,50\n",
        "# Columns: id, lower, upper, size\nid,lower,upper,size\na,0,2,100\nb,1,3,50\n",
        "id,begin,end,size\na,0,1,100\nb,1,1,50\n",
        "buffer_id,start,end,size\na,0,1,100\nb,1,2,50\n",
        "id,lower,upper,size,end,start\na;b,0,2,100,0,9\nb,1,3,50,0,9\n",
        "\n\nid,lower,upper,size\n\na,0,2,100\n  \n,,,\nb,1,3,50\n\n",
    ] {
        let results = replay_to_json(trace, &[]);
        let values = ["buffers", "peak_bytes", "peak_step"].map(|name| results[name].clone());
        assert_eq!(values, [2, 150, 1], "{trace:?}");
    }
}

#[test]
fn rejects_invalid_row_with_line_and_cause() {
    for (row, expected_message) in [
        ("b,0,1,-5", "size must be an integer"),
        ("b,0,1,1.000", "size `1.000` could be 1 or 1000"),
        ("b,0,1,1.05E+06", "size must be an integer"),
        ("b,0,1,1.024", "size must be an integer"),
        ("b,0,1,99999999999999999999", "size must be an integer"),
        ("b,,1,5", "lower must be an integer"),
        ("b,1,1,5", "lower (1) must be less than upper (1)"),
        ("b,2,1,5", "lower (2) must be less than upper (1)"),
        ("b,0,1", "the header has 4 fields, but this row has 3"),
        ("b,0,1,1,024", "the header has 4 fields, but this row has 5"),
        ("a,5,6,5", "the id `a` is already used on line 4"),
        ("\"b,0,1,5", "a quote is not closed"),
        ("Total,0,1,5", "this is the total"),
        ("Grand Total,0,1,5", "this is the total"),
        ("SUM:,0,1,5", "this is the total"),
        ("b,0,1,18446744073709551615", "the live bytes overflow"),
        (
            "b,2,3,18446744073709551615",
            "`b` of 18446744073709551615 bytes",
        ),
    ] {
        for line_ending in ["\n", "\r\n", "\r"] {
            let trace =
                format!("\u{feff}\n{HEADER}\na,0,1,5\n\n\n{row}\n").replace('\n', line_ending);
            assert_rejected(trace, &[], &format!("line 7: {expected_message}"));
        }
    }
}

#[test]
fn rejects_invalid_file_with_cause() {
    assert_rejected("", &[], "the file is empty");
    assert_rejected(HEADER, &[], "there is no row");
    assert_rejected(
        "A title\nid;lower;upper;bytes\n",
        &[],
        "line 2: missing column `size`",
    );
    assert_rejected(
        "\nid,lower,upper,size,SIZE\n",
        &[],
        "line 2: duplicate column `size`",
    );
    let utf16 = format!("\u{feff}{}", create_fragmenting_trace());
    let utf16: Vec<_> = utf16.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_rejected(utf16, &[], "UTF-16");
    let scale = ["--scale", &u64::MAX.to_string()];
    assert_rejected(
        format_trace([(0, 1, 2)]),
        &scale,
        "line 2: size 2 times --scale",
    );
}

#[test]
fn applies_alignment_column() {
    for alignment in [1 << 16, 48] {
        let rows = ["a", "b"].map(|id| format!("{id},0,1,65536,{alignment}\n"));
        let trace = "id,lower,upper,size,alignment\n".to_owned() + &rows.concat();
        let simulation = replay_to_json(&trace, &[]);
        let min_capacity = simulation["least_capacity_bytes"].as_u64().unwrap();
        assert_eq!(simulation["peak_bytes"], 2 << 16);
        replay_to_json(&trace, &["--capacity", &min_capacity.to_string()]);
        let too_small = (min_capacity - get_page_bytes()).to_string();
        assert_rejected(&trace, &["--capacity", &too_small], "line 3: `b`");
    }
}

#[test]
fn warns_about_unused_columns() {
    for (column, value) in [("gaps", "1-2"), ("offset", "64"), ("alignment", "left")] {
        let trace = format!("id,lower,upper,size,{column}\na,0,3,100,{value}\nb,1,2,50,\n");
        assert_eq!(replay_to_json(&trace, &[])["peak_bytes"], 150);
        let warning = format!("the column `{column}` is not used");
        assert!(decode_utf8(&run_replay(trace, &[]).stderr).contains(&warning));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn rejects_oversized_file_under_memory_limit() {
    let many_rows = HEADER.to_owned() + &"a\n".repeat(2_000_000);
    for (trace, expected_message) in [
        (",".repeat(50 << 20), "longer than the limit of 1.0 MiB"),
        (many_rows, "2000001 lines need about"),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, trace).unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-c", "ulimit -v 200000 && exec \"$0\" replay \"$1\""]);
        let output = (shell.arg(common::get_command_path()).arg(file.path())).output();
        let message = output.unwrap().stderr;
        assert!(
            decode_utf8(&message).contains(expected_message),
            "{}",
            decode_utf8(&message)
        );
    }
}

#[test]
fn warns_about_incomplete_recording() {
    let output = run_replay("id,lower,upper,part\n2,2,3,100\n", &[]);
    assert!(output.status.success() && decode_utf8(&output.stderr).contains("was killed"));
}

#[test]
fn ignores_text_in_version_2_column() {
    let output = run_replay("id,lower,upper,size,max_segment_bytes\na,0,1,5,none\n", &[]);
    assert!(
        output.status.success()
            && decode_utf8(&output.stderr).contains("`max_segment_bytes` is not used")
    );
}
