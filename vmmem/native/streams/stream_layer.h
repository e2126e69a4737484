/* Stream safety, as a layer over either kind of allocator.
 *
 * The problem: a program may free a block while work that uses it is still queued on a stream. If
 * another stream got that memory at once, the two would overwrite each other's data.
 *
 * The rule: this layer knows which streams use each live block. When the block is freed, it records
 * an event on each of them, and keeps the block *pending*. The inner layer gets the block only once
 * every event has been reached.
 *
 * The shortcut: work on one stream runs in order, so a stream can safely reuse what it freed
 * itself. If the inner layer has arenas, each stream gets one. A freed block then waits only for
 * its other streams, and goes back to the arena of the stream that it was allocated on. That needs
 * no event. Only when another stream runs short, or memory is released, does the layer find out
 * whether the stream's work has ended. If so it settles the arena, which lets every stream use it.
 *
 * For example, a block is allocated on A, also used on B, and freed. It is pending until B's event
 * is reached. From then on A may reuse it. Any other stream must wait for A's work too.
 *
 *   stream_layer.c   allocating, and the layer's small operations
 *   block_streams.c  which streams use a live block
 *   freeing.c        what a freed block must wait for
 *   growing.c        changing the size of a growable block
 *   stream_states.c  what is known of each stream, and its events
 *   collecting.c     finding out whose work has ended
 *   graph_memory.c   keeping apart the memory that graphs use
 *
 * The allocator's lock guards all the state. It is released around every call to the backend. */
#pragma once

#include "core/allocator.h"
#include "support/hash_table.h"

/* The layer's clock, which advances with each free. Work is *from before* a moment if it was queued
 * before the free that had that number. The clock is always read before the backend is asked about
 * a stream, so an answer holds for all the stream's work from before that reading. */
typedef uint64_t moment;

struct stream_layer {
    struct layer layer;
    bool uses_arenas;
    struct hash_table live;      /* of tracked_block */
    struct address_tree streams; /* of stream_state, by id */
    struct link graph_memories;
    struct link capture_scopes; /* the latest first */
    moment now;
    /* The work from before these has ended: on the allocator's whole device, and on all the
     * framework's streams. */
    moment device_finished, frameworks_finished;
    uint64_t polls;
    uint64_t calls_begun, calls_ended; /* allocations and frees */
};

/* What the layer knows of one stream. It lasts while it has references, or its arena has memory
 * that work may be using. */
struct stream_state {
    struct tree_node by_id;
    struct stream stream;
    size_t references;
    struct arena *arena; /* NULL until a block is allocated on the stream */
    moment last_free;    /* of a block that belongs to the arena */
    moment recorded;     /* The stream's events follow all its work from before this. */
    moment finished;     /* All its work from before this has ended. */
    uint64_t polled_at;  /* the layer's `polls`, when an allocation last asked about it */
    struct link events;  /* oldest first */

    /* The stream's uses of freed blocks. */
    struct link waiting;  /* until the work from before the free has ended; oldest first */
    struct link captured; /* freed while the stream captured, with no graph memory in use */
    struct deferred_call disposal;
};

/* One stream's use of one block. It holds a reference to the stream's state. */
struct use {
    struct link link; /* in the block's list while that is live, and then where it waits */
    struct tracked_block *block;
    struct stream_state *state;
    struct stream stream;
    moment freed_at;
};

struct tracked_block {
    struct hash_node by_start;
    size_t nbytes;
    /* Its state is NULL for host memory that was allocated on no stream. */
    struct use allocation;
    /* The block holds a reference to whichever of these it will return to, if any. */
    struct stream_state *arena_stream;
    vmmem_graph_memory *graph_memory;
    struct link uses;
    /* Once freed: its uses and tails that are not over, plus one during the free itself. */
    size_t unfinished;

    /* See growing.c for these. A growable block returns to no arena. */
    bool growable;
    size_t inner_nbytes; /* the size that the inner layer knows */
    size_t tails;
    struct tracked_block *cut_from; /* NULL unless this is a tail */
};

struct vmmem_graph_memory {
    struct link link;
    struct stream_layer *layer;
    size_t references; /* its blocks, and the calls that are using it */
    size_t scopes;
    bool released;
    moment last_change; /* its release, or a later free of one of its blocks */
    struct link arenas;
    /* Uses of freed blocks by streams that were capturing for this memory. Its own blocks wait for
     * the capture to end. Any other block must last as long as the graphs do. */
    struct link until_end, until_release;
};

static inline struct stream_layer *as_stream_layer(struct layer *layer) {
    return container_of(layer, struct stream_layer, layer);
}

static inline const struct stream_ops *stream_ops_of(const struct stream_layer *self) {
    return self->layer.allocator->backend->streams;
}

static inline vmmem_allocator *graph_memory_pool(const vmmem_graph_memory *memory) {
    return memory->layer->layer.allocator;
}

/* With the lock, which it releases while it calls one of the backend's stream_ops. */
#define ask_backend(self, operation, ...)                                                          \
    ({                                                                                             \
        allocator_unlock((self)->layer.allocator);                                                 \
        __auto_type answer =                                                                       \
            stream_ops_of(self)->operation((self)->layer.allocator->backend, __VA_ARGS__);         \
        allocator_lock((self)->layer.allocator);                                                   \
        answer;                                                                                    \
    })

#define for_each_state(state, self)                                                                \
    list_for_each(state, &(self)->streams.nodes, struct stream_state, by_id.link)

/* With the lock. The live block that starts at an address, or NULL. */
static inline struct tracked_block *live_block_at(struct stream_layer *self, uintptr_t start) {
    struct hash_node *node = hash_table_find(&self->live, start);
    return node ? container_of(node, struct tracked_block, by_start) : NULL;
}

/* With the lock. The live block that contains an address, or NULL. */
static inline struct tracked_block *live_block_around(struct stream_layer *self,
                                                      uintptr_t address) {
    struct found_block inner;
    struct tracked_block *block = live_block_at(self, address);
    if (!block && layer_call(self->layer.inner, find, address, &inner))
        block = live_block_at(self, (uintptr_t)inner.base);
    return block && address - block->by_start.key < footprint(block->nbytes) ? block : NULL;
}

/* ---- block_streams.c: all without the lock ---- */

/* Identifies a stream of the allocator's own device. */
vmmem_status identify_stream(struct layer *layer, void *handle, unsigned flags,
                             struct stream *stream, bool *capturing);

/* Operations of the layer. */
vmmem_status streams_record(struct layer *layer, const void *ptr, int device_id, void *handle,
                            unsigned flags);
vmmem_status streams_erase(struct layer *layer, const void *ptr, void *handle);
vmmem_status streams_get(struct layer *layer, const void *ptr, void **handle);
vmmem_status streams_in_same(struct layer *layer, const void *ptr, void *handle, bool *same);
void streams_distrust_handles(struct layer *layer, const void *ptr);

/* Everything below is called with the lock, and may release it for a while unless it says not. */

/* These two keep the lock. They are for a block that has not been freed. */
bool add_use(struct tracked_block *block, struct stream_state *state, const struct stream *stream);
void remove_use(struct stream_layer *self, struct use *use);

/* ---- growing.c ---- */

vmmem_status streams_set_size(struct layer *layer, struct request *request, void *ptr);

/* Keeps the lock. For a live block whose last tail has finished waiting. */
void shrink_inner_block(struct stream_layer *self, struct tracked_block *block);

/* ---- freeing.c ---- */

/* Takes over a block that has just been removed from the live ones, or a new tail. */
void free_tracked_block(struct stream_layer *self, struct tracked_block *block);

/* The use must be on no list. */
void finish_use(struct stream_layer *self, struct use *use);

/* Keeps the lock. Has each use of a list wait for its stream's work from before the free. */
void make_uses_wait(struct link *uses);

/* ---- stream_states.c ---- */

/* These two keep the lock. The first gives a new reference, or NULL if there is no such state. */
struct stream_state *stream_state_find(struct stream_layer *self, uint64_t id);
void stream_state_unref(struct stream_layer *self, struct stream_state *state);

/* As stream_state_find, but creates the state. Fails if the stream is of another device. */
vmmem_status stream_state_open(struct stream_layer *self, const struct stream *stream,
                               struct stream_state **state);

/* Keeps the lock. For the end of the allocator. */
void stream_state_destroy(struct stream_layer *self, struct stream_state *state);

/* The moment of the latest free that waits for the stream, or 0. */
static inline moment latest_waiting(const struct stream_state *state) {
    return list_is_empty(&state->waiting)
               ? 0
               : container_of(state->waiting.prev, struct use, link)->freed_at;
}

/* Whether work may still be using the free memory in the stream's arena. */
static inline bool arena_is_busy(const struct stream_layer *self,
                                 const struct stream_state *state) {
    return state->last_free >
           (state->stream.is_framework ? self->frameworks_finished : state->finished);
}

/* Keeps the lock. */
void stream_note_finished(struct stream_layer *self, struct stream_state *state, moment finished);

/* `stream` has a valid handle. An event that no block waits for gives way to the next. */
enum record_result stream_record_event(struct stream_layer *self, struct stream_state *state,
                                       const struct stream *stream, bool block_waits);

/* Polls the stream's events in order, until `goal` is finished or one has not been reached. */
vmmem_status stream_poll_events(struct stream_layer *self, struct stream_state *state, moment goal,
                                bool wait);

/* ---- collecting.c ---- */

vmmem_status collect(struct stream_layer *self, enum collection collection);

/* As COLLECT_SETTLE, but with a bound on the calls to the backend however many streams are busy.
 * `requester` is the stream that is allocating, or NULL. */
vmmem_status collect_some(struct stream_layer *self, struct stream_state *requester);

/* Waits for all of one stream's uses, captured ones included. `stream` has a valid handle. */
vmmem_status collect_stream(struct stream_layer *self, struct stream_state *state,
                            const struct stream *stream);

/* Waits for all the work on the allocator's device, and on any other that has a stream here. */
vmmem_status wait_for_all_work(struct stream_layer *self);

/* Waits for the whole device, if released graph memory needs that. */
vmmem_status wait_for_released_graphs(struct stream_layer *self);

/* ---- graph_memory.c ---- */

/* A new reference to the graph memory that a capturing stream allocates from, or NULL. It stores
 * whether that was begun with this very stream. */
vmmem_graph_memory *graph_memory_of_capture(struct stream_layer *self, const struct stream *stream,
                                            bool *is_origin);

/* Each of the rest keeps the lock. */

/* A new reference to a graph memory whose capture was announced, `preferred` if it can; or NULL. */
vmmem_graph_memory *graph_memory_announced(struct stream_layer *self,
                                           vmmem_graph_memory *preferred);

/* The arena for a stream, or for the origin of each capture. NULL if there is no memory. */
struct arena *graph_memory_arena(vmmem_graph_memory *memory, const struct stream *stream,
                                 bool is_origin);

bool graph_memories_need_device_wait(struct stream_layer *self);

/* Settles the released graph memories whose last launches are known to have ended. */
void graph_memories_collect(struct stream_layer *self);

/* For the end of the allocator. */
void graph_memories_destroy(struct stream_layer *self);

/* ---- stream_layer.c ---- */

extern const struct layer_ops stream_layer;

/* Passes a request to the inner layer, and collects first if idle memory will not do. `requester`
 * is as for collect_some. If the request resizes a block, `*ptr` is that block. */
vmmem_status ask_inner_for_memory(struct stream_layer *self, struct request *request,
                                  struct stream_state *requester, void **ptr);
