/* Breaks one internal contract, which an assertion must catch. It is linked with the library's own
 * code. Usage: broken_contracts lock | slot | page | alignment */
#include <string.h>

#include "expect.h"
#include "pool/pool.h"

int main(int argc, char **argv) {
    vmmem_allocator *allocator;
    void *small, *large;
    EXPECT(argc == 2);
    OK(vmmem_allocator_create(CPU, VMMEM_POOLED, &allocator));
    OK(vmmem_alloc(allocator, 100, 64, 0, NULL, &small));
    OK(vmmem_alloc(allocator, 4 * MIB, 64, 0, NULL, &large));
    struct pool *pool = as_pool(allocator->innermost);
    struct slab *slab = as_slab(address_map_get(pool->map, (uintptr_t)small));
    struct range *range = as_span(address_map_get(pool->map, (uintptr_t)large))->range;

    if (strcmp(argv[1], "lock") != 0)
        allocator_lock(allocator);
    if (strcmp(argv[1], "slot") == 0)
        slab_put(pool, (struct slot){small, &slab->states[slab->slots - 1]});
    else if (strcmp(argv[1], "page") == 0)
        pages_make_idle(&pool->pages, &pool->shared.idle, (struct window){range, 100, 101});
    else if (strcmp(argv[1], "alignment") == 0)
        pool_place(pool, &(struct request){.arena = &pool->shared},
                   &(struct placement){.size = 100, .alignment = GRANULE, .kind = SPAN_BLOCK});
    else
        pool_trim(pool, 0);
    return 0;
}
