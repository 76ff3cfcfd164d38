//! The address space of a 32-bit process. A 64-bit process is confined to a window of similar size.

use std::mem;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use region::Protection;

use super::MIB;
use super::address_map::{AddressMap, RangeKind};

pub const IS_32_BIT: bool = usize::BITS == 32;

pub const WINDOW_BYTES: usize = if IS_32_BIT { usize::MAX } else { 2048 * MIB };

/// Less than any 64-bit system gives a process.
const MIN_ADDRESS_SPACE_BYTES: u64 = 1 << 38;

const MAX_RESERVATION_COUNT: usize = 4096;

/// The only addresses where this process can still map anything.
pub struct AddressWindow(Range<usize>);

impl AddressWindow {
    /// In a 64-bit process, permanently reserves every free address outside the window.
    ///
    /// The reservations also stop the main thread's stack and heap from growing, so call this on
    /// another thread, whose stack and heap are already reserved.
    pub fn confine() -> Result<Self> {
        if IS_32_BIT {
            return Ok(Self(0..WINDOW_BYTES));
        }
        let window = region::alloc(WINDOW_BYTES, Protection::NONE)
            .context("cannot reserve the address window")?;
        let reservations = reserve_free_ranges(region::page::size());
        let reserved_bytes: u64 = reservations
            .iter()
            .map(|reservation| reservation.len() as u64)
            .sum();
        mem::forget(reservations);
        let addresses = window.as_range();
        drop(window);
        ensure!(
            reserved_bytes >= MIN_ADDRESS_SPACE_BYTES,
            "cannot create the address window: reserved {reserved_bytes} bytes around it, expected \
             at least {MIN_ADDRESS_SPACE_BYTES}; remove the address-space limit (`ulimit -v`)"
        );
        Ok(Self(addresses))
    }

    /// Queries the OS's current mappings in the window, and labels `known_ranges` among them.
    pub fn query_address_map(
        &self,
        known_ranges: impl IntoIterator<Item = (Range<usize>, RangeKind)>,
    ) -> Result<AddressMap> {
        let queried_ranges: Vec<_> = if IS_32_BIT {
            // Wine reports some free addresses as mapped, so find the free ones by reserving them.
            let mut ranges = Vec::with_capacity(MAX_RESERVATION_COUNT);
            ranges.push((self.0.clone(), RangeKind::Other));
            ranges.extend(
                reserve_free_ranges(MIB)
                    .iter()
                    .map(|reservation| (reservation.as_range(), RangeKind::Free)),
            );
            ranges
        } else {
            region::query_range(self.0.start as *const u8, self.0.len())?
                .map(|region| Ok((region?.as_range(), RangeKind::Other)))
                .collect::<Result<_>>()?
        };
        Ok(AddressMap::new(
            self.0.clone(),
            queried_ranges.into_iter().chain(known_ranges),
        ))
    }
}

/// Reserves every free address range of at least `min_bytes`, in power-of-two sizes.
fn reserve_free_ranges(min_bytes: usize) -> Vec<region::Allocation> {
    // The vector cannot grow once the address space is exhausted.
    let mut reservations = Vec::with_capacity(MAX_RESERVATION_COUNT);
    for power in (min_bytes.ilog2()..usize::BITS - 1).rev() {
        while let Ok(reservation) = region::alloc(1 << power, Protection::NONE) {
            reservations.push(reservation);
        }
    }
    reservations
}
