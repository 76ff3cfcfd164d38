//! The allocations of pooled segments, live and freed, by address and descriptor.
//!
//! First-fit gives a loop the same addresses on every pass, so their sub-buffers are reused. Some
//! drivers scan all of a segment's sub-buffers at each creation, so `entry_limit` grows only when
//! an evicted key is requested again, and shrinks with each new key.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hashbrown::HashTable;
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashSet};

use crate::device::AllocationDescriptor;
use crate::host::HostRange;
use crate::sync::Allocation;

const MIN_ENTRY_LIMIT: usize = 256;
const MAX_ENTRY_LIMIT: usize = 16_384;
const MAX_EVICTED_KEY_COUNT: usize = 4 * MAX_ENTRY_LIMIT;
const MAX_EVICTION_ATTEMPTS: usize = 16;

/// On drivers where each transfer scans all objects that were ever mapped, this many add about 10
/// µs to a transfer.
const MAX_MAPPED_COUNT: usize = 512;

type Key = (usize, AllocationDescriptor);

#[derive(Default)]
pub(super) struct SubBufferCache {
    entries: HashTable<Arc<Allocation>>,
    evicted_hashes: FxHashSet<u64>,
    mapped_keys: IndexSet<Key, FxBuildHasher>,
    entry_limit: usize,
    random_state: u64,
}

#[inline(always)]
fn compute_hash(key: impl Hash) -> u64 {
    FxBuildHasher.hash_one(key)
}

#[inline(always)]
fn get_key(allocation: &Allocation) -> Key {
    (
        allocation.get_allocated_range().address,
        allocation.get_descriptor(),
    )
}

/// Returns whether `allocation` is freed, and has no command after `retired_index`.
fn is_evictable(allocation: &Arc<Allocation>, retired_index: u64) -> bool {
    Arc::strong_count(allocation) == 1 && allocation.last_index.load(Relaxed) <= retired_index
}

impl SubBufferCache {
    #[inline(always)]
    pub(super) fn get(&self, key: Key) -> Option<&Arc<Allocation>> {
        self.entries
            .find(compute_hash(key), |allocation| get_key(allocation) == key)
    }

    /// Inserts `allocation`, and moves evictable entries above the limit to `evicted`. They are
    /// chosen at random: evicting the oldest would make a loop that exceeds the limit miss every
    /// time.
    pub(super) fn insert(
        &mut self,
        allocation: Arc<Allocation>,
        retired_index: u64,
        evicted: &mut Vec<Arc<Allocation>>,
    ) {
        let hash = compute_hash(get_key(&allocation));
        if self.evicted_hashes.remove(&hash) {
            self.entry_limit = (self.entry_limit.max(self.entries.len()) + 1).min(MAX_ENTRY_LIMIT);
        } else {
            self.entry_limit = self.entry_limit.saturating_sub(2);
        }
        for _ in 0..MAX_EVICTION_ATTEMPTS {
            if self.entries.len() < self.entry_limit.max(MIN_ENTRY_LIMIT) {
                break;
            }
            self.random_state = compute_hash(!self.random_state);
            let bucket = self.random_state as usize & (self.entries.num_buckets() - 1);
            if let Ok(victim) = self.entries.get_bucket_entry(bucket)
                && is_evictable(victim.get(), retired_index)
            {
                if self.evicted_hashes.len() == MAX_EVICTED_KEY_COUNT {
                    self.evicted_hashes.clear();
                }
                self.evicted_hashes
                    .insert(compute_hash(get_key(victim.get())));
                evicted.push(victim.remove().0);
            }
        }
        self.entries
            .insert_unique(hash, allocation, |entry| compute_hash(get_key(entry)));
    }

    /// Records that `allocation` was mapped. Evicts and returns mapped entries above
    /// [`MAX_MAPPED_COUNT`].
    pub(super) fn record_mapped(
        &mut self,
        allocation: &Allocation,
        retired_index: u64,
    ) -> Vec<Arc<Allocation>> {
        self.mapped_keys.insert(get_key(allocation));
        let mut evicted = Vec::new();
        for _ in 0..MAX_EVICTION_ATTEMPTS {
            if self.mapped_keys.len() <= MAX_MAPPED_COUNT {
                break;
            }
            self.random_state = compute_hash(!self.random_state);
            let index = self.random_state as usize % self.mapped_keys.len();
            let key = self.mapped_keys[index];
            match (self.entries).find_entry(compute_hash(key), |entry| get_key(entry) == key) {
                Ok(victim) if !is_evictable(victim.get(), retired_index) => continue,
                victim => evicted.extend(victim.map(|victim| victim.remove().0)),
            }
            self.mapped_keys.swap_remove_index(index);
        }
        evicted
    }

    /// Removes `allocation`, which the caller keeps alive, and returns whether it was cached.
    pub(super) fn remove(&mut self, allocation: &Arc<Allocation>) -> bool {
        let hash = compute_hash(get_key(allocation));
        let entry = self
            .entries
            .find_entry(hash, |entry| Arc::ptr_eq(entry, allocation));
        entry.map(|entry| entry.remove()).is_ok()
    }

    /// Adds a live `allocation`, and returns the freed one with the same key.
    pub(super) fn replace(&mut self, allocation: Arc<Allocation>) -> Option<Arc<Allocation>> {
        let key = get_key(&allocation);
        let previous = self.get(key).cloned();
        if let Some(previous) = &previous {
            self.remove(previous);
        }
        self.entries
            .insert_unique(compute_hash(key), allocation, |entry| {
                compute_hash(get_key(entry))
            });
        previous
    }

    pub(super) fn list_allocations(&self, segment: HostRange) -> Vec<Arc<Allocation>> {
        let inside = self
            .entries
            .iter()
            .filter(|entry| segment.overlaps(entry.get_allocated_range()));
        inside.cloned().collect()
    }

    pub(super) fn remove_segment(&mut self, segment: HostRange) -> Vec<Arc<Allocation>> {
        let removed = self
            .entries
            .extract_if(|entry| segment.overlaps(entry.get_allocated_range()))
            .collect();
        self.entries
            .shrink_to_fit(|entry| compute_hash(get_key(entry)));
        removed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::Origin;

    fn count_misses(cache: &mut SubBufferCache, addresses: impl Iterator<Item = usize>) -> usize {
        let descriptor = AllocationDescriptor::for_buffer(1, 0);
        let misses = addresses.filter(|&address| {
            let range = (address..address + 1).into();
            let is_miss = cache.get((address, descriptor)).is_none();
            if is_miss {
                cache.insert(
                    Allocation::new(range, range, descriptor, Origin::Arena),
                    0,
                    &mut Vec::new(),
                );
            }
            is_miss
        });
        misses.count()
    }

    #[test]
    fn hits_from_third_loop_pass() {
        for key_count in [MIN_ENTRY_LIMIT, 1000, MAX_ENTRY_LIMIT] {
            let mut cache = SubBufferCache::default();
            assert_eq!(
                [(); 3].map(|()| count_misses(&mut cache, 0..key_count))[2],
                0
            );
        }
    }

    #[test]
    fn keeps_hitting_above_entry_limit() {
        let (mut cache, key_count) = (SubBufferCache::default(), MAX_ENTRY_LIMIT * 5 / 4);
        let miss_counts = [(); 4].map(|()| count_misses(&mut cache, 0..key_count));
        assert!(
            miss_counts[3] < key_count / 2,
            "misses per pass: {miss_counts:?}"
        );
    }

    #[test]
    fn stays_small_for_random_keys() {
        let (mut cache, mut random) = (SubBufferCache::default(), fastrand::Rng::with_seed(1));
        count_misses(&mut cache, (0..100_000).map(|_| random.usize(..500_000)));
        assert!(cache.entries.len() < 2 * MIN_ENTRY_LIMIT);
    }

    #[test]
    fn stays_small_for_unique_keys() {
        let mut cache = SubBufferCache::default();
        count_misses(&mut cache, 0..100_000);
        assert!(cache.entries.len() < MIN_ENTRY_LIMIT + 8);
    }
}
