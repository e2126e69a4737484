#include "pool/thread_cache.h"

#include <sched.h>

#include "pool/cache_table.h"
#include "pool/pool.h"
#include "support/os.h"

#define REFILL_BYTES (32 * KIB)

/* Deep bins take over 100 KiB, which is too much for each of hundreds of threads. */
enum { SHALLOW_BIN = 12, DEEP_BIN = 60 };
#define DEEP_BINS_MIN (512 * KIB)

/* A small cache is best spent on small slots. It takes none above this fraction of its capacity. */
enum { SLOT_SHARE = 8 };

/* With an even number, the bins' first slots would compete for a few of the processor's cache sets.
 */
_Static_assert(sizeof(struct slot[SHALLOW_BIN]) % 128 == 64 &&
                   sizeof(struct slot[DEEP_BIN]) % 128 == 64,
               "a bin is an odd number of cache lines");

/* A full cache makes room by halving its bins in turn. Stepping by this many classes mixes large
 * and small ones, so that room is found quickly and no size is drained first every time. */
enum { DRAIN_STRIDE = 43 };

/* A full cache drains this fraction at once, so that the next frees need not drain again. */
enum { DRAIN_SHARE = 16 };

_Static_assert(CLASS_COUNT % DRAIN_STRIDE != 0, "the stride, a prime, reaches every bin");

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
    ASSERT(room <= cache->capacity);
    while (cache->room < room) {
        halve_bin(pool, cache, &cache->bins[cache->next_to_drain]);
        cache->next_to_drain = (cache->next_to_drain + DRAIN_STRIDE) % CLASS_COUNT;
    }
}

void cache_refill(struct pool *pool, struct thread_cache *cache, unsigned size_class) {
    struct cache_bin *bin = &cache->bins[size_class];
    size_t wanted =
        min_size((size_t)cache->bin_depth / 2,
                 min_size(REFILL_BYTES, cache->capacity / CLASS_COUNT) / bin->slot_size);
    struct slot slot;
    while (bin_count(bin) < wanted && has_room(cache, bin) &&
           slab_take_existing(pool, &cache->slabs, size_class, &slot))
        bin_push(cache, bin, slot);
}

void cache_keep(struct pool *pool, struct thread_cache *cache, unsigned size_class,
                struct slot slot) {
    struct cache_bin *bin = &cache->bins[size_class];
    if (bin->limit == bin->bottom) {
        slab_put(pool, slot);
        return;
    }
    size_t room = cache->room;
    if (bin->top == bin->limit)
        halve_bin(pool, cache, bin);
    if (cache->room < bin->slot_size)
        make_room(pool, cache, max_size(cache->capacity / DRAIN_SHARE, bin->slot_size));
    pool_note_freed(pool, cache->room - room); /* Decay never heard of those slots' frees. */
    bin_push(cache, bin, slot);
}

bool cache_drain_own(struct pool *pool) {
    struct thread_cache *cache = cache_of_this_thread(pool);
    if (!cache || cache->room == cache->capacity)
        return false;
    make_room(pool, cache, cache->capacity);
    return true;
}

/* The bins must be empty. They stay closed until their limits are set. */
static void set_bin_depth(struct thread_cache *cache, ptrdiff_t depth) {
    ASSERT(cache->room == cache->capacity);
    if (depth < cache->bin_depth)
        os_table_trim(cache->slots, CLASS_COUNT * cache->bin_depth * sizeof(struct slot));
    cache->bin_depth = depth;
    for (unsigned size_class = 0; size_class < CLASS_COUNT; size_class++) {
        struct slot *bottom = cache->slots + size_class * depth;
        cache->bins[size_class] =
            (struct cache_bin){bottom, bottom, bottom, class_slot_size(size_class)};
    }
}

void cache_trim(struct thread_cache *cache) {
    ASSERT(!cache->capacity);
    set_bin_depth(cache, 0);
}

void cache_set_capacity(struct pool *pool, struct thread_cache *cache, size_t capacity) {
    ASSERT_POOL_LOCKED(pool);
    ASSERT(capacity <= CACHE_BYTES);
    ptrdiff_t depth = capacity < DEEP_BINS_MIN ? SHALLOW_BIN : DEEP_BIN;
    if (capacity && depth != cache->bin_depth) {
        make_room(pool, cache, cache->capacity);
        set_bin_depth(cache, depth);
    }
    for (struct cache_bin *bin = cache->bins; bin < cache->bins + CLASS_COUNT; bin++) {
        bin->limit = bin->bottom + (bin->slot_size <= capacity / SLOT_SHARE ? depth : 0);
        while (bin->top > bin->limit)
            halve_bin(pool, cache, bin);
    }
    make_room(pool, cache, saturating_sub(cache->capacity, capacity));
    cache->room += capacity - cache->capacity;
    pool->shares.given += capacity - cache->capacity;
    if (cache->slabs.bytes > capacity)
        slab_lists_share(pool, &cache->slabs);
    cache->capacity = cache->slabs.capacity = capacity;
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
    cache->uses += load_relaxed(&cache->allocs) + load_relaxed(&cache->frees);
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
        while (!cache->abandoned && load_acquire(&cache->busy))
            sched_yield();
        cache_merge_counters(pool, cache);
    }
}

void cache_open(struct pool *pool, struct thread_cache *cache) {
    if (pool_uses_caches(pool) && !cache->abandoned)
        store_release(&cache->open_for, pool->layer.allocator);
}

void caches_resume(struct pool *pool) {
    ASSERT_POOL_LOCKED(pool);
    for_each_cache(cache, pool) {
        cache_open(pool, cache);
    }
}

void caches_flush(struct pool *pool) {
    for_each_cache(cache, pool) {
        ASSERT(load_relaxed(&cache->open_for) == cache);
        cache_give_up_share(pool, cache);
    }
}

/* ---- Threads coming and going ---- */

void cache_abandon(struct pool *pool, struct thread_cache *cache) {
    store_relaxed(&cache->open_for, cache);
    store_relaxed(&cache->busy, false);
    cache_merge_counters(pool, cache);
    cache_give_up_share(pool, cache);
    cache_trim(cache);
    cache->abandoned = true;
}

static struct thread_cache *create_cache(struct pool *pool) {
    /* The slots are left untouched, so a thread pays only for those that it uses. */
    size_t bytes = sizeof(struct thread_cache) + CLASS_COUNT * sizeof(struct slot[DEEP_BIN]);
    struct thread_cache *cache = aligned_alloc(_Alignof(struct thread_cache), bytes);
    if (!cache)
        return NULL;
    *cache = (struct thread_cache){.open_for = cache, .classes = &plain_classes, .pool = pool};
    set_bin_depth(cache, 0);
    slab_lists_init(&cache->slabs, 0);
    list_append(&pool->caches, &cache->in_pool);
    return cache;
}

static struct thread_cache *reuse_or_create_cache(struct pool *pool) {
    for_each_cache(cache, pool) {
        if (cache->abandoned)
            return cache;
    }
    return create_cache(pool);
}

struct thread_cache *cache_open_new(struct pool *pool) {
    ASSERT_POOL_LOCKED(pool);
    struct thread_cache *cache = reuse_or_create_cache(pool);
    if (cache) {
        cache->abandoned = false;
        cache_open(pool, cache);
    }
    return cache;
}
