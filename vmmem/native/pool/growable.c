/* Growable blocks, which keep their address as they change size.
 *
 * Such a block's span is whole pages, enough for its largest size. Only the pages under its present
 * size are in use. The rest of the span is its *room to grow*, whose pages are like those of a
 * shared hole: absent, or idle and there for anyone to take. So a block that grows where an earlier
 * one shrank or was freed finds its pages in place, and makes no call to the backend.
 *
 * These blocks have ranges of their own. Among the others, their room to grow would keep ordinary
 * blocks from the idle pages there, and a bundle could lie across the end of a block. */
#include "pool/cache_table.h"
#include "pool/pool.h"
#include "support/error.h"

/* A growable block has map cells only on the pages that it uses, and at its start. */
static void set_stride_cells(struct pool *pool, struct span *span, struct window pages,
                             struct map_entry *entry) {
    uintptr_t first = max_size(window_start(pages), span_start(span) + GRANULE);
    for (uintptr_t address = stride_start(first - 1) + MAP_STRIDE;
         address < page_address(pages.range, pages.end); address += MAP_STRIDE)
        address_map_set(pool->map, address, GRANULE, entry);
}

static void poison_pages(struct pool *pool, struct window pages) {
    struct range *range = pages.range;
    pool_poison(pool, window_start(pages), window_bytes(pages));
    if (POISONING)
        range->poisoned_bytes = max_size(range->poisoned_bytes, pages.end << range->page_shift);
}

static vmmem_status add_pages(struct pool *pool, struct request *request, struct span *span,
                              struct window added) {
    struct range *range = span->range;
    /* The block fills from its start, so only its last page can be sparse. While that is also its
     * first, the block may be too small for a huge page. */
    struct expectation expected = {
        .inner = {range, page_at(range, span_start(span)) + 1, page_at(range, span_end(span))},
        .huge = span->wants_huge_pages,
    };
    if (!pool_admits(pool, request, window_bytes(added)) ||
        !address_map_prepare(pool->map, window_start(added), window_bytes(added)))
        return VMMEM_OUT_OF_MEMORY;
    allocator_note_use(pool->layer.allocator);
    /* A claim that fails may leave an idle or a lost page there. */
    range->pages_reached = max_size(range->pages_reached, added.end);
    TRY(pool_claim_idle_first(pool, request, added, expected));
    poison_pages(pool, added);
    set_stride_cells(pool, span, added, &span->entry);
    pool->placed_bytes += window_bytes(added);
    pool->peak_placed_bytes = max_size(pool->peak_placed_bytes, pool->placed_bytes);
    return VMMEM_OK;
}

static void return_pages(struct pool *pool, struct span *span, struct window returned) {
    set_stride_cells(pool, span, returned, NULL);
    pool->placed_bytes -= window_bytes(returned);
    pages_make_idle(&pool->pages, &pool->shared.idle, returned);
}

static vmmem_status change_size(struct pool *pool, struct request *request, struct span *span,
                                size_t nbytes) {
    ASSERT(nbytes <= growable_max_nbytes(span));
    uintptr_t start = span_start(span);
    size_t former = span->requested;
    size_t had = pages_in_use(span).end, needs = page_at_or_after(span->range, start + nbytes);
    if (needs > had)
        TRY(add_pages(pool, request, span, (struct window){span->range, had, needs}));
    else if (needs < had)
        return_pages(pool, span, (struct window){span->range, needs, had});
    span->requested = nbytes;
    count_resize(&pool->layer.stats, former, nbytes);
    if (nbytes)
        pool_note_change(pool, span->range, start + nbytes - 1, start + nbytes);
    if (nbytes > former) {
        pool_unpoison(pool, start + former, nbytes - former);
    } else {
        pool_poison(pool, start + nbytes, former - nbytes);
        pool_note_freed(pool, former - nbytes);
    }
    return VMMEM_OK;
}

/* ---- Addresses ---- */

static vmmem_status find_addresses(struct pool *pool, const struct placement *placement,
                                   struct span **hole, uintptr_t *start) {
    if (!pool->growables && !(pool->growables = arena_new(pool, NULL, NULL)))
        return VMMEM_OUT_OF_MEMORY;
    struct window reached;
    do {
        if (!(*hole = pool_find_hole(pool->growables, placement)))
            TRY(pool_add_range(pool, pool->growables, placement, hole));
        struct range *range = (*hole)->range;
        *start = align_up(span_start(*hole), placement->alignment);
        if (!heap_prepare(heap_of(*hole)) || !address_map_prepare(pool->map, *start, GRANULE))
            return VMMEM_OUT_OF_MEMORY;
        reached =
            overlap(pages_touched(range, *start, *start + placement->size), reached_pages(range));
    } while (pool_exclude_lost_page(pool, *hole, reached));
    return VMMEM_OK;
}

vmmem_status pool_take_growable(struct pool *pool, struct request *request, bool wants_huge_pages,
                                void **ptr) {
    ASSERT_POOL_LOCKED(pool);
    ASSERT(pool->pages.backend->paging && request->arena == &pool->shared);
    if (pool_is_asleep(pool))
        return VMMEM_OUT_OF_MEMORY;
    struct placement placement = {
        .size = align_up(max_size(request->max_nbytes, 1), pool_page_size(pool)),
        .alignment = max_size(request->alignment, pool_page_size(pool)),
    };
    struct span *hole;
    uintptr_t start;
    TRY(find_addresses(pool, &placement, &hole, &start));
    struct span *span = heap_carve(heap_of(hole), hole, start, placement.size, SPAN_BLOCK);
    span->entry.owner = pool->layer.allocator;
    span->entry.exempt = false;
    span->requested = span->offset = 0;
    span->wants_huge_pages = wants_huge_pages;
    span->zeroes_growth = request->zero;
    span->beyond_max = (uint32_t)(span->size - request->max_nbytes);
    vmmem_status status = change_size(pool, request, span, request->nbytes);
    if (status != VMMEM_OK) {
        heap_free(heap_of(span), span);
        return status;
    }
    address_map_set(pool->map, start, GRANULE, &span->entry);
    count_alloc(&pool->layer.stats, 0);
    *ptr = (void *)start;
    return VMMEM_OK;
}

NOINLINE void pool_free_growable(struct pool *pool, struct span *span) {
    ASSERT_POOL_LOCKED(pool);
    change_size(pool, NULL, span, 0);
    count_free(&pool->layer.stats, 0);
    address_map_set(pool->map, span_start(span), GRANULE, NULL);
    heap_free(heap_of(span), span);
}

vmmem_status pool_set_size(struct layer *layer, struct request *request, void *ptr) {
    struct pool *pool = as_pool(layer);
    ASSERT_POOL_LOCKED(pool);
    struct span *span = as_span(address_map_get(pool->map, (uintptr_t)ptr));
    ASSERT(span->entry.owner == layer->allocator && is_growable(span));
    struct thread_cache *cache = cache_of_this_thread(pool);
    if (cache)
        cache_merge_counters(pool, cache);
    vmmem_status status = change_size(pool, request, span, request->nbytes);
    pool_enforce_cache_limit(pool);
    return status;
}
