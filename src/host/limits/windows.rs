//! Free memory on Windows.

use std::ptr;

use windows_sys::Win32::System::JobObjects::*;
use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

pub(super) fn query_free_memory() -> Option<(usize, &'static str)> {
    let host = query_host_free_bytes().map(|free_bytes| (free_bytes, "the host"));
    let job = query_job_free_bytes().map(|free_bytes| (free_bytes, "the job object (container)"));
    host.into_iter().chain(job).min()
}

pub(super) fn query_used_bytes() -> Option<usize> {
    None
}

pub(super) fn query_free_address_space() -> Option<usize> {
    None
}

fn query_host_free_bytes() -> Option<usize> {
    let mut status = MEMORYSTATUSEX {
        dwLength: size_of::<MEMORYSTATUSEX>() as u32,
        ..Default::default()
    };
    // SAFETY: `status` is writable, and `dwLength` is its size.
    let is_known = unsafe { GlobalMemoryStatusEx(&mut status) } != 0;
    // Wine returns zeros when two threads call concurrently.
    let is_known = is_known && status.ullTotalPhys > 0;
    // `ullAvailPageFile` is the remaining commit limit.
    let free_bytes = status.ullAvailPhys.min(status.ullAvailPageFile);
    is_known.then(|| usize::try_from(free_bytes).unwrap_or(usize::MAX))
}

fn query_job_free_bytes() -> Option<usize> {
    let mut process = PROCESS_MEMORY_COUNTERS::default();
    // SAFETY: each structure has the type that its call writes, and stays zeroed if the call fails.
    let (limits, usage): (_, JOBOBJECT_LIMIT_VIOLATION_INFORMATION) = unsafe {
        let size = size_of_val(&process) as u32;
        K32GetProcessMemoryInfo(GetCurrentProcess(), &mut process, size);
        (
            query_job_information(JobObjectExtendedLimitInformation),
            query_job_information(JobObjectLimitViolationInformation),
        )
    };
    let job_bytes = usize::try_from(usage.JobMemory).unwrap_or(usize::MAX);
    compute_remaining_bytes(&limits, process.PagefileUsage, job_bytes)
}

/// Returns the number of bytes left under the lower of the job's limits, given the bytes that this
/// process and the whole job have committed.
fn compute_remaining_bytes(
    limits: &JOBOBJECT_EXTENDED_LIMIT_INFORMATION,
    process_bytes: usize,
    job_bytes: usize,
) -> Option<usize> {
    let get_remaining = |flag: u32, limit: usize, used| {
        (limits.BasicLimitInformation.LimitFlags & flag != 0).then(|| limit.saturating_sub(used))
    };
    let process = get_remaining(
        JOB_OBJECT_LIMIT_PROCESS_MEMORY,
        limits.ProcessMemoryLimit,
        process_bytes,
    );
    let job = get_remaining(
        JOB_OBJECT_LIMIT_JOB_MEMORY,
        limits.JobMemoryLimit,
        job_bytes.max(process_bytes),
    );
    process.into_iter().chain(job).min()
}

/// Queries this process's job object. Returns a zeroed `T` if the process is not in a job.
///
/// # Safety
/// `T` is the structure that `class` selects.
unsafe fn query_job_information<T: Default>(class: JOBOBJECTINFOCLASS) -> T {
    let (mut information, size, current_job) =
        (T::default(), size_of::<T>() as u32, ptr::null_mut());
    let value = (&raw mut information).cast();
    // SAFETY: `value` points to `size` writable bytes of the structure that `class` selects.
    unsafe { QueryInformationJobObject(current_job, class, value, size, ptr::null_mut()) };
    information
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn applies_lowest_enabled_job_limit() {
        let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION {
            ProcessMemoryLimit: 500,
            JobMemoryLimit: 900,
            ..Default::default()
        };
        assert_eq!(compute_remaining_bytes(&limits, 100, 700), None);
        limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_PROCESS_MEMORY;
        assert_eq!(compute_remaining_bytes(&limits, 100, 700), Some(400));
        limits.BasicLimitInformation.LimitFlags |= JOB_OBJECT_LIMIT_JOB_MEMORY;
        assert_eq!(compute_remaining_bytes(&limits, 100, 700), Some(200));
    }
}
