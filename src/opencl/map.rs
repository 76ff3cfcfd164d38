//! Map and unmap commands.

use std::ffi::c_void;

use opencl_sys::*;

use super::queue::{create_event, enqueue};
use super::{Event, ImageLayout, MemObject, Queue};
use crate::error::{Error, Result};

/// The host's access to a mapping. A driver that copies skips the transfer that the mode does not
/// need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MapMode {
    Read,
    ReadWrite,
    /// The previous contents are not needed.
    WriteInvalidate,
}

#[derive(Clone, Copy)]
pub(crate) struct MappedPointer {
    pub(crate) address: usize,
    /// The row pitch in bytes of a mapped image, or 0 for a buffer.
    pub(crate) row_pitch: u32,
    pub(crate) mode: MapMode,
}

impl MappedPointer {
    /// Creates a pointer to host memory that is accessed without a map command.
    #[inline]
    pub(crate) fn from_host_address(address: usize) -> Self {
        Self {
            address,
            row_pitch: 0,
            mode: MapMode::Read,
        }
    }

    /// Fails unless the map returned the host pointer `expected`, as the specification requires.
    #[inline]
    pub(crate) fn check_address(self, expected: usize) -> Result<Self> {
        let address = self.address;
        (address == expected).ok_or(Error::MappedElsewhere { expected, address })?;
        Ok(self)
    }
}

impl Queue {
    /// Maps the first `bytes` of `mem`, or all of it if `image` is given.
    ///
    /// # Safety
    /// `wait_list` contains valid events.
    pub(crate) unsafe fn enqueue_map(
        &self,
        mem: &MemObject,
        bytes: usize,
        image: Option<&ImageLayout>,
        mode: MapMode,
        wait_list: &[cl_event],
    ) -> Result<(Event, MappedPointer)> {
        let flags = match mode {
            MapMode::Read => CL_MAP_READ,
            MapMode::ReadWrite => CL_MAP_READ | CL_MAP_WRITE,
            MapMode::WriteInvalidate => CL_MAP_WRITE_INVALIDATE_REGION,
        };
        let (queue, mem) = (self.as_raw(), mem.as_raw());
        let (mut address, mut row_pitch, mut slice_pitch) = (0, 0, 0);
        // SAFETY: the handles and `wait_list` are valid, and the arrays and pitches outlive the
        // call.
        let event = create_event(wait_list, |wait_count, wait_list, event| unsafe {
            address = match image.map(|image| ([0; 3], [image.width, image.height, 1])) {
                None => create!(clEnqueueMapBuffer(
                    queue, mem, CL_FALSE, flags, 0, bytes, wait_count, wait_list, event
                )),
                Some((origin, extent)) => {
                    let (origin, extent) = (origin.as_ptr(), extent.as_ptr());
                    let (row, slice) = (&raw mut row_pitch, &raw mut slice_pitch);
                    create!(clEnqueueMapImage(
                        queue, mem, CL_FALSE, flags, origin, extent, row, slice, wait_count,
                        wait_list, event
                    ))
                }
            }? as usize;
            Ok(())
        })?;
        let pointer = MappedPointer {
            address,
            row_pitch: row_pitch as u32,
            mode,
        };
        Ok((event, pointer))
    }

    /// # Safety
    /// `wait_list` contains valid events. The host no longer accesses the mapping at `address`.
    pub(crate) unsafe fn enqueue_unmap(
        &self,
        mem: &MemObject,
        address: usize,
        wait_list: &[cl_event],
    ) -> Result<Event> {
        // SAFETY: the handles and `wait_list` are valid, and the driver checks `address`.
        unsafe {
            enqueue!(
                self,
                wait_list,
                clEnqueueUnmapMemObject(mem.as_raw(), address as *mut c_void)
            )
        }
    }
}
