//! Ways to prepare a kernel's input: streaming, importing, slicing, zeroing, copying and filling.

use std::cell::OnceCell;
use std::fs::File;
use std::hint::black_box;
use std::io::{Read, Seek, Write};
use std::time::Duration;

use anyhow::Result;
use clarena::{Arena, Arg, Buffer, Kernel, bytemuck};

use super::raw::Driver;
use super::{KIB, MIB, create_sibling_arena, format_size};
use crate::harness::{BenchmarkCase, Harness, Target};

const SOURCE: &str = "
    kernel void add(global uint *xs, uint n) { xs[get_global_id(0)] += n; }
    kernel void scale(global const uint *xs, global uint *ys) {
        ys[get_global_id(0)] = 3 * xs[get_global_id(0)];
    }
    kernel void touch(global const volatile uint *xs, uint stride) {
        (void)xs[get_global_id(0) * stride];
    }";
const WORD_BYTES: usize = size_of::<u32>();
const SMALL_AND_LARGE_BYTES: [usize; 2] = [4 * KIB, 64 * MIB];

struct Fixture {
    arena: Arena,
    driver: Driver,
    add_kernel: Kernel,
    scale_kernel: Kernel,
    touch_kernel: Kernel,
}

/// Creates a row's cases for a size in bytes.
type CaseFactory = for<'a> fn(&'a Fixture, usize) -> Result<Vec<BenchmarkCase<'a>>>;

pub fn run(harness: &Harness) -> Result<()> {
    let fixture = OnceCell::new();
    let tables: [(&str, f64, [usize; 2], CaseFactory); 6] = [
        (
            "Data streamed",
            0.8,
            [MIB, 128 * MIB],
            Fixture::create_stream_cases,
        ),
        (
            "Data imported from a file",
            1.0,
            [64 * KIB, 128 * MIB],
            Fixture::create_import_cases,
        ),
        (
            "Data sliced and launched on",
            0.9,
            SMALL_AND_LARGE_BYTES,
            Fixture::create_slice_cases,
        ),
        (
            "Data zeroed",
            0.9,
            SMALL_AND_LARGE_BYTES,
            Fixture::create_zeroed_cases,
        ),
        (
            "Data copied from a slice",
            0.9,
            SMALL_AND_LARGE_BYTES,
            Fixture::create_copy_cases,
        ),
        (
            "Data filled",
            0.9,
            SMALL_AND_LARGE_BYTES,
            Fixture::create_fill_cases,
        ),
    ];
    for (title, target, sizes, create_cases) in tables {
        let table = harness.create_table(title, Target::EachRow(target));
        let mut table = table.with_duration_per_case(Duration::from_millis(300));
        for bytes in sizes {
            table.measure_row(&format_size(bytes), || {
                create_cases(fixture.get_or_init(Fixture::new), bytes)
            })?;
        }
        table.print();
    }
    Ok(())
}

/// Creates a case in which each sample is one call of `operation`.
fn create_single_operation_case<'a>(
    name: &str,
    mut operation: impl FnMut() -> Result<()> + 'a,
) -> BenchmarkCase<'a> {
    BenchmarkCase::new(name, move || operation().map(|()| 1).unwrap())
}

impl Fixture {
    fn new() -> Self {
        let arena = Arena::new(256 * MIB).unwrap();
        let kernel = |name| arena.kernel(SOURCE, name).unwrap();
        Self {
            driver: Driver::from_arena(&arena),
            add_kernel: kernel("add"),
            scale_kernel: kernel("scale"),
            touch_kernel: kernel("touch"),
            arena,
        }
    }

    fn launch_scale(&self, xs: &Buffer<u32>, ys: &mut Buffer<u32>) -> clarena::Result<()> {
        let launch = self.arena.launch(&self.scale_kernel).global([ys.len()]);
        // SAFETY: the buffers are equally long, with one work-item for each element.
        unsafe { launch.arg(xs).arg(ys).run() }
    }

    /// # Safety
    /// `kernel` takes `buffer` and `value`, and stays in bounds with `item_count` work-items.
    unsafe fn launch<'a>(
        &'a self,
        kernel: &'a Kernel,
        buffer: impl Into<Arg<'a>>,
        value: u32,
        item_count: usize,
    ) -> Result<()> {
        let launch = self.arena.launch(kernel).arg(buffer).arg(value);
        // SAFETY: `kernel` takes these two arguments, and `item_count` work-items stay within
        // `buffer`.
        Ok(unsafe { launch.global([item_count]).run() }?)
    }

    /// Streams one host slice to another, through an arena of half the input's size.
    fn create_stream_cases(&self, bytes: usize) -> Result<Vec<BenchmarkCase<'_>>> {
        let (small_arena, len) = (
            create_sibling_arena(&self.arena, bytes / 2)?,
            bytes / WORD_BYTES,
        );
        let vectors = || (vec![1u32; len], vec![0u32; len]);
        let ((input, mut output), (whole_input, mut whole_output)) = (vectors(), vectors());
        Ok(vec![
            create_single_operation_case("clarena", move || {
                let stream = small_arena.stream(len, 1);
                stream.run_slices(&input, &mut output, |chunk| {
                    self.launch_scale(chunk.input, chunk.output)
                })?;
                assert_eq!(output[len - 1], 3);
                Ok(())
            }),
            create_single_operation_case("whole-data arena", move || {
                let mut ys = self.arena.alloc(len)?;
                self.launch_scale(&self.arena.from_slice(&whole_input)?, &mut ys)?;
                whole_output.copy_from_slice(ys.read()?);
                assert_eq!(whole_output[len - 1], 3);
                Ok(())
            }),
        ])
    }

    /// Loads a file from the page cache, and waits for a kernel that reads from every page.
    fn create_import_cases(&self, bytes: usize) -> Result<Vec<BenchmarkCase<'_>>> {
        let (stride, page_count) = ((4 * KIB / WORD_BYTES) as u32, bytes / (4 * KIB));
        let mut file: File = tempfile::tempfile()?;
        file.write_all(&vec![1; bytes])?;
        let imported_file = file.try_clone()?;
        Ok(vec![
            create_single_operation_case("clarena", move || {
                // SAFETY: nothing writes the file any more, and the kernel only reads its pages.
                unsafe {
                    let words = self.arena.import_file::<u32>(&imported_file, ..)?;
                    self.launch(&self.touch_kernel, &words, stride, page_count)?;
                    self.driver.finish();
                }
                Ok(())
            }),
            create_single_operation_case("read into a driver buffer", move || {
                let buffer = self.driver.create_buffer(bytes);
                let host = self.driver.map(&buffer);
                file.rewind()?;
                // SAFETY: the buffer is mapped.
                file.read_exact(bytemuck::cast_slice_mut(unsafe { &mut *host }))?;
                self.driver.unmap(&buffer, host);
                self.driver
                    .launch(&self.touch_kernel, &buffer, stride, page_count);
                self.driver.finish();
                Ok(())
            }),
        ])
    }

    /// Launches one work-item on each slice of a buffer, and then waits.
    fn create_slice_cases(&self, bytes: usize) -> Result<Vec<BenchmarkCase<'_>>> {
        let slice_count = (bytes / self.arena.alignment()).min(16);
        let (mut xs, driver_buffer) = (
            self.arena.alloc::<u32>(bytes / WORD_BYTES)?,
            self.driver.create_buffer(bytes),
        );
        let len = xs.len() / slice_count;
        Ok(vec![
            BenchmarkCase::new("clarena", move || {
                for index in 0..slice_count {
                    let slice = xs.slice_mut(index * len..(index + 1) * len).unwrap();
                    // SAFETY: the first element exists.
                    unsafe { self.launch(&self.add_kernel, slice, 1, 1) }.unwrap();
                }
                self.driver.finish();
                slice_count
            }),
            BenchmarkCase::new("clCreateSubBuffer", move || {
                for index in 0..slice_count {
                    let sub_buffer =
                        driver_buffer.create_sub_buffer(index * len * WORD_BYTES, len * WORD_BYTES);
                    self.driver.launch(&self.add_kernel, &sub_buffer, 1, 1);
                }
                self.driver.finish();
                slice_count
            }),
        ])
    }

    /// Creates a buffer, and waits for a kernel on it.
    fn create_zeroed_cases(&self, bytes: usize) -> Result<Vec<BenchmarkCase<'_>>> {
        Ok(vec![
            create_single_operation_case("clarena", move || {
                self.launch_and_wait(self.arena.zeroed(bytes / WORD_BYTES)?)
            }),
            create_single_operation_case("create and fill", move || {
                let buffer = self.driver.create_buffer(bytes);
                self.driver.fill(&buffer, 0);
                self.driver.launch(&self.add_kernel, &buffer, 1, 1);
                self.driver.finish();
                Ok(())
            }),
        ])
    }

    /// Creates a buffer, and waits for a kernel on it.
    fn create_copy_cases(&self, bytes: usize) -> Result<Vec<BenchmarkCase<'_>>> {
        let (arena_input, driver_input) = (
            vec![1u32; bytes / WORD_BYTES],
            vec![1u32; bytes / WORD_BYTES],
        );
        Ok(vec![
            create_single_operation_case("clarena", move || {
                self.launch_and_wait(self.arena.from_slice(&arena_input)?)
            }),
            create_single_operation_case("CL_MEM_COPY_HOST_PTR", move || {
                let buffer = self.driver.create_from_slice(black_box(&driver_input));
                self.driver.launch(&self.add_kernel, &buffer, 1, 1);
                self.driver.finish();
                Ok(())
            }),
        ])
    }

    fn launch_and_wait(&self, mut xs: Buffer<u32>) -> Result<()> {
        // SAFETY: the first element exists.
        unsafe { self.launch(&self.add_kernel, &mut xs, 1, 1) }?;
        self.driver.finish();
        Ok(())
    }

    /// Also waits for a kernel on the buffer, because a small fill does not use the arena's queue.
    fn create_fill_cases(&self, bytes: usize) -> Result<Vec<BenchmarkCase<'_>>> {
        let (mut xs, buffer) = (
            self.arena.alloc::<u32>(bytes / WORD_BYTES)?,
            self.driver.create_buffer(bytes),
        );
        Ok(vec![
            create_single_operation_case("clarena", move || {
                xs.fill(7)?;
                // SAFETY: the first element exists.
                unsafe { self.launch(&self.add_kernel, &mut xs, 1, 1) }?;
                self.driver.finish();
                Ok(())
            }),
            create_single_operation_case("clEnqueueFillBuffer", move || {
                self.driver.fill(&buffer, 7);
                self.driver.launch(&self.add_kernel, &buffer, 1, 1);
                self.driver.finish();
                Ok(())
            }),
        ])
    }
}
