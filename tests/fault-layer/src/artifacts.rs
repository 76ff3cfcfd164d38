//! The paths of the workspace's shared libraries and executables, as cargo reports them.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use escargot::CargoBuild;
use escargot::format::Message;

/// Names a directory with copies of the artifacts, for a machine that has no cargo.
const DIRECTORY_VARIABLE: &str = "CLARENA_TEST_ARTIFACTS";

/// The path of the artifact called `file_name`, such as `libclarena_layer.so` or `clarena`.
pub fn find_artifact(file_name: &str) -> PathBuf {
    static ARTIFACTS: LazyLock<Vec<PathBuf>> = LazyLock::new(build_artifacts);
    if let Some(directory) = env::var_os(DIRECTORY_VARIABLE) {
        return Path::new(&directory).join(file_name);
    }
    let path = ARTIFACTS.iter().find(|path| path.ends_with(file_name));
    path.unwrap_or_else(|| panic!("cargo built no {file_name}"))
        .clone()
}

fn build_artifacts() -> Vec<PathBuf> {
    let messages = CargoBuild::new()
        .manifest_path(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml"))
        .current_release()
        // Any test target enables the features of `cargo test`, so that cargo reuses that build.
        .args(["--workspace", "--lib", "--bins", "--test", "probe"])
        .exec()
        .expect("failed to start cargo");
    let mut paths = Vec::new();
    for message in messages {
        let message = message.expect("cargo failed to build the workspace");
        if let Ok(Message::CompilerArtifact(artifact)) = message.decode() {
            paths.extend(artifact.filenames.iter().map(|path| path.to_path_buf()));
        }
    }
    paths
}
