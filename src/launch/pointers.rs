//! Checks each buffer against its pointer parameter: element type, alignment and `const`.

use super::arg::Value;
use super::element_type::ElementType;
use super::introspection::{ConstRule, TypeInfo};
use super::{Kernel, Program};
use crate::arena::Arena;
use crate::buffer::BufferView;
use crate::device::{ParameterKind, Signature};
use crate::error::{LaunchFault, Parameter};
use crate::opencl::BuiltinType;
use crate::sync::AccessKind;

impl Kernel {
    /// Also marks a buffer as written if it was passed as `&` and the kernel may write it.
    #[inline]
    pub(super) fn check_pointers(
        &self,
        arena: &Arena,
        signature: &Signature,
        args: &mut [Value],
        should_check_elements: bool,
    ) -> Result<(), LaunchFault> {
        for (index, arg) in args.iter_mut().enumerate() {
            let declaration = signature.parameters.get(index);
            let element = arg.get_element_type_mut().and_then(|element| *element);
            if let (Some((parameter, parameter_kind)), Some(element)) = (declaration, element)
                && should_check_elements
            {
                self.check_element_type(parameter, *parameter_kind, element)?;
            }
            let Value::Buffer {
                view, borrow, kind, ..
            } = arg
            else {
                continue;
            };
            if let Some(address) = view.find_unaligned_address() {
                self.check_alignment(arena, signature, index, element, address)?;
            }
            if let Some((
                parameter,
                ParameterKind::Global {
                    is_const: false, ..
                },
            )) = declaration
                && *borrow == AccessKind::Read
            {
                *kind = self.infer_access_kind(arena, signature, parameter, *view)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn check_element_type(
        &self,
        parameter: &Parameter,
        parameter_kind: ParameterKind,
        element: ElementType,
    ) -> Result<(), LaunchFault> {
        // Only a numeric element type can conflict with a typedef, so other types skip the build.
        let program = self.program.as_ref().filter(|_| element.is_typed_number());
        let pointee = resolve_pointee(parameter, || program);
        let is_volatile = matches!(
            parameter_kind,
            ParameterKind::Global {
                is_volatile: true,
                ..
            }
        );
        let is_compatible = |pointee: &TypeInfo| match pointee.builtin {
            Some(builtin) => element.is_compatible_with(builtin, is_volatile),
            None => element.is_compatible_with_struct(pointee.bytes),
        };
        if let Some(pointee) = pointee.filter(|pointee| !is_compatible(pointee)) {
            return Err(LaunchFault::ElementType {
                parameter: parameter.clone(),
                given: element.name,
                given_bytes: element.bytes,
                expected_bytes: pointee.bytes,
            });
        }
        Ok(())
    }

    /// If the parameter's type is unknown, the alignment is inferred from the element type.
    #[cold]
    fn check_alignment(
        &self,
        arena: &Arena,
        signature: &Signature,
        index: usize,
        element: Option<ElementType>,
        address: usize,
    ) -> Result<(), LaunchFault> {
        let parameter = signature
            .parameters
            .get(index)
            .map(|(parameter, _)| parameter);
        let pointee =
            parameter.and_then(|parameter| resolve_pointee(parameter, || self.find_program(arena)));
        let alignment = match pointee {
            Some(pointee) => pointee.alignment,
            None => element.map_or(1, ElementType::infer_alignment),
        };
        if address.is_multiple_of(alignment) {
            return Ok(());
        }
        let parameter = parameter
            .cloned()
            .unwrap_or_else(|| Parameter::from_index(index));
        Err(LaunchFault::UnalignedBuffer {
            parameter,
            address,
            alignment,
        })
    }

    /// Infers the access to a buffer that was passed as `&` for a pointer without `const`. Ordering
    /// it as a write is sufficient unless the buffer has concurrent readers.
    fn infer_access_kind(
        &self,
        arena: &Arena,
        signature: &Signature,
        parameter: &Parameter,
        view: BufferView,
    ) -> Result<AccessKind, LaunchFault> {
        if !view.may_have_readers() {
            return Ok(AccessKind::Write);
        }
        let check_rule = |rule| {
            self.find_program(arena)?
                .check_const(&signature.name, parameter, rule)
        };
        // A write unmaps the buffer, which would invalidate a reader's pointer to driver memory.
        let kind = if view.is_driver_memory() {
            (check_rule(ConstRule::NoMutableAlias) == Some(true)).then_some(AccessKind::Read)
        } else {
            (check_rule(ConstRule::NoDirectWrite) != Some(false)).then_some(AccessKind::Write)
        };
        kind.ok_or_else(|| LaunchFault::WritableSharedBuffer {
            parameter: parameter.clone(),
        })
    }
}

/// `get_program` is called only for a struct or a typedef.
fn resolve_pointee<'a>(
    parameter: &Parameter,
    get_program: impl FnOnce() -> Option<&'a Program>,
) -> Option<TypeInfo> {
    let name = parameter.type_name.strip_suffix('*')?.trim_end();
    match BuiltinType::parse(name) {
        Some(builtin) => Some(TypeInfo {
            bytes: builtin.get_bytes(),
            alignment: builtin.get_bytes(),
            builtin: Some(builtin),
        }),
        None if name == "void" => None,
        None => get_program()?.query_type(name),
    }
}
