//! The live arenas and buffers by handle, so that a stale handle is an error and is never dereferenced.
//!
//! Values leave these tables before they drop, since an arena's last drop waits for the device.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use clarena::opencl3::memory::ClMem;
use clarena::{Arena, RawBuffer};
use opencl_sys::{CL_INVALID_MEM_OBJECT, CL_INVALID_VALUE, cl_mem};
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::clarena_arena;
use crate::status::{ApiError, ApiResult};

#[derive(Clone)]
pub(crate) struct ArenaEntry {
    pub(crate) arena: Arena,
    /// Whether the arena's queue is the caller's.
    pub(crate) has_queue: bool,
}

type Table<T> = Mutex<FxHashMap<usize, T>>;

static ARENAS: Table<ArenaEntry> = Mutex::new(FxHashMap::with_hasher(FxBuildHasher));
static BUFFERS: Table<Arc<RawBuffer>> = Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

/// An identifier is never reused, unlike an address.
static NEXT_ARENA_ID: AtomicUsize = AtomicUsize::new(1);

pub(crate) fn insert_arena(entry: ArenaEntry) -> clarena_arena {
    let id = NEXT_ARENA_ID.fetch_add(1, Relaxed);
    ARENAS.lock().insert(id, entry);
    std::ptr::without_provenance_mut(id)
}

pub(crate) fn find_arena(handle: clarena_arena) -> ApiResult<ArenaEntry> {
    let entry = ARENAS.lock().get(&handle.addr()).cloned();
    entry.ok_or_else(|| describe_unknown_arena(handle))
}

pub(crate) fn remove_arena(handle: clarena_arena) -> ApiResult<ArenaEntry> {
    let entry = ARENAS.lock().remove(&handle.addr());
    entry.ok_or_else(|| describe_unknown_arena(handle))
}

pub(crate) fn insert_buffer(buffer: RawBuffer) -> cl_mem {
    let (handle, buffer) = (buffer.get(), Arc::new(buffer));
    BUFFERS.lock().insert(handle.addr(), buffer);
    handle
}

pub(crate) fn find_buffer(handle: cl_mem) -> ApiResult<Arc<RawBuffer>> {
    let buffer = BUFFERS.lock().get(&handle.addr()).cloned();
    buffer.ok_or_else(|| describe_unknown_buffer(handle))
}

pub(crate) fn remove_buffer(handle: cl_mem) -> ApiResult<Arc<RawBuffer>> {
    let buffer = BUFFERS.lock().remove(&handle.addr());
    buffer.ok_or_else(|| describe_unknown_buffer(handle))
}

fn describe_unknown_arena(handle: clarena_arena) -> ApiError {
    let message =
        format!("arena {handle:p} is not from clarena_create_arena, or was already released");
    ApiError::new(CL_INVALID_VALUE, message)
}

fn describe_unknown_buffer(handle: cl_mem) -> ApiError {
    let message =
        format!("buffer {handle:p} is not from clarena_create_buffer, or was already released");
    ApiError::new(CL_INVALID_MEM_OBJECT, message)
}
