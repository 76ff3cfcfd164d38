/* Forks a child that exits, and releases its last buffer only in an exit handler. */
#include "common.h"
#include <sys/wait.h>
#include <unistd.h>

static cl_mem last_buffer;

static void release_last_buffer(void) {
    if (last_buffer)
        clReleaseMemObject(last_buffer);
}

int main(void) {
    /* Registered before the layer is loaded, as a C++ program's static destructors are. */
    atexit(release_last_buffer);
    Fixture fixture = create_fixture();
    clReleaseMemObject(create_filled_buffer(fixture, POOLED_BYTES));
    last_buffer = create_filled_buffer(fixture, POOLED_BYTES);

    pid_t child = fork();
    if (child == 0) {
        last_buffer = NULL;
        exit(0);
    }
    int status;
    /* rusticl's own exit handler crashes in a forked child. */
    REQUIRE(waitpid(child, &status, 0) == child && (status == 0 || is_rusticl(fixture)));
    fill_buffer(fixture, last_buffer, POOLED_BYTES, 9);
    REQUIRE(read_element(fixture, last_buffer, 0) == 9);
}
