/* vmmem_alloc and vmmem_free, for callers that have already tried the thread cache. */
#pragma once

#include "core/allocator.h"

vmmem_status allocator_alloc(vmmem_allocator *allocator, size_t nbytes, size_t alignment,
                             unsigned flags, void *stream, void **ptr);
vmmem_status allocator_free(vmmem_allocator *allocator, void *ptr);
