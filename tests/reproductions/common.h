/* Plain C reproductions of driver bugs. Each prints its result, and fails or crashes if the driver has the bug.
   Build one with `cc NAME.c -lOpenCL`. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static cl_device_id device;
static cl_context context;
static cl_command_queue queue;

/* Opens the first device, and builds the kernel `name` of `source`. */
static cl_kernel build_kernel(const char *source, const char *name) {
    cl_platform_id platform;
    char device_name[256] = "";
    clGetPlatformIDs(1, &platform, NULL);
    clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL);
    clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof device_name, device_name, NULL);
    printf("device: %s\n", device_name);
    fflush(stdout);
    context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    queue = clCreateCommandQueue(context, device, 0, NULL);
    cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
    clBuildProgram(program, 0, NULL, "", NULL, NULL);
    return clCreateKernel(program, name, NULL);
}
