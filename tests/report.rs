//! Memory reports and statistics.

mod common;

use common::*;

#[test]
fn lists_live_buffers_by_label_and_call_site_largest_first() {
    let arena = create_arena(MIB);
    let label = "a \"quoted\"\nname";
    let _small = arena.zeroed::<f32>(25).unwrap().label(label);
    let (_unlabelled, line) = ([(); 3].map(|()| arena.sub_buffer(5000).unwrap()), line!());
    drop(arena.sub_buffer(9000).unwrap().label("dropped"));
    let _reused = arena.sub_buffer(9000).unwrap();

    let report = arena.report();
    let rows: Vec<_> = report
        .holdings
        .iter()
        .map(|holding| (holding.label.as_deref(), holding.buffers, holding.bytes))
        .collect();
    assert_eq!(
        rows,
        [(None, 3, 15_000), (None, 1, 9000), (Some(label), 1, 100)]
    );
    assert!(
        report.holdings[0]
            .site
            .starts_with(&format!("{}:{line}:", file!()))
    );
    assert!(report.holdings[2].site.starts_with(file!()));
    assert_eq!(report.to_string().lines().count(), 4);

    let json: serde_json::Value = serde_json::from_str(&report.to_json()).unwrap();
    assert_eq!(json["holdings"][2]["label"], label);
    assert_eq!(json["stats"]["live"], 24_100);
}

#[test]
fn out_of_memory_error_names_leaking_call_site() {
    let arena = create_arena(MIB);
    let error = loop {
        match arena.sub_buffer(MIB / 4) {
            Ok(buffer) => std::mem::forget(buffer.label("scratch")),
            Err(error) => break error.to_string(),
        }
    };
    assert!(
        error.contains(&format!("in 4 buffers \"scratch\" from {}:", file!())),
        "{error}"
    );
}

#[test]
fn resets_peak_to_live_bytes() {
    let arena = create_arena(MIB);
    let _live = arena.sub_buffer(100).unwrap();
    drop(arena.sub_buffer(9000).unwrap());
    assert_eq!(arena.stats().peak, 9100);
    arena.reset_peak();
    assert_eq!(arena.stats().peak, 100);
    drop(arena.sub_buffer(50).unwrap());
    assert_eq!(arena.stats().peak, 150);
}

#[test]
fn counts_imports_until_driver_releases_them() {
    let arena = create_arena(MIB);
    let import = import_filled_buffer(&arena, MIB / 4, 1);
    let (stats, is_copied) = (arena.stats(), !import.is_zero_copy());
    assert_eq!(
        (stats.imported, stats.driver_copies),
        (MIB, usize::from(is_copied) * MIB)
    );
    drop(import);
    wait_until(|| arena.stats().imported + arena.stats().driver_copies == 0);
}
