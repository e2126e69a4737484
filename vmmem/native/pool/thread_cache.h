/* Each thread keeps a few free slots of each class, and its own counters, for each pool it uses.
 *
 * The owning thread uses its cache for nearly every small block, so it must not pay for a lock, an
 * atomic read-modify-write or a memory barrier. Yet another thread must sometimes take the cache
 * over, for example to release its memory. The cost is therefore put on that other thread:
 *
 * - The owner sets `busy`, and goes on only if `open_for` is still the allocator.
 * - The other thread, with the pool's lock, closes the cache by changing `open_for`. It then has
 *   the kernel run a memory barrier on every thread, and waits until `busy` is clear.
 *
 * After the barrier, either the owner sees that the cache is closed, or the other thread sees that
 * it is busy. The two never use it at once. */
#pragma once

#include "core/allocator.h"
#include "pool/slab.h"
#include "support/hash_table.h"
#include "support/poison.h"

/* The most that one thread's bins for one pool may hold, and that all threads' may together. The
 * slabs in their lists have the same two bounds. */
#define CACHE_BYTES (4 * MIB)
#define ALL_CACHES_BYTES (16 * MIB)

/* How the second of those is divided; see cache_shares.c. */
struct cache_shares {
    size_t given;  /* the sum of the caches' capacities */
    size_t active; /* the caches that want a share */
    unsigned short_calls;
    double looked_at;
};

/* The cached slots of one class, from `bottom` up to `top`. The last one in is the first one out.
 */
struct cache_bin {
    struct slot *top, *bottom, *limit;
    size_t slot_size;
};

struct thread_cache {
    _Atomic(const void *) open_for; /* the allocator, or the cache itself while closed */
    atomic_bool busy;
    const struct class_table *classes; /* for blocks of the usual alignment; only the owner's */
    size_t room;                       /* the capacity, less what the bins hold */

    /* Counted since they were last merged into the pool's. Only the owner writes them. */
    _Atomic int64_t live_bytes, peak_live_bytes;
    _Atomic uint64_t allocs, frees;

    _Alignas(64) struct cache_bin bins[CLASS_COUNT];

    _Atomic(struct pool *) pool; /* NULL once the pool is gone */
    struct cache_table *table;   /* its thread's; these three are cache_table.c's */
    struct hash_node by_pool;
    struct thread_cache *next_orphan;
    struct link in_pool;
    unsigned next_to_drain;
    bool abandoned; /* Its thread has ended. */
    size_t capacity;
    ptrdiff_t bin_depth;
    struct slab_lists slabs;

    /* These are cache_shares.c's, and `uses` counts the calls that have been merged. */
    bool active;
    uint64_t uses, uses_seen;
    double seen_in_use_at;

    _Alignas(64) struct slot slots[]; /* of all the bins, bin_depth for each */
};

/* The cache that this thread used last, or a closed stand-in. */
extern THREAD_LOCAL struct thread_cache *current_cache;

#define for_each_cache(cache, pool)                                                                \
    list_for_each(cache, &(pool)->caches, struct thread_cache, in_pool)

static ALWAYS_INLINE bool cache_enter(struct thread_cache *cache,
                                      const vmmem_allocator *allocator) {
    store_relaxed(&cache->busy, true);
    atomic_signal_fence(memory_order_seq_cst);
    return load_acquire(&cache->open_for) == allocator;
}

static ALWAYS_INLINE void cache_leave(struct thread_cache *cache) {
    store_release(&cache->busy, false);
}

static ALWAYS_INLINE bool has_room(const struct thread_cache *cache, const struct cache_bin *bin) {
    return bin->top != bin->limit && cache->room >= bin->slot_size;
}

static ALWAYS_INLINE void bin_push(struct thread_cache *cache, struct cache_bin *bin,
                                   struct slot slot) {
    ASSERT(has_room(cache, bin) && load_relaxed(slot.state) <= SLOT_CACHED);
    cache->room -= bin->slot_size;
    *bin->top++ = slot;
    store_relaxed(slot.state, SLOT_CACHED);
}

static ALWAYS_INLINE bool cache_pop(const vmmem_allocator *allocator, unsigned size_class,
                                    size_t nbytes, void **ptr) {
    struct thread_cache *cache = current_cache;
    struct cache_bin *bin = &cache->bins[size_class];
    if (unlikely(!cache_enter(cache, allocator) || bin->top == bin->bottom)) {
        cache_leave(cache);
        return false;
    }
    struct slot slot = *--bin->top;
    ASSERT(load_relaxed(slot.state) == SLOT_CACHED && bin->slot_size - nbytes < SLOT_CACHED);
    cache->room += bin->slot_size;
    store_relaxed(slot.state, (uint16_t)(bin->slot_size - nbytes));
    int64_t live = load_relaxed(&cache->live_bytes) + (int64_t)nbytes;
    store_relaxed(&cache->live_bytes, live);
    if (unlikely(live > load_relaxed(&cache->peak_live_bytes)))
        store_relaxed(&cache->peak_live_bytes, live);
    store_relaxed(&cache->allocs, load_relaxed(&cache->allocs) + 1);
    cache_leave(cache);
    unpoison(slot.ptr, nbytes);
    *ptr = slot.ptr;
    return true;
}

/* The fast paths. They check nothing and report nothing: for any call that is not the common case,
 * bad arguments included, they return false and leave it to the slow path. */
static ALWAYS_INLINE bool thread_cache_try_alloc(const vmmem_allocator *allocator, size_t nbytes,
                                                 size_t alignment, void **ptr) {
    if (unlikely(nbytes - 1 >= SMALL_MAX))
        return false;
    if (unlikely(alignment != SLOT_UNIT) && (alignment > SLOT_UNIT || !is_power_of_two(alignment)))
        return false;
    return cache_pop(allocator, size_class_of(current_cache->classes, nbytes), nbytes, ptr);
}

static ALWAYS_INLINE bool thread_cache_try_free(struct map_entry *entry, void *ptr) {
    struct slot slot;
    size_t nbytes;
    if (unlikely(!entry->slot_size || !slab_live_slot(as_slab(entry), ptr, &slot, &nbytes)))
        return false;
    struct thread_cache *cache = current_cache;
    struct cache_bin *bin = &cache->bins[as_slab(entry)->size_class];
    if (unlikely(!cache_enter(cache, entry->owner) || !has_room(cache, bin))) {
        cache_leave(cache);
        return false;
    }
    poison(ptr, bin->slot_size);
    bin_push(cache, bin, slot);
    store_relaxed(&cache->live_bytes, load_relaxed(&cache->live_bytes) - (int64_t)nbytes);
    store_relaxed(&cache->frees, load_relaxed(&cache->frees) + 1);
    cache_leave(cache);
    return true;
}

/* ---- With the pool's lock held ---- */

/* A cache for a thread that has none: an abandoned one, or a new one. NULL if there is no memory.
 */
struct thread_cache *cache_open_new(struct pool *pool);

/* For a cache with no capacity, which may stay unused for long: gives back its bins' memory. */
void cache_trim(struct thread_cache *cache);

/* For its owner, or while it is closed and not busy. Returns the slots that no longer fit. */
void cache_set_capacity(struct pool *pool, struct thread_cache *cache, size_t capacity);

/* Lets the owner use the cache again, unless the pool no longer uses caches. */
void cache_open(struct pool *pool, struct thread_cache *cache);

/* Empties the cache of a thread that has ended. The record stays for the next thread, because full
 * slabs still point to its lists. */
void cache_abandon(struct pool *pool, struct thread_cache *cache);

/* Moves a cache's counters into the pool's. For its owner, or while the caches are stopped. */
void cache_merge_counters(struct pool *pool, struct thread_cache *cache);

/* For the owner: fills a bin that it found empty, from slabs that exist already. */
void cache_refill(struct pool *pool, struct thread_cache *cache, unsigned size_class);

/* For the owner: caches a freed slot, first returning older ones to their slabs if need be. */
void cache_keep(struct pool *pool, struct thread_cache *cache, unsigned size_class,
                struct slot slot);

/* Returns this thread's cached slots to their slabs. False if it had none. */
bool cache_drain_own(struct pool *pool);

/* Between these two calls the caller has every cache to itself. Stopping also merges their
 * counters. Resuming leaves them closed if the pool no longer uses caches. */
void caches_stop(struct pool *pool);
void caches_resume(struct pool *pool);

/* While stopped: returns every cached slot, and shares every partial slab. */
void caches_flush(struct pool *pool);

/* Adds the counters that are not yet merged, without stopping any thread. */
void caches_add_stats(struct pool *pool, vmmem_stats *stats);

/* ---- cache_shares.c, likewise ---- */

/* For the owner: brings the capacity to this thread's share, as far as there is room. */
void cache_claim_share(struct pool *pool, struct thread_cache *cache);

/* Empties a cache, which has no share until its owner claims one again. */
void cache_give_up_share(struct pool *pool, struct thread_cache *cache);

/* Empties the caches of other threads that have not been used for so long, and cuts the rest down
 * to their shares. It waits for no thread. Returns whether it took anything. */
bool caches_take_back(struct pool *pool, double idle_seconds);
