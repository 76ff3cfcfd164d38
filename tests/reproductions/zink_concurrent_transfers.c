/* Mesa 26's zink crashes in a read of a sub-buffer while other queues run kernels on its siblings.
   `batch_usage_wait` reads a batch's ID after another thread has reset it to 0, and `zink_wait_on_batch` then
   dereferences a null `last_batch_state`. It is a race: on lavapipe with two cores, it takes some seconds. */
#include "common.h"
#include <pthread.h>
#include <time.h>

enum { THREAD_COUNT = 8, REGION_BYTES = 4096, TIMEOUT_SECONDS = 60 };

static cl_mem parent;
static cl_program program;

static void *launch_and_read(void *thread_index) {
    cl_buffer_region region = {(size_t)thread_index * REGION_BYTES, REGION_BYTES};
    cl_mem sub_buffer = clCreateSubBuffer(parent, 0, CL_BUFFER_CREATE_TYPE_REGION, &region, NULL);
    cl_command_queue launch_queue = clCreateCommandQueue(context, device, 0, NULL);
    cl_command_queue read_queue = clCreateCommandQueue(context, device, 0, NULL);
    cl_kernel increment = clCreateKernel(program, "increment", NULL);
    clSetKernelArg(increment, 0, sizeof sub_buffer, &sub_buffer);
    size_t item_count = 1;
    for (time_t deadline = time(NULL) + TIMEOUT_SECONDS; time(NULL) < deadline;) {
        cl_event launch;
        cl_uint counter;
        clEnqueueNDRangeKernel(launch_queue, increment, 1, NULL, &item_count, NULL, 0, NULL, &launch);
        clFlush(launch_queue);
        clEnqueueReadBuffer(read_queue, sub_buffer, CL_TRUE, 0, sizeof counter, &counter, 1, &launch, NULL);
        clReleaseEvent(launch);
    }
    return NULL;
}

int main(void) {
    cl_kernel kernel = build_kernel("kernel void increment(global uint *counter) { ++*counter; }", "increment");
    clGetKernelInfo(kernel, CL_KERNEL_PROGRAM, sizeof program, &program, NULL);
    static _Alignas(4096) char pages[THREAD_COUNT * REGION_BYTES];
    parent = clCreateBuffer(context, CL_MEM_USE_HOST_PTR, sizeof pages, pages, NULL);
    pthread_t threads[THREAD_COUNT];
    for (size_t i = 0; i < THREAD_COUNT; i++) pthread_create(&threads[i], NULL, launch_and_read, (void *)i);
    for (size_t i = 0; i < THREAD_COUNT; i++) pthread_join(threads[i], NULL);
    puts("no crash");
}
