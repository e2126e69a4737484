#include "support/os.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/membarrier.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "support/cgroup.h"

/* Older C libraries lack these names; the kernel decides at run time. */
#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif
#ifndef MAP_FIXED_NOREPLACE
#define MAP_FIXED_NOREPLACE 0x100000
#endif

#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

static size_t system_page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

/* ---- Address ranges ---- */

static bool huge_pages_wanted;

__attribute__((constructor)) static void read_huge_page_switch(void) {
    const char *setting = getenv("VMMEM_HUGE_PAGES");
    huge_pages_wanted = !setting || strcmp(setting, "0") != 0;
}

/* Inaccessible until committed, so that mlockall does not fill a whole range. */
static void *map_inaccessible(uintptr_t address, size_t size, int placement) {
    void *mapped = mmap((void *)address, size, PROT_NONE, ANONYMOUS | placement, -1, 0);
    if (mapped != MAP_FAILED)
        madvise(mapped, size, huge_pages_wanted ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    return mapped;
}

uintptr_t os_alloc_addresses(size_t size, size_t alignment) {
    void *mapped = map_inaccessible(0, size + alignment, 0);
    if (mapped == MAP_FAILED)
        return 0;
    uintptr_t start = align_up((uintptr_t)mapped, alignment);
    size_t before = start - (uintptr_t)mapped;
    if (before)
        munmap(mapped, before);
    munmap((void *)(start + size), alignment - before);
    return start;
}

void os_free_addresses(uintptr_t address, size_t size) { munmap((void *)address, size); }

bool os_commit(uintptr_t address, size_t size) {
    return mprotect((void *)address, size, PROT_READ | PROT_WRITE) == 0;
}

/* Maps addresses again after a failed call unmapped them. False if anything is there. */
static bool map_again(uintptr_t address, size_t size) {
    void *mapped = map_inaccessible(address, size, MAP_FIXED_NOREPLACE);
    if (mapped != MAP_FAILED && mapped != (void *)address) {
        munmap(mapped, size); /* before Linux 4.17 the address is only a hint */
        errno = EEXIST;
    }
    return mapped == (void *)address;
}

enum os_result os_discard(uintptr_t address, size_t size) {
    /* Unlike MADV_DONTNEED, a fresh mapping works on locked memory and merges moved pages. */
    if (map_inaccessible(address, size, MAP_FIXED) != MAP_FAILED || map_again(address, size))
        return OS_DONE;
    if (madvise((void *)address, size, MADV_DONTNEED) == 0)
        return OS_DONE_IN_PLACE;
    return msync((void *)address, size, MS_ASYNC) == 0 ? OS_REFUSED : OS_LOST;
}

static bool is_locked(uintptr_t address, size_t size) {
    return msync((void *)address, size, MS_ASYNC | MS_INVALIDATE) != 0 && errno == EBUSY;
}

enum { MOVE_FLAGS = MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP };

/* Some libraries replace mremap, to watch the process's memory. UCX 1.13 does, and drops the fifth
 * argument, which is the destination. Moves still go through the replacement, because such a
 * library must hear of them. */
static const char BROKEN_BY_HOOK[] =
    "a loaded library replaces mremap and breaks it, as UCX 1.13 does";

/* Tries a move on memory of its own, past any replacement of mremap. */
static bool kernel_can_move(void) {
    size_t page = system_page_size();
    char *pages = os_table_create(2 * page);
    if (!pages)
        return false;
    bool moved = syscall(SYS_mremap, pages, page, page, MOVE_FLAGS, pages + page) != -1;
    os_table_destroy(pages, 2 * page);
    return moved;
}

enum os_result os_move(uintptr_t from, uintptr_t to, size_t size, const char **why) {
    /* MREMAP_DONTUNMAP would unlock the source's whole mapping, live neighbours included. */
    if (is_locked(from, size)) {
        *why = "the memory is locked, as by mlockall";
        return OS_REFUSED;
    }
    void *result = mremap((void *)from, size, size, MOVE_FLAGS, (void *)to);
    if (result == (void *)to)
        return OS_DONE;
    if (result != MAP_FAILED) {
        /* The memory went to some other address, where nothing would ever free it. */
        if (result != (void *)from)
            munmap(result, size);
        *why = BROKEN_BY_HOOK;
        return OS_UNSUPPORTED;
    }

    bool unsupported = errno == EINVAL || errno == ENOSYS || errno == EPERM;
    bool was_unmapped = map_again(to, size), is_mapped = !was_unmapped && errno == EEXIST;
    *why = !unsupported        ? "the last mremap failed, perhaps for lack of memory or of mappings"
           : kernel_can_move() ? BROKEN_BY_HOOK
                               : "the system refuses MREMAP_DONTUNMAP, which needs Linux 5.7";
    if (was_unmapped)
        return unsupported ? OS_UNSUPPORTED : OS_REFUSED;
    /* A call refused outright touched nothing. After any other failure, a mapping at the
     * destination may be one that another thread has just made there. */
    return unsupported && is_mapped ? OS_UNSUPPORTED : OS_LOST;
}

bool os_share_with_children(uintptr_t address, size_t size, bool share) {
    if (madvise((void *)address, size, share ? MADV_KEEPONFORK : MADV_WIPEONFORK) == 0)
        return true;
    return share && errno == EINVAL; /* a kernel that cannot withhold shares everything */
}

/* ---- Tables ---- */

void *os_table_create(size_t size) {
    void *table = mmap(NULL, size, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0);
    if (table == MAP_FAILED)
        return NULL;
    madvise(table, size, MADV_NOHUGEPAGE);
    return table;
}

void os_table_destroy(void *table, size_t size) { munmap(table, size); }

void os_table_trim(void *part, size_t size) {
    uintptr_t start = align_up((uintptr_t)part, system_page_size());
    uintptr_t end = align_down((uintptr_t)part + size, system_page_size());
    if (start < end)
        madvise((void *)start, end - start, MADV_DONTNEED);
}

/* ---- Limits ---- */

static bool read_text(const char *path, char *text, size_t capacity) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return false;
    ssize_t length = read(file, text, capacity - 1);
    close(file);
    text[length > 0 ? length : 0] = '\0';
    return length > 0;
}

static size_t read_number(const char *path, size_t fallback) {
    char text[64], *end;
    if (!read_text(path, text, sizeof text))
        return fallback;
    size_t number = strtoull(text, &end, 10);
    return end == text ? fallback : number;
}

size_t os_memory_size(void) {
    return min_size((size_t)sysconf(_SC_PHYS_PAGES) * system_page_size(), cgroup_memory_limit(""));
}

size_t os_addresses_left(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
        return SIZE_MAX;
    return saturating_sub(limit.rlim_cur, read_number("/proc/self/statm", 0) * system_page_size());
}

size_t os_max_mappings(void) { return read_number("/proc/sys/vm/max_map_count", 65530); }

/* ---- Threads ---- */

static long membarrier(int command) { return syscall(SYS_membarrier, command, 0, 0); }

bool os_has_global_barrier(void) {
    long commands = membarrier(MEMBARRIER_CMD_QUERY);
    return commands > 0 && (commands & MEMBARRIER_CMD_PRIVATE_EXPEDITED);
}

void os_global_barrier(void) {
    if (membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED) == 0)
        return;
    /* Registering takes milliseconds, so it waits until a barrier is first needed. */
    if (membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) == 0 &&
        membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED) == 0)
        return;
    /* A sandbox has since forbidden the call. Sleep instead, for far longer than any processor
     * takes to make its earlier writes visible. */
    struct timespec wait = {.tv_nsec = 20 * 1000 * 1000};
    while (nanosleep(&wait, &wait) != 0 && errno == EINTR)
        continue;
}
