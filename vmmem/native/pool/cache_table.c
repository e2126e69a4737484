#include "pool/cache_table.h"

#include "pool/pool.h"

/* One thread's caches. */
struct cache_table {
    struct hash_table by_pool; /* Only that thread uses it. */
    /* The caches whose pools are gone. Another thread cannot free one, because this thread may be
     * about to read it through current_cache. It lists it here, and the next look-up frees it. */
    _Atomic(struct thread_cache *) orphans;
};

/* It is always closed, so the fast paths need no test for NULL. */
static struct thread_cache no_cache = {.open_for = &no_cache, .classes = &plain_classes};

THREAD_LOCAL struct thread_cache *current_cache = &no_cache;
static THREAD_LOCAL struct cache_table *own_table;

pthread_mutex_t cache_table_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_key_t exit_key;
static bool have_exit_key;

/* ---- The table ---- */

static NOINLINE void free_orphans(struct cache_table *table) {
    for (struct thread_cache *cache = atomic_exchange(&table->orphans, NULL), *next; cache;
         cache = next) {
        next = cache->next_orphan;
        hash_table_remove(&table->by_pool, &cache->by_pool);
        if (current_cache == cache)
            current_cache = &no_cache;
        free(cache);
    }
}

struct thread_cache *cache_switch_to(struct pool *pool) {
    struct cache_table *table = own_table;
    if (!table)
        return NULL;
    if (unlikely(load_relaxed(&table->orphans))) /* A new pool may have an orphan's address. */
        free_orphans(table);
    struct hash_node *node = hash_table_find(&table->by_pool, (uintptr_t)pool);
    return node ? current_cache = container_of(node, struct thread_cache, by_pool) : NULL;
}

/* ---- Threads and pools coming and going ---- */

static void at_thread_exit(void *exiting_table) {
    struct cache_table *table = exiting_table;
    current_cache = &no_cache;
    own_table = NULL;
    pthread_mutex_lock(&cache_table_lock);
    for_each_hashed(node, &table->by_pool) {
        struct thread_cache *cache = container_of(node, struct thread_cache, by_pool);
        struct pool *pool = load_relaxed(&cache->pool);
        if (!pool) {
            free(cache);
            continue;
        }
        allocator_lock(pool->layer.allocator);
        cache_abandon(pool, cache);
        pool_enforce_cache_limit(pool);
        allocator_unlock(pool->layer.allocator);
    }
    pthread_mutex_unlock(&cache_table_lock);
    hash_table_destroy(&table->by_pool);
    free(table);
}

__attribute__((constructor)) static void create_exit_key(void) {
    have_exit_key = pthread_key_create(&exit_key, at_thread_exit) == 0;
}

static struct cache_table *find_or_create_own_table(void) {
    if (own_table || !have_exit_key)
        return own_table;
    struct cache_table *table = calloc(1, sizeof *table);
    if (table && pthread_setspecific(exit_key, table) == 0)
        return own_table = table;
    free(table);
    return NULL;
}

struct thread_cache *cache_attach(struct pool *pool) {
    ASSERT_POOL_LOCKED(pool);
    ASSERT(!cache_of_this_thread(pool));
    struct cache_table *table = find_or_create_own_table();
    struct thread_cache *cache =
        table && hash_table_prepare(&table->by_pool) ? cache_open_new(pool) : NULL;
    if (!cache)
        return NULL;
    cache->table = table;
    cache->by_pool.key = (uintptr_t)pool;
    hash_table_add(&table->by_pool, &cache->by_pool);
    return current_cache = cache;
}

void caches_abandon_others(struct pool *pool) {
    for_each_cache(cache, pool) {
        if (!cache->abandoned && cache->table != own_table)
            cache_abandon(pool, cache);
    }
}

static void make_orphan(struct thread_cache *cache) {
    struct cache_table *table = cache->table;
    ASSERT(load_relaxed(&cache->open_for) == cache);
    store_relaxed(&cache->pool, NULL);
    cache->next_orphan = load_relaxed(&table->orphans);
    while (!atomic_compare_exchange_weak(&table->orphans, &cache->next_orphan, cache))
        continue;
}

void caches_disown(struct pool *pool) {
    pthread_mutex_lock(&cache_table_lock);
    for_each_cache(cache, pool) {
        if (cache->abandoned)
            free(cache);
        else
            make_orphan(cache);
    }
    pthread_mutex_unlock(&cache_table_lock);
    if (own_table)
        free_orphans(own_table);
}
