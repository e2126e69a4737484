/* Chooses what to try next. The search is exact whatever is chosen here, but it is far faster if
 * it goes first to where it is most likely to fail. */
#include "planner/search.h"

/* With this weight, a section that has 1% of its height to spare is half as urgent as a full
 * one. */
static const double SLACK_WEIGHT = 100;

struct group choose_group(struct search *search, struct group group) {
    ASSERT(group.count > 0);
    struct section *sections = search->sections;
    for (int32_t index = group.first; index < group.end; index++)
        sections[index].last_end = 0;
    for (int32_t index = 0; index < group.count; index++) {
        const struct item *item = &group.boxes[index]->item;
        sections[item->first].last_end = (int32_t)max64(sections[item->first].last_end, item->end);
    }

    /* Sweep through time. A set of linked boxes ends at the first section that none of them
     * reaches. Take the set with the highest mean failure score. */
    struct group chosen = {.boxes = group.boxes};
    double highest_score = -1;
    for (int32_t first = group.first, end; first < group.end; first = end) {
        double failure_score = 0;
        end = first + 1;
        for (int32_t index = first; index < end; index++) {
            end = (int32_t)max64(end, sections[index].last_end);
            failure_score += sections[index].failure_score;
        }
        if (sections[first].last_end && failure_score / (end - first) > highest_score) {
            highest_score = failure_score / (end - first);
            chosen.first = first;
            chosen.end = end;
        }
    }

    for (int32_t index = 0; index < group.count; index++) {
        struct box *box = group.boxes[index];
        if (is_live_in(box, chosen.first, chosen.end)) {
            group.boxes[index] = group.boxes[chosen.count];
            group.boxes[chosen.count++] = box;
        }
    }
    ASSERT(chosen.count > 0);
    return chosen;
}

/* A run of sections with the same floor, and a higher floor or the end of the group on each
 * side. */
struct valley {
    int32_t first, end;
    int32_t most_urgent; /* a section */
};

/* Adds 1 where each candidate starts and subtracts 1 where it ends, and then takes running
 * totals. The result is right only in valleys, which is where it is used. */
static void count_candidates(struct section *sections, struct group group) {
    for (int32_t index = group.first; index <= group.end; index++)
        sections[index].candidates = 0;
    for (int32_t index = 0; index < group.count; index++) {
        const struct box *box = group.boxes[index];
        int32_t at_floor = box->at.lowest == sections[box->item.first].floor;
        sections[box->item.first].candidates += at_floor;
        sections[box->item.end].candidates -= at_floor;
    }
    for (int32_t index = group.first + 1; index < group.end; index++)
        sections[index].candidates += sections[index - 1].candidates;
}

/* A section is urgent if it has often failed, has few candidates and has little room to spare. */
static double urgency(const struct search *search, const struct section *section) {
    double ceiling = (double)section->ceiling;
    double slack = (double)(section->ceiling - section->floor - section->load);
    return (section->failure_score + search->score_step / 2) * ceiling /
           ((section->candidates + 1) * (ceiling + SLACK_WEIGHT * slack));
}

/* The valley that holds the most urgent section. */
static struct valley choose_valley(const struct search *search, struct group group) {
    const struct section *sections = search->sections;
    struct valley chosen = {0};
    double highest = -1;
    for (int32_t first = group.first, end; first < group.end; first = end) {
        int64_t floor = sections[first].floor;
        for (end = first + 1; end < group.end && sections[end].floor == floor;)
            end++;
        if ((first > group.first && sections[first - 1].floor < floor) ||
            (end < group.end && sections[end].floor < floor))
            continue;
        for (int32_t index = first; index < end; index++) {
            double score = urgency(search, &sections[index]);
            if (score > highest) {
                highest = score;
                chosen = (struct valley){first, end, index};
            }
        }
    }
    return chosen;
}

/* Favours a box that touches a side of the valley, because it leaves no narrow gap there. It is
 * better still if its top is level with the floor of `beyond`, the section on that side, because
 * the two then form one wider floor. */
static double side_bonus(const struct search *search, struct group group, const struct box *box,
                         bool touches, int32_t beyond) {
    if (!touches)
        return 1;
    bool level = beyond >= group.first && beyond < group.end &&
                 search->sections[beyond].floor == box->at.lowest + box->item.padded_size;
    return search->weights.touches_side * (level ? search->weights.level_with_side : 1);
}

struct box *choose_box(struct search *search, struct group group) {
    ASSERT(search->stale_first >= search->stale_end); /* the sections have been refreshed */
    count_candidates(search->sections, group);
    struct valley valley = choose_valley(search, group);
    struct box *chosen = NULL;
    double highest = 0;
    for (int32_t index = 0; index < group.count; index++) {
        struct box *box = group.boxes[index];
        if (box->at.lowest != search->sections[valley.first].floor ||
            !is_live_in(box, valley.first, valley.end))
            continue;
        if (is_lifted(box))
            return box;
        if (!is_live_in(box, valley.most_urgent, valley.most_urgent + 1))
            continue;
        double score =
            box->priority *
            (1 + search->weights.failure_score * box->failure_score / search->score_step) *
            side_bonus(search, group, box, box->item.first == valley.first, valley.first - 1) *
            side_bonus(search, group, box, box->item.end == valley.end, valley.end);
        if (!chosen || score > highest) {
            highest = score;
            chosen = box;
        }
    }
    ASSERT(chosen); /* every section's floor is the lowest offset of some box in it */
    return chosen;
}
