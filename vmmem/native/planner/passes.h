/* The quick way to a low plan, which works at any size. See planner.h for the terms.
 *
 * A pass gives each item a priority, and builds a whole plan from them by one of two methods. One
 * is a first fit (first_fit.c). The other, which is quicker and usually lower, builds from the
 * bottom up and never goes back (skyline.c). The skyline is the top edge of what is built, and a
 * valley is a flat run of it that is lower than on both sides. The pass takes a valley, and puts on
 * it the item of highest priority among those whose lifetimes lie within it. If there is none, it
 * raises the valley to its lower neighbour, and that space is wasted.
 *
 * A section ends up as high as its load plus its waste. So waste is harmless where the load is low,
 * and costly near the peak. Each section therefore has a weight, which is greater the less room it
 * has to spare, and an item's priority is the sum of the weights of its sections. After a pass, the
 * sections that came out too high get more weight, and the next pass serves them first (passes.c).
 *
 * Fixed items are obstacles (obstacles.c). An item that would hit one waits until its valley has
 * risen to where it is clear. An item with gaps is put on the skyline by its largest piece, which
 * is called its anchor, and its other pieces become obstacles too.
 *
 * An outcome here is FOUND if the work is done, UNDECIDED if the meter stopped it, and TOO_LARGE if
 * memory ran out. */
#pragma once

#include "planner/planner.h"

/* ---- styles.c ---- */

struct style {
    /* A section's weight is (least_room + room) to the power -steepness, where `room` is the share
     * of the goal that its load leaves free. */
    float least_room, steepness;
    /* A priority is a geometric mean of the item's weight and its size, which has this share. */
    float size_share;
    float learning_rate; /* the emphasis that the highest section gains from a pass */
    float memory;        /* the share of the earlier emphasis that a trial starts with */
};

/* Judges the current trial, if there is one, and chooses the next. */
void begin_trial(struct tuning *tuning, enum method method, uint64_t seed);
struct style style_of(const struct trial *trial, enum method method);

/* ---- waiting.c ---- */

/* An item that a pass has to place, and the sections of its anchor. */
struct entry {
    int32_t first, end, item;
};

enum { NO_ENTRY = -1, FAN_OUT = 8, MOST_LEVELS = 11 };

/* The entries that are not placed yet, in a tree that finds those within a valley. */
struct waiting {
    struct entry *entries;
    int32_t count, levels;
    struct node *nodes[MOST_LEVELS]; /* level 0 has a slot for each entry */
    /* For each slot of each level, the lowest floor on which an entry under it might lie. They are
     * kept only if there are obstacles. */
    int64_t *lowest_floors[MOST_LEVELS];
    struct meter *meter;
};

struct valley {
    int32_t first, end;
    int64_t floor;
};

/* Takes over `entries`, which come from malloc, and reorders them. False if out of memory; the tree
 * must be destroyed in either case. */
bool waiting_init(struct waiting *tree, struct entry *entries, int32_t count, bool has_obstacles,
                  struct meter *meter);
void waiting_destroy(struct waiting *tree);

/* Makes every entry wait again. There is a positive priority for each item of the part. */
void waiting_refill(struct waiting *tree, const float *priorities);

/* The entry of highest priority that lies within the valley and is not deferred, or NO_ENTRY. */
int32_t waiting_best(struct waiting *tree, struct valley valley);
void waiting_remove(struct waiting *tree, int32_t entry);

/* Hides an entry from valleys that are lower than `floor`. */
void waiting_defer(struct waiting *tree, int32_t entry, int64_t floor);

/* The lowest floor to which an entry within the valley is deferred, or `most` if that is lower. */
int64_t waiting_next_floor(struct waiting *tree, struct valley valley, int64_t most);

/* ---- obstacles.c ---- */

/* The space that some placed items take. */
struct obstacles {
    const struct part *part;
    int32_t *fixed; /* the part's fixed items */
    int32_t leaves, levels;
    struct spans *covering, *starting; /* for each node of a segment tree */
    struct meter *meter;
};

/* False if out of memory; the set must be destroyed in either case. */
bool obstacles_init(struct obstacles *set, const struct part *part, struct meter *meter);
void obstacles_destroy(struct obstacles *set);

/* Leaves the fixed items as the only obstacles, and writes their offsets. */
enum outcome obstacles_reset(struct obstacles *set, int64_t *offsets);

/* Adds the pieces of the item at `index`. */
enum outcome obstacles_add(struct obstacles *set, int32_t index, int64_t offset);

/* The lowest aligned offset, from `offset` up, at which the item hits no obstacle. */
int64_t lowest_clear_offset(struct obstacles *set, int32_t index, int64_t offset);

/* ---- first_fit.c ---- */

enum outcome first_fit_place(struct obstacles *placed, const float *priorities, int64_t *offsets);

/* ---- skyline.c ---- */

/* What the passes over one part share. */
struct skyline {
    const struct part *part;
    struct meter *meter;
    struct waiting waiting;
    struct obstacles *obstacles; /* NULL if the part has no gaps and no fixed items */
    struct valley *runs;         /* room for a flat run in each section */
};

/* False if out of memory; the skyline must be destroyed in either case. */
bool skyline_init(struct skyline *skyline, const struct part *part, struct obstacles *obstacles,
                  struct meter *meter);
void skyline_destroy(struct skyline *skyline);

enum outcome skyline_place(struct skyline *skyline, const float *priorities, int64_t *offsets);
