#include "ranges/heap.h"

#include "support/error.h"

enum {
    /* Spans in one bin differ in size by up to 3%; looking at a few of them finds exact fits. */
    CANDIDATES = 8,
    SPARES_NEEDED = 2,
    SPARES_KEPT = 64,
};

static unsigned bin_of(size_t size) {
    size_t granules = size >> GRANULE_SHIFT;
    unsigned shift = floor_log2(granules | HEAP_SUBBINS) - HEAP_SUBBIN_BITS;
    return (shift << HEAP_SUBBIN_BITS) + (unsigned)(granules >> shift);
}

static size_t reach_of(const struct heap *heap, const struct span *hole) {
    return likely(!heap->lender) ? hole->size : reach_end(heap, hole) - reach_start(heap, hole);
}

void heap_init(struct heap *heap, const struct arena *lender) {
    *heap = (struct heap){.lender = lender};
    for (unsigned bin = 0; bin < HEAP_BINS; bin++)
        list_init(&heap->bins[bin]);
}

/* ---- Records ---- */

static void push_spare(struct heap *heap, struct span *span) {
    span->right = heap->spare_spans;
    heap->spare_spans = span;
    heap->spare_count++;
}

static struct span *pop_spare(struct heap *heap) {
    struct span *span = heap->spare_spans;
    ASSERT(span); /* see heap_prepare */
    heap->spare_spans = span->right;
    heap->spare_count--;
    return span;
}

static void recycle(struct heap *heap, struct span *span) {
    if (heap->spare_count < SPARES_KEPT)
        push_spare(heap, span);
    else
        free(span);
}

bool heap_prepare(struct heap *heap) {
    while (unlikely(heap->spare_count < SPARES_NEEDED)) {
        struct span *span = calloc(1, sizeof *span);
        if (!span)
            return false;
        push_spare(heap, span);
    }
    return true;
}

void heap_drop_spares(struct heap *heap) {
    while (heap->spare_count)
        free(pop_spare(heap));
}

/* ---- Bins ---- */

static void enter_bin(struct heap *heap, struct span *span) {
    unsigned bin = bin_of(reach_of(heap, span));
    ASSERT(span->size && is_aligned(span->size, GRANULE) && bin < HEAP_BINS);
    span->kind = SPAN_FREE;
    span->bin = bin;
    list_insert_after(&heap->bins[bin], &span->link);
    heap->occupied_bins[bin / HEAP_SUBBINS] |= (uint32_t)1 << bin % HEAP_SUBBINS;
    heap->occupied_levels |= (uint64_t)1 << bin / HEAP_SUBBINS;
}

static void leave_bin(struct heap *heap, struct span *span) {
    unsigned bin = span->bin;
    ASSERT(span->kind == SPAN_FREE && link_is_sound(&span->link));
    list_remove(&span->link);
    if (!list_is_empty(&heap->bins[bin]))
        return;
    heap->occupied_bins[bin / HEAP_SUBBINS] &= ~((uint32_t)1 << bin % HEAP_SUBBINS);
    if (!heap->occupied_bins[bin / HEAP_SUBBINS])
        heap->occupied_levels &= ~((uint64_t)1 << bin / HEAP_SUBBINS);
}

void heap_rebin(struct heap *heap, struct span *hole) {
    if (bin_of(reach_of(heap, hole)) != hole->bin) {
        leave_bin(heap, hole);
        enter_bin(heap, hole);
    }
}

static void resize_free(struct heap *heap, struct span *hole, uintptr_t start, uintptr_t end) {
    hole->entry.start = start;
    hole->size = end - start;
    heap_rebin(heap, hole);
}

/* The first bin from `bin` up that has a span, or HEAP_BINS. */
static unsigned next_occupied(const struct heap *heap, unsigned bin) {
    unsigned level = bin / HEAP_SUBBINS;
    uint32_t bins = heap->occupied_bins[level] & (UINT32_MAX << bin % HEAP_SUBBINS);
    if (!bins) {
        uint64_t levels = heap->occupied_levels & (UINT64_MAX << (level + 1));
        if (!levels)
            return HEAP_BINS;
        level = (unsigned)__builtin_ctzll(levels);
        bins = heap->occupied_bins[level];
    }
    return level * HEAP_SUBBINS + (unsigned)__builtin_ctz(bins);
}

static struct span *best_in_bin(struct heap *heap, unsigned bin, size_t size, size_t alignment) {
    struct span *best = NULL;
    size_t least_reach = SIZE_MAX;
    unsigned seen = 0;
    list_for_each(span, &heap->bins[bin], struct span, link) {
        size_t reach = reach_of(heap, span);
        bool fits = likely(alignment <= GRANULE) ? reach >= size : span_fits(span, size, alignment);
        if (fits && reach < least_reach)
            best = span, least_reach = reach;
        if (++seen == CANDIDATES || least_reach == size)
            break;
    }
    return best;
}

struct span *heap_find(struct heap *heap, size_t size, size_t alignment) {
    /* Only an alignment above the granule can make this look at more than two bins. */
    for (unsigned bin = bin_of(size); (bin = next_occupied(heap, bin)) < HEAP_BINS; bin++) {
        struct span *span = best_in_bin(heap, bin, size, alignment);
        if (span)
            return span;
    }
    return NULL;
}

/* ---- Splitting and coalescing ---- */

static struct span *insert_before(struct heap *heap, struct span *right, uintptr_t start,
                                  size_t size) {
    struct span *span = pop_spare(heap);
    span->entry.start = start;
    span->size = size;
    span->range = right->range;
    span->arena = right->arena;
    span->left = right->left;
    span->right = right;
    *(span->left ? &span->left->right : &span->range->first) = span;
    right->left = span;
    return span;
}

static void unlink_span(struct heap *heap, struct span *span) {
    *(span->left ? &span->left->right : &span->range->first) = span->right;
    *(span->right ? &span->right->left : &span->range->last) = span->left;
    recycle(heap, span);
}

struct span *heap_add_range(struct heap *heap, struct arena *arena, struct range *range) {
    struct span *span = pop_spare(heap);
    *span = (struct span){
        .entry.start = range->base, .size = range->size, .range = range, .arena = arena};
    range->first = range->last = span;
    enter_bin(heap, span);
    return span;
}

void heap_remove_range(struct heap *heap, struct range *range) {
    while (range->first) {
        ASSERT(range->first->kind == SPAN_FREE || range->first->kind == SPAN_LOST);
        if (range->first->kind == SPAN_FREE)
            leave_bin(heap, range->first);
        unlink_span(heap, range->first);
    }
}

void heap_shorten_last_hole(struct heap *heap, struct span *hole, uintptr_t end) {
    ASSERT(hole->kind == SPAN_FREE && !hole->right);
    ASSERT(end >= span_start(hole) && end < span_end(hole) && end > hole->range->base);
    leave_bin(heap, hole);
    hole->size = end - span_start(hole);
    if (hole->size)
        enter_bin(heap, hole);
    else
        unlink_span(heap, hole);
}

struct span *heap_carve(struct heap *heap, struct span *hole, uintptr_t start, size_t size,
                        enum span_kind kind) {
    ASSERT(hole->kind == SPAN_FREE && kind != SPAN_FREE);
    ASSERT(size && is_aligned(start | size, GRANULE));
    ASSERT(start >= span_start(hole) && start + size <= span_end(hole));
    if (start > span_start(hole))
        enter_bin(heap, insert_before(heap, hole, span_start(hole), start - span_start(hole)));

    struct span *span = hole;
    if (start + size < span_end(hole)) {
        span = insert_before(heap, hole, start, size);
        resize_free(heap, hole, start + size, span_end(hole));
    } else {
        leave_bin(heap, span);
        span->entry.start = start;
        span->size = size;
    }
    span->kind = kind;
    return span;
}

void heap_grow(struct heap *heap, struct span *span, uintptr_t end) {
    unlink_span(heap,
                heap_carve(heap, span->right, span_end(span), end - span_end(span), span->kind));
    span->size = end - span_start(span);
}

struct span *heap_split(struct heap *heap, struct span *span, uintptr_t end) {
    ASSERT(span->kind != SPAN_FREE && end > span_start(span) && end < span_end(span));
    struct span *rest = pop_spare(heap);
    *rest = *span;
    rest->entry.start = end;
    rest->size = span_end(span) - end;
    rest->left = span;
    *(rest->right ? &rest->right->left : &rest->range->last) = rest;
    span->right = rest;
    span->size -= rest->size;
    return rest;
}

struct span *heap_take_any(struct heap *heap) {
    unsigned bin = next_occupied(heap, 0);
    if (bin == HEAP_BINS)
        return NULL;
    struct span *span = list_first(&heap->bins[bin], struct span, link);
    leave_bin(heap, span);
    return span;
}

static struct span *if_free(struct span *span, const struct arena *arena) {
    return span && span->kind == SPAN_FREE && span->arena == arena ? span : NULL;
}

struct span *heap_free(struct heap *heap, struct span *span) {
    struct span *left = if_free(span->left, span->arena);
    struct span *right = if_free(span->right, span->arena);
    if (!left && !right) {
        enter_bin(heap, span);
        return span;
    }
    uintptr_t start = span_start(left ? left : span), end = span_end(right ? right : span);
    unlink_span(heap, span);
    if (left && right) {
        leave_bin(heap, left);
        unlink_span(heap, left);
    }
    struct span *merged = right ? right : left;
    resize_free(heap, merged, start, end);
    return merged;
}

vmmem_status heap_check(const struct heap *heap, const struct arena *arena, size_t *free_spans) {
    for (unsigned bin = 0; bin < HEAP_BINS; bin++) {
        uint32_t level = heap->occupied_bins[bin / HEAP_SUBBINS];
        VERIFY((level >> bin % HEAP_SUBBINS & 1) == !list_is_empty(&heap->bins[bin]));
        VERIFY((heap->occupied_levels >> bin / HEAP_SUBBINS & 1) == (level != 0));
        list_for_each(span, &heap->bins[bin], struct span, link) {
            VERIFY(link_is_sound(&span->link) && span->arena == arena);
            VERIFY(span->kind == SPAN_FREE && span->bin == bin &&
                   bin_of(reach_of(heap, span)) == bin);
            ++*free_spans;
        }
    }
    return VMMEM_OK;
}
