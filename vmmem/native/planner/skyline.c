/* One pass, as passes.h describes it. */
#include "planner/passes.h"

/* The skyline is a row of flat runs, of which the pass is looking at one. Those before it are at
 * the start of an array, and those after it are at the array's end, so that moving to a neighbour
 * and splitting a run both take constant time. */
struct cursor {
    struct valley here;
    struct valley *before, *after; /* the two neighbours */
};

static double area(const struct piece *piece) {
    return (double)(piece->top - piece->bottom) * (piece->end - piece->first);
}

static const struct piece *anchor_of(const struct part *part, int32_t index) {
    const struct piece *anchor = pieces_of(part, index);
    for (const struct piece *piece = anchor + 1; piece < pieces_of(part, index + 1); piece++)
        anchor = area(piece) > area(anchor) ? piece : anchor;
    return anchor;
}

bool skyline_init(struct skyline *skyline, const struct part *part, struct obstacles *obstacles,
                  struct meter *meter) {
    ASSERT(obstacles || !(part->has_gaps || part->fixed_count));
    ASSERT(part->fixed_count < part->count);
    *skyline = (struct skyline){
        .part = part,
        .meter = meter,
        .obstacles = obstacles,
        .runs = malloc(((size_t)(part->end - part->first) + 2) * sizeof *skyline->runs),
    };
    struct entry *entries = malloc((size_t)part->count * sizeof *entries);
    if (!entries)
        return false;
    int32_t count = 0;
    for (int32_t index = 0; index < part->count; index++) {
        const struct piece *anchor = anchor_of(part, index);
        if (part->items[index].fixed_offset == NOT_FIXED)
            entries[count++] = (struct entry){anchor->first, anchor->end, index};
    }
    return waiting_init(&skyline->waiting, entries, count, obstacles != NULL, meter) &&
           skyline->runs;
}

void skyline_destroy(struct skyline *skyline) {
    waiting_destroy(&skyline->waiting);
    free(skyline->runs);
}

/* Walks downhill, and joins runs of equal height on the way. What happens in one valley does not
 * depend on the others, so the nearest will do, and its data is still in the processor's cache. */
static void go_to_a_valley(struct cursor *at) {
    for (;;) {
        if (at->before->floor == at->here.floor) {
            at->here.first = at->before--->first;
        } else if (at->after->floor == at->here.floor) {
            at->here.end = at->after++->end;
        } else if (at->before->floor < at->here.floor) {
            struct valley lower = *at->before--;
            *--at->after = at->here;
            at->here = lower;
        } else if (at->after->floor < at->here.floor) {
            struct valley lower = *at->after++;
            *++at->before = at->here;
            at->here = lower;
        } else {
            return;
        }
    }
}

static void build_on(struct cursor *at, struct entry entry, int64_t top) {
    ASSERT(at->here.first <= entry.first && entry.end <= at->here.end && top > at->here.floor);
    if (at->here.first < entry.first)
        *++at->before = (struct valley){at->here.first, entry.first, at->here.floor};
    if (entry.end < at->here.end)
        *--at->after = (struct valley){entry.end, at->here.end, at->here.floor};
    ASSERT(at->before < at->after);
    at->here = (struct valley){entry.first, entry.end, top};
}

enum outcome skyline_place(struct skyline *skyline, const float *priorities, int64_t *offsets) {
    const struct part *part = skyline->part;
    struct waiting *waiting = &skyline->waiting;
    enum outcome outcome =
        skyline->obstacles ? obstacles_reset(skyline->obstacles, offsets) : FOUND;
    if (outcome != FOUND)
        return outcome;
    waiting_refill(waiting, priorities);
    struct cursor at = {
        {part->first, part->end, 0}, skyline->runs, skyline->runs + (part->end - part->first) + 1};
    at.before->floor = at.after->floor = INT64_MAX; /* the walls at both ends of time */

    for (int32_t unplaced = waiting->count; unplaced;) {
        if (must_stop(skyline->meter))
            return UNDECIDED;
        go_to_a_valley(&at);
        int32_t best = waiting_best(waiting, at.here);
        if (best == NO_ENTRY) {
            int64_t neighbour = min64(at.before->floor, at.after->floor);
            at.here.floor = waiting_next_floor(waiting, at.here, neighbour);
            ASSERT(at.here.floor < INT64_MAX);
            continue;
        }
        struct entry entry = waiting->entries[best];
        const struct item *item = &part->items[entry.item];
        struct piece anchor = part->has_gaps ? *anchor_of(part, entry.item)
                                             : (struct piece){.padded_top = item->padded_size};
        int64_t offset = aligned(item, max64(at.here.floor - anchor.bottom, 0));
        int64_t clear = skyline->obstacles
                            ? lowest_clear_offset(skyline->obstacles, entry.item, offset)
                            : offset;
        if (clear > offset) {
            waiting_defer(waiting, best, clear + anchor.bottom);
            continue;
        }
        /* Only anchors keep to the skyline. Any item may be in the way of another piece. */
        if (part->has_gaps &&
            (outcome = obstacles_add(skyline->obstacles, entry.item, offset)) != FOUND)
            return outcome;
        offsets[entry.item] = offset;
        build_on(&at, entry, offset + anchor.padded_top);
        waiting_remove(waiting, best);
        unplaced--;
    }
    return FOUND;
}
