//! Fill patterns, red zones, and inaccessible guard pages between segments.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use region::Protection;
use rustc_hash::FxHashSet;

use super::{HostRange, get_page_size};
use crate::error::Result;
use crate::wait::lock;

const UNINITIALIZED_PATTERN: u8 = 0xCD;
const FREED_PATTERN: u8 = 0xDD;

/// Each range with guard pages adds up to four of the 65,530 mappings that a process may have.
/// Ranges beyond this limit get only red zones.
const MAX_PROTECTED_RANGES: usize = 4096;

static PROTECTED_RANGE_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Returns the expected red zone byte at `address`. The pattern varies by address, and avoids the
/// values that kernels commonly write.
fn get_red_zone_byte(address: usize) -> u8 {
    0xA1 + (address % 29) as u8
}

/// Fills `buffer` with `UNINITIALIZED_PATTERN`, and the rest of `segment` with the red zone
/// pattern.
///
/// # Safety
/// `segment` is writable and contains `buffer`, and nothing else refers to it yet.
pub(crate) unsafe fn fill_red_zones(segment: HostRange, buffer: HostRange) {
    // SAFETY: `buffer` and its red zones are inside `segment`, which is writable and unaliased.
    unsafe {
        (buffer.address as *mut u8).write_bytes(UNINITIALIZED_PATTERN, buffer.bytes);
        for address in list_red_zones(segment, buffer).into_iter().flatten() {
            (address as *mut u8).write(get_red_zone_byte(address));
        }
    }
}

/// Returns the offset from the start of `buffer` of the nearest corrupted red zone byte, if any.
///
/// `visit` passes a red zone's bytes to a callback, which restores the pattern and returns whether
/// it changed any byte. Each overrun is therefore reported once.
pub(crate) fn find_overrun(
    segment: HostRange,
    buffer: HostRange,
    visit: impl Fn(HostRange, &mut dyn FnMut(&mut [u8]) -> bool) -> Result<()>,
) -> Result<Option<isize>> {
    let mut nearest_offset = None;
    for red_zone in list_red_zones(segment, buffer) {
        visit(red_zone.clone().into(), &mut |bytes| {
            let corrupted = red_zone
                .clone()
                .zip(bytes)
                .filter(|(address, byte)| **byte != get_red_zone_byte(*address));
            let offsets = corrupted.map(|(address, byte)| {
                *byte = get_red_zone_byte(address);
                address.wrapping_sub(buffer.address) as isize
            });
            let offset_in_zone = offsets.min_by_key(|offset| offset.unsigned_abs());
            nearest_offset = offset_in_zone.or(nearest_offset);
            offset_in_zone.is_some()
        })?;
    }
    Ok(nearest_offset)
}

/// Returns the addresses of the red zones before and after `buffer`.
fn list_red_zones(segment: HostRange, buffer: HostRange) -> [Range<usize>; 2] {
    [segment.address..buffer.address, buffer.end()..segment.end()]
}

/// The checks that a page allocator applies to the ranges that it allocates.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum GuardMode {
    Off,
    /// Fills freed ranges with `FREED_PATTERN`.
    FillPatterns,
    /// Also makes the first and last page of each range inaccessible.
    GuardPages,
}

/// Applies a [`GuardMode`] to the ranges of one page allocator.
pub(super) struct RangeGuard {
    /// The bytes at each end of a range that its segment excludes: one page, or 0.
    guard_bytes: usize,
    /// The start addresses of the ranges whose guard pages are protected.
    protected_ranges: Mutex<FxHashSet<usize>>,
}

impl RangeGuard {
    pub(super) fn new(mode: GuardMode) -> Option<Self> {
        (mode != GuardMode::Off).then(|| Self {
            guard_bytes: usize::from(mode == GuardMode::GuardPages) * get_page_size(),
            protected_ranges: Mutex::default(),
        })
    }

    /// Returns the part of `range` that its segment covers.
    pub(super) fn strip_guard_pages(&self, range: HostRange) -> HostRange {
        HostRange {
            address: range.address + self.guard_bytes,
            bytes: range.bytes - 2 * self.guard_bytes,
        }
    }

    /// # Safety
    /// Nothing refers to the guard pages of `range` until [`Self::mark_freed`] has been called.
    pub(super) unsafe fn protect_guard_pages(&self, range: HostRange) {
        let increment = |count| (count < MAX_PROTECTED_RANGES).then_some(count + 1);
        if self.guard_bytes > 0
            && PROTECTED_RANGE_COUNT
                .try_update(Relaxed, Relaxed, increment)
                .is_ok()
        {
            lock(&self.protected_ranges).insert(range.address);
            // SAFETY: nothing refers to the guard pages until `mark_freed` unprotects them. If the
            // call fails, the red zones still detect overruns.
            unsafe { self.set_guard_page_protection(range, Protection::NONE) };
        }
    }

    /// Fills `range` with `FREED_PATTERN` and unprotects its guard pages. Returns whether the range
    /// may be reused.
    ///
    /// # Safety
    /// `range` is an allocation of the page allocator, and nothing refers to it any more.
    pub(super) unsafe fn mark_freed(&self, range: HostRange) -> bool {
        let interior = self.strip_guard_pages(range);
        // SAFETY: the bytes between the guard pages are writable, and nothing refers to them.
        unsafe { (interior.address as *mut u8).write_bytes(FREED_PATTERN, interior.bytes) };
        if !lock(&self.protected_ranges).remove(&range.address) {
            return true;
        }
        PROTECTED_RANGE_COUNT.fetch_sub(1, Relaxed);
        // SAFETY: `READ_WRITE` is the protection that the pages had before `protect_guard_pages`.
        unsafe { self.set_guard_page_protection(range, Protection::READ_WRITE) }
    }

    /// Sets the protection of both guard pages of `range`, and returns whether that succeeded.
    ///
    /// # Safety
    /// `range` is allocated, and no reference needs an access that `protection` removes.
    unsafe fn set_guard_page_protection(&self, range: HostRange, protection: Protection) -> bool {
        let guard_pages = [range.address, range.end() - self.guard_bytes];
        // SAFETY: both pages are inside `range`, and no reference needs an access that is removed.
        let results = guard_pages.map(|address| unsafe {
            region::protect(address as *const u8, self.guard_bytes, protection)
        });
        results.iter().all(Result::is_ok)
    }
}
