/* The backtracking and the restarts of the search that search.h describes. */
#include "planner/search.h"

#include <math.h>

/* Both are numbers of failures. A group that took fewer than the second to rule out is cheap enough
 * to search again. */
enum { SHORTEST_RUN = 100, FAILURES_WORTH_REMEMBERING = 3 };

/* What it costs to choose and place one box, for each box and each section of its group. */
enum { STEPS_PER_BOX = 16 };

/* ---- Backtracking ---- */

static enum outcome pack(struct search *search, struct group group);

/* Steps 1 to 3 of search.h, for a group whose boxes are all linked by conflicts. */
static enum outcome place_or_lift(struct search *search, struct group group) {
    for (;;) {
        if (search->failures >= search->failure_limit || must_stop(search->meter))
            return UNDECIDED;
        if (!prepare_step(search, group))
            return TOO_LARGE;
        search->meter->steps += STEPS_PER_BOX * (int64_t)(group.count + group.end - group.first);
        struct box *box = choose_box(search, group);
        if (!is_lifted(box)) {
            size_t before = search->undo_length;
            enum outcome outcome = pack(search, place(search, group, box));
            if (outcome != IMPOSSIBLE)
                return outcome;
            undo_to(search, before);
        }
        if (!lift(search, group, box) || !refresh(search, group))
            return IMPOSSIBLE;
    }
}

static bool has_lifted_box(struct group group) {
    for (int32_t index = 0; index < group.count; index++)
        if (is_lifted(group.boxes[index]))
            return true;
    return false;
}

/* As place_or_lift, but it looks the group up among those that have failed, and adds it if it
 * fails. */
static enum outcome pack_connected(struct search *search, struct group group) {
    if (failed_groups_include(search->failed_groups, group)) {
        search->failures++;
        return IMPOSSIBLE;
    }
    /* A box may have been lifted only because a group that is still waiting cannot be packed. A
     * failure here then proves nothing about this group alone, and must not be remembered. */
    bool depends_on_no_other_group = !search->waiting || !has_lifted_box(group);
    int64_t earlier_failures = search->failures;
    enum outcome outcome = place_or_lift(search, group);
    if (outcome == IMPOSSIBLE && depends_on_no_other_group &&
        search->failures - earlier_failures >= FAILURES_WORTH_REMEMBERING)
        failed_groups_add(search->failed_groups, group);
    return outcome;
}

/* Splits the boxes into independent groups, and packs each in turn. */
static enum outcome pack(struct search *search, struct group group) {
    enum outcome outcome = refresh(search, group) ? FOUND : IMPOSSIBLE;
    while (outcome == FOUND && group.count) {
        struct group connected = choose_group(search, group);
        group.boxes += connected.count;
        group.count -= connected.count;
        search->waiting += group.count;
        outcome = pack_connected(search, connected);
        search->waiting -= group.count;
    }
    return outcome;
}

/* ---- Runs ---- */

/* Luby's sequence, the usual schedule for restarts: 1, 1, 2, 1, 1, 2, 4 and so on. Most runs are
 * short, but they grow without limit, so some run is long enough to finish. */
static int64_t luby(int64_t run) {
    ASSERT(run >= 1);
    for (;;) {
        int64_t power = (int64_t)1 << floor_log2((size_t)run + 1);
        if (run + 1 == power)
            return power / 2;
        run -= power - 1;
    }
}

/* Takes every box out again. No one order of boxes suits every problem, so each run draws new
 * weights and priorities. Only the failure scores and the failed groups carry over. */
static void restart(struct search *search, const struct part *part) {
    double length_weight = 0.2 + random_below(&search->random, 1),
           size_weight = random_below(&search->random, 0.7);
    double noise = random_below(&search->random, 2);
    search->weights.touches_side = 1 + random_below(&search->random, 6);
    search->weights.level_with_side = 1 + random_below(&search->random, 30);
    search->weights.failure_score = random_below(&search->random, 0.2);
    for (struct box *box = search->boxes; box < search->boxes + part->count; box++) {
        box->at.resting = box->at.lowest = max64(box->item.fixed_offset, 0);
        box->failure_score /= search->score_step;
        box->priority = length_weight * log(box->item.end - box->item.first) +
                        size_weight * log((double)box->item.padded_size) +
                        random_below(&search->random, noise);
        box->priority = exp(box->priority);
    }
    search->stale_first = 0;
    search->stale_end = part->end - part->first;
    for (int32_t index = 0; index < search->stale_end; index++)
        search->sections[index].failure_score /= search->score_step;
    search->score_step = 1;
    search->undo_length = 0;
}

/* The boxes that are live in any of these sections, and have at least this padded size. */
struct selection {
    int32_t first, end;
    int64_t min_size;
};

/* One run: tries to pack the selected boxes, until it has failed `failures` times. */
static enum outcome run(struct search *search, const struct part *part, struct selection selection,
                        int64_t failures) {
    restart(search, part);
    struct group group = {search->chosen, 0, 0, part->end - part->first};
    for (struct box *box = search->boxes; box < search->boxes + part->count; box++)
        if (is_live_in(box, selection.first, selection.end) &&
            box->item.padded_size >= selection.min_size)
            group.boxes[group.count++] = box;
    search->failure_limit = search->failures + failures;
    return pack(search, group);
}

/* If some of the boxes cannot be packed, neither can all of them, and a proof is far easier to
 * find with fewer boxes. This tries two random subsets: the boxes around the section that has
 * failed most, and then only the larger boxes of a wider range. */
static bool subset_is_impossible(struct search *search, const struct part *part, int64_t failures) {
    int32_t sections = part->end - part->first, worst = 0;
    for (int32_t index = 0; index < sections; index++)
        if (search->sections[index].failure_score > search->sections[worst].failure_score)
            worst = index;
    int32_t width =
        (int32_t)pow(sections, random_below(&search->random, 1) * random_below(&search->random, 1));
    int32_t first = worst - (int32_t)random_below(&search->random, width);
    struct selection near_worst = {first, first + width, 0};
    if (run(search, part, near_worst, failures) == IMPOSSIBLE)
        return true;
    int64_t some_size =
        part->items[(int32_t)random_below(&search->random, part->count)].padded_size;
    struct selection larger = {first - width, first + 2 * width, some_size};
    return run(search, part, larger, failures / 2) == IMPOSSIBLE;
}

static enum outcome run_repeatedly(struct search *search, const struct part *part, int64_t effort) {
    enum outcome outcome = UNDECIDED;
    for (int64_t runs = 1;
         outcome == UNDECIDED && search->failures < effort && !must_stop(search->meter); runs++) {
        /* A run with more boxes to place is allowed more failures. */
        int64_t failures = (SHORTEST_RUN + part->count / 4) * luby(runs);
        outcome = run(search, part, (struct selection){0, part->end - part->first, 0}, failures);
        if (outcome == UNDECIDED && subset_is_impossible(search, part, failures / 2))
            outcome = IMPOSSIBLE;
    }
    return outcome;
}

static struct box new_box(struct search *search, struct item item, int32_t first,
                          int64_t capacity) {
    item.first -= first;
    item.end -= first;
    ASSERT(item.size <= capacity);
    int64_t highest = highest_aligned(&item, capacity - item.size);
    return (struct box){
        .item = item,
        .ceiling =
            (item.fixed_offset == NOT_FIXED ? highest : item.fixed_offset) + item.padded_size,
        .hash = random_bits(&search->random),
    };
}

enum outcome search_hulls(const struct part *part, struct request request) {
    ASSERT(part->count > 0 && request.effort > 0);
    if (part->count > MOST_ITEMS_TO_SEARCH)
        return TOO_LARGE;
    size_t count = (size_t)part->count;
    struct search search = {
        .meter = request.meter,
        .boxes = malloc(count * sizeof *search.boxes),
        .chosen = malloc(count * sizeof *search.chosen),
        .scratch = malloc(count * sizeof *search.scratch),
        .sections = calloc((size_t)(part->end - part->first) + 1, sizeof *search.sections),
        .failed_groups = failed_groups_create(),
        .score_step = 1,
        .random = request.seed << 32,
    };
    enum outcome outcome = TOO_LARGE;
    if (search.boxes && search.chosen && search.scratch && search.sections &&
        search.failed_groups) {
        for (size_t index = 0; index < count; index++)
            search.boxes[index] =
                new_box(&search, part->items[index], part->first, request.capacity);
        outcome = run_repeatedly(&search, part, request.effort);
    }
    for (size_t index = 0; outcome == FOUND && index < count; index++)
        request.offsets[index] = search.boxes[index].at.lowest;
    free(search.boxes);
    free(search.chosen);
    free(search.scratch);
    free(search.sections);
    free(search.undo_log);
    free(search.failed_groups);
    return outcome;
}
