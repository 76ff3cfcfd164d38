//! An arena's memory statistics, and its live buffers by call site.

use std::fmt;

/// A snapshot of an arena's memory usage and counters, from [`Arena::stats`](crate::Arena::stats).
/// All sizes are in bytes.
///
/// ```
/// let arena = clarena::Arena::new(1 << 20)?;
/// let buffer = arena.zeroed::<f32>(1000)?;
/// assert_eq!(arena.stats().live, 4000);
/// drop(buffer);
/// let stats = arena.stats();
/// assert_eq!((stats.live, stats.peak), (0, 4000));
/// # Ok::<(), clarena::Error>(())
/// ```
#[doc(alias = "memory_stats")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The limit on the arena's resident memory, not counting [`excess`](Self::excess). A
    /// [growing](crate::Arena::growing) arena may run out of host memory before it reaches this
    /// limit.
    pub capacity: usize,
    /// The memory that the arena has currently committed.
    pub resident: usize,
    /// The part of `resident` above the capacity. It is nonzero only while a busy, lent or retained
    /// buffer keeps its segment alive, and never with a
    /// [strict capacity](crate::Builder::strict_capacity).
    #[doc(alias = "overcommit")]
    pub excess: usize,
    /// The total size of the live buffers.
    #[doc(alias = "allocated")]
    pub live: usize,
    /// The number of live buffers, not counting empty ones.
    pub live_buffers: usize,
    /// The maximum of `live` since the last [`reset_peak`](crate::Arena::reset_peak).
    pub peak: usize,
    /// The size of the dropped buffers whose reuse waits for the device or its driver. Commands on
    /// the arena's in-order queue do not delay reuse. This memory counts as available.
    pub pending: usize,
    /// The size of the dropped buffers that are cached for the next request of the same size. This
    /// memory counts as available.
    pub cached: usize,
    /// The size of the dropped buffers whose commands failed or exceeded the wait limit, and of the
    /// dropped raw buffers that are still [retained](crate::ReleasePolicy::AfterReferences). This
    /// memory is unavailable until the device and the driver have released it.
    #[doc(alias = "quarantined")]
    pub withheld: usize,
    /// The padding from rounding the live, pending, cached and withheld buffers up to pages or slab
    /// chunks.
    pub waste: usize,
    /// The memory outside the arena that imports wrap. It is not part of `resident`.
    pub imported: usize,
    /// The size of the buffers, images and imports of which the driver keeps a separate copy, on
    /// the host or on the device. Those copies are not part of `resident`.
    pub driver_copies: usize,
    /// The number of requests that reused an existing `cl_mem`, and so created no OpenCL object.
    pub hits: u64,
    /// The number of requests that needed a new `cl_mem`.
    pub misses: u64,
    /// The number of segments created so far. A segment is the OpenCL parent buffer from which
    /// sub-buffers are created, and a GPU's driver pins its pages.
    #[doc(alias = "segments")]
    pub parents: u64,
    /// The total size of the segments created so far.
    pub wrapped: u64,
    /// The total size of the pages that requests have had to commit so far.
    pub committed_on_demand: u64,
}

/// A group of live buffers that have the same label and were allocated at the same call site.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Holding {
    /// The label that was set with [`Buffer::label`](crate::Buffer::label), if any.
    pub label: Option<String>,
    /// The call site that allocated the buffers, as `file:line:column`.
    pub site: String,
    /// The number of buffers.
    pub buffers: usize,
    /// The total size of the buffers in bytes.
    pub bytes: usize,
}

/// An arena's statistics and its live buffers, from [`Arena::report`](crate::Arena::report).
///
/// `Display` prints one line of statistics, and then one line for each [`Holding`].
///
/// ```
/// let arena = clarena::Arena::new(1 << 20)?;
/// let _weights = arena.zeroed::<f32>(1000)?.label("weights");
/// let report = arena.report();
/// assert_eq!(report.holdings[0].label.as_deref(), Some("weights"));
/// println!("{report}");
/// # Ok::<(), clarena::Error>(())
/// ```
#[doc(alias = "memory_summary")]
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The arena's memory usage and counters.
    pub stats: Stats,
    /// The live buffers, grouped by call site and label, with the largest group first.
    pub holdings: Vec<Holding>,
}

impl Report {
    /// Returns the report as JSON, with the field names as keys. This method needs the `json`
    /// feature.
    #[cfg(feature = "json")]
    pub fn to_json(&self) -> String {
        // Serialising numbers and strings cannot fail.
        serde_json::to_string_pretty(self).unwrap_or_default()
    }
}

impl fmt::Display for Holding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.buffers == 1 { "" } else { "s" };
        write!(
            f,
            "{} in {} buffer{plural}",
            Bytes(self.bytes),
            self.buffers
        )?;
        if let Some(label) = &self.label {
            write!(f, " {label:?}")?;
        }
        write!(f, " from {}", self.site)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stats = &self.stats;
        let format_size = |bytes| bytesize::ByteSize(bytes as u64);
        write!(
            f,
            "{} of {} live",
            format_size(stats.live),
            format_size(stats.capacity)
        )?;
        for (name, bytes) in [
            ("peak", stats.peak),
            ("pending", stats.pending),
            ("cached", stats.cached),
            ("withheld", stats.withheld),
            ("waste", stats.waste),
            ("excess", stats.excess),
            ("resident", stats.resident),
            ("imported", stats.imported),
            ("driver copies", stats.driver_copies),
        ] {
            write!(f, ", {name} {}", format_size(bytes))?;
        }
        write!(f, "; {} hits, {} misses", stats.hits, stats.misses)?;
        self.holdings
            .iter()
            .try_for_each(|holding| write!(f, "\n  {holding}"))
    }
}

/// Displays a size both rounded and exact, such as `1.0 MiB (1048576 bytes)`.
#[derive(Debug)]
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            bytes @ ..1024 => write!(f, "{bytes} bytes"),
            bytes => write!(f, "{} ({bytes} bytes)", bytesize::ByteSize(bytes as u64)),
        }
    }
}
