/* Limits, and giving idle memory back. */
#include <inttypes.h>
#include <math.h>

#include "core/allocator.h"
#include "support/error.h"

size_t vmmem_allocator_get_limit(vmmem_allocator *allocator) {
    allocator_lock(allocator);
    size_t limit = allocator->limit;
    allocator_unlock(allocator);
    return limit;
}

/* With the lock. For a pool that has had exempt blocks, the bytes that its limit applies to. */
static size_t limited_block_bytes(vmmem_allocator *allocator) {
    ASSERT_LOCKED(allocator);
    ASSERT(allocator->limits_block_bytes);
    vmmem_stats stats;
    allocator_read_stats(allocator, &stats);
    return saturating_sub(stats.live_bytes, allocator->exempt_live_bytes);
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
    bool limits_blocks = allocator->limits_block_bytes;
    size_t in_use = limits_blocks ? limited_block_bytes(allocator) : stats.reserved_bytes;
    if (in_use <= limit) {
        allocator->limit = limit;
        allocator->auto_limit = false;
    }
    allocator_unlock(allocator);
    if (in_use <= limit)
        return VMMEM_OK;
    TRY(collected);
    if (limits_blocks)
        return fail(
            VMMEM_INVALID_ARGUMENT,
            "limit %zu is below what is in use: live %zu bytes, not counting malloc's blocks",
            limit, in_use);
    return fail(VMMEM_INVALID_ARGUMENT,
                "limit %zu is below what is in use: live %" PRIu64 " bytes, reserved %" PRIu64
                " bytes",
                limit, stats.live_bytes, stats.reserved_bytes);
}

bool vmmem_allocator_has_auto_limit(vmmem_allocator *allocator) {
    allocator_lock(allocator);
    bool automatic = allocator->auto_limit;
    allocator_unlock(allocator);
    return automatic;
}

vmmem_status vmmem_allocator_set_auto_limit(vmmem_allocator *allocator) {
    if (!allocator_pools_pageable_memory(allocator))
        return fail(VMMEM_INVALID_ARGUMENT,
                    "limit can be \"auto\" only for a pool of the CPU's own memory");
    allocator_lock(allocator);
    allocator->limit = VMMEM_UNLIMITED;
    allocator->auto_limit = true;
    allocator_shrink(allocator, SIZE_MAX); /* makes the pool forget what it was granted before */
    allocator_unlock(allocator);
    return VMMEM_OK;
}

double vmmem_allocator_get_decay(vmmem_allocator *allocator) {
    allocator_lock(allocator);
    double seconds = allocator->decay.seconds;
    allocator_unlock(allocator);
    return seconds;
}

/* A driver shuts down in a handler that it registered before this one, and which so runs later. */
static void pause_decay_at_exit(void) { atexit(vmmem_decay_pause); }

vmmem_status vmmem_allocator_set_decay(vmmem_allocator *allocator, double seconds) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const struct backend_properties *properties = &allocator->backend->properties;
    if (seconds != VMMEM_NO_DECAY) {
        if (!isfinite(seconds) || seconds < 0)
            return fail(VMMEM_INVALID_ARGUMENT,
                        "decay must be a finite number of seconds from 0 up, got %g", seconds);
        if (allocator->type != VMMEM_POOLED)
            return fail(VMMEM_INVALID_ARGUMENT, "a naive allocator keeps nothing idle to decay");
        if (properties->runs_user_code)
            return fail(VMMEM_INVALID_ARGUMENT,
                        "a pool over your own backend cannot decay, because vmmem's thread never "
                        "calls a user's code; give it a cache limit, or release it");
        if (!properties->readable_at_exit)
            pthread_once(&once, pause_decay_at_exit);
    }
    allocator_lock(allocator);
    allocator->decay.seconds = seconds;
    if (seconds != VMMEM_NO_DECAY) {
        allocator->decay.bytes_until_watched = 0;
        if (layer_call(allocator_top(allocator), decayable_bytes) >= DECAY_WORTH)
            decay_watch(allocator);
    }
    allocator_unlock(allocator);
    return VMMEM_OK;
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
