//! Processes data that is larger than the arena, one chunk at a time.

use std::fmt;
use std::io::{Read, Write};
use std::ops::Range;
use std::panic::Location;

use bytemuck::Pod;

use crate::arena::Arena;
use crate::buffer::{Buffer, Transfers, compute_size_bytes};
use crate::device::DriverWorkarounds;
use crate::error::{Error, Result};
use crate::opencl::MapMode;

/// The target size of a chunk's input and output together. It is large enough to amortise a
/// launch's overhead, and small enough to be in the processor's cache when the kernel runs.
const TARGET_CHUNK_BYTES: usize = 8 << 20;

/// For smaller chunks, waiting for a map takes longer than copying the data.
const MIN_MAPPED_CHUNK_BYTES: usize = 1 << 20;

/// Limits the number of enqueued commands when the driver does the copies.
const CHUNKS_PER_WAIT: usize = 64;

/// A chunk has at least this many rows for each halo row, if the arena has enough free bytes.
const MIN_ROWS_PER_HALO_ROW: usize = 32;

/// A builder for one pass over data that need not fit the arena, from [`Arena::stream`].
///
/// Each input element produces one output element. Up to two chunks are in flight, so that the
/// host's reads and writes overlap with the device's work. Together they take at most half of the
/// [available](Arena::available) memory, unless the row length or the halo needs more. See [Large
/// data](crate::manual::large_data).
///
/// # Examples
/// ```
/// let arena = clarena::Arena::new(1 << 20)?;
/// let source = "kernel void invert(global const uchar *from, global uchar *to) {
///     to[get_global_id(0)] = 255 - from[get_global_id(0)];
/// }";
/// let kernel = arena.kernel(source, "invert")?;
///
/// let (input, mut output) = (vec![55u8; 4 << 20], vec![0u8; 4 << 20]);
/// arena.stream(4096, 1024).run_slices(&input, &mut output, |chunk| {
///     let launch = arena.launch(&kernel).global([chunk.output.len()]);
///     // SAFETY: without a halo, both buffers have one element for each work-item.
///     unsafe { launch.arg(chunk.input).arg(chunk.output).run() }
/// })?;
/// assert!(output.iter().all(|&value| value == 200));
/// # Ok::<(), clarena::Error>(())
/// ```
#[must_use = "nothing is read until `run`"]
#[doc(alias("out_of_core", "tiling"))]
pub struct Stream<'a> {
    arena: &'a Arena,
    row_count: usize,
    row_len: usize,
    halo: usize,
    progress: Option<Box<dyn FnMut(usize, usize) + 'a>>,
}

impl fmt::Debug for Stream<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (row_count, row_len, halo) = (self.row_count, self.row_len, self.halo);
        write!(f, "Stream({row_count} rows of {row_len}, halo {halo})")
    }
}

/// Consecutive rows of a [`Stream`], which its callback receives and launches kernels on.
/// [`Stream`] has an example.
#[derive(Debug)]
#[non_exhaustive]
pub struct Chunk<'a, In: Pod, Out: Pod> {
    /// The input elements of `input_rows`.
    pub input: &'a Buffer<In>,
    /// The buffer that receives the output elements of `rows`. Its initial contents are
    /// unspecified.
    pub output: &'a mut Buffer<Out>,
    /// The indices of the rows to compute, counted from the start of the stream.
    pub rows: Range<usize>,
    /// `rows` extended by the halo on both sides, and clamped to the stream's rows.
    pub input_rows: Range<usize>,
}

impl Arena {
    /// Returns a [`Stream`] over `row_count` rows of `row_len` elements. A chunk consists of whole
    /// rows, so pass a `row_len` of 1 for one-dimensional data.
    pub fn stream(&self, row_count: usize, row_len: usize) -> Stream<'_> {
        Stream {
            arena: self,
            row_count,
            row_len,
            halo: 0,
            progress: None,
        }
    }
}

impl<'a> Stream<'a> {
    /// Adds `row_count` more rows of input before and after each chunk, for a stencil. The default
    /// is 0.
    pub fn halo(mut self, row_count: usize) -> Self {
        self.halo = row_count.min(self.row_count);
        self
    }

    /// Sets a callback that runs after each chunk. It receives the number of rows written and the
    /// total.
    pub fn on_progress(mut self, progress: impl FnMut(usize, usize) + 'a) -> Self {
        self.progress = Some(Box::new(progress));
        self
    }

    /// Like [`run`](Self::run), but reads from one slice and writes to another.
    ///
    /// # Errors
    /// [`Error::LengthMismatch`] unless both slices have `row_count * row_len` elements, and the
    /// errors of [`run`](Self::run).
    #[track_caller]
    pub fn run_slices<In: Pod, Out: Pod>(
        self,
        input: &[In],
        output: &mut [Out],
        process_chunk: impl FnMut(Chunk<In, Out>) -> Result<()>,
    ) -> Result<()> {
        let expected = self.row_count.saturating_mul(self.row_len);
        if let Some(len) = [input.len(), output.len()]
            .into_iter()
            .find(|&len| len != expected)
        {
            return Err(Error::LengthMismatch { len, expected });
        }
        let (input_row_bytes, output_row_bytes) = (
            compute_size_bytes::<In>(self.row_len)?,
            compute_size_bytes::<Out>(self.row_len)?,
        );
        let chunk_rows = self.choose_chunk_rows(input_row_bytes, output_row_bytes, 2);
        let context = self.arena.get_device_context();
        let is_in_order = context.main_queue.queue.is_in_order();
        let has_small_chunks = chunk_rows < self.row_count
            && chunk_rows.saturating_mul(input_row_bytes.saturating_add(output_row_bytes))
                < MIN_MAPPED_CHUNK_BYTES;
        let can_transfer = is_in_order
            && !(context.main_queue).needs_workaround(DriverWorkarounds::REORDERS_TRANSFERS);
        if has_small_chunks && can_transfer && self.progress.is_none() {
            return self.run_with_transfers(
                input,
                output,
                self.choose_chunk_rows(input_row_bytes, output_row_bytes, 1),
                process_chunk,
            );
        }
        let output: &mut [u8] = bytemuck::cast_slice_mut(output);
        self.run(bytemuck::cast_slice::<In, u8>(input), output, process_chunk)
    }

    /// Reads `input` one chunk at a time, calls `process_chunk` to launch kernels on each, and
    /// writes the results to `output` in order.
    ///
    /// # Errors
    /// The stream stops at the first error, which is one of these:
    /// - An error that `process_chunk` returns.
    /// - [`Error::ShortInput`] if `input` ends before the last row.
    /// - [`Error::Io`] if reading or writing fails.
    /// - [`Error::LengthMismatch`] if `process_chunk` replaces the output buffer with one of
    ///   another length.
    /// - The errors of [`Arena::alloc`], such as [`Error::OutOfMemory`] if one row and its halo do
    ///   not fit.
    /// - The errors of [`Buffer::read`], such as [`Error::DeviceFailed`] if a kernel fails.
    #[track_caller]
    pub fn run<In: Pod, Out: Pod>(
        mut self,
        mut input: impl Read,
        mut output: impl Write,
        mut process_chunk: impl FnMut(Chunk<In, Out>) -> Result<()>,
    ) -> Result<()> {
        let site = Location::caller();
        let input_row_bytes = compute_size_bytes::<In>(self.row_len)?;
        let chunk_rows =
            self.choose_chunk_rows(input_row_bytes, compute_size_bytes::<Out>(self.row_len)?, 2);
        // The rows that the next chunk shares with the previous one, because `input` is read only
        // once.
        let mut overlap = Vec::<In>::new();
        let mut in_flight = None;
        for start in (0..self.row_count).step_by(chunk_rows) {
            let rows = start..self.row_count.min(start.saturating_add(chunk_rows));
            let input_rows = self.add_halo(&rows);
            let (mut input_buffer, mut output_buffer) = loop {
                let input_buffer = self.allocate_rows::<In>(&input_rows, site);
                match input_buffer.and_then(|input_buffer| {
                    Ok((input_buffer, self.allocate_rows::<Out>(&rows, site)?))
                }) {
                    // Only one chunk fits at a time.
                    Err(error) if error.is_out_of_memory() && in_flight.is_some() => {
                        self.write_output_chunk(in_flight.take(), &mut output)?;
                    }
                    buffers => break buffers?,
                }
            };

            let elements = input_buffer.write()?;
            let (copied_elements, new_elements) = elements.split_at_mut(overlap.len());
            copied_elements.copy_from_slice(&overlap);
            input
                .read_exact(bytemuck::cast_slice_mut(new_elements))
                .map_err(Error::annotate_read_error(
                    input_rows.end as u64 * input_row_bytes as u64,
                ))?;
            let next_start = rows.end.saturating_sub(self.halo);
            overlap.clear();
            overlap.extend_from_slice(&elements[(next_start - input_rows.start) * self.row_len..]);

            input_buffer.unmap_on_main_queue()?;
            let end_row = rows.end;
            run_chunk(
                &mut process_chunk,
                (&input_buffer, input_rows),
                (&mut output_buffer, rows),
            )?;
            // The input buffer is mapped too, since a later chunk reuses it. One wait covers both
            // maps.
            input_buffer.prefetch_mapping(MapMode::WriteInvalidate)?;
            output_buffer.prefetch_mapping(MapMode::Read)?;
            self.arena
                .get_device_context()
                .main_queue
                .flush_new_commands()?;
            self.write_output_chunk(
                in_flight.replace((input_buffer, output_buffer, end_row)),
                &mut output,
            )?;
        }
        self.write_output_chunk(in_flight, &mut output)?;
        output
            .flush()
            .map_err(Error::annotate_io_error("write the stream's output"))
    }

    /// Lets the driver copy each chunk in and out, so that the host only enqueues commands and only
    /// one chunk is live.
    #[track_caller]
    fn run_with_transfers<In: Pod, Out: Pod>(
        &self,
        input: &[In],
        mut output: &mut [Out],
        chunk_rows: usize,
        mut process_chunk: impl FnMut(Chunk<In, Out>) -> Result<()>,
    ) -> Result<()> {
        let (site, context) = (Location::caller(), self.arena.get_device_context());
        // SAFETY: `transfers` is a local variable, so it drops when this function returns or
        // unwinds.
        let mut transfers = unsafe { Transfers::new() };
        for (chunk_count, start) in (1usize..).zip((0..self.row_count).step_by(chunk_rows)) {
            let rows = start..self.row_count.min(start.saturating_add(chunk_rows));
            let (input_rows, is_last) = (self.add_halo(&rows), rows.end == self.row_count);
            let input_buffer = self.allocate_rows::<In>(&input_rows, site)?;
            let mut output_buffer = self.allocate_rows::<Out>(&rows, site)?;
            let source = &input[input_rows.start * self.row_len..][..input_buffer.len()];
            transfers.upload(bytemuck::cast_slice(source), input_buffer.get_view())?;
            run_chunk(
                &mut process_chunk,
                (&input_buffer, input_rows),
                (&mut output_buffer, rows),
            )?;
            let target = output
                .split_off_mut(..output_buffer.len())
                .unwrap_or_default();
            transfers.download(output_buffer.get_view(), bytemuck::cast_slice_mut(target))?;
            if is_last || chunk_count.is_multiple_of(CHUNKS_PER_WAIT) {
                transfers
                    .wait()
                    .map_err(|error| context.annotate_error(error))?;
            }
        }
        Ok(())
    }

    fn add_halo(&self, rows: &Range<usize>) -> Range<usize> {
        rows.start.saturating_sub(self.halo)..self.row_count.min(rows.end.saturating_add(self.halo))
    }

    fn allocate_rows<T: Pod>(
        &self,
        rows: &Range<usize>,
        site: &'static Location,
    ) -> Result<Buffer<T>> {
        let len = rows.len().saturating_mul(self.row_len);
        Ok(self
            .arena
            .alloc_with_call_site(len, 0, site)?
            .label("stream chunk"))
    }

    /// Chooses the rows for each chunk if `chunk_count` chunks are live at once. The result is at
    /// least 1, so if one row does not fit, its allocation returns the error.
    fn choose_chunk_rows(
        &self,
        input_row_bytes: usize,
        output_row_bytes: usize,
        chunk_count: usize,
    ) -> usize {
        let row_bytes = input_row_bytes.saturating_add(output_row_bytes).max(1);
        let halo_bytes = self.halo.saturating_mul(2).saturating_mul(input_row_bytes);
        let available_bytes = self.arena.available();
        let count_rows = |bytes: usize| bytes.saturating_sub(halo_bytes) / row_bytes;
        // Chunks that are mostly halo are very slow, so they may take more of the arena instead.
        let max_rows = match count_rows(available_bytes / 2 / chunk_count) {
            rows if rows > 2 * self.halo.min(usize::MAX / 2) => rows,
            _ => count_rows(available_bytes / 8 * 7 / chunk_count),
        };
        let target_rows =
            (TARGET_CHUNK_BYTES / row_bytes).max(self.halo.saturating_mul(MIN_ROWS_PER_HALO_ROW));
        target_rows.min(max_rows).max(1)
    }

    /// Writes a chunk's results to `output`. Its input buffer is kept until then, so that it is
    /// idle when it is reused.
    fn write_output_chunk<In: Pod, Out: Pod>(
        &mut self,
        in_flight: Option<(Buffer<In>, Buffer<Out>, usize)>,
        output: &mut impl Write,
    ) -> Result<()> {
        let Some((_input, output_buffer, end_row)) = in_flight else {
            return Ok(());
        };
        let bytes = bytemuck::cast_slice(output_buffer.read()?);
        output
            .write_all(bytes)
            .map_err(Error::annotate_io_error("write the stream's output"))?;
        if let Some(progress) = &mut self.progress {
            progress(end_row, self.row_count);
        }
        Ok(())
    }
}

/// Fails if `process_chunk` replaces the output with a buffer of another length.
fn run_chunk<In: Pod, Out: Pod>(
    process_chunk: impl FnOnce(Chunk<In, Out>) -> Result<()>,
    (input, input_rows): (&Buffer<In>, Range<usize>),
    (output, rows): (&mut Buffer<Out>, Range<usize>),
) -> Result<()> {
    let expected = output.len();
    process_chunk(Chunk {
        input,
        output: &mut *output,
        rows,
        input_rows,
    })?;
    let len = output.len();
    (len == expected).ok_or(Error::LengthMismatch { len, expected })
}
