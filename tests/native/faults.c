/* Fails the Nth system call or malloc, for every N of a workload. It is linked with the library's
 * own code and --wrap. Each trial on the CPU is a child process.
 * Usage: faults CALL | faults malloc-with-cuda | faults mappings */
#include <errno.h>
#include <pthread.h>
#include <search.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"
#include "ranges/address_map.h"

enum { NOT_REACHED = 3 };

/* The decay thread makes these calls too. */
static _Atomic(const char *) failing_call;
static atomic_long countdown;
static atomic_bool keep_failing, failed_any;
static atomic_long heap_blocks, mapped_bytes, refused_moves;

static bool fails(const char *call) {
    const char *failing = failing_call;
    if (!failing || strcmp(call, failing) != 0)
        return false;
    long left = --countdown;
    if (left > 0 || (left < 0 && !keep_failing))
        return false;
    errno = ENOMEM;
    failed_any = true;
    return true;
}

#define WRAP(result, name, parameters)                                                             \
    result __real_##name parameters;                                                               \
    result __wrap_##name parameters

static void *counted(void *block) {
    heap_blocks += block != NULL;
    return block;
}

WRAP(void *, malloc, (size_t size)) {
    return fails("malloc") ? NULL : counted(__real_malloc(size));
}

WRAP(void *, calloc, (size_t count, size_t size)) {
    return fails("malloc") ? NULL : counted(__real_calloc(count, size));
}

WRAP(void *, aligned_alloc, (size_t alignment, size_t size)) {
    return fails("malloc") ? NULL : counted(__real_aligned_alloc(alignment, size));
}

WRAP(int, posix_memalign, (void **ptr, size_t alignment, size_t size)) {
    if (fails("malloc") || __real_posix_memalign(ptr, alignment, size) != 0)
        return ENOMEM;
    return !counted(*ptr);
}

WRAP(void *, tsearch, (const void *key, void **root, __compar_fn_t compare)) {
    return fails("malloc") ? NULL : __real_tsearch(key, root, compare);
}

WRAP(void, free, (void *block)) {
    heap_blocks -= block != NULL;
    __real_free(block);
}

WRAP(void *, mmap,
     (void *address, size_t size, int protection, int flags, int file, off_t offset)) {
    void *result =
        fails("mmap") ? MAP_FAILED : __real_mmap(address, size, protection, flags, file, offset);
    mapped_bytes += result != MAP_FAILED && !address ? (long)align_up(size, 4096) : 0;
    return result;
}

WRAP(int, munmap, (void *address, size_t size)) {
    mapped_bytes -= (long)align_up(size, 4096);
    return __real_munmap(address, size);
}

WRAP(void *, mremap, (void *from, size_t old_size, size_t size, int flags, void *to)) {
    void *result = fails("mremap") ? MAP_FAILED : __real_mremap(from, old_size, size, flags, to);
    refused_moves += result == MAP_FAILED;
    return result;
}

WRAP(int, mprotect, (void *address, size_t size, int protection)) {
    return fails("mprotect") ? -1 : __real_mprotect(address, size, protection);
}

WRAP(int, madvise, (void *address, size_t size, int advice)) {
    return fails("madvise") ? -1 : __real_madvise(address, size, advice);
}

WRAP(int, mincore, (void *address, size_t size, unsigned char *resident)) {
    return fails("mincore") ? -1 : __real_mincore(address, size, resident);
}

WRAP(int, pthread_create,
     (pthread_t * thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument)) {
    return fails("pthread_create") ? EAGAIN
                                   : __real_pthread_create(thread, attributes, run, argument);
}

/* ---- The workload: any step may run out of memory, and nothing else may go wrong ---- */

struct held {
    unsigned char *data;
    size_t size;
    int mark;
};

static int refusals;

static bool succeeded(vmmem_status status) {
    EXPECT(status == VMMEM_OK || (status == VMMEM_OUT_OF_MEMORY && *vmmem_last_error()));
    refusals += status != VMMEM_OK;
    return status == VMMEM_OK;
}

static void visit(vmmem_allocator *allocator, struct held held, int expected, int next) {
    if (vmmem_allocator_get_device(allocator).type == VMMEM_CUDA)
        return;
    for (size_t offset = 0; held.data && offset < held.size; offset += 256 * KIB) {
        EXPECT(expected < 0 || held.data[offset] == expected);
        held.data[offset] = (unsigned char)next;
    }
}

static struct held take(vmmem_allocator *allocator, size_t size, unsigned flags, void *stream) {
    void *data = NULL;
    uint64_t live = stats_of(allocator).live_bytes;
    bool taken = succeeded(vmmem_alloc(allocator, size, 64, flags, stream, &data));
    EXPECT(stats_of(allocator).live_bytes == live + (taken ? size : 0));
    OK(vmmem_allocator_check(allocator));
    struct held held = {data, size, (int)((uintptr_t)data / 64 % 251 + 1)};
    visit(allocator, held, flags ? 0 : -1, held.mark);
    return held;
}

static void drop(vmmem_allocator *allocator, struct held held) {
    visit(allocator, held, held.mark, 0xff);
    OK(vmmem_free(allocator, held.data));
    OK(vmmem_allocator_check(allocator));
}

static void grow(vmmem_allocator *allocator, struct held *held, size_t size) {
    void *data = held->data;
    if (!data || !succeeded(vmmem_realloc(allocator, data, size, &data)))
        size = held->size;
    held->data = data;
    visit(allocator, *held, held->mark, held->mark);
    held->size = size;
    visit(allocator, *held, -1, held->mark);
    OK(vmmem_allocator_check(allocator));
}

static void resize_in_place(vmmem_allocator *pool, struct held *held, size_t size) {
    size_t former = held->size;
    size = succeeded(vmmem_resize(pool, held->data, size)) ? size : former;
    held->size = size < former ? size : former;
    visit(pool, *held, held->mark, held->mark);
    held->size = size;
    visit(pool, *held, -1, held->mark);
    OK(vmmem_allocator_check(pool));
}

static bool ask_once_more(void *asked, vmmem_allocator *allocator, size_t nbytes) {
    (void)allocator, (void)nbytes;
    return (*(bool *)asked = !*(bool *)asked);
}

static void grow_and_sleep(vmmem_allocator *pool, void *stream, void *other) {
    static bool asked;
    void *data;
    vmmem_allocator_on_out_of_memory(pool, ask_once_more, &asked);
    drop(pool, take(pool, 3 * MIB, 0, stream));
    if (!succeeded(vmmem_alloc_growable(pool, 0, 64 * MIB, 64, 0, stream, &data)))
        return;
    struct held held = {data, 0, 0x33};
    if (other)
        succeeded(vmmem_record_stream(pool, data, other));
    resize_in_place(pool, &held, 5 * MIB);
    resize_in_place(pool, &held, MIB);
    bool on_device = vmmem_allocator_get_device(pool).type == VMMEM_CUDA;
    succeeded(vmmem_allocator_sleep(pool, on_device));
    OK(vmmem_allocator_check(pool));
    if (succeeded(vmmem_allocator_wake(pool)))
        visit(pool, held, -1, 0xff);
    OK(vmmem_allocator_check(pool));
    OK(vmmem_free(pool, data));
}

/* An exempt block is never refused with a message. It is simply not given, or not resized. */
static void use_an_exempt_block(vmmem_allocator *pool) {
    struct held held = {vmmem_exempt_alloc(pool, 5 * MIB, 64, VMMEM_ZERO), 5 * MIB, 0x5a};
    refusals += !held.data;
    if (!held.data)
        return;
    visit(pool, held, 0, held.mark);
    vmmem_exempt_release(pool, true);
    OK(vmmem_allocator_check(pool));
    unsigned char *grown = vmmem_exempt_realloc(held.data, 9 * MIB);
    refusals += !grown;
    held.data = grown ? grown : held.data;
    EXPECT(vmmem_exempt_size(held.data) == (grown ? 9 : 5) * MIB);
    visit(pool, held, held.mark, 0xff);
    vmmem_exempt_free(held.data);
    OK(vmmem_allocator_check(pool));
}

/* Only a trial in which nothing has failed can count on the thread, and waits for it. */
static void let_idle_memory_decay(vmmem_allocator *allocator) {
    uint64_t reserved = stats_of(allocator).reserved_bytes;
    OK(vmmem_allocator_set_decay(allocator, 0));
    for (int wait = 0;
         !failed_any && wait < 60000 && stats_of(allocator).reserved_bytes >= reserved; wait++)
        usleep(1000);
    EXPECT(failed_any || stats_of(allocator).reserved_bytes < reserved);
    OK(vmmem_allocator_set_decay(allocator, VMMEM_NO_DECAY));
}

static void fork_and_read(vmmem_allocator *allocator, struct held held) {
    if (fork() == 0) {
        visit(allocator, held, held.mark, 0);
        OK(vmmem_allocator_check(allocator));
        _exit(0);
    }
    int status;
    EXPECT(wait(&status) > 0 && status == 0);
}

static void exercise(vmmem_device device, vmmem_allocator_type type, void *stream, void *other) {
    vmmem_allocator *allocator;
    if (!succeeded(vmmem_allocator_create(device, type, &allocator)))
        return;
    size_t unit = device.type == VMMEM_PINNED ? 64 * KIB : MIB; /* pinning is slow */
    struct held row[6],
        small[] = {take(allocator, 100, 0, stream), take(allocator, 200 * KIB, 0, other)};
    for (int index = 0; index < 6; index++)
        row[index] = take(allocator, 4 * unit, 0, stream);
    if (other && row[0].data)
        succeeded(vmmem_record_stream(allocator, row[0].data, other));
    for (int index = 0; index < 6; index += 2)
        drop(allocator, row[index]);
    drop(allocator, take(allocator, 9 * unit, device.type == VMMEM_CUDA ? 0 : VMMEM_ZERO, other));
    vmmem_allocator_compact(allocator);
    if (device.type == VMMEM_CPU) {
        fork_and_read(allocator, row[1]);
        struct held reused = take(allocator, 12 * MIB, 0, NULL);
        fork_and_read(allocator, reused);
        drop(allocator, reused);
        grow(allocator, &row[3], 10 * MIB);
        drop(allocator, take(allocator, 32 * MIB, VMMEM_ZERO, NULL));
        if (type == VMMEM_POOLED) {
            let_idle_memory_decay(allocator);
            use_an_exempt_block(allocator);
        }
    }
    vmmem_block *block = NULL;
    succeeded(vmmem_block_alloc(allocator, 5000, 64, 0, stream, &block));
    vmmem_allocator_resize_cache(allocator, 2 * MIB);
    for (int index = 1; index < 6; index += 2)
        drop(allocator, row[index]);
    drop(allocator, small[0]);
    drop(allocator, small[1]);
    vmmem_allocator_unref(allocator);
    vmmem_block_unref(block);
}

/* Each failure takes a whole run, so two short workloads are quicker than one long one. */
static bool with_cuda, with_growth;
static void *streams[2];

/* On a thread of its own, whose exit frees its caches. */
static void *workload(void *unused) {
    vmmem_allocator *pool;
    if (with_growth) {
        vmmem_device device = {with_cuda ? VMMEM_CUDA : VMMEM_CPU, 0};
        if (succeeded(vmmem_allocator_create(device, VMMEM_POOLED, &pool))) {
            grow_and_sleep(pool, streams[0], streams[1]);
            vmmem_allocator_unref(pool);
        }
        return unused;
    }
    for (vmmem_allocator_type type = VMMEM_NAIVE; type <= VMMEM_POOLED; type++) {
        if (!with_cuda) {
            exercise(CPU, type, NULL, NULL);
        } else {
            exercise((vmmem_device){VMMEM_CUDA, 0}, type, streams[0], streams[1]);
            exercise((vmmem_device){VMMEM_PINNED, 0}, type, streams[0], streams[1]);
        }
    }
    return unused;
}

static void run_workload(void) {
    pthread_t thread;
    EXPECT(__real_pthread_create(&thread, NULL, workload, NULL) == 0);
    pthread_join(thread, NULL);
    vmmem_decay_pause(); /* The decay thread may have been the last to hold an allocator. */
    vmmem_decay_resume();
}

/* The address map's leaves are kept for good. */
static long mapped_but_for_leaves(void) {
    long leaves = 0;
    for (size_t index = 0; index < MAP_LEAVES; index++)
        leaves += process_map.leaves[index] != NULL;
    return mapped_bytes - leaves * (long)(LEAF_CELLS * sizeof(map_cell));
}

static void expect_recovery(void) {
    failing_call = NULL;
    vmmem_manager_clear();
    refusals = 0;
    run_workload();
    EXPECT(refusals == 0);
}

static int trial(const char *call, long nth) {
    failed_any = false;
    long blocks_before = heap_blocks;
    failing_call = call;
    countdown = nth;
    run_workload();
    expect_recovery();
    EXPECT(heap_blocks == blocks_before);
    /* A failed move may lose the addresses of its destination, and a failed madvise those of idle
     * pages. */
    bool may_lose_addresses = refused_moves || strcmp(call, "madvise") == 0;
    EXPECT(mapped_but_for_leaves() <= (may_lose_addresses ? 32 * (long)MIB : 0));
    return failed_any ? 0 : NOT_REACHED;
}

/* The real thing: the process has only `spare` mappings left. */
static int trial_with_few_mappings(const char *unused, long spare) {
    (void)unused;
    workload(NULL);
    size_t pages = 4 * MIB, page = 1;
    char *filler = __real_mmap(NULL, pages * 4096, PROT_NONE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    while (page < pages && __real_mprotect(filler + page * 4096, 4096, PROT_READ) == 0)
        page += 2;
    if (page >= pages || spare > 12)
        return NOT_REACHED;
    __real_munmap(filler, (size_t)spare * 4096);
    failed_any = true;
    workload(NULL);
    EXPECT(spare > 1 || refusals > 0);
    __real_munmap(filler + spare * 4096, (pages - (size_t)spare) * 4096);
    expect_recovery();
    return 0;
}

static long try_every(int (*attempt)(const char *, long), const char *call) {
    for (long nth = 1;; nth++) {
        if (with_cuda) { /* which a child could not use */
            if (attempt(call, nth) == NOT_REACHED)
                return nth - 1;
            continue;
        }
        if (fork() == 0)
            _exit(attempt(call, nth));
        int status;
        wait(&status);
        if (WIFEXITED(status) && WEXITSTATUS(status) == NOT_REACHED)
            return nth - 1;
        if (status != 0)
            fprintf(stderr, "with %s %ld failing%s\n", call, nth,
                    keep_failing ? ", and all after" : "");
        EXPECT(status == 0);
    }
}

/* Returns how many times the workload makes the call. */
static long fail_once_and_for_good(const char *call) {
    keep_failing = false;
    long once = try_every(trial, call);
    keep_failing = true;
    long for_good = try_every(trial, call);
    bool may_be_unused = strcmp(call, "mincore") == 0 || strcmp(call, "pthread_create") == 0;
    EXPECT((once && for_good) || may_be_unused);
    return once;
}

int main(int argc, char **argv) {
    EXPECT(argc == 2);
    if (strcmp(argv[1], "mappings") == 0)
        return printf("%ld\n", try_every(trial_with_few_mappings, argv[1])) < 0;
    with_cuda = strcmp(argv[1], "malloc-with-cuda") == 0;
    if (with_cuda) {
        OK(vmmem_cuda_stream_create(0, &streams[0]));
        OK(vmmem_cuda_stream_create(0, &streams[1]));
        run_workload(); /* the device and its spare events are kept for good, too */
    }
    const char *call = with_cuda ? "malloc" : argv[1];
    long calls = fail_once_and_for_good(call);
    with_growth = true;
    fail_once_and_for_good(call);
    return printf("%ld\n", calls) < 0;
}
