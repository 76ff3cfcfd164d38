//! Describes the version and the system, for a bug report.

use std::env::consts::{ARCH, OS};
use std::fs;

use bytesize::ByteSize;

pub fn describe_system() -> String {
    let (version, page_size) = (
        env!("CARGO_PKG_VERSION"),
        ByteSize(region::page::size() as u64),
    );
    let mut text = format!("clarena {version} on {OS} {ARCH}, pages of {page_size}");
    for (name, path) in [
        ("kernel", "/proc/sys/kernel/osrelease"),
        ("huge pages", "/sys/kernel/mm/transparent_hugepage/enabled"),
    ] {
        if let Ok(value) = fs::read_to_string(path) {
            text += &format!(", {name} {}", value.trim());
        }
    }
    text
}
