//! The heap backing: one zeroed, page-aligned block that is always resident.

use std::io;
use std::ops::Range;

use aligned_vec::{AVec, RuntimeAlign};

use super::{MemoryProvider, build_remap_error};
use crate::error::{Error, Result};
use crate::host::{Backing, get_page_size};

struct Heap {
    block: AVec<u8, RuntimeAlign>,
    address: usize,
}

pub(in crate::host) fn create_empty() -> Box<dyn MemoryProvider> {
    let block = AVec::new(get_page_size());
    Box::new(Heap { block, address: 0 })
}

pub(in crate::host) fn allocate(bytes: usize) -> Result<Box<dyn MemoryProvider>> {
    let mut block = AVec::<u8, RuntimeAlign>::new(get_page_size());
    block.try_reserve_exact(bytes).map_err(|_| Error::Os {
        action: "allocate one block of",
        bytes,
        cause: io::ErrorKind::OutOfMemory.into(),
    })?;
    let address = block.as_mut_ptr() as usize;
    let heap = Heap { block, address };
    #[cfg(target_os = "linux")]
    for advice in [libc::MADV_HUGEPAGE, libc::MADV_DONTFORK] {
        heap.advise(advice);
    }
    // SAFETY: the block owns `capacity()` bytes at `address`, and nothing else refers to them yet.
    unsafe { (heap.address as *mut u8).write_bytes(0, heap.block.capacity()) };
    Ok(Box::new(heap))
}

#[cfg(target_os = "linux")]
impl Heap {
    /// Ignores errors, since rejected advice only costs performance.
    fn advise(&self, advice: libc::c_int) {
        // SAFETY: the block owns these whole pages, and this advice changes none of their bytes.
        unsafe { libc::madvise(self.address as *mut _, self.block.capacity(), advice) };
    }
}

#[cfg(target_os = "linux")]
impl Drop for Heap {
    fn drop(&mut self) {
        // The global allocator may reuse these pages for data that a forked child needs.
        self.advise(libc::MADV_DOFORK);
    }
}

impl MemoryProvider for Heap {
    fn get_backing(&self) -> Backing {
        Backing::Heap
    }

    fn get_base_address(&self) -> usize {
        self.address
    }

    fn remap(&self, from: Range<usize>, _to: usize) -> Result<()> {
        Err(build_remap_error(from))
    }

    #[cfg(all(feature = "layer", target_os = "linux"))]
    fn enable_fork_inheritance(&self) {
        self.advise(libc::MADV_DOFORK);
    }
}
