/* Choosing a hole for a stream, whose arena takes from the shared one only what it uses.
 *
 * Taking more would hide memory from other streams for as long as this one is busy. But holes merge
 * only within one arena, so taking less has two costs, which this file avoids.
 *
 * First, a stream may have freed 6 MiB next to a shared hole of 4, and ask for 8. Neither hole
 * fits, but the two do. So a stream's hole counts with its reach, and borrows the part that it
 * lacks. The smallest hole that fits is taken, whichever of the two arenas has it. One stream
 * alone then gets nearly the same addresses as if it had every hole.
 *
 * Second, two streams that grow in turn at the end of one range would each be left with holes that
 * never touch. So the first stream to grow there is the range's *grower*, and any other that needs
 * more than a page gets a range of its own. */
#include "pool/pool.h"
#include "support/error.h"

/* A place for the span. */
struct option {
    struct span *hole;
    uintptr_t start; /* within the hole's reach */
    size_t absent;   /* how many pages it needs that are not there */
};

static const struct option no_option = {.absent = SIZE_MAX};

static struct option option_at(struct span *hole, uintptr_t start, size_t size) {
    return (struct option){hole, start,
                           pages_count_absent(pages_touched(hole->range, start, start + size))};
}

static struct option better_of(struct option preferred, struct option other) {
    return other.absent < preferred.absent ? other : preferred;
}

/* ---- The stream's own holes ---- */

/* A span goes at the start of the reach, where it shares a page with the block before it. */
static struct option own_option(struct arena *arena, const struct placement *placement) {
    struct span *hole = pool_find_hole(arena, placement);
    size_t size = placement->size;
    if (!hole)
        return no_option;
    if (placement->alignment > GRANULE)
        return option_at(hole, align_up(span_start(hole), placement->alignment), size);
    uintptr_t start = reach_start(heap_of(hole), hole);
    return option_at(start + size <= span_start(hole) ? hole->left : hole, start, size);
}

void pool_note_borrowing(struct arena *borrower, const struct span *hole, size_t size) {
    struct range *range = hole->range;
    borrower->borrowed_bytes[range->zone] += size;
    if (hole == range->last && !range->grower)
        range->grower = borrower;
}

/* Moves a part of a shared hole, with pages behind it, to the stream's hole beside it. */
static vmmem_status borrow(struct pool *pool, struct request *request, struct span *lender,
                           struct part part, const struct placement *placement, struct span **hole,
                           bool *lost) {
    size_t size = part.end - part.start;
    ASSERT(lender->kind == SPAN_FREE && lender->arena == &pool->shared);
    TRY(pool_claim_part(pool, request, lender, part, placement, lost));
    pool_note_borrowing(request->arena, lender, size);
    struct span *span = pool_carve(pool, lender, part.start, size, SPAN_BLOCK);
    span->arena = request->arena;
    *hole = heap_free(heap_of(span), span);
    pages_make_idle(&pool->pages, &request->arena->idle, window_in(*hole, part.start, part.end));
    return VMMEM_OK;
}

static vmmem_status widen(struct pool *pool, struct request *request, struct option option,
                          const struct placement *placement, struct span **hole, bool *lost) {
    uintptr_t start = option.start, end = start + placement->size;
    *hole = option.hole;
    *lost = false;
    if (end > span_end(*hole))
        TRY(borrow(pool, request, (*hole)->right, (struct part){span_end(*hole), end, start},
                   placement, hole, lost));
    if (start < span_start(*hole))
        TRY(borrow(pool, request, (*hole)->left, (struct part){start, span_start(*hole), start},
                   placement, hole, lost));
    return VMMEM_OK;
}

/* ---- The shared holes ---- */

static struct option shared_option_in(struct span *hole, const struct placement *placement) {
    return option_at(hole, align_up(span_start(hole), placement->alignment), placement->size);
}

/* Idle pages are always worth taking, even from under another stream's growth. */
static bool cuts_off_grower(const struct pool *pool, const struct arena *arena,
                            struct option option, size_t size) {
    const struct range *range = option.hole->range;
    struct window pages = window_in(option.hole, option.start, option.start + size);
    return pool->pages.backend->paging && option.hole == range->last && range->grower &&
           range->grower != arena &&
           arena->borrowed_bytes[range->zone] + size > pool_page_size(pool) &&
           option.absent == window_pages(pages);
}

/* Stores the best option, and the best of those that cut no other stream off. */
static void find_shared_options(struct pool *pool, const struct arena *arena,
                                const struct placement *placement, struct option *any,
                                struct option *polite) {
    struct span *hole = pool_find_hole(&pool->shared, placement);
    *any = *polite = hole ? shared_option_in(hole, placement) : no_option;
    if (hole && cuts_off_grower(pool, arena, *any, placement->size))
        *polite = no_option;
    if (!hole || !polite->absent)
        return;
    /* The last holes of the ranges are all huge, so their sizes say nothing about which is best. */
    for_each_range(range, pool) {
        hole = range->last;
        if (range->zone != zone_for(placement->size) || hole->kind != SPAN_FREE ||
            hole->arena != &pool->shared || !span_fits(hole, placement->size, placement->alignment))
            continue;
        struct option option = shared_option_in(hole, placement);
        if (!cuts_off_grower(pool, arena, option, placement->size))
            *polite = better_of(*polite, option);
    }
}

static bool is_hole_of(const struct span *span, const struct arena *arena) {
    return span && span->kind == SPAN_FREE && span->arena == arena;
}

/* A shared hole that fits more closely than the stream's `own`, which may be NULL. */
static struct span *tighter_shared_hole(struct pool *pool, const struct span *own,
                                        const struct placement *placement) {
    struct span *hole = pool_find_hole(&pool->shared, placement);
    if (!hole || hole == hole->range->last)
        return NULL;
    if (!own)
        return hole;
    /* One that touches a hole of the stream's is only a part of that hole's reach. */
    if (is_hole_of(hole->left, own->arena) || is_hole_of(hole->right, own->arena))
        return NULL;
    const struct heap *heap = heap_of(own);
    return hole->size < reach_end(heap, own) - reach_start(heap, own) ? hole : NULL;
}

bool pool_prefers_to_borrow(struct pool *pool, const struct span *own,
                            const struct placement *placement) {
    return heap_may_borrow(heap_of(own), own->left) || tighter_shared_hole(pool, own, placement);
}

/* Size decides between the two arenas, since choosing by idle pages would break up the large holes.
 * The end of a range is the exception, because its size means nothing. */
static struct option best_option(struct pool *pool, struct option own, struct option shared,
                                 const struct placement *placement) {
    struct span *tighter = tighter_shared_hole(pool, own.hole, placement);
    if (tighter)
        return shared_option_in(tighter, placement);
    if (own.hole && shared.hole && shared.hole != shared.hole->range->last)
        return own;
    return better_of(own, shared);
}

vmmem_status pool_choose_for_stream(struct pool *pool, struct request *request,
                                    const struct placement *placement, struct span **hole) {
    struct arena *arena = request->arena;
    ASSERT_POOL_LOCKED(pool);
    ASSERT(arena != &pool->shared && request->effort != EFFORT_LAST);
    for (bool lost;;) {
        struct option any, polite;
        find_shared_options(pool, arena, placement, &any, &polite);
        struct option best = best_option(pool, own_option(arena, placement), polite, placement);
        *hole = best.hole;
        if (best.absent && request->effort == EFFORT_WARM)
            return VMMEM_OUT_OF_MEMORY;
        /* If addresses have run out, cutting another stream off is better than failing. */
        if (!best.hole && any.hole && pool_add_range(pool, arena, placement, hole) != VMMEM_OK)
            *hole = any.hole;
        if (!best.hole || best.hole->arena != arena)
            return VMMEM_OK;
        vmmem_status status = widen(pool, request, best, placement, hole, &lost);
        if (!lost)
            return status;
    }
}
