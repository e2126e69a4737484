/* Which streams use a live block. */
#include "streams/stream_layer.h"
#include "support/error.h"

static vmmem_status identify(struct layer *layer, int device, void *handle, unsigned flags,
                             struct stream *stream, bool *capturing) {
    struct backend *backend = layer->allocator->backend;
    ASSERT_UNLOCKED(layer->allocator);
    *stream = (struct stream){.handle = handle, .device = device};
    return backend->streams->identify(backend, stream, flags, capturing);
}

vmmem_status identify_stream(struct layer *layer, void *handle, unsigned flags,
                             struct stream *stream, bool *capturing) {
    return identify(layer, backend_stream_device(layer->allocator->backend), handle, flags, stream,
                    capturing);
}

static struct tracked_block *block_around(struct layer *layer, const void *ptr) {
    ASSERT_LOCKED(layer->allocator);
    return live_block_around(as_stream_layer(layer), (uintptr_t)ptr);
}

static struct use *find_use(struct tracked_block *block, const struct stream *stream) {
    list_for_each(use, &block->uses, struct use, link) {
        if (same_stream(&use->stream, stream))
            return use;
    }
    return NULL;
}

bool add_use(struct tracked_block *block, struct stream_state *state, const struct stream *stream) {
    struct use *use = malloc(sizeof *use);
    if (!use)
        return false;
    *use = (struct use){.block = block, .state = state, .stream = *stream};
    state->references++;
    list_append(&block->uses, &use->link);
    return true;
}

void remove_use(struct stream_layer *self, struct use *use) {
    ASSERT(!use->block->unfinished && use != &use->block->allocation);
    list_remove(&use->link);
    stream_state_unref(self, use->state);
    free(use);
}

vmmem_status streams_record(struct layer *layer, const void *ptr, int device_id, void *handle,
                            unsigned flags) {
    struct stream_layer *self = as_stream_layer(layer);
    struct stream stream;
    struct stream_state *state;
    bool capturing;
    TRY(identify(layer, device_id, handle, flags, &stream, &capturing));
    allocator_lock(layer->allocator);
    vmmem_status status = stream_state_open(self, &stream, &state);
    if (status == VMMEM_OK) {
        struct tracked_block *block = block_around(layer, ptr);
        if (!block)
            status = fail_not_in_a_block(ptr);
        else if (!find_use(block, &stream) && !add_use(block, state, &stream))
            status = fail_bookkeeping();
        stream_state_unref(self, state);
    }
    allocator_unlock(layer->allocator);
    return status;
}

/* Stores whether the block was allocated on the stream. If not, `erase` removes that stream's use.
 */
static vmmem_status look_up_use(struct layer *layer, const void *ptr, void *handle, bool erase,
                                bool *is_allocation_stream) {
    struct stream stream;
    bool capturing;
    TRY(identify_stream(layer, handle, 0, &stream, &capturing));
    allocator_lock(layer->allocator);
    struct tracked_block *block = block_around(layer, ptr);
    struct use *use = block ? find_use(block, &stream) : NULL;
    *is_allocation_stream = use && use == &block->allocation;
    if (use && erase && !*is_allocation_stream)
        remove_use(as_stream_layer(layer), use);
    allocator_unlock(layer->allocator);
    return block ? VMMEM_OK : fail_not_in_a_block(ptr);
}

vmmem_status streams_erase(struct layer *layer, const void *ptr, void *handle) {
    bool is_allocation_stream;
    return look_up_use(layer, ptr, handle, true, &is_allocation_stream);
}

vmmem_status streams_in_same(struct layer *layer, const void *ptr, void *handle, bool *same) {
    return look_up_use(layer, ptr, handle, false, same);
}

vmmem_status streams_get(struct layer *layer, const void *ptr, void **handle) {
    allocator_lock(layer->allocator);
    struct tracked_block *block = block_around(layer, ptr);
    if (block && block->allocation.state)
        *handle = block->allocation.stream.handle;
    allocator_unlock(layer->allocator);
    return block ? VMMEM_OK : fail_not_in_a_block(ptr);
}

void streams_distrust_handles(struct layer *layer, const void *ptr) {
    allocator_lock(layer->allocator);
    struct tracked_block *block = block_around(layer, ptr);
    if (block) {
        list_for_each(use, &block->uses, struct use, link) {
            if (use->stream.life == HANDLE_UNTIL_FREE)
                use->stream.life = HANDLE_UNTIL_RETURN;
        }
    }
    allocator_unlock(layer->allocator);
}
