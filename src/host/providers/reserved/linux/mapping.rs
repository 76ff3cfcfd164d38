//! System calls on one large anonymous mapping. Ranges are byte offsets from its base address.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, ptr};

use rangemap::RangeSet;

use crate::host::get_page_size;
use crate::host::providers::reserved::is_unmapped;
use crate::wait::lock;

const MMAP_FLAGS: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

/// Since Linux 6.13: makes every access to a page fault, without creating a separate mapping.
const MADV_GUARD_INSTALL: c_int = 102;

/// An address reservation. It is initially inaccessible, so that `mlockall` does not populate it.
///
/// The page before `start` is a sentinel that is never accessed. Its lock state shows whether
/// `mlockall` is in effect for the arena.
pub(super) struct Mapping {
    addresses_with_padding: Range<usize>,
    /// The base address, aligned to a huge page.
    start: usize,
    is_inherited: AtomicBool,
    /// Addresses that a failed call left unmapped. Another thread may have mapped them since.
    unmapped: Mutex<RangeSet<usize>>,
}

/// Returns the number of bytes that one page of 8-byte page table entries maps.
pub(super) fn get_huge_page_size() -> usize {
    get_page_size() * (get_page_size() / 8)
}

fn check_status(status: c_int) -> io::Result<()> {
    (status == 0)
        .then_some(())
        .ok_or_else(io::Error::last_os_error)
}

fn check_mapped_address(address: *mut c_void) -> io::Result<usize> {
    check_status(c_int::from(address == libc::MAP_FAILED)).map(|()| address as usize)
}

fn is_locked(address: usize) -> bool {
    // SAFETY: on anonymous memory `MS_INVALIDATE` has no effect, except to fail on a locked page.
    let status = unsafe { libc::msync(address as *mut _, get_page_size(), libc::MS_INVALIDATE) };
    check_status(status).is_err_and(|error| error.raw_os_error() == Some(libc::EBUSY))
}

impl Mapping {
    pub(super) fn new(bytes: usize) -> io::Result<Self> {
        let (page_bytes, len) = (get_page_size(), bytes.saturating_add(get_huge_page_size()));
        // After `mlockall`, a new mapping counts against `RLIMIT_MEMLOCK`, but growing an unlocked
        // one does not. So map one page, unlock it, and grow it.
        // SAFETY: every call applies to the new mapping, to which nothing else refers.
        unsafe {
            let first = check_mapped_address(libc::mmap(
                ptr::null_mut(),
                page_bytes,
                libc::PROT_NONE,
                MMAP_FLAGS,
                -1,
                0,
            ))?;
            let was_locked = is_locked(first);
            libc::munlock(first as *const _, page_bytes);
            let base = check_mapped_address(libc::mremap(
                first as _,
                page_bytes,
                len,
                libc::MREMAP_MAYMOVE,
            ))
            .inspect_err(|_| _ = libc::munmap(first as _, page_bytes))?;
            let mapping = Self {
                addresses_with_padding: base..base + len,
                start: (base + page_bytes).next_multiple_of(get_huge_page_size()),
                is_inherited: AtomicBool::new(false),
                unmapped: Mutex::default(),
            };
            mapping.apply_default_advice(base as _, len)?;
            let sentinel = (mapping.start - page_bytes) as *mut c_void;
            check_status(libc::mprotect(
                sentinel,
                page_bytes,
                libc::PROT_READ | libc::PROT_WRITE,
            ))?;
            // A later `mlockall` stops populating a mapping at its first guard page.
            libc::madvise(sentinel, page_bytes, MADV_GUARD_INSTALL);
            if was_locked {
                check_status(libc::mlock2(sentinel, page_bytes, libc::MLOCK_ONFAULT))?;
            }
            Ok(mapping)
        }
    }

    pub(super) fn get_base_address(&self) -> usize {
        self.start
    }

    /// Returns whether the process has requested that this memory be locked.
    pub(super) fn should_be_locked(&self) -> bool {
        is_locked(self.start - get_page_size())
    }

    pub(super) fn is_locked_at(&self, offset: usize) -> bool {
        is_locked(self.start + offset)
    }

    /// Locks the resident pages of `range` now, and the others when they fault in.
    pub(super) fn lock(&self, range: &Range<usize>) -> io::Result<()> {
        // SAFETY: `mlock2` does not modify memory contents.
        check_status(unsafe {
            libc::mlock2(self.get_pointer(range), range.len(), libc::MLOCK_ONFAULT)
        })
    }

    pub(super) fn unlock(&self, range: &Range<usize>) {
        // SAFETY: `munlock` does not modify memory contents.
        unsafe { libc::munlock(self.get_pointer(range), range.len()) };
    }

    /// Calls `madvise` with `advice`, which must preserve the contents of `range`.
    pub(super) fn advise(&self, advice: c_int, range: &Range<usize>) -> io::Result<()> {
        // SAFETY: `range` is in the mapping, and `advice` preserves its contents.
        check_status(unsafe { libc::madvise(self.get_pointer(range), range.len(), advice) })
    }

    #[cfg(feature = "layer")]
    pub(super) fn enable_fork_inheritance(&self) {
        self.is_inherited.store(true, Relaxed);
        // SAFETY: `MADV_DOFORK` does not modify memory contents.
        unsafe {
            libc::madvise(
                self.addresses_with_padding.start as _,
                self.addresses_with_padding.len(),
                libc::MADV_DOFORK,
            )
        };
    }

    #[cfg(feature = "layer")]
    pub(super) fn query_resident_bytes(&self, range: &Range<usize>) -> usize {
        let mut pages = vec![0u8; range.len() / get_page_size()];
        // SAFETY: `range` is mapped, and `pages` has one byte for each page. A failure leaves them
        // 0.
        unsafe {
            libc::mincore(
                self.get_pointer(range),
                range.len(),
                pages.as_mut_ptr().cast(),
            )
        };
        pages.iter().filter(|&&flags| flags & 1 == 1).count() * get_page_size()
    }

    /// Makes `range` accessible. The kernel then merges it with adjacent accessible mappings.
    pub(super) fn make_accessible(&self, range: &Range<usize>) -> io::Result<()> {
        self.restore_unmapped(range)?;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: `range` is in the mapping, and adding access invalidates no reference.
        check_status(unsafe { libc::mprotect(self.get_pointer(range), range.len(), access) })
    }

    /// Replaces `range` with a new inaccessible mapping. Only unmapping frees pages reliably: AMD's
    /// driver faults discarded pages back in, and locked pages cannot be discarded. After an error
    /// `range` keeps its pages.
    ///
    /// # Safety
    /// Nothing refers to the range.
    pub(super) unsafe fn make_inaccessible(&self, range: &Range<usize>) -> io::Result<()> {
        self.restore_unmapped(range)?;
        // SAFETY: this value owns all of `range`, and nothing refers to it.
        match unsafe { self.map_inaccessible(self.get_addresses(range), libc::MAP_FIXED) } {
            Err(_) if self.record_if_unmapped(range) => Ok(()),
            result => result,
        }
    }

    /// Moves the pages of `from` to offset `to`, and leaves `from` mapped without pages. `from`
    /// must be within one kernel mapping. After an error `from` keeps its pages, and the target
    /// needs [`Self::make_accessible`] again.
    ///
    /// # Safety
    /// Nothing refers to either range.
    pub(super) unsafe fn move_pages(&self, from: &Range<usize>, to: usize) -> io::Result<()> {
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;
        let (len, target) = (from.len(), to..to + from.len());
        // SAFETY: both ranges are in the mapping, and nothing refers to them.
        let address = unsafe {
            libc::mremap(
                self.get_pointer(from),
                len,
                len,
                flags,
                self.get_pointer(&target),
            )
        };
        (check_mapped_address(address).map(drop))
            .inspect_err(|_| _ = self.record_if_unmapped(&target))
    }

    /// Splits `range` at the boundaries of the kernel's mappings. Before Linux 6.17, one `mremap`
    /// cannot cross them.
    pub(super) fn split_by_mapping(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        let mappings = region::query_range(self.get_pointer(range), range.len());
        let (mut parts, mut start) = (Vec::new(), range.start);
        for mapping in mappings.into_iter().flatten().flatten() {
            let end = mapping.as_range().end.saturating_sub(self.start);
            if start < end && end < range.end {
                parts.push(start..end);
                start = end;
            }
        }
        parts.push(start..range.end);
        parts
    }

    /// Returns whether a failed call has unmapped `range`. `mmap` and `mremap` unmap a fixed target
    /// first, and can fail after that.
    fn record_if_unmapped(&self, range: &Range<usize>) -> bool {
        let is_unmapped = is_unmapped(self.get_addresses(range).into());
        if is_unmapped {
            lock(&self.unmapped).insert(self.get_addresses(range));
            // Map the range before another thread does. After a failure, `make_accessible` retries.
            let _ = self.restore_unmapped(range);
        }
        is_unmapped
    }

    /// Maps the unmapped parts of `range` again. Fails if another thread's mapping is there.
    fn restore_unmapped(&self, range: &Range<usize>) -> io::Result<()> {
        let mut unmapped = lock(&self.unmapped);
        while let Some(unmapped_range) =
            (unmapped.overlapping(self.get_addresses(range)).next()).cloned()
        {
            // SAFETY: without `MAP_FIXED`, no mapping is replaced.
            unsafe { self.map_inaccessible(unmapped_range.clone(), libc::MAP_FIXED_NOREPLACE) }?;
            unmapped.remove(unmapped_range);
        }
        Ok(())
    }

    /// # Safety
    /// Nothing refers to a mapping that `flag` allows the call to replace.
    unsafe fn map_inaccessible(&self, addresses: Range<usize>, flag: c_int) -> io::Result<()> {
        let (start, len) = (addresses.start as *mut c_void, addresses.len());
        // SAFETY: nothing refers to a replaced mapping, and the other calls apply to the new one.
        unsafe {
            let address = check_mapped_address(libc::mmap(
                start,
                len,
                libc::PROT_NONE,
                MMAP_FLAGS | flag,
                -1,
                0,
            ))?;
            if address != addresses.start {
                // Before Linux 4.17, `MAP_FIXED_NOREPLACE` is only a hint.
                libc::munmap(address as *mut _, len);
                return Err(io::ErrorKind::AddrInUse.into());
            }
            libc::munlock(start, len);
        }
        // A failure only keeps the range from merging with adjacent mappings.
        let _ = self.apply_default_advice(start, len);
        Ok(())
    }

    fn get_addresses(&self, range: &Range<usize>) -> Range<usize> {
        self.start + range.start..self.start + range.end
    }

    /// Applies the advice that the whole reservation has. A range with different advice would be a
    /// separate mapping, and count against the process's limit.
    fn apply_default_advice(&self, start: *mut c_void, len: usize) -> io::Result<()> {
        // SAFETY: none of this advice modifies memory contents.
        let advise = |advice| check_status(unsafe { libc::madvise(start, len, advice) });
        // Otherwise the kernel would repopulate decommitted pages. This fails only on a kernel
        // without transparent huge pages.
        let _ = advise(libc::MADV_NOHUGEPAGE);
        if !self.is_inherited.load(Relaxed) {
            advise(libc::MADV_DONTFORK)?;
        }
        // Otherwise a core file would include the whole reservation, resident or not.
        advise(libc::MADV_DONTDUMP)
    }

    fn get_pointer(&self, range: &Range<usize>) -> *mut c_void {
        (self.start + range.start) as *mut _
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        for owned in lock(&self.unmapped).gaps(&self.addresses_with_padding) {
            // SAFETY: this value owns these addresses, and is dropped only when no range is
            // allocated.
            unsafe { libc::munmap(owned.start as *mut _, owned.len()) };
        }
    }
}
