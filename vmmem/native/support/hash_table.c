#include "support/hash_table.h"

#include <stdlib.h>

enum { FIRST_BUCKET_COUNT = 8 };

bool hash_table_grow(struct hash_table *table) {
    struct hash_table larger = {.bucket_count = max_size(2 * table->count, FIRST_BUCKET_COUNT)};
    if (!(larger.buckets = calloc(larger.bucket_count, sizeof *larger.buckets)))
        return false;
    for_each_hashed(node, table) { hash_table_add(&larger, node); }
    free(table->buckets);
    *table = larger;
    return true;
}

void hash_table_destroy(struct hash_table *table) { free(table->buckets); }
