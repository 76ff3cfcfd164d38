//! A device's limits, its driver's workarounds, and the layout rules that follow from both.

mod callback_detection;
mod fill_pattern;
mod info;
mod layout;
mod scratch_buffer;
mod select;
mod signature;
mod workarounds;
mod zero_copy_probe;

pub(crate) use fill_pattern::{get_max_pattern_bytes, plan_fills};
pub use info::DeviceInfo;
pub(crate) use layout::{AllocationDescriptor, LayoutRules, SizeClass};
pub(crate) use scratch_buffer::ScratchBuffer;
pub use select::{default_device, devices};
pub(crate) use select::{list_devices, select_device};
pub(crate) use signature::{KernelLimits, NumericKind, ParameterKind, Signature};
pub use workarounds::DriverWorkarounds;
pub use zero_copy_probe::Sharing;
pub(crate) use zero_copy_probe::is_byte_shared;
