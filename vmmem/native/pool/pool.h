/* The pool: an innermost layer that keeps freed memory, and moves idle pages to where they are
 * needed. docs/architecture.rst describes the design, and docs/glossary.rst defines the terms.
 *
 *   pool.c            the layer's operations
 *   blocks.c          allocating and freeing a block
 *   resizing.c        changing a block's size, where it stands or by moving its pages
 *   growable.c        blocks that have addresses set aside to grow into
 *   lookup.c          finding and listing the live blocks, and the extents
 *   slab.c            small blocks, which are slots of a slab
 *   thread_cache.c    each thread's free slots; cache_table.c finds a thread's cache
 *   cache_shares.c    dividing the room for cached slots among the threads
 *   placement.c       choosing the addresses of a span, and getting pages behind them
 *   borrowing.c       choosing them for a stream, which takes from the shared arena what it lacks
 *   auto_limit.c      refusing to grow when the system is nearly full
 *   decay.c           giving back what has been idle for long
 *   sleep.c           giving back all the memory, while the blocks keep their addresses
 *   free_parts.c      giving back the free parts of pages that are in use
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

/* From this size glibc maps each block afresh, however much free memory it has. */
#define ALWAYS_FRESH_MIN (32 * MIB)

/* A large block sets the address map's cell at its start, and at each multiple of this stride
 * within it. A search from an interior address therefore looks back about one stride. With a
 * power of two, all of a block's cells would fall in one set of the processor's cache. */
#define MAP_STRIDE (16 * MIB + 32 * KIB)

static inline uintptr_t stride_start(uintptr_t address) { return address - address % MAP_STRIDE; }

_Static_assert(MAP_STRIDE % GRANULE == 0, "each multiple of the stride has a cell of its own");
_Static_assert(SMALL_MAX % GRANULE == 0, "a small size stays small when it is aligned");
_Static_assert(SEGMENT_PAGE % GRANULE == 0, "a span can start and end on any page boundary");
_Static_assert(2 * LARGEST_REQUEST < (size_t)1 << ADDRESS_BITS,
               "the largest request, padded to the largest alignment, fits the address map");

/* A set of free memory. The shared arena has what anyone may reuse. A stream's arena has what that
 * stream freed, on which it may still have work queued, so that only it may reuse it. */
struct arena {
    struct link link;
    void *stream;                      /* its handle, for the extents */
    vmmem_graph_memory *graph_memory;  /* NULL unless the arena is a part of one */
    size_t borrowed_bytes[ZONE_COUNT]; /* since it was last settled */
    struct idle_list idle;
    struct slab_lists slabs;
    struct heap heaps[ZONE_COUNT];
};

struct pool {
    struct layer layer;
    struct address_map *map;
    unsigned page_shift;
    bool supports_caches;
    bool lends;    /* whether any stream has had an arena */
    bool staggers; /* whether blocks start on different cache sets */
    bool poisons;  /* in an ASan build, whether the bytes outside live blocks are poisoned */
    struct page_store pages;
    struct address_tree ranges;
    struct link empty_segments;                   /* see segments.c */
    size_t placed_bytes;                          /* in spans that are not free */
    size_t peak_placed_bytes;                     /* since the last release */
    size_t placed_bytes_granted, unwritten_bound; /* see auto_limit.c */
    /* No page has a later changed_at than the first of these. Those up to the second have had their
     * free parts released. */
    tick_count last_change, parts_released_up_to;
    /* It rises whenever marking a page as changed again would make a difference. */
    uint64_t note_round;
    struct link caches;
    struct cache_shares shares;
    size_t class_bytes[CLASS_COUNT]; /* in each class's slabs */
    struct link arenas;
    struct arena *growables; /* has the holes of the growable blocks' ranges; NULL until needed */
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
    bool wants_huge_pages;
    /* For a block that may start at an offset in its span; see placement.c. */
    size_t offset_unit;   /* The offset is a multiple of this, or is 0 if this is. */
    size_t slack;         /* the largest offset that fits `size` */
    bool may_add_granule; /* for a larger offset */

    /* Results. */
    struct span *span;
    size_t offset;
    struct window claimed; /* the span's pages that were not in use before */
};

/* The addresses [start, end) of a span that is being placed at `span_start`. */
struct part {
    uintptr_t start, end, span_start;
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

static inline struct span *pool_find_hole(struct arena *arena, const struct placement *placement) {
    return heap_find(&arena->heaps[zone_for(placement->size)], placement->size,
                     placement->alignment);
}

/* Call this for a span that was placed or freed, and for a freed slot. Only the pages at its two
 * ends can have a free part. */
static inline void pool_note_change(struct pool *pool, struct range *range, uintptr_t start,
                                    uintptr_t end) {
    struct page *first = &range->pages[page_at(range, start)];
    struct page *last = &range->pages[page_at(range, end - 1)];
    first->changed_at = max_size(first->changed_at, pool->pages.now);
    last->changed_at = max_size(last->changed_at, pool->pages.now);
    pool->last_change = max_size(pool->last_change, pool->pages.now);
}

static inline size_t pool_reserved_bytes(const struct pool *pool) {
    return (pool->pages.resident - pool->pages.sleeping) << pool->page_shift;
}

/* The reserved bytes that are not live, as far as the threads have reported. */
static inline size_t pool_spare_bytes(const struct pool *pool) {
    int64_t live = (int64_t)pool->layer.stats.live_bytes;
    return saturating_sub(pool_reserved_bytes(pool), live < 0 ? 0 : (size_t)live);
}

static inline void pool_note_freed(struct pool *pool, size_t nbytes) {
    if (pool_spare_bytes(pool) >= DECAY_WORTH)
        allocator_note_freed(pool->layer.allocator, nbytes);
}

static inline void pool_set_map_cells(struct pool *pool, const struct span *block,
                                      struct map_entry *entry) {
    uintptr_t start = span_start(block), end = span_end(block);
    address_map_set(pool->map, start, GRANULE, entry);
    for (uintptr_t address = stride_start(start) + MAP_STRIDE; address < end; address += MAP_STRIDE)
        address_map_set(pool->map, address, GRANULE, entry);
}

static inline void pool_poison(const struct pool *pool, uintptr_t start, size_t size) {
    if (POISONING && pool->poisons)
        poison((void *)start, size);
}

static inline void pool_unpoison(const struct pool *pool, uintptr_t start, size_t size) {
    if (POISONING && pool->poisons)
        unpoison((void *)start, size);
}

/* ---- blocks.c, resizing.c, growable.c and lookup.c: operations of the layer ---- */

vmmem_status pool_alloc(struct layer *layer, struct request *request, void **ptr);
vmmem_status pool_free(struct layer *layer, void *ptr);
vmmem_status pool_alloc_warm(struct layer *layer, struct request *request, void **ptr);
void pool_free_to_arena(struct layer *layer, void *ptr);
void *pool_resize(struct layer *layer, void *ptr, size_t nbytes);
vmmem_status pool_set_size(struct layer *layer, struct request *request, void *ptr);
bool pool_find(struct layer *layer, uintptr_t address, struct found_block *block);
void pool_visit(struct layer *layer, block_visitor visit, void *context);
void pool_visit_extents(struct layer *layer, extent_visitor visit, void *context);

/* Everything below is called with the lock held. */

/* The last block or slab of a range that starts at `address` or before. It may be NULL if that one
 * ends before the page of `address`. */
static inline struct map_entry *
pool_entry_at_or_before(struct pool *pool, const struct range *range, uintptr_t address) {
    uintptr_t page = page_address(range, page_at(range, address));
    return address_map_search_down(pool->map, address, max_size(range->base, stride_start(page)));
}

/* Whether blocks may take a little more room, to start on different cache sets. Under a limit they
 * may not, because blocks whose sizes add up to exactly the limit must fit. */
static inline bool pool_pads_to_stagger(const struct pool *pool) {
    return pool->staggers && pool->layer.allocator->limit == VMMEM_UNLIMITED;
}

/* The placed bytes that a limit applies to. */
static inline size_t pool_limited_bytes(const struct pool *pool) {
    return pool->placed_bytes - pool->layer.allocator->exempt_bytes;
}

/* The most pages that may be resident. */
static inline size_t pool_page_limit(const struct pool *pool) {
    const vmmem_allocator *allocator = pool->layer.allocator;
    return pool_pages_in(pool, allocator->limits_block_bytes ? SIZE_MAX : allocator->limit);
}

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

/* Takes the pages of a part of a hole into use, and prepares the records for cutting it out.
 * If a page there is lost, it excludes that from the hole and sets `*lost`. */
vmmem_status pool_claim_part(struct pool *pool, struct request *request, struct span *hole,
                             struct part part, const struct placement *placement, bool *lost);

/* If the window has a lost page, covers it with a span that is never freed, so that no later
 * request chooses it. Returns whether there was one. */
bool pool_exclude_lost_page(struct pool *pool, struct span *hole, struct window window);

/* The next seven are the steps of placing, for resizing.c, growable.c and sleep.c. */

/* Whether the limits allow `more` placed bytes. If not, the request says which refused. A limit on
 * pages is applied later, when they are claimed. */
bool pool_admits(struct pool *pool, struct request *request, size_t more);

/* The most pages that the pool could have now, given its limit and the backend's room. */
size_t pool_most_pages(const struct pool *pool);

/* The pages in each bundle of a block of `size` bytes. */
size_t pool_bundle_pages(const struct pool *pool, size_t size, size_t most_pages);

/* What the default allocator would do about a block at [start, start + size). */
struct expectation pool_expectation(struct range *range, uintptr_t start, size_t size, bool huge);

/* Takes a free window of the shared arena into use, for `more` placed bytes, if the limit allows.
 */
bool pool_claim_window(struct pool *pool, struct window window, size_t more,
                       struct expectation expected);

/* The same, but it takes new memory only once no idle page is left, and makes no bundle. */
vmmem_status pool_claim_idle_first(struct pool *pool, struct request *request, struct window window,
                                   struct expectation expected);

void pool_count_placed(struct pool *pool, struct window claimed, size_t more);

/* Moves the shared arena's idle pages to consecutive addresses. Returns how many moved. */
size_t pool_gather_idle(struct pool *pool);

/* ---- growable.c ---- */

vmmem_status pool_take_growable(struct pool *pool, struct request *request, bool wants_huge_pages,
                                void **ptr);
void pool_free_growable(struct pool *pool, struct span *span);

/* The arena that has a range's holes when no stream does. */
static inline struct arena *pool_home_of(struct pool *pool, const struct range *range) {
    return range->holds_growables ? pool->growables : &pool->shared;
}

/* ---- borrowing.c ---- */

/* For a request with an arena of its own. Stores a hole that fits, of that arena or the shared one,
 * or NULL if there is none. */
vmmem_status pool_choose_for_stream(struct pool *pool, struct request *request,
                                    const struct placement *placement, struct span **hole);

/* Whether pool_choose_for_stream might choose something other than the start of `own`, which is the
 * stream's best hole and is large enough. */
bool pool_prefers_to_borrow(struct pool *pool, const struct span *own,
                            const struct placement *placement);

/* Call this before a part of a shared hole goes to another arena. */
void pool_note_borrowing(struct arena *borrower, const struct span *hole, size_t size);

static inline void rebin_if_borrower(struct span *neighbour) {
    if (neighbour && neighbour->kind == SPAN_FREE && heap_of(neighbour)->lender)
        heap_rebin(heap_of(neighbour), neighbour);
}

/* As heap_carve, and it keeps the bins of the hole's neighbours right. */
static inline struct span *pool_carve(struct pool *pool, struct span *hole, uintptr_t start,
                                      size_t size, enum span_kind kind) {
    struct span *left = hole->left, *right = hole->right;
    struct span *span = heap_carve(heap_of(hole), hole, start, size, kind);
    if (unlikely(pool->lends)) {
        rebin_if_borrower(left);
        rebin_if_borrower(right);
    }
    return span;
}

/* ---- auto_limit.c ---- */

bool pool_ask_for_headroom(struct pool *pool, size_t more);

/* Whether the automatic limit, if there is one, allows `more` placed bytes. */
static inline bool pool_has_headroom(struct pool *pool, size_t more) {
    return likely(!pool->layer.allocator->auto_limit) ||
           pool->placed_bytes + more <= pool->placed_bytes_granted ||
           pool_ask_for_headroom(pool, more);
}

/* Call this after giving memory back, which others may then take. */
static inline void pool_forget_headroom(struct pool *pool) {
    pool->placed_bytes_granted = 0;
    pool->unwritten_bound = SIZE_MAX;
}

/* ---- decay.c: operations of the layer ---- */

void pool_tick(struct layer *layer);
bool pool_decay(struct layer *layer);
size_t pool_decayable_bytes(struct layer *layer);

/* ---- sleep.c: operations of the layer ---- */

vmmem_status pool_sleep(struct layer *layer, bool keep);
vmmem_status pool_wake(struct layer *layer, struct request *request);

static inline bool pool_is_asleep(const struct pool *pool) {
    return unlikely(load_relaxed(&pool->layer.allocator->asleep));
}

/* ---- free_parts.c ---- */

/* Gives back the free parts of pages that have not changed since `cutoff`. It stops once it has
 * given back `wanted` bytes or has been through `most_pages`, and then returns false. */
bool pool_release_free_parts(struct pool *pool, tick_count cutoff, size_t wanted,
                             size_t most_pages);

/* ---- address_ranges.c ---- */

/* Adds a new range to the pool, as one hole in `arena`. Returns NULL if there is no memory for the
 * records; the range is then destroyed once the lock is released. */
struct span *pool_enter_range(struct pool *pool, struct arena *arena, enum zone zone,
                              struct range *range);

/* Gets a range of addresses in which the placement fits, and stores its one hole. `arena` is the
 * one that is growing. Unless that is the growable blocks', the hole is in the shared arena. */
vmmem_status pool_add_range(struct pool *pool, const struct arena *arena,
                            const struct placement *placement, struct span **hole);

/* Destroys a range that the pool does not list, once the lock is released. */
void pool_dispose_of_range(struct pool *pool, struct range *range);

/* Removes a range that has no blocks, and none of whose holes a stream has. */
void pool_remove_range(struct pool *pool, struct range *range);

/* Gives back the addresses and bookkeeping that no block needs. */
void pool_release_unused_addresses(struct pool *pool);

/* The layer's operation. The backend must be able to free a part of a range, as the host's can. */
void pool_shorten_ranges(struct layer *layer);

/* ---- segments.c ---- */

vmmem_status pool_add_segment(struct pool *pool, struct request *request, struct arena *arena,
                              const struct placement *placement, struct span **hole);
/* Gives back segments that have been empty since `cutoff`, until `keep` idle pages remain. */
void pool_trim_segments(struct pool *pool, size_t keep, tick_count cutoff);
void pool_list_segment_if_empty(struct pool *pool, struct range *segment);

/* Call this when a hole has grown, or has changed its arena. */
static inline void pool_hole_changed(struct pool *pool, const struct span *hole) {
    if (unlikely(!pool->pages.backend->paging))
        pool_list_segment_if_empty(pool, hole->range);
    if (unlikely(pool->lends) && hole->arena == &pool->shared) {
        rebin_if_borrower(hole->left);
        rebin_if_borrower(hole->right);
    }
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

/* NULL if there is no memory. */
struct arena *arena_new(struct pool *pool, void *stream, vmmem_graph_memory *memory);

/* Call this when some pages of a hole have become idle. */
void pool_join_bundles(struct pool *pool, const struct span *hole, struct window pages);

struct arena *pool_open_arena(struct layer *layer, void *stream, vmmem_graph_memory *memory);
size_t pool_arena_idle_bytes(struct layer *layer, const struct arena *arena);
void pool_settle_arena(struct layer *layer, struct arena *arena);
void pool_close_arena(struct layer *layer, struct arena *arena);

/* ---- check.c ---- */

vmmem_status pool_check(struct layer *layer);
