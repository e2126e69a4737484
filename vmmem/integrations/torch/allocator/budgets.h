// The allocators of `use_allocator(allocator, hosts=True)` blocks. Each serves beside its device's
// usual allocator, and counts in that device's statistics.
#pragma once

#include <memory>
#include <vector>

#include "pytorch.h"

namespace vmmem_torch {

// The copies share one reference to the allocator. Its blocks and private pools each have a copy,
// and so has its Python object. Dropping the last may wait for the device, so hold no lock then.
using Budget = std::shared_ptr<vmmem_allocator>;

// vmmem_hooks_ref_cuda_budget, which native/hooks/budgets.h describes. NULL until the first budget.
using RefBudget = vmmem_allocator *(*)(int device);
inline std::atomic<RefBudget> ref_budget;

// Takes over a reference.
Budget adopt_budget(vmmem_allocator *allocator);

// The caller's budget for a device, or none. It may take the GIL, so hold no lock.
inline Budget budget_in_force(DeviceIndex device) {
    RefBudget ref = ref_budget.load(std::memory_order_relaxed);
    vmmem_allocator *allocator = ref ? ref(device) : nullptr;
    return C10_UNLIKELY(allocator) ? adopt_budget(allocator) : nullptr;
}

// Every budget of a device that is still alive, whether or not its block has ended.
std::vector<Budget> living_budgets(DeviceIndex device);

// Whether PyTorch is asking for a workspace of cuBLAS. `call_site` is where that request returns
// to.
bool is_asking_for_workspace(const void *call_site);

} // namespace vmmem_torch
