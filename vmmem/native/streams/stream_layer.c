#include "streams/stream_layer.h"

#include <sched.h>

#include "support/error.h"

/* How often a last effort is repeated while other threads' calls keep getting in its way. */
enum { CONTENDED_TRIES = 32 };

static bool streams_init(struct layer *layer) {
    struct stream_layer *self = as_stream_layer(layer);
    const struct backend *backend = layer->allocator->backend;
    ASSERT(backend->streams);
    self->uses_arenas = backend->properties.stream_ordered && layer_with(layer->inner, open_arena);
    address_tree_init(&self->live);
    list_init(&self->streams);
    return true;
}

/* ---- Allocating ---- */

/* With the lock, which it releases for the call. */
static vmmem_status try_inner(struct layer *layer, struct request *request, enum effort effort,
                              void **ptr) {
    enum effort asked = request->effort;
    request->effort = effort;
    allocator_unlock(layer->allocator);
    vmmem_status status = layer_call(layer->inner, alloc, request, ptr);
    allocator_lock(layer->allocator);
    request->effort = asked;
    return status;
}

/* A last effort waits for every pending block, and then tries the inner layer. The lock is released
 * in both steps, so another thread may make the same memory pending again in between. A failure is
 * therefore believed only if no other call overlapped with the two steps. */
static vmmem_status try_after_collecting(struct stream_layer *self, struct request *request,
                                         const struct stream_state *requester, void **ptr) {
    bool last = request->effort == EFFORT_LAST;
    for (int tries = 1;; tries++) {
        uint64_t ended_before = self->calls_ended;
        TRY(pending_collect(self, last ? COLLECT_ALL : COLLECT_SETTLE, requester));
        vmmem_status status = try_inner(&self->layer, request, request->effort, ptr);
        bool alone = self->calls_begun == ended_before + 1;
        if (status != VMMEM_OUT_OF_MEMORY || !last || alone || tries == CONTENDED_TRIES)
            return status;
        allocator_unlock(self->layer.allocator);
        sched_yield();
        allocator_lock(self->layer.allocator);
    }
}

/* Gets memory for a new block, and enters it among the live ones. */
static vmmem_status give_memory(struct stream_layer *self, struct request *request,
                                struct tracked_block *block) {
    struct layer *layer = &self->layer;
    struct stream_state *state = block->allocation_stream;
    ASSERT_LOCKED(layer->allocator);
    ASSERT(state || !self->uses_arenas);
    if (self->uses_arenas && !state->arena &&
        !(state->arena = layer_call(layer->inner, open_arena)))
        return VMMEM_OUT_OF_MEMORY;
    request->arena = state ? state->arena : NULL;

    /* Polling an event is a driver call, so none is polled while idle memory will do. */
    void *ptr;
    vmmem_status status = try_inner(layer, request, EFFORT_WARM, &ptr);
    if (status == VMMEM_OUT_OF_MEMORY)
        status = try_after_collecting(self, request, state, &ptr);
    TRY(status);

    block->node = (struct tree_node){.start = (uintptr_t)ptr, .nbytes = request->nbytes};
    if (address_tree_add(&self->live, &block->node) == TREE_ADDED) {
        count_alloc(&layer->stats, request->nbytes);
        return VMMEM_OK;
    }
    allocator_unlock(layer->allocator);
    layer_call(layer->inner, free, ptr);
    allocator_lock(layer->allocator);
    return VMMEM_OUT_OF_MEMORY;
}

static vmmem_status streams_alloc(struct layer *layer, struct request *request, void **ptr) {
    struct stream_layer *self = as_stream_layer(layer);
    struct backend *backend = layer->allocator->backend;
    bool on_stream = request->stream || backend->properties.has_default_stream;
    struct stream stream;
    request->last_effort_may_help = true; /* it waits for the pending blocks */
    if (backend->ready)
        TRY(backend->ready(backend));
    if (on_stream)
        TRY(identify_uncaptured(layer, request->stream, "allocate on", &stream));
    struct tracked_block *block = calloc(1, sizeof *block);
    if (!block)
        return VMMEM_OUT_OF_MEMORY;
    list_init(&block->uses);

    allocator_lock(layer->allocator);
    self->calls_begun++;
    struct stream_state *state = NULL;
    vmmem_status status = on_stream ? stream_state_open(self, &stream, &state) : VMMEM_OK;
    if (status == VMMEM_OK) {
        block->allocation_stream = state;
        status = !state || add_use(block, state, &stream) ? give_memory(self, request, block)
                                                          : VMMEM_OUT_OF_MEMORY;
    }
    if (status == VMMEM_OK) {
        *ptr = (void *)block->node.start;
    } else {
        if (!list_is_empty(&block->uses))
            remove_use(self, list_first(&block->uses, struct use, link));
        if (block->allocation_stream)
            stream_state_unref(self, block->allocation_stream);
        free(block);
    }
    self->calls_ended++;
    allocator_unlock(layer->allocator);
    return status;
}

/* ---- Freeing ---- */

static vmmem_status streams_free(struct layer *layer, void *ptr) {
    struct stream_layer *self = as_stream_layer(layer);
    vmmem_allocator *allocator = layer->allocator;
    allocator_lock(allocator);
    struct tree_node *node = address_tree_find_start(&self->live, (uintptr_t)ptr);
    if (!node) {
        allocator_unlock(allocator);
        return VMMEM_INVALID_POINTER;
    }
    self->calls_begun++;
    address_tree_remove(&self->live, node);
    count_free(&layer->stats, node->nbytes);
    allocator_note_freed(allocator, node->nbytes);
    pending_add(self, container_of(node, struct tracked_block, node));

    /* After the last block of an allocator with no references, no later call would collect. */
    if (!allocator->references && list_is_empty(&self->live.nodes))
        pending_collect(self, COLLECT_ALL, NULL);
    else if (layer_call_or(false, layer->inner, wants_blocks_back))
        pending_collect(self, COLLECT_SETTLE, NULL);
    self->calls_ended++;
    allocator_unlock(allocator);
    return VMMEM_OK;
}

/* Shrinking a block would free part of it while its streams may still be using that. */
static void *streams_resize(struct layer *layer, void *ptr, size_t nbytes) {
    (void)layer, (void)ptr, (void)nbytes;
    return NULL;
}

static size_t streams_decayable_bytes(struct layer *layer) {
    return layer->stats.pending_bytes + layer_call(layer->inner, decayable_bytes);
}

static vmmem_status streams_collect(struct layer *layer, enum collection collection) {
    allocator_lock(layer->allocator);
    vmmem_status status = pending_collect(as_stream_layer(layer), collection, NULL);
    allocator_unlock(layer->allocator);
    return status;
}

static vmmem_status streams_finish_stream(struct layer *layer, void *handle) {
    struct stream_layer *self = as_stream_layer(layer);
    struct stream stream;
    struct stream_state *state;
    TRY(identify_uncaptured(layer, handle, "release", &stream));
    allocator_lock(layer->allocator);
    vmmem_status status = stream_state_open(self, &stream, &state);
    if (status == VMMEM_OK) {
        status = pending_finish_stream(self, state, &stream);
        stream_state_unref(self, state);
    }
    /* A capturing stream cannot be asked for its id. Uses that were recorded during a capture are
     * therefore in a second state, under the stream's alias. */
    if (status == VMMEM_OK && (state = stream_state_find(self, stream.alias))) {
        status = pending_finish_stream(self, state, &stream);
        stream_state_unref(self, state);
    }
    if (status == VMMEM_OK)
        status = pending_collect(self, COLLECT_SETTLE, NULL);
    allocator_unlock(layer->allocator);
    return status;
}

/* ---- Queries. The inner layer counts pending blocks as live, so this layer answers. ---- */

static bool streams_find(struct layer *layer, uintptr_t address, struct found_block *found) {
    return find_in_tree(&as_stream_layer(layer)->live, address, found);
}

static void streams_visit(struct layer *layer, block_visitor visit, void *context) {
    visit_tree(&as_stream_layer(layer)->live, visit, context);
}

static void streams_read_stats(struct layer *layer, vmmem_stats *stats) {
    copy_block_counts(stats, &layer->stats);
    stats->pending_bytes = layer->stats.pending_bytes;
}

static vmmem_status check_freed_uses(const struct stream_state *state, const struct link *uses) {
    list_for_each(use, uses, struct use, link) {
        VERIFY(link_is_sound(&use->link) && use->state == state);
        VERIFY(use->block->unfinished > 0 && state->references > 0);
    }
    return VMMEM_OK;
}

static vmmem_status streams_check(struct layer *layer) {
    struct stream_layer *self = as_stream_layer(layer);
    size_t blocks, bytes;
    VERIFY(address_tree_count(&self->live, &blocks, &bytes));
    VERIFY(blocks == layer->stats.allocs - layer->stats.frees && bytes == layer->stats.live_bytes);
    list_for_each(block, &self->live.nodes, struct tracked_block, node.link) {
        struct found_block inner;
        VERIFY(layer_call(layer->inner, find, block->node.start, &inner));
        VERIFY((uintptr_t)inner.base == block->node.start && inner.nbytes == block->node.nbytes);
        VERIFY(!block->allocation_stream ||
               list_first(&block->uses, struct use, link)->state == block->allocation_stream);
    }
    list_for_each(state, &self->streams, struct stream_state, link) {
        VERIFY(state->references || state->arena_event);
        TRY(check_freed_uses(state, &state->waiting));
        TRY(check_freed_uses(state, &state->captured));
        TRY(check_freed_uses(state, &state->failed));
    }
    return VMMEM_OK;
}

const struct layer_ops stream_layer = {
    .size = sizeof(struct stream_layer),
    .init = streams_init,
    .alloc = streams_alloc,
    .free = streams_free,
    .resize = streams_resize,
    .decayable_bytes = streams_decayable_bytes,
    .find = streams_find,
    .visit = streams_visit,
    .record_stream = streams_record,
    .erase_stream = streams_erase,
    .get_stream = streams_get,
    .in_same_stream = streams_in_same,
    .finish_stream = streams_finish_stream,
    .read_stats = streams_read_stats,
    .check = streams_check,
    .collect = streams_collect,
};
