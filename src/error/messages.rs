//! The variable parts of `Error`'s messages.

use crate::report::{Bytes, Holding};

pub(super) const DRIVER_PACKAGES: &str = "a driver for your GPU (Debian, Ubuntu: intel-opencl-icd or \
                               mesa-opencl-icd), or pocl-opencl-icd to run on the CPU";

pub(super) fn format_build_target(kernel: &str) -> String {
    match kernel {
        "" => "the program".to_owned(),
        _ => format!("kernel `{kernel}`"),
    }
}

pub(super) fn format_padding(padding_bytes: usize) -> String {
    match padding_bytes {
        0 => String::new(),
        _ => format!(" plus {} of alignment padding", Bytes(padding_bytes)),
    }
}

pub(super) fn format_withheld(withheld_bytes: usize) -> String {
    match withheld_bytes {
        0 => String::new(),
        _ => format!(
            ", withheld {} for dropped buffers that are still retained or whose commands failed or \
             timed out",
            Bytes(withheld_bytes)
        ),
    }
}

pub(super) fn get_os_advice(cause: &std::io::Error) -> &'static str {
    match cause.kind() {
        std::io::ErrorKind::Unsupported => "",
        _ => "; request less memory, or raise the process's memory limits",
    }
}

pub(super) fn format_capacity_advice(limited_by: Option<&str>) -> String {
    match limited_by {
        None => "drop buffers or increase the capacity".to_owned(),
        Some(source) => format!("drop buffers, because {source} limits the arena's growth"),
    }
}

pub(super) fn format_holdings(holdings: &[Holding]) -> String {
    let lines = holdings.iter().map(|holding| format!("\n  {holding}"));
    match holdings {
        [] => String::new(),
        _ => format!(". Largest live allocations:{}", lines.collect::<String>()),
    }
}

pub(super) fn format_shutdown_advice(owner_count: usize) -> String {
    match owner_count {
        0 => "a `cl_mem` is still retained, or a command or the drop of an import's owner has not \
              completed; release the `cl_mem`, or increase `wait_limit`"
            .to_owned(),
        _ => {
            format!("the count of other clones and live buffers is {owner_count}; drop them first")
        }
    }
}
