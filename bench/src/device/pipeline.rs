//! Frames of varying size. The host fills and launches each frame, and then reads the previous one.

use std::cell::LazyCell;
use std::time::Duration;

use anyhow::Result;
use clarena::{Arena, Buffer, Kernel};

use super::frames::verify_frame;
use super::mapped::MappedBuffer;
use super::raw::Driver;
use super::{KIB, MIB, counts, create_sibling_arena, format_size};
use crate::harness::{BenchmarkCase, Harness, Target};

const SOURCE: &str = "
    kernel void add(global uint *xs, uint n) { xs[get_global_id(0)] += n; }
    kernel void sum(global const uint *xs, global uint *ys, uint n) {
        ys[get_global_id(0)] = xs[get_global_id(0)] + n;
    }";

/// The bytes of successive frames.
type Cycle = [usize; 5];

const CYCLES: [Cycle; 4] = [
    [4 * KIB, 16 * KIB, 8 * KIB, 32 * KIB, 12 * KIB],
    [128 * KIB, 512 * KIB, 256 * KIB, MIB, 384 * KIB],
    [2 * MIB, 8 * MIB, 4 * MIB, 16 * MIB, 6 * MIB],
    [4 * KIB, 8 * MIB, 64 * KIB, MIB, 16 * KIB],
];

#[derive(Clone, Copy)]
enum Output {
    InPlace,
    /// In a second buffer, so that the input is dropped while the device still needs it.
    SeparateBuffer,
}

struct Fixture {
    /// Holds the context that the rows' arenas share.
    base_arena: Arena,
    driver: Driver,
    add_kernel: Kernel,
    sum_kernel: Kernel,
}

pub fn run(harness: &Harness) -> Result<()> {
    let fixture = LazyCell::new(Fixture::new);
    for (title, output) in [
        ("Frames a frame behind, in place", Output::InPlace),
        (
            "Frames a frame behind, input dropped",
            Output::SeparateBuffer,
        ),
    ] {
        let mut table = harness
            .create_table(title, Target::EachRow(Target::WITHIN_TEN_PERCENT))
            .with_note(&counts::format_pass_note(CYCLES[0].len(), "frames"))
            .with_duration_per_case(Duration::from_millis(600));
        for cycle in CYCLES {
            let name = format!(
                "{} to {}",
                format_size(cycle[0]),
                format_size(get_max_bytes(cycle))
            );
            table.measure_row(&name, || {
                Ok(vec![
                    fixture.create_arena_case(cycle, output)?,
                    fixture.create_mapped_case(cycle, output),
                ])
            })?;
        }
        table.print();
    }
    Ok(())
}

fn get_max_bytes(cycle: Cycle) -> usize {
    cycle.into_iter().fold(0, usize::max)
}

/// Returns a pass that calls `run_frame` with each frame's element count.
fn create_pass(cycle: Cycle, mut run_frame: impl FnMut(usize)) -> impl FnMut() -> usize {
    move || {
        cycle.iter().for_each(|bytes| run_frame(bytes / 4));
        cycle.len()
    }
}

impl Fixture {
    fn new() -> Self {
        let base_arena = Arena::new(MIB).unwrap();
        Self {
            driver: Driver::from_arena(&base_arena),
            add_kernel: base_arena.kernel(SOURCE, "add").unwrap(),
            sum_kernel: base_arena.kernel(SOURCE, "sum").unwrap(),
            base_arena,
        }
    }

    fn create_arena_case(&self, cycle: Cycle, output: Output) -> Result<BenchmarkCase<'_>> {
        let arena = create_sibling_arena(&self.base_arena, 256 * MIB)?;
        let (case_arena, mut previous_result) = (arena.clone(), None);
        let run_frame = move |len| {
            let result_buffer = self.launch(&case_arena, len, output).unwrap();
            self.driver.flush();
            if let Some(result) = previous_result.replace(result_buffer) {
                verify_frame(result.read().unwrap());
            }
        };
        Ok(counts::create_arena_case(
            &arena,
            create_pass(cycle, run_frame),
        ))
    }

    /// Fills and launches a frame, and returns the buffer that its result will be in.
    fn launch(&self, arena: &Arena, len: usize, output: Output) -> Result<Buffer<u32>> {
        let mut xs = arena.alloc::<u32>(len)?;
        xs.write()?.fill(1);
        let mut ys = None;
        let launch = match output {
            Output::InPlace => arena.launch(&self.add_kernel).arg(&mut xs),
            Output::SeparateBuffer => arena
                .launch(&self.sum_kernel)
                .arg(&xs)
                .arg(ys.insert(arena.alloc(len)?)),
        };
        // SAFETY: one work-item for each element.
        unsafe { launch.arg(2u32).global([len]).run() }?;
        Ok(ys.unwrap_or(xs))
    }

    /// Double buffering, with buffers that are sized for the largest frame.
    fn create_mapped_case(&self, cycle: Cycle, output: Output) -> BenchmarkCase<'_> {
        let driver = &self.driver;
        let create_buffer = || MappedBuffer::new(driver, get_max_bytes(cycle));
        let create_set = || {
            (
                create_buffer(),
                matches!(output, Output::SeparateBuffer).then(create_buffer),
            )
        };
        let (mut sets, mut previous_len) = ([create_set(), create_set()], None);
        let run_frame = move |len| {
            let (xs, ys) = &mut sets[0];
            xs.wait_for_mapping()[..len].fill(1);
            match ys {
                None => driver.launch(&self.add_kernel, xs.unmap(), 2, len),
                Some(ys) => {
                    driver.launch_on_buffers(&self.sum_kernel, &[xs.unmap(), ys.unmap()], 2, len)
                }
            }
            xs.enqueue_map();
            ys.iter_mut().for_each(MappedBuffer::enqueue_map);
            driver.flush();

            sets.swap(0, 1);
            let (xs, ys) = &mut sets[0];
            if let Some(len) = previous_len.replace(len) {
                verify_frame(&ys.as_mut().unwrap_or(xs).wait_for_mapping()[..len]);
            }
        };
        counts::create_warmed_up_case("stay mapped", create_pass(cycle, run_frame))
    }
}
