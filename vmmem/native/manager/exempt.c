/* Exempt blocks, which a replacement of malloc takes from a pool.
 *
 * malloc can be called where no other function of vmmem's is: by vmmem itself or by a driver, under
 * an allocator's lock, and by another library's fork handler while ours holds every lock. A request
 * made there is declined, and a free is left for the next call that can take a lock. */
#include "manager/alloc.h"
#include "ranges/range.h"
#include "support/zero_bytes.h"

/* Blocks that wait to be freed. Each starts with the address of the next. */
static _Atomic(void *) postponed;

static struct map_entry *entry_of(const void *ptr) {
    return address_map_get(&process_map, (uintptr_t)ptr);
}

static void free_now(void *ptr) { allocator_free(entry_of(ptr)->owner, ptr); }

static void free_postponed(void) {
    if (likely(!load_relaxed(&postponed)))
        return;
    for (void *ptr = atomic_exchange(&postponed, NULL), *next; ptr; ptr = next) {
        next = *(void **)ptr;
        free_now(ptr);
    }
}

void *vmmem_exempt_alloc(vmmem_allocator *allocator, size_t nbytes, size_t alignment,
                         unsigned flags) {
    /* Debug mode moves a block within its span, and would list each library's blocks as leaks. */
    if (locks_held || !allocator_pools_pageable_memory(allocator) || vmmem_debug_enabled() ||
        nbytes > allocator->capacity || !is_power_of_two(alignment) || alignment > LARGEST_REQUEST)
        return NULL;
    free_postponed();
    struct request request = {
        .nbytes = max_size(nbytes, sizeof postponed),
        .alignment = max_size(alignment, allocator->backend->min_alignment),
        .effort = EFFORT_NORMAL,
        .zero = flags & VMMEM_ZERO,
        .dense = flags & VMMEM_DENSE,
        .exempt = true,
    };
    void *ptr;
    if (likely(layer_call(allocator_top(allocator), alloc, &request, &ptr) == VMMEM_OK)) {
        ASSERT(!request.zero);
        return ptr;
    }
    /* The caller will ask another allocator, which may need what this one has idle. */
    size_t released;
    allocator_release(allocator, NULL, 0, &released);
    return NULL;
}

size_t vmmem_exempt_size(const void *ptr) {
    struct map_entry *entry = entry_of(ptr);
    if (likely(!entry) || !entry->exempt || block_start(as_span(entry)) != (uintptr_t)ptr)
        return 0;
    return as_span(entry)->requested;
}

void *vmmem_exempt_realloc(void *ptr, size_t nbytes) {
    size_t former = vmmem_exempt_size(ptr);
    if (!former || locks_held)
        return NULL;
    vmmem_allocator *allocator = entry_of(ptr)->owner;
    void *resized = resize_without_copying(allocator, ptr, nbytes);
    if (!resized && (resized = vmmem_exempt_alloc(allocator, nbytes, 1, 0))) {
        copy_sparsely((uintptr_t)resized, (uintptr_t)ptr, min_size(former, nbytes));
        free_now(ptr);
    }
    return resized;
}

void vmmem_exempt_free(void *ptr) {
    if (!vmmem_exempt_size(ptr))
        return;
    if (likely(!locks_held)) {
        free_now(ptr);
        free_postponed();
        return;
    }
    void *next = load_relaxed(&postponed);
    do
        *(void **)ptr = next;
    while (!atomic_compare_exchange_weak(&postponed, &next, ptr));
}
