//! A kernel, and its cached properties.

use std::cell::{OnceCell, RefCell};
use std::ops::Deref;

use opencl3::kernel::Kernel as ClKernel;

use super::Program;
use super::arg::ArgStorage;
use super::check_cache::CheckedLaunch;
use crate::arena::Arena;
use crate::device::{DeviceInfo, KernelLimits, ParameterKind, Signature};
use crate::error::{Parameter, Result};
use crate::opencl::{self, ForkSafeHandle};

/// An OpenCL kernel to [`launch`](Arena::launch), from [`Arena::kernel`] or [`Program::kernel`].
///
/// It dereferences to an opencl3 kernel, and `Kernel::from` wraps one that you built yourself.
/// Build such a kernel with `-cl-kernel-arg-info`, or a launch cannot check the types of its
/// arguments.
///
/// A kernel is `Send` but not `Sync`, because OpenCL stores the arguments in the kernel object.
///
/// # Examples
/// ```
/// use clarena::opencl3;
///
/// let arena = clarena::Arena::growing()?;
/// let source = "kernel void clear(global int *xs) { xs[get_global_id(0)] = 0; }";
/// let kernel = arena.kernel(source, "clear")?;
/// assert_eq!(kernel.num_args()?, 1);
///
/// let options = "-cl-kernel-arg-info";
/// let program =
///     opencl3::program::Program::create_and_build_from_source(arena.context(), source, options)?;
/// let wrapped = clarena::Kernel::from(opencl3::kernel::Kernel::create(&program, "clear")?);
/// assert_eq!(wrapped.function_name()?, "clear");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[doc(alias = "cl_kernel")]
pub struct Kernel {
    raw: ForkSafeHandle<ClKernel>,
    /// `Some` if the arena built the kernel.
    pub(super) program: Option<Program>,
    /// For any other kernel, a program that is built from the driver's source when a check needs
    /// it.
    program_copy: OnceCell<Option<Program>>,
    signature: OnceCell<Signature>,
    pub(super) last_checked: RefCell<Option<CheckedLaunch>>,
    /// The heap allocation of the argument vector, which each launch reuses.
    pub(super) recycled_args: RefCell<Vec<ArgStorage>>,
    /// The kernel's limits, by device ID.
    device_limits: RefCell<Vec<(usize, KernelLimits)>>,
    /// This kernel, rebuilt for time-sliced launches over one range.
    pub(super) time_sliced_variant: RefCell<Option<(OffsetAndSize, Box<Kernel>)>>,
}

pub(super) type OffsetAndSize = [[usize; 3]; 2];

impl Kernel {
    #[inline(always)]
    pub(super) fn get_signature(&self) -> Result<&Signature> {
        if let Some(signature) = self.signature.get() {
            return Ok(signature);
        }
        std::hint::cold_path();
        // SAFETY: `raw` keeps the kernel alive.
        let signature = unsafe { Signature::query(self.raw.get()) }?;
        Ok(self.signature.get_or_init(|| signature))
    }

    /// Returns `None` for a kernel that was created from a binary, or whose source no longer
    /// builds.
    pub(super) fn find_program(&self, arena: &Arena) -> Option<&Program> {
        let build_copy = || {
            let (source, options) = opencl::query_source(self, arena.device().device.id()).ok()?;
            (!source.is_empty()).then(|| arena.program(&source, &options).ok())?
        };
        (self.program.as_ref()).or_else(|| self.program_copy.get_or_init(build_copy).as_ref())
    }

    pub(super) fn get_parameters_mut(&mut self) -> Result<&mut [(Parameter, ParameterKind)]> {
        self.get_signature()?;
        Ok((self.signature.get_mut()).map_or(&mut [], |signature| &mut signature.parameters))
    }

    #[inline]
    pub(super) fn get_limits(&self, device: &DeviceInfo) -> Result<KernelLimits> {
        let (id, mut cache) = (device.device.id(), self.device_limits.borrow_mut());
        if let Some(&(_, limits)) = cache
            .iter()
            .find(|(cached_id, _)| *cached_id == id as usize)
        {
            return Ok(limits);
        }
        // SAFETY: `raw` keeps the kernel valid, and the arena's context keeps the device valid.
        let limits = unsafe { KernelLimits::query(self.raw.get(), id) }?;
        cache.push((id as usize, limits));
        Ok(limits)
    }
}

impl From<ClKernel> for Kernel {
    fn from(raw: ClKernel) -> Self {
        Self {
            raw: ForkSafeHandle::new(raw),
            program: None,
            program_copy: OnceCell::new(),
            signature: OnceCell::new(),
            last_checked: RefCell::default(),
            recycled_args: RefCell::default(),
            device_limits: RefCell::default(),
            time_sliced_variant: RefCell::default(),
        }
    }
}

impl Deref for Kernel {
    type Target = ClKernel;

    fn deref(&self) -> &ClKernel {
        &self.raw
    }
}
