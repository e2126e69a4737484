/* A pass that takes the items in order of priority, and puts each in the lowest place where it
 * fits. Unlike the skyline, it can go back to fill a hole. */
#include "planner/passes.h"

enum { STEPS_PER_SORTED_ITEM = 100 };

static int by_priority(const void *left, const void *right, void *context) {
    const float *priorities = context;
    int32_t a = *(const int32_t *)left, b = *(const int32_t *)right;
    return priorities[a] > priorities[b] ? -1 : priorities[a] < priorities[b] ? 1 : a - b;
}

enum outcome first_fit_place(struct obstacles *placed, const float *priorities, int64_t *offsets) {
    const struct part *part = placed->part;
    ASSERT(part->fixed_count < part->count);
    int32_t *order = malloc((size_t)part->count * sizeof *order), count = 0;
    if (!order)
        return TOO_LARGE;
    for (int32_t index = 0; index < part->count; index++)
        if (part->items[index].fixed_offset == NOT_FIXED)
            order[count++] = index;
    qsort_r(order, (size_t)count, sizeof *order, by_priority, (void *)priorities);
    placed->meter->steps += STEPS_PER_SORTED_ITEM * (int64_t)count;
    enum outcome outcome = obstacles_reset(placed, offsets);
    for (const int32_t *next = order; outcome == FOUND && next < order + count; next++) {
        offsets[*next] = lowest_clear_offset(placed, *next, 0);
        outcome = obstacles_add(placed, *next, offsets[*next]);
    }
    free(order);
    return outcome;
}
