/* Enqueues the invalid launch that its argument names among valid ones, and prints each status. */
#include "common.h"

#define ELEMENT_COUNT 250000

static const char SOURCE[] = SET_SOURCE
    "kernel void lookup(constant uint *table, uint n) {}";

static void launch_overrun(Fixture fixture, cl_event blocking_event) {
    cl_kernel set = build_kernel(fixture, SOURCE, "set");
    cl_mem buffer = create_buffer(fixture, ELEMENT_COUNT * 4);
    printf("%d\n", launch_kernel(fixture, set, buffer, 1, ELEMENT_COUNT, blocking_event));
    printf("%d\n", launch_kernel(fixture, set, buffer, 1, ELEMENT_COUNT + 1, blocking_event));
    printf("%d\n", launch_kernel(fixture, set, buffer, 1, ELEMENT_COUNT, blocking_event));
    if (blocking_event)
        clSetUserEventStatus(blocking_event, CL_COMPLETE);
    clFinish(fixture.queue);
    clReleaseMemObject(buffer);
    /* With a capacity for only one buffer, this waits until the first is destroyed. */
    create_buffer(fixture, ELEMENT_COUNT * 4);
}

/* The buffer is never released. */
static void launch_blocked_overrun(Fixture fixture, int valid_launch_count) {
    cl_kernel set = build_kernel(fixture, SOURCE, "set");
    cl_mem buffer = create_buffer(fixture, ELEMENT_COUNT * 4);
    cl_event blocking_event = clCreateUserEvent(fixture.context, NULL);
    clRetainEvent(blocking_event);
    clReleaseEvent(blocking_event);
    printf("%d\n", launch_kernel(fixture, set, buffer, 1, ELEMENT_COUNT + 1, blocking_event));
    clSetUserEventStatus(blocking_event, CL_COMPLETE);
    for (int i = 0; i < valid_launch_count; i++)
        printf("%d\n", launch_kernel(fixture, set, buffer, 1, ELEMENT_COUNT, NULL));
    clFinish(fixture.queue);
}

static void launch_oversized_constant(Fixture fixture) {
    cl_ulong limit_bytes;
    clGetDeviceInfo(fixture.device, CL_DEVICE_MAX_CONSTANT_BUFFER_SIZE, sizeof limit_bytes, &limit_bytes, NULL);
    cl_kernel lookup = build_kernel(fixture, SOURCE, "lookup");
    /* Retains and releases the kernel, as a copy of a C++ wrapper does. */
    clRetainKernel(lookup);
    clReleaseKernel(lookup);
    printf("%d\n", launch_kernel(fixture, lookup, create_buffer(fixture, limit_bytes), 0, 1, NULL));
    printf("%d\n", launch_kernel(fixture, lookup, create_buffer(fixture, limit_bytes + 4), 0, 1, NULL));
    printf("%d\n", launch_kernel(fixture, lookup, create_buffer(fixture, 4), 0, 1, NULL));
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    Fixture fixture = create_fixture();
    if (strcmp(argv[1], "constant") == 0)
        launch_oversized_constant(fixture);
    else if (strcmp(argv[1], "blocked-overrun") == 0)
        launch_overrun(fixture, clCreateUserEvent(fixture.context, NULL));
    else if (strcmp(argv[1], "blocked-overrun-then-exit") == 0)
        launch_blocked_overrun(fixture, 0);
    else if (strcmp(argv[1], "blocked-overrun-then-launch") == 0)
        launch_blocked_overrun(fixture, 2);
    else {
        /* A released user event must not disable the checks, although it is incomplete. */
        clReleaseEvent(clCreateUserEvent(fixture.context, NULL));
        launch_overrun(fixture, NULL);
    }
}
