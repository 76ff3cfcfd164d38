//! Hooks that give a pooled buffer the query results and the lifetime of a driver-allocated one.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use crate::abi::{catch_panic_status, install_hook, write_info_value};
use crate::objects::{Kind, Object};
use crate::statistics::{self, BufferId, update_statistics};
use crate::{get_layer, queues};

type DeclaredDestructor = unsafe extern "C" fn(cl_mem, *mut c_void);
type Destructor = unsafe extern "system" fn(cl_mem, *mut c_void);

pub(crate) fn install_hooks(table: &mut cl_icd_dispatch) {
    install_hook(&mut table.clGetMemObjectInfo, get_mem_object_info);
    install_hook(&mut table.clRetainMemObject, retain_mem_object);
    install_hook(&mut table.clReleaseMemObject, release_mem_object);
    install_hook(
        &mut table.clSetMemObjectDestructorCallback,
        set_destructor_callback,
    );
}

unsafe extern "system" fn get_mem_object_info(
    mem: cl_mem,
    parameter: cl_mem_info,
    size: usize,
    value: *mut c_void,
    size_out: *mut usize,
) -> cl_int {
    // SAFETY: the application's arguments are valid for `clGetMemObjectInfo`.
    catch_panic_status(|| unsafe {
        let Some(object) = get_layer().objects.get(mem) else {
            return call_next!(clGetMemObjectInfo(mem, parameter, size, value, size_out));
        };
        let buffer = &object.buffer;
        let write_value = |bytes: &[u8]| write_info_value(bytes, size, value, size_out);
        match (parameter, object.kind) {
            (CL_MEM_FLAGS, _) => write_value(&emulate_flags(mem, &object).to_ne_bytes()),
            (CL_MEM_HOST_PTR, _) | (CL_MEM_OFFSET, Kind::Pooled) => {
                write_value(&0usize.to_ne_bytes())
            }
            (CL_MEM_OFFSET, Kind::SubBuffer { origin }) => write_value(&origin.to_ne_bytes()),
            (CL_MEM_ASSOCIATED_MEMOBJECT, Kind::Pooled | Kind::SubBuffer { .. }) => {
                let base = object.get_base().map_or(0, |base| base as usize);
                write_value(&base.to_ne_bytes())
            }
            (CL_MEM_REFERENCE_COUNT, Kind::Pooled) if buffer.has_hidden_segment() => {
                write_value(&emulate_reference_count(&object).to_ne_bytes())
            }
            // One reference is the layer's.
            (CL_MEM_REFERENCE_COUNT, Kind::Pooled) => {
                let reference_count: cl_uint = query_mem_info(mem, parameter);
                write_value(&reference_count.saturating_sub(1).to_ne_bytes())
            }
            // Intel's GPU driver reports the size of the segment.
            (CL_MEM_SIZE, Kind::Image { .. }) if buffer.has_hidden_segment() => {
                let size_bytes: usize = query_mem_info(mem, parameter);
                write_value(&size_bytes.min(buffer.get_size_bytes()).to_ne_bytes())
            }
            // Oclgrind reports the offset in the segment.
            (CL_MEM_OFFSET, Kind::Image { .. }) => {
                let offset: usize = query_mem_info(mem, parameter);
                let offset = offset.saturating_sub(buffer.get_segment_offset());
                write_value(&offset.to_ne_bytes())
            }
            _ => call_next!(clGetMemObjectInfo(mem, parameter, size, value, size_out)),
        }
    })
}

/// Returns the driver's flags, with the application's host-pointer flags in place of the layer's.
///
/// # Safety
/// `mem` is valid, and `object` is its entry.
unsafe fn emulate_flags(mem: cl_mem, object: &Object) -> cl_mem_flags {
    let queried_mem = match object.kind {
        Kind::Pooled => object.buffer.get_segment(),
        _ => mem,
    };
    // SAFETY: `mem` is valid, and keeps its segment alive.
    match unsafe { query_mem_info::<cl_mem_flags>(queried_mem, CL_MEM_FLAGS) } {
        // On some drivers, a sub-buffer or an image inherits no host-pointer flags.
        flags if flags & CL_MEM_USE_HOST_PTR == 0 => flags,
        flags => flags & !CL_MEM_USE_HOST_PTR | object.host_flags,
    }
}

/// Returns the reference count of a buffer with a hidden segment. The layer retains the buffer for
/// each of its sub-buffers, but some drivers do not count sub-buffers. On those, the segment reports
/// only the layer's one reference, although it has a sub-buffer.
fn emulate_reference_count(object: &Object) -> cl_uint {
    // SAFETY: the application has a reference to the handle, which keeps the segment alive.
    let query_count = |mem| unsafe { query_mem_info::<cl_uint>(mem, CL_MEM_REFERENCE_COUNT) };
    let handle = object.buffer.get_handle();
    match query_count(handle) {
        count @ 2.. if query_count(object.buffer.get_segment()) == 1 => {
            count.saturating_sub(get_layer().objects.count_sub_buffers(handle) as cl_uint)
        }
        count => count,
    }
}

/// # Safety
/// `mem` is valid, and `T` is the type of `parameter`.
pub(crate) unsafe fn query_mem_info<T: Default>(mem: cl_mem, parameter: cl_mem_info) -> T {
    // SAFETY: `mem` is valid, and `T` is the type of `parameter`.
    unsafe { query_info!(clGetMemObjectInfo(mem, parameter)) }
}

unsafe extern "system" fn retain_mem_object(mem: cl_mem) -> cl_int {
    catch_panic_status(|| {
        // SAFETY: the application passes a valid `mem`.
        let status = unsafe { call_next!(clRetainMemObject(mem)) };
        if status == CL_SUCCESS {
            get_layer().objects.add_reference(mem);
            statistics::add_reference(mem);
        }
        status
    })
}

unsafe extern "system" fn release_mem_object(mem: cl_mem) -> cl_int {
    catch_panic_status(|| {
        let removed_objects = get_layer().objects.release_reference(mem);
        statistics::release_reference(mem);
        // SAFETY: the application passes a valid `mem`, and owns the reference.
        let status = unsafe { call_next!(clReleaseMemObject(mem)) };
        removed_objects.into_iter().for_each(finalize_object);
        status
    })
}

/// Releases the resources of an object whose last reference has been released.
fn finalize_object(object: Object) {
    match object.kind {
        Kind::Pooled if get_layer().pool.is_forked_child() => std::mem::forget(object),
        Kind::Pooled => {
            update_statistics(|statistics| {
                statistics.record_free(BufferId::Pooled(object.buffer.get_number()))
            });
            object.buffer.record_release();
            queues::defer_free(object.context, Arc::clone(&object.buffer));
            if object.has_destructor.load(Relaxed) {
                object.buffer.release_segment();
            }
        }
        Kind::SubBuffer { .. } if object.buffer.has_hidden_segment() => {
            // SAFETY: this is the reference that was taken when the sub-buffer was created.
            unsafe { call_next!(clReleaseMemObject(object.buffer.get_handle())) };
        }
        _ => {}
    }
}

/// A sub-buffer's callback can run while its kernel is still in flight, so a buffer with a hidden
/// segment registers the callback on that segment.
unsafe extern "system" fn set_destructor_callback(
    mem: cl_mem,
    destructor: Option<DeclaredDestructor>,
    data: *mut c_void,
) -> cl_int {
    struct Callback(Destructor, cl_mem, *mut c_void);

    unsafe extern "C" fn invoke_callback(_: cl_mem, callback: *mut c_void) {
        // SAFETY: `callback` is from `Box::into_raw`, and the driver calls this function once.
        unsafe {
            let Callback(destructor, mem, data) = *Box::from_raw(callback.cast());
            destructor(mem, data);
        }
    }

    // SAFETY: `mem` is valid and keeps its segment alive, and `destructor` has the system calling
    // convention. The driver does not keep `callback` if it returns an error.
    catch_panic_status(|| unsafe {
        let object = get_layer().objects.get(mem);
        if let Some(object) = &object {
            object.has_destructor.store(true, Relaxed);
        }
        let hidden = object
            .filter(|object| object.kind == Kind::Pooled && object.buffer.has_hidden_segment());
        let Some(function) = destructor else {
            return call_next!(clSetMemObjectDestructorCallback(mem, None, data));
        };
        let function = std::mem::transmute::<DeclaredDestructor, Destructor>(function);
        let callback = Box::into_raw(Box::new(Callback(function, mem, data)));
        let status = call_next!(clSetMemObjectDestructorCallback(
            hidden.map_or(mem, |object| object.buffer.get_segment()),
            Some(invoke_callback),
            callback.cast()
        ));
        if status != CL_SUCCESS {
            drop(Box::from_raw(callback));
        }
        status
    })
}
