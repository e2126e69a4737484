// What is remembered about a live block, beyond what vmmem knows.
#pragma once

#include "budgets.h"

namespace vmmem_torch {

struct Stream {
    cudaStream_t handle;
    unsigned flags; // one of vmmem's stream flags

    // The default stream's id is 0, and that of a stream from PyTorch's pool is odd. An
    // ExternalStream's id is its handle, which is aligned.
    static Stream of(c10::cuda::CUDAStream stream) {
        bool pytorch_owns_it = stream.id() == 0 || stream.id() % 2;
        return {stream.stream(), pytorch_owns_it ? VMMEM_FRAMEWORK_STREAM : VMMEM_TRANSIENT_STREAM};
    }
};

struct Block {
    size_t requested = 0;
    Stream stream = {};
    MempoolId_t pool = NO_POOL;
    bool delegated = false; // PyTorch's own allocator made it, and reports it to its tools
    Context context = nullptr;
    Budget budget = nullptr; // none if it is from the device's usual allocator

    // PyTorch rounds every size in this way, and its statistics show that.
    size_t size() const { return (requested + CUDA_ALIGNMENT - 1) & ~(CUDA_ALIGNMENT - 1); }
};

using PlacedBlock = std::pair<void *, Block>;

} // namespace vmmem_torch
