/* The memory behind a pool's ranges: which pages are idle, and how absent ones get filled. */
#pragma once

#include "ranges/huge_pages.h"

/* Idle pages, least recently used first. */
struct idle_list {
    struct link runs;
    size_t pages;
    size_t *total; /* the store's `idle` or `withheld`, whichever counts these pages */
};

/* Counts are in pages. */
struct page_store {
    struct backend *backend;
    /* The shared arena's idle pages. No stream can still be using them, so they are the only ones
     * that are moved or given back. */
    struct idle_list *shared_idle;
    size_t resident, idle, peak_resident;
    size_t withheld; /* would be idle, but a graph may use them */
    size_t sleeping; /* count as resident, but have no memory */
    uint64_t commits, moves;
    tick_count now;
    struct promotions promotions;
};

/* What a block needs of the pages that it is given. */
enum fill {
    FILL_ANY,
    FILL_NOTING_ZERO, /* Set known_zero on each page, so that the caller clears only the others. */
    FILL_FRESH,       /* The same, but discard idle pages and take fresh ones, which are zero. */
};

/* How to take a window of pages into use. */
struct claim {
    enum fill fill;
    size_t allowance; /* grow freely to this many resident pages; past it, reuse idle ones first */
    size_t limit;     /* never have more */
    size_t bundle_pages; /* if above 1, the block's inner pages may be bundles of up to so many */
    struct expectation expected;
    bool skips_reviews; /* idle pages are taken as they are, because a review takes up to 0.2 ms */
};

void idle_list_init(struct idle_list *list, size_t *total);

/* Hands all of one list's pages to another, as its most recently used. */
void idle_list_merge(struct idle_list *from, struct idle_list *to);

/* In these, `list` is the one that has, or gets, the window's idle pages. */

/* The warm case: takes a window into use if an idle run starts at its first page, and all its
 * pages are idle and need no review. */
bool pages_claim_if_idle(struct page_store *store, struct idle_list *list, struct window window,
                         const struct expectation *expected);

/* Takes a window of idle and absent pages into use. On failure none of them is in use; if the
 * cause is a lost page, pages_find_lost gives it. */
vmmem_status pages_claim(struct page_store *store, struct idle_list *list, struct window window,
                         const struct claim *claim);

/* Makes a window of pages that were in use idle. */
void pages_make_idle(struct page_store *store, struct idle_list *list, struct window window);

/* Counts a new segment's pages, as idle. */
void pages_add_segment(struct page_store *store, struct idle_list *list, struct window window);

/* ---- For the shared arena's pages ---- */

/* Stops counting a segment whose pages are all idle. */
void pages_remove_segment(struct page_store *store, struct window window);

/* A bundle can be given back only if it lies in one run. This joins the runs that split one, within
 * a window of a hole's whole pages. */
void pages_join_bundles(struct window window);

/* Moves idle pages from elsewhere to a free window's absent ones. Returns how many. */
size_t pages_gather(struct page_store *store, struct window window);

/* Gives back the least recently used idle pages until at most `keep` remain, if it can. */
void pages_trim(struct page_store *store, size_t keep);

/* Gives back up to `most` of the pages that have been idle since `cutoff`. Returns how many. */
size_t pages_decay(struct page_store *store, tick_count cutoff, size_t most);

/* Moves pages that are in use, with their contents, to a free window of the same size, which comes
 * into use. The source is then absent. On failure, the source is as it was. */
bool pages_move_in_use(struct page_store *store, struct window from, struct window to);

/* Lets the backend drop whatever it still holds at a window's absent pages; see page_tag. */
void pages_clear_tags(struct page_store *store, struct window window);

/* The window's first lost page, or its end. */
size_t pages_find_lost(struct window window);

size_t pages_count_absent(struct window window);

/* Around a fork: keeps idle pages out of the child, so that the parent need not copy on write. */
void pages_exclude_from_fork(struct page_store *store);
void pages_resume_after_fork(struct page_store *store);
