// Which budgets are alive, and Python's hold on each.
#include "device.h"

namespace vmmem_torch {
namespace {

struct KnownBudget {
    vmmem_allocator *allocator; // only for comparing: it may be gone
    DeviceIndex device;
    std::weak_ptr<vmmem_allocator> budget;
};

std::mutex budgets_lock;
auto &known_budgets = *new std::vector<KnownBudget>; // used during exit

// Python may drop an object in a host function, where no CUDA call is allowed. A thread that has
// used a budget is known to be none of the driver's.
thread_local bool has_used_a_budget;

} // namespace

Budget adopt_budget(vmmem_allocator *allocator) {
    has_used_a_budget = true;
    std::unique_lock locked(budgets_lock);
    for (const KnownBudget &known : known_budgets) {
        if (Budget budget = known.allocator == allocator ? known.budget.lock() : nullptr) {
            locked.unlock();
            vmmem_allocator_unref(allocator);
            return budget;
        }
    }
    std::erase_if(known_budgets, [](const KnownBudget &known) { return known.budget.expired(); });
    Budget budget(allocator, vmmem_allocator_unref);
    known_budgets.push_back(
        {allocator, DeviceIndex(vmmem_allocator_get_device(allocator).id), budget});
    return budget;
}

std::vector<Budget> living_budgets(DeviceIndex device) {
    std::vector<Budget> living;
    std::lock_guard locked(budgets_lock);
    for (const KnownBudget &known : known_budgets)
        if (Budget budget = known.device == device ? known.budget.lock() : nullptr)
            living.push_back(std::move(budget));
    return living;
}

// Makes PyTorch follow budgets. Until the result is dropped, the allocator's idle memory is in the
// statistics and within reach of empty_cache, even when it has no tensor.
EXPORT Budget *vmmem_torch_budget_keep(vmmem_allocator *allocator, RefBudget ref) {
    ref_budget = ref;
    vmmem_allocator_ref(allocator);
    return new Budget(adopt_budget(allocator));
}

// The allocator's Python object is gone, so no tensor will come from it again. Those that remain
// keep it alive, but should not keep its idle memory too.
EXPORT void vmmem_torch_budget_drop(Budget *kept) {
    std::unique_ptr<Budget> budget(kept);
    if (!has_used_a_budget)
        return;
    size_t index = vmmem_allocator_get_device(budget->get()).id, released;
    if (index < devices.size())
        update_statistics(*devices[index]); // or its peak might never be counted
    if (budget->use_count() > 1)
        vmmem_allocator_release(budget->get(), nullptr, &released);
}

} // namespace vmmem_torch
