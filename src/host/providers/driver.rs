//! The driver backing. The driver allocates the memory, so these addresses only identify ranges.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use region::Protection;

use super::{MemoryProvider, build_remap_error};
use crate::error::{Error, Result};
use crate::host::{Backing, GuardMode};

/// Starts above every valid host address, so that these addresses cannot overlap an import and
/// consume none of the process's address space.
static NEXT_UNUSED_ADDRESS: AtomicU64 = AtomicU64::new(1 << 60);

struct DriverAddressSpace {
    address: usize,
    /// `None` if `address` is outside the process's address space.
    _allocation: Option<region::Allocation>,
}

// SAFETY: a `region::Allocation` is only an address and a length, which any thread may unmap.
unsafe impl Send for DriverAddressSpace {}
// SAFETY: a shared reference only reads `address`.
unsafe impl Sync for DriverAddressSpace {}

/// Reserves `bytes` of addresses. With guards the pages are writable, because each segment is
/// initialised with a copy of the fill patterns in them.
pub(in crate::host) fn create_address_space(
    bytes: usize,
    guard_mode: GuardMode,
) -> Result<Box<dyn MemoryProvider>> {
    let protection = match guard_mode {
        GuardMode::Off if usize::BITS == 64 => {
            let address = NEXT_UNUSED_ADDRESS.fetch_add(bytes as u64, Relaxed) as usize;
            return Ok(Box::new(DriverAddressSpace {
                address,
                _allocation: None,
            }));
        }
        GuardMode::Off => Protection::NONE,
        _ => Protection::READ_WRITE,
    };
    let addresses = region::alloc(bytes, protection).map_err(|cause| Error::Os {
        action: "reserve addresses for",
        bytes,
        cause: io::Error::other(cause),
    })?;
    Ok(Box::new(DriverAddressSpace {
        address: addresses.as_range().start,
        _allocation: Some(addresses),
    }))
}

impl MemoryProvider for DriverAddressSpace {
    fn get_backing(&self) -> Backing {
        Backing::Driver
    }

    fn get_base_address(&self) -> usize {
        self.address
    }

    fn remap(&self, from: Range<usize>, _to: usize) -> Result<()> {
        Err(build_remap_error(from))
    }
}
