//! `CLARENA_TRACE` records the library's buffers.

mod common;

use std::fs;

use common::*;

/// Runs `program` in a child process with tracing enabled, and returns each trace's file name and
/// rows. Returns `None` in the child.
fn record_traces(program: impl FnOnce()) -> Option<Vec<(String, String)>> {
    let temp_directory = tempfile::tempdir().unwrap();
    let path = temp_directory.path().join("trace.csv");
    fs::write(&path, "an older and much longer trace\n".repeat(50)).unwrap();
    let output = get_subprocess_output(&[("CLARENA_TRACE", path.to_str().unwrap())], program)?;
    assert!(output.status.success(), "{output:?}");
    let files = fs::read_dir(path.parent().unwrap()).unwrap().map(|entry| {
        let entry = entry.unwrap();
        let text = fs::read_to_string(entry.path()).unwrap();
        (
            entry.file_name().into_string().unwrap(),
            normalize_rows(&text),
        )
    });
    let mut files: Vec<_> = files.collect();
    files.sort();
    Some(files)
}

fn create_trace_entry(name: &str, rows: &str) -> (String, String) {
    (name.to_owned(), rows.to_owned())
}

/// The rows without their padding, and without the columns of version 2 where those are empty.
fn normalize_rows(text: &str) -> String {
    let mut lines = text.lines();
    let header = "id,lower,upper,size,mapped_file_bytes,max_segment_bytes";
    assert_eq!(lines.next(), Some(header));
    let rows = lines.enumerate().map(|(index, line)| {
        let (row, max_segment_bytes) = line.rsplit_once(',').unwrap();
        assert_eq!(index == 0, max_segment_bytes.parse::<usize>().is_ok());
        let numbers = row
            .split_terminator(',')
            .map(|field| field.trim().parse::<u64>().unwrap().to_string());
        numbers.collect::<Vec<_>>().join(",") + "\n"
    });
    rows.collect()
}

#[test]
fn writes_one_row_per_allocation_and_one_file_per_arena() {
    require_host_pointers(&clarena::default_device().unwrap());
    let Some(files) = record_traces(|| {
        let (first, second) = (create_arena(MIB), create_heap_builder(MIB).build().unwrap());
        let _live_buffer = create_filled_buffer(&first, 25, 1);
        (0..2).for_each(|_| drop(first.sub_buffer(5000).unwrap()));
        drop(import_filled_buffer(&first, 1024, 1));
        assert!(first.sub_buffer(2 * MIB).is_err());
        drop(second.alloc_aligned::<u8>(10, 2 * get_page_size()).unwrap());
    }) else {
        return;
    };
    let expected = [
        create_trace_entry("trace.2.csv", &format!("1,1,2,{}\n", get_page_size() + 10)),
        create_trace_entry("trace.csv", "1,1,6,100\n2,2,3,5000\n3,4,5,5000\n"),
    ];
    assert_eq!(files, expected);
}

#[test]
fn records_disjoint_lifetimes_for_in_place_growth() {
    let Some(files) = record_traces(|| {
        let mut vector = create_arena(32 * MIB).vec::<u8>();
        vector.reserve(4 * MIB).unwrap();
        vector.reserve(8 * MIB).unwrap();
    }) else {
        return;
    };
    let rows = format!("1,1,2,{}\n2,3,4,{}\n", 4 * MIB, 8 * MIB);
    assert_eq!(files, [create_trace_entry("trace.csv", &rows)]);
}

#[test]
fn ends_leaked_buffer_lifetime_at_exit() {
    let leak_buffer = || std::mem::forget(create_arena(MIB).sub_buffer(100).unwrap());
    if let Some(files) = record_traces(leak_buffer) {
        assert_eq!(files, [create_trace_entry("trace.csv", "1,1,2,100\n")]);
    }
}

#[test]
#[cfg(unix)]
fn keeps_rows_of_live_buffers_after_abrupt_exit() {
    let Some(files) = record_traces(|| {
        let arena = create_arena(MIB);
        let _live = arena.sub_buffer(5000).unwrap();
        // Enough rows to cross several pages of the file.
        (0..1000).for_each(|_| drop(arena.sub_buffer(100).unwrap()));
        // SAFETY: `_exit` takes no pointer. Like a fatal signal, it runs no exit handler.
        unsafe { libc::_exit(0) }
    }) else {
        return;
    };
    let freed_rows: String = (1..=1000)
        .map(|index| format!("{},{},{},100\n", index + 1, 2 * index, 2 * index + 1))
        .collect();
    assert_eq!(files[0].1, format!("1,1,9999999999,5000\n{freed_rows}"));
}

#[test]
fn records_loaded_file_whether_imported_or_copied() {
    let Some(files) = record_traces(|| {
        let weights = tempfile::tempfile().unwrap();
        weights.set_len(MIB as u64).unwrap();
        let arena = create_arena(MIB);
        // SAFETY: the file is private to this test, which does not modify it again.
        let _loaded = unsafe { arena.load_file::<u8>(&weights, ..) }.unwrap();
        drop(arena.sub_buffer(arena.stats().imported.min(1)).unwrap());
    }) else {
        return;
    };
    let [imported_rows, copied_rows] = [
        format!("1,1,4,0,{MIB}\n2,2,3,1\n"),
        format!("1,1,2,{MIB}\n"),
    ];
    assert!(
        [imported_rows, copied_rows].contains(&files[0].1),
        "{files:?}"
    );
}
