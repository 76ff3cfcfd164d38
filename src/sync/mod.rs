//! Orders the host's accesses and the device's commands: a timeline for each queue, and a hazard
//! tracker and mappings for each allocation.

mod allocation;
mod batch_recycler;
mod context;
mod external_use;
mod fence;
mod hazards;
mod host_barrier;
mod map_predictor;
mod mapping;
mod notifier;
mod raw_use;
mod sub_buffer_set;
mod timeline;

pub(crate) use allocation::{Accessor, Allocation, AllocationState, Inheritance, Origin};
pub(crate) use context::{DeviceContext, QueueIndices};
pub(crate) use external_use::{Export, ExternalUse, end_external_use, record_external_event};
pub(crate) use fence::{FAILED_EVENT_CALL, Fence, FenceList};
pub(crate) use hazards::{Access, AccessKind, WorkStatus};
pub(crate) use mapping::{AccessTarget, MapStep};
pub(crate) use notifier::Signal;
pub use raw_use::ReleasePolicy;
pub(crate) use sub_buffer_set::HandleKind;
pub(crate) use timeline::{Command, Timeline};
