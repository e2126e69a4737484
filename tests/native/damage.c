/* check() notices each kind of damage. This is linked with the library's own code, to reach it. */
#include "expect.h"
#include "pool/pool.h"
#include "streams/stream_layer.h"

static vmmem_allocator *allocator;
static int kinds;

/* Changes a field, expects the check to fail, and puts it back. */
#define DAMAGE(field, value)                                                                       \
    do {                                                                                           \
        __typeof__(field) saved = field;                                                           \
        field = value;                                                                             \
        EXPECT(vmmem_allocator_check(allocator) == VMMEM_CORRUPT && #field);                       \
        field = saved;                                                                             \
        OK(vmmem_allocator_check(allocator));                                                      \
        kinds++;                                                                                   \
    } while (0)

static void *take(size_t size) {
    void *ptr;
    OK(vmmem_alloc(allocator, size, 64, 0, NULL, &ptr));
    return ptr;
}

static void damage_a_pool(void) {
    OK(vmmem_allocator_create(CPU, VMMEM_POOLED, &allocator));
    void *small = take(100), *cached = take(100), *freed = take(6 * MIB), *large = take(5 * MIB);
    vmmem_raw_free(cached);
    vmmem_raw_free(freed);
    OK(vmmem_allocator_check(allocator));

    struct pool *pool = as_pool(allocator->innermost);
    struct map_entry *entry = address_map_get(pool->map, (uintptr_t)large);
    struct span *block = container_of(entry, struct span, entry), *hole = block->left;
    struct range *range = block->range;
    struct slab *slab = as_slab(address_map_get(pool->map, (uintptr_t)small));
    struct heap *heap = heap_of(hole);

    DAMAGE(block->size, block->size + GRANULE);
    DAMAGE(block->requested, block->requested - 1);
    DAMAGE(block->kind, SPAN_FREE);
    DAMAGE(block->left, NULL);
    DAMAGE(block->entry.owner, NULL);
    DAMAGE(hole->bin, hole->bin + 1);
    DAMAGE(hole->link.prev, &hole->link);
    DAMAGE(heap->occupied_levels, 0);
    DAMAGE(heap->occupied_bins[0], 1);
    DAMAGE(pool->map->leaves[(uintptr_t)large >> LEAF_SHIFT][map_cell_index((uintptr_t)large)],
           NULL);
    DAMAGE(range->pages[0].idle_run, 2);
    DAMAGE(range->pages[1].state, PAGE_ABSENT);
    DAMAGE(range->pages[4].state, PAGE_ABSENT);
    DAMAGE(range->pages[9].state, PAGE_RESIDENT);
    DAMAGE(pool->pages.idle, 0);
    DAMAGE(pool->pages.resident, pool->pages.resident - 1);
    DAMAGE(pool->shared.idle.pages, 0);
    DAMAGE(pool->placed_bytes, 0);
    DAMAGE(pool->class_bytes[slab->size_class], 0);
    DAMAGE(slab->taken, slab->taken - 1);
    DAMAGE(slab->first_free, 0);
    DAMAGE(slab->states[0], SLOT_CACHED);
    DAMAGE(slab->states[1], SLOT_CACHED);
    DAMAGE(slab->states[slab->slots], SLOT_FREE);
    DAMAGE(slab->lists->bytes, 0);
    DAMAGE(range->pages_reached, 1);
    DAMAGE(slab->lists, NULL);
    DAMAGE(allocator->innermost->stats.live_bytes, 0);
    DAMAGE(allocator->innermost->stats.frees, 0);
    DAMAGE(allocator->limit, MIB);
    if (pool_uses_caches(pool)) {
        struct cache_bin *bin = &current_cache->bins[slab->size_class];
        DAMAGE(bin->top, bin->top - 1);
        DAMAGE(bin->bottom->ptr, small);
        DAMAGE(current_cache->room, 0);
        DAMAGE(pool->shares.given, 0);
        DAMAGE(pool->shares.active, 0);
    }
}

static void damage_a_growable_block(void) {
    void *ptr;
    OK(vmmem_allocator_create(CPU, VMMEM_POOLED, &allocator));
    OK(vmmem_alloc_growable(allocator, 5 * MIB, 20 * MIB, 64, 0, NULL, &ptr));
    OK(vmmem_resize(allocator, ptr, MIB));
    struct pool *pool = as_pool(allocator->innermost);
    struct span *block = as_span(address_map_get(pool->map, (uintptr_t)ptr));
    DAMAGE(block->beyond_max, 20 * MIB);
    DAMAGE(block->range->pages[1].idle_run, 1);
    DAMAGE(block->range->pages[0].asleep, true);
    OK(vmmem_allocator_sleep(allocator, false));
    DAMAGE(pool->pages.sleeping, 0);
}

static void damage_a_naive_allocator_with_streams(void) {
    OK(vmmem_allocator_create((vmmem_device){VMMEM_CUDA, 0}, VMMEM_NAIVE, &allocator));
    uintptr_t start = (uintptr_t)take(100);
    struct stream_layer *streams = as_stream_layer(allocator->innermost->outer);
    struct tracked_block *block = live_block_at(streams, start);
    DAMAGE(allocator->innermost->stats.reserved_bytes, 0);
    DAMAGE(allocator->innermost->stats.allocs, 2);
    DAMAGE(streams->layer.stats.live_bytes, 0);
    DAMAGE(block->by_start.key, start + 8);
    DAMAGE(block->allocation.state->references, 0);
}

int main(void) {
    damage_a_pool();
    damage_a_growable_block();
    damage_a_naive_allocator_with_streams();
    printf("%d\n", kinds);
    return 0;
}
