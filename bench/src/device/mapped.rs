//! Hand-written zero-copy: a buffer on the host's pages, mapped whenever no kernel needs it.

use clarena::opencl3::event::Event;
use memmap2::{Advice, MmapMut};

use super::raw::{Driver, RawBuffer};

pub struct MappedBuffer<'a> {
    driver: &'a Driver,
    buffer: RawBuffer,
    /// `None` while the buffer is unmapped.
    mapping: Option<*mut [u32]>,
    /// The event of a non-blocking map, until it has been waited for.
    map_event: Option<Event>,
}

impl<'a> MappedBuffer<'a> {
    pub fn new(driver: &'a Driver, bytes: usize) -> Self {
        // The pages are leaked because they must outlive the buffer. They are huge pages, like the
        // arena's.
        let pages = Box::leak(Box::new(MmapMut::map_anon(bytes).unwrap()));
        let _ = pages.advise(Advice::HugePage);
        Self {
            driver,
            // SAFETY: the pages are never unmapped.
            buffer: unsafe { driver.create_from_host_pointer(pages) },
            mapping: None,
            map_event: None,
        }
    }

    /// Maps the buffer if necessary, waits for the map, and returns the elements.
    pub fn wait_for_mapping(&mut self) -> &mut [u32] {
        if let Some(map_event) = self.map_event.take() {
            map_event.wait().unwrap();
        }
        let mapping = self
            .mapping
            .get_or_insert_with(|| self.driver.map(&self.buffer));
        // SAFETY: the map is complete, and unmapping needs another borrow of `self`.
        unsafe { &mut **mapping }
    }

    /// Unmaps the buffer, so that a kernel can use it.
    pub fn unmap(&mut self) -> &RawBuffer {
        if let Some(mapping) = self.mapping.take() {
            self.driver.unmap(&self.buffer, mapping);
        }
        &self.buffer
    }

    /// Enqueues the map now, so that [`Self::wait_for_mapping`] waits for no later kernel.
    pub fn enqueue_map(&mut self) {
        let (mapping, map_event) = self.driver.enqueue_map(&self.buffer);
        (self.mapping, self.map_event) = (Some(mapping), Some(map_event));
    }
}

impl Drop for MappedBuffer<'_> {
    fn drop(&mut self) {
        self.unmap();
        self.driver.finish();
    }
}
