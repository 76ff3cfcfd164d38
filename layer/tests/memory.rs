//! Which buffers are pooled or passed through, and when their pages are reused or decommitted.
// By default the layer pools nothing in a 32-bit process.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod common;

use common::*;

#[test]
fn fixed_capacity_prevents_address_space_fragmentation() {
    let program = Program::new("fragmentation");
    if clarena::default_device().unwrap().is_discrete {
        report_skip(
            "the run without the layer: a discrete GPU's own buffers need no host addresses",
        );
    } else {
        let baseline = program.run_without_layer();
        assert_eq!(baseline.stdout, "fragmented\n", "{}", baseline.stderr);
        assert!(!baseline.succeeded);
    }
    let layered = program.run_pooled(&[("CLARENA_CAPACITY", "1GiB")]);
    assert_eq!(layered.count_pooled_buffers(), 11);
}

#[test]
fn only_capacity_and_guards_change_minimum_pooled_size() {
    let program = Program::new("sizes 127 128 8191 8192");
    for (setting, expected_count) in [
        (REPORT, 1),
        (("CLARENA_TRACE", "trace.csv"), 1),
        (("CLARENA_CAPACITY", "32MiB"), 3),
        (GUARDS, 4),
    ] {
        assert_eq!(
            program.run_pooled(&[setting]).count_pooled_buffers(),
            expected_count,
            "{setting:?}"
        );
    }
    assert_eq!(program.run_pooled(&[]).count_pooled_buffers(), 1);
}

#[test]
fn keeps_pages_of_blocked_kernel() {
    for command in ["early_release", "early_release queue-first"] {
        assert_eq!(
            Program::new(command).run_pooled(&[]).count_pooled_buffers(),
            10
        );
    }
}

#[test]
fn keeps_pages_of_running_kernel_with_incomplete_user_event() {
    assert_eq!(
        Program::new("running_kernel")
            .run_pooled(&[])
            .count_pooled_buffers(),
        6
    );
}

#[test]
fn waits_for_a_queue_from_an_extension() {
    let output = Program::new("running_kernel extension").run_pooled(&[]);
    assert_eq!(output.count_pooled_buffers(), 6);
    if output.stdout != "extension\n" {
        report_skip("the driver lacks cl_khr_create_command_queue");
    }
}

#[test]
fn sparse_buffer_adds_no_resident_overhead() {
    if clarena::default_device().unwrap().is_gpu {
        return report_skip("a GPU's driver pins every page of a buffer");
    }
    let program = Program::new("sparse");
    let [baseline_mib, layered_mib] =
        [program.run_without_layer(), program.run_pooled(&[])].map(|run| run.parse_stdout());
    assert!(
        layered_mib <= baseline_mib + 16,
        "{layered_mib} MiB with the layer, {baseline_mib} MiB without"
    );
}

#[test]
fn blocked_queue_does_not_defer_unrelated_frees() {
    let workarounds = clarena::internals::get_workarounds(&clarena::default_device().unwrap());
    if workarounds.contains(clarena::internals::DriverWorkarounds::DESTROYS_BEFORE_COMPLETION) {
        return report_skip(
            "this driver destroys buffers before their commands complete, so frees need markers",
        );
    }
    let added_mib = Program::new("blocked_queue").run_pooled(&[]).parse_stdout();
    assert!(added_mib <= 64, "resident memory grew by {added_mib} MiB");
}

#[test]
fn survives_dlclose_of_loader() {
    let output = Program::new("unload").run_pooled(&[REPORT]);
    output.assert_logged("pooled buffers: 2,", 1);
}

#[test]
fn reports_once_when_the_loader_deinitializes_the_layer() {
    let output = Program::new("deinit").run_with_layer(&[REPORT]);
    assert!(output.succeeded, "{}", output.stderr);
    output.assert_logged("pooled buffers: 0,", 1);
    assert!(output.stderr.ends_with("unloaded\n"), "{}", output.stderr);
}

#[test]
fn zeroes_new_buffers() {
    let program = Program::new("zeros");
    for settings in [&[][..], &[("CLARENA_CAPACITY", "20MiB")], &[GUARDS]] {
        assert_eq!(program.run_pooled(settings).count_pooled_buffers(), 8);
    }
}

#[test]
fn bounds_peak_resident_memory() {
    let output = Program::new("peak_memory").run_pooled(&[]);
    let added_mib: usize = output.parse_stdout();
    assert_eq!(output.count_pooled_buffers(), 43);
    // The temporaries total 640 MiB. A GPU allows 64 MiB of released buffers and a new one, and as
    // much again if compiling the kernel outlasts the layer's timeout.
    let is_gpu = output.stderr.contains("device type: GPU");
    let max_mib = if is_gpu { 2 * (64 + 16) } else { 64 };
    assert!(
        added_mib <= max_mib,
        "resident memory grew by {added_mib} MiB"
    );
}

#[test]
fn passes_through_only_while_capacity_is_exceeded() {
    let program = Program::new("sizes 3072 3072 8192 - - - 4096");
    let output = program.run_pooled(&[("CLARENA_CAPACITY", "4MiB"), REPORT]);
    output.assert_logged("pooled buffers: 2, peak 4", 1);
    output.assert_logged("passthrough buffers: 2,", 1);
}

#[test]
fn passes_through_on_copying_device() {
    let output = Program::new("sizes 8192 8192").run_over_layers(&["copying_layer"], &[]);
    assert!(output.succeeded, "{}", output.stderr);
    output.assert_logged("is not zero-copy", 1);
    assert_eq!(output.count_pooled_buffers(), 0);
}

#[test]
fn passes_through_on_zero_copy_discrete_gpu() {
    let layers = [
        find_artifact("libfault_layer.so"),
        find_artifact("libclarena_layer.so"),
    ];
    let layers = std::env::join_paths(layers).unwrap();
    let output = Program::new("sizes 8192").run_with_layer(&[
        ("OPENCL_LAYERS", layers.to_str().unwrap()),
        ("FAULT_LAYER_EMULATE", "rocm-card"),
    ]);
    assert!(output.succeeded, "{}", output.stderr);
    output.assert_logged("is a discrete GPU", 1);
    assert_eq!(output.count_pooled_buffers(), 0);
}

#[test]
fn applies_cache_coloring_on_cpu_device() {
    Program::new("offsets").run_pooled(&[]);
}

#[test]
fn decommits_idle_pages() {
    assert_eq!(
        Program::new("idle_trim")
            .run_pooled(&[])
            .count_pooled_buffers(),
        2
    );
}

#[test]
fn fork_during_trim_does_not_deadlock_child() {
    assert_eq!(
        Program::new("fork_during_trim")
            .run_pooled(&[])
            .count_pooled_buffers(),
        3
    );
}

#[test]
fn logs_and_ignores_invalid_capacity() {
    let program = Program::new("sizes 8192");
    for capacity in ["plenty", "0", "-1GiB"] {
        let output = program.run_pooled(&[("CLARENA_CAPACITY", capacity)]);
        output.assert_logged(&format!("ignoring CLARENA_CAPACITY={capacity:?}"), 1);
    }
}
