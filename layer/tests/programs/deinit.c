/* Loads and unloads the last of OPENCL_LAYERS as Khronos's loader does, over a table without functions. */
#include <dlfcn.h>

#include "common.h"

enum { ENTRY_COUNT = 149 };

typedef cl_int(CL_API_CALL *InitLayer)(cl_uint, const void *, cl_uint *, const void **, const void *);
typedef cl_int(CL_API_CALL *DeinitLayer)(void);

int main(void) {
    const char *paths = getenv("OPENCL_LAYERS"), *separator = strrchr(paths, ':');
    const char *path = separator ? separator + 1 : paths;
    void *layer = dlopen(path, RTLD_NOW);
    REQUIRE(layer);
    static void *target[ENTRY_COUNT];
    cl_uint hook_count = 0;
    const void *hooks = NULL;
    InitLayer init_layer = (InitLayer)dlsym(layer, "clInitLayerWithProperties");
    REQUIRE(init_layer(ENTRY_COUNT, target, &hook_count, &hooks, NULL) == CL_SUCCESS && hook_count && hooks);
    REQUIRE(((DeinitLayer)dlsym(layer, "clDeinitLayer"))() == CL_SUCCESS);
    dlclose(layer);
    REQUIRE(dlopen(path, RTLD_NOW | RTLD_NOLOAD));
    fputs("unloaded\n", stderr);
}
