/* Arenas for streams. Work on one stream runs in order, so a stream can reuse what it freed at
 * once, while any other stream must wait. The pool keeps such memory apart, in an arena for that
 * stream. It knows nothing of streams itself: the layer above says when an arena can be settled. */
#include "pool/pool.h"

void arena_init(struct pool *pool, struct arena *arena) {
    idle_list_init(&arena->idle, arena->graph_memory ? &pool->pages.withheld : &pool->pages.idle);
    slab_lists_init(&arena->slabs, SIZE_MAX);
    for (unsigned zone = 0; zone < ZONE_COUNT; zone++)
        heap_init(&arena->heaps[zone], arena == &pool->shared ? NULL : &pool->shared);
    list_append(&pool->arenas, &arena->link);
}

struct arena *arena_new(struct pool *pool, void *stream, vmmem_graph_memory *memory) {
    struct arena *arena = calloc(1, sizeof *arena);
    if (!arena)
        return NULL;
    arena->stream = stream;
    arena->graph_memory = memory;
    arena_init(pool, arena);
    return arena;
}

struct arena *pool_open_arena(struct layer *layer, void *stream, vmmem_graph_memory *memory) {
    ASSERT_LOCKED(layer->allocator);
    as_pool(layer)->lends = true;
    return arena_new(as_pool(layer), stream, memory);
}

size_t pool_arena_idle_bytes(struct layer *layer, const struct arena *arena) {
    return arena->idle.pages << as_pool(layer)->page_shift;
}

/* Only the shared arena's pages are ever given back, so the others' bundles can stay split. */
void pool_join_bundles(struct pool *pool, const struct span *hole, struct window pages) {
    struct window with_neighbours = {pages.range, saturating_sub(pages.first, 2), pages.end + 2};
    if (pool->pages.backend->largest_bundle && hole->arena == &pool->shared)
        pages_join_bundles(overlap(with_neighbours, whole_pages(hole)));
}

static void share_hole(struct pool *pool, struct span *span) {
    struct idle_list *idle = &pool->shared.idle;
    uintptr_t start = span_start(span), end = span_end(span);
    struct window inner = whole_pages(span);
    span->arena = &pool->shared;
    struct span *merged = heap_free(heap_of(span), span);
    pool_hole_changed(pool, merged);
    /* The pages wholly inside the span were idle already. A page at either end may be partly in a
     * shared hole, and so becomes idle only now that the two holes are one. */
    struct window all = window_in(merged, start, end);
    if (window_pages(inner)) {
        pages_make_idle(&pool->pages, idle, (struct window){all.range, all.first, inner.first});
        pages_make_idle(&pool->pages, idle, (struct window){all.range, inner.end, all.end});
    } else {
        pages_make_idle(&pool->pages, idle, all);
    }
    pool_join_bundles(pool, merged, all);
}

static void stop_growing(struct pool *pool, struct arena *arena) {
    for_each_range(range, pool) {
        range->grower = range->grower == arena ? NULL : range->grower;
    }
    for (unsigned zone = 0; zone < ZONE_COUNT; zone++)
        arena->borrowed_bytes[zone] = 0;
}

void pool_settle_arena(struct layer *layer, struct arena *arena) {
    struct pool *pool = as_pool(layer);
    ASSERT_POOL_LOCKED(pool);
    ASSERT(arena != &pool->shared);
    if (!arena->heaps[ZONE_SMALL].occupied_levels && !arena->heaps[ZONE_LARGE].occupied_levels)
        return;
    idle_list_merge(&arena->idle, &pool->shared.idle);
    for (unsigned zone = 0; zone < ZONE_COUNT; zone++)
        for (struct span *span; (span = heap_take_any(&arena->heaps[zone]));)
            share_hole(pool, span);
    stop_growing(pool, arena);
    pool_enforce_cache_limit(pool);
}

void pool_close_arena(struct layer *layer, struct arena *arena) {
    ASSERT_LOCKED(layer->allocator);
    ASSERT(!arena->idle.pages);
    for (unsigned zone = 0; zone < ZONE_COUNT; zone++) {
        ASSERT(!arena->heaps[zone].occupied_levels);
        heap_drop_spares(&arena->heaps[zone]);
    }
    stop_growing(as_pool(layer), arena);
    list_remove(&arena->link);
    free(arena);
}
