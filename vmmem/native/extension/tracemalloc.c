/* Tells Python's tracemalloc of the host memory that vmmem's own objects hold, as NumPy does for
 * its arrays. A block keeps its address as it passes between an array, a storage and a buffer, so
 * it is reported only when it is allocated, resized and freed. */
#include <dlfcn.h>

#include "extension.h"

enum { NOT_TRACING = -2 };

/* These are not in the stable ABI, though every Python that vmmem runs on has them. */
static int (*track)(unsigned domain, uintptr_t ptr, size_t nbytes);
static int (*untrack)(unsigned domain, uintptr_t ptr);

atomic_bool tracemalloc_was_on;

void find_tracemalloc(void) {
    untrack = dlsym(RTLD_DEFAULT, "PyTraceMalloc_Untrack");
    track = untrack ? dlsym(RTLD_DEFAULT, "PyTraceMalloc_Track") : NULL;
}

void tracemalloc_add(const Allocator *allocator, const void *data, size_t nbytes) {
    if (allocator->is_on_host && track &&
        unlikely(track(TRACEMALLOC_DOMAIN, (uintptr_t)data, nbytes) != NOT_TRACING))
        store_relaxed(&tracemalloc_was_on, true);
}

void tracemalloc_remove_now(const void *data) {
    if (Py_IsInitialized())
        untrack(TRACEMALLOC_DOMAIN, (uintptr_t)data);
}

void unref_block(vmmem_block *block) {
    if (unlikely(load_relaxed(&tracemalloc_was_on)) && block && vmmem_block_allocator(block) &&
        vmmem_block_use_count(block) == 1)
        tracemalloc_remove_now(vmmem_block_data(block));
    vmmem_block_unref(block);
}
