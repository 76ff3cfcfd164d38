/* The C API on the first device. */
#include "common.h"

#include <pthread.h>
#include <string.h>

#define THREAD_COUNT 4

#define CHECK_ERROR(status, expected, text) CHECK((status) == (expected) && strstr(clarena_get_last_error(), text))

static cl_device_id device;
static cl_context context;
static cl_command_queue queue;

static clarena_arena create_arena(size_t capacity_bytes) {
    cl_int status = -1;
    clarena_arena arena = clarena_create_arena(context, queue, capacity_bytes, &status);
    CHECK(arena && status == CL_SUCCESS);
    return arena;
}

static cl_mem create_buffer(clarena_arena arena, uint32_t flags, size_t size_bytes) {
    cl_int status = -1;
    cl_mem buffer = clarena_create_buffer(arena, flags, size_bytes, &status);
    CHECK(buffer && status == CL_SUCCESS);
    return buffer;
}

static cl_int get_creation_status(clarena_arena arena, uint32_t flags, size_t size_bytes) {
    cl_int status = CL_SUCCESS;
    CHECK(clarena_create_buffer(arena, flags, size_bytes, &status) == NULL);
    return status;
}

static clarena_statistics get_statistics(clarena_arena arena) {
    clarena_statistics statistics;
    CHECK(clarena_get_statistics(arena, &statistics) == CL_SUCCESS);
    return statistics;
}

static void fill_buffer(cl_command_queue target, cl_mem buffer, size_t size_bytes, cl_uint value) {
    CHECK(clEnqueueFillBuffer(target, buffer, &value, sizeof value, 0, size_bytes, 0, NULL, NULL) == CL_SUCCESS);
}

static cl_uint read_element(cl_mem buffer, size_t offset) {
    cl_uint value = 0;
    CHECK(clEnqueueReadBuffer(queue, buffer, CL_TRUE, offset, sizeof value, &value, 0, NULL, NULL) == CL_SUCCESS);
    return value;
}

static cl_event block_queue(cl_command_queue target) {
    cl_event blocking_event = clCreateUserEvent(context, NULL);
    CHECK(clEnqueueBarrierWithWaitList(target, 1, &blocking_event, NULL) == CL_SUCCESS);
    return blocking_event;
}

static void unblock_queue(cl_event blocking_event) {
    CHECK(clSetUserEventStatus(blocking_event, CL_COMPLETE) == CL_SUCCESS);
    clReleaseEvent(blocking_event);
}

static void rejects_null_and_unknown_handles(void) {
    cl_int status;
    size_t bytes;
    clarena_statistics statistics;
    CHECK(clarena_create_arena(NULL, queue, 0, &status) == NULL);
    CHECK_ERROR(status, CL_INVALID_CONTEXT, "context is NULL");

    clarena_arena released = create_arena(MIB);
    CHECK(clarena_release_arena(released) == CL_SUCCESS);
    clarena_arena arena = create_arena(MIB), unknown[] = {NULL, released, (clarena_arena)&status};
    for (int i = 0; i < 3; i++) {
        CHECK_ERROR(get_creation_status(unknown[i], 0, 64), CL_INVALID_VALUE, "clarena_create_arena");
        CHECK(clarena_get_available_bytes(unknown[i], &bytes) == CL_INVALID_VALUE);
        CHECK(clarena_get_statistics(unknown[i], &statistics) == CL_INVALID_VALUE);
        CHECK(clarena_trim_arena(unknown[i], NULL) == CL_INVALID_VALUE);
        CHECK(clarena_release_arena(unknown[i]) == CL_INVALID_VALUE);
    }
    CHECK_ERROR(clarena_get_available_bytes(arena, NULL), CL_INVALID_VALUE, "available_bytes is NULL");
    CHECK_ERROR(clarena_get_statistics(arena, NULL), CL_INVALID_VALUE, "statistics is NULL");

    cl_mem buffer = create_buffer(arena, 0, 64), foreign = clCreateBuffer(context, 0, 64, NULL, NULL);
    CHECK_ERROR(clarena_record_queue(buffer, NULL), CL_INVALID_COMMAND_QUEUE, "queue is NULL");
    CHECK(clarena_release_buffer(buffer) == CL_SUCCESS);
    cl_mem unknown_buffers[] = {NULL, buffer, foreign};
    for (int i = 0; i < 3; i++) {
        CHECK_ERROR(clarena_release_buffer(unknown_buffers[i]), CL_INVALID_MEM_OBJECT, "already released");
        CHECK(clarena_record_queue(unknown_buffers[i], queue) == CL_INVALID_MEM_OBJECT);
    }
    clReleaseMemObject(foreign);
    clarena_release_arena(arena);
}

static void rejects_bad_sizes_and_flags(void) {
    cl_int status;
    CHECK(clarena_create_arena(context, queue, SIZE_MAX, &status) == NULL);
    CHECK_ERROR(status, CL_OUT_OF_HOST_MEMORY, "free");
    clarena_arena arena = create_arena(MIB);
    CHECK_ERROR(get_creation_status(arena, 0, 0), CL_INVALID_BUFFER_SIZE, "size_bytes is 0");
    CHECK_ERROR(get_creation_status(arena, 0, SIZE_MAX), CL_INVALID_BUFFER_SIZE, "CL_DEVICE_MAX_MEM_ALLOC_SIZE");
    CHECK_ERROR(get_creation_status(arena, 0, 2 * MIB), CL_MEM_OBJECT_ALLOCATION_FAILURE, "2097152 bytes");
    CHECK_ERROR(get_creation_status(arena, 8, 64), CL_INVALID_VALUE, "flags is 0x8");
    clarena_release_arena(arena);
}

static void rejects_queue_of_another_context(void) {
    cl_context other = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    cl_command_queue foreign = clCreateCommandQueue(other, device, 0, NULL);
    cl_int status;
    CHECK(clarena_create_arena(context, foreign, 0, &status) == NULL);
    CHECK_ERROR(status, CL_INVALID_CONTEXT, "another OpenCL context");
    clarena_arena arena = create_arena(MIB);
    cl_mem buffer = create_buffer(arena, 0, 64);
    CHECK_ERROR(clarena_record_queue(buffer, foreign), CL_INVALID_CONTEXT, "another OpenCL context");
    clarena_release_buffer(buffer);
    clarena_release_arena(arena);
    clReleaseCommandQueue(foreign);
    clReleaseContext(other);
}

static void allocates_available_bytes_when_fragmented(void) {
    clarena_arena arena = create_arena(8 * MIB);
    cl_mem buffers[8];
    for (cl_uint i = 0; i < 8; i++)
        fill_buffer(queue, buffers[i] = create_buffer(arena, 0, MIB), MIB, i);
    for (int i = 0; i < 8; i += 2)
        clarena_release_buffer(buffers[i]);
    size_t available_bytes;
    CHECK(clarena_get_available_bytes(arena, &available_bytes) == CL_SUCCESS && available_bytes == 4 * MIB);
    cl_mem large = create_buffer(arena, 0, available_bytes);
    fill_buffer(queue, large, available_bytes, 99);
    clarena_statistics statistics = get_statistics(arena);
    CHECK(statistics.live_buffer_count == 5 && statistics.live_bytes == 8 * MIB && statistics.peak_bytes == 8 * MIB);
    CHECK(statistics.capacity_bytes == 8 * MIB && statistics.resident_bytes == 8 * MIB);
    for (cl_uint i = 1; i < 8; i += 2) {
        CHECK(read_element(buffers[i], MIB - 4) == i);
        clarena_release_buffer(buffers[i]);
    }
    clarena_release_buffer(large);
    size_t trimmed_bytes;
    CHECK(clarena_trim_arena(arena, &trimmed_bytes) == CL_SUCCESS && trimmed_bytes == 8 * MIB);
    clarena_release_arena(arena);
}

static void reuses_busy_buffer_on_same_queue(void) {
    clarena_arena arena = create_arena(MIB);
    clarena_release_buffer(create_buffer(arena, 0, MIB));
    cl_event blocking_event = block_queue(queue);
    for (cl_uint i = 0; i < 100; i++) {
        cl_mem buffer = create_buffer(arena, 0, MIB);
        fill_buffer(queue, buffer, MIB, i);
        CHECK(clarena_release_buffer(buffer) == CL_SUCCESS);
    }
    CHECK(get_statistics(arena).miss_count == 1 && get_statistics(arena).hit_count == 100);
    unblock_queue(blocking_event);
    clarena_release_arena(arena);
}

static void keeps_buffer_for_recorded_queue(void) {
    clarena_arena arena = create_arena(2 * MIB);
    cl_command_queue other = clCreateCommandQueue(context, device, 0, NULL);
    cl_mem first = create_buffer(arena, 0, MIB);
    CHECK(clarena_record_queue(first, other) == CL_SUCCESS);
    cl_event blocking_event = block_queue(other);
    fill_buffer(other, first, MIB, 1);
    clarena_release_buffer(first);
    cl_mem second = create_buffer(arena, 0, MIB);
    fill_buffer(queue, second, MIB, 2);
    clFinish(queue);
    unblock_queue(blocking_event);
    clFinish(other);
    CHECK(read_element(second, 0) == 2);
    clReleaseCommandQueue(other);
    clarena_release_buffer(second);
    clarena_release_arena(arena);
}

static void keeps_shared_buffer_while_retained(void) {
    clarena_arena arena = create_arena(2 * MIB);
    cl_mem first = create_buffer(arena, CLARENA_BUFFER_SHARED, MIB);
    fill_buffer(queue, first, MIB, 1);
    clRetainMemObject(first);
    clarena_release_buffer(first);
    cl_mem second = create_buffer(arena, 0, MIB);
    fill_buffer(queue, second, MIB, 2);
    CHECK(read_element(first, 0) == 1);
    clReleaseMemObject(first);
    clarena_release_buffer(second);
    clarena_release_arena(arena);
}

static void buffer_outlives_arena_handle(void) {
    clarena_arena arena = create_arena(0);
    cl_mem buffer = create_buffer(arena, 0, MIB);
    CHECK(clarena_release_arena(arena) == CL_SUCCESS);
    fill_buffer(queue, buffer, MIB, 7);
    CHECK(read_element(buffer, MIB - 4) == 7);
    CHECK(clarena_release_buffer(buffer) == CL_SUCCESS);
}

static void *use_buffers(void *arena) {
    cl_uint value = (cl_uint)(uintptr_t)&value;
    CHECK(*clarena_get_last_error() == '\0');
    for (cl_uint i = 0; i < 200; i++) {
        size_t size_bytes = (1 + i % 7) << 14;
        cl_mem buffer = create_buffer(arena, 0, size_bytes);
        fill_buffer(queue, buffer, size_bytes, value + i);
        CHECK(read_element(buffer, size_bytes - 4) == value + i);
        CHECK(clarena_release_buffer(buffer) == CL_SUCCESS);
    }
    return NULL;
}

static void threads_share_arena(void) {
    clarena_arena arena = create_arena(MIB / 2);
    CHECK(clarena_release_buffer(NULL) != CL_SUCCESS);
    pthread_t threads[THREAD_COUNT];
    for (int i = 0; i < THREAD_COUNT; i++)
        CHECK(pthread_create(&threads[i], NULL, use_buffers, arena) == 0);
    for (int i = 0; i < THREAD_COUNT; i++)
        pthread_join(threads[i], NULL);
    CHECK(get_statistics(arena).live_buffer_count == 0);
    clarena_release_arena(arena);
}

int main(void) {
    cl_platform_id platform;
    CHECK(!clGetPlatformIDs(1, &platform, NULL) && !clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    char name[256];
    clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof name, name, NULL);
    printf("device: %s\n", name);
    context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    queue = clCreateCommandQueue(context, device, 0, NULL);
    RUN(rejects_null_and_unknown_handles);
    RUN(rejects_bad_sizes_and_flags);
    RUN(rejects_queue_of_another_context);
    RUN(allocates_available_bytes_when_fragmented);
    RUN(reuses_busy_buffer_on_same_queue);
    RUN(keeps_buffer_for_recorded_queue);
    RUN(keeps_shared_buffer_while_retained);
    RUN(buffer_outlives_arena_handle);
    RUN(threads_share_arena);
    clReleaseCommandQueue(queue);
    clReleaseContext(context);
}
