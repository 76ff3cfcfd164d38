/* Creates and uses a buffer for each size in KiB among its arguments. `-` releases the newest,
 * `cd` moves to a new directory, `image` creates an image of 1 MiB, and `child` runs this program
 * with the argument 16384. */
#include "common.h"
#include <sys/stat.h>

static cl_mem create_image(Fixture fixture) {
    cl_image_format format = {CL_RGBA, CL_UNSIGNED_INT8};
    cl_image_desc description = {CL_MEM_OBJECT_IMAGE2D, 512, 512};
    cl_mem image = clCreateImage(fixture.context, CL_MEM_READ_WRITE, &format, &description, NULL, NULL);
    REQUIRE(image);
    return image;
}

int main(int argc, char **argv) {
    /* ocl-icd truncates this variable at its first colon, and a child needs every layer. */
    char *layers = getenv("OPENCL_LAYERS") ? strdup(getenv("OPENCL_LAYERS")) : NULL;
    Fixture fixture = create_fixture();
    if (layers)
        setenv("OPENCL_LAYERS", layers, 1);
    cl_mem live_objects[argc];
    int live_count = 0;
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "-") == 0)
            REQUIRE(clReleaseMemObject(live_objects[--live_count]) == CL_SUCCESS);
        else if (strcmp(argv[i], "cd") == 0)
            REQUIRE(mkdir("subdirectory", 0700) == 0 && chdir("subdirectory") == 0);
        else if (strcmp(argv[i], "image") == 0)
            live_objects[live_count++] = create_image(fixture);
        else if (strcmp(argv[i], "child") == 0)
            REQUIRE(system("./compiled 16384") == 0);
        else
            live_objects[live_count++] = create_filled_buffer(fixture, strtoul(argv[i], NULL, 10) * 1024);
    }
}
