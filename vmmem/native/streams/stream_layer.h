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
 * its other streams, and goes back to the arena of the stream that it was allocated on. That arena
 * is settled, which lets every stream use its memory, once the stream's latest event has been
 * reached.
 *
 * For example, a block is allocated on A, also used on B, and freed. It is pending until B's event
 * is reached. From then on A may reuse it. Any other stream must wait for A's event too.
 *
 *   stream_layer.c   allocating and freeing, and the layer's other operations
 *   block_streams.c  which streams use a live block
 *   pending.c        each stream's events, and the freed blocks that wait for them
 *
 * The allocator's lock guards all the state. It is released around every call to the backend. */
#pragma once

#include "core/allocator.h"

struct stream_layer {
    struct layer layer;
    bool uses_arenas;
    struct address_tree live; /* of tracked_block */
    struct link streams;      /* of stream_state */
    uint64_t last_sequence;
    uint64_t calls_begun, calls_ended; /* allocations and frees */
};

/* An event of the backend's, shared by everything that is waiting for it. */
struct event {
    void *handle;
    size_t references;
    /* Events are numbered just before they are recorded. Once an event is reached, so is all the
     * work that was on its stream when any event with a lower number was asked for. */
    uint64_t sequence;
    bool reached;
    struct deferred_call disposal;
};

/* What the layer knows of one stream. It lasts while it has references or an arena event. */
struct stream_state {
    struct link link;
    struct stream stream; /* The program may since have destroyed it, unless it is always valid. */
    size_t references;
    struct arena *arena;       /* NULL until a block is allocated on the stream */
    struct event *arena_event; /* follows all work on the arena's memory; NULL if there is none */

    /* The stream's uses of freed blocks. */
    struct link waiting;  /* have an event; oldest first */
    struct link captured; /* freed while the stream captured, so a graph may use them again */
    struct link failed;   /* recording their event failed */
};

/* One stream's use of one block. It holds a reference to the stream's state. */
struct use {
    struct link link; /* in the block's list while that is live, and then in one of the stream's */
    struct tracked_block *block;
    struct stream_state *state;
    struct stream stream;
    /* The record is allocated together with the use, so that a free never needs memory. */
    struct event *event;
};

struct tracked_block {
    struct tree_node node;
    /* Holds a reference. NULL for host memory that was allocated on no stream. */
    struct stream_state *allocation_stream;
    struct link uses;  /* the allocation stream's comes first */
    size_t unfinished; /* once freed: its uses that are not over, plus one during the free itself */
};

static inline struct stream_layer *as_stream_layer(struct layer *layer) {
    return container_of(layer, struct stream_layer, layer);
}

/* ---- block_streams.c ---- */

/* Without the lock. Identifies a stream of the allocator's own device, and fails if it is
 * capturing. `action` is for the message. */
vmmem_status identify_uncaptured(struct layer *layer, void *handle, const char *action,
                                 struct stream *stream);

/* With the lock. */
bool add_use(struct tracked_block *block, struct stream_state *state, const struct stream *stream);
void remove_use(struct stream_layer *self, struct use *use);

/* Operations of the layer. */
vmmem_status streams_record(struct layer *layer, const void *ptr, int device_id, void *handle);
vmmem_status streams_erase(struct layer *layer, const void *ptr, void *handle);
vmmem_status streams_get(struct layer *layer, const void *ptr, void **handle);
vmmem_status streams_in_same(struct layer *layer, const void *ptr, void *handle, bool *same);

/* ---- pending.c: all with the lock ---- */

/* A new reference to a stream's state, or NULL if there is none. */
struct stream_state *stream_state_find(struct stream_layer *self, uint64_t id);
void stream_state_unref(struct stream_layer *self, struct stream_state *state);

/* Each of the rest may release the lock for a while. */

/* As stream_state_find, but creates the state. Fails if the stream is of another device. */
vmmem_status stream_state_open(struct stream_layer *self, const struct stream *stream,
                               struct stream_state **state);

/* Takes over a block that has just been removed from the live ones. */
void pending_add(struct stream_layer *self, struct tracked_block *block);

/* `requester` is the stream that is allocating, or NULL. */
vmmem_status pending_collect(struct stream_layer *self, enum collection collection,
                             const struct stream_state *requester);

/* Waits for all of one stream's uses, captured ones included. `stream` has a valid handle. */
vmmem_status pending_finish_stream(struct stream_layer *self, struct stream_state *state,
                                   const struct stream *stream);
