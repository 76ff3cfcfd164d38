//! The only code that identifies drivers. `docs/drivers.md` explains each workaround.

use std::ops::Range;

use super::DeviceInfo;
use crate::opencl::DestructionSignal;

bitflags::bitflags! {
    /// The driver behaviours that the library works around.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct DriverWorkarounds: u64 {
        /// The device shares only memory that its driver allocates.
        const NEEDS_DRIVER_MEMORY = 1 << 0;
        /// A map of memory that the driver allocated is a copy.
        const COPIES_DRIVER_MEMORY = 1 << 1;
        /// A CPU device treats host memory as a GPU does: it shares only buffers that start on a
        /// page, and needs all their pages.
        const IMPORTS_WHOLE_PAGES = 1 << 2;
        /// A GPU's driver walks all of a segment's pages at each submission.
        const WALKS_SEGMENT_PAGES = 1 << 3;
        /// For each used sub-buffer with an unaligned end, the driver keeps a hidden sub-buffer
        /// until the segment is destroyed. Each command iterates over all of them.
        const KEEPS_UNALIGNED_ENDS = 1 << 4;
        /// A map is merged with an earlier map whose unmap is still pending, so a copy that it
        /// needs is skipped.
        const MERGES_PENDING_MAPS = 1 << 5;
        /// On a sub-buffer, rectangular and buffer-image copies crash, or a native kernel gets the
        /// segment's address.
        const FAILS_ON_SUB_BUFFERS = 1 << 6;
        /// A native kernel crashes on a sub-buffer whose size is not a multiple of the alignment.
        const FAILS_ON_UNALIGNED_SUB_BUFFERS = 1 << 7;
        /// A fill is rejected on a sub-buffer whose host address is unaligned, even at offset 0.
        const REJECTS_UNALIGNED_ADDRESSES = 1 << 8;
        /// A copy from a sub-buffer to an image adds the sub-buffer's offset twice.
        const DOUBLES_SUB_BUFFER_OFFSET = 1 << 9;
        /// While another queue uses its segment, a transfer on a sub-buffer can crash, or run out
        /// of order with its own queue's kernels.
        const REORDERS_TRANSFERS = 1 << 10;
        /// On an out-of-order queue, a barrier with a wait list cancels the barrier before it.
        const REPLACES_BARRIERS = 1 << 11;
        /// On an out-of-order queue, a marker without a wait list crashes if another thread
        /// enqueues.
        const CRASHES_ON_MARKERS = 1 << 12;
        /// A cancelled command has the status `CL_COMPLETE`. Only a wait reports the failure.
        const HIDES_CANCELLATION = 1 << 13;
        /// A failed command runs no event callback.
        const SKIPS_FAILURE_CALLBACKS = 1 << 14;
        /// A command that waits for an event which has already failed never completes.
        const HANGS_AFTER_FAILURE = 1 << 15;
        /// A failed event is still accessed when another event in its wait list completes.
        const KEEPS_EVENT_POINTERS = 1 << 16;
        /// A flush or a wait runs commands on the calling thread, and two such threads crash.
        const CRASHES_ON_THREADS = 1 << 17;
        /// Host pages stay imported after a buffer's destructor callback, and until a few more
        /// flushes on each queue that has used them.
        const RETAINS_BATCH_MEMORY = 1 << 18;
        /// A buffer's destructor callback can run before its commands have completed.
        const DESTROYS_BEFORE_COMPLETION = 1 << 19;
        /// A map of an image over a buffer returns a staging copy.
        const STAGES_IMAGE_MAPS = 1 << 20;
        /// A buffer whose pages cannot be pinned is silently copied, and a map of one of its
        /// sub-buffers misses the writes to the others.
        const COPIES_UNPINNED_SEGMENTS = 1 << 21;
        /// A fill of host memory calls `memcpy` once for each repetition of the pattern.
        const COPIES_EACH_FILL_PATTERN = 1 << 22;
        /// A fill pattern of over 4 bytes aborts the process.
        const ABORTS_ON_LONG_FILL_PATTERNS = 1 << 23;
        /// Only a wait completes an event, and no other thread may wait or enqueue meanwhile.
        const COMPLETES_ONLY_IN_WAITS = 1 << 24;
        /// Each read or write command scans every memory object that was ever mapped.
        const SCANS_MAPPED_OBJECTS = 1 << 25;
        /// An integrated GPU reports no unified memory.
        const HIDES_UNIFIED_MEMORY = 1 << 26;
        /// The global memory is the firmware's carve-out, which does not limit host pointers.
        const REPORTS_CARVE_OUT = 1 << 27;
        /// A simulator checks a sub-buffer's accesses against the bounds of its segment.
        const CHECKS_SEGMENT_BOUNDS = 1 << 28;
        /// The driver copies stale bytes over the memory of a host pointer's buffer.
        const OVERWRITES_HOST_POINTERS = 1 << 29;
        /// A kernel gets an invalid pointer for a sub-buffer at an offset.
        const MISPLACES_SUB_BUFFER_ARGS = 1 << 30;
        /// An image over a buffer that wraps host memory crashes.
        const CRASHES_ON_BUFFER_IMAGES = 1 << 31;
        /// The GPU can fault after the driver has failed to pin a host pointer's pages.
        const FAULTS_AFTER_FAILED_PIN = 1 << 32;
        /// `CL_MEM_MAP_COUNT` is always 0.
        const HIDES_MAP_COUNT = 1 << 33;
        /// Each flush adds work to its queue, so threads that flush in a loop stall that queue.
        const QUEUES_EACH_FLUSH = 1 << 34;
        /// A flush does not order the commands on two top-level buffers over the same bytes.
        const OVERLAPS_BATCHES = 1 << 35;
    }
}

/// A device can match several variants: one for its platform, and others for its back end or
/// hardware.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Driver {
    Pocl,
    /// PoCL with any back end except CUDA.
    PoclHost,
    PoclCuda,
    /// PoCL's CUDA back end without the queue threads that complete its commands, which is the
    /// default.
    PoclCudaUnthreaded,
    IntelCpu,
    IntelGpu,
    /// Mesa's rusticl over Vulkan.
    Zink,
    /// Zink over NVIDIA's proprietary Vulkan driver.
    ZinkNvidia,
    /// Mesa's rusticl on any other back end.
    Rusticl,
    /// `Rusticl` or `Zink` on Linux's amdgpu.
    MesaAmdgpu,
    MesaApu,
    /// AMD's driver on Windows.
    AmdPal,
    Rocm,
    RocmApu,
    /// Arm's and Qualcomm's proprietary drivers.
    MaliOrAdreno,
    Oclgrind,
    Nvidia,
    /// Any AMD driver. One that is neither `AmdPal` nor `Rocm` has no row in the table.
    Amd,
    Unknown,
}

/// The major and minor version numbers.
type Version = (u32, u32);

const OLDEST: Version = (0, 0);
const UNFIXED: Version = (u32::MAX, u32::MAX);

/// Each row adds a workaround for some drivers, in a range of their versions.
#[rustfmt::skip]
const WORKAROUND_TABLE: &[(DriverWorkarounds, &[Driver], Range<Version>)] = {
    use Driver::*;
    use DriverWorkarounds as Flags;
    &[
        (Flags::NEEDS_DRIVER_MEMORY,            &[MaliOrAdreno, PoclCuda], OLDEST..UNFIXED),
        (Flags::COPIES_DRIVER_MEMORY,           &[Rusticl, Zink],          OLDEST..UNFIXED),
        (Flags::IMPORTS_WHOLE_PAGES,            &[Rusticl, Zink, Unknown], OLDEST..UNFIXED),
        (Flags::WALKS_SEGMENT_PAGES,            &[MesaAmdgpu],             OLDEST..UNFIXED),
        (Flags::KEEPS_UNALIGNED_ENDS,           &[Pocl],                   (6, 0)..UNFIXED),
        (Flags::MERGES_PENDING_MAPS,            &[Rusticl, Zink, Unknown], OLDEST..UNFIXED),
        (Flags::FAILS_ON_SUB_BUFFERS,           &[Pocl],                   OLDEST..(7, 0)),
        (Flags::FAILS_ON_UNALIGNED_SUB_BUFFERS, &[PoclHost],               OLDEST..UNFIXED),
        (Flags::REJECTS_UNALIGNED_ADDRESSES,    &[IntelCpu],               OLDEST..UNFIXED),
        (Flags::DOUBLES_SUB_BUFFER_OFFSET,      &[Rusticl],                OLDEST..UNFIXED),
        (Flags::DOUBLES_SUB_BUFFER_OFFSET,      &[Zink],                   OLDEST..(26, 3)),
        (Flags::REORDERS_TRANSFERS,             &[Zink],                   OLDEST..UNFIXED),
        (Flags::REPLACES_BARRIERS,              &[Pocl],                   OLDEST..UNFIXED),
        (Flags::CRASHES_ON_MARKERS,             &[IntelCpu],               OLDEST..UNFIXED),
        (Flags::HIDES_CANCELLATION,             &[IntelCpu, Unknown],      OLDEST..UNFIXED),
        (Flags::SKIPS_FAILURE_CALLBACKS,        &[Pocl],                   OLDEST..(7, 0)),
        (Flags::SKIPS_FAILURE_CALLBACKS,        &[Unknown],                OLDEST..UNFIXED),
        (Flags::HANGS_AFTER_FAILURE,            &[Pocl],                   OLDEST..(7, 0)),
        (Flags::HANGS_AFTER_FAILURE,            &[Unknown],                OLDEST..UNFIXED),
        (Flags::KEEPS_EVENT_POINTERS,           &[Pocl],                   OLDEST..(7, 0)),
        (Flags::CRASHES_ON_THREADS,             &[Oclgrind],               OLDEST..UNFIXED),
        (Flags::RETAINS_BATCH_MEMORY,           &[Zink],                   OLDEST..UNFIXED),
        (Flags::DESTROYS_BEFORE_COMPLETION,     &[Rusticl, Zink, Unknown], OLDEST..UNFIXED),
        (Flags::STAGES_IMAGE_MAPS,              &[AmdPal],                 OLDEST..UNFIXED),
        (Flags::COPIES_UNPINNED_SEGMENTS,       &[AmdPal],                 OLDEST..UNFIXED),
        (Flags::COPIES_EACH_FILL_PATTERN,       &[AmdPal, Rocm],           OLDEST..UNFIXED),
        (Flags::ABORTS_ON_LONG_FILL_PATTERNS,   &[PoclCuda],               OLDEST..UNFIXED),
        (Flags::COMPLETES_ONLY_IN_WAITS,        &[PoclCudaUnthreaded],     OLDEST..UNFIXED),
        (Flags::CRASHES_ON_THREADS,             &[PoclCudaUnthreaded],     OLDEST..UNFIXED),
        (Flags::SCANS_MAPPED_OBJECTS,           &[IntelGpu],               OLDEST..UNFIXED),
        (Flags::HIDES_UNIFIED_MEMORY,           &[MesaApu, RocmApu],       OLDEST..UNFIXED),
        (Flags::REPORTS_CARVE_OUT,              &[RocmApu],                OLDEST..UNFIXED),
        (Flags::CHECKS_SEGMENT_BOUNDS,          &[Oclgrind],               OLDEST..UNFIXED),
        (Flags::OVERWRITES_HOST_POINTERS,       &[PoclCuda],               OLDEST..UNFIXED),
        (Flags::MISPLACES_SUB_BUFFER_ARGS,      &[PoclCuda],               OLDEST..(7, 0)),
        (Flags::CRASHES_ON_BUFFER_IMAGES,       &[Zink],                   OLDEST..UNFIXED),
        (Flags::FAULTS_AFTER_FAILED_PIN,        &[ZinkNvidia],             OLDEST..UNFIXED),
        (Flags::HIDES_MAP_COUNT,                &[Rusticl, Zink, Unknown], OLDEST..UNFIXED),
        (Flags::QUEUES_EACH_FLUSH,              &[Nvidia],                 OLDEST..UNFIXED),
        (Flags::OVERLAPS_BATCHES,               &[Rusticl, Zink],          (25, 1)..UNFIXED),
    ]
};

impl DriverWorkarounds {
    /// Returns how to detect that the driver has released the host pages of a segment. rusticl runs
    /// the destructor callback first, and frees zink's import afterwards on the same thread.
    pub(crate) fn get_destruction_signal(self) -> DestructionSignal {
        if self.contains(Self::RETAINS_BATCH_MEMORY) {
            DestructionSignal::ReferenceCount
        } else {
            DestructionSignal::Callback
        }
    }
}

impl DeviceInfo {
    pub(crate) fn get_workarounds(&self) -> DriverWorkarounds {
        let (drivers, version) = identify_drivers(self);
        let rows = WORKAROUND_TABLE
            .iter()
            .filter(|(_, affected_drivers, affected_versions)| {
                drivers
                    .iter()
                    .any(|driver| affected_drivers.contains(driver))
                    && affected_versions.contains(&version)
            });
        rows.map(|&(workarounds, ..)| workarounds).collect()
    }
}

/// A version that cannot be parsed counts as the oldest.
fn identify_drivers(info: &DeviceInfo) -> (Vec<Driver>, Version) {
    use Driver::*;
    let (vendor, name) = (info.vendor.to_lowercase(), info.name.to_lowercase());
    let is_amd = vendor.contains("advanced micro devices") || vendor.starts_with("amd");
    let is_mali_or_adreno = info.is_gpu
        && (matches!(vendor.as_str(), "arm" | "qualcomm")
            || name.starts_with("mali")
            || name.contains("adreno"));
    let (platform, version) = match &info.driver {
        text if let Some(version) = text.strip_prefix("rusticl ") => (
            if name.starts_with("zink") {
                Zink
            } else {
                Rusticl
            },
            version,
        ),
        text if let Some(version) = text.strip_prefix("Portable Computing Language ") => {
            (Pocl, version)
        }
        // These two translate to another API, and report the name of the adapter under it.
        text if text.starts_with("OpenCLOn12") || text.starts_with("clvk") => (Unknown, ""),
        _ if is_mali_or_adreno => (MaliOrAdreno, ""),
        text if text.starts_with("Intel") => (if info.is_cpu { IntelCpu } else { IntelGpu }, ""),
        _ if vendor.contains("oclgrind") => (Oclgrind, ""),
        _ if is_amd => (Amd, ""),
        _ if vendor.contains("nvidia") => (Nvidia, ""),
        _ => (Unknown, ""),
    };
    let is_mesa = matches!(platform, Rusticl | Zink);
    let is_cuda = platform == Pocl && vendor.contains("nvidia");
    let is_rocm = is_amd && info.driver.contains("(HSA");
    let back_ends = [
        // PoCL can be a proxy for another driver.
        (MaliOrAdreno, platform == Pocl && is_mali_or_adreno),
        (PoclHost, platform == Pocl && !is_cuda),
        (PoclCuda, is_cuda),
        (PoclCudaUnthreaded, is_cuda && !has_cuda_queue_threads()),
        (
            MesaAmdgpu,
            is_mesa && (is_amd || name.contains("radeonsi") || name.contains("radv")),
        ),
        (
            ZinkNvidia,
            platform == Zink && name.contains("nvidia_proprietary"),
        ),
        (MesaApu, is_mesa && is_apu(&name)),
        (AmdPal, is_amd && info.driver.contains("(PAL")),
        (Rocm, is_rocm),
        (RocmApu, is_rocm && is_apu(&name)),
    ];
    let back_ends = back_ends
        .into_iter()
        .filter_map(|(driver, is_match)| is_match.then_some(driver));
    (
        back_ends.chain([platform]).collect(),
        parse_version(version),
    )
}

fn parse_version(text: &str) -> Version {
    let mut numbers = text.split(|character: char| !character.is_ascii_digit());
    let mut parse_next = || numbers.next().and_then(|digits| digits.parse().ok());
    (parse_next().unwrap_or(0), parse_next().unwrap_or(0))
}

fn has_cuda_queue_threads() -> bool {
    std::env::var("POCL_CUDA_DISABLE_QUEUE_THREADS").is_ok_and(|value| !value.starts_with('1'))
}

/// `name` is the device's name in lower case. Mesa includes the chip's name in it, and ROCm the
/// compiler target.
fn is_apu(name: &str) -> bool {
    const CHIPS: &str = "kaveri kabini mullins carrizo stoney raven renoir vangogh rembrandt \
                         raphael mendocino phoenix strix krackan gfx700 gfx801 gfx810 gfx902 gfx909 \
                         gfx90c gfx1013 gfx1033 gfx1035 gfx1036 gfx1037 gfx1103 gfx115";
    CHIPS.split(' ').any(|chip| name.contains(chip))
}

#[cfg(test)]
mod tests {
    use super::DriverWorkarounds as Flags;
    use super::*;

    fn get_workarounds(driver: &str, name: &str) -> Flags {
        let info = DeviceInfo {
            driver: driver.to_owned(),
            vendor: driver.split(' ').take(1).collect(),
            name: name.to_owned(),
            is_cpu: name == "cpu",
            is_gpu: name != "cpu",
            ..crate::devices().unwrap().remove(0)
        };
        info.get_workarounds()
    }

    #[test]
    fn limits_workarounds_to_affected_versions() {
        let get_pocl_flags =
            |version| get_workarounds(&format!("Portable Computing Language {version}"), "");
        assert!(get_pocl_flags("3.1+debian").contains(Flags::FAILS_ON_SUB_BUFFERS));
        assert_eq!(
            get_pocl_flags("7.1") - get_pocl_flags("3.1"),
            Flags::KEEPS_UNALIGNED_ENDS
        );
        assert!(!get_pocl_flags("7.1").contains(Flags::FAILS_ON_SUB_BUFFERS));

        let get_zink_flags =
            |version| get_workarounds(&format!("rusticl {version}"), "zink Vulkan 1.4");
        assert_eq!(
            get_zink_flags("25.1.0") - get_zink_flags("25.0.7-2"),
            Flags::OVERLAPS_BATCHES
        );
        assert_eq!(
            get_zink_flags("26.2.0") - get_zink_flags("26.3.3"),
            Flags::DOUBLES_SUB_BUFFER_OFFSET
        );
        assert_eq!(
            get_workarounds("rusticl 25.0.7", "llvmpipe"),
            get_zink_flags("25.0.7")
                - Flags::REORDERS_TRANSFERS
                - Flags::RETAINS_BATCH_MEMORY
                - Flags::CRASHES_ON_BUFFER_IMAGES
        );
    }

    #[test]
    fn identifies_drivers_by_platform_before_device_name() {
        for (driver, name, expected) in [
            ("ARM Platform 3.0", "Mali-G610 r0p0", true),
            ("QUALCOMM", "QUALCOMM Adreno(TM)", true),
            ("rusticl 25", "Mali-G610 (Panfrost)", false),
            (
                "OpenCLOn12 1.1.0",
                "Qualcomm(R) Adreno(TM) X1-85 GPU",
                false,
            ),
        ] {
            assert_eq!(
                get_workarounds(driver, name).contains(Flags::NEEDS_DRIVER_MEMORY),
                expected
            );
        }
        assert!(
            get_workarounds("Intel(R) OpenCL 2026.22", "cpu").contains(Flags::HIDES_CANCELLATION)
        );
        assert_eq!(
            get_workarounds("Intel(R) OpenCL HD Graphics", "HD Graphics 5500"),
            Flags::SCANS_MAPPED_OBJECTS
        );
        assert_eq!(
            get_workarounds("NVIDIA CUDA 580.178.04", "NVIDIA H100"),
            Flags::QUEUES_EACH_FLUSH
        );
        assert!(get_workarounds("Acme 1.0", "gpu").contains(Flags::MERGES_PENDING_MAPS));
    }

    #[test]
    fn distinguishes_apus_from_discrete_gpus() {
        const ROCM: &str = "AMD Accelerated Parallel Processing 3602.0 (HSA1.1,LC)";
        for (driver, name, expected) in [
            (
                "rusticl 25",
                "AMD Radeon Graphics (radeonsi, renoir, ACO)",
                true,
            ),
            (
                "rusticl 25",
                "AMD Radeon 890M (radeonsi, gfx1150, ACO)",
                true,
            ),
            (
                "rusticl 25",
                "AMD Radeon RX 7600 (radeonsi, navi33, ACO)",
                false,
            ),
            (ROCM, "gfx90c:xnack-", true),
            (ROCM, "gfx1035", true),
            (ROCM, "gfx1030", false),
            (ROCM, "gfx90a:sramecc+:xnack-", false),
        ] {
            let flags = get_workarounds(driver, name);
            assert_eq!(
                flags.contains(Flags::HIDES_UNIFIED_MEMORY),
                expected,
                "{name}"
            );
            assert_eq!(
                flags.contains(Flags::REPORTS_CARVE_OUT),
                expected && driver == ROCM
            );
        }
    }
}
