/* Shared memory on a device: one exportable handle of the virtual memory API. The handle is
 * released as soon as it is mapped, because the mapping and the descriptor each keep the memory. */
#include "backends/cuda.h"
#include "backends/shared.h"
#include "support/error.h"

/* ---- These need the device's context ---- */

static vmmem_status require_sharing(const struct cuda_device *device) {
    int exportable = 0;
    if (device->backend.paging)
        TRY(CU(cuDeviceGetAttribute, &exportable, CU_ATTRIBUTE_EXPORTS_DESCRIPTORS,
               device->handle));
    if (!exportable)
        return fail(VMMEM_DEVICE_ERROR, "cuda:%d cannot share memory between processes: %s",
                    device->backend.device.id,
                    device->backend.paging ? "it cannot export memory as a file descriptor"
                                           : "it lacks the virtual memory API");
    return VMMEM_OK;
}

/* Being on the device's list is what gives later peers access. */
static vmmem_status map_and_list(struct cuda_device *device, cu_u64 handle,
                                 struct cuda_mapping *listed) {
    TRY(CU(cuMemMap, listed->address, listed->size, 0, handle, 0));
    pthread_mutex_lock(&device->mappings_lock);
    cuda_admit_active_peers(device);
    vmmem_status status = cuda_allow_access(device, listed->address, listed->size);
    if (status == VMMEM_OK)
        list_append(&device->mappings, &listed->link);
    pthread_mutex_unlock(&device->mappings_lock);
    if (status != VMMEM_OK)
        (void)CU_UNDO(cuMemUnmap, listed->address, listed->size);
    return status;
}

static vmmem_status map_handle(struct cuda_device *device, cu_u64 handle, size_t size,
                               struct shared_mapping *mapping) {
    struct cuda_mapping *listed = malloc(sizeof *listed);
    if (!listed)
        return fail_bookkeeping();
    cu_u64 address;
    vmmem_status status = CU(cuMemAddressReserve, &address, size, device->backend.page_size, 0, 0);
    if (status == VMMEM_OK) {
        *listed = (struct cuda_mapping){.address = address, .size = size};
        if ((status = map_and_list(device, handle, listed)) != VMMEM_OK)
            (void)CU_UNDO(cuMemAddressFree, address, size);
    }
    if (status == VMMEM_OK)
        *mapping = (struct shared_mapping){device->backend.device, (void *)address, size, listed};
    else
        free(listed);
    return status;
}

static void unmap_and_unlist(struct cuda_device *device, struct cuda_mapping *listed) {
    pthread_mutex_lock(&device->mappings_lock);
    list_remove(&listed->link);
    pthread_mutex_unlock(&device->mappings_lock);
    if (CU_UNDO(cuMemUnmap, listed->address, listed->size))
        (void)CU_UNDO(cuMemAddressFree, listed->address, listed->size);
    free(listed);
}

/* On a new stream, so that it waits for none of the program's work, and touches no capture. */
static vmmem_status fill_with_zeros(const struct shared_mapping *mapping) {
    void *stream;
    TRY(CU(cuStreamCreate, &stream, CU_NON_BLOCKING));
    vmmem_status status = CU(cuMemsetD8Async, (cu_u64)mapping->data, 0, mapping->size, stream);
    if (status == VMMEM_OK && (status = CU(cuStreamSynchronize, stream)) != VMMEM_OK)
        driver.cuStreamSynchronize(stream); /* The memory is about to be unmapped. */
    (void)CU_UNDO(cuStreamDestroy, stream);
    return status;
}

static vmmem_status prepare_and_export(struct cuda_device *device, cu_u64 handle, size_t size,
                                       int *descriptor, struct shared_mapping *mapping) {
    TRY(map_handle(device, handle, size, mapping));
    vmmem_status status = fill_with_zeros(mapping);
    if (status == VMMEM_OK)
        status = CU(cuMemExportToShareableHandle, descriptor, handle, CU_HANDLE_DESCRIPTOR, 0);
    if (status != VMMEM_OK)
        unmap_and_unlist(device, mapping->cuda);
    return status;
}

static vmmem_status create_on(struct cuda_device *device, vmmem_shared *shared,
                              struct shared_mapping *mapping) {
    TRY(require_sharing(device));
    if (shared->nbytes > device->total_bytes)
        return fail(VMMEM_OUT_OF_MEMORY, "more than the device has");
    TRY(CU(cuDeviceGetUuid, shared->device_uuid, device->handle));
    struct cu_allocation allocation = {.type = CU_ALLOCATION_PINNED,
                                       .handle_types = CU_HANDLE_DESCRIPTOR,
                                       .location = {CU_LOCATION_DEVICE, device->handle},
                                       .rdma_capable = device->rdma_capable};
    size_t size = shared_size(shared->nbytes, device->backend.page_size);
    cu_u64 handle;
    TRY(CU(cuMemCreate, &handle, size, &allocation, 0));
    vmmem_status status = prepare_and_export(device, handle, size, &shared->descriptor, mapping);
    (void)CU_UNDO(cuMemRelease, handle);
    return status;
}

static vmmem_status open_on(struct cuda_device *device, const vmmem_shared *shared,
                            struct shared_mapping *mapping) {
    TRY(require_sharing(device));
    cu_u64 handle;
    TRY(CU(cuMemImportFromShareableHandle, &handle, (void *)(intptr_t)shared->descriptor,
           CU_HANDLE_DESCRIPTOR));
    vmmem_status status =
        map_handle(device, handle, shared_size(shared->nbytes, device->backend.page_size), mapping);
    (void)CU_UNDO(cuMemRelease, handle);
    return status;
}

/* ---- The operations ---- */

static vmmem_status device_create(vmmem_shared *shared, struct shared_mapping *mapping) {
    struct cuda_scope scope;
    ASSERT(mapping->device.type == VMMEM_CUDA);
    TRY(cuda_enter(mapping->device.id, &scope));
    return cuda_leave(&scope, create_on(scope.device, shared, mapping));
}

static vmmem_status device_open(const vmmem_shared *shared, struct shared_mapping *mapping) {
    struct cuda_scope scope;
    int id;
    TRY(cuda_device_with_uuid(shared->device_uuid, &id));
    TRY(cuda_enter(id, &scope));
    return cuda_leave(&scope, open_on(scope.device, shared, mapping));
}

static void device_unmap(const struct shared_mapping *mapping) {
    struct cuda_scope scope;
    ASSERT(mapping->cuda && mapping->cuda->address == (uintptr_t)mapping->data);
    if (!cuda_enter_to_undo(mapping->device.id, &scope))
        return; /* in a forked child */
    unmap_and_unlist(scope.device, mapping->cuda);
    cuda_leave(&scope, VMMEM_OK);
}

const struct sharing_ops cuda_sharing = {device_create, device_open, device_unmap};
