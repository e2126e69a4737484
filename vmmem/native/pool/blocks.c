/* Allocating and freeing a block, when the thread cache's fast path could not do it.
 * A block of up to SMALL_MAX bytes is a slot in a slab. A larger one is a span of its own. */
#include "pool/cache_table.h"
#include "pool/pool.h"
#include "ranges/system_pages.h"

/* A smaller zeroed block is simply written, because it shares its system pages with others. */
#define LAZY_ZERO_MIN (2 * GRANULE)

/* How many larger size classes a request may take a cached slot from. */
enum { LARGER_CLASSES_TRIED = 2 };

/* Merging this thread's counters first keeps its counts in order, and so keeps its peak exact. */
static void lock_and_merge_counters(struct pool *pool, struct thread_cache *cache) {
    allocator_lock(pool->layer.allocator);
    if (cache)
        cache_merge_counters(pool, cache);
}

static const struct class_table *classes_of(const struct pool *pool) {
    return pool_pads_to_stagger(pool) ? &staggered_classes : &plain_classes;
}

static struct thread_cache *usable_cache(struct pool *pool, struct thread_cache *cache) {
    if (!pool_uses_caches(pool) || (!cache && !(cache = cache_attach(pool))))
        return NULL;
    cache_claim_share(pool, cache);
    cache->classes = classes_of(pool);
    return cache;
}

/* Cached slots keep their slabs in use, so a request may fail although little is live. Each call
 * takes back more of them: first this thread's, which is cheap, and then every thread's. It returns
 * false when there is nothing more to try.
 *
 * The caller tries again without releasing the lock. Otherwise other threads could fill their
 * caches again in between, and the request would fail falsely. */
static NOINLINE bool reclaim_cached_slots(struct pool *pool, bool *flushed_all) {
    if (*flushed_all || list_is_empty(&pool->caches))
        return false;
    if (!cache_drain_own(pool)) {
        pool_flush_caches(pool);
        *flushed_all = true;
    }
    return true;
}

/* ---- Small blocks ---- */

static unsigned class_for(const struct request *request, const struct class_table *classes) {
    return size_class_of(classes, align_up(max_size(request->nbytes, 1), request->alignment));
}

/* A cache holds few slots of each class above a granule, so it often has none of the right one.
 * A slightly larger slot is already in the cache, and using it saves taking the lock. */
static bool pop_close_fit(struct pool *pool, const struct request *request,
                          const struct class_table *classes, void **ptr) {
    bool may_round_up = request->nbytes > GRANULE && request->alignment <= SLOT_UNIT;
    unsigned plain = class_for(request, &plain_classes);
    size_t end = min_size(plain + 1 + (may_round_up ? LARGER_CLASSES_TRIED : 0), PLAIN_CLASSES);
    for (; plain < end; plain++)
        if (cache_pop(pool->layer.allocator, size_class_of(classes, class_slot_size(plain)),
                      request->nbytes, ptr))
            return true;
    return false;
}

static vmmem_status take_slot(struct pool *pool, struct thread_cache *cache,
                              struct request *request, void **ptr) {
    ASSERT_POOL_LOCKED(pool);
    if (pool_is_asleep(pool))
        return VMMEM_OUT_OF_MEMORY;
    bool usual_alignment = request->alignment == SLOT_UNIT;
    unsigned size_class = class_for(request, usual_alignment ? classes_of(pool) : &plain_classes);
    ASSERT(is_aligned(class_slot_size(size_class), request->alignment));
    struct slab_lists *lists = cache ? &cache->slabs : &request->arena->slabs;
    struct slot slot;
    vmmem_status status;
    bool flushed_all = false;
    do
        status = slab_take(pool, lists, size_class, request, &slot);
    while (status == VMMEM_OUT_OF_MEMORY && reclaim_cached_slots(pool, &flushed_all));
    if (status == VMMEM_OK) {
        store_relaxed(slot.state, (uint16_t)(class_slot_size(size_class) - request->nbytes));
        count_alloc(&pool->layer.stats, request->nbytes);
        *ptr = slot.ptr;
        pool_unpoison(pool, (uintptr_t)slot.ptr, request->nbytes);
        if (cache)
            cache_refill(pool, cache, size_class);
    }
    pool_enforce_cache_limit(pool);
    return status;
}

static vmmem_status alloc_slot(struct pool *pool, struct request *request, void **ptr) {
    struct thread_cache *cache = cache_of_this_thread(pool);
    bool usual_alignment = request->alignment == SLOT_UNIT;
    if (cache &&
        pop_close_fit(pool, request, usual_alignment ? cache->classes : &plain_classes, ptr))
        return VMMEM_OK;
    lock_and_merge_counters(pool, cache);
    vmmem_status status = take_slot(pool, usable_cache(pool, cache), request, ptr);
    allocator_unlock(pool->layer.allocator);
    return status;
}

static NOINLINE bool free_slot(struct pool *pool, struct thread_cache *cache, struct slab *slab,
                               void *ptr) {
    ASSERT_POOL_LOCKED(pool);
    struct slot slot;
    size_t nbytes;
    if (!slab_live_slot(slab, ptr, &slot, &nbytes))
        return false;
    count_free(&pool->layer.stats, nbytes);
    pool_note_freed(pool, nbytes);
    pool_poison(pool, (uintptr_t)ptr, slab->entry.slot_size);
    cache = usable_cache(pool, cache);
    if (cache)
        cache_keep(pool, cache, slab->size_class, slot);
    else
        slab_put(pool, slot);
    return true;
}

/* ---- Large blocks ---- */

static bool wants_huge_pages(const struct pool *pool, const struct request *request) {
    return max_size(request->nbytes, request->max_nbytes) > OS_HUGE_PAGE &&
           pool->pages.backend->properties.has_system_pages &&
           os_huge_pages() >= (request->dense ? OS_HUGE_IF_ADVISED : OS_HUGE_ALWAYS);
}

/* If fresh pages are not zero, the manager has the backend clear the whole block. */
static bool pool_zeroes(const struct pool *pool, const struct request *request) {
    return request->zero && pool->pages.backend->properties.has_system_pages;
}

/* Stores the pages that the block brought into use. */
static vmmem_status take_span(struct pool *pool, struct request *request, void **ptr,
                              struct window *claimed) {
    ASSERT_POOL_LOCKED(pool);
    bool zero = pool_zeroes(pool, request);
    size_t nbytes = max_size(request->nbytes, 1), size = align_up(nbytes, GRANULE);
    struct placement placement = {
        .size = size,
        .alignment = max_size(request->alignment, GRANULE),
        .kind = SPAN_BLOCK,
        .fill = !zero                       ? FILL_ANY
                : nbytes < ALWAYS_FRESH_MIN ? FILL_NOTING_ZERO
                                            : FILL_FRESH,
        .wants_huge_pages = wants_huge_pages(pool, request),
        .offset_unit = pool->staggers ? request->alignment : 0,
        .slack = size - nbytes,
    };
    vmmem_allocator *allocator = pool->layer.allocator;
    allocator->limits_block_bytes |= request->exempt;
    placement.may_add_granule =
        request->exempt || (pool_pads_to_stagger(pool) && request->effort != EFFORT_LAST);
    vmmem_status status;
    bool flushed_all = false;
    do
        status = pool_place(pool, request, &placement);
    while (unlikely(status == VMMEM_OUT_OF_MEMORY) && reclaim_cached_slots(pool, &flushed_all));
    struct span *span = placement.span;
    if (likely(status == VMMEM_OK)) {
        span->entry.owner = allocator;
        span->entry.exempt = request->exempt;
        allocator->exempt_bytes += request->exempt ? span->size : 0;
        allocator->exempt_live_bytes += request->exempt ? request->nbytes : 0;
        span->requested = request->nbytes;
        span->offset = (uint16_t)placement.offset;
        span->wants_huge_pages = placement.wants_huge_pages;
        pool_set_map_cells(pool, span, &span->entry);
        count_alloc(&pool->layer.stats, request->nbytes);
        *ptr = (void *)block_start(span);
        pool_unpoison(pool, block_start(span), request->nbytes);
    }
    *claimed = placement.claimed;
    return status;
}

static FLATTEN vmmem_status alloc_span(struct pool *pool, struct request *request, void **ptr) {
    struct window claimed;
    lock_and_merge_counters(pool, cache_of_this_thread(pool));
    vmmem_status status = take_span(pool, request, ptr, &claimed);
    allocator_unlock(pool->layer.allocator);
    if (status == VMMEM_OK && pool_zeroes(pool, request)) {
        clear_block((uintptr_t)*ptr, request->nbytes, claimed);
        request->zero = false;
    }
    return status;
}

static FLATTEN bool free_span(struct pool *pool, struct span *span, void *ptr) {
    ASSERT(span->kind == SPAN_BLOCK);
    if (block_start(span) != (uintptr_t)ptr)
        return false;
    if (is_growable(span)) {
        pool_free_growable(pool, span);
        return true;
    }
    count_free(&pool->layer.stats, span->requested);
    pool->layer.allocator->exempt_bytes -= span->entry.exempt ? span->size : 0;
    pool->layer.allocator->exempt_live_bytes -= span->entry.exempt ? span->requested : 0;
    pool_note_freed(pool, span->requested);
    pool_set_map_cells(pool, span, NULL);
    pool_poison(pool, span_start(span), span->size);
    pool_unplace(pool, span);
    return true;
}

/* ---- The layer's operations ---- */

static NOINLINE vmmem_status alloc_small(struct pool *pool, struct request *request, void **ptr) {
    vmmem_status status = alloc_slot(pool, request, ptr);
    /* There may be room for the block as a span, though not for a slab of its class. */
    if (unlikely(status == VMMEM_OUT_OF_MEMORY && request->effort == EFFORT_LAST))
        return alloc_span(pool, request, ptr);
    if (unlikely(pool_zeroes(pool, request)) && status == VMMEM_OK &&
        request->nbytes >= LAZY_ZERO_MIN) {
        struct slab *slab = as_slab(address_map_get(pool->map, (uintptr_t)*ptr));
        clear_block((uintptr_t)*ptr, request->nbytes, (struct window){.range = slab->span->range});
        request->zero = false;
    }
    return status;
}

static NOINLINE vmmem_status alloc_growable(struct pool *pool, struct request *request,
                                            void **ptr) {
    lock_and_merge_counters(pool, cache_of_this_thread(pool));
    vmmem_status status = pool_take_growable(pool, request, wants_huge_pages(pool, request), ptr);
    pool_enforce_cache_limit(pool);
    allocator_unlock(pool->layer.allocator);
    return status;
}

/* A graph memory has no slabs, so that any block can be made again at its former address. */
static bool is_small(const struct request *request) {
    return request->nbytes <= SMALL_MAX && request->alignment <= GRANULE && !request->exempt &&
           !request->arena->graph_memory;
}

vmmem_status pool_alloc(struct layer *layer, struct request *request, void **ptr) {
    struct pool *pool = as_pool(layer);
    ASSERT(is_power_of_two(request->alignment) && request->alignment >= SLOT_UNIT);
    if (!request->arena)
        request->arena = &pool->shared;
    if (unlikely(request->growable))
        return alloc_growable(pool, request, ptr);
    vmmem_status status =
        is_small(request) ? alloc_small(pool, request, ptr) : alloc_span(pool, request, ptr);
    /* Another hole may need fewer new pages than the one that was tried. */
    request->last_effort_may_help |= request->over_limit;
    return status;
}

FLATTEN vmmem_status pool_alloc_warm(struct layer *layer, struct request *request, void **ptr) {
    struct pool *pool = as_pool(layer);
    struct window claimed;
    ASSERT(request->effort == EFFORT_WARM && request->arena && !pool_uses_caches(pool));
    ASSERT(!request->growable);
    return is_small(request) ? take_slot(pool, NULL, request, ptr)
                             : take_span(pool, request, ptr, &claimed);
}

static ALWAYS_INLINE bool free_block(struct pool *pool, struct thread_cache *cache, void *ptr) {
    struct map_entry *entry = address_map_get(pool->map, (uintptr_t)ptr);
    bool freed = entry && entry->owner == pool->layer.allocator &&
                 (entry->slot_size ? free_slot(pool, cache, as_slab(entry), ptr)
                                   : free_span(pool, as_span(entry), ptr));
    pool_enforce_cache_limit(pool);
    return freed;
}

vmmem_status pool_free(struct layer *layer, void *ptr) {
    struct pool *pool = as_pool(layer);
    struct thread_cache *cache = cache_of_this_thread(pool);
    lock_and_merge_counters(pool, cache);
    bool freed = free_block(pool, cache, ptr);
    allocator_unlock_or_dispose(layer->allocator);
    return freed ? VMMEM_OK : VMMEM_INVALID_POINTER;
}

void pool_free_to_arena(struct layer *layer, void *ptr) {
    ASSERT_LOCKED(layer->allocator);
    bool freed = free_block(as_pool(layer), NULL, ptr);
    ASSERT(freed);
}
