//! Launches are validated before any command is enqueued.

mod common;

use clarena::{Arena, Error, Kernel, Launch, LaunchFault as Fault, Local};
use common::*;
use opencl3::program::Program;

/// Asserts that `launch` is rejected, and returns the fault and the error message.
#[track_caller]
fn expect_launch_error(launch: Launch) -> (Fault, String) {
    // SAFETY: the kernels of these tests access at most the first element of each buffer.
    let error = unsafe { launch.run() }.unwrap_err();
    let message = error.to_string();
    let Error::Launch { fault, .. } = error else {
        panic!("{message}");
    };
    (fault, message)
}

#[track_caller]
fn assert_launch_succeeds(launch: Launch) {
    // SAFETY: the kernels of these tests access at most the first element of each buffer.
    unsafe { launch.run() }.unwrap();
}

fn build_empty_kernel(arena: &Arena, parameters: &str) -> Kernel {
    arena
        .kernel(
            &format!("kernel void test_kernel({parameters}) {{}}"),
            "test_kernel",
        )
        .unwrap()
}

const LOOK_UP_SOURCE: &str =
    "kernel void look_up(constant float *table, global float *out) { *out = *table; }";

#[test]
fn reports_argument_limit_and_fix_for_oversized_constant() {
    let arena = create_arena(64 * MIB);
    let (limit, look_up) = (
        arena.device().max_constant_bytes,
        arena.kernel(LOOK_UP_SOURCE, "look_up").unwrap(),
    );
    // If the device's limit is its maximum allocation size, only the portable limit can be exceeded.
    let arena = create_builder(64 * MIB)
        .queue(arena.queue().clone())
        .portable_constants(limit > 32 * MIB);
    let (arena, limit) = (
        arena.build().unwrap(),
        if limit > 32 * MIB { 64 * KIB } else { limit },
    );
    let table = arena.from_slice(&vec![2.5f32; limit / 4 + 1]).unwrap();
    let mut output = arena.zeroed::<f32>(1).unwrap();

    let (fault, message) = expect_launch_error(
        arena
            .launch(&look_up)
            .arg(&table)
            .arg(&mut output)
            .global([1]),
    );
    assert!(
        matches!(fault, Fault::ConstantTooLarge { bytes, limit: reported_limit, .. } if (bytes, reported_limit) == (limit + 4, limit))
    );
    for expected_text in [
        "`look_up`",
        "argument 0 (`float* table`)",
        "`__global const`",
    ] {
        assert!(message.contains(expected_text), "{message}");
    }
    assert_eq!(output.read().unwrap(), [0.0]);
    assert_launch_succeeds(
        arena
            .launch(&look_up)
            .arg(table.slice(..1000).unwrap())
            .arg(&mut output)
            .global([1]),
    );
    assert_eq!(output.read().unwrap(), [2.5]);
}

#[test]
fn portable_constants_allow_eight_arguments_of_64_kib() {
    let arena = create_builder(MIB)
        .portable_constants(true)
        .build()
        .unwrap();
    let table = arena.zeroed::<f32>(128 * 128 + 1).unwrap();
    let one_constant_kernel = build_empty_kernel(&arena, "constant float *a");
    let (fault, _) =
        expect_launch_error(arena.launch(&one_constant_kernel).arg(&table).global([1]));
    assert!(matches!(
        fault,
        Fault::ConstantTooLarge { limit: 65_536, .. }
    ));

    let parameters: Vec<_> = (0..9)
        .map(|index| format!("constant float *a{index}"))
        .collect();
    let nine_constant_kernel = build_empty_kernel(&arena, &parameters.join(","));
    let launch = (0..9).fold(arena.launch(&nine_constant_kernel), |launch, _| {
        launch.arg(table.slice(..1).unwrap())
    });
    assert_eq!(
        expect_launch_error(launch.global([1])).0,
        Fault::TooManyConstants { count: 9, limit: 8 }
    );
}

#[test]
fn checks_kind_and_size_of_each_argument() {
    let arena = create_arena(MIB);
    let test_kernel = build_empty_kernel(
        &arena,
        "global int *values, float f, int3 v, local int *tile",
    );
    let (buffer, tile) = (create_filled_buffer(&arena, 1, 0), Local::new::<i32>(4));
    let create_launch = || arena.launch(&test_kernel).global([1]);
    assert_launch_succeeds(
        create_launch()
            .arg(&buffer)
            .arg(1.0f32)
            .arg([0i32; 4])
            .arg(tile),
    );
    assert_eq!(
        expect_launch_error(create_launch().arg(&buffer)).0,
        Fault::ArgumentCount {
            expected: 4,
            given: 1
        }
    );

    let invalid_launches = [
        (
            create_launch()
                .arg(7usize)
                .arg(1.0f32)
                .arg([0i32; 4])
                .arg(tile),
            "values`) was given a value; pass a buffer",
        ),
        (
            create_launch()
                .arg(&buffer)
                .arg(1.0)
                .arg([0i32; 4])
                .arg(tile),
            "f`) has 4 bytes, but was given 8",
        ),
        (
            create_launch().arg(&buffer).arg(1).arg([0i32; 4]).arg(tile),
            "f`) was given an integer; pass a float",
        ),
        (
            create_launch()
                .arg(&buffer)
                .arg(&buffer)
                .arg([0i32; 4])
                .arg(tile),
            "f`) was given a buffer",
        ),
        (
            create_launch()
                .arg(&buffer)
                .arg(1.0f32)
                .arg([0i32; 3])
                .arg(tile),
            "v`) has 16 bytes, but was given 12",
        ),
        (
            create_launch()
                .arg(&buffer)
                .arg(1.0f32)
                .arg([0i32; 4])
                .arg(&buffer),
            "tile`) was given a buffer; pass `Local",
        ),
    ];
    for (launch, expected_text) in invalid_launches {
        let (_, message) = expect_launch_error(launch);
        assert!(message.contains(expected_text), "{message}");
    }
}

#[test]
fn checks_struct_and_typedef_sizes_and_accepts_unmanaged_buffers() {
    let arena = create_arena(MIB);
    let source = "typedef float real; typedef struct { int w, h, pitch; } image_info;
        kernel void test_kernel(global int *values, real scale, image_info info) {}";
    let test_kernel = arena.kernel(source, "test_kernel").unwrap();
    // SAFETY: there is no host pointer.
    let unmanaged_buffer = unsafe {
        opencl3::memory::Buffer::<i32>::create(arena.context(), 0, 1, std::ptr::null_mut())
    };
    let unmanaged_buffer = unmanaged_buffer.unwrap();
    let create_launch = || {
        arena
            .launch(&test_kernel)
            .global([1])
            .arg(clarena::Arg::unmanaged(&unmanaged_buffer))
    };
    assert_launch_succeeds(create_launch().arg(2.0f32).arg([0i32; 3]));
    let (fault, _) = expect_launch_error(create_launch().arg(2.0).arg([0i32; 3]));
    assert!(matches!(
        fault,
        Fault::ArgumentSize {
            given: 8,
            expected: 4,
            ..
        }
    ));
    let (fault, _) = expect_launch_error(create_launch().arg(2.0f32).arg(0));
    assert!(matches!(
        fault,
        Fault::ArgumentSize {
            given: 4,
            expected: 12,
            ..
        }
    ));
}

#[test]
fn checks_sum_of_static_and_argument_local_memory() {
    let arena = create_arena(MIB);
    let source = "kernel void test_kernel(global int *out, local char *tile) {
        volatile local int scratch[256];
        scratch[get_local_id(0)] = 1;
        barrier(CLK_LOCAL_MEM_FENCE);
        *out = scratch[*out];
    }";
    let (test_kernel, limit) = (
        arena.kernel(source, "test_kernel").unwrap(),
        arena.device().local_memory,
    );
    let mut output = create_filled_buffer(&arena, 1, 0);
    // PoCL 6 reports no static local memory for any kernel, so only arguments count there.
    let static_bytes = test_kernel
        .get_local_mem_size(arena.device().device.id())
        .unwrap() as usize;
    assert!(static_bytes >= 1024 || arena.device().driver.contains("Language 6."));
    for bytes in [limit - static_bytes + 1, usize::MAX] {
        let (fault, _) = expect_launch_error(
            arena
                .launch(&test_kernel)
                .arg(&mut output)
                .arg(Local::new::<u8>(bytes))
                .global([1]),
        );
        assert!(
            matches!(fault, Fault::LocalMemory { limit: reported_limit, .. } if reported_limit == limit)
        );
    }
    assert_launch_succeeds(
        arena
            .launch(&test_kernel)
            .arg(&mut output)
            .arg(Local::new::<u8>(1000))
            .global([1]),
    );
    assert_all_equal(&mut output, 1);
}

#[test]
fn rejects_arguments_over_max_parameter_size() {
    let arena = create_arena(MIB);
    // With a kernel from `Arena::kernel`, the check of the struct's size would fail first.
    let source = "typedef struct { int x; } big; kernel void test_kernel(big b) {}";
    let program = Program::create_and_build_from_source(arena.context(), source, "").unwrap();
    let test_kernel =
        Kernel::from(opencl3::kernel::Kernel::create(&program, "test_kernel").unwrap());
    let (fault, _) = expect_launch_error(
        arena
            .launch(&test_kernel)
            .arg([[0u64; 4096]; 2])
            .global([1]),
    );
    assert!(matches!(fault, Fault::ParameterBytes { bytes: 65_536, .. }));
}

#[test]
fn checks_work_group_size_against_kernel_and_global_size() {
    let arena = create_arena(MIB);
    let test_kernel = build_empty_kernel(&arena, "int x");
    let create_launch = || arena.launch(&test_kernel).arg(1);
    assert_eq!(expect_launch_error(create_launch()).0, Fault::NoRange);
    let source = "kernel __attribute__((reqd_work_group_size(4, 1, 1))) void test_kernel(int x) {}";
    let fixed_size_kernel = arena.kernel(source, "test_kernel").unwrap();
    assert_launch_succeeds(arena.launch(&fixed_size_kernel).arg(1).global([8]));

    for (launch, expected_text) in [
        (
            create_launch().global([1 << 20]).local([1 << 20]),
            "CL_KERNEL_WORK_GROUP_SIZE",
        ),
        (
            create_launch().global([1 << (usize::BITS / 2); 2]),
            "exceeds the maximum of 4294967295 work-groups",
        ),
        (
            create_launch().global([usize::MAX]),
            "exceeds the maximum of 4294967295 work-groups",
        ),
        #[cfg(target_pointer_width = "64")]
        (
            create_launch().global([1 << 32]).local([1]),
            "exceeds the maximum of 4294967295 work-groups",
        ),
        (
            create_launch().global([8]).local([0]),
            "CL_KERNEL_WORK_GROUP_SIZE",
        ),
        (
            create_launch().global([10]).local([4]),
            "divide the global size, [10]",
        ),
        (create_launch().global([8, 8]).local([4]), "2 dimensions"),
        (
            arena
                .launch(&fixed_size_kernel)
                .arg(1)
                .global([8])
                .local([2]),
            "reqd_work_group_size",
        ),
    ] {
        let (_, message) = expect_launch_error(launch);
        assert!(message.contains(expected_text), "{message}");
    }
}

#[test]
fn accepts_read_only_import_only_for_const_parameter() {
    let arena = create_arena(MIB);
    let file = tempfile::tempfile().unwrap();
    file.set_len(4096).unwrap();
    // SAFETY: no other code can modify this temporary file.
    let weights = unsafe { arena.import_file::<f32>(&file, ..) }.unwrap();
    let writing_kernel = build_empty_kernel(&arena, "global float *w");
    let (fault, _) = expect_launch_error(
        arena
            .launch(&writing_kernel)
            .arg(weights.slice(..4).unwrap())
            .global([1]),
    );
    assert!(matches!(fault, Fault::WritableImport { parameter } if parameter.name == "w"));
    // The kernel reads its argument: see reproductions/pocl_cuda_unused_constant.c.
    for qualifiers in ["global const", "constant"] {
        let source =
            format!("kernel void load({qualifiers} float *w, global float *out) {{ *out = *w; }}");
        let (load, mut output) = (
            arena.kernel(&source, "load").unwrap(),
            arena.from_slice(&[1f32]).unwrap(),
        );
        assert_launch_succeeds(
            arena
                .launch(&load)
                .arg(&weights)
                .arg(&mut output)
                .global([1]),
        );
        assert_eq!(output.read().unwrap(), [0.0]);
    }
}

#[test]
fn validates_kernel_without_argument_info() {
    let (arena, other_arena) = (create_arena(MIB), create_arena(MIB));
    let program =
        Program::create_and_build_from_source(arena.context(), LOOK_UP_SOURCE, "-w").unwrap();
    let look_up = Kernel::from(opencl3::kernel::Kernel::create(&program, "look_up").unwrap());
    let buffer = arena.zeroed::<f32>(1).unwrap();
    assert_eq!(
        expect_launch_error(arena.launch(&look_up).arg(&buffer).global([1])).0,
        Fault::ArgumentCount {
            expected: 2,
            given: 1
        }
    );
    let (_, message) =
        expect_launch_error(arena.launch(&look_up).arg(&buffer).arg(1u8).global([1]));
    assert!(
        message.contains("likely cause") || message.contains("pass a buffer"),
        "{message}"
    );

    // SAFETY: validation rejects the launch, so no kernel runs.
    let error = unsafe { other_arena.launch(&look_up).global([1]).run() }.unwrap_err();
    assert!(matches!(error, Error::ForeignContext { object: "kernel" }));
}
