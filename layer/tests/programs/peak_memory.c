/* Prints the MiB added to the peak resident size by a large buffer that is barely touched, and by
   temporaries that are all enqueued at once. */
#include "common.h"

static size_t get_peak_resident_bytes(void) {
    size_t kib = 0;
    char line[256];
    FILE *file = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, file))
        sscanf(line, "VmHWM: %zu", &kib);
    fclose(file);
    return kib * 1024;
}

/* PoCL 7 runs all callbacks on one thread, which a loaded machine can delay while kernels run. */
static void CL_CALLBACK delay_callbacks(cl_event event, cl_int status, void *data) {
    usleep(50000);
}

int main(void) {
    Fixture fixture = create_fixture();
    cl_kernel set = build_kernel(fixture, SET_SOURCE, "set");
    size_t bytes = 16 * MIB;
    cl_mem first = create_buffer(fixture, bytes);
    REQUIRE(launch_kernel(fixture, set, first, 1, bytes / 4, NULL) == CL_SUCCESS);
    REQUIRE(read_element(fixture, first, 0) == 1);
    size_t baseline_bytes = get_peak_resident_bytes();

    cl_device_type type;
    REQUIRE(clGetDeviceInfo(fixture.device, CL_DEVICE_TYPE, sizeof type, &type, NULL) == CL_SUCCESS);
    for (int round = 0; round < 2; round++) {
        /* A GPU's driver pins every page of a buffer. */
        cl_mem large = create_buffer(fixture, type & CL_DEVICE_TYPE_CPU ? 512 * MIB : bytes);
        fill_buffer(fixture, large, 4000, 7);
        clReleaseMemObject(large);
    }
    /* The callback of a marker that is already complete would run on this thread. */
    cl_event marker, start_event = clCreateUserEvent(fixture.context, NULL);
    REQUIRE(clEnqueueMarkerWithWaitList(fixture.queue, 1, &start_event, &marker) == CL_SUCCESS);
    REQUIRE(clSetEventCallback(marker, CL_COMPLETE, delay_callbacks, NULL) == CL_SUCCESS);
    REQUIRE(clSetUserEventStatus(start_event, CL_COMPLETE) == CL_SUCCESS);
    for (int i = 0; i < 40; i++) {
        cl_mem temporary = create_buffer(fixture, bytes);
        REQUIRE(launch_kernel(fixture, set, temporary, 1, bytes / 4, NULL) == CL_SUCCESS);
        clReleaseMemObject(temporary);
    }
    REQUIRE(clFinish(fixture.queue) == CL_SUCCESS);
    fprintf(stderr, "device type: %s\n", type & CL_DEVICE_TYPE_CPU ? "CPU" : "GPU");
    printf("%zu\n", (get_peak_resident_bytes() - baseline_bytes) / MIB);
}
