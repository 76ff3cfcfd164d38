//! Offset allocators: they choose where a range goes, and use neither memory nor OpenCL.
//!
//! The arena places its buffers with these allocators. You can also use them on their own, for
//! example to suballocate a `cl_mem` or a file.
//!
//! [`FirstFit`] packs ranges of any size tightly. [`Buddy`] rounds sizes up to a power of two, and
//! in return aligns each range to its size. Both return a [`Block`] for each allocation.
//!
//! Offsets and sizes are in *units*, which are whatever the caller counts, such as bytes or pages.
//! The size of the metadata depends on the number of blocks and free ranges, and never on the
//! capacity.

mod block;
mod buddy;
mod first_fit;

pub use block::Block;
pub use buddy::Buddy;
pub use first_fit::FirstFit;
