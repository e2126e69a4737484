/* The calls of vmmem.h that a replacement of malloc, and whatever watches it, are built on. */
#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

static vmmem_allocator *new_allocator(vmmem_allocator_type type) {
    vmmem_allocator *allocator;
    OK(vmmem_allocator_create(CPU, type, &allocator));
    return allocator;
}

static void finish(vmmem_allocator *pool) {
    EXPECT(stats_of(pool).live_bytes == 0);
    OK(vmmem_allocator_check(pool));
    vmmem_allocator_unref(pool);
}

static void the_two_kinds_stay_apart(void) {
    vmmem_allocator *pool = new_allocator(VMMEM_POOLED), *naive = new_allocator(VMMEM_NAIVE);
    EXPECT(!vmmem_exempt_alloc(naive, MIB, 64, 0) && !vmmem_exempt_release(naive, true));
    vmmem_allocator_unref(naive);
    EXPECT(!vmmem_exempt_alloc(pool, MIB, 0, 0) && !vmmem_exempt_alloc(pool, MIB, 48, 0));
    EXPECT(!vmmem_exempt_alloc(pool, SIZE_MAX, 64, 0) && vmmem_allocator_refusals(pool) == 0);

    char *exempt = vmmem_exempt_alloc(pool, MIB + 1, 8192, VMMEM_ZERO);
    void *foreign = malloc(100), *ordinary, *slot, *resized;
    OK(vmmem_alloc(pool, MIB, 64, 0, NULL, &ordinary));
    OK(vmmem_alloc(pool, 100, 64, 0, NULL, &slot));
    EXPECT((uintptr_t)exempt % 8192 == 0 && !exempt[MIB] && vmmem_exempt_size(exempt) == MIB + 1);
    void *others[] = {NULL, foreign, ordinary, slot, exempt + 64};
    for (size_t index = 0; index < sizeof others / sizeof *others; index++) {
        EXPECT(!vmmem_exempt_size(others[index]) && !vmmem_exempt_realloc(others[index], MIB));
        vmmem_exempt_free(others[index]);
    }
    EXPECT(vmmem_free(pool, exempt) == VMMEM_INVALID_POINTER);
    EXPECT(vmmem_realloc(pool, exempt, 2 * MIB, &resized) == VMMEM_INVALID_POINTER);
    vmmem_raw_free(exempt);
    EXPECT(vmmem_last_status() == VMMEM_INVALID_POINTER);
    EXPECT(stats_of(pool).live_bytes == 2 * MIB + 101);

    exempt[5] = 5;
    EXPECT(!vmmem_exempt_realloc(exempt, SIZE_MAX) && vmmem_exempt_size(exempt) == MIB + 1);
    EXPECT((exempt = vmmem_exempt_realloc(exempt, 10)) && exempt[5] == 5);
    vmmem_exempt_free(exempt);
    free(foreign);
    OK(vmmem_free(pool, ordinary));
    OK(vmmem_free(pool, slot));
    finish(pool);
}

static void limits_leave_exempt_blocks_out(void) {
    vmmem_allocator *pool = new_allocator(VMMEM_POOLED);
    void *ordinary, *refused;
    OK(vmmem_allocator_set_limit(pool, 8 * MIB));
    void *before = vmmem_exempt_alloc(pool, 20 * MIB + 1, 64, 0);
    OK(vmmem_alloc(pool, 8 * MIB, 64, 0, NULL, &ordinary));
    EXPECT(vmmem_alloc(pool, MIB, 64, 0, NULL, &refused) == VMMEM_OUT_OF_MEMORY);
    EXPECT(vmmem_alloc(pool, 100, 64, 0, NULL, &refused) == VMMEM_OUT_OF_MEMORY);
    EXPECT(vmmem_realloc(pool, ordinary, 9 * MIB, &refused) == VMMEM_OUT_OF_MEMORY);
    void *after = vmmem_exempt_alloc(pool, 20 * MIB + 1, 64, 0);
    EXPECT(before && after && (before = vmmem_exempt_realloc(before, 30 * MIB + 1)));

    EXPECT(vmmem_allocator_set_limit(pool, 8 * MIB - 1) == VMMEM_INVALID_ARGUMENT);
    EXPECT(strstr(vmmem_last_error(), "live 8388608 bytes, not counting malloc's blocks"));
    OK(vmmem_free(pool, ordinary));
    OK(vmmem_allocator_set_limit(pool, 0));
    OK(vmmem_allocator_check(pool));
    vmmem_exempt_free(before);
    vmmem_exempt_free(after);
    finish(pool);
}

/* A range may be left with no hole at all, or with a part of a page. */
static void the_pool_works_after_giving_addresses_back(void) {
    for (size_t nbytes = 4 * MIB; nbytes <= 5 * MIB; nbytes += MIB) {
        vmmem_allocator *pool = new_allocator(VMMEM_POOLED);
        char *kept = vmmem_exempt_alloc(pool, nbytes, 4096, 0);
        kept[nbytes - 1] = 1;
        vmmem_exempt_free(vmmem_exempt_alloc(pool, 8 * MIB, 4096, 0));
        EXPECT(vmmem_exempt_release(pool, true) == 8 * MIB && !vmmem_exempt_release(pool, true));
        OK(vmmem_allocator_check(pool));
        char *grown = vmmem_exempt_realloc(kept, 20 * MIB);
        EXPECT(grown && grown != kept && grown[nbytes - 1] == 1);
        vmmem_exempt_free(grown);
        finish(pool);
    }
}

/* ---- From inside another call ---- */

static vmmem_allocator *interrupted_pool;
static _Atomic(void *) victim;
static atomic_bool declined;

static void interrupt(int number) {
    (void)number;
    vmmem_stats stats;
    if (!victim || vmmem_allocator_try_stats(interrupted_pool, &stats))
        return;
    declined = !vmmem_exempt_alloc(interrupted_pool, MIB, 64, 0) &&
               !vmmem_exempt_realloc(victim, 2 * MIB) &&
               !vmmem_exempt_release(interrupted_pool, false);
    vmmem_exempt_free(atomic_exchange(&victim, NULL));
}

static void a_signal_handler_never_waits_for_its_own_thread(void) {
    vmmem_allocator *pool = interrupted_pool = new_allocator(VMMEM_POOLED);
    vmmem_stats stats;
    victim = vmmem_exempt_alloc(pool, MIB, 64, 0);
    EXPECT(vmmem_allocator_try_stats(pool, &stats) && stats.live_bytes == MIB);
    signal(SIGALRM, interrupt);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    while (victim)
        OK(vmmem_allocator_check(pool));
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 0}}, NULL);
    EXPECT(declined && stats_of(pool).live_bytes == MIB);
    vmmem_exempt_release(pool, false); /* The next call that can wait does the free. */
    finish(pool);
}

/* ---- Watching ---- */

static atomic_int observations;

/* Reading the counters shows that no lock is held. */
static bool observe_three_times(void *pool) {
    EXPECT(stats_of(pool).allocs > 0);
    return ++observations < 3;
}

static void use_and_await_observations(vmmem_allocator *pool) {
    usleep(10000);
    EXPECT(observations == 0);
    vmmem_exempt_free(vmmem_exempt_alloc(pool, 100 * KIB, 64, 0));
    for (int wait = 0; observations < 3; wait++) {
        EXPECT(wait < 60000);
        usleep(1000);
    }
    usleep(10000);
    EXPECT(observations == 3);
}

static void observing(bool with_fork) {
    vmmem_allocator *pool = new_allocator(VMMEM_POOLED), *naive = new_allocator(VMMEM_NAIVE);
    EXPECT(vmmem_allocator_observe(naive, 1, observe_three_times, pool) == VMMEM_INVALID_ARGUMENT);
    vmmem_allocator_unref(naive);
    EXPECT(vmmem_allocator_observe(pool, 1, NULL, pool) == VMMEM_INVALID_ARGUMENT);
    EXPECT(vmmem_allocator_observe(pool, 0, observe_three_times, pool) == VMMEM_INVALID_ARGUMENT);
    EXPECT(vmmem_allocator_observe(pool, NAN, observe_three_times, pool) == VMMEM_INVALID_ARGUMENT);
    OK(vmmem_allocator_observe(pool, 0.001, observe_three_times, pool));
    EXPECT(vmmem_allocator_observe(pool, 1, observe_three_times, pool) == VMMEM_INVALID_ARGUMENT);
    if (with_fork && fork() == 0) {
        use_and_await_observations(pool);
        _exit(0);
    }
    int status;
    EXPECT(!with_fork || (wait(&status) > 0 && status == 0));
    use_and_await_observations(pool);
    finish(pool);
}

static void expect_events(vmmem_recording *recording, const char *expected) {
    size_t count;
    uint64_t missed;
    const vmmem_event *events = vmmem_recording_events(recording, &count, &missed);
    EXPECT(count == strlen(expected) && !missed);
    for (size_t index = 0; index < count; index++)
        EXPECT((events[index].alignment ? 'a' : 'f') == expected[index]);
}

static void recordings_overlap(void) {
    vmmem_allocator *pool = new_allocator(VMMEM_POOLED);
    vmmem_recording *first, *second;
    void *small;
    OK(vmmem_recording_start(pool, MIB, &first));
    void *exempt = vmmem_exempt_alloc(pool, MIB, 64, 0);
    OK(vmmem_recording_start(pool, MIB, &second));
    OK(vmmem_alloc(pool, 100, 64, 0, NULL, &small));
    vmmem_exempt_free(exempt);
    expect_events(first, "aaf");
    vmmem_recording_end(first);
    OK(vmmem_free(pool, small));
    expect_events(second, "aff");
    vmmem_recording_end(second);
    finish(pool);
}

/* With the argument "fork", it also starts a thread in a forked child, which qemu cannot do. */
int main(int argc, char **argv) {
    a_signal_handler_never_waits_for_its_own_thread();
    the_two_kinds_stay_apart();
    limits_leave_exempt_blocks_out();
    the_pool_works_after_giving_addresses_back();
    recordings_overlap();
    observing(argc > 1 && strcmp(argv[1], "fork") == 0);
    return 0;
}
