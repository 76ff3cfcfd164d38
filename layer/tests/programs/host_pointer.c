/* Creates two CL_MEM_USE_HOST_PTR buffers. Its argument is their offset from a page boundary. */
#include "common.h"

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    Fixture fixture = create_fixture();
    for (int i = 0; i < 2; i++) {
        char *expected = (char *)aligned_alloc(4096, 2 * MIB) + atoi(argv[1]), *actual;
        cl_mem buffer = clCreateBuffer(fixture.context, CL_MEM_USE_HOST_PTR, MIB, expected, NULL);
        REQUIRE(clGetMemObjectInfo(buffer, CL_MEM_HOST_PTR, sizeof actual, &actual, NULL) == CL_SUCCESS);
        REQUIRE(actual == expected);
    }
    create_filled_buffer(fixture, POOLED_BYTES);
}
