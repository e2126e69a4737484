/* The pool's operations as a layer, other than those on single blocks. */
#include "pool/pool.h"

#include "pool/cache_table.h"
#include "support/os.h"

static bool pool_init(struct layer *layer) {
    struct pool *pool = as_pool(layer);
    struct backend *backend = layer->allocator->backend;
    const struct backend_properties *properties = &backend->properties;
    ASSERT(!layer->inner);
    ASSERT(is_power_of_two(backend->page_size) && backend->page_size >= GRANULE);
    pool->map = properties->unique_addresses ? &process_map : address_map_create();
    if (!pool->map)
        return false;
    /* A thread cache finds a block through process_map, and reuses it with no thought of streams.
     */
    bool plain_host_memory = properties->unique_addresses && properties->host_only;
    pool->supports_caches = plain_host_memory && os_has_global_barrier();
    pool->poisons = pool->staggers = plain_host_memory;
    pool->page_shift = floor_log2(backend->page_size);
    pool->pages =
        (struct page_store){.backend = backend, .shared_idle = &pool->shared.idle, .now = 1};
    pool_forget_headroom(pool);
    address_tree_init(&pool->ranges);
    list_init(&pool->empty_segments);
    list_init(&pool->caches);
    list_init(&pool->arenas);
    arena_init(pool, &pool->shared);
    return true;
}

static void pool_destroy(struct layer *layer) {
    struct pool *pool = as_pool(layer);
    ASSERT(list_is_empty(&pool->ranges.nodes));
    caches_disown(pool);
    if (pool->growables)
        heap_drop_spares(&pool->growables->heaps[ZONE_LARGE]);
    free(pool->growables);
    if (pool->map != &process_map)
        address_map_destroy(pool->map);
}

/* ---- Counters ---- */

static void pool_read_stats(struct layer *layer, vmmem_stats *stats) {
    struct pool *pool = as_pool(layer);
    caches_add_stats(pool, stats);
    stats->reserved_bytes = pool_reserved_bytes(pool);
    stats->peak_reserved_bytes = pool->pages.peak_resident << pool->page_shift;
    stats->backend_allocs = pool->pages.commits;
    stats->page_moves = pool->pages.moves;
}

static void pool_reset_peaks(struct layer *layer) {
    struct pool *pool = as_pool(layer);
    caches_stop(pool); /* which also resets each thread's own peak */
    caches_resume(pool);
    pool->pages.peak_resident = pool->pages.resident - pool->pages.sleeping;
}

/* ---- Idle memory ---- */

NOINLINE void pool_trim(struct pool *pool, size_t keep) {
    ASSERT_POOL_LOCKED(pool);
    pool_forget_headroom(pool);
    if (pool->pages.backend->paging)
        pages_trim(&pool->pages, keep);
    else
        pool_trim_segments(pool, keep, pool->pages.now);
}

NOINLINE void pool_flush_caches(struct pool *pool) {
    caches_stop(pool);
    caches_flush(pool);
    caches_resume(pool);
    pool_enforce_cache_limit(pool);
}

static void pool_shrink(struct layer *layer, size_t reserved) {
    struct pool *pool = as_pool(layer);
    pool_flush_caches(pool);
    size_t in_use = pool->pages.resident - pool->pages.idle;
    pool_trim(pool, saturating_sub(pool_pages_in(pool, reserved), in_use));
    if (reserved)
        return;
    pool_release_free_parts(pool, pool->pages.now, SIZE_MAX, SIZE_MAX);
    pool_release_unused_addresses(pool);
}

static size_t pool_compact(struct layer *layer) {
    struct pool *pool = as_pool(layer);
    pool_flush_caches(pool);
    return pool_gather_idle(pool) << pool->page_shift;
}

/* A page whose free parts are in two arenas becomes idle only when they are settled. */
static bool pool_wants_blocks_back(struct layer *layer) {
    struct pool *pool = as_pool(layer);
    size_t in_use = pool_pages_in(pool, pool->placed_bytes + pool_page_size(pool) - 1);
    size_t could_be_idle = pool->lends
                               ? saturating_sub(pool->pages.resident - pool->pages.withheld, in_use)
                               : pool->pages.idle;
    return could_be_idle > pool_idle_pages_allowed(pool);
}

static bool pool_holds_addresses(struct layer *layer) {
    return !list_is_empty(&as_pool(layer)->ranges.nodes);
}

static void mark_pages_forked(struct pool *pool) {
    for_each_range(range, pool) {
        for (const struct span *span = range->first; span; span = span->right)
            if (span->kind != SPAN_FREE)
                pages_mark_forked(pages_in_use(span));
    }
}

/* The child gets the live blocks, but neither the idle pages nor the other threads' caches. */
static void pool_at_fork(struct layer *layer, enum fork_phase phase) {
    struct pool *pool = as_pool(layer);
    bool copied = pool->pages.backend->properties.copied_on_fork;
    if (phase == FORK_PREPARE) {
        caches_stop(pool);
        if (copied) {
            pages_exclude_from_fork(&pool->pages);
            mark_pages_forked(pool);
        }
        return;
    }
    if (copied)
        pages_resume_after_fork(&pool->pages);
    if (phase == FORK_CHILD)
        caches_abandon_others(pool);
    if (phase == FORK_CHILD && copied)
        pool_trim(pool, 0);
    caches_resume(pool);
}

const struct layer_ops pool_layer = {
    .size = sizeof(struct pool),
    .init = pool_init,
    .alloc = pool_alloc,
    .free = pool_free,
    .resize = pool_resize,
    .set_size = pool_set_size,
    .find = pool_find,
    .visit = pool_visit,
    .visit_extents = pool_visit_extents,
    .shrink = pool_shrink,
    .shorten_ranges = pool_shorten_ranges,
    .compact = pool_compact,
    .wants_blocks_back = pool_wants_blocks_back,
    .holds_addresses = pool_holds_addresses,
    .sleep = pool_sleep,
    .wake = pool_wake,
    .tick = pool_tick,
    .decay = pool_decay,
    .decayable_bytes = pool_decayable_bytes,
    .open_arena = pool_open_arena,
    .arena_idle_bytes = pool_arena_idle_bytes,
    .settle_arena = pool_settle_arena,
    .close_arena = pool_close_arena,
    .alloc_warm = pool_alloc_warm,
    .free_to_arena = pool_free_to_arena,
    .read_stats = pool_read_stats,
    .reset_peaks = pool_reset_peaks,
    .check = pool_check,
    .at_fork = pool_at_fork,
    .destroy = pool_destroy,
};
