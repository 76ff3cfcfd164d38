/* The entry points of a test's own layer, which defines `install_hooks`. */
#define CL_TARGET_OPENCL_VERSION 300
/* The dispatch table names deprecated functions. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#include <CL/cl_layer.h>

static struct _cl_icd_dispatch table;
static const struct _cl_icd_dispatch *next;

static void install_hooks(void);

cl_int clGetLayerInfo(cl_layer_info parameter, size_t size, void *value, size_t *size_out) {
    if (parameter != CL_LAYER_API_VERSION)
        return CL_INVALID_VALUE;
    if (value)
        *(cl_layer_api_version *)value = CL_LAYER_API_VERSION_100;
    if (size_out)
        *size_out = sizeof(cl_layer_api_version);
    return CL_SUCCESS;
}

cl_int clInitLayer(cl_uint entry_count, const struct _cl_icd_dispatch *target, cl_uint *entry_count_out,
                   const struct _cl_icd_dispatch **table_out) {
    next = target;
    install_hooks();
    *entry_count_out = sizeof table / sizeof table.clCreateBuffer;
    *table_out = &table;
    return CL_SUCCESS;
}

cl_int clInitLayerWithProperties(cl_uint entry_count, const struct _cl_icd_dispatch *target,
                                 cl_uint *entry_count_out, const struct _cl_icd_dispatch **table_out,
                                 const cl_properties *properties) {
    return clInitLayer(entry_count, target, entry_count_out, table_out);
}
