#include "ranges/pages.h"

#include "ranges/idle_runs.h"
#include "ranges/sleeping_pages.h"
#include "ranges/system_pages.h"
#include "support/error.h"
#include "support/zero_bytes.h"

size_t pages_count_absent(struct window window) {
    size_t absent = 0;
    for_each_run(run, window, PAGE_ABSENT) {
        absent += window_pages(run);
    }
    return absent;
}

size_t pages_find_lost(struct window window) {
    for_each_run(run, window, PAGE_LOST) {
        return run.first;
    }
    return window.end;
}

static void count_resident(struct page_store *store, struct window window) {
    store->resident += window_pages(window);
    store->peak_resident = max_size(store->peak_resident, store->resident);
}

void pages_add_segment(struct page_store *store, struct idle_list *list, struct window window) {
    count_resident(store, window);
    store->commits++;
    pages_make_idle(store, list, window);
}

void pages_remove_segment(struct page_store *store, struct window window) {
    take_idle(store->shared_idle, window);
    store->resident -= window_pages(window);
}

/* ---- Discarding ---- */

static enum paging_result backend_discard(struct page_store *store, struct window run) {
    return store->backend->paging->discard(store->backend, page_address(run.range, run.first),
                                           window_pages(run), &run.range->tags[run.first]);
}

/* A device's sleeping pages have been discarded already. The host's are still mapped. */
static NOINLINE enum paging_result discard_sleeping(struct page_store *store, struct window run) {
    enum paging_result result = store->backend->properties.has_system_pages
                                    ? backend_discard(store, run)
                                : pages_put_to_sleep(store, run) ? PAGING_DONE
                                                                 : PAGING_REFUSED;
    if (result != PAGING_REFUSED)
        pages_forget_sleep(store, run);
    return result;
}

static bool discard_resident(struct page_store *store, struct window run) {
    ASSERT(all_in_state(run, PAGE_RESIDENT));
    enum paging_result result =
        unlikely(store->sleeping) ? discard_sleeping(store, run) : backend_discard(store, run);
    if (result == PAGING_REFUSED)
        return false;
    set_state(run, result == PAGING_DONE ? PAGE_ABSENT : PAGE_LOST);
    store->resident -= window_pages(run);
    return true;
}

static void discard_all(struct page_store *store, struct window window) {
    for_each_run(run, window, PAGE_RESIDENT) {
        discard_resident(store, run);
    }
}

NOINLINE void pages_trim(struct page_store *store, size_t keep) {
    list_for_each(head, &store->shared_idle->runs, struct page, by_age) {
        if (store->idle <= keep)
            return;
        struct window victims = run_victims(head, store->idle - keep);
        if (window_pages(victims) && discard_resident(store, victims))
            cut_run(store->shared_idle, head, victims);
    }
}

size_t pages_decay(struct page_store *store, tick_count cutoff, size_t most) {
    size_t discarded = 0;
    list_for_each(head, &store->shared_idle->runs, struct page, by_age) {
        struct window victims = run_victims(head, most - discarded);
        if (head->changed_at > cutoff || !window_pages(victims) ||
            !discard_resident(store, victims))
            continue;
        cut_run(store->shared_idle, head, victims);
        if ((discarded += window_pages(victims)) >= most)
            break;
    }
    return discarded;
}

void pages_clear_tags(struct page_store *store, struct window window) {
    for_each_run(run, window, PAGE_ABSENT) {
        size_t end = run.end;
        while (end > run.first && !run.range->tags[end - 1])
            end--;
        struct window tagged = {run.range, run.first, end};
        if (end > run.first && backend_discard(store, tagged) == PAGING_LOST)
            set_state(tagged, PAGE_LOST);
    }
}

/* ---- Moving ---- */

static bool move_page(struct page_store *store, struct range *from_range, size_t from,
                      struct range *to_range, size_t to) {
    struct page *source = &from_range->pages[from], *target = &to_range->pages[to];
    ASSERT(source->state == PAGE_RESIDENT && target->state == PAGE_ABSENT);
    enum paging_result result = store->backend->paging->move(
        store->backend, page_address(from_range, from), &from_range->tags[from],
        page_address(to_range, to), &to_range->tags[to]);
    if (result == PAGING_LOST)
        target->state = PAGE_LOST;
    if (result != PAGING_DONE)
        return false;
    page_reset(target, load_relaxed(&source->backing));
    target->reviews = source->reviews;
    target->reuses_until_review = source->reuses_until_review;
    target->state = PAGE_RESIDENT;
    store->moves++;
    return true;
}

/* The last page of a run that is in no bundle, or else no page. */
static struct window last_single_page(const struct page *head) {
    struct window run = run_window(head);
    for (size_t page = run.end; page-- > run.first;)
        if (!continues_bundle(run.range, page) && !continues_bundle(run.range, page + 1))
            return (struct window){run.range, page, page + 1};
    return (struct window){0};
}

static bool move_oldest(struct page_store *store, struct range *range, size_t page) {
    list_for_each(head, &store->shared_idle->runs, struct page, by_age) {
        struct window from = last_single_page(head);
        if (!window_pages(from))
            continue;
        if (!move_page(store, from.range, from.first, range, page))
            return false;
        cut_run(store->shared_idle, head, from);
        set_state(from, PAGE_ABSENT);
        return true;
    }
    return false;
}

/* Moves up to `most` idle pages to the window's absent ones, and stops at the first failure. */
static size_t move_into(struct page_store *store, struct window window, size_t most) {
    size_t moved = 0;
    for (size_t page = window.first; page < window.end && moved < most; page++) {
        if (window.range->pages[page].state != PAGE_ABSENT)
            continue;
        if (!move_oldest(store, window.range, page))
            break;
        moved++;
    }
    return moved;
}

/* Moving the pages back could fail as well, and lose the block's addresses. Copying cannot. */
static void undo_moves(struct page_store *store, struct window from, struct window to,
                       size_t moved) {
    for (size_t index = 0; index < moved; index++) {
        struct window copy = {to.range, to.first + index, to.first + index + 1};
        /* Linux leaves the source of a move writable, but an emulator may not. */
        os_commit(page_address(from.range, from.first + index), OS_HUGE_PAGE);
        copy_sparsely(page_address(from.range, from.first + index),
                      page_address(to.range, copy.first), OS_HUGE_PAGE);
        /* If the system keeps the page, the pool gives it up, so as to stay within its limit. */
        store->resident++;
        if (!discard_resident(store, copy)) {
            set_state(copy, PAGE_LOST);
            store->resident--;
        }
    }
}

bool pages_move_in_use(struct page_store *store, struct window from, struct window to) {
    ASSERT(store->backend->properties.has_system_pages && all_in_state(from, PAGE_RESIDENT));
    ASSERT(window_pages(from) == window_pages(to));
    take_idle(store->shared_idle, to);
    discard_all(store, to);
    size_t moved = 0, count = window_pages(to);
    if (all_in_state(to, PAGE_ABSENT))
        while (moved < count &&
               move_page(store, from.range, from.first + moved, to.range, to.first + moved))
            moved++;
    if (moved == count) {
        set_state(from, PAGE_ABSENT);
        pages_clear_tags(store, from); /* or repeated resizing would use up the mappings */
        return true;
    }
    undo_moves(store, from, to, moved);
    make_resident_pages_idle(store, store->shared_idle, to);
    return false;
}

/* ---- Filling ---- */

static vmmem_status commit_run(struct page_store *store, struct window run, size_t bundle_pages) {
    ASSERT(all_in_state(run, PAGE_ABSENT));
    TRY(store->backend->paging->commit(store->backend, page_address(run.range, run.first),
                                       window_pages(run), bundle_pages,
                                       &run.range->tags[run.first]));
    set_state(run, PAGE_RESIDENT);
    count_resident(store, run);
    if (store->backend->properties.has_system_pages)
        pages_advise(run);
    return VMMEM_OK;
}

/* The pages at a block's two ends stay out of bundles, which a neighbour there would keep in use.
 */
static vmmem_status commit_in_bundles(struct page_store *store, struct window run,
                                      const struct claim *claim) {
    struct window inner = overlap(run, claim->expected.inner);
    if (claim->bundle_pages <= 1 || !window_pages(inner))
        return commit_run(store, run, 1);
    TRY(commit_run(store, inner, claim->bundle_pages));
    for_each_run(end, run, PAGE_ABSENT) {
        TRY(commit_run(store, end, 1));
    }
    return VMMEM_OK;
}

static vmmem_status commit_absent(struct page_store *store, struct window window,
                                  const struct claim *claim) {
    for_each_run(run, window, PAGE_ABSENT) {
        TRY(commit_in_bundles(store, run, claim));
        store->commits++;
    }
    return VMMEM_OK;
}

/* If a step fails, the page is left absent or lost, as by any other discard. */
static void promote(struct page_store *store, struct window page) {
    double start = os_seconds();
    discard_resident(store, page);
    if (all_in_state(page, PAGE_ABSENT) && commit_run(store, page, 1) == VMMEM_OK)
        populate(page_address(page.range, page.first), OS_HUGE_PAGE);
    promotions_charge(&store->promotions, start);
}

/* Chooses the backing of each page, and discards those that must be taken afresh to get it. */
static void choose_backing(struct page_store *store, struct window window,
                           const struct claim *claim) {
    for (size_t index = window.first; index < window.end; index++) {
        struct page *page = &window.range->pages[index];
        bool huge = expects_huge(&claim->expected, index);
        enum verdict verdict = VERDICT_KEEP;
        if (page->state != PAGE_RESIDENT)
            page_reset(page, huge ? BACKING_ADVISED : BACKING_SMALL);
        else if (!claim->skips_reviews && !page_reuse_if_not_due(page, huge))
            verdict = page_review(window.range, index, &claim->expected, &store->promotions);
        if (verdict == VERDICT_PROMOTE && claim->fill != FILL_FRESH)
            promote(store, (struct window){window.range, index, index + 1});
        else if (verdict != VERDICT_KEEP)
            discard_resident(store, (struct window){window.range, index, index + 1});
    }
}

/* Puts memory behind the window's absent pages. Whenever it takes fresh memory for a page that an
 * idle one could have served, it discards an idle one, so that the pool does not grow. */
static vmmem_status fill(struct page_store *store, struct window window,
                         const struct claim *claim) {
    if (store->resident - store->shared_idle->pages + pages_count_absent(window) > claim->limit)
        return VMMEM_OUT_OF_MEMORY;
    if (claim->fill == FILL_FRESH) {
        size_t from_elsewhere = pages_count_absent(window);
        discard_all(store, overlap(window, claim->expected.inner));
        pages_trim(store, saturating_sub(store->idle, from_elsewhere));
    } else {
        size_t room = saturating_sub(min_size(claim->allowance, claim->limit), store->resident);
        size_t reused =
            min_size(store->shared_idle->pages, saturating_sub(pages_count_absent(window), room));
        size_t unmoved = reused - move_into(store, window, reused);
        pages_trim(store, store->idle - unmoved);
    }
    if (store->backend->properties.has_system_pages)
        choose_backing(store, window, claim);
    /* The pages at the two ends have now been reviewed, and stay huge if they were dense. */
    if (claim->fill == FILL_FRESH)
        discard_all(store, window);
    if (pages_find_lost(window) < window.end ||
        store->resident + pages_count_absent(window) > claim->limit)
        return VMMEM_OUT_OF_MEMORY;
    for (size_t page = window.first; page < window.end; page++)
        window.range->pages[page].known_zero = window.range->pages[page].state == PAGE_ABSENT;
    return commit_absent(store, window, claim);
}

vmmem_status pages_claim(struct page_store *store, struct idle_list *list, struct window window,
                         const struct claim *claim) {
    take_idle(list, window);
    vmmem_status status = fill(store, window, claim);
    ASSERT(status != VMMEM_OK || all_in_state(window, PAGE_RESIDENT));
    if (status != VMMEM_OK)
        make_resident_pages_idle(store, list, window);
    return status;
}

size_t pages_gather(struct page_store *store, struct window window) {
    take_idle(store->shared_idle, window);
    size_t moved = move_into(store, window, store->shared_idle->pages);
    make_resident_pages_idle(store, store->shared_idle, window);
    return moved;
}

/* ---- Fork ---- */

static bool share_run(struct window run, bool share) {
    return os_share_with_children(page_address(run.range, run.first),
                                  window_pages(run) << run.range->page_shift, share);
}

void pages_exclude_from_fork(struct page_store *store) {
    list_for_each(head, &store->shared_idle->runs, struct page, by_age) {
        share_run(run_window(head), false);
    }
}

void pages_resume_after_fork(struct page_store *store) {
    list_for_each(head, &store->shared_idle->runs, struct page, by_age) {
        struct window run = run_window(head);
        if (share_run(run, true))
            continue;
        /* These pages are still marked to be wiped by a fork. A block placed on them would read
         * as zeros in the next child, so they are never used again. */
        if (!discard_resident(store, run)) {
            pages_forget_sleep(store, run);
            store->resident -= window_pages(run);
        }
        cut_run(store->shared_idle, head, run);
        set_state(run, PAGE_LOST);
    }
}
