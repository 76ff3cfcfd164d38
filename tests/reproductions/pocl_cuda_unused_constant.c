/* PoCL's CUDA device copies a __constant argument to a null pointer, and aborts, if no kernel of the program
   reads such an argument. */
#include "common.h"

int main(void) {
    cl_kernel ignore = build_kernel("kernel void ignore(constant uint *table) {}", "ignore");
    size_t item_count = 1;
    cl_mem table = clCreateBuffer(context, CL_MEM_READ_ONLY, 4096, NULL, NULL);
    clSetKernelArg(ignore, 0, sizeof table, &table);
    clEnqueueNDRangeKernel(queue, ignore, 1, NULL, &item_count, NULL, 0, NULL, NULL);
    clFinish(queue);
    puts("no crash");
}
