//! Queries of a kernel's parameters, and of its limits on a device.

use std::sync::Arc;

use opencl_sys::*;

use super::DeviceInfo;
use super::info::clamp_to_usize;
use crate::error::{Error, LaunchFault, Parameter, Result};
use crate::opencl::{BuiltinType, ScalarKind};

/// The `__constant` limits that the specification guarantees on every device.
const PORTABLE_CONSTANT_BYTES: usize = 64 << 10;
const PORTABLE_CONSTANT_COUNT: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NumericKind {
    Integer,
    Float,
}

/// The kind of argument that a parameter accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ParameterKind {
    Global {
        is_const: bool,
        is_volatile: bool,
    },
    Constant,
    Local,
    /// A by-value argument. For a struct or a typedef, the driver reports neither its size nor its
    /// kind.
    Value {
        size: Option<usize>,
        numeric_kind: Option<NumericKind>,
    },
    Image2d {
        is_written: bool,
    },
    Sampler,
    /// Another kind of image, or a pipe.
    Object,
}

#[derive(Debug)]
pub(crate) struct Signature {
    pub(crate) name: Arc<str>,
    pub(crate) context: usize,
    pub(crate) parameter_count: usize,
    /// Empty if the program was built without argument info.
    pub(crate) parameters: Vec<(Parameter, ParameterKind)>,
}

/// A kernel's requirements and limits on one device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KernelLimits {
    pub(crate) max_work_group_items: usize,
    pub(crate) required_work_group_size: Option<[usize; 3]>,
    /// The bytes of the kernel's `__local` variables, and of any `__local` arguments that are set.
    pub(crate) local_memory_bytes: usize,
}

impl Signature {
    /// # Safety
    /// `kernel` is valid.
    pub(crate) unsafe fn query(kernel: cl_kernel) -> Result<Self> {
        // SAFETY: `kernel` is valid, and each result has its property's type.
        unsafe {
            let name: String = query!(clGetKernelInfo(kernel, CL_KERNEL_FUNCTION_NAME))?;
            let count: u32 = query!(clGetKernelInfo(kernel, CL_KERNEL_NUM_ARGS))?;
            let parameters = match (0..count)
                .map(|index| query_parameter(kernel, index))
                .collect()
            {
                Err(Error::Driver {
                    code: CL_KERNEL_ARG_INFO_NOT_AVAILABLE,
                    ..
                }) => Vec::new(),
                parameters => parameters?,
            };
            Ok(Self {
                name: name.into(),
                context: query!(clGetKernelInfo(kernel, CL_KERNEL_CONTEXT))?,
                parameter_count: count as usize,
                parameters,
            })
        }
    }

    /// Checks the size and count of the `__constant` arguments, because drivers do not.
    /// `get_argument_bytes` returns the size of the buffer at an argument index.
    #[inline]
    pub(crate) fn check_constants(
        &self,
        get_argument_bytes: impl Fn(usize) -> usize,
        device: &DeviceInfo,
        is_portable: bool,
    ) -> Result<(), LaunchFault> {
        let (mut max_bytes, mut max_count) = (device.max_constant_bytes, device.max_constant_count);
        if is_portable {
            max_bytes = max_bytes.min(PORTABLE_CONSTANT_BYTES);
            max_count = max_count.min(PORTABLE_CONSTANT_COUNT);
        }
        let mut count = 0;
        for (parameter, _) in self
            .parameters
            .iter()
            .filter(|(_, kind)| *kind == ParameterKind::Constant)
        {
            count += 1;
            let bytes = get_argument_bytes(parameter.index);
            if bytes > max_bytes {
                let parameter = parameter.clone();
                return Err(LaunchFault::ConstantTooLarge {
                    parameter,
                    bytes,
                    limit: max_bytes,
                });
            }
        }
        if count > max_count {
            return Err(LaunchFault::TooManyConstants {
                count,
                limit: max_count,
            });
        }
        Ok(())
    }

    pub(crate) fn create_launch_error(&self, fault: LaunchFault) -> Error {
        Error::Launch {
            kernel: self.name.to_string(),
            fault,
        }
    }
}

impl KernelLimits {
    /// # Safety
    /// `kernel` and `device` are valid.
    pub(crate) unsafe fn query(kernel: cl_kernel, device: cl_device_id) -> Result<Self> {
        // SAFETY: `kernel` and `device` are valid, and each result has its property's type.
        unsafe {
            let required: [usize; 3] = query!(clGetKernelWorkGroupInfo(
                kernel,
                device,
                CL_KERNEL_COMPILE_WORK_GROUP_SIZE
            ))?;
            Ok(Self {
                max_work_group_items: query!(clGetKernelWorkGroupInfo(
                    kernel,
                    device,
                    CL_KERNEL_WORK_GROUP_SIZE
                ))?,
                required_work_group_size: (required[0] > 0).then_some(required),
                local_memory_bytes: clamp_to_usize(query!(clGetKernelWorkGroupInfo(
                    kernel,
                    device,
                    CL_KERNEL_LOCAL_MEM_SIZE
                ))?),
            })
        }
    }
}

/// # Safety
/// `kernel` is valid.
unsafe fn query_parameter(kernel: cl_kernel, index: u32) -> Result<(Parameter, ParameterKind)> {
    // SAFETY: `kernel` is valid, and each result has its property's type.
    let (address_space, qualifiers, name, type_name): (u32, u64, String, String) = unsafe {
        (
            query!(clGetKernelArgInfo(
                kernel,
                index,
                CL_KERNEL_ARG_ADDRESS_QUALIFIER
            ))?,
            query!(clGetKernelArgInfo(
                kernel,
                index,
                CL_KERNEL_ARG_TYPE_QUALIFIER
            ))?,
            query!(clGetKernelArgInfo(kernel, index, CL_KERNEL_ARG_NAME))?,
            query!(clGetKernelArgInfo(kernel, index, CL_KERNEL_ARG_TYPE_NAME))?,
        )
    };
    // The qualifier constants are `u32`, but the query returns a 64-bit field.
    let qualifiers = qualifiers as u32;
    let is_image = address_space != CL_KERNEL_ARG_ADDRESS_PRIVATE && type_name.starts_with("image");
    let is_object = !type_name.ends_with('*') && (is_image || type_name == "sampler_t");
    let kind = match address_space {
        _ if is_object && type_name == "sampler_t" => ParameterKind::Sampler,
        _ if is_object && type_name == "image2d_t" => {
            let property = CL_KERNEL_ARG_ACCESS_QUALIFIER;
            // SAFETY: `kernel` is valid, and the access qualifier is a `u32`.
            let access: u32 = unsafe { query!(clGetKernelArgInfo(kernel, index, property)) }?;
            let is_written = access != CL_KERNEL_ARG_ACCESS_READ_ONLY;
            ParameterKind::Image2d { is_written }
        }
        _ if is_object || qualifiers & CL_KERNEL_ARG_TYPE_PIPE != 0 => ParameterKind::Object,
        CL_KERNEL_ARG_ADDRESS_GLOBAL => ParameterKind::Global {
            is_const: qualifiers & CL_KERNEL_ARG_TYPE_CONST != 0,
            is_volatile: qualifiers & CL_KERNEL_ARG_TYPE_VOLATILE != 0,
        },
        CL_KERNEL_ARG_ADDRESS_CONSTANT => ParameterKind::Constant,
        CL_KERNEL_ARG_ADDRESS_LOCAL => ParameterKind::Local,
        _ => parse_value_type(&type_name),
    };
    Ok((
        Parameter {
            index: index as usize,
            name,
            type_name,
        },
        kind,
    ))
}

fn parse_value_type(name: &str) -> ParameterKind {
    let builtin = BuiltinType::parse(name);
    // Rust programs store a `half` in a `u16`, so it must not count as a float.
    let scalar = builtin.filter(|builtin| builtin.lane_count == 1 && !builtin.scalar.is_half());
    ParameterKind::Value {
        size: builtin.map(BuiltinType::get_bytes),
        numeric_kind: scalar.map(|builtin| match builtin.scalar.kind {
            ScalarKind::Float => NumericKind::Float,
            ScalarKind::Signed | ScalarKind::Unsigned => NumericKind::Integer,
        }),
    }
}
