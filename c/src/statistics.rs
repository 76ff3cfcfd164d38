//! The statistics as a C struct.

use clarena::Arena;
use opencl_sys::cl_bool;

/// How an arena's memory is used.
#[repr(C)]
#[derive(Debug)]
pub struct clarena_statistics {
    /// The maximum memory that the arena can commit.
    pub capacity_bytes: usize,
    /// The memory that is committed now.
    pub resident_bytes: usize,
    /// The total size of the live buffers.
    pub live_bytes: usize,
    /// The number of live buffers.
    pub live_buffer_count: usize,
    /// The maximum of `live_bytes` so far.
    pub peak_bytes: usize,
    /// Released buffers that wait for the device or the driver. They count as free.
    pub pending_bytes: usize,
    /// Released buffers that are kept for the next request of their size. They count as free.
    pub cached_bytes: usize,
    /// Released buffers that are still retained, or whose commands have failed or timed out.
    pub withheld_bytes: usize,
    /// The number of requests that reused an existing `cl_mem`.
    pub hit_count: u64,
    /// The number of requests that created a `cl_mem`.
    pub miss_count: u64,
    /// Whether the device accesses the arena's host memory without a copy.
    pub is_zero_copy: cl_bool,
}

impl From<&Arena> for clarena_statistics {
    fn from(arena: &Arena) -> Self {
        let stats = arena.stats();
        Self {
            capacity_bytes: stats.capacity,
            resident_bytes: stats.resident,
            live_bytes: stats.live,
            live_buffer_count: stats.live_buffers,
            peak_bytes: stats.peak,
            pending_bytes: stats.pending,
            cached_bytes: stats.cached,
            withheld_bytes: stats.withheld,
            hit_count: stats.hits,
            miss_count: stats.misses,
            is_zero_copy: arena.is_zero_copy().into(),
        }
    }
}
