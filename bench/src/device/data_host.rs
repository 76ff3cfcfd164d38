//! Host-only operations: growing a vector, creating an arena, and reading its statistics.

use std::cell::OnceCell;
use std::hint::black_box;
use std::time::Duration;

use anyhow::Result;
use clarena::{Arena, ArenaVec, Builder};

use super::{KIB, MIB, format_size};
use crate::harness::{BenchmarkCase, Harness, Target};

const CHUNK: [u32; 256] = [7; 256];

pub fn run(harness: &Harness) -> Result<()> {
    let arena = OnceCell::new();
    let arena = || arena.get_or_init(|| Arena::new(256 * MIB).unwrap());
    measure_appends(
        harness,
        "Data pushed",
        1.0 / 1.5,
        arena,
        |xs, len| (0..len).for_each(|x| xs.push(x).unwrap()),
        |xs, len| (0..len).for_each(|x| xs.push(x)),
    )?;
    measure_appends(
        harness,
        "Data extended from an iterator",
        0.9,
        arena,
        |xs, len| xs.extend(0..len).unwrap(),
        |xs, len| xs.extend(0..len),
    )?;
    let list_chunks = |len| (0..len).step_by(CHUNK.len()).map(|_| black_box(&CHUNK[..]));
    measure_appends(
        harness,
        "Data extended by 1 KiB slices",
        1.0 / 1.5,
        arena,
        |xs, len| list_chunks(len).for_each(|chunk| xs.extend_from_slice(chunk).unwrap()),
        |xs, len| list_chunks(len).for_each(|chunk| xs.extend_from_slice(chunk)),
    )?;
    measure_interleaved_growth(harness, arena)?;
    measure_arena_creation(harness, arena)?;
    measure_stats(harness, arena)
}

/// Key-value caches that grow round-robin by one page each, until the arena is full.
fn measure_interleaved_growth<'a>(harness: &Harness, arena: impl Fn() -> &'a Arena) -> Result<()> {
    const TOKEN: [u32; 1024] = [7; 1024];
    const VECTOR_COUNT: usize = 64;
    let table = harness.create_table("Data in vectors that grow together", Target::None);
    let mut table =
        table.with_note("An operation appends 4 KiB. The baseline appends as many to `Vec`s.");
    table.measure_row("64 vectors in 256 MiB", || {
        let arena = arena();
        let fill = move || {
            let mut caches: Vec<_> = (0..VECTOR_COUNT).map(|_| arena.vec()).collect();
            (0..)
                .take_while(|index| {
                    caches[index % VECTOR_COUNT]
                        .extend_from_slice(&TOKEN)
                        .is_ok()
                })
                .count()
        };
        let token_count = fill();
        let percent = 100 * token_count * size_of_val(&TOKEN) / arena.stats().capacity;
        Ok(vec![
            BenchmarkCase::new("clarena", fill)
                .with_metrics(move |_| vec![("Data", format!("{percent}%"))]),
            BenchmarkCase::new("Vec", move || {
                let mut caches = vec![Vec::new(); VECTOR_COUNT];
                (0..token_count)
                    .for_each(|index| caches[index % VECTOR_COUNT].extend_from_slice(&TOKEN));
                black_box(caches);
                token_count
            }),
        ])
    })?;
    table.print();
    Ok(())
}

fn measure_arena_creation<'a>(harness: &Harness, arena: impl Fn() -> &'a Arena) -> Result<()> {
    let mut table = harness.create_table(
        "Growth from nothing: creating and dropping an arena",
        Target::None,
    );
    table.measure_row("growing, against a fixed capacity of 1 MiB", || {
        let create_case = |name, builder: Builder| {
            let builder = builder.queue(arena().queue().clone());
            BenchmarkCase::new(name, move || {
                black_box(builder.clone().build().unwrap());
                1
            })
        };
        Ok(vec![
            create_case("growing", Arena::growing_builder()),
            create_case("fixed", Arena::builder(MIB)),
        ])
    })?;
    table.print();
    Ok(())
}

/// Each operation grows a vector from empty to the row's size, and drops it.
fn measure_appends<'a>(
    harness: &Harness,
    title: &str,
    min_speed_up: f64,
    arena: impl Fn() -> &'a Arena,
    append_to_arena_vec: impl Fn(&mut ArenaVec<u32>, u32),
    append_to_vec: impl Fn(&mut Vec<u32>, u32),
) -> Result<()> {
    let table = harness.create_table(title, Target::EachRow(min_speed_up));
    let mut table = table.with_duration_per_case(Duration::from_millis(300));
    for bytes in [16 * KIB, MIB, 64 * MIB] {
        let len = (bytes / size_of::<u32>()) as u32;
        table.measure_row(&format_size(bytes), || {
            Ok(vec![
                BenchmarkCase::new("clarena", || {
                    let mut xs = arena().vec();
                    append_to_arena_vec(&mut xs, black_box(len));
                    assert_eq!(black_box(xs.read().unwrap()).len(), len as usize);
                    1
                }),
                BenchmarkCase::new("Vec", || {
                    let mut xs = Vec::new();
                    append_to_vec(&mut xs, black_box(len));
                    assert_eq!(black_box(&xs[..]).len(), len as usize);
                    1
                }),
            ])
        })?;
    }
    table.print();
    Ok(())
}

/// Without an arena, a program would query the OS for its memory use.
fn measure_stats<'a>(harness: &Harness, arena: impl Fn() -> &'a Arena) -> Result<()> {
    let mut table = harness.create_table("Data counted by stats()", Target::EachRow(1.0));
    for buffer_count in [10, 10_000] {
        table.measure_row(&format!("{buffer_count} live buffers"), || {
            let arena = arena();
            let buffers = (0..buffer_count).map(|_| arena.sub_buffer(4 * KIB));
            let buffers = buffers.collect::<Result<Vec<_>, _>>()?;
            Ok(vec![
                BenchmarkCase::new("clarena", move || {
                    assert_eq!(arena.stats().live_buffers, buffers.len());
                    1
                }),
                BenchmarkCase::new("/proc/self/statm", || {
                    black_box(std::fs::read("/proc/self/statm").unwrap());
                    1
                }),
            ])
        })?;
    }
    table.print();
    Ok(())
}
