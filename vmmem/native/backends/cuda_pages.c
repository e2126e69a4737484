/* A device's virtual memory. The tag of a page, or of a bundle's first, points to its mapping. */
#include "backends/cuda.h"
#include "support/error.h"

/* Creating a handle takes about 0.2 ms however large it is. Beyond this size, little more time is
 * saved, and a small block that lands in an idle bundle would keep too much memory in use. */
#define LARGEST_BUNDLE (32 * MIB)
#define DEVICE_PAGE (2 * MIB)

enum {
    /* A pool needs more addresses than memory, because of its holes. But each stream that grows has
     * ranges of its own, so one range is kept to this multiple of the device's size. */
    ADDRESSES_PER_BYTE = 2,
    /* If the driver refuses a range, one this many times smaller is tried. */
    SHRINK_FACTOR = 8,
};

/* ---- Addresses ---- */

static vmmem_status device_alloc_addresses(struct backend *self, size_t needed, size_t *size,
                                           uintptr_t *base) {
    struct cuda_scope scope;
    TRY(cuda_enter(self->device.id, &scope));
    cu_u64 address = 0;
    vmmem_status status;
    size_t wanted = min_size(*size, ADDRESSES_PER_BYTE * scope.device->total_bytes);
    do {
        *size = max_size(align_down(wanted, self->page_size), needed);
        status = CU(cuMemAddressReserve, &address, *size, self->page_size, 0, 0);
        wanted /= SHRINK_FACTOR;
    } while (status == VMMEM_OUT_OF_MEMORY && *size > needed);
    *base = address;
    return cuda_leave(&scope, status);
}

/* ---- Mappings: all with the device's context and its mappings_lock ---- */

static struct cu_allocation allocation_on(const struct cuda_device *device) {
    return (struct cu_allocation){.type = CU_ALLOCATION_PINNED,
                                  .location = {CU_LOCATION_DEVICE, device->handle},
                                  .rdma_capable = device->rdma_capable};
}

static struct cuda_mapping *mapping_of(page_tag tag) {
    ASSERT(tag && tag != TAG_BUNDLED);
    return (struct cuda_mapping *)(uintptr_t)tag;
}

static bool destroy_mapping(struct cuda_mapping *mapping) {
    if (!CU_UNDO(cuMemUnmap, mapping->address, mapping->size))
        return false;
    (void)CU_UNDO(cuMemRelease, mapping->handle);
    list_remove(&mapping->link);
    free(mapping);
    return true;
}

/* Tries again to destroy each stale mapping. Returns whether none is left at these addresses. */
static bool clear_stale_mappings(struct cuda_device *device, uintptr_t address, size_t size) {
    bool clear = true;
    list_for_each(mapping, &device->stale_mappings, struct cuda_mapping, link) {
        bool in_the_way =
            mapping->address < address + size && address < mapping->address + mapping->size;
        clear &= destroy_mapping(mapping) || !in_the_way;
    }
    return clear;
}

/* Clears the tags of some whole mappings. With `may_refuse`, it changes nothing and returns false
 * if the driver will not unmap the first. */
static bool drop_mappings(struct cuda_device *device, page_tag *tags, size_t pages,
                          bool may_refuse) {
    ASSERT(tags[0] != TAG_BUNDLED);
    for (size_t page = 0; page < pages; tags[page++] = 0) {
        if (!tags[page] || tags[page] == TAG_BUNDLED)
            continue;
        struct cuda_mapping *mapping = mapping_of(tags[page]);
        ASSERT(mapping->size <= (pages - page) * device->backend.page_size);
        if (destroy_mapping(mapping))
            continue;
        if (may_refuse && page == 0)
            return false;
        list_remove(&mapping->link);
        list_append(&device->stale_mappings, &mapping->link);
    }
    return true;
}

static vmmem_status create_mapping(struct cuda_device *device, uintptr_t address, size_t pages,
                                   page_tag *tags) {
    struct cu_allocation allocation = allocation_on(device);
    struct cuda_mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return VMMEM_OUT_OF_MEMORY;
    *mapping = (struct cuda_mapping){.address = address, .size = pages * device->backend.page_size};
    vmmem_status status = CU(cuMemCreate, &mapping->handle, mapping->size, &allocation, 0);
    if (status == VMMEM_OK &&
        (status = CU(cuMemMap, address, mapping->size, 0, mapping->handle, 0)) != VMMEM_OK)
        (void)CU_UNDO(cuMemRelease, mapping->handle);
    if (status != VMMEM_OK) {
        free(mapping);
        return status;
    }
    list_append(&device->mappings, &mapping->link);
    for (size_t page = 0; page < pages; page++)
        tags[page] = page ? TAG_BUNDLED : (uintptr_t)mapping;
    return VMMEM_OK;
}

static vmmem_status map_new_pages(struct cuda_device *device, uintptr_t address, size_t pages,
                                  size_t bundle_pages, page_tag *tags) {
    size_t page_size = device->backend.page_size;
    ASSERT(pages && bundle_pages);
    if (!clear_stale_mappings(device, address, pages * page_size))
        return fail(VMMEM_DEVICE_ERROR, "CUDA: cuMemUnmap keeps failing at %#zx", (size_t)address);
    cuda_admit_active_peers(device);
    vmmem_status status = VMMEM_OK;
    for (size_t page = 0; page < pages && status == VMMEM_OK; page += bundle_pages)
        status = create_mapping(device, address + page * page_size,
                                min_size(bundle_pages, pages - page), &tags[page]);
    if (status == VMMEM_OK)
        status = cuda_allow_access(device, address, pages * page_size);
    if (status != VMMEM_OK)
        drop_mappings(device, tags, pages, false);
    return status;
}

/* Maps the new address before it unmaps the old, so that a failure leaves the page where it was. */
static enum paging_result remap(struct cuda_device *device, struct cuda_mapping *mapping,
                                uintptr_t to) {
    size_t size = mapping->size;
    ASSERT(size == device->backend.page_size);
    if (!clear_stale_mappings(device, to, size) || driver.cuMemMap(to, size, 0, mapping->handle, 0))
        return PAGING_REFUSED;
    if (cuda_allow_access(device, to, size) != VMMEM_OK ||
        !CU_UNDO(cuMemUnmap, mapping->address, size))
        return CU_UNDO(cuMemUnmap, to, size) ? PAGING_REFUSED : PAGING_LOST;
    mapping->address = to;
    return PAGING_DONE;
}

/* ---- The backend's operations ---- */

static struct cuda_device *lock_mappings(struct cuda_scope *scope) {
    pthread_mutex_lock(&scope->device->mappings_lock);
    return scope->device;
}

static vmmem_status unlock_and_leave(struct cuda_scope *scope, vmmem_status status) {
    pthread_mutex_unlock(&scope->device->mappings_lock);
    return cuda_leave(scope, status);
}

static void device_free_addresses(struct backend *self, uintptr_t base, size_t size) {
    struct cuda_scope scope;
    if (!cuda_enter_to_undo(self->device.id, &scope))
        return;
    if (clear_stale_mappings(lock_mappings(&scope), base, size))
        (void)CU_UNDO(cuMemAddressFree, base, size);
    unlock_and_leave(&scope, VMMEM_OK);
}

static vmmem_status device_commit(struct backend *self, uintptr_t address, size_t pages,
                                  size_t bundle_pages, page_tag *tags) {
    struct cuda_scope scope;
    TRY(cuda_enter(self->device.id, &scope));
    return unlock_and_leave(
        &scope, map_new_pages(lock_mappings(&scope), address, pages, bundle_pages, tags));
}

static enum paging_result device_discard(struct backend *self, uintptr_t address, size_t pages,
                                         page_tag *tags) {
    struct cuda_scope scope;
    ASSERT(mapping_of(tags[0])->address == address);
    if (!cuda_enter_to_undo(self->device.id, &scope))
        return PAGING_REFUSED;
    bool dropped = drop_mappings(lock_mappings(&scope), tags, pages, true);
    unlock_and_leave(&scope, VMMEM_OK);
    return dropped ? PAGING_DONE : PAGING_REFUSED;
}

static enum paging_result device_move(struct backend *self, uintptr_t from, page_tag *from_tag,
                                      uintptr_t to, page_tag *to_tag) {
    struct cuda_scope scope;
    ASSERT(mapping_of(*from_tag)->address == from && !*to_tag);
    if (cuda_enter(self->device.id, &scope) != VMMEM_OK)
        return PAGING_REFUSED;
    enum paging_result result = remap(lock_mappings(&scope), mapping_of(*from_tag), to);
    unlock_and_leave(&scope, VMMEM_OK);
    if (result == PAGING_DONE) {
        *to_tag = *from_tag;
        *from_tag = 0;
    }
    return result;
}

/* An integrated device's figure leaves out the system's file cache, which would make way. */
static size_t device_room(struct backend *self) {
    size_t free_bytes, total_bytes;
    bool known = !cuda_device_of(self)->is_integrated &&
                 vmmem_cuda_memory_info(self->device.id, &free_bytes, &total_bytes) == VMMEM_OK;
    return known ? free_bytes : SIZE_MAX;
}

static vmmem_status device_copy(struct backend *self, uintptr_t to, uintptr_t from, size_t nbytes) {
    struct cuda_scope scope;
    TRY(cuda_enter(self->device.id, &scope));
    vmmem_status status = cuda_refuse_if_capturing(CU_LEGACY_STREAM);
    if (status == VMMEM_OK)
        status = CU(cuMemcpyAsync, to, from, nbytes, CU_LEGACY_STREAM);
    /* After a failure the caller unmaps one of the two, so the wait is tried twice. */
    if (status == VMMEM_OK && driver.cuStreamSynchronize(CU_LEGACY_STREAM) != CU_OK)
        status = CU(cuStreamSynchronize, CU_LEGACY_STREAM);
    return cuda_leave(&scope, status);
}

static const struct paging_ops device_paging = {
    .alloc_addresses = device_alloc_addresses,
    .free_addresses = device_free_addresses,
    .commit = device_commit,
    .discard = device_discard,
    .move = device_move,
    .copy = device_copy,
    .room = device_room,
};

/* ---- Finding out what works ---- */

/* Goes through the whole life of one page, and returns the first failure. */
static cu_result try_a_page(const struct cuda_device *device, size_t *granularity) {
    struct cu_allocation allocation = allocation_on(device);
    struct cu_access access = {allocation.location, CU_ACCESS_READ_WRITE};
    cu_u64 address, handle;
    cu_result result =
        driver.cuMemGetAllocationGranularity(granularity, &allocation, CU_GRANULARITY_MINIMUM);
    size_t size = *granularity;
    if (result != CU_OK || !is_power_of_two(size))
        return result ? result : CU_NOT_SUPPORTED;
    if ((result = driver.cuMemAddressReserve(&address, size, size, 0, 0)) != CU_OK)
        return result;
    if ((result = driver.cuMemCreate(&handle, size, &allocation, 0)) == CU_OK) {
        if ((result = driver.cuMemMap(address, size, 0, handle, 0)) == CU_OK) {
            result = driver.cuMemSetAccess(address, size, &access, 1);
            (void)CU_UNDO(cuMemUnmap, address, size);
        }
        (void)CU_UNDO(cuMemRelease, handle);
    }
    (void)CU_UNDO(cuMemAddressFree, address, size);
    return result;
}

/* A device's attributes are not to be believed. Some virtual GPUs report virtual memory, and then
 * refuse its calls. WSL 2 reports that pages can be made for RDMA, which NCCL needs of the buffers
 * that it registers, and then refuses those. */
vmmem_status cuda_init_paging(struct cuda_device *device) {
    int has_virtual_memory, has_rdma;
    size_t granularity = 0;
    TRY(CU(cuDeviceGetAttribute, &has_virtual_memory, CU_ATTRIBUTE_VIRTUAL_MEMORY, device->handle));
    if (!has_virtual_memory)
        return VMMEM_OK;
    TRY(CU(cuDeviceGetAttribute, &has_rdma, CU_ATTRIBUTE_VIRTUAL_MEMORY_RDMA, device->handle));
    device->rdma_capable = has_rdma;
    cu_result result = try_a_page(device, &granularity);
    if (result != CU_OK && has_rdma) {
        device->rdma_capable = false;
        result = try_a_page(device, &granularity);
    }
    if (result == CU_NOT_SUPPORTED)
        return VMMEM_OK;
    /* A device that is full just now says nothing about what it supports. */
    if (result != CU_OUT_OF_MEMORY || !granularity)
        TRY(cuda_status(result, "a trial of virtual memory"));
    device->backend.paging = &device_paging;
    device->backend.page_size = max_size(granularity, DEVICE_PAGE);
    device->backend.largest_bundle = LARGEST_BUNDLE;
    return VMMEM_OK;
}
