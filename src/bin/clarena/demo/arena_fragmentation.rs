//! Scenario 2: an arena fragments internally, unless it can decommit its free pages and commit
//! others at unused addresses.

use anyhow::Result;
use clarena::{Arena, Backing, Error};
use serde::Serialize;

use super::MIB;
use super::address_map::{AddressMap, RangeKind};
use crate::pattern::{self, PatternBuffer};

pub const CAPACITY_BYTES: usize = 256 * MIB;
pub const BLOCK_BYTES: usize = MIB;
/// All the bytes that are free once every other block is dropped.
pub const REQUEST_BYTES: usize = CAPACITY_BYTES / 2;

/// The result of the large request on one arena.
#[derive(Serialize)]
pub struct RequestResult {
    pub ok: bool,
    pub failure: Option<String>,
    pub requested_bytes: usize,
    /// The values in the error, if no free range was large enough.
    #[serde(flatten)]
    pub fragmentation: Option<FragmentationStats>,
    #[serde(skip)]
    pub before: AddressMap,
    /// `None` if the request failed.
    #[serde(skip)]
    pub after: Option<AddressMap>,
}

#[derive(Serialize)]
pub struct FragmentationStats {
    free_bytes: usize,
    largest_hole_bytes: usize,
}

/// Fills an arena on `backing`, drops every other buffer, and requests all the free bytes.
pub fn run(backing: Backing) -> Result<RequestResult> {
    let arena = &Arena::builder(CAPACITY_BYTES).backing(backing).build()?;
    let kernel = arena.kernel(pattern::SOURCE, pattern::KERNEL_NAME)?;
    let create_buffer =
        |id, bytes| PatternBuffer::new(arena, &kernel, bytes, pattern::derive_seed(id));

    let block_count = CAPACITY_BYTES / BLOCK_BYTES;
    let mut blocks = (0..block_count)
        .map(|id| create_buffer(id, BLOCK_BYTES))
        .collect::<Result<Vec<_>, _>>()?;
    blocks.sort_by_key(|block| block.get_address_range().start);
    let base = blocks[0].get_address_range().start;
    let mut live_buffers: Vec<_> = blocks.into_iter().step_by(2).collect();

    let mut result = RequestResult {
        ok: false,
        failure: None,
        requested_bytes: REQUEST_BYTES,
        fragmentation: None,
        before: build_address_map(base, &live_buffers),
        after: None,
    };
    match create_buffer(block_count, REQUEST_BYTES) {
        Ok(large_buffer) => {
            live_buffers.push(large_buffer);
            result.after = Some(build_address_map(base, &live_buffers));
            let verification = live_buffers.iter().try_for_each(PatternBuffer::verify);
            result.failure = verification.err().map(|error| format!("{error:#}"));
            result.ok = result.failure.is_none();
        }
        Err(error) => {
            result.failure = Some(error.to_string());
            if let Error::Fragmented {
                free, largest_hole, ..
            } = error
            {
                result.fragmentation = Some(FragmentationStats {
                    free_bytes: free,
                    largest_hole_bytes: largest_hole,
                });
            }
        }
    }
    Ok(result)
}

/// Maps the arena from `base` to its capacity, or to the last buffer if that ends higher.
fn build_address_map(base: usize, live_buffers: &[PatternBuffer]) -> AddressMap {
    let ranges = live_buffers.iter().map(PatternBuffer::get_address_range);
    let end = ranges
        .clone()
        .map(|range| range.end)
        .fold(base + CAPACITY_BYTES, usize::max);
    AddressMap::new(base..end, ranges.map(|range| (range, RangeKind::Buffer)))
}
