//! Slabs: pages that buffers of up to half a page share, split by a buddy allocator.
//!
//! A slab is one page, so a small buffer never keeps more memory allocated than a page of its own
//! would. [`Buddy`] picks the smallest free chunk, which fills the existing slabs before another is
//! created.

use rustc_hash::FxHashMap;

use super::suballocator::{Suballocation, to_offsets};
use crate::host::{HostRange, get_page_size};
use crate::placement::Buddy;

struct Slab {
    index_hint: u32,
    /// The index hint of the first chunk, which was allocated before the slab was split.
    first_index_hint: u32,
    chunk_count: u16,
    /// The slab's page is charged to the capacity while any chunk is.
    charged_count: u16,
}

impl Slab {
    #[inline]
    fn set_charged(&mut self, is_charged: bool, used_bytes: &mut usize) {
        *used_bytes -= usize::from(self.charged_count > 0) * get_page_size();
        self.charged_count = if is_charged {
            self.charged_count + 1
        } else {
            self.charged_count - 1
        };
        *used_bytes += usize::from(self.charged_count > 0) * get_page_size();
    }
}

pub(super) struct Slabs {
    /// Offsets are host addresses, and units are bytes.
    chunks: Buddy,
    by_page: FxHashMap<usize, Slab>,
    /// The newest slab's page and the bytes of its only chunk. It is split when a second is
    /// requested.
    unsplit: Option<(Suballocation, usize)>,
}

#[inline]
fn get_page_index(chunk: Suballocation) -> usize {
    chunk.range.address / get_page_size()
}

impl Default for Slabs {
    fn default() -> Self {
        Self {
            chunks: Buddy::new(0),
            by_page: FxHashMap::default(),
            unsplit: None,
        }
    }
}

impl Slabs {
    /// Allocates and charges a chunk of an existing slab.
    #[inline]
    pub(super) fn allocate_chunk(
        &mut self,
        bytes: usize,
        used_bytes: &mut usize,
    ) -> Option<Suballocation> {
        self.split_newest();
        let chunk = self.chunks.alloc(bytes as u64)?.into();
        let slab = self.by_page.get_mut(&get_page_index(chunk))?;
        slab.chunk_count += 1;
        slab.set_charged(true, used_bytes);
        Some(chunk)
    }

    /// Makes the charged `page` a slab, and returns its first chunk.
    #[inline]
    pub(super) fn create(&mut self, page: Suballocation, bytes: usize) -> Suballocation {
        self.split_newest();
        self.unsplit = Some((page, bytes));
        HostRange {
            bytes,
            ..page.range
        }
        .into()
    }

    /// Frees a charged `chunk`, and returns its slab's page if that is now empty.
    #[inline]
    pub(super) fn free_chunk(
        &mut self,
        chunk: Suballocation,
        used_bytes: &mut usize,
    ) -> Option<Suballocation> {
        if let Some((page, _)) = self
            .unsplit
            .take_if(|(page, _)| page.range.address == chunk.range.address)
        {
            *used_bytes -= get_page_size();
            return Some(page);
        }
        let slab = self.by_page.get_mut(&get_page_index(chunk))?;
        let index_hint = match chunk.index_hint {
            0 => slab.first_index_hint,
            index_hint => index_hint as u32,
        };
        self.chunks.free(
            self.chunks
                .reconstruct_block(to_offsets(chunk.range), index_hint),
        );
        slab.chunk_count -= 1;
        slab.set_charged(false, used_bytes);
        if slab.chunk_count > 0 {
            return None;
        }
        self.chunks.remove_root(get_page_size() as u64);
        Some(Suballocation {
            range: chunk.range.round_to_pages(),
            index_hint: self.by_page.remove(&get_page_index(chunk))?.index_hint as usize,
        })
    }

    pub(super) fn set_charged(
        &mut self,
        chunk: Suballocation,
        is_charged: bool,
        used_bytes: &mut usize,
    ) {
        self.split_newest();
        if let Some(slab) = self.by_page.get_mut(&get_page_index(chunk)) {
            slab.set_charged(is_charged, used_bytes);
        }
    }

    /// Returns whether any chunk in the slab of `chunk` is charged.
    pub(super) fn is_charged(&self, chunk: Suballocation) -> bool {
        (self.by_page.get(&get_page_index(chunk))).is_none_or(|slab| slab.charged_count > 0)
    }

    #[inline]
    fn split_newest(&mut self) {
        if let Some((page, bytes)) = self.unsplit.take() {
            let first_chunk = self.chunks.add_root(to_offsets(page.range), bytes as u64);
            let slab = Slab {
                index_hint: page.index_hint as u32,
                first_index_hint: first_chunk.get_index_hint(),
                chunk_count: 1,
                charged_count: 1,
            };
            self.by_page.insert(get_page_index(page), slab);
        }
    }
}
