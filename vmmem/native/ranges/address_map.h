/* From an address to the pool's record of it, in two loads and with no lock. */
#pragma once

#include "support/base.h"

/* Spans start and end on granules, and the map has one cell for each granule. */
#define GRANULE_SHIFT 12
#define GRANULE ((size_t)1 << GRANULE_SHIFT)

#define ADDRESS_BITS 48
#define LEAF_SHIFT 30
#define LEAF_CELLS ((size_t)1 << (LEAF_SHIFT - GRANULE_SHIFT))
#define MAP_LEAVES ((size_t)1 << (ADDRESS_BITS - LEAF_SHIFT))

/* What a cell points to. It is a member of a large block's span, or of a slab. */
struct map_entry {
    struct vmmem_allocator *owner;
    uintptr_t start;
    uint32_t slot_size; /* 0 for a large block */
    bool exempt;        /* from vmmem_exempt_alloc */
};

typedef _Atomic(struct map_entry *) map_cell;

/* Leaves last as long as the map, so any address can be looked up at any time. */
struct address_map {
    _Atomic(map_cell *) leaves[MAP_LEAVES];
};

/* For every pool whose addresses are unique in the process. */
extern struct address_map process_map;

/* A map for one pool alone. */
struct address_map *address_map_create(void);
void address_map_destroy(struct address_map *map);

static inline size_t map_cell_index(uintptr_t address) {
    return (address >> GRANULE_SHIFT) & (LEAF_CELLS - 1);
}

static inline struct map_entry *address_map_get(struct address_map *map, uintptr_t address) {
    if (unlikely(address >> LEAF_SHIFT >= MAP_LEAVES))
        return NULL;
    map_cell *leaf = load_acquire(&map->leaves[address >> LEAF_SHIFT]);
    return likely(leaf) ? load_acquire(&leaf[map_cell_index(address)]) : NULL;
}

bool address_map_add_leaf(struct address_map *map, size_t index);

/* Makes sure that the cells of [start, start + size) can be set. */
static inline bool address_map_prepare(struct address_map *map, uintptr_t start, size_t size) {
    for (size_t leaf = start >> LEAF_SHIFT; leaf <= (start + size - 1) >> LEAF_SHIFT; leaf++)
        if (unlikely(!load_acquire(&map->leaves[leaf])) && !address_map_add_leaf(map, leaf))
            return false;
    return true;
}

static inline void address_map_set(struct address_map *map, uintptr_t start, size_t size,
                                   struct map_entry *entry) {
    ASSERT(is_aligned(start, GRANULE));
    for (uintptr_t address = start; address < start + size; address += GRANULE) {
        map_cell *leaf = load_relaxed(&map->leaves[address >> LEAF_SHIFT]);
        ASSERT(leaf);
        store_release(&leaf[map_cell_index(address)], entry);
    }
}

/* The last cell that is set from `lowest` up to `address`, or NULL. */
struct map_entry *address_map_search_down(struct address_map *map, uintptr_t address,
                                          uintptr_t lowest);

/* Gives back the memory of cells that are all empty. */
void address_map_trim(struct address_map *map, uintptr_t start, size_t size);
