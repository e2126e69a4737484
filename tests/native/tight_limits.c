/* Small blocks of every size, on pools that have little room under their limits. No request may
 * fail, and a warm pool may not go back to the system for memory. */
#include <pthread.h>

#include "expect.h"

#define MIB ((size_t)1 << 20)

enum { THREADS_MAX = 8, SLOTS_MAX = 16 };

struct job {
    vmmem_allocator *pool;
    int slots, rounds;
    size_t largest;
    unsigned seed;
};

static void *churn(void *argument) {
    struct job *job = argument;
    void *blocks[SLOTS_MAX] = {0};
    for (int round = 0; round < job->rounds; round++) {
        void **block = &blocks[rand_r(&job->seed) % job->slots];
        size_t size = 1 + (size_t)rand_r(&job->seed) % (job->largest >> rand_r(&job->seed) % 6);
        OK(vmmem_free(job->pool, *block));
        OK(vmmem_alloc(job->pool, size, 64, 0, NULL, block));
    }
    for (int slot = 0; slot < job->slots; slot++)
        OK(vmmem_free(job->pool, blocks[slot]));
    return NULL;
}

/* `room` is what the limit leaves beside one large block of `filler` bytes. */
static void run(size_t room, size_t filler, int threads, int slots, size_t largest) {
    vmmem_allocator *pool;
    void *large = NULL;
    OK(vmmem_allocator_create(CPU, VMMEM_POOLED, &pool));
    OK(vmmem_allocator_set_limit(pool, room + filler));
    if (filler)
        OK(vmmem_alloc(pool, filler, 64, 0, NULL, &large));

    pthread_t ids[THREADS_MAX];
    struct job jobs[THREADS_MAX];
    for (int index = 0; index < threads; index++) {
        jobs[index] = (struct job){pool, slots, 40000, largest, (unsigned)index + 1};
        EXPECT(pthread_create(&ids[index], NULL, churn, &jobs[index]) == 0);
    }
    for (int index = 0; index < threads; index++)
        pthread_join(ids[index], NULL);

    vmmem_stats stats = stats_of(pool);
    EXPECT(stats.backend_allocs <= room / (2 * MIB) + (filler > 0) && !stats.page_moves);
    OK(vmmem_allocator_check(pool));
    OK(vmmem_free(pool, large));
    vmmem_allocator_unref(pool);
}

int main(void) {
    run(4 * MIB, 0, 1, 1, 63 << 10);
    run(2 * MIB, 0, 1, 8, 64 << 10);
    run(4 * MIB, 256 * MIB, 1, 1, 63 << 10);
    run(2 * MIB, 0, 8, 1, 64 << 10);
    run(2 * MIB, 0, 8, 16, 4 << 10);
    return 0;
}
