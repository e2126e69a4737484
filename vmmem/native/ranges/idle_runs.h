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

/* Advances `*run`, which starts empty at the window's start, to the next pages in `state`. */
static inline bool next_run(struct window window, enum page_state state, struct window *run) {
    const struct page *pages = window.range->pages;
    for (run->first = run->end; run->first < window.end && pages[run->first].state != state;)
        run->first++;
    for (run->end = run->first; run->end < window.end && pages[run->end].state == state;)
        run->end++;
    return run->first < run->end;
}

#define for_each_run(run, window, state)                                                           \
    for (struct window run = {(window).range, (window).first, (window).first};                     \
         next_run(window, state, &run);)

static inline struct window run_window(const struct page *head) {
    size_t first = (size_t)(head - head->range->pages);
    return (struct window){head->range, first, first + head->idle_run};
}

/* The last pages of a run: blocks are placed at the start of a hole, so these are needed last. */
static inline struct window run_tail(const struct page *head, size_t most) {
    struct window tail = run_window(head);
    tail.first = tail.end - min_size(window_pages(tail), most);
    return tail;
}

/* Takes `part` out of the run that starts at `head`. What remains keeps its age. */
void cut_run(struct page_store *store, struct idle_list *list, struct page *head,
             struct window part);

/* Takes a free window's idle pages off the list. */
void take_idle(struct page_store *store, struct idle_list *list, struct window window);

void make_resident_pages_idle(struct page_store *store, struct idle_list *list,
                              struct window window);
