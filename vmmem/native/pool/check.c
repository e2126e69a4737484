/* Recounts a pool from its spans, and compares every list and counter with the result. */
#include "pool/pool.h"
#include "support/error.h"

struct tally {
    size_t free_spans, placed_bytes, exempt_bytes, exempt_live_bytes;
    size_t live_blocks, live_bytes;
    size_t cached_slots, partial_slabs, class_bytes[CLASS_COUNT];
    size_t cache_capacity, active_caches;
    size_t resident_pages, sleeping_pages, idle_pages, idle_runs;
};

static vmmem_status check_slab(struct pool *pool, const struct span *span, struct tally *tally) {
    struct slab *slab = span->slab;
    size_t slot_size = slab->entry.slot_size;
    VERIFY(slab->span == span && slab_slot_address(slab, 1) >= span_start(span));
    VERIFY(slab_slot_address(slab, slab->slots + 1u) <= span_end(span));
    VERIFY(slab->entry.owner == pool->layer.allocator);
    VERIFY(slab->size_class < CLASS_COUNT && slot_size == class_slot_size(slab->size_class));
    VERIFY(slab->slots == span->size / slot_size);
    for (uintptr_t address = span_start(span); address < span_end(span); address += GRANULE)
        VERIFY(address_map_get(pool->map, address) == &slab->entry);

    size_t taken = 0;
    for (size_t index = 1; index <= slab->slots; index++) {
        unsigned state = load_relaxed(&slab->states[index]);
        taken += state < SLOT_FREE;
        tally->cached_slots += state == SLOT_CACHED;
        if (state < SLOT_CACHED) {
            VERIFY(state <= slot_size);
            tally->live_blocks++;
            tally->live_bytes += slot_size - state;
        }
    }
    VERIFY(taken == slab->taken && taken > 0);
    VERIFY(load_relaxed(&slab->states[0]) >= SLOT_FREE);
    VERIFY(load_relaxed(&slab->states[slab->slots + 1]) >= SLOT_FREE);

    size_t index = slab->first_free;
    for (size_t listed = taken; listed < slab->slots; listed++) {
        VERIFY(index >= 1 && index <= slab->slots &&
               load_relaxed(&slab->states[index]) >= SLOT_FREE);
        index = load_relaxed(&slab->states[index]) - SLOT_FREE;
    }
    VERIFY(index == slab->slots + 1u);
    tally->class_bytes[slab->size_class] += span->size;
    tally->partial_slabs += taken < slab->slots;
    return VMMEM_OK;
}

static vmmem_status check_block(struct pool *pool, const struct span *span, struct tally *tally) {
    VERIFY(span->entry.owner == pool->layer.allocator && !span->entry.slot_size);
    if (is_growable(span))
        VERIFY(span->requested <= growable_max_nbytes(span) && !span->offset &&
               is_aligned(span_start(span) | span->size, pool_page_size(pool)));
    else
        VERIFY(span->size == align_up(span->offset + max_size(span->requested, 1), GRANULE));
    VERIFY(span->offset < GRANULE);
    for (uintptr_t address = span_start(span);
         address == span_start(span) || address < used_end(span);
         address = stride_start(address) + MAP_STRIDE)
        VERIFY(address_map_get(pool->map, address) == &span->entry);
    tally->live_blocks++;
    tally->live_bytes += span->requested;
    tally->exempt_bytes += span->entry.exempt ? span->size : 0;
    tally->exempt_live_bytes += span->entry.exempt ? span->requested : 0;
    return VMMEM_OK;
}

static vmmem_status check_pages_in_use(const struct span *span) {
    struct window used = pages_in_use(span);
    const struct page *pages = span->range->pages;
    for (size_t page = used.first; page < used.end; page++)
        VERIFY(page < span->range->pages_reached && pages[page].state == PAGE_RESIDENT &&
               !pages[page].idle_run);
    return VMMEM_OK;
}

/* Idle runs cover exactly the resident pages of a free window. */
static vmmem_status check_idle_runs(struct window window, bool shared, struct tally *tally) {
    size_t left_in_run = 0;
    for (size_t index = window.first; index < window.end; index++) {
        const struct page *page = &window.range->pages[index];
        if (page->idle_run) {
            VERIFY(!left_in_run && page->range == window.range);
            left_in_run = page->idle_run;
            tally->idle_runs++;
            tally->idle_pages += left_in_run;
        }
        /* A bundle that was split between two runs could never be given back. */
        VERIFY(!page->idle_run || index == window.first || !shared ||
               window.range->tags[index] != TAG_BUNDLED);
        VERIFY((page->state == PAGE_RESIDENT) == (left_in_run > 0));
        left_in_run -= left_in_run > 0;
    }
    VERIFY(!left_in_run);
    return VMMEM_OK;
}

static vmmem_status check_hole(struct pool *pool, const struct span *hole, struct tally *tally) {
    VERIFY(!hole->right || hole->right->kind != SPAN_FREE || hole->right->arena != hole->arena);
    VERIFY(!address_map_get(pool->map, span_start(hole)));
    VERIFY(hole->range->holds_growables == (hole->arena == pool->growables));
    tally->free_spans++;
    return hole->range->holds_growables
               ? VMMEM_OK
               : check_idle_runs(whole_pages(hole), hole->arena == &pool->shared, tally);
}

/* Between growable blocks, one run may lie across holes and their room to grow alike. */
static vmmem_status check_between_growables(struct range *range, struct tally *tally) {
    struct window between = {range, 0, 0};
    for (const struct span *span = range->first; span; span = span->right) {
        if (!is_growable(span) || !span->requested)
            continue;
        between.end = pages_in_use(span).first;
        TRY(check_idle_runs(between, true, tally));
        between.first = pages_in_use(span).end;
    }
    between.end = range->size >> range->page_shift;
    return check_idle_runs(between, true, tally);
}

static vmmem_status check_range(struct pool *pool, struct range *range, struct tally *tally) {
    uintptr_t address = range->base;
    for (const struct span *span = range->first, *left = NULL; span; span = span->right) {
        VERIFY(span->range == range && span->left == left && span_start(span) == address);
        VERIFY(span->size > 0 && span->size % GRANULE == 0);
        VERIFY(span->size <= range->base + range->size - address);
        if (span->kind == SPAN_FREE) {
            TRY(check_hole(pool, span, tally));
        } else if (span->kind == SPAN_LOST) {
            VERIFY(range->pages[page_at(range, address)].state == PAGE_LOST);
        } else {
            TRY(check_pages_in_use(span));
            TRY((span->kind == SPAN_SLAB ? check_slab : check_block)(pool, span, tally));
            tally->placed_bytes +=
                is_growable(span) ? window_bytes(pages_in_use(span)) : span->size;
        }
        VERIFY(span->right || span == range->last);
        left = span;
        address = span_end(span);
    }
    VERIFY(address == range->base + range->size);
    VERIFY(address_tree_find(&pool->ranges, address - 1) == &range->in_pool);
    if (range->holds_growables)
        TRY(check_between_growables(range, tally));
    bool empty = range->first->kind == SPAN_FREE && !range->first->right;
    if (!pool->pages.backend->paging && empty && range->first->arena == &pool->shared)
        VERIFY(!list_is_empty(&range->in_empty_segments));
    for (size_t page = 0; page < page_at(range, address); page++) {
        bool resident = range->pages[page].state == PAGE_RESIDENT;
        VERIFY(!range->pages[page].asleep || (resident && pool_is_asleep(pool)));
        tally->resident_pages += resident;
        tally->sleeping_pages += range->pages[page].asleep;
    }
    VERIFY(!range->saved || pool_is_asleep(pool));
    return VMMEM_OK;
}

static vmmem_status check_slab_lists(const struct slab_lists *lists, struct tally *listed) {
    size_t bytes = 0;
    for (unsigned size_class = 0; size_class < CLASS_COUNT; size_class++) {
        list_for_each(slab, &lists->partial[size_class], struct slab, link) {
            VERIFY(link_is_sound(&slab->link));
            VERIFY(slab->lists == lists && slab->size_class == size_class);
            VERIFY(slab->taken < slab->slots);
            listed->partial_slabs++;
            bytes += slab->span->size;
        }
    }
    VERIFY(bytes == lists->bytes && bytes <= lists->capacity);
    return VMMEM_OK;
}

static vmmem_status check_cache(struct pool *pool, const struct thread_cache *cache,
                                struct tally *listed) {
    size_t cached_bytes = 0;
    for (unsigned size_class = 0; size_class < CLASS_COUNT; size_class++) {
        const struct cache_bin *bin = &cache->bins[size_class];
        VERIFY(bin->bottom <= bin->top && bin->top <= bin->limit);
        VERIFY(bin->limit == bin->bottom || bin->limit - bin->bottom == cache->bin_depth);
        cached_bytes += (size_t)(bin->top - bin->bottom) * bin->slot_size;
        for (const struct slot *slot = bin->bottom; slot < bin->top; slot++) {
            struct map_entry *entry = address_map_get(pool->map, (uintptr_t)slot->ptr);
            VERIFY(entry && entry->owner == pool->layer.allocator &&
                   entry->slot_size == bin->slot_size);
            struct slab *slab = as_slab(entry);
            VERIFY(slot->state == &slab->states[slab_index_of(slab, (uintptr_t)slot->ptr)]);
            VERIFY(load_relaxed(slot->state) == SLOT_CACHED);
            listed->cached_slots++;
        }
    }
    VERIFY(cached_bytes <= cache->capacity && cache->room == cache->capacity - cached_bytes);
    listed->cache_capacity += cache->capacity;
    listed->active_caches += cache->active;
    return check_slab_lists(&cache->slabs, listed);
}

static vmmem_status check_arena(const struct arena *arena, struct tally *listed) {
    for (unsigned zone = 0; zone < ZONE_COUNT; zone++)
        TRY(heap_check(&arena->heaps[zone], arena, &listed->free_spans));
    size_t idle_pages = 0;
    list_for_each(head, &arena->idle.runs, struct page, by_age) {
        VERIFY(link_is_sound(&head->by_age) && head->idle_run);
        listed->idle_runs++;
        idle_pages += head->idle_run;
    }
    VERIFY(idle_pages == arena->idle.pages);
    return check_slab_lists(&arena->slabs, listed);
}

static vmmem_status check_structures(struct pool *pool) {
    struct tally found = {0}, listed = {0};
    for_each_range(range, pool) {
        TRY(check_range(pool, range, &found));
    }

    list_for_each(arena, &pool->arenas, struct arena, link) {
        TRY(check_arena(arena, &listed));
    }
    for_each_cache(cache, pool) {
        TRY(check_cache(pool, cache, &listed));
    }
    VERIFY(found.free_spans == listed.free_spans);
    VERIFY(found.partial_slabs == listed.partial_slabs);
    VERIFY(found.cached_slots == listed.cached_slots);
    VERIFY(listed.cache_capacity == pool->shares.given && pool->shares.given <= ALL_CACHES_BYTES);
    VERIFY(listed.active_caches == pool->shares.active);
    for (unsigned size_class = 0; size_class < CLASS_COUNT; size_class++)
        VERIFY(found.class_bytes[size_class] == pool->class_bytes[size_class]);
    VERIFY(found.idle_runs == listed.idle_runs);

    const vmmem_stats *stats = &pool->layer.stats;
    VERIFY(found.placed_bytes == pool->placed_bytes);
    VERIFY(found.exempt_bytes == pool->layer.allocator->exempt_bytes);
    VERIFY(found.exempt_live_bytes == pool->layer.allocator->exempt_live_bytes);
    VERIFY(found.live_blocks == stats->allocs - stats->frees);
    VERIFY(found.live_bytes == stats->live_bytes);
    VERIFY(found.idle_pages == pool->pages.idle + pool->pages.withheld);
    VERIFY(found.resident_pages == pool->pages.resident);
    VERIFY(found.sleeping_pages == pool->pages.sleeping);
    VERIFY(found.resident_pages - found.sleeping_pages <= pool->pages.peak_resident);
    VERIFY(found.resident_pages - found.sleeping_pages <= pool_page_limit(pool));
    return VMMEM_OK;
}

vmmem_status pool_check(struct layer *layer) {
    struct pool *pool = as_pool(layer);
    caches_stop(pool);
    vmmem_status status = check_structures(pool);
    caches_resume(pool);
    return status;
}
