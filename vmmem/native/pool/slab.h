/* A slab is a span cut into slots of one size class. The pool's lock guards all of it, with one
 * exception: a thread moves a slot between live and cached without the lock. */
#pragma once

#include "pool/size_class.h"
#include "ranges/range.h"

/* A state below SLOT_CACHED means that the slot is live. It is then the slot's padding: the slot
 * size less the requested size. */
enum {
    SLOT_CACHED = 0x4000, /* in a thread cache */
    SLOT_FREE = 0x8000,   /* plus the index of the slab's next free slot */
};

/* Enough for a multiplication to divide every offset in a slab exactly. */
enum { RECIPROCAL_BITS = 40 };

typedef _Atomic uint16_t slot_state;

struct slot {
    void *ptr;
    slot_state *state;
};

/* Lists of the slabs that have free slots, by size class. Each arena and each thread cache has its
 * own. Threads avoid sharing a slab, because neighbouring slots' states share a processor's cache
 * line. But no other thread can use the free slots of a thread's slabs, so its lists have a
 * capacity. A slab that does not fit them is listed in the shared arena. */
struct slab_lists {
    size_t bytes, capacity; /* of the listed slabs */
    struct link partial[CLASS_COUNT];
};

struct slab {
    struct link link;
    struct slab_lists *lists; /* where it is listed, or was last listed if it is full */
    struct span *span;
    uint64_t noted_in; /* the pool's note_round when a free last marked this slab's pages */
    uint16_t slots, taken, first_free;
    /* A free reads only the members from here on, so they are kept together. */
    struct map_entry entry;
    uint64_t reciprocal; /* of the slot size, in fixed point */
    uint16_t size_class;
    /* Slots are numbered from 1. One more state at each end, never live, stands for the unused
     * bytes there, so entry.start lies one slot before the first. */
    slot_state states[];
};

static inline struct slab *as_slab(struct map_entry *entry) {
    ASSERT(entry->slot_size);
    return container_of(entry, struct slab, entry);
}

/* The slot around an address in the slab. */
static inline size_t slab_index_of(const struct slab *slab, uintptr_t address) {
    return (address - slab->entry.start) * slab->reciprocal >> RECIPROCAL_BITS;
}

static inline uintptr_t slab_slot_address(const struct slab *slab, size_t index) {
    return slab->entry.start + index * slab->entry.slot_size;
}

/* If `ptr` is the start of a live slot, gives the slot and its requested size. */
static ALWAYS_INLINE bool slab_live_slot(struct slab *slab, void *ptr, struct slot *slot,
                                         size_t *nbytes) {
    size_t index = slab_index_of(slab, (uintptr_t)ptr);
    unsigned state = load_relaxed(&slab->states[index]);
    *slot = (struct slot){ptr, &slab->states[index]};
    *nbytes = slab->entry.slot_size - state;
    return state < SLOT_CACHED && slab_slot_address(slab, index) == (uintptr_t)ptr;
}

struct pool;
struct request;

void slab_lists_init(struct slab_lists *lists, size_t capacity);

/* Moves the listed slabs to the shared arena's lists, where any thread finds them. */
void slab_lists_share(struct pool *pool, struct slab_lists *lists);

/* Takes a slot of an existing slab, if there is one, and marks it cached. */
bool slab_take_existing(struct pool *pool, struct slab_lists *lists, unsigned size_class,
                        struct slot *slot);

/* The same, but makes a slab if need be. */
vmmem_status slab_take(struct pool *pool, struct slab_lists *lists, unsigned size_class,
                       struct request *request, struct slot *slot);

/* Returns a cached or live slot. A slab whose slots are all back is freed. */
void slab_put(struct pool *pool, struct slot slot);
