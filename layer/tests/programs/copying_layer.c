/* A layer that makes any device keep a copy of host memory, as a discrete GPU does. */
#include "test_layer.h"

static cl_mem create_copied_buffer(cl_context context, cl_mem_flags flags, size_t size, void *host,
                                   cl_int *status) {
    if (flags & CL_MEM_USE_HOST_PTR)
        flags ^= CL_MEM_USE_HOST_PTR | CL_MEM_COPY_HOST_PTR;
    return next->clCreateBuffer(context, flags, size, host, status);
}

static void install_hooks(void) {
    table.clCreateBuffer = create_copied_buffer;
}
