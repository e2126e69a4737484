/* Stream safety for a backend that has its own, as a framework's allocator does. This layer keeps
 * no state and delays no free. It tells the backend about each stream that uses a block. */
#include "core/allocator.h"
#include "support/error.h"

static vmmem_status chunk_around(struct layer *layer, const void *ptr, struct chunk *chunk) {
    allocator_lock(layer->allocator);
    bool found = layer_call(layer->inner, find_chunk, (uintptr_t)ptr, chunk);
    allocator_unlock(layer->allocator);
    return found ? VMMEM_OK : fail_not_in_a_block(ptr);
}

static vmmem_status forward_record(struct layer *layer, const void *ptr, int device_id,
                                   void *stream, unsigned flags) {
    (void)flags;
    struct backend *backend = layer->allocator->backend;
    struct chunk chunk;
    TRY(chunk_around(layer, ptr, &chunk));
    return backend->record_stream(backend, device_id, chunk.raw, stream);
}

/* The backend has no call to forget a stream, so this only checks the pointer. */
static vmmem_status forward_erase(struct layer *layer, const void *ptr, void *stream) {
    (void)stream;
    struct chunk chunk;
    return chunk_around(layer, ptr, &chunk);
}

static vmmem_status forward_get(struct layer *layer, const void *ptr, void **stream) {
    struct chunk chunk;
    TRY(chunk_around(layer, ptr, &chunk));
    *stream = chunk.stream;
    return VMMEM_OK;
}

/* Only the handles can be compared here. CUDA's legacy stream has two: 0 and 1. */
static vmmem_status forward_in_same(struct layer *layer, const void *ptr, void *stream,
                                    bool *same) {
    void *own;
    TRY(forward_get(layer, ptr, &own));
    bool both_legacy = ((uintptr_t)own | (uintptr_t)stream) <= 1;
    *same = own == stream || (layer->allocator->device.type == VMMEM_CUDA && both_legacy);
    return VMMEM_OK;
}

const struct layer_ops stream_forwarding_layer = {
    .size = sizeof(struct layer),
    .record_stream = forward_record,
    .erase_stream = forward_erase,
    .get_stream = forward_get,
    .in_same_stream = forward_in_same,
};
