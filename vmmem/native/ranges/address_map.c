#include "ranges/address_map.h"

#include "support/os.h"

#define LEAF_SPAN ((size_t)1 << LEAF_SHIFT)
#define LEAF_BYTES (LEAF_CELLS * sizeof(map_cell))

struct address_map process_map;

struct address_map *address_map_create(void) { return os_table_create(sizeof(struct address_map)); }

void address_map_destroy(struct address_map *map) {
    for (size_t index = 0; index < MAP_LEAVES; index++) {
        map_cell *leaf = load_relaxed(&map->leaves[index]);
        if (leaf)
            os_table_destroy(leaf, LEAF_BYTES);
    }
    os_table_destroy(map, sizeof *map);
}

NOINLINE bool address_map_add_leaf(struct address_map *map, size_t index) {
    map_cell *leaf = os_table_create(LEAF_BYTES), *none = NULL;
    if (!leaf)
        return false;
    if (!atomic_compare_exchange_strong(&map->leaves[index], &none, leaf))
        os_table_destroy(leaf, LEAF_BYTES);
    return true;
}

struct map_entry *address_map_search_down(struct address_map *map, uintptr_t address,
                                          uintptr_t lowest) {
    for (address = align_down(address, GRANULE);; address -= GRANULE) {
        struct map_entry *entry = address_map_get(map, address);
        if (entry || address <= lowest)
            return entry;
    }
}

void address_map_trim(struct address_map *map, uintptr_t start, size_t size) {
    for (uintptr_t end = start + size, next; start < end; start = next) {
        next = min_size(end, align_up(start + 1, LEAF_SPAN));
        map_cell *leaf = load_acquire(&map->leaves[start >> LEAF_SHIFT]);
        if (leaf)
            os_table_trim(&leaf[map_cell_index(start)], (next - start) / GRANULE * sizeof *leaf);
    }
}
