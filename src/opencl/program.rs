//! Building kernels and setting their arguments.

use std::ffi::{CStr, CString};
use std::ptr;

use opencl_sys::*;
use opencl3::context::Context;
use opencl3::kernel::Kernel;

use super::owned::ReleaseHandle;
use crate::error::{Error, Result};

owned_handle!(Program, clReleaseProgram);

impl ReleaseHandle for Program {
    fn release(self) -> Result<()> {
        drop(self);
        Ok(())
    }
}

impl Program {
    /// Builds `source` for every device of `context`.
    pub(crate) fn build(context: &Context, source: &str, options: &str) -> Result<Self> {
        let build_error = |log| Error::Build {
            kernel: String::new(),
            log,
        };
        let c_strings =
            [source, options, &format!("{options} -cl-kernel-arg-info")].map(CString::new);
        let [Ok(source), Ok(plain_options), Ok(arg_info_options)] = c_strings else {
            return Err(build_error(
                "`source` or `options` contains a NUL byte".to_owned(),
            ));
        };
        let mut source_pointer = source.as_ptr();
        // SAFETY: the context is live, and the source is a C string.
        let program = Self(unsafe {
            create!(clCreateProgramWithSource(
                context.get(),
                1,
                (&raw mut source_pointer).cast(),
                ptr::null()
            ))
        }?);
        match program.build_with_options(&arg_info_options) {
            Err(Error::Driver {
                code: CL_BUILD_PROGRAM_FAILURE,
                ..
            }) => {
                let log = program.query_build_log(context);
                // NVIDIA's assembler fails on the argument info of a kernel without parameters.
                if log.contains("ptxas") && program.build_with_options(&plain_options).is_ok() {
                    Ok(program)
                } else {
                    Err(build_error(log))
                }
            }
            Err(Error::Driver {
                code: CL_INVALID_BUILD_OPTIONS,
                ..
            }) => {
                let log = program.query_build_log(context);
                Err(build_error(format!(
                    "invalid build options {options:?}\n{log}"
                )))
            }
            result => result.map(|()| program),
        }
    }

    pub(crate) fn create_kernel(&self, name: &str) -> Result<Kernel> {
        // A name with a NUL byte becomes the empty name, which matches no kernel either.
        let c_name = CString::new(name).unwrap_or_default();
        // SAFETY: the program is live, and the name is a C string.
        match unsafe { create!(clCreateKernel(self.as_raw(), c_name.as_ptr())) } {
            Err(Error::Driver {
                code: CL_INVALID_KERNEL_NAME | CL_INVALID_VALUE,
                ..
            }) => Err(Error::NoSuchKernel {
                kernel: name.to_owned(),
                found: self.query_kernel_names()?,
            }),
            kernel => kernel.map(Kernel::new),
        }
    }

    fn build_with_options(&self, options: &CStr) -> Result<()> {
        // SAFETY: the program is live. Without a callback, the call blocks until the build
        // finishes.
        unsafe {
            call!(clBuildProgram(
                self.0,
                0,
                ptr::null(),
                options.as_ptr(),
                None,
                ptr::null_mut()
            ))
        }
    }

    fn query_build_log(&self, context: &Context) -> String {
        // SAFETY: the program is live, and so are its context's devices.
        let query_device_log = |&device| unsafe {
            query!(clGetProgramBuildInfo(self.0, device, CL_PROGRAM_BUILD_LOG))
        };
        let mut logs: Vec<String> = context
            .devices()
            .iter()
            .flat_map(query_device_log)
            .collect();
        logs.dedup();
        logs.join("\n")
    }

    fn query_kernel_names(&self) -> Result<Vec<String>> {
        // NVIDIA's driver crashes on `CL_PROGRAM_KERNEL_NAMES` if the program has no kernels.
        // SAFETY: the program is live.
        let names: String = unsafe {
            match query!(clGetProgramInfo(self.0, CL_PROGRAM_NUM_KERNELS))? {
                0usize => String::new(),
                _ => query!(clGetProgramInfo(self.0, CL_PROGRAM_KERNEL_NAMES))?,
            }
        };
        Ok(names.split_terminator(';').map(str::to_owned).collect())
    }
}

/// Returns the source of the program of `kernel`, which may be empty, and its build options on
/// `device`.
pub(crate) fn query_source(kernel: &Kernel, device: cl_device_id) -> Result<(String, String)> {
    // SAFETY: the kernel keeps its program alive, and the driver checks the device.
    unsafe {
        let program: usize = query!(clGetKernelInfo(kernel.get(), CL_KERNEL_PROGRAM))?;
        Ok((
            query!(clGetProgramInfo(program as _, CL_PROGRAM_SOURCE))?,
            query!(clGetProgramBuildInfo(
                program as _,
                device,
                CL_PROGRAM_BUILD_OPTIONS
            ))?,
        ))
    }
}

/// Sets argument `index` to the `size` bytes at `value`, or to `size` bytes of local memory if
/// `value` is null.
///
/// # Safety
/// `value` is null or readable for `size` bytes. For a buffer parameter, those bytes are a valid
/// `cl_mem`.
#[inline(always)]
pub(crate) unsafe fn set_kernel_arg(
    kernel: &Kernel,
    index: usize,
    size: usize,
    value: *const u8,
) -> Result<()> {
    let index = index as cl_uint;
    // SAFETY: `value` is null or has `size` bytes that are valid for the parameter. opencl3's
    // `Kernel` is not `Sync`, so no other thread sets its arguments concurrently.
    unsafe { call!(clSetKernelArg(kernel.get(), index, size, value.cast())) }
}
