//! Frames in images: the host fills one, a kernel reads it and writes another, and the host reads
//! the result.

use std::ptr::null_mut;
use std::time::Duration;

use anyhow::Result;
use clarena::opencl3::kernel::ExecuteKernel;
use clarena::opencl3::memory::*;
use clarena::opencl3::types::{CL_FALSE, CL_TRUE};
use clarena::{Arena, Kernel};
use memmap2::MmapMut;

use super::MIB;
use crate::harness::{BenchmarkCase, Harness, Target};

const SOURCE: &str = "kernel void brighten(read_only image2d_t from, write_only image2d_t to) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imageui(to, at, read_imageui(from, at) + 1);
}";

const GREY: u32 = 0x0101_0101;

pub fn run(harness: &Harness) -> Result<()> {
    for (title, target, is_copied) in [
        ("Images against copies", 2.0, true),
        (
            "Images against hand-written zero-copy",
            Target::WITHIN_TEN_PERCENT,
            false,
        ),
    ] {
        let table = harness.create_table(title, Target::EachRow(target));
        let mut table = table.with_duration_per_case(Duration::from_millis(1500));
        for size in [[256, 256], [3840, 2160]] {
            table.measure_row(&format!("{} by {}", size[0], size[1]), || {
                let arena = Arena::new(128 * MIB)?;
                let baseline = if is_copied {
                    create_copy_case(&arena, size)?
                } else {
                    create_mapped_case(&arena, size)?
                };
                Ok(vec![create_arena_case(arena, size)?, baseline])
            })?;
        }
        table.print();
    }
    Ok(())
}

fn create_arena_case(arena: Arena, size: [usize; 2]) -> Result<BenchmarkCase<'static>> {
    let brighten = arena.kernel(SOURCE, "brighten")?;
    let run_frame = move || -> Result<()> {
        let mut input = arena.image::<u32>(size, CL_RGBA, CL_UNSIGNED_INT8)?;
        let mut output = arena.image::<u32>(size, CL_RGBA, CL_UNSIGNED_INT8)?;
        input.write()?.into_buf().fill(GREY);
        let launch = arena.launch(&brighten).arg(&input).arg(&mut output);
        // SAFETY: one work-item for each pixel.
        unsafe { launch.global(size).run() }?;
        verify_pixels(output.read()?.buf());
        Ok(())
    };
    Ok(BenchmarkCase::new("clarena", move || {
        run_frame().unwrap();
        1
    }))
}

/// Reuses two images that the driver allocated, with a copy in each direction.
fn create_copy_case(arena: &Arena, size: [usize; 2]) -> Result<BenchmarkCase<'static>> {
    let (brighten, queue) = (arena.kernel(SOURCE, "brighten")?, arena.queue().clone());
    let [mut input, output] = [(); 2].map(|()| RawImage::create_driver_image(arena, size));
    let mut host = vec![0u32; size[0] * size[1]];
    Ok(BenchmarkCase::new("write and read", move || {
        host.fill(GREY);
        let (origin, extent, pixels) = ([0; 3], [size[0], size[1], 1], host.as_mut_ptr().cast());
        let (origin, extent) = (origin.as_ptr(), extent.as_ptr());
        // SAFETY: the vector has every pixel, and the read blocks.
        unsafe {
            (queue.enqueue_write_image(&mut input, CL_FALSE, origin, extent, 0, 0, pixels, &[]))
                .unwrap();
            launch_brighten(&brighten, &queue, [&input, &output], size);
            (queue.enqueue_read_image(&output, CL_TRUE, origin, extent, 0, 0, pixels, &[]))
                .unwrap();
        }
        verify_pixels(&host);
        1
    }))
}

/// Uses two images on host memory, which are unmapped only while the kernel runs.
fn create_mapped_case(arena: &Arena, size: [usize; 2]) -> Result<BenchmarkCase<'static>> {
    let (brighten, queue) = (arena.kernel(SOURCE, "brighten")?, arena.queue().clone());
    let [mut input, mut output] = [(); 2].map(|()| RawImage::from_host_pages(arena, size));
    input.map(&queue, CL_TRUE);
    output.map(&queue, CL_TRUE);
    Ok(BenchmarkCase::new("stay mapped", move || {
        input.get_pixels().fill(GREY);
        input.unmap(&queue);
        output.unmap(&queue);
        launch_brighten(&brighten, &queue, [&input.image, &output.image], size);
        input.map(&queue, CL_FALSE);
        output.map(&queue, CL_TRUE);
        verify_pixels(output.get_pixels());
        1
    }))
}

type Queue = clarena::opencl3::command_queue::CommandQueue;

fn launch_brighten(kernel: &Kernel, queue: &Queue, images: [&Image; 2], size: [usize; 2]) {
    // SAFETY: one work-item for each pixel.
    unsafe {
        let mut launch = ExecuteKernel::new(kernel);
        let launch = launch.set_arg(images[0]).set_arg(images[1]);
        launch
            .set_global_work_sizes(&size)
            .enqueue_nd_range(queue)
            .unwrap();
    }
}

fn verify_pixels(pixels: &[u32]) {
    assert_eq!([pixels[0], pixels[pixels.len() - 1]], [2 * GREY; 2]);
}

/// A zero-copy image, as a program would write it without clarena.
pub struct RawImage {
    pub image: Image,
    _buffer: Option<Buffer<u8>>,
    pages: MmapMut,
    size: [usize; 2],
}

impl RawImage {
    fn create_driver_image(arena: &Arena, size: [usize; 2]) -> Image {
        create_image(arena, 0, size, null_mut(), null_mut())
    }

    /// Creates the image from a buffer if the driver supports that. The width must need no padding.
    pub fn from_host_pages(arena: &Arena, size: [usize; 2]) -> Self {
        let mut pages = MmapMut::map_anon(4 * size[0] * size[1]).unwrap();
        #[cfg(target_os = "linux")]
        pages.advise(memmap2::Advice::HugePage).unwrap();
        let (host, extensions) = (
            pages.as_mut_ptr().cast(),
            arena.device().device.extensions(),
        );
        let buffer = extensions
            .unwrap()
            .contains("image2d_from_buffer")
            .then(|| {
                // SAFETY: the pages are dropped last.
                unsafe { Buffer::create(arena.context(), CL_MEM_USE_HOST_PTR, pages.len(), host) }
                    .unwrap()
            });
        Self {
            image: match &buffer {
                Some(buffer) => create_image(arena, 0, size, buffer.get(), null_mut()),
                None => create_image(arena, CL_MEM_USE_HOST_PTR, size, null_mut(), host),
            },
            _buffer: buffer,
            pages,
            size,
        }
    }

    pub fn get_pixels(&mut self) -> &mut [u32] {
        clarena::bytemuck::cast_slice_mut(&mut self.pages)
    }

    pub fn map(&mut self, queue: &Queue, is_blocking: u32) -> clarena::opencl3::event::Event {
        let (origin, extent) = ([0; 3], [self.size[0], self.size[1], 1]);
        let (flags, mut pitches, mut mapped_pointer) =
            (CL_MAP_READ | CL_MAP_WRITE, (0, 0), null_mut());
        let (origin, extent, image) = (origin.as_ptr(), extent.as_ptr(), &self.image);
        // SAFETY: `origin`, `extent` and the output pointers are valid for the duration of the
        // call.
        let event = unsafe {
            queue.enqueue_map_image(
                image,
                is_blocking,
                flags,
                origin,
                extent,
                &mut pitches.0,
                &mut pitches.1,
                &mut mapped_pointer,
                &[],
            )
        };
        assert_eq!(mapped_pointer, self.pages.as_mut_ptr().cast());
        event.unwrap()
    }

    pub fn unmap(&mut self, queue: &Queue) {
        // SAFETY: the image is mapped at the start of `pages`, as `map` asserts.
        unsafe {
            queue.enqueue_unmap_mem_object(self.image.get(), self.pages.as_mut_ptr().cast(), &[])
        }
        .unwrap();
    }
}

fn create_image(
    arena: &Arena,
    flags: u64,
    [image_width, image_height]: [usize; 2],
    buffer: clarena::opencl3::types::cl_mem,
    host: *mut std::ffi::c_void,
) -> Image {
    let format = cl_image_format {
        image_channel_order: CL_RGBA,
        image_channel_data_type: CL_UNSIGNED_INT8,
    };
    let description = cl_image_desc {
        image_type: CL_MEM_OBJECT_IMAGE2D,
        image_width,
        image_height,
        buffer,
        // SAFETY: the remaining fields are integers, for which 0 is the default.
        ..unsafe { std::mem::zeroed() }
    };
    // SAFETY: `host` is null, or points to memory for every pixel that outlives the image.
    unsafe { Image::create(arena.context(), flags, &format, &description, host) }.unwrap()
}
