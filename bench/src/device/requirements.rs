//! A trace's memory requirements, computed without a driver.

use std::cell::RefCell;

use bytesize::ByteSize;
use clarena::DeviceInfo;
use clarena::internals::{RawAllocator, get_recommended_capacity};

use super::MIB;
use super::pool::{Pool, PoolStats};
use crate::traces::Trace;

/// A margin for the slabs that small buffers share.
const SLAB_MARGIN_BYTES: usize = 4 * MIB;

/// A trace and the memory that it requires.
pub struct MemoryRequirements {
    pub trace: Trace,
    pub peak_bytes: usize,
    /// The peak, with every buffer rounded up to whole pages.
    pub page_aligned_peak_bytes: usize,
    /// The high-water mark of first-fit on whole pages.
    pub high_water_mark_bytes: usize,
    /// What a size-class pool holds after the first pass.
    pub pool: PoolStats,
}

impl MemoryRequirements {
    pub fn from_trace(trace: &Trace) -> Self {
        let (mut trace, page_bytes) = (trace.clone(), region::page::size());
        // These traces peak at 1 MiB, where rounding to pages would hide their fragmentation.
        if trace.name.starts_with("minimalloc-") {
            trace.name += " x256";
            trace.events.iter_mut().for_each(|event| event.bytes *= 256);
        }
        let pool = Pool::new();
        trace.create_replayer(
            |bytes| pool.allocate(bytes, drop),
            |pooled| pool.free(pooled),
        )();
        Self {
            peak_bytes: trace.compute_peak_units(1),
            page_aligned_peak_bytes: trace.compute_peak_units(page_bytes) * page_bytes,
            high_water_mark_bytes: compute_high_water_mark(&trace, page_bytes),
            pool: pool.get_stats(),
            trace,
        }
    }

    /// A capacity at which no page should have to move.
    pub fn get_recommended_capacity(&self) -> usize {
        get_recommended_capacity(self.high_water_mark_bytes)
    }

    /// Lists capacities from the guaranteed minimum to twice the high-water mark. Most are below
    /// the high-water mark.
    pub fn list_capacities(&self) -> Vec<usize> {
        let min_bytes =
            self.page_aligned_peak_bytes + self.page_aligned_peak_bytes / 100 + SLAB_MARGIN_BYTES;
        let up_to_recommended = (0..=3)
            .map(|thirds| min_bytes + (self.get_recommended_capacity() - min_bytes) * thirds / 3);
        let above_recommended = [
            self.high_water_mark_bytes * 3 / 2,
            self.high_water_mark_bytes * 2,
        ]
        .into_iter();
        up_to_recommended
            .chain(above_recommended.filter(|&bytes| bytes > self.get_recommended_capacity()))
            .collect()
    }

    /// Returns why the trace cannot run on `device` if the cases hold `bytes` in total.
    pub fn get_skip_reason(&self, device: &DeviceInfo, bytes: usize) -> Option<String> {
        let largest_buffer_bytes = self.trace.events.iter().map(|event| event.bytes).max()?;
        let limits = [
            ("the cases need", bytes, device.recommended_capacity()),
            (
                "one buffer needs",
                largest_buffer_bytes,
                device.max_allocation,
            ),
        ];
        let (subject, required, limit) = limits
            .into_iter()
            .find(|(_, required, limit)| required > limit)?;
        let [required, limit] = [required, limit].map(|bytes| ByteSize(bytes as u64));
        Some(format!(
            "{subject} {required}, but the device's limit is {limit}"
        ))
    }

    /// Returns why `device` cannot hold a new driver buffer for each request of a pass. Without a
    /// wait they are all in flight at once, and only a CPU device leaves their pages uncommitted.
    /// A driver may still hold the previous pass's buffers too.
    pub fn get_in_flight_skip_reason(&self, device: &DeviceInfo) -> Option<String> {
        let pass_bytes: usize = self.trace.events.iter().map(|event| event.bytes).sum();
        let required_bytes = 2 * pass_bytes + self.pool.bytes;
        (!device.is_cpu && required_bytes > device.memory).then(|| {
            let [required, limit] =
                [required_bytes, device.memory].map(|bytes| ByteSize(bytes as u64));
            format!("the driver's buffers need {required}, but the device's memory is {limit}")
        })
    }
}

fn compute_high_water_mark(trace: &Trace, page_bytes: usize) -> usize {
    let allocator = RefCell::new(RawAllocator::new_first_fit(page_bytes as u64));
    let allocate = |bytes| allocator.borrow_mut().allocate(bytes as u64, 1).unwrap().1;
    trace.create_replayer(allocate, |block| allocator.borrow_mut().free(block))();
    allocator.into_inner().high_water_mark as usize
}
