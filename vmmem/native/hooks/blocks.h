/* The one route by which every hook allocates and frees a block of CPU memory. A host library frees
 * by address alone, on any thread, perhaps long after the block's hook or budget has ended. */
#pragma once

#include "hooks/hooks.h"

/* Allocates from the caller's budget or, if it has none, from `usual`. If that is NULL too, the
 * result is VMMEM_NOT_FOUND, and the caller turns to the library's own allocator. */
EXPORT vmmem_status vmmem_hooks_alloc(vmmem_allocator *usual, size_t nbytes, unsigned flags,
                                      void **ptr);

/* For these two, `ptr` starts a live block. If that block is the library's own, the result is
 * VMMEM_INVALID_POINTER, and the caller passes the call on. A resized block keeps its allocator. */
EXPORT vmmem_status vmmem_hooks_free(void *ptr);
EXPORT vmmem_status vmmem_hooks_realloc(void *ptr, size_t nbytes, void **resized);

/* Whether the process has ever had a CPU budget, or a block whose owner its address does not tell.
 * Until then, a hook on the manager's CPU pool may call that pool directly. */
extern bool hooks_need_the_route;

static inline bool hooks_may_skip_the_route(void) {
    return !__atomic_load_n(&hooks_need_the_route, __ATOMIC_RELAXED);
}

static inline void hooks_require_the_route(void) {
    __atomic_store_n(&hooks_need_the_route, true, __ATOMIC_RELAXED);
}

/* Whether the caller has a CPU budget. Another thread may end it at any moment. */
EXPORT bool vmmem_hooks_have_budget(void);
