/* Fails unless equal buffers start at different offsets in their pages on a CPU device, and are
   page-aligned wherever a driver would otherwise copy them. */
#include "common.h"

int main(void) {
    Fixture fixture = create_fixture();
    cl_device_type type;
    clGetDeviceInfo(fixture.device, CL_DEVICE_TYPE, sizeof type, &type, NULL);
    int has_cache_coloring = type == CL_DEVICE_TYPE_CPU && !is_rusticl(fixture);
    size_t previous_offset = 0;
    for (int i = 0; i < 4; i++) {
        cl_mem buffer = create_filled_buffer(fixture, POOLED_BYTES);
        void *host = clEnqueueMapBuffer(fixture.queue, buffer, CL_TRUE, CL_MAP_READ, 0, 4, 0, NULL, NULL, NULL);
        size_t offset = (size_t)host % 4096;
        REQUIRE(host && (has_cache_coloring ? offset > previous_offset : offset == 0));
        previous_offset = offset;
    }
}
