/* A hash table of the groups that could not be packed, each with the resting offsets that its
 * boxes had. If the same boxes come up again, and none can lie lower than it could then, they
 * must fail again.
 *
 * The table is only a cache: it is emptied when it is full, and it ignores large groups. Entries
 * are compared box by box, so a hash collision cannot lead to a false proof. */
#include <string.h>

#include "planner/search.h"

enum { BUCKETS = 1 << 16, CELLS = 1 << 21, MOST_COMPARED = 64, LARGEST_GROUP = 512 };

_Static_assert(1 + LARGEST_GROUP < CELLS, "the largest entry must fit in an empty table");

/* An entry is one `head` cell, followed by a `member` cell for each box. `older` is the index of
 * the next entry in the same bucket. */
union cell {
    struct {
        uint64_t hash;
        int32_t count, older;
    } head;
    struct {
        const struct box *box;
        int64_t resting;
    } member;
};

struct failed_groups {
    int32_t newest[BUCKETS]; /* the index of each bucket's latest entry; 0 if it has none */
    int32_t last_used;       /* cell 0 is never used */
    uint64_t stamp;
    union cell cells[CELLS];
};

static void forget_all(struct failed_groups *known) {
    memset(known->newest, 0, sizeof known->newest);
    known->last_used = 0;
}

struct failed_groups *failed_groups_create(void) {
    struct failed_groups *known = malloc(sizeof *known);
    if (known) {
        forget_all(known);
        known->stamp = 0;
    }
    return known;
}

/* Also marks the boxes with a new stamp, which tests for membership in constant time. */
static uint64_t stamp_and_hash(struct failed_groups *known, struct group group) {
    uint64_t hash = 0, stamp = ++known->stamp;
    for (int32_t index = 0; index < group.count; index++) {
        group.boxes[index]->stamp = stamp;
        hash += group.boxes[index]->hash;
    }
    return hash;
}

void failed_groups_add(struct failed_groups *known, struct group group) {
    if (group.count > LARGEST_GROUP)
        return;
    if (known->last_used + 1 + group.count >= CELLS)
        forget_all(known);
    uint64_t hash = stamp_and_hash(known, group);
    union cell *cell = &known->cells[known->last_used + 1];
    *cell = (union cell){.head = {hash, group.count, known->newest[hash % BUCKETS]}};
    for (int32_t index = 0; index < group.count; index++)
        *++cell = (union cell){.member = {group.boxes[index], group.boxes[index]->at.resting}};
    known->newest[hash % BUCKETS] = known->last_used + 1;
    known->last_used += 1 + group.count;
}

/* Whether every box of the entry is in the group that was stamped last, and lies no lower now. */
static bool matches_stamped_group(const struct failed_groups *known, const union cell *entry) {
    for (const union cell *cell = entry + 1; cell <= entry + entry->head.count; cell++)
        if (cell->member.box->stamp != known->stamp ||
            cell->member.box->at.lowest < cell->member.resting)
            return false;
    return true;
}

bool failed_groups_include(struct failed_groups *known, struct group group) {
    if (group.count > LARGEST_GROUP)
        return false;
    uint64_t hash = stamp_and_hash(known, group);
    int32_t at = known->newest[hash % BUCKETS];
    for (int compared = 0; at && compared < MOST_COMPARED; compared++) {
        const union cell *entry = &known->cells[at];
        if (entry->head.hash == hash && matches_stamped_group(known, entry))
            return true;
        at = entry->head.older;
    }
    return false;
}
