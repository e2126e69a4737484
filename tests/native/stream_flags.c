/* What vmmem.h offers to a replacement of a framework's allocator. */
#include <cuda.h>

#include "expect.h"

#define CU(call) EXPECT((call) == CUDA_SUCCESS)

enum { SIZE = 4 << 20, FRAMEWORK = VMMEM_FRAMEWORK_STREAM, TRANSIENT = VMMEM_TRANSIENT_STREAM };

static const vmmem_device GPU = {VMMEM_CUDA, 0};
static vmmem_allocator *pool;

static CUstream new_stream(void) {
    CUstream stream;
    CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}

static void *take(unsigned flags, CUstream stream) {
    void *ptr;
    OK(vmmem_alloc(pool, SIZE, 256, flags, stream, &ptr));
    return ptr;
}

/* On the simulated driver, the work stays queued until something waits for it. */
static void queue_work(void *ptr, CUstream stream) {
    CU(cuMemsetD8Async((CUdeviceptr)ptr, 1, SIZE, stream));
}

static void test_a_framework_s_streams_share_only_when_all_are_idle(void) {
    CUstream owner = new_stream(), unrecorded = new_stream(), other = new_stream();
    void *block = take(FRAMEWORK, owner), *kept = take(FRAMEWORK, unrecorded);
    queue_work(block, unrecorded);
    OK(vmmem_free(pool, block));
    void *meanwhile = take(FRAMEWORK, other);
    EXPECT(meanwhile != block);
    CU(cuStreamSynchronize(unrecorded));
    EXPECT(take(FRAMEWORK, other) == block);
    OK(vmmem_free(pool, block));
    OK(vmmem_free(pool, meanwhile));
    OK(vmmem_free(pool, kept));
}

static void test_a_recorded_framework_stream_keeps_a_block_pending(void) {
    CUstream owner = new_stream(), user = new_stream();
    void *block = take(FRAMEWORK, owner);
    OK(vmmem_record_stream_with_flags(pool, block, 0, user, FRAMEWORK));
    queue_work(block, user);
    OK(vmmem_free(pool, block));
    EXPECT(stats_of(pool).pending_bytes == SIZE);
}

/* The simulated driver reports any use of a destroyed handle. */
static void test_a_transient_stream_may_end_before_its_blocks(void) {
    CUstream owner = new_stream(), user = new_stream();
    OK(vmmem_allocator_set_limit(pool, 2 * SIZE));
    void *block = take(TRANSIENT, owner);
    OK(vmmem_record_stream_with_flags(pool, block, 0, user, TRANSIENT));
    queue_work(block, user);
    CU(cuStreamDestroy(owner));
    CU(cuStreamDestroy(user));
    OK(vmmem_free(pool, block));
    void *with_room = take(0, NULL), *at_the_limit = take(0, NULL);
    EXPECT(with_room != block && at_the_limit == block);
    OK(vmmem_free(pool, with_room));
    OK(vmmem_free(pool, at_the_limit));
}

static void test_extents_cover_the_reserved_bytes(void) {
    CUstream streams[] = {new_stream(), new_stream()};
    void *blocks[] = {take(FRAMEWORK, streams[0]), take(FRAMEWORK, streams[1])};
    vmmem_extent extents[8];
    size_t count = vmmem_allocator_extents(pool, NULL, 0), total = 0, found = 0;
    EXPECT(count <= 8 && vmmem_allocator_extents(pool, extents, 8) == count);
    for (vmmem_extent *extent = extents; extent < extents + count; extent++) {
        total += extent->nbytes;
        for (int index = 0; index < 2; index++)
            found += extent->ptr == blocks[index] && extent->stream == streams[index];
    }
    EXPECT(found == 2 && total == stats_of(pool).reserved_bytes);
    OK(vmmem_free(pool, blocks[0]));
    OK(vmmem_free(pool, blocks[1]));
}

static void test_bad_flags(void) {
    void *ptr, *block = take(0, NULL);
    EXPECT(vmmem_alloc(pool, 1, 256, FRAMEWORK | TRANSIENT, NULL, &ptr) == VMMEM_INVALID_ARGUMENT);
    EXPECT(vmmem_record_stream_with_flags(pool, block, 0, NULL, VMMEM_ZERO) ==
           VMMEM_INVALID_ARGUMENT);
    OK(vmmem_free(pool, block));
}

static int prepared;

static void prepare(vmmem_allocator *allocator) {
    OK(vmmem_allocator_set_limit(allocator, SIZE));
    prepared++;
}

static void test_the_manager_s_new_allocators_are_prepared_once(void) {
    vmmem_allocator *managed;
    void *ptr;
    OK(vmmem_manager_on_create(prepare));
    EXPECT(vmmem_manager_on_create(prepare) == VMMEM_INVALID_ARGUMENT);
    for (int round = 0; round < 2; round++) {
        OK(vmmem_manager_get_or_create(GPU, VMMEM_POOLED, &managed));
        EXPECT(vmmem_alloc(managed, 2 * SIZE, 256, 0, NULL, &ptr) == VMMEM_OUT_OF_MEMORY);
        vmmem_allocator_unref(managed);
    }
    EXPECT(prepared == 1);
}

int main(void) {
    void (*const tests[])(void) = {
        test_a_framework_s_streams_share_only_when_all_are_idle,
        test_a_recorded_framework_stream_keeps_a_block_pending,
        test_a_transient_stream_may_end_before_its_blocks,
        test_extents_cover_the_reserved_bytes,
        test_bad_flags,
        test_the_manager_s_new_allocators_are_prepared_once,
    };
    CUcontext context;
    CU(cuInit(0));
    CU(cuDevicePrimaryCtxRetain(&context, 0));
    CU(cuCtxSetCurrent(context));
    for (size_t index = 0; index < sizeof tests / sizeof *tests; index++) {
        size_t released;
        OK(vmmem_allocator_create(GPU, VMMEM_POOLED, &pool));
        tests[index]();
        OK(vmmem_allocator_release(pool, NULL, &released));
        OK(vmmem_allocator_check(pool));
        EXPECT(stats_of(pool).reserved_bytes == 0);
        vmmem_allocator_unref(pool);
    }
    return 0;
}
