/* Recording, as the outermost layer of every allocator. It is bypassed unless it has a listener. */
#include "diagnostics/recording.h"

#include <string.h>

#include "support/error.h"

struct recorder {
    struct layer layer;
    struct link listeners; /* oldest first */
};

extern const struct layer_ops recording_layer;

static struct recorder *as_recorder(struct layer *layer) {
    return container_of(layer, struct recorder, layer);
}

#define for_each_listener(name, layer)                                                             \
    list_for_each(name, &as_recorder(layer)->listeners, struct listener, link)

static void log_event(struct layer *layer, const void *ptr, size_t nbytes, size_t alignment) {
    ASSERT_LOCKED(layer->allocator);
    for_each_listener(listener, layer) { listener->ops->hear(listener, ptr, nbytes, alignment); }
}

static void lock_and_log(struct layer *layer, const void *ptr, size_t nbytes, size_t alignment) {
    allocator_lock(layer->allocator);
    log_event(layer, ptr, nbytes, alignment);
    allocator_unlock(layer->allocator);
}

/* ---- The layer ----
 *
 * A free is logged before it happens, and an allocation after. One address's events then stay in
 * order, even when another thread gets that address as soon as it is free. */

static bool recording_init(struct layer *layer) {
    layer->bypassed = true;
    list_init(&as_recorder(layer)->listeners);
    return true;
}

static vmmem_status recording_alloc(struct layer *layer, struct request *request, void **ptr) {
    TRY(layer_call(layer->inner, alloc, request, ptr));
    lock_and_log(layer, *ptr, request->nbytes, request->alignment);
    return VMMEM_OK;
}

static vmmem_status recording_free(struct layer *layer, void *ptr) {
    lock_and_log(layer, ptr, 0, 0);
    return layer_call(layer->inner, free, ptr);
}

static void *recording_resize(struct layer *layer, void *ptr, size_t nbytes) {
    void *resized = layer_call_or(NULL, layer->inner, resize, ptr, nbytes);
    if (resized) {
        log_event(layer, ptr, 0, 0);
        log_event(layer, resized, nbytes, layer->allocator->backend->min_alignment);
    }
    return resized;
}

/* A trace has no event for a change of size, so the block ends and another begins. */
static vmmem_status recording_set_size(struct layer *layer, struct request *request, void *ptr) {
    TRY(layer_call(layer->inner, set_size, request, ptr));
    log_event(layer, ptr, 0, 0);
    log_event(layer, ptr, request->nbytes, layer->allocator->backend->min_alignment);
    return VMMEM_OK;
}

/* A listener that has stacks says more, so the longest description is taken. */
static bool recording_describe_block(struct layer *layer, const void *ptr, char *text,
                                     size_t size) {
    ASSERT_LOCKED(layer->allocator);
    struct listener *best = NULL;
    size_t longest = 0;
    for_each_listener(listener, layer) {
        if (listener->ops->describe_block(listener, ptr, text, size) && strlen(text) > longest) {
            longest = strlen(text);
            best = listener;
        }
    }
    return best && best->ops->describe_block(best, ptr, text, size);
}

/* The oldest listener has heard of the most blocks. */
static void recording_visit_holders(struct layer *layer, holder_visitor visit, void *context) {
    ASSERT_LOCKED(layer->allocator);
    for_each_listener(listener, layer) {
        if (listener->ops->visit_holders && listener->ops->visit_holders(listener, visit, context))
            return;
    }
}

const struct layer_ops recording_layer = {
    .size = sizeof(struct recorder),
    .init = recording_init,
    .alloc = recording_alloc,
    .free = recording_free,
    .resize = recording_resize,
    .set_size = recording_set_size,
    .describe_block = recording_describe_block,
    .visit_holders = recording_visit_holders,
};

/* ---- Starting and ending ---- */

vmmem_status check_max_bytes(size_t max_bytes) {
    if (max_bytes < sizeof(vmmem_event))
        return fail(VMMEM_INVALID_ARGUMENT, "max_bytes must be at least %zu, got %zu",
                    sizeof(vmmem_event), max_bytes);
    return VMMEM_OK;
}

void listener_start(struct listener *listener, const struct listener_ops *ops,
                    vmmem_allocator *allocator) {
    listener->ops = ops;
    listener->layer = allocator_find_layer(allocator, &recording_layer);
    allocator_lock(allocator);
    list_append(&as_recorder(listener->layer)->listeners, &listener->link);
    layer_set_bypassed(listener->layer, false);
    allocator_unlock(allocator);
    vmmem_allocator_ref(allocator);
}

void listener_end(struct listener *listener) {
    struct layer *layer = listener->layer;
    allocator_lock(layer->allocator);
    list_remove(&listener->link);
    layer_set_bypassed(layer, list_is_empty(&as_recorder(layer)->listeners));
    allocator_unlock(layer->allocator);
    vmmem_allocator_unref(layer->allocator);
}
