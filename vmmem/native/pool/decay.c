/* What the decay thread does in a pool. Idle pages, free parts of pages and empty segments each
 * carry the tick at which they last changed, so a free never has to read a clock. */
#include "pool/pool.h"

/* The pages that one step gives back, which bounds how long it holds the lock. */
enum { STEP_PAGES = 8 };

/* Whatever changed at this tick or before has been left alone for DECAY_TICKS whole ticks. */
static tick_count cutoff_of(const struct pool *pool) {
    return saturating_sub(pool->pages.now, DECAY_TICKS + 1);
}

static void set_clock(struct pool *pool, tick_count now) {
    pool->pages.now = now;
    pool->note_round++;
}

void pool_tick(struct layer *layer) {
    struct pool *pool = as_pool(layer);
    ASSERT_POOL_LOCKED(pool);
    tick_count now = ++pool->pages.now;
    /* An idle thread's cached slots have waited already, so they are freed as if in the past. */
    set_clock(pool, max_size(cutoff_of(pool), 1));
    if (caches_take_back(pool, layer->allocator->decay.seconds))
        pool->parts_released_up_to = min_size(pool->parts_released_up_to, pool->pages.now - 1);
    set_clock(pool, now);
}

static bool has_free_parts(const struct pool *pool) {
    return pool->pages.backend->properties.has_system_pages &&
           pool->last_change > pool->parts_released_up_to;
}

size_t pool_decayable_bytes(struct layer *layer) {
    struct pool *pool = as_pool(layer);
    /* The idle pages of a segment that has a block cannot be given back. */
    bool has_pages = pool->pages.backend->paging ? pool->pages.idle > 0
                                                 : pool->pages.idle > pool->shared.idle.pages ||
                                                       !list_is_empty(&pool->empty_segments);
    return has_pages || has_free_parts(pool) || pool->shares.active ? pool_spare_bytes(pool) : 0;
}

bool pool_decay(struct layer *layer) {
    struct pool *pool = as_pool(layer);
    ASSERT_POOL_LOCKED(pool);
    tick_count cutoff = cutoff_of(pool);
    size_t before = pool->pages.resident;
    if (pool->pages.backend->paging)
        pages_decay(&pool->pages, cutoff, STEP_PAGES);
    else
        pool_trim_segments(pool, saturating_sub(pool->pages.idle, STEP_PAGES), cutoff);
    if (pool->pages.resident < before) {
        /* The spike is over, so it no longer says how far the pool should grow. */
        pool->peak_placed_bytes = min_size(pool->peak_placed_bytes, pool_reserved_bytes(pool));
        pool_forget_headroom(pool);
        if (!pool->pages.idle)
            pool_release_unused_addresses(pool);
        return true;
    }
    return has_free_parts(pool) && !pool_release_free_parts(pool, cutoff, SIZE_MAX, STEP_PAGES);
}
