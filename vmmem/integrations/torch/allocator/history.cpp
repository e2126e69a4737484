#include "history.h"

#include <algorithm>

namespace vmmem_torch {
namespace {

std::string_view name_of(TraceEntry::Action action) {
    static constexpr std::string_view names[] = {
        "alloc",       "free_requested", "free_completed", "segment_alloc", "segment_free",
        "segment_map", "segment_unmap",  "snapshot",       "oom",           "annotate"};
    static_assert(TraceEntry::SEGMENT_MAP == 5 && TraceEntry::OOM == 8);
    return size_t(action) < std::size(names) ? names[action] : "";
}

} // namespace

void History::configure(const Settings &settings, bool clear) {
    std::lock_guard locked(lock_);
    settings_ = settings;
    settings_.max_entries = std::max<size_t>(settings.max_entries, 1);
    if (clear || !settings.enabled) {
        entries_.clear();
        reserved_.reset();
    }
    if (settings.enabled && !clock_)
        clock_ = std::make_unique<c10::ApproximateClockToUnixTimeConverter>();
    gather_ = settings.gather;
    when_ = settings.enabled ? settings.when : RecordContext::NEVER;
    enabled_ = settings.enabled;
    has_listeners_ = settings.enabled || !trackers_.empty();
}

void History::attach(AllocatorTraceTracker tracker) {
    std::lock_guard locked(lock_);
    trackers_.push_back(std::move(tracker));
    has_listeners_ = true;
}

void History::record(TraceEntry::Action action, uintptr_t address, size_t size, const Block &block,
                     const std::string &metadata) {
    TraceEntry entry(action, device_, address, size, block.stream.handle, block.pool,
                     c10::getApproximateTime(),
                     when_ >= RecordContext::ALLOC ? block.context : nullptr,
                     compile_contexts.empty() ? "N/A" : compile_contexts.back(), metadata);
    std::lock_guard locked(lock_);
    for (const AllocatorTraceTracker &tracker : trackers_)
        tracker(entry);
    if (!settings_.enabled || std::ranges::count(settings_.skipped, name_of(action)))
        return;
    entries_.push_back(std::move(entry));
    while (entries_.size() > settings_.max_entries)
        entries_.pop_front();
}

void History::record_mapping(Ranges reserved, const Block &cause) {
    std::unique_lock locked(lock_);
    std::optional<Ranges> before = std::exchange(reserved_, reserved);
    locked.unlock();
    if (!before)
        return;
    for (auto [begin, end] : difference(*before, reserved))
        record(TraceEntry::SEGMENT_UNMAP, begin, end - begin, cause);
    for (auto [begin, end] : difference(reserved, *before))
        record(TraceEntry::SEGMENT_MAP, begin, end - begin, cause);
}

void History::merge_into(std::vector<TraceEntry> &entries) {
    // These two kinds are recorded here for the whole device.
    std::erase_if(entries, [](const TraceEntry &entry) {
        return entry.action_ == TraceEntry::OOM || entry.action_ == TraceEntry::SNAPSHOT;
    });
    std::lock_guard locked(lock_);
    if (entries_.empty())
        return;
    auto nanoseconds = clock_->makeConverter();
    for (TraceEntry entry : entries_) {
        entry.time_.t_ = nanoseconds(entry.time_.approx_t_) / 1000;
        entries.push_back(std::move(entry));
    }
    std::ranges::stable_sort(entries, {}, [](const TraceEntry &entry) { return entry.time_.t_; });
    if (entries.size() > settings_.max_entries)
        entries.erase(entries.begin(), entries.end() - settings_.max_entries);
}

} // namespace vmmem_torch
