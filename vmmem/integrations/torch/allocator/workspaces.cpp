// Tells cuBLAS's workspaces from tensors, so that they can be kept out of budgets.
//
// PyTorch allocates a workspace at a thread's first matrix product on a stream, and then uses it
// for every later product there. If it came from a budget, products of other tensors would write to
// unmapped memory while that pool sleeps. Nor can it be replaced when the block ends, because
// graphs may have its address. The request looks like any other, so only the callers give it away.
#include <dlfcn.h>
#include <execinfo.h>

#include <cstring>

#include "device.h"

namespace vmmem_torch {
namespace {

// Enough for this library's frames, and for the helpers that PyTorch does not export.
constexpr int FRAMES_SEARCHED = 8;

std::mutex call_sites_lock;
auto &asks_for_workspace = *new ska::flat_hash_map<const void *, bool>; // used during exit

bool is_in_cublas_setup(const void *address) {
    Dl_info place;
    return dladdr(address, &place) && place.dli_sname &&
           (std::strstr(place.dli_sname, "getCurrentCUDABlasHandle") ||
            std::strstr(place.dli_sname, "getCUDABlasLtWorkspace"));
}

bool was_called_by_cublas_setup() {
    void *frames[FRAMES_SEARCHED];
    return std::any_of(frames, frames + backtrace(frames, FRAMES_SEARCHED), is_in_cublas_setup);
}

} // namespace

// Naming the callers is slow, so it is done once for each of PyTorch's few call sites.
bool is_asking_for_workspace(const void *call_site) {
    std::unique_lock locked(call_sites_lock);
    if (auto known = asks_for_workspace.find(call_site); known != asks_for_workspace.end())
        return known->second;
    locked.unlock();
    bool answer = was_called_by_cublas_setup();
    locked.lock();
    return asks_for_workspace[call_site] = answer;
}

} // namespace vmmem_torch
