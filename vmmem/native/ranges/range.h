/* A range is a stretch of addresses from the backend. It is cut in two independent ways: into
 * spans, which say what the addresses are used for, and into pages, which say where there is
 * memory. */
#pragma once

#include "backends/backend.h"
#include "ranges/address_map.h"
#include "support/address_tree.h"
#include "support/os.h"

enum span_kind {
    SPAN_FREE, /* a hole */
    SPAN_BLOCK,
    SPAN_SLAB,
    SPAN_LOST, /* covers a lost page for good */
};

struct span {
    struct map_entry entry;
    size_t size;
    enum span_kind kind;
    unsigned bin; /* while free */
    struct range *range;
    struct arena *arena;       /* the one that it is free in, or will return to */
    struct span *left, *right; /* neighbours by address */
    union {
        struct link link; /* SPAN_FREE: in its bin */
        struct {          /* SPAN_BLOCK */
            size_t requested;
            uint16_t offset; /* from the start of the span to that of the block */
            bool wants_huge_pages;
            bool zeroes_growth;  /* of a growable block */
            uint32_t beyond_max; /* likewise: the span's size, less the block's largest */
        };
        struct slab *slab;
    };
};

enum page_state {
    PAGE_ABSENT,   /* There is no memory behind it. */
    PAGE_RESIDENT, /* There is, and it counts as reserved. */
    PAGE_LOST,     /* A failed system call may have given its addresses to someone else. */
};

/* What the system puts behind a resident page of host memory; see huge_pages.c. */
enum page_backing {
    BACKING_SMALL,    /* system pages, one for each part that was written */
    BACKING_ELIGIBLE, /* the same, but it was seen to be dense, and waits to be promoted */
    BACKING_ADVISED,  /* a huge page from the first write on, which may not have happened */
    BACKING_DENSE,    /* a huge page if the system has one, because it was seen to be dense */
    BACKING_FORKED,   /* It was one of the last two, but a fork may have split it since. */
};

/* Time as decay counts it, from 1 upwards. It stands still while there is nothing to decay. */
typedef uint64_t tick_count;

/* The most system pages that one page of host memory has. */
enum { MOST_SYSTEM_PAGES = OS_HUGE_PAGE / GRANULE };

/* A resident page is idle if it lies wholly in a hole, and is in use otherwise. Consecutive pages
 * that became idle together form a run. Only a run's first page describes it, so freeing a
 * block costs the same however many pages it has. */
struct page {
    struct link by_age;
    struct range *range;
    uint32_t idle_run; /* the run's length on its first page, else 0 */
    uint8_t state;
    bool known_zero; /* meaningful only to the caller of the claim that set it */
    _Atomic uint8_t backing;
    uint8_t reviews;
    bool asleep; /* see sleeping_pages.h */
    uint16_t reuses_until_review;
    /* On a run's first page: when the run became idle. On a page in use: when a span or a slot on
     * it was last placed or freed, or 0 if its free parts have been released since. */
    tick_count changed_at;
    /* A bit for each system page that is cleared without asking the kernel; see system_pages.c. */
    _Atomic uint64_t clear_directly[MOST_SYSTEM_PAGES / 64];
};

struct range {
    struct tree_node in_pool;
    struct link in_empty_segments; /* linked to itself while it is not listed */
    uintptr_t base;
    size_t size;
    size_t record_bytes; /* of this record, with its pages and tags */
    unsigned page_shift;
    unsigned zone;
    bool holds_growables;  /* and no other blocks */
    size_t poisoned_bytes; /* from the base, in an ASan build */
    size_t pages_reached;  /* No later page was ever in use. */
    size_t next_free_part; /* the page at which the search for free parts goes on */
    tick_count emptied_at; /* of a segment */
    struct span *first, *last;
    struct arena *grower; /* the stream's arena that is growing into the last hole, or NULL */
    struct chunk segment; /* the range's memory, if the backend has no paging */
    void *saved;          /* while the pool sleeps, a copy of the first `saved_bytes`; or NULL */
    size_t saved_bytes;
    struct deferred_call disposal;
    page_tag *tags;
    struct page pages[];
};

/* A window is some consecutive pages of a range: those from `first` up to, but not including,
 * `end`. */
struct window {
    struct range *range;
    size_t first, end;
};

static inline struct span *as_span(struct map_entry *entry) {
    ASSERT(!entry->slot_size);
    return container_of(entry, struct span, entry);
}

static inline uintptr_t span_start(const struct span *span) { return span->entry.start; }

static inline uintptr_t span_end(const struct span *span) { return span_start(span) + span->size; }

static inline uintptr_t block_start(const struct span *span) {
    ASSERT(span->kind == SPAN_BLOCK);
    return span_start(span) + span->offset;
}

static inline size_t page_at(const struct range *range, uintptr_t address) {
    return (address - range->base) >> range->page_shift;
}

static inline size_t page_at_or_after(const struct range *range, uintptr_t address) {
    return page_at(range, address + ((size_t)1 << range->page_shift) - 1);
}

static inline uintptr_t page_address(const struct range *range, size_t page) {
    return range->base + (page << range->page_shift);
}

static inline size_t window_pages(struct window window) { return window.end - window.first; }

static inline uintptr_t window_start(struct window window) {
    return page_address(window.range, window.first);
}

static inline size_t window_bytes(struct window window) {
    return window_pages(window) << window.range->page_shift;
}

static inline bool window_has(struct window window, size_t page) {
    return page - window.first < window_pages(window);
}

static inline struct window overlap(struct window a, struct window b) {
    size_t first = max_size(a.first, b.first);
    return (struct window){a.range, first, max_size(first, min_size(a.end, b.end))};
}

static inline struct window pages_touched(struct range *range, uintptr_t start, uintptr_t end) {
    return (struct window){range, page_at(range, start), page_at_or_after(range, end)};
}

static inline bool is_growable(const struct span *span) {
    return unlikely(span->range->holds_growables) && span->kind == SPAN_BLOCK;
}

static inline size_t growable_max_nbytes(const struct span *span) {
    ASSERT(is_growable(span));
    return span->size - span->beyond_max;
}

/* The end of a span that is not free, leaving out a growable block's room to grow. */
static inline uintptr_t used_end(const struct span *span) {
    return is_growable(span) ? span_start(span) + span->requested : span_end(span);
}

static inline struct window pages_in_use(const struct span *span) {
    return pages_touched(span->range, span_start(span), used_end(span));
}

/* The pages of a range that may be resident. */
static inline struct window reached_pages(struct range *range) {
    return (struct window){range, 0, range->pages_reached};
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

#define for_each_run(run, pages, state)                                                            \
    for (struct window run = {(pages).range, (pages).first, (pages).first};                        \
         next_run(pages, state, &run);)

/* The pages that lie wholly in `hole` and that [start, end) touches: those that a block there
 * takes into use, or leaves idle. */
static inline struct window window_in(const struct span *hole, uintptr_t start, uintptr_t end) {
    struct range *range = hole->range;
    size_t first = max_size(page_at_or_after(range, span_start(hole)), page_at(range, start));
    size_t last = min_size(page_at(range, span_end(hole)), page_at_or_after(range, end));
    return (struct window){range, first, max_size(first, last)};
}

static inline struct window whole_pages(const struct span *hole) {
    return window_in(hole, span_start(hole), span_end(hole));
}

/* Gets at least `needed` bytes of addresses, and `wanted` if it can. The range has no spans yet. */
vmmem_status range_create(struct backend *backend, size_t needed, size_t wanted,
                          struct range **range);

/* A range over one allocation of the backend's, with every page resident. */
vmmem_status range_create_segment(struct backend *backend, size_t size, size_t alignment,
                                  void *stream, struct range **range);

/* Keeps the first `pages` pages. The others must be absent, and in no span. */
void range_shorten(struct backend *backend, struct range *range, size_t pages);

/* Unless it is a segment, the range must have no resident pages. */
void range_destroy(struct backend *backend, struct range *range);

/* Frees only the record, and tells the backend nothing. */
void range_forget(struct range *range);
