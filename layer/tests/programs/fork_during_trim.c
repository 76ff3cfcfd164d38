/* Forks while the layer decommits idle pages. The child releases a buffer and creates one. */
#include "common.h"
#include <semaphore.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static sem_t trim_started, fork_completed;
static _Atomic int should_block;

/* Overrides the C library's munlock, to block the layer in a decommit with its mutex locked. */
int munlock(const void *address, size_t bytes) {
    if (bytes >= 32 * MIB) {
        int must_wait = should_block;
        sem_post(&trim_started);
        if (must_wait)
            sem_wait(&fork_completed);
    }
    return syscall(SYS_munlock, address, bytes);
}

int main(void) {
    sem_init(&trim_started, 0, 0);
    sem_init(&fork_completed, 0, 0);
    Fixture fixture = create_fixture();
    cl_mem inherited_buffer = create_buffer(fixture, POOLED_BYTES);
    /* The first buffer of a size is decommitted at its release, and the second once it is idle. */
    clReleaseMemObject(create_filled_buffer(fixture, 32 * MIB));
    sem_wait(&trim_started);
    should_block = 1;
    clReleaseMemObject(create_filled_buffer(fixture, 32 * MIB));

    sem_wait(&trim_started);
    pid_t child = fork();
    if (child == 0) {
        alarm(20);
        clReleaseMemObject(inherited_buffer);
        create_buffer(fixture, POOLED_BYTES);
        _exit(0);
    }
    sem_post(&fork_completed);
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}
