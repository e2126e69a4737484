// The figures of torch.cuda.memory_stats. Those of blocks are counted as they come and go. Those of
// reserved memory are vmmem's to know, and are brought up to date whenever someone looks.
#pragma once

#include <map>

#include "block.h"

namespace vmmem_torch {

// The indexes of a StatArray.
enum { ALL, SMALL_POOL, LARGE_POOL };

// What the segments of a device add up to.
struct SegmentTotals {
    size_t count = 0;
    size_t bytes_outside_vmmem = 0; // in delegated pools
    std::map<MempoolId_t, size_t> bytes_by_pool;
};

// The counters of each of a device's allocators. Unlike its address, a weak pointer cannot come to
// mean a later allocator.
using Readings = std::map<std::weak_ptr<vmmem_allocator>, vmmem_stats, std::owner_less<>>;

// The device's lock guards it.
class Statistics {
  public:
    void add(const Block &block) { count<&Stat::increase>(block); }
    void remove(const Block &block) { count<&Stat::decrease>(block); }
    void count_retry() { stats_.num_alloc_retries++; }
    void count_out_of_memory() { stats_.num_ooms++; }
    void count_release() { stats_.num_sync_all_streams++; }
    size_t allocated_bytes() const { return stats_.allocated_bytes[ALL].current; }
    size_t reserved_bytes() const { return stats_.reserved_bytes[ALL].current; }

    void set_totals(SegmentTotals totals);
    void follow(Readings latest);
    DeviceStats read() const;
    void reset_peaks();
    void reset_accumulated();

  private:
    static constexpr size_t LARGEST_SMALL_BLOCK = 1 << 20;

    template <void (Stat::*change)(size_t)> void count(const Block &block) {
        for (int kind : {ALL, block.size() <= LARGEST_SMALL_BLOCK ? SMALL_POOL : LARGE_POOL}) {
            (stats_.allocation[kind].*change)(1);
            (stats_.allocated_bytes[kind].*change)(block.size());
            (stats_.requested_bytes[kind].*change)(block.requested);
        }
    }
    void reset(void (Stat::*how)());

    DeviceStats stats_;
    SegmentTotals totals_;
    std::map<MempoolId_t, Stat> reserved_by_pool_;
    Readings followed_;
    int64_t pending_bytes_ = 0;
};

} // namespace vmmem_torch
