/* With quota_layer.c in the stack, that layer sees every call, and all else works as before. */
#include "expect.h"

enum { QUOTA = 10 };

static void exercise(vmmem_allocator_type type) {
    vmmem_allocator *allocator;
    vmmem_recording *recording;
    void *blocks[QUOTA], *extra;
    OK(vmmem_allocator_create(CPU, type, &allocator));
    for (int round = 0; round < 100; round++) { /* A thread cache would hide most of these. */
        OK(vmmem_alloc(allocator, 100, 64, 0, NULL, &extra));
        OK(vmmem_free(allocator, extra));
    }
    OK(vmmem_recording_start(allocator, 4096, &recording));
    for (int index = 0; index < QUOTA; index++)
        OK(vmmem_alloc(allocator, 100, 64, 0, NULL, &blocks[index]));
    EXPECT(vmmem_alloc(allocator, 100, 64, 0, NULL, &extra) == VMMEM_INVALID_ARGUMENT);

    size_t events;
    uint64_t missed;
    vmmem_recording_events(recording, &events, &missed);
    vmmem_recording_end(recording);
    EXPECT(events == QUOTA && stats_of(allocator).live_bytes == QUOTA * 100);
    EXPECT(vmmem_allocator_base_ptr(allocator, (char *)blocks[3] + 99) == blocks[3]);
    OK(vmmem_allocator_check(allocator));

    /* The last free also disposes of the allocator, with the layer's own call still running. */
    vmmem_allocator_unref(allocator);
    for (int index = 0; index < QUOTA; index++)
        OK(vmmem_free(allocator, blocks[index]));
}

int main(void) {
    exercise(VMMEM_NAIVE);
    exercise(VMMEM_POOLED);
    return 0;
}
