/* A segment tree in an array. Node 1 is the root, node n has the children 2n and 2n + 1, and the
 * leaves are the sections.
 *
 * Two ranges intersect exactly if one holds the first section of the other. So a raised range is
 * recorded twice: in the few nodes that together cover it, and in every node above its first
 * section. A query reads the first record from the nodes above its own first section, and the
 * second from the nodes that cover it. No value ever has to be pushed down the tree. */
#include "planner/planner.h"

bool range_max_init(struct range_max *tree, const struct part *part) {
    ASSERT(part->first < part->end && part->end - part->first <= INT32_MAX / 2);
    size_t leaves = (size_t)(part->end - part->first);
    int64_t *nodes = calloc(4 * leaves, sizeof *nodes);
    *tree =
        (struct range_max){part->first, (int32_t)leaves, nodes, nodes ? nodes + 2 * leaves : NULL};
    return nodes != NULL;
}

void range_max_destroy(struct range_max *tree) { free(tree->covering); }

static int32_t leaf(const struct range_max *tree, int32_t section) {
    ASSERT(section >= tree->first && section - tree->first <= tree->leaves);
    return section - tree->first + tree->leaves;
}

void range_max_raise(struct range_max *tree, int32_t first, int32_t end, int64_t value) {
    ASSERT(first < end);
    int64_t *covering = tree->covering, *starting = tree->starting;
    for (int32_t node = leaf(tree, first); node; node /= 2)
        starting[node] = max64(starting[node], value);
    for (int32_t left = leaf(tree, first), right = leaf(tree, end); left < right;
         left = (left + 1) / 2, right /= 2) {
        if (left % 2)
            covering[left] = max64(covering[left], value);
        if (right % 2)
            covering[right - 1] = max64(covering[right - 1], value);
    }
}

int64_t range_max_query(const struct range_max *tree, int32_t first, int32_t end) {
    ASSERT(first < end);
    int64_t highest = 0;
    for (int32_t node = leaf(tree, first); node; node /= 2)
        highest = max64(highest, tree->covering[node]);
    for (int32_t left = leaf(tree, first), right = leaf(tree, end); left < right;
         left = (left + 1) / 2, right /= 2) {
        if (left % 2)
            highest = max64(highest, tree->starting[left]);
        if (right % 2)
            highest = max64(highest, tree->starting[right - 1]);
    }
    return highest;
}
