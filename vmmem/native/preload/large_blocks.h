/* The requests that go to the pool. None of these calls changes errno or cancels the thread. */
#pragma once

#include "support/base.h"
#include "vmmem.h"

/* Up to this size, the next malloc's own caches do as well as the pool would. */
#define SMALL_MAX (64 * KIB)

/* Which regions of addresses have ever held the start of one of the pool's blocks. With this,
 * freeing a small block costs one load more, and no call. A region has the size of one of glibc's
 * heaps. Regions far apart share a flag, and none is ever cleared, so a set flag proves nothing. */
enum { REGION_SHIFT = 26, REGION_FLAGS = 1 << 14 };
extern __attribute__((visibility("hidden"))) atomic_bool pool_regions[REGION_FLAGS];

static inline atomic_bool *region_flag(const void *ptr) {
    return &pool_regions[((uintptr_t)ptr >> REGION_SHIFT) % REGION_FLAGS];
}

static inline bool may_be_large(const void *ptr) { return load_relaxed(region_flag(ptr)); }

/* Returns NULL if the next malloc should have the request. `caller` is the entry point's CALLER. */
void *large_alloc(size_t nbytes, size_t alignment, unsigned flags, const void *caller);

/* The same, for a block of the next malloc's that grows. If it succeeds, it frees that block. */
void *large_from_small(void *ptr, size_t nbytes, const void *caller);

/* These two are for a block of the pool's. */
void *large_realloc(void *ptr, size_t nbytes);
void large_free(void *ptr);

/* Gives the pool's idle memory back, and returns whether there was any. */
bool large_trim(void);

/* While any of these holds, the pool takes no request; restrictions.c explains why. */
enum restriction { ADDRESSES_ARE_LIMITED = 1, MEMORY_IS_LOCKED = 2, CALLS_MAY_BE_FILTERED = 4 };

/* Also gives back all that the pool can. Returns whether the restriction held already. */
bool large_step_aside(enum restriction restriction);
void large_resume(enum restriction restriction);
