#include "pool/slab.h"

#include <string.h>

#include "pool/pool.h"

/* The first slabs of a class are small, so that a part-filled slab in every class costs only a few
 * MiB in all. They grow with the class, so that a million blocks need few slab records, and those
 * stay in the processor's caches. */
#define SLAB_MIN_BYTES (64 * KIB)
#define SLAB_MAX_BYTES (512 * KIB)

enum {
    CLASS_SHARE = 64,     /* a new slab is this fraction of its class's slabs */
    TAIL_SHARE = 128,     /* a slab's unused tail is at most this fraction of it */
    HEADROOM_SHARE = 256, /* near the limit, a slab takes at most this fraction of what is left */
};

/* A slab of a class's usual size, plus the slots that are added to shorten its tail. */
#define SLAB_BOUND (SLAB_MAX_BYTES + 2 * LARGEST_SLOT + GRANULE * TAIL_SHARE)

_Static_assert(SLAB_BOUND / SLOT_UNIT < SLOT_FREE - 2, "a free slot's state can hold any index");
_Static_assert((SLAB_BOUND + LARGEST_SLOT) * LARGEST_SLOT <= (uint64_t)1 << RECIPROCAL_BITS,
               "slab_index_of is exact for every offset in a slab");
_Static_assert(GRANULE + LARGEST_SLOT / 8 < SLOT_CACHED,
               "a live slot's padding, from its alignment and its class, fits its state");
_Static_assert(HEADROOM_SHARE >= 2 * PLAIN_CLASSES, "a slab of every class fits what is left");

/* One usual slab in each class takes about 9 MiB. With less than that left under the limit, a
 * program that uses many sizes would keep freeing one class's slab to make another's. So slabs
 * shrink near the limit, to one slot if need be. A class that is really in use soon gets larger
 * ones again, because small slabs waste more in their tails. */
static size_t largest_slab_allowed(const struct pool *pool, unsigned size_class) {
    size_t limit = align_down(pool->layer.allocator->limit, pool_page_size(pool));
    size_t headroom = saturating_sub(limit, pool_limited_bytes(pool));
    return max_size(headroom / HEADROOM_SHARE, pool->class_bytes[size_class] / 2);
}

static size_t slab_bytes(const struct pool *pool, unsigned size_class) {
    size_t slot_size = class_slot_size(size_class);
    size_t usual = min_size(max_size(pool->class_bytes[size_class] / CLASS_SHARE, SLAB_MIN_BYTES),
                            SLAB_MAX_BYTES);
    size_t allowed = max_size(largest_slab_allowed(pool, size_class), slot_size);
    size_t bytes = (min_size(usual, allowed) + slot_size - 1) / slot_size * slot_size;
    /* A staggered slab needs its tail, to start at an offset of its own. */
    while (!class_is_staggered(size_class) &&
           (align_up(bytes, GRANULE) - bytes) * TAIL_SHARE > bytes && bytes + slot_size <= allowed)
        bytes += slot_size;
    ASSERT(align_up(bytes, GRANULE) <= SLAB_BOUND);
    return align_up(bytes, GRANULE);
}

void slab_lists_init(struct slab_lists *lists, size_t capacity) {
    lists->bytes = 0;
    lists->capacity = capacity;
    for (unsigned size_class = 0; size_class < CLASS_COUNT; size_class++)
        list_init(&lists->partial[size_class]);
}

static bool has_room_for(const struct slab_lists *lists, const struct slab *slab) {
    return slab->span->size <= lists->capacity - lists->bytes;
}

/* Slots are taken from the first slab of a list. */
static void list_slab(struct pool *pool, struct slab *slab, struct slab_lists *lists, bool first) {
    slab->lists = has_room_for(lists, slab) ? lists : &pool->shared.slabs;
    slab->lists->bytes += slab->span->size;
    struct link *list = &slab->lists->partial[slab->size_class];
    list_insert_after(first ? list : list->prev, &slab->link);
}

static void unlist_slab(struct slab *slab) {
    slab->lists->bytes -= slab->span->size;
    list_remove(&slab->link);
}

void slab_lists_share(struct pool *pool, struct slab_lists *lists) {
    ASSERT_POOL_LOCKED(pool);
    ASSERT(lists != &pool->shared.slabs);
    for (unsigned size_class = 0; size_class < CLASS_COUNT; size_class++) {
        list_for_each(slab, &lists->partial[size_class], struct slab, link) {
            unlist_slab(slab);
            list_slab(pool, slab, &pool->shared.slabs, false);
        }
    }
}

static vmmem_status create_slab(struct pool *pool, struct slab_lists *lists, unsigned size_class,
                                struct request *request) {
    size_t slot_size = class_slot_size(size_class);
    size_t bytes = slab_bytes(pool, size_class);
    size_t slots = bytes / slot_size;
    struct slab *slab = malloc(sizeof *slab + (slots + 2) * sizeof(slot_state));
    if (!slab)
        return VMMEM_OUT_OF_MEMORY;
    struct placement placement = {
        .size = bytes,
        .alignment = GRANULE,
        .kind = SPAN_SLAB,
        .offset_unit = class_is_staggered(size_class) ? SLOT_UNIT : 0,
        .slack = bytes % slot_size,
    };
    vmmem_status status = pool_place(pool, request, &placement);
    if (status != VMMEM_OK) {
        free(slab);
        return status;
    }

    slab->span = placement.span;
    slab->span->slab = slab;
    slab->entry = (struct map_entry){pool->layer.allocator,
                                     span_start(slab->span) + placement.offset - slot_size,
                                     (uint32_t)slot_size, false};
    slab->reciprocal = ((uint64_t)1 << RECIPROCAL_BITS) / slot_size + 1;
    slab->size_class = (uint16_t)size_class;
    slab->slots = (uint16_t)slots;
    slab->noted_in = pool->note_round;
    slab->taken = 0;
    slab->first_free = 1;
    /* No other thread can see the slab yet, and plain stores can be made many at a time. */
    uint16_t state = SLOT_FREE + 1;
    for (size_t index = 0; index <= slots + 1; index++, state++)
        memcpy((void *)&slab->states[index], &state, sizeof state);
    /* Another thread may have listed a slab while pool_place had released the lock. This one goes
     * first so that it gets used, because a slab is freed only when a slot comes back to it. */
    list_slab(pool, slab, lists, true);
    pool->class_bytes[size_class] += bytes;
    address_map_set(pool->map, span_start(slab->span), bytes, &slab->entry);
    return VMMEM_OK;
}

bool slab_take_existing(struct pool *pool, struct slab_lists *lists, unsigned size_class,
                        struct slot *slot) {
    ASSERT_POOL_LOCKED(pool);
    struct link *list = &lists->partial[size_class];
    if (list_is_empty(list))
        list = &pool->shared.slabs.partial[size_class];
    if (list_is_empty(list))
        return false;
    struct slab *slab = list_first(list, struct slab, link);
    if (slab->lists != lists && has_room_for(lists, slab)) {
        unlist_slab(slab);
        list_slab(pool, slab, lists, true);
    }

    size_t index = slab->first_free;
    *slot = (struct slot){(void *)slab_slot_address(slab, index), &slab->states[index]};
    ASSERT(index >= 1 && index <= slab->slots && load_relaxed(slot->state) >= SLOT_FREE);
    slab->first_free = load_relaxed(slot->state) - SLOT_FREE;
    store_relaxed(slot->state, SLOT_CACHED);
    if (++slab->taken == slab->slots)
        unlist_slab(slab);
    return true;
}

vmmem_status slab_take(struct pool *pool, struct slab_lists *lists, unsigned size_class,
                       struct request *request, struct slot *slot) {
    vmmem_status status = VMMEM_OK;
    while (status == VMMEM_OK && !slab_take_existing(pool, lists, size_class, slot))
        status = create_slab(pool, lists, size_class, request);
    return status;
}

void slab_put(struct pool *pool, struct slot slot) {
    struct slab *slab = as_slab(address_map_get(pool->map, (uintptr_t)slot.ptr));
    ASSERT_POOL_LOCKED(pool);
    ASSERT(slab->taken > 0 && load_relaxed(slot.state) <= SLOT_CACHED);
    store_relaxed(slot.state, SLOT_FREE + slab->first_free);
    slab->first_free = (uint16_t)(slot.state - slab->states);
    if (slab->taken-- == slab->slots)
        list_slab(pool, slab, slab->lists, false);
    if (unlikely(slab->noted_in != pool->note_round)) {
        slab->noted_in = pool->note_round;
        pool_note_change(pool, slab->span->range, span_start(slab->span), span_end(slab->span));
    }
    if (slab->taken)
        return;
    unlist_slab(slab);
    address_map_set(pool->map, span_start(slab->span), slab->span->size, NULL);
    pool->class_bytes[slab->size_class] -= slab->span->size;
    pool_unplace(pool, slab->span);
    free(slab);
}
