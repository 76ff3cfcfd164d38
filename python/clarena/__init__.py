"""A zero-copy memory allocator for PyOpenCL on integrated GPUs."""

from typing import Self, cast

import pyopencl as cl

from clarena import _loader, _native
from clarena._native import Statistics

__all__ = ["Allocator", "Buffer", "Statistics"]

_loader.load_opencl()


class Buffer(cl.Buffer):
    """A `pyopencl.Buffer` from an `Allocator`, to which garbage collection returns it."""

    # Assigning this class to a plain buffer needs the layout of the base class, whose instances have a `__dict__`.
    __slots__ = ()
    _allocation: _native.Allocation | None

    def record_queue(self, queue: cl.CommandQueue) -> None:
        """Declare that commands on `queue` use this buffer. Call it before the first of them.

        The memory is then not reused until they are complete. The allocator's own queue needs no call.
        """
        if self._allocation is None:
            raise ValueError("the buffer was already released")
        self._allocation.record_queue(_get_queue_address(queue))

    def release(self) -> None:
        """Return the buffer to its allocator now."""
        super().release()
        self._allocation = None

    # A sub-buffer keeps its parent's `cl_mem`, and has to keep the allocation too.
    def get_sub_region(self, origin: int, size: int, flags: int = 0) -> "Buffer":
        sub_buffer = cast("Buffer", super().get_sub_region(origin, size, flags))
        sub_buffer.__class__, sub_buffer._allocation = Buffer, self._allocation
        return sub_buffer

    def __getitem__(self, region: slice, /) -> "Buffer":
        # The base method passes on the parent buffer's `USE_HOST_PTR` flag, which OpenCL rejects.
        start, stop, step = region.indices(self.size)
        if step != 1 or stop <= start:
            raise ValueError(f"region is {region}, and must have at least 1 byte and a step of 1")
        return self.get_sub_region(start, stop - start)


class Allocator(_native.Allocator):
    """Allocates buffers for use on `queue` from one arena of host memory. Threads can share it.

    The arena commits `capacity_bytes` at once, and never exceeds it. With `None` it starts empty and grows.

    `allocator(size_bytes)` returns a `Buffer` with unspecified contents, or raises `MemoryError`. For
    0 bytes it returns `None`, as PyOpenCL's own allocators do.
    """

    def __new__(cls, queue: cl.CommandQueue, capacity_bytes: int | None = None) -> Self:
        if capacity_bytes is not None and capacity_bytes <= 0:
            raise ValueError(f"capacity_bytes is {capacity_bytes}: pass at least 1, or None to grow with use")
        return super().__new__(cls, _get_queue_address(queue), capacity_bytes, Buffer)


def _get_queue_address(queue: cl.CommandQueue) -> int:
    if not isinstance(queue, cl.CommandQueue):
        raise TypeError(f"queue is a {type(queue).__name__}, and must be a pyopencl.CommandQueue")
    return queue.int_ptr


def _track_images() -> None:
    """Record each buffer that an image is created from. PyOpenCL has no other hook for that."""
    original = vars(cl.ImageDescriptor)["buffer"]

    def set_buffer(descriptor: cl.ImageDescriptor, buffer: cl.MemoryObject | None) -> None:
        original.fset(descriptor, buffer)
        if isinstance(buffer, Buffer) and buffer._allocation is not None:
            buffer._allocation.record_derived_object()

    setattr(cl.ImageDescriptor, "buffer", property(original.fget, set_buffer))  # noqa: B010


_track_images()
