/* Questions about the library, an allocator and its blocks. */
#include "core/allocator.h"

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

void vmmem_allocator_stats(vmmem_allocator *allocator, vmmem_stats *stats) {
    allocator_collect(allocator, COLLECT_FINISHED);
    allocator_lock(allocator);
    allocator_read_stats(allocator, stats);
    allocator_unlock(allocator);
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
