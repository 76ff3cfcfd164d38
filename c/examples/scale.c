/* Scales 1,000 floats in a buffer from an arena, and copies nothing. */
#define CL_TARGET_OPENCL_VERSION 120
#include <clarena.h>
#include <stdio.h>

int main(void) {
    cl_platform_id platform;
    cl_device_id device;
    if (clGetPlatformIDs(1, &platform, NULL) || clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL))
        return fputs("there is no OpenCL device\n", stderr), 1;
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
    const char *source = "kernel void scale(global float *xs) { xs[get_global_id(0)] *= 2; }";
    cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
    clBuildProgram(program, 1, &device, NULL, NULL, NULL);
    cl_kernel kernel = clCreateKernel(program, "scale", NULL);

    size_t count = 1000, size_bytes = count * sizeof(float);
    clarena_arena arena = clarena_create_arena(context, queue, 0, NULL);
    cl_mem buffer = arena ? clarena_create_buffer(arena, 0, size_bytes, NULL) : NULL;
    if (!buffer)
        return fprintf(stderr, "%s\n", clarena_get_last_error()), 1;

    float *xs = clEnqueueMapBuffer(queue, buffer, CL_TRUE, CL_MAP_WRITE, 0, size_bytes, 0, NULL, NULL, NULL);
    for (size_t i = 0; i < count; i++)
        xs[i] = 21;
    clEnqueueUnmapMemObject(queue, buffer, xs, 0, NULL, NULL);
    clSetKernelArg(kernel, 0, sizeof buffer, &buffer);
    clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &count, NULL, 0, NULL, NULL);
    xs = clEnqueueMapBuffer(queue, buffer, CL_TRUE, CL_MAP_READ, 0, size_bytes, 0, NULL, NULL, NULL);
    printf("%g\n", xs[count - 1]); /* 42 */
    clEnqueueUnmapMemObject(queue, buffer, xs, 0, NULL, NULL);

    clarena_release_buffer(buffer); /* in place of clReleaseMemObject */
    clarena_release_arena(arena);
    clReleaseKernel(kernel);
    clReleaseProgram(program);
    clReleaseCommandQueue(queue);
    clReleaseContext(context);
}
