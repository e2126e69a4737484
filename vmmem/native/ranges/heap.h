/* Holes, binned by size on two levels (as in TLSF), with splitting and coalescing in constant
 * time. A heap deals in addresses only; it knows nothing of the memory behind them. */
#pragma once

#include "ranges/range.h"

enum {
    HEAP_SUBBIN_BITS = 5,
    HEAP_SUBBINS = 1 << HEAP_SUBBIN_BITS,
    HEAP_LEVELS = ADDRESS_BITS - GRANULE_SHIFT - HEAP_SUBBIN_BITS + 3,
    HEAP_BINS = HEAP_LEVELS * HEAP_SUBBINS,
};

_Static_assert(HEAP_LEVELS < 64 && HEAP_SUBBINS <= 32,
               "the bitmaps have a bit for each level and bin");

struct heap {
    /* NULL, or the arena that this heap's arena may borrow from. A hole's *reach* is the hole
     * together with the lender's holes on either side of it. Holes are binned by their reach. */
    const struct arena *lender;
    uint64_t occupied_levels;
    uint32_t occupied_bins[HEAP_LEVELS];
    struct span *spare_spans; /* chained through `right` */
    size_t spare_count;
    struct link bins[HEAP_BINS];
};

void heap_init(struct heap *heap, const struct arena *lender);

static inline bool heap_may_borrow(const struct heap *heap, const struct span *neighbour) {
    return unlikely(heap->lender) && neighbour && neighbour->kind == SPAN_FREE &&
           neighbour->arena == heap->lender;
}

static inline uintptr_t reach_start(const struct heap *heap, const struct span *hole) {
    return span_start(heap_may_borrow(heap, hole->left) ? hole->left : hole);
}

static inline uintptr_t reach_end(const struct heap *heap, const struct span *hole) {
    return span_end(heap_may_borrow(heap, hole->right) ? hole->right : hole);
}

/* Call this when a hole's reach may have changed, because a neighbour has. */
void heap_rebin(struct heap *heap, struct span *hole);

/* Sets aside the records that the next heap_add_range or heap_carve needs, so they cannot fail. */
bool heap_prepare(struct heap *heap);
void heap_drop_spares(struct heap *heap);

struct span *heap_add_range(struct heap *heap, struct arena *arena, struct range *range);

/* Frees the records of a range whose holes are all in this heap, and that has no live ones. */
void heap_remove_range(struct heap *heap, struct range *range);

/* Makes the hole at the end of a range stop at `end`. If that is its start, it ceases to exist. */
void heap_shorten_last_hole(struct heap *heap, struct span *hole, uintptr_t end);

static inline bool span_fits(const struct span *hole, size_t size, size_t alignment) {
    return align_up(span_start(hole), alignment) + size <= span_end(hole);
}

/* A hole that is close to the smallest that fits, or NULL. Unless the alignment is above the
 * granule, it is enough that its reach fits. */
struct span *heap_find(struct heap *heap, size_t size, size_t alignment);

/* Cuts [start, start + size) out of a hole. */
struct span *heap_carve(struct heap *heap, struct span *hole, uintptr_t start, size_t size,
                        enum span_kind kind);

/* Moves the end of a span in use to `end`. heap_grow takes from the hole on its right.
 * heap_split returns the rest as a span of its own, which is still in use. */
void heap_grow(struct heap *heap, struct span *span, uintptr_t end);
struct span *heap_split(struct heap *heap, struct span *span, uintptr_t end);

/* Takes some hole out, for heap_free to put in another heap. NULL if there is none. */
struct span *heap_take_any(struct heap *heap);

/* Frees a span, and returns the hole that it has become part of. It merges only with
 * neighbours of its own arena. */
struct span *heap_free(struct heap *heap, struct span *span);

/* Verifies the bins, and counts their spans. */
vmmem_status heap_check(const struct heap *heap, const struct arena *arena, size_t *free_spans);
