//! OpenCL C source that is built once, for any number of kernels.

use std::fmt;
use std::sync::Arc;

use opencl3::context::Context;

use super::Kernel;
use super::introspection::IntrospectionCache;
use crate::arena::Arena;
use crate::device::{DeviceInfo, ParameterKind};
use crate::error::{Error, Result};
use crate::opencl::{self, ForkSafeHandle};

/// A built OpenCL program, from [`Arena::program`]. Clones share it, and any thread can create
/// kernels from it.
///
/// # Examples
/// ```
/// let arena = clarena::Arena::growing()?;
/// let source = "kernel void set(global int *xs) { xs[get_global_id(0)] = VALUE; }";
/// let program = arena.program(source, "-D VALUE=7")?;
/// let kernel = program.kernel("set")?;
///
/// let mut numbers = arena.alloc::<i32>(2)?;
/// // SAFETY: there is one work-item for each element.
/// unsafe { arena.launch(&kernel).arg(&mut numbers).global([2]).run()? };
/// assert_eq!(numbers.read()?, [7, 7]);
/// # Ok::<(), clarena::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "cl_program")]
pub struct Program(Arc<ProgramShared>);

struct ProgramShared {
    handle: ForkSafeHandle<opencl::Program>,
    context: ForkSafeHandle<Arc<Context>>,
    devices: Vec<DeviceInfo>,
    source: Box<str>,
    options: Box<str>,
    /// Whether the work-group size must divide the global size, which OpenCL C 2.0 no longer
    /// requires.
    needs_whole_groups: bool,
    cache: IntrospectionCache,
}

impl Arena {
    /// Builds OpenCL C `source` for every device of the context, with compiler `options` such as
    /// `-D TILE=16`.
    ///
    /// # Errors
    /// - [`Error::Build`], with the compiler's log, if the source or the options are invalid.
    /// - [`Error::Driver`] if an OpenCL call fails.
    /// - [`Error::ForkedChild`] in a forked child.
    #[doc(alias("clBuildProgram", "clCreateProgramWithSource", "compile"))]
    pub fn program(&self, source: &str, options: &str) -> Result<Program> {
        self.get_device_context()
            .fork_generation
            .check_not_forked()?;
        // Compilers accept a byte-order mark only at offset 0, and a rebuild may prepend text.
        let source = source.trim_start_matches('\u{feff}');
        Program::build(
            self.context(),
            &self.get_device_context().devices,
            source,
            options,
        )
    }

    /// Builds `source` with no options, and returns its kernel `name`. For options, or for several
    /// kernels from one build, use [`program`](Self::program).
    ///
    /// # Errors
    /// [`Error::NoSuchKernel`] if `source` has no kernel `name`, and the errors of
    /// [`program`](Self::program), such as [`Error::Build`].
    pub fn kernel(&self, source: &str, name: &str) -> Result<Kernel> {
        let program = self.program(source, "").map_err(|error| match error {
            Error::Build { log, .. } => Error::Build {
                kernel: name.to_owned(),
                log,
            },
            error => error,
        });
        program?.kernel(name)
    }
}

impl Program {
    /// Creates the kernel `name`. Each call returns a new kernel object with its own arguments, so
    /// create one for each thread.
    ///
    /// # Errors
    /// - [`Error::NoSuchKernel`] if the program has no kernel `name`.
    /// - [`Error::Driver`] if an OpenCL call fails.
    /// - [`Error::ForkedChild`] in a forked child.
    #[doc(alias = "clCreateKernel")]
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        self.0.handle.check_not_forked()?;
        let mut kernel = self.create_unqueried_kernel(name)?;
        kernel.program = Some(self.clone());
        // The limits are queried before any `__local` argument is set, so that they count only the
        // kernel's own local memory.
        for device in &self.0.devices {
            kernel.get_limits(device)?;
        }
        for (parameter, parameter_kind) in kernel.get_parameters_mut()? {
            if let ParameterKind::Value {
                size: size @ None, ..
            } = parameter_kind
            {
                *size = self.query_type_size(&parameter.type_name);
            }
        }
        Ok(kernel)
    }

    /// Creates a kernel without querying its limits or its parameters.
    pub(super) fn create_unqueried_kernel(&self, name: &str) -> Result<Kernel> {
        self.0.handle.create_kernel(name).map(Kernel::from)
    }

    pub(super) fn get_cache(&self) -> &IntrospectionCache {
        &self.0.cache
    }

    pub(super) fn get_devices(&self) -> &[DeviceInfo] {
        &self.0.devices
    }

    pub(super) fn get_source(&self) -> &str {
        &self.0.source
    }

    pub(super) fn get_options(&self) -> &str {
        &self.0.options
    }

    #[inline]
    pub(super) fn needs_whole_groups(&self) -> bool {
        self.0.needs_whole_groups
    }

    /// Builds another `source` with the same devices and options.
    pub(super) fn rebuild(&self, source: &str) -> Result<Self> {
        Self::build(&self.0.context, &self.0.devices, source, self.get_options())
    }

    fn build(
        context: &Arc<Context>,
        devices: &[DeviceInfo],
        source: &str,
        options: &str,
    ) -> Result<Self> {
        Ok(Self(Arc::new(ProgramShared {
            handle: ForkSafeHandle::new(opencl::Program::build(context, source, options)?),
            context: ForkSafeHandle::new(Arc::clone(context)),
            devices: devices.to_vec(),
            source: source.into(),
            options: options.into(),
            needs_whole_groups: !options.contains("-cl-std=CL2")
                && !options.contains("-cl-std=CL3"),
            cache: IntrospectionCache::default(),
        })))
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (bytes, options) = (self.get_source().len(), self.get_options());
        write!(f, "Program({bytes} bytes of source, {options:?})")
    }
}
