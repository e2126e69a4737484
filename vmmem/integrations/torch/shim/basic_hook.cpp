// The functions of a CUDAPluggableAllocator. They are the CUDA hook where allocator/ cannot be
// built.
#include <atomic>

#include "../common.h"

namespace {

constexpr int MAX_DEVICES = 128;

// A device keeps the allocator that it first used, so that its blocks can be freed to it. Each
// entry holds a reference until the process ends.
std::atomic<vmmem_allocator *> by_device[MAX_DEVICES];

vmmem_allocator *allocator_of(int device) {
    TORCH_CHECK(device >= 0 && device < MAX_DEVICES, "vmmem: there is no device cuda:", device);
    if (!by_device[device]) {
        vmmem_allocator *chosen, *none = nullptr;
        throw_unless_ok(vmmem_manager_get_or_create({VMMEM_CUDA, device}, VMMEM_DEFAULT, &chosen));
        if (!by_device[device].compare_exchange_strong(none, chosen))
            vmmem_allocator_unref(chosen);
    }
    return by_device[device];
}

} // namespace

// Only before PyTorch first uses CUDA.
EXPORT void vmmem_torch_cuda_select(vmmem_allocator *allocator) {
    vmmem_allocator_ref(allocator);
    vmmem_allocator_unref(by_device[vmmem_allocator_get_device(allocator).id].exchange(allocator));
}

// PyTorch does not check for NULL here, and needs a distinct pointer even for no bytes. It gives
// only a handle, which may be that of an ExternalStream.
EXPORT void *vmmem_torch_cuda_alloc(size_t nbytes, int device, void *stream) {
    void *ptr;
    unsigned flags = stream ? VMMEM_TRANSIENT_STREAM : 0;
    throw_unless_ok(vmmem_alloc(allocator_of(device), nbytes, CUDA_ALIGNMENT, flags, stream, &ptr));
    return ptr;
}

EXPORT void vmmem_torch_cuda_free(void *ptr, size_t, int device, void *) {
    vmmem_free(by_device[device], ptr);
}

// PyTorch also calls this for memory that it imported from another library, which is ignored.
EXPORT void vmmem_torch_cuda_record_stream(void *ptr, void *stream) {
    for (vmmem_allocator *allocator : by_device) {
        if (!allocator || !vmmem_allocator_owns(allocator, ptr))
            continue;
        int device;
        throw_unless_ok(vmmem_cuda_stream_device(stream, &device));
        throw_unless_ok(vmmem_record_peer_stream(allocator, ptr, device, stream));
        return;
    }
}

EXPORT void vmmem_torch_cuda_empty_cache() {
    size_t released;
    for (vmmem_allocator *allocator : by_device)
        if (allocator)
            throw_unless_ok(vmmem_allocator_release(allocator, nullptr, &released));
}
