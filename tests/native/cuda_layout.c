/* Compiles only if our CUDA declarations match the real header. Run, it prints the symbol that
 * cuda.h gives each function, ours beside it, and our parameter list. */
#include <cuda.h>
#include <stdio.h>

#include "backends/cuda_abi.h"
#include "same.h"

SAME(sizeof(cu_result), sizeof(CUresult));
SAME(sizeof(cu_u64), sizeof(CUdeviceptr));
SAME(sizeof(cu_u64), sizeof(CUmemGenericAllocationHandle));
SAME(CU_OK, CUDA_SUCCESS);
SAME(CU_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY);
SAME(CU_NOT_INITIALIZED, CUDA_ERROR_NOT_INITIALIZED);
SAME(CU_DEINITIALIZED, CUDA_ERROR_DEINITIALIZED);
SAME(CU_NOT_READY, CUDA_ERROR_NOT_READY);
SAME(CU_INVALID_DEVICE, CUDA_ERROR_INVALID_DEVICE);
SAME(CU_PEER_ACCESS_UNSUPPORTED, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
SAME(CU_TOO_MANY_PEERS, CUDA_ERROR_TOO_MANY_PEERS);
SAME(CU_NOT_SUPPORTED, CUDA_ERROR_NOT_SUPPORTED);
SAME(CU_ATTRIBUTE_INTEGRATED, CU_DEVICE_ATTRIBUTE_INTEGRATED);
SAME(CU_ATTRIBUTE_VIRTUAL_MEMORY_RDMA, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
SAME(CU_CAPTURE_IMPLICIT, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
SAME(CU_ATTRIBUTE_VIRTUAL_MEMORY, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
SAME(CU_ATTRIBUTE_EXPORTS_DESCRIPTORS,
     CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
SAME(CU_HANDLE_DESCRIPTOR, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
SAME(CU_UUID_BYTES, sizeof(CUuuid));
SAME(CU_HOST_PORTABLE, CU_MEMHOSTALLOC_PORTABLE);
SAME(CU_NON_BLOCKING, CU_STREAM_NON_BLOCKING);
SAME(CU_NO_TIMING, CU_EVENT_DISABLE_TIMING);
SAME(CU_CAPTURE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED);
SAME(CU_ALLOCATION_PINNED, CU_MEM_ALLOCATION_TYPE_PINNED);
SAME(CU_LOCATION_DEVICE, CU_MEM_LOCATION_TYPE_DEVICE);
SAME(CU_ACCESS_READ_WRITE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
SAME(CU_GRANULARITY_MINIMUM, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
SAME(CU_MEMORY_HOST, CU_MEMORYTYPE_HOST);
SAME(CU_MEMORY_UNIFIED, CU_MEMORYTYPE_UNIFIED);

SAME(sizeof(struct cu_rows_copy), sizeof(CUDA_MEMCPY2D));
SAME(offsetof(struct cu_rows_copy, src.memory_type), offsetof(CUDA_MEMCPY2D, srcMemoryType));
SAME(offsetof(struct cu_rows_copy, src.host), offsetof(CUDA_MEMCPY2D, srcHost));
SAME(offsetof(struct cu_rows_copy, src.device), offsetof(CUDA_MEMCPY2D, srcDevice));
SAME(offsetof(struct cu_rows_copy, dst.pitch), offsetof(CUDA_MEMCPY2D, dstPitch));
SAME(offsetof(struct cu_rows_copy, width), offsetof(CUDA_MEMCPY2D, WidthInBytes));
SAME(sizeof(struct cu_location), sizeof(CUmemLocation));
SAME(offsetof(struct cu_location, id), offsetof(CUmemLocation, id));
SAME(sizeof(struct cu_allocation), sizeof(CUmemAllocationProp));
SAME(offsetof(struct cu_allocation, type), offsetof(CUmemAllocationProp, type));
SAME(offsetof(struct cu_allocation, handle_types),
     offsetof(CUmemAllocationProp, requestedHandleTypes));
SAME(offsetof(struct cu_allocation, location), offsetof(CUmemAllocationProp, location));
SAME(offsetof(struct cu_allocation, rdma_capable),
     offsetof(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable));
SAME(sizeof(struct cu_access), sizeof(CUmemAccessDesc));
SAME(offsetof(struct cu_access, flags), offsetof(CUmemAccessDesc, flags));

#define TEXT(symbol) #symbol
#define ROW(name, suffix, parameters) puts(TEXT(name) "|" #name suffix "|" #parameters);

int main(void) {
    CUDA_FUNCTIONS(ROW)
    return CU_LEGACY_STREAM != (void *)CU_STREAM_LEGACY ||
           CU_THREAD_STREAM != (void *)CU_STREAM_PER_THREAD;
}
