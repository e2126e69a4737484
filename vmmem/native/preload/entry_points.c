/* libvmmem_malloc: malloc and its family, for LD_PRELOAD. A request above SMALL_MAX goes to the
 * manager's CPU pool. The next malloc gets every other, and any that the pool does not serve. That
 * includes the invalid ones, so the errors are exactly those that the program would otherwise get.
 */
#include <errno.h>
#include <malloc.h>
#include <unistd.h>

#include "preload/large_blocks.h"
#include "preload/next_call.h"
#include "preload/next_malloc.h"
#include "support/code_range.h"

/* Leaves the calling entry point with a block of the pool's, if that serves the request. */
#define RETURN_IF_POOLED(nbytes, alignment, flags)                                                 \
    do {                                                                                           \
        void *large;                                                                               \
        if (unlikely((nbytes) > SMALL_MAX) &&                                                      \
            (large = large_alloc(nbytes, alignment, flags, CALLER)))                               \
            return large;                                                                          \
    } while (0)

EXPORT void *malloc(size_t nbytes) {
    RETURN_IF_POOLED(nbytes, 1, 0);
    return call_next_or(NULL, malloc, nbytes);
}

/* This is apart so that the usual way through free needs no stack frame. */
static NOINLINE void free_either_kind(void *ptr) {
    if (vmmem_exempt_size(ptr))
        large_free(ptr);
    else
        call_next_or((void)0, free, ptr);
}

EXPORT void free(void *ptr) {
    if (unlikely(may_be_large(ptr) || !next_malloc.free))
        free_either_kind(ptr);
    else
        next_malloc.free(ptr);
}

EXPORT void *calloc(size_t count, size_t size) {
    size_t nbytes;
    if (!__builtin_mul_overflow(count, size, &nbytes))
        RETURN_IF_POOLED(nbytes, 1, VMMEM_ZERO);
    return call_next_or(NULL, calloc, count, size);
}

EXPORT void *realloc(void *ptr, size_t nbytes) {
    if (unlikely(may_be_large(ptr)) && vmmem_exempt_size(ptr)) {
        if (nbytes)
            return large_realloc(ptr, nbytes);
        large_free(ptr); /* as glibc does */
        return NULL;
    }
    void *moved;
    if (!ptr)
        RETURN_IF_POOLED(nbytes, 1, 0);
    else if (unlikely(nbytes > SMALL_MAX) && (moved = large_from_small(ptr, nbytes, CALLER)))
        return moved;
    return call_next_or(NULL, realloc, ptr, nbytes);
}

EXPORT void *memalign(size_t alignment, size_t nbytes) {
    RETURN_IF_POOLED(nbytes, alignment, 0);
    return call_next_or(NULL, memalign, alignment, nbytes);
}

EXPORT void *aligned_alloc(size_t alignment, size_t nbytes) {
    RETURN_IF_POOLED(nbytes, alignment, 0);
    return call_next_or(NULL, aligned_alloc, alignment, nbytes);
}

EXPORT int posix_memalign(void **ptr, size_t alignment, size_t nbytes) {
    bool suits_pool = nbytes > SMALL_MAX && alignment >= sizeof(void *);
    void *large = suits_pool ? large_alloc(nbytes, alignment, 0, CALLER) : NULL;
    if (!large)
        return call_next_or(ENOMEM, posix_memalign, ptr, alignment, nbytes);
    *ptr = large;
    return 0;
}

EXPORT size_t malloc_usable_size(void *ptr) {
    size_t nbytes = vmmem_exempt_size(ptr);
    return nbytes ? nbytes : call_next_or(0, malloc_usable_size, ptr);
}

EXPORT int malloc_trim(size_t pad) {
    bool released = large_trim();
    return call_next_or(0, malloc_trim, pad) || released;
}

/* ---- Variants ----
 *
 * They call the functions above by their public names. A program that defines its own malloc and
 * free, but not these, then still gets blocks that its free understands. */

static void *fail_with_no_memory(void) {
    errno = ENOMEM;
    return NULL;
}

EXPORT void *reallocarray(void *ptr, size_t count, size_t size) {
    size_t nbytes;
    return __builtin_mul_overflow(count, size, &nbytes) ? fail_with_no_memory()
                                                        : realloc(ptr, nbytes);
}

EXPORT void *valloc(size_t nbytes) { return memalign((size_t)getpagesize(), nbytes); }

EXPORT void *pvalloc(size_t nbytes) {
    size_t rounded = align_up(nbytes, (size_t)getpagesize());
    return rounded < nbytes ? fail_with_no_memory() : valloc(rounded);
}

/* If the next malloc's versions of these were used, they would be given the pool's blocks. The last
 * is jemalloc's, which BoringSSL calls for a block from malloc whenever the process has it. */

EXPORT void cfree(void *ptr) { free(ptr); }

EXPORT void free_sized(void *ptr, size_t nbytes) { (void)nbytes, free(ptr); }

EXPORT void free_aligned_sized(void *ptr, size_t alignment, size_t nbytes) {
    (void)alignment, (void)nbytes, free(ptr);
}

EXPORT void sdallocx(void *ptr, size_t nbytes, int flags);
DECLARE_NEXT(sdallocx)

/* A block from jemalloc's own mallocx must go back to it, even if it is not the next malloc. */
void sdallocx(void *ptr, size_t nbytes, int flags) {
    if (next_sdallocx && !vmmem_exempt_size(ptr))
        next_sdallocx(ptr, nbytes, flags);
    else
        free(ptr);
}
