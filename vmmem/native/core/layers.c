/* Stacking layers, and the calls that concern a whole stack. */
#include "backends/host_functions.h"
#include "core/allocator.h"

bool allocator_push_layer(vmmem_allocator *allocator, const struct layer_ops *ops) {
    ASSERT(ops->size >= sizeof(struct layer));
    struct layer *layer = calloc(1, ops->size), *inner = allocator->outermost;
    if (!layer)
        return false;
    *layer = (struct layer){.ops = ops, .allocator = allocator, .inner = inner};
    if (ops->init && !ops->init(layer)) {
        free(layer);
        return false;
    }
    *(inner ? &inner->outer : &allocator->innermost) = layer;
    allocator->outermost = layer;
    if (!layer->bypassed)
        store_release(&allocator->top, layer);
    return true;
}

struct layer *allocator_find_layer(const vmmem_allocator *allocator, const struct layer_ops *ops) {
    struct layer *layer = allocator->outermost;
    while (layer && layer->ops != ops)
        layer = layer->inner;
    return layer;
}

void layer_set_bypassed(struct layer *layer, bool bypassed) {
    vmmem_allocator *allocator = layer->allocator;
    ASSERT_LOCKED(allocator);
    ASSERT(layer->inner);
    layer->bypassed = bypassed;
    struct layer *top = allocator->outermost;
    while (top->bypassed)
        top = top->inner;
    store_release(&allocator->top, top);
    allocator_shrink(allocator, SIZE_MAX); /* lets a pool close or reopen its thread caches */
}

void allocator_read_stats(vmmem_allocator *allocator, vmmem_stats *stats) {
    ASSERT_LOCKED(allocator);
    *stats = allocator->innermost->stats;
    for_each_layer_with(layer, allocator, read_stats) {
        layer->ops->read_stats(layer, stats);
    }
    stats->live_blocks = saturating_sub(stats->allocs, stats->frees);
}

bool allocator_find_locked(vmmem_allocator *allocator, const void *ptr, struct found_block *block) {
    uintptr_t address = (uintptr_t)ptr;
    ASSERT_LOCKED(allocator);
    return layer_call(allocator_top(allocator), find, address, block) &&
           address - (uintptr_t)block->base < footprint(block->nbytes);
}

bool allocator_find(vmmem_allocator *allocator, const void *ptr, struct found_block *block) {
    allocator_lock(allocator);
    bool found = allocator_find_locked(allocator, ptr, block);
    allocator_unlock(allocator);
    return found;
}

/* ---- Giving memory back ---- */

static size_t reserved_bytes(vmmem_allocator *allocator) {
    vmmem_stats stats;
    allocator_read_stats(allocator, &stats);
    return stats.reserved_bytes;
}

size_t allocator_shrink(vmmem_allocator *allocator, size_t reserved) {
    size_t before = reserved_bytes(allocator);
    layer_call_or((void)0, allocator_top(allocator), shrink, reserved);
    return saturating_sub(before, reserved_bytes(allocator));
}

vmmem_status allocator_collect(vmmem_allocator *allocator, enum collection collection) {
    ASSERT_UNLOCKED(allocator);
    vmmem_status result = VMMEM_OK;
    for (struct layer *layer = allocator->outermost; layer; layer = layer->inner) {
        vmmem_status status =
            layer->ops->collect ? layer->ops->collect(layer, collection) : VMMEM_OK;
        result = status == VMMEM_OK ? result : status;
    }
    return result;
}

vmmem_status allocator_release(vmmem_allocator *allocator, void *stream, size_t reserved,
                               size_t *released) {
    struct layer *top = allocator_top(allocator);
    struct layer *streams = stream ? layer_with(top, finish_stream) : NULL;
    if (allocator->tracks_streams)
        run_postponed_calls();
    allocator_lock(allocator);
    size_t before = reserved_bytes(allocator);
    allocator_unlock(allocator);
    vmmem_status status = streams ? streams->ops->finish_stream(streams, stream)
                                  : allocator_collect(allocator, COLLECT_ALL);
    *released = 0;
    if (streams && status != VMMEM_OK)
        return status;
    allocator_lock(allocator);
    /* Collecting gives memory back too: a naive allocator keeps none of the blocks passed to it. */
    if (layer_with(top, collect))
        *released = saturating_sub(before, reserved_bytes(allocator));
    *released += allocator_shrink(allocator, reserved);
    allocator_unlock(allocator);
    return status;
}
