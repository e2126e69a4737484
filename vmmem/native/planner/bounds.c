/* Works out what follows from each step of the search, and undoes steps. Every change to a box's
 * bounds goes into an undo log. */
#include "planner/search.h"

enum { LONGEST_UNDO_LOG = 1 << 23 };

_Static_assert((int)LONGEST_UNDO_LOG >= (int)MOST_ITEMS_TO_SEARCH, "one step may change every box");

/* Each failure counts for this much more than the one before it. */
static const double SCORE_GROWTH = 1.01;

/* ---- Undoing ---- */

bool prepare_step(struct search *search, struct group group) {
    size_t needed = search->undo_length + (size_t)group.count;
    if (needed <= search->undo_capacity)
        return true;
    struct change *longer =
        needed > LONGEST_UNDO_LOG ? NULL : realloc(search->undo_log, 2 * needed * sizeof *longer);
    if (!longer)
        return false;
    search->undo_log = longer;
    search->undo_capacity = 2 * needed;
    return true;
}

static void mark_stale(struct search *search, const struct box *box) {
    search->stale_first = (int32_t)min64(search->stale_first, box->item.first);
    search->stale_end = (int32_t)max64(search->stale_end, box->item.end);
}

/* Gives a box new bounds, and logs the old ones. Its lowest offset never falls. */
static void change(struct search *search, struct box *box, int64_t resting, int64_t lowest) {
    ASSERT(search->undo_length < search->undo_capacity); /* prepare_step made room */
    ASSERT(box->at.resting <= resting && resting <= max64(box->at.lowest, lowest));
    search->undo_log[search->undo_length++] = (struct change){box, box->at};
    box->at = (struct bounds){resting, max64(box->at.lowest, lowest)};
    mark_stale(search, box);
}

void undo_to(struct search *search, size_t undo_length) {
    ASSERT(undo_length <= search->undo_length);
    while (search->undo_length > undo_length) {
        struct change last = search->undo_log[--search->undo_length];
        last.box->at = last.before;
        mark_stale(search, last.box);
    }
}

/* ---- Steps ---- */

/* Counts a failure, and shares its score among these sections. Always returns false. */
static bool record_failure(struct search *search, int32_t first, int32_t end) {
    ASSERT(first < end);
    for (int32_t section = first; section < end; section++)
        search->sections[section].failure_score += search->score_step / (end - first);
    search->score_step = search->score_step < 1e200 ? search->score_step * SCORE_GROWTH : 1e200;
    search->failures++;
    return false;
}

/* Whether the two could change places, without moving any other box, when one lies directly on
 * the other. */
static bool can_swap(const struct box *a, const struct box *b) {
    const struct item *x = &a->item, *y = &b->item;
    return x->first == y->first && x->end == y->end && a->ceiling == b->ceiling &&
           x->fixed_offset == NOT_FIXED && y->fixed_offset == NOT_FIXED &&
           x->alignment == y->alignment && aligned(x, x->padded_size) == x->padded_size &&
           aligned(y, y->padded_size) == y->padded_size;
}

struct group place(struct search *search, struct group group, struct box *box) {
    ASSERT(!is_lifted(box) && box->at.lowest + box->item.padded_size <= box->ceiling);
    ASSERT(box->at.lowest % box->item.alignment == 0);
    int64_t top = box->at.lowest + box->item.padded_size;
    /* The bounds stay the same, but this marks the box's sections as stale, now and on undoing. */
    change(search, box, box->at.resting, box->at.lowest);
    for (int32_t index = 0; index < group.count; index++) {
        struct box *other = group.boxes[index];
        if (other == box) {
            group.boxes[index] = group.boxes[0];
            group.boxes[0] = box;
        } else if (conflict(&other->item, &box->item) && other->at.resting < top) {
            /* Suppose that `other` has already failed in this box's place. If it lay directly on
             * this box, swapping the two would give that failed packing again. So it stays
             * lifted. */
            bool stays_lifted = is_lifted(other) && can_swap(other, box);
            int64_t resting = aligned(&other->item, top);
            change(search, other, resting,
                   stays_lifted ? resting + other->item.alignment : resting);
        }
    }
    ASSERT(group.boxes[0] == box);
    return (struct group){group.boxes + 1, group.count - 1, group.first, group.end};
}

/* The box does not lie at its resting offset. Some unplaced box must then take up part of that
 * space, or this one could slide down into it. So this box lies above the lowest top that any
 * such box could have. */
bool lift(struct search *search, struct group group, struct box *box) {
    int64_t lowest_top = INT64_MAX;
    for (int32_t index = 0; index < group.count; index++) {
        const struct box *other = group.boxes[index];
        if (other != box && conflict(&other->item, &box->item) &&
            other->at.lowest < box->at.resting + box->item.padded_size)
            lowest_top = min64(lowest_top, other->at.lowest + other->item.padded_size);
    }
    if (lowest_top == INT64_MAX)
        return record_failure(search, box->item.first, box->item.end);

    int64_t lowest = aligned(&box->item, max64(lowest_top, box->at.lowest + 1));
    for (int32_t index = 0; index < group.count; index++) {
        /* A box with the same size and lifetime would fail in the same way, so it is lifted too. */
        struct box *twin = group.boxes[index];
        if (twin == box || (twin->item.padded_size == box->item.padded_size && can_swap(twin, box)))
            change(search, twin, twin->at.resting, lowest);
    }
    return true;
}

/* ---- Sections ---- */

/* Sorts by lowest offset. Many boxes have the same one, so this is a three-way quicksort. */
static void sort_highest_first(struct box **boxes, int32_t count) {
    while (count > 1) {
        int64_t pivot = boxes[count / 2]->at.lowest;
        int32_t higher = 0, next = 0, lower = count;
        while (next < lower) {
            struct box *box = boxes[next];
            int32_t to = box->at.lowest > pivot   ? higher++
                         : box->at.lowest < pivot ? --lower
                                                  : next;
            boxes[next] = boxes[to];
            boxes[to] = box;
            next += box->at.lowest >= pivot;
        }
        sort_highest_first(boxes, higher);
        boxes += lower;
        count -= lower;
    }
}

/* The first `boxes_stacked` boxes of `scratch` do not fit in this section. */
static bool fail_by_overflow(struct search *search, int32_t section, int32_t boxes_stacked) {
    for (int32_t index = 0; index < boxes_stacked; index++)
        if (is_live_in(search->scratch[index], section, section + 1))
            search->scratch[index]->failure_score += search->score_step;
    return record_failure(search, section, section + 1);
}

/* In each section and for any height, the boxes that cannot start below that height must fit
 * between it and the ceiling. Adding the boxes from the highest down checks every height in one
 * pass. */
bool refresh(struct search *search, struct group group) {
    int32_t first = (int32_t)max64(group.first, search->stale_first);
    int32_t end = (int32_t)min64(group.end, search->stale_end), count = 0;
    for (int32_t index = 0; first < end && index < group.count; index++) {
        search->scratch[count] = group.boxes[index];
        count += is_live_in(group.boxes[index], first, end);
    }
    sort_highest_first(search->scratch, count);
    for (int32_t index = first; index < end; index++)
        search->sections[index].load = search->sections[index].ceiling = 0;

    for (int32_t stacked = 0; stacked < count;) {
        const struct box box = *search->scratch[stacked++];
        if (box.at.lowest + box.item.padded_size > box.ceiling)
            return record_failure(search, box.item.first, box.item.end);
        int64_t from = max64(first, box.item.first), to = min64(end, box.item.end);
        search->meter->steps += 2 * (to - from);
        for (int64_t index = from; index < to; index++) {
            struct section *section = &search->sections[index];
            section->floor = box.at.lowest;
            section->load += box.item.padded_size;
            section->ceiling = max64(section->ceiling, box.ceiling);
            if (section->floor + section->load > section->ceiling)
                return fail_by_overflow(search, (int32_t)index, stacked);
        }
    }
    /* Stale sections outside the group belong to boxes that are all placed. If that is undone,
     * they are marked as stale again. */
    search->stale_first = INT32_MAX;
    search->stale_end = 0;
    return true;
}
