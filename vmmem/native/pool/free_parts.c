/* One live block keeps its whole page in use. The rest of that page, which is holes and the free
 * slots of slabs, can still go back to the system, one system page at a time. The page then counts
 * as reserved as before, because the pool may put blocks there without asking. */
#include "pool/pool.h"
#include "ranges/system_pages.h"

struct page_use {
    uintptr_t start, end;
    bool used[MOST_SYSTEM_PAGES]; /* for each granule */
};

static void mark_used(struct page_use *use, uintptr_t start, uintptr_t end) {
    for (start = align_down(max_size(start, use->start), GRANULE); start < min_size(end, use->end);
         start += GRANULE)
        use->used[(start - use->start) / GRANULE] = true;
}

/* A cached slot counts as used, because its thread may take it at any moment. */
static void mark_taken_slots(struct page_use *use, struct slab *slab) {
    for (size_t index = 1; index <= slab->slots; index++)
        if (load_relaxed(&slab->states[index]) < SLOT_FREE)
            mark_used(use, slab_slot_address(slab, index), slab_slot_address(slab, index + 1));
}

static size_t release_page_parts(struct pool *pool, struct range *range, size_t page) {
    struct page_use use = {.start = page_address(range, page),
                           .end = page_address(range, page + 1)};
    struct map_entry *last = pool_entry_at_or_before(pool, range, use.end - 1);
    const struct span *span = !last ? NULL : last->slot_size ? as_slab(last)->span : as_span(last);
    if (!span || used_end(span) <= use.start)
        return 0; /* The page has become idle. */
    while (span_start(span) > use.start)
        span = span->left;
    for (; span && span_start(span) < use.end; span = span->right) {
        if (span->kind == SPAN_SLAB && span->slab->taken < span->slab->slots)
            mark_taken_slots(&use, span->slab);
        else if (span->kind != SPAN_FREE)
            mark_used(&use, span_start(span), used_end(span));
    }
    return release_granules(range, page, use.used);
}

bool pool_release_free_parts(struct pool *pool, tick_count cutoff, size_t wanted,
                             size_t most_pages) {
    ASSERT_POOL_LOCKED(pool);
    if (!pool->pages.backend->properties.has_system_pages)
        return true;
    pool->note_round++;
    for_each_range(range, pool) {
        for (size_t left = range->pages_reached; left; left--) {
            size_t index = range->next_free_part;
            range->next_free_part = index + 1 < range->pages_reached ? index + 1 : 0;
            struct page *page = &range->pages[index];
            if (page->state != PAGE_RESIDENT || page->idle_run || !page->changed_at ||
                page->changed_at > cutoff)
                continue;
            page->changed_at = 0;
            size_t released = release_page_parts(pool, range, index);
            if (released)
                pool_forget_headroom(pool);
            wanted = saturating_sub(wanted, released);
            if (!wanted || !--most_pages)
                return false;
        }
    }
    /* More may change during the present tick, so that one cannot be marked as done. */
    if (cutoff == pool->pages.now)
        pool->last_change = 0;
    else
        pool->parts_released_up_to = cutoff;
    return true;
}
