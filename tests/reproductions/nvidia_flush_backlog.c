/* On NVIDIA's driver, each clFlush delays the later commands of its queue. Two threads that flush while they poll
   then wait several times longer for each kernel than for the previous one. With one flush per kernel, they do not. */
#include "common.h"
#include <pthread.h>
#include <time.h>

enum { ROUND_COUNT = 1000, TIMEOUT_SECONDS = 3 };

static cl_kernel kernel;
static int flushes_each_poll;

/* Returns the number of kernels that completed before the timeout. */
static void *launch_and_poll(void *unused) {
    size_t item_count = 1, round = 0;
    for (time_t deadline = time(NULL) + TIMEOUT_SECONDS; round < ROUND_COUNT && time(NULL) < deadline; round++) {
        cl_event event;
        cl_int status = CL_QUEUED;
        clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &item_count, NULL, 0, NULL, &event);
        clFlush(queue);
        while (status > CL_COMPLETE && time(NULL) < deadline) {
            if (flushes_each_poll) clFlush(queue);
            clGetEventInfo(event, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof status, &status, NULL);
        }
        clReleaseEvent(event);
    }
    return (void *)round;
}

int main(void) {
    kernel = build_kernel("kernel void empty(void) {}", "empty");
    void *round_count = NULL;
    for (flushes_each_poll = 0; flushes_each_poll < 2; flushes_each_poll++) {
        pthread_t thread;
        pthread_create(&thread, NULL, launch_and_poll, NULL);
        round_count = launch_and_poll(NULL);
        pthread_join(thread, NULL);
        printf("a flush per %s: %zu of %d kernels\n", flushes_each_poll ? "poll" : "kernel", (size_t)round_count,
               ROUND_COUNT);
    }
    fflush(stdout);
    /* A normal exit would wait for the queue. */
    _Exit((size_t)round_count < ROUND_COUNT);
}
