/* Helpers for the benchmarks. Results go to stdout, and the time to stderr. */
#include <stdint.h>
#include <stdio.h>
#include <time.h>

static inline double get_monotonic_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static inline void print_seconds_since(double start_time) {
    fprintf(stderr, "seconds %f\n", get_monotonic_seconds() - start_time);
}

/* FNV-1a, so that a change in any byte changes the digest. */
static inline void print_digest(const char *name, const void *data, size_t bytes) {
    uint64_t digest = 0xcbf29ce484222325;
    for (size_t i = 0; i < bytes; i++)
        digest = (digest ^ ((const uint8_t *)data)[i]) * 0x100000001b3;
    printf("%s digest %016llx\n", name, (unsigned long long)digest);
}
