/* Threads make, resize and free each other's blocks at random, and check every byte.
 * Usage: malloc_random ROUNDS. Prints how many blocks the pool served. */
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>

#include "preloaded.h"

enum { THREADS = 4, SHELF = 64, LARGEST_BITS = 23 };

/* Every block holds a stretch of this, so a byte that is misplaced or is another's shows up. Some
 * parts are all zeros, because the pool does not copy those. */
static unsigned char *source;

struct block {
    unsigned char *data;
    size_t nbytes, offset; /* in `source` */
};

static _Atomic(struct block *) shelf[SHELF];
static long rounds;

static size_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 24;
}

static size_t random_size(uint64_t *random) {
    unsigned bits = next_random(random) % 12 ? 14 + next_random(random) % 7 : LARGEST_BITS;
    return 1 + next_random(random) % ((size_t)1 << bits);
}

static struct block *make_block(uint64_t *random) {
    struct block *block = malloc(sizeof *block);
    size_t nbytes = random_size(random), alignment = (size_t)16 << next_random(random) % 14;
    size_t way = next_random(random) % 3;
    unsigned char *data = way == 0   ? malloc(nbytes)
                          : way == 1 ? calloc(1, nbytes)
                                     : memalign(alignment, nbytes);
    EXPECT(data && is_pooled(data) == (nbytes > SMALL_MAX));
    EXPECT(way != 1 || holds(data, nbytes, 0));
    EXPECT(way != 2 || (uintptr_t)data % alignment == 0);
    *block = (struct block){data, nbytes, next_random(random) % MIB};
    memcpy(data, source + block->offset, nbytes);
    return block;
}

static void check(const struct block *block) {
    EXPECT(malloc_usable_size(block->data) >= block->nbytes);
    EXPECT(!memcmp(block->data, source + block->offset, block->nbytes));
}

static void resize(struct block *block, size_t nbytes) {
    size_t kept = nbytes < block->nbytes ? nbytes : block->nbytes;
    EXPECT((block->data = realloc(block->data, nbytes)));
    memcpy(block->data + kept, source + block->offset + kept, nbytes - kept);
    block->nbytes = nbytes;
}

static void check_and_free(struct block *block) {
    if (!block)
        return;
    check(block);
    free(block->data);
    free(block);
}

static void *work(void *seed) {
    uint64_t random = (uintptr_t)seed;
    for (long round = 0; round < rounds; round++) {
        struct block *block = atomic_exchange(&shelf[next_random(&random) % SHELF], NULL);
        if (block) {
            check(block);
            resize(block, random_size(&random));
        } else {
            block = make_block(&random);
        }
        check_and_free(atomic_exchange(&shelf[next_random(&random) % SHELF], block));
        if (next_random(&random) % 500 == 0)
            malloc_trim(0);
    }
    return NULL;
}

int main(int argc, char **argv) {
    EXPECT(argc == 2);
    rounds = atol(argv[1]);
    size_t source_bytes = ((size_t)1 << LARGEST_BITS) + MIB;
    source = malloc(source_bytes);
    uint64_t random = 0;
    for (size_t offset = 0; offset < source_bytes; offset++)
        source[offset] = offset / (20 * KIB) % 4 ? (unsigned char)next_random(&random) : 0;

    pthread_t threads[THREADS];
    for (uintptr_t index = 0; index < THREADS; index++)
        EXPECT(pthread_create(&threads[index], NULL, work, (void *)(index + 1)) == 0);
    for (int index = 0; index < THREADS; index++)
        pthread_join(threads[index], NULL);
    OK(vmmem_allocator_check(the_pool()));
    for (int slot = 0; slot < SHELF; slot++)
        check_and_free(shelf[slot]);
    free(source);
    EXPECT(stats_of(the_pool()).live_bytes == 0);
    printf("%llu\n", (unsigned long long)stats_of(the_pool()).allocs);
    return 0;
}
