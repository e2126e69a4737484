#include <dlfcn.h>
#include <string.h>

#include "backends/cuda.h"
#include "backends/host_functions.h"
#include "support/error.h"

struct cuda_driver driver;

static pthread_mutex_t opening_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool started; /* some thread has begun to initialise the driver */
static atomic_bool usable, forked;
static int device_count;
static _Atomic(struct cuda_device *) devices[MAX_DEVICES];

static void after_fork_in_child(void) {
    forked = started;
    usable = false;
    pthread_mutex_init(&opening_lock, NULL);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

vmmem_status cuda_failure(cu_result result, const char *function) {
    const char *name = NULL;
    driver.cuGetErrorName(result, &name);
    return fail(result == CU_OUT_OF_MEMORY ? VMMEM_OUT_OF_MEMORY : VMMEM_DEVICE_ERROR,
                "CUDA: %s failed with %s (%d)%s", function, name ? name : "an unknown error",
                result,
                result == CU_NOT_INITIALIZED ? "; was this process forked after using CUDA?" : "");
}

static vmmem_status load_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return fail(VMMEM_DEVICE_ERROR, "CUDA is not available: no NVIDIA driver was found (%s)",
                    dlerror());
#define CUDA_SYMBOL(name, suffix, parameters) {#name suffix, (void **)&driver.name},
    static const struct {
        const char *name;
        void **slot;
    } symbols[] = {CUDA_FUNCTIONS(CUDA_SYMBOL)};
    /* Before CUDA 12.3 there is only this version. It has the parameters that vmmem uses. */
    driver.cuStreamGetCaptureInfo = dlsym(library, "cuStreamGetCaptureInfo_v2");
    for (size_t index = 0; index < sizeof symbols / sizeof *symbols; index++) {
        void *function = dlsym(library, symbols[index].name);
        if (function)
            *symbols[index].slot = function;
        else if (!*symbols[index].slot)
            return fail(VMMEM_DEVICE_ERROR,
                        "CUDA is not available: the driver lacks %s; CUDA 12 or later is needed",
                        symbols[index].name);
    }
    host_functions_come_from(driver.cuInit);
    started = true;
    TRY(CU(cuInit, 0));
    TRY(CU(cuDeviceGetCount, &device_count));
    device_count = device_count < MAX_DEVICES ? device_count : MAX_DEVICES;
    usable = true;
    return VMMEM_OK;
}

vmmem_status cuda_ready(void) {
    if (likely(usable))
        return VMMEM_OK;
    if (forked)
        return fail(VMMEM_DEVICE_ERROR, "CUDA cannot be used in a process that was forked after "
                                        "using it; start the process with 'spawn' instead");
    pthread_mutex_lock(&opening_lock);
    vmmem_status status = usable ? VMMEM_OK : load_driver();
    pthread_mutex_unlock(&opening_lock);
    return status;
}

static vmmem_status enter(struct cuda_device *device, struct cuda_scope *scope) {
    TRY(CU(cuCtxPushCurrent, device->context));
    *scope = (struct cuda_scope){device, CU_CAPTURE_RELAXED};
    vmmem_status status = CU(cuThreadExchangeStreamCaptureMode, &scope->capture_mode);
    void *popped;
    if (status != VMMEM_OK)
        (void)CU_UNDO(cuCtxPopCurrent, &popped);
    return status;
}

static vmmem_status describe_device(struct cuda_device *device, int id) {
    int integrated;
    struct cuda_scope scope;
    pthread_mutex_init(&device->events_lock, NULL);
    pthread_rwlock_init(&device->captures_lock, NULL);
    pthread_mutex_init(&device->mappings_lock, NULL);
    list_init(&device->mappings);
    list_init(&device->stale_mappings);
    TRY(CU(cuDeviceGet, &device->handle, id));
    TRY(CU(cuDeviceTotalMem, &device->total_bytes, device->handle));
    TRY(CU(cuDeviceGetAttribute, &integrated, CU_ATTRIBUTE_INTEGRATED, device->handle));
    device->is_integrated = integrated;
    TRY(cuda_find_possible_peers(device, device_count));
    TRY(CU(cuDevicePrimaryCtxRetain, &device->context, device->handle));
    TRY(enter(device, &scope));
    return cuda_leave(&scope, cuda_init_backend(device, id));
}

static vmmem_status create_device(int id) {
    struct cuda_device *device = calloc(1, sizeof *device);
    vmmem_status status = device ? describe_device(device, id) : fail_bookkeeping();
    if (status != VMMEM_OK) {
        free(device);
        return status;
    }
    cuda_admit_new_device(id);
    store_release(&devices[id], device);
    return VMMEM_OK;
}

struct cuda_device *cuda_device_if_open(int id) {
    ASSERT(id >= 0 && id < MAX_DEVICES);
    return load_acquire(&devices[id]);
}

vmmem_status cuda_device_open(int id, struct cuda_device **device) {
    TRY(cuda_ready());
    if (id < 0 || id >= device_count)
        return fail(VMMEM_DEVICE_ERROR, "there is no device cuda:%d; the driver has %d device(s)",
                    id, device_count);
    if (likely(*device = load_acquire(&devices[id])))
        return VMMEM_OK;
    pthread_mutex_lock(&opening_lock);
    vmmem_status status = load_acquire(&devices[id]) ? VMMEM_OK : create_device(id);
    pthread_mutex_unlock(&opening_lock);
    *device = load_acquire(&devices[id]);
    return status;
}

static vmmem_status current_device(int *id) {
    int current, candidate;
    TRY(CU(cuCtxGetDevice, &current));
    for (*id = 0; *id < device_count; ++*id) {
        TRY(CU(cuDeviceGet, &candidate, *id));
        if (candidate == current)
            break;
    }
    return VMMEM_OK;
}

vmmem_status cuda_likeliest_device(int *id) {
    void *context;
    TRY(cuda_ready());
    TRY(CU(cuCtxGetCurrent, &context));
    if (context)
        return current_device(id);
    for (*id = 0; *id < device_count; ++*id)
        if (load_acquire(&devices[*id]))
            return VMMEM_OK;
    *id = 0;
    return VMMEM_OK;
}

vmmem_status cuda_device_of_context(void *context, int *id) {
    for (*id = 0; *id < device_count; ++*id) {
        struct cuda_device *device = load_acquire(&devices[*id]);
        if (device && device->context == context)
            return VMMEM_OK;
    }
    void *popped;
    TRY(CU(cuCtxPushCurrent, context));
    vmmem_status status = current_device(id);
    (void)CU_UNDO(cuCtxPopCurrent, &popped);
    TRY(status);
    struct cuda_device *device;
    TRY(cuda_device_open(*id, &device));
    if (device->context != context)
        return fail(VMMEM_INVALID_ARGUMENT, "the stream is not of cuda:%d's primary context", *id);
    return VMMEM_OK;
}

vmmem_status cuda_device_with_uuid(const unsigned char uuid[CU_UUID_BYTES], int *id) {
    TRY(cuda_ready());
    for (*id = 0; *id < device_count; ++*id) {
        int handle;
        unsigned char candidate[CU_UUID_BYTES];
        TRY(CU(cuDeviceGet, &handle, *id));
        TRY(CU(cuDeviceGetUuid, candidate, handle));
        if (memcmp(candidate, uuid, sizeof candidate) == 0)
            return VMMEM_OK;
    }
    return fail(VMMEM_DEVICE_ERROR, "the memory is on a CUDA device that this process cannot see; "
                                    "check CUDA_VISIBLE_DEVICES");
}

vmmem_status cuda_enter(int id, struct cuda_scope *scope) {
    struct cuda_device *device;
    TRY(cuda_device_open(id, &device));
    return enter(device, scope);
}

vmmem_status cuda_leave(struct cuda_scope *scope, vmmem_status status) {
    void *popped;
    (void)CU_UNDO(cuThreadExchangeStreamCaptureMode, &scope->capture_mode);
    (void)CU_UNDO(cuCtxPopCurrent, &popped);
    return status;
}

vmmem_status vmmem_cuda_device_count(int *count) {
    *count = 0;
    TRY(cuda_ready());
    *count = device_count;
    return VMMEM_OK;
}

vmmem_status vmmem_cuda_memory_info(int device_id, size_t *free_bytes, size_t *total_bytes) {
    struct cuda_scope scope;
    TRY(cuda_enter(device_id, &scope));
    return cuda_leave(&scope, CU(cuMemGetInfo, free_bytes, total_bytes));
}
