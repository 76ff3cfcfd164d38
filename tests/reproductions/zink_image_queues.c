/* Mesa 26's zink crashes in a kernel on a new queue, after the release of two queues of which one wrote an
   image and the other mapped it. Run it with MALLOC_PERTURB_=1. */
#include "common.h"

int main(void) {
    cl_kernel copy = build_kernel("kernel void copy(read_only image2d_t source, write_only image2d_t target) {"
                                  "    write_imageui(target, (int2)0, read_imageui(source, (int2)0));"
                                  "}",
                                  "copy");
    static cl_uint pixels[2][64 * 64];
    size_t item_count = 1, origin[3] = {0}, extent[] = {64, 64, 1}, row_pitch;
    cl_image_format format = {CL_RGBA, CL_UNSIGNED_INT8};
    cl_image_desc description = {CL_MEM_OBJECT_IMAGE2D, extent[0], extent[1]};
    for (int iteration = 0; iteration < 100; iteration++) {
        cl_command_queue launch_queue = clCreateCommandQueue(context, device, 0, NULL);
        cl_command_queue map_queue = clCreateCommandQueue(context, device, 0, NULL);
        for (int frame = 0; frame < 4; frame++) {
            cl_mem images[2];
            for (int i = 0; i < 2; i++) {
                images[i] = clCreateImage(context, CL_MEM_USE_HOST_PTR, &format, &description, pixels[i], NULL);
                clSetKernelArg(copy, i, sizeof(cl_mem), &images[i]);
            }
            clEnqueueNDRangeKernel(launch_queue, copy, 1, NULL, &item_count, NULL, 0, NULL, NULL);
            clFinish(launch_queue);
            void *mapped = clEnqueueMapImage(map_queue, images[1], CL_TRUE, CL_MAP_READ, origin, extent,
                                             &row_pitch, NULL, 0, NULL, NULL, NULL);
            clEnqueueUnmapMemObject(map_queue, images[1], mapped, 0, NULL, NULL);
            clFinish(map_queue);
            clReleaseMemObject(images[0]);
            clReleaseMemObject(images[1]);
        }
        clReleaseCommandQueue(launch_queue);
        clReleaseCommandQueue(map_queue);
    }
    puts("no crash");
}
