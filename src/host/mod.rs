//! Host memory: its providers, and which pages are allocated and resident.

mod fork;
mod guard;
mod limits;
mod mapping_budget;
mod page_allocator;
mod providers;
mod residency;

use std::ops::Range;

pub use fork::ForkGeneration;
pub(crate) use guard::{GuardMode, fill_red_zones, find_overrun};
pub(crate) use limits::{check_host_memory, query_free_memory, query_largest_address_gap};
pub use limits::{query_host_free_bytes, query_host_used_bytes};
pub(crate) use mapping_budget::MappingPermit;
pub(crate) use page_allocator::{CommitPolicy, PageAllocator};
pub(crate) use residency::CommitLimit;

/// The source of an arena's memory.
///
/// An arena selects the best backing for its device and process. [`Builder::backing`] overrides
/// that choice, and [`Arena::backing`] reports it. The [sizing guide](crate::manual::sizing)
/// compares the backings.
///
/// ```
/// use clarena::{Arena, Backing};
///
/// let arena = Arena::builder(1 << 20).backing(Backing::Heap).build()?;
/// assert_eq!(arena.backing(), Backing::Heap);
/// # Ok::<(), clarena::Error>(())
/// ```
///
/// [`Builder::backing`]: crate::Builder::backing
/// [`Arena::backing`]: crate::Arena::backing
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// A virtual address range many times the capacity, of which only the capacity is resident.
    /// Fragmentation cannot make an allocation fail. This backing needs a 64-bit process.
    #[doc(alias = "mmap", alias = "VirtualAlloc", alias = "CL_MEM_USE_HOST_PTR")]
    Reserved,
    /// One page-aligned heap block of exactly the capacity, or several blocks if the arena grows.
    /// An allocation needs a contiguous free range, so it can fail with
    /// [`Error::Fragmented`](crate::Error::Fragmented).
    Heap,
    /// Memory that the driver allocates with `CL_MEM_ALLOC_HOST_PTR`, which is the only zero-copy
    /// memory on Mali and Adreno. A buffer's host address can change with each map. As with
    /// [`Backing::Heap`], an allocation needs a contiguous free range.
    #[doc(alias = "CL_MEM_ALLOC_HOST_PTR")]
    Driver,
}

/// A range of host addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct HostRange {
    pub(crate) address: usize,
    pub(crate) bytes: usize,
}

impl HostRange {
    #[inline]
    pub(crate) fn end(self) -> usize {
        self.address + self.bytes
    }

    pub(crate) fn to_address_range(self) -> Range<usize> {
        self.address..self.end()
    }

    #[inline]
    pub(crate) fn contains(self, address: usize) -> bool {
        address.wrapping_sub(self.address) < self.bytes
    }

    #[inline]
    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.address < other.end() && other.address < self.end()
    }

    /// Rounds the range outwards to page boundaries.
    #[inline]
    pub(crate) fn round_to_pages(self) -> Self {
        let start = self.address - self.address % get_page_size();
        (start..self.end().next_multiple_of(get_page_size())).into()
    }
}

impl From<Range<usize>> for HostRange {
    #[inline]
    fn from(addresses: Range<usize>) -> Self {
        Self {
            address: addresses.start,
            bytes: addresses.end - addresses.start,
        }
    }
}

#[inline]
pub(crate) fn get_page_size() -> usize {
    // A constant lets the compiler remove every division from the allocation path.
    if cfg!(any(target_arch = "x86", target_arch = "x86_64")) {
        4096
    } else {
        region::page::size()
    }
}

/// Returns the intersection of two ranges, which is empty if they are disjoint.
pub(crate) fn intersect_ranges<T: Ord + Copy>(left: &Range<T>, right: &Range<T>) -> Range<T> {
    left.start.max(right.start)..left.end.min(right.end)
}
