/* What the C and C++ tests share. */
#define CL_TARGET_OPENCL_VERSION 120
#include <clarena.h>
#include <stdio.h>
#include <stdlib.h>

#define MIB ((size_t)1 << 20)

#define CHECK(condition) \
    ((condition) ? (void)0 \
                 : (fprintf(stderr, "%s:%d: expected %s; last error: %s\n", __FILE__, __LINE__, #condition, \
                            clarena_get_last_error()), \
                    abort()))

#define RUN(test) (printf("%s\n", #test), fflush(stdout), test())
