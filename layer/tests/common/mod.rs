//! Compiles the C programs in `programs/`, and runs them with and without the layer.
#![allow(dead_code)] // Each test binary uses only some of these items.

#[path = "../../../tests/common/skip.rs"]
mod skip;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use clarena::Backing;
pub use fault_layer::find_artifact;
#[allow(unused_imports, reason = "not every test binary uses it")]
pub use skip::report_skip;
use tempfile::TempDir;

pub const GUARDS: (&str, &str) = ("CLARENA_GUARDS", "1");
pub const REPORT: (&str, &str) = ("CLARENA_REPORT", "1");

const EXECUTABLE_NAME: &str = "compiled";

pub struct Program {
    /// Holds the executable, and is its working directory.
    directory: TempDir,
    arguments: Vec<String>,
}

pub struct RunOutput {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

/// Compiles `programs/NAME.c` into a new directory.
fn compile_program(name: &str, flags: &[&str]) -> TempDir {
    let (programs, directory) = match env::var_os("CLARENA_TEST_ARTIFACTS") {
        Some(bundle) => (
            Path::new(&bundle).join("programs"),
            tempfile::tempdir_in(bundle),
        ),
        None => (
            Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs"),
            tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")),
        ),
    };
    let directory = directory.unwrap();
    let status = Command::new("cc")
        .arg(programs.join(name).with_extension("c"))
        .args(["-Wall", "-o", EXECUTABLE_NAME])
        .args(flags)
        .current_dir(&directory)
        .status();
    assert!(
        status.unwrap().success(),
        "cannot compile {name}.c: if the OpenCL headers are missing, run scripts/test to install them"
    );
    directory
}

fn find_layer_library() -> PathBuf {
    find_artifact("libclarena_layer.so")
}

#[track_caller]
fn require_pooling() {
    let sharing = clarena::default_device()
        .unwrap()
        .sharing_on(Backing::Reserved);
    skip::require_feature(
        sharing.unwrap().is_zero_copy(),
        "a device whose buffers the layer pools",
    );
}

impl Program {
    /// `command` is a program's name and its arguments.
    pub fn new(command: &str) -> Self {
        let mut words = command.split(' ');
        Self {
            directory: compile_program(
                words.next().unwrap(),
                &["-pthread", "-Wl,--as-needed", "-lOpenCL"],
            ),
            arguments: words.map(str::to_owned).collect(),
        }
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn run_without_layer(&self) -> RunOutput {
        self.run(|command| command)
    }

    pub fn run_with_layer(&self, settings: &[(&str, &str)]) -> RunOutput {
        self.run_over_layers(&[], settings)
    }

    /// Runs with the layer, and asserts success and at least one pooled buffer: a loader silently
    /// skips a layer that it cannot load.
    pub fn run_pooled(&self, settings: &[(&str, &str)]) -> RunOutput {
        require_pooling();
        let output = self.run_with_layer(settings);
        assert!(output.succeeded, "{}{}", output.stdout, output.stderr);
        assert!(
            output.count_pooled_buffers() > 0,
            "expected at least one pooled buffer: {}",
            output.stderr
        );
        output
    }

    /// Runs with clarena's layer on top of the layer in `programs/NAME.c`, for each of `names`.
    pub fn run_over_layers(&self, names: &[&str], settings: &[(&str, &str)]) -> RunOutput {
        // The layer would pool nothing on a discrete card, and leave most tests nothing to check.
        let is_discrete = clarena::default_device().unwrap().is_discrete;
        let directories: Vec<_> = (names.iter().copied())
            .chain(is_discrete.then_some("unified_memory_layer"))
            .map(|name| compile_program(name, &["-shared", "-fPIC"]))
            .collect();
        let layers = (directories.iter())
            .map(|directory| directory.path().join(EXECUTABLE_NAME))
            .chain([find_layer_library()]);
        let layers = env::join_paths(layers).unwrap();
        self.run(|command| {
            command
                .env("OPENCL_LAYERS", layers)
                .env("CLARENA_LOG", "debug")
                .envs(settings.iter().copied())
        })
    }

    fn run(&self, configure: impl FnOnce(&mut Command) -> &mut Command) -> RunOutput {
        let mut command = Command::new("timeout");
        command.arg("90").arg(self.get_path(EXECUTABLE_NAME));
        command.args(&self.arguments).current_dir(&self.directory);
        // The `oclgrind` command preloads its driver, which would bypass the loader.
        command.env_remove("LD_PRELOAD").env_remove("OPENCL_LAYERS");
        for (name, _) in env::vars_os() {
            if name.to_string_lossy().starts_with("CLARENA_") {
                command.env_remove(name);
            }
        }
        let output = configure(&mut command).output().unwrap();
        RunOutput {
            succeeded: output.status.success(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }
}

impl RunOutput {
    pub fn parse_stdout(&self) -> usize {
        self.stdout.trim().parse().unwrap()
    }

    pub fn count_pooled_buffers(&self) -> usize {
        self.stderr.matches("created pooled buffer").count()
    }

    #[track_caller]
    pub fn assert_logged(&self, text: &str, expected_count: usize) {
        let actual_count = self.stderr.matches(text).count();
        assert_eq!(
            actual_count, expected_count,
            "occurrences of {text:?} in:\n{}",
            self.stderr
        );
    }
}

/// Asserts that `queries.c` prints the same with and without the layer, with guards off and on.
/// Returns that output.
pub fn assert_queries_match_driver() -> String {
    require_pooling();
    let program = Program::new("queries");
    let baseline = program.run_without_layer();
    assert!(baseline.succeeded, "{}", baseline.stderr);
    for settings in [&[][..], &[GUARDS]] {
        let layered = program.run_pooled(settings);
        for (actual, expected) in layered.stdout.lines().zip(baseline.stdout.lines()) {
            assert_eq!(actual, expected, "with {settings:?}");
        }
        assert_eq!(layered.stdout, baseline.stdout);
        layered.assert_logged("ERROR", 0);
    }
    baseline.stdout
}
