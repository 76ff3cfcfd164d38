//! Buffers are checked against their pointer parameters: `const`, element type and alignment.

mod common;

use std::assert_matches;

use clarena::bytemuck::Pod;
use clarena::{Arena, Arg, Backing, Error, Kernel, Launch, LaunchFault, Local};
use common::*;
use opencl3::program::Program;

const LEN: usize = 4096;

fn try_launch(launch: Launch) -> Result<(), LaunchFault> {
    // SAFETY: the launches of these tests stay within their buffers.
    match unsafe { launch.run() } {
        Err(Error::Launch { fault, .. }) => Err(fault),
        result => {
            result.unwrap();
            Ok(())
        }
    }
}

/// One kernel with a parameter for each pointee, since each build is slow.
struct PointerKernel {
    arena: Arena,
    kernel: Kernel,
}

const POINTEES: [&str; 15] = [
    "float",
    "float3",
    "float4",
    "half",
    "int",
    "uint",
    "ulong",
    "uchar",
    "uchar4",
    "ushort2",
    "void",
    "volatile int",
    "real",
    "vector",
    "point",
];

impl PointerKernel {
    fn new() -> Self {
        let parameters = POINTEES.iter().enumerate();
        let parameters: Vec<_> = parameters
            .map(|(index, pointee)| format!("global {pointee} *p{index}"))
            .collect();
        let source = format!(
            "typedef float real; typedef float8 vector; typedef struct {{ float x, y; }} point;
            kernel void k({}) {{}}",
            parameters.join(", ")
        );
        let arena = create_arena(MIB);
        let kernel = arena.kernel(&source, "k").unwrap();
        Self { arena, kernel }
    }

    /// Passes `arg` for `pointee`, and null for the other parameters.
    fn launch_with_arg(&self, pointee: &str, arg: Arg) -> Result<(), LaunchFault> {
        let (empty, mut arg) = (self.arena.sub_buffer(0).unwrap(), Some(arg));
        let launch = POINTEES
            .iter()
            .fold(self.arena.launch(&self.kernel), |launch, name| {
                launch.arg(arg.take_if(|_| *name == pointee).unwrap_or((&empty).into()))
            });
        assert!(arg.is_none(), "no parameter points to {pointee}");
        try_launch(launch.global([1]))
    }

    #[track_caller]
    fn assert_pointee_compatibility<T: Pod>(&self, accepted: &[&str], rejected: &[&str]) {
        let mut buffer = self.arena.zeroed::<T>(16).unwrap();
        for pointee in accepted {
            assert_eq!(
                self.launch_with_arg(pointee, (&mut buffer).into()),
                Ok(()),
                "{pointee}"
            );
        }
        for pointee in rejected {
            let result = self.launch_with_arg(pointee, (&mut buffer).into());
            assert_matches!(result, Err(LaunchFault::ElementType { .. }), "{pointee}");
            assert_eq!(
                self.launch_with_arg(pointee, Arg::reinterpret(&mut buffer)),
                Ok(())
            );
        }
    }
}

#[test]
fn checks_element_types() {
    let kernel = PointerKernel::new();
    kernel.assert_pointee_compatibility::<u8>(&POINTEES, &[]);
    kernel.assert_pointee_compatibility::<f32>(
        &[
            "float",
            "float3",
            "float4",
            "uint",
            "volatile int",
            "uchar",
            "void",
            "real",
            "vector",
            "point",
        ],
        &["half", "int", "ulong"],
    );
    kernel.assert_pointee_compatibility::<f64>(
        &["ulong", "point"],
        &["float", "float4", "uint", "real", "vector"],
    );
    kernel.assert_pointee_compatibility::<[f32; 3]>(
        &["float", "real"],
        &["float3", "float4", "point"],
    );
    kernel.assert_pointee_compatibility::<[f32; 4]>(&["float", "float3", "float4"], &["int"]);
    kernel.assert_pointee_compatibility::<[u8; 3]>(&["uchar"], &["uchar4"]);
    kernel.assert_pointee_compatibility::<u16>(&["half", "ushort2"], &["uint", "float"]);
    kernel.assert_pointee_compatibility::<u32>(
        &["int", "uint", "uchar4", "ushort2"],
        &["float", "ulong", "real"],
    );
    kernel.assert_pointee_compatibility::<i64>(&["ulong"], &["int"]);

    let mut doubles = kernel.arena.zeroed::<f64>(16).unwrap();
    let message = kernel
        .launch_with_arg("float", (&mut doubles).into())
        .unwrap_err()
        .to_string();
    assert!(
        message.contains("`float* p0`") && message.contains("`f64`"),
        "{message}"
    );
}

#[test]
fn checks_the_element_type_of_local_memory() {
    let arena = create_arena(MIB);
    let kernel = arena
        .kernel("kernel void k(local ulong *tile) {}", "k")
        .unwrap();
    let launch = |tile| try_launch(arena.launch(&kernel).arg(tile).global([1]));
    assert_eq!(launch(Local::new::<u64>(8)), Ok(()));
    assert_matches!(
        launch(Local::new::<u32>(8)),
        Err(LaunchFault::ElementType { .. })
    );
}

#[test]
fn rejects_import_misaligned_for_pointee() {
    let kernel = PointerKernel::new();
    let pages = memmap2::MmapMut::map_anon(2 * get_page_size()).unwrap();
    let mut import = kernel
        .arena
        .import_range::<[f32; 8]>(pages, 16..16 + get_page_size())
        .unwrap();
    let address = import.address();
    assert_eq!(
        kernel.launch_with_arg("float4", (&mut import).into()),
        Ok(())
    );
    let result = kernel.launch_with_arg("vector", (&mut import).into());
    if kernel.arena.is_zero_copy() {
        assert_matches!(
            &result,
            Err(LaunchFault::UnalignedBuffer { alignment: 32, .. })
        );
        assert!(
            result
                .unwrap_err()
                .to_string()
                .contains(&format!("{address:#x}"))
        );
    } else {
        // The device's copy is aligned.
        assert_eq!(result, Ok(()));
    }
}

#[test]
fn orders_a_shared_borrow_for_a_mutable_pointer_as_a_write() {
    let arena = create_arena(MIB);
    let (add_kernel, buffer) = (
        build_kernel(&arena, "add"),
        create_filled_buffer(&arena, LEN, 1),
    );
    std::thread::scope(|scope| {
        let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
        try_launch(
            arena
                .launch(&add_kernel)
                .arg(&buffer)
                .arg(1u32)
                .global([LEN]),
        )
        .unwrap();
        let reader = spawn_blocked(scope, || buffer.read().unwrap().to_vec());
        drop(blocking_event);
        assert_eq!(reader.join().unwrap(), [2; LEN]);
    });
}

#[test]
fn rejects_write_while_reader_may_be_live() {
    let arena = create_arena(MIB);
    let (add_kernel, mut buffer) = (
        build_kernel(&arena, "add"),
        create_filled_buffer(&arena, LEN, 1),
    );
    let launch = |arg: Arg| try_launch(arena.launch(&add_kernel).arg(arg).arg(1u32).global([LEN]));
    let slice = buffer.slice(..).unwrap();
    let lent = slice.lend(arena.queue()).unwrap();
    assert_matches!(
        launch((&buffer).into()),
        Err(LaunchFault::WritableSharedBuffer { .. })
    );
    drop(lent);

    let elements = buffer.read().unwrap();
    let fault = launch((&buffer).into()).unwrap_err();
    assert_matches!(fault, LaunchFault::WritableSharedBuffer { parameter } if parameter.name == "words");
    assert_eq!(elements, [1; LEN]);

    // An exclusive borrow proves that no earlier borrow is live.
    launch((&mut buffer).into()).unwrap();
    launch((&buffer).into()).unwrap();
    assert_all_equal(&mut buffer, 3);
}

#[test]
fn accepts_non_const_read_during_host_read() {
    let source = "kernel void copy(global uint *restrict source, global uint *target) {
        target[get_global_id(0)] = source[get_global_id(0)];
    }";
    for backing in [Backing::Heap, Backing::Driver] {
        let arena = create_builder(MIB).backing(backing).build().unwrap();
        let copy_kernel = arena.kernel(source, "copy").unwrap();
        let (source, mut target) = (
            create_filled_buffer(&arena, LEN, 7),
            create_filled_buffer(&arena, LEN, 0),
        );
        let elements = source.read().unwrap();
        launch_copy(&arena, &copy_kernel, &source, &mut target);
        assert_eq!(target.read().unwrap(), elements);
    }
}

#[test]
fn passes_one_buffer_as_input_and_output() {
    let arena = create_arena(MIB);
    let source = "kernel void increment(global const uint *source, global uint *target) {
        target[get_global_id(0)] = source[get_global_id(0)] + 1;
    }";
    let (increment_kernel, mut buffer) = (
        arena.kernel(source, "increment").unwrap(),
        create_filled_buffer(&arena, LEN, 0),
    );
    for round in 1..=20 {
        try_launch(
            arena
                .launch(&increment_kernel)
                .arg(&mut buffer)
                .arg(Arg::alias(0))
                .global([LEN]),
        )
        .unwrap();
        assert_all_equal(&mut buffer, round);
    }
    let launch = arena
        .launch(&increment_kernel)
        .arg(Arg::alias(1))
        .arg(&mut buffer);
    let expected = LaunchFault::ArgumentAlias {
        index: 0,
        source_index: 1,
    };
    assert_eq!(try_launch(launch.global([LEN])), Err(expected));
}

/// Also returns the program, without which Intel's CPU runtime cannot give the kernel's source.
fn build_external_kernel(arena: &Arena, source: &str, options: &str) -> (Kernel, Program) {
    let program = Program::create_and_build_from_source(arena.context(), source, options).unwrap();
    let kernel = opencl3::kernel::Kernel::create(&program, "k").unwrap();
    (kernel.into(), program)
}

#[test]
fn detects_writes_for_any_kernel_syntax_or_build() {
    let arena = create_arena(MIB);
    let buffer = create_filled_buffer(&arena, 4, 1);
    let elements = buffer.read().unwrap();
    let kernels = [
        "/* k(x) */ kernel void k(global uint *x /* x, */) { // k(x)\n x[0] += 1; }",
        "kernel void k(global uint x[]) { vstore4((uint4)7, 0, x); }",
        "kernel void k(global uint *x) { atomic_inc(x); }",
    ];
    let kernels = kernels.map(|source| arena.kernel(source, "k").unwrap());
    let source = "kernel void k(global uint *x) { *x = N; }";
    let (external_kernel, _program) =
        build_external_kernel(&arena, source, "-cl-kernel-arg-info -D N=7");
    for (index, kernel) in kernels.iter().chain([&external_kernel]).enumerate() {
        let result = try_launch(arena.launch(kernel).arg(&buffer).global([1]));
        assert_matches!(
            result,
            Err(LaunchFault::WritableSharedBuffer { .. }),
            "kernel {index}"
        );
    }
    assert_eq!(elements, [1; 4]);
}

#[test]
fn accepts_stores_and_atomics_on_other_parameters() {
    let arena = create_arena(MIB);
    let source = "kernel void k(global uint *x, global uint *y) {
        vstore2(vload2(0, x), 0, y);
        y[2] = atomic_add(y + 3, *x);
    }";
    let kernel = arena.kernel(source, "k").unwrap();
    let (input, mut output) = (
        create_filled_buffer(&arena, 4, 1),
        create_filled_buffer(&arena, 4, 5),
    );
    input.read().unwrap();
    try_launch(
        arena
            .launch(&kernel)
            .arg(&input)
            .arg(&mut output)
            .global([1]),
    )
    .unwrap();
    assert_eq!(output.read().unwrap(), [1, 1, 5, 6]);
}

#[test]
fn checks_import_alignment_for_external_kernel() {
    let arena = create_arena(MIB);
    let source = "typedef struct { float8 v; } wide; kernel void k(global wide *x) { x->v += 1; }";
    let pages = memmap2::MmapMut::map_anon(2 * get_page_size()).unwrap();
    let mut import = arena
        .import_range::<[f32; 8]>(pages, 16..16 + get_page_size())
        .unwrap();
    for options in ["-cl-kernel-arg-info", "-w"] {
        let (kernel, _program) = build_external_kernel(&arena, source, options);
        match try_launch(arena.launch(&kernel).arg(&mut import).global([1])) {
            Ok(()) => assert!(!arena.is_zero_copy()),
            Err(fault) => {
                assert_matches!(fault, LaunchFault::UnalignedBuffer { alignment: 32, .. })
            }
        }
    }
}

#[test]
fn distinguishes_element_types_with_one_name() {
    let arena = create_arena(MIB);
    let kernel = arena
        .kernel("kernel void f(global float4 *points) {}", "f")
        .unwrap();
    macro_rules! is_accepted {
        ($lane_count:expr) => {{
            #[derive(Clone, Copy)]
            #[repr(C)]
            struct Point([f32; $lane_count]);
            // SAFETY: it is an array of numbers.
            unsafe impl clarena::bytemuck::Zeroable for Point {}
            // SAFETY: it has no padding, and any bits are valid.
            unsafe impl Pod for Point {}
            let mut points = arena.alloc::<Point>(4).unwrap();
            try_launch(arena.launch(&kernel).global([1]).arg(&mut points)).is_ok()
        }};
    }
    assert_eq!([is_accepted!(4), is_accepted!(3)], [true, false]);
}
