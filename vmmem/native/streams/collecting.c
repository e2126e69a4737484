/* Finding out whose work has ended, and passing on the memory that it used.
 *
 * There are three ways to learn of a stream's progress. If its handle lasts, it can be asked
 * whether it is idle. If it is busy, an event marks its work so far, for a later poll. And if its
 * handle can no longer be used, there is only a wait for the whole device, which is kept for when
 * memory runs out or is released. */
#include "streams/stream_layer.h"
#include "support/error.h"

/* An allocation stops asking after this many streams were busy, or this many in all. The streams
 * take turns, so each is reached before long. */
enum { BUSY_STREAMS_ASKED = 3, STREAMS_ASKED = 64 };

/* ---- One stream ---- */

/* The moment whose work must end for all that waits for the stream to be passed on. */
static moment goal_of(const struct stream_state *state, bool settle) {
    bool settles_alone = settle && !state->stream.is_framework;
    return max_size(latest_waiting(state), settles_alone ? state->last_free : 0);
}

static bool may_use_handle(const struct stream_layer *self, const struct stream_state *state,
                           bool wait) {
    return state->stream.life == HANDLE_LASTS || (wait && stream_ops_of(self)->accepts_old_handles);
}

static vmmem_status ask_if_idle(struct stream_layer *self, struct stream_state *state, bool *idle) {
    moment now = self->now;
    TRY(ask_backend(self, is_idle, &state->stream, idle));
    if (*idle)
        stream_note_finished(self, state, now);
    return VMMEM_OK;
}

/* Even on an idle stream, a new event takes a while to be reached, so the stream is asked first. */
static vmmem_status learn_progress(struct stream_layer *self, struct stream_state *state,
                                   moment goal, bool wait) {
    bool idle = false;
    if (state->recorded < goal && may_use_handle(self, state, wait)) {
        if (stream_ops_of(self)->is_idle)
            TRY(ask_if_idle(self, state, &idle));
        /* Sharing an arena is not worth the order that an event on the legacy stream adds. */
        bool is_needed =
            wait || !state->stream.is_legacy || latest_waiting(state) > state->recorded;
        if (!idle && is_needed)
            stream_record_event(self, state, &state->stream, false);
    }
    return stream_poll_events(self, state, goal, wait);
}

static void pass_on_blocks(struct stream_layer *self, struct stream_state *state) {
    while (!list_is_empty(&state->waiting)) {
        struct use *use = list_first(&state->waiting, struct use, link);
        if (use->freed_at > state->finished)
            return;
        list_remove(&use->link);
        finish_use(self, use);
    }
}

static void settle_if_finished(struct stream_layer *self, struct stream_state *state) {
    if (state->arena && !arena_is_busy(self, state))
        layer_call(self->layer.inner, settle_arena, state->arena);
}

/* With virtual memory, the requester would only borrow its arena's memory straight back. Segments
 * are settled all the same, so that those too small for the request can be given back. */
static bool should_settle(const struct stream_layer *self, const struct stream_state *state,
                          const struct stream_state *requester) {
    return state != requester || !self->layer.allocator->backend->paging;
}

/* ---- Every stream ---- */

/* Steps through the streams. The current one has a reference, so that it stays in the list while
 * the lock is released. */
static struct stream_state *next_stream(struct stream_layer *self, struct stream_state *previous) {
    struct link *all = &self->streams.nodes;
    struct stream_state *next = list_item_after(all, previous ? &previous->by_id.link : all,
                                                offsetof(struct stream_state, by_id.link));
    if (next)
        next->references++;
    if (previous)
        stream_state_unref(self, previous);
    return next;
}

/* Blocks come first, because they go back to the arenas. */
static void pass_on_finished(struct stream_layer *self, bool settle,
                             const struct stream_state *requester) {
    graph_memories_collect(self);
    for (struct stream_state *state = NULL; (state = next_stream(self, state));)
        pass_on_blocks(self, state);
    for (struct stream_state *state = NULL; settle && (state = next_stream(self, state));)
        if (should_settle(self, state, requester))
            settle_if_finished(self, state);
    graph_memories_collect(self);
}

static bool any_framework_arena_is_busy(struct stream_layer *self,
                                        const struct stream_state *requester) {
    for_each_state(state, self) {
        if (state->stream.is_framework && arena_is_busy(self, state) &&
            should_settle(self, state, requester))
            return true;
    }
    return false;
}

/* The requester is the likeliest to be busy, which ends the search, so it is asked first. */
static vmmem_status ask_if_framework_is_idle(struct stream_layer *self,
                                             struct stream_state *requester) {
    moment now = self->now;
    bool idle = any_framework_arena_is_busy(self, requester);
    vmmem_status status = VMMEM_OK;
    if (idle && requester && requester->stream.is_framework)
        TRY(ask_if_idle(self, requester, &idle));
    for (struct stream_state *state = NULL; (state = next_stream(self, state));)
        if (idle && state->stream.is_framework && state != requester)
            idle = (status = ask_if_idle(self, state, &idle)) == VMMEM_OK && idle;
    if (idle)
        self->frameworks_finished = max_size(self->frameworks_finished, now);
    return status;
}

/* ---- The whole device ---- */

static vmmem_status wait_for_device(struct stream_layer *self, int device_id, bool *waited) {
    moment now = self->now;
    TRY(ask_backend(self, wait_for_device, device_id, waited));
    if (!*waited)
        return VMMEM_OK;
    for_each_state(state, self) {
        if (state->stream.device == device_id)
            stream_note_finished(self, state, now);
    }
    if (device_id == self->layer.allocator->device.id) {
        self->device_finished = max_size(self->device_finished, now);
        self->frameworks_finished = max_size(self->frameworks_finished, now);
    }
    return VMMEM_OK;
}

static bool needs_device_wait(const struct stream_layer *self, const struct stream_state *state) {
    if (!stream_ops_of(self)->wait_for_device)
        return false;
    if (state->stream.is_framework)
        return arena_is_busy(self, state);
    return state->recorded < goal_of(state, true) && !may_use_handle(self, state, true);
}

vmmem_status wait_for_released_graphs(struct stream_layer *self) {
    if (!graph_memories_need_device_wait(self))
        return VMMEM_OK;
    bool waited;
    TRY(wait_for_device(self, self->layer.allocator->device.id, &waited));
    graph_memories_collect(self);
    return VMMEM_OK;
}

static vmmem_status insist_on_waiting(struct stream_layer *self, int device_id) {
    bool waited;
    TRY(wait_for_device(self, device_id, &waited));
    return waited ? VMMEM_OK
                  : fail(VMMEM_DEVICE_ERROR, "cannot wait for cuda:%d during a stream capture",
                         device_id);
}

vmmem_status wait_for_all_work(struct stream_layer *self) {
    int own = self->layer.allocator->device.id;
    vmmem_status status = insist_on_waiting(self, own);
    for (struct stream_state *state = NULL; (state = next_stream(self, state));)
        if (status == VMMEM_OK && state->stream.device != own)
            status = insist_on_waiting(self, state->stream.device);
    return status;
}

/* ---- Collecting ---- */

vmmem_status collect(struct stream_layer *self, enum collection collection) {
    ASSERT_LOCKED(self->layer.allocator);
    bool wait = collection == COLLECT_ALL, settle = collection != COLLECT_FINISHED;
    /* One stream's failure must not keep the others' blocks pending, so the loop goes on. It stops
     * waiting, though: the failure may be the user's Ctrl-C. */
    vmmem_status result = wait ? wait_for_released_graphs(self) : VMMEM_OK;
    for (struct stream_state *state = NULL; (state = next_stream(self, state));) {
        bool waited;
        wait &= result == VMMEM_OK;
        vmmem_status status = wait && needs_device_wait(self, state)
                                  ? wait_for_device(self, state->stream.device, &waited)
                                  : VMMEM_OK;
        if (status == VMMEM_OK)
            status = learn_progress(self, state, goal_of(state, settle), wait);
        result = status == VMMEM_OK ? result : status;
    }
    if (settle && result == VMMEM_OK)
        result = ask_if_framework_is_idle(self, NULL);
    pass_on_finished(self, settle, NULL);
    return result;
}

/* Of the streams that have something to give and were not asked since `since`, the one with the
 * most idle memory, or else the one that was asked longest ago. It comes with a reference. */
static struct stream_state *choose_stream(struct stream_layer *self, uint64_t since, bool richest,
                                          const struct stream_state *requester) {
    struct stream_state *chosen = NULL;
    size_t best = 0;
    for_each_state(state, self) {
        bool can_tell = !list_is_empty(&state->events) || may_use_handle(self, state, false);
        if (state->polled_at > since || !can_tell ||
            state->finished >= goal_of(state, should_settle(self, state, requester)))
            continue;
        size_t score = !richest ? since - state->polled_at
                       : state->arena
                           ? layer_call(self->layer.inner, arena_idle_bytes, state->arena)
                           : 0;
        if (!chosen || score > best)
            chosen = state, best = score;
    }
    if (chosen)
        chosen->references++;
    return chosen;
}

vmmem_status collect_some(struct stream_layer *self, struct stream_state *requester) {
    ASSERT_LOCKED(self->layer.allocator);
    uint64_t since = self->polls;
    vmmem_status status = ask_if_framework_is_idle(self, requester);
    for (int asked = 0, busy = 0;
         asked < STREAMS_ASKED && busy < BUSY_STREAMS_ASKED && status == VMMEM_OK; asked++) {
        struct stream_state *state = choose_stream(self, since, asked == 0, requester);
        if (!state)
            break;
        moment goal = goal_of(state, should_settle(self, state, requester));
        state->polled_at = ++self->polls;
        status = learn_progress(self, state, goal, false);
        busy += state->finished < goal;
        stream_state_unref(self, state);
    }
    pass_on_finished(self, true, requester);
    return status;
}

vmmem_status collect_stream(struct stream_layer *self, struct stream_state *state,
                            const struct stream *stream) {
    ASSERT_LOCKED(self->layer.allocator);
    /* The stream may have launched the graph since, and that work must end too. */
    list_for_each(use, &state->captured, struct use, link) {
        use->freed_at = ++self->now;
    }
    make_uses_wait(&state->captured);
    moment goal = max_size(latest_waiting(state), state->last_free);
    if (state->recorded < goal)
        stream_record_event(self, state, stream, false);
    if (state->recorded < goal)
        return fail(VMMEM_DEVICE_ERROR, "no event could be recorded on stream %p", stream->handle);
    TRY(stream_poll_events(self, state, goal, true));
    pass_on_blocks(self, state);
    /* The caller asked for this stream's memory, so a framework's other streams are not awaited. */
    if (state->last_free <= state->finished)
        state->last_free = 0;
    settle_if_finished(self, state);
    return VMMEM_OK;
}
