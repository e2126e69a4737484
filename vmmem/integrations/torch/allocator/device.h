// What the allocator keeps for one device, and the jobs that the other files do with it.
//
// No lock here is held during a call to vmmem. That may wait for the device, while the device waits
// for a host function that is freeing a tensor.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "history.h"
#include "private_pools.h"
#include "statistics.h"

namespace vmmem_torch {

// Equal values mean that a device's allocators have the same reserved addresses.
using MappingVersion = std::vector<uint64_t>;

struct Device {
    const DeviceIndex index;

    // The usual allocator, which serves outside budgets. It is NULL until the device is used,
    // because opening one takes much of its memory. Holds a reference.
    std::atomic<vmmem_allocator *> allocator = nullptr;

    PrivatePools pools;
    History history;

    // Set when a private pool may have grown or shrunk, which vmmem's counters do not show.
    std::atomic<bool> pools_changed = false;
    std::atomic<bool> has_delegated = false;

    // The limit that the memory fraction last gave the allocator, and the one that its user gave
    // it.
    std::atomic<size_t> applied_limit = VMMEM_UNLIMITED, users_limit = VMMEM_UNLIMITED;

    std::mutex lock; // for the rest
    ska::flat_hash_map<void *, Block> blocks;
    Statistics statistics;
    std::optional<MappingVersion> version_in_totals, version_in_history;
    std::vector<OutOfMemoryObserver> observers;

    explicit Device(DeviceIndex index) : index(index), history(index) {}
    c10::Device place() const { return {c10::DeviceType::CUDA, index}; }
};

// ---- devices.cpp ----

// Filled once, when PyTorch first uses CUDA.
inline std::vector<Device *> &devices = *new std::vector<Device *>; // used during exit

void choose_allocator(vmmem_allocator *allocator);
void create_devices(int count);
Device &device_at(DeviceIndex index);
vmmem_allocator *open(Device &device);

// The usual allocator and every living budget, each once. There are none until the device is open.
using Allocators = std::vector<std::shared_ptr<vmmem_allocator>>;
Allocators allocators_of(Device &device);

// The one that has a live block around `ptr`, or NULL.
vmmem_allocator *owner_among(const Allocators &allocators, const void *ptr);

// The device must be open.
inline vmmem_allocator *allocator_of(const Device &device, const Block &block) {
    return block.budget ? block.budget.get() : device.allocator.load();
}

// ---- blocks.cpp ----

void *allocate_block(Device &device, size_t nbytes, Stream stream, Budget budget);

// Gives a block the caller's budget, unless something else must serve it. It opens the device.
void assign_budget(Device &device, const PrivatePool *pool, Block &block, Budget budget);

// One attempt, from `pool` if there is one. Returns NULL and a reason if memory has run out.
void *try_allocate(Device &device, PrivatePool *pool, Block &block, std::string &reason);

// The deleter of every tensor.
void free_block(void *ptr);

// Enter a block in the table and the statistics, or take it out. They do not allocate or free it.
void add_block(Device &device, void *ptr, const Block &block);
std::optional<Block> remove_block(Device &device, void *ptr);

// The live block that starts at `ptr`, and its device.
std::optional<std::pair<Device *, Block>> find_block(const void *ptr);

// The call stack that allocated the block around `ptr`, if one was kept.
Context context_of(const void *ptr);

// In order of address.
std::vector<PlacedBlock> list_blocks(Device &device);

void record_stream(const c10::DataPtr &data, c10::cuda::CUDAStream stream);

// ---- limits.cpp ----

void apply_memory_fraction(Device &device);
size_t largest_likely_block(Device &device);
void empty_cache(MempoolId_t pool);

// After try_allocate has failed: finds memory elsewhere, or throws PyTorch's OutOfMemoryError.
void *allocate_after_failure(Device &device, PrivatePool *pool, Block &block, std::string reason);

// ---- segments.cpp ----

std::vector<vmmem_extent> list_extents(vmmem_allocator *allocator);
void update_statistics(Device &device);
void update_history(Device &device, const Block &cause = {});
void configure_history(const History::Settings &settings, bool clear);
SnapshotInfo take_snapshot(MempoolId_t pool, bool include_traces);

// ---- checkpoints.cpp ----

std::shared_ptr<AllocatorState> take_checkpoint(Device &device, MempoolId_t pool);
CheckpointDelta restore_checkpoint(Device &device, const std::shared_ptr<AllocatorState> &state);
bool pool_holds_exactly(Device &device, MempoolId_t pool, const std::unordered_set<void *> &live);
void allocate_at(Device &device, void *ptr, size_t nbytes, Stream stream);

// ---- sharing.cpp ----

ShareableHandle share_with_other_process(void *ptr);

} // namespace vmmem_torch
