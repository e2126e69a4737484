/* The native workloads. This file is compiled once for each allocator, so that every one is called
 * directly. A run prints one line of JSON, which names the library that really served it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>

#if defined(USE_VMMEM)
#include <vmmem.h>
#define ENTRY_POINT "vmmem_raw_alloc"
#define ALLOCATE(size) vmmem_raw_alloc(VMMEM_CPU, 0, size, 64, NULL)
#define RELEASE vmmem_raw_free
#elif defined(USE_MIMALLOC)
void *mi_malloc_aligned(size_t size, size_t alignment);
void mi_free(void *ptr);
#define ENTRY_POINT "mi_malloc_aligned"
#define ALLOCATE(size) mi_malloc_aligned(size, 64)
#define RELEASE mi_free
#elif defined(USE_UNALIGNED_MALLOC)
#define ENTRY_POINT "malloc"
#define ALLOCATE malloc
#define RELEASE free
#else
#define ENTRY_POINT "aligned_alloc"
#define ALLOCATE(size) aligned_alloc(64, size)
#define RELEASE free
#endif

static inline void *allocate(size_t size) {
    void *ptr = ALLOCATE(size);
    if (!ptr)
        abort();
    __asm__ volatile("" : : "r"(ptr) : "memory");
    return ptr;
}

/* The workload's own tables bypass the allocator and are resident from the start, so that they add
 * nothing to the measured growth. */
static void *table(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (memory == MAP_FAILED)
        abort();
    return memory;
}

static double now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

static long status_bytes(const char *field) {
    char line[256];
    long kib = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (status && fgets(line, sizeof line, status))
        if (strncmp(line, field, strlen(field)) == 0)
            kib = atol(line + strlen(field));
    if (kib < 0)
        abort();
    fclose(status);
    return kib * 1024;
}

static long page_faults(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_minflt + usage.ru_majflt;
}

static uint64_t next_random(uint64_t *state) {
    *state ^= *state << 13;
    *state ^= *state >> 7;
    return *state ^= *state << 17;
}

/* ---- A model's trace, twice, touching every 4 KiB ---- */

struct event {
    int64_t block, size; /* a negative size frees */
};

static void replay_once(const struct event *events, size_t count, char **blocks) {
    for (const struct event *event = events; event < events + count; event++) {
        if (event->size < 0) {
            RELEASE(blocks[event->block]);
            continue;
        }
        /* Counting the 4 KiB from the block's start would favour an allocator that aligns every
         * block to 4 KiB. Its writes alone would keep hitting the same few cache lines, which is
         * no gain to a program that writes whole blocks. */
        uintptr_t start = (uintptr_t)(blocks[event->block] = allocate((size_t)event->size));
        for (uintptr_t byte = start; byte < start + event->size; byte = (byte | 4095) + 1)
            *(volatile char *)byte = 1;
    }
}

static void trace(size_t count) {
    struct event *events = table(count * sizeof *events);
    char **blocks = table(count * sizeof *blocks);
    if (fread(events, sizeof *events, count, stdin) != count)
        abort();
    long baseline = status_bytes("VmRSS:");
    double start = now_ns();
    replay_once(events, count, blocks);
    printf("\"first_ms\": %.3f, ", (now_ns() - start) / 1e6);
    long faults = page_faults();
    start = now_ns();
    replay_once(events, count, blocks);
    double elapsed = now_ns() - start;
    printf("\"ms\": %.3f, \"faults\": %ld, ", elapsed / 1e6, page_faults() - faults);
    printf("\"rss\": %ld", status_bytes("VmHWM:") - baseline);
}

/* ---- One size, allocated and freed ---- */

static void repeat(size_t size, size_t rounds) {
    double start = 0;
    for (int pass = 0; pass < 2; pass++) {
        start = now_ns();
        for (size_t round = 0; round < rounds; round++)
            RELEASE(allocate(size));
    }
    printf("\"ns\": %.3f", (now_ns() - start) / (double)rounds);
}

/* ---- Free a random block and allocate another ---- */

struct churn {
    size_t blocks, largest, rounds;
    uint64_t seed;
    pthread_barrier_t *warm;
    double started, finished;
};

static void *churn(void *argument) {
    enum { SIZES = 4096 };
    struct churn *job = argument;
    uint64_t random = job->seed;
    uint32_t *sizes = table(SIZES * sizeof *sizes);
    for (size_t index = 0; index < SIZES; index++)
        sizes[index] = (uint32_t)(64 * pow((double)job->largest / 64, (double)index / (SIZES - 1)));
    size_t count = job->blocks, rounds = job->rounds;
    void **blocks = table(count * sizeof *blocks);
    for (size_t index = 0; index < count; index++)
        blocks[index] = allocate(sizes[next_random(&random) % SIZES]);

    for (int pass = 0; pass < 2; pass++) {
        pthread_barrier_wait(job->warm);
        job->started = now_ns();
        for (size_t round = 0; round < rounds; round++) {
            uint64_t bits = next_random(&random);
            void **chosen = &blocks[(bits >> 32) * count >> 32];
            RELEASE(*chosen);
            *chosen = allocate(sizes[bits % SIZES]);
        }
        job->finished = now_ns();
    }
    return NULL;
}

static void churn_on_the_main_thread(size_t blocks, size_t largest, size_t rounds) {
    pthread_barrier_t warm;
    pthread_barrier_init(&warm, NULL, 1);
    struct churn job = {blocks, largest, rounds, 0x9e3779b97f4a7c15, &warm, 0, 0};
    churn(&job);
    printf("\"ns\": %.3f", (job.finished - job.started) / (double)rounds);
}

static void churn_on_threads(size_t threads, size_t blocks, size_t largest, size_t rounds) {
    pthread_t ids[threads];
    struct churn jobs[threads];
    pthread_barrier_t warm;
    pthread_barrier_init(&warm, NULL, (unsigned)threads);
    for (size_t index = 0; index < threads; index++) {
        jobs[index] =
            (struct churn){blocks, largest, rounds, 0x9e3779b97f4a7c15 + index, &warm, 0, 0};
        if (pthread_create(&ids[index], NULL, churn, &jobs[index]) != 0)
            abort();
    }
    double started = INFINITY, finished = 0;
    for (size_t index = 0; index < threads; index++) {
        pthread_join(ids[index], NULL);
        started = fmin(started, jobs[index].started);
        finished = fmax(finished, jobs[index].finished);
    }
    printf("\"ns\": %.3f", (finished - started) / (double)(rounds * threads));
}

/* ---- Many threads, each with four written blocks of 64 B to 64 KiB ---- */

struct light_thread {
    size_t rounds;
    uint64_t seed;
    pthread_barrier_t *everyone;
};

static void *cycle_four_blocks(void *argument) {
    enum { LIVE = 4 };
    struct light_thread *job = argument;
    uint64_t random = job->seed;
    void *blocks[LIVE] = {0};
    pthread_barrier_wait(job->everyone);
    for (size_t round = 0; round < job->rounds; round++) {
        void **oldest = &blocks[round % LIVE];
        if (*oldest)
            RELEASE(*oldest);
        size_t size = (size_t)(64 * pow(1024, (double)(next_random(&random) % 4096) / 4095));
        *oldest = memset(allocate(size), 1, size);
    }
    /* No thread ends early, since a later one could then reuse its memory. */
    pthread_barrier_wait(job->everyone);
    for (size_t index = 0; index < LIVE; index++)
        if (blocks[index])
            RELEASE(blocks[index]);
    return NULL;
}

static void light_threads(size_t threads, size_t rounds) {
    pthread_t ids[threads];
    struct light_thread jobs[threads];
    pthread_barrier_t everyone;
    pthread_barrier_init(&everyone, NULL, (unsigned)threads);
    long baseline = status_bytes("VmRSS:");
    double start = now_ns();
    for (size_t index = 0; index < threads; index++) {
        jobs[index] = (struct light_thread){rounds, 0x9e3779b97f4a7c15 * (index + 1), &everyone};
        if (pthread_create(&ids[index], NULL, cycle_four_blocks, &jobs[index]) != 0)
            abort();
    }
    for (size_t index = 0; index < threads; index++)
        pthread_join(ids[index], NULL);
    printf("\"ms\": %.3f, ", (now_ns() - start) / 1e6);
    printf("\"rss\": %ld", status_bytes("VmHWM:") - baseline);
}

/* ---- A large block that stays live during the work ---- */

static void keep_a_large_block(void) {
    void *block = allocate(1 << 20);
    size_t (*size_in_pool)(const void *) = dlsym(RTLD_DEFAULT, "vmmem_exempt_size");
    printf("\"large_in_pool\": %d, ", size_in_pool && size_in_pool(block));
}

int main(int argc, char **argv) {
    printf("{");
    if (argc > 1 && strcmp(argv[1], "beside-large") == 0) {
        keep_a_large_block();
        argc--;
        argv++;
    }
    size_t numbers[4] = {0};
    for (int index = 2; index < argc && index < 6; index++)
        numbers[index - 2] = strtoull(argv[index], NULL, 10);

    if (argc == 3 && strcmp(argv[1], "trace") == 0) {
        trace(numbers[0]);
    } else if (argc == 4 && strcmp(argv[1], "repeat") == 0) {
        repeat(numbers[0], numbers[1]);
    } else if (argc == 5 && strcmp(argv[1], "churn-here") == 0) {
        churn_on_the_main_thread(numbers[0], numbers[1], numbers[2]);
    } else if (argc == 6 && strcmp(argv[1], "churn") == 0) {
        churn_on_threads(numbers[0], numbers[1], numbers[2], numbers[3]);
    } else if (argc == 4 && strcmp(argv[1], "threads") == 0) {
        light_threads(numbers[0], numbers[1]);
    } else {
        fprintf(stderr, "usage: [beside-large] trace EVENTS | repeat SIZE ROUNDS | "
                        "churn-here BLOCKS LARGEST ROUNDS | "
                        "churn THREADS BLOCKS LARGEST ROUNDS | threads THREADS ROUNDS\n");
        return 2;
    }
    Dl_info library;
    if (!dladdr(dlsym(RTLD_DEFAULT, ENTRY_POINT), &library))
        abort();
    printf(", \"library\": \"%s\"}\n", library.dli_fname);
    return 0;
}
