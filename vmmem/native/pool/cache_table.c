#include "pool/cache_table.h"

#include "pool/pool.h"

enum { FIRST_BUCKET_COUNT = 8 };

/* One thread's caches, in a hash table by pool. Only that thread uses the buckets. */
struct cache_table {
    struct thread_cache **buckets;
    size_t bucket_count, cache_count;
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

/* Fibonacci hashing: the product's upper half depends on all the low bits of the address. */
static uint32_t hash_of(const struct pool *pool) {
    return (uint32_t)((uintptr_t)pool * UINT64_C(0x9e3779b97f4a7c15) >> 32);
}

static struct thread_cache **bucket_for(const struct cache_table *table, uint32_t hash) {
    return &table->buckets[(uint64_t)hash * table->bucket_count >> 32];
}

static void insert(struct cache_table *table, struct thread_cache *cache) {
    struct thread_cache **bucket = bucket_for(table, cache->hash);
    cache->next_in_bucket = *bucket;
    *bucket = cache;
}

/* The body may free `cache`, or put it in another table. */
#define for_each_in_table(cache, table)                                                            \
    for (size_t bucket = 0; bucket < (table)->bucket_count; bucket++)                              \
        for (struct thread_cache *cache = (table)->buckets[bucket], *next;                         \
             cache && (next = cache->next_in_bucket, true); cache = next)

static bool make_room_for_one(struct cache_table *table) {
    if (table->cache_count < table->bucket_count)
        return true;
    struct cache_table larger = {.bucket_count =
                                     max_size(2 * table->bucket_count, FIRST_BUCKET_COUNT)};
    if (!(larger.buckets = calloc(larger.bucket_count, sizeof *larger.buckets)))
        return false;
    for_each_in_table(cache, table) {
        insert(&larger, cache);
    }
    free(table->buckets);
    table->buckets = larger.buckets;
    table->bucket_count = larger.bucket_count;
    return true;
}

static NOINLINE void free_orphans(struct cache_table *table) {
    for (struct thread_cache *cache = atomic_exchange(&table->orphans, NULL), *next; cache;
         cache = next) {
        next = cache->next_orphan;
        struct thread_cache **link = bucket_for(table, cache->hash);
        while (*link != cache)
            link = &(*link)->next_in_bucket;
        *link = cache->next_in_bucket;
        table->cache_count--;
        if (current_cache == cache)
            current_cache = &no_cache;
        free(cache);
    }
}

struct thread_cache *cache_switch_to(struct pool *pool) {
    struct cache_table *table = own_table;
    if (!table || !table->cache_count)
        return NULL;
    if (unlikely(load_relaxed(&table->orphans)))
        free_orphans(table);
    for (struct thread_cache *cache = *bucket_for(table, hash_of(pool)); cache;
         cache = cache->next_in_bucket)
        if (load_relaxed(&cache->pool) == pool)
            return current_cache = cache;
    return NULL;
}

/* ---- Threads and pools coming and going ---- */

static void at_thread_exit(void *exiting_table) {
    struct cache_table *table = exiting_table;
    current_cache = &no_cache;
    own_table = NULL;
    pthread_mutex_lock(&cache_table_lock);
    for_each_in_table(cache, table) {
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
    free(table->buckets);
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
    struct thread_cache *cache = table && make_room_for_one(table) ? cache_open_new(pool) : NULL;
    if (!cache)
        return NULL;
    cache->table = table;
    cache->hash = hash_of(pool);
    insert(table, cache);
    table->cache_count++;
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
