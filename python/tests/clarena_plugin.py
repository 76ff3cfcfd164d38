"""A pytest plugin that gives every array in PyOpenCL's own tests this allocator in place of PyOpenCL's."""

import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools as cl_tools
import pytest

import clarena

allocation_count = 0


@pytest.fixture(autouse=True)
def use_clarena(monkeypatch):
    global allocation_count
    allocators = {}
    initialize = cl_array.Array.__init__

    def get_allocator(queue):
        if queue not in allocators:
            allocators[queue] = clarena.Allocator(queue)
        return allocators[queue]

    def initialize_with_allocator(array, cq, shape, dtype, order="C", allocator=None, *args, **kwargs):
        queue = kwargs.get("_queue", cq)
        if allocator is None and isinstance(queue, cl.CommandQueue):
            allocator = get_allocator(queue)
        initialize(array, cq, shape, dtype, order, allocator, *args, **kwargs)

    monkeypatch.setattr(cl_array.Array, "__init__", initialize_with_allocator)
    monkeypatch.setattr(cl_tools, "ImmediateAllocator", get_allocator)
    monkeypatch.setattr(cl_tools, "MemoryPool", lambda allocator: allocator)
    yield
    for allocator in allocators.values():
        statistics = allocator.get_statistics()
        allocation_count += statistics.hit_count + statistics.miss_count


def pytest_sessionfinish():
    print(f"\nclarena allocated {allocation_count} buffers")
