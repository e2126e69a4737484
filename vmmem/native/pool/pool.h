/* The pool: an innermost layer that keeps freed memory, and moves idle pages to where they are
 * needed. docs/architecture.rst describes the design, and docs/glossary.rst defines the terms.
 *
 *   pool.c            the layer's operations
 *   blocks.c          allocating, freeing and resizing a block
 *   lookup.c          finding and listing the live blocks
 *   slab.c            small blocks, which are slots of a slab
 *   thread_cache.c    each thread's free slots; cache_table.c finds a thread's cache
 *   placement.c       choosing the addresses of a span, and getting pages behind them
 *   address_ranges.c  adding and removing the ranges that spans are cut from
 *   segments.c        the same for a backend without virtual memory
 *   arena.c           keeping each stream's free memory apart
 *   check.c           verifying all of it
 */
#pragma once

#include "core/allocator.h"
#include "pool/slab.h"
#include "pool/thread_cache.h"
#include "ranges/heap.h"
#include "ranges/pages.h"

/* Small and large spans come from different ranges. Otherwise one small block, left between two
 * large ones that were freed, would keep a whole page in use. */
enum zone { ZONE_SMALL, ZONE_LARGE, ZONE_COUNT };

/* A large block sets the address map's cell at its start, and at each multiple of this stride
 * within it. A search from an interior address therefore looks back one stride at most. */
#define MAP_STRIDE (16 * MIB)

_Static_assert(MAP_STRIDE % GRANULE == 0, "each multiple of the stride has a cell of its own");
_Static_assert(SMALL_MAX % GRANULE == 0, "a small size stays small when it is aligned");
_Static_assert(SEGMENT_PAGE % GRANULE == 0, "a span can start and end on any page boundary");
_Static_assert(2 * LARGEST_REQUEST < (size_t)1 << ADDRESS_BITS,
               "the largest request, padded to the largest alignment, fits the address map");

/* A set of free memory. The shared arena has what anyone may reuse. A stream's arena has what that
 * stream freed, on which it may still have work queued, so that only it may reuse it. */
struct arena {
    struct link link;
    struct idle_list idle;
    struct slab_lists slabs;
    struct heap heaps[ZONE_COUNT];
};

struct pool {
    struct layer layer;
    struct address_map *map;
    unsigned page_shift;
    bool supports_caches;
    bool poisons; /* in an ASan build, whether the bytes outside live blocks are poisoned */
    struct page_store pages;
    struct address_tree ranges;
    struct link empty_segments; /* see segments.c */
    size_t placed_bytes;        /* in spans that are not free */
    size_t peak_placed_bytes;   /* since the last release */
    struct link caches;
    size_t class_bytes[CLASS_COUNT]; /* in each class's slabs */
    struct link arenas;
    struct arena shared;
};

#define for_each_range(range, pool)                                                                \
    list_for_each(range, &(pool)->ranges.nodes, struct range, in_pool.link)

#define ASSERT_POOL_LOCKED(pool) ASSERT_LOCKED((pool)->layer.allocator)

static inline struct pool *as_pool(struct layer *layer) {
    return container_of(layer, struct pool, layer);
}

/* A request for a span. */
struct placement {
    size_t size, alignment; /* multiples of the granule */
    enum span_kind kind;
    enum fill fill;
    struct span *span;     /* result */
    struct window claimed; /* result: the span's pages that were not in use before */
};

static inline size_t pool_pages_in(const struct pool *pool, size_t bytes) {
    return bytes >> pool->page_shift;
}

static inline size_t pool_page_size(const struct pool *pool) {
    return (size_t)1 << pool->page_shift;
}

static inline enum zone zone_for(size_t size) { return size < MIB ? ZONE_SMALL : ZONE_LARGE; }

static inline struct heap *heap_of(const struct span *span) {
    return &span->arena->heaps[span->range->zone];
}

static inline void pool_poison(const struct pool *pool, uintptr_t start, size_t size) {
    if (POISONING && pool->poisons)
        poison((void *)start, size);
}

static inline void pool_unpoison(const struct pool *pool, uintptr_t start, size_t size) {
    if (POISONING && pool->poisons)
        unpoison((void *)start, size);
}

/* ---- blocks.c and lookup.c: operations of the layer ---- */

vmmem_status pool_alloc(struct layer *layer, struct request *request, void **ptr);
vmmem_status pool_free(struct layer *layer, void *ptr);
bool pool_resize(struct layer *layer, void *ptr, size_t nbytes);
bool pool_find(struct layer *layer, uintptr_t address, struct found_block *block);
void pool_visit(struct layer *layer, block_visitor visit, void *context);

/* Everything below is called with the lock held. */

/* A thread cache serves calls before they enter the stack, so it would hide them from any layer
 * around the pool. It could also hold more than a small cache limit allows. */
static inline bool pool_uses_caches(const struct pool *pool) {
    const vmmem_allocator *allocator = pool->layer.allocator;
    return pool->supports_caches && allocator_top(allocator) == &pool->layer &&
           idle_allowance(allocator) >= CACHE_BYTES;
}

/* ---- placement.c ---- */

/* Makes a span, with memory behind it. It releases the lock for a while if it takes a segment. */
vmmem_status pool_place(struct pool *pool, struct request *request, struct placement *placement);
void pool_unplace(struct pool *pool, struct span *span);

/* Moves a span's end. Fails if there is no room, or if the new size belongs in the other zone. */
bool pool_resize_span(struct pool *pool, struct span *span, size_t size);

/* Moves the shared arena's idle pages to consecutive addresses. Returns how many moved. */
size_t pool_gather_idle(struct pool *pool);

/* ---- address_ranges.c ---- */

/* Adds a new range to the pool, as one hole in `arena`. Returns NULL if there is no memory for the
 * records; the range is then destroyed once the lock is released. */
struct span *pool_enter_range(struct pool *pool, struct arena *arena, enum zone zone,
                              struct range *range);

/* Gets a range of addresses in which the placement fits, and stores its one hole. */
vmmem_status pool_add_range(struct pool *pool, struct arena *arena,
                            const struct placement *placement, struct span **hole);

/* Destroys a range that the pool does not list, once the lock is released. */
void pool_dispose_of_range(struct pool *pool, struct range *range);

/* Removes a range that has no blocks, and whose holes are all in the shared arena. */
void pool_remove_range(struct pool *pool, struct range *range);

/* Gives back the addresses and bookkeeping that no block needs. */
void pool_release_unused_addresses(struct pool *pool);

/* ---- segments.c ---- */

vmmem_status pool_add_segment(struct pool *pool, struct request *request, struct arena *arena,
                              const struct placement *placement, struct span **hole);
void pool_trim_segments(struct pool *pool, size_t keep);
void pool_list_segment_if_empty(struct pool *pool, struct range *segment);

/* Call this when a hole has grown, or has changed its arena. */
static inline void pool_hole_changed(struct pool *pool, const struct span *hole) {
    if (unlikely(!pool->pages.backend->paging))
        pool_list_segment_if_empty(pool, hole->range);
}

/* ---- pool.c ---- */

/* Gives back the shared arena's idle memory, least recently used first, until the pool has `keep`
 * idle pages at most. */
void pool_trim(struct pool *pool, size_t keep);

/* Takes back the slots in every thread's cache. */
void pool_flush_caches(struct pool *pool);

static inline size_t pool_idle_pages_allowed(const struct pool *pool) {
    return pool_pages_in(pool, idle_allowance(pool->layer.allocator));
}

static inline void pool_enforce_cache_limit(struct pool *pool) {
    if (unlikely(pool->pages.idle > pool_idle_pages_allowed(pool)))
        pool_trim(pool, pool_idle_pages_allowed(pool));
}

/* ---- arena.c ---- */

void arena_init(struct pool *pool, struct arena *arena);

/* Hands all of one arena's free memory to another. */
void arena_merge(struct pool *pool, struct arena *from, struct arena *to);

struct arena *pool_open_arena(struct layer *layer);
void pool_settle_arena(struct layer *layer, struct arena *arena);
void pool_close_arena(struct layer *layer, struct arena *arena);

/* ---- check.c ---- */

vmmem_status pool_check(struct layer *layer);
