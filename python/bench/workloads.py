"""workloads.py WORKLOAD ALLOCATOR: logs the seconds of one step, and the memory before the first."""

import random
import resource
import sys
import time
from collections.abc import Callable

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools as cl_tools

import clarena

MIB = 1 << 20
SOURCE = """kernel void invert(global const uint *source, global uint *target) {
    target[get_global_id(0)] = ~source[get_global_id(0)];
}"""

Allocator = Callable[[int], cl.MemoryObjectHolder]
Step = Callable[[], None]


def create_frame_step(queue: cl.CommandQueue, allocator: Allocator) -> Step:
    """The host writes a frame of 8 to 96 MiB, a kernel makes another from it, and the host reads that."""
    kernel, sizes = cl.Kernel(cl.Program(queue.context, SOURCE).build(), "invert"), random.Random(1)

    def process_frame() -> None:
        length = sizes.randrange(8 * MIB, 96 * MIB, 4096) // 4
        source, target = allocator(4 * length), allocator(4 * length)
        flags = cl.map_flags.WRITE_INVALIDATE_REGION
        pixels, _ = cl.enqueue_map_buffer(queue, source, flags, 0, (length,), np.uint32)
        with pixels.base:
            pixels.fill(length)
        kernel(queue, (length,), (256,), source, target)
        pixels, _ = cl.enqueue_map_buffer(queue, target, cl.map_flags.READ, 0, (length,), np.uint32)
        with pixels.base:
            assert (pixels[::1024] == ~np.uint32(length)).all()

    return process_frame


def create_array_step(queue: cl.CommandQueue, allocator: Allocator, size_bytes: int) -> Step:
    """Three operations, each of which allocates its result."""
    xs = cl_array.zeros(queue, size_bytes // 4, np.float32, allocator=allocator)

    def evaluate_expression() -> None:
        nonlocal xs
        xs = xs * xs + xs - 1

    return evaluate_expression


def main() -> None:
    workload, allocator_name = sys.argv[1:]
    queue = cl.CommandQueue(cl.create_some_context(interactive=False))
    if allocator_name == "clarena":
        allocator: Allocator = clarena.Allocator(queue)
    else:
        flags = cl.mem_flags.READ_WRITE | (cl.mem_flags.ALLOC_HOST_PTR if "frames" in workload else 0)
        allocator = cl_tools.MemoryPool(cl_tools.ImmediateAllocator(queue, flags))
    create_step, warm_up_count, step_count = {
        "frames": (lambda: create_frame_step(queue, allocator), 1, 50),
        "settled-frames": (lambda: create_frame_step(queue, allocator), 200, 50),
        "arrays-4KiB": (lambda: create_array_step(queue, allocator, 4096), 100, 5000),
        "arrays-64MiB": (lambda: create_array_step(queue, allocator, 64 * MIB), 2, 6),
    }[workload]
    step = create_step()
    print("baseline_kib", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=sys.stderr)

    def time_steps(count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(count):
            step()
        queue.finish()
        return (time.perf_counter() - start_time) / count

    time_steps(warm_up_count)
    print("seconds", time_steps(step_count), file=sys.stderr)


if __name__ == "__main__":
    main()
