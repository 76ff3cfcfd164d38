//! Validates a launch's arguments and range before anything is enqueued.

use super::arg::Value;
use crate::device::{DeviceInfo, KernelLimits, NumericKind, ParameterKind, Signature};
use crate::error::{LaunchFault, Parameter};
use crate::opencl::NdRange;
use crate::sync::AccessKind;

type CheckResult = Result<(), LaunchFault>;

/// The number of dimensions that were passed to `local` and `offset`, or 0 for one that is not set.
#[derive(Clone, Copy, Default)]
pub(super) struct DimensionCounts {
    pub(super) local: usize,
    pub(super) offset: usize,
}

pub(super) struct LaunchValidator<'a> {
    pub(super) signature: &'a Signature,
    pub(super) limits: KernelLimits,
    pub(super) device: &'a DeviceInfo,
    pub(super) portable_constants: bool,
    /// Whether the arena built the kernel. For any other kernel, the queried local memory size may
    /// include `__local` arguments that were already set.
    pub(super) is_built_by_arena: bool,
    pub(super) needs_whole_groups: bool,
}

impl LaunchValidator<'_> {
    #[inline]
    pub(super) fn check_arguments(&self, args: &[Value]) -> CheckResult {
        let (expected, given) = (self.signature.parameter_count, args.len());
        if given != expected {
            return Err(LaunchFault::ArgumentCount { expected, given });
        }
        for (index, arg) in args.iter().enumerate() {
            if let &Value::Alias(source_index) = arg {
                return Err(LaunchFault::ArgumentAlias {
                    index,
                    source_index,
                });
            }
        }
        for ((parameter, parameter_kind), arg) in self.signature.parameters.iter().zip(args) {
            check_argument(parameter, *parameter_kind, arg)?;
        }
        let get_buffer_bytes = |index: usize| match &args[index] {
            Value::Buffer { view, .. } => view.get_size_bytes(),
            Value::Unmanaged(_, bytes, _) => *bytes,
            _ => 0,
        };
        self.signature
            .check_constants(get_buffer_bytes, self.device, self.portable_constants)?;

        let (mut local_bytes, mut parameter_bytes) = (0usize, 0);
        for arg in args {
            parameter_bytes += match arg {
                Value::Bytes(value, _) => value.len(),
                _ => self.device.pointer_bytes,
            };
            if let Value::Local(size, _) = arg {
                local_bytes = local_bytes.saturating_add(*size);
            }
        }
        let limit = self.device.max_parameter_bytes;
        if parameter_bytes > limit {
            return Err(LaunchFault::ParameterBytes {
                bytes: parameter_bytes,
                limit,
            });
        }
        let bytes = if self.is_built_by_arena {
            local_bytes.saturating_add(self.limits.local_memory_bytes)
        } else {
            local_bytes
        };
        match self.device.local_memory {
            limit if bytes > limit => Err(LaunchFault::LocalMemory { bytes, limit }),
            _ => Ok(()),
        }
    }

    pub(super) fn get_max_work_items(&self, range: &NdRange) -> usize {
        let product = |local: [usize; 3]| local.into_iter().fold(1, usize::saturating_mul);
        let group_size = range
            .local
            .map_or(self.limits.max_work_group_items, product);
        group_size
            .max(1)
            .saturating_mul(u32::MAX as usize)
            .min(isize::MAX as usize)
    }

    pub(super) fn check_range(&self, range: &NdRange, counts: DimensionCounts) -> CheckResult {
        let local_dimensions = counts.local;
        if range.dimension_count == 0 {
            return Err(LaunchFault::NoRange);
        }
        let overflows = |axis: usize| range.offset[axis].checked_add(range.global[axis]).is_none();
        if counts.offset > 0 && (counts.offset != range.dimension_count || (0..3).any(overflows)) {
            let offset = range.offset[..counts.offset].to_vec();
            return Err(LaunchFault::Offset { offset });
        }
        let group_size = range
            .local
            .map_or(1, |local| local.into_iter().fold(1, usize::saturating_mul));
        if range.count_work_items() > self.get_max_work_items(range) {
            let global = range.global[..range.dimension_count].to_vec();
            return Err(LaunchFault::RangeTooLarge { global });
        }
        let Some(local) = range.local else {
            return Ok(());
        };
        let (max_group_size, max_item_sizes) =
            (self.limits.max_work_group_items, self.device.max_work_items);
        let required_size = self
            .limits
            .required_work_group_size
            .filter(|&size| size != local);
        let rule = if local_dimensions != range.dimension_count {
            format!(
                "`local` must have the global size's {} dimensions",
                range.dimension_count
            )
        } else if let Some(required_size) = required_size {
            format!("`local` must equal the kernel's `reqd_work_group_size` of {required_size:?}")
        } else if !(1..=max_group_size).contains(&group_size) {
            format!(
                "`local` must have 1 to {max_group_size} work-items (CL_KERNEL_WORK_GROUP_SIZE)"
            )
        } else if (0..3).any(|axis| local[axis] > max_item_sizes[axis]) {
            format!("`local` must not exceed {max_item_sizes:?} (CL_DEVICE_MAX_WORK_ITEM_SIZES)")
        } else if self.needs_whole_groups
            && (0..3).any(|axis| !range.global[axis].is_multiple_of(local[axis]))
        {
            format!(
                "`local` must divide the global size, {:?}",
                &range.global[..range.dimension_count]
            )
        } else {
            return Ok(());
        };
        // A size from the kernel's attribute can have more dimensions than the range.
        let used_dimensions = local
            .iter()
            .rposition(|&size| size != 1)
            .map_or(0, |axis| axis + 1);
        let local = local[..local_dimensions.max(used_dimensions)].to_vec();
        Err(LaunchFault::WorkGroup { local, rule })
    }
}

#[inline]
fn check_argument(
    parameter: &Parameter,
    parameter_kind: ParameterKind,
    arg: &Value,
) -> CheckResult {
    let parameter = || parameter.clone();
    let reject_kind = |given, expected| {
        Err(LaunchFault::ArgumentKind {
            parameter: parameter(),
            given,
            expected,
        })
    };
    match (parameter_kind, arg) {
        (
            ParameterKind::Global {
                is_const: false, ..
            },
            Value::Buffer { view, .. },
        ) if view.is_read_only() => Err(LaunchFault::WritableImport {
            parameter: parameter(),
        }),
        (
            ParameterKind::Global { .. } | ParameterKind::Constant,
            Value::Buffer { .. } | Value::Unmanaged(..),
        ) => Ok(()),
        (ParameterKind::Local, Value::Local(0, _)) => {
            reject_kind("0 bytes of local memory", "at least one element")
        }
        (ParameterKind::Local, Value::Local(..)) => Ok(()),
        (ParameterKind::Image2d { is_written: true }, Value::Image(_, AccessKind::Read)) => {
            reject_kind(
                "a shared borrow (`&`) of an image",
                "the image as `&mut`, or declare the parameter `read_only`",
            )
        }
        (ParameterKind::Image2d { .. }, Value::Image(..))
        | (ParameterKind::Sampler, Value::Sampler(_)) => Ok(()),
        // A raw handle that is passed as an integer.
        (
            ParameterKind::Image2d { .. } | ParameterKind::Sampler | ParameterKind::Object,
            Value::Bytes(value, _),
        ) if value.len() == size_of::<usize>() => Ok(()),
        (
            ParameterKind::Value {
                size: Some(expected),
                ..
            },
            Value::Bytes(value, _),
        ) if value.len() != expected => Err(LaunchFault::ArgumentSize {
            parameter: parameter(),
            given: value.len(),
            expected,
        }),
        (
            ParameterKind::Value {
                numeric_kind: Some(expected),
                ..
            },
            &Value::Bytes(_, Some(given)),
        ) if given != expected => reject_kind(
            describe_numeric_kind(given),
            describe_numeric_kind(expected),
        ),
        (ParameterKind::Value { .. }, Value::Bytes(..)) => Ok(()),
        _ => {
            let given = match arg {
                Value::Bytes(..) | Value::Alias(_) => "a value",
                Value::Local(..) => "local memory",
                Value::Buffer { .. } | Value::Unmanaged(..) => "a buffer",
                Value::Image(..) => "an image",
                Value::Sampler(_) => "a sampler",
            };
            reject_kind(
                given,
                match parameter_kind {
                    ParameterKind::Global { .. } | ParameterKind::Constant => "a buffer",
                    ParameterKind::Local => "`Local::new::<T>(len)`",
                    ParameterKind::Value { .. } => "a value",
                    ParameterKind::Image2d { .. } => "an `Image`, or its handle as a `usize`",
                    ParameterKind::Sampler => "`Arg::sampler`, or its handle as a `usize`",
                    ParameterKind::Object => "its handle as a `usize`",
                },
            )
        }
    }
}

fn describe_numeric_kind(numeric_kind: NumericKind) -> &'static str {
    match numeric_kind {
        NumericKind::Integer => "an integer",
        NumericKind::Float => "a float",
    }
}
