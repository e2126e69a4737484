/* Mappings, and the memory behind them. */
#include "support/os.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Older C libraries lack these names; the kernel decides at run time. */
#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif
#ifndef MAP_FIXED_NOREPLACE
#define MAP_FIXED_NOREPLACE 0x100000
#endif
#ifndef MADV_COLD
#define MADV_COLD 20
#endif

#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

size_t os_page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

/* Memray redirects the entry for mmap in each library's table of imports, once the library has
 * loaded. A copy of the entry still reaches a preloaded replacement, such as a sanitizer's. */
static void *(*volatile mmap_at_load)(void *, size_t, int, int, int, off_t);

__attribute__((constructor)) static void remember_mmap(void) { mmap_at_load = mmap; }

void *os_map_unseen(void *address, size_t size, int protection, int flags, int descriptor) {
    return (mmap_at_load ? mmap_at_load : mmap)(address, size, protection, flags, descriptor, 0);
}

/* ---- Address ranges ---- */

void os_advise_huge_pages(uintptr_t address, size_t size, bool huge) {
    madvise((void *)address, size, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

/* Inaccessible until committed, so that mlockall does not fill a whole range. */
static void *map_inaccessible(uintptr_t address, size_t size, int placement) {
    void *mapped = os_map_unseen((void *)address, size, PROT_NONE, ANONYMOUS | placement, -1);
    if (mapped != MAP_FAILED)
        os_advise_huge_pages((uintptr_t)mapped, size, false);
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
    size_t page = os_page_size();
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
        if (result != (void *)from) {
            memcpy((void *)from, result, size);
            munmap(result, size);
        }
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

/* ---- System pages ---- */

bool os_find_resident(uintptr_t address, size_t size, unsigned char *resident) {
    if (mincore((void *)address, size, resident) != 0)
        return false;
    for (size_t index = 0, pages = size / os_page_size(); index < pages; index++)
        resident[index] &= 1;
    return true;
}

bool os_drop(uintptr_t address, size_t size) {
    ASSERT(is_aligned(address | size, os_page_size()));
    return madvise((void *)address, size, MADV_DONTNEED) == 0;
}

/* Dropping part of a huge page lowers RSS, but the kernel keeps the whole page, and charges it to
 * the control group, until memory runs short. This advice, given for a part, splits it at once. */
void os_split_huge_page(uintptr_t address) { madvise((void *)address, os_page_size(), MADV_COLD); }

/* ---- Tables ---- */

void *os_table_create(size_t size) {
    void *table = os_map_unseen(NULL, size, PROT_READ | PROT_WRITE, ANONYMOUS, -1);
    if (table == MAP_FAILED)
        return NULL;
    os_advise_huge_pages((uintptr_t)table, size, false);
    return table;
}

void os_table_destroy(void *table, size_t size) { munmap(table, size); }

void os_table_trim(void *part, size_t size) {
    uintptr_t start = align_up((uintptr_t)part, os_page_size());
    uintptr_t end = align_down((uintptr_t)part + size, os_page_size());
    if (start < end)
        os_drop(start, end - start);
}
