/* The automatic limit refuses to place more bytes than the system has to spare.
 *
 * The system counts a block only as it is written. Two blocks that each fit could therefore both be
 * granted, and the process be killed as it filled them. So the unwritten parts of the pool's own
 * blocks count as taken. Finding those takes a system call for each page, and is put off for as
 * long as an upper bound on them is enough.
 *
 * What was granted once stays granted until the pool gives memory back, so a warm pool asks
 * nothing.
 */
#include "pool/pool.h"
#include "ranges/system_pages.h"

static size_t unwritten_placed_bytes(struct pool *pool) {
    size_t unwritten = 0;
    for_each_range(range, pool) {
        uintptr_t start = range->base;
        for (const struct span *span = range->first; span; span = span->right) {
            uintptr_t end = span_start(span);
            if (is_growable(span))
                end += window_bytes(pages_in_use(span));
            else if (span->kind == SPAN_BLOCK || span->kind == SPAN_SLAB)
                continue;
            unwritten += count_unwritten(start, end - start);
            start = span_end(span);
        }
        unwritten += count_unwritten(start, range->base + range->size - start);
    }
    return unwritten;
}

NOINLINE bool pool_ask_for_headroom(struct pool *pool, size_t more) {
    ASSERT_POOL_LOCKED(pool);
    ASSERT(pool->pages.backend->properties.has_system_pages);
    size_t granted = align_up(pool->placed_bytes + more, pool_page_size(pool));
    size_t growth = granted - pool->placed_bytes, spare = os_headroom().spare;
    if (growth > spare)
        return false;
    pool->unwritten_bound = min_size(pool->unwritten_bound, pool->placed_bytes);
    if (pool->unwritten_bound > spare - growth)
        pool->unwritten_bound = unwritten_placed_bytes(pool);
    if (pool->unwritten_bound > spare - growth)
        return false;
    pool->unwritten_bound += growth;
    pool->placed_bytes_granted = granted;
    return true;
}
