/* Releases the input of a running kernel while an unrelated user event is incomplete, and creates
   another buffer with other contents. With `extension`, the queue is from cl_khr_create_command_queue. */
#include "common.h"

typedef cl_command_queue(CL_API_CALL *CreateQueue)(cl_context, cl_device_id, const void *, cl_int *);

static CreateQueue find_extension(Fixture fixture) {
    cl_platform_id platform;
    clGetDeviceInfo(fixture.device, CL_DEVICE_PLATFORM, sizeof platform, &platform, NULL);
    return clGetExtensionFunctionAddressForPlatform(platform, "clCreateCommandQueueWithPropertiesKHR");
}

int main(int argc, char **argv) {
    Fixture fixture = create_fixture();
    CreateQueue create_queue = argc > 1 && strcmp(argv[1], "extension") == 0 ? find_extension(fixture) : NULL;
    puts(create_queue ? "extension" : "core");
    if (create_queue)
        REQUIRE(fixture.queue = create_queue(fixture.context, fixture.device, NULL, NULL));
    cl_kernel copy = build_kernel(fixture,
                                  "kernel void copy(global const volatile uint *from, global uint *to) {"
                                  "    uint maximum = 0;"
                                  "    for (uint i = 0; i < 10000; i++)"
                                  "        maximum = max(maximum, from[i]);"
                                  "    to[get_global_id(0)] = maximum;"
                                  "}",
                                  "copy");
    static cl_uint ones[POOLED_BYTES / 4], twos[POOLED_BYTES / 4];
    for (size_t i = 0; i < POOLED_BYTES / 4; i++)
        ones[i] = 1, twos[i] = 2;
    cl_event unrelated_event = clCreateUserEvent(fixture.context, NULL);
    size_t item_count = 16384;
    for (int round = 0; round < 3; round++) {
        cl_mem input = clCreateBuffer(fixture.context, CL_MEM_COPY_HOST_PTR, POOLED_BYTES, ones, NULL);
        cl_mem output = create_buffer(fixture, 4 * item_count);
        clSetKernelArg(copy, 0, sizeof input, &input);
        clSetKernelArg(copy, 1, sizeof output, &output);
        REQUIRE(clEnqueueNDRangeKernel(fixture.queue, copy, 1, NULL, &item_count, NULL, 0, NULL, NULL) == CL_SUCCESS);
        clReleaseMemObject(input);
        clFlush(fixture.queue);
        usleep(20000);
        cl_mem next_buffer = clCreateBuffer(fixture.context, CL_MEM_COPY_HOST_PTR, POOLED_BYTES, twos, NULL);
        REQUIRE(read_element(fixture, output, item_count - 1) == 1);
        clReleaseMemObject(next_buffer);
    }
    REQUIRE(clSetUserEventStatus(unrelated_event, CL_COMPLETE) == CL_SUCCESS);
}
