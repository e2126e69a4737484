/* A program for the first release's header, which the test puts in place of the present one. It
 * uses each structure that the two sides share, with guard words behind those that the library
 * fills. */
#include <string.h>

#include "expect.h"

static int backend_blocks;

static vmmem_status take(void *context, vmmem_device device, size_t nbytes, size_t alignment,
                         void *stream, void **ptr) {
    EXPECT(context == &backend_blocks && device.type == VMMEM_CPU && !stream);
    backend_blocks++;
    return posix_memalign(ptr, alignment, nbytes) ? VMMEM_OUT_OF_MEMORY : VMMEM_OK;
}

static void give(void *context, vmmem_device device, void *ptr, size_t nbytes, void *stream) {
    (void)context, (void)device, (void)nbytes, (void)stream;
    backend_blocks--;
    free(ptr);
}

int main(void) {
    struct {
        vmmem_backend table;
        uintptr_t not_a_function;
    } backend = {{.version = 1, .context = &backend_blocks, .alloc = take, .free = give}, 1};
    vmmem_allocator *pool;
    vmmem_recording *recording;
    void *ptr;
    OK(vmmem_allocator_create_with_backend(CPU, VMMEM_POOLED, &backend.table, &pool));
    OK(vmmem_recording_start(pool, 4096, &recording));
    OK(vmmem_set_label("weights"));
    OK(vmmem_alloc(pool, 1000, 128, VMMEM_ZERO, NULL, &ptr));

    struct {
        vmmem_stats stats;
        uint64_t guard;
    } counters = {.guard = 7};
    vmmem_allocator_stats(pool, &counters.stats);
    EXPECT(counters.stats.live_bytes == 1000 && counters.stats.live_blocks == 1);
    EXPECT(counters.stats.backend_allocs == 1 && counters.guard == 7);
    char summary[VMMEM_SUMMARY_BYTES];
    vmmem_allocator_summary(pool, summary, sizeof summary);
    EXPECT(strstr(summary, "weights"));

    vmmem_raw_free(ptr);
    EXPECT(vmmem_free(pool, ptr) == VMMEM_INVALID_POINTER);
    size_t count;
    uint64_t missed;
    const vmmem_event *events = vmmem_recording_events(recording, &count, &missed);
    EXPECT(count == 3 && events[0].nbytes == 1000 && events[0].alignment == 128);
    EXPECT(strcmp(events[0].label, "weights") == 0);
    EXPECT(events[1].ptr == ptr && events[1].alignment == 0);
    vmmem_recording_end(recording);
    vmmem_allocator_unref(pool);
    EXPECT(backend_blocks == 0);
    return 0;
}
