//! The layer's settings, all from the environment.

use std::env;
use std::ffi::OsString;

use clarena::internals::{is_env_flag_set, parse_size};
use log::LevelFilter;

/// Below this size, a driver's `malloc` or pool reuses memory equally well, and need not zero it.
pub(crate) const MIN_POOLED_BYTES: usize = 8 << 20;

/// The minimum with a fixed capacity, whose purpose is to prevent address space fragmentation.
const MIN_POOLED_BYTES_WITH_CAPACITY: usize = 128 << 10;

pub(crate) struct Settings {
    pub(crate) capacity_bytes: Option<usize>,
    pub(crate) has_guards: bool,
    pub(crate) has_report: bool,
}

fn read_variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

pub(crate) fn start_logging() {
    let text = read_variable("CLARENA_LOG").unwrap_or_else(|| "warn".into());
    let level = text.to_string_lossy().trim().parse().ok();
    let _ = env_logger::Builder::new()
        .filter_level(level.unwrap_or(LevelFilter::Warn))
        .try_init();
    if level.is_none() {
        log::error!("ignoring CLARENA_LOG={text:?}: expected off, error, warn, info or debug");
    }
}

impl Settings {
    pub(crate) fn from_environment() -> Self {
        let capacity_bytes = read_variable("CLARENA_CAPACITY").and_then(|text| {
            parse_size(text.to_string_lossy().trim())
                .inspect_err(|error| log::error!("ignoring CLARENA_CAPACITY={text:?}: {error}"))
                .ok()
        });
        Self {
            capacity_bytes,
            has_guards: is_env_flag_set("CLARENA_GUARDS"),
            has_report: is_env_flag_set("CLARENA_REPORT"),
        }
    }

    #[inline]
    pub(crate) fn should_pool(&self, bytes: usize) -> bool {
        match self.capacity_bytes {
            _ if self.has_guards => bytes > 0,
            Some(_) => bytes >= MIN_POOLED_BYTES_WITH_CAPACITY,
            None => bytes >= MIN_POOLED_BYTES,
        }
    }
}
