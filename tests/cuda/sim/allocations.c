/* Memory that comes with its address: device, managed and pinned. */
#include <sys/mman.h>

#include "memory.h"

/* Device addresses are aligned to this and no more, which is all that may be assumed. */
enum { ALLOCATION_OFFSET = 256 };

/* ---- Physical memory ---- */

static size_t free_bytes_of(CUcontext context) {
    return context->used_bytes < settings.memory ? settings.memory - context->used_bytes : 0;
}

CUresult create_physical(CUcontext context, size_t size, struct physical **physical) {
    if (size > free_bytes_of(context))
        return CUDA_ERROR_OUT_OF_MEMORY;
    *physical = checked(malloc(sizeof **physical));
    **physical = (struct physical){.context = context,
                                   .size = size,
                                   .bytes = checked(map_pages(size, PROT_READ | PROT_WRITE)),
                                   .references = 1};
    context->used_bytes += size;
    return CUDA_SUCCESS;
}

void unref_physical(struct physical *physical) {
    if (--physical->references)
        return;
    if (physical->sharing)
        stop_exporting(physical);
    if (physical->exporting != FROM_DESCRIPTOR)
        physical->context->used_bytes -= physical->size;
    munmap(physical->bytes, physical->size);
    free(physical);
}

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    CALL(NEEDS_CONTEXT);
    *free_bytes = free_bytes_of(current_context());
    *total_bytes = settings.memory;
    return CUDA_SUCCESS;
}

/* ---- Device and managed memory ---- */

/* The CPU faults on the address. */
struct area *add_device_area(enum kind kind, struct physical *physical) {
    uintptr_t pages = (uintptr_t)checked(map_pages(physical->size + ALLOCATION_OFFSET, PROT_NONE));
    return add_area((struct area){.start = pages + ALLOCATION_OFFSET,
                                  .size = physical->size,
                                  .kind = kind,
                                  .context = current_context(),
                                  .physical = physical});
}

void remove_device_area(struct area *area) {
    munmap((void *)(area->start - ALLOCATION_OFFSET), area->size + ALLOCATION_OFFSET);
    remove_area(area);
}

static void add_host_area(enum kind kind, void *ptr, size_t size) {
    add_area((struct area){
        .start = (uintptr_t)ptr, .size = size, .kind = kind, .context = current_context()});
}

static CUresult allocate_on_host(enum kind kind, size_t size, void **ptr) {
    REQUIRE(size > 0, "the size is 0");
    if (!(*ptr = map_pages(size, PROT_READ | PROT_WRITE)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    memset(*ptr, DIRT, size);
    add_host_area(kind, *ptr, size);
    return CUDA_SUCCESS;
}

static CUresult free_on_host(enum kind kind, uintptr_t start) {
    struct area *area;
    TRY(find_unused_area(start, kind, &area));
    munmap((void *)start, area->size);
    remove_area(area);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *ptr, size_t size) {
    CALL(NEEDS_CONTEXT | UNSAFE | MAY_SYNCHRONIZE);
    REQUIRE(size > 0, "the size is 0");
    struct physical *physical;
    TRY(create_physical(current_context(), size, &physical));
    *ptr = add_device_area(ALLOCATED, physical)->start;
    live[ALLOCATIONS]++;
    return CUDA_SUCCESS;
}

/* Managed memory can exceed the device's, so it is not counted against that. */
CUresult cuMemAllocManaged(CUdeviceptr *ptr, size_t size, unsigned flags) {
    CALL(NEEDS_CONTEXT | UNSAFE | MAY_SYNCHRONIZE);
    REQUIRE(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST, "the flags are wrong");
    void *memory = NULL;
    TRY(allocate_on_host(MANAGED, size, &memory));
    *ptr = (uintptr_t)memory;
    live[ALLOCATIONS]++;
    return CUDA_SUCCESS;
}

static CUresult free_on_device(uintptr_t start) {
    struct area *area;
    TRY(find_unused_area(start, ALLOCATED, &area));
    REQUIRE_OR(CUDA_ERROR_INVALID_CONTEXT, area->context == current_context(),
               "the memory is of another context");
    unref_physical(area->physical);
    remove_device_area(area);
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr ptr) {
    CALL(NEEDS_CONTEXT | UNSAFE | MAY_SYNCHRONIZE);
    struct area *area = area_at(ptr);
    TRY(area && area->kind == MANAGED ? free_on_host(MANAGED, ptr) : free_on_device(ptr));
    live[ALLOCATIONS]--;
    return CUDA_SUCCESS;
}

/* ---- Pinned memory ---- */

CUresult cuMemHostAlloc(void **ptr, size_t size, unsigned flags) {
    (void)flags;
    CALL(NEEDS_CONTEXT | UNSAFE | MAY_SYNCHRONIZE);
    TRY(allocate_on_host(HOST_ALLOCATED, size, ptr));
    live[PINNED]++;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void **ptr, size_t size) { return cuMemHostAlloc(ptr, size, 0); }

CUresult cuMemFreeHost(void *ptr) {
    CALL(NEEDS_CONTEXT | UNSAFE | MAY_SYNCHRONIZE);
    TRY(free_on_host(HOST_ALLOCATED, (uintptr_t)ptr));
    live[PINNED]--;
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *ptr, size_t size, unsigned flags) {
    (void)flags;
    CALL(NEEDS_CONTEXT | UNSAFE | MAY_SYNCHRONIZE);
    REQUIRE(size > 0, "the size is 0");
    if (area_within((uintptr_t)ptr, size))
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    add_host_area(HOST_REGISTERED, ptr, size);
    live[PINNED]++;
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *ptr) {
    CALL(NEEDS_CONTEXT | UNSAFE | MAY_SYNCHRONIZE);
    struct area *area;
    TRY(find_unused_area((uintptr_t)ptr, HOST_REGISTERED, &area));
    remove_area(area);
    live[PINNED]--;
    return CUDA_SUCCESS;
}
