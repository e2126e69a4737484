/* Records by address. The caller embeds a node in its own record, and does its own locking. A table
 * of zeros is empty. */
#pragma once

#include "support/assert.h"
#include "support/base.h"

struct hash_node {
    uintptr_t key;
    struct hash_node *next;
};

struct hash_table {
    struct hash_node **buckets;
    size_t bucket_count, count;
};

/* The body may free `node`, or put it in another table. */
#define for_each_hashed(node, table)                                                               \
    for (size_t bucket = 0; bucket < (table)->bucket_count; bucket++)                              \
        for (struct hash_node *node = (table)->buckets[bucket], *next_node;                        \
             node && (next_node = node->next, true); node = next_node)

/* Fibonacci hashing: the product's upper half depends on all the low bits of the address. */
static inline struct hash_node **hash_bucket(const struct hash_table *table, uintptr_t key) {
    ASSERT(table->bucket_count);
    uint64_t hash = key * UINT64_C(0x9e3779b97f4a7c15) >> 32;
    return &table->buckets[hash * table->bucket_count >> 32];
}

bool hash_table_grow(struct hash_table *table);

/* Call this before each addition. Returns false if there is no memory. */
static inline bool hash_table_prepare(struct hash_table *table) {
    return likely(table->count < table->bucket_count) || hash_table_grow(table);
}

static inline void hash_table_add(struct hash_table *table, struct hash_node *node) {
    struct hash_node **bucket = hash_bucket(table, node->key);
    node->next = *bucket;
    *bucket = node;
    table->count++;
}

/* NULL if there is none. */
static inline struct hash_node *hash_table_find(const struct hash_table *table, uintptr_t key) {
    struct hash_node *node = table->count ? *hash_bucket(table, key) : NULL;
    while (node && node->key != key)
        node = node->next;
    return node;
}

static inline void hash_table_remove(struct hash_table *table, struct hash_node *node) {
    struct hash_node **link = hash_bucket(table, node->key);
    for (; *link != node; link = &(*link)->next)
        ASSERT(*link);
    *link = node->next;
    table->count--;
}

/* Frees the buckets, but no record. */
void hash_table_destroy(struct hash_table *table);
