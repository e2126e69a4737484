#include "ranges/system_pages.h"

#include <string.h>

#include "ranges/huge_pages.h"
#include "support/zero_bytes.h"

/* A huge page is not split for less than this. */
#define LEAST_WORTH_A_SPLIT (OS_HUGE_PAGE / 8)

/* Up to this size, asking the kernel takes longer than reading the memory, so it is asked once. */
#define ASK_ONCE_MAX (128 * KIB)

enum { SAMPLES = 16 };

bool holds_data(uintptr_t start, size_t size) {
    size_t granules = size / GRANULE, empty = 0;
    ASSERT(granules);
    for (size_t sample = 0; sample < SAMPLES && empty <= SAMPLES / 4; sample++)
        empty +=
            is_all_zero(start + (2 * sample + 1) * granules / (2 * SAMPLES) * GRANULE, GRANULE);
    return empty <= SAMPLES / 4;
}

size_t count_unwritten(uintptr_t start, size_t size) {
    size_t unit = os_page_size(), unwritten = 0;
    uintptr_t end = align_down(start + size, unit), next;
    for (start = align_up(start, unit); start < end; start = next) {
        unsigned char resident[MOST_SYSTEM_PAGES];
        next = min_size(end, start + OS_HUGE_PAGE);
        size_t count = (next - start) / unit, written = 0;
        if (os_find_resident(start, next - start, resident))
            for (size_t index = 0; index < count; index++)
                written += resident[index];
        unwritten += (count - written) * unit;
    }
    return unwritten;
}

/* No block has the memory yet, so AddressSanitizer has been told that it is free. */
__attribute__((no_sanitize("address"))) void populate(uintptr_t start, size_t size) {
    for (size_t offset = 0, unit = os_page_size(); offset < size; offset += unit)
        *(volatile char *)(start + offset) = 0;
}

/* ---- Clearing ---- */

static bool may_clear_directly(const struct page *page, size_t first, size_t count) {
    for (size_t index = first; index < first + count; index++)
        if (!(load_relaxed(&page->clear_directly[index / 64]) >> index % 64 & 1))
            return false;
    return true;
}

/* A thread that clears a neighbouring block may undo this, and the kernel is then asked again. */
static void note_clear_directly(struct page *page, size_t first, size_t count) {
    for (size_t index = first; index < first + count; index++) {
        _Atomic uint64_t *word = &page->clear_directly[index / 64];
        store_relaxed(word, load_relaxed(word) | (uint64_t)1 << index % 64);
    }
}

/* A system page that is not in memory was either never written, or is in swap. Dropping it makes it
 * zero in both cases, and takes no page fault. */
static void clear_system_pages(struct page *page, uintptr_t start, size_t size, size_t unit) {
    size_t first = start % OS_HUGE_PAGE / unit, count = size / unit;
    unsigned char resident[MOST_SYSTEM_PAGES];
    if (may_clear_directly(page, first, count) || !os_find_resident(start, size, resident)) {
        if (size > ASK_ONCE_MAX && holds_data(start, size))
            memset((void *)start, 0, size);
        else
            clear_sparsely(start, size);
        return;
    }
    for (size_t from = 0, to; from < count; from = to) {
        for (to = from; to < count && resident[to] == resident[from];)
            to++;
        if (resident[from] || size <= ASK_ONCE_MAX)
            note_clear_directly(page, first + from, to - from);
        if (resident[from] || !os_drop(start + from * unit, (to - from) * unit))
            clear_sparsely(start + from * unit, (to - from) * unit);
    }
}

static void clear_within_page(struct page *page, uintptr_t start, uintptr_t end) {
    if (page_is_dense(page)) {
        memset((void *)start, 0, end - start);
        return;
    }
    size_t unit = os_page_size();
    uintptr_t whole_start = min_size(align_up(start, unit), end);
    uintptr_t whole_end = max_size(align_down(end, unit), whole_start);
    clear_sparsely(start, whole_start - start);
    clear_system_pages(page, whole_start, whole_end - whole_start, unit);
    clear_sparsely(whole_end, end - whole_end);
}

void clear_block(uintptr_t start, size_t nbytes, struct window claimed) {
    struct range *range = claimed.range;
    ASSERT((size_t)1 << range->page_shift == OS_HUGE_PAGE);
    for (uintptr_t end = start + nbytes, next; start < end; start = next) {
        size_t page = page_at(range, start);
        next = min_size(end, page_address(range, page + 1));
        if (!window_has(claimed, page) || !range->pages[page].known_zero)
            clear_within_page(&range->pages[page], start, next);
    }
}

/* ---- Releasing ---- */

size_t release_granules(struct range *range, size_t index, const bool used[MOST_SYSTEM_PAGES]) {
    struct page *page = &range->pages[index];
    ASSERT(page->state == PAGE_RESIDENT && (size_t)1 << range->page_shift == OS_HUGE_PAGE);
    size_t unused_bytes = 0, released = 0;
    for (size_t granule = 0; granule < MOST_SYSTEM_PAGES; granule++)
        unused_bytes += used[granule] ? 0 : GRANULE;
    bool huge = page_may_be_huge(page);
    if (!unused_bytes || (huge && unused_bytes < LEAST_WORTH_A_SPLIT))
        return 0;

    uintptr_t base = page_address(range, index);
    if (huge) /* Otherwise the kernel would soon make it whole again. */
        os_advise_huge_pages(base, OS_HUGE_PAGE, false);
    page_reset(page, BACKING_SMALL);
    for (size_t first = 0, end; first < MOST_SYSTEM_PAGES; first = end + 1) {
        for (end = first; end < MOST_SYSTEM_PAGES && !used[end];)
            end++;
        uintptr_t from = align_up(base + first * GRANULE, os_page_size());
        uintptr_t to = align_down(base + end * GRANULE, os_page_size());
        if (from >= to)
            continue;
        if (!released)
            os_split_huge_page(from);
        if (os_drop(from, to - from))
            released += to - from;
    }
    return released;
}
