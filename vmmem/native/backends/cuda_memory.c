/* Device memory and pinned host memory. A page's tag is the handle of the memory mapped there. */
#include "backends/cuda.h"
#include "support/error.h"

#define DEVICE_PAGE (2 * MIB)

enum {
    /* A pool needs more addresses than memory, because of its holes. But each busy stream has
     * ranges of its own, so one range is kept to this multiple of the device's size. */
    ADDRESSES_PER_BYTE = 2,
    /* If the driver refuses a range, one this many times smaller is tried. */
    SHRINK_FACTOR = 8,
};

static struct cuda_device *device_of(struct backend *backend) {
    return container_of(backend, struct cuda_device, backend);
}

static struct cu_allocation allocation_on(const struct cuda_device *device) {
    return (struct cu_allocation){.type = CU_ALLOCATION_PINNED,
                                  .location = {CU_LOCATION_DEVICE, device->handle}};
}

vmmem_status cuda_backend_ready(struct backend *self) {
    (void)self;
    return cuda_ready();
}

/* ---- Whole allocations ---- */

static vmmem_status device_alloc(struct backend *self, size_t nbytes, size_t alignment,
                                 void *stream, void **ptr) {
    (void)alignment, (void)stream;
    struct cuda_scope scope;
    cu_u64 address = 0;
    TRY(cuda_enter(self->device.id, &scope));
    vmmem_status status = cuda_leave(&scope, CU(cuMemAlloc, &address, nbytes));
    *ptr = (void *)address;
    return status;
}

static void device_free(struct backend *self, void *ptr, size_t nbytes, void *stream) {
    (void)nbytes, (void)stream;
    struct cuda_scope scope;
    if (!cuda_enter_to_undo(self->device.id, &scope))
        return;
    (void)CU_UNDO(cuMemFree, (cu_u64)ptr);
    cuda_leave(&scope, VMMEM_OK);
}

static size_t device_capacity(struct backend *self) { return device_of(self)->total_bytes; }

/* ---- Virtual memory ---- */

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

static void device_free_addresses(struct backend *self, uintptr_t base, size_t size) {
    struct cuda_scope scope;
    if (!cuda_enter_to_undo(self->device.id, &scope))
        return;
    (void)CU_UNDO(cuMemAddressFree, base, size);
    cuda_leave(&scope, VMMEM_OK);
}

static vmmem_status allow_access(struct backend *self, uintptr_t address, size_t pages) {
    struct cu_access access = {{CU_LOCATION_DEVICE, device_of(self)->handle}, CU_ACCESS_READ_WRITE};
    return CU(cuMemSetAccess, address, pages * self->page_size, &access, 1);
}

/* A page that cannot be unmapped keeps its tag, for the next commit or discard to find. */
static bool drop_page(struct backend *self, uintptr_t address, page_tag *tag) {
    if (!*tag)
        return true;
    if (!CU_UNDO(cuMemUnmap, address, self->page_size))
        return false;
    (void)CU_UNDO(cuMemRelease, *tag);
    *tag = 0;
    return true;
}

/* One handle for each page, because a handle is the smallest unit that can move or be returned. */
static vmmem_status create_page(struct backend *self, uintptr_t address, page_tag *tag) {
    struct cu_allocation allocation = allocation_on(device_of(self));
    cu_u64 handle;
    TRY(CU(cuMemCreate, &handle, self->page_size, &allocation, 0));
    vmmem_status status = CU(cuMemMap, address, self->page_size, 0, handle, 0);
    if (status == VMMEM_OK)
        *tag = handle;
    else
        (void)CU_UNDO(cuMemRelease, handle);
    return status;
}

static vmmem_status device_commit(struct backend *self, uintptr_t address, size_t pages,
                                  page_tag *tags) {
    struct cuda_scope scope;
    TRY(cuda_enter(self->device.id, &scope));
    vmmem_status status = VMMEM_OK;
    for (size_t page = 0; page < pages && status == VMMEM_OK; page++)
        if (!tags[page])
            status = create_page(self, address + page * self->page_size, &tags[page]);
    if (status == VMMEM_OK)
        status = allow_access(self, address, pages);
    for (size_t page = 0; page < pages && status != VMMEM_OK; page++)
        drop_page(self, address + page * self->page_size, &tags[page]);
    return cuda_leave(&scope, status);
}

static enum paging_result device_discard(struct backend *self, uintptr_t address, size_t pages,
                                         page_tag *tags) {
    struct cuda_scope scope;
    if (!cuda_enter_to_undo(self->device.id, &scope))
        return PAGING_REFUSED;
    bool any = false;
    for (size_t page = 0; page < pages; page++)
        any |= drop_page(self, address + page * self->page_size, &tags[page]);
    cuda_leave(&scope, VMMEM_OK);
    return any ? PAGING_DONE : PAGING_REFUSED;
}

/* Maps the new address before it unmaps the old, so that a failure leaves the page where it was. */
static enum paging_result remap(struct backend *self, uintptr_t from, page_tag *from_tag,
                                uintptr_t to, page_tag *to_tag) {
    if (!drop_page(self, to, to_tag) || driver.cuMemMap(to, self->page_size, 0, *from_tag, 0))
        return PAGING_REFUSED;
    if (allow_access(self, to, 1) != VMMEM_OK || !CU_UNDO(cuMemUnmap, from, self->page_size))
        return CU_UNDO(cuMemUnmap, to, self->page_size) ? PAGING_REFUSED : PAGING_LOST;
    *to_tag = *from_tag;
    *from_tag = 0;
    return PAGING_DONE;
}

static enum paging_result device_move(struct backend *self, uintptr_t from, page_tag *from_tag,
                                      uintptr_t to, page_tag *to_tag) {
    struct cuda_scope scope;
    if (cuda_enter(self->device.id, &scope) != VMMEM_OK)
        return PAGING_REFUSED;
    enum paging_result result = remap(self, from, from_tag, to, to_tag);
    cuda_leave(&scope, VMMEM_OK);
    return result;
}

static const struct paging_ops device_paging = {
    .alloc_addresses = device_alloc_addresses,
    .free_addresses = device_free_addresses,
    .commit = device_commit,
    .discard = device_discard,
    .move = device_move,
};

vmmem_status cuda_init_backend(struct cuda_device *device, int id) {
    int has_virtual_memory;
    size_t granularity = 0;
    struct cu_allocation allocation = allocation_on(device);
    TRY(CU(cuDeviceGetAttribute, &has_virtual_memory, CU_ATTRIBUTE_VIRTUAL_MEMORY, device->handle));
    if (has_virtual_memory)
        TRY(CU(cuMemGetAllocationGranularity, &granularity, &allocation, CU_GRANULARITY_MINIMUM));
    bool paging = is_power_of_two(granularity);
    device->backend = (struct backend){
        .device = {VMMEM_CUDA, id},
        .alloc = device_alloc,
        .free = device_free,
        .zero = cuda_zero,
        .capacity = device_capacity,
        .paging = paging ? &device_paging : NULL,
        .streams = &cuda_stream_ops,
        .page_size = paging ? max_size(granularity, DEVICE_PAGE) : SEGMENT_PAGE,
        .min_alignment = 256,
        .properties = {.unique_addresses = true,
                       .stream_ordered = true,
                       .has_default_stream = true},
    };
    return VMMEM_OK;
}

vmmem_status cuda_backend(int id, struct backend **backend) {
    struct cuda_device *device;
    TRY(cuda_device_open(id, &device));
    *backend = &device->backend;
    return VMMEM_OK;
}

/* ---- Pinned memory ---- */

/* The memory is pinned for every device, but the driver calls need some device's context. The one
 * that is chosen first is used from then on. */
static atomic_int pinning_device = ANY_DEVICE;

static vmmem_status pinned_alloc(struct backend *self, size_t nbytes, size_t alignment,
                                 void *stream, void **ptr) {
    (void)self, (void)alignment, (void)stream;
    struct cuda_scope scope;
    TRY(cuda_enter(pinning_device, &scope));
    return cuda_leave(&scope, CU(cuMemHostAlloc, ptr, nbytes, CU_HOST_PORTABLE));
}

static void pinned_free(struct backend *self, void *ptr, size_t nbytes, void *stream) {
    (void)self, (void)nbytes, (void)stream;
    struct cuda_scope scope;
    if (!cuda_enter_to_undo(pinning_device, &scope))
        return;
    (void)CU_UNDO(cuMemFreeHost, ptr);
    cuda_leave(&scope, VMMEM_OK);
}

vmmem_status pinned_backend(struct backend **backend) {
    static struct backend pinned = {
        .device = {VMMEM_PINNED, 0},
        .properties = {.unique_addresses = true,
                       .host_can_fill = true,
                       .serves_every_device = true},
        .alloc = pinned_alloc,
        .free = pinned_free,
        .zero = host_zero,
        .capacity = host_capacity,
        .ready = cuda_backend_ready,
        .streams = &cuda_stream_ops,
        .page_size = SEGMENT_PAGE,
        .min_alignment = 64,
    };
    int id, unset = ANY_DEVICE;
    struct cuda_device *device;
    TRY(cuda_likeliest_device(&id));
    TRY(cuda_device_open(id, &device));
    atomic_compare_exchange_strong(&pinning_device, &unset, id);
    *backend = &pinned;
    return VMMEM_OK;
}
