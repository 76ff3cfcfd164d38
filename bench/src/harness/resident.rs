//! The process's peak resident memory.

use anyhow::Result;

/// Returns the peak increase in resident bytes during `work`, or `None` if the OS does not report
/// it.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub fn measure_peak_resident_bytes(work: impl FnOnce() -> Result<()>) -> Result<Option<usize>> {
    use anyhow::Context;

    let read_peak_bytes = || -> Result<usize> {
        let status = std::fs::read_to_string("/proc/self/status")?;
        let mut words = status
            .split_whitespace()
            .skip_while(|word| *word != "VmHWM:");
        Ok(words.nth(1).context("no VmHWM")?.parse::<usize>()? << 10)
    };
    // Otherwise `work` would reuse pages that earlier cases left in the heap.
    // SAFETY: the call only releases free memory.
    unsafe { libc::malloc_trim(0) };
    // Resets the peak to what is resident now.
    std::fs::write("/proc/self/clear_refs", "5")?;
    let start_bytes = read_peak_bytes()?;
    work()?;
    Ok(Some(read_peak_bytes()?.saturating_sub(start_bytes)))
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn measure_peak_resident_bytes(_work: impl FnOnce() -> Result<()>) -> Result<Option<usize>> {
    Ok(None)
}
