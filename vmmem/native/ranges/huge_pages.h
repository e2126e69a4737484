/* Which pages of host memory are huge pages. */
#pragma once

#include "ranges/range.h"

/* What the default allocator would do about the block that some pages are claimed for. */
struct expectation {
    /* The pages that the block covers, less those that hold its first or its last granule. */
    struct window inner;
    bool huge;  /* It would ask for huge pages there. */
    bool fresh; /* It would use memory that no earlier block has written. */
};

/* Paces a pool's promotions. It starts as zeros. */
struct promotions {
    double paid_until; /* the time by which the earlier ones are made up for */
};

static inline bool page_may_be_huge(const struct page *page) {
    return load_relaxed(&page->backing) >= BACKING_ADVISED;
}

static inline bool page_is_dense(const struct page *page) {
    enum page_backing backing = load_relaxed(&page->backing);
    return backing == BACKING_DENSE || backing == BACKING_ELIGIBLE;
}

static inline bool expects_huge(const struct expectation *expected, size_t page) {
    return expected->huge && window_has(expected->inner, page);
}

/* Counts one reuse of an idle page, unless it must be reviewed first. Returns which it was. */
static inline bool page_reuse_if_not_due(struct page *page, bool huge) {
    enum page_backing backing = load_relaxed(&page->backing);
    if (backing == BACKING_DENSE)
        return true;
    if (!page->reuses_until_review || (backing == BACKING_ADVISED) != huge)
        return false;
    page->reuses_until_review--;
    return true;
}

enum verdict {
    VERDICT_KEEP,
    VERDICT_REPLACE, /* It must be discarded and committed again to get its new backing. */
    VERDICT_PROMOTE, /* The same, but it must also be populated, and the time charged. */
};

/* Looks at an idle page that is being reused, and chooses its backing. */
enum verdict page_review(struct range *range, size_t page, const struct expectation *expected,
                         const struct promotions *promotions);

/* For a promotion that began at the time `start`, and has just ended. */
void promotions_charge(struct promotions *promotions, double start);

/* Forgets what was known of a page's memory. */
void page_reset(struct page *page, enum page_backing backing);

/* Tells the system the backing of pages that were just committed. */
void pages_advise(struct window window);

/* For pages that a forked child shares. */
void pages_mark_forked(struct window window);
