/* Allocation, copies, fills, and memory that other processes can open. */
#include "runtime.h"

static CUdeviceptr address(const void *ptr) { return (CUdeviceptr)(uintptr_t)ptr; }

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    return FORWARD(cuMemGetInfo(free_bytes, total_bytes));
}

cudaError_t cudaMalloc(void **ptr, size_t size) {
    *ptr = NULL;
    return FORWARD(size ? cuMemAlloc((CUdeviceptr *)ptr, size) : CUDA_SUCCESS);
}

/* Programs rely on the runtime to take any device's memory, and to wait for that device first. */
cudaError_t cudaFree(void *ptr) {
    TRY(use_device());
    if (!ptr)
        return cudaSuccess;
    int device;
    CUcontext owner;
    TRY(cuPointerGetAttribute(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address(ptr)));
    TRY(primary_context(device, &owner));
    TRY(cuCtxPushCurrent(owner));
    CUresult result = cuCtxSynchronize();
    result = result ? result : cuMemFree(address(ptr));
    TRY(cuCtxPopCurrent(NULL));
    return noted(result);
}

cudaError_t cudaHostAlloc(void **ptr, size_t size, unsigned flags) {
    *ptr = NULL;
    return FORWARD(size ? cuMemHostAlloc(ptr, size, flags) : CUDA_SUCCESS);
}

cudaError_t cudaFreeHost(void *ptr) {
    TRY(cudaDeviceSynchronize());
    return noted(ptr ? cuMemFreeHost(ptr) : CUDA_SUCCESS);
}

cudaError_t cudaHostRegister(void *ptr, size_t size, unsigned flags) {
    return FORWARD(cuMemHostRegister(ptr, size, flags));
}

cudaError_t cudaHostUnregister(void *ptr) { return FORWARD(cuMemHostUnregister(ptr)); }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr) {
    TRY(use_device());
    *attributes = (struct cudaPointerAttributes){.device = cudaInvalidDeviceId};
    unsigned type;
    CUresult result = cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address(ptr));
    if (result == CUDA_ERROR_INVALID_VALUE)
        return cudaSuccess; /* pageable memory */
    TRY(result);
    attributes->type = type == CU_MEMORYTYPE_HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->devicePointer = (void *)ptr;
    attributes->hostPointer = type == CU_MEMORYTYPE_HOST ? (void *)ptr : NULL;
    return noted(cuPointerGetAttribute(&attributes->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                       address(ptr)));
}

/* ---- Copies and fills. Addresses are unified, so the stated direction is not needed. ---- */

cudaError_t cudaMemcpy(void *dst, const void *src, size_t size, enum cudaMemcpyKind kind) {
    return FORWARD(cuMemcpy(address(dst), address(src), size));
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    return FORWARD(cuMemcpyAsync(address(dst), address(src), size, stream));
}

cudaError_t cudaMemcpy2DAsync(void *dst, size_t dst_pitch, const void *src, size_t src_pitch,
                              size_t width, size_t height, enum cudaMemcpyKind kind,
                              cudaStream_t stream) {
    for (size_t row = 0; row < height; row++)
        TRY(cudaMemcpyAsync((char *)dst + row * dst_pitch, (const char *)src + row * src_pitch,
                            width, kind, stream));
    return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void *dst, int dst_device, const void *src, int src_device,
                                size_t size, cudaStream_t stream) {
    CUcontext to, from;
    TRY(primary_context(dst_device, &to));
    TRY(primary_context(src_device, &from));
    return FORWARD(cuMemcpyPeerAsync(address(dst), to, address(src), from, size, stream));
}

cudaError_t cudaMemset(void *ptr, int value, size_t size) {
    return FORWARD(size ? cuMemsetD8(address(ptr), (unsigned char)value, size) : CUDA_SUCCESS);
}

cudaError_t cudaMemsetAsync(void *ptr, int value, size_t size, cudaStream_t stream) {
    return FORWARD(size ? cuMemsetD8Async(address(ptr), (unsigned char)value, size, stream)
                        : CUDA_SUCCESS);
}

/* ---- Other processes ---- */

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *ptr) {
    return FORWARD(cuIpcGetMemHandle((CUipcMemHandle *)handle, address(ptr)));
}

cudaError_t cudaIpcOpenMemHandle(void **ptr, cudaIpcMemHandle_t handle, unsigned flags) {
    CUipcMemHandle same;
    memcpy(&same, &handle, sizeof same);
    return FORWARD(cuIpcOpenMemHandle((CUdeviceptr *)ptr, same, flags));
}

cudaError_t cudaIpcCloseMemHandle(void *ptr) { return FORWARD(cuIpcCloseMemHandle(address(ptr))); }
