//! `sub_buffer` and its drop, against `clCreateBuffer` and its release.

use std::collections::VecDeque;
use std::hint::black_box;
use std::iter::repeat_with;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use clarena::{Arena, Buffer, DeviceInfo};

use super::counts::{self, DRIVER_CASE_NAME};
use super::raw::{Driver, RawBuffer};
use super::{KIB, MIB, create_sibling_arena, format_size};
use crate::harness::{BenchmarkCase, Harness, Target};

const BATCH_SIZE: usize = 64;

pub fn run(harness: &Harness, device: &DeviceInfo, seed: u64) -> Result<()> {
    let arena = Arena::new(512 * MIB)?;
    measure_repeating_sizes(harness, &arena, if device.is_cpu { 2.0 } else { 40.0 })?;
    measure_two_threads(harness, &arena)?;
    // A CPU driver's buffer has no memory until it is used, so there only the rows with writes have
    // a target.
    if !device.is_cpu {
        return measure_unique_sizes(harness, &arena, Target::EachRow(2.0), seed);
    }
    measure_unique_sizes(harness, &arena, Target::None, seed)?;
    measure_unique_sizes_with_writes(harness, &arena, seed)?;
    measure_fresh_pages(harness, &arena)
}

fn repeat_operation<T>(count: usize, mut operation: impl FnMut() -> T) -> usize {
    (0..count).for_each(|_| drop(black_box(operation())));
    count
}

fn measure_repeating_sizes(harness: &Harness, arena: &Arena, target: f64) -> Result<()> {
    let driver = &Driver::from_arena(arena);
    let mut table = harness
        .create_table("Requests of repeating sizes", Target::EachRow(target))
        .with_note(&counts::format_pass_note(BATCH_SIZE, "requests"));
    for bytes in [64, 4 * KIB, MIB, 256 * MIB] {
        table.measure_row(&format_size(bytes), || {
            let use_arena = move || arena.sub_buffer(black_box(bytes)).unwrap();
            Ok(vec![
                counts::create_arena_case(arena, move || repeat_operation(BATCH_SIZE, use_arena)),
                counts::create_driver_case(BATCH_SIZE, move || {
                    repeat_operation(BATCH_SIZE, || driver.create_buffer(bytes))
                }),
            ])
        })?;
    }
    table.print();
    Ok(())
}

fn measure_two_threads(harness: &Harness, arena: &Arena) -> Result<()> {
    /// Large enough to make the cost of spawning a thread negligible.
    const REQUESTS_PER_THREAD: usize = 50_000;
    fn run_on_two_threads<T>(operation: impl Fn() -> T + Sync) -> usize {
        thread::scope(|scope| {
            scope.spawn(|| repeat_operation(REQUESTS_PER_THREAD, &operation));
            2 * repeat_operation(REQUESTS_PER_THREAD, &operation)
        })
    }
    let driver = &Driver::from_arena(arena);
    let mut table = harness
        .create_table("Requests from two threads", Target::EachRow(2.0))
        .with_note(&counts::format_pass_note(
            2 * REQUESTS_PER_THREAD,
            "requests",
        ));
    for bytes in [64, MIB] {
        table.measure_row(&format_size(bytes), || {
            Ok(vec![
                counts::create_arena_case(arena, move || {
                    run_on_two_threads(|| arena.sub_buffer(bytes).unwrap())
                }),
                counts::create_driver_case(2 * REQUESTS_PER_THREAD, move || {
                    run_on_two_threads(|| driver.create_buffer(bytes))
                }),
            ])
        })?;
    }
    table.print();
    Ok(())
}

/// Generates sizes from `min_bytes`, a power of two, to twice that. No size repeats until all have
/// been used.
fn create_unique_size_generator(min_bytes: usize, seed: u64) -> impl FnMut() -> usize {
    // An odd step reaches every size. The golden ratio keeps consecutive sizes far apart.
    let step = (min_bytes as f64 * 0.618_034) as usize | 1;
    let mut offset = seed as usize % min_bytes;
    move || {
        offset = (offset + step) % min_bytes;
        min_bytes + offset
    }
}

fn list_small_sizes(count: usize) -> impl Iterator<Item = usize> + Clone {
    (0..count).map(|index| 64 + index % 1000)
}

fn create_small_buffers(
    arena: &Arena,
    driver: &Driver,
    count: usize,
) -> Result<(Vec<Buffer>, Vec<RawBuffer>)> {
    let sizes = list_small_sizes(count);
    let arena_buffers = sizes.clone().map(|bytes| arena.sub_buffer(bytes));
    Ok((
        arena_buffers.collect::<Result<_, _>>()?,
        sizes.map(|bytes| driver.create_buffer(bytes)).collect(),
    ))
}

/// Returns a function that drops the oldest of `count` buffers, and then creates another.
fn create_rotation<T>(count: usize, mut create: impl FnMut() -> T) -> impl FnMut() {
    let mut live: VecDeque<_> = (0..count).map(|_| create()).collect();
    move || {
        live.pop_front();
        live.push_back(create());
    }
}

fn measure_unique_sizes(
    harness: &Harness,
    base_arena: &Arena,
    target: Target,
    seed: u64,
) -> Result<()> {
    const LIVE_COUNT: usize = 8;
    /// Large enough to include the releases that the arena batches.
    const REQUESTS_PER_PASS: usize = 4096;
    let driver = &Driver::from_arena(base_arena);
    let pass_note = counts::format_pass_note(REQUESTS_PER_PASS, "requests");
    let mut table = harness
        .create_table("Requests of sizes that never repeat", target)
        .with_note(&format!(
            "{LIVE_COUNT} are live, in twice the peak. {pass_note}"
        ))
        .with_duration_per_case(Duration::from_millis(500));
    for (min_bytes, small_count) in [(64 * KIB, 0), (MIB, 0), (16 * MIB, 0), (64 * KIB, 100_000)] {
        let name = format!(
            "from {}, with {small_count} small live",
            format_size(min_bytes)
        );
        table.measure_row(&name, || {
            let sizes: Vec<_> = repeat_with(create_unique_size_generator(min_bytes, seed))
                .take(REQUESTS_PER_PASS)
                .collect();
            let live_sums = sizes.windows(LIVE_COUNT).map(|live| live.iter().sum());
            let peak_bytes =
                live_sums.fold(0, usize::max) + list_small_sizes(small_count).sum::<usize>();
            let arena = create_sibling_arena(base_arena, 2 * peak_bytes)?;
            let (arena_buffers, driver_buffers) =
                create_small_buffers(&arena, driver, small_count)?;
            let (case_arena, mut next_size) =
                (arena.clone(), create_unique_size_generator(min_bytes, seed));
            let mut use_arena = create_rotation(LIVE_COUNT, move || {
                case_arena.sub_buffer(next_size()).unwrap()
            });
            let mut next_size = create_unique_size_generator(min_bytes, seed);
            let mut use_driver =
                create_rotation(LIVE_COUNT, move || driver.create_buffer(next_size()));
            Ok(vec![
                counts::create_arena_case(&arena, move || {
                    black_box(&arena_buffers);
                    repeat_operation(REQUESTS_PER_PASS, &mut use_arena)
                }),
                counts::create_driver_case(REQUESTS_PER_PASS, move || {
                    black_box(&driver_buffers);
                    repeat_operation(REQUESTS_PER_PASS, &mut use_driver)
                }),
            ])
        })?;
    }
    table.print();
    Ok(())
}

fn measure_unique_sizes_with_writes(
    harness: &Harness,
    base_arena: &Arena,
    seed: u64,
) -> Result<()> {
    let driver = &Driver::from_arena(base_arena);
    let mut table = harness
        .create_table(
            "Requests of sizes that never repeat, written",
            Target::EachRow(2.0),
        )
        .with_duration_per_case(Duration::from_millis(500));
    for (min_bytes, live_count) in [(MIB, 0), (8 * MIB, 0), (32 * MIB, 0), (MIB, 100_000)] {
        table.measure_row(
            &format!("from {}, {live_count} live", format_size(min_bytes)),
            || {
                let arena = create_sibling_arena(base_arena, 256 * MIB)?;
                let (arena_buffers, driver_buffers) =
                    create_small_buffers(&arena, driver, live_count)?;
                let (mut next_arena_len, mut next_driver_len) = (
                    create_unique_size_generator(min_bytes / 4, seed),
                    create_unique_size_generator(min_bytes / 4, seed),
                );
                let batch_size = 128 * MIB / min_bytes;
                Ok(vec![
                    BenchmarkCase::new("clarena", move || {
                        black_box(&arena_buffers);
                        repeat_operation(batch_size, || {
                            arena
                                .alloc::<u32>(next_arena_len())
                                .unwrap()
                                .write()
                                .unwrap()
                                .fill(1)
                        })
                    }),
                    BenchmarkCase::new(DRIVER_CASE_NAME, move || {
                        black_box(&driver_buffers);
                        repeat_operation(batch_size, || {
                            create_and_write(driver, 4 * next_driver_len())
                        })
                    }),
                ])
            },
        )?;
    }
    table.print();
    Ok(())
}

fn create_and_write(driver: &Driver, bytes: usize) {
    let buffer = driver.create_buffer(bytes);
    let host = driver.map(&buffer);
    // SAFETY: the buffer is mapped.
    unsafe { (*host).fill(1) };
    driver.unmap(&buffer, host);
}

/// Frees every other block of a full arena, and requests the free bytes as one buffer. Only that
/// request and its write are timed.
fn measure_fresh_pages(harness: &Harness, base_arena: &Arena) -> Result<()> {
    let driver = &Driver::from_arena(base_arena);
    let title = "Requests that need fresh pages, written";
    let mut table = harness.create_table(title, Target::EachRow(1.0));
    for block_bytes in [MIB, 64 * KIB] {
        table.measure_row(
            &format!("128 MiB from free ranges of {}", format_size(block_bytes)),
            || {
                let use_arena = move || {
                    let arena = create_sibling_arena(base_arena, 256 * MIB).unwrap();
                    let blocks = (0..256 * MIB / block_bytes).map(|_| {
                        let mut buffer = arena.sub_buffer(block_bytes).unwrap();
                        buffer.write().unwrap().fill(1);
                        buffer
                    });
                    let live_blocks: Vec<_> =
                        blocks.collect::<Vec<_>>().into_iter().step_by(2).collect();
                    let start = Instant::now();
                    let mut large = arena.alloc::<u32>(128 * MIB / 4).unwrap();
                    large.write().unwrap().fill(1);
                    let time = start.elapsed();
                    drop(live_blocks);
                    time
                };
                let use_driver = move || {
                    create_and_write(driver, 128 * MIB);
                    driver.finish();
                    1
                };
                Ok(vec![
                    BenchmarkCase::with_own_timer("clarena", use_arena),
                    BenchmarkCase::new(DRIVER_CASE_NAME, use_driver),
                ])
            },
        )?;
    }
    table.print();
    Ok(())
}
