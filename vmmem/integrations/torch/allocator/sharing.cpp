// Sending a tensor to another process. PyTorch's own allocator opens it there, with or without
// vmmem.
#include <dlfcn.h>

#include <c10/cuda/CUDAGuard.h>

#include "device.h"

namespace vmmem_torch {
namespace {

// A handle stands for a whole allocation of the driver's, and a block may lie anywhere within it.
// The runtime has no call that finds its start. Returns NULL if the driver cannot either.
char *start_of_allocation(void *ptr) {
    static void *const driver = dlopen("libcuda.so.1", RTLD_LAZY);
    static const auto get_range = reinterpret_cast<decltype(&cuMemGetAddressRange)>(
        driver ? dlsym(driver, "cuMemGetAddressRange_v2") : nullptr);
    CUdeviceptr start;
    size_t size;
    bool found = get_range && get_range(&start, &size, address_of(ptr)) == CUDA_SUCCESS;
    return found ? reinterpret_cast<char *>(start) : nullptr;
}

} // namespace

// The driver knows best which memory it can share: a pool's too, on a device with no virtual
// memory.
ShareableHandle share_with_other_process(void *ptr) {
    auto found = find_block(ptr);
    TORCH_CHECK(found, "invalid device pointer: ", ptr);
    c10::cuda::CUDAGuard on_device(found->first->index);
    char *start = start_of_allocation(ptr);
    cudaIpcMemHandle_t handle;
    if (start && cudaIpcGetMemHandle(&handle, start) == cudaSuccess)
        return {static_cast<char *>(ptr) - start, {handle.reserved, sizeof handle.reserved}};
    cudaGetLastError(); // or the next kernel launch would report it
    TORCH_CHECK(
        false,
        "vmmem cannot send this tensor to another process, because CUDA IPC does not take pooled "
        "memory. Make the tensor, or a clone of it, in a MemPool over a naive allocator:\n"
        "    shareable = vmmem.integrations.torch.mem_pool(vmmem.NaiveAllocator(\"cuda:",
        int(found->first->index),
        "\"))\n"
        "    with torch.cuda.use_mem_pool(shareable):\n"
        "        tensor = tensor.clone()");
}

} // namespace vmmem_torch
