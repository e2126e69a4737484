#include "private_pools.h"

#include <algorithm>

namespace vmmem_torch {

PrivatePool::~PrivatePool() {
    if (memory)
        vmmem_graph_memory_release(memory);
    for (auto &[budget, budgets_memory] : budgets_memories)
        vmmem_graph_memory_release(budgets_memory);
}

PrivatePools::Pool PrivatePools::use(MempoolId_t id) {
    std::lock_guard locked(lock_);
    Pool &pool = pools_[id];
    if (!pool)
        pool = std::make_shared<PrivatePool>(id);
    pool->use_count++;
    return pool;
}

void PrivatePools::release(MempoolId_t id) {
    Pool pool = find(id); // so that its destructor runs after the lock is released
    std::lock_guard locked(lock_);
    if (--pool->use_count == 0)
        pools_.erase(id);
}

PrivatePools::Pool PrivatePools::find(MempoolId_t id) {
    std::lock_guard locked(lock_);
    auto entry = pools_.find(id);
    TORCH_CHECK(entry != pools_.end(), "vmmem: no private pool has the id (", id.first, ", ",
                id.second, ")");
    return entry->second;
}

void PrivatePools::set_lending(MempoolId_t id, bool lends) {
    Pool pool = find(id);
    std::lock_guard locked(lock_);
    pool->lends = lends;
}

std::vector<PrivatePools::Pool> PrivatePools::lenders() {
    std::vector<Pool> found;
    std::lock_guard locked(lock_);
    for (auto &[id, pool] : pools_)
        if (pool->lends)
            found.push_back(pool);
    return found;
}

void PrivatePools::give_memory(vmmem_allocator *allocator, const Pool &pool) {
    if (pool->memory)
        return;
    vmmem_graph_memory *memory, *none = nullptr;
    vmmem_status status = vmmem_graph_memory_create(allocator, &memory);
    if (status == VMMEM_INVALID_ARGUMENT) { // it is naive, or its backend has events of its own
        pool->delegated = true;
        vmmem_allocator *empty_pool;
        throw_unless_ok(vmmem_allocator_create(vmmem_allocator_get_device(allocator), VMMEM_POOLED,
                                               &empty_pool));
        status = vmmem_graph_memory_create(empty_pool, &memory);
        vmmem_allocator_unref(empty_pool);
    }
    throw_unless_ok(status);
    if (!pool->memory.compare_exchange_strong(none, memory)) { // another thread was first
        vmmem_graph_memory_release(memory);
        return;
    }
    std::lock_guard locked(lock_);
    labels_[memory] = {pool->id, pool};
}

// A budget's memory needs no word of captures: the pool's own announces them for the whole device.
vmmem_graph_memory *PrivatePools::memory_of(PrivatePool &pool, const Budget &budget) {
    if (!budget)
        return pool.memory;
    std::unique_lock locked(lock_);
    if (auto entry = pool.budgets_memories.find(budget); entry != pool.budgets_memories.end())
        return entry->second;
    locked.unlock();
    vmmem_graph_memory *memory;
    TORCH_CHECK(vmmem_graph_memory_create(budget.get(), &memory) == VMMEM_OK,
                "vmmem: this budget cannot serve a graph or a MemPool: ", vmmem_last_error());
    locked.lock();
    auto [entry, is_first] = pool.budgets_memories.emplace(budget, memory);
    if (is_first)
        labels_[memory] = {pool.id, pool.weak_from_this()};
    locked.unlock();
    if (!is_first)
        vmmem_graph_memory_release(memory);
    return entry->second;
}

// Until the end, vmmem does nothing that would break a capture. A block from outside the pool that
// the capture is known to use, and that is freed meanwhile, is kept for as long as the pool.
void PrivatePools::begin_capture(const PrivatePool &pool) {
    throw_unless_ok(vmmem_graph_memory_begin(pool.memory, nullptr));
    captures_++;
}

void PrivatePools::end_capture(const PrivatePool &pool) {
    captures_--;
    throw_unless_ok(vmmem_graph_memory_end(pool.memory, nullptr));
}

// PyTorch marks a capture only once it has begun, and before 2.13 not at all. Its route gives it
// away sooner. That filter passes the streams of a capture which has yet to begin, so it refuses
// the current stream, whereas a MemPool's passes anything from this thread.
void PrivatePools::begin_route(vmmem_allocator *allocator, MempoolId_t id, Filter filter) {
    Pool pool = use(id);
    give_memory(allocator, pool);
    bool for_capture = !filter(c10::cuda::getCurrentCUDAStream());
    if (for_capture)
        begin_capture(*pool);
    std::lock_guard locked(lock_);
    routes_.push_back({std::move(pool), std::move(filter), for_capture});
    any_routes_ = true;
}

void PrivatePools::end_route(MempoolId_t id) {
    std::unique_lock locked(lock_);
    auto place = std::find_if(routes_.rbegin(), routes_.rend(),
                              [&](const Route &route) { return route.pool->id == id; });
    TORCH_CHECK(place != routes_.rend(), "vmmem: nothing is routed to this private pool");
    Route route = std::move(*place);
    routes_.erase(std::next(place).base());
    any_routes_ = !routes_.empty();
    locked.unlock();
    if (route.for_capture)
        end_capture(*route.pool);
}

// The latest route wins. A filter runs under the lock, because it points into a graph that may be
// destroyed as soon as its route has ended.
PrivatePools::Pool PrivatePools::follow_routes(cudaStream_t stream) {
    std::lock_guard locked(lock_);
    for (auto route = routes_.rbegin(); route != routes_.rend(); ++route)
        if (route->filter(stream))
            return route->pool;
    return nullptr;
}

// A capture with no route is an extension's own. It gets a pool that ends with it.
void PrivatePools::begin_mark(vmmem_allocator *allocator) {
    std::unique_lock locked(lock_);
    Pool pool = routes_.empty() ? std::make_shared<PrivatePool>(NO_POOL) : routes_.back().pool;
    locked.unlock();
    give_memory(allocator, pool);
    begin_capture(*pool);
    locked.lock();
    marks_.push_back(std::move(pool));
}

void PrivatePools::end_mark() {
    std::unique_lock locked(lock_);
    TORCH_CHECK(!marks_.empty(), "vmmem: no capture has begun on this device");
    Pool pool = std::move(marks_.back());
    marks_.pop_back();
    locked.unlock();
    end_capture(*pool);
}

PrivatePools::Ids PrivatePools::ids_of(const std::vector<vmmem_extent> &extents) {
    Ids ids;
    std::lock_guard locked(lock_);
    for (const vmmem_extent &extent : extents)
        if (auto label = labels_.find(extent.graph_memory); label != labels_.end())
            ids[label->first] = label->second.id;
    std::erase_if(labels_, [&](const auto &label) {
        return label.second.pool.expired() && !ids.contains(label.first);
    });
    return ids;
}

} // namespace vmmem_torch
