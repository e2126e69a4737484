/* A library that malloc_moments.c loads. It makes large requests while the loader holds its lock,
 * and has so much thread-local data that the loader makes one for it. */
#include "preloaded.h"

static _Thread_local char scratch[MIB];
static char *kept;

__attribute__((constructor)) static void load(void) {
    EXPECT(use_a_large_block());
    free(filled(8 * MIB, 1)); /* which starts the decay thread */
    kept = filled(MIB, 2);
}

__attribute__((destructor)) static void unload(void) {
    EXPECT(holds(kept, MIB, 2) && use_a_large_block());
    free(kept);
}

void *use_scratch(void *unused) {
    EXPECT(holds(scratch, MIB, 0) && !is_pooled(scratch));
    memset(scratch, 1, MIB);
    return unused;
}
