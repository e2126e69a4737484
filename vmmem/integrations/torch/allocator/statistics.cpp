#include "statistics.h"

namespace vmmem_torch {
namespace {

void move_to(Stat &stat, int64_t value) {
    if (value >= stat.current)
        stat.increase(value - stat.current);
    else
        stat.decrease(stat.current - value);
}

} // namespace

void Statistics::set_totals(SegmentTotals totals) {
    totals_ = std::move(totals);
    move_to(stats_.segment[ALL], totals_.count);
    move_to(stats_.segment[LARGE_POOL], totals_.count);
    for (auto &[id, stat] : reserved_by_pool_)
        if (!totals_.bytes_by_pool.contains(id))
            move_to(stat, 0);
    for (auto [id, bytes] : totals_.bytes_by_pool)
        move_to(reserved_by_pool_[id], bytes);
}

// vmmem has one pool for all sizes. So the small pool is taken to reserve just what its blocks
// hold, and the large pool the rest. Allocators that have each set a peak since the last reading
// are taken to have done so at the same time.
void Statistics::follow(Readings latest) {
    int64_t small = stats_.allocated_bytes[SMALL_POOL].current;
    auto reach = [&](uint64_t bytes_in_vmmem) {
        int64_t all = bytes_in_vmmem + totals_.bytes_outside_vmmem;
        stats_.num_device_free += all < stats_.reserved_bytes[ALL].current;
        move_to(stats_.reserved_bytes[ALL], all);
        move_to(stats_.reserved_bytes[LARGE_POOL], std::max<int64_t>(all - small, 0));
    };
    uint64_t highest = 0, present = 0;
    pending_bytes_ = 0;
    for (auto &[allocator, now] : latest) {
        const vmmem_stats &before = followed_[allocator];
        bool has_new_peak = now.peak_reserved_bytes != before.peak_reserved_bytes;
        highest += has_new_peak ? now.peak_reserved_bytes : now.reserved_bytes;
        present += now.reserved_bytes;
        pending_bytes_ += now.pending_bytes;
        // Another thread may have brought later figures.
        now.backend_allocs = std::max(now.backend_allocs, before.backend_allocs);
        stats_.num_device_alloc += now.backend_allocs - before.backend_allocs;
    }
    reach(highest);
    reach(present);
    followed_ = std::move(latest);
}

DeviceStats Statistics::read() const {
    DeviceStats stats = stats_;
    stats.reserved_bytes[SMALL_POOL] = stats.allocated_bytes[SMALL_POOL];
    stats.active = stats.allocation;
    stats.active_bytes = stats.allocated_bytes;
    // A freed block is still active while a stream may be using it.
    for (int kind : {ALL, LARGE_POOL}) {
        Stat &active = stats.active_bytes[kind];
        active.current += pending_bytes_;
        active.freed = std::max<int64_t>(active.freed - pending_bytes_, 0);
        active.peak = std::max(active.peak, active.current);
    }
#if PYTORCH_AT_LEAST(13)
    for (auto &[id, stat] : reserved_by_pool_)
        stats.reserved_bytes_by_private_pools[id] = {stat, Stat(), stat};
#endif
    return stats;
}

void Statistics::reset(void (Stat::*how)()) {
    for (StatArray *array : {&stats_.allocation, &stats_.allocated_bytes, &stats_.requested_bytes,
                             &stats_.reserved_bytes, &stats_.segment})
        for (Stat &stat : *array)
            (stat.*how)();
    for (auto &[id, stat] : reserved_by_pool_)
        (stat.*how)();
}

void Statistics::reset_peaks() { reset(&Stat::reset_peak); }

void Statistics::reset_accumulated() {
    reset(&Stat::reset_accumulated);
    stats_.num_alloc_retries = stats_.num_ooms = stats_.num_sync_all_streams = 0;
    stats_.num_device_alloc = stats_.num_device_free = 0;
}

} // namespace vmmem_torch
