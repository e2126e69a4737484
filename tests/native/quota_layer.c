/* An example of a layer: it refuses to have more than ten blocks live at once. */
#include "core/allocator.h"
#include "support/error.h"

enum { QUOTA = 10 };

struct quota {
    struct layer layer;
    atomic_int blocks;
};

static vmmem_status quota_alloc(struct layer *layer, struct request *request, void **ptr) {
    struct quota *quota = container_of(layer, struct quota, layer);
    vmmem_status status = ++quota->blocks > QUOTA ? fail(VMMEM_INVALID_ARGUMENT, "too many blocks")
                                                  : layer_call(layer->inner, alloc, request, ptr);
    if (status != VMMEM_OK)
        quota->blocks--;
    return status;
}

static vmmem_status quota_free(struct layer *layer, void *ptr) {
    TRY(layer_call(layer->inner, free, ptr));
    container_of(layer, struct quota, layer)->blocks--;
    return VMMEM_OK;
}

const struct layer_ops quota_layer = {
    .size = sizeof(struct quota),
    .alloc = quota_alloc,
    .free = quota_free,
};
