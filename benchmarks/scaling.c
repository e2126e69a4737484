/* Workloads for vmmem alone, whose time should not depend on a count or on a limit. A run prints
 * one line of JSON, as those of workloads.c do. Usage: scaling WORK NUMBER */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <vmmem.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

enum { THREADS = 8 };

static const vmmem_device CPU = {VMMEM_CPU, 0};

static void must(vmmem_status status) {
    if (status != VMMEM_OK) {
        fprintf(stderr, "%s\n", vmmem_last_error());
        exit(1);
    }
}

static double now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

static void *take(vmmem_allocator *pool, size_t nbytes) {
    void *ptr;
    must(vmmem_alloc(pool, nbytes, 64, 0, NULL, &ptr));
    return ptr;
}

/* ---- Small blocks of random sizes, under a limit ---- */

enum { LIMIT_ROUNDS = 100000 };

static void *cycle_sizes(void *pool) {
    unsigned seed = (unsigned)(uintptr_t)&seed;
    for (int round = 0; round < LIMIT_ROUNDS; round++) {
        char *ptr = take(pool, 1 + (size_t)rand_r(&seed) % (63 * KIB));
        *ptr = 1;
        must(vmmem_free(pool, ptr));
    }
    return NULL;
}

static double under_limit(size_t limit_mib, int threads) {
    vmmem_allocator *pool;
    pthread_t ids[THREADS];
    must(vmmem_allocator_create(CPU, VMMEM_POOLED, &pool));
    must(vmmem_allocator_set_limit(pool, limit_mib * MIB));
    double start = now_ns();
    for (int index = 0; index < threads; index++)
        if (pthread_create(&ids[index], NULL, cycle_sizes, pool) != 0)
            abort();
    for (int index = 0; index < threads; index++)
        pthread_join(ids[index], NULL);
    return (now_ns() - start) / LIMIT_ROUNDS / threads;
}

/* ---- Many segments ---- */

static vmmem_status next_addresses(void *next, vmmem_device device, size_t nbytes, size_t alignment,
                                   void *stream, void **ptr) {
    (void)device, (void)alignment, (void)stream;
    *ptr = *(void **)next;
    *(char **)next += nbytes;
    return VMMEM_OK;
}

static void forget(void *next, vmmem_device device, void *ptr, size_t nbytes, void *stream) {
    (void)next, (void)device, (void)ptr, (void)nbytes, (void)stream;
}

/* Each segment is left half used, so the pool stays over its cache limit of 0. */
static double with_segments(size_t count, bool only_ask) {
    enum { ROUNDS = 20000 };
    static uintptr_t next = 1 << 30;
    vmmem_backend table = {VMMEM_BACKEND_VERSION, &next, next_addresses, forget, 0, 0, 0, 0, 0, 0};
    vmmem_allocator *pool;
    must(vmmem_allocator_create_with_backend((vmmem_device){12, 0}, VMMEM_POOLED, &table, &pool));
    void **halves = malloc(2 * count * sizeof *halves);
    for (size_t index = 0; index < 2 * count; index++)
        halves[index] = take(pool, MIB - 4 * KIB);
    for (size_t index = 1; index < 2 * count; index += 2)
        must(vmmem_free(pool, halves[index]));
    vmmem_allocator_resize_cache(pool, 0);
    double start = now_ns();
    for (int round = 0; round < ROUNDS; round++) {
        if (!only_ask)
            must(vmmem_free(pool, take(pool, 128 * KIB)));
        else if (!vmmem_allocator_owns(pool, halves[2 * ((size_t)round % count)]))
            abort();
    }
    return (now_ns() - start) / ROUNDS;
}

/* ---- Many pools, used in turn ---- */

/* Using only a few of them separates the cost of finding a pool's thread cache from that of the
 * processor's cache misses, which any allocator with so much state would have. */
static double among_pools(size_t count, size_t used) {
    enum { ROUNDS = 40000 };
    vmmem_allocator **pools = malloc(count * sizeof *pools);
    for (size_t index = 0; index < count; index++) {
        must(vmmem_allocator_create(CPU, VMMEM_POOLED, &pools[index]));
        must(vmmem_free(pools[index], take(pools[index], 256)));
    }
    double start = now_ns();
    for (size_t round = 0; round < ROUNDS; round++) {
        vmmem_allocator *pool = pools[round % used * (count / used)];
        must(vmmem_free(pool, take(pool, 256)));
    }
    return (now_ns() - start) / ROUNDS;
}

static double run(const char *work, size_t number) {
    if (strcmp(work, "limit") == 0)
        return under_limit(number, 1);
    if (strcmp(work, "limit-threads") == 0)
        return under_limit(number, THREADS);
    if (strcmp(work, "segments") == 0 || strcmp(work, "owns") == 0)
        return with_segments(number, strcmp(work, "owns") == 0);
    if (strcmp(work, "pools") == 0)
        return among_pools(number, number);
    if (strcmp(work, "some-pools") == 0)
        return among_pools(number, number < 40 ? number : 40);
    fprintf(stderr,
            "usage: limit MIB | limit-threads MIB | segments N | owns N | [some-]pools N\n");
    exit(2);
}

int main(int argc, char **argv) {
    double ns = argc == 3 ? run(argv[1], strtoull(argv[2], NULL, 10)) : run("", 0);
    Dl_info library;
    if (!dladdr(dlsym(RTLD_DEFAULT, "vmmem_alloc"), &library))
        abort();
    printf("{\"ns\": %.3f, \"library\": \"%s\"}\n", ns, library.dli_fname);
    return 0;
}
