//! Benchmarks of clarena against baselines: other allocators, and hand-written OpenCL code.
//!
//! [`harness`] times and reports, and [`traces`] supplies workloads. Each other module is a group
//! of benchmarks with a `run` function that `suite.rs` calls.

pub mod device;
pub mod harness;
pub mod placement;
pub mod traces;
