//! Intel's driver on i915: it pins every page of a host pointer, and a map blocks on its wait list.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;
use std::sync::Mutex;

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

const REGISTER_BUFFERS: u32 = 0;
const UNREGISTER_BUFFERS: u32 = 1;
const MAX_IOVEC_BYTES: usize = 1 << 30;

/// Keyed by the segment's `cl_mem`.
static PINNED_RANGES: Mutex<BTreeMap<usize, PinnedRange>> = Mutex::new(BTreeMap::new());

/// An io_uring, whose registered buffers are pinned as a GPU's are.
struct PinnedRange(OwnedFd);

impl PinnedRange {
    fn new(host_pointer: *mut c_void, bytes: usize) -> io::Result<Self> {
        let check_status = |status| {
            (status >= 0)
                .then_some(status)
                .ok_or_else(io::Error::last_os_error)
        };
        let iovecs = (0..bytes)
            .step_by(MAX_IOVEC_BYTES)
            .map(|start| libc::iovec {
                iov_base: host_pointer.wrapping_byte_add(start),
                iov_len: MAX_IOVEC_BYTES.min(bytes - start),
            });
        let (iovecs, mut parameters) = (iovecs.collect::<Vec<_>>(), [0u64; 15]);
        // SAFETY: `parameters` has the size of `io_uring_params`, and nothing else owns the new
        // descriptor.
        unsafe {
            let ring = check_status(libc::syscall(libc::SYS_io_uring_setup, 1, &mut parameters))?;
            let (pinned_range, syscall_number) = (
                Self(OwnedFd::from_raw_fd(ring as _)),
                libc::SYS_io_uring_register,
            );
            let (iovec_pointer, iovec_count) = (iovecs.as_ptr(), iovecs.len());
            check_status(libc::syscall(
                syscall_number,
                ring,
                REGISTER_BUFFERS,
                iovec_pointer,
                iovec_count,
            ))
            .map(|_| pinned_range)
        }
    }
}

impl Drop for PinnedRange {
    /// Unregisters the buffers, because closing the ring unpins them asynchronously.
    fn drop(&mut self) {
        let (ring, null_pointer) = (self.0.as_raw_fd(), ptr::null::<c_void>());
        // SAFETY: the ring is open.
        unsafe {
            libc::syscall(
                libc::SYS_io_uring_register,
                ring,
                UNREGISTER_BUFFERS,
                null_pointer,
                0,
            )
        };
    }
}

pub(super) fn install_hooks(table: &mut cl_icd_dispatch) {
    table.clCreateBuffer = Some(create_buffer);
    table.clSetMemObjectDestructorCallback = Some(set_destructor_callback);
    table.clEnqueueMapBuffer = Some(enqueue_map_buffer);
}

extern "C" fn unpin_pages(mem: cl_mem, _: *mut c_void) {
    PINNED_RANGES.lock().unwrap().remove(&(mem as usize));
}

/// # Safety
/// `mem` is valid.
unsafe fn register_unpin_callback(mem: cl_mem) {
    // SAFETY: `mem` is live, and `unpin_pages` ignores its user data.
    unsafe {
        call_driver!(clSetMemObjectDestructorCallback(
            mem,
            Some(unpin_pages),
            ptr::null_mut()
        ))
    };
}

unsafe extern "C" fn create_buffer(
    context: cl_context,
    flags: cl_mem_flags,
    bytes: usize,
    host_pointer: *mut c_void,
    status: *mut cl_int,
) -> cl_mem {
    // SAFETY: `context` is live, `host_pointer` is null or has `bytes` bytes, and a non-null `mem`
    // is live.
    unsafe {
        let mem = call_driver!(clCreateBuffer(context, flags, bytes, host_pointer, status));
        if !mem.is_null() && flags & (CL_MEM_USE_HOST_PTR | CL_MEM_READ_ONLY) == CL_MEM_USE_HOST_PTR
        {
            let pinned_range = PinnedRange::new(host_pointer, bytes)
                .expect("pinning needs io_uring, and a high `ulimit -l`");
            PINNED_RANGES
                .lock()
                .unwrap()
                .insert(mem as usize, pinned_range);
            register_unpin_callback(mem);
        }
        mem
    }
}

/// Registers `unpin_pages` again after `callback`. Callbacks run in reverse order of registration,
/// so the pages are unpinned first.
unsafe extern "C" fn set_destructor_callback(
    mem: cl_mem,
    callback: Option<unsafe extern "C" fn(cl_mem, *mut c_void)>,
    user_data: *mut c_void,
) -> cl_int {
    // SAFETY: `mem` is live, and `user_data` is what `callback` expects.
    unsafe {
        let status = call_driver!(clSetMemObjectDestructorCallback(mem, callback, user_data));
        if PINNED_RANGES.lock().unwrap().contains_key(&(mem as usize)) {
            register_unpin_callback(mem);
        }
        status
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
    // SAFETY: the handles are live, `wait_list` has `wait_count` events, and the outputs are null
    // or writable.
    unsafe {
        if wait_count > 0 {
            call_driver!(clWaitForEvents(wait_count, wait_list));
        }
        call_driver!(clEnqueueMapBuffer(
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
        ))
    }
}
