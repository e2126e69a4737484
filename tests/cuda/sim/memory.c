/* Device memory, pinned memory and the virtual memory calls. The CPU cannot access a device
 * address. Its bytes are kept elsewhere, encoded so that memory never written reads as 0xCD. */
#include <sys/mman.h>

#include "sim.h"

enum { DIRT = 0xcd, HOST_PAGE = 4096, ALLOCATION_OFFSET = 256 };

struct physical {
    CUcontext context;
    size_t size;
    uint8_t *bytes;
    int references; /* the handle, and each mapping */
    bool released;
};

enum kind { ALLOCATED, MAPPED, HOST_ALLOCATED, HOST_REGISTERED, RESERVED };

struct area {
    uintptr_t start;
    size_t size;
    enum kind kind;
    struct physical *physical;
    unsigned accessible; /* a bit for each device */
};

/* Sorted by address. */
static struct table {
    struct area *areas;
    size_t count;
} backed, reserved;

static struct physical **handles;
static size_t handle_count;

/* ---- Tables ---- */

static size_t first_ending_after(const struct table *table, uintptr_t address) {
    size_t low = 0, high = table->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (table->areas[middle].start + table->areas[middle].size <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static struct area *first_overlap(const struct table *table, uintptr_t start, size_t size) {
    size_t index = first_ending_after(table, start);
    return index < table->count && table->areas[index].start < start + size ? &table->areas[index]
                                                                            : NULL;
}

static struct area *area_at(const struct table *table, uintptr_t address) {
    return first_overlap(table, address, 1);
}

static void insert(struct table *table, struct area area) {
    size_t index = first_ending_after(table, area.start);
    table->areas = checked(realloc(table->areas, ++table->count * sizeof area));
    memmove(&table->areas[index + 1], &table->areas[index],
            (table->count - 1 - index) * sizeof area);
    table->areas[index] = area;
}

static void erase(struct table *table, struct area *area) {
    table->count--;
    memmove(area, area + 1, (size_t)(table->areas + table->count - area) * sizeof *area);
}

static void *map(size_t size, int protection) {
    void *memory = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

/* ---- Access ---- */

enum place place_of(uintptr_t address) {
    struct area *area = area_at(&backed, address);
    if (area)
        return area->physical ? ON_DEVICE : PAGE_LOCKED;
    if (area_at(&reserved, address))
        return ON_DEVICE;
    return PAGEABLE;
}

CUresult check_region(struct region region, CUcontext context) {
    if (place_of(region.start) == PAGEABLE)
        return CUDA_SUCCESS;
    for (uintptr_t address = region.start; address < region.start + region.size;) {
        struct area *area = area_at(&backed, address);
        REQUIRE(area, "%#zx is not mapped", (size_t)address);
        CUcontext user = context || !area->physical ? context : area->physical->context;
        REQUIRE(!area->physical || area->accessible >> user->device & 1,
                "device %d has no access to %#zx", user->device, (size_t)address);
        address = area->start + area->size;
    }
    return CUDA_SUCCESS;
}

static void scramble(uint8_t *restrict to, const uint8_t *restrict from, size_t size, uint8_t key) {
    for (size_t index = 0; index < size; index++)
        to[index] = from[index] ^ key;
}

static void transfer(struct region region, uint8_t *read_to, const uint8_t *write_from) {
    for (size_t done = 0, size; done < region.size; done += size) {
        uintptr_t address = region.start + done;
        struct area *area = area_at(&backed, address);
        size = region.size - done;
        if (area && area->start + area->size - address < size)
            size = area->start + area->size - address;
        bool on_device = area && area->physical;
        uint8_t *bytes =
            on_device ? area->physical->bytes + (address - area->start) : (uint8_t *)address;
        if (read_to)
            scramble(read_to + done, bytes, size, on_device ? DIRT : 0);
        else
            scramble(bytes, write_from + done, size, on_device ? DIRT : 0);
    }
}

void read_region(struct region region, uint8_t *bytes) { transfer(region, bytes, NULL); }

void write_region(struct region region, const uint8_t *bytes) { transfer(region, NULL, bytes); }

static CUresult check_unused(const struct area *area) {
    REQUIRE(!has_pending_work(area->start, area->size), "work is still pending on %#zx",
            (size_t)area->start);
    return CUDA_SUCCESS;
}

/* ---- Physical memory ---- */

static CUresult create_physical(CUcontext context, size_t size, struct physical **physical) {
    if (size > settings.memory - context->used_bytes)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *physical = checked(malloc(sizeof **physical));
    **physical =
        (struct physical){context, size, checked(map(size, PROT_READ | PROT_WRITE)), 1, false};
    context->used_bytes += size;
    return CUDA_SUCCESS;
}

/* The record is never freed, so that a later use of its handle can be detected. */
static void unref_physical(struct physical *physical) {
    if (--physical->references)
        return;
    physical->context->used_bytes -= physical->size;
    munmap(physical->bytes, physical->size);
}

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    CALL(NEEDS_CONTEXT);
    *free_bytes = settings.memory - current_context()->used_bytes;
    *total_bytes = settings.memory;
    return CUDA_SUCCESS;
}

/* Aligned to 256 bytes and no more, which is all that may be assumed. */
CUresult cuMemAlloc(CUdeviceptr *ptr, size_t size) {
    CALL(NEEDS_CONTEXT | UNSAFE);
    REQUIRE(size > 0, "the size is 0");
    struct physical *physical;
    TRY(create_physical(current_context(), size, &physical));
    *ptr = (uintptr_t)checked(map(size + ALLOCATION_OFFSET, PROT_NONE)) + ALLOCATION_OFFSET;
    insert(&backed,
           (struct area){*ptr, size, ALLOCATED, physical, 1u << current_context()->device});
    live[ALLOCATIONS]++;
    return CUDA_SUCCESS;
}

static CUresult find_exactly(uintptr_t start, enum kind kind, struct area **area) {
    *area = area_at(&backed, start);
    REQUIRE(*area && (*area)->start == start && (*area)->kind == kind,
            "%#zx is not the start of such memory", (size_t)start);
    return check_unused(*area);
}

CUresult cuMemFree(CUdeviceptr ptr) {
    CALL(NEEDS_CONTEXT | UNSAFE);
    struct area *area;
    TRY(find_exactly(ptr, ALLOCATED, &area));
    if (area->physical->context != current_context())
        return violation(CUDA_ERROR_INVALID_CONTEXT, "the memory is of another context");
    munmap((void *)(ptr - ALLOCATION_OFFSET), area->size + ALLOCATION_OFFSET);
    unref_physical(area->physical);
    free(area->physical);
    erase(&backed, area);
    live[ALLOCATIONS]--;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr ptr) {
    CALL(NEEDS_INIT);
    struct area *area = area_at(&backed, ptr);
    if (area && attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
        *(unsigned *)data = area->physical ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    else if (area && attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        *(int *)data = area->physical ? area->physical->context->device : 0;
    else
        return area ? CUDA_ERROR_NOT_SUPPORTED : CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}

/* ---- Pinned memory ---- */

CUresult cuMemHostAlloc(void **ptr, size_t size, unsigned flags) {
    (void)flags;
    CALL(NEEDS_CONTEXT | UNSAFE);
    REQUIRE(size > 0, "the size is 0");
    if (!(*ptr = map(size, PROT_READ | PROT_WRITE)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    memset(*ptr, DIRT, size);
    insert(&backed, (struct area){.start = (uintptr_t)*ptr, .size = size, .kind = HOST_ALLOCATED});
    live[PINNED]++;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void **ptr, size_t size) { return cuMemHostAlloc(ptr, size, 0); }

CUresult cuMemFreeHost(void *ptr) {
    CALL(NEEDS_CONTEXT | UNSAFE);
    struct area *area;
    TRY(find_exactly((uintptr_t)ptr, HOST_ALLOCATED, &area));
    munmap(ptr, area->size);
    erase(&backed, area);
    live[PINNED]--;
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *ptr, size_t size, unsigned flags) {
    (void)flags;
    CALL(NEEDS_CONTEXT | UNSAFE);
    if (first_overlap(&backed, (uintptr_t)ptr, size))
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    insert(&backed, (struct area){.start = (uintptr_t)ptr, .size = size, .kind = HOST_REGISTERED});
    live[PINNED]++;
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *ptr) {
    CALL(NEEDS_CONTEXT | UNSAFE);
    struct area *area;
    TRY(find_exactly((uintptr_t)ptr, HOST_REGISTERED, &area));
    erase(&backed, area);
    live[PINNED]--;
    return CUDA_SUCCESS;
}

/* ---- Virtual memory ---- */

static CUresult context_for(const CUmemLocation *location, CUcontext *context) {
    REQUIRE(location->type == CU_MEM_LOCATION_TYPE_DEVICE && location->id >= 0 &&
                location->id < settings.devices,
            "the location is not a device");
    *context = &contexts[location->id];
    return (*context)->has_virtual_memory ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

static bool is_granular(size_t value) { return value % settings.granularity == 0; }

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    (void)option;
    CALL(NEEDS_INIT);
    CUcontext context = NULL;
    *granularity = settings.granularity;
    return context_for(&properties->location, &context);
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    (void)hint;
    CALL(NEEDS_INIT | UNSAFE);
    REQUIRE(size && size % HOST_PAGE == 0 && !(alignment & (alignment - 1)) && !flags,
            "the size, alignment or flags are wrong");
    alignment = alignment > settings.granularity ? alignment : settings.granularity;
    uintptr_t raw = (uintptr_t)map(size + alignment, PROT_NONE);
    if (!raw)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *ptr = (raw + alignment - 1) & ~(alignment - 1);
    munmap((void *)raw, *ptr - raw);
    munmap((void *)(*ptr + size), raw + alignment - *ptr);
    insert(&reserved, (struct area){.start = *ptr, .size = size, .kind = RESERVED});
    live[RESERVATIONS]++;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
    CALL(NEEDS_INIT | UNSAFE);
    struct area *area = area_at(&reserved, ptr);
    REQUIRE(area && area->start == ptr && area->size == size, "that is not one whole reservation");
    REQUIRE(!first_overlap(&backed, ptr, size), "the reservation still has mappings");
    munmap((void *)ptr, size);
    erase(&reserved, area);
    live[RESERVATIONS]--;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    CALL(NEEDS_INIT | UNSAFE);
    CUcontext context = NULL;
    struct physical *physical;
    TRY(context_for(&properties->location, &context));
    REQUIRE(size && is_granular(size) && !flags &&
                properties->type == CU_MEM_ALLOCATION_TYPE_PINNED,
            "the size, flags or type are wrong");
    TRY(create_physical(context, size, &physical));
    handles = checked(realloc(handles, ++handle_count * sizeof *handles));
    handles[handle_count - 1] = physical;
    *handle = handle_count;
    live[HANDLES]++;
    return CUDA_SUCCESS;
}

static CUresult find_handle(CUmemGenericAllocationHandle handle, struct physical **physical) {
    *physical = handle - 1 < handle_count ? handles[handle - 1] : NULL;
    REQUIRE(*physical && !(*physical)->released, "memory handle %llu is dead", handle);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    CALL(NEEDS_INIT | UNSAFE);
    struct physical *physical;
    TRY(find_handle(handle, &physical));
    physical->released = true;
    unref_physical(physical);
    live[HANDLES]--;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    CALL(NEEDS_INIT | UNSAFE);
    struct physical *physical;
    TRY(find_handle(handle, &physical));
    struct area *reservation = area_at(&reserved, ptr);
    REQUIRE(is_granular(ptr) && !offset && !flags, "the address, offset or flags are wrong");
    REQUIRE(size == physical->size, "only a whole handle can be mapped");
    REQUIRE(reservation && ptr + size <= reservation->start + reservation->size,
            "the range is not within one reservation");
    REQUIRE(!first_overlap(&backed, ptr, size), "the range is already mapped");
    insert(&backed, (struct area){ptr, size, MAPPED, physical, 0});
    physical->references++;
    live[MAPPINGS]++;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
    CALL(NEEDS_INIT | UNSAFE);
    struct area *area;
    TRY(find_exactly(ptr, MAPPED, &area));
    REQUIRE(size == area->size, "that is not one whole mapping");
    unref_physical(area->physical);
    erase(&backed, area);
    live[MAPPINGS]--;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *grants, size_t count) {
    CALL(NEEDS_INIT | UNSAFE);
    for (uintptr_t address = ptr; address < ptr + size;) {
        struct area *area = area_at(&backed, address);
        REQUIRE(area && area->kind == MAPPED && area->start == address &&
                    area->size <= ptr + size - address,
                "the range is not made of whole mappings");
        for (const CUmemAccessDesc *grant = grants; grant < grants + count; grant++) {
            CUcontext context = NULL;
            TRY(context_for(&grant->location, &context));
            area->accessible &= ~(1u << context->device);
            area->accessible |= (grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
                                << context->device;
        }
        address += area->size;
    }
    return CUDA_SUCCESS;
}
