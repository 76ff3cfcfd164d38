//! The borrow rules, as doc tests of the crate. Each program must compile without its `violation`
//! line and fail to compile with it, so a rule cannot pass because of a typo.

macro_rules! rule {
    ($name:ident, $code:literal, before: $before:literal, violation: $violation:literal, after: $after:literal) => {
        #[doc = rule!(@program "no_run", $before, "", $after)]
        #[doc = rule!(@program concat!("compile_fail,", $code), $before, $violation, $after)]
        mod $name {}
    };
    (@program $mode:expr, $($line:literal),*) => {
        concat!(
            "```", $mode, "\n",
            "fn main() -> clarena::Result<()> {\n",
            "let arena = clarena::Arena::new(1 << 20)?;\n",
            "let kernel = arena.kernel(\"\", \"\")?;\n",
            "let mut buffer = arena.alloc::<u32>(1024)?;\n",
            $($line, "\n",)*
            "Ok(()) }\n```\n"
        )
    };
}

rule!(no_launch_while_the_host_writes, "E0502",
    before: "let view = buffer.write()?;",
    violation: "unsafe { arena.launch(&kernel).arg(&buffer).global([1]).run()? };",
    after: "view[0] = 1;");

rule!(no_launch_while_the_host_reads, "E0502",
    before: "let view = buffer.read()?;",
    violation: "unsafe { arena.launch(&kernel).arg(&mut buffer).global([1]).run()? };",
    after: "assert_eq!(view[0], 1);");

rule!(no_view_outlives_its_buffer, "E0505",
    before: "let view = buffer.read()?;",
    violation: "drop(buffer);",
    after: "assert_eq!(view[0], 1);");

rule!(no_host_access_while_lent, "E0502",
    before: "let _lent = buffer.lend(arena.queue())?;",
    violation: "buffer.read()?;",
    after: "");

rule!(no_drop_while_lent, "E0505",
    before: "let _lent = buffer.lend(arena.queue())?;",
    violation: "drop(buffer);",
    after: "");

rule!(no_swapping_out_a_lent_handle, "E0596",
    before: "let mut lent = buffer.lend(arena.queue())?;
             let mut other = clarena::opencl3::memory::Buffer::<u32>::new(std::ptr::null_mut());",
    violation: "std::mem::swap(&mut *lent, &mut other);",
    after: "");

rule!(no_buffer_both_written_and_read_by_one_launch, "E0502",
    before: "let launch = arena.launch(&kernel).arg(&mut buffer);",
    violation: "let launch = launch.arg(&buffer);",
    after: "unsafe { launch.global([1]).run()? };");

rule!(no_pointer_as_an_argument, "E0277",
    before: "let boxed = Box::new(1.0f32);",
    violation: "arena.launch(&kernel).arg(&boxed);",
    after: "arena.launch(&kernel).arg(*boxed);");

rule!(no_launch_in_safe_code, "E0133",
    before: "let launch = arena.launch(&kernel).arg(&mut buffer).global([1]);",
    violation: "launch.run()?;",
    after: "");

rule!(no_kernel_on_two_threads, "E0277",
    before: "std::thread::scope(|scope| {",
    violation: "scope.spawn(|| kernel.num_args());",
    after: "scope.spawn(|| arena.available()); });");

rule!(no_two_writable_slices_that_may_overlap, "E0499",
    before: "let first = buffer.slice_mut(..512)?;",
    violation: "buffer.slice_mut(256..)?;",
    after: "first.len();");

rule!(no_host_access_while_a_slice_lives, "E0502",
    before: "let slice = buffer.slice(..512)?;",
    violation: "buffer.write()?;",
    after: "slice.len();");

rule!(no_growth_while_a_slice_lives, "E0499",
    before: "let mut vector = arena.vec::<u32>(); let slice = vector.slice(..)?;",
    violation: "vector.push(1)?;",
    after: "slice.len();");

rule!(no_writing_to_an_imported_file, "E0599",
    before: "let file = std::fs::File::open(\"weights\").unwrap();
             let mut weights = unsafe { arena.import_file::<f32>(&file, ..)? };",
    violation: "weights.write()?;",
    after: "weights.read();");

rule!(no_launch_on_a_slice_while_the_host_writes_it, "E0499",
    before: "let mut slice = buffer.slice_mut(..512)?; let view = slice.write()?;",
    violation: "unsafe { arena.launch(&kernel).arg(&mut slice).global([1]).run()? };",
    after: "view[0] = 1;");

rule!(no_write_while_the_host_reads_a_dropped_slice, "E0502",
    before: "let view = buffer.slice(..512)?.read()?;",
    violation: "buffer.write_range(512..)?;",
    after: "assert_eq!(view[0], 1);");

rule!(no_launch_that_writes_an_image_while_the_host_reads_it, "E0502",
    before: "let mut image = arena.image::<u32>([4, 4], 0, 0)?; let rows = image.read()?;",
    violation: "arena.launch(&kernel).arg(&mut image);",
    after: "rows.width();");
