/* Keeping apart the memory that graphs use.
 *
 * Work that is captured does not run. It runs each time that the graph is launched, on any stream,
 * and at the addresses that it was captured with. Those must stay mapped and unused by other work,
 * although their blocks were freed during the capture. So a graph memory has arenas of its own,
 * which are not settled until it is released.
 *
 * Within a capture, one stream's work keeps its order, so a stream can reuse its own frees as
 * usual. Two forked streams have no order, so each has an arena. */
#include <sched.h>

#include "streams/stream_layer.h"
#include "support/error.h"

/* No stream has this id. Every capture that a memory is begun for shares one arena under it,
 * because graphs that share a memory never run at the same time. */
#define ORIGIN UINT64_MAX

struct graph_arena {
    struct link link;
    uint64_t stream_id;
    struct arena *arena;
};

/* From one vmmem_graph_memory_begin to its end. */
struct capture_scope {
    struct link link;
    vmmem_graph_memory *memory;
    void *handle; /* as it was given; NULL if the capture was only announced */
    struct stream stream;
    bool is_origin;
    size_t askers; /* threads that are using the stream's handle without the lock */
};

#define for_each_scope(scope, self)                                                                \
    list_for_each(scope, &(self)->capture_scopes, struct capture_scope, link)
#define for_each_memory(memory, self)                                                              \
    list_for_each(memory, &(self)->graph_memories, vmmem_graph_memory, link)

static vmmem_graph_memory *with_reference(vmmem_graph_memory *memory) {
    if (memory)
        memory->references++;
    return memory;
}

/* ---- Which memory a capture uses ---- */

static struct capture_scope *scope_of_fork(struct stream_layer *self, const struct stream *stream) {
    struct link *scopes = &self->capture_scopes;
    uint64_t capture = list_is_empty(scopes) ? 0 : ask_backend(self, capture_id, stream);
    for (struct link *link = scopes->next; capture && link != scopes; link = link->next) {
        struct capture_scope *scope = container_of(link, struct capture_scope, link);
        if (!scope->handle)
            continue;
        scope->askers++;
        bool same = ask_backend(self, capture_id, &scope->stream) == capture;
        scope->askers--;
        if (same)
            return scope;
    }
    return NULL;
}

vmmem_graph_memory *graph_memory_of_capture(struct stream_layer *self, const struct stream *stream,
                                            bool *is_origin) {
    ASSERT_LOCKED(self->layer.allocator);
    for_each_scope(scope, self) {
        if (scope->handle && same_stream(&scope->stream, stream)) {
            *is_origin = scope->is_origin;
            return with_reference(scope->memory);
        }
    }
    struct capture_scope *scope = scope_of_fork(self, stream);
    *is_origin = false;
    return scope ? with_reference(scope->memory) : NULL;
}

vmmem_graph_memory *graph_memory_announced(struct stream_layer *self,
                                           vmmem_graph_memory *preferred) {
    vmmem_graph_memory *found = NULL;
    for_each_scope(scope, self) {
        if (!scope->handle && (!found || scope->memory == preferred))
            found = scope->memory;
    }
    return with_reference(found);
}

struct arena *graph_memory_arena(vmmem_graph_memory *memory, const struct stream *stream,
                                 bool is_origin) {
    ASSERT_LOCKED(graph_memory_pool(memory));
    ASSERT(!memory->released);
    uint64_t id = is_origin ? ORIGIN : stream->id;
    list_for_each(part, &memory->arenas, struct graph_arena, link) {
        if (part->stream_id == id)
            return part->arena;
    }
    struct graph_arena *part = malloc(sizeof *part);
    struct arena *arena =
        part ? layer_call(memory->layer->layer.inner, open_arena, stream->handle, memory) : NULL;
    if (!arena) {
        free(part);
        return NULL;
    }
    *part = (struct graph_arena){.stream_id = id, .arena = arena};
    list_append(&memory->arenas, &part->link);
    return arena;
}

/* ---- After a release ---- */

static bool may_still_run(const vmmem_graph_memory *memory) {
    return !memory->released || memory->last_change > memory->layer->device_finished;
}

bool graph_memories_need_device_wait(struct stream_layer *self) {
    for_each_memory(memory, self) {
        if (memory->released && may_still_run(memory))
            return true;
    }
    return false;
}

static void settle(vmmem_graph_memory *memory) {
    list_for_each(part, &memory->arenas, struct graph_arena, link) {
        layer_call(memory->layer->layer.inner, settle_arena, part->arena);
    }
}

static void destroy(vmmem_graph_memory *memory) {
    ASSERT(memory->released && !memory->references);
    ASSERT(list_is_empty(&memory->until_end) && list_is_empty(&memory->until_release));
    list_for_each(part, &memory->arenas, struct graph_arena, link) {
        layer_call(memory->layer->layer.inner, close_arena, part->arena);
        free(part);
    }
    list_remove(&memory->link);
    free(memory);
}

void graph_memories_collect(struct stream_layer *self) {
    ASSERT_LOCKED(self->layer.allocator);
    for_each_memory(memory, self) {
        if (may_still_run(memory))
            continue;
        make_uses_wait(&memory->until_release);
        settle(memory);
        if (!memory->references)
            destroy(memory);
    }
}

void graph_memories_destroy(struct stream_layer *self) {
    for_each_memory(memory, self) { destroy(memory); }
}

/* ---- The public calls ---- */

static vmmem_status find_layer(vmmem_allocator *pool, struct stream_layer **self) {
    struct layer *layer = allocator_find_layer(pool, &stream_layer);
    *self = layer ? as_stream_layer(layer) : NULL;
    if (layer && (*self)->uses_arenas)
        return VMMEM_OK;
    return fail(VMMEM_INVALID_ARGUMENT,
                "graph memory needs a pool of a CUDA device, with CUDA's events; got a %s on %s",
                pool->type == VMMEM_POOLED ? "pool" : "naive allocator",
                device_name(pool->device).text);
}

vmmem_status vmmem_graph_memory_create(vmmem_allocator *pool, vmmem_graph_memory **result) {
    struct stream_layer *self;
    TRY(find_layer(pool, &self));
    vmmem_graph_memory *memory = malloc(sizeof *memory);
    if (!memory)
        return fail_bookkeeping();
    *memory = (vmmem_graph_memory){.layer = self};
    list_init(&memory->arenas);
    list_init(&memory->until_end);
    list_init(&memory->until_release);
    vmmem_allocator_ref(pool);
    allocator_lock(pool);
    list_append(&self->graph_memories, &memory->link);
    allocator_unlock(pool);
    *result = memory;
    return VMMEM_OK;
}

static vmmem_status identify_origin(struct stream_layer *self, struct capture_scope *scope) {
    struct stream_state *state;
    bool capturing;
    TRY(identify_stream(&self->layer, scope->handle, 0, &scope->stream, &capturing));
    if (scope->stream.is_legacy)
        return fail(VMMEM_INVALID_ARGUMENT, "the legacy default stream cannot be captured");
    allocator_lock(self->layer.allocator);
    vmmem_status status = stream_state_open(self, &scope->stream, &state); /* checks its device */
    if (status == VMMEM_OK)
        stream_state_unref(self, state);
    allocator_unlock(self->layer.allocator);
    return status;
}

/* A memory that is in use for two streams may have both in one capture, where their work has no
 * order. So only the first of them gets the origins' arena. */
static bool may_be_origin(const struct capture_scope *new) {
    for_each_scope(scope, new->memory->layer) {
        if (scope->memory == new->memory && scope->handle)
            return scope->is_origin && same_stream(&scope->stream, &new->stream);
    }
    return true;
}

vmmem_status vmmem_graph_memory_begin(vmmem_graph_memory *memory, void *stream) {
    struct stream_layer *self = memory->layer;
    vmmem_allocator *pool = graph_memory_pool(memory);
    struct capture_scope wanted = {.memory = memory, .handle = stream};
    if (stream)
        TRY(identify_origin(self, &wanted));
    /* Once it captures, the stream cannot be asked whether its warm-up's memory is free. */
    TRY(allocator_collect(pool, COLLECT_SETTLE));
    struct capture_scope *scope = malloc(sizeof *scope);
    if (!scope)
        return fail_bookkeeping();
    *scope = wanted;
    stream_ops_of(self)->announce_capture(pool->backend, true);
    allocator_lock(pool);
    scope->is_origin = may_be_origin(scope);
    list_insert_after(&self->capture_scopes, &scope->link);
    memory->scopes++;
    allocator_unlock(pool);
    return VMMEM_OK;
}

/* With the lock. It waits until no other thread is using the scope's stream. */
static struct capture_scope *unused_scope(vmmem_graph_memory *memory, void *stream) {
    for (;;) {
        struct capture_scope *found = NULL;
        for_each_scope(scope, memory->layer) {
            if (!found && scope->memory == memory && scope->handle == stream)
                found = scope;
        }
        if (!found || !found->askers)
            return found;
        allocator_unlock(graph_memory_pool(memory));
        sched_yield();
        allocator_lock(graph_memory_pool(memory));
    }
}

vmmem_status vmmem_graph_memory_end(vmmem_graph_memory *memory, void *stream) {
    vmmem_allocator *pool = graph_memory_pool(memory);
    allocator_lock(pool);
    struct capture_scope *scope = unused_scope(memory, stream);
    if (scope) {
        list_remove(&scope->link);
        if (!--memory->scopes)
            make_uses_wait(&memory->until_end);
    }
    allocator_unlock(pool);
    if (!scope)
        return fail(VMMEM_INVALID_ARGUMENT, "the graph memory was not begun with stream %p",
                    stream);
    free(scope);
    stream_ops_of(memory->layer)->announce_capture(pool->backend, false);
    return VMMEM_OK;
}

vmmem_status vmmem_graph_memory_release(vmmem_graph_memory *memory) {
    vmmem_allocator *pool = graph_memory_pool(memory);
    allocator_lock(pool);
    ASSERT(!memory->released);
    bool released = memory->released = !memory->scopes;
    memory->last_change = ++memory->layer->now;
    allocator_unlock(pool);
    if (!released)
        return fail(VMMEM_INVALID_ARGUMENT, "cannot release a graph memory while it is in use");
    vmmem_allocator_unref(pool);
    return VMMEM_OK;
}

vmmem_status vmmem_graph_memory_reclaim(vmmem_allocator *pool) {
    struct stream_layer *self;
    TRY(find_layer(pool, &self));
    allocator_lock(pool);
    vmmem_status status = wait_for_released_graphs(self);
    if (status == VMMEM_OK)
        status = collect(self, COLLECT_SETTLE);
    allocator_unlock(pool);
    return status;
}
