/* Questions about the library, an allocator and its blocks. */
#include "backends/host_functions.h"
#include "core/allocator.h"
#include "support/error.h"

const char *vmmem_version(void) { return VMMEM_VERSION; }

bool vmmem_assertions_enabled(void) { return ASSERTIONS_ENABLED; }

vmmem_allocator_type vmmem_allocator_get_type(const vmmem_allocator *allocator) {
    return allocator->type;
}

vmmem_device vmmem_allocator_get_device(const vmmem_allocator *allocator) {
    return allocator->device;
}

void *vmmem_allocator_base_ptr(vmmem_allocator *allocator, const void *ptr) {
    struct found_block block;
    return allocator_find(allocator, ptr, &block) ? block.base : NULL;
}

bool vmmem_allocator_owns(vmmem_allocator *allocator, const void *ptr) {
    return vmmem_allocator_base_ptr(allocator, ptr) != NULL;
}

struct extent_list {
    vmmem_extent *extents, last;
    size_t capacity, count;
    bool joins_neighbours;
};

static void add_extent(void *context, vmmem_extent extent) {
    struct extent_list *list = context;
    vmmem_extent *last = &list->last;
    if (list->joins_neighbours && (uintptr_t)last->ptr + last->nbytes == (uintptr_t)extent.ptr &&
        last->stream == extent.stream && last->graph_memory == extent.graph_memory) {
        last->nbytes += extent.nbytes;
    } else {
        *last = extent;
        list->count++;
    }
    if (list->count <= list->capacity)
        list->extents[list->count - 1] = *last;
}

size_t vmmem_allocator_extents(vmmem_allocator *allocator, vmmem_extent *extents, size_t capacity) {
    struct extent_list list = {.extents = extents,
                               .capacity = capacity,
                               .joins_neighbours = allocator->type == VMMEM_POOLED};
    allocator_lock(allocator);
    layer_call(allocator_top(allocator), visit_extents, add_extent, &list);
    allocator_unlock(allocator);
    return list.count;
}

void vmmem_allocator_stats(vmmem_allocator *allocator, vmmem_stats *stats) {
    if (allocator->tracks_streams)
        run_postponed_calls();
    allocator_collect(allocator, COLLECT_FINISHED);
    allocator_lock(allocator);
    allocator_read_stats(allocator, stats);
    allocator_unlock(allocator);
}

bool vmmem_allocator_try_stats(vmmem_allocator *allocator, vmmem_stats *stats) {
    if (!allocator_try_lock(allocator))
        return false;
    allocator_read_stats(allocator, stats);
    allocator_unlock(allocator);
    return true;
}

vmmem_status vmmem_allocator_observe(vmmem_allocator *allocator, double seconds,
                                     bool (*observer)(void *context), void *context) {
    if (!allocator_pools_pageable_memory(allocator) || !observer || !(seconds > 0 && seconds < 1e9))
        return fail(VMMEM_INVALID_ARGUMENT, "observing needs a pool of the CPU's own memory, a "
                                            "function, and an interval above 0 seconds");
    allocator_lock(allocator);
    bool vacant = !allocator->decay.observer.call;
    if (vacant) {
        allocator->decay.observer = (struct observer){observer, context, seconds, 0};
        allocator->decay.observer_waits = true;
    }
    allocator_unlock(allocator);
    return vacant ? VMMEM_OK : fail(VMMEM_INVALID_ARGUMENT, "the pool has an observer already");
}

uint64_t vmmem_allocator_refusals(const vmmem_allocator *allocator) { return allocator->refusals; }

void vmmem_allocator_reset_peaks(vmmem_allocator *allocator) {
    allocator_lock(allocator);
    for (struct layer *layer = allocator->innermost; layer; layer = layer->outer) {
        if (layer->ops->reset_peaks)
            layer->ops->reset_peaks(layer);
        layer->stats.peak_live_bytes = layer->stats.live_bytes;
        layer->stats.peak_reserved_bytes = layer->stats.reserved_bytes;
    }
    allocator_unlock(allocator);
}

vmmem_status vmmem_allocator_check(vmmem_allocator *allocator) {
    allocator_lock(allocator);
    vmmem_status status = VMMEM_OK;
    for_each_layer_with(layer, allocator, check) {
        if (status == VMMEM_OK)
            status = layer->ops->check(layer);
    }
    allocator_unlock(allocator);
    return status;
}
