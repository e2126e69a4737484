/* Finding the live block around any address, and listing all the live blocks or extents. */
#include "pool/pool.h"

static struct found_block block_in(const struct span *span) {
    struct found_block block = {
        .base = (void *)block_start(span), .nbytes = span->requested, .exempt = span->entry.exempt};
    if ((block.growable = is_growable(span))) {
        block.zeroes_growth = span->zeroes_growth;
        block.max_nbytes = growable_max_nbytes(span);
    }
    return block;
}

bool pool_find(struct layer *layer, uintptr_t address, struct found_block *block) {
    struct pool *pool = as_pool(layer);
    ASSERT_POOL_LOCKED(pool);
    /* The address map may be shared with other pools, whose records our lock does not guard. So
     * first make sure that the address is in one of this pool's ranges. */
    struct tree_node *node = address_tree_find(&pool->ranges, address);
    if (!node)
        return false;
    const struct range *range = container_of(node, struct range, in_pool);
    /* An empty growable block has no page. */
    if (!range->holds_growables && range->pages[page_at(range, address)].state != PAGE_RESIDENT)
        return false;
    struct map_entry *entry = pool_entry_at_or_before(pool, range, address);
    if (!entry)
        return false;
    if (!entry->slot_size) {
        *block = block_in(as_span(entry));
        return true;
    }
    struct slab *slab = as_slab(entry);
    if (address >= span_end(slab->span))
        return false;
    struct slot slot;
    *block =
        (struct found_block){.base = (void *)slab_slot_address(slab, slab_index_of(slab, address))};
    return slab_live_slot(slab, block->base, &slot, &block->nbytes);
}

static void visit_slots(struct slab *slab, block_visitor visit, void *context) {
    for (size_t index = 1; index <= slab->slots; index++) {
        struct found_block block = {.base = (void *)slab_slot_address(slab, index)};
        struct slot slot;
        if (slab_live_slot(slab, block.base, &slot, &block.nbytes))
            visit(context, block);
    }
}

void pool_visit(struct layer *layer, block_visitor visit, void *context) {
    ASSERT_LOCKED(layer->allocator);
    for_each_range(range, as_pool(layer)) {
        for (const struct span *span = range->first; span; span = span->right) {
            if (span->kind == SPAN_BLOCK)
                visit(context, block_in(span));
            else if (span->kind == SPAN_SLAB)
                visit_slots(span->slab, visit, context);
        }
    }
}

static void visit_addresses(const struct span *span, uintptr_t start, uintptr_t end,
                            extent_visitor visit, void *context) {
    visit(context, (vmmem_extent){(void *)start, end - start, span->arena->stream,
                                  span->arena->graph_memory});
}

void pool_visit_extents(struct layer *layer, extent_visitor visit, void *context) {
    ASSERT_LOCKED(layer->allocator);
    for_each_range(range, as_pool(layer)) {
        for (const struct span *span = range->first; span; span = span->right) {
            struct window pages = pages_touched(range, span_start(span), span_end(span));
            for_each_run(run, pages, PAGE_RESIDENT) {
                visit_addresses(span, max_size(span_start(span), page_address(range, run.first)),
                                min_size(span_end(span), page_address(range, run.end)), visit,
                                context);
            }
        }
    }
}
