#include "ranges/sleeping_pages.h"

#include "support/error.h"

/* ---- Contents ---- */

static uintptr_t saved_copy_of(struct window pages) {
    return (uintptr_t)pages.range->saved + (pages.first << pages.range->page_shift);
}

vmmem_status range_save(struct backend *backend, struct range *range) {
    ASSERT(!range->saved);
    struct window reached = reached_pages(range);
    if (pages_count_absent(reached) == window_pages(reached))
        return VMMEM_OK;
    if (!(range->saved = os_table_create(window_bytes(reached))))
        return VMMEM_OUT_OF_MEMORY;
    range->saved_bytes = window_bytes(reached);
    for_each_run(run, reached, PAGE_RESIDENT) {
        os_advise_huge_pages(saved_copy_of(run), window_bytes(run), true);
        TRY(backend->paging->copy(backend, saved_copy_of(run), window_start(run),
                                  window_bytes(run)));
    }
    return VMMEM_OK;
}

vmmem_status range_restore(struct backend *backend, struct range *range) {
    struct window saved = {range, 0, range->saved_bytes >> range->page_shift};
    for_each_run(run, saved, PAGE_RESIDENT) {
        TRY(backend->paging->copy(backend, window_start(run), saved_copy_of(run),
                                  window_bytes(run)));
    }
    return VMMEM_OK;
}

void range_drop_saved(struct range *range) {
    if (range->saved)
        os_table_destroy(range->saved, range->saved_bytes);
    range->saved = NULL;
    range->saved_bytes = 0;
}

/* ---- Memory ---- */

static bool matches(const struct page *page, bool asleep) {
    return page->state == PAGE_RESIDENT && page->asleep == asleep;
}

/* As next_run, for the resident pages that sleep, or that do not. */
static bool next_matching_run(struct window window, bool asleep, struct window *run) {
    const struct page *pages = window.range->pages;
    for (run->first = run->end; run->first < window.end && !matches(&pages[run->first], asleep);)
        run->first++;
    for (run->end = run->first; run->end < window.end && matches(&pages[run->end], asleep);)
        run->end++;
    return run->first < run->end;
}

#define for_each_matching_run(run, pages, asleep)                                                  \
    for (struct window run = {(pages).range, (pages).first, (pages).first};                        \
         next_matching_run(pages, asleep, &run);)

static void set_asleep(struct page_store *store, struct window run, bool asleep) {
    for (size_t page = run.first; page < run.end; page++)
        run.range->pages[page].asleep = asleep;
    store->sleeping += asleep ? window_pages(run) : -window_pages(run);
}

/* Host pages stay mapped, so that a stray look at an array reads zeros and does not crash. */
static bool give_memory_back(struct backend *backend, struct window run) {
    if (backend->properties.has_system_pages)
        return os_drop(window_start(run), window_bytes(run));
    enum paging_result result = backend->paging->discard(
        backend, window_start(run), window_pages(run), &run.range->tags[run.first]);
    ASSERT(result != PAGING_LOST);
    return result == PAGING_DONE;
}

bool pages_put_to_sleep(struct page_store *store, struct window window) {
    bool all = true;
    for_each_matching_run(run, window, false) {
        if (give_memory_back(store->backend, run))
            set_asleep(store, run, true);
        else
            all = false;
    }
    return all;
}

vmmem_status pages_wake(struct page_store *store, struct window window, size_t bundle_pages) {
    struct backend *backend = store->backend;
    for_each_matching_run(run, window, true) {
        if (!backend->properties.has_system_pages) {
            TRY(backend->paging->commit(backend, window_start(run), window_pages(run), bundle_pages,
                                        &run.range->tags[run.first]));
            store->commits++;
        }
        set_asleep(store, run, false);
        store->peak_resident = max_size(store->peak_resident, store->resident - store->sleeping);
    }
    return VMMEM_OK;
}

void pages_forget_sleep(struct page_store *store, struct window window) {
    for_each_matching_run(run, window, true) {
        set_asleep(store, run, false);
        if (run.range->saved)
            os_drop(saved_copy_of(run), window_bytes(run));
    }
}
