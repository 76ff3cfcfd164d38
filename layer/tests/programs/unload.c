/* Closes the loader while the layer holds a released buffer, and then opens it again. */
#include <dlfcn.h>

#include "common.h"

#define CALL(name) ((__typeof__(&name))dlsym(loader, #name))

int main(void) {
    for (int round = 0; round < 2; round++) {
        void *loader = dlopen("libOpenCL.so.1", RTLD_NOW);
        cl_platform_id platform;
        cl_device_id device;
        REQUIRE(CALL(clGetPlatformIDs)(1, &platform, NULL) == CL_SUCCESS);
        REQUIRE(CALL(clGetDeviceIDs)(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL) == CL_SUCCESS);
        cl_context context = CALL(clCreateContext)(NULL, 1, &device, NULL, NULL, NULL);
        cl_command_queue queue = CALL(clCreateCommandQueue)(context, device, 0, NULL);
        cl_mem buffer = CALL(clCreateBuffer)(context, CL_MEM_READ_WRITE, 16 * POOLED_BYTES, NULL, NULL);
        REQUIRE(CALL(clEnqueueFillBuffer)(queue, buffer, &round, sizeof round, 0, 16 * POOLED_BYTES, 0, NULL,
                                          NULL) == CL_SUCCESS);
        CALL(clReleaseMemObject)(buffer);
        dlclose(loader);
        sleep(1);
    }
}
