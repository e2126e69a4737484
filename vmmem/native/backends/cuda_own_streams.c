/* The streams that vmmem creates. Knowing them saves asking the driver for their id and device. And
 * as vmmem decides when they are destroyed, it can put off recording an event on one until that is
 * needed, which is usually never. */
#include "backends/cuda.h"
#include "backends/host_functions.h"
#include "support/address_tree.h"
#include "support/error.h"

/* It keeps these ids apart from the driver's, which count up from zero, and from aliases. */
#define OWN_ID ((uint64_t)1 << 62)

struct own_stream {
    struct tree_node by_handle;
    uint64_t id;
    int device;
    size_t references; /* the user's, and one for each allocator that knows the stream */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct address_tree streams = {.nodes = {&streams.nodes, &streams.nodes}};
static uint64_t last_id = OWN_ID;

/* With the lock. */
static struct own_stream *find(void *handle) {
    struct tree_node *node = address_tree_find(&streams, (uintptr_t)handle);
    return node ? container_of(node, struct own_stream, by_handle) : NULL;
}

bool cuda_find_own_stream(struct stream *stream) {
    pthread_mutex_lock(&lock);
    struct own_stream *own = find(stream->handle);
    if (own) {
        stream->id = own->id;
        stream->device = own->device;
    }
    pthread_mutex_unlock(&lock);
    return own;
}

bool cuda_any_own_stream_captures(int device_id) {
    bool capturing = false;
    pthread_mutex_lock(&lock);
    list_for_each(own, &streams.nodes, struct own_stream, by_handle.link) {
        if (own->device == device_id && !capturing)
            cuda_is_capturing((void *)own->by_handle.start, &capturing);
    }
    pthread_mutex_unlock(&lock);
    return capturing;
}

/* ---- Lifetime ---- */

static void destroy(void *device_id, void *handle) {
    struct cuda_scope scope;
    if (postpone_if_in_host_function(destroy, device_id, handle) ||
        !cuda_enter_to_undo((int)(intptr_t)device_id, &scope))
        return;
    (void)CU_UNDO(cuStreamDestroy, handle);
    cuda_leave(&scope, VMMEM_OK);
}

static bool add(int device_id, void *handle) {
    struct own_stream *own = malloc(sizeof *own);
    if (!own)
        return false;
    pthread_mutex_lock(&lock);
    *own = (struct own_stream){{.start = (uintptr_t)handle}, ++last_id, device_id, 1};
    bool added = address_tree_add(&streams, &own->by_handle) == TREE_ADDED;
    pthread_mutex_unlock(&lock);
    if (!added)
        free(own);
    return added;
}

vmmem_status vmmem_cuda_stream_create(int device_id, void **stream) {
    struct cuda_scope scope;
    void *handle;
    TRY(cuda_enter(device_id, &scope));
    TRY(cuda_leave(&scope, CU(cuStreamCreate, &handle, CU_NON_BLOCKING)));
    if (!add(device_id, handle)) {
        destroy((void *)(intptr_t)device_id, handle);
        return fail_bookkeeping();
    }
    *stream = handle;
    return VMMEM_OK;
}

void vmmem_cuda_stream_destroy(int device_id, void *stream) {
    if (cuda_ready() != VMMEM_OK)
        return; /* in a forked child */
    pthread_mutex_lock(&lock);
    struct own_stream *own = find(stream);
    bool is_needed = own && --own->references;
    if (own && !is_needed) {
        address_tree_remove(&streams, &own->by_handle);
        free(own);
    }
    pthread_mutex_unlock(&lock);
    if (!is_needed)
        destroy((void *)(intptr_t)device_id, stream);
}

static bool is_own(const struct stream *stream) { return stream->id >> 62 == OWN_ID >> 62; }

void cuda_ref_own_stream(const struct stream *stream) {
    if (!is_own(stream))
        return;
    pthread_mutex_lock(&lock);
    struct own_stream *own = find(stream->handle);
    ASSERT(own); /* The caller's own reference lasts for the call. */
    own->references++;
    pthread_mutex_unlock(&lock);
}

void cuda_unref_own_stream(const struct stream *stream) {
    if (is_own(stream))
        vmmem_cuda_stream_destroy(stream->device, stream->handle);
}
