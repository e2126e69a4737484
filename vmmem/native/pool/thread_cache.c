#include "pool/thread_cache.h"

#include <sched.h>

#include "pool/cache_table.h"
#include "pool/pool.h"
#include "support/os.h"

#define REFILL_BYTES (32 * KIB)

/* A full cache makes room by halving its bins in turn. Stepping by this many classes mixes large
 * and small ones, so that room is found quickly and no size is drained first every time. */
enum { DRAIN_STRIDE = 43 };

/* A full cache drains this much at once, so that the next frees need not drain again. */
#define DRAIN_BYTES (CACHE_BYTES / 16)

_Static_assert(CLASS_COUNT % DRAIN_STRIDE != 0, "the stride, a prime, reaches every bin");
_Static_assert(DRAIN_BYTES >= SMALL_MAX, "draining makes room for a slot of any class");

/* ---- Bins ---- */

static size_t bin_count(const struct cache_bin *bin) { return (size_t)(bin->top - bin->bottom); }

/* Keeps the half that was freed last, which is likeliest to be in the processor's cache. */
static void halve_bin(struct pool *pool, struct thread_cache *cache, struct cache_bin *bin) {
    size_t excess = (bin_count(bin) + 1) / 2;
    for (size_t index = 0; index < excess; index++)
        slab_put(pool, bin->bottom[index]);
    cache->room += excess * bin->slot_size;
    bin->top -= excess;
    for (struct slot *slot = bin->bottom; slot < bin->top; slot++)
        *slot = slot[excess];
}

static void make_room(struct pool *pool, struct thread_cache *cache, size_t room) {
    while (cache->room < room) {
        halve_bin(pool, cache, &cache->bins[cache->next_to_drain]);
        cache->next_to_drain = (cache->next_to_drain + DRAIN_STRIDE) % CLASS_COUNT;
    }
}

void cache_refill(struct pool *pool, struct thread_cache *cache, unsigned size_class) {
    struct cache_bin *bin = &cache->bins[size_class];
    size_t wanted = min_size(BIN_SLOTS / 2, REFILL_BYTES / bin->slot_size);
    struct slot slot;
    while (bin_count(bin) < wanted && has_room(cache, bin) &&
           slab_take_existing(pool, &cache->slabs, size_class, &slot))
        bin_push(cache, bin, slot);
}

void cache_keep(struct pool *pool, struct thread_cache *cache, unsigned size_class,
                struct slot slot) {
    struct cache_bin *bin = &cache->bins[size_class];
    if (bin->top == bin->limit)
        halve_bin(pool, cache, bin);
    if (cache->room < bin->slot_size)
        make_room(pool, cache, DRAIN_BYTES);
    bin_push(cache, bin, slot);
}

bool cache_drain_own(struct pool *pool) {
    struct thread_cache *cache = cache_of_this_thread(pool);
    if (!cache || cache->room == CACHE_BYTES)
        return false;
    make_room(pool, cache, CACHE_BYTES);
    return true;
}

static void flush(struct pool *pool, struct thread_cache *cache) {
    make_room(pool, cache, CACHE_BYTES);
    slab_lists_share(pool, &cache->slabs);
}

/* ---- Counters ---- */

static void add_counters(vmmem_stats *stats, struct thread_cache *cache) {
    stats->live_bytes += (uint64_t)load_relaxed(&cache->live_bytes);
    stats->allocs += load_relaxed(&cache->allocs);
    stats->frees += load_relaxed(&cache->frees);
}

static uint64_t live_bytes_at_peak(const struct pool *pool, struct thread_cache *cache) {
    return pool->layer.stats.live_bytes + (uint64_t)load_relaxed(&cache->peak_live_bytes);
}

void cache_merge_counters(struct pool *pool, struct thread_cache *cache) {
    ASSERT_POOL_LOCKED(pool);
    if (!load_relaxed(&cache->allocs) && !load_relaxed(&cache->frees))
        return;
    update_peak(&pool->layer.stats, live_bytes_at_peak(pool, cache));
    add_counters(&pool->layer.stats, cache);
    store_relaxed(&cache->live_bytes, 0);
    store_relaxed(&cache->peak_live_bytes, 0);
    store_relaxed(&cache->allocs, 0);
    store_relaxed(&cache->frees, 0);
}

void caches_add_stats(struct pool *pool, vmmem_stats *stats) {
    ASSERT_POOL_LOCKED(pool);
    for_each_cache(cache, pool) {
        update_peak(&pool->layer.stats, live_bytes_at_peak(pool, cache));
        add_counters(stats, cache);
    }
    if ((int64_t)stats->live_bytes < 0)
        stats->live_bytes = 0; /* a block was counted as freed before it was seen allocated */
    update_peak(&pool->layer.stats, stats->live_bytes);
    stats->peak_live_bytes = pool->layer.stats.peak_live_bytes;
}

/* ---- Stopping ---- */

void caches_stop(struct pool *pool) {
    ASSERT_POOL_LOCKED(pool);
    struct thread_cache *own = cache_of_this_thread(pool);
    bool others_were_open = false;
    for_each_cache(cache, pool) {
        others_were_open |= cache != own && load_relaxed(&cache->open_for) != cache;
        store_relaxed(&cache->open_for, cache);
    }
    if (others_were_open)
        os_global_barrier();
    for_each_cache(cache, pool) {
        while (!cache->slabs.abandoned && load_acquire(&cache->busy))
            sched_yield();
        cache_merge_counters(pool, cache);
    }
}

static void open_cache(struct pool *pool, struct thread_cache *cache) {
    if (pool_uses_caches(pool) && !cache->slabs.abandoned)
        store_release(&cache->open_for, pool->layer.allocator);
}

void caches_resume(struct pool *pool) {
    ASSERT_POOL_LOCKED(pool);
    for_each_cache(cache, pool) {
        open_cache(pool, cache);
    }
}

void caches_flush(struct pool *pool) {
    for_each_cache(cache, pool) {
        ASSERT(load_relaxed(&cache->open_for) == cache);
        if (!cache->slabs.abandoned)
            flush(pool, cache);
    }
}

/* ---- Threads coming and going ---- */

void cache_abandon(struct pool *pool, struct thread_cache *cache) {
    store_relaxed(&cache->open_for, cache);
    store_relaxed(&cache->busy, false);
    cache_merge_counters(pool, cache);
    flush(pool, cache);
    cache->slabs.abandoned = true;
}

static struct thread_cache *create_cache(struct pool *pool) {
    /* The slots are left untouched, so a thread pays only for the classes that it uses. */
    size_t bytes = sizeof(struct thread_cache) + CLASS_COUNT * sizeof(struct slot[BIN_SLOTS]);
    struct thread_cache *cache = aligned_alloc(_Alignof(struct thread_cache), bytes);
    if (!cache)
        return NULL;
    *cache = (struct thread_cache){.open_for = cache, .room = CACHE_BYTES, .pool = pool};
    for (unsigned size_class = 0; size_class < CLASS_COUNT; size_class++) {
        struct slot *bottom = cache->slots[size_class];
        cache->bins[size_class] =
            (struct cache_bin){bottom, bottom, bottom + BIN_SLOTS, class_slot_size(size_class)};
    }
    slab_lists_init(&cache->slabs);
    list_append(&pool->caches, &cache->in_pool);
    return cache;
}

static struct thread_cache *reuse_or_create_cache(struct pool *pool) {
    for_each_cache(cache, pool) {
        if (cache->slabs.abandoned)
            return cache;
    }
    return create_cache(pool);
}

struct thread_cache *cache_open_new(struct pool *pool) {
    ASSERT_POOL_LOCKED(pool);
    struct thread_cache *cache = reuse_or_create_cache(pool);
    if (cache) {
        cache->slabs.abandoned = false;
        open_cache(pool, cache);
    }
    return cache;
}
