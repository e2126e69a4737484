/* Placing a span: choosing its addresses, and getting memory behind them.
 *
 * The two choices are independent. A span goes in the smallest hole that fits, whether or not that
 * hole has memory. Each absent page under it is then filled, either with new memory from the
 * backend or with an idle page that is moved there from another hole.
 *
 * For example, a program frees two blocks of 4 MiB that are not neighbours, and asks for 8 MiB.
 * Neither hole fits, so the span goes at addresses that were never used. If the pool always took
 * new memory for it, it would hold 16 MiB for 8 in use. If it always moved pages, it would pay for
 * moves on every request. So the rule is to grow up to a budget, a little above the most that the
 * program has needed at once, and to move idle pages only beyond that. */
#include "pool/pool.h"
#include "support/error.h"

/* The budget is the peak need, plus 1/SLACK_SHARE of it, plus one page. */
enum { SLACK_SHARE = 32 };

/* ---- Choosing a hole ---- */

static struct span *find_hole(struct arena *arena, const struct placement *placement) {
    return heap_find(&arena->heaps[zone_for(placement->size)], placement->size,
                     placement->alignment);
}

static uintptr_t start_in(const struct span *hole, const struct placement *placement) {
    return align_up(span_start(hole), placement->alignment);
}

static struct window window_for(const struct span *hole, const struct placement *placement) {
    uintptr_t start = start_in(hole, placement);
    return window_in(hole, start, start + placement->size);
}

/* Finds the hole, in either zone, where the span brings the fewest pages into use. This visits
 * every span, so it is used only when the request would otherwise fail. */
static struct span *find_hole_needing_fewest_pages(struct pool *pool, const struct arena *arena,
                                                   const struct placement *placement) {
    struct span *best = NULL;
    size_t fewest = SIZE_MAX;
    for_each_range(range, pool) {
        for (struct span *span = range->first; span; span = span->right) {
            if (span->kind != SPAN_FREE || (span->arena != arena && span->arena != &pool->shared) ||
                !span_fits(span, placement->size, placement->alignment))
                continue;
            size_t pages = window_pages(window_for(span, placement));
            if (pages < fewest || (pages == fewest && span->size < best->size))
                best = span, fewest = pages;
        }
    }
    return best;
}

/* Whether a stream that found no idle memory in its own arena should take over the shared arena.
 *
 * Holes merge only within one arena. A stream that took single holes would split the free memory
 * into pieces that stay apart, so it takes all of it. There are two exceptions, both because only
 * the shared arena's memory can be moved or given back. Segments are left there if none of them
 * fits, so that they can be exchanged for one that does. And the last effort takes nothing, so that
 * it can move those pages. */
static bool should_take_shared_arena(struct pool *pool, const struct request *request,
                                     const struct placement *placement) {
    return request->effort == EFFORT_NORMAL && request->arena != &pool->shared &&
           (pool->pages.backend->paging || find_hole(&pool->shared, placement));
}

/* Stores a hole that fits, adding a range or a segment if there is none. */
static vmmem_status choose_hole(struct pool *pool, struct request *request,
                                struct placement *placement, struct span **hole) {
    struct arena *arena = request->arena;
    bool paging = pool->pages.backend->paging;
    if (should_take_shared_arena(pool, request, placement))
        arena_merge(pool, &pool->shared, arena);
    *hole = request->effort == EFFORT_LAST ? find_hole_needing_fewest_pages(pool, arena, placement)
                                           : find_hole(arena, placement);
    if (!*hole && request->effort == EFFORT_WARM)
        return VMMEM_OUT_OF_MEMORY;
    if (!*hole)
        TRY(paging ? pool_add_range(pool, arena, placement, hole)
                   : pool_add_segment(pool, request, arena, placement, hole));
    placement->claimed = window_for(*hole, placement);
    return VMMEM_OK;
}

/* ---- Placing ---- */

/* Allocates the records that the span will need, so that nothing can fail once it has its pages. */
static bool prepare_records(struct pool *pool, struct span *hole,
                            const struct placement *placement) {
    return heap_prepare(heap_of(hole)) &&
           address_map_prepare(pool->map, start_in(hole, placement), placement->size);
}

/* If the window has a lost page, covers it with a span that is never freed, so that no later
 * request chooses it. Returns whether there was one. */
static bool exclude_lost_page(struct pool *pool, struct span *hole, struct window window) {
    size_t page = pages_find_lost(window);
    if (page == window.end)
        return false;
    heap_carve(heap_of(hole), hole, page_address(window.range, page), pool_page_size(pool),
               SPAN_LOST);
    return true;
}

/* The pages that will be in use once the span is placed. */
static size_t pages_needed(const struct pool *pool, const struct placement *placement) {
    return pool->pages.resident - pool->pages.idle + window_pages(placement->claimed);
}

/* How many pages the pool may hold before it moves idle ones rather than takes new ones. Where a
 * move is slow or may wait for a device, the pool grows until the limit or the backend refuses. */
static size_t page_budget(const struct pool *pool, const struct request *request, size_t size) {
    if (!pool->pages.backend->properties.moves_are_cheap)
        return request->effort == EFFORT_LAST ? 0 : SIZE_MAX;
    size_t peak = max_size(pool->peak_placed_bytes, pool->placed_bytes + size);
    return pool_pages_in(pool, peak + peak / SLACK_SHARE) + 1;
}

static struct claim claim_for(const struct pool *pool, const struct request *request,
                              const struct placement *placement) {
    return (struct claim){
        .fill = placement->fill,
        .budget = page_budget(pool, request, placement->size),
        .limit = pool_pages_in(pool, pool->layer.allocator->limit),
    };
}

/* The general case: chooses a hole, and fills its absent pages. */
static NOINLINE vmmem_status claim_hole(struct pool *pool, struct request *request,
                                        struct placement *placement, struct span **hole) {
    TRY(choose_hole(pool, request, placement, hole));
    struct claim claim = claim_for(pool, request, placement);
    /* Before growing past the budget, see whether cached slots are all that keeps pages in use. */
    if (pages_needed(pool, placement) > max_size(claim.budget, pool->pages.resident) &&
        cache_drain_own(pool))
        TRY(choose_hole(pool, request, placement, hole));

    for (;;) {
        request->over_limit = pages_needed(pool, placement) > claim.limit;
        if (request->over_limit || !prepare_records(pool, *hole, placement) ||
            (request->effort == EFFORT_WARM && pages_count_absent(placement->claimed)))
            return VMMEM_OUT_OF_MEMORY;
        vmmem_status status =
            pages_claim(&pool->pages, &(*hole)->arena->idle, placement->claimed, &claim);
        if (status == VMMEM_OK || !exclude_lost_page(pool, *hole, placement->claimed))
            return status;
        TRY(choose_hole(pool, request, placement, hole));
    }
}

/* The common case: the best hole already has idle pages under the whole span. */
static bool claim_warm_hole(struct pool *pool, struct arena *arena, struct placement *placement,
                            struct span **hole) {
    *hole = find_hole(arena, placement);
    if (unlikely(!*hole || placement->fill != FILL_ANY))
        return false;
    placement->claimed = window_for(*hole, placement);
    return prepare_records(pool, *hole, placement) &&
           pages_claim_if_idle(&pool->pages, &arena->idle, placement->claimed);
}

/* ASan's shadow memory for a whole range would take GiBs, so addresses are poisoned only when they
 * first come into use. */
static void poison_up_to(struct pool *pool, struct window claimed) {
    struct range *range = claimed.range;
    size_t end = max_size(range->poisoned_bytes, claimed.end << range->page_shift);
    pool_poison(pool, range->base + range->poisoned_bytes, end - range->poisoned_bytes);
    range->poisoned_bytes = end;
}

static void count_placed(struct pool *pool, const struct placement *placement) {
    if (POISONING)
        poison_up_to(pool, placement->claimed);
    pool->placed_bytes += placement->size;
    pool->peak_placed_bytes = max_size(pool->peak_placed_bytes, pool->placed_bytes);
}

vmmem_status pool_place(struct pool *pool, struct request *request, struct placement *placement) {
    ASSERT_POOL_LOCKED(pool);
    ASSERT(placement->size && is_aligned(placement->size, GRANULE));
    ASSERT(is_power_of_two(placement->alignment) && placement->alignment >= GRANULE);
    struct span *hole;
    if (unlikely(!claim_warm_hole(pool, request->arena, placement, &hole)))
        TRY(claim_hole(pool, request, placement, &hole));
    placement->span = heap_carve(heap_of(hole), hole, start_in(hole, placement), placement->size,
                                 placement->kind);
    placement->span->arena = request->arena;
    count_placed(pool, placement);
    return VMMEM_OK;
}

void pool_unplace(struct pool *pool, struct span *span) {
    ASSERT_POOL_LOCKED(pool);
    ASSERT(span->kind == SPAN_BLOCK || span->kind == SPAN_SLAB);
    uintptr_t start = span_start(span), end = span_end(span);
    pool->placed_bytes -= span->size;
    struct span *hole = heap_free(heap_of(span), span);
    pages_make_idle(&pool->pages, &hole->arena->idle, window_in(hole, start, end));
    pool_hole_changed(pool, hole);
}

/* ---- Resizing and compacting ---- */

static bool grow(struct pool *pool, struct span *span, size_t more) {
    struct span *hole = span->right;
    if (!hole || hole->kind != SPAN_FREE || hole->size < more)
        return false;
    struct placement added = {.size = more, .alignment = GRANULE};
    added.claimed = window_for(hole, &added);
    struct claim claim = claim_for(pool, &(struct request){.effort = EFFORT_NORMAL}, &added);
    if (pages_needed(pool, &added) > claim.limit || !prepare_records(pool, hole, &added) ||
        pages_claim(&pool->pages, &hole->arena->idle, added.claimed, &claim) != VMMEM_OK)
        return false;
    heap_grow(heap_of(span), span, span_end(span) + more);
    count_placed(pool, &added);
    return true;
}

bool pool_resize_span(struct pool *pool, struct span *span, size_t size) {
    ASSERT_POOL_LOCKED(pool);
    ASSERT(span->kind == SPAN_BLOCK && is_aligned(size, GRANULE));
    if (zone_for(size) != span->range->zone || !heap_prepare(heap_of(span)))
        return false;
    if (size > span->size)
        return grow(pool, span, size - span->size);
    if (size < span->size)
        pool_unplace(pool, heap_split(heap_of(span), span, span_start(span) + size));
    return true;
}

size_t pool_gather_idle(struct pool *pool) {
    ASSERT_POOL_LOCKED(pool);
    struct placement all_idle = {.size = pool->shared.idle.pages * pool_page_size(pool),
                                 .alignment = pool_page_size(pool)};
    if (!all_idle.size || !pool->pages.backend->paging)
        return 0;
    struct span *hole = find_hole(&pool->shared, &all_idle);
    if (!hole && pool_add_range(pool, &pool->shared, &all_idle, &hole) != VMMEM_OK)
        return 0;
    return pages_gather(&pool->pages, window_for(hole, &all_idle));
}
