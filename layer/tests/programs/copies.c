/* Passes bytes through a rectangular copy and an image. Some drivers fail these on a sub-buffer. */
#include "common.h"

#define SIDE 32
#define BYTES (SIDE * SIDE * 4)

int main(void) {
    Fixture fixture = create_fixture();
    unsigned char expected[BYTES], actual[BYTES];
    for (size_t index = 0; index < BYTES; index++)
        expected[index] = index % 251;
    cl_mem first = create_buffer(fixture, POOLED_BYTES + 4), second = create_buffer(fixture, POOLED_BYTES);
    cl_mem third = create_buffer(fixture, POOLED_BYTES + 4);
    cl_image_format format = {CL_RGBA, CL_UNSIGNED_INT8};
    cl_image_desc description = {.image_type = CL_MEM_OBJECT_IMAGE2D, .image_width = SIDE, .image_height = SIDE};
    cl_mem image = clCreateImage(fixture.context, CL_MEM_READ_WRITE, &format, &description, NULL, NULL);
    size_t origin[3] = {0}, rows[3] = {SIDE * 4, SIDE, 1}, pixels[3] = {SIDE, SIDE, 1};

    REQUIRE(!clEnqueueWriteBuffer(fixture.queue, first, CL_TRUE, 0, BYTES, expected, 0, NULL, NULL));
    REQUIRE(!clEnqueueCopyBufferRect(fixture.queue, first, second, origin, origin, rows, 0, 0, 0, 0, 0, NULL, NULL));
    REQUIRE(!clEnqueueCopyBufferToImage(fixture.queue, second, image, 0, origin, pixels, 0, NULL, NULL));
    REQUIRE(!clEnqueueCopyImageToBuffer(fixture.queue, image, third, origin, pixels, 0, 0, NULL, NULL));
    REQUIRE(!clEnqueueReadBuffer(fixture.queue, third, CL_TRUE, 0, BYTES, actual, 0, NULL, NULL));
    REQUIRE(memcmp(actual, expected, BYTES) == 0);
}
