/* What is known of each stream, and its events. */
#include "streams/stream_layer.h"
#include "support/error.h"

/* An event of the backend's. Its stream's list holds one reference, and each poll another. */
struct event {
    struct link link;
    void *handle;
    size_t references;
    moment follows; /* the stream's work from before this */
    bool block_waits;
    struct deferred_call disposal;
};

/* ---- Events ---- */

static void destroy_event(struct backend *backend, struct deferred_call *call) {
    struct event *event = container_of(call, struct event, disposal);
    backend->streams->destroy_event(backend, event->handle);
    free(event);
}

static void event_unref(struct stream_layer *self, struct event *event) {
    if (--event->references == 0)
        allocator_defer(self->layer.allocator, &event->disposal, destroy_event);
}

static void drop_event(struct stream_layer *self, struct event *event) {
    list_remove(&event->link);
    event_unref(self, event);
}

void stream_note_finished(struct stream_layer *self, struct stream_state *state, moment finished) {
    ASSERT_LOCKED(self->layer.allocator);
    state->finished = max_size(state->finished, finished);
    state->recorded = max_size(state->recorded, finished);
    list_for_each(event, &state->events, struct event, link) {
        if (event->follows > state->finished)
            break;
        drop_event(self, event);
    }
}

enum record_result stream_record_event(struct stream_layer *self, struct stream_state *state,
                                       const struct stream *stream, bool block_waits) {
    ASSERT(state->references > 0);
    struct event *event = malloc(sizeof *event);
    if (!event)
        return RECORD_FAILED;
    *event = (struct event){.references = 1,
                            .follows = self->now,
                            .block_waits = block_waits || latest_waiting(state) > state->recorded};
    enum record_result result = ask_backend(self, record_event, stream, &event->handle);
    if (result == RECORD_NOT_NEEDED)
        stream_note_finished(self, state, event->follows);
    if (result != RECORD_DONE) {
        free(event);
        return result;
    }
    struct event *previous = container_of(state->events.prev, struct event, link);
    if (!list_is_empty(&state->events) && !previous->block_waits &&
        previous->follows <= event->follows)
        drop_event(self, previous);
    list_append(&state->events, &event->link);
    state->recorded = max_size(state->recorded, event->follows);
    return RECORD_DONE;
}

/* A user's backend may give one handle to two streams in turn. A later event then says nothing of
 * an earlier one, so none is skipped. */
vmmem_status stream_poll_events(struct stream_layer *self, struct stream_state *state, moment goal,
                                bool wait) {
    ASSERT(state->references > 0);
    vmmem_status status = VMMEM_OK;
    for (bool reached = true;
         reached && state->finished < goal && !list_is_empty(&state->events);) {
        struct event *event = list_first(&state->events, struct event, link);
        event->references++;
        status = ask_backend(self, poll_event, event->handle, wait, &reached);
        reached = status == VMMEM_OK && reached;
        if (reached)
            stream_note_finished(self, state, event->follows);
        event_unref(self, event);
    }
    return status;
}

/* ---- States ---- */

struct stream_state *stream_state_find(struct stream_layer *self, uint64_t id) {
    ASSERT_LOCKED(self->layer.allocator);
    struct tree_node *node = address_tree_find(&self->streams, id);
    struct stream_state *state = node ? container_of(node, struct stream_state, by_id) : NULL;
    if (state)
        state->references++;
    return state;
}

static void close_and_free(struct backend *backend, struct deferred_call *call) {
    struct stream_state *state = container_of(call, struct stream_state, disposal);
    if (backend->streams->close)
        backend->streams->close(backend, &state->stream);
    free(state);
}

static vmmem_status create_state(struct stream_layer *self, const struct stream *stream,
                                 struct stream_state **result) {
    struct stream_state *state = malloc(sizeof *state);
    if (!state)
        return fail_bookkeeping();
    *state = (struct stream_state){.by_id.start = stream->id, .stream = *stream, .references = 1};
    state->stream.is_framework = false; /* see join_framework */
    list_init(&state->events);
    list_init(&state->waiting);
    list_init(&state->captured);
    vmmem_status status = stream_ops_of(self)->open ? ask_backend(self, open, stream) : VMMEM_OK;
    if (status != VMMEM_OK) {
        free(state);
        return status;
    }
    /* Another thread may have made one meanwhile. */
    if ((*result = stream_state_find(self, stream->id)) ||
        address_tree_add(&self->streams, &state->by_id) != TREE_ADDED) {
        allocator_defer(self->layer.allocator, &state->disposal, close_and_free);
        return *result ? VMMEM_OK : fail_bookkeeping();
    }
    *result = state;
    return VMMEM_OK;
}

/* The state then lasts as long as the allocator, since the stream may use any framework stream's
 * blocks without saying so. */
static void join_framework(struct stream_state *state, const struct stream *stream) {
    state->stream = *stream;
    state->references++;
}

vmmem_status stream_state_open(struct stream_layer *self, const struct stream *stream,
                               struct stream_state **state) {
    *state = stream_state_find(self, stream->id);
    if (unlikely(*state && (*state)->stream.device != stream->device)) {
        stream_state_unref(self, *state);
        *state = NULL;
    }
    if (unlikely(!*state))
        TRY(create_state(self, stream, state));
    if (unlikely(stream->is_framework && !(*state)->stream.is_framework))
        join_framework(*state, stream);
    /* These frees could not use the stream's handle, but it is valid for as long as this call. */
    if (unlikely(stream->life != HANDLE_LASTS && latest_waiting(*state) > (*state)->recorded))
        stream_record_event(self, *state, stream, true);
    return VMMEM_OK;
}

void stream_state_destroy(struct stream_layer *self, struct stream_state *state) {
    ASSERT(list_is_empty(&state->waiting) && list_is_empty(&state->captured));
    stream_note_finished(self, state, self->now);
    if (state->arena) {
        layer_call(self->layer.inner, settle_arena, state->arena);
        layer_call(self->layer.inner, close_arena, state->arena);
    }
    address_tree_remove(&self->streams, &state->by_id);
    allocator_defer(self->layer.allocator, &state->disposal, close_and_free);
}

void stream_state_unref(struct stream_layer *self, struct stream_state *state) {
    ASSERT_LOCKED(self->layer.allocator);
    ASSERT(state->references > 0);
    if (!--state->references && !arena_is_busy(self, state))
        stream_state_destroy(self, state);
}
