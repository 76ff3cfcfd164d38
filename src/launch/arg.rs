//! Kernel arguments.

use std::any::TypeId;

use bytemuck::Pod;
use opencl_sys::{cl_mem, cl_sampler};
use opencl3::memory::ClMem;
use smallvec::SmallVec;

use super::element_type::ElementType;
use crate::buffer::{Buffer, BufferView, Image, ReadOnly, Slice, SliceMut};
use crate::device::NumericKind;
use crate::sync::AccessKind;

/// An argument of a [`Launch`](crate::Launch). These types convert into one:
///
/// | Rust argument | Kernel parameter |
/// |---|---|
/// | `&mut Buffer<T>`, [`SliceMut`] | A buffer that the kernel may write |
/// | `&Buffer<T>`, [`Slice`], [`&ReadOnly<T>`](ReadOnly) | A buffer that the kernel only reads |
/// | `&mut Image<P>` | An `image2d_t` that the kernel may write |
/// | `&Image<P>` | A `read_only image2d_t` |
/// | [`Arg::alias`] | The value of an earlier argument, such as a buffer that is both input and output |
/// | [`Arg::sampler`] | A `sampler_t` |
/// | [`Arg::unmanaged`] | An opencl3 buffer from outside the arena |
/// | Any [`Pod`] value | A scalar, a vector or a struct |
/// | [`Local`] | `__local` memory |
///
/// An empty buffer is passed as a null pointer.
///
/// # Examples
/// ```
/// let arena = clarena::Arena::growing()?;
/// let source = "kernel void scale(global float *to, global const float *from, float factor) {
///     to[get_global_id(0)] = factor * from[get_global_id(0)];
/// }";
/// let kernel = arena.kernel(source, "scale")?;
/// let mut values = arena.from_slice(&[1f32, 2.])?;
///
/// let launch = arena.launch(&kernel).arg(&mut values).arg(clarena::Arg::alias(0)).arg(3f32);
/// // SAFETY: there is one work-item for each element.
/// unsafe { launch.global([2]).run()? };
/// assert_eq!(values.read()?, [3., 6.]);
/// # Ok::<(), clarena::Error>(())
/// ```
#[derive(Debug)]
pub struct Arg<'a>(pub(super) Value<'a>);

/// An element type of `None` is not checked.
#[derive(Clone, Debug)]
pub(super) enum Value<'a> {
    Bytes(SmallVec<u8, 16>, Option<NumericKind>),
    Local(usize, Option<ElementType>),
    Buffer {
        view: BufferView<'a>,
        /// The access that the Rust borrow allows.
        borrow: AccessKind,
        /// The access that hazard tracking records for the launch.
        kind: AccessKind,
        element: Option<ElementType>,
    },
    Image(BufferView<'a>, AccessKind),
    Sampler(cl_sampler),
    /// A buffer from outside the arena, and its size in bytes.
    Unmanaged(cl_mem, usize, Option<ElementType>),
    /// The index of an earlier argument. It remains unresolved only if the index is invalid.
    Alias(usize),
}

/// Has the layout of a [`Value`], and no lifetime.
pub(super) type ArgStorage = [usize; size_of::<Value>() / size_of::<usize>()];

/// Returns an empty vector that reuses the heap allocation of `vector`, as `collect` does if `T`
/// and `U` have the same layout.
#[inline(always)]
pub(super) fn recycle_vec<T, U>(mut vector: Vec<T>) -> Vec<U> {
    vector.clear();
    vector.into_iter().filter_map(|_| None).collect()
}

impl Value<'_> {
    #[inline]
    pub(super) fn get_element_type_mut(&mut self) -> Option<&mut Option<ElementType>> {
        match self {
            Self::Local(_, element)
            | Self::Buffer { element, .. }
            | Self::Unmanaged(_, _, element) => Some(element),
            _ => None,
        }
    }
}

impl<'a> Arg<'a> {
    /// Passes an opencl3 buffer that does not belong to an arena. The arena does not track it, so
    /// you must order the launch with the buffer's other uses.
    pub fn unmanaged<T>(buffer: &'a opencl3::memory::Buffer<T>) -> Self {
        let (bytes, element) = (buffer.size().unwrap_or(0), ElementType::of::<T>());
        Self(Value::Unmanaged(buffer.get(), bytes, Some(element)))
    }

    /// Passes the launch's earlier argument at `index` again. To run a kernel in place, use
    /// `.arg(&mut buffer).arg(Arg::alias(0))`.
    pub fn alias(index: usize) -> Self {
        Self(Value::Alias(index))
    }

    /// Passes a buffer or local memory without the check of its element type, for a kernel that
    /// intentionally accesses it as another type.
    #[doc(alias = "cast")]
    pub fn reinterpret(arg: impl Into<Self>) -> Self {
        let mut arg = arg.into();
        arg.0.get_element_type_mut().map(Option::take);
        arg
    }

    /// Passes a sampler, which must belong to the arena's context.
    #[doc(alias = "sampler_t")]
    pub fn sampler(sampler: &'a opencl3::memory::Sampler) -> Self {
        Self(Value::Sampler(sampler.get()))
    }
}

/// A kernel argument that allocates `__local` memory for each work-group.
///
/// # Examples
/// ```
/// let arena = clarena::Arena::growing()?;
/// let source = "kernel void reverse(global int *xs, local int *tile) {
///     size_t index = get_local_id(0);
///     tile[index] = xs[index];
///     barrier(CLK_LOCAL_MEM_FENCE);
///     xs[index] = tile[get_local_size(0) - 1 - index];
/// }";
/// let kernel = arena.kernel(source, "reverse")?;
/// let mut numbers = arena.from_slice(&[1, 2, 3, 4])?;
///
/// let launch = arena.launch(&kernel).arg(&mut numbers).arg(clarena::Local::new::<i32>(4));
/// // SAFETY: the only work-group has one work-item for each element of both arrays.
/// unsafe { launch.global([4]).local([4]).run()? };
/// assert_eq!(numbers.read()?, [4, 3, 2, 1]);
/// # Ok::<(), clarena::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[doc(alias = "shared_memory")]
pub struct Local {
    bytes: usize,
    element: ElementType,
}

impl Local {
    /// Describes local memory for `len` elements of `T`.
    pub fn new<T: Pod>(len: usize) -> Self {
        Self {
            bytes: len.saturating_mul(size_of::<T>()),
            element: ElementType::of::<T>(),
        }
    }
}

impl From<Local> for Arg<'_> {
    fn from(local: Local) -> Self {
        Self(Value::Local(local.bytes, Some(local.element)))
    }
}

impl<T: Pod> From<T> for Arg<'_> {
    fn from(value: T) -> Self {
        let bytes = SmallVec::from(bytemuck::bytes_of(&value));
        Self(Value::Bytes(bytes, get_numeric_kind::<T>()))
    }
}

/// Returns `None` for arrays and structs, of which only the size is checked.
fn get_numeric_kind<T: 'static>() -> Option<NumericKind> {
    macro_rules! is_one_of {
        ($($number:ty),*) => { $(TypeId::of::<T>() == TypeId::of::<$number>())||* };
    }
    if is_one_of!(f32, f64) {
        Some(NumericKind::Float)
    } else {
        is_one_of!(i8, u8, i16, u16, i32, u32, i64, u64, isize, usize)
            .then_some(NumericKind::Integer)
    }
}

impl<'a, P: Pod> From<&'a mut Image<P>> for Arg<'a> {
    fn from(image: &'a mut Image<P>) -> Self {
        Self(Value::Image(image.get_view(), AccessKind::Write))
    }
}

impl<'a, P: Pod> From<&'a Image<P>> for Arg<'a> {
    fn from(image: &'a Image<P>) -> Self {
        Self(Value::Image(image.get_view(), AccessKind::Read))
    }
}

macro_rules! buffer_args {
    ($($source:ty => $kind:ident),* $(,)?) => {$(
        impl<'a, T: Pod> From<$source> for Arg<'a> {
            fn from(source: $source) -> Self {
                Self(Value::Buffer {
                    view: source.get_view(),
                    borrow: AccessKind::$kind,
                    kind: AccessKind::$kind,
                    element: Some(ElementType::of::<T>()),
                })
            }
        }
    )*};
}

buffer_args! {
    &'a mut Buffer<T> => Write,
    &'a Buffer<T> => Read,
    &'a ReadOnly<T> => Read,
    Slice<'a, T> => Read,
    &'a Slice<'_, T> => Read,
    SliceMut<'a, T> => Write,
    &'a mut SliceMut<'_, T> => Write,
    &'a SliceMut<'_, T> => Read,
}
