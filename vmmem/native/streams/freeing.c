/* What a freed block must wait for. */
#include "streams/stream_layer.h"

/* Counts off one thing that the block waits for. After the last, the inner layer gets the block. */
static void count_down(struct stream_layer *self, struct tracked_block *block) {
    ASSERT(block->unfinished > 0);
    if (--block->unfinished)
        return;
    struct tracked_block *whole = block->cut_from;
    if (unlikely(whole)) {
        free(block);
        whole->tails--;
        if (whole->unfinished)
            count_down(self, whole);
        else if (!whole->tails)
            shrink_inner_block(self, whole);
        return;
    }
    struct layer *inner = self->layer.inner;
    if (self->uses_arenas) {
        layer_call(inner, free_to_arena, (void *)block->by_start.key);
    } else {
        allocator_unlock(self->layer.allocator);
        layer_call(inner, free, (void *)block->by_start.key);
        allocator_lock(self->layer.allocator);
    }
    self->layer.stats.pending_bytes -= block->inner_nbytes;
    if (block->arena_stream)
        stream_state_unref(self, block->arena_stream);
    if (block->graph_memory)
        block->graph_memory->references--;
    free(block);
}

void finish_use(struct stream_layer *self, struct use *use) {
    struct tracked_block *block = use->block;
    stream_state_unref(self, use->state);
    if (use != &block->allocation)
        free(use);
    count_down(self, block);
}

/* Two threads that free on one stream may get here in either order. */
static void make_wait(struct use *use) {
    struct link *waiting = &use->state->waiting, *earlier = waiting->prev;
    while (earlier != waiting && container_of(earlier, struct use, link)->freed_at > use->freed_at)
        earlier = earlier->prev;
    list_insert_after(earlier, &use->link);
}

void make_uses_wait(struct link *uses) {
    list_for_each(use, uses, struct use, link) {
        list_remove(&use->link);
        make_wait(use);
    }
}

/* The stream is capturing, so its graph may use the block each time that it is launched. */
static void keep_for_graph(struct stream_layer *self, struct use *use) {
    struct tracked_block *block = use->block;
    bool is_origin;
    vmmem_graph_memory *memory = graph_memory_of_capture(self, &use->stream, &is_origin);
    if (!memory)
        memory = graph_memory_announced(self, block->graph_memory);
    if (!memory) {
        /* A framework's programs do not know to release a stream, and expect no more of it. */
        if (use->stream.is_framework)
            make_wait(use);
        else
            list_append(&use->state->captured, &use->link);
        return;
    }
    memory->references--;
    if (memory != block->graph_memory)
        list_append(&memory->until_release, &use->link);
    else if (use != &block->allocation)
        list_append(&memory->until_end, &use->link);
    else
        finish_use(self, use);
}

/* Returns whether the stream is capturing. A handle that lasts can get its event later, if that is
 * ever needed. A block that goes back to a graph memory needs none. */
static bool prepare_arena_for_block(struct stream_layer *self, struct use *use) {
    const struct stream *stream = &use->stream;
    if (stream->life == HANDLE_UNTIL_RETURN)
        return false;
    if (stream->life == HANDLE_UNTIL_FREE && use->block->arena_stream)
        return stream_record_event(self, use->state, stream, false) == RECORD_CAPTURING;
    return stream->may_capture && ask_backend(self, is_capturing, stream);
}

/* Returns whether the stream is capturing. If it gets no event now, a later one serves as well. */
static bool prepare_to_wait(struct stream_layer *self, struct use *use) {
    const struct stream *stream = &use->stream;
    return stream->life != HANDLE_UNTIL_RETURN &&
           stream_record_event(self, use->state, stream, true) == RECORD_CAPTURING &&
           !stream->is_legacy;
}

void free_tracked_block(struct stream_layer *self, struct tracked_block *block) {
    ASSERT_LOCKED(self->layer.allocator);
    moment now = ++self->now;
    self->layer.stats.pending_bytes += block->nbytes;
    if (block->arena_stream)
        block->arena_stream->last_free = now;
    if (block->graph_memory)
        block->graph_memory->last_change = now;
    block->unfinished = 1 + block->tails;
    while (!list_is_empty(&block->uses)) {
        struct use *use = list_first(&block->uses, struct use, link);
        list_remove(&use->link);
        block->unfinished++;
        use->freed_at = now;
        /* The arena waits for the allocation stream, so the block need not. */
        bool arena_waits = use == &block->allocation && self->uses_arenas && !block->growable;
        if (arena_waits ? prepare_arena_for_block(self, use) : prepare_to_wait(self, use))
            keep_for_graph(self, use);
        else if (arena_waits || use->state->finished >= now)
            finish_use(self, use);
        else
            make_wait(use);
    }
    count_down(self, block);
}
