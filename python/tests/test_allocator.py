import gc
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest

import clarena

MIB = 1 << 20


@pytest.fixture
def queue():
    context = cl.create_some_context(interactive=False)
    print("device:", context.devices[0].name)
    return cl.CommandQueue(context)


def fill_buffer(queue, buffer, value, wait_for=None):
    cl.enqueue_fill_buffer(queue, buffer, np.uint32(value), 0, buffer.size, wait_for=wait_for)


def read_values(queue, buffer):
    values = np.empty(buffer.size // 4, np.uint32)
    cl.enqueue_copy(queue, values, buffer)
    return set(np.unique(values))


def complete_event(event):
    event.set_status(cl.command_execution_status.COMPLETE)


def test_arrays_use_and_return_memory(queue):
    allocator = clarena.Allocator(queue)
    data = np.arange(1024, dtype=np.int32)
    xs = cl_array.to_device(queue, data, allocator=allocator)
    for _ in range(50):
        xs = xs * 3 - xs - xs + 1
        queue.finish()
    assert (xs.get() == data + 50).all()
    assert isinstance(xs.data, cl.Buffer)
    statistics = allocator.get_statistics()
    assert (statistics.live_buffer_count, statistics.live_bytes) == (1, 4096)
    assert statistics.hit_count > 10 * statistics.miss_count
    del xs
    assert allocator.trim() >= 4096
    assert allocator.get_statistics().resident_bytes == 0


def test_full_arena_raises_memory_error(queue):
    allocator = clarena.Allocator(queue, capacity_bytes=MIB)
    half = allocator(MIB // 2)
    assert allocator.get_available_bytes() == MIB // 2
    with pytest.raises(MemoryError, match=r"1048576 bytes.*524288 bytes") as raised:
        allocator(MIB)
    assert ".rs:" not in str(raised.value)
    with pytest.raises(MemoryError, match="CL_DEVICE_MAX_MEM_ALLOC_SIZE"):
        allocator(1 << 62)
    with pytest.raises(MemoryError, match="size_bytes is 18446744073709551616"):
        allocator(1 << 64)
    half.release()
    assert allocator(MIB).size == MIB
    with pytest.raises(ValueError, match="already released"):
        half.record_queue(queue)


def test_collects_cycles_before_failing(queue):
    allocator = clarena.Allocator(queue, capacity_bytes=MIB)
    gc.disable()
    try:
        cycle = [allocator(MIB)]
        cycle.append(cycle)
        del cycle
        assert allocator(MIB).size == MIB
    finally:
        gc.enable()


def test_checks_arguments(queue):
    with pytest.raises(TypeError, match="queue is a Context"):
        clarena.Allocator(queue.context)
    with pytest.raises(ValueError, match="capacity_bytes is 0"):
        clarena.Allocator(queue, 0)
    with pytest.raises(MemoryError, match="free"):
        clarena.Allocator(queue, 1 << 60)
    allocator = clarena.Allocator(queue)
    with pytest.raises(ValueError, match="size_bytes is -1"):
        allocator(-1)
    with pytest.raises(ValueError, match="another OpenCL context"):
        allocator(64).record_queue(cl.CommandQueue(cl.Context([queue.device])))
    assert allocator(0) is None
    assert allocator(np.int64(64)).size == 64


@pytest.mark.parametrize(
    "derive", [lambda buffer: buffer.get_sub_region(4096, 4096), lambda buffer: buffer[4096:8192]]
)
def test_sub_buffer_keeps_allocation(queue, derive):
    allocator = clarena.Allocator(queue)
    part = derive(allocator(MIB))
    fill_buffer(queue, part, 1)
    fill_buffer(queue, allocator(MIB), 2)
    assert read_values(queue, part) == {1}
    assert allocator.get_statistics().live_bytes == MIB


def test_image_outlives_buffer(queue):
    if queue.device.name.startswith("zink"):
        pytest.skip("zink has no images over host memory")
    allocator = clarena.Allocator(queue)
    buffer = allocator(4096)
    fill_buffer(queue, buffer, 1)
    image_format = cl.ImageFormat(cl.channel_order.R, cl.channel_type.UNSIGNED_INT32)
    image = cl.create_image(queue.context, 0, image_format, shape=(1024,), buffer=buffer)
    del buffer
    fill_buffer(queue, allocator(4096), 2)
    pixels = np.empty(1024, np.uint32)
    cl._cl._enqueue_read_image(queue, image, (0,), (1024,), pixels)
    assert (pixels == 1).all()


def test_reuses_busy_buffer_on_same_queue(queue):
    if queue.device.platform.name == "rusticl":
        pytest.skip("rusticl does not count mappings, so a busy buffer may be mapped")
    allocator = clarena.Allocator(queue, capacity_bytes=MIB)
    blocking_event = cl.UserEvent(queue.context)
    try:
        for value in range(20):
            fill_buffer(queue, allocator(MIB), value, wait_for=[blocking_event])
    finally:
        complete_event(blocking_event)
    assert allocator.get_statistics().miss_count == 1


def test_mapped_array_outlives_buffer(queue):
    allocator = clarena.Allocator(queue, capacity_bytes=2 * MIB)
    view = cl_array.to_device(queue, np.ones(MIB // 4, np.uint32), allocator=allocator).map_to_host()
    second = allocator(MIB)
    fill_buffer(queue, second, 2)
    queue.finish()
    assert (view == 1).all()
    with pytest.raises(MemoryError, match="withheld"):
        allocator(MIB)
    del view
    assert allocator(MIB).size == MIB


def test_keeps_buffer_for_recorded_queue(queue):
    allocator = clarena.Allocator(queue)
    other, blocking_event = cl.CommandQueue(queue.context), cl.UserEvent(queue.context)
    first = allocator(MIB)
    first.record_queue(other)
    fill_buffer(other, first, 1, wait_for=[blocking_event])
    del first
    second = allocator(MIB)
    fill_buffer(queue, second, 2)
    queue.finish()
    complete_event(blocking_event)
    other.finish()
    assert read_values(queue, second) == {2}


@pytest.mark.parametrize("is_shutdown", [False, True])
def test_releases_gil_while_waiting(queue, is_shutdown):
    allocator = clarena.Allocator(queue, capacity_bytes=MIB)
    blocking_event = cl.UserEvent(queue.context)
    fill_buffer(queue, allocator(MIB), 1, wait_for=[blocking_event])
    timer = threading.Timer(0.1, complete_event, [blocking_event])
    start_time = time.monotonic()
    timer.start()
    if is_shutdown:
        del allocator
    else:
        allocator(MIB // 2)
    # With the GIL held, the wait would run into its timeout of 30 seconds.
    assert 0.1 <= time.monotonic() - start_time < 20
    timer.join()


def test_buffer_outlives_allocator(queue):
    buffer = clarena.Allocator(queue)(MIB)
    fill_buffer(queue, buffer, 7)
    assert read_values(queue, buffer) == {7}


def test_exits_cleanly_with_live_buffers_and_no_system_loader():
    script = """
import numpy, pyopencl, pyopencl.array, clarena
queue = pyopencl.CommandQueue(pyopencl.create_some_context(interactive=False))
xs = pyopencl.array.to_device(queue, numpy.ones(1000, numpy.int32), allocator=clarena.Allocator(queue))
assert (xs + xs).get().sum() == 2000
print(open("/proc/self/maps").read())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    loaders = {line.split()[-1] for line in result.stdout.splitlines() if "/libOpenCL" in line}
    assert len(loaders) == 1 and "pyopencl" in loaders.pop()
    assert "OPENCL_DYLIB_PATH" not in os.environ
