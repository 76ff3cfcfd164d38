"""Doubles a PyOpenCL array in an arena, and copies nothing."""

import numpy as np
import pyopencl as cl
import pyopencl.array

import clarena

queue = cl.CommandQueue(cl.create_some_context(interactive=False))
allocator = clarena.Allocator(queue)

numbers = cl.array.empty(queue, 1000, np.int32, allocator=allocator)
view = numbers.map_to_host()
with view.base:  # unmaps the buffer at the end of the block
    view[:] = 21

doubled = numbers + numbers  # the result has the allocator of the left operand
view = doubled.map_to_host()  # waits for the kernel
with view.base:
    print(view[-1])  # 42
