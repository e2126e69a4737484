/* The part of the CUDA driver API that vmmem uses, written from its documentation so that building
 * needs no toolkit. A test compares it with the real cuda.h. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef int cu_result;
typedef unsigned long long cu_u64; /* device addresses, memory handles, flags and ids */

enum {
    CU_OK = 0,
    CU_OUT_OF_MEMORY = 2,
    CU_NOT_INITIALIZED = 3,
    CU_DEINITIALIZED = 4,
    CU_INVALID_DEVICE = 101,
    CU_PEER_ACCESS_UNSUPPORTED = 217,
    CU_NOT_READY = 600,
    CU_TOO_MANY_PEERS = 711,
    CU_NOT_SUPPORTED = 801,
    CU_CAPTURE_IMPLICIT = 906,

    CU_ATTRIBUTE_INTEGRATED = 18,
    CU_ATTRIBUTE_VIRTUAL_MEMORY = 102,
    CU_ATTRIBUTE_EXPORTS_DESCRIPTORS = 103,
    CU_ATTRIBUTE_VIRTUAL_MEMORY_RDMA = 110,
    CU_HOST_PORTABLE = 1,
    CU_NON_BLOCKING = 1,
    CU_NO_TIMING = 2,
    CU_CAPTURE_RELAXED = 2,
    CU_ALLOCATION_PINNED = 1,
    CU_HANDLE_DESCRIPTOR = 1,
    CU_UUID_BYTES = 16,
    CU_LOCATION_DEVICE = 1,
    CU_ACCESS_READ_WRITE = 3,
    CU_GRANULARITY_MINIMUM = 0,
    CU_MEMORY_HOST = 1,
    CU_MEMORY_UNIFIED = 4,
};

#define CU_LEGACY_STREAM ((void *)1)
#define CU_THREAD_STREAM ((void *)2)

struct cu_location {
    int type, id;
};

struct cu_allocation {
    int type, handle_types;
    struct cu_location location;
    void *windows_metadata;
    uint8_t compression, rdma_capable, other_flags[6];
};

struct cu_access {
    struct cu_location location;
    int flags;
};

struct cu_rows {
    size_t x, y;
    int memory_type;
    const void *host;
    cu_u64 device;
    void *array;
    size_t pitch;
};

struct cu_rows_copy {
    struct cu_rows src, dst;
    size_t width, height;
};

/* X(name, suffix of the exported symbol, parameters). Each returns a cu_result. */
#define CUDA_FUNCTIONS(X)                                                                          \
    X(cuInit, "", (unsigned))                                                                      \
    X(cuGetErrorName, "", (cu_result, const char **))                                              \
    X(cuDeviceGetCount, "", (int *))                                                               \
    X(cuDeviceGet, "", (int *, int))                                                               \
    X(cuDeviceGetAttribute, "", (int *, int, int))                                                 \
    X(cuDeviceGetUuid, "_v2", (unsigned char *, int))                                              \
    X(cuDeviceTotalMem, "_v2", (size_t *, int))                                                    \
    X(cuDeviceCanAccessPeer, "", (int *, int, int))                                                \
    X(cuDevicePrimaryCtxGetState, "", (int, unsigned *, int *))                                    \
    X(cuDevicePrimaryCtxRetain, "", (void **, int))                                                \
    X(cuCtxPushCurrent, "_v2", (void *))                                                           \
    X(cuCtxPopCurrent, "_v2", (void **))                                                           \
    X(cuCtxGetCurrent, "", (void **))                                                              \
    X(cuCtxGetDevice, "", (int *))                                                                 \
    X(cuCtxSynchronize, "", (void))                                                                \
    X(cuThreadExchangeStreamCaptureMode, "", (int *))                                              \
    X(cuMemGetInfo, "_v2", (size_t *, size_t *))                                                   \
    X(cuMemAlloc, "_v2", (cu_u64 *, size_t))                                                       \
    X(cuMemFree, "_v2", (cu_u64))                                                                  \
    X(cuMemHostAlloc, "", (void **, size_t, unsigned))                                             \
    X(cuMemFreeHost, "", (void *))                                                                 \
    X(cuMemGetAllocationGranularity, "", (size_t *, const struct cu_allocation *, int))            \
    X(cuMemAddressReserve, "", (cu_u64 *, size_t, size_t, cu_u64, cu_u64))                         \
    X(cuMemAddressFree, "", (cu_u64, size_t))                                                      \
    X(cuMemCreate, "", (cu_u64 *, size_t, const struct cu_allocation *, cu_u64))                   \
    X(cuMemRelease, "", (cu_u64))                                                                  \
    X(cuMemMap, "", (cu_u64, size_t, size_t, cu_u64, cu_u64))                                      \
    X(cuMemUnmap, "", (cu_u64, size_t))                                                            \
    X(cuMemSetAccess, "", (cu_u64, size_t, const struct cu_access *, size_t))                      \
    X(cuMemExportToShareableHandle, "", (void *, cu_u64, int, cu_u64))                             \
    X(cuMemImportFromShareableHandle, "", (cu_u64 *, void *, int))                                 \
    X(cuMemcpyAsync, "", (cu_u64, cu_u64, size_t, void *))                                         \
    X(cuMemcpy2DAsync, "_v2", (const struct cu_rows_copy *, void *))                               \
    X(cuMemcpyPeerAsync, "", (cu_u64, void *, cu_u64, void *, size_t, void *))                     \
    X(cuMemsetD8Async, "", (cu_u64, unsigned char, size_t, void *))                                \
    X(cuStreamCreate, "", (void **, unsigned))                                                     \
    X(cuStreamDestroy, "_v2", (void *))                                                            \
    X(cuStreamSynchronize, "", (void *))                                                           \
    X(cuStreamQuery, "", (void *))                                                                 \
    X(cuStreamWaitEvent, "", (void *, void *, unsigned))                                           \
    X(cuStreamGetId, "", (void *, cu_u64 *))                                                       \
    X(cuStreamGetCtx, "", (void *, void **))                                                       \
    X(cuStreamIsCapturing, "", (void *, int *))                                                    \
    X(cuStreamGetCaptureInfo, "_v3", (void *, int *, cu_u64 *, void *, void *, void *, size_t *))  \
    X(cuEventCreate, "", (void **, unsigned))                                                      \
    X(cuEventDestroy, "_v2", (void *))                                                             \
    X(cuEventRecord, "", (void *, void *))                                                         \
    X(cuEventQuery, "", (void *))                                                                  \
    X(cuEventSynchronize, "", (void *))
