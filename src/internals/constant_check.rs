//! The `__constant` check, for kernels whose arguments the application sets directly.

use opencl_sys::{cl_command_queue, cl_kernel, cl_mem};

use crate::device::{DeviceInfo, ParameterKind, Signature};
use crate::error::Result;
use crate::opencl;

/// Tracks one kernel's `__constant` arguments.
pub struct ConstantCheck {
    signature: Signature,
    /// By parameter index, the size of each `__constant` argument, or 0.
    argument_bytes: Vec<usize>,
}

impl ConstantCheck {
    /// # Safety
    /// `kernel` is valid.
    pub unsafe fn new(kernel: cl_kernel) -> Result<Self> {
        // SAFETY: `kernel` is valid.
        let signature = unsafe { Signature::query(kernel) }?;
        Ok(Self {
            argument_bytes: vec![0; signature.parameter_count],
            signature,
        })
    }

    /// Returns the kernel's function name.
    pub fn get_kernel_name(&self) -> &str {
        &self.signature.name
    }

    /// # Safety
    /// The driver has accepted `value` for the argument at `index`.
    pub unsafe fn record_argument(&mut self, index: usize, value: cl_mem) {
        if let Some((_, ParameterKind::Constant)) = self.signature.parameters.get(index) {
            // SAFETY: the parameter is a buffer, so `value` is null or a valid `cl_mem`.
            let size = (!value.is_null()).then(|| unsafe { opencl::query_mem_size(value) });
            self.argument_bytes[index] = size.and_then(Result::ok).unwrap_or(0);
        }
    }

    /// Fails with [`Error::Launch`](crate::Error::Launch) if the arguments exceed the
    /// `__constant` limits of the queue's device.
    ///
    /// # Safety
    /// `queue` is valid.
    pub unsafe fn check_limits(&self, queue: cl_command_queue) -> Result<()> {
        if self.argument_bytes.iter().all(|&size| size == 0) {
            return Ok(());
        }
        // SAFETY: `queue` is valid, and keeps its device alive.
        let device = unsafe { DeviceInfo::query(opencl::query_queue_device(queue)?) }?;
        let result =
            self.signature
                .check_constants(|index| self.argument_bytes[index], &device, false);
        result.map_err(|fault| self.signature.create_launch_error(fault))
    }
}
