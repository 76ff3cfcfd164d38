/* Prints its buffers' query results, error codes and callback order. The layer must not change the output. */
#include "common.h"
#include <stdatomic.h>
#include <unistd.h>

#define BYTES (POOLED_BYTES + 100)

static void print_mem_info(const char *name, cl_mem mem, cl_mem base) {
    cl_mem_flags flags = get_flags(mem);
    cl_mem_object_type type;
    size_t size, offset;
    void *host;
    cl_mem associated;
    cl_uint reference_count;
    clGetMemObjectInfo(mem, CL_MEM_TYPE, sizeof type, &type, NULL);
    clGetMemObjectInfo(mem, CL_MEM_SIZE, sizeof size, &size, NULL);
    clGetMemObjectInfo(mem, CL_MEM_OFFSET, sizeof offset, &offset, NULL);
    clGetMemObjectInfo(mem, CL_MEM_HOST_PTR, sizeof host, &host, NULL);
    clGetMemObjectInfo(mem, CL_MEM_ASSOCIATED_MEMOBJECT, sizeof associated, &associated, NULL);
    clGetMemObjectInfo(mem, CL_MEM_REFERENCE_COUNT, sizeof reference_count, &reference_count, NULL);
    /* Intel's CPU runtime reports its own pointer for an image over any buffer, and Oclgrind
       adds a sub-buffer's offset to a null one. */
    if (type != CL_MEM_OBJECT_BUFFER || (size_t)host == offset)
        host = NULL;
    printf("%s: flags %#lx, size %zu, offset %zu, host %d, base %d, references %u, truncated query %d\n",
           name, (unsigned long)flags, size, offset, host != NULL, associated == base, reference_count,
           clGetMemObjectInfo(mem, CL_MEM_FLAGS, 1, &flags, NULL));
}

static cl_mem create_sub_buffer(cl_mem buffer, cl_mem_flags flags, size_t origin, size_t size) {
    cl_buffer_region region = {origin, size};
    cl_int status;
    cl_mem sub_buffer = clCreateSubBuffer(buffer, flags, CL_BUFFER_CREATE_TYPE_REGION, &region, &status);
    printf("sub-buffer %#lx at %zu of %zu: %d\n", (unsigned long)flags, origin, size, status);
    return sub_buffer;
}

static void print_flags_and_errors(Fixture fixture) {
    static cl_uint contents[BYTES / 4] = {[1024] = 7};
    const cl_mem_flags flag_sets[] = {
        0, CL_MEM_READ_ONLY, CL_MEM_WRITE_ONLY | CL_MEM_HOST_READ_ONLY, CL_MEM_ALLOC_HOST_PTR,
        CL_MEM_COPY_HOST_PTR, CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR | CL_MEM_COPY_HOST_PTR,
        CL_MEM_READ_ONLY | CL_MEM_WRITE_ONLY, CL_MEM_HOST_READ_ONLY | CL_MEM_HOST_NO_ACCESS};
    for (size_t i = 0; i < 2 * sizeof flag_sets / sizeof *flag_sets; i++) {
        cl_int status;
        cl_mem buffer = clCreateBuffer(fixture.context, flag_sets[i / 2], BYTES, i % 2 ? contents : NULL, &status);
        printf("buffer %#lx: %d\n", (unsigned long)flag_sets[i / 2], status);
        if (!buffer)
            continue;
        print_mem_info("buffer", buffer, NULL);
        cl_mem sub_buffer = create_sub_buffer(buffer, 0, 4096, 100);
        print_mem_info("sub-buffer", sub_buffer, buffer);
        clRetainMemObject(buffer);
        print_mem_info("retained base", buffer, NULL);
        clReleaseMemObject(buffer);
        if (i % 2)
            printf("copied %u\n", read_element(fixture, sub_buffer, 0));
        clReleaseMemObject(sub_buffer);
        clReleaseMemObject(buffer);
    }
    const size_t sizes[] = {0, (size_t)1 << 50, (size_t)-1};
    for (size_t i = 0; i < 3; i++) {
        cl_int status;
        clCreateBuffer(fixture.context, 0, sizes[i], NULL, &status);
        printf("size %zu: %d\n", sizes[i], status);
    }
    cl_mem buffer = clCreateBuffer(fixture.context, CL_MEM_READ_ONLY, BYTES, NULL, NULL);
    create_sub_buffer(buffer, 0, POOLED_BYTES, 101);
    create_sub_buffer(buffer, 0, 0, 0);
    create_sub_buffer(buffer, CL_MEM_WRITE_ONLY, 0, 4);
    create_sub_buffer(buffer, CL_MEM_USE_HOST_PTR, 0, 4);
    printf("read past the end: %d\n",
           clEnqueueReadBuffer(fixture.queue, buffer, CL_TRUE, BYTES - 3, 4, contents, 0, NULL, NULL));
    clReleaseMemObject(buffer);
}

static void print_buffer_image(Fixture fixture, cl_kernel set) {
    cl_mem buffer = clCreateBuffer(fixture.context, 0, POOLED_BYTES, NULL, NULL);
    cl_image_format format = {CL_RGBA, CL_UNSIGNED_INT8};
    cl_image_desc description = {CL_MEM_OBJECT_IMAGE1D_BUFFER, .image_width = 1024, .buffer = buffer};
    cl_int status;
    cl_mem image = clCreateImage(fixture.context, CL_MEM_READ_ONLY, &format, &description, NULL, &status);
    printf("image: %d\n", status);
    if (image) {
        print_mem_info("image", image, buffer);
        REQUIRE(launch_kernel(fixture, set, buffer, 5, 1024, NULL) == CL_SUCCESS);
        size_t origin[3] = {9}, region[3] = {1, 1, 1};
        cl_uint pixel = 0;
        status = clEnqueueReadImage(fixture.queue, image, CL_TRUE, origin, region, 0, 0, &pixel, 0, NULL, NULL);
        printf("pixel %u: %d\n", pixel, status);
    }
    clReleaseMemObject(buffer);
    if (image)
        clReleaseMemObject(image);
}

static cl_mem released_buffer;
static atomic_int callback_order;

static void CL_CALLBACK record_callback(cl_mem mem, void *digit) {
    callback_order = callback_order * 10 + (mem == released_buffer ? (int)(size_t)digit : 9);
}

/* A sub-buffer keeps the released buffer alive, and a blocked kernel keeps the released sub-buffer alive. */
static void print_release_in_flight(Fixture fixture, cl_kernel set) {
    released_buffer = clCreateBuffer(fixture.context, 0, BYTES, NULL, NULL);
    clSetMemObjectDestructorCallback(released_buffer, record_callback, (void *)1);
    clSetMemObjectDestructorCallback(released_buffer, record_callback, (void *)2);
    cl_mem sub_buffer = create_sub_buffer(released_buffer, 0, 0, MIB);
    clReleaseMemObject(released_buffer);
    print_mem_info("sub-buffer of a released base", sub_buffer, released_buffer);
    cl_event blocking_event = clCreateUserEvent(fixture.context, NULL);
    REQUIRE(launch_kernel(fixture, set, sub_buffer, 666, MIB / 4, blocking_event) == CL_SUCCESS);
    clReleaseMemObject(sub_buffer);

    static cl_uint ones[BYTES / 4] = {1};
    cl_mem next_buffer = clCreateBuffer(fixture.context, CL_MEM_COPY_HOST_PTR, BYTES, ones, NULL);
    /* A round trip through the driver, in which a premature callback would arrive. */
    Fixture unblocked = fixture;
    REQUIRE(unblocked.queue = clCreateCommandQueue(fixture.context, fixture.device, 0, NULL));
    REQUIRE(launch_kernel(unblocked, set, create_buffer(fixture, 4), 0, 1, NULL) == CL_SUCCESS);
    REQUIRE(clFinish(unblocked.queue) == CL_SUCCESS);
    printf("callbacks before the kernel: %d\n", callback_order);
    clSetUserEventStatus(blocking_event, CL_COMPLETE);
    clReleaseEvent(blocking_event);
    printf("first element of the next buffer: %u\n", read_element(fixture, next_buffer, 0));
    for (int i = 0; i < 5000 && callback_order < 10; i++)
        usleep(1000);
    printf("callbacks after the kernel: %d\n", callback_order);
    clReleaseMemObject(next_buffer);
}

int main(void) {
    Fixture fixture = create_fixture();
    cl_device_type type;
    clGetDeviceInfo(fixture.device, CL_DEVICE_TYPE, sizeof type, &type, NULL);
    printf("on the CPU: %s\n", type & CL_DEVICE_TYPE_GPU ? "no" : "yes");
    cl_kernel set = build_kernel(fixture, SET_SOURCE, "set");
    print_flags_and_errors(fixture);
    print_buffer_image(fixture, set);
    print_release_in_flight(fixture, set);
}
