/* Preloaded, this makes page moves fail in the ways that kernels, and hooks on mremap, do. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* What another thread mapped in the hole that a failed move left. */
void *stranger;
/* Where a move went instead of its destination. */
void *stray;
int refusals;

static int is_one_mapping(char *start, size_t size) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512], *low, *high;
    int found = 0;
    while (!found && fgets(line, sizeof line, maps))
        found = sscanf(line, "%p-%p", &low, &high) == 2 && low <= start && start + size <= high;
    fclose(maps);
    return found;
}

void *mremap(void *from, size_t old_size, size_t size, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    void *to = flags & MREMAP_FIXED ? va_arg(rest, void *) : NULL;
    va_end(rest);
    const char *mode = getenv("MREMAP_FAILURE");
    int across = strcmp(mode, "across") == 0;
    static int moves;
    const char *successes = getenv("MREMAP_SUCCESSES");
    if (!(flags & MREMAP_DONTUNMAP) || (across && is_one_mapping(from, old_size)) ||
        (successes && moves++ < atoi(successes)))
        return (void *)syscall(SYS_mremap, from, old_size, size, flags, to);

    refusals++;
    if (strcmp(mode, "elsewhere") ==
        0) { /* as if some other value were taken for the destination */
        stray = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        return (void *)syscall(SYS_mremap, from, old_size, size, flags, stray);
    }
    if (across || strcmp(mode, "unmaps") == 0 || strcmp(mode, "stranger") == 0)
        munmap(to, size);
    if (strcmp(mode, "stranger") == 0) {
        stranger =
            mmap(to, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
        memset(stranger, 0x5a, size);
    }
    errno = strcmp(mode, "unsupported") == 0 ? EINVAL : across ? EFAULT : ENOMEM;
    return MAP_FAILED;
}
