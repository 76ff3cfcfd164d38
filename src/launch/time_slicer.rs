//! Splits an NDRange into sub-ranges that each run for about one time slice.

use std::time::Duration;

use super::kernel::OffsetAndSize;
use crate::opencl::NdRange;

/// The built-in functions whose results change when a range is split.
const WHOLE_RANGE_FUNCTIONS: [&str; 5] = [
    "get_global_size",
    "get_global_offset",
    "get_num_groups",
    "get_group_id",
    "get_global_linear_id",
];

/// The fraction of the time slice that a sub-range targets. The rest allows for timing variance.
const TARGET_SLICE_RATIO: f64 = 0.8;
/// Limits the size of a sub-range relative to the previous one.
const MAX_GROWTH_FACTOR: f64 = 4.0;

/// Large enough for a GPU's widest vectors, and small enough to leave many groups.
const DEFAULT_WORK_GROUP_SIZE: usize = 256;
/// A short range gets smaller work-groups, down to this size, because a sub-range has at least one.
const MIN_WORK_GROUP_SIZE: usize = 32;
const TARGET_GROUP_COUNT: usize = 1024;

/// Work-groups count as concurrent while their time is within this factor of the fastest sub-range.
const DURATION_TOLERANCE: f64 = 1.4;

/// Returns `source` with `WHOLE_RANGE_FUNCTIONS` redefined to report the whole range, or `None` if
/// it cannot call them.
pub(super) fn generate_sliced_source(
    source: &str,
    options: &str,
    [offset, size]: OffsetAndSize,
) -> Option<String> {
    /// With these tokens, the preprocessor can produce a name that does not appear in the text.
    const PREPROCESSOR_TOKENS: [&str; 5] = ["include", "##", "%:", "??", "\\"];
    let mut tokens = WHOLE_RANGE_FUNCTIONS.iter().chain(&PREPROCESSOR_TOKENS);
    tokens.find(|token| source.contains(**token) || options.contains(**token))?;
    let renames =
        WHOLE_RANGE_FUNCTIONS.map(|name| format!("#undef {name}\n#define {name} clarena_{name}\n"));
    let [offset, size] = [(offset, 0), (size, 1)].map(|([x, y, z], default)| {
        format!("_d == 0 ? {x}UL : _d == 1 ? {y}UL : _d == 2 ? {z}UL : {default}")
    });
    Some(format!(
        "size_t clarena_get_global_size(uint _d) {{ return {size}; }}
        size_t clarena_get_global_offset(uint _d) {{ return {offset}; }}
        size_t clarena_index(uint _d) {{ return get_global_id(_d) - clarena_get_global_offset(_d); }}
        size_t clarena_get_num_groups(uint _d) {{ return clarena_get_global_size(_d) / get_local_size(_d); }}
        size_t clarena_get_group_id(uint _d) {{ return clarena_index(_d) / get_local_size(_d); }}
        size_t clarena_get_global_linear_id(void) {{
            return (clarena_index(2) * clarena_get_global_size(1) + clarena_index(1))
                * clarena_get_global_size(0) + clarena_index(0);
        }}\n{}#line 1\n{source}",
        renames.concat()
    ))
}

/// Chooses a work-group size that divides `global`. Every sub-range must use the same one.
pub(super) fn choose_work_group_size(
    global: [usize; 3],
    max_item_sizes: [usize; 3],
    max_group_size: usize,
) -> [usize; 3] {
    let item_count = global.into_iter().fold(1, usize::saturating_mul);
    let target_size =
        (item_count / TARGET_GROUP_COUNT).clamp(MIN_WORK_GROUP_SIZE, DEFAULT_WORK_GROUP_SIZE);
    let mut remaining_size = max_group_size.min(target_size);
    std::array::from_fn(|axis| {
        let mut sizes = (1..=remaining_size.min(max_item_sizes[axis])).rev();
        let size = sizes
            .find(|&size| global[axis].is_multiple_of(size))
            .unwrap_or(1);
        remaining_size /= size;
        size
    })
}

/// An estimate of how many work-groups the device runs concurrently. A sub-range with fewer is no
/// faster, and leaves cores idle. It is found by doubling the sub-range until its time increases.
struct OccupancyEstimate {
    group_count: usize,
    min_duration: Duration,
    is_converged: bool,
}

impl OccupancyEstimate {
    const UNKNOWN: Self = Self {
        group_count: 1,
        min_duration: Duration::MAX,
        is_converged: false,
    };

    fn record_sample(&mut self, group_count: usize, duration: Duration) {
        if self.is_converged {
            return;
        }
        self.min_duration = self.min_duration.min(duration);
        if duration.as_secs_f64() <= DURATION_TOLERANCE * self.min_duration.as_secs_f64() {
            self.group_count = self.group_count.max(group_count);
        } else {
            self.is_converged = group_count > self.group_count;
        }
    }
}

/// Iterates over a range's work-groups in order, as partial rows, whole rows and whole planes.
pub(super) struct TimeSlicer {
    full_range: NdRange,
    local: [usize; 3],
    group_counts: [usize; 3],
    completed_groups: usize,
    /// The maximum number of work-groups in the next sub-range.
    max_group_count: usize,
    occupancy: OccupancyEstimate,
    time_slice: Duration,
}

impl TimeSlicer {
    pub(super) fn new(full_range: NdRange, local: [usize; 3], time_slice: Duration) -> Self {
        let group_counts = std::array::from_fn(|axis| full_range.global[axis] / local[axis]);
        Self {
            full_range,
            local,
            group_counts,
            completed_groups: 0,
            max_group_count: 1,
            occupancy: OccupancyEstimate::UNKNOWN,
            time_slice,
        }
    }

    pub(super) fn get_next_range(&self) -> Option<NdRange> {
        let [width, height, depth] = self.group_counts;
        let origin = [
            self.completed_groups % width,
            self.completed_groups / width % height,
            self.completed_groups / width / height,
        ];
        let (rows, planes) = (
            self.max_group_count / width,
            self.max_group_count / width / height,
        );
        let extent = match origin {
            [_, _, z] if z == depth => return None,
            [x, ..] if x > 0 || rows == 0 => [self.max_group_count.min(width - x), 1, 1],
            [_, y, _] if y > 0 || planes == 0 => [width, rows.min(height - y), 1],
            [_, _, z] => [width, height, planes.min(depth - z)],
        };
        let to_work_items =
            |groups: [usize; 3]| std::array::from_fn(|axis| groups[axis] * self.local[axis]);
        Some(NdRange {
            offset: std::array::from_fn(|axis| {
                self.full_range.offset[axis] + origin[axis] * self.local[axis]
            }),
            global: to_work_items(extent),
            local: Some(self.local),
            ..self.full_range
        })
    }

    /// Records the `duration` of `sub_range`. Returns the number of work-items completed so far.
    pub(super) fn record_completion(&mut self, sub_range: &NdRange, duration: Duration) -> usize {
        let group_size: usize = self.local.iter().product();
        let group_count = sub_range.count_work_items() / group_size;
        self.completed_groups += group_count;
        // The short remainder of a row is mostly overhead, so its duration is not representative.
        if 2 * group_count > self.max_group_count || duration > self.time_slice {
            self.max_group_count = self.compute_max_group_count(group_count, duration);
        }
        self.completed_groups * group_size
    }

    fn compute_max_group_count(&mut self, group_count: usize, duration: Duration) -> usize {
        let slice_ratio = duration.as_secs_f64().max(1e-9) / self.time_slice.as_secs_f64();
        if slice_ratio > DURATION_TOLERANCE && group_count <= self.occupancy.group_count {
            // The work-groups have become slower, so the estimate is stale.
            self.occupancy = OccupancyEstimate::UNKNOWN;
        } else {
            self.occupancy.record_sample(group_count, duration);
        }
        if !self.occupancy.is_converged && duration <= self.time_slice {
            return 2 * group_count;
        }
        let scale = (TARGET_SLICE_RATIO / slice_ratio).min(MAX_GROWTH_FACTOR);
        let target_count = (group_count as f64 * scale) as usize;
        (target_count / self.occupancy.group_count).max(1) * self.occupancy.group_count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn covers_range_once_within_time_slice() {
        let (item_duration, time_slice) = (Duration::from_micros(1), Duration::from_millis(5));
        for global in [
            [100_000, 1, 1],
            [640, 480, 1],
            [14, 90, 77],
            [9973, 3, 2],
            [1, 1, 1],
        ] {
            let full_range = NdRange {
                dimension_count: 3,
                global,
                ..NdRange::default()
            };
            let local = choose_work_group_size(global, [1024, 1024, 64], 1024);
            let mut slicer = TimeSlicer::new(full_range, local, time_slice);
            let (mut visit_counts, mut command_count) = (vec![0; full_range.count_work_items()], 0);
            while let Some(sub_range) = slicer.get_next_range() {
                let [xs, ys, zs] = [0, 1, 2].map(|axis| {
                    sub_range.offset[axis]..sub_range.offset[axis] + sub_range.global[axis]
                });
                for row in zs.flat_map(|z| ys.clone().map(move |y| z * global[1] + y)) {
                    visit_counts[row * global[0]..][xs.clone()]
                        .iter_mut()
                        .for_each(|visit_count| *visit_count += 1);
                }
                let duration = item_duration * sub_range.count_work_items() as u32;
                assert!(duration <= time_slice);
                slicer.record_completion(&sub_range, duration);
                command_count += 1;
            }
            assert!(
                visit_counts.iter().all(|&visit_count| visit_count == 1),
                "not every work-item of {global:?} ran exactly once"
            );
            assert!(
                command_count <= 12 + full_range.count_work_items() / 1500,
                "{command_count} commands for a global size of {global:?}"
            );
        }
    }

    #[test]
    fn keeps_all_cores_busy_with_slow_groups() {
        let time_slice = Duration::from_millis(100);
        let full_range = NdRange {
            dimension_count: 1,
            global: [4096, 1, 1],
            ..NdRange::default()
        };
        for core_count in [1, 2, 16] {
            for group_duration in [10, 30, 45, 95].map(Duration::from_millis) {
                let simulate_duration = |range: &NdRange| {
                    group_duration * range.count_work_items().div_ceil(core_count) as u32
                };
                let (mut slicer, mut total_duration) = (
                    TimeSlicer::new(full_range, [1; 3], time_slice),
                    Duration::ZERO,
                );
                while let Some(sub_range) = slicer.get_next_range() {
                    assert!(simulate_duration(&sub_range) <= 2 * time_slice);
                    total_duration += simulate_duration(&sub_range);
                    slicer.record_completion(&sub_range, simulate_duration(&sub_range));
                }
                assert!(
                    total_duration <= simulate_duration(&full_range).mul_f64(1.1),
                    "{total_duration:?} on {core_count} cores, at {group_duration:?} per group"
                );
            }
        }
    }

    #[test]
    fn chooses_smaller_groups_for_short_range() {
        let get_group_size =
            |item_count| choose_work_group_size([item_count, 1, 1], [1024; 3], 1024)[0];
        assert_eq!(
            [1 << 12, 1 << 16, 1 << 20].map(get_group_size),
            [32, 64, 256]
        );
    }
}
