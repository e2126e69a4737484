/* Placing a span: choosing its addresses, and getting memory behind them.
 *
 * The two choices are independent. A span goes in the smallest hole that fits, whether or not that
 * hole has memory. Each absent page under it is then filled, either with new memory from the
 * backend or with an idle page that is moved there from another hole.
 *
 * For example, a program frees two blocks of 4 MiB that are not neighbours, and asks for 8 MiB.
 * Neither hole fits, so the span goes at addresses that were never used. If the pool always took
 * new memory for it, it would hold 16 MiB for 8 in use. If it always moved pages, it would pay for
 * moves on every request. So the rule is to grow up to an allowance, a little above the most that
 * the program has needed at once, and to move idle pages only beyond that. */
#include "pool/pool.h"
#include "support/error.h"

/* The allowance is the peak need, plus 1/SLACK_SHARE of it, plus one page. */
enum { SLACK_SHARE = 32 };

/* How far past its allowance the pool grows before it releases the free parts of pages. */
enum { WASTE_SHARE = 16, WASTE_PAGES = 4 };

/* ---- Choosing a hole ---- */

static struct span *find_hole(struct arena *arena, const struct placement *placement) {
    return heap_find(&arena->heaps[zone_for(placement->size)], placement->size,
                     placement->alignment);
}

static uintptr_t start_in(const struct span *hole, const struct placement *placement) {
    return align_up(span_start(hole), placement->alignment);
}

/* Spans start on 4 KiB boundaries, which all fall in one set of the processor's first cache. Arrays
 * that are walked in step would keep evicting each other there. So a block starts at some offset in
 * its span. That depends on the span's address, so the same hole gives the same block again. */
static size_t offset_in(const struct span *hole, const struct placement *placement) {
    if (!placement->offset_unit)
        return 0;
    uintptr_t start = start_in(hole, placement);
    uint64_t hash = (start - hole->range->base) / GRANULE * UINT64_C(0x9e3779b97f4a7c15);
    size_t offset = (hash ^ hash >> 29) * UINT64_C(0xbf58476d1ce4e5b9) >> (64 - GRANULE_SHIFT);
    bool has_granule = placement->may_add_granule && start + placement->size < span_end(hole);
    if (offset > placement->slack && !has_granule)
        offset = offset * (placement->slack + 1) / GRANULE;
    return align_down(offset, placement->offset_unit);
}

static size_t span_size(const struct placement *placement) {
    return placement->size + (placement->offset > placement->slack ? GRANULE : 0);
}

/* Sets the placement's offset and window for a hole. */
static void fit_to(const struct span *hole, struct placement *placement) {
    uintptr_t start = start_in(hole, placement);
    placement->offset = offset_in(hole, placement);
    placement->claimed = window_in(hole, start, start + span_size(placement));
}

/* Without the granule that an offset may add. */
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
    fit_to(*hole, placement);
    return VMMEM_OK;
}

/* ---- Placing ---- */

/* Allocates the records that the span will need, so that nothing can fail once it has its pages. */
static bool prepare_records(struct pool *pool, struct span *hole,
                            const struct placement *placement) {
    return heap_prepare(heap_of(hole)) &&
           address_map_prepare(pool->map, start_in(hole, placement), span_size(placement));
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

/* The pages that will be in use once a window is claimed. */
static size_t pages_needed(const struct pool *pool, struct window claimed) {
    return pool->pages.resident - pool->pages.idle + window_pages(claimed);
}

/* How many pages the pool may hold before it moves idle ones rather than takes new ones. Where a
 * move is slow or may wait for a device, the pool grows until the limit or the backend refuses. */
static size_t page_allowance(const struct pool *pool, const struct request *request, size_t size) {
    if (!pool->pages.backend->properties.moves_are_cheap)
        return request->effort == EFFORT_LAST ? 0 : SIZE_MAX;
    size_t peak = max_size(pool->peak_placed_bytes, pool->placed_bytes + size);
    return pool_pages_in(pool, peak + peak / SLACK_SHARE) + 1;
}

static struct claim claim_for(const struct pool *pool, const struct request *request, size_t more) {
    return (struct claim){
        .allowance = page_allowance(pool, request, more),
        .limit = pool_page_limit(pool),
    };
}

struct expectation pool_expectation(struct range *range, uintptr_t start, size_t size, bool huge) {
    size_t first = page_at(range, start) + 1;
    return (struct expectation){
        .inner = {range, first, max_size(first, page_at(range, start + size - 1))},
        .huge = huge,
        .fresh = size >= ALWAYS_FRESH_MIN,
    };
}

static struct expectation expectation_in(const struct span *hole,
                                         const struct placement *placement) {
    return pool_expectation(hole->range, start_in(hole, placement), span_size(placement),
                            placement->wants_huge_pages);
}

/* Holes that are too short for a whole page have memory that cannot be moved. If there is so much
 * of it that the pool grows well past its allowance, some of it goes back to make up for that. */
static void make_up_for_growth(struct pool *pool, size_t resident_before, size_t allowance) {
    size_t growth = saturating_sub(pool->pages.resident, resident_before);
    if (growth &&
        saturating_sub(pool->pages.resident, allowance) > allowance / WASTE_SHARE + WASTE_PAGES)
        pool_release_free_parts(pool, pool->pages.now, 2 * growth << pool->page_shift, SIZE_MAX);
}

/* The general case: chooses a hole, and fills its absent pages. */
static NOINLINE vmmem_status claim_hole(struct pool *pool, struct request *request,
                                        struct placement *placement, struct span **hole) {
    TRY(choose_hole(pool, request, placement, hole));
    struct claim claim = claim_for(pool, request, placement->size);
    claim.fill = placement->fill;
    /* Before growing past the allowance, see whether cached slots are all that keeps pages in use.
     */
    if (pages_needed(pool, placement->claimed) > max_size(claim.allowance, pool->pages.resident) &&
        cache_drain_own(pool))
        TRY(choose_hole(pool, request, placement, hole));

    for (;;) {
        request->over_limit = pages_needed(pool, placement->claimed) > claim.limit;
        if (request->over_limit || !prepare_records(pool, *hole, placement) ||
            (request->effort == EFFORT_WARM && pages_count_absent(placement->claimed)))
            return VMMEM_OUT_OF_MEMORY;
        claim.expected = expectation_in(*hole, placement);
        size_t resident_before = pool->pages.resident;
        vmmem_status status =
            pages_claim(&pool->pages, &(*hole)->arena->idle, placement->claimed, &claim);
        if (status == VMMEM_OK)
            make_up_for_growth(pool, resident_before, claim.allowance);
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
    fit_to(*hole, placement);
    struct expectation expected = expectation_in(*hole, placement);
    return prepare_records(pool, *hole, placement) &&
           pages_claim_if_idle(&pool->pages, &arena->idle, placement->claimed, &expected);
}

/* ASan's shadow memory for a whole range would take GiBs, so addresses are poisoned only when they
 * first come into use. */
static void poison_up_to(struct pool *pool, struct window claimed) {
    struct range *range = claimed.range;
    size_t end = max_size(range->poisoned_bytes, claimed.end << range->page_shift);
    pool_poison(pool, range->base + range->poisoned_bytes, end - range->poisoned_bytes);
    range->poisoned_bytes = end;
}

void pool_count_placed(struct pool *pool, struct window claimed, size_t more) {
    if (POISONING)
        poison_up_to(pool, claimed);
    claimed.range->pages_reached = max_size(claimed.range->pages_reached, claimed.end);
    pool->placed_bytes += more;
    pool->peak_placed_bytes = max_size(pool->peak_placed_bytes, pool->placed_bytes);
}

bool pool_claim_window(struct pool *pool, struct window window, size_t more,
                       struct expectation expected) {
    struct claim claim = claim_for(pool, &(struct request){.effort = EFFORT_NORMAL}, more);
    claim.expected = expected;
    return pages_needed(pool, window) <= claim.limit &&
           pages_claim(&pool->pages, &pool->shared.idle, window, &claim) == VMMEM_OK;
}

bool pool_admits(struct pool *pool, struct request *request, size_t more) {
    const vmmem_allocator *allocator = pool->layer.allocator;
    if (request->exempt)
        return true;
    request->over_limit =
        allocator->limits_block_bytes && pool_limited_bytes(pool) + more > allocator->limit;
    request->no_headroom = !pool_has_headroom(pool, more);
    return !request->over_limit && !request->no_headroom;
}

vmmem_status pool_place(struct pool *pool, struct request *request, struct placement *placement) {
    ASSERT_POOL_LOCKED(pool);
    ASSERT(placement->size && is_aligned(placement->size, GRANULE));
    ASSERT(is_power_of_two(placement->alignment) && placement->alignment >= GRANULE);
    if (unlikely(!pool_admits(pool, request, placement->size)))
        return VMMEM_OUT_OF_MEMORY;
    allocator_note_use(pool->layer.allocator);
    struct span *hole;
    if (unlikely(!claim_warm_hole(pool, request->arena, placement, &hole)))
        TRY(claim_hole(pool, request, placement, &hole));
    struct span *span = placement->span = heap_carve(heap_of(hole), hole, start_in(hole, placement),
                                                     span_size(placement), placement->kind);
    span->arena = request->arena;
    pool_note_change(pool, span->range, span_start(span), span_end(span));
    pool_count_placed(pool, placement->claimed, span->size);
    return VMMEM_OK;
}

void pool_unplace(struct pool *pool, struct span *span) {
    ASSERT_POOL_LOCKED(pool);
    ASSERT(span->kind == SPAN_BLOCK || span->kind == SPAN_SLAB);
    uintptr_t start = span_start(span), end = span_end(span);
    pool->placed_bytes -= span->size;
    pool_note_change(pool, span->range, start, end);
    struct span *hole = heap_free(heap_of(span), span);
    pages_make_idle(&pool->pages, &hole->arena->idle, window_in(hole, start, end));
    pool_hole_changed(pool, hole);
}

/* ---- Compacting ---- */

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
