/* libvmmem_planner gives each buffer an offset, so that buffers that are live at the same time do
 * not overlap and the highest end is low. The library is private to vmmem.planning, whose
 * _problem.py makes the items and pieces, and whose _solver.py mirrors `struct job`.
 *
 * Picture time running across and offsets running up. A buffer is then a rectangle that can slide
 * only up or down, and the comments use that picture: "under" means at a lower offset.
 *
 *   item      A buffer.
 *   piece     A rectangle that an item really uses. An item is one piece unless it has gaps, which
 *             cut it into several that move together.
 *   hull      The one rectangle that an item would be if its gaps were in use too.
 *   section   A moment at which the set of live pieces peaks; no other moment needs checking.
 *             Sections are numbered in time order, and an item or a piece is live in those from its
 *             `first` up to, but not including, its `end`.
 *   conflict  Two items conflict if they are live in a common section.
 *   load      The total size of the pieces in one section. No plan is lower than the largest load.
 *   part      A set of items that conflict with no item outside it, and so can be planned alone.
 *   height    The size that a plan needs: the highest offset plus size. A part's height leaves out
 *             its fixed items, which nothing can lower.
 *   step      A unit of work that takes about a nanosecond. Work is shared out by steps and never
 *             by time, so a slow machine finds the same plans as a fast one.
 *
 * parts.c splits a problem into parts, and best_fit.c gives each a first plan. rounds.c then takes
 * turns between three ways of lowering the parts that are too tall: the quick passes that passes.h
 * describes, the repairs of repairs.c, and the exact search that search.h describes. */
#pragma once

#include <pthread.h>

#include "support/assert.h"
#include "support/base.h"

enum { NOT_FIXED = -1, NO_CAPACITY = -1 };

struct item {
    int64_t size; /* positive */
    /* The size, rounded up to the greatest common divisor of all alignments and of all pieces'
     * bottoms. No other piece could start within that padding. */
    int64_t padded_size;
    int64_t alignment;
    int64_t fixed_offset; /* where the user requires the item to be, or NOT_FIXED */
    int32_t first, end;   /* sections */
};

struct piece {
    int64_t bottom, top, padded_top; /* counted from the item's offset */
    int32_t first, end;              /* sections */
};

/* The two ways in which a pass can build a plan. */
enum method { SKYLINE, FIRST_FIT, METHOD_COUNT };

enum { DIAL_COUNT = 5 };

/* A way to weigh items, as numbers from 0 to 1, and the lowest plan that passes got from it. */
struct trial {
    float dials[DIAL_COUNT];
    int64_t height;
};

/* What one method's passes over a part have tried. It is all 0 before the first. */
struct tuning {
    struct trial best, current;
    int64_t passes;
};

struct part {
    const struct item *items; /* ordered by their first section */
    /* Item i has the pieces from first_piece[i] up to first_piece[i + 1], and at least one. */
    const struct piece *pieces;
    const int64_t *first_piece;
    int64_t *offsets; /* the best plan so far */
    int64_t height;   /* of the best plan; INT64_MAX until there is one */
    struct tuning tunings[METHOD_COUNT];
    int32_t margin; /* the sections that the next repair takes on each side; 0 before the first */
    int32_t count, fixed_count;
    int32_t first, end; /* sections */
    bool has_gaps;
};

/* What the caller wants of a running job. */
enum command {
    KEEP_GOING,
    FINISH_SOON, /* time is up: stop searching, but leave a valid plan */
    ABANDON,     /* stop at once, with no result */
};

struct job {
    const struct item *items; /* these three are as in a part */
    const struct piece *pieces;
    const int64_t *first_piece;
    int64_t *offsets; /* receives the plan */
    int64_t count;
    int64_t capacity;        /* any plan within it will do; NO_CAPACITY asks for the lowest */
    _Atomic int64_t command; /* the caller may change it at any time */

    /* Results. The atomic ones may be read while the job runs. */
    _Atomic int64_t size;         /* the best plan's height; 0 until there is a plan */
    _Atomic int64_t load_bound;   /* the caller's lower bound, raised by loads and offsets */
    _Atomic int64_t proved_bound; /* that bound, raised when the search rules out a height */
    int64_t out_of_memory;
    pthread_t thread; /* 0 when there is none to join */
};

_Static_assert(NOT_FIXED == -1 && NO_CAPACITY == -1 && KEEP_GOING == 0 && FINISH_SOON == 1,
               "_solver.py uses these values");
_Static_assert(sizeof(struct item) == 4 * sizeof(int64_t) + 2 * sizeof(int32_t),
               "_problem.py mirrors this layout");
_Static_assert(sizeof(struct piece) == 3 * sizeof(int64_t) + 2 * sizeof(int32_t),
               "_problem.py mirrors this layout");
_Static_assert(sizeof(struct job) == 5 * sizeof(void *) + 7 * sizeof(int64_t),
               "_solver.py mirrors this layout");

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }

static inline int64_t greatest_common_divisor(int64_t a, int64_t b) {
    return b ? greatest_common_divisor(b, a % b) : a;
}

/* Rounds an offset up to the item's alignment, which need not be a power of two. */
static inline int64_t aligned(const struct item *item, int64_t offset) {
    int64_t step = item->alignment;
    ASSERT(step > 0 && offset >= 0);
    return step & (step - 1) ? (offset + step - 1) / step * step : (offset + step - 1) & -step;
}

/* Likewise, but down. */
static inline int64_t highest_aligned(const struct item *item, int64_t offset) {
    ASSERT(item->alignment > 0 && offset >= 0);
    return offset - offset % item->alignment;
}

static inline bool conflict(const struct item *a, const struct item *b) {
    return a->first < b->end && b->first < a->end;
}

static inline const struct piece *pieces_of(const struct part *part, int32_t index) {
    ASSERT(0 <= index && index <= part->count);
    return part->pieces + part->first_piece[index];
}

static inline uint64_t random_bits(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
    bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
    return bits ^ bits >> 32;
}

static inline double random_below(uint64_t *state, double bound) {
    return bound * (double)(random_bits(state) >> 11) * 0x1p-53;
}

/* Counts the steps of some work, and says when it must stop. */
struct meter {
    const struct job *job;
    int64_t steps;
    int64_t limit;
    int64_t grace; /* up to this many steps, the work goes on even if time is up */
};

static inline bool must_stop(const struct meter *meter) {
    int64_t command = load_relaxed(&meter->job->command);
    return meter->steps >= meter->limit || command == ABANDON ||
           (command == FINISH_SOON && meter->steps >= meter->grace);
}

/* ---- parts.c ---- */

/* Returns the job's parts in time order, or NULL if out of memory. The caller frees them. */
struct part *split_into_parts(const struct job *job, size_t *count);

/* Returns the padded load of each of the part's sections, or NULL if out of memory. The caller
 * frees them. */
int64_t *section_loads(const struct part *part);

/* Returns the indices of the part's fixed items, lowest offset first, or NULL if out of memory. The
 * caller frees them. */
int32_t *fixed_items(const struct part *part);

/* Raises the job's bounds to what this part is sure to need. False if out of memory. */
bool raise_load_bound(struct job *job, const struct part *part);

/* The height that these offsets would give the part. */
int64_t height_of(const struct part *part, const int64_t *offsets);

/* Makes these offsets the part's best plan, if they are lower than it. Returns their height. */
int64_t keep_if_lower(struct part *part, const int64_t *offsets);

/* ---- range_max.c ---- */

/* A value for each of a part's sections, at first 0. Raising a range of them and finding a range's
 * maximum both take logarithmic time. */
struct range_max {
    int32_t first, leaves;
    /* For each node of a segment tree, the highest value among the ranges that cover the whole
     * node, and among the ranges that start in it. */
    int64_t *covering, *starting;
};

/* False if out of memory. */
bool range_max_init(struct range_max *tree, const struct part *part);
void range_max_destroy(struct range_max *tree);

/* Makes each section from `first` up to `end` at least `value`. */
void range_max_raise(struct range_max *tree, int32_t first, int32_t end, int64_t value);
int64_t range_max_query(const struct range_max *tree, int32_t first, int32_t end);

/* ---- best_fit.c ---- */

enum side_of_hole { ALWAYS_BOTTOM, BY_LIFETIME };

/* Makes a plan in `offsets`, even if time is up, and keeps it if it is the part's lowest. False if
 * out of memory. */
bool best_fit_place(const struct job *job, struct part *part, enum side_of_hole side,
                    int64_t *offsets);

/* ---- passes.c ---- */

/* Makes passes over the part until it is within `goal`, has had `count` more of them, or the meter
 * says to stop. `emphasis` has a number for each of the job's sections. They start at 0, and carry
 * what the method's passes learn from one call to the next. False if out of memory. */
bool make_passes(struct meter *meter, struct part *part, enum method method, int64_t goal,
                 int64_t count, float *emphasis);

/* The method whose passes have done better on this part. */
enum method leading_method(const struct part *part);

/* ---- repairs.c ---- */

enum repair_outcome { REPAIRED, NOT_REPAIRED, NO_MEMORY_TO_REPAIR };

/* Tries once to lower the plan around its highest item, if possible down to `goal`. The part's
 * height stays as it is if an item elsewhere is as high. */
enum repair_outcome repair(struct meter *meter, struct part *part, int64_t goal, uint64_t seed);

/* ---- search.c and gap_search.c ---- */

/* The search recurses once for each item that it places, so this bounds the stack that it needs. */
enum { MOST_ITEMS_TO_SEARCH = 100000 };

enum outcome {
    FOUND,
    IMPOSSIBLE, /* it is proved that there is no plan */
    UNDECIDED,  /* the effort, the steps or the time ran out */
    TOO_LARGE,  /* the search would need too much memory */
};

/* What an exact search is asked. The same request gives the same result. */
struct request {
    int64_t capacity;
    int64_t effort; /* the search gives up after about this many failed attempts */
    uint64_t seed;
    struct meter *meter;
    int64_t *offsets; /* holds a plan only if the outcome is FOUND */
};

/* Looks for a plan of the part's hulls. If the part has gaps, IMPOSSIBLE says nothing about it. */
enum outcome search_hulls(const struct part *part, struct request request);

/* Looks for a plan of a part that has gaps. */
enum outcome search_with_gaps(const struct part *part, struct request request);

/* ---- pair_search.c ---- */

/* Looks for a plan of any part, however its pieces interlock. It is slow, except on small parts. */
enum outcome search_pairs(const struct part *part, struct request request);

/* ---- rounds.c ---- */

/* Does the whole job. False if out of memory. */
bool solve(struct job *job);
