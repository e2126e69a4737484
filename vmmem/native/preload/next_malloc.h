/* The next malloc: the one that the program would use without this library. It is glibc's, unless
 * another, such as tcmalloc, is preloaded after ours or linked to the program. */
#pragma once

#include "support/base.h"

struct next_malloc {
    void *(*malloc)(size_t nbytes);
    void (*free)(void *ptr);
    void *(*calloc)(size_t count, size_t size);
    void *(*realloc)(void *ptr, size_t nbytes);
    void *(*memalign)(size_t alignment, size_t nbytes);
    void *(*aligned_alloc)(size_t alignment, size_t nbytes);
    int (*posix_memalign)(void **ptr, size_t alignment, size_t nbytes);
    size_t (*malloc_usable_size)(void *ptr);
    int (*malloc_trim)(size_t pad);
};

extern __attribute__((visibility("hidden"))) struct next_malloc next_malloc;

/* Other libraries' constructors call malloc before ours has run, so the first call fills in the
 * table. Returns false for a call that the search itself makes, which must then fail. */
__attribute__((cold)) bool find_next_malloc(void);

#define call_next_or(failure, name, ...)                                                           \
    (likely(next_malloc.name) || find_next_malloc() ? next_malloc.name(__VA_ARGS__) : (failure))

/* A replacement need not define malloc_usable_size, and glibc's would misread its blocks. */
bool next_malloc_knows_sizes(void);

/* Tells the next malloc that the program has freed a large block, which it did not get to see. It
 * may change errno. */
void next_malloc_note_large_free(size_t nbytes);
