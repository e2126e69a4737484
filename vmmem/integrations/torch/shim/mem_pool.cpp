// The segments of mem_pool(). The caller is PyTorch's caching allocator, which divides them up.
//
// It expects what cudaMalloc and cudaFree do: a segment may be asked for during a capture, a graph
// may use it on any stream, and freeing it waits for the whole device. A pool gives all that to a
// block that has a graph memory to itself.
#include <atomic>
#include <mutex>
#include <unordered_map>

#include "../common.h"

namespace {

constexpr int POOL_SLOTS = 16;

// Each entry holds a reference until the process ends.
std::atomic<vmmem_allocator *> by_pool_slot[POOL_SLOTS];

std::mutex memories_lock;
auto &memory_of_segment = *new std::unordered_map<void *, vmmem_graph_memory *>; // used during exit

// After a failure, it has released the memory.
void *alloc_from(vmmem_graph_memory *memory, size_t nbytes, void *stream, bool capturing) {
    void *ptr = nullptr;
    // If the pool is full, it must not wait for the device in the middle of a capture.
    if (!capturing || vmmem_graph_memory_begin(memory, nullptr) == VMMEM_OK) {
        unsigned flags = stream ? VMMEM_TRANSIENT_STREAM : 0;
        if (vmmem_graph_memory_alloc(memory, nbytes, CUDA_ALIGNMENT, flags, stream, &ptr))
            ptr = nullptr;
        if (capturing)
            vmmem_graph_memory_end(memory, nullptr);
    }
    if (!ptr) {
        vmmem_graph_memory_release(memory);
        return nullptr;
    }
    std::lock_guard locked(memories_lock);
    memory_of_segment[ptr] = memory;
    return ptr;
}

// On NULL, PyTorch empties its cache, and then raises.
void *alloc_segment(vmmem_allocator *allocator, size_t nbytes, int device, void *stream) {
    bool capturing;
    if (vmmem_allocator_get_device(allocator).id != device ||
        vmmem_cuda_stream_is_capturing(device, stream, &capturing) != VMMEM_OK)
        return nullptr;
    vmmem_graph_memory *memory;
    if (vmmem_graph_memory_create(allocator, &memory) == VMMEM_OK)
        return alloc_from(memory, nbytes, stream, capturing);
    // A naive allocator refuses a capturing stream, but its fresh memory is ready for any stream.
    void *ptr, *used = capturing ? nullptr : stream;
    return vmmem_alloc(allocator, nbytes, CUDA_ALIGNMENT, 0, used, &ptr) ? nullptr : ptr;
}

void free_segment(vmmem_allocator *allocator, void *ptr) {
    std::unique_lock locked(memories_lock);
    auto entry = memory_of_segment.extract(ptr);
    locked.unlock();
    vmmem_free(allocator, ptr);
    if (entry) {
        vmmem_graph_memory_release(entry.mapped());
        vmmem_graph_memory_reclaim(allocator);
    }
}

} // namespace

// The slot whose entry points serve this allocator, or -1 if all are taken.
EXPORT int vmmem_torch_pool_slot(vmmem_allocator *allocator) {
    for (int slot = 0; slot < POOL_SLOTS; slot++) {
        vmmem_allocator *holder = nullptr;
        if (by_pool_slot[slot].compare_exchange_strong(holder, allocator))
            vmmem_allocator_ref(allocator);
        if (by_pool_slot[slot] == allocator)
            return slot;
    }
    return -1;
}

// A MemPool's functions get no context, so each allocator needs functions of its own.
#define POOL_ENTRY_POINTS(slot)                                                                    \
    EXPORT void *vmmem_torch_pool_alloc_##slot(size_t nbytes, int device, void *stream) {          \
        return alloc_segment(by_pool_slot[slot], nbytes, device, stream);                          \
    }                                                                                              \
    EXPORT void vmmem_torch_pool_free_##slot(void *ptr, size_t, int, void *) {                     \
        free_segment(by_pool_slot[slot], ptr);                                                     \
    }
#define FOUR_POOLS(a, b, c, d)                                                                     \
    POOL_ENTRY_POINTS(a) POOL_ENTRY_POINTS(b) POOL_ENTRY_POINTS(c) POOL_ENTRY_POINTS(d)

FOUR_POOLS(0, 1, 2, 3)
FOUR_POOLS(4, 5, 6, 7)
FOUR_POOLS(8, 9, 10, 11)
FOUR_POOLS(12, 13, 14, 15)
