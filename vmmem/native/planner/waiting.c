/* A k-d tree over the points (first, end). The entries within a valley are those with a late enough
 * first and an early enough end, so each slot of a node sums up the entries under it by their
 * latest first, earliest end and highest priority. A query skips the slots that can hold nothing
 * better than it has found. The shape is built once, and each pass only refills the slots. */
#include <string.h>

#include "planner/passes.h"

enum { STEPS_PER_NODE = 20 };

/* A slot with nothing under it has the priority 0. A priority is the bits of a positive float,
 * which compare as the floats do. */
struct node {
    int32_t first[FAN_OUT], end[FAN_OUT], priority[FAN_OUT];
};

/* ---- The shape ---- */

static int32_t key(struct entry entry, bool by_end) { return by_end ? entry.end : entry.first; }

/* Quickselect: afterwards, no entry before `middle` has a greater key than any from there on. */
static void partition(struct entry *entries, int32_t count, int32_t middle, bool by_end) {
    uint64_t random = 0;
    for (int32_t low = 0, high = count - 1; low < high;) {
        int32_t pivot = key(entries[low + (int32_t)random_below(&random, high - low + 1)], by_end);
        int32_t left = low, right = high;
        while (left <= right) {
            while (key(entries[left], by_end) < pivot)
                left++;
            while (key(entries[right], by_end) > pivot)
                right--;
            if (left <= right) {
                struct entry moved = entries[left];
                entries[left++] = entries[right];
                entries[right--] = moved;
            }
        }
        if (middle <= right)
            high = right;
        else if (middle >= left)
            low = left;
        else
            return;
    }
}

/* Splits the entries by the coordinate in which they differ most, and then each side again. The
 * first side gets a power of two of them, so that the splits fall between the nodes. */
static void arrange(struct entry *entries, int32_t count) {
    if (count <= FAN_OUT)
        return;
    struct entry least = entries[0], most = entries[0];
    for (const struct entry *entry = entries; entry < entries + count; entry++) {
        least.first = (int32_t)min64(least.first, entry->first);
        least.end = (int32_t)min64(least.end, entry->end);
        most.first = (int32_t)max64(most.first, entry->first);
        most.end = (int32_t)max64(most.end, entry->end);
    }
    int32_t middle = 1 << floor_log2((size_t)count - 1);
    partition(entries, count, middle, most.end - least.end > most.first - least.first);
    arrange(entries, middle);
    arrange(entries + middle, count - middle);
}

static int32_t nodes_for(int32_t slots) { return (slots + FAN_OUT - 1) / FAN_OUT; }

bool waiting_init(struct waiting *tree, struct entry *entries, int32_t count, bool has_obstacles,
                  struct meter *meter) {
    ASSERT(count > 0);
    *tree = (struct waiting){.entries = entries, .count = count, .meter = meter};
    arrange(entries, count);
    do {
        ASSERT(tree->levels < MOST_LEVELS);
        int32_t level = tree->levels++;
        count = nodes_for(count);
        tree->nodes[level] = calloc((size_t)count, sizeof(struct node));
        if (has_obstacles)
            tree->lowest_floors[level] = calloc((size_t)count * FAN_OUT, sizeof(int64_t));
        if (!tree->nodes[level] || (has_obstacles && !tree->lowest_floors[level]))
            return false;
    } while (count > 1);
    return true;
}

void waiting_destroy(struct waiting *tree) {
    for (int32_t level = 0; level < tree->levels; level++) {
        free(tree->nodes[level]);
        free(tree->lowest_floors[level]);
    }
    free(tree->entries);
}

/* ---- Changes ---- */

/* Returns whether the slot had other values before. */
static bool set_slot(struct node *nodes, uint32_t slot, int32_t first, int32_t end,
                     int32_t priority) {
    struct node *node = &nodes[slot / FAN_OUT];
    slot %= FAN_OUT;
    bool changed =
        node->first[slot] != first || node->end[slot] != end || node->priority[slot] != priority;
    node->first[slot] = first;
    node->end[slot] = end;
    node->priority[slot] = priority;
    return changed;
}

/* Sums up a node in its slot on the next level, and returns whether that changed. */
static bool sum_up(struct waiting *tree, int32_t level, int32_t index) {
    const struct node *node = &tree->nodes[level][index];
    int32_t first = 0, end = INT32_MAX, priority = 0;
    for (int slot = 0; slot < FAN_OUT; slot++) {
        first = node->first[slot] > first ? node->first[slot] : first;
        end = node->end[slot] < end ? node->end[slot] : end;
        priority = node->priority[slot] > priority ? node->priority[slot] : priority;
    }
    bool changed = set_slot(tree->nodes[level + 1], (uint32_t)index, first, end, priority);
    if (tree->lowest_floors[0]) {
        int64_t lowest = INT64_MAX;
        for (int slot = 0; slot < FAN_OUT; slot++)
            lowest = min64(lowest, tree->lowest_floors[level][index * FAN_OUT + slot]);
        changed |= tree->lowest_floors[level + 1][index] != lowest;
        tree->lowest_floors[level + 1][index] = lowest;
    }
    tree->meter->steps += STEPS_PER_NODE;
    return changed;
}

static void empty_slot(struct waiting *tree, int32_t level, int32_t slot) {
    set_slot(tree->nodes[level], (uint32_t)slot, 0, INT32_MAX, 0);
    if (tree->lowest_floors[0])
        tree->lowest_floors[level][slot] = INT64_MAX;
}

void waiting_refill(struct waiting *tree, const float *priorities) {
    for (int32_t slot = 0; slot < tree->count; slot++) {
        struct entry entry = tree->entries[slot];
        int32_t priority;
        memcpy(&priority, &priorities[entry.item], sizeof priority);
        ASSERT(priority > 0);
        set_slot(tree->nodes[0], (uint32_t)slot, entry.first, entry.end, priority);
        if (tree->lowest_floors[0])
            tree->lowest_floors[0][slot] = 0;
    }
    for (int32_t level = 0, slots = tree->count; level < tree->levels; level++) {
        for (int32_t slot = slots; slot % FAN_OUT; slot++)
            empty_slot(tree, level, slot);
        slots = nodes_for(slots);
        for (int32_t index = 0; level + 1 < tree->levels && index < slots; index++)
            sum_up(tree, level, index);
    }
}

static void sum_up_above(struct waiting *tree, int32_t slot) {
    for (int32_t level = 0; level + 1 < tree->levels && sum_up(tree, level, slot /= FAN_OUT);)
        level++;
}

void waiting_remove(struct waiting *tree, int32_t entry) {
    empty_slot(tree, 0, entry);
    sum_up_above(tree, entry);
}

void waiting_defer(struct waiting *tree, int32_t entry, int64_t floor) {
    ASSERT(floor > tree->lowest_floors[0][entry]);
    tree->lowest_floors[0][entry] = floor;
    sum_up_above(tree, entry);
}

/* ---- Queries ---- */

struct query {
    struct valley valley;
    int32_t entry, priority; /* the best so far */
};

static bool may_lie_within(const struct node *node, int slot, struct valley valley) {
    return (node->first[slot] >= valley.first) & (node->end[slot] <= valley.end);
}

/* It goes into the most promising slot first, because what it finds there rules out most others. */
static void find_best(struct waiting *tree, int32_t level, int32_t index, struct query *query) {
    const struct node *node = &tree->nodes[level][index];
    int32_t priorities[FAN_OUT];
    for (int slot = 0; slot < FAN_OUT; slot++)
        priorities[slot] = node->priority[slot] & -may_lie_within(node, slot, query->valley);
    for (int slot = 0; tree->lowest_floors[0] && slot < FAN_OUT; slot++)
        priorities[slot] &=
            -(tree->lowest_floors[level][index * FAN_OUT + slot] <= query->valley.floor);
    tree->meter->steps += STEPS_PER_NODE;
    for (;;) {
        int64_t highest = 0; /* a priority, with its slot in the lowest bits */
        for (int slot = 0; slot < FAN_OUT; slot++)
            highest = max64(highest, (int64_t)priorities[slot] * FAN_OUT + slot);
        int32_t slot = (int32_t)(highest % FAN_OUT);
        if (priorities[slot] <= query->priority)
            return;
        if (level == 0) {
            query->entry = index * FAN_OUT + slot;
            query->priority = priorities[slot];
            return;
        }
        find_best(tree, level - 1, index * FAN_OUT + slot, query);
        if (priorities[slot] == query->priority)
            return;
        priorities[slot] = 0;
    }
}

int32_t waiting_best(struct waiting *tree, struct valley valley) {
    struct query query = {valley, NO_ENTRY, 0};
    find_best(tree, tree->levels - 1, 0, &query);
    return query.entry;
}

static int64_t find_floor(struct waiting *tree, int32_t level, int32_t index, struct valley valley,
                          int64_t most) {
    tree->meter->steps += STEPS_PER_NODE;
    for (int slot = 0; slot < FAN_OUT; slot++) {
        int64_t floor = tree->lowest_floors[level][index * FAN_OUT + slot];
        if (floor < most && may_lie_within(&tree->nodes[level][index], slot, valley))
            most =
                level ? find_floor(tree, level - 1, index * FAN_OUT + slot, valley, most) : floor;
    }
    return most;
}

int64_t waiting_next_floor(struct waiting *tree, struct valley valley, int64_t most) {
    return tree->lowest_floors[0] ? find_floor(tree, tree->levels - 1, 0, valley, most) : most;
}
