// The hook for CPU tensors. Python holds a lock while it switches it.
//
// PyTorch frees oneDNN's blocks through whichever allocator is current by then. So this one is
// never removed. With no hook and no budget, it passes requests on to PyTorch's own allocator, and
// it frees blocks from that one too.
#include <atomic>
#include <cstdlib>

#include <c10/core/CPUAllocator.h>

#include "../common.h"

namespace {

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
