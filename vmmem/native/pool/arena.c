/* Arenas for streams. Work on one stream runs in order, so a stream can reuse what it freed at
 * once, while any other stream must wait. The pool keeps such memory apart, in an arena for that
 * stream. It knows nothing of streams itself: the layer above says when an arena can be settled. */
#include "pool/pool.h"

void arena_init(struct pool *pool, struct arena *arena) {
    idle_list_init(&arena->idle);
    slab_lists_init(&arena->slabs, SIZE_MAX);
    for (unsigned zone = 0; zone < ZONE_COUNT; zone++)
        heap_init(&arena->heaps[zone]);
    list_append(&pool->arenas, &arena->link);
}

static void move_span(struct pool *pool, struct span *span, struct arena *to) {
    uintptr_t start = span_start(span), end = span_end(span);
    struct window inner = whole_pages(span);
    span->arena = to;
    struct span *merged = heap_free(heap_of(span), span);
    pool_hole_changed(pool, merged);
    /* The pages wholly inside the span were idle already. A page at either end may be partly in a
     * hole that `to` had before, and so becomes idle only now that the two holes are one. */
    struct window all = window_in(merged, start, end);
    if (!window_pages(inner)) {
        pages_make_idle(&pool->pages, &to->idle, all);
        return;
    }
    pages_make_idle(&pool->pages, &to->idle, (struct window){all.range, all.first, inner.first});
    pages_make_idle(&pool->pages, &to->idle, (struct window){all.range, inner.end, all.end});
}

void arena_merge(struct pool *pool, struct arena *from, struct arena *to) {
    ASSERT_POOL_LOCKED(pool);
    ASSERT(from != to);
    idle_list_merge(&from->idle, &to->idle);
    for (unsigned zone = 0; zone < ZONE_COUNT; zone++)
        for (struct span *span; (span = heap_take_any(&from->heaps[zone]));)
            move_span(pool, span, to);
}

struct arena *pool_open_arena(struct layer *layer) {
    ASSERT_LOCKED(layer->allocator);
    struct arena *arena = malloc(sizeof *arena);
    if (arena)
        arena_init(as_pool(layer), arena);
    return arena;
}

void pool_settle_arena(struct layer *layer, struct arena *arena) {
    struct pool *pool = as_pool(layer);
    arena_merge(pool, arena, &pool->shared);
    pool_enforce_cache_limit(pool);
}

void pool_close_arena(struct layer *layer, struct arena *arena) {
    ASSERT_LOCKED(layer->allocator);
    ASSERT(!arena->idle.pages);
    for (unsigned zone = 0; zone < ZONE_COUNT; zone++) {
        ASSERT(!arena->heaps[zone].occupied_levels);
        heap_drop_spares(&arena->heaps[zone]);
    }
    list_remove(&arena->link);
    free(arena);
}
