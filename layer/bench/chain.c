/* A chain of temporaries, each released as soon as the next is enqueued, with one wait at the end. */
#include "../tests/programs/common.h"
#include "bench.h"

#define BYTES (16 * MIB)
#define STEP_COUNT 100
#define SOURCE                                                                 \
    "kernel void transform(global uint *to, global const uint *from) {"        \
    "    size_t i = get_global_id(0);"                                         \
    "    to[i] = from[i] * 3 + i;"                                             \
    "}"

static cl_mem enqueue_step(Fixture fixture, cl_kernel kernel, cl_mem from) {
    cl_mem to = create_buffer(fixture, BYTES);
    size_t item_count = BYTES / 4;
    REQUIRE(clSetKernelArg(kernel, 0, sizeof to, &to) == CL_SUCCESS);
    REQUIRE(clSetKernelArg(kernel, 1, sizeof from, &from) == CL_SUCCESS);
    REQUIRE(clEnqueueNDRangeKernel(fixture.queue, kernel, 1, NULL, &item_count, NULL, 0, NULL, NULL) ==
            CL_SUCCESS);
    clReleaseMemObject(from);
    return to;
}

int main(void) {
    Fixture fixture = create_fixture();
    cl_kernel kernel = build_kernel(fixture, SOURCE, "transform");
    /* Some drivers compile at the first launch. Its input is kept: once glibc has freed a block this
       large, it takes the next from its heap, and a run without the layer would keep the whole chain resident. */
    cl_mem first = create_filled_buffer(fixture, BYTES);
    clRetainMemObject(first);
    cl_mem last = enqueue_step(fixture, kernel, first);
    REQUIRE(clFinish(fixture.queue) == CL_SUCCESS);

    double start_time = get_monotonic_seconds();
    for (int i = 0; i < STEP_COUNT; i++)
        last = enqueue_step(fixture, kernel, last);
    REQUIRE(clFinish(fixture.queue) == CL_SUCCESS);
    print_seconds_since(start_time);

    void *result = malloc(BYTES);
    REQUIRE(clEnqueueReadBuffer(fixture.queue, last, CL_TRUE, 0, BYTES, result, 0, NULL, NULL) ==
            CL_SUCCESS);
    print_digest("chain", result, BYTES);
}
