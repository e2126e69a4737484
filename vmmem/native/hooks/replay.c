/* The loop of vmmem.tracing.replay. A long trace has too many events for a Python call each. */
#include <stdint.h>

#include "hooks/hooks.h"
#include "support/assert.h"

/* vmmem/tracing/replaying.py mirrors this. */
struct replay {
    vmmem_allocator *allocator;
    /* These have an entry for each buffer. */
    const size_t *sizes, *alignments;
    void **addresses;
    /* These have an entry for each event. */
    const int64_t *buffers;
    const bool *starts;
    uint64_t *reserved_bytes;
    /* The number of events that have been played. */
    size_t done;
};

/* Plays events until `done` reaches `end`, or a call fails. A free that fails counts as played, so
 * that the caller does not try it again. */
EXPORT vmmem_status vmmem_replay_until(struct replay *replay, size_t end) {
    ASSERT(replay->allocator && replay->done <= end);
    vmmem_status status = VMMEM_OK;
    while (status == VMMEM_OK && replay->done < end) {
        int64_t buffer = replay->buffers[replay->done];
        void **address = &replay->addresses[buffer];
        if (replay->starts[replay->done]) {
            ASSERT(!*address);
            status = vmmem_alloc(replay->allocator, replay->sizes[buffer],
                                 replay->alignments[buffer], 0, NULL, address);
            if (status != VMMEM_OK)
                break;
        } else {
            status = vmmem_free(replay->allocator, *address);
        }
        vmmem_stats stats;
        vmmem_allocator_stats(replay->allocator, &stats);
        replay->reserved_bytes[replay->done++] = stats.reserved_bytes;
    }
    return status;
}
