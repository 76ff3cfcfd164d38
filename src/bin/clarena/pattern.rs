//! A kernel that fills a buffer with a test pattern, and the host code that verifies it.

use std::ops::Range;

use anyhow::{Result, ensure};
use clarena::{Arena, Buffer, Kernel};

pub const KERNEL_NAME: &str = "fill_pattern";
pub const SOURCE: &str = "
    kernel void fill_pattern(global uint *words, uint word_count, uint seed) {
        uint words_per_item = word_count / get_global_size(0);
        uint first = words_per_item * get_global_id(0);
        for (uint i = first; i < first + words_per_item; i++)
            words[i] = i ^ seed;
    }";

/// Fixed for all buffer sizes, because PoCL recompiles a kernel for each launch geometry. It
/// divides the word count of any multiple of 1 MiB.
pub const WORK_ITEM_COUNT: usize = 1 << 16;

/// The suffix of the error from [`verify_words`], by which a parent process recognises corrupt
/// data.
pub const MISMATCH_MESSAGE: &str = "words differ from the expected pattern";

/// Returns a seed that is unique to `id` and not zero, so that fresh memory never matches.
pub fn derive_seed(id: usize) -> u32 {
    (id as u32 + 1).wrapping_mul(0x9e37_79b9)
}

/// An arena's buffer that the kernel fills with the pattern of `seed`.
pub struct PatternBuffer {
    buffer: Buffer<u32>,
    seed: u32,
}

impl PatternBuffer {
    /// Allocates `bytes` from `arena` and enqueues `kernel` to fill them.
    pub fn new(arena: &Arena, kernel: &Kernel, bytes: usize, seed: u32) -> clarena::Result<Self> {
        let word_count = bytes / size_of::<u32>();
        let mut buffer = arena.alloc::<u32>(word_count)?;
        let launch = arena.launch(kernel).arg(&mut buffer);
        let launch = launch
            .arg(word_count as u32)
            .arg(seed)
            .global([WORK_ITEM_COUNT]);
        // SAFETY: the arguments match the kernel's, and it writes only `word_count` words.
        unsafe { launch.run()? };
        Ok(Self { buffer, seed })
    }

    pub fn get_address_range(&self) -> Range<usize> {
        let start = self.buffer.address();
        start..start + self.buffer.len() * size_of::<u32>()
    }

    pub fn verify(&self) -> Result<()> {
        verify_words(self.buffer.read()?, self.seed)
    }
}

/// Compares every word with the pattern of `seed`.
pub fn verify_words(words: &[u32], seed: u32) -> Result<()> {
    let mismatch_count = words
        .iter()
        .enumerate()
        .filter(|&(index, &word)| word != index as u32 ^ seed)
        .count();
    ensure!(
        mismatch_count == 0,
        "{mismatch_count} of {} {MISMATCH_MESSAGE}",
        words.len()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn detects_single_wrong_word() {
        let mut words: Vec<u32> = (0..100).map(|i| i ^ derive_seed(0)).collect();
        assert!(verify_words(&words, derive_seed(0)).is_ok());
        words[99] += 1;
        assert!(verify_words(&words, derive_seed(0)).is_err());
    }
}
