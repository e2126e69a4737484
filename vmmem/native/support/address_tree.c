#include "support/address_tree.h"

#include <search.h>

/* Overlapping intervals compare equal, so a search for one byte finds the interval around it. */
static int compare_nodes(const void *left, const void *right) {
    const struct tree_node *a = left, *b = right;
    if (a->start < b->start)
        return b->start - a->start >= footprint(a->nbytes) ? -1 : 0;
    return a->start - b->start >= footprint(b->nbytes) ? 1 : 0;
}

void address_tree_init(struct address_tree *tree) {
    tree->root = NULL;
    list_init(&tree->nodes);
}

enum tree_result address_tree_add(struct address_tree *tree, struct tree_node *node) {
    struct tree_node **found = tsearch(node, &tree->root, compare_nodes);
    if (!found || *found != node)
        return found ? TREE_OVERLAP : TREE_NO_MEMORY;
    list_append(&tree->nodes, &node->link);
    return TREE_ADDED;
}

void address_tree_remove(struct address_tree *tree, struct tree_node *node) {
    ASSERT(address_tree_find(tree, node->start) == node);
    tdelete(node, &tree->root, compare_nodes);
    list_remove(&node->link);
}

struct tree_node *address_tree_find_overlap(struct address_tree *tree, uintptr_t start,
                                            size_t nbytes) {
    struct tree_node key = {.start = start, .nbytes = nbytes};
    struct tree_node **found = tfind(&key, &tree->root, compare_nodes);
    return found ? *found : NULL;
}

bool address_tree_count(struct address_tree *tree, size_t *nodes, size_t *bytes) {
    *nodes = *bytes = 0;
    list_for_each(node, &tree->nodes, struct tree_node, link) {
        if (address_tree_find(tree, node->start) != node ||
            address_tree_find(tree, node->start + footprint(node->nbytes) - 1) != node)
            return false;
        ++*nodes;
        *bytes += node->nbytes;
    }
    return true;
}
