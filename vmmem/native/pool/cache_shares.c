/* Divides ALL_CACHES_BYTES evenly among the threads that are using a pool.
 *
 * A thread adjusts its own capacity whenever it has the lock anyway. That leaves out a thread that
 * has gone idle, or whose cache always serves it. So a thread that stays short of a full cache now
 * and then looks at the others, and takes back what they should not have. */
#include "pool/cache_table.h"
#include "pool/pool.h"
#include "support/os.h"

/* A thread that is short looks this often at most, and takes caches that were unused in between. */
#define LOOK_SECONDS 0.25
enum { CALLS_BETWEEN_CLOCK_READS = 64 };

/* It is a power of two, so that it seldom changes as threads come and go. */
static size_t fair_share(const struct cache_shares *shares) {
    return min_size(CACHE_BYTES,
                    ALL_CACHES_BYTES >> floor_log2(2 * max_size(shares->active, 1) - 1));
}

void cache_claim_share(struct pool *pool, struct thread_cache *cache) {
    struct cache_shares *shares = &pool->shares;
    cache->uses++;
    shares->active += !cache->active;
    cache->active = true;
    if (cache->capacity < CACHE_BYTES && ++shares->short_calls % CALLS_BETWEEN_CLOCK_READS == 0 &&
        os_seconds() >= shares->looked_at + LOOK_SECONDS) {
        caches_take_back(pool, LOOK_SECONDS);
        shares->looked_at = os_seconds();
    }
    size_t capacity =
        min_size(fair_share(shares), cache->capacity + ALL_CACHES_BYTES - shares->given);
    if (likely(capacity == cache->capacity))
        return;
    cache_set_capacity(pool, cache, capacity);
    pool_note_freed(pool, capacity); /* Frees that the cache serves are never seen. */
}

void cache_give_up_share(struct pool *pool, struct thread_cache *cache) {
    cache_set_capacity(pool, cache, 0);
    pool->shares.active -= cache->active;
    cache->active = false;
}

static bool is_idle(const struct thread_cache *cache, double since) {
    return cache->seen_in_use_at <= since;
}

bool caches_take_back(struct pool *pool, double idle_seconds) {
    ASSERT_POOL_LOCKED(pool);
    struct thread_cache *own = cache_of_this_thread(pool);
    size_t share = fair_share(&pool->shares);
    double now = os_seconds(), since = now - idle_seconds;
    bool closed_any = false;
    for_each_cache(cache, pool) {
        uint64_t uses = cache->uses + load_relaxed(&cache->allocs) + load_relaxed(&cache->frees);
        if (uses != cache->uses_seen)
            cache->seen_in_use_at = now;
        cache->uses_seen = uses;
        if (cache != own && cache->active && (is_idle(cache, since) || cache->capacity > share)) {
            store_relaxed(&cache->open_for, cache);
            closed_any = true;
        }
    }
    if (!closed_any)
        return false;
    os_global_barrier();
    for_each_cache(cache, pool) {
        if (cache == own || !cache->active || load_relaxed(&cache->open_for) != cache)
            continue;
        bool busy = load_acquire(&cache->busy);
        if (!busy && is_idle(cache, since)) {
            cache_give_up_share(pool, cache);
            cache_trim(cache);
        } else if (!busy) {
            cache_set_capacity(pool, cache, min_size(cache->capacity, share));
        }
        cache_open(pool, cache);
    }
    return true;
}
