/* Four threads in two contexts create, fill, check and release buffers. */
#include "common.h"
#include <pthread.h>

static void *use_buffers(void *shared_fixture) {
    Fixture fixture = *(Fixture *)shared_fixture;
    fixture.queue = clCreateCommandQueue(fixture.context, fixture.device, 0, NULL);
    for (cl_uint round = 1; round <= 100; round++) {
        size_t bytes = POOLED_BYTES + round * 1000;
        cl_uint value = round + (cl_uint)(size_t)&fixture;
        cl_mem buffer = create_buffer(fixture, bytes);
        fill_buffer(fixture, buffer, bytes, value);
        REQUIRE(read_element(fixture, buffer, 0) == value && read_element(fixture, buffer, bytes / 4 - 1) == value);
        REQUIRE(!(get_flags(buffer) & CL_MEM_USE_HOST_PTR));

        /* The sub-buffer's release destroys both objects, so other threads can reuse their handles. */
        cl_buffer_region region = {0, 4096};
        cl_mem sub_buffer = clCreateSubBuffer(buffer, 0, CL_BUFFER_CREATE_TYPE_REGION, &region, NULL);
        REQUIRE(clReleaseMemObject(buffer) == CL_SUCCESS && clReleaseMemObject(sub_buffer) == CL_SUCCESS);
    }
    clReleaseCommandQueue(fixture.queue);
    return NULL;
}

int main(void) {
    Fixture fixtures[] = {create_fixture(), create_fixture()};
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        REQUIRE(pthread_create(&threads[i], NULL, use_buffers, &fixtures[i % 2]) == 0);
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
}
