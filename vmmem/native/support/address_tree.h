/* A set of address intervals that do not overlap, in libc's balanced tree. The caller embeds a node
 * in its own record, and does its own locking. */
#pragma once

#include "support/list.h"

struct tree_node {
    uintptr_t start;
    size_t nbytes;
    struct link link;
};

struct address_tree {
    void *root;
    struct link nodes; /* in the order in which they were added */
};

/* An empty block still takes one byte, so that it has an address of its own. */
static inline size_t footprint(size_t nbytes) { return max_size(nbytes, 1); }

enum tree_result { TREE_ADDED, TREE_NO_MEMORY, TREE_OVERLAP };

void address_tree_init(struct address_tree *tree);
enum tree_result address_tree_add(struct address_tree *tree, struct tree_node *node);
void address_tree_remove(struct address_tree *tree, struct tree_node *node);

/* Some node that overlaps [start, start + nbytes), or NULL. */
struct tree_node *address_tree_find_overlap(struct address_tree *tree, uintptr_t start,
                                            size_t nbytes);

/* The node that contains an address, or NULL. */
static inline struct tree_node *address_tree_find(struct address_tree *tree, uintptr_t address) {
    return address_tree_find_overlap(tree, address, 1);
}

/* The node that starts exactly at an address, or NULL. */
static inline struct tree_node *address_tree_find_start(struct address_tree *tree,
                                                        uintptr_t address) {
    struct tree_node *node = address_tree_find(tree, address);
    return node && node->start == address ? node : NULL;
}

/* Counts the nodes and their bytes. Returns false if a search fails to find one of them. */
bool address_tree_count(struct address_tree *tree, size_t *nodes, size_t *bytes);
