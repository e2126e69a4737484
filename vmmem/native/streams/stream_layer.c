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
    address_tree_init(&self->streams);
    list_init(&self->graph_memories);
    list_init(&self->capture_scopes);
    return true;
}

/* The pool has no ranges by now, so the arenas that remain are empty. */
static void streams_destroy(struct layer *layer) {
    struct stream_layer *self = as_stream_layer(layer);
    allocator_lock(layer->allocator);
    graph_memories_destroy(self);
    for_each_state(state, self) { stream_state_destroy(self, state); }
    allocator_unlock(layer->allocator);
    hash_table_destroy(&self->live);
}

static vmmem_status fail_capturing(const char *action, void *handle, const char *advice) {
    return fail(VMMEM_DEVICE_ERROR, "cannot %s stream %p during a stream capture%s", action, handle,
                advice);
}

/* ---- Allocating ---- */

/* With the lock, which it may release for the call. */
static vmmem_status try_inner(struct layer *layer, struct request *request, enum effort effort,
                              void **ptr) {
    enum effort asked = request->effort;
    vmmem_status status;
    request->effort = effort;
    if (unlikely(request->resizes)) {
        status = layer_call(layer->inner, set_size, request, *ptr);
    } else if (effort == EFFORT_WARM && request->arena && !request->growable) {
        status = layer_call(layer->inner, alloc_warm, request, ptr);
    } else {
        allocator_unlock(layer->allocator);
        status = layer_call(layer->inner, alloc, request, ptr);
        allocator_lock(layer->allocator);
    }
    request->effort = asked;
    return status;
}

/* A last effort waits for every pending block, and then tries the inner layer. The lock is released
 * in both steps, so another thread may make the same memory pending again in between. A failure is
 * therefore believed only if no other call overlapped with the two steps. */
static vmmem_status try_after_collecting(struct stream_layer *self, struct request *request,
                                         struct stream_state *requester, void **ptr) {
    bool last = request->effort == EFFORT_LAST;
    for (int tries = 1;; tries++) {
        uint64_t ended_before = self->calls_ended;
        TRY(last ? collect(self, COLLECT_ALL) : collect_some(self, requester));
        vmmem_status status = try_inner(&self->layer, request, request->effort, ptr);
        bool alone = self->calls_begun == ended_before + 1;
        if (status != VMMEM_OUT_OF_MEMORY || !last || alone || tries == CONTENDED_TRIES)
            return status;
        allocator_unlock(self->layer.allocator);
        sched_yield();
        allocator_lock(self->layer.allocator);
    }
}

/* Asking about a stream is a driver call, so none is asked about while idle memory will do. */
vmmem_status ask_inner_for_memory(struct stream_layer *self, struct request *request,
                                  struct stream_state *requester, void **ptr) {
    vmmem_status status = try_inner(&self->layer, request, EFFORT_WARM, ptr);
    return status == VMMEM_OUT_OF_MEMORY ? try_after_collecting(self, request, requester, ptr)
                                         : status;
}

/* The addresses may be those of a block that is still pending. */
static vmmem_status try_address(struct stream_layer *self, struct request *request, void **ptr) {
    vmmem_status status = try_inner(&self->layer, request, EFFORT_WARM, ptr);
    if (status == VMMEM_INVALID_POINTER) {
        TRY(collect(self, COLLECT_ALL));
        status = try_inner(&self->layer, request, EFFORT_WARM, ptr);
    }
    if (status == VMMEM_INVALID_POINTER)
        return fail(status, "the %zu bytes at %p are not free in this graph memory, for stream %p",
                    request->nbytes, (void *)request->address, request->stream);
    return status == VMMEM_OUT_OF_MEMORY ? try_after_collecting(self, request, NULL, ptr) : status;
}

/* Gets memory for a new block, and enters it among the live ones. */
static vmmem_status give_memory(struct stream_layer *self, struct request *request,
                                struct tracked_block *block) {
    struct layer *layer = &self->layer;
    ASSERT_LOCKED(layer->allocator);
    if (!hash_table_prepare(&self->live))
        return VMMEM_OUT_OF_MEMORY;
    void *ptr;
    TRY(unlikely(request->address)
            ? try_address(self, request, &ptr)
            : ask_inner_for_memory(self, request, block->arena_stream, &ptr));

    block->by_start.key = (uintptr_t)ptr;
    block->nbytes = block->inner_nbytes = request->nbytes;
    hash_table_add(&self->live, &block->by_start);
    count_alloc(&layer->stats, request->nbytes);
    return VMMEM_OK;
}

static NOINLINE vmmem_status choose_graph_arena(struct stream_layer *self, struct request *request,
                                                struct tracked_block *block) {
    const struct stream *stream = &block->allocation.stream;
    bool is_origin = false;
    if ((block->graph_memory = request->graph_memory))
        block->graph_memory->references++;
    else if (!(block->graph_memory = graph_memory_of_capture(self, stream, &is_origin)))
        return fail_capturing("allocate on", request->stream,
                              self->uses_arenas ? ", unless it uses a graph memory of this pool"
                                                : "");
    request->arena = graph_memory_arena(block->graph_memory, stream, is_origin);
    return request->arena ? VMMEM_OK : VMMEM_OUT_OF_MEMORY;
}

static vmmem_status choose_stream_arena(struct stream_layer *self, struct request *request,
                                        struct tracked_block *block) {
    struct stream_state *state = block->arena_stream = block->allocation.state;
    state->references++;
    if (unlikely(!state->arena)) {
        if (!(state->arena = layer_call(self->layer.inner, open_arena, state->stream.handle, NULL)))
            return VMMEM_OUT_OF_MEMORY;
        /* A program that makes a stream for each request may never run short of idle memory. Its
         * finished streams would then pile up. */
        TRY(collect_some(self, state));
    }
    request->arena = state->arena;
    return VMMEM_OK;
}

/* Whether or not it succeeds, the block has a reference to each thing that it then points to. */
static vmmem_status put_on_stream(struct stream_layer *self, struct request *request,
                                  struct tracked_block *block, bool capturing) {
    struct use *use = &block->allocation;
    use->block = block;
    TRY(stream_state_open(self, &use->stream, &use->state));
    list_append(&block->uses, &use->link);
    if (unlikely(block->growable))
        return capturing ? fail_capturing("make a growable block on", request->stream, "")
                         : VMMEM_OK;
    if (unlikely(capturing || request->graph_memory))
        return choose_graph_arena(self, request, block);
    return self->uses_arenas ? choose_stream_arena(self, request, block) : VMMEM_OK;
}

static void abandon(struct stream_layer *self, struct tracked_block *block) {
    if (block->allocation.state)
        stream_state_unref(self, block->allocation.state);
    if (block->arena_stream)
        stream_state_unref(self, block->arena_stream);
    if (block->graph_memory)
        block->graph_memory->references--;
    free(block);
}

static vmmem_status streams_alloc(struct layer *layer, struct request *request, void **ptr) {
    struct stream_layer *self = as_stream_layer(layer);
    struct backend *backend = layer->allocator->backend;
    bool on_stream = request->stream || backend->properties.has_default_stream, capturing = false;
    struct stream stream = {0};
    ASSERT(on_stream || !self->uses_arenas);
    request->last_effort_may_help = true; /* it waits for the pending blocks */
    request->arena = NULL;
    if (backend->ready)
        TRY(backend->ready(backend));
    if (on_stream)
        TRY(identify_stream(layer, request->stream, request->stream_flags, &stream, &capturing));
    struct tracked_block *block = malloc(sizeof *block);
    if (!block)
        return VMMEM_OUT_OF_MEMORY;
    *block = (struct tracked_block){.allocation.stream = stream, .growable = request->growable};
    list_init(&block->uses);

    allocator_lock(layer->allocator);
    self->calls_begun++;
    vmmem_status status = on_stream ? put_on_stream(self, request, block, capturing) : VMMEM_OK;
    if (status == VMMEM_OK)
        status = give_memory(self, request, block);
    if (status == VMMEM_OK)
        *ptr = (void *)block->by_start.key;
    else
        abandon(self, block);
    self->calls_ended++;
    allocator_unlock(layer->allocator);
    return status;
}

/* ---- Freeing ---- */

static vmmem_status streams_free(struct layer *layer, void *ptr) {
    struct stream_layer *self = as_stream_layer(layer);
    vmmem_allocator *allocator = layer->allocator;
    allocator_lock(allocator);
    struct tracked_block *block = live_block_at(self, (uintptr_t)ptr);
    if (!block) {
        allocator_unlock(allocator);
        return VMMEM_INVALID_POINTER;
    }
    allocator->holds++;
    self->calls_begun++;
    hash_table_remove(&self->live, &block->by_start);
    count_free(&layer->stats, block->nbytes);
    allocator_note_freed(allocator, block->nbytes);
    free_tracked_block(self, block);

    /* After the last block of an allocator with no references, no later call would collect. */
    if (!allocator->references && !self->live.count)
        collect(self, COLLECT_ALL);
    else if (layer_call_or(false, layer->inner, wants_blocks_back))
        collect_some(self, NULL);
    self->calls_ended++;
    allocator->holds--;
    allocator_unlock_or_dispose(allocator);
    return VMMEM_OK;
}

/* Shrinking a block would free part of it while its streams may still be using that. */
static void *streams_resize(struct layer *layer, void *ptr, size_t nbytes) {
    (void)layer, (void)ptr, (void)nbytes;
    return NULL;
}

/* A graph may be launched on any stream, so only a wait for the whole device is enough. */
static vmmem_status streams_sleep(struct layer *layer, bool keep) {
    TRY(wait_for_all_work(as_stream_layer(layer)));
    TRY(collect(as_stream_layer(layer), COLLECT_ALL));
    return layer_call(layer->inner, sleep, keep);
}

static size_t streams_decayable_bytes(struct layer *layer) {
    return layer->stats.pending_bytes + layer_call(layer->inner, decayable_bytes);
}

static vmmem_status streams_collect(struct layer *layer, enum collection collection) {
    allocator_lock(layer->allocator);
    vmmem_status status = collect(as_stream_layer(layer), collection);
    allocator_unlock(layer->allocator);
    return status;
}

static vmmem_status streams_finish_stream(struct layer *layer, void *handle) {
    struct stream_layer *self = as_stream_layer(layer);
    struct stream stream;
    struct stream_state *state;
    bool capturing;
    TRY(identify_stream(layer, handle, 0, &stream, &capturing));
    if (capturing)
        return fail_capturing("release", handle, "");
    allocator_lock(layer->allocator);
    vmmem_status status = stream_state_open(self, &stream, &state);
    if (status == VMMEM_OK) {
        status = collect_stream(self, state, &stream);
        stream_state_unref(self, state);
    }
    /* A framework's stream, and one that was capturing, were not asked for their ids. They are in a
     * second state, under the stream's alias. */
    if (status == VMMEM_OK && (state = stream_state_find(self, stream.alias))) {
        status = collect_stream(self, state, &stream);
        stream_state_unref(self, state);
    }
    if (status == VMMEM_OK)
        status = collect(self, COLLECT_SETTLE);
    allocator_unlock(layer->allocator);
    return status;
}

/* ---- Queries. The inner layer counts pending blocks as live, so this layer answers. ---- */

static struct found_block describe(const struct tracked_block *block) {
    return (struct found_block){.base = (void *)block->by_start.key, .nbytes = block->nbytes};
}

static bool streams_find(struct layer *layer, uintptr_t address, struct found_block *found) {
    struct tracked_block *block = live_block_around(as_stream_layer(layer), address);
    if (!block)
        return false;
    *found = describe(block);
    if (block->growable && layer_call(layer->inner, find, block->by_start.key, found))
        found->nbytes = block->nbytes;
    return true;
}

static void streams_visit(struct layer *layer, block_visitor visit, void *context) {
    for_each_hashed(node, &as_stream_layer(layer)->live) {
        visit(context, describe(container_of(node, struct tracked_block, by_start)));
    }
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
    size_t blocks = 0, bytes = 0;
    for_each_hashed(node, &self->live) {
        struct tracked_block *block = container_of(node, struct tracked_block, by_start);
        struct found_block inner;
        blocks++;
        bytes += block->nbytes;
        VERIFY(live_block_at(self, node->key) == block);
        VERIFY(layer_call(layer->inner, find, node->key, &inner));
        VERIFY((uintptr_t)inner.base == node->key && inner.nbytes == block->inner_nbytes);
        VERIFY(block->tails ? block->nbytes <= inner.nbytes : block->nbytes == inner.nbytes);
        VERIFY(!block->allocation.state ||
               list_first(&block->uses, struct use, link) == &block->allocation);
        VERIFY(!!block->arena_stream + !!block->graph_memory ==
               (self->uses_arenas && !block->growable));
    }
    VERIFY(blocks == self->live.count && blocks == layer->stats.allocs - layer->stats.frees);
    VERIFY(bytes == layer->stats.live_bytes);
    for_each_state(state, self) {
        VERIFY(state->finished <= state->recorded && state->recorded <= self->now);
        VERIFY(state->references || state->last_free);
        TRY(check_freed_uses(state, &state->waiting));
        TRY(check_freed_uses(state, &state->captured));
    }
    return VMMEM_OK;
}

const struct layer_ops stream_layer = {
    .size = sizeof(struct stream_layer),
    .init = streams_init,
    .alloc = streams_alloc,
    .free = streams_free,
    .free_takes_hold = true,
    .resize = streams_resize,
    .set_size = streams_set_size,
    .sleep = streams_sleep,
    .decayable_bytes = streams_decayable_bytes,
    .find = streams_find,
    .visit = streams_visit,
    .record_stream = streams_record,
    .erase_stream = streams_erase,
    .get_stream = streams_get,
    .in_same_stream = streams_in_same,
    .distrust_handles = streams_distrust_handles,
    .finish_stream = streams_finish_stream,
    .read_stats = streams_read_stats,
    .check = streams_check,
    .collect = streams_collect,
    .destroy = streams_destroy,
};
