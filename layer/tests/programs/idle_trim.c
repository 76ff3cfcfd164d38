/* Uses a large buffer, releases it, and waits for the resident size to fall again. */
#include "common.h"

int main(void) {
    Fixture fixture = create_fixture();
    /* The second round needs the layer to restart its trim thread. */
    for (int round = 0; round < 2; round++) {
        size_t baseline_bytes = get_resident_bytes();
        cl_mem buffer = create_filled_buffer(fixture, 128 * MIB);
        size_t peak_bytes = get_resident_bytes();
        REQUIRE(peak_bytes > baseline_bytes + 100 * MIB);
        clReleaseMemObject(buffer);
        while (get_resident_bytes() > peak_bytes - 120 * MIB)
            usleep(10000);
    }
}
