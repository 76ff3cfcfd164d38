/* Releases the input of a kernel that a user event blocks, and creates another buffer with other
   contents. With `queue-first`, the queue is released before the input. */
#include "common.h"

#define ITEM_COUNT 256

int main(int argc, char **argv) {
    Fixture fixture = create_fixture();
    int is_queue_first = argc > 1 && strcmp(argv[1], "queue-first") == 0;
    cl_kernel copy = build_kernel(fixture,
                                  "kernel void copy(global const uint *from, global uint *to) {"
                                  "    to[get_global_id(0)] = from[get_global_id(0) * 997];"
                                  "}",
                                  "copy");
    static cl_uint ones[POOLED_BYTES / 4], twos[POOLED_BYTES / 4];
    for (size_t i = 0; i < POOLED_BYTES / 4; i++)
        ones[i] = 1, twos[i] = 2;
    for (int round = 0; round < 5; round++) {
        cl_command_queue queue = clCreateCommandQueue(fixture.context, fixture.device, 0, NULL);
        cl_mem input = clCreateBuffer(fixture.context, CL_MEM_COPY_HOST_PTR, POOLED_BYTES, ones, NULL);
        cl_mem output = create_buffer(fixture, 4 * ITEM_COUNT);
        size_t item_count = ITEM_COUNT;
        cl_event kernel_event, blocking_event = clCreateUserEvent(fixture.context, NULL);
        clSetKernelArg(copy, 0, sizeof input, &input);
        clSetKernelArg(copy, 1, sizeof output, &output);
        REQUIRE(clEnqueueNDRangeKernel(queue, copy, 1, NULL, &item_count, NULL, 1, &blocking_event, &kernel_event) ==
                CL_SUCCESS);
        if (is_queue_first)
            clReleaseCommandQueue(queue);
        clReleaseMemObject(input);
        if (!is_queue_first)
            clFlush(queue);
        cl_mem next_buffer = clCreateBuffer(fixture.context, CL_MEM_COPY_HOST_PTR, POOLED_BYTES, twos, NULL);
        REQUIRE(clSetUserEventStatus(blocking_event, CL_COMPLETE) == CL_SUCCESS);
        REQUIRE(clWaitForEvents(1, &kernel_event) == CL_SUCCESS);
        for (size_t i = 0; i < ITEM_COUNT; i++)
            REQUIRE(read_element(fixture, output, i) == 1);
        clReleaseMemObject(next_buffer);
    }
}
