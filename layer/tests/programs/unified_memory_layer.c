/* A layer that makes a discrete GPU report unified memory, so that clarena's layer pools its buffers. */
#include "test_layer.h"

static cl_int get_device_info(cl_device_id device, cl_device_info parameter, size_t size, void *value,
                              size_t *size_out) {
    cl_int status = next->clGetDeviceInfo(device, parameter, size, value, size_out);
    if (status == CL_SUCCESS && parameter == CL_DEVICE_HOST_UNIFIED_MEMORY && value)
        *(cl_bool *)value = CL_TRUE;
    return status;
}

static void install_hooks(void) {
    table.clGetDeviceInfo = get_device_info;
}
