from typing import Literal, Self, SupportsIndex, final, overload

from typing_extensions import disjoint_base

from clarena import Buffer

__all__ = ["Allocation", "Allocator", "Statistics", "load_opencl"]

def load_opencl() -> None: ...

@disjoint_base
class Allocator:
    def __new__(cls, queue_address: int, capacity_bytes: int | None, buffer_class: type[Buffer]) -> Self: ...
    @overload
    def __call__(self, size_bytes: Literal[0]) -> None: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, size_bytes: SupportsIndex) -> Buffer: ...
    def trim(self) -> int: ...
    def get_available_bytes(self) -> int: ...
    def is_zero_copy(self) -> bool: ...
    def get_statistics(self) -> Statistics: ...

@final
class Allocation:
    def record_derived_object(self) -> None: ...
    def record_queue(self, queue_address: int) -> None: ...

@final
class Statistics:
    """How an allocator's memory is used."""

    @property
    def capacity_bytes(self) -> int:
        """The maximum memory that the arena can commit."""
    @property
    def resident_bytes(self) -> int:
        """The memory that is committed now."""
    @property
    def live_bytes(self) -> int:
        """The total size of the live buffers."""
    @property
    def live_buffer_count(self) -> int:
        """The number of live buffers."""
    @property
    def peak_bytes(self) -> int:
        """The maximum of `live_bytes` so far."""
    @property
    def pending_bytes(self) -> int:
        """Freed buffers that wait for the device or the driver. They count as free."""
    @property
    def cached_bytes(self) -> int:
        """Freed buffers that are kept for the next request of their size. They count as free."""
    @property
    def withheld_bytes(self) -> int:
        """Freed buffers that a mapped array still uses, or whose commands have failed or timed out."""
    @property
    def hit_count(self) -> int:
        """The number of requests that reused an existing `cl_mem`."""
    @property
    def miss_count(self) -> int:
        """The number of requests that created a `cl_mem`."""
