//! Free memory on Unix. Only Linux needs the check, because it overcommits. On other Unix systems
//! the files read here are absent, and the allocation itself fails.

use std::fs;
use std::path::Path;

/// The names of the memory controller's files in one version of control groups.
struct CgroupFiles {
    controller: &'static str,
    /// The lowest of these limits applies. Above `memory.high`, a commit stalls.
    limits: &'static [&'static str],
    usage: &'static str,
    /// The `memory.stat` keys of the page cache, which the kernel reclaims on demand.
    reclaimable_keys: [&'static str; 2],
}

const CGROUP_VERSIONS: [CgroupFiles; 2] = [
    CgroupFiles {
        controller: "",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        reclaimable_keys: ["inactive_file", "active_file"],
    },
    CgroupFiles {
        controller: "memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        reclaimable_keys: ["total_inactive_file", "total_active_file"],
    },
];

pub(super) fn query_free_memory() -> Option<(usize, &'static str)> {
    find_lowest_limit(Path::new("/"))
}

pub(super) fn query_used_bytes() -> Option<usize> {
    let read_kib = |key| read_keyed_number(Path::new("/proc/meminfo"), key);
    Some((read_kib("Active(anon):")? + read_kib("Inactive(anon):")?).saturating_mul(1024))
}

pub(super) fn query_free_address_space() -> Option<usize> {
    #[cfg(not(target_os = "openbsd"))]
    use libc::RLIMIT_AS;
    #[cfg(target_os = "openbsd")]
    use libc::RLIMIT_DATA as RLIMIT_AS;

    let mut limit = libc::rlimit {
        rlim_cur: libc::RLIM_INFINITY,
        rlim_max: libc::RLIM_INFINITY,
    };
    // SAFETY: `limit` outlives the call, and is unchanged if the call fails.
    unsafe { libc::getrlimit(RLIMIT_AS, &mut limit) };
    let limit = (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as usize)?;
    let kib = read_keyed_number(Path::new("/proc/self/status"), "VmSize:").unwrap_or(0);
    Some(limit.saturating_sub(kib.saturating_mul(1024)))
}

fn find_lowest_limit(root: &Path) -> Option<(usize, &'static str)> {
    let host = read_keyed_number(&root.join("proc/meminfo"), "MemAvailable:")
        .map(|kib| (kib.saturating_mul(1024), "the host"));
    let groups = CGROUP_VERSIONS
        .iter()
        .filter_map(|files| query_cgroup_free_bytes(root, files))
        .map(|free_bytes| (free_bytes, "the control group (container)"));
    groups.chain(host).min()
}

/// Returns the minimum of the free bytes in this process's control group and its ancestors.
fn query_cgroup_free_bytes(root: &Path, files: &CgroupFiles) -> Option<usize> {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let group = memberships.lines().find_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let mut controllers = controllers.split(',');
        controllers
            .any(|name| name == files.controller)
            .then_some(group)
    })?;
    let mount = root.join("sys/fs/cgroup").join(files.controller);
    let read_free_bytes = |group: &Path| {
        let directory = mount.join(group);
        let read_number = |file| -> Option<usize> {
            let text = fs::read_to_string(directory.join(file)).ok()?;
            text.trim().parse().ok()
        };
        let limit = files.limits.iter().copied().filter_map(read_number).min()?;
        let usage = read_number(files.usage)?;
        let keys = files.reclaimable_keys.iter();
        let cache_bytes =
            keys.filter_map(|key| read_keyed_number(&directory.join("memory.stat"), key));
        Some(limit.saturating_sub(usage.saturating_sub(cache_bytes.sum())))
    };
    Path::new(group)
        .ancestors()
        .filter_map(read_free_bytes)
        .min()
}

/// Parses the number that follows `key` in `file`.
fn read_keyed_number(file: &Path, key: &str) -> Option<usize> {
    let text = fs::read_to_string(file).ok()?;
    let mut words = text.split_whitespace().skip_while(|word| *word != key);
    words.nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find_limit_with_files(files: &[(&str, &str)]) -> Option<(usize, &'static str)> {
        let root = tempfile::tempdir().unwrap();
        let meminfo = ("proc/meminfo", "MemFree: 1 kB\nMemAvailable: 100 kB\n");
        for (path, text) in files.iter().chain([&meminfo]) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        find_lowest_limit(root.path())
    }

    #[test]
    fn reports_host_limit_without_cgroup() {
        assert_eq!(find_limit_with_files(&[]), Some((102_400, "the host")));
    }

    #[test]
    fn applies_parent_cgroup_limit_excluding_page_cache() {
        let limit = find_limit_with_files(&[
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/app/memory.current", "10\n"),
            ("sys/fs/cgroup/pod/memory.max", "9000\n"),
            ("sys/fs/cgroup/pod/memory.current", "5000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "inactive_file 700\n"),
        ]);
        assert_eq!(limit, Some((4700, "the control group (container)")));
    }

    #[test]
    fn applies_lower_of_memory_max_and_memory_high() {
        for (max, high, expected) in [
            ("max", "6000", 5000),
            ("9000", "6000", 5000),
            ("4000", "6000", 3000),
        ] {
            let limit = find_limit_with_files(&[
                ("proc/self/cgroup", "0::/app\n"),
                ("sys/fs/cgroup/app/memory.max", max),
                ("sys/fs/cgroup/app/memory.high", high),
                ("sys/fs/cgroup/app/memory.current", "1000\n"),
            ]);
            assert_eq!(limit.unwrap().0, expected);
        }
    }

    #[test]
    fn applies_cgroup_v1_limit_at_mount_root() {
        let limit = find_limit_with_files(&[
            ("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/x\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n"),
        ]);
        assert_eq!(limit.unwrap().0, 5000);
    }
}
