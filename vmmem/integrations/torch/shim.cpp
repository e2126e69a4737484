// What PyTorch calls for each allocation. Its C++ ABI changes with each release, so _shim.py
// compiles this against the installed one. Python holds a lock while it switches the CPU's hook.
#include <atomic>
#include <cstdlib>

#include <c10/core/CPUAllocator.h>
#include <c10/util/Exception.h>

#include "vmmem.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

// What PyTorch's own allocator gives.
constexpr size_t CUDA_ALIGNMENT = 512;

void throw_unless_ok(vmmem_status status) {
    TORCH_CHECK_WITH(OutOfMemoryError, status != VMMEM_OUT_OF_MEMORY,
                     "vmmem: ", vmmem_last_error());
    TORCH_CHECK(status == VMMEM_OK, "vmmem: ", vmmem_last_error());
}

// ---- The CPU ----
//
// PyTorch frees oneDNN's blocks through whichever allocator is current by then. So this one is
// never removed. With no hook and no budget, it passes requests on to PyTorch's own allocator, and
// it frees blocks from that one too.

// vmmem_hooks_alloc and vmmem_hooks_free, which native/hooks/blocks.h describes.
using AllocBlock = vmmem_status (*)(vmmem_allocator *, size_t, unsigned, void **);
using FreeBlock = vmmem_status (*)(void *);

AllocBlock alloc_block;
FreeBlock free_block;
std::atomic<vmmem_allocator *> selected;
c10::Allocator *original;

// Set during alloc_block. A backend may take its memory from PyTorch, and that request must not
// come back to vmmem.
thread_local bool inside_vmmem;

// PyTorch asks for huge pages only if this variable tells it to.
unsigned cpu_flags() {
    static const char *const setting = std::getenv("THP_MEM_ALLOC_ENABLE");
    static const unsigned flags = setting && std::atoi(setting) ? VMMEM_DENSE : 0;
    return flags;
}

void free_cpu(void *ptr) {
    if (!ptr)
        return;
    c10::profiledCPUMemoryReporter().Delete(ptr);
    if (free_block(ptr) == VMMEM_INVALID_POINTER)
        original->raw_deallocate(ptr);
}

struct CpuAllocator final : c10::Allocator {
    c10::DataPtr allocate(size_t nbytes) override {
        if (!nbytes || inside_vmmem)
            return original->allocate(nbytes);
        void *ptr;
        inside_vmmem = true;
        vmmem_status status = alloc_block(selected, nbytes, cpu_flags(), &ptr);
        inside_vmmem = false;
        if (status == VMMEM_NOT_FOUND)
            return original->allocate(nbytes);
        if (status == VMMEM_OUT_OF_MEMORY)
            c10::profiledCPUMemoryReporter().OutOfMemory(nbytes);
        throw_unless_ok(status);
        c10::profiledCPUMemoryReporter().New(ptr, nbytes);
        return {ptr, ptr, free_cpu, c10::Device(c10::DeviceType::CPU)};
    }

    c10::DeleterFnPtr raw_deleter() const override { return free_cpu; }

    void copy_data(void *to, const void *from, size_t nbytes) const override {
        default_copy_data(to, from, nbytes);
    }
};

// ---- CUDA ----

constexpr int MAX_DEVICES = 128, POOL_SLOTS = 16;

// A device keeps the allocator that it first had, so that its blocks can be freed to it. Each entry
// of both tables holds a reference until the process ends.
std::atomic<vmmem_allocator *> by_device[MAX_DEVICES];
std::atomic<vmmem_allocator *> by_pool_slot[POOL_SLOTS];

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

// The caller is PyTorch's caching allocator. On NULL it empties its cache, and then raises.
void *alloc_segment(int slot, size_t nbytes, int device, void *stream) {
    vmmem_allocator *allocator = by_pool_slot[slot];
    void *ptr;
    bool served = vmmem_allocator_get_device(allocator).id == device &&
                  vmmem_alloc(allocator, nbytes, CUDA_ALIGNMENT, 0, stream, &ptr) == VMMEM_OK;
    return served ? ptr : nullptr;
}

} // namespace

// The allocator's handle must be permanent. NULL switches the hook off.
EXPORT void vmmem_torch_cpu_select(vmmem_allocator *allocator, AllocBlock alloc, FreeBlock free) {
    if (!original) {
        alloc_block = alloc;
        free_block = free;
        original = c10::GetCPUAllocator();
        c10::SetCPUAllocator(new CpuAllocator);
    }
    selected = allocator;
}

EXPORT void vmmem_torch_cuda_select(vmmem_allocator *allocator) {
    vmmem_allocator_ref(allocator);
    by_device[vmmem_allocator_get_device(allocator).id] = allocator;
}

// PyTorch does not check for NULL here, and needs a distinct pointer even for no bytes.
EXPORT void *vmmem_torch_cuda_alloc(size_t nbytes, int device, void *stream) {
    void *ptr;
    throw_unless_ok(vmmem_alloc(allocator_of(device), nbytes, CUDA_ALIGNMENT, 0, stream, &ptr));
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

// The slot whose entry points serve this allocator, or -1 if all are taken.
EXPORT int vmmem_torch_pool_slot(vmmem_allocator *allocator) {
    for (int slot = 0; slot < POOL_SLOTS; slot++) {
        vmmem_allocator *holder = nullptr;
        if (by_pool_slot[slot].compare_exchange_strong(holder, allocator))
            vmmem_allocator_ref(allocator);
        if (by_pool_slot[slot] == allocator)
            return slot;
    }
    return -1;
}

// A MemPool's functions get no context, so each allocator needs functions of its own.
#define POOL_ENTRY_POINTS(slot)                                                                    \
    EXPORT void *vmmem_torch_pool_alloc_##slot(size_t nbytes, int device, void *stream) {          \
        return alloc_segment(slot, nbytes, device, stream);                                        \
    }                                                                                              \
    EXPORT void vmmem_torch_pool_free_##slot(void *ptr, size_t, int, void *) {                     \
        vmmem_free(by_pool_slot[slot], ptr);                                                       \
    }
#define FOUR_POOLS(a, b, c, d)                                                                     \
    POOL_ENTRY_POINTS(a) POOL_ENTRY_POINTS(b) POOL_ENTRY_POINTS(c) POOL_ENTRY_POINTS(d)

FOUR_POOLS(0, 1, 2, 3)
FOUR_POOLS(4, 5, 6, 7)
FOUR_POOLS(8, 9, 10, 11)
FOUR_POOLS(12, 13, 14, 15)
