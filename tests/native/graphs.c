/* Graph memory through vmmem.h, with the captures made by the driver's own calls. */
#include <cuda.h>
#include <string.h>

#include "expect.h"

#define CU(call) EXPECT((call) == CUDA_SUCCESS)

enum { MIB = 1 << 20, SIZE = 4 * MIB };

static const vmmem_device GPU = {VMMEM_CUDA, 0};
static vmmem_allocator *pool;
static void *stream, *side;

static void *take(size_t nbytes, unsigned flags, void *on) {
    void *ptr;
    OK(vmmem_alloc(pool, nbytes, 256, flags, on, &ptr));
    return ptr;
}

static void fill(void *ptr, int value, void *on) {
    CU(cuMemsetD8Async((CUdeviceptr)ptr, value, SIZE, on));
}

static void copy(void *target, void *source, void *on) {
    OK(vmmem_cuda_copy(GPU, target, GPU, source, SIZE, 0, on));
}

static bool holds(void *ptr, int value) {
    static unsigned char bytes[SIZE];
    CU(cuMemcpyDtoHAsync(bytes, (CUdeviceptr)ptr, SIZE, stream));
    CU(cuStreamSynchronize(stream));
    return bytes[0] == value && memcmp(bytes, bytes + 1, SIZE - 1) == 0;
}

static void begin_capture(void) { CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL)); }

static CUgraphExec end_capture(void) {
    CUgraph graph;
    CUgraphExec executable;
    CU(cuStreamEndCapture(stream, &graph));
    CU(cuGraphInstantiate(&executable, graph, 0));
    CU(cuGraphDestroy(graph));
    return executable;
}

static uint64_t reserved_after_release(void) {
    size_t released;
    OK(vmmem_allocator_release(pool, NULL, &released));
    OK(vmmem_allocator_check(pool));
    return stats_of(pool).reserved_bytes;
}

static size_t bytes_of(vmmem_graph_memory *memory) {
    vmmem_extent extents[32];
    size_t count = vmmem_allocator_extents(pool, extents, 32), total = 0;
    EXPECT(count <= 32);
    for (size_t index = 0; index < count; index++)
        total += extents[index].graph_memory == memory ? extents[index].nbytes : 0;
    return total;
}

static void test_a_capture_that_forks(void) {
    vmmem_graph_memory *memory;
    OK(vmmem_graph_memory_create(pool, &memory));
    void *source = take(SIZE, 0, stream), *result = take(SIZE, 0, stream);
    OK(vmmem_graph_memory_begin(memory, stream));
    begin_capture();
    void *first = take(SIZE, VMMEM_ZERO, stream);
    OK(vmmem_free(pool, first));
    EXPECT(take(SIZE, 0, stream) == first);
    copy(first, source, stream);

    OK(vmmem_cuda_stream_wait(0, side, 0, stream));
    OK(vmmem_record_stream(pool, first, side));
    void *second = take(SIZE, 0, side);
    copy(second, first, side);
    copy(result, second, side);
    OK(vmmem_free(pool, first));
    OK(vmmem_free(pool, second));
    OK(vmmem_cuda_stream_wait(0, stream, 0, side));
    CUgraphExec graph = end_capture();
    EXPECT(vmmem_graph_memory_release(memory) == VMMEM_INVALID_ARGUMENT);
    OK(vmmem_graph_memory_end(memory, stream));

    EXPECT(reserved_after_release() == 4 * SIZE && bytes_of(memory) == 2 * SIZE);
    vmmem_allocator_compact(pool);
    void *other = take(SIZE, 0, stream);
    fill(other, 9, stream);
    for (int value = 1; value <= 2; value++) {
        fill(source, value, stream);
        CU(cuGraphLaunch(graph, stream));
        EXPECT(holds(result, value) && holds(other, 9));
    }

    /* The last launch is still queued when its memory goes back. */
    CU(cuGraphLaunch(graph, side));
    OK(vmmem_graph_memory_release(memory));
    OK(vmmem_graph_memory_reclaim(pool));
    CU(cuStreamQuery(side));
    CU(cuGraphExecDestroy(graph));
    OK(vmmem_free(pool, source));
    OK(vmmem_free(pool, result));
    OK(vmmem_free(pool, other));
    EXPECT(reserved_after_release() == 0);
}

static void test_a_framework_that_chooses_the_memory(void) {
    vmmem_graph_memory *memory;
    void *ptr, *again;
    OK(vmmem_graph_memory_create(pool, &memory));
    OK(vmmem_graph_memory_alloc(memory, SIZE, 256, 0, stream, &ptr));
    OK(vmmem_free(pool, ptr));
    EXPECT(reserved_after_release() == SIZE);

    OK(vmmem_graph_memory_begin(memory, NULL));
    begin_capture();
    OK(vmmem_graph_memory_alloc(memory, SIZE, 256, VMMEM_ZERO, stream, &again));
    CUgraphExec graph = end_capture();
    OK(vmmem_graph_memory_end(memory, NULL));
    EXPECT(again == ptr);

    EXPECT(vmmem_graph_memory_alloc_at(memory, ptr, SIZE, 0, stream) == VMMEM_INVALID_POINTER);
    OK(vmmem_free(pool, ptr));
    EXPECT(vmmem_graph_memory_alloc_at(memory, ptr, 2 * SIZE, 0, stream) == VMMEM_INVALID_POINTER);
    OK(vmmem_graph_memory_alloc_at(memory, ptr, SIZE, 0, stream));
    fill(ptr, 1, stream);
    CU(cuGraphLaunch(graph, stream));
    CU(cuGraphExecDestroy(graph));

    OK(vmmem_graph_memory_release(memory));
    EXPECT(reserved_after_release() == SIZE && holds(ptr, 0));
    OK(vmmem_free(pool, ptr));
    EXPECT(reserved_after_release() == 0);
}

static void test_refusals(void) {
    vmmem_graph_memory *memory;
    vmmem_allocator *naive, *host;
    OK(vmmem_allocator_create(GPU, VMMEM_NAIVE, &naive));
    OK(vmmem_allocator_create(CPU, VMMEM_POOLED, &host));
    EXPECT(vmmem_graph_memory_create(naive, &memory) == VMMEM_INVALID_ARGUMENT);
    EXPECT(vmmem_graph_memory_create(host, &memory) == VMMEM_INVALID_ARGUMENT);
    vmmem_allocator_unref(naive);
    vmmem_allocator_unref(host);

    OK(vmmem_graph_memory_create(pool, &memory));
    EXPECT(vmmem_graph_memory_end(memory, stream) == VMMEM_INVALID_ARGUMENT);
    void *ptr;
    begin_capture();
    EXPECT(vmmem_alloc(pool, 1, 256, 0, stream, &ptr) == VMMEM_DEVICE_ERROR);
    EXPECT(vmmem_cuda_stream_wait(0, NULL, 0, stream) == VMMEM_DEVICE_ERROR);
    CU(cuGraphExecDestroy(end_capture()));
    OK(vmmem_graph_memory_release(memory));
}

int main(void) {
    OK(vmmem_allocator_create(GPU, VMMEM_POOLED, &pool));
    OK(vmmem_cuda_stream_create(0, &stream));
    OK(vmmem_cuda_stream_create(0, &side));
    CUcontext context;
    CU(cuDevicePrimaryCtxRetain(&context, 0));
    CU(cuCtxSetCurrent(context));

    test_a_capture_that_forks();
    test_a_framework_that_chooses_the_memory();
    test_refusals();

    vmmem_cuda_stream_destroy(0, stream);
    vmmem_cuda_stream_destroy(0, side);
    vmmem_allocator_unref(pool);
    return 0;
}
