/* Fragments 2 GiB of address space, as a 32-bit program has, and then requests large buffers. */
#include "common.h"
#include <sys/mman.h>
#include <sys/resource.h>

static void *reserve_addresses(size_t bytes) {
    return mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static void limit_address_space(size_t bytes) {
    void *window = reserve_addresses(bytes);
    REQUIRE(window != MAP_FAILED);
    for (size_t chunk_bytes = (size_t)1 << 46; chunk_bytes >= 16 * MIB; chunk_bytes /= 2)
        while (reserve_addresses(chunk_bytes) != MAP_FAILED) {}
    munmap(window, bytes);
}

static void leak_host_memory(size_t bytes) {
    void *volatile allocation = malloc(bytes);
    REQUIRE(allocation);
}

int main(void) {
    /* Some drivers abort when an allocation fails. */
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    Fixture fixture = create_fixture();
    /* Starts the driver's threads. The buffer is too small for the layer to create its pool. */
    clReleaseMemObject(create_filled_buffer(fixture, 4096));
    limit_address_space(2048 * MIB);

    leak_host_memory(400 * MIB);
    cl_mem buffers[8];
    for (int i = 0; i < 8; i++) {
        buffers[i] = create_filled_buffer(fixture, 120 * MIB);
        leak_host_memory(40 * MIB);
    }
    for (int i = 0; i < 8; i++)
        clReleaseMemObject(buffers[i]);
    puts("fragmented");
    fflush(stdout);
    for (int i = 0; i < 3; i++)
        create_filled_buffer(fixture, 300 * MIB);
}
