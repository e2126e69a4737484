/* A program may make a part of a large block a guard page, lock it, or keep it from its children,
 * and then free it as it is. glibc forgives that, because it unmaps such a block. The pool would
 * pass the settings on to the next block at those addresses, so they must be undone.
 *
 * Undoing them at every free would cost several system calls. So the calls that make them are
 * watched, and mark the addresses in a table. Marking takes no lock, because mprotect is called
 * from signal handlers. Addresses far apart share a mark, and none is ever cleared; a needless mark
 * only makes a free slower. */
#include "preload/page_settings.h"

#include <sys/mman.h>

#include "preload/next_call.h"
#include "support/code_range.h"
#include "support/os.h"
#include "vmmem.h"

DECLARE_NEXT(mprotect)
DECLARE_NEXT(madvise)
DECLARE_NEXT(mlock)
DECLARE_NEXT(mlock2)

/* ---- The marks ---- */

enum setting { PROTECTED = 1, LOCKED = 2, ADVISED = 4 };

/* A mark covers one huge page, and holds the settings that were made in it. */
enum { MARKS = 1 << 16 };
static _Atomic unsigned char marks[MARKS];
static atomic_bool any_marks;

static size_t count_marks(const void *address, size_t nbytes) {
    size_t last = (uintptr_t)address % OS_HUGE_PAGE + saturating_sub(nbytes, 1);
    return min_size(last / OS_HUGE_PAGE + 1, MARKS);
}

static _Atomic unsigned char *nth_mark(const void *address, size_t nth) {
    return &marks[((uintptr_t)address / OS_HUGE_PAGE + nth) % MARKS];
}

static void note_setting(const void *address, size_t nbytes, enum setting setting) {
    any_marks = true;
    for (size_t nth = count_marks(address, nbytes); nth--;)
        *nth_mark(address, nth) |= setting;
}

void undo_page_settings(void *ptr, size_t nbytes) {
    if (likely(!load_relaxed(&any_marks)))
        return;
    unsigned settings = 0;
    for (size_t nth = count_marks(ptr, nbytes); nth--;)
        settings |= load_relaxed(nth_mark(ptr, nth));
    size_t page = (size_t)getpagesize();
    char *start = (char *)align_down((uintptr_t)ptr, page);
    size_t size = align_up((size_t)((char *)ptr - start) + nbytes, page);
    if (settings & PROTECTED)
        CALL_NEXT(mprotect, SYS_mprotect, start, size, PROT_READ | PROT_WRITE);
    if (settings & LOCKED)
        munlock(start, size);
    if (settings & ADVISED) {
        CALL_NEXT(madvise, SYS_madvise, start, size, MADV_DOFORK);
        CALL_NEXT(madvise, SYS_madvise, start, size, MADV_KEEPONFORK);
        CALL_NEXT(madvise, SYS_madvise, start, size, MADV_DODUMP);
    }
}

/* ---- Huge pages ----
 *
 * NumPy advises huge pages for each large block as soon as it has it. Advice that starts or ends in
 * the middle of a huge page splits the mapping there, and before Linux 6.17 a page that lies in two
 * mappings cannot be moved. A part of a page cannot be huge anyway, so the advice is narrowed. */

static THREAD_LOCAL uintptr_t newest_start, newest_end;

void note_new_block(void *ptr, size_t nbytes) {
    newest_start = (uintptr_t)ptr;
    newest_end = newest_start + nbytes;
}

static void narrow_if_in_newest_block(void **address, size_t *nbytes) {
    uintptr_t start = (uintptr_t)*address, page = (uintptr_t)getpagesize();
    uintptr_t block_end = align_up(newest_end, page);
    if (!is_aligned(start, page) || start < align_down(newest_start, page) || start >= block_end ||
        *nbytes > block_end - start)
        return;
    uintptr_t end = align_down(align_up(start + *nbytes, page), OS_HUGE_PAGE);
    start = align_up(start, OS_HUGE_PAGE);
    *address = (void *)start;
    *nbytes = saturating_sub(end, start);
}

/* ---- The calls that are watched ---- */

/* The pool gives lasting advice itself around a fork, and takes it back. */
static struct code_range libvmmem;

__attribute__((constructor)) static void find_libvmmem(void) {
    Dl_info library;
    if (dladdr(vmmem_version(), &library))
        libvmmem = code_range_at((uintptr_t)library.dli_fbase);
}

EXPORT int madvise(void *address, size_t nbytes, int advice) {
    bool lasts = advice == MADV_DONTFORK || advice == MADV_WIPEONFORK || advice == MADV_DONTDUMP;
    if (lasts && !code_range_has(libvmmem, CALLER))
        note_setting(address, nbytes, ADVISED);
    if (advice == MADV_HUGEPAGE)
        narrow_if_in_newest_block(&address, &nbytes);
    return CALL_NEXT(madvise, SYS_madvise, address, nbytes, advice);
}

EXPORT int mprotect(void *address, size_t nbytes, int protection) {
    if (protection != (PROT_READ | PROT_WRITE))
        note_setting(address, nbytes, PROTECTED);
    return CALL_NEXT(mprotect, SYS_mprotect, address, nbytes, protection);
}

EXPORT int mlock(const void *address, size_t nbytes) {
    note_setting(address, nbytes, LOCKED);
    return CALL_NEXT(mlock, SYS_mlock, address, nbytes);
}

EXPORT int mlock2(const void *address, size_t nbytes, unsigned flags) {
    note_setting(address, nbytes, LOCKED);
    return CALL_NEXT(mlock2, SYS_mlock2, address, nbytes, flags);
}
