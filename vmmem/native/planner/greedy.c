/* The quick plan: it takes the items in a fixed order, and puts each in the lowest gap that it
 * fits. */
#include "planner/planner.h"

/* Finding a gap takes one step for each placed item that conflicts, which is quadratic in all if
 * most items do. Once time is up, this many steps for each item are allowed on average. The
 * items that are left after that are stacked on top, in logarithmic time each. */
enum { STEPS_WHEN_OUT_OF_TIME = 64 };

/* An item's sort keys. Higher keys go first, and items with fixed offsets before all others. */
struct ranked {
    double major, minor;
    int32_t index;
};

/* The range of offsets that a placed item occupies. */
struct taken {
    int64_t start, end;
};

struct greedy {
    const struct part *part;
    int64_t *offsets;
    /* A binary tree whose leaves are the items. Each node holds the latest end among the placed
     * items under it, or 0, so that the search for conflicts can skip whole subtrees. */
    int32_t *last_end, leaves;
    struct taken *taken;
    size_t taken_count;
};

static struct ranked rank(const struct item *item, int32_t index, enum order order) {
    double size = (double)item->padded_size, length = item->end - item->first;
    if (item->fixed_offset != NOT_FIXED)
        return (struct ranked){__builtin_inf(), 0, index};
    if (order == LARGEST_FIRST)
        return (struct ranked){size, length, index};
    return (struct ranked){order == LONGEST_FIRST ? length : length * size, size, index};
}

static int by_rank(const void *left, const void *right) {
    const struct ranked *a = left, *b = right;
    if (a->major != b->major)
        return a->major > b->major ? -1 : 1;
    if (a->minor != b->minor)
        return a->minor > b->minor ? -1 : 1;
    return a->index - b->index;
}

static int by_start(const void *left, const void *right) {
    const struct taken *a = left, *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

/* Adds to `taken` each placed item under `node` that conflicts with `item`. The node spans
 * `width` items from `first_index`. */
static void collect_conflicts(struct greedy *greedy, const struct item *item, int32_t node,
                              int32_t first_index, int32_t width) {
    const struct item *items = greedy->part->items;
    if (greedy->last_end[node] <= item->first || items[first_index].first >= item->end)
        return;
    if (width == 1) {
        ASSERT(greedy->taken_count < (size_t)greedy->part->count);
        int64_t start = greedy->offsets[first_index];
        greedy->taken[greedy->taken_count++] =
            (struct taken){start, start + items[first_index].padded_size};
        return;
    }
    collect_conflicts(greedy, item, 2 * node, first_index, width / 2);
    collect_conflicts(greedy, item, 2 * node + 1, first_index + width / 2, width / 2);
}

static int64_t lowest_gap(struct greedy *greedy, const struct item *item) {
    greedy->taken_count = 0;
    if (item->fixed_offset != NOT_FIXED)
        return item->fixed_offset;
    collect_conflicts(greedy, item, 1, 0, greedy->leaves);
    qsort(greedy->taken, greedy->taken_count, sizeof *greedy->taken, by_start);
    int64_t offset = 0;
    for (size_t k = 0;
         k < greedy->taken_count && offset + item->padded_size > greedy->taken[k].start; k++)
        offset = max64(offset, aligned(item, greedy->taken[k].end));
    return offset;
}

/* Returns how many items it placed: all of them, unless it was told to stop. */
static int32_t fill_gaps(const struct job *job, struct greedy *greedy, const struct ranked *ranks) {
    const struct part *part = greedy->part;
    int64_t spare_steps = (int64_t)STEPS_WHEN_OUT_OF_TIME * part->count;
    for (int32_t placed = 0; placed < part->count; placed++) {
        if (job->command == ABANDON || (job->command == FINISH_SOON && spare_steps < 0))
            return placed;
        int32_t index = ranks[placed].index;
        const struct item *item = &part->items[index];
        greedy->offsets[index] = lowest_gap(greedy, item);
        spare_steps -= (int64_t)greedy->taken_count;
        for (int32_t node = greedy->leaves + index; node && greedy->last_end[node] < item->end;
             node /= 2)
            greedy->last_end[node] = item->end;
    }
    return part->count;
}

/* Keeps the first `placed` items where they are, and puts each other item above all that it
 * conflicts with. False if out of memory. */
static bool stack_the_rest(const struct job *job, const struct part *part,
                           const struct ranked *ranks, int32_t placed, int64_t *offsets) {
    struct range_max tops;
    if (!range_max_init(&tops, part))
        return false;
    for (int32_t k = 0; k < part->count && job->command != ABANDON; k++) {
        const struct item *item = &part->items[ranks[k].index];
        int64_t *offset = &offsets[ranks[k].index];
        if (item->fixed_offset != NOT_FIXED)
            *offset = item->fixed_offset;
        else if (k >= placed)
            *offset = aligned(item, range_max_query(&tops, item->first, item->end));
        range_max_raise(&tops, item->first, item->end, *offset + item->padded_size);
    }
    range_max_destroy(&tops);
    return true;
}

bool greedy_place(const struct job *job, const struct part *part, enum order order,
                  int64_t *offsets) {
    ASSERT(part->count > 0 && order < ORDER_COUNT);
    size_t count = (size_t)part->count, leaves = (size_t)1 << floor_log2(2 * count - 1);
    struct ranked *ranks = malloc(count * sizeof *ranks);
    struct greedy greedy = {
        .part = part,
        .offsets = offsets,
        .last_end = calloc(2 * leaves, sizeof *greedy.last_end),
        .leaves = (int32_t)leaves,
        .taken = malloc(count * sizeof *greedy.taken),
    };
    bool done = ranks && greedy.last_end && greedy.taken;
    if (done) {
        for (int32_t index = 0; index < part->count; index++)
            ranks[index] = rank(&part->items[index], index, order);
        qsort(ranks, count, sizeof *ranks, by_rank);
        int32_t placed = fill_gaps(job, &greedy, ranks);
        done = placed == part->count || stack_the_rest(job, part, ranks, placed, offsets);
    }
    free(ranks);
    free(greedy.last_end);
    free(greedy.taken);
    return done;
}
