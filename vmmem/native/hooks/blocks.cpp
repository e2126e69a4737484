#include "hooks/blocks.h"

#include <atomic>
#include <map>
#include <mutex>
#include <pthread.h>

#include "hooks/budgets.h"
#include "support/assert.h"

bool hooks_need_the_route;

namespace {

// vmmem_owner_of finds the allocator of most blocks at once. Two kinds are listed here instead.
// For a naive allocator's block, it would ask every allocator in the process. And if a backend
// takes its memory from another allocator of vmmem's, two live blocks can have one address, and it
// would name the inner one. Of two entries for one address, the later is the outer, and goes first.
std::mutex list_lock;
auto &listed = *new std::multimap<void *, vmmem_allocator *>; // blocks are freed even during exit
std::atomic<bool> any_listed;

void lock_list() { list_lock.lock(); }
void unlock_list() { list_lock.unlock(); }

__attribute__((constructor)) void watch_forks() {
    pthread_atfork(lock_list, unlock_list, unlock_list);
}

void note_owner(void *ptr, vmmem_allocator *owner) {
    ASSERT(ptr && owner);
    if (vmmem_allocator_get_type(owner) == VMMEM_POOLED && vmmem_owner_of(ptr) == owner)
        return;
    hooks_require_the_route();
    std::lock_guard<std::mutex> locked(list_lock);
    try {
        listed.emplace(ptr, owner);
        any_listed.store(true, std::memory_order_relaxed);
    } catch (const std::bad_alloc &) {
        // The callers are C, and vmmem_owner_of is the best answer that is left.
    }
}

// The block's allocator, or NULL. If the block stays live, the caller must note its owner again.
vmmem_allocator *take_owner(void *ptr) {
    // To find that a block is the library's own, vmmem_owner_of must ask every allocator. Most such
    // blocks come from malloc, and their alignment gives them away.
    if (reinterpret_cast<uintptr_t>(ptr) % HOST_ALIGNMENT)
        return nullptr;
    if (any_listed.load(std::memory_order_relaxed)) {
        std::lock_guard<std::mutex> locked(list_lock);
        auto entry = listed.upper_bound(ptr);
        if (entry != listed.begin() && (--entry)->first == ptr) {
            vmmem_allocator *owner = entry->second;
            listed.erase(entry);
            any_listed.store(!listed.empty(), std::memory_order_relaxed);
            return owner;
        }
    }
    return vmmem_owner_of(ptr);
}

} // namespace

vmmem_status vmmem_hooks_alloc(vmmem_allocator *usual, size_t nbytes, unsigned flags, void **ptr) {
    std::shared_ptr<Budget> budget = budget_in_force({VMMEM_CPU, 0});
    vmmem_allocator *allocator = budget ? budget->allocator : usual;
    if (!allocator)
        return VMMEM_NOT_FOUND;
    vmmem_status status = vmmem_alloc(allocator, nbytes, HOST_ALIGNMENT, flags, nullptr, ptr);
    if (status == VMMEM_OK)
        note_owner(*ptr, allocator);
    return status;
}

vmmem_status vmmem_hooks_free(void *ptr) {
    if (!ptr)
        return VMMEM_OK;
    vmmem_allocator *owner = take_owner(ptr);
    return owner ? vmmem_free(owner, ptr) : VMMEM_INVALID_POINTER;
}

vmmem_status vmmem_hooks_realloc(void *ptr, size_t nbytes, void **resized) {
    ASSERT(ptr);
    vmmem_allocator *owner = take_owner(ptr);
    if (!owner)
        return VMMEM_INVALID_POINTER;
    vmmem_status status = vmmem_realloc(owner, ptr, nbytes, resized);
    if (status != VMMEM_INVALID_POINTER)
        note_owner(status == VMMEM_OK ? *resized : ptr, owner);
    return status;
}

bool vmmem_hooks_have_budget(void) { return budget_in_force({VMMEM_CPU, 0}) != nullptr; }
