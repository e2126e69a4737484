/* Initialisation, devices, contexts, and the controls that tests use. */
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "sim.h"

enum { MAX_DEPTH = 32, MAX_NAMES = 128, STATUS_FOR_VIOLATIONS = 70 };

struct settings settings;
struct CUctx_st contexts[MAX_DEVICES];
long live[RESOURCES];

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static pid_t initialised_in;
static const char *current_call;
static int violations;

static _Thread_local CUcontext stack[MAX_DEPTH];
static _Thread_local int depth;

static struct {
    const char *name;
    long count;
} calls[MAX_NAMES];

static struct {
    char name[64];
    long countdown, times;
    CUresult result;
} fault;

void *checked(void *pointer) {
    if (!pointer) {
        fputs("simulated CUDA driver: out of host memory or address space\n", stderr);
        abort();
    }
    return pointer;
}

CUresult violation(CUresult result, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "CUDA violation in %s: ", current_call);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    violations++;
    return result;
}

__attribute__((destructor)) static void fail_if_violated(void) {
    if (violations)
        _exit(STATUS_FOR_VIOLATIONS);
}

/* An empty prefix matches every call; "cuMemAlloc" also matches cuMemAlloc_v2. */
static bool is_named(const char *call, const char *name) {
    size_t length = strlen(name);
    return strncmp(call, name, length) == 0 && (!length || !call[length] || call[length] == '_');
}

CUcontext current_context(void) { return depth ? stack[depth - 1] : NULL; }

CUresult begin_call(const char *name, int kind) {
    /* Checked before locking: in a forked child, the lock may be held by a thread that is gone. */
    if (initialised_in && initialised_in != getpid())
        pthread_mutex_init(&lock, NULL);
    pthread_mutex_lock(&lock);
    current_call = name;
    int index = 0;
    while (calls[index].name && calls[index].name != name)
        index++;
    calls[index].name = name;
    calls[index].count++;

    if (initialised_in ? initialised_in != getpid() : kind & NEEDS_INIT)
        return CUDA_ERROR_NOT_INITIALIZED;
    if (fault.times && is_named(name, fault.name) && --fault.countdown <= 0) {
        fault.times--;
        return fault.result;
    }
    if ((kind & NEEDS_CONTEXT) == NEEDS_CONTEXT && !current_context())
        return violation(CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    return kind & UNSAFE ? check_unsafe_call() : CUDA_SUCCESS;
}

void end_call(CUresult *unused) {
    (void)unused;
    pthread_mutex_unlock(&lock);
}

/* ---- Controls ---- */

/* From the nth call of that name on, `times` calls give `result`. Returns how many failures of the
 * previous setting were left unused. */
long cuSimFail(const char *name, long nth, long times, CUresult result) {
    long unspent = fault.times;
    snprintf(fault.name, sizeof fault.name, "%s", name);
    fault.countdown = nth;
    fault.times = times;
    fault.result = result;
    return unspent;
}

const char *cuSimCallName(int index) { return calls[index].name; }

long cuSimCallCount(int index) { return calls[index].count; }

long cuSimLive(int resource) { return live[resource]; }

void cuSimSetPageableLate(int late) { settings.pageable_is_late = late; }

int cuSimTakeViolations(void) {
    int count = violations;
    violations = 0;
    return count;
}

/* ---- Devices ---- */

static size_t setting(const char *name, size_t fallback) {
    const char *text = getenv(name);
    return text && *text ? strtoull(text, NULL, 0) : fallback;
}

CUresult cuInit(unsigned flags) {
    CALL(ANY_TIME);
    REQUIRE(flags == 0, "flags must be 0");
    if (initialised_in)
        return CUDA_SUCCESS;
    size_t devices = setting("CUDA_SIM_DEVICES", 1);
    settings = (struct settings){
        .devices = devices < MAX_DEVICES ? (int)devices : MAX_DEVICES,
        .memory = setting("CUDA_SIM_MEMORY", (size_t)4 << 30),
        .granularity = setting("CUDA_SIM_GRANULARITY", 2 << 20),
        .polls = (unsigned)setting("CUDA_SIM_POLLS", 1000),
        .pageable_is_late = setting("CUDA_SIM_PAGEABLE_LATE", 0),
    };
    if (!settings.devices)
        return CUDA_ERROR_NO_DEVICE;
    for (int device = 0; device < settings.devices; device++) {
        contexts[device].device = device;
        contexts[device].has_virtual_memory = !(setting("CUDA_SIM_NO_VMM", 0) >> device & 1);
    }
    initialised_in = getpid();
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
#define NAME(code)                                                                                 \
    case code:                                                                                     \
        *name = #code;                                                                             \
        return CUDA_SUCCESS
    switch (error) {
        NAME(CUDA_SUCCESS);
        NAME(CUDA_ERROR_INVALID_VALUE);
        NAME(CUDA_ERROR_OUT_OF_MEMORY);
        NAME(CUDA_ERROR_NOT_INITIALIZED);
        NAME(CUDA_ERROR_DEINITIALIZED);
        NAME(CUDA_ERROR_NO_DEVICE);
        NAME(CUDA_ERROR_INVALID_DEVICE);
        NAME(CUDA_ERROR_INVALID_CONTEXT);
        NAME(CUDA_ERROR_INVALID_HANDLE);
        NAME(CUDA_ERROR_NOT_FOUND);
        NAME(CUDA_ERROR_NOT_READY);
        NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
        NAME(CUDA_ERROR_NOT_SUPPORTED);
        NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        NAME(CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
        NAME(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        NAME(CUDA_ERROR_CAPTURED_EVENT);
        NAME(CUDA_ERROR_UNKNOWN);
    default:
        *name = NULL;
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuGetErrorString(CUresult error, const char **text) { return cuGetErrorName(error, text); }

static CUresult check_device(CUdevice device) {
    return device >= 0 && device < settings.devices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetCount(int *count) {
    CALL(NEEDS_INIT);
    *count = settings.devices;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    CALL(NEEDS_INIT);
    return check_device(*device = ordinal);
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    CALL(NEEDS_INIT);
    snprintf(name, (size_t)length, "Simulated device %d", device);
    return check_device(device);
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    CALL(NEEDS_INIT);
    *bytes = settings.memory;
    return check_device(device);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    CALL(NEEDS_INIT);
    TRY(check_device(device));
    if (attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)
        *value = contexts[device].has_virtual_memory;
    else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        *value = 9;
    else
        *value = attribute == CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING;
    return CUDA_SUCCESS;
}

/* ---- Contexts: only the primary ones ---- */

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    CALL(NEEDS_INIT);
    TRY(check_device(device));
    *context = &contexts[device];
    contexts[device].retains++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    CALL(NEEDS_INIT);
    TRY(check_device(device));
    if (!contexts[device].retains)
        return violation(CUDA_ERROR_INVALID_CONTEXT, "the context was not retained");
    contexts[device].retains--;
    return CUDA_SUCCESS;
}

static CUresult push(CUcontext context) {
    bool known = context >= contexts && context < contexts + MAX_DEVICES;
    if (!known || !context->retains || depth == MAX_DEPTH)
        return violation(CUDA_ERROR_INVALID_CONTEXT, "the context is dead, or pushes are leaking");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    CALL(NEEDS_INIT);
    return push(context);
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    CALL(NEEDS_CONTEXT);
    depth--;
    if (context)
        *context = stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    CALL(NEEDS_INIT);
    depth -= depth > 0;
    return context ? push(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    CALL(NEEDS_INIT);
    *context = current_context();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    CALL(NEEDS_INIT);
    if (!current_context())
        return CUDA_ERROR_INVALID_CONTEXT; /* a common way to ask whether there is one */
    *device = current_context()->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext context) {
    if (!context)
        return cuCtxGetDevice(device);
    *device = context->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize_v2(CUcontext context) {
    CALL(context ? NEEDS_INIT : NEEDS_CONTEXT);
    finish_context(context ? context : current_context());
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) { return cuCtxSynchronize_v2(NULL); }

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    *least = *greatest = 0;
    return CUDA_SUCCESS;
}
