// The methods that changed between PyTorch 2.10 and 2.12. Each takes whichever form the installed
// headers declare, whatever their version number.
#pragma once

#include "device.h"

namespace vmmem_torch {

// In a release that lacks these, they override nothing and are never called.
template <class Base> struct AddedMethods : Base {
    Context getContextForPointer(const void *ptr) { return context_of(ptr); }

    // Only PyTorch's own allocator has a setting that rejects a request untried.
    void attachOomRejectionObserver(std::function<void(int64_t, size_t, size_t, size_t)> observer) {
        Base *own = own_allocator;
        if constexpr (requires { own->attachOomRejectionObserver(observer); })
            own->attachOomRejectionObserver(observer);
    }
};

template <class Snapshot, class RecordHistory, class CreatePool, class SetUseOnOom>
struct ChangedMethods;

// Each pack is a last parameter that an older release lacks.
template <class... WithTraces, class... Skipped, class Source, class... Lends>
struct ChangedMethods<SnapshotInfo (CUDAAllocator::*)(MempoolId_t, WithTraces...),
                      void (CUDAAllocator::*)(bool, CreateContextFn, size_t, RecordContext, bool,
                                              Skipped...),
                      void (CUDAAllocator::*)(DeviceIndex, MempoolId_t, Source),
                      void (CUDAAllocator::*)(DeviceIndex, MempoolId_t, Lends...)>
    : AddedMethods<CUDAAllocator> {

    SnapshotInfo snapshot(MempoolId_t pool, WithTraces... with_traces) override {
        return take_snapshot(pool, (with_traces && ...));
    }

    void recordHistory(bool enabled, CreateContextFn gather, size_t max_entries, RecordContext when,
                       bool clear, Skipped... skipped) override {
        own_allocator->recordHistory(enabled, gather, max_entries, when, clear, skipped...);
        configure_history({enabled, gather, max_entries, when, skipped...}, clear);
    }

    // `source` is a plain or a shared pointer to the allocator that a MemPool was given.
    void createOrIncrefPool(DeviceIndex device, MempoolId_t id, Source source) override {
        own_allocator->createOrIncrefPool(device, id, source);
        PrivatePools::Pool pool = device_at(device).pools.use(id);
        if (source)
            pool->delegate_entirely();
    }

    void setUseOnOOM(DeviceIndex device, MempoolId_t id, Lends... lends) override {
        device_at(device).pools.set_lending(id, (lends && ...));
    }
};

using VersionedMethods =
    ChangedMethods<decltype(&CUDAAllocator::snapshot), decltype(&CUDAAllocator::recordHistory),
                   decltype(&CUDAAllocator::createOrIncrefPool),
                   decltype(&CUDAAllocator::setUseOnOOM)>;

} // namespace vmmem_torch
