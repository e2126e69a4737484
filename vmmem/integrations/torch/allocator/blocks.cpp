// Allocating and freeing, and the table of live blocks. This is the path of every tensor.
#include <algorithm>

#include <c10/core/impl/GPUTrace.h>

#include "device.h"

namespace vmmem_torch {
namespace {

// A free has only an address. The device that this thread last used is the likeliest to have it.
thread_local Device *latest_device;

bool anyone_listens(const Device &device) {
    return device.history.has_listeners() || c10::impl::GPUTrace::get_trace() ||
           c10::memoryProfilingEnabled();
}

void tell_profiler(Device &device, void *ptr, int64_t change) {
    std::unique_lock locked(device.lock);
    size_t allocated = device.statistics.allocated_bytes();
    size_t reserved = device.statistics.reserved_bytes();
    locked.unlock();
    c10::reportMemoryUsageToProfiler(ptr, change, allocated, reserved, device.place());
}

C10_NOINLINE void report_allocation(Device &device, void *ptr, const Block &block) {
    if (device.history.has_listeners()) {
        update_history(device, block);
        device.history.record(TraceEntry::ALLOC, address_of(ptr), block.requested, block);
    }
    if (c10::memoryProfilingEnabled()) {
        update_statistics(device);
        tell_profiler(device, ptr, block.size());
    }
    if (const c10::impl::PyInterpreter *sanitizer = c10::impl::GPUTrace::get_trace())
        (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, address_of(ptr));
}

// This may run in a host function, so it asks neither vmmem nor the driver anything.
C10_NOINLINE void report_free(Device &device, void *ptr, Block block) {
    if (device.history.has_listeners()) {
        if (Context context = device.history.gather(RecordContext::ALL))
            block.context = std::move(context);
        for (auto action : {TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED})
            device.history.record(action, address_of(ptr), block.requested, block);
    }
    if (c10::memoryProfilingEnabled())
        tell_profiler(device, ptr, -int64_t(block.size()));
    if (const c10::impl::PyInterpreter *sanitizer = c10::impl::GPUTrace::get_trace())
        (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, address_of(ptr));
}

bool free_if_on(Device &device, void *ptr) {
    std::optional<Block> block = remove_block(device, ptr);
    if (!block)
        return false;
    if (block->delegated)
        own_deleter(ptr);
    else
        vmmem_free(allocator_of(device, *block), ptr);
    return true;
}

C10_NOINLINE void *try_delegating(Device &device, const Block &block, std::string &reason) {
    device.has_delegated = true;
    try {
        return own_allocator->raw_alloc_with_stream(block.requested, block.stream.handle);
    } catch (const c10::OutOfMemoryError &) {
        reason = "PyTorch's own allocator serves this private pool, and could not get a segment.";
        return nullptr;
    }
}

// A tensor from DLPack may be an array of vmmem's. Its block keeps the result alive.
vmmem_allocator *owner_of_foreign(const c10::DataPtr &data) {
    if (!data.device().is_cuda())
        return nullptr;
    return owner_among(allocators_of(device_at(data.device().index())), data.get());
}

} // namespace

void assign_budget(Device &device, const PrivatePool *pool, Block &block, Budget budget) {
    vmmem_allocator *usual = open(device);
    if (C10_UNLIKELY(budget) && budget.get() != usual && (!pool || pool->follows_budgets))
        block.budget = std::move(budget);
}

void *try_allocate(Device &device, PrivatePool *pool, Block &block, std::string &reason) {
    block.pool = pool ? pool->id : NO_POOL;
    block.delegated = pool && pool->delegated && !block.budget;
    if (block.delegated)
        return try_delegating(device, block, reason);
    auto [stream, flags] = block.stream;
    void *ptr;
    vmmem_status status =
        pool ? vmmem_graph_memory_alloc(device.pools.memory_of(*pool, block.budget), block.size(),
                                        CUDA_ALIGNMENT, flags, stream, &ptr)
             : vmmem_alloc(allocator_of(device, block), block.size(), CUDA_ALIGNMENT, flags, stream,
                           &ptr);
    if (C10_LIKELY(status == VMMEM_OK))
        return ptr;
    if (status != VMMEM_OUT_OF_MEMORY)
        throw_unless_ok(status);
    reason = c10::str("vmmem: ", vmmem_last_error());
    return nullptr;
}

void *allocate_block(Device &device, size_t nbytes, Stream stream, Budget budget) {
    if (!nbytes)
        return nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, nbytes < size_t(1) << 60,
                     "CUDA out of memory. Tried to allocate more than 1EB memory.");
    Block block = {nbytes, stream};
    block.context = device.history.gather(RecordContext::STATE);
    PrivatePools::Pool pool = device.pools.routed(stream.handle);
    assign_budget(device, pool.get(), block, std::move(budget));
    std::string reason;
    void *ptr = try_allocate(device, pool.get(), block, reason);
    if (C10_UNLIKELY(!ptr))
        ptr = allocate_after_failure(device, pool.get(), block, std::move(reason));
    add_block(device, ptr, block);
    latest_device = &device;
    return ptr;
}

void free_block(void *ptr) {
    Device *likeliest = latest_device;
    if (!ptr || (likeliest && free_if_on(*likeliest, ptr)))
        return;
    for (Device *device : devices) {
        if (device != likeliest && device->allocator && free_if_on(*device, ptr)) {
            latest_device = device;
            return;
        }
    }
    // It was allocated while caching was switched off, or else this raises the error.
    own_allocator->raw_delete(ptr);
}

void add_block(Device &device, void *ptr, const Block &block) {
    {
        std::lock_guard locked(device.lock);
        device.blocks.emplace(ptr, block);
        device.statistics.add(block);
    }
    if (block.pool != NO_POOL)
        device.pools_changed = true;
    if (C10_UNLIKELY(anyone_listens(device)) && !block.delegated)
        report_allocation(device, ptr, block);
}

std::optional<Block> remove_block(Device &device, void *ptr) {
    std::optional<Block> block;
    {
        std::lock_guard locked(device.lock);
        auto entry = device.blocks.find(ptr);
        if (entry == device.blocks.end())
            return block;
        block = std::move(entry->second);
        device.blocks.erase(entry);
        device.statistics.remove(*block);
    }
    if (C10_UNLIKELY(anyone_listens(device)) && !block->delegated)
        report_free(device, ptr, *block);
    return block;
}

std::optional<std::pair<Device *, Block>> find_block(const void *ptr) {
    for (Device *device : devices) {
        std::lock_guard locked(device->lock);
        auto entry = device->blocks.find(const_cast<void *>(ptr));
        if (entry != device->blocks.end())
            return std::pair(device, entry->second);
    }
    return std::nullopt;
}

Context context_of(const void *ptr) {
    for (Device *device : devices) {
        std::lock_guard locked(device->lock);
        for (auto &[start, block] : device->blocks)
            if (address_of(ptr) - address_of(start) < block.size())
                return block.context;
    }
    return nullptr;
}

std::vector<PlacedBlock> list_blocks(Device &device) {
    std::unique_lock locked(device.lock);
    std::vector<PlacedBlock> blocks(device.blocks.begin(), device.blocks.end());
    locked.unlock();
    std::ranges::sort(blocks, {}, &PlacedBlock::first);
    return blocks;
}

void record_stream(const c10::DataPtr &data, c10::cuda::CUDAStream stream) {
    void *ptr = data.get();
    if (!ptr)
        return;
    auto found = find_block(ptr);
    if (found && found->second.delegated) {
        c10::DataPtr lent(ptr, nullptr, own_deleter, data.device()); // no context, so no free
        return own_allocator->recordStream(lent, stream);
    }
    vmmem_allocator *owner =
        found ? allocator_of(*found->first, found->second) : owner_of_foreign(data);
    if (!owner)
        return;
    auto [handle, flags] = Stream::of(stream);
    throw_unless_ok(
        vmmem_record_stream_with_flags(owner, ptr, stream.device_index(), handle, flags));
}

} // namespace vmmem_torch
