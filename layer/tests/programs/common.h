/* Helpers for the test programs, which use only the OpenCL API. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
/* The smallest size that the layer pools by default. */
#define POOLED_BYTES (8 * MIB)

#define REQUIRE(condition)                                                     \
    do {                                                                       \
        if (!(condition)) {                                                    \
            fprintf(stderr, "line %d: expected %s\n", __LINE__, #condition);   \
            exit(1);                                                           \
        }                                                                      \
    } while (0)

typedef struct {
    cl_device_id device;
    cl_context context;
    cl_command_queue queue;
} Fixture;

/* Uses the first device of the first platform that has one. */
static inline Fixture create_fixture(void) {
    Fixture fixture = {0};
    cl_platform_id platforms[8];
    cl_uint platform_count = 0;
    REQUIRE(clGetPlatformIDs(8, platforms, &platform_count) == CL_SUCCESS);
    for (cl_uint i = 0; i < platform_count && i < 8 && !fixture.device; i++)
        clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_ALL, 1, &fixture.device, NULL);
    REQUIRE(fixture.context = clCreateContext(NULL, 1, &fixture.device, NULL, NULL, NULL));
    REQUIRE(fixture.queue = clCreateCommandQueue(fixture.context, fixture.device, 0, NULL));
    return fixture;
}

static inline int is_rusticl(Fixture fixture) {
    cl_platform_id platform;
    char name[256] = "";
    clGetDeviceInfo(fixture.device, CL_DEVICE_PLATFORM, sizeof platform, &platform, NULL);
    clGetPlatformInfo(platform, CL_PLATFORM_NAME, sizeof name, name, NULL);
    return strcmp(name, "rusticl") == 0;
}

static inline cl_kernel build_kernel(Fixture fixture, const char *source, const char *name) {
    cl_program program = clCreateProgramWithSource(fixture.context, 1, &source, NULL, NULL);
    REQUIRE(clBuildProgram(program, 0, NULL, "-cl-kernel-arg-info", NULL, NULL) == CL_SUCCESS);
    cl_kernel kernel = clCreateKernel(program, name, NULL);
    REQUIRE(kernel);
    clReleaseProgram(program);
    return kernel;
}

/* Enqueues a kernel that takes a buffer and a uint. It waits for `blocking_event` unless that is null. */
static inline cl_int launch_kernel(Fixture fixture, cl_kernel kernel, cl_mem buffer, cl_uint value, size_t item_count,
                                   cl_event blocking_event) {
    REQUIRE(clSetKernelArg(kernel, 0, sizeof buffer, &buffer) == CL_SUCCESS);
    REQUIRE(clSetKernelArg(kernel, 1, sizeof value, &value) == CL_SUCCESS);
    return clEnqueueNDRangeKernel(fixture.queue, kernel, 1, NULL, &item_count, NULL, blocking_event != NULL,
                                  blocking_event ? &blocking_event : NULL, NULL);
}

static inline cl_mem create_buffer(Fixture fixture, size_t bytes) {
    cl_mem buffer = clCreateBuffer(fixture.context, CL_MEM_READ_WRITE, bytes, NULL, NULL);
    REQUIRE(buffer);
    return buffer;
}

static inline cl_mem_flags get_flags(cl_mem mem) {
    cl_mem_flags flags;
    REQUIRE(clGetMemObjectInfo(mem, CL_MEM_FLAGS, sizeof flags, &flags, NULL) == CL_SUCCESS);
    return flags;
}

static inline void fill_buffer(Fixture fixture, cl_mem buffer, size_t bytes, cl_uint value) {
    REQUIRE(clEnqueueFillBuffer(fixture.queue, buffer, &value, sizeof value, 0, bytes, 0, NULL, NULL) ==
            CL_SUCCESS);
    REQUIRE(clFinish(fixture.queue) == CL_SUCCESS);
}

static inline cl_uint read_element(Fixture fixture, cl_mem buffer, size_t index) {
    cl_uint value = 0;
    REQUIRE(clEnqueueReadBuffer(fixture.queue, buffer, CL_TRUE, index * sizeof value, sizeof value,
                                &value, 0, NULL, NULL) == CL_SUCCESS);
    return value;
}

/* Creates a buffer, and has the device write all its pages. */
static inline cl_mem create_filled_buffer(Fixture fixture, size_t bytes) {
    cl_mem buffer = create_buffer(fixture, bytes);
    fill_buffer(fixture, buffer, bytes, 7);
    REQUIRE(read_element(fixture, buffer, bytes / 4 - 1) == 7);
    return buffer;
}

static inline size_t get_resident_bytes(void) {
    size_t page_count = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    REQUIRE(file && fscanf(file, "%*u %zu", &page_count) == 1);
    fclose(file);
    return page_count * sysconf(_SC_PAGESIZE);
}

#define SET_SOURCE "kernel void set(global uint *words, uint value) { words[get_global_id(0)] = value; }"
