/* Memory that several processes map, on the CPU (host_shared.c) or on CUDA (cuda_shared.c). A file
 * descriptor stands for it, and the kernel frees it with the last descriptor or mapping. */
#pragma once

#include "support/base.h"
#include "vmmem.h"

struct shared_mapping {
    vmmem_device device;
    void *data;
    size_t size;               /* whole pages */
    struct cuda_mapping *cuda; /* NULL on the CPU */
};

struct sharing_ops {
    /* Maps `shared->nbytes` of zeros on `mapping->device`. It sets the rest of both structures, and
     * the caller must close the descriptor. */
    vmmem_status (*create)(vmmem_shared *shared, struct shared_mapping *mapping);

    /* Maps what another call created, and sets `*mapping`. The descriptor stays the caller's. */
    vmmem_status (*open)(const vmmem_shared *shared, struct shared_mapping *mapping);

    void (*unmap)(const struct shared_mapping *mapping);
};

extern const struct sharing_ops host_sharing, cuda_sharing;

/* Even no bytes take a page, since nothing smaller can be mapped. */
static inline size_t shared_size(size_t nbytes, size_t page_size) {
    return align_up(max_size(nbytes, 1), page_size);
}

/* Records the failure of a system call, which gave the errno value `error`. */
vmmem_status fail_to_share(int error);
