/* Which thread cache belongs to which thread and pool, as threads and pools come and go. */
#pragma once

#include "pool/thread_cache.h"

/* Keeps a thread's exit and the destruction of one of its pools from happening at once. */
extern pthread_mutex_t cache_table_lock;

/* Looks up this thread's cache for a pool, and makes it the current one. NULL if it has none. */
struct thread_cache *cache_switch_to(struct pool *pool);

static inline struct thread_cache *cache_of_this_thread(struct pool *pool) {
    struct thread_cache *cache = current_cache;
    return likely(load_relaxed(&cache->pool) == pool) ? cache : cache_switch_to(pool);
}

/* With the pool's lock. Gives this thread a cache for the pool, or returns NULL. */
struct thread_cache *cache_attach(struct pool *pool);

/* With the caches stopped, in a forked child: takes back the caches of the threads that it lacks.
 */
void caches_abandon_others(struct pool *pool);

/* When a pool is destroyed: frees its caches, or leaves that to the threads that have them. */
void caches_disown(struct pool *pool);
