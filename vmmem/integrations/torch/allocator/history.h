// The events that torch.cuda.memory._record_memory_history keeps, and that trackers are told of.
// PyTorch's own allocator keeps those of delegated blocks, and a snapshot merges the two.
#pragma once

#include <deque>
#include <mutex>

#include "block.h"
#include "ranges.h"

namespace vmmem_torch {

class History {
  public:
    struct Settings {
        bool enabled = false;
        CreateContextFn gather = nullptr;
        size_t max_entries = 1;
        RecordContext when = RecordContext::NEVER;
        std::vector<std::string> skipped = {}; // names of actions, as in a snapshot
    };

    explicit History(DeviceIndex device) : device_(device) {}

    void configure(const Settings &settings, bool clear);
    void attach(AllocatorTraceTracker tracker);
    bool enabled() const { return enabled_; }
    bool has_listeners() const { return has_listeners_; }

    // The caller's stack, if stacks are kept at this level. It may take the GIL, so hold no lock.
    Context gather(RecordContext level) const {
        CreateContextFn gather = when_ >= level ? gather_.load() : nullptr;
        return gather ? gather() : nullptr;
    }

    void record(TraceEntry::Action action, uintptr_t address, size_t size, const Block &block,
                const std::string &metadata = user_metadata);

    // vmmem maps and unmaps memory without telling anyone. This records how the reserved addresses
    // differ from those of the previous call, and blames the block that is being allocated.
    void record_mapping(Ranges reserved, const Block &cause);

    // Merges these events, in order of time, with those from a snapshot of PyTorch's own allocator.
    void merge_into(std::vector<TraceEntry> &entries);

    // What torch.compile is compiling on this thread, innermost last.
    static inline thread_local std::vector<std::string> compile_contexts;

    // The text that a user has asked for on this thread's events.
    static inline thread_local std::string user_metadata;

  private:
    const DeviceIndex device_;
    std::atomic<bool> enabled_ = false, has_listeners_ = false;
    std::atomic<CreateContextFn> gather_ = nullptr;
    std::atomic<RecordContext> when_ = RecordContext::NEVER;

    std::mutex lock_;
    Settings settings_;
    std::deque<TraceEntry> entries_;
    std::vector<AllocatorTraceTracker> trackers_;
    std::optional<Ranges> reserved_;
    std::unique_ptr<c10::ApproximateClockToUnixTimeConverter> clock_;
};

} // namespace vmmem_torch
