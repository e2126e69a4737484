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

/* A small block that lands in an idle bundle keeps all of it in use. So a bundle is at most these
 * fractions of the block that it is made for, and of all the memory that the pool could have. */
enum { BUNDLE_SHARE_OF_BLOCK = 4, BUNDLE_SHARE_OF_POOL = 512 };

/* ---- Choosing a hole ---- */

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

/* For two holes where a span brings as many pages into use. Its own zone comes first, since leaving
 * that would gain nothing. Then come the fewest moves, and then the closest fit. */
static bool is_better(const struct span *hole, const struct span *other,
                      const struct placement *placement) {
    if (hole->range->zone != other->range->zone)
        return hole->range->zone == zone_for(placement->size);
    size_t absent = pages_count_absent(window_for(hole, placement));
    size_t others = pages_count_absent(window_for(other, placement));
    return absent != others ? absent < others : hole->size < other->size;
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
            if (pages < fewest || (pages == fewest && is_better(span, best, placement)))
                best = span, fewest = pages;
        }
    }
    return best;
}

/* Stores a hole that fits, adding a range or a segment if there is none. */
static vmmem_status choose_hole(struct pool *pool, struct request *request,
                                struct placement *placement, struct span **hole) {
    struct arena *arena = request->arena;
    if (request->effort == EFFORT_LAST)
        *hole = find_hole_needing_fewest_pages(pool, arena, placement);
    else if (arena == &pool->shared)
        *hole = pool_find_hole(arena, placement);
    else
        TRY(pool_choose_for_stream(pool, request, placement, hole));
    if (!*hole && request->effort == EFFORT_WARM)
        return VMMEM_OUT_OF_MEMORY;
    if (!*hole)
        TRY(pool->pages.backend->paging ? pool_add_range(pool, arena, placement, hole)
                                        : pool_add_segment(pool, request, arena, placement, hole));
    fit_to(*hole, placement);
    return VMMEM_OK;
}

/* ---- Placing ---- */

/* Allocates the records that the span will need, so that nothing can fail once it has its pages. */
static bool prepare_records(struct pool *pool, struct span *hole, uintptr_t start, size_t size) {
    return heap_prepare(heap_of(hole)) && address_map_prepare(pool->map, start, size);
}

bool pool_exclude_lost_page(struct pool *pool, struct span *hole, struct window window) {
    size_t page = pages_find_lost(window);
    if (page == window.end)
        return false;
    pool_carve(pool, hole, page_address(window.range, page), pool_page_size(pool), SPAN_LOST);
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

/* Knowing the backend's room in advance lets a full device be treated like a limit, and spares a
 * request that cannot fit from taking all that is left. */
size_t pool_most_pages(const struct pool *pool) {
    struct backend *backend = pool->pages.backend;
    if (!backend->paging || !backend->paging->room)
        return pool_page_limit(pool);
    size_t room = min_size(backend->paging->room(backend), pool->layer.allocator->capacity);
    return min_size(pool_page_limit(pool), pool_pages_in(pool, pool_reserved_bytes(pool) + room));
}

size_t pool_bundle_pages(const struct pool *pool, size_t size, size_t most_pages) {
    size_t nbytes = min_size(pool->pages.backend->largest_bundle, size / BUNDLE_SHARE_OF_BLOCK);
    return min_size(pool_pages_in(pool, nbytes), most_pages / BUNDLE_SHARE_OF_POOL);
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

vmmem_status pool_claim_part(struct pool *pool, struct request *request, struct span *hole,
                             struct part part, const struct placement *placement, bool *lost) {
    struct window window = window_in(hole, part.start, part.end);
    size_t absent = pages_count_absent(window), resident_before = pool->pages.resident;
    struct claim claim = claim_for(pool, request, placement->size);
    *lost = false;
    request->over_limit = pages_needed(pool, window) > claim.limit;
    if (request->over_limit || !prepare_records(pool, hole, part.start, part.end - part.start) ||
        (absent && request->effort == EFFORT_WARM))
        return VMMEM_OUT_OF_MEMORY;
    claim.fill = placement->fill;
    claim.expected = pool_expectation(hole->range, part.span_start, span_size(placement),
                                      placement->wants_huge_pages);
    if (absent) {
        claim.limit = pool_most_pages(pool);
        claim.bundle_pages = pool_bundle_pages(pool, placement->size, claim.limit);
    }
    vmmem_status status = pages_claim(&pool->pages, &hole->arena->idle, window, &claim);
    if (status == VMMEM_OK) {
        make_up_for_growth(pool, resident_before, claim.allowance);
        return VMMEM_OK;
    }
    request->over_limit = pool->pages.resident + pages_count_absent(window) > pool_page_limit(pool);
    pool_join_bundles(pool, hole, window);
    *lost = pool_exclude_lost_page(pool, hole, window);
    return status;
}

/* The general case: chooses a hole, and fills its absent pages. */
static NOINLINE vmmem_status claim_hole(struct pool *pool, struct request *request,
                                        struct placement *placement, struct span **hole) {
    TRY(choose_hole(pool, request, placement, hole));
    /* Before growing past the allowance, see whether cached slots are all that keeps pages in use.
     */
    size_t allowance = page_allowance(pool, request, placement->size);
    if (pages_needed(pool, placement->claimed) > max_size(allowance, pool->pages.resident) &&
        cache_drain_own(pool))
        TRY(choose_hole(pool, request, placement, hole));

    for (bool lost;;) {
        uintptr_t start = start_in(*hole, placement);
        struct part whole = {start, start + span_size(placement), start};
        vmmem_status status = pool_claim_part(pool, request, *hole, whole, placement, &lost);
        if (status == VMMEM_OK && (*hole)->arena != request->arena)
            pool_note_borrowing(request->arena, *hole, placement->size);
        if (!lost)
            return status;
        TRY(choose_hole(pool, request, placement, hole));
    }
}

/* The common case: the best hole already has idle pages under the whole span. */
static bool claim_warm_hole(struct pool *pool, struct arena *arena, struct placement *placement,
                            struct span **hole) {
    *hole = pool_find_hole(arena, placement);
    if (unlikely(!*hole || (*hole)->size < placement->size || placement->fill != FILL_ANY))
        return false;
    if (unlikely(arena != &pool->shared) && pool_prefers_to_borrow(pool, *hole, placement))
        return false;
    fit_to(*hole, placement);
    struct expectation expected = expectation_in(*hole, placement);
    return prepare_records(pool, *hole, start_in(*hole, placement), span_size(placement)) &&
           pages_claim_if_idle(&pool->pages, &arena->idle, placement->claimed, &expected);
}

/* For a request that names its address, which must be free in its arena. */
static NOINLINE vmmem_status claim_address(struct pool *pool, struct request *request,
                                           struct placement *placement, struct span **hole) {
    struct part whole = {request->address, request->address + placement->size, request->address};
    struct tree_node *node = address_tree_find(&pool->ranges, whole.start);
    if (!node || !is_aligned(whole.start, GRANULE))
        return VMMEM_INVALID_POINTER;
    for (*hole = container_of(node, struct range, in_pool)->first; span_end(*hole) <= whole.start;)
        *hole = (*hole)->right;
    if ((*hole)->kind != SPAN_FREE || (*hole)->arena != request->arena ||
        whole.end > span_end(*hole))
        return VMMEM_INVALID_POINTER;
    bool lost;
    placement->claimed = window_in(*hole, whole.start, whole.end);
    return pool_claim_part(pool, request, *hole, whole, placement, &lost);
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

vmmem_status pool_claim_idle_first(struct pool *pool, struct request *request, struct window window,
                                   struct expectation expected) {
    struct claim claim = {
        .limit = pool_page_limit(pool), .expected = expected, .skips_reviews = true};
    size_t absent = pages_count_absent(window);
    request->over_limit = pages_needed(pool, window) > claim.limit;
    if (request->over_limit || (absent && request->effort == EFFORT_WARM))
        return VMMEM_OUT_OF_MEMORY;
    if (absent > pool->shared.idle.pages)
        claim.limit = pool_most_pages(pool);
    vmmem_status status = pages_claim(&pool->pages, &pool->shared.idle, window, &claim);
    request->over_limit = pool->pages.resident + pages_count_absent(window) > pool_page_limit(pool);
    return status;
}

bool pool_admits(struct pool *pool, struct request *request, size_t more) {
    const vmmem_allocator *allocator = pool->layer.allocator;
    if (pool_is_asleep(pool) && !request->wakes)
        return false;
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
    if (unlikely(request->address))
        TRY(claim_address(pool, request, placement, &hole));
    else if (unlikely(!claim_warm_hole(pool, request->arena, placement, &hole)))
        TRY(claim_hole(pool, request, placement, &hole));
    uintptr_t start = unlikely(request->address) ? request->address : start_in(hole, placement);
    struct span *span = placement->span =
        pool_carve(pool, hole, start, span_size(placement), placement->kind);
    span->arena = request->arena;
    pool_note_change(pool, span->range, span_start(span), span_end(span));
    pool_count_placed(pool, pages_touched(span->range, start, span_end(span)), span->size);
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
    if (!all_idle.size || !pool->pages.backend->paging || pool_is_asleep(pool))
        return 0;
    struct span *hole = pool_find_hole(&pool->shared, &all_idle);
    if (!hole && pool_add_range(pool, &pool->shared, &all_idle, &hole) != VMMEM_OK)
        return 0;
    size_t moved = pages_gather(&pool->pages, window_for(hole, &all_idle));
    pool_join_bundles(pool, hole, window_for(hole, &all_idle));
    return moved;
}
