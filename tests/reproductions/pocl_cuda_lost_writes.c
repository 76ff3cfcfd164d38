/* PoCL's CUDA device uploads a host pointer's bytes at each kernel's submission, over what the previous
   kernel wrote, if the GPU cannot register read-only host memory. */
#include "common.h"
#include <unistd.h>

int main(void) {
    cl_kernel add = build_kernel("kernel void add(global uint *words) { words[get_global_id(0)] += 1; }", "add");
    size_t count = 1024, bytes = count * sizeof(cl_uint);
    void *host = memset(aligned_alloc(4096, bytes), 0, bytes);
    cl_mem buffer = clCreateBuffer(context, CL_MEM_USE_HOST_PTR, bytes, host, NULL);
    clSetKernelArg(add, 0, sizeof buffer, &buffer);
    for (int i = 0; i < 100; i++) {
        clEnqueueNDRangeKernel(queue, add, 1, NULL, &count, NULL, 0, NULL, NULL);
        usleep(1000); /* The kernel completes before the next submission. */
    }
    cl_uint sum = 0;
    clEnqueueReadBuffer(queue, buffer, CL_TRUE, 0, sizeof sum, &sum, 0, NULL, NULL);
    printf("100 increments gave %u\n", sum);
    return sum != 100;
}
