// A budget is the allocator of one `use_allocator(allocator, hosts=True)` block.
#pragma once

#include <atomic>
#include <memory>

#include "hooks/hooks.h"

// The block owns its budget. An allocation shares it until it returns, because another thread may
// end the block meanwhile.
struct Budget {
    explicit Budget(vmmem_allocator *chosen) : allocator(chosen) { vmmem_allocator_ref(allocator); }
    ~Budget() { vmmem_allocator_unref(allocator); }

    vmmem_allocator *const allocator;
    std::atomic<bool> ended{false};
};

extern std::atomic<size_t> open_budgets;

std::shared_ptr<Budget> find_budget();

// The budget of the latest block that is still open in the caller's context, or none. The caller
// may hold the GIL or not.
inline std::shared_ptr<Budget> budget_in_force() {
    return open_budgets.load(std::memory_order_relaxed) ? find_budget() : nullptr;
}
