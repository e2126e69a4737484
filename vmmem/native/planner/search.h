/* The exact search: can a part be packed within a given capacity? See planner.h for the terms.
 *
 * A packing stays valid if each item slides down as far as it can, so it is enough to try packings
 * in which every item lies at the bottom or rests on another. The search builds these from the
 * bottom up. An item, with what the search knows about it, is called a box. Each box that is not
 * yet placed has a lowest possible offset, and a section's floor is the least of these among its
 * unplaced boxes. One step is:
 *
 * 1. Choose a valley, a run of sections whose floor is lower than on both sides, and a box that
 *    could lie on that floor (choice.c).
 * 2. Place the box there, which raises every unplaced box that conflicts with it (bounds.c). Then
 *    search on recursively.
 * 3. If that fails, undo it. The box must then lie on some box that is not placed yet, so lift it:
 *    raise its lowest offset to the lowest top that such a box could have. Go back to 1.
 *
 * An attempt fails as soon as some section's unplaced boxes cannot be stacked within the capacity.
 * For example, with a capacity of 10, two boxes of size 3 that cannot start below 5 will not fit.
 *
 * Four things make this fast enough:
 *
 * - Groups. Once a long-lived box is placed, the rest often fall into groups with no conflict
 *   between them. Each group is packed alone, so a failure in one never retries another.
 * - Failure scores. Each failure adds to the score of the sections and boxes that caused it, and
 *   high scores are chosen first. A wrong choice in a hard place then shows early.
 * - Restarts. A bad early choice can take very long to undo. So a run stops after some number of
 *   failures, and the next starts from nothing with other random weights (search.c).
 * - Failed groups. A group that could not be packed is remembered, and is not searched again when
 *   another order of steps, or another run, leads to it (failed_groups.c).
 *
 * Resting boxes, the check of each section and the groups come from MiniMalloc (Moffitt, ASPLOS
 * 2023). The rest is usual in constraint solvers, which call failure scores "activity" and failed
 * groups "nogoods". */
#pragma once

#include "planner/planner.h"

/* What is known about the offset of a box. A placed box is at `lowest`. */
struct bounds {
    int64_t resting; /* where it would lie on the boxes that are placed so far */
    int64_t lowest;  /* its lowest possible offset: `resting`, or more once it has been lifted */
};

/* A box that is not placed yet will lie above every placed box that it conflicts with. */
struct box {
    struct item item; /* with sections counted from the part's first */
    struct bounds at;
    int64_t ceiling; /* the limit for its offset plus its padded size */
    uint64_t hash;   /* random bits; a group's hash is the sum of its boxes' */
    uint64_t stamp;  /* lets failed_groups.c mark the members of a group */
    double priority; /* how much this run prefers the box to others */
    double failure_score;
};

/* A summary of the unplaced boxes that are live in one section. */
struct section {
    int64_t floor;   /* the least of their lowest offsets */
    int64_t load;    /* the sum of their padded sizes */
    int64_t ceiling; /* the highest of their ceilings */
    double failure_score;

    /* Working space for choice.c. */
    int32_t candidates; /* in a valley, how many of them could lie on the floor */
    int32_t last_end;   /* the latest end among those that start in this section */
};

/* Some unplaced boxes, and a range of sections that holds them all. */
struct group {
    struct box **boxes;
    int32_t count, first, end;
};

/* An entry of the undo log. */
struct change {
    struct box *box;
    struct bounds before;
};

/* How much one run favours a box for each of these. See choose_box. */
struct weights {
    double touches_side, level_with_side, failure_score;
};

struct search {
    struct meter *meter;
    struct box *boxes;    /* in the order of the part's items */
    struct box **chosen;  /* the boxes of this run; every group is a slice of this array */
    struct box **scratch; /* working space for refresh */
    struct section *sections;
    int32_t stale_first, stale_end; /* the sections whose summaries are out of date */
    struct change *undo_log;
    size_t undo_length, undo_capacity;
    struct failed_groups *failed_groups;
    int64_t waiting;       /* the number of boxes in groups that will be packed after this one */
    int64_t failures;      /* in all runs so far */
    int64_t failure_limit; /* this run ends when `failures` reaches it */
    double score_step; /* what a failure adds to a score; it grows, so recent failures count more */
    struct weights weights;
    uint64_t random;
};

/* A lifted box is known not to lie at its resting offset. */
static inline bool is_lifted(const struct box *box) { return box->at.lowest > box->at.resting; }

/* Whether the box is live in any of the sections from `first` up to `end`. */
static inline bool is_live_in(const struct box *box, int32_t first, int32_t end) {
    return box->item.first < end && first < box->item.end;
}

/* ---- bounds.c ---- */

/* Makes room in the undo log for one `place` or `lift` in this group. False if it cannot. */
bool prepare_step(struct search *search, struct group group);

/* Undoes changes until the log has this length again. */
void undo_to(struct search *search, size_t undo_length);

/* Places a box at its resting offset, and returns the group without it. */
struct group place(struct search *search, struct group group, struct box *box);

/* Raises a box that cannot lie at its lowest offset. False if there is no box for it to lie on. */
bool lift(struct search *search, struct group group, struct box *box);

/* Brings the group's sections up to date. False if the boxes of one of them no longer fit. */
bool refresh(struct search *search, struct group group);

/* ---- choice.c ---- */

/* Splits off boxes that are linked by conflicts, and that conflict with none of the others. They
 * are moved to the front of the group, and returned as a group of their own. */
struct group choose_group(struct search *search, struct group group);

/* Returns a box whose lowest offset is a valley's floor, so that no unplaced box can go under it.
 * If that box is lifted, it has nothing to lie on there, and the caller must lift it further. */
struct box *choose_box(struct search *search, struct group group);

/* ---- failed_groups.c ---- */

/* NULL if out of memory. Destroy it with free(). */
struct failed_groups *failed_groups_create(void);
void failed_groups_add(struct failed_groups *known, struct group group);

/* Whether the same boxes have failed before, from offsets that were no higher than now. */
bool failed_groups_include(struct failed_groups *known, struct group group);
