#include "preload/large_blocks.h"

#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <string.h>

#include "preload/next_malloc.h"

/* NULL until the constructor has run, and for good if the pool is not to be used. */
static _Atomic(vmmem_allocator *) pool;
static bool can_take_over_blocks;

/* ---- The dynamic loader's own requests ----
 *
 * The loader frees a thread's local storage under a lock that creating a thread also takes, and a
 * free in the pool may start the decay thread. So the loader gets no block from the pool. */

static uintptr_t loader_start, loader_bytes;

static void find_loader(void) {
    loader_start = _r_debug.r_ldbase;
    const ElfW(Ehdr) *header = (const void *)loader_start;
    const ElfW(Phdr) *segments = (const void *)(loader_start + header->e_phoff);
    for (size_t index = 0; index < header->e_phnum; index++)
        loader_bytes = max_size(loader_bytes, segments[index].p_vaddr + segments[index].p_memsz);
}

/* ---- Starting ---- */

/* A program that is built with a sanitizer must have every block checked by it. */
extern __attribute__((weak)) void __sanitizer_print_stack_trace(void);

__attribute__((constructor)) static void open_pool(void) {
    int former_errno = errno;
    vmmem_allocator *opened = NULL;
    find_loader();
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

NOINLINE void *large_alloc(size_t nbytes, size_t alignment, unsigned flags, const void *caller) {
    ASSERT(nbytes > SMALL_MAX);
    if (!pool || (uintptr_t)caller - loader_start < loader_bytes)
        return NULL;
    struct caller_state state = enter_pool();
    void *ptr = vmmem_exempt_alloc(pool, nbytes, alignment, flags);
    leave_pool(state);
    return ptr;
}

void *large_from_small(void *ptr, size_t nbytes, const void *caller) {
    ASSERT(ptr && !vmmem_exempt_size(ptr));
    void *large = pool && can_take_over_blocks ? large_alloc(nbytes, 1, 0, caller) : NULL;
    if (large) {
        memcpy(large, ptr, min_size(next_malloc.malloc_usable_size(ptr), nbytes));
        next_malloc.free(ptr);
    }
    return large;
}

void *large_realloc(void *ptr, size_t nbytes) {
    size_t former = vmmem_exempt_size(ptr);
    ASSERT(former && nbytes);
    struct caller_state state = enter_pool();
    void *resized = nbytes > SMALL_MAX ? vmmem_exempt_realloc(ptr, nbytes) : NULL;
    if (!resized && (resized = next_malloc.malloc(nbytes))) {
        memcpy(resized, ptr, min_size(former, nbytes));
        vmmem_exempt_free(ptr);
    }
    leave_pool(state);
    if (!resized && nbytes > former)
        errno = ENOMEM;
    return resized || nbytes > former ? resized : ptr; /* Shrinking cannot fail. */
}

NOINLINE void large_free(void *ptr) {
    struct caller_state state = enter_pool();
    vmmem_exempt_free(ptr);
    leave_pool(state);
}

bool large_trim(void) {
    size_t released = 0;
    struct caller_state state = enter_pool();
    if (pool)
        vmmem_allocator_release(pool, NULL, &released);
    leave_pool(state);
    return released;
}
