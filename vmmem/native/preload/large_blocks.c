#include "preload/large_blocks.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>

#include "preload/next_malloc.h"
#include "preload/page_settings.h"
#include "support/code_range.h"

/* NULL until the constructor has run, and for good if the pool is not to be used. */
static _Atomic(vmmem_allocator *) pool;
static bool can_take_over_blocks;
static atomic_uint restrictions;

atomic_bool pool_regions[REGION_FLAGS];

/* ---- The dynamic loader's own requests ----
 *
 * The loader frees a thread's local storage under a lock that creating a thread also takes, and a
 * free in the pool may start the decay thread. So the loader gets no block from the pool. */

static struct code_range loader;

/* ---- Starting ---- */

/* A program that is built with a sanitizer must have every block checked by it. */
extern __attribute__((weak)) void __sanitizer_print_stack_trace(void);

__attribute__((constructor)) static void open_pool(void) {
    int former_errno = errno;
    vmmem_allocator *opened = NULL;
    loader = code_range_at(_r_debug.r_ldbase);
    can_take_over_blocks = next_malloc_knows_sizes();
    if (!__sanitizer_print_stack_trace &&
        vmmem_manager_get_or_create((vmmem_device){VMMEM_CPU, 0}, VMMEM_POOLED, &opened) !=
            VMMEM_OK)
        fprintf(stderr, "vmmem: malloc is not on the pool: %s\n", vmmem_last_error());
    pool = opened;
    errno = former_errno;
}

/* ---- Calls into the pool ----
 *
 * The pool makes system calls, which set errno. Some are also points at which a thread can be
 * cancelled, and it would then never release the pool's lock. */

struct caller_state {
    int error, cancellation;
};

static struct caller_state enter_pool(void) {
    struct caller_state state = {.error = errno};
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state.cancellation);
    return state;
}

static void leave_pool(struct caller_state state) {
    pthread_setcancelstate(state.cancellation, NULL);
    errno = state.error;
}

static bool pool_takes_requests(void) { return pool && !load_relaxed(&restrictions); }

static void hand_out(void *ptr, size_t nbytes) {
    if (!may_be_large(ptr)) /* Writing every time would slow the other threads' reads. */
        store_relaxed(region_flag(ptr), true);
    note_new_block(ptr, nbytes);
}

NOINLINE void *large_alloc(size_t nbytes, size_t alignment, unsigned flags, const void *caller) {
    ASSERT(nbytes > SMALL_MAX);
    if (!pool_takes_requests() || code_range_has(loader, caller))
        return NULL;
    struct caller_state state = enter_pool();
    void *ptr = vmmem_exempt_alloc(pool, nbytes, alignment, flags);
    if (ptr)
        hand_out(ptr, nbytes);
    leave_pool(state);
    return ptr;
}

void *large_from_small(void *ptr, size_t nbytes, const void *caller) {
    ASSERT(ptr && !vmmem_exempt_size(ptr));
    if (!pool_takes_requests() || !can_take_over_blocks)
        return NULL;
    /* A block that is large already stays, because the next malloc can resize it without a copy. */
    size_t former = next_malloc.malloc_usable_size(ptr);
    void *large = former <= 2 * SMALL_MAX ? large_alloc(nbytes, 1, 0, caller) : NULL;
    if (large) {
        memcpy(large, ptr, min_size(former, nbytes));
        next_malloc.free(ptr);
    }
    return large;
}

/* Between enter_pool and leave_pool. */
static void give_to_pool(void *ptr, size_t nbytes) {
    vmmem_exempt_free(ptr);
    unsigned in_force = load_relaxed(&restrictions);
    if (likely(!in_force))
        next_malloc_note_large_free(nbytes);
    else if (pool && !(in_force & CALLS_MAY_BE_FILTERED)) /* No request will reuse the memory. */
        vmmem_exempt_release(pool, true);
}

void *large_realloc(void *ptr, size_t nbytes) {
    size_t former = vmmem_exempt_size(ptr);
    ASSERT(former && nbytes);
    struct caller_state state = enter_pool();
    undo_page_settings(ptr, former);
    bool suits_pool = nbytes > SMALL_MAX && pool_takes_requests();
    void *resized = suits_pool ? vmmem_exempt_realloc(ptr, nbytes) : NULL;
    if (resized) {
        hand_out(resized, nbytes);
    } else if ((resized = call_next_or(NULL, malloc, nbytes))) {
        memcpy(resized, ptr, min_size(former, nbytes));
        give_to_pool(ptr, former);
    }
    leave_pool(state);
    if (!resized && nbytes > former)
        errno = ENOMEM;
    return resized || nbytes > former ? resized : ptr; /* Shrinking cannot fail. */
}

NOINLINE void large_free(void *ptr) {
    size_t nbytes = vmmem_exempt_size(ptr);
    ASSERT(nbytes);
    struct caller_state state = enter_pool();
    undo_page_settings(ptr, nbytes);
    give_to_pool(ptr, nbytes);
    leave_pool(state);
}

bool large_trim(void) {
    struct caller_state state = enter_pool();
    bool may_call = pool && !(restrictions & CALLS_MAY_BE_FILTERED);
    size_t released = may_call ? vmmem_exempt_release(pool, false) : 0;
    leave_pool(state);
    return released;
}

/* ---- Stepping aside ---- */

bool large_step_aside(enum restriction restriction) {
    unsigned former = atomic_fetch_or(&restrictions, restriction);
    if (!pool || former & CALLS_MAY_BE_FILTERED)
        return former & restriction;
    struct caller_state state = enter_pool();
    vmmem_exempt_release(pool, restriction != CALLS_MAY_BE_FILTERED);
    if (restriction == CALLS_MAY_BE_FILTERED) {
        vmmem_decay_pause(); /* for good, though not in a forked child */
        vmmem_allocator_set_decay(pool, VMMEM_NO_DECAY);
    }
    leave_pool(state);
    return former & restriction;
}

void large_resume(enum restriction restriction) {
    ASSERT(restriction != CALLS_MAY_BE_FILTERED);
    restrictions &= ~(unsigned)restriction;
}
