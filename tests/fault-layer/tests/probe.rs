//! The zero-copy probe under faults. Its result is cached for the process, so this file has one
//! test.
#![cfg(all(target_os = "linux", target_endian = "little"))]

#[path = "../../common/mod.rs"]
mod common;

use fault_layer::{Fault, with_fault_plan};

#[test]
fn failed_probe_leaks_nothing_and_is_retried() {
    // SAFETY: this is the only test, so no other thread reads the environment.
    unsafe { fault_layer::install_layer() };
    let device = clarena::devices().unwrap().remove(0);
    common::require_host_pointers(&device);
    let function_names = [
        "clGetDeviceInfo",
        "clCreateContext",
        "clCreateBuffer",
        "clSetMemObjectDestructorCallback",
        "clCreateCommandQueue",
        "clEnqueueFillBuffer",
        "clWaitForEvents",
    ];
    let call_faults = function_names.map(|function| Fault::FailCall(function, 1));
    let command_fault = Fault::FailCommand("clEnqueueFillBuffer", 1);
    let extensions = device.device.extensions().unwrap();
    let has_diagnostics = extensions.contains("cl_intel_driver_diagnostics");
    // A successful probe is cached, so every fault must be injected before the first success.
    for fault in call_faults.into_iter().chain([command_fault]) {
        if has_diagnostics && fault == Fault::FailCall("clCreateCommandQueue", 1) {
            common::report_skip("faults in the fill: this driver's diagnostics replace it");
            break;
        }
        if common::is_zink(&device)
            && fault == Fault::FailCall("clSetMemObjectDestructorCallback", 1)
        {
            common::report_skip("the destructor callback: segments have none on zink");
            continue;
        }
        with_fault_plan(|plan| plan.arm(Some(fault)));
        let result = device.sharing_on(clarena::Backing::Heap);
        assert!(
            with_fault_plan(|plan| plan.was_injected),
            "{fault:?} was not injected"
        );
        assert!(result.is_err(), "{fault:?}");
        assert_eq!(
            with_fault_plan(|plan| plan.reference_counts.clone()),
            [].into(),
            "{fault:?}"
        );
    }
    with_fault_plan(|plan| plan.arm(None));
    device.sharing_on(clarena::Backing::Heap).unwrap();
    assert!(with_fault_plan(|plan| plan
        .call_counts
        .contains_key("clCreateBuffer")));
}
