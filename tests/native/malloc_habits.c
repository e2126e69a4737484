/* Things that programs do, and that work well on glibc's malloc.
 * Usage: malloc_habits SCENARIO. It prints "refused" if the system does not allow the scenario. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <sched.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "preloaded.h"

static void give_up(void) {
    puts("refused");
    exit(0);
}

static void *map(size_t nbytes) {
    void *memory = mmap(NULL, nbytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

/* ---- Restrictions ---- */

static void limit_addresses(size_t nbytes) {
    EXPECT(setrlimit(RLIMIT_AS, &(struct rlimit){nbytes, RLIM_INFINITY}) == 0);
}

static void expect_room_for(size_t nbytes) {
    void *block = malloc(nbytes);
    EXPECT(block && !is_pooled(block));
    free(block);
}

static void a_late_limit_on_addresses(void) {
    size_t at_start = process_status("VmSize:") * KIB;
    char *small = filled(100 * KIB, 1), *large = filled(3 * MIB, 2), *vast = malloc(GIB);
    EXPECT(is_pooled(small) && is_pooled(large) && is_pooled(vast));
    limit_addresses(at_start + 2 * GIB);
    OK(vmmem_allocator_check(the_pool()));
    void *mapped = map(900 * MIB);
    EXPECT(mapped && munmap(mapped, 900 * MIB) == 0);
    free(vast);
    pid_t child = fork();
    expect_room_for(1800 * MIB);
    errno = 0;
    EXPECT(!malloc(3 * GIB) && errno == ENOMEM);
    EXPECT((large = realloc(large, 9 * MIB)) && holds(large, 3 * MIB, 2));
    if (child == 0)
        _exit(0);
    expect_success_of(child);

    EXPECT(prlimit(0, RLIMIT_AS, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY}, NULL) == 0);
    EXPECT(is_pooled(filled(900 * KIB, 3)) && is_pooled(filled(9 * MIB, 3)));
    EXPECT(holds(small, 100 * KIB, 1));
    OK(vmmem_allocator_check(the_pool()));
}

/* A shell or a sandbox sets the limit between vfork and exec, in its parent's memory. */
static void a_limit_in_a_child_of_vfork(void) {
    static const struct rlimit limit = {GIB, GIB};
    pid_t child = vfork();
    if (child == 0)
        _exit(setrlimit(RLIMIT_AS, &limit));
    expect_success_of(child);
    EXPECT(use_a_large_block());
    EXPECT(setrlimit(RLIMIT_AS, &(struct rlimit){2, 1}) == -1 && errno == EINVAL);
    EXPECT(use_a_large_block());
}

/* The system refuses the pool, which does not step aside for this limit. */
static void a_limit_on_data(void) {
    char *volatile kept = filled(3 * MIB, 1);
    free(filled(64 * MIB, 2));
    size_t limit = process_status("VmData:") * KIB + 16 * MIB;
    EXPECT(setrlimit(RLIMIT_DATA, &(struct rlimit){limit, limit}) == 0);
    if (malloc(GIB))
        give_up();
    EXPECT(errno == ENOMEM && stats_of(the_pool()).reserved_bytes == 4 * MIB);
    EXPECT(!realloc(kept, GIB) && holds(kept, 3 * MIB, 1) && use_a_large_block());
}

static void locking_all_memory(void) {
    size_t at_start = process_status("VmSize:") * KIB;
    char *kept = filled(100 * KIB, 1);
    EXPECT(is_pooled(kept));
    if (mlockall(MCL_FUTURE | MCL_ONFAULT) != 0)
        give_up();
    EXPECT(process_status("VmSize:") * KIB < at_start + 32 * MIB && !use_a_large_block());
    pid_t child = fork();
    if (child == 0)
        _exit(!use_a_large_block());
    expect_success_of(child);
    EXPECT(munlockall() == 0 && use_a_large_block() && holds(kept, 100 * KIB, 1));
}

#define KILL_AT(call)                                                                              \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1),                                         \
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS)

static void a_filter_on_system_calls(void) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        KILL_AT(clone),
        KILL_AT(clone3),
        KILL_AT(mincore),
        KILL_AT(membarrier),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {COUNT(steps), steps};
    char *kept = filled(16 * MIB, 1);
    start_decay_thread();
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter) != 0)
        give_up();
    EXPECT(process_status("Threads:") == 1 && is_pooled(kept));
    free(kept);
    free(filled(16 * MIB, 2));
    EXPECT(!use_a_large_block());
    malloc_trim(0);
}

/* Like CLONE_NEWUSER, this flag fails if there is another thread. It needs no privilege. */
static void unsharing(void) {
    if (unshare(CLONE_THREAD) != 0)
        give_up();
    start_decay_thread();
    EXPECT(unshare(CLONE_THREAD) == 0 && process_status("Threads:") == 2);
    EXPECT(setns(-1, 0) == -1 && errno == EBADF && process_status("Threads:") == 2);
}

/* ---- Settings that are left on a freed block ---- */

/* The same addresses come back, and the settings must be gone. */
static void reuse_after(int (*set)(void *, size_t, int), int setting) {
    for (size_t nbytes = 200 * KIB; nbytes < 9 * MIB; nbytes *= 40) {
        char *block = memset(valloc(nbytes), 1, nbytes);
        EXPECT(is_pooled(block) && set(block + nbytes - 64 * KIB, 64 * KIB, setting) == 0);
        free(block);
        EXPECT(memset(valloc(nbytes), 2, nbytes) == block && process_status("VmLck:") == 0);
        pid_t child = fork();
        EXPECT(holds(block, nbytes, 2));
        if (child == 0)
            _exit(0);
        expect_success_of(child);
        free(block);
    }
}

static int lock(void *address, size_t nbytes, int flags) {
    return flags ? mlock2(address, nbytes, (unsigned)flags) : mlock(address, nbytes);
}

static void guard_pages(void) { reuse_after(mprotect, PROT_NONE); }

static void locked_pages(void) { reuse_after(lock, 0); }

static void pages_locked_on_fault(void) { reuse_after(lock, MLOCK_ONFAULT); }

static void pages_kept_from_children(void) { reuse_after(madvise, MADV_DONTFORK); }

static void pages_wiped_in_children(void) { reuse_after(madvise, MADV_WIPEONFORK); }

static void dropped_pages(void) { reuse_after(madvise, MADV_DONTNEED); }

static void a_guard_page_that_realloc_cuts_off(void) {
    char *block = valloc(900 * KIB);
    EXPECT(mprotect(block + 512 * KIB, 64 * KIB, PROT_NONE) == 0);
    EXPECT(realloc(block, 128 * KIB) && is_pooled(filled(700 * KIB, 1)));
}

/* As NumPy does. A page that lay in two mappings could not be moved on most kernels. */
static void huge_page_advice(void) {
    size_t page = (size_t)getpagesize();
    uintptr_t lowest = UINTPTR_MAX, highest = 0, start, end;
    for (size_t nbytes = 5 * MIB; nbytes < 9 * MIB; nbytes += 700 * KIB) {
        uintptr_t block = (uintptr_t)malloc(nbytes), skipped = page - block % page;
        if (madvise((void *)(block + skipped), nbytes - skipped, MADV_HUGEPAGE) != 0)
            give_up();
        lowest = block < lowest ? block : lowest;
        highest = block + nbytes > highest ? block + nbytes : highest;
    }
    int mappings = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fscanf(maps, "%lx-%lx%*[^\n]", &start, &end) == 2)
        if (start < highest && end > lowest) {
            EXPECT(start % (2 * MIB) == 0 && end % (2 * MIB) == 0);
            mappings++;
        }
    EXPECT(mappings > 6); /* The advice was not simply dropped. */
}

/* ---- These print their page faults, for comparison with a run on glibc alone ---- */

static long page_faults(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_minflt;
}

static void many_small_objects(void) {
    static void *objects[4000];
    free(malloc(8 * MIB));
    long before = page_faults();
    for (int round = 0; round < 10; round++) {
        for (size_t index = 0; index < COUNT(objects); index++)
            objects[index] = filled(2000, 1);
        for (size_t index = 0; index < COUNT(objects); index++)
            free(objects[index]);
    }
    printf("%ld\n", page_faults() - before);
}

/* As zlib does for each stream. */
static void a_few_of_the_largest_small_blocks(void) {
    long before = page_faults();
    for (int round = 0; round < 100; round++) {
        void *blocks[4];
        for (size_t index = 0; index < COUNT(blocks); index++)
            blocks[index] = filled(64 * KIB, 1);
        for (size_t index = 0; index < COUNT(blocks); index++)
            free(blocks[index]);
    }
    EXPECT(page_faults() - before < 200);
}

static void buffers_that_grow_in_turn(void) {
    enum { STEP = 4000 };
    char *buffers[2] = {NULL};
    long before = page_faults();
    for (size_t nbytes = STEP; nbytes < 24 * MIB; nbytes += STEP)
        for (int index = 0; index < 2; index++) {
            buffers[index] = realloc(buffers[index], nbytes);
            memset(buffers[index] + nbytes - STEP, index + 1, STEP);
        }
    printf("%ld\n", page_faults() - before);
    EXPECT(holds(buffers[0], 23 * MIB, 1) && holds(buffers[1], 23 * MIB, 2));
}

int main(int argc, char **argv) {
    (void)argc;
    static const struct scenario scenarios[] = {
        SCENARIO(a_late_limit_on_addresses),
        SCENARIO(a_limit_in_a_child_of_vfork),
        SCENARIO(a_limit_on_data),
        SCENARIO(locking_all_memory),
        SCENARIO(a_filter_on_system_calls),
        SCENARIO(unsharing),
        SCENARIO(guard_pages),
        SCENARIO(locked_pages),
        SCENARIO(pages_locked_on_fault),
        SCENARIO(pages_kept_from_children),
        SCENARIO(pages_wiped_in_children),
        SCENARIO(dropped_pages),
        SCENARIO(a_guard_page_that_realloc_cuts_off),
        SCENARIO(huge_page_advice),
        SCENARIO(many_small_objects),
        SCENARIO(a_few_of_the_largest_small_blocks),
        SCENARIO(buffers_that_grow_in_turn),
    };
    return run_scenario(scenarios, COUNT(scenarios), argv);
}
