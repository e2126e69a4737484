// The class that PyTorch calls in place of its caching allocator. Each method passes the call on.
#include "versions.h"

namespace vmmem_torch {
namespace {

Device &current_device() { return device_at(c10::cuda::current_device()); }

Stream current_stream(const Device &device) {
    return Stream::of(c10::cuda::getCurrentCUDAStream(device.index));
}

class Allocator final : public VersionedMethods {
  public:
    std::string name() override { return "vmmem"; }
    bool initialized() override { return !devices.empty(); }

    void init(int device_count) override {
        own_allocator->init(device_count);
        create_devices(device_count);
    }

    // ---- Blocks ----

    c10::DataPtr allocate(size_t nbytes) override {
        Device &device = current_device();
        Budget budget = budget_in_force(device.index);
        if (C10_UNLIKELY(budget) && is_asking_for_workspace(__builtin_return_address(0)))
            budget = nullptr;
        if (C10_UNLIKELY(!caching_) && !budget)
            return own_allocator->allocate(nbytes);
        void *ptr = allocate_block(device, nbytes, current_stream(device), std::move(budget));
        return {ptr, ptr, free_block, device.place()};
    }

    void *raw_alloc(size_t nbytes) override {
        return raw_alloc_with_stream(nbytes, c10::cuda::getCurrentCUDAStream());
    }

    // Nothing is known of a bare handle, unless it is that of the current or the default stream.
    void *raw_alloc_with_stream(size_t nbytes, cudaStream_t handle) override {
        Device &device = current_device();
        Budget budget = budget_in_force(device.index);
        if (!caching_ && !budget)
            return own_allocator->raw_alloc_with_stream(nbytes, handle);
        Stream stream = current_stream(device);
        if (stream.handle != handle)
            stream = {handle, handle ? VMMEM_TRANSIENT_STREAM : VMMEM_FRAMEWORK_STREAM};
        return allocate_block(device, nbytes, stream, std::move(budget));
    }

    c10::DeleterFnPtr raw_deleter() const override { return free_block; }
    void raw_delete(void *ptr) override { free_block(ptr); }

    using CUDAAllocator::recordStream;
    void recordStream(const c10::DataPtr &data, c10::cuda::CUDAStream stream) override {
        record_stream(data, stream);
    }

    void *getBaseAllocation(void *ptr, size_t *size) override {
        auto found = find_block(ptr);
        if (!found || found->second.delegated)
            return own_allocator->getBaseAllocation(ptr, size);
        if (size)
            *size = found->second.size();
        return ptr;
    }

    // With caching off, PyTorch's own allocator calls cudaMalloc for each tensor outside a
    // budget, for memory checkers.
    void enable(bool value) override {
        own_allocator->enable(value);
        caching_ = value && !caching_is_forbidden();
    }
    bool isEnabled() const override { return own_allocator->isEnabled(); }

    // ---- Limits ----

    double getMemoryFraction(DeviceIndex device) override {
        return own_allocator->getMemoryFraction(device);
    }

    void setMemoryFraction(double fraction, DeviceIndex device) override {
        own_allocator->setMemoryFraction(fraction, device);
        apply_memory_fraction(device_at(device));
    }

    void emptyCache(MempoolId_t pool) override { empty_cache(pool); }

    void cacheInfo(DeviceIndex device, size_t *largest) override {
        *largest = std::max(*largest, largest_likely_block(device_at(device)));
    }

    void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
        for (Device *device : devices) {
            std::lock_guard locked(device->lock);
            device->observers.push_back(observer);
        }
    }

    // ---- Statistics and snapshots ----

    DeviceStats getDeviceStats(DeviceIndex index) override {
        Device &device = device_at(index);
        int64_t max_split_size = own_allocator->getDeviceStats(index).max_split_size;
        update_statistics(device);
        std::lock_guard locked(device.lock);
        DeviceStats stats = device.statistics.read();
        stats.max_split_size = max_split_size;
        return stats;
    }

    void resetAccumulatedStats(DeviceIndex index) override {
        Device &device = device_at(index);
        update_statistics(device);
        std::lock_guard locked(device.lock);
        device.statistics.reset_accumulated();
    }

    void resetPeakStats(DeviceIndex index) override {
        Device &device = device_at(index);
        update_statistics(device);
        for (const auto &allocator : allocators_of(device))
            vmmem_allocator_reset_peaks(allocator.get());
        update_statistics(device);
        std::lock_guard locked(device.lock);
        device.statistics.reset_peaks();
    }

    std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
        std::vector<StreamSegmentSize> sizes;
        for (const SegmentInfo &segment : take_snapshot(NO_POOL, false).segments)
            if (segment.device == device && segment.is_expandable && segment.stream)
                sizes.emplace_back(static_cast<cudaStream_t>(segment.stream), !segment.is_large,
                                   segment.total_size);
        return sizes;
    }

    // ---- History ----

    bool isHistoryEnabled() override { return own_allocator->isHistoryEnabled(); }

    void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
        own_allocator->attachAllocatorTraceTracker(tracker);
        for (Device *device : devices)
            device->history.attach(tracker);
    }

    void recordAnnotation(const std::vector<std::pair<std::string, std::string>> &pairs) override {
        own_allocator->recordAnnotation(pairs);
    }

    void pushCompileContext(std::string &context) override {
        own_allocator->pushCompileContext(context);
        History::compile_contexts.push_back(context);
    }

    void popCompileContext() override {
        own_allocator->popCompileContext();
        if (!History::compile_contexts.empty())
            History::compile_contexts.pop_back();
    }

    void setUserMetadata(const std::string &metadata) override {
        own_allocator->setUserMetadata(metadata);
        History::user_metadata = metadata;
    }
    std::string getUserMetadata() override { return History::user_metadata; }

#if PYTORCH_AT_LEAST(14)
    bool supportsUserMetadata() override { return true; }

    void annotateMemory(const void *ptr, const std::string &metadata) override {
        auto found = find_block(ptr);
        if (!found || found->second.delegated)
            return own_allocator->annotateMemory(ptr, metadata);
        auto &[device, block] = *found;
        block.context = device->history.gather(RecordContext::ALLOC);
        device->history.record(TraceEntry::ANNOTATE, address_of(ptr), block.requested, block,
                               metadata);
    }
#endif

    // ---- Private pools. PyTorch's own allocator hears first, and raises its usual errors. ----

    void setNoSplit(DeviceIndex device, MempoolId_t id) override {
        own_allocator->setNoSplit(device, id);
        device_at(device).pools.find(id)->delegate_entirely();
    }

    void beginAllocateToPool(DeviceIndex index, MempoolId_t id,
                             PrivatePools::Filter filter) override {
        Device &device = device_at(index);
        vmmem_allocator *allocator = open(device);
        own_allocator->beginAllocateToPool(index, id, filter);
        device.pools.begin_route(allocator, id, std::move(filter));
    }

    void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
        own_allocator->endAllocateToPool(device, id);
        device_at(device).pools.end_route(id);
    }

    void releasePool(DeviceIndex device, MempoolId_t id) override {
        own_allocator->releasePool(device, id);
        device_at(device).pools.release(id);
        device_at(device).pools_changed = true;
    }

    int getPoolUseCount(DeviceIndex device, MempoolId_t id) override {
        return own_allocator->getPoolUseCount(device, id);
    }

    bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id,
                                  const std::unordered_set<void *> &live) override {
        return pool_holds_exactly(device_at(device), id, live);
    }

    std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex device,
                                                       MempoolId_t id) override {
        return take_checkpoint(device_at(device), id);
    }

    CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                           std::shared_ptr<AllocatorState> state) override {
        return restore_checkpoint(device_at(device), state);
    }

#if PYTORCH_AT_LEAST(13)
    void markCaptureBegin(DeviceIndex index) override {
        own_allocator->markCaptureBegin(index);
        Device &device = device_at(index);
        device.pools.begin_mark(open(device));
    }

    void markCaptureEnd(DeviceIndex device) override {
        own_allocator->markCaptureEnd(device);
        device_at(device).pools.end_mark();
    }

    c10::DataPtr allocateWithAddress(size_t nbytes, void *ptr) override {
        Device &device = current_device();
        if (nbytes)
            allocate_at(device, ptr, nbytes, current_stream(device));
        else
            ptr = nullptr;
        return {ptr, ptr, free_block, device.place()};
    }
#endif

    // ---- Other devices and processes ----

    void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
        own_allocator->enablePeerAccess(user, owner);
        throw_unless_ok(vmmem_cuda_enable_peer_access(owner, user));
    }

    // Between devices with no peer access, a plain copy cannot reach mapped memory.
    cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device,
                            size_t nbytes, cudaStream_t stream, bool peers) override {
        if (peers || to_device == from_device)
            return cudaMemcpyAsync(to, from, nbytes, cudaMemcpyDeviceToDevice, stream);
        return cudaMemcpyPeerAsync(to, to_device, from, from_device, nbytes, stream);
    }

    void copy_data(void *to, const void *from, size_t nbytes) const override {
        own_allocator->copy_data(to, from, nbytes);
    }

    ShareableHandle shareIpcHandle(void *ptr) override { return share_with_other_process(ptr); }

    std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
        return own_allocator->getIpcDevPtr(std::move(handle));
    }

  private:
    static bool caching_is_forbidden() {
        return c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
    }

    std::atomic<bool> caching_ = !caching_is_forbidden();
};

} // namespace

// `chosen` serves its device, unless it is NULL. Python has checked that the current allocator is
// PyTorch's own or this one, and holds the GIL. Returns false if that allocator is already in use.
EXPORT bool vmmem_torch_allocator_install(vmmem_allocator *chosen) {
    static Allocator *const ours = new Allocator; // tensors are freed even during exit
    if (get()->initialized())
        return false;
    if (!own_allocator) {
        own_allocator = get();
        own_deleter = own_allocator->raw_deleter();
    }
    if (chosen)
        choose_allocator(chosen);
    c10::cuda::CUDACachingAllocator::allocator = ours;
    // torch.accelerator looks here. PyTorch registers its own with a priority of 0 or 1.
    c10::SetAllocator(c10::DeviceType::CUDA, ours, 1);
    return true;
}

} // namespace vmmem_torch
