/* Limits, and giving idle memory back. */
#include <inttypes.h>

#include "core/allocator.h"
#include "support/error.h"

size_t vmmem_allocator_get_limit(vmmem_allocator *allocator) {
    allocator_lock(allocator);
    size_t limit = allocator->limit;
    allocator_unlock(allocator);
    return limit;
}

vmmem_status vmmem_allocator_set_limit(vmmem_allocator *allocator, size_t limit) {
    vmmem_stats stats;
    vmmem_status collected = VMMEM_OK;
    vmmem_allocator_stats(allocator, &stats);
    if (stats.live_bytes <= limit && stats.reserved_bytes > limit)
        collected = allocator_collect(allocator, COLLECT_ALL);
    allocator_lock(allocator);
    allocator_read_stats(allocator, &stats);
    if (stats.live_bytes <= limit && stats.reserved_bytes > limit) {
        allocator_shrink(allocator, limit);
        allocator_read_stats(allocator, &stats);
    }
    bool fits = stats.reserved_bytes <= limit;
    if (fits)
        allocator->limit = limit;
    allocator_unlock(allocator);
    if (fits)
        return VMMEM_OK;
    TRY(collected);
    return fail(VMMEM_INVALID_ARGUMENT,
                "limit %zu is below what is in use: live %" PRIu64 " bytes, reserved %" PRIu64
                " bytes",
                limit, stats.live_bytes, stats.reserved_bytes);
}

size_t vmmem_allocator_get_cache_limit(vmmem_allocator *allocator) {
    allocator_lock(allocator);
    size_t cache_limit = allocator->cache_limit;
    allocator_unlock(allocator);
    return cache_limit;
}

size_t vmmem_allocator_resize_cache(vmmem_allocator *allocator, size_t cache_limit) {
    vmmem_stats stats;
    allocator_lock(allocator);
    allocator->cache_limit = cache_limit;
    allocator_read_stats(allocator, &stats);
    /* A bound that is not exceeded is no reason to wait for any stream. */
    bool may_be_exceeded = stats.reserved_bytes > cache_limit;
    size_t released = may_be_exceeded ? 0 : allocator_shrink(allocator, SIZE_MAX);
    allocator_unlock(allocator);
    if (may_be_exceeded)
        allocator_release(allocator, NULL, SIZE_MAX, &released);
    return released;
}

vmmem_status vmmem_allocator_release(vmmem_allocator *allocator, void *stream, size_t *released) {
    TRY(backend_check_stream(allocator->backend, stream));
    return allocator_release(allocator, stream, 0, released);
}

size_t vmmem_allocator_compact(vmmem_allocator *allocator) {
    allocator_collect(allocator, COLLECT_ALL);
    allocator_lock(allocator);
    size_t moved = layer_call_or(0, allocator_top(allocator), compact);
    allocator_unlock(allocator);
    return moved;
}
