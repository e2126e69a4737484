/* cuGetProcAddress, through which NVIDIA's bindings find everything. */
#include "work.h"

/* cuda.core insists on finding every function of a CUDA 13 driver, even those it never calls. */
static CUresult not_simulated(void) { return CUDA_ERROR_NOT_SUPPORTED; }

/* cuda.h turns the second use of the name into its current symbol, such as cuMemAlloc_v2. */
#define ENTRY(name, since) {#name, since, (void *)name}

/* A later row of the same name is a later ABI. */
static const struct {
    const char *name;
    int since;
    void *function;
} entries[] = {
    ENTRY(cuInit, 0),
    ENTRY(cuDriverGetVersion, 0),
    ENTRY(cuGetErrorName, 0),
    ENTRY(cuGetErrorString, 0),
    ENTRY(cuDeviceGet, 0),
    ENTRY(cuDeviceGetCount, 0),
    ENTRY(cuDeviceGetName, 0),
    ENTRY(cuDeviceGetUuid, 11040),
    ENTRY(cuDeviceGetAttribute, 0),
    ENTRY(cuDeviceTotalMem, 3020),
    ENTRY(cuDeviceCanAccessPeer, 0),
    ENTRY(cuDevicePrimaryCtxRetain, 0),
    ENTRY(cuDevicePrimaryCtxRelease, 11000),
    ENTRY(cuDevicePrimaryCtxGetState, 0),
    ENTRY(cuCtxPushCurrent, 4000),
    ENTRY(cuCtxPopCurrent, 4000),
    ENTRY(cuCtxSetCurrent, 0),
    ENTRY(cuCtxGetCurrent, 0),
    ENTRY(cuCtxGetDevice, 0),
    ENTRY(cuCtxSynchronize, 0),
    ENTRY(cuCtxGetStreamPriorityRange, 0),
    ENTRY(cuCtxEnablePeerAccess, 0),
    ENTRY(cuCtxDisablePeerAccess, 0),
    ENTRY(cuMemGetInfo, 3020),
    ENTRY(cuMemAlloc, 3020),
    ENTRY(cuMemAllocManaged, 0),
    ENTRY(cuMemFree, 3020),
    ENTRY(cuMemHostAlloc, 0),
    ENTRY(cuMemAllocHost, 3020),
    ENTRY(cuMemFreeHost, 0),
    ENTRY(cuMemHostRegister, 6050),
    ENTRY(cuMemHostUnregister, 0),
    ENTRY(cuPointerGetAttribute, 0),
    ENTRY(cuPointerGetAttributes, 0),
    ENTRY(cuMemGetAddressRange, 3020),
    ENTRY(cuIpcGetMemHandle, 0),
    ENTRY(cuIpcOpenMemHandle, 11000),
    ENTRY(cuIpcCloseMemHandle, 0),
    ENTRY(cuIpcGetEventHandle, 0),
    ENTRY(cuIpcOpenEventHandle, 0),
    ENTRY(cuMemGetAllocationGranularity, 0),
    ENTRY(cuMemAddressReserve, 0),
    ENTRY(cuMemAddressFree, 0),
    ENTRY(cuMemCreate, 0),
    ENTRY(cuMemRelease, 0),
    ENTRY(cuMemExportToShareableHandle, 0),
    ENTRY(cuMemImportFromShareableHandle, 0),
    ENTRY(cuMemMap, 0),
    ENTRY(cuMemUnmap, 0),
    ENTRY(cuMemSetAccess, 0),
    ENTRY(cuMemGetAccess, 0),
    ENTRY(cuMemcpy, 0),
    ENTRY(cuMemcpyAsync, 0),
    ENTRY(cuMemcpy2DAsync, 3020),
    ENTRY(cuMemcpyPeerAsync, 0),
    ENTRY(cuMemcpyHtoD, 3020),
    ENTRY(cuMemcpyHtoDAsync, 3020),
    ENTRY(cuMemcpyDtoH, 3020),
    ENTRY(cuMemcpyDtoHAsync, 3020),
    ENTRY(cuMemcpyDtoD, 3020),
    ENTRY(cuMemcpyDtoDAsync, 3020),
    ENTRY(cuMemsetD8, 3020),
    ENTRY(cuMemsetD16, 3020),
    ENTRY(cuMemsetD32, 3020),
    ENTRY(cuMemsetD8Async, 0),
    ENTRY(cuMemsetD16Async, 0),
    ENTRY(cuMemsetD32Async, 0),
    ENTRY(cuStreamCreate, 0),
    ENTRY(cuStreamCreateWithPriority, 0),
    ENTRY(cuStreamDestroy, 4000),
    ENTRY(cuStreamGetId, 0),
    ENTRY(cuStreamGetCtx, 0),
    ENTRY(cuStreamGetDevice, 0),
    ENTRY(cuStreamGetFlags, 0),
    ENTRY(cuStreamGetPriority, 0),
    ENTRY(cuStreamSynchronize, 0),
    ENTRY(cuStreamQuery, 0),
    ENTRY(cuStreamWaitEvent, 0),
    ENTRY(cuStreamIsCapturing, 0),
    ENTRY(cuStreamBeginCapture, 10010),
    ENTRY(cuStreamEndCapture, 0),
    ENTRY(cuThreadExchangeStreamCaptureMode, 0),
    ENTRY(cuGraphDestroy, 0),
    ENTRY(cuGraphGetNodes, 0),
    ENTRY(cuGraphInstantiateWithFlags, 0),
    ENTRY(cuGraphInstantiate, 12000),
    ENTRY(cuGraphUpload, 0),
    ENTRY(cuGraphLaunch, 0),
    ENTRY(cuGraphExecDestroy, 0),
    ENTRY(cuEventCreate, 0),
    ENTRY(cuEventDestroy, 4000),
    ENTRY(cuEventRecord, 0),
    ENTRY(cuEventRecordWithFlags, 0),
    ENTRY(cuEventQuery, 0),
    ENTRY(cuEventSynchronize, 0),
    ENTRY(cuLaunchHostFunc, 0),
    ENTRY(cuModuleLoadData, 0),
    ENTRY(cuModuleLoadDataEx, 0),
    ENTRY(cuModuleUnload, 0),
    ENTRY(cuModuleGetFunction, 0),
    ENTRY(cuFuncGetAttribute, 0),
    ENTRY(cuFuncSetAttribute, 0),
    ENTRY(cuLaunchKernel, 0),
    ENTRY(cuGetProcAddress, 12000),
    {"cuCtxGetDevice", 13000, (void *)cuCtxGetDevice_v2},
    {"cuCtxSynchronize", 13000, (void *)cuCtxSynchronize_v2},
    {"cuStreamGetCtx", 12050, (void *)cuStreamGetCtx_v2},
    {"cuStreamGetCaptureInfo", 11030, (void *)cuStreamGetCaptureInfo_v2},
    ENTRY(cuStreamGetCaptureInfo, 12030),
    {"cuLaunchHostFunc", 13020, (void *)not_simulated},
};

/* NVRTC looks for NVIDIA's private interfaces in whatever driver it finds. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) {
    (void)id;
    *table = NULL;
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    *function = NULL;
    if (version > CUDA_VERSION)
        return CUDA_ERROR_INVALID_VALUE;
    if (strncmp(name, "cu", 2) == 0)
        *function = (void *)not_simulated;
    /* The variants in which stream 0 means the per-thread stream are not simulated. */
    for (size_t index = 0; index < sizeof entries / sizeof *entries; index++)
        if (flags != CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM &&
            strcmp(entries[index].name, name) == 0 && version >= entries[index].since)
            *function = entries[index].function;
    if (status)
        *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
