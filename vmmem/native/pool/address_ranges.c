/* Adding ranges to a pool, and removing them again. */
#include "pool/pool.h"
#include "ranges/sleeping_pages.h"
#include "support/error.h"

/* The size of each zone's first range. Each later one doubles the zone, if the backend agrees. */
static const size_t first_range_bytes[ZONE_COUNT] = {[ZONE_SMALL] = GIB, [ZONE_LARGE] = 16 * GIB};

static void destroy_range(struct backend *backend, struct deferred_call *call) {
    range_destroy(backend, container_of(call, struct range, disposal));
}

void pool_dispose_of_range(struct pool *pool, struct range *range) {
    allocator_defer(pool->layer.allocator, &range->disposal, destroy_range);
}

struct span *pool_enter_range(struct pool *pool, struct arena *arena, enum zone zone,
                              struct range *range) {
    ASSERT_POOL_LOCKED(pool);
    range->zone = zone;
    range->in_pool = (struct tree_node){.start = range->base, .nbytes = range->size};
    list_init(&range->in_empty_segments);
    if (heap_prepare(&arena->heaps[zone]) &&
        address_tree_add(&pool->ranges, &range->in_pool) == TREE_ADDED)
        return heap_add_range(&arena->heaps[zone], arena, range);
    pool_dispose_of_range(pool, range);
    return NULL;
}

NOINLINE vmmem_status pool_add_range(struct pool *pool, const struct arena *arena,
                                     const struct placement *placement, struct span **hole) {
    enum zone zone = zone_for(placement->size);
    /* A range starts on a page, so only a larger alignment than that needs extra room. */
    size_t needed = placement->size + saturating_sub(placement->alignment, pool_page_size(pool));
    size_t zone_bytes = 0;
    for_each_range(range, pool) {
        bool is_another_streams = range->grower && range->grower != arena;
        bool is_alike = range->zone == zone && range->holds_growables == (arena == pool->growables);
        zone_bytes += is_alike && !is_another_streams ? range->size : 0;
    }
    struct range *range;
    TRY(range_create(pool->pages.backend, needed, max_size(zone_bytes, first_range_bytes[zone]),
                     &range));
    range->holds_growables = arena == pool->growables;
    *hole = pool_enter_range(pool, pool_home_of(pool, range), zone, range);
    return *hole ? VMMEM_OK : VMMEM_OUT_OF_MEMORY;
}

void pool_remove_range(struct pool *pool, struct range *range) {
    ASSERT_POOL_LOCKED(pool);
    heap_remove_range(&pool_home_of(pool, range)->heaps[range->zone], range);
    address_tree_remove(&pool->ranges, &range->in_pool);
    list_remove(&range->in_empty_segments);
    range_drop_saved(range);
    pool_unpoison(pool, range->base, range->poisoned_bytes);
    pool_dispose_of_range(pool, range);
}

/* Drops what the backend and the address map still keep for the holes that no stream has. Returns
 * whether the range then has neither blocks nor memory. */
static bool clean_holes(struct pool *pool, struct range *range) {
    bool empty = true;
    for (struct span *span = range->first; span; span = span->right) {
        bool shared_hole = span->kind == SPAN_FREE && span->arena == pool_home_of(pool, range);
        empty &= shared_hole || span->kind == SPAN_LOST;
        if (!shared_hole || !window_pages(whole_pages(span)))
            continue;
        pages_clear_tags(&pool->pages, whole_pages(span));
        address_map_trim(pool->map, span_start(span), span->size);
    }
    for (size_t page = 0; empty && page < page_at(range, range->base + range->size); page++)
        empty = range->pages[page].state != PAGE_RESIDENT && !range->tags[page];
    return empty;
}

void pool_release_unused_addresses(struct pool *pool) {
    ASSERT_POOL_LOCKED(pool);
    for_each_range(range, pool) {
        if (clean_holes(pool, range))
            pool_remove_range(pool, range);
    }
    for (unsigned zone = 0; zone < ZONE_COUNT; zone++)
        heap_drop_spares(&pool->shared.heaps[zone]);
    pool->peak_placed_bytes = pool->placed_bytes;
}

static void shorten_range(struct pool *pool, struct range *range) {
    struct span *last = range->last;
    if (last->kind != SPAN_FREE || last->arena != &pool->shared)
        return;
    struct window unused = whole_pages(last);
    size_t kept = unused.end;
    while (kept > max_size(unused.first, 1) && range->pages[kept - 1].state == PAGE_ABSENT &&
           !range->tags[kept - 1])
        kept--;
    if (kept == unused.end)
        return;
    uintptr_t end = page_address(range, kept);
    pool_unpoison(pool, end, saturating_sub(range->base + range->poisoned_bytes, end));
    heap_shorten_last_hole(heap_of(last), last, end);
    range_shorten(pool->pages.backend, range, kept);
}

void pool_shorten_ranges(struct layer *layer) {
    struct pool *pool = as_pool(layer);
    ASSERT_POOL_LOCKED(pool);
    ASSERT(pool->pages.backend->properties.has_system_pages);
    for_each_range(range, pool) {
        shorten_range(pool, range);
    }
}
