//! AMD's driver on Windows, when it cannot pin a mebibyte or more. It copies such a buffer silently,
//! and a map of a sub-buffer fetches only what was written through that sub-buffer or its parent.
//! An image over a buffer is mapped into a staging copy.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::Mutex;

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

const MIN_COPIED_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
struct CopiedObject {
    host_address: usize,
    parent: Option<usize>,
    is_written: bool,
}

/// Keyed by handle.
static COPIED_OBJECTS: Mutex<BTreeMap<usize, Option<CopiedObject>>> = Mutex::new(BTreeMap::new());
/// The maps of copied objects, by handle and address.
static MAPPINGS: Mutex<BTreeMap<(usize, usize), Vec<Mapping>>> = Mutex::new(BTreeMap::new());

/// A mapping's size in bytes and its flags.
type Mapping = (usize, cl_map_flags);

pub(super) fn install_hooks(table: &mut cl_icd_dispatch) {
    table.clCreateBuffer = Some(create_buffer);
    table.clCreateSubBuffer = Some(create_sub_buffer);
    table.clSetKernelArg = Some(set_kernel_arg);
    table.clEnqueueFillBuffer = Some(enqueue_fill_buffer);
    table.clEnqueueMapBuffer = Some(enqueue_map_buffer);
    table.clEnqueueMapImage = Some(enqueue_map_image);
    table.clEnqueueUnmapMemObject = Some(enqueue_unmap);
}

fn find_copied_object(mem: usize) -> Option<CopiedObject> {
    *COPIED_OBJECTS.lock().unwrap().get(&mem)?
}

fn record_write(mem: usize) {
    if let Some(Some(object)) = COPIED_OBJECTS.lock().unwrap().get_mut(&mem) {
        object.is_written = true;
    }
}

unsafe extern "C" fn create_buffer(
    context: cl_context,
    mut flags: cl_mem_flags,
    bytes: usize,
    host_pointer: *mut c_void,
    status: *mut cl_int,
) -> cl_mem {
    let is_copied = flags & CL_MEM_USE_HOST_PTR != 0 && bytes >= MIN_COPIED_BYTES;
    if is_copied {
        flags ^= CL_MEM_USE_HOST_PTR | CL_MEM_COPY_HOST_PTR;
    }
    // SAFETY: `context` is live, and `host_pointer` is null or has `bytes` bytes.
    let mem = unsafe { call_driver!(clCreateBuffer(context, flags, bytes, host_pointer, status)) };
    let object = is_copied.then_some(CopiedObject {
        host_address: host_pointer as usize,
        parent: None,
        is_written: false,
    });
    COPIED_OBJECTS.lock().unwrap().insert(mem as usize, object);
    mem
}

unsafe extern "C" fn create_sub_buffer(
    parent: cl_mem,
    flags: cl_mem_flags,
    kind: cl_buffer_create_type,
    region: *const c_void,
    status: *mut cl_int,
) -> cl_mem {
    // SAFETY: `parent` is live, and `region` is a `cl_buffer_region`, the only creation type.
    let (mem, origin) = unsafe {
        let mem = call_driver!(clCreateSubBuffer(parent, flags, kind, region, status));
        (mem, (*region.cast::<cl_buffer_region>()).origin)
    };
    let object = find_copied_object(parent as usize).map(|object| CopiedObject {
        host_address: object.host_address + origin,
        parent: Some(parent as usize),
        is_written: false,
    });
    COPIED_OBJECTS.lock().unwrap().insert(mem as usize, object);
    mem
}

unsafe extern "C" fn set_kernel_arg(
    kernel: cl_kernel,
    index: cl_uint,
    size: usize,
    value: *const c_void,
) -> cl_int {
    // SAFETY: `kernel` is live, and `value` is null or has `size` bytes.
    unsafe {
        if size == size_of::<cl_mem>() && !value.is_null() {
            record_write(value.cast::<usize>().read_unaligned());
        }
        call_driver!(clSetKernelArg(kernel, index, size, value))
    }
}

unsafe extern "C" fn enqueue_fill_buffer(
    queue: cl_command_queue,
    mem: cl_mem,
    pattern: *const c_void,
    pattern_bytes: usize,
    offset: usize,
    bytes: usize,
    wait_count: cl_uint,
    wait_list: *const cl_event,
    event: *mut cl_event,
) -> cl_int {
    record_write(mem as usize);
    // SAFETY: the handles are live, `pattern` has `pattern_bytes` bytes, and `wait_list` has
    // `wait_count` events.
    unsafe {
        call_driver!(clEnqueueFillBuffer(
            queue,
            mem,
            pattern,
            pattern_bytes,
            offset,
            bytes,
            wait_count,
            wait_list,
            event
        ))
    }
}

unsafe extern "C" fn enqueue_map_buffer(
    queue: cl_command_queue,
    mem: cl_mem,
    is_blocking: cl_bool,
    flags: cl_map_flags,
    offset: usize,
    bytes: usize,
    wait_count: cl_uint,
    wait_list: *const cl_event,
    event: *mut cl_event,
    status: *mut cl_int,
) -> *mut c_void {
    // SAFETY: the handles are live, the outputs are null or writable, and the host memory at
    // `address` outlives the buffer.
    unsafe {
        let Some(object) = find_copied_object(mem as usize) else {
            return call_driver!(clEnqueueMapBuffer(
                queue,
                mem,
                is_blocking,
                flags,
                offset,
                bytes,
                wait_count,
                wait_list,
                event,
                status
            ));
        };
        let address = object.host_address + offset;
        let is_stale = object.is_written
            || (object.parent).is_none_or(|parent| {
                find_copied_object(parent).is_some_and(|parent_object| parent_object.is_written)
            });
        let result = if is_stale && flags != CL_MAP_WRITE_INVALIDATE_REGION {
            call_driver!(clEnqueueReadBuffer(
                queue,
                mem,
                is_blocking,
                offset,
                bytes,
                address as _,
                wait_count,
                wait_list,
                event
            ))
        } else {
            call_driver!(clEnqueueMarkerWithWaitList(
                queue, wait_count, wait_list, event
            ))
        };
        if !status.is_null() {
            *status = result;
        }
        let mut mappings = MAPPINGS.lock().unwrap();
        mappings
            .entry((mem as usize, address))
            .or_default()
            .push((bytes, flags));
        address as _
    }
}

unsafe extern "C" fn enqueue_unmap(
    queue: cl_command_queue,
    mem: cl_mem,
    pointer: *mut c_void,
    wait_count: cl_uint,
    wait_list: *const cl_event,
    event: *mut cl_event,
) -> cl_int {
    let key = (mem as usize, pointer as usize);
    let mapping = MAPPINGS.lock().unwrap().get_mut(&key).and_then(Vec::pop);
    // SAFETY: the handles are live, and the host memory at `pointer` outlives the buffer.
    unsafe {
        match mapping.zip(find_copied_object(mem as usize)) {
            None => call_driver!(clEnqueueUnmapMemObject(
                queue, mem, pointer, wait_count, wait_list, event
            )),
            Some(((_, CL_MAP_READ), _)) => {
                call_driver!(clEnqueueMarkerWithWaitList(
                    queue, wait_count, wait_list, event
                ))
            }
            Some(((bytes, _), object)) => {
                let offset = pointer as usize - object.host_address;
                call_driver!(clEnqueueWriteBuffer(
                    queue, mem, CL_FALSE, offset, bytes, pointer, wait_count, wait_list, event
                ))
            }
        }
    }
}

/// The staging copy is never freed or written back, since the library must reject its address.
unsafe extern "C" fn enqueue_map_image(
    queue: cl_command_queue,
    mem: cl_mem,
    is_blocking: cl_bool,
    flags: cl_map_flags,
    origin: *const usize,
    extent: *const usize,
    row_pitch: *mut usize,
    slice_pitch: *mut usize,
    wait_count: cl_uint,
    wait_list: *const cl_event,
    event: *mut cl_event,
    status: *mut cl_int,
) -> *mut c_void {
    let mut buffer: cl_mem = ptr::null_mut();
    // SAFETY: the handles are live, `extent` has three elements, and a successful map has
    // initialised `*row_pitch`.
    unsafe {
        let (size, value) = (size_of_val(&buffer), (&raw mut buffer).cast());
        call_driver!(clGetMemObjectInfo(
            mem,
            CL_MEM_ASSOCIATED_MEMOBJECT,
            size,
            value,
            ptr::null_mut()
        ));
        let pointer = call_driver!(clEnqueueMapImage(
            queue,
            mem,
            is_blocking,
            flags,
            origin,
            extent,
            row_pitch,
            slice_pitch,
            wait_count,
            wait_list,
            event,
            status
        ));
        if buffer.is_null() || pointer.is_null() {
            return pointer;
        }
        vec![0u8; *row_pitch * *extent.add(1)]
            .leak()
            .as_mut_ptr()
            .cast()
    }
}
