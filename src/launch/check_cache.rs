//! Caches a kernel's last valid launch, so that an equivalent launch skips the checks.

use super::arg::Value;
use super::check::DimensionCounts;
use super::element_type::ElementType;
use super::{Launch, Timeline};
use crate::sync::AccessKind;

/// Every input of the checks, except the arguments and the global size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LaunchKey {
    context_and_device: [usize; 2],
    dimensions: [usize; 3],
    local: [usize; 3],
    flags: [bool; 2],
}

#[derive(Debug)]
pub(super) struct CheckedLaunch {
    pub(super) key: LaunchKey,
    pub(super) arg_keys: Vec<[usize; 3]>,
    /// The effective work-group size, which may come from the kernel's attribute.
    pub(super) local: Option<[usize; 3]>,
    pub(super) max_work_items: usize,
    /// The global size must be a multiple of this in each dimension.
    pub(super) global_multiple: [usize; 3],
    /// Whether the result also depends on the buffers' sizes, addresses or readers.
    pub(super) needs_buffer_checks: bool,
}

impl Launch<'_> {
    #[inline(always)]
    pub(super) fn get_key(&self, timeline: &Timeline) -> LaunchKey {
        let (context, DimensionCounts { local, offset }) =
            (self.arena.context().get(), self.dimensions);
        LaunchKey {
            context_and_device: [context as usize, timeline.queue.get_device() as usize],
            dimensions: [self.range.dimension_count, local, offset],
            local: self.range.local.unwrap_or_default(),
            flags: [
                self.arena.has_portable_constants(),
                self.time_slice.is_some(),
            ],
        }
    }
}

impl CheckedLaunch {
    #[inline(always)]
    pub(super) fn matches(&self, launch: &Launch, timeline: &Timeline) -> bool {
        let (range, [x, y, z]) = (&launch.range, self.global_multiple);
        let is_multiple =
            |axis: usize, unit: usize| unit == 1 || range.global[axis].is_multiple_of(unit);
        self.key == launch.get_key(timeline)
            && self.arg_keys.len() == launch.args.len()
            && (self.arg_keys.iter().zip(&launch.args)).all(|(&key, arg)| key == arg.get_key())
            && range.count_work_items() <= self.max_work_items
            && is_multiple(0, x)
            && is_multiple(1, y)
            && is_multiple(2, z)
    }
}

impl Value<'_> {
    /// Two arguments with equal keys pass the same checks, except those that depend on the buffer.
    #[inline(always)]
    pub(super) fn get_key(&self) -> [usize; 3] {
        let pack = |kind: usize, detail: usize, element: &Option<ElementType>| {
            let (name, bytes) = element.map_or(("", 0), |element| (element.name, element.bytes));
            [
                name.as_ptr().addr(),
                bytes,
                name.len() << 8 | detail << 3 | kind,
            ]
        };
        match self {
            Self::Buffer {
                view,
                borrow,
                element,
                ..
            } => {
                let flags = [
                    *borrow == AccessKind::Read,
                    view.is_read_only(),
                    view.is_import(),
                ];
                pack(
                    0,
                    flags
                        .into_iter()
                        .fold(0, |bits, flag| bits << 1 | usize::from(flag)),
                    element,
                )
            }
            Self::Bytes(bytes, numeric_kind) => [
                bytes.len(),
                numeric_kind.map_or(0, |kind| kind as usize + 1),
                1,
            ],
            Self::Image(_, kind) => [*kind as usize, 0, 2],
            Self::Sampler(_) => [0, 0, 3],
            Self::Unmanaged(_, _, element) => pack(4, 0, element),
            Self::Local(_, element) => pack(5, 0, element),
            Self::Alias(_) => [0, 0, 6],
        }
    }
}
