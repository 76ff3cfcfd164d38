/* Adds 1 to new buffers that reuse the same pages, and expects 1 in each. */
#include "common.h"

int main(void) {
    Fixture fixture = create_fixture();
    cl_kernel add = build_kernel(
        fixture, "kernel void add(global uint *words, uint value) { words[get_global_id(0)] += value; }", "add");
    static cl_uint actual[(POOLED_BYTES + MIB) / 4];
    for (size_t round = 0; round < 8; round++) {
        /* Every other round leaves half of its pages untouched. */
        size_t bytes = sizeof actual - round * 1024, item_count = bytes / (round % 2 ? 4 : 8);
        cl_mem buffer = create_buffer(fixture, bytes);
        REQUIRE(launch_kernel(fixture, add, buffer, 1, item_count, NULL) == CL_SUCCESS);
        REQUIRE(clEnqueueReadBuffer(fixture.queue, buffer, CL_TRUE, 0, 4 * item_count, actual, 0, NULL, NULL) ==
                CL_SUCCESS);
        for (size_t i = 0; i < item_count; i++)
            REQUIRE(actual[i] == 1);
        clReleaseMemObject(buffer);
    }
}
