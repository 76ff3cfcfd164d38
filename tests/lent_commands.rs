//! Every `clEnqueue…` command that takes a memory object gives the same result on a lent handle as
//! on a plain one.

mod common;

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use cl3::command_queue::*;
use clarena::{Arena, Buffer, Kernel};
use common::*;
use opencl_sys::*;
use opencl3::command_queue::CommandQueue;
use opencl3::event::Event;
use opencl3::memory::{Buffer as PlainBuffer, ClMem, Image as PlainImage};

/// The commands access this many bytes at the start of a buffer. It is also the size of an image.
const OPERAND_BYTES: usize = 1024;
const EXTENT: [usize; 3] = [16, 16, 1];
const ORIGIN: [usize; 3] = [0; 3];
const RECT_ORIGIN: [usize; 3] = [4, 1, 0];
const RECT_EXTENT: [usize; 3] = [20, 5, 2];
const ROW_PITCH: usize = 32;
const SLICE_PITCH: usize = 256;

struct Operands<'a> {
    queue: cl_command_queue,
    source: cl_mem,
    target: cl_mem,
    images: [cl_mem; 2],
    /// `OPERAND_BYTES` of host memory.
    host: *mut c_void,
    copy_kernel: &'a Kernel,
}

type Command = fn(&Operands) -> Result<cl_event, cl_int>;

/// Appends an empty wait list to the arguments of an enqueue function.
macro_rules! enqueue {
    ($function:ident($($argument:expr),*)) => { $function($($argument,)* 0, null()) };
}

macro_rules! commands {
    ($operands:ident; $($name:ident: $body:expr;)*) => {
        // SAFETY: the handles are live, and every command stays within `OPERAND_BYTES` or `EXTENT`.
        &[$((stringify!($name), |$operands| unsafe { $body })),*]
    };
}

#[rustfmt::skip]
const COMMANDS: &[(&str, Command)] = commands! { args;
    read: enqueue!(enqueue_read_buffer(args.queue, args.source, CL_FALSE, 8, 500, args.host));
    write: enqueue!(enqueue_write_buffer(args.queue, args.target, CL_FALSE, 8, 500, args.host));
    read_rect: enqueue!(enqueue_read_buffer_rect(args.queue, args.source, CL_FALSE, RECT_ORIGIN.as_ptr(),
        ORIGIN.as_ptr(), RECT_EXTENT.as_ptr(), ROW_PITCH, SLICE_PITCH, 0, 0, args.host));
    write_rect: enqueue!(enqueue_write_buffer_rect(args.queue, args.target, CL_FALSE, RECT_ORIGIN.as_ptr(),
        ORIGIN.as_ptr(), RECT_EXTENT.as_ptr(), ROW_PITCH, SLICE_PITCH, 0, 0, args.host));
    fill: enqueue!(enqueue_fill_buffer(args.queue, args.target, args.host, 4, 16, 400));
    copy: enqueue!(enqueue_copy_buffer(args.queue, args.source, args.target, 4, 12, 500));
    copy_within: enqueue!(enqueue_copy_buffer(args.queue, args.target, args.target, 0, 600, 400));
    copy_rect: enqueue!(enqueue_copy_buffer_rect(args.queue, args.source, args.target, RECT_ORIGIN.as_ptr(),
        ORIGIN.as_ptr(), RECT_EXTENT.as_ptr(), ROW_PITCH, SLICE_PITCH, 0, 0));
    copy_to_image: enqueue!(enqueue_copy_buffer_to_image(args.queue, args.source, args.images[1], 0,
        ORIGIN.as_ptr(), EXTENT.as_ptr()));
    copy_from_image: enqueue!(enqueue_copy_image_to_buffer(args.queue, args.images[0], args.target,
        ORIGIN.as_ptr(), EXTENT.as_ptr(), 0));
    map: {
        let mut address = null_mut();
        Event::new(enqueue!(enqueue_map_buffer(args.queue, args.target, CL_TRUE, CL_MAP_READ | CL_MAP_WRITE,
            128, 256, &mut address))?).wait().unwrap();
        address.cast::<[u8; 256]>().swap(args.host.cast());
        enqueue!(enqueue_unmap_mem_object(args.queue, args.target, address))
    };
    migrate: enqueue!(enqueue_migrate_mem_object(args.queue, 2, [args.source, args.target].as_ptr(), 0));
    migrate_to_host: enqueue!(enqueue_migrate_mem_object(args.queue, 1, &args.target, CL_MIGRATE_MEM_OBJECT_HOST));
    kernel: enqueue!(enqueue_nd_range_kernel(args.queue, set_arguments(args), 1, null(), &(OPERAND_BYTES / 4), null()));
    task: enqueue!(enqueue_task(args.queue, set_arguments(args)));
    native_kernel: {
        let mut arguments = [args.source, args.target];
        let start = arguments.as_mut_ptr();
        let locations = [start, start.add(1)].map(|location| location.cast_const().cast::<c_void>());
        enqueue!(enqueue_native_kernel(args.queue, Some(copy_natively), start.cast(), size_of_val(&arguments),
            2, [args.source, args.target].as_ptr(), locations.as_ptr()))
    };
    read_image: enqueue!(enqueue_read_image(args.queue, args.images[0], CL_FALSE, ORIGIN.as_ptr(),
        EXTENT.as_ptr(), 0, 0, args.host));
    write_image: enqueue!(enqueue_write_image(args.queue, args.images[1], CL_FALSE, ORIGIN.as_ptr(),
        EXTENT.as_ptr(), 0, 0, args.host));
    fill_image: enqueue!(enqueue_fill_image(args.queue, args.images[1], [1u32, 2, 3, 4].as_ptr().cast(),
        RECT_ORIGIN.as_ptr(), [5, 6, 1].as_ptr()));
    copy_image: enqueue!(enqueue_copy_image(args.queue, args.images[0], args.images[1], ORIGIN.as_ptr(),
        RECT_ORIGIN.as_ptr(), [5, 6, 1].as_ptr()));
    map_image: {
        let (mut address, mut row_pitch, mut slice_pitch) = (null_mut(), 0, 0);
        Event::new(enqueue!(enqueue_map_image(args.queue, args.images[1], CL_TRUE, CL_MAP_READ | CL_MAP_WRITE,
            ORIGIN.as_ptr(), EXTENT.as_ptr(), &mut row_pitch, &mut slice_pitch, &mut address))?).wait().unwrap();
        address.byte_add(row_pitch).cast::<[u8; 64]>().swap(args.host.cast());
        enqueue!(enqueue_unmap_mem_object(args.queue, args.images[1], address))
    };
};

/// # Safety
/// `operands.source` and `operands.target` must be valid buffer handles.
unsafe fn set_arguments(operands: &Operands) -> cl_kernel {
    // SAFETY: both parameters are buffers.
    unsafe {
        operands.copy_kernel.set_arg(0, &operands.source).unwrap();
        operands.copy_kernel.set_arg(1, &operands.target).unwrap();
    }
    operands.copy_kernel.get()
}

unsafe extern "C" fn copy_natively(arguments: *mut c_void) {
    // SAFETY: the driver has replaced both handles with the addresses of their bytes.
    unsafe {
        let [source, target] = arguments.cast::<[*mut u8; 2]>().read_unaligned();
        target.copy_from(source, 500);
    }
}

fn generate_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(|| random.u8(..)).take(len).collect()
}

/// The bytes of the source, the target, the target image and host memory after a command.
type MemorySnapshot = [Vec<u8>; 4];

struct Fixture<'a> {
    arena: &'a Arena,
    queue: &'a CommandQueue,
    copy_kernel: &'a Kernel,
}

impl Fixture<'_> {
    /// Runs `command` to completion, and returns the contents of its host memory.
    fn run_command(&self, command: Command, handles: [cl_mem; 4]) -> Vec<u8> {
        let mut host = generate_bytes(4, OPERAND_BYTES);
        let event = command(&Operands {
            queue: self.queue.get(),
            source: handles[0],
            target: handles[1],
            images: [handles[2], handles[3]],
            host: host.as_mut_ptr().cast(),
            copy_kernel: self.copy_kernel,
        });
        Event::new(event.unwrap()).wait().unwrap();
        host
    }

    fn run_on_plain_objects(&self, command: Command) -> MemorySnapshot {
        let (context, flags) = (self.arena.context(), CL_MEM_COPY_HOST_PTR);
        let mut contents = [0, 1, 2, 3].map(|seed| generate_bytes(seed, OPERAND_BYTES));
        let addresses = contents.each_mut().map(|bytes| bytes.as_mut_ptr().cast());
        let format = cl_image_format {
            image_channel_order: CL_RGBA,
            image_channel_data_type: CL_UNSIGNED_INT8,
        };
        // SAFETY: a zeroed description is valid, and each address has `OPERAND_BYTES`.
        unsafe {
            let description = cl_image_desc {
                image_type: CL_MEM_OBJECT_IMAGE2D,
                image_width: EXTENT[0],
                image_height: EXTENT[1],
                ..std::mem::zeroed()
            };
            let [source, target] = [addresses[0], addresses[1]].map(|bytes| {
                PlainBuffer::<u8>::create(context, flags, OPERAND_BYTES, bytes).unwrap()
            });
            let images = [addresses[2], addresses[3]].map(|bytes| {
                PlainImage::create(context, flags, &format, &description, bytes).unwrap()
            });
            let handles = [source.get(), target.get(), images[0].get(), images[1].get()];
            let host = self.run_command(command, handles);

            let [mut source_bytes, mut target_bytes, _, pixels] = contents;
            let queue = self.queue;
            (queue.enqueue_read_buffer(&source, CL_TRUE, 0, &mut source_bytes, &[])).unwrap();
            (queue.enqueue_read_buffer(&target, CL_TRUE, 0, &mut target_bytes, &[])).unwrap();
            let (origin, extent) = (ORIGIN.as_ptr(), EXTENT.as_ptr());
            (queue.enqueue_read_image(
                &images[1],
                CL_TRUE,
                origin,
                extent,
                0,
                0,
                addresses[3],
                &[],
            ))
            .unwrap();
            [source_bytes, target_bytes, pixels, host]
        }
    }

    /// Runs `command` on loans of the range `start..` of both `buffers`.
    fn run_on_loans(
        &self,
        command: Command,
        buffers: &mut [Buffer; 2],
        start: usize,
    ) -> MemorySnapshot {
        for (seed, buffer) in (0..).zip(&mut *buffers) {
            buffer.write().unwrap()[start..][..OPERAND_BYTES]
                .copy_from_slice(&generate_bytes(seed, OPERAND_BYTES));
        }
        let mut images = [2, 3].map(|seed| {
            let size = [EXTENT[0], EXTENT[1]];
            let mut image = self
                .arena
                .image::<[u8; 4]>(size, CL_RGBA, CL_UNSIGNED_INT8)
                .unwrap();
            let (bytes, mut rows) = (generate_bytes(seed, OPERAND_BYTES), image.write().unwrap());
            (rows.pixels_mut().zip(bytes.as_chunks().0)).for_each(|(pixel, value)| *pixel = *value);
            image
        });
        let [source, target] = buffers;
        let host = {
            let source = source.slice(start..).unwrap();
            let mut target = target.slice_mut(start..).unwrap();
            let (source, target) = (
                source.lend(self.queue).unwrap(),
                target.lend(self.queue).unwrap(),
            );
            let images = images
                .each_mut()
                .map(|image| image.lend(self.queue).unwrap());
            self.run_command(
                command,
                [source.get(), target.get(), images[0].get(), images[1].get()],
            )
        };
        let [source, target] = [source, target].map(|buffer| {
            buffer
                .read_range(start..start + OPERAND_BYTES)
                .unwrap()
                .to_vec()
        });
        let pixels = images[1].read().unwrap().pixels().flatten().collect();
        [source, target, pixels, host]
    }
}

fn compare_with_plain_objects(arena: Arena, queue_properties: u64) {
    require_images(arena.device());
    let queue = create_queue(&arena, queue_properties);
    let fixture = Fixture {
        arena: &arena,
        queue: &queue,
        copy_kernel: &build_kernel(&arena, "copy"),
    };
    // These buffers give all later ones a non-zero offset in their segment.
    let _leading_buffers = [100, get_page_size()].map(|len| arena.sub_buffer(len).unwrap());
    let allocate = |len| [(); 2].map(|()| arena.sub_buffer(len).unwrap());
    let import = |start: usize| {
        let pages = memmap2::MmapMut::map_anon(2 * get_page_size()).unwrap();
        arena.import_range(pages, start..).unwrap()
    };
    let mut cases = [
        ("a slab's chunk", allocate(OPERAND_BYTES), 0),
        ("whole pages", allocate(3 * get_page_size() + 4), 0),
        ("a slice", allocate(3 * get_page_size()), arena.alignment()),
        ("an import", [arena.alignment(); 2].map(import), 0),
        ("an unaligned import", [16; 2].map(import), 0),
    ];
    let capabilities = arena.device().device.execution_capabilities().unwrap();
    let has_native_kernels = capabilities & CL_EXEC_NATIVE_KERNEL != 0;
    let is_supported = |name| name != "native_kernel" || has_native_kernels;
    for &(name, command) in COMMANDS.iter().filter(|(name, _)| is_supported(*name)) {
        // If the driver crashes, only this output identifies the command.
        println!("{name}");
        let expected = fixture.run_on_plain_objects(command);
        for (case_name, buffers, start) in &mut cases {
            let actual = fixture.run_on_loans(command, buffers, *start);
            assert!(actual == expected, "wrong bytes from {name} on {case_name}");
        }
    }
    queue.finish().unwrap();
}

#[test]
fn matches_plain_objects_by_default() {
    compare_with_plain_objects(create_arena(4 * MIB), 0);
}

#[test]
fn matches_plain_objects_with_dedicated_segments() {
    compare_with_plain_objects(
        create_builder(4 * MIB)
            .strict_capacity(true)
            .build()
            .unwrap(),
        0,
    );
}

#[test]
fn matches_plain_objects_with_guards() {
    compare_with_plain_objects(create_builder(4 * MIB).guards(true).build().unwrap(), 0);
}

#[test]
fn matches_plain_objects_on_an_out_of_order_queue() {
    compare_with_plain_objects(
        create_arena(4 * MIB),
        CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE,
    );
}

#[test]
fn loans_share_host_memory_and_keep_pooled_segments() {
    let arena = create_arena(4 * MIB);
    let set = build_kernel(&arena, "set");
    // Oclgrind treats the last word before an adjacent mapped buffer as part of that mapping.
    let mut buffers = [2000, 3008].map(|len| create_filled_buffer(&arena, len, 0));
    let segment_count = arena.stats().parents;
    let mut run_pass = |value| {
        for buffer in &mut buffers {
            let len = buffer.len();
            let lent = buffer.lend(arena.queue()).unwrap();
            enqueue_kernel_on_loan(arena.queue(), &set, &lent, len, value, &[]);
            let (queue, mut mapped) = (arena.queue(), null_mut());
            // SAFETY: the loan is active, and nothing is read through the map.
            unsafe {
                (queue.enqueue_map_buffer(&lent, CL_TRUE, CL_MAP_READ, 0, 4, &mut mapped, &[]))
                    .unwrap();
                (queue.enqueue_unmap_mem_object(lent.get(), mapped, &[])).unwrap();
            }
            drop(lent);
            assert_all_equal(buffer, value);
            // On the driver backing, `address()` is not a host pointer.
            assert!(
                mapped as usize == buffer.address() || arena.backing() == clarena::Backing::Driver
            );
        }
    };
    run_pass(1);
    run_pass(2);
    assert_eq!(arena.stats().parents, segment_count);
}
