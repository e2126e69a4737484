#include "ranges/idle_runs.h"

void idle_list_init(struct idle_list *list, size_t *total) {
    list_init(&list->runs);
    list->pages = 0;
    list->total = total;
}

void idle_list_merge(struct idle_list *from, struct idle_list *to) {
    list_splice(&from->runs, &to->runs);
    *from->total -= from->pages;
    *to->total += from->pages;
    to->pages += from->pages;
    from->pages = 0;
}

static void add_run(struct link *after, struct window run, tick_count idle_since) {
    struct page *head = &run.range->pages[run.first];
    ASSERT(window_pages(run) && !head->idle_run && all_in_state(run, PAGE_RESIDENT));
    head->range = run.range;
    head->changed_at = idle_since;
    head->idle_run = (uint32_t)window_pages(run);
    list_insert_after(after, &head->by_age);
}

/* Blocks are placed at the start of a hole, so a run's last pages are needed last. */
struct window run_victims(const struct page *head, size_t most) {
    struct window run = run_window(head), victims = run;
    while (run.first < run.end && continues_bundle(run.range, run.first))
        run.first++;
    while (victims.end > run.first && continues_bundle(run.range, victims.end))
        victims.end--;
    victims.first = victims.end - min_size(victims.end - run.first, most);
    while (victims.first > run.first && continues_bundle(run.range, victims.first))
        victims.first--;
    return victims;
}

void pages_join_bundles(struct window window) {
    struct page *pages = window.range->pages, *head = NULL;
    for (size_t index = window.first; index < window.end; index++) {
        struct page *page = &pages[index];
        if (!page->idle_run)
            continue;
        if (index == window.first || !continues_bundle(window.range, index)) {
            head = page;
            continue;
        }
        if (!head)
            for (head = page - 1; !head->idle_run;)
                head--;
        ASSERT(run_window(head).end == index);
        head->idle_run += page->idle_run;
        head->changed_at = max_size(head->changed_at, page->changed_at);
        page->idle_run = 0;
        list_remove(&page->by_age);
    }
}

void cut_run(struct idle_list *list, struct page *head, struct window part) {
    struct window run = run_window(head);
    ASSERT(run.first <= part.first && part.first < part.end && part.end <= run.end);
    ASSERT(list->pages >= window_pages(part));
    if (part.end < run.end)
        add_run(&head->by_age, (struct window){run.range, part.end, run.end}, head->changed_at);
    head->idle_run = (uint32_t)(part.first - run.first);
    if (!head->idle_run)
        list_remove(&head->by_age);
    list->pages -= window_pages(part);
    *list->total -= window_pages(part);
}

void take_idle(struct idle_list *list, struct window window) {
    for (size_t page = window.first; page < window.end;) {
        struct page *head = &window.range->pages[page];
        if (head->state != PAGE_RESIDENT) {
            page++;
            continue;
        }
        while (!head->idle_run)
            head--;
        struct window part = {window.range, page, min_size(run_window(head).end, window.end)};
        cut_run(list, head, part);
        page = part.end;
    }
}

bool pages_claim_if_idle(struct page_store *store, struct idle_list *list, struct window window,
                         const struct expectation *expected) {
    struct page *pages = window.range->pages;
    for (size_t page = window.first; page < window.end; page += pages[page].idle_run)
        if (!pages[page].idle_run)
            return false;
    struct window huge = expected->huge ? expected->inner : (struct window){0};
    if (store->backend->properties.has_system_pages)
        for (size_t page = window.first; page < window.end; page++)
            if (unlikely(!page_reuse_if_not_due(&pages[page], window_has(huge, page))))
                return false;
    take_idle(list, window);
    return true;
}

void pages_make_idle(struct page_store *store, struct idle_list *list, struct window window) {
    if (window.first == window.end)
        return;
    /* The clock is set back while an idle thread's cache is emptied; see pool/decay.c. */
    add_run(list->runs.prev, window,
            max_size(store->now, window.range->pages[window.first].changed_at));
    list->pages += window_pages(window);
    *list->total += window_pages(window);
}

void make_resident_pages_idle(struct page_store *store, struct idle_list *list,
                              struct window window) {
    for_each_run(run, window, PAGE_RESIDENT) {
        pages_make_idle(store, list, run);
    }
}
