// Reserved memory as PyTorch describes it. Each of vmmem's extents is a segment, and so is each
// segment of a delegated pool.
#include <algorithm>

#include "device.h"

namespace vmmem_torch {

std::vector<vmmem_extent> list_extents(vmmem_allocator *allocator) {
    std::vector<vmmem_extent> extents(256);
    size_t count;
    while ((count = vmmem_allocator_extents(allocator, extents.data(), extents.size())) >
           extents.size())
        extents.resize(2 * count);
    extents.resize(count);
    return extents;
}

namespace {

// A sleeping pool has no memory, and so no segments.
std::vector<vmmem_extent> extents_in_order(const Allocators &allocators) {
    std::vector<vmmem_extent> extents;
    for (const auto &allocator : allocators)
        if (!vmmem_allocator_is_asleep(allocator.get()))
            std::ranges::copy(list_extents(allocator.get()), std::back_inserter(extents));
    std::ranges::sort(extents, {}, &vmmem_extent::ptr);
    return extents;
}

Readings read_counters(const Allocators &allocators) {
    Readings readings;
    for (const auto &allocator : allocators)
        vmmem_allocator_stats(allocator.get(), &readings[allocator]);
    return readings;
}

MappingVersion mapping_version(const Readings &readings) {
    MappingVersion version;
    for (auto &[allocator, stats] : readings)
        version.insert(version.end(),
                       {stats.reserved_bytes, stats.backend_allocs, stats.page_moves});
    return version;
}

// The segments that vmmem serves, in order of address, with no blocks yet. mem_pool() may have
// taken a delegated segment from the same allocator, and that must not be shown twice.
std::vector<SegmentInfo> vmmem_segments(Device &device, const std::vector<SegmentInfo> &delegated) {
    Ranges taken;
    for (const SegmentInfo &segment : delegated)
        if (segment.device == device.index)
            taken.push_back({segment.address, segment.address + segment.total_size});
    std::ranges::sort(taken, {}, &Range::begin);

    std::vector<vmmem_extent> extents = extents_in_order(allocators_of(device));
    PrivatePools::Ids ids = device.pools.ids_of(extents);
    std::vector<SegmentInfo> segments;
    for (const vmmem_extent &extent : extents) {
        Range whole = {address_of(extent.ptr), address_of(extent.ptr) + extent.nbytes};
        for (auto [begin, end] : difference({whole}, taken)) {
            SegmentInfo &segment = segments.emplace_back();
            segment.device = device.index;
            segment.address = begin;
            segment.total_size = end - begin;
            if (extent.stream != cudaStreamLegacy) // PyTorch calls that one 0
                segment.stream = static_cast<cudaStream_t>(extent.stream);
            segment.is_large = segment.is_expandable = true;
            if (auto id = ids.find(extent.graph_memory); id != ids.end())
                segment.owner_private_pool_id = id->second;
        }
    }
    return segments;
}

SegmentTotals add_up_segments(Device &device) {
    std::vector<SegmentInfo> delegated;
    if (device.has_delegated)
        delegated = own_snapshot(NO_POOL, false).segments;
    SegmentTotals totals;
    auto add = [&](const SegmentInfo &segment) {
        totals.count++;
        if (segment.owner_private_pool_id != NO_POOL)
            totals.bytes_by_pool[segment.owner_private_pool_id] += segment.total_size;
    };
    std::ranges::for_each(vmmem_segments(device, delegated), add);
    Allocators allocators = allocators_of(device);
    for (const SegmentInfo &segment : delegated) {
        if (segment.device != device.index)
            continue;
        add(segment);
        if (!owner_among(allocators, reinterpret_cast<void *>(segment.address)))
            totals.bytes_outside_vmmem += segment.total_size;
    }
    return totals;
}

// Whatever is not a live block of PyTorch's is shown as inactive. The blocks were listed a moment
// after the segments, so one that another thread has just made may fit in none, and is left out.
void divide_into_blocks(SegmentInfo &segment, const std::vector<PlacedBlock> &live) {
    uintptr_t next = segment.address, end = segment.address + segment.total_size;
    auto skip_to = [&](uintptr_t address) {
        if (address > next)
            segment.blocks.emplace_back().size = address - next;
    };
    auto entry =
        std::ranges::lower_bound(live, reinterpret_cast<void *>(next), {}, &PlacedBlock::first);
    for (; entry != live.end() && address_of(entry->first) + entry->second.size() <= end; ++entry) {
        auto &[ptr, block] = *entry;
        skip_to(address_of(ptr));
        BlockInfo &info = segment.blocks.emplace_back();
        info.size = block.size();
        info.requested_size = block.requested;
        info.allocated = info.active = true;
        info.context_when_allocated = block.context;
        segment.allocated_size += block.size();
        segment.requested_size += block.requested;
        if (!segment.stream) // a naive allocator's extents name none
            segment.stream = block.stream.handle;
        next = address_of(ptr) + block.size();
    }
    skip_to(end);
    segment.active_size = segment.allocated_size;
}

} // namespace

// memory_allocated() comes here too, so the segments are visited only if they may have changed.
void update_statistics(Device &device) {
    if (!device.allocator)
        return;
    Readings readings = read_counters(allocators_of(device));
    MappingVersion version = mapping_version(readings);
    std::unique_lock locked(device.lock);
    if (device.pools_changed.exchange(false) || device.version_in_totals != version) {
        locked.unlock();
        SegmentTotals totals = add_up_segments(device);
        locked.lock();
        device.statistics.set_totals(std::move(totals));
        device.version_in_totals = version;
    }
    device.statistics.follow(std::move(readings));
}

void update_history(Device &device, const Block &cause) {
    if (!device.allocator || !device.history.enabled())
        return;
    Allocators allocators = allocators_of(device);
    MappingVersion version = mapping_version(read_counters(allocators));
    {
        std::lock_guard locked(device.lock);
        if (std::exchange(device.version_in_history, version) == version)
            return;
    }
    Ranges reserved;
    for (const vmmem_extent &extent : extents_in_order(allocators)) {
        uintptr_t begin = address_of(extent.ptr);
        if (reserved.empty() || reserved.back().end != begin)
            reserved.push_back({begin, begin});
        reserved.back().end += extent.nbytes;
    }
    device.history.record_mapping(std::move(reserved), cause);
}

void configure_history(const History::Settings &settings, bool clear) {
    for (Device *device : devices) {
        device->history.configure(settings, clear);
        std::unique_lock locked(device->lock);
        device->version_in_history.reset();
        locked.unlock();
        update_history(*device);
    }
}

SnapshotInfo take_snapshot(MempoolId_t pool, bool include_traces) {
    SnapshotInfo snapshot = own_snapshot(NO_POOL, include_traces);
    const std::vector<SegmentInfo> delegated = snapshot.segments;
    for (Device *device : devices) {
        size_t active_bytes = 0;
        if (device->allocator) {
            update_statistics(*device); // reading them may free what was pending
            update_history(*device);
            std::vector<SegmentInfo> segments = vmmem_segments(*device, delegated);
            std::vector<PlacedBlock> live = list_blocks(*device);
            for (SegmentInfo &segment : segments) {
                divide_into_blocks(segment, live);
                snapshot.segments.push_back(std::move(segment));
            }
            for (auto &[ptr, block] : live)
                active_bytes += block.size();
        }
        if (size_t(device->index) < snapshot.device_traces.size() && include_traces)
            device->history.merge_into(snapshot.device_traces[device->index]);
        if (device->history.has_listeners())
            device->history.record(TraceEntry::SNAPSHOT, 0, active_bytes, {});
    }
    if (pool != NO_POOL)
        std::erase_if(snapshot.segments, [&](const SegmentInfo &segment) {
            return segment.owner_private_pool_id != pool;
        });
    std::ranges::sort(snapshot.segments, {}, [](const SegmentInfo &segment) {
        return std::pair(segment.device, segment.address);
    });
    return snapshot;
}

} // namespace vmmem_torch
