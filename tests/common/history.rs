//! Prior operations on an arena, which must not change what a later call waits for.

use clarena::{Arena, Buffer, Builder};
use opencl3::memory::{CL_RGBA, CL_UNSIGNED_INT8, ClMem};

use super::{
    build_kernel, create_filled_buffer, create_queue, launch_kernel, report_skip, supports_images,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum History {
    Fresh,
    Lazy,
    Trim,
    Image,
    /// A launch on a buffer of a third of the capacity, and then a trim.
    LaunchAndTrim,
}

impl History {
    pub const ALL: [Self; 5] = [
        Self::Fresh,
        Self::Lazy,
        Self::Trim,
        Self::Image,
        Self::LaunchAndTrim,
    ];

    /// Creates an arena with this history and no live buffer.
    pub fn create_arena(self, builder: Builder) -> Arena {
        // The harness shows this line if the test fails.
        println!("history: {self:?}");
        let arena = builder.lazy(self == Self::Lazy).build().unwrap();
        match self {
            Self::Fresh | Self::Lazy => {}
            Self::Trim => _ = arena.trim().unwrap(),
            Self::Image if !supports_images(arena.device()) => {
                report_skip("the history with an image: the device does not support images");
            }
            Self::Image => {
                let image = arena.image::<[u8; 4]>([64, 64], CL_RGBA, CL_UNSIGNED_INT8);
                drop(image.unwrap());
            }
            Self::LaunchAndTrim => {
                let mut buffer =
                    create_filled_buffer(&arena, arena.stats().capacity / 3 / 4096 * 1024, 0);
                launch_kernel(&arena, &build_kernel(&arena, "set"), &mut buffer, 1);
                drop(buffer);
                arena.queue().finish().unwrap();
                arena.trim().unwrap();
            }
        }
        arena
    }
}

/// Lends `buffer`, and keeps a reference to its `cl_mem` until the result is dropped.
pub fn retain_handle<T: clarena::bytemuck::Pod>(
    arena: &Arena,
    buffer: &mut Buffer<T>,
) -> opencl3::memory::Buffer<T> {
    let second_queue = create_queue(arena, 0);
    let lent = buffer.lend(&second_queue).unwrap();
    // SAFETY: the loan keeps the handle alive.
    unsafe { cl3::memory::retain_mem_object(lent.get()) }.unwrap();
    let handle = opencl3::memory::Buffer::new(lent.get());
    drop(lent);
    second_queue.finish().unwrap();
    handle
}
