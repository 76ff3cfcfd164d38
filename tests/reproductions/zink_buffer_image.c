/* Mesa 26's zink offers images over buffers, and crashes or loses the pixels when a kernel writes one
   whose buffer wraps host memory. Run it on lavapipe only: on a GPU the kernel may fault. */
#include "common.h"

int main(void) {
    cl_kernel fill = build_kernel("kernel void fill(write_only image2d_t image) {"
                                   "    write_imageui(image, (int2)(get_global_id(0), get_global_id(1)), 7);"
                                   "}",
                                   "fill");
    size_t extent[] = {256, 16}, bytes = extent[0] * extent[1] * sizeof(cl_uint);
    cl_uint *host = memset(aligned_alloc(4096, bytes), 0, bytes);
    cl_mem buffer = clCreateBuffer(context, CL_MEM_USE_HOST_PTR, bytes, host, NULL);
    cl_image_format format = {CL_R, CL_UNSIGNED_INT32};
    cl_image_desc description = {CL_MEM_OBJECT_IMAGE2D, extent[0], extent[1], .buffer = buffer};
    cl_mem image = clCreateImage(context, 0, &format, &description, NULL, NULL);
    if (!image)
        return puts("the driver does not support images over buffers") < 0;
    clSetKernelArg(fill, 0, sizeof image, &image);
    clEnqueueNDRangeKernel(queue, fill, 2, NULL, extent, NULL, 0, NULL, NULL);
    cl_uint pixel = 0;
    clEnqueueReadBuffer(queue, buffer, CL_TRUE, bytes - sizeof pixel, sizeof pixel, &pixel, 0, NULL, NULL);
    printf("the last pixel is %u, expected 7\n", pixel);
    return pixel != 7;
}
