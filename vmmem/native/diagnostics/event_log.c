/* vmmem_recording: a plain list of events in memory, for C programs that read them in place. */
#include <stdio.h>
#include <string.h>

#include "diagnostics/recording.h"
#include "origins/origin.h"
#include "support/error.h"
#include "support/fingerprint.h"
#include "support/os.h"

enum { RECENT_LABELS = 256 };

/* Events fill the memory from its start, and the labels' text from its end. */
struct vmmem_recording {
    struct listener listener;
    size_t size;
    atomic_size_t count; /* These two are read without the lock. */
    _Atomic uint64_t missed;
    char *text;
    const char *recent_labels[RECENT_LABELS];
    vmmem_event *events;
};

static bool has_room_for(const vmmem_recording *recording, size_t text_bytes) {
    size_t room = (size_t)(recording->text - (char *)(recording->events + recording->count));
    return room >= sizeof(vmmem_event) + text_bytes;
}

/* NULL if there is no room for the text and an event. */
static const char *store_label(vmmem_recording *recording, const char *label) {
    size_t length = strlen(label), hash = fingerprint_bytes(label, length);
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

static void hear(struct listener *listener, const void *ptr, size_t nbytes, size_t alignment) {
    append(container_of(listener, vmmem_recording, listener),
           (vmmem_event){ptr, nbytes, alignment, NULL}, alignment ? label_of_this_thread() : NULL);
}

static bool describe_block(struct listener *listener, const void *ptr, char *text, size_t size) {
    const vmmem_recording *recording = container_of(listener, vmmem_recording, listener);
    for (size_t index = recording->missed ? 0 : recording->count; index--;) {
        const vmmem_event *event = &recording->events[index];
        if (event->ptr == ptr)
            return event->label &&
                   snprintf(text, size, "%.*s", LABEL_BYTES_SHOWN, event->label) >= 0;
    }
    return false;
}

static const struct listener_ops log_listener = {.hear = hear, .describe_block = describe_block};

vmmem_status vmmem_recording_start(vmmem_allocator *allocator, size_t max_bytes,
                                   vmmem_recording **result) {
    TRY(check_max_bytes(max_bytes));
    vmmem_recording *recording = calloc(1, sizeof *recording);
    if (!recording || !(recording->events = os_table_create(max_bytes))) {
        free(recording);
        return fail(VMMEM_OUT_OF_MEMORY, "no memory for a recording of %zu bytes", max_bytes);
    }
    recording->size = max_bytes;
    recording->text = (char *)recording->events + max_bytes;
    listener_start(&recording->listener, &log_listener, allocator);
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
    listener_end(&recording->listener);
    os_table_destroy(recording->events, recording->size);
    free(recording);
}
