//! Which Rust element types a pointer parameter accepts.

use crate::opencl::{BuiltinType, Scalar, ScalarKind};

/// The `T` of a buffer or of local memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct ElementType {
    pub(super) name: &'static str,
    pub(super) bytes: usize,
}

impl ElementType {
    #[inline]
    pub(super) fn of<T>() -> Self {
        Self {
            name: std::any::type_name::<T>(),
            bytes: size_of::<T>(),
        }
    }

    /// Whether the type is a number wider than a byte, or an array of such numbers.
    pub(super) fn is_typed_number(self) -> bool {
        self.parse_scalar().is_some_and(|scalar| scalar.bytes > 1)
    }

    /// Whether a kernel that indexes a pointer to `pointee` reads the values that the host stored.
    pub(super) fn is_compatible_with(self, pointee: BuiltinType, is_volatile: bool) -> bool {
        use ScalarKind::*;
        let (expected, stride) = (pointee.scalar, pointee.get_bytes());
        let is_unpadded = self.bytes == 3 * expected.bytes && matches!(pointee.lane_count, 3 | 4);
        let Some(given) = self.parse_scalar() else {
            // Only the size of a struct is known.
            return !is_unpadded;
        };
        let is_same_width = given.bytes == expected.bytes;
        match (given.kind, expected.kind) {
            _ if is_unpadded && is_same_width => false,
            // Bytes are untyped on both sides.
            _ if given.bytes == 1 || expected.bytes == 1 => true,
            (Float, Float) => is_same_width,
            // Kernels access a float's bits as an integer for sorting and for atomics.
            (Float, Unsigned) => is_same_width,
            (Float, Signed) => is_same_width && is_volatile,
            // Rust stores a half in a `u16`, and a pair of them in a `u32`.
            (_, Float) if !expected.is_half() => false,
            _ => is_same_width || self.bytes == stride,
        }
    }

    /// Whether elements and structs of `struct_bytes` can start at the same offsets.
    pub(super) fn is_compatible_with_struct(self, struct_bytes: usize) -> bool {
        self.bytes.is_multiple_of(struct_bytes) || struct_bytes.is_multiple_of(self.bytes)
    }

    /// The alignment of the OpenCL type of this size: 32 bytes for `[f32; 8]`, which is a `float8`.
    pub(super) fn infer_alignment(self) -> usize {
        const MAX_TYPE_BYTES: usize = 128;
        (self.bytes | MAX_TYPE_BYTES).isolate_lowest_one()
    }

    /// Parses the scalar type of a number or of nested arrays, such as `[[f32; 4]; 4]`.
    fn parse_scalar(self) -> Option<Scalar> {
        let name = self.name.trim_start_matches('[').split(';').next()?;
        let (kind, bits) = match name.split_at_checked(1)? {
            ("i", bits) => (ScalarKind::Signed, bits),
            ("u", bits) => (ScalarKind::Unsigned, bits),
            ("f", bits) => (ScalarKind::Float, bits),
            _ => return None,
        };
        let bytes = match bits {
            "size" => size_of::<usize>(),
            _ => bits.parse::<usize>().ok()? / 8,
        };
        Some(Scalar { kind, bytes })
    }
}
