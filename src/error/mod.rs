//! The crate's error type. Each message names the offending value, the limit and the fix.

mod device;
mod launch;
mod messages;

use std::fmt;
use std::time::Duration;

use opencl3::error_codes::ClError;

use crate::report::{Bytes, Holding};
use messages::{
    DRIVER_PACKAGES, format_build_target, format_capacity_advice, format_holdings, format_padding,
    format_shutdown_advice, format_withheld, get_os_advice,
};

pub use device::{Failure, Overrun};
pub use launch::{LaunchFault, Parameter};

/// The result type of this crate's fallible functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The reason why a call failed. All sizes are in bytes.
///
/// The arena stays usable after any error. `Debug` prints the same message as `Display`, so
/// `unwrap` and `?` in `main` show the values and the fix. The
/// [errors chapter](crate::manual::errors) of the manual maps OpenCL's error codes to these
/// variants.
///
/// ```
/// use clarena::{Arena, Error};
///
/// let arena = Arena::new(1 << 20)?;
/// let Err(Error::OutOfMemory { requested, available, .. }) = arena.alloc::<u8>(2 << 20) else {
///     panic!("expected `Error::OutOfMemory`");
/// };
/// assert!(available < requested);
/// # Ok::<(), Error>(())
/// ```
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The OpenCL loader is not installed.
    #[error(
        "no OpenCL library was found; install the loader (Debian, Ubuntu: ocl-icd-libopencl1) \
         and {DRIVER_PACKAGES}"
    )]
    NoLibrary,

    /// No installed driver reports a usable device.
    #[doc(alias = "CL_DEVICE_NOT_FOUND")]
    #[error("no OpenCL device was found; install {DRIVER_PACKAGES}")]
    NoDevice,

    /// No device matches the selector in `CLARENA_DEVICE` or
    /// [`Builder::device`](crate::Builder::device).
    #[error(
        "no OpenCL device matches the selector {wanted:?}; set CLARENA_DEVICE or `Builder::device` \
         to \"gpu\", \"cpu\", an index, or a substring of a name in {found:?}"
    )]
    NoSuchDevice {
        /// The device selector.
        wanted: String,
        /// The names of the available devices, in index order.
        found: Vec<String>,
    },

    /// [Zero-copy is required](crate::Builder::require_zero_copy), but the device copies host
    /// memory.
    #[error(
        "`require_zero_copy` is set, but {device} copies host memory; select another device with \
         CLARENA_DEVICE, or unset `require_zero_copy`"
    )]
    NotZeroCopy {
        /// The device's name.
        device: String,
    },

    /// The operation would make this driver crash or lose data. The
    /// [drivers chapter](crate::manual::drivers) lists the known bugs.
    #[error("the driver of {device} fails on {feature}; {advice}")]
    DriverBug {
        /// The device's name.
        device: String,
        /// The feature that the driver fails on.
        feature: &'static str,
        /// The recommended workaround.
        advice: &'static str,
    },

    /// The requested capacity of the arena is 0.
    #[error("invalid capacity of 0 bytes; pass at least 1, or use `Arena::growing`")]
    ZeroCapacity,

    /// The size of the requested elements overflows a `usize`.
    #[error(
        "size overflow: {len} elements of {element_size} bytes exceed the address space; reduce `len`"
    )]
    Overflow {
        /// The requested number of elements.
        len: usize,
        /// The size of one element.
        element_size: usize,
    },

    /// The arena needs more memory than the host can give this process.
    #[doc(alias = "CL_OUT_OF_HOST_MEMORY")]
    #[error(
        "out of host memory: requested {}, but {limited_by} has only {} free; reduce the capacity \
         or free host memory",
        Bytes(*requested), Bytes(*available)
    )]
    ExceedsHostMemory {
        /// The capacity, or the size that a trimmed or overcommitted arena has to commit.
        requested: usize,
        /// The free memory within the limit.
        available: usize,
        /// The source of the limit: the host, a control group or a job object.
        limited_by: &'static str,
    },

    /// The requested capacity exceeds the memory that the device reports.
    #[error(
        "capacity of {} exceeds the device's memory of {} (CL_DEVICE_GLOBAL_MEM_SIZE); reduce the \
         capacity, or set `exceed_device_memory(true)`",
        Bytes(*requested), Bytes(*reported)
    )]
    ExceedsDeviceMemory {
        /// The requested capacity.
        requested: usize,
        /// The device's `CL_DEVICE_GLOBAL_MEM_SIZE`.
        reported: usize,
    },

    /// A buffer exceeds the device's limit for one allocation, regardless of how much memory is
    /// free.
    #[doc(alias = "CL_INVALID_BUFFER_SIZE")]
    #[error(
        "buffer size of {} exceeds the maximum allocation of {} (CL_DEVICE_MAX_MEM_ALLOC_SIZE); \
         split the data into several smaller buffers",
        Bytes(*requested), Bytes(*max)
    )]
    ExceedsMaxAllocation {
        /// The requested size.
        requested: usize,
        /// The maximum size of a buffer.
        max: usize,
    },

    /// The request exceeds the part of the capacity that the live buffers do not use.
    #[doc(alias = "oom", alias = "CL_MEM_OBJECT_ALLOCATION_FAILURE")]
    #[error(
        "out of memory: requested {}{}, available {}, capacity {}{}; {}{}",
        Bytes(*requested), format_padding(*padding), Bytes(*available), Bytes(*capacity),
        format_withheld(*withheld), format_capacity_advice(*limited_by),
        format_holdings(largest_holders)
    )]
    OutOfMemory {
        /// The requested size.
        requested: usize,
        /// The padding that the requested alignment adds to `requested`.
        padding: usize,
        /// The largest request that would have succeeded. For a vector that grows, this includes
        /// the pages that it already has.
        available: usize,
        /// The arena's capacity. For a growing arena, this is the size that it can currently reach.
        capacity: usize,
        /// The limit that stops a growing arena: the host, a control group, a job object, the
        /// address space or the device. It is `None` for an arena with an explicit capacity.
        limited_by: Option<&'static str>,
        /// The size of the dropped buffers that cannot be reused yet, as in
        /// [`Stats::withheld`](crate::Stats::withheld).
        withheld: usize,
        /// The call sites with the most live bytes, largest first.
        largest_holders: Vec<Holding>,
    },

    /// Enough memory is free, but no contiguous range is large enough.
    /// [`Backing::Reserved`](crate::Backing::Reserved) never returns this error.
    #[error(
        "the arena is fragmented: requested {}, free {}, largest free range {}; this backing needs a \
         contiguous range, so allocate long-lived buffers first or increase the capacity",
        Bytes(*requested), Bytes(*free), Bytes(*largest_hole)
    )]
    Fragmented {
        /// The requested size.
        requested: usize,
        /// The total size of all free ranges.
        free: usize,
        /// The size of the largest free range.
        largest_hole: usize,
    },

    /// The request needs memory that the device did not release within the
    /// [wait limit](crate::Builder::wait_limit).
    #[error(
        "allocation of {} timed out after {waited:.1?}: {} of dropped buffers or spare vector \
         capacity is still in use by the device; check for an incomplete user event or a retained \
         `cl_mem`, or increase `wait_limit`",
        Bytes(*requested), Bytes(*pending)
    )]
    Timeout {
        /// The requested size.
        requested: usize,
        /// The size of the memory that the device still uses.
        pending: usize,
        /// The time for which no memory was freed.
        waited: Duration,
    },

    /// A call to the operating system's memory manager failed.
    #[error(
        "failed to {action} {}: {cause}{}",
        Bytes(*bytes), get_os_advice(cause)
    )]
    Os {
        /// The operation that failed, such as `"commit"`.
        action: &'static str,
        /// The size of the range in that operation.
        bytes: usize,
        /// The operating system's error.
        #[source]
        cause: std::io::Error,
    },

    /// An operation on a file or stream failed, or a thread could not be started.
    #[error("failed to {action}: {cause}")]
    Io {
        /// The operation that failed.
        action: &'static str,
        /// The underlying error.
        #[source]
        cause: std::io::Error,
    },

    /// A file or stream has fewer bytes than were requested.
    #[error(
        "unexpected end of input: expected at least {needed} bytes; check the requested length \
         against the input's size"
    )]
    ShortInput {
        /// The minimum size that the input must have.
        needed: u64,
    },

    /// A range is reversed, or exceeds the bounds of its buffer or file.
    #[error("range {start}..{end} is out of bounds for length {len}; pass a range within 0..{len}")]
    OutOfRange {
        /// The inclusive start of the range.
        start: u64,
        /// The exclusive end of the range.
        end: u64,
        /// The length of the buffer or file, in the same unit as the range.
        len: u64,
    },

    /// A slice or an import starts at an offset at which a device cannot create a `cl_mem`.
    #[doc(alias = "CL_MISALIGNED_SUB_BUFFER_OFFSET")]
    #[error(
        "byte offset {offset} is not a multiple of the required alignment of {alignment} bytes; \
         start at byte {} and pass the remainder to the kernel as an index, or copy the data into \
         a buffer",
        offset - offset % *alignment as u64
    )]
    Misaligned {
        /// The requested start, in bytes.
        offset: u64,
        /// The required alignment, which is usually [`Arena::alignment`](crate::Arena::alignment).
        alignment: usize,
    },

    /// The requested alignment is not a power of two, or exceeds 1 GiB.
    #[error("invalid alignment of {alignment} bytes; pass a power of two of at most 1 GiB")]
    BadAlignment {
        /// The requested alignment.
        alignment: usize,
    },

    /// The length of a byte range is not a multiple of the element size.
    #[error(
        "{what}: {len} bytes is not a multiple of {unit} bytes; change the range or the element type"
    )]
    Uneven {
        /// The summary with which the message starts.
        what: &'static str,
        /// The length of the range in bytes.
        len: u64,
        /// The size of one element.
        unit: u64,
    },

    /// The input or output of a [`Stream`](crate::Stream), or the output of one of its chunks, has
    /// the wrong number of elements.
    #[error(
        "length mismatch: expected {expected} elements (`row_count` × `row_len`), got {len}; \
         pass slices of that length, and do not resize a chunk's output"
    )]
    LengthMismatch {
        /// The actual number of elements.
        len: usize,
        /// The number of rows multiplied by the row length.
        expected: usize,
    },

    /// The source and the target of a copy have different lengths.
    #[error(
        "length mismatch: the copy's source has {source_len} elements, but its target has \
         {target_len}; slice the longer buffer"
    )]
    CopyLength {
        /// The number of elements in the source.
        source_len: usize,
        /// The number of elements in the target.
        target_len: usize,
    },

    /// Host memory cannot be imported, or the driver would copy it although zero-copy is required.
    #[error(
        "cannot import {}: {reason}; copy the data into an arena buffer with `load_file`, \
         `from_reader` or `from_slice`",
        Bytes(*bytes)
    )]
    Import {
        /// The size of the memory.
        bytes: usize,
        /// The reason why it cannot be imported.
        reason: String,
    },

    /// The driver mapped host memory at another address, so it uses a separate allocation.
    #[error(
        "the map returned {address:#x}, expected host pointer {expected:#x}: the driver uses a \
         separate allocation; use `backing(Backing::Driver)`, and copy data instead of importing it"
    )]
    MappedElsewhere {
        /// The address of the host memory.
        expected: usize,
        /// The address that the map returned.
        address: usize,
    },

    /// An OpenCL object belongs to a different context than the arena.
    #[doc(alias = "CL_INVALID_CONTEXT")]
    #[error(
        "the {object} belongs to another OpenCL context than the arena; use one context for both, \
         by creating the arena on your context or the {object} on the arena's"
    )]
    ForeignContext {
        /// The object's type: `"queue"`, `"kernel"`, `"event"` or `"buffer"`.
        object: &'static str,
    },

    /// A child process used an arena or a buffer that was created before `fork`.
    #[error(
        "the arena belongs to the parent process: a forked child inherits neither its memory nor \
         the driver's threads; call `exec` and create a new arena"
    )]
    ForkedChild,

    /// [`Arena::shut_down`](crate::Arena::shut_down) could not free the arena, because it is still
    /// in use.
    #[error("cannot shut down the arena: {}", format_shutdown_advice(*owner_count))]
    StillInUse {
        /// The number of other clones and live buffers. It is 0 if a retained `cl_mem`, a pending
        /// command or an import's owner keeps the arena alive.
        owner_count: usize,
    },

    /// [`Backing::Driver`](crate::Backing::Driver) cannot provide the requested alignment.
    #[error(
        "alignment of {alignment} bytes exceeds the {mapped_alignment}-byte alignment of the driver \
         backing's mappings; reduce the alignment, or use `backing(Backing::Reserved)`"
    )]
    UnalignedMapping {
        /// The requested alignment.
        alignment: usize,
        /// The alignment of the driver's mapping, or the largest one that the driver guarantees.
        mapped_alignment: usize,
    },

    /// A `cl_mem` was requested for an empty buffer. OpenCL has no memory objects of size 0.
    #[error("a buffer of 0 bytes has no `cl_mem`; check the size or `is_empty()` first")]
    EmptyBuffer,

    /// The device does not support an image of this size, format or row pitch, or would copy it
    /// although zero-copy is required.
    #[error("unsupported image of {width} × {height} pixels: {reason}")]
    Image {
        /// The requested width, in pixels.
        width: usize,
        /// The requested height, in pixels.
        height: usize,
        /// The constraint that the image violates.
        reason: String,
    },

    /// The duration of a launch is unavailable, because its queue does not have profiling enabled.
    #[doc(alias = "CL_PROFILING_INFO_NOT_AVAILABLE")]
    #[error(
        "the launch has no profiling data; call `timed()` on it, and create any queue that is \
         passed to `on` with CL_QUEUE_PROFILING_ENABLE"
    )]
    NotTimed,

    /// The OpenCL C source did not compile.
    #[doc(alias = "CL_BUILD_PROGRAM_FAILURE")]
    #[error("failed to build {}:\n{log}", format_build_target(kernel))]
    Build {
        /// The kernel's name. It is empty for the build of a whole [`Program`](crate::Program).
        kernel: String,
        /// The compiler's output.
        log: String,
    },

    /// The source defines no kernel with the requested name.
    #[doc(alias = "CL_INVALID_KERNEL_NAME")]
    #[error("kernel `{kernel}` was not found in the source; pass one of {found:?}")]
    NoSuchKernel {
        /// The requested name.
        kernel: String,
        /// The names of the kernels that the source defines.
        found: Vec<String>,
    },

    /// A launch is invalid, so nothing was enqueued.
    #[error("cannot launch kernel `{kernel}`: {fault}")]
    Launch {
        /// The kernel's name.
        kernel: String,
        /// The check that failed.
        #[source]
        fault: LaunchFault,
    },

    /// [Guards](crate::Builder::guards) detected an out-of-bounds write next to a buffer.
    #[error("{0}")]
    Overrun(Box<Overrun>),

    /// A command failed on the device, or the driver returned a resource error such as
    /// `CL_OUT_OF_RESOURCES`. The buffers that a failed command used stay unusable.
    #[doc(alias = "CL_OUT_OF_RESOURCES")]
    #[error("{0}")]
    DeviceFailed(Box<Failure>),

    /// An OpenCL call returned an error that no other variant covers.
    #[doc(alias = "ClError")]
    #[error("{call} failed with {} ({code})", ClError(*code))]
    Driver {
        /// The name of the OpenCL function.
        call: &'static str,
        /// The OpenCL error code.
        code: i32,
    },
}

/// Prints the message, because `unwrap` and a `main` that returns an error use `Debug`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error {
    /// Returns whether a request failed because of its size, so that a smaller or a later request
    /// may succeed.
    pub fn is_memory_shortage(&self) -> bool {
        self.is_out_of_memory()
            || matches!(
                self,
                Self::ExceedsHostMemory { .. }
                    | Self::ExceedsDeviceMemory { .. }
                    | Self::ExceedsMaxAllocation { .. }
                    | Self::Timeout { .. }
                    | Self::Os { .. }
            )
    }

    pub(crate) fn from_timeout(requested: usize, pending: usize, waited: Duration) -> Self {
        Self::Timeout {
            requested,
            pending,
            waited,
        }
    }

    pub(crate) fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::OutOfMemory { .. } | Self::Fragmented { .. })
    }

    /// Returns the `map_err` function for a read that needs an input of at least `needed` bytes.
    pub(crate) fn annotate_read_error(needed: u64) -> impl Fn(std::io::Error) -> Self {
        move |cause| match cause.kind() {
            std::io::ErrorKind::UnexpectedEof => Self::ShortInput { needed },
            _ => Self::annotate_io_error("read the input")(cause),
        }
    }

    pub(crate) fn annotate_io_error(action: &'static str) -> impl Fn(std::io::Error) -> Self {
        move |cause| Self::Io { action, cause }
    }

    pub(crate) fn annotate_call_error(call: &'static str) -> impl Fn(ClError) -> Self {
        move |ClError(code)| Self::Driver { call, code }
    }
}

impl From<ClError> for Error {
    fn from(error: ClError) -> Self {
        Self::annotate_call_error("an OpenCL call")(error)
    }
}
