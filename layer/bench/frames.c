/* frames KIB COUNT: creates a buffer for each frame, copies in, runs a kernel and copies out.
   The time includes the first frame. */
#include "../tests/programs/common.h"
#include "bench.h"

static void process_frame(Fixture fixture, cl_kernel add, cl_mem buffer, cl_uint *pixels, size_t bytes) {
    REQUIRE(clEnqueueWriteBuffer(fixture.queue, buffer, CL_FALSE, 0, bytes, pixels, 0, NULL, NULL) ==
            CL_SUCCESS);
    REQUIRE(launch_kernel(fixture, add, buffer, 1, bytes / 4, NULL) == CL_SUCCESS);
    REQUIRE(clEnqueueReadBuffer(fixture.queue, buffer, CL_TRUE, 0, bytes, pixels, 0, NULL, NULL) ==
            CL_SUCCESS);
    clReleaseMemObject(buffer);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    size_t bytes = strtoul(argv[1], NULL, 10) * 1024;
    cl_uint frame_count = atoi(argv[2]), *pixels = calloc(bytes, 1), *warm_up_memory = calloc(bytes, 1);
    Fixture fixture = create_fixture();
    cl_kernel add =
        build_kernel(fixture, "kernel void add(global uint *xs, uint n) { xs[get_global_id(0)] += n; }", "add");
    /* Some drivers compile at the first launch. The layer does not pool this kind of buffer. */
    cl_mem warm_up_buffer = clCreateBuffer(fixture.context, CL_MEM_USE_HOST_PTR, bytes, warm_up_memory, NULL);
    process_frame(fixture, add, warm_up_buffer, pixels, bytes);

    double start_time = get_monotonic_seconds();
    for (cl_uint i = 0; i < frame_count; i++)
        process_frame(fixture, add, create_buffer(fixture, bytes), pixels, bytes);
    print_seconds_since(start_time);
    REQUIRE(pixels[0] == frame_count + 1 && pixels[bytes / 4 - 1] == frame_count + 1);
}
