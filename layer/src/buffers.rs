//! Hooks on the functions that create buffers.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Once};

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use crate::abi::{catch_panic_object, install_hook};
use crate::get_layer;
use crate::mem_object_hooks::query_mem_info;
use crate::objects::{Kind, Object};
use crate::settings::MIN_POOLED_BYTES;
use crate::statistics::{
    BufferId, record_device_limit, record_passthrough_buffer, update_statistics,
};

const KERNEL_ACCESS_FLAGS: cl_mem_flags = CL_MEM_READ_WRITE | CL_MEM_READ_ONLY | CL_MEM_WRITE_ONLY;
const HOST_ACCESS_FLAGS: cl_mem_flags =
    CL_MEM_HOST_READ_ONLY | CL_MEM_HOST_WRITE_ONLY | CL_MEM_HOST_NO_ACCESS;
const DRIVER_ALLOCATION_FLAGS: cl_mem_flags = CL_MEM_ALLOC_HOST_PTR | CL_MEM_COPY_HOST_PTR;

pub(crate) fn install_hooks(table: &mut cl_icd_dispatch) {
    install_hook(&mut table.clCreateBuffer, create_buffer);
    install_hook(
        &mut table.clCreateBufferWithProperties,
        create_buffer_with_properties,
    );
    install_hook(&mut table.clCreateSubBuffer, create_sub_buffer);
}

unsafe extern "system" fn create_buffer(
    context: cl_context,
    flags: cl_mem_flags,
    size: usize,
    host: *mut c_void,
    status: *mut cl_int,
) -> cl_mem {
    // SAFETY: the application's arguments are valid for `clCreateBuffer`.
    unsafe {
        catch_panic_object(status, |status| {
            let call_driver = || call_next!(clCreateBuffer(context, flags, size, host, status));
            create_pooled_or_passthrough(context, flags, size, host, call_driver)
        })
    }
}

unsafe extern "system" fn create_buffer_with_properties(
    context: cl_context,
    properties: *const cl_mem_properties,
    flags: cl_mem_flags,
    size: usize,
    host: *mut c_void,
    status: *mut cl_int,
) -> cl_mem {
    // SAFETY: the application's arguments are valid for `clCreateBufferWithProperties`.
    unsafe {
        catch_panic_object(status, |status| {
            let mut call_driver = || {
                call_next!(clCreateBufferWithProperties(
                    context, properties, flags, size, host, status
                ))
            };
            if properties.is_null() {
                create_pooled_or_passthrough(context, flags, size, host, call_driver)
            } else {
                track_passthrough_buffer(call_driver(), flags)
            }
        })
    }
}

/// Invalid arguments are passed through too, so that the application gets the driver's error code.
///
/// # Safety
/// `context` is null or valid, and with `CL_MEM_COPY_HOST_PTR`, `host` is null or readable for `size`.
#[inline]
unsafe fn create_pooled_or_passthrough(
    context: cl_context,
    flags: cl_mem_flags,
    size: usize,
    host: *mut c_void,
    call_driver: impl FnOnce() -> cl_mem,
) -> cl_mem {
    if flags & CL_MEM_USE_HOST_PTR != 0 {
        warn_if_misaligned(host as usize, size);
    }
    let has_supported_flags =
        flags & !(KERNEL_ACCESS_FLAGS | HOST_ACCESS_FLAGS | DRIVER_ALLOCATION_FLAGS) == 0
            && host.is_null() == (flags & CL_MEM_COPY_HOST_PTR == 0);
    let should_pool =
        get_layer().settings.should_pool(size) && has_supported_flags && !context.is_null();
    // SAFETY: `context` is null or valid, and `should_pool` implies a `host` that is null or to be
    // copied. The driver returns null or a valid buffer.
    unsafe {
        record_device_limit(context);
        let pooled = should_pool.then(|| create_pooled_buffer(context, flags, size, host));
        pooled
            .flatten()
            .unwrap_or_else(|| track_passthrough_buffer(call_driver(), flags))
    }
}

/// Records a buffer or an image whose memory the driver allocates, and returns `mem`. With
/// `CL_MEM_USE_HOST_PTR` the memory is the application's, and is not recorded.
///
/// # Safety
/// `mem` is null or valid.
pub(crate) unsafe fn track_passthrough_buffer(mem: cl_mem, flags: cl_mem_flags) -> cl_mem {
    if !mem.is_null() && flags & CL_MEM_USE_HOST_PTR == 0 {
        // SAFETY: `mem` is valid, and `CL_MEM_SIZE` is a `usize`.
        unsafe {
            let bytes = query_mem_info(mem, CL_MEM_SIZE);
            record_passthrough_buffer(mem, bytes);
            if bytes >= MIN_POOLED_BYTES {
                get_layer().pool.trim_for_driver_allocation(bytes);
            }
        }
    }
    mem
}

/// Returns `None` if the driver has to allocate the buffer.
///
/// # Safety
/// `context` is valid, `size` is not 0, and `host` is null or readable for `size`.
unsafe fn create_pooled_buffer(
    context: cl_context,
    flags: cl_mem_flags,
    size: usize,
    host: *mut c_void,
) -> Option<cl_mem> {
    let layer = get_layer();
    let access_flags = match flags {
        // SAFETY: `context` is valid.
        0 => unsafe { query_default_flags(context) }?,
        _ => flags & !DRIVER_ALLOCATION_FLAGS,
    };
    // SAFETY: `context` is valid, `size` is not 0, and `host` is null or readable for `size`.
    let result = unsafe {
        layer
            .pool
            .create_buffer(context, access_flags, size, host.cast())
    };
    let buffer = result
        .inspect_err(|error| log::info!("passing a buffer through to the driver: {error}"))
        .ok()??;
    let (handle, number) = (buffer.get_handle(), buffer.get_number());
    log::debug!("created pooled buffer {number} of {size} bytes");
    update_statistics(|statistics| statistics.record_allocation(BufferId::Pooled(number), size));
    let object = Object {
        buffer: Arc::new(buffer),
        host_flags: flags & DRIVER_ALLOCATION_FLAGS,
        context: context as usize,
        has_destructor: Arc::default(),
        kind: Kind::Pooled,
    };
    layer.objects.insert(handle, object);
    Some(handle)
}

/// Returns the `CL_MEM_FLAGS` of a buffer created with flags of 0: some drivers report
/// `CL_MEM_READ_WRITE`.
///
/// # Safety
/// `context` is valid.
unsafe fn query_default_flags(context: cl_context) -> Option<cl_mem_flags> {
    // SAFETY: `context` is valid, and `probe_buffer` is released once, after its query.
    unsafe {
        let probe_buffer = call_next!(clCreateBuffer(
            context,
            0,
            1,
            ptr::null_mut(),
            ptr::null_mut()
        ));
        (!probe_buffer.is_null()).then(|| {
            let flags = query_mem_info(probe_buffer, CL_MEM_FLAGS);
            call_next!(clReleaseMemObject(probe_buffer));
            flags
        })
    }
}

fn warn_if_misaligned(address: usize, size: usize) {
    static WARNING: Once = Once::new();
    if address != 0
        && let Some(reason) = clarena::internals::get_copy_reason(address, size)
    {
        WARNING.call_once(|| {
            log::warn!(
                "the driver may copy the CL_MEM_USE_HOST_PTR buffer of {size} bytes at \
                 {address:#x}: {reason}"
            );
        });
    }
}

unsafe extern "system" fn create_sub_buffer(
    buffer: cl_mem,
    flags: cl_mem_flags,
    kind: cl_buffer_create_type,
    info: *const c_void,
    status: *mut cl_int,
) -> cl_mem {
    // SAFETY: the application's arguments are valid for `clCreateSubBuffer`, and `buffer` keeps its
    // segment alive.
    unsafe {
        catch_panic_object(status, |status| {
            let Some(base) = get_layer()
                .objects
                .get(buffer)
                .filter(|object| object.kind == Kind::Pooled)
            else {
                return call_next!(clCreateSubBuffer(buffer, flags, kind, info, status));
            };
            let segment = base.buffer.get_segment();
            let region = info.cast::<cl_buffer_region>().as_ref();
            let Some(&cl_buffer_region { origin, size }) =
                region.filter(|_| kind == CL_BUFFER_CREATE_TYPE_REGION)
            else {
                return call_next!(clCreateSubBuffer(segment, flags, kind, info, status));
            };
            // A hidden segment is larger than the buffer, so the driver would accept this region.
            if base.buffer.has_hidden_segment()
                && origin.saturating_add(size) > base.buffer.get_size_bytes()
            {
                *status = CL_INVALID_VALUE;
                return ptr::null_mut();
            }
            let region = cl_buffer_region {
                origin: origin + base.buffer.get_segment_offset(),
                size,
            };
            let sub_buffer = call_next!(clCreateSubBuffer(
                segment,
                flags,
                kind,
                (&raw const region).cast(),
                status
            ));
            if !sub_buffer.is_null() {
                if base.buffer.has_hidden_segment() {
                    // The driver retains the segment, but a sub-buffer has to retain `buffer`.
                    call_next!(clRetainMemObject(buffer));
                }
                get_layer().objects.insert(
                    sub_buffer,
                    Object {
                        kind: Kind::SubBuffer { origin },
                        ..base
                    },
                );
            }
            sub_buffer
        })
    }
}
