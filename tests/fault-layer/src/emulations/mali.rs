//! The worst case of Arm's driver. It copies host pointers. It maps its own memory at a new address
//! each time, with only the requested access, and makes that address inaccessible at the unmap.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

/// The offset of a mapping within its first page.
const PAGE_OFFSET_BYTES: usize = 128;
const POISON_BYTE: u8 = 0xEE;
/// The number of unmapped ranges that stay reserved and inaccessible.
const MAX_RETIRED_RANGE_COUNT: usize = 64;

static RELOCATES_EVERY_MAP: AtomicBool = AtomicBool::new(false);
/// Each buffer's host pointer, if it has one, by handle.
static HOST_POINTERS: Mutex<BTreeMap<usize, Option<usize>>> = Mutex::new(BTreeMap::new());
/// Keyed by handle and mapped address.
static MAPPINGS: Mutex<BTreeMap<(usize, usize), Vec<Mapping>>> = Mutex::new(BTreeMap::new());
static RETIRED_RANGES: Mutex<VecDeque<Range<usize>>> = Mutex::new(VecDeque::new());

struct Mapping {
    byte_range: Range<usize>,
    flags: cl_map_flags,
    /// The address that the driver's transfers use.
    address: usize,
    staging_pages: Option<StagingPages>,
}

/// Two mappings of the same pages, so that the application's can be revoked before the driver's
/// transfers complete.
struct StagingPages {
    driver_address: usize,
    application_address: usize,
    len: usize,
}

impl StagingPages {
    fn new(bytes: usize, flags: cl_map_flags) -> Self {
        let (len, protection) = (
            PAGE_OFFSET_BYTES + bytes,
            libc::PROT_READ | libc::PROT_WRITE,
        );
        let mmap_flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
        // SAFETY: both are new mappings of this length.
        unsafe {
            let driver_address = libc::mmap(ptr::null_mut(), len, protection, mmap_flags, -1, 0);
            let application_address = libc::mremap(driver_address, 0, len, libc::MREMAP_MAYMOVE);
            assert!(
                application_address != libc::MAP_FAILED,
                "mremap of {len} bytes failed: the address space is exhausted"
            );
            match flags {
                CL_MAP_READ => _ = libc::mprotect(application_address, len, libc::PROT_READ),
                CL_MAP_WRITE_INVALIDATE_REGION => application_address.write_bytes(POISON_BYTE, len),
                _ => {}
            }
            Self {
                driver_address: driver_address as usize,
                application_address: application_address as usize,
                len,
            }
        }
    }

    /// # Safety
    /// `unmap_event` is the event of the last transfer.
    unsafe fn retire(self, unmap_event: cl_event) {
        extern "C" fn free_staging_pages(_: cl_event, _: cl_int, staging_pages: *mut c_void) {
            // SAFETY: the pointer is the `Box<StagingPages>` that `retire` leaked, and the driver
            // calls back once.
            unsafe {
                let staging_pages = Box::from_raw(staging_pages.cast::<StagingPages>());
                libc::munmap(staging_pages.driver_address as _, staging_pages.len);
            }
        }
        let mmap_flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        let mut retired = RETIRED_RANGES.lock().unwrap();
        // SAFETY: this module mapped these ranges, and the application has unmapped them.
        unsafe {
            libc::mmap(
                self.application_address as _,
                self.len,
                libc::PROT_NONE,
                mmap_flags,
                -1,
                0,
            );
            retired.push_back(self.application_address..self.application_address + self.len);
            if retired.len() > MAX_RETIRED_RANGE_COUNT
                && let Some(oldest) = retired.pop_front()
            {
                libc::munmap(oldest.start as _, oldest.len());
            }
            let staging_pages = Box::into_raw(Box::new(self)).cast();
            call_driver!(clSetEventCallback(
                unmap_event,
                CL_COMPLETE,
                Some(free_staging_pages),
                staging_pages
            ));
        }
    }
}

pub(super) fn install_hooks(table: &mut cl_icd_dispatch) {
    table.clCreateBuffer = Some(create_buffer);
    table.clCreateSubBuffer = Some(create_sub_buffer);
    table.clEnqueueMapBuffer = Some(enqueue_map_buffer);
    table.clEnqueueUnmapMemObject = Some(enqueue_unmap);
}

/// Emulates a driver that maps its own memory even for a buffer with a host pointer.
pub(super) fn install_hooks_with_relocated_maps(table: &mut cl_icd_dispatch) {
    RELOCATES_EVERY_MAP.store(true, Relaxed);
    install_hooks(table);
}

fn get_host_pointer(mem: cl_mem) -> Option<usize> {
    *HOST_POINTERS.lock().unwrap().get(&(mem as usize))?
}

unsafe extern "C" fn create_buffer(
    context: cl_context,
    mut flags: cl_mem_flags,
    bytes: usize,
    host_pointer: *mut c_void,
    status: *mut cl_int,
) -> cl_mem {
    let has_host_pointer = flags & CL_MEM_USE_HOST_PTR != 0;
    if has_host_pointer {
        flags ^= CL_MEM_USE_HOST_PTR | CL_MEM_COPY_HOST_PTR;
    }
    // SAFETY: `context` is live, and `host_pointer` is null or has `bytes` bytes.
    let mem = unsafe { call_driver!(clCreateBuffer(context, flags, bytes, host_pointer, status)) };
    let pointer =
        (has_host_pointer && !RELOCATES_EVERY_MAP.load(Relaxed)).then_some(host_pointer as usize);
    HOST_POINTERS.lock().unwrap().insert(mem as usize, pointer);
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
    unsafe {
        let mem = call_driver!(clCreateSubBuffer(parent, flags, kind, region, status));
        let pointer = get_host_pointer(parent)
            .map(|address| address + (*region.cast::<cl_buffer_region>()).origin);
        HOST_POINTERS.lock().unwrap().insert(mem as usize, pointer);
        mem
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
    let (address, mapped_address, staging_pages) = match get_host_pointer(mem) {
        Some(host_pointer) => (host_pointer + offset, host_pointer + offset, None),
        None => {
            let staging_pages = StagingPages::new(bytes, flags);
            (
                staging_pages.driver_address + PAGE_OFFSET_BYTES,
                staging_pages.application_address + PAGE_OFFSET_BYTES,
                Some(staging_pages),
            )
        }
    };
    // SAFETY: the handles are live, the outputs are null or writable, and `address` stays valid
    // until the unmap has completed.
    unsafe {
        let result = if flags == CL_MAP_WRITE_INVALIDATE_REGION && is_blocking == CL_FALSE {
            call_driver!(clEnqueueMarkerWithWaitList(
                queue, wait_count, wait_list, event
            ))
        } else {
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
        };
        if !status.is_null() {
            *status = result;
        }
        if result != CL_SUCCESS {
            return ptr::null_mut();
        }
    }
    let mut mappings = MAPPINGS.lock().unwrap();
    mappings
        .entry((mem as usize, mapped_address))
        .or_default()
        .push(Mapping {
            byte_range: offset..offset + bytes,
            flags,
            address,
            staging_pages,
        });
    mapped_address as _
}

unsafe extern "C" fn enqueue_unmap(
    queue: cl_command_queue,
    mem: cl_mem,
    pointer: *mut c_void,
    wait_count: cl_uint,
    wait_list: *const cl_event,
    event: *mut cl_event,
) -> cl_int {
    let (key, mut mappings) = ((mem as usize, pointer as usize), MAPPINGS.lock().unwrap());
    let mapping = mappings.get_mut(&key).and_then(Vec::pop);
    if mappings.get(&key).is_some_and(Vec::is_empty) {
        mappings.remove(&key);
    }
    drop(mappings);
    // SAFETY: the handles are live, and `mapping.address` stays valid until this command has
    // completed.
    unsafe {
        let Some(mapping) = mapping else {
            return call_driver!(clEnqueueUnmapMemObject(
                queue, mem, pointer, wait_count, wait_list, event
            ));
        };
        let (Range { start, end }, source_pointer) = (mapping.byte_range, mapping.address as _);
        let mut unmap_event = ptr::null_mut();
        let result = match mapping.flags {
            CL_MAP_READ => call_driver!(clEnqueueMarkerWithWaitList(
                queue,
                wait_count,
                wait_list,
                &mut unmap_event
            )),
            _ => call_driver!(clEnqueueWriteBuffer(
                queue,
                mem,
                CL_FALSE,
                start,
                end - start,
                source_pointer,
                wait_count,
                wait_list,
                &mut unmap_event
            )),
        };
        if result == CL_SUCCESS {
            mapping
                .staging_pages
                .into_iter()
                .for_each(|pages| pages.retire(unmap_event));
            match event.as_mut() {
                Some(event) => *event = unmap_event,
                None => _ = call_driver!(clReleaseEvent(unmap_event)),
            }
        }
        result
    }
}
