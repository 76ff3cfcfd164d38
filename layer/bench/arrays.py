"""Prints the seconds that PyOpenCL takes for arithmetic on 16 Mi floats, with no memory pool."""

import sys
import time

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array

LENGTH = 16 << 20
STEP_COUNT = 2


def run_step(a: cl_array.Array, b: cl_array.Array) -> cl_array.Array:
    """Each operator allocates its result."""
    result = (a + b) * a - b
    result.finish()
    return result


def main() -> None:
    context = cl.create_some_context(interactive=False)
    queue = cl.CommandQueue(context)
    a, b = (cl_array.to_device(queue, np.full(LENGTH, x, np.float32)) for x in (2, 3))
    result = run_step(a, b)  # Builds the kernels.

    start = time.perf_counter()
    for _ in range(STEP_COUNT):
        result = run_step(a, b)
    print("seconds", time.perf_counter() - start, file=sys.stderr)
    assert (result.get() == 7).all()


if __name__ == "__main__":
    main()
