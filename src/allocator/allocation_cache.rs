//! Freed allocations that keep their range, by descriptor. A hit saves the creation of a dedicated
//! segment, or a map in a pooled segment.

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

use super::AllocationHandle;
use super::call_sites::CallSiteId;
use super::eviction_history::EvictionHistory;
use crate::device::AllocationDescriptor;

/// Bounds the driver's objects: each entry holds one or two.
const MAX_ENTRY_COUNT: usize = 65_536;

/// The maximum number of entries in a bin that a search for an address visits.
const MAX_SEARCH_COUNT: usize = 64;

pub(super) struct CacheEntry {
    pub(super) handle: AllocationHandle,
    pub(super) is_pooled: bool,
}

impl CacheEntry {
    /// Returns the entry's address, if it consists of whole pages in a pooled segment.
    fn get_pooled_address(&self) -> Option<usize> {
        let suballocation = self.handle.get_suballocation();
        (self.is_pooled && !suballocation.is_chunk()).then_some(suballocation.range.address)
    }
}

#[derive(Default)]
struct Bin {
    call_site: CallSiteId,
    is_pooled: bool,
    /// The entries that were busy when freed, newest first, and then the idle ones, oldest first.
    entries: VecDeque<CacheEntry>,
    last_use_time: u64,
    was_reused: bool,
}

#[derive(Default)]
pub(super) struct AllocationCache {
    bins: FxHashMap<AllocationDescriptor, Vec<Bin>>,
    pooled_addresses: BTreeSet<usize>,
    pub(super) evictions: EvictionHistory,
    entry_count: usize,
    clock: u64,
    pub(super) bytes: usize,
    pub(super) pooled_bytes: usize,
}

impl Bin {
    /// A pooled entry matches only its own call site: it saves only a map, which is of no use to
    /// code with another access pattern.
    fn has_entry_for(&self, call_site: CallSiteId) -> bool {
        !self.entries.is_empty() && (self.call_site == call_site || !self.is_pooled)
    }
}

impl AllocationCache {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.entry_count == 0
    }

    pub(super) fn is_full(&self) -> bool {
        self.entry_count >= MAX_ENTRY_COUNT
    }

    #[inline]
    pub(super) fn contains(&self, descriptor: AllocationDescriptor, call_site: CallSiteId) -> bool {
        let has_entry_for = |bins: &Vec<Bin>| bins.iter().any(|bin| bin.has_entry_for(call_site));
        !self.is_empty() && self.bins.get(&descriptor).is_some_and(has_entry_for)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &CacheEntry> {
        self.bins.values().flatten().flat_map(|bin| &bin.entries)
    }

    pub(super) fn get_lowest_pooled_address(&self) -> Option<usize> {
        self.pooled_addresses.first().copied()
    }

    /// Moves the entry at `address` to the front of the bin for `descriptor` and `call_site`.
    /// Returns `false` if the search does not find it there.
    pub(super) fn move_to_front(
        &mut self,
        descriptor: AllocationDescriptor,
        call_site: CallSiteId,
        address: usize,
    ) -> bool {
        let bins = self.bins.get_mut(&descriptor).into_iter().flatten();
        bins.filter(|bin| bin.call_site == call_site).any(|bin| {
            let mut entries = bin.entries.iter().take(MAX_SEARCH_COUNT);
            let index = entries.position(|entry| entry.get_pooled_address() == Some(address));
            if let Some(index) = index {
                bin.entries.swap(0, index);
            }
            index.is_some()
        })
    }

    pub(super) fn insert(&mut self, handle: AllocationHandle, is_pooled: bool, is_idle: bool) {
        let call_site = handle.call_site;
        let entry = CacheEntry { handle, is_pooled };
        let descriptor = entry.handle.allocation.get_descriptor();
        self.entry_count += 1;
        self.bytes += descriptor.bytes;
        self.pooled_bytes += usize::from(entry.is_pooled) * descriptor.bytes;
        self.pooled_addresses.extend(entry.get_pooled_address());
        self.clock += 1;
        let bins = self.bins.entry(descriptor).or_default();
        let bin = match bins
            .iter()
            .position(|bin| (bin.call_site, bin.is_pooled) == (call_site, is_pooled))
        {
            Some(index) => &mut bins[index],
            None => bins.push_mut(Bin {
                call_site,
                is_pooled,
                ..Bin::default()
            }),
        };
        bin.last_use_time = self.clock;
        if is_idle {
            bin.entries.push_back(entry);
        } else {
            bin.entries.push_front(entry);
        }
    }

    /// Removes an entry that `is_accepted` accepts, preferably of the same `call_site`. The
    /// candidate in each bin is the most likely to be idle if `prefers_idle`, and otherwise the
    /// least likely.
    pub(super) fn take_if(
        &mut self,
        descriptor: AllocationDescriptor,
        call_site: CallSiteId,
        prefers_idle: bool,
        mut is_accepted: impl FnMut(&mut CacheEntry) -> bool,
    ) -> Option<AllocationHandle> {
        let bins = self.bins.get_mut(&descriptor)?;
        let entry = [true, false].into_iter().find_map(|is_same_site| {
            let mut bins = bins.iter_mut().filter(|bin| {
                bin.has_entry_for(call_site) && (bin.call_site == call_site) == is_same_site
            });
            bins.find_map(|bin| {
                let entry = if prefers_idle {
                    bin.entries.pop_back_if(&mut is_accepted)
                } else {
                    bin.entries.pop_front_if(&mut is_accepted)
                };
                entry.inspect(|_| bin.was_reused = true)
            })
        })?;
        Some(self.record_removal(entry))
    }

    /// Removes the least recently used half of the entries.
    pub(super) fn evict_half(&mut self) -> Vec<AllocationHandle> {
        let mut remaining_count = self.entry_count.div_ceil(2);
        self.evict(|_| {
            let is_evicted = remaining_count > 0;
            remaining_count -= usize::from(is_evicted);
            is_evicted
        })
    }

    /// Removes the entries for which `is_evicted` returns `true`, visiting the least recently used
    /// bins first.
    pub(super) fn evict(
        &mut self,
        mut is_evicted: impl FnMut(&CacheEntry) -> bool,
    ) -> Vec<AllocationHandle> {
        let mut bins: Vec<_> = self.bins.values_mut().flatten().collect();
        // Sizes that never repeat must not evict the sizes of a loop.
        let reuse_bonus = self.entry_count as u64;
        bins.sort_unstable_by_key(|bin| {
            bin.last_use_time + u64::from(bin.was_reused) * reuse_bonus
        });
        let mut entries = Vec::new();
        for bin in bins {
            let (evicted, kept): (VecDeque<_>, _) =
                bin.entries.drain(..).partition(&mut is_evicted);
            entries.extend(evicted);
            bin.entries = kept;
        }
        self.bins
            .retain(|_, bins| bins.iter().any(|bin| !bin.entries.is_empty()));
        self.bins.shrink_to(2 * self.bins.len());
        for entry in entries.iter().filter(|entry| !entry.is_pooled) {
            self.evictions
                .record_eviction(entry.handle.allocation.get_descriptor());
        }
        entries
            .into_iter()
            .map(|entry| self.record_removal(entry))
            .collect()
    }

    fn record_removal(&mut self, entry: CacheEntry) -> AllocationHandle {
        let bytes = entry.handle.allocation.get_buffer_range().bytes;
        self.entry_count -= 1;
        self.bytes -= bytes;
        self.pooled_bytes -= usize::from(entry.is_pooled) * bytes;
        if let Some(address) = entry.get_pooled_address() {
            self.pooled_addresses.remove(&address);
        }
        entry.handle
    }
}
