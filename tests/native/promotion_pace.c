/* Reuses 64 dense pages twice, a minute apart, and prints how many have been promoted after each.
 * The clock is made up: it moves only when a page is promoted, by the microseconds in argv[1]. */
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "expect.h"

#define PAGE ((size_t)2 << 20)

enum { PAGES = 64, MILLION = 1000 * 1000 };

static long microseconds = MILLION, cost;
static size_t promoted;

int clock_gettime(clockid_t clock, struct timespec *now) {
    (void)clock;
    *now = (struct timespec){microseconds / MILLION, microseconds % MILLION * 1000};
    return 0;
}

int madvise(void *address, size_t nbytes, int advice) {
    if (advice != MADV_HUGEPAGE)
        return (int)syscall(SYS_madvise, address, nbytes, advice);
    promoted += nbytes / PAGE;
    microseconds += cost;
    return 0;
}

static void write_all_pages(vmmem_allocator *pool) {
    void *block;
    OK(vmmem_alloc(pool, PAGES * PAGE, 4096, 0, NULL, &block));
    memset(block, 1, PAGES * PAGE);
    OK(vmmem_free(pool, block));
}

int main(int argc, char **argv) {
    EXPECT(argc == 2);
    cost = atol(argv[1]);
    vmmem_allocator *pool;
    OK(vmmem_manager_get_or_create(CPU, VMMEM_POOLED, &pool));
    OK(vmmem_allocator_set_decay(pool, VMMEM_NO_DECAY));
    write_all_pages(pool);
    for (int turn = 0; turn < 2; turn++) {
        write_all_pages(pool);
        printf("%zu\n", promoted);
        microseconds += 60 * MILLION;
    }
    return 0;
}
