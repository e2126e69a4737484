#include "preload/next_malloc.h"

#include <dlfcn.h>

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

bool next_malloc_knows_sizes(void) {
    Dl_info allocating, measuring;
    return find_next_malloc() && dladdr((void *)next_malloc.malloc, &allocating) &&
           dladdr((void *)next_malloc.malloc_usable_size, &measuring) &&
           allocating.dli_fbase == measuring.dli_fbase;
}
