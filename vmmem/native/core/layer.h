/* The interface that every layer of an allocator implements.
 *
 * An allocator is a stack of layers. The innermost one, the pool or the naive allocator, takes
 * memory from the backend. Each of the others adds one behaviour, and knows only that it has an
 * inner layer with this same interface. All the layers of a stack share one lock.
 *
 * To add a layer, write one file that defines a `struct layer_ops`, and push it in manager/stack.c.
 * Fill in only the operations that the layer changes, and leave the others NULL. */
#pragma once

#include "backends/backend.h"
#include "support/address_tree.h"

/* How far a layer should go to satisfy a request. */
enum effort {
    EFFORT_WARM,   /* Use only idle memory, and do not call the backend. */
    EFFORT_NORMAL, /* Take more memory from the backend as needed. */
    EFFORT_LAST,   /* Also wait for pending blocks, move pages, and search every hole. */
};

struct request {
    size_t nbytes;
    size_t alignment; /* a power of two, and at least the backend's minimum */
    void *stream;
    unsigned stream_flags;
    vmmem_graph_memory *graph_memory; /* the one that the caller named, or NULL */
    uintptr_t address;                /* where the block must be, in that graph memory; or 0 */
    struct arena *arena;              /* from open_arena, or NULL for the shared arena */
    enum effort effort;
    bool zero;            /* A layer that has zeroed the block clears this. */
    bool dense;           /* VMMEM_DENSE */
    bool exempt;          /* from vmmem_exempt_alloc */
    bool growable;        /* from vmmem_alloc_growable */
    bool resizes;         /* It is for the operation `set_size`, and `nbytes` is the new size. */
    bool wakes;           /* It is for the operation `wake`. */
    size_t max_nbytes;    /* if `growable` */
    size_t former_nbytes; /* if `resizes` */

    /* A layer that runs out of memory sets these, to say what is worth trying next. */
    bool over_limit;           /* The allocator's own limit refused, and not the system. */
    bool no_headroom;          /* The automatic limit refused. */
    bool last_effort_may_help; /* EFFORT_LAST may succeed before anything is released. */
};

struct found_block {
    void *base;
    size_t nbytes;
    bool exempt;
    /* `find` sets these too. */
    bool growable, zeroes_growth;
    size_t max_nbytes;
};

typedef void (*block_visitor)(void *context, struct found_block block);

/* A line of the program, and the live blocks that are put down to it. Few are ever shown, so the
 * text is made only on request. It is valid while the allocator's lock is held. */
struct holder {
    size_t nbytes, blocks;
    void (*describe)(const struct holder *, char *text, size_t size);
    const void *source, *frame; /* for `describe` */
};

typedef void (*holder_visitor)(void *context, struct holder holder);

typedef void (*extent_visitor)(void *context, vmmem_extent extent);

/* How much to do about freed blocks that a layer has not yet passed to its inner layer. */
enum collection {
    COLLECT_FINISHED, /* Pass on the blocks whose work has finished. */
    COLLECT_SETTLE,   /* Also settle the arenas of streams whose work has finished. */
    COLLECT_ALL,      /* Wait for the work, and pass on everything that can be. */
};

enum fork_phase { FORK_PREPARE, FORK_PARENT, FORK_CHILD };

/* The first member of each layer's own record. */
struct layer {
    const struct layer_ops *ops;
    vmmem_allocator *allocator;
    struct layer *inner, *outer; /* NULL at the two ends of the stack */
    bool bypassed;               /* `init` may set it; later, see layer_set_bypassed */
    vmmem_stats stats; /* for the blocks that pass through this layer, if it counts them */
};

/* An operation is called with the allocator's lock held, unless it is marked "unlocked". */
struct layer_ops {
    /* The size of the layer's record, which starts as zeros. */
    size_t size;
    /* Unlocked. Returns false, leaving nothing to destroy, if there is no memory. */
    bool (*init)(struct layer *);
    /* Whether its `free` keeps the allocator alive for as long as it needs, and may then dispose of
     * it. That saves the manager from taking the lock twice more, to do so. */
    bool free_takes_hold;

    /* ---- Sent to the first layer that has them, which may call its inner layer in turn ---- */

    /* Unlocked. Running out returns VMMEM_OUT_OF_MEMORY with no message; the manager adds one. */
    vmmem_status (*alloc)(struct layer *, struct request *, void **ptr);
    /* Unlocked. A bad pointer returns VMMEM_INVALID_POINTER, likewise with no message. */
    vmmem_status (*free)(struct layer *, void *ptr);

    /* Changes a live block's size, if that is cheaper than making a new block and copying to it.
     * Returns the block's address, which may have changed, or else NULL. */
    void *(*resize)(struct layer *, void *ptr, size_t nbytes);
    /* Changes a growable block's size where it stands. It fails as `alloc` does, and leaves new
     * bytes for the manager to zero. The stream layer may release the lock for a while. */
    vmmem_status (*set_size)(struct layer *, struct request *, void *ptr);
    /* Finds the live block around an address. It may give one whose padding holds the address. */
    bool (*find)(struct layer *, uintptr_t address, struct found_block *);
    void (*visit)(struct layer *, block_visitor, void *context);
    /* In the order of their addresses within a range. Neighbours may have the same user. */
    void (*visit_extents)(struct layer *, extent_visitor, void *context);
    /* Writes where a live block came from, for people. Returns false if that is not known. */
    bool (*describe_block)(struct layer *, const void *ptr, char *text, size_t size);
    void (*visit_holders)(struct layer *, holder_visitor, void *context);

    /* Applies the cache limit, and gives idle memory back until at most `reserved` bytes remain. */
    void (*shrink)(struct layer *, size_t reserved);
    /* Gives back the addresses that lie beyond the last block of each range. */
    void (*shorten_ranges)(struct layer *);
    /* Moves idle pages together, and returns the bytes moved. */
    size_t (*compact)(struct layer *);
    /* Whether a freed block would go straight back to the backend, so should not be kept waiting.
     */
    bool (*wants_blocks_back)(struct layer *);
    /* Whether it still has addresses that the system refused to take back. */
    bool (*holds_addresses)(struct layer *);

    /* These serve the calls in vmmem.h, and may release the lock for a while before the pool acts.
     * `wake` fails as `alloc` does, and stores the bytes that it needs in the request. */
    vmmem_status (*sleep)(struct layer *, bool keep);
    vmmem_status (*wake)(struct layer *, struct request *);

    /* These three serve core/decay.c. `tick` makes all idle memory one tick older. `decay` gives
     * back a little of what is old enough, and returns whether there may be more. `decayable_bytes`
     * is an estimate of what later calls could give back, and is 0 once they could not. */
    void (*tick)(struct layer *);
    bool (*decay)(struct layer *);
    size_t (*decayable_bytes)(struct layer *);

    /* An arena keeps what one stream frees apart from other streams. A block returns to the arena
     * that its request named. Settling an arena hands its free memory to the shared arena. The free
     * memory of a graph memory's arena is not idle. */
    struct arena *(*open_arena)(struct layer *, void *stream, vmmem_graph_memory *);
    size_t (*arena_idle_bytes)(struct layer *, const struct arena *);
    void (*settle_arena)(struct layer *, struct arena *);
    void (*close_arena)(struct layer *, struct arena *);
    /* As `alloc` with EFFORT_WARM, and as `free` of a live block, for a caller that has the lock.
     * They keep it. The caller also has a reference or a hold. */
    vmmem_status (*alloc_warm)(struct layer *, struct request *, void **ptr);
    void (*free_to_arena)(struct layer *, void *ptr);

    /* What the backend returned for the live block around an address, if it has a chunk to itself.
     */
    bool (*find_chunk)(struct layer *, uintptr_t address, struct chunk *);

    /* Unlocked. These serve the calls in vmmem.h that are about a live block's streams. */
    vmmem_status (*record_stream)(struct layer *, const void *ptr, int device_id, void *stream,
                                  unsigned flags);
    vmmem_status (*erase_stream)(struct layer *, const void *ptr, void *stream);
    vmmem_status (*get_stream)(struct layer *, const void *ptr, void **stream);
    vmmem_status (*in_same_stream)(struct layer *, const void *ptr, void *stream, bool *same);
    /* Unlocked. Says that a live block's stream handles may since have been destroyed. */
    void (*distrust_handles)(struct layer *, const void *ptr);
    /* Unlocked. Waits for one stream, and passes on its freed blocks, captured ones included. */
    vmmem_status (*finish_stream)(struct layer *, void *stream);

    /* ---- Sent to every layer that has them, from the innermost out ---- */

    /* Corrects the counters that the inner layers gave, where this layer knows better. */
    void (*read_stats)(struct layer *, vmmem_stats *);
    void (*reset_peaks)(struct layer *);
    vmmem_status (*check)(struct layer *);
    void (*at_fork)(struct layer *, enum fork_phase);
    /* At the end of the process, when other threads and the driver may be in any state. */
    void (*at_exit)(struct layer *);

    /* ---- Sent to every layer that has them, from the outermost in ---- */

    /* Unlocked. It does all that it can, even if it then returns a failure. */
    vmmem_status (*collect)(struct layer *, enum collection);
    /* Unlocked, when nothing else can reach the allocator. The record is freed afterwards. */
    void (*destroy)(struct layer *);
};

/* The first layer from `start` inwards that has an operation, or NULL. */
#define layer_with(start, operation)                                                               \
    ({                                                                                             \
        struct layer *candidate = (start);                                                         \
        while (candidate && !candidate->ops->operation)                                            \
            candidate = candidate->inner;                                                          \
        candidate;                                                                                 \
    })

/* Calls an operation that some layer from `start` inwards is known to have. */
#define layer_call(start, operation, ...)                                                          \
    ({                                                                                             \
        struct layer *callee = layer_with(start, operation);                                       \
        ASSERT(callee);                                                                            \
        callee->ops->operation(callee, ##__VA_ARGS__);                                             \
    })

/* Calls an operation, or gives `fallback` if no layer from `start` inwards has it. */
#define layer_call_or(fallback, start, operation, ...)                                             \
    ({                                                                                             \
        struct layer *callee = layer_with(start, operation);                                       \
        callee ? callee->ops->operation(callee, ##__VA_ARGS__) : (fallback);                       \
    })

/* ---- `find` and `visit` for a layer that keeps its live blocks in a tree ---- */

static inline bool find_in_tree(struct address_tree *live, uintptr_t address,
                                struct found_block *found) {
    struct tree_node *node = address_tree_find(live, address);
    if (node)
        *found = (struct found_block){.base = (void *)node->start, .nbytes = node->nbytes};
    return node;
}

static inline void visit_tree(struct address_tree *live, block_visitor visit, void *context) {
    list_for_each(node, &live->nodes, struct tree_node, link) {
        visit(context, (struct found_block){.base = (void *)node->start, .nbytes = node->nbytes});
    }
}
