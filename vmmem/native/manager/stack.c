/* Builds each allocator's stack of layers. No other file knows which layers there are. */
#include "manager/registry.h"
#include "support/error.h"

extern const struct layer_ops naive_layer, pool_layer;
extern const struct layer_ops stream_layer, stream_forwarding_layer;
extern const struct layer_ops debug_layer, recording_layer;

static bool push_layers(vmmem_allocator *allocator) {
    const struct backend *backend = allocator->backend;
    bool pooled = allocator->type == VMMEM_POOLED;
    /* A backend with streams of its own can delay the reuse of a freed block itself. That is no
     * help to a pool, which reuses blocks without telling the backend. */
    bool forwards_streams = backend->record_stream && !pooled;
    allocator->tracks_streams = backend->streams && !forwards_streams;

    /* From the innermost to the outermost. */
    const struct layer_ops *const layers[] = {
        pooled ? &pool_layer : &naive_layer,
        forwards_streams ? &stream_forwarding_layer : NULL,
        allocator->tracks_streams ? &stream_layer : NULL,
        vmmem_debug_enabled() ? &debug_layer : NULL,
        &recording_layer,
    };
    for (size_t index = 0; index < sizeof layers / sizeof *layers; index++)
        if (layers[index] && !allocator_push_layer(allocator, layers[index]))
            return false;
    return true;
}

static void dispose(vmmem_allocator *allocator) {
    struct backend *backend = allocator->backend;
    registry_remove(allocator);
    allocator_delete(allocator);
    backend_unref(backend);
}

static vmmem_status build(struct backend *backend, vmmem_allocator_type type,
                          vmmem_allocator **result) {
    if (type != VMMEM_NAIVE && type != VMMEM_POOLED)
        return fail(VMMEM_INVALID_ARGUMENT, "type must be naive (1) or pooled (2), got %d", type);
    vmmem_allocator *allocator = allocator_new(backend, type);
    if (!allocator)
        return fail_bookkeeping();
    if (!push_layers(allocator)) {
        allocator_delete(allocator);
        return fail_bookkeeping();
    }
    allocator->dispose = dispose;
    registry_add(allocator);
    *result = allocator;
    return VMMEM_OK;
}

/* Takes over the caller's reference to the backend. */
static vmmem_status create(struct backend *backend, vmmem_allocator_type type,
                           vmmem_allocator **allocator) {
    vmmem_status status = build(backend, type, allocator);
    if (status != VMMEM_OK)
        backend_unref(backend);
    return status;
}

vmmem_status vmmem_allocator_create(vmmem_device device, vmmem_allocator_type type,
                                    vmmem_allocator **allocator) {
    struct backend *backend;
    TRY(backend_for_device(device, &backend));
    return create(backend, type, allocator);
}

vmmem_status vmmem_allocator_create_with_backend(vmmem_device device, vmmem_allocator_type type,
                                                 const vmmem_backend *table,
                                                 vmmem_allocator **allocator) {
    struct backend *backend;
    TRY(backend_from_table(device, table, &backend));
    return create(backend, type, allocator);
}
