/* Reservations of addresses, handles of physical memory, and the mappings between them. */
#include <sys/mman.h>
#include <unistd.h>

#include "memory.h"

/* A handle is an index plus one. None is reused, so that any use of a released one is detected. */
static struct physical **handles;
static size_t handle_count;

static CUresult context_for(const CUmemLocation *location, CUcontext *context) {
    *context = NULL;
    REQUIRE(location->type == CU_MEM_LOCATION_TYPE_DEVICE && location->id >= 0 &&
                location->id < (int)settings.devices,
            "the location is not a device");
    *context = &contexts[location->id];
    bool refused =
        has_bit(settings.no_vmm, location->id) || settings.vmm_refused == REFUSE_ALL_CALLS;
    return refused ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
}

/* The documentation does not say whether these calls break a capture. PyTorch's expandable segments
 * rely on their not doing so. */
int mapping_call(void) { return settings.maps_in_capture ? 0 : UNSAFE; }

static bool is_granular(size_t value) { return value % settings.granularity == 0; }

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    (void)option;
    CALL(NEEDS_INIT);
    CUcontext context;
    TRY(context_for(&properties->location, &context));
    *granularity = settings.granularity;
    return CUDA_SUCCESS;
}

/* ---- Reservations ---- */

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    (void)hint;
    CALL(NEEDS_INIT | mapping_call());
    if (settings.vmm_refused == REFUSE_ALL_CALLS)
        return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE(size && size % HOST_PAGE == 0 && !(alignment & (alignment - 1)) && !flags,
            "the size, alignment or flags are wrong");
    alignment = alignment > settings.granularity ? alignment : settings.granularity;
    uintptr_t raw = (uintptr_t)map_pages(size + alignment, PROT_NONE);
    if (!raw)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *ptr = (raw + alignment - 1) & ~(alignment - 1);
    munmap((void *)raw, *ptr - raw);
    munmap((void *)(*ptr + size), raw + alignment - *ptr);
    add_area((struct area){.start = *ptr, .size = size, .kind = RESERVED});
    live[RESERVATIONS]++;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
    CALL(NEEDS_INIT | mapping_call());
    struct area *area = reservation_at(ptr);
    REQUIRE(area && area->start == ptr && area->size == size, "that is not one whole reservation");
    REQUIRE(!area_within(ptr, size), "the reservation still has mappings");
    munmap((void *)ptr, size);
    remove_area(area);
    live[RESERVATIONS]--;
    return CUDA_SUCCESS;
}

/* ---- Handles ---- */

CUmemGenericAllocationHandle add_memory_handle(struct physical *physical) {
    handles = checked(realloc(handles, ++handle_count * sizeof *handles));
    handles[handle_count - 1] = physical;
    live[HANDLES]++;
    return handle_count;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    CALL(NEEDS_INIT | mapping_call());
    CUcontext context;
    TRY(context_for(&properties->location, &context));
    if (settings.vmm_refused == REFUSE_CREATION)
        return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE(size && is_granular(size) && !flags &&
                properties->type == CU_MEM_ALLOCATION_TYPE_PINNED,
            "the size, flags or type are wrong");
    /* Programs try each type of handle in turn, so a refusal is no violation. */
    bool exportable = properties->requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE;
    if (exportable &&
        (properties->requestedHandleTypes != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ||
         !can_export(context->device)))
        return CUDA_ERROR_NOT_SUPPORTED;
    bool rdma_capable = properties->allocFlags.gpuDirectRDMACapable;
    if (rdma_capable)
        TRY(has_bit(settings.no_rdma, context->device) ? CUDA_ERROR_INVALID_DEVICE
                                                       : (CUresult)settings.rdma_error);
    struct physical *physical;
    TRY(create_physical(context, size, &physical));
    physical->rdma_capable = rdma_capable;
    physical->exporting = exportable ? EXPORTABLE : UNEXPORTABLE;
    *handle = add_memory_handle(physical);
    return CUDA_SUCCESS;
}

CUresult find_physical(CUmemGenericAllocationHandle handle, struct physical **physical) {
    *physical = handle - 1 < handle_count ? handles[handle - 1] : NULL;
    REQUIRE(*physical, "memory handle %llu is dead", handle);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    CALL(NEEDS_INIT | mapping_call());
    struct physical *physical;
    TRY(find_physical(handle, &physical));
    handles[handle - 1] = NULL;
    if (physical->exporting == EXPORTED)
        close(physical->file);
    unref_physical(physical);
    live[HANDLES]--;
    return CUDA_SUCCESS;
}

/* ---- Mappings ---- */

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    CALL(NEEDS_INIT | mapping_call());
    struct physical *physical;
    TRY(find_physical(handle, &physical));
    struct area *reservation = reservation_at(ptr);
    REQUIRE(is_granular(ptr) && !offset && !flags, "the address, offset or flags are wrong");
    REQUIRE(size == physical->size, "only a whole handle can be mapped");
    REQUIRE(reservation && ptr + size <= reservation->start + reservation->size,
            "the range is not within one reservation");
    REQUIRE(!area_within(ptr, size), "the range is already mapped");
    add_area((struct area){.start = ptr,
                           .size = size,
                           .kind = MAPPED,
                           .context = physical->context,
                           .physical = physical});
    physical->references++;
    live[MAPPINGS]++;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
    CALL(NEEDS_INIT | mapping_call() | MAY_SYNCHRONIZE);
    struct area *area;
    TRY(find_unused_area(ptr, MAPPED, &area));
    REQUIRE(size == area->size, "that is not one whole mapping");
    unref_physical(area->physical);
    remove_area(area);
    live[MAPPINGS]--;
    return CUDA_SUCCESS;
}

static CUresult check_grant(const struct area *area, const CUmemAccessDesc *grant) {
    CUcontext user;
    TRY(context_for(&grant->location, &user));
    REQUIRE_OR(CUDA_ERROR_INVALID_DEVICE,
               user == area->context || can_be_peers(user->device, area->context->device),
               "device %d cannot be a peer of device %d", user->device, area->context->device);
    return CUDA_SUCCESS;
}

static void apply_grant(struct area *area, const CUmemAccessDesc *grant) {
    unsigned bit = 1u << grant->location.id;
    area->readable &= ~bit;
    area->writable &= ~bit;
    area->readable |= grant->flags & CU_MEM_ACCESS_FLAGS_PROT_READ ? bit : 0;
    area->writable |= grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ? bit : 0;
}

/* A call that fails changes nothing. */
CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *grants, size_t count) {
    CALL(NEEDS_INIT | mapping_call() | MAY_SYNCHRONIZE);
    struct area *area;
    for (uintptr_t address = ptr; address < ptr + size; address += area->size) {
        area = area_at(address);
        REQUIRE(area && area->kind == MAPPED && area->start == address &&
                    area->size <= ptr + size - address,
                "the range is not made of whole mappings");
        for (size_t index = 0; index < count; index++)
            TRY(check_grant(area, &grants[index]));
    }
    for (uintptr_t address = ptr; address < ptr + size; address += area->size) {
        area = area_at(address);
        for (size_t index = 0; index < count; index++)
            apply_grant(area, &grants[index]);
    }
    return CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location, CUdeviceptr ptr) {
    CALL(NEEDS_INIT);
    CUcontext user;
    TRY(context_for(location, &user));
    struct area *area = area_at(ptr);
    if (!area || area->kind != MAPPED)
        return CUDA_ERROR_INVALID_VALUE;
    *flags = has_bit(area->writable, user->device)   ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
             : has_bit(area->readable, user->device) ? CU_MEM_ACCESS_FLAGS_PROT_READ
                                                     : CU_MEM_ACCESS_FLAGS_PROT_NONE;
    return CUDA_SUCCESS;
}
