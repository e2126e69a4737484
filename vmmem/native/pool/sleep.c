/* Sleeping and waking. A sleeping pool keeps its blocks and their addresses, and has no memory. */
#include "pool/pool.h"
#include "ranges/sleeping_pages.h"
#include "support/error.h"

static void drop_contents(struct pool *pool) {
    for_each_range(range, pool) {
        range_drop_saved(range);
    }
}

/* The free pages of a graph memory are saved too: graphs that share one may pass data through them.
 */
static vmmem_status save_contents(struct pool *pool) {
    size_t nbytes = pool_reserved_bytes(pool), spare = os_headroom().spare;
    /* The system would grant the addresses, and kill the process as the copy filled them. */
    vmmem_status status = nbytes <= spare ? VMMEM_OK : VMMEM_OUT_OF_MEMORY;
    for_each_range(range, pool) {
        if (status == VMMEM_OK)
            status = range_save(pool->pages.backend, range);
    }
    if (status != VMMEM_OK)
        drop_contents(pool);
    if (status != VMMEM_OUT_OF_MEMORY)
        return status;
    return fail(status,
                "out of memory on cpu: the pool on %s needs %zu bytes to keep its contents while "
                "it sleeps, and the system has %zu to spare",
                device_name(pool->layer.allocator->device).text, nbytes, spare);
}

static void give_memory_back(struct pool *pool) {
    for_each_range(range, pool) {
        pages_put_to_sleep(&pool->pages, reached_pages(range));
    }
    pool_forget_headroom(pool);
}

vmmem_status pool_sleep(struct layer *layer, bool keep) {
    struct pool *pool = as_pool(layer);
    vmmem_allocator *allocator = layer->allocator;
    ASSERT_POOL_LOCKED(pool);
    if (allocator->exempt_bytes)
        return fail(VMMEM_INVALID_ARGUMENT,
                    "cannot put this pool to sleep: it serves malloc, whose blocks would be lost");
    bool was_asleep = allocator_set_asleep(allocator, true);
    allocator_shrink(allocator, 0);
    if (!keep) {
        drop_contents(pool);
    } else if (!was_asleep) {
        vmmem_status status = save_contents(pool);
        allocator_set_asleep(allocator, status == VMMEM_OK);
        TRY(status);
    }
    give_memory_back(pool);
    return VMMEM_OK;
}

/* Bundles go where they would for a new block. */
static vmmem_status wake_range(struct pool *pool, struct range *range, size_t most_pages) {
    for (const struct span *span = range->first; span; span = span->right) {
        if (span->kind != SPAN_BLOCK || is_growable(span))
            continue;
        size_t bundle_pages = pool_bundle_pages(pool, span->size, most_pages);
        if (bundle_pages > 1)
            TRY(pages_wake(&pool->pages,
                           pool_expectation(range, span_start(span), span->size, false).inner,
                           bundle_pages));
    }
    TRY(pages_wake(&pool->pages, reached_pages(range), 1));
    return range_restore(pool->pages.backend, range);
}

vmmem_status pool_wake(struct layer *layer, struct request *request) {
    struct pool *pool = as_pool(layer);
    ASSERT_POOL_LOCKED(pool);
    if (!layer->allocator->asleep)
        return VMMEM_OK;
    request->nbytes = pool->pages.sleeping << pool->page_shift;
    size_t most_pages = pool_most_pages(pool);
    if (!pool_admits(pool, request, 0))
        return VMMEM_OUT_OF_MEMORY;
    request->over_limit = pool->pages.resident > pool_page_limit(pool);
    vmmem_status status = pool->pages.resident <= most_pages ? VMMEM_OK : VMMEM_OUT_OF_MEMORY;
    for_each_range(range, pool) {
        if (status == VMMEM_OK)
            status = wake_range(pool, range, most_pages);
    }
    if (status != VMMEM_OK) {
        give_memory_back(pool);
        return status;
    }
    ASSERT(!pool->pages.sleeping);
    drop_contents(pool);
    allocator_set_asleep(layer->allocator, false);
    return VMMEM_OK;
}
