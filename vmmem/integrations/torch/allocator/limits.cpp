// The memory fraction, giving memory back, and running out of it.
#include <thread>

#include <c10/util/ScopeExit.h>

#include "device.h"

namespace vmmem_torch {
namespace {

struct DeviceMemory {
    size_t free, total;
};

DeviceMemory memory_of(const Device &device) {
    DeviceMemory memory;
    throw_unless_ok(vmmem_cuda_memory_info(device.index, &memory.free, &memory.total));
    return memory;
}

vmmem_stats stats_of(vmmem_allocator *allocator) {
    vmmem_stats stats;
    vmmem_allocator_stats(allocator, &stats);
    return stats;
}

// Returns the bytes given back.
size_t release_idle_memory(Device &device) {
    size_t total = 0;
    for (const auto &allocator : allocators_of(device)) {
        size_t released;
        throw_unless_ok(vmmem_allocator_release(allocator.get(), nullptr, &released));
        total += released;
    }
    return total;
}

// PyTorch holds on to tensors that it has sent to other processes, until it is asked to look
// whether they are done with them. Returns whether any was freed.
bool run_free_memory_callbacks() {
    bool freed = false;
    for (const std::string &name : c10::FreeCudaMemoryCallbacksRegistry()->Keys())
        freed |= c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
    return freed;
}

// Whichever of vmmem and PyTorch failed has already given up its own idle memory, and cannot reach
// the other's. Returns whether it is worth trying again.
bool make_room(Device &device, bool for_delegated) {
    bool hopeful = run_free_memory_callbacks();
    if (for_delegated) {
        hopeful |= release_idle_memory(device) > 0;
    } else if (device.has_delegated && !device.pools.capturing()) {
        own_allocator->emptyCache();
        hopeful = true;
    }
    device.pools_changed = true;
    apply_memory_fraction(device);
    return hopeful;
}

bool has_room(const SnapshotInfo &snapshot, const Device &device, const Block &block) {
    for (const SegmentInfo &segment : snapshot.segments)
        if (segment.device == device.index && segment.stream == block.stream.handle)
            for (const BlockInfo &part : segment.blocks)
                if (!part.active && part.size >= block.size())
                    return true;
    return false;
}

// A MemPool with use_on_oom lends what it has idle. A graph memory cannot grow by now, since its
// pool is full, but a delegated pool could, so it is asked only if it has room.
void *try_borrowing(Device &device, PrivatePool &lender, Block &block) {
    std::string reason;
    if (!lender.delegated)
        return lender.memory ? try_allocate(device, &lender, block, reason) : nullptr;
    if (!has_room(own_snapshot(lender.id, false), device, block))
        return nullptr;
    auto is_this_thread = [borrower = std::this_thread::get_id()](cudaStream_t) {
        return std::this_thread::get_id() == borrower;
    };
    own_allocator->beginAllocateToPool(device.index, lender.id, is_this_thread);
    auto end_route = c10::make_scope_exit([&] {
        own_allocator->endAllocateToPool(device.index, lender.id);
        own_allocator->releasePool(device.index, lender.id);
    });
    return try_allocate(device, &lender, block, reason);
}

// Programs and libraries recognise this error by its first sentence.
[[noreturn]] void raise_out_of_memory(Device &device, const Block &block,
                                      const std::string &reason) {
    using c10::CachingAllocator::format_size;
    auto [free, total] = memory_of(device);
    size_t allowed = std::min(total, vmmem_allocator_get_limit(allocator_of(device, block)));
    update_statistics(device);
    std::unique_lock locked(device.lock);
    device.statistics.count_out_of_memory();
    size_t allocated = device.statistics.allocated_bytes();
    size_t reserved = device.statistics.reserved_bytes();
    std::vector<OutOfMemoryObserver> observers = device.observers;
    locked.unlock();

    if (device.history.has_listeners())
        device.history.record(TraceEntry::OOM, free, block.size(), block);
    if (!block.delegated)
        c10::reportOutOfMemoryToProfiler(block.size(), allocated, reserved, device.place());
    for (const OutOfMemoryObserver &observer : observers)
        observer(device.index, block.size(), allowed, free);
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("CUDA out of memory. Tried to allocate ", format_size(block.size()),
                             ". GPU ", int(device.index), " has a total capacity of ",
                             format_size(total), " of which ", format_size(free), " is free. ",
                             allowed < total ? format_size(allowed) + " allowed; " : "",
                             format_size(allocated), " is allocated by PyTorch.\n", reason));
}

} // namespace

// The fraction becomes the allocator's limit, unless its user has set a lower one. PyTorch accepts
// a fraction that is below present use, and vmmem refuses such a limit. The limit then only stops
// growth, and comes down further each time that memory is given back.
void apply_memory_fraction(Device &device) {
    vmmem_allocator *allocator = device.allocator;
    if (!allocator)
        return;
    size_t present = vmmem_allocator_get_limit(allocator);
    if (present != device.applied_limit)
        device.users_limit = present;
    size_t limit = device.users_limit;
    if (double fraction = own_allocator->getMemoryFraction(device.index); fraction < 1)
        limit = std::min(limit, size_t(fraction * memory_of(device).total));
    while (limit != present) {
        vmmem_status status = vmmem_allocator_set_limit(allocator, limit);
        if (status == VMMEM_OK)
            break;
        if (status != VMMEM_INVALID_ARGUMENT)
            throw_unless_ok(status);
        limit = std::max<size_t>(limit, stats_of(allocator).reserved_bytes);
    }
    device.applied_limit = limit;
}

// cuDNN's benchmark asks this, and then tries a workspace of up to that size. Like PyTorch's own
// answer, it is the larger of what could be added and what is idle, and not their sum.
size_t largest_likely_block(Device &device) {
    Budget budget = budget_in_force(device.index);
    vmmem_allocator *allocator = budget ? budget.get() : open(device);
    vmmem_stats stats = stats_of(allocator);
    size_t limit = std::max<size_t>(vmmem_allocator_get_limit(allocator), stats.reserved_bytes);
    size_t growth = std::min<size_t>(memory_of(device).free, limit - stats.reserved_bytes);
    int64_t idle = stats.reserved_bytes - stats.live_bytes - stats.pending_bytes;
    for (const vmmem_extent &extent : list_extents(allocator))
        idle -= extent.graph_memory ? extent.nbytes : 0;
    return std::max<int64_t>(growth, idle);
}

// PyTorch names a pool when a MemPool ends. The rest of the cache is then left alone.
void empty_cache(MempoolId_t pool) {
    for (Device *device : devices)
        update_statistics(*device); // or the memory that goes now might never have been counted
    own_allocator->emptyCache(pool);
    for (Device *device : devices) {
        if (!device->allocator)
            continue;
        if (pool == NO_POOL) {
            release_idle_memory(*device);
            apply_memory_fraction(*device);
            std::lock_guard locked(device->lock);
            device->statistics.count_release();
        } else {
            // This fails for a naive allocator, which has nothing to take back.
            for (const auto &allocator : allocators_of(*device))
                vmmem_graph_memory_reclaim(allocator.get());
        }
        device->pools_changed = true;
        update_statistics(*device);
        update_history(*device);
    }
}

void *allocate_after_failure(Device &device, PrivatePool *pool, Block &block, std::string reason) {
    {
        std::lock_guard locked(device.lock);
        device.statistics.count_retry();
    }
    if (make_room(device, block.delegated))
        if (void *ptr = try_allocate(device, pool, block, reason))
            return ptr;
    if (!pool && !block.budget) { // a loan would get round a budget's limit
        for (const PrivatePools::Pool &lender : device.pools.lenders()) {
            Block borrowed = block;
            if (void *ptr = try_borrowing(device, *lender, borrowed)) {
                block = borrowed;
                return ptr;
            }
        }
    }
    raise_out_of_memory(device, block, reason);
}

} // namespace vmmem_torch
