/* Devices, their properties and their primary contexts. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#include "runtime.h"

/* The runtime answers from what it remembers, where it can. Otherwise tests that count driver calls
 * would count a cudaGetDevice for each tensor. */
static atomic_int device_count;
static _Thread_local int thread_device;
static _Thread_local bool context_is_current;

static CUresult initialise(void) {
    if (device_count)
        return CUDA_SUCCESS;
    int count = 0;
    CUresult result = cuInit(0);
    result = result ? result : cuDeviceGetCount(&count);
    device_count = count;
    return result;
}

static CUresult check_device(int device) {
    CUresult result = initialise();
    return result || (device >= 0 && device < device_count) ? result : CUDA_ERROR_INVALID_DEVICE;
}

CUresult primary_context(int device, CUcontext *context) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static CUcontext retained[MAX_DEVICES];
    CUresult result = check_device(device);
    if (result)
        return result;
    pthread_mutex_lock(&lock);
    if (!retained[device])
        result = cuDevicePrimaryCtxRetain(&retained[device], device);
    *context = retained[device];
    pthread_mutex_unlock(&lock);
    return result;
}

CUresult use_device(void) {
    if (context_is_current)
        return CUDA_SUCCESS;
    CUcontext context;
    CUresult result = primary_context(thread_device, &context);
    result = result ? result : cuCtxSetCurrent(context);
    context_is_current = result == CUDA_SUCCESS;
    return result;
}

int current_device(void) { return thread_device; }

cudaError_t cudaGetDeviceCount(int *count) {
    TRY(initialise());
    *count = device_count;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = thread_device;
    return noted(initialise());
}

cudaError_t cudaSetDevice(int device) {
    TRY(check_device(device));
    context_is_current &= device == thread_device;
    thread_device = device;
    return noted(use_device());
}

cudaError_t cudaDeviceSynchronize(void) { return FORWARD(cuCtxSynchronize()); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    int unwanted;
    return FORWARD(
        cuCtxGetStreamPriorityRange(least ? least : &unwanted, greatest ? greatest : &unwanted));
}

/* ---- Versions and entry points ---- */

cudaError_t cudaDriverGetVersion(int *version) { return noted(cuDriverGetVersion(version)); }

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    return noted(cuGetProcAddress(name, function, (int)version, flags,
                                  (CUdriverProcAddressQueryResult *)status));
}

/* ---- Properties ---- */

#define LIMIT(attribute, field, value)                                                             \
    {cudaDevAttr##attribute, offsetof(struct cudaDeviceProp, field), value}

/* Libraries divide by these when they shape a launch, and the simulated driver has none of them.
 * Each field is an int, or a size_t whose low half comes first. */
static const struct limit {
    enum cudaDeviceAttr attribute;
    size_t offset;
    int value;
} limits[] = {
    LIMIT(WarpSize, warpSize, 32),
    LIMIT(MultiProcessorCount, multiProcessorCount, 128),
    LIMIT(MaxThreadsPerBlock, maxThreadsPerBlock, 1024),
    LIMIT(MaxThreadsPerMultiProcessor, maxThreadsPerMultiProcessor, 2048),
    LIMIT(MaxBlocksPerMultiprocessor, maxBlocksPerMultiProcessor, 32),
    LIMIT(MaxBlockDimX, maxThreadsDim[0], 1024),
    LIMIT(MaxBlockDimY, maxThreadsDim[1], 1024),
    LIMIT(MaxBlockDimZ, maxThreadsDim[2], 64),
    LIMIT(MaxGridDimX, maxGridSize[0], INT32_MAX),
    LIMIT(MaxGridDimY, maxGridSize[1], 65535),
    LIMIT(MaxGridDimZ, maxGridSize[2], 65535),
    LIMIT(MaxRegistersPerBlock, regsPerBlock, 65536),
    LIMIT(MaxRegistersPerMultiprocessor, regsPerMultiprocessor, 65536),
    LIMIT(MaxSharedMemoryPerBlock, sharedMemPerBlock, 48 << 10),
    LIMIT(MaxSharedMemoryPerBlockOptin, sharedMemPerBlockOptin, 227 << 10),
    LIMIT(MaxSharedMemoryPerMultiprocessor, sharedMemPerMultiprocessor, 228 << 10),
    LIMIT(TotalConstantMemory, totalConstMem, 64 << 10),
    LIMIT(L2CacheSize, l2CacheSize, 50 << 20),
    LIMIT(MaxPitch, memPitch, INT32_MAX),
};
static const struct limit *const limits_end = limits + sizeof limits / sizeof *limits;

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    TRY(check_device(device));
    for (const struct limit *limit = limits; limit < limits_end; limit++)
        if (limit->attribute == attribute) {
            *value = limit->value;
            return cudaSuccess;
        }
    return noted(cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device));
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    TRY(check_device(device));
    *properties = (struct cudaDeviceProp){.pciBusID = device, .uuid.bytes = {(char)(device + 1)}};
    for (const struct limit *limit = limits; limit < limits_end; limit++)
        memcpy((char *)properties + limit->offset, &limit->value, sizeof limit->value);
    TRY(cuDeviceGetName(properties->name, sizeof properties->name, device));
    TRY(cuDeviceTotalMem(&properties->totalGlobalMem, device));
    TRY(cudaDeviceGetAttribute(&properties->major, cudaDevAttrComputeCapabilityMajor, device));
    TRY(cudaDeviceGetAttribute(&properties->minor, cudaDevAttrComputeCapabilityMinor, device));
    TRY(cudaDeviceGetAttribute(&properties->integrated, cudaDevAttrIntegrated, device));
    return cudaDeviceGetAttribute(&properties->unifiedAddressing, cudaDevAttrUnifiedAddressing,
                                  device);
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int length, int device) {
    snprintf(text, (size_t)length, "0000:%02x:00.0", device);
    return noted(check_device(device));
}

/* ---- Peers ---- */

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    TRY(initialise());
    return noted(cuDeviceCanAccessPeer(can, device, peer));
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
    CUcontext context;
    TRY(primary_context(peer, &context));
    return FORWARD(cuCtxEnablePeerAccess(context, flags));
}
