#include "ranges/range.h"

#include "support/error.h"
#include "support/os.h"

static size_t record_bytes(size_t pages) {
    return sizeof(struct range) + pages * (sizeof(struct page) + sizeof(page_tag));
}

/* Whether the address map covers these addresses. */
static bool is_mappable(uintptr_t base, size_t size) {
    return base <= ((uintptr_t)1 << ADDRESS_BITS) - size;
}

static struct range *create_record(struct backend *backend, uintptr_t base, size_t size) {
    ASSERT(is_aligned(base, GRANULE) && is_aligned(size, backend->page_size));
    size_t pages = size / backend->page_size;
    struct range *range = is_mappable(base, size) ? os_table_create(record_bytes(pages)) : NULL;
    if (!range)
        return NULL;
    range->base = base;
    range->size = size;
    range->record_bytes = record_bytes(pages);
    range->page_shift = floor_log2(backend->page_size);
    range->tags = (page_tag *)&range->pages[pages];
    return range;
}

vmmem_status range_create(struct backend *backend, size_t needed, size_t wanted,
                          struct range **range) {
    needed = align_up(needed, backend->page_size);
    size_t size = max_size(needed, align_up(wanted, backend->page_size));
    uintptr_t base;
    TRY(backend->paging->alloc_addresses(backend, needed, &size, &base));
    *range = create_record(backend, base, size);
    if (!*range)
        backend->paging->free_addresses(backend, base, size);
    return *range ? VMMEM_OK : VMMEM_OUT_OF_MEMORY;
}

vmmem_status range_create_segment(struct backend *backend, size_t size, size_t alignment,
                                  void *stream, struct range **range) {
    struct chunk segment;
    uintptr_t base;
    TRY(backend_take(backend, size, alignment, stream, &segment, &base));
    *range = create_record(backend, base, size);
    if (!*range) {
        backend_give_back(backend, &segment);
        return is_mappable(base, size)
                   ? VMMEM_OUT_OF_MEMORY
                   : fail(VMMEM_DEVICE_ERROR, "a pool needs addresses below 2^%d, but got %p",
                          ADDRESS_BITS, segment.raw);
    }
    (*range)->segment = segment;
    for (size_t page = 0; page < size / backend->page_size; page++)
        (*range)->pages[page].state = PAGE_RESIDENT;
    return VMMEM_OK;
}

void range_shorten(struct backend *backend, struct range *range, size_t pages) {
    size_t size = pages << range->page_shift;
    ASSERT(backend->paging && size && size < range->size);
    backend->paging->free_addresses(backend, range->base + size, range->size - size);
    range->size = range->in_pool.nbytes = size;
    range->poisoned_bytes = min_size(range->poisoned_bytes, size);
    range->pages_reached = min_size(range->pages_reached, pages);
    range->next_free_part = 0;
}

static void free_addresses_except_lost(struct backend *backend, struct range *range, size_t pages) {
    for (size_t first = 0, end; first < pages; first = end + 1) {
        for (end = first; end < pages && range->pages[end].state != PAGE_LOST;)
            end++;
        if (end > first)
            backend->paging->free_addresses(backend, page_address(range, first),
                                            (end - first) << range->page_shift);
    }
}

void range_destroy(struct backend *backend, struct range *range) {
    size_t pages = range->size >> range->page_shift;
    ASSERT(!range->first);
    if (backend->paging)
        free_addresses_except_lost(backend, range, pages);
    else
        backend_give_back(backend, &range->segment);
    range_forget(range);
}

void range_forget(struct range *range) { os_table_destroy(range, range->record_bytes); }
