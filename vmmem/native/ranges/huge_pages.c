/* A huge page makes a first touch about ten times cheaper, and random access faster. But one
 * written byte makes all 2 MiB of it resident, and nobody knows beforehand how much of a block will
 * be written. So a fresh page is huge only where the default allocator's would be, and any other
 * page becomes huge once it has been seen to be dense.
 *
 * That is seen in a review, when an idle page is reused. Its contents are then of no use, so it is
 * promoted by swapping it for a fresh huge page, which costs half as much as having the kernel copy
 * it into one. A review needs a system call. Each one that changes nothing therefore doubles the
 * number of reuses until the next, and a dense page is never reviewed again. */
#include "ranges/huge_pages.h"

#include "ranges/system_pages.h"

enum {
    /* A page is dense if at most this fraction of it is unwritten. */
    SPARSE_SHARE = 16,
    MOST_DOUBLINGS = 14,
};

/* Each use of a huge page wins back only a little, so promotions may take only a small share of the
 * time. They are timed, because their cost varies: 0.2 ms as a rule, but 5 ms if the kernel must
 * first compact memory, or get it back from the host of a virtual machine. */
enum { TIME_SHARE = 32 };

/* The share of this much time may be spent in advance, so that a small pool is done at once. */
#define ADVANCE_SECONDS 1.0

static bool may_promote(const struct promotions *promotions) {
    return promotions->paid_until <= os_seconds() + ADVANCE_SECONDS;
}

void promotions_charge(struct promotions *promotions, double start) {
    if (promotions->paid_until < start)
        promotions->paid_until = start;
    promotions->paid_until += (os_seconds() - start) * TIME_SHARE;
}

void page_reset(struct page *page, enum page_backing backing) {
    store_relaxed(&page->backing, backing);
    page->reviews = 0;
    page->reuses_until_review = 0;
    for (size_t word = 0; word < MOST_SYSTEM_PAGES / 64; word++)
        store_relaxed(&page->clear_directly[word], 0);
}

static enum verdict replace_with(struct page *page, enum page_backing backing) {
    page_reset(page, backing);
    return VERDICT_REPLACE;
}

/* Sparse blocks that reuse a page each write other parts of it, until all of it is resident. Where
 * the default would start afresh, so does the pool. A block that is written up to some point is not
 * sparse, so the page after a dense one is kept. */
static bool collects_leftovers(const struct range *range, size_t page,
                               const struct expectation *expected) {
    return expected->fresh && window_has(expected->inner, page) &&
           !page_is_dense(&range->pages[page - 1]);
}

/* Where the default would have a huge page, the pool does not wait for its turn. */
static enum verdict judge_dense(struct page *page, bool huge, const struct promotions *promotions) {
    enum page_backing backing = load_relaxed(&page->backing);
    if (backing == BACKING_ADVISED || os_huge_pages() == OS_HUGE_NEVER) {
        store_relaxed(&page->backing, BACKING_DENSE);
    } else if (huge || backing == BACKING_FORKED) {
        return replace_with(page, BACKING_DENSE);
    } else if (may_promote(promotions)) {
        page_reset(page, BACKING_DENSE);
        return VERDICT_PROMOTE;
    } else if (backing != BACKING_ELIGIBLE) {
        page_reset(page, BACKING_ELIGIBLE);
    }
    return VERDICT_KEEP;
}

enum verdict page_review(struct range *range, size_t index, const struct expectation *expected,
                         const struct promotions *promotions) {
    struct page *page = &range->pages[index];
    ASSERT(page->state == PAGE_RESIDENT && !page->idle_run);
    enum page_backing backing = load_relaxed(&page->backing);
    bool huge = expects_huge(expected, index);
    if (backing == BACKING_ELIGIBLE)
        return judge_dense(page, huge, promotions);

    uintptr_t address = page_address(range, index);
    size_t unwritten = count_unwritten(address, OS_HUGE_PAGE);
    bool full = unwritten <= OS_HUGE_PAGE / SPARSE_SHARE;
    if (full && holds_data(address, OS_HUGE_PAGE))
        return judge_dense(page, huge, promotions);
    bool sparse = !full && unwritten < OS_HUGE_PAGE;
    if (backing == BACKING_FORKED || (!full && huge && backing == BACKING_SMALL) ||
        (sparse && collects_leftovers(range, index, expected)))
        return replace_with(page, huge ? BACKING_ADVISED : BACKING_SMALL);
    if (backing == BACKING_ADVISED && !huge) {
        os_advise_huge_pages(address, OS_HUGE_PAGE, false);
        store_relaxed(&page->backing, BACKING_SMALL);
    }
    page->reuses_until_review = (uint16_t)((1u << page->reviews) - 1);
    page->reviews += page->reviews < MOST_DOUBLINGS;
    return VERDICT_KEEP;
}

/* A page that was moved away leaves its advice behind, so both kinds must be stated. */
void pages_advise(struct window window) {
    const struct page *pages = window.range->pages;
    for (size_t first = window.first, end; first < window.end; first = end) {
        for (end = first;
             end < window.end && page_may_be_huge(&pages[end]) == page_may_be_huge(&pages[first]);)
            end++;
        os_advise_huge_pages(page_address(window.range, first), (end - first) * OS_HUGE_PAGE,
                             page_may_be_huge(&pages[first]));
    }
}

/* A write to a shared huge page splits it into system pages, and it stays split. */
void pages_mark_forked(struct window window) {
    if (os_huge_pages() == OS_HUGE_NEVER)
        return;
    for (size_t page = window.first; page < window.end; page++)
        if (page_may_be_huge(&window.range->pages[page]))
            page_reset(&window.range->pages[page], BACKING_FORKED);
}
