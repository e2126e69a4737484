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
