/* Pageable host memory. A page's tag is 1 while a move has made it a mapping of its own. */
#include <string.h>

#include "backends/backend.h"
#include "support/os.h"

#define HOST_PAGE OS_HUGE_PAGE

enum {
    /* One range takes at most this fraction of a limited address space. */
    ADDRESS_SHARE = 8,
    /* Moved pages may use this fraction of the mappings that the kernel allows. */
    MAPPING_SHARE = 4,
    /* What made one move lose its destination would probably lose the next one's too. */
    MOVES_SKIPPED_AFTER_LOSS = 4096,
};

static atomic_size_t moved_mappings;
static atomic_size_t moves_to_skip;
static atomic_bool moving_unsupported;
static _Atomic(const char *) last_move_failure; /* NULL once a move has succeeded again */

static vmmem_status host_alloc(struct backend *self, size_t nbytes, size_t alignment, void *stream,
                               void **ptr) {
    (void)self, (void)stream;
    return posix_memalign(ptr, alignment, nbytes) == 0 ? VMMEM_OK : VMMEM_OUT_OF_MEMORY;
}

static void host_free(struct backend *self, void *ptr, size_t nbytes, void *stream) {
    (void)self, (void)nbytes, (void)stream;
    free(ptr);
}

vmmem_status host_zero(struct backend *self, void *ptr, size_t nbytes, void *stream) {
    (void)self, (void)stream;
    memset(ptr, 0, nbytes);
    return VMMEM_OK;
}

size_t host_capacity(struct backend *self) {
    (void)self;
    return os_memory_size();
}

static vmmem_status host_alloc_addresses(struct backend *self, size_t needed, size_t *size,
                                         uintptr_t *base) {
    (void)self;
    size_t wanted = min_size(*size, os_addresses_left() / ADDRESS_SHARE);
    for (;; wanted /= ADDRESS_SHARE) {
        *size = max_size(align_down(wanted, HOST_PAGE), needed);
        *base = os_alloc_addresses(*size, HOST_PAGE);
        if (*base)
            return VMMEM_OK;
        if (*size == needed)
            return VMMEM_OUT_OF_MEMORY;
    }
}

static void host_free_addresses(struct backend *self, uintptr_t base, size_t size) {
    (void)self;
    os_free_addresses(base, size);
}

static vmmem_status host_commit(struct backend *self, uintptr_t address, size_t pages,
                                size_t bundle_pages, page_tag *tags) {
    (void)self, (void)bundle_pages, (void)tags;
    ASSERT(is_aligned(address, HOST_PAGE));
    return os_commit(address, pages * HOST_PAGE) ? VMMEM_OK : VMMEM_OUT_OF_MEMORY;
}

static enum paging_result host_discard(struct backend *self, uintptr_t address, size_t pages,
                                       page_tag *tags) {
    (void)self;
    ASSERT(is_aligned(address, HOST_PAGE));
    enum os_result result = os_discard(address, pages * HOST_PAGE);
    if (result == OS_REFUSED)
        return PAGING_REFUSED;
    for (size_t page = 0; result != OS_DONE_IN_PLACE && page < pages; page++) {
        moved_mappings -= tags[page];
        tags[page] = 0;
    }
    return result == OS_LOST ? PAGING_LOST : PAGING_DONE;
}

static bool may_add_mapping(void) {
    static atomic_size_t allowed;
    if (!allowed)
        allowed = os_max_mappings() / MAPPING_SHARE;
    return moved_mappings < allowed;
}

static bool skip_move(void) {
    size_t left = moves_to_skip;
    if (left)
        moves_to_skip = left - 1;
    return left || moving_unsupported;
}

static enum paging_result host_move(struct backend *self, uintptr_t from, page_tag *from_tag,
                                    uintptr_t to, page_tag *to_tag) {
    (void)self, (void)from_tag;
    ASSERT(is_aligned(from | to, HOST_PAGE) && from != to);
    if (skip_move() || (!*to_tag && !may_add_mapping()))
        return PAGING_REFUSED;
    const char *failure = NULL;
    enum os_result result = os_move(from, to, HOST_PAGE, &failure);
    if (!moving_unsupported)
        last_move_failure = failure;
    switch (result) {
    case OS_DONE:
        moved_mappings += !*to_tag;
        *to_tag = 1;
        return PAGING_DONE;
    case OS_LOST:
        moved_mappings -= *to_tag;
        *to_tag = 0;
        moves_to_skip = MOVES_SKIPPED_AFTER_LOSS;
        return PAGING_LOST;
    case OS_UNSUPPORTED:
        moving_unsupported = true;
        return PAGING_REFUSED;
    default:
        return PAGING_REFUSED;
    }
}

static const char *host_why_no_moves(void) {
    const char *failure = last_move_failure;
    if (failure || !moved_mappings || may_add_mapping())
        return failure;
    return "moved pages use a quarter of vm.max_map_count; release() frees those that are idle";
}

static const struct paging_ops host_paging = {
    .alloc_addresses = host_alloc_addresses,
    .free_addresses = host_free_addresses,
    .commit = host_commit,
    .discard = host_discard,
    .move = host_move,
    .why_no_moves = host_why_no_moves,
};

struct backend host_backend = {
    .device = {VMMEM_CPU, 0},
    .properties =
        {
            .has_system_pages = true,
            .moves_are_cheap = true,
            .copied_on_fork = true,
            .unique_addresses = true,
            .host_only = true,
            .host_can_fill = true,
            .readable_at_exit = true,
        },
    .alloc = host_alloc,
    .free = host_free,
    .zero = host_zero,
    .capacity = host_capacity,
    .paging = &host_paging,
    .page_size = HOST_PAGE,
    .min_alignment = 64,
};
