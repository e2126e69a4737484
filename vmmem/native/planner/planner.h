/* libvmmem_planner gives each buffer an offset, so that buffers that are live at the same time do
 * not overlap and the highest end is low. The library is private to vmmem.planning, whose
 * _solver.py checks the input and mirrors `struct item` and `struct job`.
 *
 * Picture time running across and offsets running up. A buffer is then a rectangle that can slide
 * only up or down, and the comments use that picture: "under" means at a lower offset.
 *
 *   item      A buffer.
 *   section   A moment at which the set of live items peaks; no other moment needs checking.
 *             Sections are numbered in time order, and an item is live in those from its `first`
 *             up to, but not including, its `end`.
 *   conflict  Two items conflict if they are live in a common section. They must not overlap.
 *   load      The total size of the items in one section. No plan is lower than the largest load.
 *   part      A set of items that conflict with no item outside it, and so can be planned alone.
 *   height    The size that a plan needs: the highest offset plus size.
 *
 * job.c splits a problem into parts. greedy.c gives each part a quick plan, and the exact search
 * that search.h describes then lowers the parts that are still too tall. */
#pragma once

#include <pthread.h>

#include "support/assert.h"
#include "support/base.h"

enum { NOT_FIXED = -1, NO_CAPACITY = -1 };

struct item {
    int64_t size; /* positive */
    /* The size, rounded up to the greatest common divisor of all the items' alignments. No other
     * item could start within that padding. */
    int64_t padded_size;
    int64_t alignment;
    int64_t fixed_offset; /* where the user requires the item to be, or NOT_FIXED */
    int32_t first, end;   /* sections */
};

struct part {
    const struct item *items; /* ordered by their first section */
    int64_t *offsets;         /* the best plan so far */
    int32_t count;
    int32_t first, end; /* sections */
    int64_t height;     /* of the best plan; INT64_MAX until there is one */
};

/* What the caller wants of a running job. */
enum command {
    KEEP_GOING,
    FINISH_SOON, /* time is up: stop searching, but leave a valid plan */
    ABANDON,     /* stop at once, with no result */
};

struct job {
    const struct item *items; /* ordered by their first section */
    int64_t *offsets;         /* receives the plan */
    int64_t count;
    int64_t capacity;        /* any plan within it will do; NO_CAPACITY asks for the lowest */
    _Atomic int64_t command; /* the caller may change it at any time */

    /* Results. The atomic ones may be read while the job runs. */
    _Atomic int64_t size;         /* the best plan's height; 0 until there is a plan */
    _Atomic int64_t load_bound;   /* the lower bound that loads and fixed offsets give */
    _Atomic int64_t proved_bound; /* that bound, raised when the search rules out a height */
    int64_t out_of_memory;
    pthread_t thread; /* 0 when there is none to join */
};

_Static_assert(NOT_FIXED == -1 && NO_CAPACITY == -1 && KEEP_GOING == 0 && FINISH_SOON == 1,
               "_solver.py uses these values");
_Static_assert(sizeof(struct item) == 4 * sizeof(int64_t) + 2 * sizeof(int32_t),
               "_solver.py mirrors this layout");
_Static_assert(sizeof(struct job) == 3 * sizeof(void *) + 7 * sizeof(int64_t),
               "_solver.py mirrors this layout");

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }

/* Rounds an offset up to the item's alignment, which need not be a power of two. */
static inline int64_t aligned(const struct item *item, int64_t offset) {
    int64_t step = item->alignment;
    ASSERT(step > 0 && offset >= 0);
    return step & (step - 1) ? (offset + step - 1) / step * step : (offset + step - 1) & -step;
}

static inline bool conflict(const struct item *a, const struct item *b) {
    return a->first < b->end && b->first < a->end;
}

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

/* ---- greedy.c ---- */

enum order { LARGEST_FIRST, LONGEST_FIRST, LARGEST_AREA_FIRST, ORDER_COUNT };

/* Fills in a valid plan, which may be a poorer one after FINISH_SOON. False if out of memory. */
bool greedy_place(const struct job *job, const struct part *part, enum order order,
                  int64_t *offsets);

/* ---- search.c ---- */

/* The search recurses once for each item that it places, so this bounds the stack that it needs. */
enum { MOST_ITEMS_TO_SEARCH = 100000 };

enum outcome {
    FOUND,
    IMPOSSIBLE, /* it is proved that there is no plan */
    UNDECIDED,  /* the effort or the time ran out */
    TOO_LARGE,  /* the search would need too much memory */
};

/* Looks for a plan within `capacity`, and gives up after about `effort` failed attempts. It writes
 * `offsets` only if it finds one. The same arguments give the same result. */
enum outcome search_place(const struct job *job, const struct part *part, int64_t capacity,
                          int64_t effort, uint64_t seed, int64_t *offsets);
