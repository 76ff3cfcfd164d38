//! Images have the same hazard tracking, capacity accounting and reuse as buffers.

mod common;

use clarena::{Arena, Arg, Backing, Error, Image, Kernel, LaunchFault};
use common::*;
use opencl3::memory::*;

type Pixel = [u8; 4];

const SOURCE: &str = "
    kernel void mirror(read_only image2d_t source, sampler_t sampler, write_only image2d_t target) {
        int2 position = (int2)(get_global_id(0), get_global_id(1));
        // For x = 0 this is one pixel past the edge, so the sampler's addressing mode applies.
        int2 opposite = (int2)(get_image_width(source) - position.x, position.y);
        write_imageui(target, position, read_imageui(source, sampler, opposite));
    }";

struct Fixture {
    arena: Arena,
    mirror: Kernel,
    sampler: Sampler,
}

fn compute_pattern_pixel(x: usize, y: usize, seed: u8) -> Pixel {
    [x as u8, y as u8, (x >> 8) as u8, seed]
}

impl Fixture {
    fn new(builder: clarena::Builder) -> Self {
        let arena = builder.build().unwrap();
        require_images(arena.device());
        keep_alive_on_zink_26(&arena);
        let (addressing_mode, filter_mode) = (CL_ADDRESS_CLAMP_TO_EDGE, CL_FILTER_NEAREST);
        Self {
            mirror: arena.kernel(SOURCE, "mirror").unwrap(),
            sampler: Sampler::create(arena.context(), 0, addressing_mode, filter_mode).unwrap(),
            arena,
        }
    }

    fn create_image(&self, size: [usize; 2]) -> Image<Pixel> {
        self.arena.image(size, CL_RGBA, CL_UNSIGNED_INT8).unwrap()
    }

    fn create_pattern_image(&self, size: [usize; 2], seed: u8) -> Image<Pixel> {
        let mut image = self.create_image(size);
        for (y, row) in image.write().unwrap().rows_mut().enumerate() {
            (row.iter_mut().enumerate())
                .for_each(|(x, pixel)| *pixel = compute_pattern_pixel(x, y, seed));
        }
        image
    }

    fn mirror_image(&self, source: &Image<Pixel>) -> Image<Pixel> {
        let size = [source.width(), source.height()];
        let mut target = self.create_image(size);
        let launch = self.arena.launch(&self.mirror).arg(source);
        let launch = launch.arg(Arg::sampler(&self.sampler)).arg(&mut target);
        // SAFETY: there is one work-item for each pixel.
        unsafe { launch.global(size).local([1, 1]).run() }.unwrap();
        target
    }
}

#[track_caller]
fn assert_mirrored(image: &Image<Pixel>, seed: u8) {
    let (rows, width) = (image.read().unwrap(), image.width());
    assert_eq!((rows.width(), rows.height()), (width, image.height()));
    for (y, row) in rows.rows().enumerate() {
        for (x, pixel) in row.iter().enumerate() {
            assert_eq!(
                *pixel,
                compute_pattern_pixel((width - x).min(width - 1), y, seed),
                "pixel ({x}, {y})"
            );
        }
    }
}

#[test]
fn round_trips_any_width_in_every_arena_configuration() {
    let create_default_builder = || create_builder(4 * MIB);
    let other_builders =
        [Backing::Heap, Backing::Driver].map(|backing| create_default_builder().backing(backing));
    for builder in [
        create_default_builder(),
        create_default_builder().guards(true),
        create_default_builder().lazy(true),
    ]
    .into_iter()
    .chain(other_builders)
    {
        let fixture = Fixture::new(builder);
        let available_bytes = fixture.arena.available();
        let mut neighbour = create_filled_buffer(&fixture.arena, 5000, 7);
        for (seed, size) in (0..).zip([[1, 1], [333, 17], [64, 64], [333, 17]]) {
            assert_mirrored(
                &fixture.mirror_image(&fixture.create_pattern_image(size, seed)),
                seed,
            );
        }
        assert_all_equal(&mut neighbour, 7);
        drop(neighbour);
        assert_eq!(fixture.arena.available(), available_bytes);
        fixture
            .arena
            .sub_buffer(available_bytes)
            .unwrap()
            .write()
            .unwrap()
            .fill(1);
    }
}

#[test]
fn reports_whether_image_is_zero_copy() {
    let fixture = Fixture::new(create_heap_builder(MIB));
    let extensions = fixture.arena.device().device.extensions().unwrap();
    let mut image = fixture.create_pattern_image([64, 4], 1);
    // See reproductions/zink_buffer_image.c.
    let expects_zero_copy = extensions.contains("cl_khr_image2d_from_buffer")
        && is_device_zero_copy()
        && !is_zink_26(fixture.arena.device());
    assert_eq!(image.is_zero_copy(), expects_zero_copy);

    let first_pixel = image.write().unwrap().into_buf().as_mut_ptr();
    assert_mirrored(&fixture.mirror_image(&image), 1);
    if image.is_zero_copy() {
        // SAFETY: the image is live and idle. The write deliberately bypasses the mapping.
        unsafe { first_pixel.add(63).write_volatile([9; 4]) };
        assert_eq!(
            fixture.mirror_image(&image).read().unwrap()[(0usize, 0usize)],
            [9; 4]
        );
    } else if !is_device_zero_copy() {
        report_skip("the rejection of a copied image: this device copies buffers too");
    } else {
        let strict_arena = create_heap_builder(MIB)
            .require_zero_copy(true)
            .build()
            .unwrap();
        let result = strict_arena.image::<Pixel>([4, 4], CL_RGBA, CL_UNSIGNED_INT8);
        assert!(matches!(result, Err(Error::Image { .. })));
    }
}

#[test]
fn write_waits_for_kernel_that_reads_image() {
    let fixture = Fixture::new(create_builder(MIB));
    let (mut source, blocking_event) = (
        fixture.create_pattern_image([50, 50], 1),
        BlockingEvent::block_queue(&fixture.arena, fixture.arena.queue()),
    );
    let target = fixture.mirror_image(&source);
    assert!(!source.is_ready().unwrap());
    std::thread::scope(|scope| {
        let _completes_on_drop = blocking_event;
        spawn_blocked(scope, || source.write().unwrap().buf_mut().fill([0; 4]));
    });
    assert_mirrored(&target, 1);
}

#[test]
fn counts_images_in_capacity_and_reports() {
    let fixture = Fixture::new(create_builder(MIB));
    let _frame = fixture.create_image([256, 768]).label("frame");
    let report = fixture.arena.report();
    assert_eq!(
        (report.stats.live, fixture.arena.available()),
        (768 * KIB, 256 * KIB)
    );
    assert_eq!(report.holdings[0].label.as_deref(), Some("frame"));
    let result = fixture
        .arena
        .image::<Pixel>([256, 257], CL_RGBA, CL_UNSIGNED_INT8);
    assert!(matches!(result, Err(Error::OutOfMemory { .. })));
}

#[test]
fn image_loop_with_varying_buffers_stops_creating_segments() {
    const PASS_COUNT: u64 = 30;
    for builder in [create_builder(16 * MIB), create_heap_builder(16 * MIB)] {
        let fixture = Fixture::new(builder);
        let mut lens = (1..).map(|index| 200_000 + index % 977 * 1024);
        let mut run_pass = || {
            for size in [[100, 30], [30, 100]] {
                let _scratch = create_filled_buffer(&fixture.arena, lens.next().unwrap(), 1);
                assert_mirrored(
                    &fixture.mirror_image(&fixture.create_pattern_image(size, 1)),
                    1,
                );
            }
        };
        (0..60).for_each(|_| run_pass());
        let warm_segment_count = fixture.arena.stats().parents;
        (0..PASS_COUNT).for_each(|_| run_pass());
        // On a device that copies, each buffer of a new size creates a segment. No image does.
        let expected_count = if fixture.arena.is_zero_copy() {
            0
        } else {
            2 * PASS_COUNT
        };
        let stats = fixture.arena.stats();
        assert_eq!(
            stats.parents - warm_segment_count,
            expected_count,
            "{stats:?}"
        );
    }
}

#[test]
fn counts_driver_copy_of_image() {
    require_images(&clarena::default_device().unwrap());
    let arena = create_heap_builder(4 * MIB).build().unwrap();
    let image = arena
        .image::<[u8; 4]>([512, 512], CL_RGBA, CL_UNORM_INT8)
        .unwrap();
    assert_eq!(
        arena.stats().driver_copies,
        usize::from(!image.is_zero_copy()) * MIB
    );
    drop(image);
    wait_until(|| arena.trim().is_ok() && arena.stats().driver_copies == 0);
}

#[test]
fn reports_invalid_image_parameters_and_arguments() {
    let fixture = Fixture::new(create_builder(MIB));
    for (size, channel_order, channel_type, expected_text) in [
        (
            [0, 4],
            CL_RGBA,
            CL_UNORM_INT8,
            "the device allows 1 by 1 to",
        ),
        ([4, usize::MAX], CL_RGBA, CL_UNORM_INT8, "the device allows"),
        (
            [4, 4],
            CL_RGBA,
            CL_FLOAT,
            "16 bytes, but the Rust type has 4",
        ),
        (
            [4, 4],
            CL_UNORM_INT8,
            CL_RGBA,
            "is not a known image format",
        ),
    ] {
        let error = fixture
            .arena
            .image::<Pixel>(size, channel_order, channel_type)
            .unwrap_err();
        assert!(error.to_string().contains(expected_text), "{error}");
    }
    let (image, buffer) = (
        fixture.create_image([4, 4]),
        create_filled_buffer(&fixture.arena, 16, 0),
    );
    for (last_argument, expected_text) in [
        (Arg::from(&image), "as `&mut`"),
        (Arg::from(&buffer), "an `Image`"),
    ] {
        let launch = fixture.arena.launch(&fixture.mirror).arg(&image);
        let launch = launch
            .arg(Arg::sampler(&fixture.sampler))
            .arg(last_argument);
        // SAFETY: validation rejects the launch, so no kernel runs.
        let error = unsafe { launch.global([4, 4]).run() }.unwrap_err();
        let Error::Launch {
            fault: LaunchFault::ArgumentKind { expected, .. },
            ..
        } = error
        else {
            panic!("{error}");
        };
        assert!(expected.contains(expected_text), "{expected}");
    }
}

#[test]
fn host_write_after_read_reaches_device() {
    require_images(&clarena::default_device().unwrap());
    let arena = create_arena(MIB);
    for value in 1..5 {
        let mut image = arena.image::<u32>([9, 9], CL_RGBA, CL_UNORM_INT8).unwrap();
        image.write().unwrap().into_buf().fill(value);
        drop(image.lend(arena.queue()).unwrap());
        assert!(image.read().unwrap().pixels().all(|pixel| pixel == value));
    }
}

#[test]
fn preserves_rows_of_narrow_images_on_driver_backing() {
    require_images(&clarena::default_device().unwrap());
    let arena = create_builder(MIB)
        .backing(clarena::Backing::Driver)
        .build()
        .unwrap();
    for size in [[1, 4], [7, 8]] {
        let mut image = (arena.image::<[u32; 4]>(size, CL_RGBA, CL_UNSIGNED_INT32)).unwrap();
        image
            .write()
            .unwrap()
            .rows_mut()
            .for_each(|row| row.fill([7; 4]));
        drop(image.lend(arena.queue()).unwrap());
        assert!(image.read().unwrap().pixels().all(|pixel| pixel == [7; 4]));
    }
}

/// An import's owner that sends a copy of its bytes when it is dropped.
struct ReportingFrame(memmap2::MmapMut, std::sync::mpsc::Sender<Vec<u8>>);

impl AsMut<[u8]> for ReportingFrame {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for ReportingFrame {
    fn drop(&mut self) {
        self.1.send(self.0.to_vec()).unwrap();
    }
}

#[test]
fn imports_padded_frames() {
    const PADDING: u8 = 0xee;
    let (fixture, [width, height]) = (Fixture::new(create_builder(4 * MIB)), [1000, 64]);
    for row_pitch in [4096, 4004, 8192] {
        let (sender, receiver) = std::sync::mpsc::channel();
        let [source, mut target] = [1, 2].map(|seed| {
            let mut bytes = memmap2::MmapMut::map_anon(row_pitch * height).unwrap();
            bytes.fill(PADDING);
            for (y, row) in bytes.chunks_mut(row_pitch).enumerate() {
                let pixels = row.as_chunks_mut().0[..width].iter_mut();
                pixels
                    .enumerate()
                    .for_each(|(x, pixel)| *pixel = compute_pattern_pixel(x, y, seed));
            }
            let frame = ReportingFrame(bytes, sender.clone());
            (fixture.arena.import_image::<Pixel>(
                frame,
                [width, height],
                row_pitch,
                CL_RGBA,
                CL_UNSIGNED_INT8,
            ))
            .unwrap()
        });
        if row_pitch == 4096 {
            assert_eq!(
                source.is_zero_copy(),
                fixture.create_image([8, 8]).is_zero_copy() && is_device_zero_copy()
            );
        }
        assert_mirrored(&fixture.mirror_image(&source), 1);
        assert_eq!(source.read().unwrap().stride(), row_pitch / 4);

        let launch = fixture.arena.launch(&fixture.mirror).arg(&source);
        let launch = launch.arg(Arg::sampler(&fixture.sampler)).arg(&mut target);
        // SAFETY: there is one work-item for each pixel.
        unsafe { launch.global([width, height]).local([1, 1]).run() }.unwrap();
        drop(target);
        let bytes = receiver.recv().unwrap();
        for (y, row) in bytes.chunks(row_pitch).enumerate() {
            assert_eq!(
                row[4 * (width - 1)..][..4],
                compute_pattern_pixel(1, y, 1),
                "row {y} of pitch {row_pitch}"
            );
            assert!(row[4 * width..].iter().all(|&byte| byte == PADDING));
        }
        drop(source);
        receiver.recv().unwrap();
    }
}

#[test]
fn image_import_checks_pitch_and_length() {
    require_images(&clarena::default_device().unwrap());
    let arena = create_arena(MIB);
    let import = |row_pitch| {
        (arena.import_image::<Pixel>(vec![0; 4096], [10, 8], row_pitch, CL_RGBA, CL_UNSIGNED_INT8))
            .unwrap_err()
    };
    for row_pitch in [0, 36, 42] {
        let message = import(row_pitch).to_string();
        assert!(
            message.contains(&format!("row_pitch of {row_pitch} bytes")),
            "{message}"
        );
    }
    assert!(matches!(
        import(1024),
        Error::OutOfRange {
            end: 8192,
            len: 4096,
            ..
        }
    ));
}
