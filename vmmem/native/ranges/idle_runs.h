/* Runs of pages, and the lists of the idle ones. Only pages.c uses these. */
#pragma once

#include "ranges/pages.h"

static inline bool all_in_state(struct window window, enum page_state state) {
    for (size_t page = window.first; page < window.end; page++)
        if (window.range->pages[page].state != state)
            return false;
    return true;
}

static inline void set_state(struct window window, enum page_state state) {
    for (size_t page = window.first; page < window.end; page++)
        window.range->pages[page].state = state;
}

static inline struct window run_window(const struct page *head) {
    size_t first = (size_t)(head - head->range->pages);
    return (struct window){head->range, first, first + head->idle_run};
}

static inline bool continues_bundle(const struct range *range, size_t page) {
    return page < range->size >> range->page_shift && range->tags[page] == TAG_BUNDLED;
}

/* The pages of a run to give back first: about `most`, in whole bundles. There may be none. */
struct window run_victims(const struct page *head, size_t most);

/* Takes `part` out of the run that starts at `head`. What remains keeps its age. */
void cut_run(struct idle_list *list, struct page *head, struct window part);

/* Takes a free window's idle pages off the list. */
void take_idle(struct idle_list *list, struct window window);

void make_resident_pages_idle(struct page_store *store, struct idle_list *list,
                              struct window window);
