//! Loading the OpenCL library by its Android file names.
#![cfg(target_os = "linux")]

mod common;

use std::{env, fs};

use common::*;

#[test]
fn loads_mali_library_if_there_is_no_loader() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    // Only the parent process finds the loader under its standard name.
    if let Some(loader) = find_loader() {
        std::os::unix::fs::symlink(loader, path.join("libGLES_mali.so")).unwrap();
        for name in ["libOpenCL.so.1", "libOpenCL.so"] {
            fs::write(path.join(name), "").unwrap();
        }
    }
    let inherited_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let search_path = format!("{}:{}", path.display(), inherited_path.display());
    run_in_subprocess(&[("LD_LIBRARY_PATH", &search_path)], || {
        assert_all_equal(&mut create_filled_buffer(&create_arena(MIB), KIB, 1), 1);
        assert!(
            env::var("OPENCL_DYLIB_PATH")
                .unwrap()
                .contains("libGLES_mali.so")
        );
    });
}

fn find_loader() -> Option<String> {
    // SAFETY: the loader's initialisers have no precondition.
    (!unsafe { libc::dlopen(c"libOpenCL.so.1".as_ptr(), libc::RTLD_LAZY) }.is_null()).then(|| {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let path = maps
            .split_whitespace()
            .find(|word| word.contains("/libOpenCL.so"));
        path.unwrap().to_owned()
    })
}
