/* Prints the MiB that become resident when a kernel writes one word in each MiB of a large buffer. */
#include "common.h"

int main(void) {
    Fixture fixture = create_fixture();
    cl_kernel touch = build_kernel(
        fixture, "kernel void touch(global uint *words, uint stride) { words[get_global_id(0) * stride] = stride; }",
        "touch");
    cl_mem dense = create_filled_buffer(fixture, POOLED_BYTES);
    REQUIRE(launch_kernel(fixture, touch, dense, 1, 256, NULL) == CL_SUCCESS && read_element(fixture, dense, 1) == 1);
    clReleaseMemObject(dense);
    size_t baseline_bytes = get_resident_bytes(), peak_bytes = baseline_bytes;
    for (int round = 0; round < 3; round++) {
        cl_mem sparse = create_buffer(fixture, 256 * MIB);
        REQUIRE(launch_kernel(fixture, touch, sparse, MIB / 4, 256, NULL) == CL_SUCCESS);
        REQUIRE(read_element(fixture, sparse, MIB / 4) == MIB / 4);
        peak_bytes = get_resident_bytes() > peak_bytes ? get_resident_bytes() : peak_bytes;
        clReleaseMemObject(sparse);
    }
    printf("%zu\n", (peak_bytes - baseline_bytes) / MIB);
}
