//! The reasons why a launch is rejected.

use std::fmt;

use opencl3::error_codes::*;

use crate::report::Bytes;

/// The check that a launch failed, as reported in [`Error::Launch`](crate::Error::Launch). All
/// sizes are in bytes.
///
/// The [errors chapter](crate::manual::errors) of the manual lists the checks.
///
/// ```
/// use clarena::{Arena, Error, LaunchFault};
///
/// let arena = Arena::new(1 << 20)?;
/// let kernel = arena.kernel("kernel void scale(float factor) {}", "scale")?;
/// // SAFETY: the kernel accesses no memory.
/// let result = unsafe { arena.launch(&kernel).global([1]).run() };
/// let Err(Error::Launch { fault, .. }) = result else {
///     panic!("expected `Error::Launch`");
/// };
/// assert_eq!(fault, LaunchFault::ArgumentCount { expected: 1, given: 0 });
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LaunchFault {
    /// The number of arguments differs from the number of parameters.
    #[doc(alias = "CL_INVALID_KERNEL_ARGS")]
    #[error("expected {expected} arguments, got {given}; call `arg` once for each parameter")]
    ArgumentCount {
        /// The number of parameters that the kernel declares.
        expected: usize,
        /// The number of arguments that were passed.
        given: usize,
    },

    /// An argument is of the wrong kind, such as a value for a pointer or an integer for a float.
    #[error("{parameter} was given {given}; pass {expected}")]
    ArgumentKind {
        /// The parameter that received the argument.
        parameter: Parameter,
        /// A description of the argument that was passed.
        given: &'static str,
        /// A description of the argument that the parameter needs.
        expected: &'static str,
    },

    /// A by-value argument has a different size than its parameter.
    #[doc(alias = "CL_INVALID_ARG_SIZE")]
    #[error(
        "{parameter} has {expected} bytes, but was given {given} bytes; pass a type of that size, \
         such as `2.0f32` or `len as u32`"
    )]
    ArgumentSize {
        /// The parameter that received the argument.
        parameter: Parameter,
        /// The size of the argument.
        given: usize,
        /// The size of the parameter's type.
        expected: usize,
    },

    /// The buffer for a `__constant` parameter exceeds the size limit.
    #[error(
        "{parameter} is `__constant`, and its size of {} exceeds the limit of {} \
         (CL_DEVICE_MAX_CONSTANT_BUFFER_SIZE or `portable_constants`); declare it `__global const`",
        Bytes(*bytes), Bytes(*limit)
    )]
    ConstantTooLarge {
        /// The `__constant` parameter.
        parameter: Parameter,
        /// The size of the buffer.
        bytes: usize,
        /// The device's limit, or the [portable limit](crate::Builder::portable_constants) if that
        /// is enabled and lower.
        limit: usize,
    },

    /// The kernel declares too many `__constant` parameters.
    #[error(
        "{count} `__constant` parameters exceed the limit of {limit} (CL_DEVICE_MAX_CONSTANT_ARGS or \
         `portable_constants`); declare some of them `__global const`"
    )]
    TooManyConstants {
        /// The number of `__constant` parameters.
        count: usize,
        /// The device's limit, or the [portable limit](crate::Builder::portable_constants) if that
        /// is enabled and lower.
        limit: usize,
    },

    /// A [read-only import](crate::ReadOnly) was passed to a parameter that is not `const`.
    #[error("{parameter} is writable, but was given a read-only import; declare it `const`")]
    WritableImport {
        /// The writable parameter.
        parameter: Parameter,
    },

    /// The element type of a buffer or of local memory does not match its pointer parameter.
    #[error(
        "{parameter} was given elements of type `{given}`{}; use the same type in Rust and OpenCL C, \
         or pass `Arg::reinterpret(..)`",
        format_size_mismatch(*given_bytes, *expected_bytes)
    )]
    ElementType {
        /// The pointer parameter.
        parameter: Parameter,
        /// The name of the Rust element type.
        given: &'static str,
        /// The size of the Rust element type.
        given_bytes: usize,
        /// The size of the type that the parameter points to.
        expected_bytes: usize,
    },

    /// An import is not aligned for the type that its parameter points to.
    #[error(
        "{parameter} needs an alignment of {alignment} bytes, but was given an import at \
         {address:#x}; import memory with that alignment, or copy it with `from_slice`"
    )]
    UnalignedBuffer {
        /// The pointer parameter.
        parameter: Parameter,
        /// The host address of the import.
        address: usize,
        /// The required alignment.
        alignment: usize,
    },

    /// The kernel may write a buffer that was passed as `&`, and that the host or a loan may still
    /// be reading.
    #[error(
        "{parameter} is not `const`, but was given a shared borrow (`&`) of a buffer that the host or \
         a loan may still be reading; pass `&mut`, with `Arg::alias` to pass it twice, or declare \
         the parameter `const`"
    )]
    WritableSharedBuffer {
        /// The parameter that is not `const`.
        parameter: Parameter,
    },

    /// An [`Arg::alias`](crate::Arg::alias) does not refer to an earlier argument.
    #[error(
        "argument {index} is `Arg::alias({source_index})`, but an alias must refer to an earlier \
         argument; pass an index below {index}"
    )]
    ArgumentAlias {
        /// The index of the alias among the arguments.
        index: usize,
        /// The index that the alias refers to.
        source_index: usize,
    },

    /// A work-group needs more `__local` memory than the device has.
    #[error(
        "local memory size of {} exceeds the limit of {} (CL_DEVICE_LOCAL_MEM_SIZE); use smaller \
         tiles or work-groups",
        Bytes(*bytes), Bytes(*limit)
    )]
    LocalMemory {
        /// The local memory that one work-group needs.
        bytes: usize,
        /// The device's `CL_DEVICE_LOCAL_MEM_SIZE`.
        limit: usize,
    },

    /// The total size of the arguments exceeds the device's limit.
    #[error(
        "total argument size of {} exceeds the limit of {} (CL_DEVICE_MAX_PARAMETER_SIZE); pass \
         large values in a buffer",
        Bytes(*bytes), Bytes(*limit)
    )]
    ParameterBytes {
        /// The total size of the values and pointers.
        bytes: usize,
        /// The device's `CL_DEVICE_MAX_PARAMETER_SIZE`.
        limit: usize,
    },

    /// The launch has no global size, because [`Launch::global`](crate::Launch::global) was not
    /// called.
    #[error("the global size is not set; call `global`")]
    NoRange,

    /// The global size needs more than 2³² − 1 work-groups, or has more than `isize::MAX`
    /// work-items.
    #[doc(alias = "CL_INVALID_GLOBAL_WORK_SIZE")]
    #[error(
        "global size {global:?} exceeds the maximum of {} work-groups or {} work-items; reduce \
         `global` or increase `local`",
        u32::MAX,
        isize::MAX
    )]
    RangeTooLarge {
        /// The global size in each dimension.
        global: Vec<usize>,
    },

    /// The global offset has a different number of dimensions than the global size, or their sum
    /// overflows.
    #[doc(alias = "CL_INVALID_GLOBAL_OFFSET")]
    #[error(
        "invalid global offset {offset:?}; pass an `offset` with as many dimensions as `global`, \
         such that `offset + global` fits in a `usize`"
    )]
    Offset {
        /// The global offset in each dimension.
        offset: Vec<usize>,
    },

    /// The work-group size is invalid for this kernel, device or global size.
    #[doc(alias = "CL_INVALID_WORK_GROUP_SIZE")]
    #[error("invalid work-group size {local:?}: {rule}; change or omit `local`")]
    WorkGroup {
        /// The work-group size in each dimension.
        local: Vec<usize>,
        /// The constraint that it violates, with the limit.
        rule: String,
    },

    /// [`Launch::time_sliced`](crate::Launch::time_sliced) was used with a kernel whose source the
    /// arena does not have.
    #[error(
        "`time_sliced` needs the kernel's source; create the kernel with `Arena::kernel` or a `Program`"
    )]
    NoSource,

    /// The launch passed the arena's checks, but the driver rejected it.
    #[error("{call} failed with {} ({code}){}", ClError(*code), get_likely_cause(*code))]
    Refused {
        /// The name of the OpenCL function.
        call: &'static str,
        /// The OpenCL error code.
        code: i32,
    },
}

/// The kernel parameter that a [`LaunchFault`] refers to.
///
/// `name` and `type_name` are empty if the kernel was built without `-cl-kernel-arg-info`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parameter {
    /// The zero-based index of the parameter.
    pub index: usize,
    /// The parameter's name in the source.
    pub name: String,
    /// The parameter's OpenCL C type, without qualifiers.
    pub type_name: String,
}

impl Parameter {
    /// Describes a parameter of a kernel that was built without argument information.
    pub(crate) fn from_index(index: usize) -> Self {
        Self {
            index,
            name: String::new(),
            type_name: String::new(),
        }
    }
}

impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "argument {}", self.index)?;
        match self.type_name.as_str() {
            "" => Ok(()),
            type_name => write!(f, " (`{type_name} {}`)", self.name),
        }
    }
}

fn format_size_mismatch(given_bytes: usize, expected_bytes: usize) -> String {
    if given_bytes == expected_bytes {
        return String::new();
    }
    let hint = if given_bytes * 4 == expected_bytes * 3 {
        " (a 3-component vector takes four lanes)"
    } else {
        ""
    };
    format!(", which have {given_bytes} bytes and not {expected_bytes}{hint}")
}

fn get_likely_cause(code: i32) -> &'static str {
    match code {
        CL_INVALID_KERNEL_ARGS => {
            ": the likely cause is a `__constant` buffer that exceeds the device's limit; declare \
             it `__global const`, or build with `-cl-kernel-arg-info` to enable that check"
        }
        CL_INVALID_ARG_SIZE | CL_INVALID_ARG_VALUE | CL_INVALID_MEM_OBJECT => {
            ": the likely cause is an argument whose type or size differs from its parameter's; build \
             with `-cl-kernel-arg-info` to enable that check"
        }
        CL_INVALID_WORK_GROUP_SIZE => {
            ": the work-group size must divide the global size; change or omit `local`"
        }
        _ => "",
    }
}
