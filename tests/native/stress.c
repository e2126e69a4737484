/* Stress tests on the CPU's default pool, with every block's contents checked.
 * Usage: stress exchange | short-lived | forks | orphans | decay | soak OPERATIONS */
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

enum { SHELF = 2048, STRIDE = 512, MIB = 1 << 20 };

/* A build for an emulator, which is about ten times as slow, does fewer rounds. */
#ifndef ROUNDS_DIVISOR
#define ROUNDS_DIVISOR 1
#endif

static vmmem_allocator *pool;

/* Any thread may take any block from here, so most are freed by another than their maker. */
static _Atomic(uint64_t *) shelf[SHELF];
static atomic_bool stopping;
static atomic_size_t operations, exempt_blocks;

static uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 24;
}

/* The first word is the number of words; others, at intervals, depend on it and their address. */
static uint64_t *make_block(vmmem_allocator *allocator, uint64_t *random) {
    uint64_t dice = next_random(random) % 4000;
    unsigned bits = dice == 0 ? 21 : dice < 20 ? 18 : (unsigned)(dice % 14);
    size_t words = 1 + next_random(random) % ((size_t)1 << bits);
    size_t alignment = dice % 64 ? 64 : (size_t)1 << next_random(random) % 15;
    bool zero = next_random(random) % 32 == 0;
    /* A naive allocator, debug mode and a fork all decline an exempt block. */
    void *memory = next_random(random) % (words > 8192 ? 2 : 64)
                       ? NULL
                       : vmmem_exempt_alloc(allocator, words * sizeof(uint64_t), alignment, zero);
    if (!memory)
        OK(vmmem_alloc(allocator, words * sizeof(uint64_t), alignment, zero, NULL, &memory));
    EXPECT((uintptr_t)memory % alignment == 0);
    uint64_t *block = memory;
    for (size_t word = (words - 1) % STRIDE; word < words; word += STRIDE) {
        EXPECT(!zero || block[word] == 0);
        block[word] = words ^ (uintptr_t)&block[word];
    }
    block[0] = words;
    return block;
}

static void check_and_free(uint64_t *block) {
    size_t words = block ? block[0] : 0;
    for (size_t word = (words - 1) % STRIDE; word < words; word += STRIDE)
        EXPECT(word == 0 || block[word] == (words ^ (uintptr_t)&block[word]));
    if (vmmem_exempt_size(block)) {
        EXPECT(vmmem_exempt_size(block) == words * sizeof(uint64_t));
        vmmem_exempt_free(block);
        exempt_blocks++;
        return;
    }
    vmmem_raw_free(block);
    OK(vmmem_last_status());
}

/* Grows or shrinks a block a few times, checking that its first and last words come along. */
static void resize_a_block(vmmem_allocator *allocator, uint64_t *random) {
    void *memory = next_random(random) % 2 ? vmmem_exempt_alloc(allocator, 8, 64, 0) : NULL;
    bool exempt = memory;
    size_t words = 0;
    for (int step = 0; step < 4; step++) {
        size_t wanted = 1 + next_random(random) % ((size_t)1 << (10 + next_random(random) % 10));
        size_t last_kept = (wanted < words ? wanted : words) - 1;
        if (words)
            ((uint64_t *)memory)[0] = ((uint64_t *)memory)[last_kept] = *random;
        if (exempt) {
            void *resized = vmmem_exempt_realloc(memory, wanted * sizeof(uint64_t));
            if (!resized) /* Another thread is forking. */
                continue;
            memory = resized;
        } else {
            OK(vmmem_realloc(allocator, memory, wanted * sizeof(uint64_t), &memory));
        }
        uint64_t *block = memory;
        EXPECT(!words || (block[0] == *random && block[last_kept] == *random));
        words = wanted;
    }
    if (exempt)
        vmmem_exempt_free(memory);
    else
        OK(vmmem_free(allocator, memory));
}

/* The same in place. Each page gets a word, so that one which another thread took would show. */
static void resize_a_growable_block(uint64_t *random) {
    enum { MOST_WORDS = MIB, STEP = MOST_WORDS / 8 };
    void *memory;
    OK(vmmem_alloc_growable(pool, 0, MOST_WORDS * sizeof(uint64_t), 64, 0, NULL, &memory));
    uint64_t *block = memory, mark = *random;
    for (size_t step = 0, had = 0; step < 4; step++) {
        size_t words = next_random(random) % MOST_WORDS;
        OK(vmmem_resize(pool, block, words * sizeof(uint64_t)));
        for (size_t word = 0; word < words; word += STEP) {
            EXPECT(word >= had || block[word] == mark + word);
            block[word] = mark + word;
        }
        had = words;
    }
    OK(vmmem_free(pool, block));
}

static void swap_blocks(vmmem_allocator *allocator, uint64_t *random, int count) {
    for (int round = 0; round < count; round++) {
        if (next_random(random) % 500 == 0)
            resize_a_block(allocator, random);
        if (next_random(random) % 5000 == 0)
            resize_a_growable_block(random);
        uint64_t *block = make_block(allocator, random);
        check_and_free(atomic_exchange(&shelf[next_random(random) % SHELF], block));
    }
    operations += 2 * (size_t)count;
}

static void *work_until_stopped(void *seed) {
    uint64_t random = (uintptr_t)seed;
    while (!stopping)
        swap_blocks(pool, &random, 500);
    return NULL;
}

static pthread_t start(void *(*function)(void *), uintptr_t seed) {
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, function, (void *)seed) == 0);
    return thread;
}

static void beside_two_workers(void *(*work)(void *), void (*disturb)(void)) {
    pthread_t first = start(work, 1), second = start(work, 2);
    disturb();
    stopping = true;
    pthread_join(first, NULL);
    pthread_join(second, NULL);
}

static long resident_mib(void) {
    long pages = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    EXPECT(file && fscanf(file, "%*d %ld", &pages) == 1);
    fclose(file);
    return pages * sysconf(_SC_PAGESIZE) / MIB;
}

static long mapping_count(void) {
    long lines = 0;
    FILE *file = fopen("/proc/self/maps", "r");
    for (int letter; (letter = getc(file)) != EOF;)
        lines += letter == '\n';
    fclose(file);
    return lines;
}

#ifdef __SANITIZE_THREAD__
/* TSan does not see mremap, so it would judge a journal that has moved by the accesses to whatever
 * lay there before. It does see mmap, so that chooses the destination. */
void *mremap(void *address, size_t size, size_t new_size, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    void *destination = flags & MREMAP_FIXED
                            ? va_arg(rest, void *)
                            : mmap(NULL, new_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    va_end(rest);
    return (void *)syscall(SYS_mremap, address, size, new_size, flags | MREMAP_FIXED, destination);
}
#endif

/* ---- The scenarios ---- */

/* In a recording, each address is allocated and freed in turn. The exception is an allocation that
 * was under way when the recording began: only its free is logged. Each of the two workers can
 * have one of those. */
static void record_briefly(void) {
    vmmem_recording *recording;
    char summary[VMMEM_SUMMARY_BYTES];
    size_t count;
    uint64_t missed;
    vmmem_journal *journal;
    OK(vmmem_recording_start(pool, 16 << 10, &recording));
    OK(vmmem_journal_start(pool, NULL, 4096, VMMEM_JOURNAL_STACKS, &journal));
    vmmem_allocator_summary(pool, summary, sizeof summary);
    usleep(100);
    const vmmem_event *events = vmmem_recording_events(recording, &count, &missed);
    int repeated_frees = 0;
    for (size_t first = 0; first < count; first++) {
        size_t next = first + 1;
        while (next < count && events[next].ptr != events[first].ptr)
            next++;
        if (next == count)
            continue;
        EXPECT(!events[first].alignment || !events[next].alignment);
        repeated_frees += !events[first].alignment && !events[next].alignment;
    }
    EXPECT(repeated_frees <= 2);
    vmmem_recording_end(recording);
    vmmem_journal_end(journal);
}

static void manage(void) {
    enum { ROUNDS = 200 / ROUNDS_DIVISOR, OPERATIONS = 1000000 / ROUNDS_DIVISOR };
    for (int round = 0; round < ROUNDS || operations < OPERATIONS; round++) {
        EXPECT(stats_of(pool).live_bytes <= stats_of(pool).peak_reserved_bytes + 8 * MIB);
        vmmem_allocator_owns(pool, shelf[round % SHELF]);
        vmmem_allocator_compact(pool);
        OK(vmmem_allocator_check(pool));
        record_briefly();
        if (round % 8 == 0)
            vmmem_manager_clear();
        if (round % 32 == 4)
            vmmem_exempt_release(pool, true);
        if (round % 16 == 0)
            vmmem_allocator_resize_cache(pool, round % 64 ? VMMEM_UNLIMITED : 0);
        usleep(500);
    }
}

static void fork_often(void) {
    OK(vmmem_allocator_set_decay(pool, 0));
    for (int round = 0; round < 1000 / ROUNDS_DIVISOR; round++) {
        if (fork() == 0) {
            uint64_t random = (uint64_t)round;
            vmmem_decay_pause(); /* qemu 7 crashes if such a child starts a thread */
            swap_blocks(pool, &random, 50);
            OK(vmmem_allocator_check(pool));
            _exit(0);
        }
        int status;
        EXPECT(wait(&status) > 0 && status == 0);
    }
}

static void *work_briefly(void *seed) {
    uint64_t random = (uintptr_t)seed;
    swap_blocks(pool, &random, 20);
    return NULL;
}

static void short_lived_threads(void) {
    long warm_resident = 0, warm_mappings = 0;
    for (uintptr_t index = 0; index < 10000; index += 2) {
        pthread_t first = start(work_briefly, index), second = start(work_briefly, index + 1);
        pthread_join(first, NULL);
        pthread_join(second, NULL);
        if (index != 1000 && index != 9998)
            continue;
        for (int slot = 0; slot < SHELF; slot++)
            check_and_free(atomic_exchange(&shelf[slot], NULL));
        vmmem_manager_clear();
        warm_resident = warm_resident ? warm_resident : resident_mib();
        warm_mappings = warm_mappings ? warm_mappings : mapping_count();
    }
#if !defined(__SANITIZE_ADDRESS__) &&                                                              \
    !defined(__SANITIZE_THREAD__) /* they keep records of threads */
    EXPECT(resident_mib() <= warm_resident + 2 && mapping_count() <= warm_mappings + 8);
#endif
}

/* Private allocators, dropped while other threads still hold and free their blocks. */
static void *work_with_orphans(void *seed) {
    uint64_t random = (uintptr_t)seed;
    while (!stopping) {
        vmmem_allocator *allocator;
        OK(vmmem_allocator_create(CPU, next_random(&random) % 2 + VMMEM_NAIVE, &allocator));
        if (vmmem_allocator_get_type(allocator) == VMMEM_POOLED)
            OK(vmmem_allocator_set_decay(allocator, 0));
        if (next_random(&random) % 16 == 0)
            OK(vmmem_manager_set_default(allocator));
        vmmem_raw_free(vmmem_raw_alloc(VMMEM_CPU, 0, 100, 64, NULL));
        swap_blocks(allocator, &random, 1000);
        vmmem_allocator_unref(allocator);
    }
    return NULL;
}

/* Bursts of work, with pauses in which the decay thread takes this thread's cache and memory. */
static void *work_in_bursts(void *seed) {
    uint64_t random = (uintptr_t)seed;
    for (int burst = 0; burst < 25; burst++) {
        swap_blocks(pool, &random, 400);
        usleep((useconds_t)(next_random(&random) % 40000));
    }
    return NULL;
}

/* There are more threads than can each have a full cache. */
static void decay_beside_threads(void) {
    pthread_t threads[12];
    OK(vmmem_allocator_set_decay(pool, 0));
    for (uintptr_t index = 0; index < 12; index++)
        threads[index] = start(work_in_bursts, index);
    for (int round = 0; round < 10; round++) {
        usleep(40000);
        vmmem_decay_pause();
        OK(vmmem_allocator_check(pool));
        vmmem_decay_resume();
    }
    for (int index = 0; index < 12; index++)
        pthread_join(threads[index], NULL);
    void *spike;
    OK(vmmem_alloc(pool, 16 * MIB, 64, 0, NULL, &spike));
    for (int slot = 0; slot < SHELF; slot++)
        check_and_free(atomic_exchange(&shelf[slot], NULL));
    OK(vmmem_free(pool, spike));
    for (int wait = 0; stats_of(pool).reserved_bytes; wait++) {
        EXPECT(wait < 60000);
        usleep(1000);
    }
}

static size_t soak_operations;

static void watch_the_soak(void) {
    enum { SAMPLES = 20 };
    long resident[2] = {0}, mappings[2] = {0};
    puts("operations   RSS MiB  mappings");
    for (size_t sample = 1; sample <= SAMPLES; sample++) {
        while (operations < soak_operations / SAMPLES * sample)
            usleep(10000);
        long now_resident = resident_mib(), now_mappings = mapping_count();
        printf("%10zu %9ld %9ld\n", operations, now_resident, now_mappings);
        int half = sample > SAMPLES / 2;
        resident[half] = now_resident > resident[half] ? now_resident : resident[half];
        mappings[half] = now_mappings > mappings[half] ? now_mappings : mappings[half];
        OK(vmmem_allocator_check(pool));
    }
    /* The peak of what is live is random, and creeps up; the pool may follow it, but no more. */
    vmmem_stats stats = stats_of(pool);
    printf("peak live %d MiB, peak reserved %d MiB\n", (int)(stats.peak_live_bytes / MIB),
           (int)(stats.peak_reserved_bytes / MIB));
    EXPECT(resident[1] <= resident[0] * 5 / 4 && mappings[1] <= mappings[0] * 5 / 4);
}

int main(int argc, char **argv) {
    EXPECT(argc > 1);
    long resident_at_start = resident_mib();
    OK(vmmem_manager_get_or_create(CPU, VMMEM_DEFAULT, &pool));
    if (strcmp(argv[1], "exchange") == 0) {
        beside_two_workers(work_until_stopped, manage);
    } else if (strcmp(argv[1], "orphans") == 0) {
        beside_two_workers(work_with_orphans, manage);
    } else if (strcmp(argv[1], "forks") == 0) {
        beside_two_workers(work_until_stopped, fork_often);
    } else if (strcmp(argv[1], "decay") == 0) {
        decay_beside_threads();
    } else if (strcmp(argv[1], "short-lived") == 0) {
        short_lived_threads();
    } else {
        EXPECT(strcmp(argv[1], "soak") == 0 && argc == 3);
        soak_operations = strtoull(argv[2], NULL, 10);
        beside_two_workers(work_until_stopped, watch_the_soak);
    }

    for (int slot = 0; slot < SHELF; slot++)
        check_and_free(shelf[slot]);
    EXPECT(exempt_blocks > 0 || vmmem_debug_enabled());
    vmmem_exempt_release(pool, false); /* which does any frees that a fork has postponed */
    vmmem_manager_clear();
    vmmem_stats stats = stats_of(pool);
    EXPECT(stats.frees == stats.allocs && stats.live_bytes == 0 && stats.reserved_bytes == 0);
    if (soak_operations) {
        printf("RSS was %ld MiB at the start, and is %ld MiB after release\n", resident_at_start,
               resident_mib());
        EXPECT(resident_mib() <= resident_at_start + 8);
    }
    return 0;
}
