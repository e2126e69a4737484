/* Threads share streams, and free each other's device and pinned blocks with copies in flight. */
#include <pthread.h>
#include <stdatomic.h>

#include "expect.h"

enum { THREADS = 3, STREAMS = 3, ALLOCATORS = 3, SHELF = 32, ROUNDS = 5000 };

static const vmmem_device GPU = {VMMEM_CUDA, 0}, PINNED = {VMMEM_PINNED, 0};
static vmmem_allocator *allocators[ALLOCATORS], *pinned;
static void *streams[STREAMS];
static _Atomic(void *) shelf[SHELF];

static vmmem_allocator *sleeper;

static bool give_up(void *calls, vmmem_allocator *allocator, size_t nbytes) {
    OK(vmmem_allocator_check(allocator));
    *(atomic_size_t *)calls += nbytes > 0;
    return false;
}

/* Each part that is given up has a copy in flight. */
static void grow_and_shrink(vmmem_allocator *pool, void *own, void *user, unsigned *random) {
    void *block, *staging;
    OK(vmmem_alloc_growable(pool, 0, 8 << 20, 256, 0, own, &block));
    OK(vmmem_alloc(pinned, 64, 64, VMMEM_ZERO, user, &staging));
    OK(vmmem_record_stream(pool, block, user));
    for (int step = 0; step < 4; step++) {
        size_t last = (size_t)rand_r(random) % (6 << 20);
        OK(vmmem_resize(pool, block, last + 64));
        OK(vmmem_cuda_copy(GPU, (char *)block + last, PINNED, staging, 64, 0, user));
    }
    OK(vmmem_free(pinned, staging));
    OK(vmmem_free(pool, block));
}

/* Nothing touches this pool's blocks, so any thread may put it to sleep at any time. */
static void use_the_sleeper(void *own, unsigned *random) {
    void *block = NULL;
    vmmem_status status =
        vmmem_alloc(sleeper, (size_t)rand_r(random) % (5 << 20), 256, 0, own, &block);
    EXPECT(status == VMMEM_OK || status == VMMEM_OUT_OF_MEMORY || status == VMMEM_DEVICE_ERROR);
    OK(vmmem_allocator_sleep(sleeper, rand_r(random) % 4 == 0));
    OK(vmmem_allocator_check(sleeper));
    OK(vmmem_free(sleeper, block));
    OK(vmmem_allocator_wake(sleeper));
}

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

        if (round % 40 == 0)
            grow_and_shrink(allocators[ALLOCATORS - 1], own, user, &random);
        if (round % 60 == 0)
            use_the_sleeper(own, &random);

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
    static atomic_size_t refusals;
    OK(vmmem_allocator_create(GPU, VMMEM_POOLED, &sleeper));
    OK(vmmem_allocator_set_limit(sleeper, 4 << 20));
    vmmem_allocator_on_out_of_memory(sleeper, give_up, &refusals);

    pthread_t threads[THREADS];
    for (size_t index = 0; index < THREADS; index++)
        EXPECT(pthread_create(&threads[index], NULL, work, (void *)index) == 0);
    for (int index = 0; index < THREADS; index++)
        pthread_join(threads[index], NULL);

    for (int index = 0; index < ALLOCATORS; index++)
        vmmem_allocator_unref(allocators[index]);
    vmmem_allocator_unref(pinned);
    EXPECT(refusals > 0);
    vmmem_allocator_unref(sleeper);
    for (int index = 0; index < SHELF; index++)
        vmmem_raw_free(shelf[index]);
    size_t free_bytes, total_bytes;
    OK(vmmem_cuda_memory_info(0, &free_bytes, &total_bytes));
    EXPECT(free_bytes == total_bytes);
    return 0;
}
