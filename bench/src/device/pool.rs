//! A size-class pool like PyOpenCL's. It never releases a buffer, and each bin is a LIFO stack.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

/// PyOpenCL's default, which gives 16 bins to each power of two.
const MANTISSA_BITS: u32 = 4;

pub struct Pool<T> {
    bins: RefCell<BTreeMap<usize, Vec<T>>>,
    stats: Cell<PoolStats>,
}

/// The buffers that a pool has created, and their total size.
#[derive(Clone, Copy, Default)]
pub struct PoolStats {
    pub buffer_count: usize,
    pub bytes: usize,
}

pub struct Pooled<T> {
    pub buffer: T,
    bin: usize,
}

impl<T> Pool<T> {
    pub fn new() -> Self {
        Self {
            bins: RefCell::default(),
            stats: Cell::default(),
        }
    }

    /// Calls `create` with the largest size of the bin, if that bin is empty.
    pub fn allocate(&self, bytes: usize, create: impl FnOnce(usize) -> T) -> Pooled<T> {
        let bin = bytes | ((1 << bytes.ilog2().saturating_sub(MANTISSA_BITS)) - 1);
        let cached_buffer = self.bins.borrow_mut().get_mut(&bin).and_then(Vec::pop);
        let buffer = cached_buffer.unwrap_or_else(|| {
            self.stats.update(|stats| PoolStats {
                buffer_count: stats.buffer_count + 1,
                bytes: stats.bytes + bin,
            });
            create(bin)
        });
        Pooled { buffer, bin }
    }

    pub fn free(&self, Pooled { buffer, bin }: Pooled<T>) {
        self.bins.borrow_mut().entry(bin).or_default().push(buffer);
    }

    pub fn get_stats(&self) -> PoolStats {
        self.stats.get()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_bin_between_sizes_within_one_sixteenth() {
        let pool = Pool::new();
        for (bytes, size) in [(1, 1), (1024, 1087), (1087, 1087), (1088, 1151)] {
            let pooled = pool.allocate(bytes, |size| size);
            assert_eq!(pooled.buffer, size);
            pool.free(pooled);
        }
        assert_eq!(pool.get_stats().buffer_count, 3);
    }
}
