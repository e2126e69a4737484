/* A backend without virtual memory gives whole segments, and takes them back only whole. The pool
 * treats each as a range whose pages are all resident.
 *
 * Only a segment with no blocks can be given back. To find one without a search, the pool lists
 * each segment when it becomes empty, oldest first. A listed segment may since have been used
 * again; it is dropped from the list when its turn comes, so that allocating need not touch the
 * list. */
#include "pool/pool.h"
#include "support/error.h"

#define SMALL_SEGMENT (2 * MIB)

enum {
    /* A large segment is rounded up by at most 2^-5 of itself, so that similar sizes can share. */
    ROUNDING_BITS = 5,
    /* Idle segments are given back before the pool passes its peak need by this fraction. */
    SLACK_SHARE = 2,
};

static bool is_empty(const struct pool *pool, const struct range *segment) {
    const struct span *span = segment->first;
    return span->kind == SPAN_FREE && !span->right && span->arena == &pool->shared;
}

NOINLINE void pool_list_segment_if_empty(struct pool *pool, struct range *segment) {
    ASSERT_POOL_LOCKED(pool);
    if (!is_empty(pool, segment))
        return;
    segment->emptied_at = pool->pages.now;
    list_remove(&segment->in_empty_segments);
    list_append(&pool->empty_segments, &segment->in_empty_segments);
}

void pool_trim_segments(struct pool *pool, size_t keep, tick_count cutoff) {
    ASSERT_POOL_LOCKED(pool);
    while (pool->pages.idle > keep && !list_is_empty(&pool->empty_segments)) {
        struct range *segment = list_first(&pool->empty_segments, struct range, in_empty_segments);
        if (segment->emptied_at > cutoff)
            return;
        list_remove(&segment->in_empty_segments);
        list_init(&segment->in_empty_segments);
        if (!is_empty(pool, segment))
            continue;
        pages_remove_segment(&pool->pages, whole_pages(segment->first));
        address_map_trim(pool->map, segment->base, segment->size);
        pool_remove_range(pool, segment);
    }
}

static size_t room_below(const struct pool *pool, size_t bound) {
    return saturating_sub(bound,
                          pool_reserved_bytes(pool) + pool->layer.allocator->bytes_being_taken);
}

static size_t rounded_size(size_t needed) {
    if (zone_for(needed) == ZONE_SMALL)
        return SMALL_SEGMENT;
    return align_up(needed, (size_t)1 << (floor_log2(needed) - ROUNDING_BITS));
}

/* Gives back empty segments, so that a new one of `size` keeps the pool within its slack. */
static void make_room(struct pool *pool, size_t size) {
    size_t peak = max_size(pool->peak_placed_bytes, pool->placed_bytes + size);
    size_t bound =
        min_size(peak + peak / SLACK_SHARE + SMALL_SEGMENT, pool->layer.allocator->limit);
    size_t excess = saturating_sub(pool_reserved_bytes(pool) + size, bound);
    pool_trim_segments(
        pool, saturating_sub(pool->pages.idle, pool_pages_in(pool, excess + SEGMENT_PAGE - 1)),
        pool->pages.now);
}

vmmem_status pool_add_segment(struct pool *pool, struct request *request, struct arena *arena,
                              const struct placement *placement, struct span **hole) {
    vmmem_allocator *allocator = pool->layer.allocator;
    ASSERT_LOCKED(allocator);
    size_t size = align_up(placement->size, SEGMENT_PAGE);
    size_t rounded = align_up(rounded_size(placement->size), SEGMENT_PAGE);
    make_room(pool, rounded);
    if (request->effort != EFFORT_LAST && rounded <= room_below(pool, allocator->limit))
        size = rounded;
    request->over_limit = size > room_below(pool, allocator->limit);
    if (request->over_limit)
        return VMMEM_OUT_OF_MEMORY;

    allocator->bytes_being_taken += size;
    allocator_unlock(allocator);
    struct range *range;
    vmmem_status status = range_create_segment(allocator->backend, size, placement->alignment,
                                               request->stream, &range);
    allocator_lock(allocator);
    allocator->bytes_being_taken -= size;
    if (status != VMMEM_OK)
        return status;

    if (address_tree_find_overlap(&pool->ranges, range->base, range->size)) {
        void *raw = range->segment.raw;
        range_forget(range); /* Freeing the memory would take it from the segment that has it. */
        return backend_fail_overlap(raw);
    }
    /* The limit may have been lowered while the lock was released. */
    request->over_limit = pool_reserved_bytes(pool) + size > allocator->limit;
    if (request->over_limit) {
        pool_dispose_of_range(pool, range);
        return VMMEM_OUT_OF_MEMORY;
    }
    if (!(*hole = pool_enter_range(pool, arena, zone_for(placement->size), range)))
        return VMMEM_OUT_OF_MEMORY;
    pages_add_segment(&pool->pages, &arena->idle, whole_pages(*hole));
    pool_hole_changed(pool, *hole);
    return VMMEM_OK;
}
