//! Hooks on the functions that create images. The driver allocates them all.

use std::ffi::c_void;

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use crate::abi::{catch_panic_object, install_hook};
use crate::buffers::track_passthrough_buffer;
use crate::get_layer;
use crate::objects::{Kind, Object};

/// Hooks each function, whose last arguments are the host pointer and the status. `$base` is the
/// object that the image is created from.
macro_rules! install_image_hooks {
    ($table:ident: $($name:ident($($arg:ident: $type:ty),*), $flags:ident, $base:expr;)*) => {$({
        unsafe extern "system" fn create_image(
            $($arg: $type,)* host: *mut c_void, status: *mut cl_int
        ) -> cl_mem {
            // SAFETY: the application's arguments are valid for this function, and `$base` is
            // evaluated only after the driver has accepted them.
            unsafe {
                catch_panic_object(status, |status| {
                    let image = call_next!($name($($arg,)* host, status));
                    if image.is_null() { image } else { track_image(image, $flags, $base) }
                })
            }
        }
        install_hook(&mut $table.$name, create_image);
    })*};
}

type Format = *const cl_image_format;

pub(crate) fn install_hooks(table: &mut cl_icd_dispatch) {
    install_image_hooks! { table:
        clCreateImage(context: cl_context, flags: cl_mem_flags, format: Format,
            description: *const cl_image_desc), flags, (*description).buffer;
        clCreateImageWithProperties(context: cl_context, properties: *const cl_mem_properties,
            flags: cl_mem_flags, format: Format, description: *const cl_image_desc),
            flags, (*description).buffer;
        clCreateImage2D(context: cl_context, flags: cl_mem_flags, format: Format, width: usize,
            height: usize, pitch: usize), flags, std::ptr::null_mut();
        clCreateImage3D(context: cl_context, flags: cl_mem_flags, format: Format, width: usize,
            height: usize, depth: usize, row_pitch: usize, slice_pitch: usize),
            flags, std::ptr::null_mut();
    }
}

/// An image inherits flags and a host pointer from its buffer, so its queries need emulation too.
///
/// # Safety
/// `image` is valid.
unsafe fn track_image(image: cl_mem, flags: cl_mem_flags, base: cl_mem) -> cl_mem {
    if base.is_null() {
        // SAFETY: `image` is valid.
        return unsafe { track_passthrough_buffer(image, flags) };
    }
    if let Some(object) = get_layer().objects.get(base) {
        let kind = Kind::Image {
            base: base as usize,
        };
        get_layer().objects.insert(image, Object { kind, ..object });
    }
    image
}
