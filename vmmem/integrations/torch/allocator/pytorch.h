// PyTorch's names, and its own allocator.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <torch/headeronly/version.h>

#include "../common.h"

#define PYTORCH_AT_LEAST(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace vmmem_torch {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::CachingAllocator::Stat;
using c10::CachingAllocator::StatArray;
using Context = std::shared_ptr<c10::GatheredContext>; // a call stack

constexpr MempoolId_t NO_POOL = {0, 0};

// PyTorch's own allocator stays alive behind vmmem's. It is told of every private pool and setting,
// opens the tensors of other processes, and serves the private pools that are delegated to it.
inline CUDAAllocator *own_allocator;

// Frees a block of that allocator's cache, even while caching is switched off.
inline c10::DeleterFnPtr own_deleter;

// An older release always includes the traces.
template <class Own = CUDAAllocator> SnapshotInfo own_snapshot(MempoolId_t pool, bool with_traces) {
    Own *own = own_allocator;
    if constexpr (requires { own->snapshot(pool, with_traces); })
        return own->snapshot(pool, with_traces);
    else
        return own->snapshot(pool);
}

inline uintptr_t address_of(const void *ptr) { return reinterpret_cast<uintptr_t>(ptr); }

} // namespace vmmem_torch
