//! AMD's ROCm driver, which keeps every registered host range resident until it is unmapped.

use std::ffi::c_void;
use std::fs;

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

pub(super) fn install_hooks(table: &mut cl_icd_dispatch) {
    table.clCreateBuffer = Some(create_buffer);
    table.clFinish = Some(finish_queue);
}

unsafe extern "C" fn create_buffer(
    context: cl_context,
    flags: cl_mem_flags,
    bytes: usize,
    host_pointer: *mut c_void,
    status: *mut cl_int,
) -> cl_mem {
    // SAFETY: `context` is live, `host_pointer` is null or has `bytes` bytes, and `MADV_RANDOM`
    // changes no contents.
    unsafe {
        if flags & CL_MEM_USE_HOST_PTR != 0 {
            // Like a ROCm registration, this flag survives `MADV_DONTNEED` but not `munmap`.
            libc::madvise(host_pointer, bytes, libc::MADV_RANDOM);
        }
        call_driver!(clCreateBuffer(context, flags, bytes, host_pointer, status))
    }
}

/// Repopulates the registered ranges. The real driver does so asynchronously; doing it in
/// `clFinish` makes tests deterministic.
unsafe extern "C" fn finish_queue(queue: cl_command_queue) -> cl_int {
    let mut range = 0..0;
    for line in fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        let first_field = line.split(' ').next().unwrap_or_default();
        if let Some((start, end)) = first_field.split_once('-') {
            let parse_hex = |text| usize::from_str_radix(text, 16).unwrap();
            range = parse_hex(start)..parse_hex(end);
        } else if first_field == "VmFlags:" && line.contains(" rr") {
            // SAFETY: `MADV_POPULATE_WRITE` changes no contents.
            unsafe { libc::madvise(range.start as _, range.len(), libc::MADV_POPULATE_WRITE) };
        }
    }
    // SAFETY: `queue` is live.
    unsafe { call_driver!(clFinish(queue)) }
}
