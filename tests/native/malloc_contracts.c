/* What each function of the malloc family promises, on both sides of the size that the pool takes.
 * Usage: malloc_contracts SCENARIO */
#include <errno.h>
#include <malloc.h>

#include "preloaded.h"

/* glibc 2.36 does not have these for new programs. */
__attribute__((weak)) void cfree(void *), free_sized(void *, size_t),
    free_aligned_sized(void *, size_t, size_t), sdallocx(void *, size_t, int);

static const size_t SIZES[] = {1, 5000, SMALL_MAX, SMALL_MAX + 1, 900 * KIB, MIB, 5 * MIB + 3};

/* These are volatile, so that the compiler does not warn of the calls that use them. */
static volatile size_t too_large = SIZE_MAX - 100, half_of_all = SIZE_MAX / 2 + 1;

static void check_new_block(void *block, size_t nbytes, size_t alignment) {
    EXPECT(block && (uintptr_t)block % alignment == 0);
    EXPECT(is_pooled(block) == (nbytes > SMALL_MAX));
    EXPECT(malloc_usable_size(block) >= nbytes);
    memset(block, 0xab, malloc_usable_size(block));
}

static void check_and_free(void *block, size_t nbytes, size_t alignment) {
    check_new_block(block, nbytes, alignment);
    free(block);
}

static void expect_everything_freed(void) {
    EXPECT(stats_of(the_pool()).allocs > 0 && stats_of(the_pool()).live_bytes == 0);
    OK(vmmem_allocator_check(the_pool()));
}

static void every_function(void) {
    size_t page = (size_t)getpagesize();
    for (const size_t *size = SIZES; size < SIZES + COUNT(SIZES); size++) {
        size_t usual = *size >= 16 ? 16 : 1;
        check_and_free(malloc(*size), *size, usual);
        check_and_free(calloc(*size, 1), *size, usual);
        check_and_free(calloc(3, *size), 3 * *size, usual);
        check_and_free(realloc(NULL, *size), *size, usual);
        check_and_free(reallocarray(NULL, 2, *size), 2 * *size, usual);
        check_and_free(valloc(*size), *size, page);
        check_and_free(pvalloc(*size), (*size + page - 1) / page * page, page);
        cfree(malloc(*size));
        free_sized(malloc(*size), *size);
        free_aligned_sized(aligned_alloc(256, *size), 256, *size);
        sdallocx(malloc(*size), *size, 0);
    }
    char *text = filled(MIB, 'x');
    text[MIB - 1] = '\0';
    check_and_free(strdup(text), MIB, 16); /* The C library's own requests come to us too. */
    free(text);
    expect_everything_freed();
}

static void alignments(void) {
    for (size_t alignment = sizeof(void *); alignment <= 64 * MIB; alignment *= 2)
        for (size_t size = 100; size < 2 * MIB; size *= 120) {
            void *blocks[3] = {memalign(alignment, size + SMALL_MAX),
                               aligned_alloc(alignment, size + SMALL_MAX)};
            EXPECT(posix_memalign(&blocks[2], alignment, size) == 0);
            check_and_free(blocks[0], size + SMALL_MAX, alignment);
            check_and_free(blocks[1], size + SMALL_MAX, alignment);
            check_and_free(blocks[2], size, alignment);
        }
    expect_everything_freed();
}

#define SHOW(call)                                                                                 \
    do {                                                                                           \
        errno = 0;                                                                                 \
        void *block = call;                                                                        \
        printf("%s: %s, errno %d\n", #call, block ? "a block" : "NULL", block ? 0 : errno);        \
        free(block);                                                                               \
    } while (0)

/* Allocators differ here, so the test compares the output with that of a run without ours. */
static void odd_requests(void) {
    static const size_t odd_alignments[] = {0, 1, 4, 24, 4097, (size_t)1 << 62};
    for (size_t index = 0; index < COUNT(odd_alignments); index++) {
        size_t alignment = odd_alignments[index];
        void *untouched = &alignment;
        int error = posix_memalign(&untouched, alignment, MIB);
        printf("alignment %zu: %d, %s\n", alignment, error,
               untouched == &alignment ? "untouched" : "written");
        SHOW(memalign(alignment, MIB));
        SHOW(aligned_alloc(alignment, MIB));
    }
    SHOW(malloc(0));
    SHOW(calloc(0, MIB));
    SHOW(calloc(MIB, 0));
    SHOW(memalign(MIB, 0));
    SHOW(realloc(NULL, 0));
    SHOW(realloc(malloc(100), 0));
    SHOW(realloc(malloc(MIB), 0));
    SHOW(reallocarray(malloc(MIB), 0, 8));
    SHOW(malloc(half_of_all));
    SHOW(memalign(4096, too_large));
    printf("%zu\n", malloc_usable_size(NULL));
}

/* jemalloc's own realloc and memalign leave errno alone when they fail. */
#define EXPECT_NO_MEMORY(call) EXPECT((errno = 0, !(call) && (errno == ENOMEM || mallctl)))
__attribute__((weak)) int mallctl(const char *, void *, size_t *, void *, size_t);

static void overflow(void) {
    void *block;
    EXPECT_NO_MEMORY(malloc(too_large));
    EXPECT_NO_MEMORY(valloc(too_large));
    EXPECT_NO_MEMORY(pvalloc(too_large));
    EXPECT(posix_memalign(&block, 64, too_large) == ENOMEM);
    /* These products wrap round to a size that the pool would take. */
    EXPECT_NO_MEMORY(reallocarray(NULL, half_of_all + MIB, 2));
    EXPECT(!calloc(half_of_all + MIB, 2));
    EXPECT(stats_of(the_pool()).allocs == 0);
}

/* The pool's system calls fail as a matter of course, as when it looks for a control group. */
static void errno_is_kept(void) {
    errno = EDOM;
    void *blocks[] = {malloc(8 * MIB), calloc(8, MIB), memalign(MIB, 8 * MIB), malloc(8 * MIB)};
    free(memset(blocks[1], 1, 8 * MIB));
    blocks[1] = calloc(12, MIB);
    blocks[0] = realloc(blocks[0], 40 * MIB);
    for (size_t index = 0; index < COUNT(blocks); index++) {
        EXPECT(is_pooled(blocks[index]));
        free(blocks[index]);
    }
    free(NULL);
    EXPECT(errno == EDOM);
}

static void calloc_on_used_memory(void) {
    static const size_t sizes[] = {SMALL_MAX + 1, 300 * KIB, 3 * MIB + 5, 33 * MIB};
    for (size_t index = 0; index < COUNT(sizes); index++)
        for (int round = 0; round < 3; round++) {
            char *dirty = filled(sizes[index], 0xff);
            free(dirty);
            char *clean = calloc(1, sizes[index]);
            EXPECT(clean == dirty && is_pooled(clean) && holds(clean, sizes[index], 0));
            free(clean);
        }
}

/* A block that was copied to the wrong place would not match this. */
static char pattern(size_t offset) { return (char)(offset % 251); }

static void realloc_between_all_sizes(void) {
    char *expected = malloc(6 * MIB);
    for (size_t offset = 0; offset < 6 * MIB; offset++)
        expected[offset] = pattern(offset);
    for (const size_t *from = SIZES; from < SIZES + COUNT(SIZES); from++)
        for (const size_t *to = SIZES; to < SIZES + COUNT(SIZES); to++) {
            char *block = memcpy(malloc(*from), expected, *from), *neighbour = filled(*from, 9);
            block = realloc(block, *to);
            EXPECT(block && !memcmp(block, expected, *from < *to ? *from : *to));
            check_and_free(block, *to, 1);
            EXPECT(holds(neighbour, *from, 9));
            free(neighbour);
        }
    /* A program may use all of the usable size, and realloc must keep that too. */
    char *block = malloc(1001);
    size_t usable = malloc_usable_size(block);
    block = realloc(memcpy(block, expected, usable), MIB);
    EXPECT(!memcmp(block, expected, usable));
    EXPECT(!realloc(block, 0));
    free(expected);
    expect_everything_freed();
}

static void failed_realloc_keeps_the_block(void) {
    for (const size_t *size = SIZES; size < SIZES + COUNT(SIZES); size++) {
        char *volatile block = filled(*size, 5);
        EXPECT_NO_MEMORY(realloc(block, too_large));
        EXPECT_NO_MEMORY(realloc(block, half_of_all / 4));
        EXPECT_NO_MEMORY(reallocarray(block, half_of_all + MIB, 2));
        EXPECT(holds(block, *size, 5));
        check_and_free(block, *size, 1);
    }
    expect_everything_freed();
}

static void trim(void) {
    char *kept = filled(3 * MIB, 1);
    free(filled(40 * MIB, 2));
    size_t resident_kib = process_status("VmRSS:");
    EXPECT(malloc_trim(0) == 1);
    EXPECT(stats_of(the_pool()).reserved_bytes == 4 * MIB && holds(kept, 3 * MIB, 1));
    EXPECT(process_status("VmRSS:") < resident_kib - 30 * KIB);
}

/* For a run in which the pool takes no request. */
static void the_next_malloc_serves(void) {
    EXPECT(!use_a_large_block());
    void *aligned = aligned_alloc(MIB, 8 * MIB), *grown = realloc(filled(100, 3), 8 * MIB);
    EXPECT(aligned && !is_pooled(aligned) && grown && !is_pooled(grown) && holds(grown, 100, 3));
    free(aligned);
    free(grown);
    malloc_trim(0);
}

int main(int argc, char **argv) {
    (void)argc;
    static const struct scenario scenarios[] = {
        SCENARIO(every_function),
        SCENARIO(alignments),
        SCENARIO(odd_requests),
        SCENARIO(overflow),
        SCENARIO(errno_is_kept),
        SCENARIO(calloc_on_used_memory),
        SCENARIO(realloc_between_all_sizes),
        SCENARIO(failed_realloc_keeps_the_block),
        SCENARIO(trim),
        SCENARIO(the_next_malloc_serves),
    };
    return run_scenario(scenarios, COUNT(scenarios), argv);
}
