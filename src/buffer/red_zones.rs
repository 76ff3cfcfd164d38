//! Detects out-of-bounds writes when guards are enabled.
//!
//! Where the device shares host memory, the red zones are read in place: on zink, a read command
//! would keep their pages imported. Elsewhere each zone is read through its own sub-buffer, because
//! a segment must not be used while its sub-buffers are.

use std::slice;

use crate::arena::OwnedAllocation;
use crate::error::{Error, Overrun, Result};
use crate::host::find_overrun;
use crate::opencl::MISSING_HANDLE_ERROR;
use crate::sync::{Accessor, HandleKind, Timeline};

impl OwnedAllocation {
    /// Checks for overruns by earlier loans, so that they are not attributed to a later kernel.
    #[inline]
    pub(super) fn check_red_zones_after_loans(&self) -> Result<()> {
        if !self.has_red_zones() {
            return Ok(());
        }
        let mut state = self.get_shared().lock();
        if !state.flags.has_unchecked_loan {
            return Ok(());
        }
        let fences = state.mapping.hazards.create_fences()?;
        state.flags.has_unchecked_loan = state.mapping.hazards.is_lent();
        drop(state);
        fences.iter().try_for_each(|fence| fence.wait())?;
        self.check_red_zones(&self.get_device_context().map_queue, None)
    }

    /// Fails if a red zone has changed, and restores it so that each overrun is reported once.
    pub(super) fn check_red_zones(&self, timeline: &Timeline, kernel: Option<&str>) -> Result<()> {
        let (allocator, rules) = (self.get_allocator(), &self.get_device_context().rules);
        let segment = allocator.get_dedicated_range(self.get_shared());
        let is_shared = rules.is_host_memory && self.get_shared().is_zero_copy(rules);
        let offset = find_overrun(segment, self.get_buffer_range(), |zone, check| {
            if is_shared {
                let _state = self.get_shared().lock();
                // SAFETY: the zone is committed and overlaps no buffer, and the lock excludes
                // other checks.
                check(unsafe { slice::from_raw_parts_mut(zone.address as *mut u8, zone.bytes) });
                return Ok(());
            }
            // The zone after the buffer can start at any byte, but its sub-buffer must be aligned.
            let padding_bytes = (zone.address - segment.address) % rules.alignment;
            let range = (zone.address - padding_bytes..zone.end()).into();
            let mut bytes = vec![0; zone.bytes];
            let mut state = self.lock_with_handles(Accessor::Device)?;
            let handles = state.handles.as_mut().ok_or(MISSING_HANDLE_ERROR)?;
            let mem =
                handles.get_or_create(range, HandleKind::SubBuffer, self.is_zero_copy(), || {
                    allocator.create_slice_sub_buffer(range)
                })?;
            drop(state);
            let (queue, _driver_guard) = (&timeline.queue, timeline.lock_driver());
            queue.read_buffer(&mem, padding_bytes, &mut bytes)?;
            if check(&mut bytes) {
                // SAFETY: a red zone overlaps no buffer, so no borrow covers these bytes.
                unsafe { queue.write_buffer(&mem, padding_bytes, &bytes) }
            } else {
                Ok(())
            }
        });
        let Some(offset) = offset? else {
            return Ok(());
        };
        let holding = allocator.get_holding(&self.handle);
        Err(Error::Overrun(Box::new(Overrun {
            kernel: kernel.map(str::to_owned),
            label: holding.label,
            site: holding.site,
            bytes: self.get_buffer_range().bytes,
            offset,
        })))
    }
}
