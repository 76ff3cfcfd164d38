/* A Vulkan driver that wraps the one in VULKAN_IMPORT_CHECK_DRIVER, and exits the process before a call
   that can fault a GPU: a submit while an import is unmapped, the free of such an import, or, on NVIDIA's driver,
   an import that cannot be pinned. With VULKAN_IMPORT_CHECK_AS_NVIDIA, any device has that driver's name.
   VULKAN_IMPORT_CHECK_LOG prints each import. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define IMPORT_MEMORY_HOST_POINTER_INFO 1000178000
#define MAX_IMPORT_COUNT 65536
#define DEVICE_NAME_OFFSET 20

/* The leading fields of Vulkan's structures, declared here to avoid a dependency on its headers. */
typedef struct Header {
    uint32_t type;
    const struct Header *next;
} Header;
typedef struct {
    Header header;
    uint64_t bytes;
} AllocateInfo;
typedef struct {
    Header header;
    uint32_t handle_type;
    void *pointer;
} ImportInfo;
typedef void *(*GetAddress)(void *, const char *);

static struct {
    uint64_t memory, bytes;
    void *pointer;
} imports[MAX_IMPORT_COUNT];
static size_t import_count;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static int is_nvidia;

static GetAddress next_get_device_address;
static void (*next_get_properties)(void *, void *), (*next_get_properties2)(void *, void *);
static int (*next_allocate)(void *, const AllocateInfo *, const void *, uint64_t *);
static void (*next_free)(void *, uint64_t, const void *);
static int (*next_submit)(void *, uint32_t, const void *, uint64_t);

static void check_mapped(size_t index) {
    if (msync(imports[index].pointer, imports[index].bytes, MS_ASYNC) != 0) {
        fprintf(stderr, "%zu imported bytes are unmapped before vkFreeMemory\n", (size_t)imports[index].bytes);
        _exit(1);
    }
}

static void check_pinnable(uintptr_t start, uintptr_t end) {
    FILE *maps = fopen("/proc/self/maps", "r");
    uintptr_t mapping_start, mapping_end;
    char permissions[5];
    while (fscanf(maps, "%lx-%lx %4s%*[^\n]", &mapping_start, &mapping_end, permissions) == 3)
        if (mapping_start < end && start < mapping_end && strcmp(permissions, "rw-p") != 0) {
            fprintf(stderr, "an import has pages with the permissions %s\n", permissions);
            _exit(1);
        }
    fclose(maps);
}

static int allocate_memory(void *device, const AllocateInfo *info, const void *callbacks, uint64_t *memory) {
    const Header *import = info->header.next;
    while (import && import->type != IMPORT_MEMORY_HOST_POINTER_INFO)
        import = import->next;
    if (!import)
        return next_allocate(device, info, callbacks, memory);

    void *pointer = ((const ImportInfo *)import)->pointer;
    if (is_nvidia)
        check_pinnable((uintptr_t)pointer, (uintptr_t)pointer + info->bytes);
    int result = next_allocate(device, info, callbacks, memory);
    pthread_mutex_lock(&mutex);
    if (result != 0 || import_count == MAX_IMPORT_COUNT) {
        fprintf(stderr, "an import of %zu bytes failed with %d\n", (size_t)info->bytes, result);
        _exit(1);
    }
    imports[import_count].memory = *memory;
    imports[import_count].bytes = info->bytes;
    imports[import_count++].pointer = pointer;
    if (getenv("VULKAN_IMPORT_CHECK_LOG"))
        fprintf(stderr, "imported %zu bytes\n", (size_t)info->bytes);
    pthread_mutex_unlock(&mutex);
    return result;
}

static void free_memory(void *device, uint64_t memory, const void *callbacks) {
    pthread_mutex_lock(&mutex);
    for (size_t i = 0; i < import_count; i++)
        if (imports[i].memory == memory) {
            check_mapped(i);
            imports[i] = imports[--import_count];
        }
    pthread_mutex_unlock(&mutex);
    next_free(device, memory, callbacks);
}

static int submit_to_queue(void *queue, uint32_t count, const void *submissions, uint64_t fence) {
    pthread_mutex_lock(&mutex);
    for (size_t i = 0; i < import_count; i++)
        check_mapped(i);
    pthread_mutex_unlock(&mutex);
    return next_submit(queue, count, submissions, fence);
}

static void *get_device_address(void *device, const char *name) {
    void *function = next_get_device_address(device, name);
    if (strcmp(name, "vkAllocateMemory") == 0)
        return next_allocate = function, allocate_memory;
    if (strcmp(name, "vkFreeMemory") == 0)
        return next_free = function, free_memory;
    if (strcmp(name, "vkQueueSubmit") == 0)
        return next_submit = function, submit_to_queue;
    return function;
}

static void identify_device(char *name) {
    if (getenv("VULKAN_IMPORT_CHECK_AS_NVIDIA"))
        strcpy(name, "emulated NVIDIA_PROPRIETARY");
    is_nvidia |= strstr(name, "NVIDIA") != NULL;
}

static void get_properties(void *device, char *properties) {
    next_get_properties(device, properties);
    identify_device(properties + DEVICE_NAME_OFFSET);
}

static void get_properties2(void *device, char *properties) {
    next_get_properties2(device, properties);
    identify_device(properties + sizeof(Header) + DEVICE_NAME_OFFSET);
}

static void *find_driver_symbol(const char *name) {
    return dlsym(dlopen(getenv("VULKAN_IMPORT_CHECK_DRIVER"), RTLD_NOW), name);
}

int vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    /* Later versions let the loader find the entry points without this library. */
    *version = *version < 5 ? *version : 5;
    return ((int (*)(uint32_t *))find_driver_symbol(__func__))(version);
}

void *vk_icdGetPhysicalDeviceProcAddr(void *instance, const char *name) {
    return ((GetAddress)find_driver_symbol(__func__))(instance, name);
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    void *function = ((GetAddress)find_driver_symbol(__func__))(instance, name);
    if (function && strcmp(name, "vkGetDeviceProcAddr") == 0)
        return next_get_device_address = function, get_device_address;
    if (function && strcmp(name, "vkGetPhysicalDeviceProperties") == 0)
        return next_get_properties = function, get_properties;
    if (function && strstr(name, "vkGetPhysicalDeviceProperties2"))
        return next_get_properties2 = function, get_properties2;
    return function;
}
