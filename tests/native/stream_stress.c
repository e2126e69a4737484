/* Threads share streams, and free each other's device and pinned blocks with copies in flight. */
#include <pthread.h>
#include <stdatomic.h>

#include "expect.h"

enum { THREADS = 3, STREAMS = 3, ALLOCATORS = 3, SHELF = 32, ROUNDS = 5000 };

static const vmmem_device GPU = {VMMEM_CUDA, 0}, PINNED = {VMMEM_PINNED, 0};
static vmmem_allocator *allocators[ALLOCATORS], *pinned;
static void *streams[STREAMS];
static _Atomic(void *) shelf[SHELF];

static void *work(void *seed) {
    unsigned random = (unsigned)(size_t)seed;
    for (int round = 0; round < ROUNDS; round++) {
        vmmem_allocator *allocator = allocators[rand_r(&random) % ALLOCATORS];
        void *own = streams[rand_r(&random) % STREAMS], *user = streams[rand_r(&random) % STREAMS];
        size_t size = 64 + ((size_t)rand_r(&random) % (4 << 20) >> rand_r(&random) % 16);
        void *block, *staging;
        OK(vmmem_alloc(allocator, size, 256, 0, own, &block));
        OK(vmmem_alloc(pinned, 64, 64, VMMEM_ZERO, user, &staging));
        OK(vmmem_cuda_stream_wait(0, user, 0, own));
        OK(vmmem_record_stream(allocator, block, user));
        OK(vmmem_cuda_copy(GPU, block, PINNED, staging, 64, 0, user));
        OK(vmmem_free(pinned, staging));
        vmmem_raw_free(atomic_exchange(&shelf[rand_r(&random) % SHELF], block));

        size_t released;
        if (round % 50 == 0)
            OK(vmmem_allocator_release(allocator, round % 100 ? own : NULL, &released));
        if (round % 70 == 0)
            vmmem_allocator_compact(allocator);
        if (round % 30 == 0)
            OK(vmmem_allocator_check(allocator));
    }
    return NULL;
}

int main(void) {
    for (int index = 0; index < STREAMS; index++)
        OK(vmmem_cuda_stream_create(0, &streams[index]));
    for (int index = 0; index < ALLOCATORS; index++)
        OK(vmmem_allocator_create(GPU, index ? VMMEM_POOLED : VMMEM_NAIVE, &allocators[index]));
    OK(vmmem_allocator_set_limit(allocators[1], 64 << 20));
    OK(vmmem_allocator_create(PINNED, VMMEM_POOLED, &pinned));

    pthread_t threads[THREADS];
    for (size_t index = 0; index < THREADS; index++)
        EXPECT(pthread_create(&threads[index], NULL, work, (void *)index) == 0);
    for (int index = 0; index < THREADS; index++)
        pthread_join(threads[index], NULL);

    for (int index = 0; index < ALLOCATORS; index++)
        vmmem_allocator_unref(allocators[index]);
    vmmem_allocator_unref(pinned);
    for (int index = 0; index < SHELF; index++)
        vmmem_raw_free(shelf[index]);
    size_t free_bytes, total_bytes;
    OK(vmmem_cuda_memory_info(0, &free_bytes, &total_bytes));
    EXPECT(free_bytes == total_bytes);
    return 0;
}
