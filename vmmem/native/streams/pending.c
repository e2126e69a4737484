/* Each stream's events, and the freed blocks that wait for them. */
#include "streams/stream_layer.h"
#include "support/error.h"

/* ---- Events ---- */

static void destroy_event(struct backend *backend, struct deferred_call *call) {
    struct event *event = container_of(call, struct event, disposal);
    backend->streams->destroy_event(backend, event->handle);
    free(event);
}

static void event_unref(struct stream_layer *self, struct event *event) {
    if (event && --event->references == 0)
        allocator_defer(self->layer.allocator, &event->disposal, destroy_event);
}

/* `*event` is an unused record. Unless an event is recorded, this frees it and leaves NULL. */
static enum record_result record_event(struct stream_layer *self, const struct stream *stream,
                                       struct event **event) {
    vmmem_allocator *allocator = self->layer.allocator;
    struct backend *backend = allocator->backend;
    **event = (struct event){.references = 1, .sequence = ++self->last_sequence};
    allocator_unlock(allocator);
    enum record_result result = backend->streams->record_event(backend, stream, &(*event)->handle);
    allocator_lock(allocator);
    if (result != RECORD_DONE) {
        free(*event);
        *event = NULL;
    }
    return result;
}

/* Another thread may drop the event while the lock is released, so it may be gone on return. */
static vmmem_status poll_event(struct stream_layer *self, struct event *event, bool wait,
                               bool *reached) {
    vmmem_allocator *allocator = self->layer.allocator;
    struct backend *backend = allocator->backend;
    event->references++;
    allocator_unlock(allocator);
    vmmem_status status = backend->streams->poll_event(backend, event->handle, wait, reached);
    allocator_lock(allocator);
    *reached = status == VMMEM_OK && *reached;
    event->reached |= *reached;
    event_unref(self, event);
    return status;
}

/* ---- Streams ---- */

struct stream_state *stream_state_find(struct stream_layer *self, uint64_t id) {
    ASSERT_LOCKED(self->layer.allocator);
    list_for_each(state, &self->streams, struct stream_state, link) {
        if (state->stream.id == id) {
            state->references++;
            return state;
        }
    }
    return NULL;
}

vmmem_status stream_state_open(struct stream_layer *self, const struct stream *stream,
                               struct stream_state **state) {
    *state = stream_state_find(self, stream->id);
    if (*state && (*state)->stream.device == stream->device)
        return VMMEM_OK;
    if (*state)
        stream_state_unref(self, *state);

    vmmem_allocator *allocator = self->layer.allocator;
    allocator_unlock(allocator);
    vmmem_status status = allocator->backend->streams->verify(allocator->backend, stream);
    allocator_lock(allocator);
    TRY(status);
    if ((*state = stream_state_find(self, stream->id))) /* another thread made it meanwhile */
        return VMMEM_OK;
    if (!(*state = malloc(sizeof **state)))
        return fail_bookkeeping();
    **state = (struct stream_state){.stream = *stream, .references = 1};
    list_init(&(*state)->waiting);
    list_init(&(*state)->captured);
    list_init(&(*state)->failed);
    list_append(&self->streams, &(*state)->link);
    return VMMEM_OK;
}

void stream_state_unref(struct stream_layer *self, struct stream_state *state) {
    ASSERT_LOCKED(self->layer.allocator);
    ASSERT(state->references > 0);
    if (--state->references || state->arena_event)
        return;
    ASSERT(list_is_empty(&state->waiting) && list_is_empty(&state->captured) &&
           list_is_empty(&state->failed));
    if (state->arena) {
        layer_call(self->layer.inner, settle_arena, state->arena);
        layer_call(self->layer.inner, close_arena, state->arena);
    }
    list_remove(&state->link);
    free(state);
}

/* ---- Freed blocks ---- */

/* Counts off one thing that the block waits for. After the last, the inner layer gets the block. */
static void count_down(struct stream_layer *self, struct tracked_block *block) {
    ASSERT(block->unfinished > 0);
    if (--block->unfinished)
        return;
    allocator_unlock(self->layer.allocator);
    layer_call(self->layer.inner, free, (void *)block->node.start);
    allocator_lock(self->layer.allocator);
    self->layer.stats.pending_bytes -= block->node.nbytes;
    if (block->allocation_stream)
        stream_state_unref(self, block->allocation_stream);
    free(block);
}

/* The use must be on no list. */
static void finish_use(struct stream_layer *self, struct use *use) {
    struct tracked_block *block = use->block;
    event_unref(self, use->event);
    stream_state_unref(self, use->state);
    free(use);
    count_down(self, block);
}

/* Two threads that free on one stream may get here in either order, so the numbers decide. */
static void advance_arena_event(struct stream_layer *self, struct stream_state *state,
                                struct event *event) {
    if (state->arena_event && state->arena_event->sequence > event->sequence)
        return;
    event_unref(self, state->arena_event);
    state->arena_event = event;
    event->references++;
}

void pending_add(struct stream_layer *self, struct tracked_block *block) {
    ASSERT_LOCKED(self->layer.allocator);
    self->layer.stats.pending_bytes += block->node.nbytes;
    block->unfinished = 1;
    while (!list_is_empty(&block->uses)) {
        struct use *use = list_first(&block->uses, struct use, link);
        struct stream_state *state = use->state;
        list_remove(&use->link);
        block->unfinished++;
        switch (record_event(self, &use->stream, &use->event)) {
        case RECORD_DONE:
            if (state == block->allocation_stream && state->arena) {
                /* The arena waits for this event, so the block need not. */
                advance_arena_event(self, state, use->event);
                finish_use(self, use);
            } else {
                list_append(&state->waiting, &use->link);
            }
            break;
        case RECORD_NOT_NEEDED:
            finish_use(self, use);
            break;
        case RECORD_CAPTURING:
            list_append(&state->captured, &use->link);
            break;
        case RECORD_FAILED:
            list_append(&state->failed, &use->link);
            break;
        }
    }
    count_down(self, block);
}

/* ---- Collecting ---- */

/* Records one event for a list of uses that have none, and makes them wait for it. A later event
 * serves as well as the one that was missed. Returns false if the stream still allows none. */
static bool record_late(struct stream_layer *self, struct stream_state *state,
                        struct link *without_event, const struct stream *stream) {
    if (list_is_empty(without_event))
        return true;
    /* Other threads may add to the list while the lock is released. This event might come before
     * their work, so it is given only to the uses that are there now. */
    struct link uses;
    list_init(&uses);
    list_splice(without_event, &uses);
    struct event *event = malloc(sizeof *event);
    enum record_result result = event ? record_event(self, stream, &event) : RECORD_FAILED;
    if (result == RECORD_CAPTURING || result == RECORD_FAILED) {
        list_splice(&uses, without_event);
        return false;
    }
    list_for_each(use, &uses, struct use, link) {
        use->event = event;
        if (event)
            event->references++;
    }
    event_unref(self, event);
    list_splice(&uses, &state->waiting);
    return true;
}

/* Tries again to record the events that are missing, where the stream's handle is safe to use. */
static void record_missing_events(struct stream_layer *self, struct stream_state *state, bool wait,
                                  const struct stream_state *requester) {
    const struct stream_ops *ops = self->layer.allocator->backend->streams;
    bool always_valid = state->stream.always_valid;
    /* CUDA's legacy stream is never captured itself. It is only unusable while another stream is,
     * so no graph holds its blocks. */
    if (always_valid)
        record_late(self, state, &state->captured, &state->stream);
    if (always_valid || (wait && (ops->accepts_old_handles || state == requester)))
        record_late(self, state, &state->failed, &state->stream);
}

/* A stream's events are reached in order, so the first that is not reached ends the search. */
static vmmem_status collect_blocks(struct stream_layer *self, struct stream_state *state,
                                   bool wait) {
    /* Other threads may keep freeing. Waiting for their new events too might never end. */
    uint64_t newest_awaited = self->last_sequence;
    for (bool reached = true; reached && !list_is_empty(&state->waiting);) {
        struct use *use = list_first(&state->waiting, struct use, link);
        struct event *event = use->event;
        if (event && !event->reached) {
            TRY(poll_event(self, event, wait && event->sequence <= newest_awaited, &reached));
            continue;
        }
        list_remove(&use->link);
        finish_use(self, use);
    }
    return VMMEM_OK;
}

static vmmem_status settle_if_finished(struct stream_layer *self, struct stream_state *state,
                                       bool wait) {
    bool reached;
    if (state->arena_event && !state->arena_event->reached)
        TRY(poll_event(self, state->arena_event, wait, &reached));
    /* Another thread's free may have brought a later event meanwhile. */
    if (state->arena_event && !state->arena_event->reached)
        return VMMEM_OK;
    event_unref(self, state->arena_event);
    state->arena_event = NULL;
    if (state->arena)
        layer_call(self->layer.inner, settle_arena, state->arena);
    return VMMEM_OK;
}

/* Steps through the streams. The current one has a reference, so that it stays in the list while
 * the lock is released. */
static struct stream_state *next_stream(struct stream_layer *self, struct stream_state *previous) {
    struct stream_state *next =
        list_item_after(&self->streams, previous ? &previous->link : &self->streams,
                        offsetof(struct stream_state, link));
    if (next)
        next->references++;
    if (previous)
        stream_state_unref(self, previous);
    return next;
}

vmmem_status pending_collect(struct stream_layer *self, enum collection collection,
                             const struct stream_state *requester) {
    ASSERT_LOCKED(self->layer.allocator);
    /* One stream's failure must not keep the others' blocks pending, so the loops go on. They stop
     * waiting, though: the failure may be the user's Ctrl-C. */
    vmmem_status result = VMMEM_OK, status;
    bool wait = collection == COLLECT_ALL;

    /* Blocks come first, because they go back to the arenas. */
    for (struct stream_state *state = NULL; (state = next_stream(self, state));) {
        record_missing_events(self, state, wait, requester);
        if ((status = collect_blocks(self, state, wait)) != VMMEM_OK)
            result = status, wait = false;
    }
    if (collection == COLLECT_FINISHED)
        return result;

    /* With virtual memory, the requester would only take its arena's memory straight back. Segments
     * are settled all the same, so that those too small for the request can be given back. */
    bool skip_requester = collection == COLLECT_SETTLE && self->layer.allocator->backend->paging;
    for (struct stream_state *state = NULL; (state = next_stream(self, state));) {
        if (skip_requester && state == requester)
            continue;
        if ((status = settle_if_finished(self, state, wait)) != VMMEM_OK)
            result = status, wait = false;
    }
    return result;
}

vmmem_status pending_finish_stream(struct stream_layer *self, struct stream_state *state,
                                   const struct stream *stream) {
    ASSERT_LOCKED(self->layer.allocator);
    if (!record_late(self, state, &state->captured, stream) ||
        !record_late(self, state, &state->failed, stream))
        return fail(VMMEM_DEVICE_ERROR, "no event could be recorded on stream %p", stream->handle);
    TRY(collect_blocks(self, state, true));
    return settle_if_finished(self, state, true);
}
