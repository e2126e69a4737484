// A budget is the allocator of one `use_allocator(allocator, hosts=True)` block.
#pragma once

#include <atomic>
#include <memory>

#include "hooks/hooks.h"

// The block owns its budget. An allocation shares it until it returns, because another thread may
// end the block meanwhile.
struct Budget {
    explicit Budget(vmmem_allocator *chosen)
        : allocator(chosen), device(vmmem_allocator_get_device(chosen)) {
        vmmem_allocator_ref(allocator);
    }
    ~Budget() { vmmem_allocator_unref(allocator); }

    vmmem_allocator *const allocator;
    const vmmem_device device;
    std::atomic<bool> ended{false};
};

// They are counted apart, so that one kind costs the other's allocations nothing.
extern std::atomic<size_t> open_cpu_budgets, open_cuda_budgets;

inline std::atomic<size_t> &open_budgets_like(vmmem_device device) {
    return device.type == VMMEM_CPU ? open_cpu_budgets : open_cuda_budgets;
}

std::shared_ptr<Budget> find_budget(vmmem_device device);

// The budget of the latest block for a device that is still open in the caller's context, or none.
// The caller may hold the GIL or not.
inline std::shared_ptr<Budget> budget_in_force(vmmem_device device) {
    bool any_open = open_budgets_like(device).load(std::memory_order_relaxed);
    return any_open ? find_budget(device) : nullptr;
}

// The same for PyTorch's CUDA allocator, which is built apart: a new reference, or NULL.
EXPORT vmmem_allocator *vmmem_hooks_ref_cuda_budget(int device_id);
