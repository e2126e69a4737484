#include "preload/next_malloc.h"

#include <dlfcn.h>
#include <errno.h>

struct next_malloc next_malloc;

/* Creating a thread calls malloc, so there is only one thread when this first runs. */
bool find_next_malloc(void) {
    static volatile bool searching;
    if (searching)
        return false;
    searching = true;
#define FIND(name) .name = dlsym(RTLD_NEXT, #name)
    next_malloc = (struct next_malloc){
        FIND(malloc),      FIND(free),          FIND(calloc),         FIND(realloc),
        FIND(memalign),    FIND(aligned_alloc), FIND(posix_memalign), FIND(malloc_usable_size),
        FIND(malloc_trim),
    };
    searching = false;
    return true;
}

static bool is_beside_next_malloc(void *function) {
    Dl_info its, theirs;
    return function && dladdr(function, &its) && dladdr((void *)next_malloc.malloc, &theirs) &&
           its.dli_fbase == theirs.dli_fbase;
}

bool next_malloc_knows_sizes(void) {
    return find_next_malloc() && is_beside_next_malloc((void *)next_malloc.malloc_usable_size);
}

/* ---- glibc's threshold for trimming ----
 *
 * glibc gives the free end of its heap back as soon as that exceeds 128 KiB. But when a program
 * frees a large block of up to 32 MiB, glibc raises the threshold to twice that size. With the
 * large blocks in the pool it would never do so, and a program that builds and drops many small
 * objects would fault them in again each time. So glibc is shown such a block, which is never
 * written. Unlike mallopt, this respects any threshold that the user has set. */

/* A block of this size is shown at start-up. zlib, for one, takes four blocks of 64 KiB for each
 * stream, and would otherwise grow and trim the heap for each. */
#define FIRST_SHOWN (512 * KIB)
#define LARGEST_THAT_COUNTS (32 * MIB - 128 * KIB) /* leaves room for a header and rounding */

/* SIZE_MAX if the next malloc is not glibc's. */
static atomic_size_t largest_shown = SIZE_MAX;

static void show_block(size_t nbytes) {
    store_relaxed(&largest_shown, nbytes);
    next_malloc.free(next_malloc.malloc(nbytes));
}

__attribute__((constructor)) static void recognise_glibc(void) {
    int former_errno = errno;
    if (find_next_malloc() && is_beside_next_malloc(dlsym(RTLD_NEXT, "gnu_get_libc_version")))
        show_block(FIRST_SHOWN);
    errno = former_errno;
}

void next_malloc_note_large_free(size_t nbytes) {
    if (likely(nbytes <= load_relaxed(&largest_shown) || nbytes > LARGEST_THAT_COUNTS))
        return;
    /* A little more, so that slowly growing blocks do not each come here. */
    show_block(min_size(nbytes + nbytes / 8, LARGEST_THAT_COUNTS));
}
