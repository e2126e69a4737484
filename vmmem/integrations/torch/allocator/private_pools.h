// A device's private pools. PyTorch has one for each MemPool and each group of graphs that share
// memory, and routes allocations to it for a while.
#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "budgets.h"

namespace vmmem_torch {

// It is a graph memory, unless it is delegated to PyTorch's own allocator. That serves a pool whose
// segments come from a user's allocator or must not be split, and every pool of a naive allocator.
// A delegated pool has a graph memory all the same, since that is how vmmem is told of a capture.
//
// What is allocated in it under a budget comes from a further graph memory, of that budget's pool.
struct PrivatePool : std::enable_shared_from_this<PrivatePool> {
    const MempoolId_t id;
    std::atomic<bool> delegated = false, follows_budgets = true;
    std::atomic<vmmem_graph_memory *> memory = nullptr; // from the first time that it is routed to
    int use_count = 0;                                  // these three need PrivatePools' lock
    bool lends = false;                                 // PyTorch's use_on_oom
    std::map<Budget, vmmem_graph_memory *> budgets_memories;

    explicit PrivatePool(MempoolId_t id) : id(id) {}
    ~PrivatePool();

    // For a pool whose user has asked for something that only PyTorch's allocator can do.
    void delegate_entirely() {
        delegated = true;
        follows_budgets = false;
    }
};

class PrivatePools {
  public:
    using Pool = std::shared_ptr<PrivatePool>;
    using Filter = std::function<bool(cudaStream_t)>;
    using Ids = std::unordered_map<const vmmem_graph_memory *, MempoolId_t>;

    // Adds a use, and creates the pool if this is its first.
    Pool use(MempoolId_t id);
    void release(MempoolId_t id);
    Pool find(MempoolId_t id);
    void set_lending(MempoolId_t id, bool lends);
    std::vector<Pool> lenders();

    // Adds a use too. Allocations on the streams that pass the filter then go to the pool.
    void begin_route(vmmem_allocator *allocator, MempoolId_t id, Filter filter);
    void end_route(MempoolId_t id);
    Pool routed(cudaStream_t stream) { return any_routes_ ? follow_routes(stream) : nullptr; }

    // The graph memory that serves a pool, which has been routed to, under a budget or under none.
    vmmem_graph_memory *memory_of(PrivatePool &pool, const Budget &budget);

    // PyTorch's own word on captures, from 2.13. It covers those that a route does not give away.
    void begin_mark(vmmem_allocator *allocator);
    void end_mark();
    bool capturing() const { return captures_ > 0; }

    // The id of each graph memory. A released one is forgotten once it is not among the extents.
    Ids ids_of(const std::vector<vmmem_extent> &extents);

  private:
    struct Route {
        Pool pool;
        Filter filter;
        bool for_capture;
    };
    struct Label {
        MempoolId_t id;
        std::weak_ptr<PrivatePool> pool;
    };

    Pool follow_routes(cudaStream_t stream);
    void give_memory(vmmem_allocator *allocator, const Pool &pool);
    void begin_capture(const PrivatePool &pool);
    void end_capture(const PrivatePool &pool);

    std::mutex lock_; // never held in a call to vmmem, and never taken by a free
    std::map<MempoolId_t, Pool> pools_;
    std::vector<Route> routes_;
    std::vector<Pool> marks_;
    std::unordered_map<const vmmem_graph_memory *, Label> labels_;
    std::atomic<bool> any_routes_ = false;
    std::atomic<int> captures_ = 0;
};

} // namespace vmmem_torch
