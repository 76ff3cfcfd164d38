//! Programs with several kernels, and arenas built from raw OpenCL handles.

mod common;

use std::error::Error as _;
use std::time::Duration;

use clarena::{Arena, Error};
use common::*;

const SOURCE: &str = "
    typedef struct { uint value[WORDS]; } amount;
    kernel void add(global uint *values, amount addend) {
        values[get_global_id(0)] += SCALE * addend.value[0];
    }
    kernel void write_id(global uint *values) { values[get_global_id(0)] = SCALE * GET_ID(0); }";

const OPTIONS: &str = "-D SCALE=3 -D WORDS=2 -D GET_ID=get_group_id";

#[test]
fn threads_create_kernels_from_one_program() {
    let arena = create_arena(MIB);
    let program = arena.program(SOURCE, OPTIONS).unwrap();
    std::thread::scope(|scope| {
        for addend in 0..4u32 {
            let (arena, program) = (&arena, &program);
            scope.spawn(move || {
                let (add_kernel, mut buffer) = (
                    program.kernel("add").unwrap(),
                    create_filled_buffer(arena, 64, 1),
                );
                // SAFETY: one work-item for each element, and the struct is checked.
                unsafe {
                    let undersized_result = arena
                        .launch(&add_kernel)
                        .arg(&mut buffer)
                        .arg(addend)
                        .global([64])
                        .run();
                    assert!(undersized_result.unwrap_err().source().is_some());
                    let launch = arena.launch(&add_kernel).arg(&mut buffer).arg([addend, 0]);
                    launch.global([64]).run().unwrap();
                }
                assert_all_equal(&mut buffer, 1 + 3 * addend);
            });
        }
    });
    let [add_kernel, id_kernel] = ["add", "write_id"].map(|name| program.kernel(name).unwrap());
    assert_eq!(add_kernel.program().unwrap(), id_kernel.program().unwrap());
}

#[test]
fn time_slices_rebuild_with_the_options() {
    let arena = create_arena(MIB);
    let id_kernel = arena.program(SOURCE, OPTIONS).unwrap().kernel("write_id");
    let (id_kernel, mut buffer) = (id_kernel.unwrap(), create_filled_buffer(&arena, 4, 9));
    let launch = arena
        .launch(&id_kernel)
        .arg(&mut buffer)
        .global([4])
        .local([1]);
    // SAFETY: one work-item for each element.
    unsafe { launch.time_sliced(Duration::from_nanos(1)).run() }.unwrap();
    assert_eq!(buffer.read().unwrap(), [0, 3, 6, 9]);
}

#[test]
fn reports_invalid_options_and_kernel_names() {
    let arena = create_arena(MIB);
    for options in ["", "-no-such-option", "\0"] {
        let error = arena.program(SOURCE, options).unwrap_err();
        assert!(
            error.to_string().starts_with("failed to build the program"),
            "{error}"
        );
    }
    let program = arena.program(SOURCE, OPTIONS).unwrap();
    for name in ["sum", "", "add\0"] {
        let error = program.kernel(name).unwrap_err();
        assert!(
            matches!(&error, Error::NoSuchKernel { found, .. } if found.len() == 2),
            "{error}"
        );
    }
}

#[test]
fn builder_retains_raw_handles() {
    let owner = create_arena(MIB);
    let queue = create_queue(&owner, 0);
    // SAFETY: both handles are live during the calls.
    let builders = unsafe {
        [
            Arena::builder(MIB).raw_queue(queue.get()),
            Arena::builder(MIB).raw_context(owner.context().get()),
        ]
    };
    let (raw_queue, raw_context) = (queue.get(), owner.context().get());
    drop((queue, owner));
    let arenas = builders.map(|builder| builder.unwrap().build().unwrap());
    assert_eq!(arenas[0].queue().get(), raw_queue);
    for arena in arenas {
        assert_eq!(arena.context().get(), raw_context);
        let mut buffer = create_filled_buffer(&arena, 64, 1);
        launch_kernel(&arena, &build_kernel(&arena, "add"), &mut buffer, 1);
        assert_all_equal(&mut buffer, 2);
    }
}
