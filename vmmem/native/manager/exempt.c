/* Exempt blocks, which a replacement of malloc takes from a pool.
 *
 * malloc can be called where it is not safe to wait for a pool's lock. A request made there is
 * declined, and a free is left for the next call that can wait. There are two such places.
 *
 * One is inside another of vmmem's calls: vmmem itself, a driver or a signal handler may call
 * malloc while the thread holds an allocator's lock.
 *
 * The other is any thread while a fork is being prepared. The forking thread takes our locks, and
 * goes on to take stdio's and other libraries'. A thread that held one of those, and waited in
 * malloc for one of ours, would never let it go. */
#include "manager/alloc.h"
#include "ranges/range.h"
#include "support/zero_bytes.h"

static struct map_entry *entry_of(const void *ptr) {
    return address_map_get(&process_map, (uintptr_t)ptr);
}

static void free_now(void *ptr) { allocator_free(entry_of(ptr)->owner, ptr); }

/* ---- Postponed frees ---- */

/* Each of these blocks starts with the address of the next. */
static _Atomic(void *) postponed;

static void postpone_free(void *ptr) {
    void *next = load_relaxed(&postponed);
    do
        *(void **)ptr = next;
    while (!atomic_compare_exchange_weak(&postponed, &next, ptr));
}

static void free_postponed(void) {
    for (void *ptr = atomic_exchange(&postponed, NULL), *next; ptr; ptr = next) {
        next = *(void **)ptr;
        free_now(ptr);
    }
}

/* ---- Deciding whether a call may use the pool ---- */

/* Each side raises its own count and then reads the other's, so one of them always sees the other.
 */
static atomic_uint calls_under_way, forks_under_way;
static THREAD_LOCAL volatile bool is_in_call;

static void end_call(void) {
    ASSERT(is_in_call);
    calls_under_way--;
    is_in_call = false;
}

/* If this returns true, the caller may wait for a pool's lock, until it calls end_call. */
static bool begin_call(void) {
    if (locks_held || is_in_call)
        return false;
    is_in_call = true;
    calls_under_way++;
    if (unlikely(forks_under_way)) {
        end_call();
        return false;
    }
    if (unlikely(load_relaxed(&postponed)))
        free_postponed();
    return true;
}

/* A signal handler may fork in the middle of a call, and cannot wait for that one. */
static bool fork_interrupts_call(void) { return locks_held || is_in_call; }

static void before_fork(void) {
    forks_under_way++;
    while (calls_under_way && !fork_interrupts_call())
        os_sleep_briefly();
}

static void after_fork_in_parent(void) {
    forks_under_way--;
    if (load_relaxed(&postponed) && begin_call())
        end_call();
}

static void after_fork_in_child(void) {
    forks_under_way = 0;
    if (!is_in_call) /* Another thread may have been counted for the moment of being declined. */
        calls_under_way = 0;
}

/* This runs after registry.c's constructor. Handlers are called in the reverse order before a fork,
 * so the calls have ended by the time that the locks are taken. */
__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

/* ---- The calls ---- */

static void *alloc_now(vmmem_allocator *allocator, size_t nbytes, size_t alignment,
                       unsigned flags) {
    ASSERT(is_in_call);
    if (nbytes > allocator->capacity)
        return NULL;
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

void *vmmem_exempt_alloc(vmmem_allocator *allocator, size_t nbytes, size_t alignment,
                         unsigned flags) {
    /* Debug mode moves a block within its span, and would list each library's blocks as leaks. */
    if (!allocator_pools_pageable_memory(allocator) || vmmem_debug_enabled() ||
        !is_power_of_two(alignment) || alignment > LARGEST_REQUEST || !begin_call())
        return NULL;
    void *ptr = alloc_now(allocator, nbytes, alignment, flags);
    end_call();
    return ptr;
}

size_t vmmem_exempt_size(const void *ptr) {
    struct map_entry *entry = entry_of(ptr);
    if (likely(!entry) || !entry->exempt || block_start(as_span(entry)) != (uintptr_t)ptr)
        return 0;
    return as_span(entry)->requested;
}

void *vmmem_exempt_realloc(void *ptr, size_t nbytes) {
    size_t former = vmmem_exempt_size(ptr);
    if (!former || !begin_call())
        return NULL;
    vmmem_allocator *allocator = entry_of(ptr)->owner;
    void *resized = resize_without_copying(allocator, ptr, nbytes);
    if (!resized && (resized = alloc_now(allocator, nbytes, 1, 0))) {
        copy_sparsely((uintptr_t)resized, (uintptr_t)ptr, min_size(former, nbytes));
        free_now(ptr);
    }
    end_call();
    return resized;
}

void vmmem_exempt_free(void *ptr) {
    if (!vmmem_exempt_size(ptr))
        return;
    if (unlikely(!begin_call())) {
        postpone_free(ptr);
        return;
    }
    free_now(ptr);
    end_call();
}

size_t vmmem_exempt_release(vmmem_allocator *allocator, bool addresses_too) {
    if (!allocator_pools_pageable_memory(allocator) || !begin_call())
        return 0;
    size_t released;
    allocator_release(allocator, NULL, 0, &released);
    if (addresses_too) {
        allocator_lock(allocator);
        layer_call(allocator_top(allocator), shorten_ranges);
        allocator_unlock(allocator);
    }
    end_call();
    return released;
}
