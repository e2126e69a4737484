// Checkpoints of a private pool, for torch.compile's graph trees.
//
// Replaying a graph allocates nothing, so the pool does not know that its outputs are live again.
// Before it captures a graph that follows that one, PyTorch therefore puts the pool back as it was
// at the end of that graph's capture.
#include "device.h"

namespace vmmem_torch {
namespace {

struct Checkpoint final : AllocatorState {
    MempoolId_t pool;
    std::vector<PlacedBlock> blocks;
    std::shared_ptr<AllocatorState> delegated; // PyTorch's own checkpoint, if it serves the pool
};

std::vector<PlacedBlock> blocks_of(Device &device, MempoolId_t pool) {
    std::vector<PlacedBlock> blocks = list_blocks(device);
    std::erase_if(blocks, [&](const PlacedBlock &placed) { return placed.second.pool != pool; });
    return blocks;
}

void allocate_again(Device &device, PrivatePool &pool, void *ptr, const Block &block) {
    vmmem_graph_memory *memory = device.pools.memory_of(pool, block.budget);
    throw_unless_ok(vmmem_graph_memory_alloc_at(memory, ptr, block.size(), block.stream.flags,
                                                block.stream.handle));
}

} // namespace

std::shared_ptr<AllocatorState> take_checkpoint(Device &device, MempoolId_t pool) {
    auto checkpoint = std::make_shared<Checkpoint>();
    checkpoint->pool = pool;
    if (device.pools.find(pool)->delegated)
        checkpoint->delegated = own_allocator->getCheckpointState(device.index, pool);
    checkpoint->blocks = blocks_of(device, pool);
    return checkpoint;
}

// PyTorch takes the deleters from the tensors whose blocks are freed here, and gives the new ones
// to the tensors that live on.
CheckpointDelta restore_checkpoint(Device &device, const std::shared_ptr<AllocatorState> &state) {
    auto checkpoint = std::dynamic_pointer_cast<Checkpoint>(state);
    TORCH_CHECK(checkpoint, "vmmem: this checkpoint was made by another allocator");
    PrivatePools::Pool pool = device.pools.find(checkpoint->pool);
    if (checkpoint->delegated) {
        CheckpointDelta own =
            own_allocator->setCheckpointPoolState(device.index, checkpoint->delegated);
        for (c10::DataPtr &data : own.dataptrs_allocd)
            data.release_context();
    }
    CheckpointDelta delta;
    for (auto &[ptr, block] : blocks_of(device, pool->id)) {
        if (remove_block(device, ptr) && !block.delegated)
            throw_unless_ok(vmmem_free(allocator_of(device, block), ptr));
        delta.ptrs_freed.push_back(ptr);
    }
    for (auto &[ptr, block] : checkpoint->blocks) {
        if (!block.delegated)
            allocate_again(device, *pool, ptr, block);
        add_block(device, ptr, block);
        delta.dataptrs_allocd.emplace_back(ptr, ptr, free_block, device.place());
    }
    return delta;
}

// PyTorch asks this after each step of a tree's warm-up and recording.
bool pool_holds_exactly(Device &device, MempoolId_t pool, const std::unordered_set<void *> &live) {
    device.pools.find(pool);
    size_t matches = 0;
    std::lock_guard locked(device.lock);
    for (auto &[ptr, block] : device.blocks) {
        if (block.pool == pool && !live.contains(ptr))
            return false;
        matches += block.pool == pool;
    }
    return matches == live.size();
}

#if PYTORCH_AT_LEAST(13)
void allocate_at(Device &device, void *ptr, size_t nbytes, Stream stream) {
    PrivatePools::Pool pool = device.pools.routed(stream.handle);
    TORCH_CHECK(pool, "vmmem allocates at a given address only in a private pool, because other "
                      "memory moves once it is freed. Use torch.cuda.use_mem_pool, both for the "
                      "first allocation and for this one");
    Block block = {nbytes, stream, pool->id};
    assign_budget(device, pool.get(), block, budget_in_force(device.index));
    block.delegated = pool->delegated && !block.budget;
    block.context = device.history.gather(RecordContext::STATE);
    if (block.delegated)
        own_allocator->allocateWithAddress(nbytes, ptr).release_context();
    else
        allocate_again(device, *pool, ptr, block);
    add_block(device, ptr, block);
}
#endif

} // namespace vmmem_torch
