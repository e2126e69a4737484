/* Recording, as the outermost layer of every allocator. It is bypassed unless a recording is under
 * way. */
#include <string.h>

#include "core/allocator.h"
#include "support/error.h"
#include "support/os.h"

enum { RECENT_LABELS = 256 };

/* Events fill the memory from its start, and the labels' text from its end. */
struct vmmem_recording {
    struct layer *layer;
    struct link link;
    size_t size;
    atomic_size_t count; /* These two are read without the lock. */
    _Atomic uint64_t missed;
    char *text;
    const char *recent_labels[RECENT_LABELS];
    vmmem_event *events;
};

struct recorder {
    struct layer layer;
    struct link recordings; /* oldest first */
};

extern const struct layer_ops recording_layer;

static struct recorder *as_recorder(struct layer *layer) {
    return container_of(layer, struct recorder, layer);
}

/* ---- Labels ---- */

static pthread_key_t label_key;
static bool have_label_key;

__attribute__((constructor)) static void create_label_key(void) {
    have_label_key = pthread_key_create(&label_key, free) == 0;
}

static char *label_of_this_thread(void) {
    return have_label_key ? pthread_getspecific(label_key) : NULL;
}

vmmem_status vmmem_set_label(const char *label) {
    char *old = label_of_this_thread(), *copy = label ? strdup(label) : NULL;
    if ((label && !copy) || !have_label_key || pthread_setspecific(label_key, copy) != 0) {
        free(copy);
        return fail_bookkeeping();
    }
    free(old);
    return VMMEM_OK;
}

/* ---- The log ---- */

static bool has_room_for(const vmmem_recording *recording, size_t text_bytes) {
    size_t room = (size_t)(recording->text - (char *)(recording->events + recording->count));
    return room >= sizeof(vmmem_event) + text_bytes;
}

/* NULL if there is no room for the text and an event. */
static const char *store_label(vmmem_recording *recording, const char *label) {
    size_t length = 0, hash = 0;
    for (; label[length]; length++)
        hash = hash * 31 + (unsigned char)label[length];
    const char **recent = &recording->recent_labels[hash % RECENT_LABELS];
    if (*recent && strcmp(*recent, label) == 0)
        return *recent;
    if (!has_room_for(recording, length + 1))
        return NULL;
    recording->text -= length + 1;
    return *recent = memcpy(recording->text, label, length + 1);
}

/* After one miss it takes nothing more, so that no event is missing between two that it holds. */
static void append(vmmem_recording *recording, vmmem_event event, const char *label) {
    if (recording->missed || (label && !(event.label = store_label(recording, label))) ||
        !has_room_for(recording, 0)) {
        recording->missed++;
        return;
    }
    recording->events[recording->count] = event;
    store_release(&recording->count, recording->count + 1);
}

/* An alignment of 0 marks a free. */
static void log_event(struct layer *layer, const void *ptr, size_t nbytes, size_t alignment) {
    ASSERT_LOCKED(layer->allocator);
    list_for_each(recording, &as_recorder(layer)->recordings, vmmem_recording, link) {
        append(recording, (vmmem_event){ptr, nbytes, alignment, NULL},
               alignment ? label_of_this_thread() : NULL);
    }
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
    list_init(&as_recorder(layer)->recordings);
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

static const char *recording_label_of(struct layer *layer, const void *ptr) {
    ASSERT_LOCKED(layer->allocator);
    list_for_each(recording, &as_recorder(layer)->recordings, vmmem_recording, link) {
        for (size_t index = recording->missed ? 0 : recording->count; index--;)
            if (recording->events[index].ptr == ptr)
                return recording->events[index].label;
    }
    return NULL;
}

const struct layer_ops recording_layer = {
    .size = sizeof(struct recorder),
    .init = recording_init,
    .alloc = recording_alloc,
    .free = recording_free,
    .resize = recording_resize,
    .set_size = recording_set_size,
    .label_of = recording_label_of,
};

/* ---- Starting and ending ---- */

vmmem_status vmmem_recording_start(vmmem_allocator *allocator, size_t max_bytes,
                                   vmmem_recording **result) {
    if (max_bytes < sizeof(vmmem_event))
        return fail(VMMEM_INVALID_ARGUMENT, "max_bytes must be at least %zu, got %zu",
                    sizeof(vmmem_event), max_bytes);
    vmmem_recording *recording = calloc(1, sizeof *recording);
    if (!recording || !(recording->events = os_table_create(max_bytes))) {
        free(recording);
        return fail(VMMEM_OUT_OF_MEMORY, "no memory for a recording of %zu bytes", max_bytes);
    }
    recording->layer = allocator_find_layer(allocator, &recording_layer);
    recording->size = max_bytes;
    recording->text = (char *)recording->events + max_bytes;
    allocator_lock(allocator);
    list_append(&as_recorder(recording->layer)->recordings, &recording->link);
    layer_set_bypassed(recording->layer, false);
    allocator_unlock(allocator);
    vmmem_allocator_ref(allocator);
    *result = recording;
    return VMMEM_OK;
}

const vmmem_event *vmmem_recording_events(vmmem_recording *recording, size_t *count,
                                          uint64_t *missed) {
    *missed = recording->missed; /* first, because the count stands still after a miss */
    *count = recording->count;
    return recording->events;
}

void vmmem_recording_end(vmmem_recording *recording) {
    struct layer *layer = recording->layer;
    allocator_lock(layer->allocator);
    list_remove(&recording->link);
    layer_set_bypassed(layer, list_is_empty(&as_recorder(layer)->recordings));
    allocator_unlock(layer->allocator);
    vmmem_allocator_unref(layer->allocator);
    os_table_destroy(recording->events, recording->size);
    free(recording);
}
