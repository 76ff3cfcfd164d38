/* Mesa 26's lavapipe runs a loop's load once more after its last iteration: past the end, or here from null. */
#include "common.h"

int main(void) {
    cl_kernel triple = build_kernel("kernel void triple(global uint *words, uint count) {"
                                    "    for (uint i = 0; i < count; i++) words[i] *= 3;"
                                    "}",
                                    "triple");
    size_t item_count = 1;
    cl_uint count = 0;
    clSetKernelArg(triple, 0, sizeof(cl_mem), NULL);
    clSetKernelArg(triple, 1, sizeof count, &count);
    clEnqueueNDRangeKernel(queue, triple, 1, NULL, &item_count, NULL, 0, NULL, NULL);
    clFinish(queue);
    puts("no crash");
}
