/* The backends for device memory and for pinned host memory. */
#include "backends/cuda.h"
#include "support/error.h"

vmmem_status cuda_backend_ready(struct backend *self) {
    (void)self;
    return cuda_ready();
}

/* ---- Device memory ---- */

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

static size_t device_capacity(struct backend *self) { return cuda_device_of(self)->total_bytes; }

vmmem_status cuda_init_backend(struct cuda_device *device, int id) {
    device->backend = (struct backend){
        .device = {VMMEM_CUDA, id},
        .alloc = device_alloc,
        .free = device_free,
        .zero = cuda_zero,
        .capacity = device_capacity,
        .streams = &cuda_stream_ops,
        .page_size = SEGMENT_PAGE,
        .min_alignment = 256,
        .properties = {.unique_addresses = true,
                       .stream_ordered = true,
                       .has_default_stream = true},
    };
    return cuda_init_paging(device);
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
