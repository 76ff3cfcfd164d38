//! Frames: the host fills a buffer, a kernel adds to it, and the host reads it.

use std::cell::OnceCell;
use std::time::Duration;

use anyhow::Result;
use clarena::{Arena, Kernel};

use super::mapped::MappedBuffer;
use super::raw::{Driver, RawBuffer};
use super::{KIB, MIB, format_size};
use crate::harness::{BenchmarkCase, Harness, Target};

const SOURCE: &str = "kernel void add(global uint *xs, uint n) { xs[get_global_id(0)] += n; }";
const WITHIN_TEN_PERCENT: Target = Target::EachRow(Target::WITHIN_TEN_PERCENT);

struct Fixture {
    arena: Arena,
    driver: Driver,
    add_kernel: Kernel,
}

type BaselineFactory = for<'a> fn(&'a Fixture, usize) -> BenchmarkCase<'a>;

pub fn run(harness: &Harness) -> Result<()> {
    let fixture = OnceCell::new();
    let fixture = || fixture.get_or_init(Fixture::new);
    let tables: [(&str, Target, &[usize], BaselineFactory); 3] = [
        (
            "Frames against pooled copies",
            Target::EachRow(2.5),
            &[8 * MIB, 64 * MIB],
            Fixture::create_pool_case,
        ),
        (
            "Frames against a fresh buffer",
            Target::EachRow(8.0),
            &[64 * MIB],
            Fixture::create_fresh_buffer_case,
        ),
        (
            "Frames against hand-written zero-copy",
            WITHIN_TEN_PERCENT,
            &[4 * KIB, 256 * KIB, 8 * MIB, 64 * MIB],
            Fixture::create_mapped_case,
        ),
    ];
    for (title, target, sizes, create_baseline) in tables {
        let mut table = harness
            .create_table(title, target)
            .with_duration_per_case(Duration::from_millis(600));
        for &bytes in sizes {
            table.measure_row(&format_size(bytes), || {
                Ok(vec![
                    fixture().create_arena_case(bytes / 4),
                    create_baseline(fixture(), bytes / 4),
                ])
            })?;
        }
        table.print();
    }

    let table = harness.create_table("Launches", WITHIN_TEN_PERCENT);
    let mut table = table.with_duration_per_case(Duration::from_millis(600));
    for launch_count in [16, 256] {
        table.measure_row(&format!("{launch_count}, then a wait"), || {
            Ok(fixture().create_launch_cases(launch_count))
        })?;
    }
    table.print();
    Ok(())
}

/// Verifies a frame's result, and returns its operation count, which is 1.
pub fn verify_frame(result: &[u32]) -> usize {
    assert_eq!((result[0], result[result.len() - 1]), (3, 3));
    1
}

impl Fixture {
    fn new() -> Self {
        let arena = Arena::new(256 * MIB).unwrap();
        Self {
            driver: Driver::from_arena(&arena),
            add_kernel: arena.kernel(SOURCE, "add").unwrap(),
            arena,
        }
    }

    fn create_arena_case(&self, len: usize) -> BenchmarkCase<'_> {
        BenchmarkCase::new("clarena", move || {
            let mut xs = self.arena.alloc::<u32>(len).unwrap();
            xs.write().unwrap().fill(1);
            let launch = self.arena.launch(&self.add_kernel).arg(&mut xs).arg(2u32);
            // SAFETY: one work-item for each element.
            unsafe { launch.global([len]).run() }.unwrap();
            verify_frame(xs.read().unwrap())
        })
    }

    fn run_frame_with_copies(&self, buffer: &RawBuffer, host: &mut [u32]) -> usize {
        let len = host.len();
        host.fill(1);
        self.driver.run_with_copies(buffer, host, || {
            self.driver.launch(&self.add_kernel, buffer, 2, len)
        });
        verify_frame(host)
    }

    /// An ideal pool: every request is a hit, and the lookup costs nothing.
    fn create_pool_case(&self, len: usize) -> BenchmarkCase<'_> {
        let (buffer, mut host) = (self.driver.create_buffer(4 * len), vec![0; len]);
        BenchmarkCase::new("pool", move || {
            self.run_frame_with_copies(&buffer, &mut host)
        })
    }

    fn create_fresh_buffer_case(&self, len: usize) -> BenchmarkCase<'_> {
        let mut host = vec![0; len];
        BenchmarkCase::new("fresh buffer", move || {
            self.run_frame_with_copies(&self.driver.create_buffer(4 * len), &mut host)
        })
    }

    fn create_mapped_case(&self, len: usize) -> BenchmarkCase<'_> {
        let mut xs = MappedBuffer::new(&self.driver, 4 * len);
        BenchmarkCase::new("stay mapped", move || {
            xs.wait_for_mapping().fill(1);
            self.driver.launch(&self.add_kernel, xs.unmap(), 2, len);
            verify_frame(xs.wait_for_mapping())
        })
    }

    fn create_launch_cases(&self, launch_count: usize) -> Vec<BenchmarkCase<'_>> {
        let mut xs = self.arena.alloc::<u32>(1024).unwrap();
        let buffer = self.driver.create_buffer(4096);
        vec![
            BenchmarkCase::new("clarena", move || {
                for _ in 0..launch_count {
                    let launch = self.arena.launch(&self.add_kernel).arg(&mut xs).arg(2u32);
                    // SAFETY: the first element exists.
                    unsafe { launch.global([1]).run() }.unwrap();
                }
                self.driver.finish();
                launch_count
            }),
            BenchmarkCase::new("raw calls", move || {
                (0..launch_count).for_each(|_| self.driver.launch(&self.add_kernel, &buffer, 2, 1));
                self.driver.finish();
                launch_count
            }),
        ]
    }
}
