/* What a call does when memory has run out, before it gives up. */
#pragma once

#include "core/allocator.h"

/* One try at a request, with no lock held. Running out gives no message. */
typedef vmmem_status (*attempt_function)(vmmem_allocator *, struct request *, void **ptr);

/* For a request whose first attempt ran out of memory. */
vmmem_status retry(vmmem_allocator *allocator, struct request *request, attempt_function attempt,
                   void **ptr);

/* For a request that nothing could make room for. */
vmmem_status fail_beyond_capacity(vmmem_allocator *allocator, const struct request *request);

vmmem_status fail_asleep(const vmmem_allocator *allocator);
