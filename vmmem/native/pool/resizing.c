/* Changing the size of a large block. It stays where it is if it can. Otherwise its pages move to
 * new addresses, and only the bytes on pages that it shares with a neighbour are copied. */
#include "pool/cache_table.h"
#include "pool/pool.h"
#include "support/zero_bytes.h"

static bool grow_in_place(struct pool *pool, struct span *span, size_t size) {
    struct span *hole = span->right;
    uintptr_t end = span_start(span) + size;
    if (!hole || hole->kind != SPAN_FREE || span_end(hole) < end)
        return false;
    size_t more = size - span->size;
    struct window added = window_in(hole, span_end(span), end);
    if (!address_map_prepare(pool->map, span_end(span), more) ||
        !pool_claim_window(
            pool, added, more,
            pool_expectation(span->range, span_start(span), size, span->wants_huge_pages)))
        return false;
    heap_grow(heap_of(span), span, end);
    pool_count_placed(pool, added, more);
    return true;
}

static bool resize_in_place(struct pool *pool, struct span *span, size_t size) {
    if (zone_for(size) != span->range->zone)
        return false;
    if (size > span->size)
        return grow_in_place(pool, span, size);
    if (size < span->size)
        pool_unplace(pool, heap_split(heap_of(span), span, span_start(span) + size));
    return true;
}

/* ---- Moving ---- */

/* The pages on which there is no other block. */
static struct window own_pages(const struct span *span) {
    struct span freed = *span; /* the hole that freeing it would leave */
    if (span->left && span->left->kind == SPAN_FREE) {
        freed.entry.start = span_start(span->left);
        freed.size += span->left->size;
    }
    if (span->right && span->right->kind == SPAN_FREE)
        freed.size += span->right->size;
    return window_in(&freed, span_start(span), span_end(span));
}

/* Brings all of `target` into use. The pages of `source` move to it, after the first `skipped`. */
static bool fill_target(struct pool *pool, struct window source, struct window target,
                        size_t skipped, size_t more, struct expectation expected) {
    struct window head = {target.range, target.first, target.first + skipped};
    struct window moved = {target.range, head.end, head.end + window_pages(source)};
    struct window tail = {target.range, moved.end, target.end};
    if (!pool_claim_window(pool, tail, more, expected))
        return false;
    if (pool_claim_window(pool, head, more, expected)) {
        if (pages_move_in_use(&pool->pages, source, moved))
            return true;
        pages_make_idle(&pool->pages, &pool->shared.idle, head);
    }
    pages_make_idle(&pool->pages, &pool->shared.idle, tail);
    return false;
}

static void copy_shared_pages(const struct span *span, struct window moved, uintptr_t new_start) {
    uintptr_t start = block_start(span), end = start + span->requested;
    uintptr_t shift = new_start - span_start(span);
    uintptr_t moved_end = window_start(moved) + window_bytes(moved);
    copy_sparsely(start + shift, start, saturating_sub(window_start(moved), start));
    copy_sparsely(moved_end + shift, moved_end, saturating_sub(end, moved_end));
}

/* The new span starts as far into a page as the old one, so that whole pages can move. */
static struct span *grow_by_moving(struct pool *pool, struct span *span, size_t size) {
    struct window source = own_pages(span);
    size_t page = pool_page_size(pool), lead = span_start(span) % page, more = size - span->size;
    if (!pool->pages.backend->properties.has_system_pages || !window_pages(source) ||
        zone_for(size) != ZONE_LARGE)
        return NULL;
    struct placement room = {.size = align_up(lead + size, page), .alignment = page};
    struct heap *heap = &pool->shared.heaps[ZONE_LARGE];
    struct span *hole = heap_find(heap, room.size, page);
    if (!hole && pool_add_range(pool, &pool->shared, &room, &hole) != VMMEM_OK)
        return NULL;
    uintptr_t start = align_up(span_start(hole), page) + lead;
    struct window target = window_in(hole, start, start + size);
    if (!heap_prepare(heap) || !address_map_prepare(pool->map, start, size))
        return NULL;

    /* Whole pages are copied if a move has to be undone. */
    pool_count_placed(pool, target, 0);
    pool_unpoison(pool, window_start(source), window_bytes(source));
    pool_unpoison(pool, window_start(target), window_bytes(target));
    bool filled =
        fill_target(pool, source, target, source.first - page_at(span->range, span_start(span)),
                    more, pool_expectation(hole->range, start, size, span->wants_huge_pages));
    if (filled)
        copy_shared_pages(span, source, start);
    pool_poison(pool, window_start(source), window_bytes(source));
    pool_poison(pool, window_start(target), window_bytes(target));
    if (!filled)
        return NULL;

    struct span *moved = heap_carve(heap, hole, start, size, SPAN_BLOCK);
    moved->entry.owner = span->entry.owner;
    moved->entry.exempt = span->entry.exempt;
    moved->offset = span->offset;
    moved->wants_huge_pages = span->wants_huge_pages;
    pool_count_placed(pool, target, more);
    pool_note_change(pool, span->range, span_start(span), span_end(span));
    heap_free(heap_of(span), span); /* The pages that this would make idle have gone. */
    return moved;
}

/* ---- The layer's operation ---- */

void *pool_resize(struct layer *layer, void *ptr, size_t nbytes) {
    struct pool *pool = as_pool(layer);
    ASSERT_POOL_LOCKED(pool);
    struct map_entry *entry = address_map_get(pool->map, (uintptr_t)ptr);
    ASSERT(entry && entry->owner == layer->allocator);
    if (entry->slot_size || nbytes <= SMALL_MAX || is_growable(as_span(entry)))
        return NULL;
    struct span *span = as_span(entry), *resized = span;
    ASSERT(span->arena == &pool->shared && block_start(span) == (uintptr_t)ptr);
    size_t former = span->requested, size = align_up(span->offset + nbytes, GRANULE);
    size_t former_size = span->size;
    bool grows = size > former_size;
    struct request request = {.exempt = entry->exempt};
    if (!heap_prepare(heap_of(span)) || (grows && !pool_admits(pool, &request, size - former_size)))
        return NULL;

    pool_set_map_cells(pool, span, NULL);
    if (!resize_in_place(pool, span, size))
        resized = grows ? grow_by_moving(pool, span, size) : NULL;
    if (resized) {
        struct thread_cache *cache = cache_of_this_thread(pool);
        if (cache)
            cache_merge_counters(pool, cache);
        count_free(&layer->stats, former);
        count_alloc(&layer->stats, nbytes);
        layer->allocator->exempt_bytes += request.exempt ? size - former_size : 0;
        layer->allocator->exempt_live_bytes += request.exempt ? nbytes - former : 0;
        pool_poison(pool, (uintptr_t)ptr, former);
        span = resized;
        span->requested = nbytes;
        pool_note_change(pool, span->range, span_start(span), span_end(span));
        pool_note_freed(pool, saturating_sub(former, nbytes));
    }
    pool_set_map_cells(pool, span, &span->entry);
    pool_unpoison(pool, block_start(span), span->requested);
    pool_enforce_cache_limit(pool);
    return resized ? (void *)block_start(resized) : NULL;
}
