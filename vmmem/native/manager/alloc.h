/* vmmem_alloc and vmmem_free, for callers that have already tried the thread cache. */
#pragma once

#include "core/allocator.h"

vmmem_status allocator_alloc(vmmem_allocator *allocator, size_t nbytes, size_t alignment,
                             unsigned flags, void *stream, void **ptr);
vmmem_status allocator_free(vmmem_allocator *allocator, void *ptr);

/* The block's new address, or NULL if it would have to be copied. */
void *resize_without_copying(vmmem_allocator *allocator, void *ptr, size_t nbytes);

/* For a free that was postponed, and so comes after its caller may have destroyed its streams. */
void allocator_free_late(void *allocator, void *ptr);

vmmem_status check_flags(unsigned flags, unsigned known);

/* Fails unless the allocator is a pool that manages addresses and pages apart. `action` completes
 * the message's "cannot". */
vmmem_status require_paging(const vmmem_allocator *allocator, const char *action);

vmmem_status fail_not_a_block(const void *ptr);

/* ---- growing.c ---- */

vmmem_status check_growable(vmmem_allocator *allocator, size_t nbytes, size_t max_nbytes);
vmmem_status fail_not_growable(void);

/* Clears new bytes of a growable block, without making fresh host pages resident. */
vmmem_status zero_growth(vmmem_allocator *allocator, void *start, size_t nbytes, void *stream);
